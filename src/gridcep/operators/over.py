"""OVER: gives each event the values of functions over the rows around it in its partition."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute import summaries
from gridcep.compute.columns import Vector, column, flags, grown, numbers, present
from gridcep.compute.evaluate import evaluate
from gridcep.compute.partitions import CLOSES, COUNT, DUE, LAST_ORDER, NEXT, ORDER, OUTERMOST, TAG
from gridcep.model.events import SEQ, TIME, Batch, seqs, times
from gridcep.model.expr import SortKey
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT, DOUBLE
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.frames import Answers, Frames
from gridcep.operators.keyed import distinct, enter_owned, key_table, owned, places_in_runs, release, slots_of
from gridcep.operators.owners import earliest
from gridcep.operators.row_store import RowStore
from gridcep.operators.sorting import changes, sortable, time_order
from gridcep.plan.over import WHOLE_PARTITION, Framed, Over
from gridcep.state.tables import by_key, enter, event_column, events_in, key_columns
from gridcep.state.tracking import Slots, Table, Tracker

# Rows that are still to be sorted wait as if for this.
_UNTIL_CLOSED = Framed(BIGINT, (), "count", frame=WHOLE_PARTITION)
_ROWS_AT_ONCE = 1 << 16
# Rows beyond the top are dropped once those that wait have doubled, and are more than this.
_FEW_ROWS = 1024


class OverOperator(Operator):
    """Sheds nothing: the rows around a lost one would get wrong answers, not missing ones."""

    def __init__(self, stage: Over) -> None:
        super().__init__()
        self._stage, self._waits = stage, stage.backdates
        self.key_names = stage.keys
        self._keys = key_table(stage.input_schema, stage.keys)
        self._frames = Frames([_UNTIL_CLOSED] if stage.order else stage.calls)
        # The events that wait. A row's tag is its place here.
        self._row_store = RowStore(stage.input_schema)
        # With one time for all: the slots with rows that wait, and the earliest of their times and deadlines.
        self._waiting: Slots = np.empty(0, np.int32)
        self._is_waiting: Vector = np.zeros(0, bool)
        self._floor = self._next_due = self._next_sweep = FOREVER
        self._most_waiting = _FEW_ROWS
        self._trackers = Tracker(), Tracker()

    def push(self, batch: Batch) -> list[Batch]:
        results = []
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            part = batch.slice(start, _ROWS_AT_ONCE)
            results += self._add(part)
            if self.owners is None:
                results += self.advance(int(times(part)[-1]))
            self._tidy()
        return results

    def advance(self, watermark: int) -> list[Batch]:
        self.now, results = max(self.now, watermark), []
        now = min(self.now, FOREVER - 1)
        if now >= self._next_due:
            results = self._settle(self._waiting[self._frames.records[self._waiting, DUE] <= now], now)
            self._watch(self._waiting)
        if now >= self._next_sweep:
            live = self._keys.live()
            expiry = self._expiry(live)
            self._release(live[expiry <= now])
            soonest = int(expiry.min(where=expiry > now, initial=FOREVER))
            # A sweep looks at all keys, so it waits until many have had time to expire.
            self._next_sweep = max(soonest, min(now + (self._stage.reach or 0) // 2, FOREVER))
        return results

    def finish(self) -> list[Batch]:
        live = self._keys.live()
        results = self._results(self._frames.settle(live, FOREVER, ended=True))
        self._release(live)
        self._watch(self._waiting)
        return results

    def watermark(self) -> int:
        return BEGINNING if self._stage.answers_at_end else min(self.now, self._floor)

    def deadline(self) -> int | None:
        return None if self._next_due == FOREVER else self._next_due

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        slots, places = owned(self.owners, devices)
        reached = np.minimum(times, FOREVER - 1)[places]
        is_due = self._frames.records[slots, DUE] <= reached
        results = self._settle(slots[is_due], reached[is_due])
        self._release(slots[self._expiry(slots) <= reached])
        return results

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        slots, places = owned(self.owners, devices)
        due = earliest(self._frames.records[slots, DUE], places, len(devices))
        floors = self._frames.waiting(slots, ORDER, most=1)
        floor = earliest(floors, places[self._waiting_rows(slots) > 0], len(devices))
        return Outlook(due, np.minimum(due, earliest(self._expiry(slots), places, len(devices))), floor)

    def held(self) -> int:
        return int(max(len(self._keys), self._frames.partitions.kept))

    def snapshot(self) -> State:
        keys, counts = self._keys, self._frames.partitions
        partitions = by_key(self._trackers[0], keys, self._frames.save, counts.kept)
        events = Table(
            self._trackers[1],
            lambda: len(self._frames.records),
            self._waiting_rows,
            self._saved_events,
            len(keys),
            counts.waiting,
        )
        return super().snapshot() | {"tables": {"partitions": partitions, "events": events}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for rows in state["tables"]["partitions"]:
            slots = enter_owned(self.owners, self._keys, rows, self._stage.keys)
            self._frames.partitions.reserve(self._keys.capacity)
            self._frames.load(slots, rows)
        places = [np.empty((2, 0), np.int64)]
        for rows in state["tables"]["events"]:
            self._row_store.add(events_in(rows))
            places.append(np.stack([numbers(rows.column("place")), enter(self._keys, rows)]))
        live = np.sort(self._keys.live())
        self._frames.waiting(live, TAG, new=np.lexsort(np.hstack(places)))
        self._note(live)

    def _saved_events(self, slots: Slots) -> Batch:
        counts, events = self._waiting_rows(slots), self._row_store.take(self._frames.waiting(slots, TAG))
        keys = key_columns(self._keys.keys(np.repeat(slots, counts)))
        return pa.record_batch(keys | places_in_runs(counts) | event_column(events))

    def _enter(self, rows: Batch) -> Slots:
        slots = slots_of(self._keys, rows, self._stage.keys)
        self._frames.partitions.reserve(self._keys.capacity)
        if self.owners is not None:
            self.owners.assign(slots, rows)
        return slots

    def _add(self, batch: Batch) -> list[Batch]:
        stage, slots = self._stage, self._enter(batch)
        tags = np.arange(batch.num_rows) + (self._row_store.add(batch) if self._waits else 0)
        breaks = flags(batch.column(stage.breaks)) if stage.breaks else None
        closes = None
        if stage.closes:
            closes = np.where(present(ends := batch.column(stage.closes)), numbers(ends), FOREVER)
        answers = self._frames.add(slots, batch, times(batch), tags, breaks, closes)
        self._note(slots)
        return self._results(answers) if self._waits else [self._output(batch, answers.values)]

    def _note(self, slots: Slots) -> None:
        """These slots have new rows."""
        self._touch(slots)
        if self.owners is not None:
            return
        if self._stage.closes or (self._stage.reach is not None and self._next_sweep == FOREVER):
            self._next_sweep = int(self._expiry(slots).min(initial=self._next_sweep))
        if self._waits:
            self._is_waiting = grown(self._is_waiting, self._keys.capacity)
            self._watch(np.concatenate([self._waiting, distinct(slots[~self._is_waiting[slots]])]))

    def _watch(self, slots: Slots) -> None:
        """No other slot has rows that wait."""
        waits = self._is_waiting[slots] = self._waiting_rows(slots) > 0
        self._waiting = slots[waits]
        self._floor = int(self._frames.waiting(self._waiting, ORDER, most=1).min(initial=FOREVER))
        self._next_due = int(self._frames.records[self._waiting, DUE].min(initial=FOREVER))

    def _waiting_rows(self, slots: Slots) -> Vector:
        return np.asarray(self._frames.records[slots, COUNT] - self._frames.records[slots, NEXT])

    def _expiry(self, slots: Slots) -> Vector:
        """When each partition bears on no more results."""
        records, reach = self._frames.records, self._stage.reach
        if reach is None:
            return np.asarray(records[slots, CLOSES])
        last = np.minimum(records[slots, LAST_ORDER], FOREVER - reach - 1) + reach + 1
        last = np.where(self._waiting_rows(slots) > 0, np.maximum(last, records[slots, DUE]), last)
        return np.asarray(np.minimum(last, records[slots, CLOSES]))

    def _settle(self, slots: Slots, now: Vector | int) -> list[Batch]:
        self._touch(slots)
        return self._results(self._frames.settle(slots, now))

    def _touch(self, slots: Slots) -> None:
        for tracker in self._trackers:
            tracker.touch(slots)

    def _release(self, slots: Slots) -> None:
        self._touch(slots)
        self._frames.partitions.clear(slots)
        release(self.owners, self._keys, slots)

    def _tidy(self) -> None:
        frames, waiting = self._frames, self._frames.partitions.waiting
        if self._stage.top is not None and waiting > self._most_waiting:
            self._keep_top(*self._stage.top)
        elif self._row_store.is_wasteful(waiting + (len(self._keys) if self.owners else 0)):
            slots = self._waiting if self.owners is None else self._keys.live()
            tags = frames.waiting(slots, TAG)
            self._row_store.compact(tags)
            frames.waiting(slots, TAG, new=tags)
        if frames.is_wasteful(len(self._keys)):
            frames.tidy(self._keys.live())

    def _keep_top(self, ranking: str, last: int) -> None:
        live = self._keys.live()
        rows = self._row_store.take(self._frames.waiting(live, TAG))
        rows, (places,) = _over_sorted(rows, self._stage, [Framed(BIGINT, (), ranking)])
        # The leader stays in any case, so that the partition's deadline does.
        rows = _in_time_order(rows.filter(numbers(places) <= max(last, 1)), self._stage.keys)
        self._release(live)
        self._row_store = RowStore(rows.schema)
        self._add(rows)
        self._most_waiting = max(_FEW_ROWS, 2 * rows.num_rows)

    def _results(self, answers: Answers) -> list[Batch]:
        if not len(answers.tags):
            return []
        # As they arrived, which is nearly always the order of time.
        arrival = np.argsort(answers.tags)
        rows = self._row_store.take(answers.tags[arrival])
        if self._stage.order:
            result = self._output(*_over_sorted(rows, self._stage, self._stage.calls))
        else:
            result = self._output(rows, [values.take(arrival) for values in answers.values])
            if (order := time_order(rows, self._stage.keys)) is not None:
                result = result.take(order)
        return [result.slice(start, _ROWS_AT_ONCE) for start in range(0, result.num_rows, _ROWS_AT_ONCE)]

    def _output(self, rows: Batch, values: Sequence[pa.Array]) -> Batch:
        *carried, moments, positions = rows.select([*self._stage.carried, TIME, SEQ]).columns
        return pa.RecordBatch.from_arrays([*carried, *values, moments, positions], schema=self._stage.schema)


def _over_sorted(rows: Batch, stage: Over, calls: Sequence[Framed]) -> tuple[Batch, list[pa.Array]]:
    """For whole partitions: their rows in order, and each function's values. Peers stay in order of time."""
    first = [rows.column(stage.closes)] if stage.closes else []
    keys = [part for values in (*first, *map(rows.column, stage.keys)) for part in sortable(values)]
    values = [evaluate(key.expr, rows) for key in stage.order]
    ranks = [part for each, key in zip(values, stage.order, strict=True) for part in sortable(each, key)]
    order = np.lexsort([seqs(rows), times(rows), *reversed([*keys, *ranks])])
    rows, slots = rows.take(order), np.cumsum(changes(keys, order), dtype=np.int32)
    frames, places = Frames(calls, real=values[0].type == DOUBLE), np.arange(rows.num_rows)
    frames.partitions.reserve(int(slots[-1]) + 1)
    distances, breaks = _distances(values[0], stage.order[0])[order], changes(ranks, order)
    parts = []
    for start in range(0, rows.num_rows, _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        parts.append(frames.add(slots[own], rows[own], distances[own], places[own], breaks[own], None))
        ended = np.arange(
            slots[start], slots[own.stop] if own.stop < len(slots) else slots[-1] + 1, dtype=np.int32
        )
        parts.append(frames.settle(ended, BEGINNING, ended=True))
        frames.partitions.clear(ended)
    parts = [part for part in parts if len(part.tags)]
    places[np.concatenate([part.tags for part in parts])] = places.copy()
    columns = zip(*(part.values for part in parts), strict=True)
    return rows, [pa.concat_arrays(pieces).take(places) for pieces in columns]


def _distances(values: pa.Array, key: SortKey) -> Vector:
    """What the edges of a RANGE frame are measured in."""
    if values.type == DOUBLE:
        signed = -numbers(values) if key.descending else numbers(values)
        beyond = -OUTERMOST - 1 if key.descending else OUTERMOST + 1
        ranks = np.where(np.isnan(signed), beyond, summaries.ranks(column(signed, DOUBLE), False))
    else:
        ranks = np.clip(summaries.ranks(values, key.descending), -OUTERMOST, OUTERMOST)
    return np.where(present(values), ranks, -OUTERMOST - 2 if key.nulls_first else OUTERMOST + 2)


def _in_time_order(rows: Batch, keys: Sequence[str]) -> Batch:
    return rows if (order := time_order(rows, keys)) is None else rows.take(order)
