"""Joins each event with the rows of another stream that lie around it in time."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute import timelines
from gridcep.compute.columns import Vector, column, flags, grown, numbers, present
from gridcep.compute.evaluate import evaluate, holds
from gridcep.compute.ranges import aggregate_ranges
from gridcep.compute.timelines import Timelines
from gridcep.model.events import PORT, SEQ, TIME, Batch, concat, times
from gridcep.model.expr import Aggregate, columns_of
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.keyed import NONE, distinct, key_table, owned, places_in_runs, release, slots_of
from gridcep.operators.owners import earliest
from gridcep.operators.row_store import RowStore
from gridcep.operators.sorting import time_order
from gridcep.plan.join import Join
from gridcep.state.tables import event_column, events_in, key_columns
from gridcep.state.tracking import Slots, Table, Tracker

_PAIRS_AT_ONCE = 1 << 17
# For each key: the deadline and the time of the first event that waits, and when its first row expires.
_DUE, _FLOOR, _EXPIRY = range(3)


class _Side:
    """The events of one input, by key."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self.row_store, self.queues, self.tracker = (
            schema,
            RowStore(schema),
            Timelines(),
            Tracker(),
        )

    def add(self, slots: Slots, batch: Batch, dues: Vector) -> None:
        self.queues.append(slots, times(batch), self.row_store.add(batch) + np.arange(len(slots)), dues)
        self.tracker.touch(slots)

    def drop(self, slots: Slots, counts: Vector) -> None:
        self.queues.drop(slots, counts)
        self.tracker.touch(slots[counts > 0])

    def first(self, slots: Slots, counts: Vector, word: int = timelines.TAG) -> Vector:
        return np.asarray(self.queues.read(slots, np.zeros(len(slots), np.int64), counts, word))

    def heads(self, slots: Slots, word: int) -> Vector:
        counts, found = np.minimum(self.queues.sizes(slots), 1), np.full(len(slots), FOREVER)
        found[counts > 0] = self.first(slots, counts, word)
        return found

    def tidy(self, slots: Slots) -> None:
        tags = self.first(slots, self.queues.sizes(slots))
        self.row_store.compact(tags)
        self.queues.retag(slots, tags)


class JoinOperator(Operator):
    """A key's events are answered in their order. Sheds nothing, since an event would get a wrong answer."""

    def __init__(self, stage: Join) -> None:
        super().__init__()
        self._stage, self.key_names = stage, stage.on
        self._keys = key_table(stage.input_schema, stage.on)
        self._rows, self._events = (_Side(source.schema) for source in stage.inputs)
        self._timers: Vector = np.zeros((0, 3), np.int64)
        # With one time for all, none of the timers is earlier.
        self._soonest = np.full(3, FOREVER)
        self._asked = self._answered = 0

    def push(self, batch: Batch) -> list[Batch]:
        slots, ports = self._enter(batch), np.asarray(batch.column(PORT))
        for port, side in enumerate((self._rows, self._events)):
            if len(own := np.flatnonzero(ports == port)):
                self._add(side, slots[own], batch.select(side.schema.names).take(own))
        if self.owners is not None:
            return self._settle(touched := distinct(slots), np.full(len(touched), BEGINNING))
        self._set_timers(distinct(slots))
        return self.advance(int(times(batch)[-1]))

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        now = min(self.now, FOREVER - 1)
        if now < min(self._soonest[_DUE], self._soonest[_EXPIRY]):
            return []
        slots = np.flatnonzero(np.minimum(self._timers[:, _DUE], self._timers[:, _EXPIRY]) <= now)
        results = self._settle(slots.astype(np.int32), np.full(len(slots), now))
        self._soonest = self._timers.min(axis=0)
        return results

    def finish(self) -> list[Batch]:
        live = self._keys.live()
        results = self._settle(live, np.full(len(live), FOREVER))
        self._soonest[:] = FOREVER
        return results

    def watermark(self) -> int:
        return BEGINNING if self._stage.answers_at_end else min(self.now, int(self._soonest[_FLOOR]))

    def deadline(self) -> int | None:
        return None if self._soonest[_DUE] == FOREVER else int(self._soonest[_DUE])

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        slots, places = owned(self.owners, devices)
        return self._settle(slots, np.minimum(times, FOREVER - 1)[places])

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        slots, places = owned(self.owners, devices)
        due, floor, expiry = (earliest(self._timers[slots, at], places, len(devices)) for at in range(3))
        return Outlook(due, np.minimum(due, expiry), floor)

    def held(self) -> int:
        return int(self._rows.queues.total + self._events.queues.total)

    def progress(self) -> list[tuple[str, int]]:
        return [("events", self._asked), (f"found in {self._stage.name}", self._answered)]

    def snapshot(self) -> State:
        keys = self._keys
        tables = {
            name: Table(
                side.tracker,
                lambda: keys.capacity,
                side.queues.sizes,
                partial(self._saved, side),
                len(keys),
                side.queues.total,
            )
            for name, side in (("rows", self._rows), ("events", self._events))
        }
        return super().snapshot() | {"tables": tables}

    def restore(self, state: State) -> None:
        super().restore(state)
        for name, side in (("rows", self._rows), ("events", self._events)):
            if saved := list(state["tables"][name]):
                places = np.concatenate([numbers(rows.column("place")) for rows in saved])
                batch = concat([events_in(rows).select(side.schema.names) for rows in saved])
                batch = batch.take(np.argsort(places, kind="stable"))
                self._add(side, self._enter(batch), batch)
        self._set_timers(self._keys.live())

    def _saved(self, side: _Side, slots: Slots) -> Batch:
        batch = side.row_store.take(side.first(slots, counts := side.queues.sizes(slots)))
        keys = key_columns(batch.select(self._stage.on).columns)
        return pa.record_batch(keys | places_in_runs(counts) | event_column(batch))

    def _enter(self, batch: Batch) -> Slots:
        slots = slots_of(self._keys, batch, self._stage.on)
        self._timers = grown(self._timers, self._keys.capacity, FOREVER)
        if self.owners is not None:
            self.owners.assign(slots, batch)
        return slots

    def _add(self, side: _Side, slots: Slots, batch: Batch) -> None:
        # Rows come before events of their time, so an event that looks no further need not wait.
        ends = times(batch) if side is self._rows else self._ends(batch)
        side.add(slots, batch, np.where(ends - 1 <= times(batch), BEGINNING, ends))

    def _ends(self, events: Batch) -> Vector:
        """For each event, the time from which no row fits it."""
        if self._stage.until is None:
            return np.full(events.num_rows, FOREVER) if self._stage.looks_ahead else times(events) + 1
        until = events.column(self._stage.until)
        return np.where(present(until), numbers(until) + 1, FOREVER)

    def _set_timers(self, slots: Slots) -> None:
        timers, back = np.full((len(slots), 3), FOREVER), self._stage.back
        timers[:, _DUE] = self._events.heads(slots, timelines.DUE)
        timers[:, _FLOOR] = self._events.heads(slots, timelines.TIME)
        if back is not None:
            # While an event waits, the rows that it may need stay.
            first = self._rows.heads(slots, timelines.TIME)
            is_free = (first < FOREVER) & (timers[:, _FLOOR] == FOREVER)
            timers[is_free, _EXPIRY] = np.maximum(first[is_free] + back + 1, BEGINNING + 1)
        self._timers[slots] = timers
        if self.owners is None:
            self._soonest = np.minimum(self._soonest, timers.min(axis=0, initial=FOREVER))

    def _settle(self, slots: Slots, now: Vector) -> list[Batch]:
        rows, events, back = self._rows, self._events, self._stage.back
        counts, results = events.queues.ripe(slots, now), []
        if counts.any():
            tags = events.first(slots, counts)
            order = np.argsort(tags)
            ripe, owners = events.row_store.take(tags[order]), np.repeat(slots, counts)[order]
            if (by_time := time_order(ripe, self._stage.on)) is not None:
                ripe, owners = ripe.take(by_time), owners[by_time]
            results = [result for result in self._answers(ripe, owners) if result.num_rows]
            events.drop(slots, counts)
        oldest = np.minimum(now, events.heads(slots, timelines.TIME))
        needed = np.where(oldest == FOREVER, FOREVER, BEGINNING if back is None else oldest - back)
        rows.drop(slots, rows.queues.before(slots, needed))
        self._set_timers(slots)
        release(self.owners, self._keys, slots[rows.queues.sizes(slots) + events.queues.sizes(slots) == 0])
        for side in (rows, events):
            if side.row_store.is_wasteful(side.queues.total + len(self._keys)):
                side.tidy(self._keys.live())
        return results

    def _answers(self, events: Batch, slots: Slots) -> Iterator[Batch]:
        stage, queues = self._stage, self._rows.queues
        ends = queues.before(slots, self._ends(events))
        starts = np.zeros_like(ends)
        if stage.back is not None:
            starts = np.minimum(queues.before(slots, times(events) - stage.back), ends)
        read = columns_of(named.expr for named in stage.aggregates)
        if stage.aggregates and stage.where is None and read <= set(stage.found):
            # Events with the same rows have the same answer.
            spans = np.column_stack([slots, starts, ends])
            _, own, alike = np.unique(spans, axis=0, return_index=True, return_inverse=True)
            parts = list(self._pairs(events.take(own), slots[own], starts[own], ends[own]))
            values = zip(*(self._aggregates(*part) for part in parts), strict=True)
            counts = np.concatenate([np.bincount(places, minlength=len(part)) for part, places, _ in parts])
            yield self._once(events, counts[alike], [pa.concat_arrays(each).take(alike) for each in values])
            return
        for part, places, tags in self._pairs(events, slots, starts, ends):
            counts = np.bincount(places, minlength=part.num_rows)
            if stage.aggregates:
                yield self._once(part, counts, self._aggregates(part, places, tags))
                continue
            self._count(counts)
            if stage.outer and len(lonely := np.flatnonzero(counts == 0)):
                gaps = np.searchsorted(places, lonely)
                places, tags = np.insert(places, gaps, lonely), np.insert(tags, gaps, NONE)
            yield self._paired(part, places, tags).select(stage.schema.names)

    def _pairs(
        self, events: Batch, slots: Slots, starts: Vector, ends: Vector
    ) -> Iterator[tuple[Batch, Vector, Vector]]:
        """In pieces: some events, and for each pair that fits its event's place there and its row's tag."""
        pieces = np.cumsum(ends - starts + 1) // _PAIRS_AT_ONCE
        for first, last in pairwise([*np.flatnonzero(np.diff(pieces, prepend=NONE)), len(slots)]):
            own = slice(first, last)
            tags = self._rows.queues.read(slots[own], starts[own], ends[own], timelines.TAG)
            part, places = events[own], np.repeat(np.arange(last - first), ends[own] - starts[own])
            if (where := self._stage.where) is not None and len(tags):
                narrow = part.select([name for name in part.schema.names if name in {*where.columns(), TIME}])
                fits = flags(holds(where, self._paired(narrow, places, tags)))
                places, tags = places[fits], tags[fits]
            yield part, places, tags

    def _paired(self, events: Batch, places: Vector, tags: Vector) -> Batch:
        own, found = events.take(places), self._rows.row_store.take(tags).select(self._stage.found)
        return pa.record_batch([*own.columns, *found.columns], names=[*own.schema.names, *self._stage.found])

    def _aggregates(self, events: Batch, places: Vector, tags: Vector) -> list[pa.Array]:
        pairs, counts = self._paired(events, places, tags), np.bincount(places, minlength=events.num_rows)
        ends, known = np.cumsum(counts), column(np.arange(len(counts)), BIGINT, counts > 0)
        calls = (named.expr for named in self._stage.aggregates if isinstance(named.expr, Aggregate))
        return [
            aggregate_ranges(call, [evaluate(arg, pairs) for arg in call.args], ends - counts, ends).take(
                known
            )
            for call in calls
        ]

    def _once(self, events: Batch, counts: Vector, values: list[pa.Array]) -> Batch:
        self._count(counts)
        *kept, moments, positions = events.select([*self._stage.kept, TIME, SEQ]).columns
        result = pa.record_batch([*kept, *values, moments, positions], schema=self._stage.schema)
        return result if self._stage.outer else result.filter(counts > 0)

    def _count(self, counts: Vector) -> None:
        self._asked, self._answered = (
            self._asked + len(counts),
            self._answered + int(np.count_nonzero(counts)),
        )
