"""Raises and clears an alarm for each key."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.accumulators import Accumulators
from gridcep.compute.columns import flags, take
from gridcep.compute.evaluate import holds
from gridcep.model.events import SEQ, Batch, seqs, times
from gridcep.model.state import State
from gridcep.model.types import TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.keyed import (
    NONE,
    Numbers,
    distinct,
    enter_owned,
    key_table,
    owned,
    release,
    slots_of,
)
from gridcep.operators.latest_alarms import LatestAlarms
from gridcep.operators.owners import earliest
from gridcep.operators.row_store import RowStore
from gridcep.operators.rule_loops import Alarms
from gridcep.plan.alarm import Alarm, Quorum
from gridcep.state.tables import (
    Columns,
    by_key,
    enter,
    event_column,
    events_in,
    number_columns,
    numbers_in,
    value_columns,
    values_in,
)
from gridcep.state.tracking import Slots, Tracker

# As rule_loops numbers them.
_RAISING = 0
_QUORUMS = {Quorum.LATEST: 0, Quorum.ANY: 1, Quorum.EVERY: 2}
# How many of the raised alarms a status lists.
_LISTED = 100
# What is saved of a key, and of a member. `side` is the one that the alarm waits for, or NONE.
_KEY = ("side", "due", "raised_at", "raising_votes", "clearing_votes")
_MEMBER = ("raising_vote", "clearing_vote")
_MEASURES = ("raising_values", "clearing_values")


class AlarmOperator(Operator):
    """An episode has two slots of measures: 2n for its events until it is raised, and 2n + 1 for all."""

    def __init__(self, stage: Alarm) -> None:
        super().__init__()
        self._stage = stage
        schema, triggers = stage.input_schema, (stage.raising, stage.clearing)
        self._alarms = Alarms([each.hold for each in triggers], [_QUORUMS[each.quorum] for each in triggers])
        self._member_names = stage.keys if stage.member is None else (*stage.keys, stage.member)
        self._keys = key_table(schema, stage.keys)
        self._members = key_table(schema, self._member_names)
        self._row_store = RowStore(pa.schema(map(schema.field, (*stage.carried, SEQ))))
        self._measures = Accumulators([measure.expr for measure in stage.measures])
        self._events = self._triggering = self._raised = 0
        self._key_tracker, self._member_tracker = Tracker(), Tracker()
        self.key_names = stage.keys
        self._latest = LatestAlarms(self._alarms)

    def push(self, batch: Batch) -> list[Batch]:
        stage = self._stage
        raising = flags(holds(stage.raising.condition, batch))
        self._events += batch.num_rows
        self._triggering += int(np.count_nonzero(raising))
        if not (self.held() or stage.member or raising.any()):
            return []
        verdicts = raising.view(np.uint8) | flags(holds(stage.clearing.condition, batch)).view(np.uint8) << 1
        keys = slots_of(self._keys, batch, stage.keys)
        if self.owners is not None:
            self.owners.assign(keys, batch)
        if stage.member is not None:
            members = slots_of(self._members, batch, self._member_names)
            verdicts = self._alarms.poll(keys, members, verdicts)
            members = distinct(members)
            self._member_tracker.touch(members)
            self._members.release(members[self._alarms.idle_members(members)])
        first_row = self._row_store.add(batch)
        episodes, sides = self._alarms.run(times(batch), keys, verdicts, first_row, self.owners is not None)
        if self.observer is not None:
            self.observer.readings.append((seqs(batch), sides, verdicts))
        if stage.measures:
            self._measure(batch, 2 * episodes, sides == _RAISING)
            self._measure(batch, 2 * episodes + 1, episodes != NONE)
        return self._settle(keys)

    def _measure(self, batch: Batch, slots: Numbers, chosen: NDArray[np.bool_]) -> None:
        rows = np.flatnonzero(chosen)
        if len(rows):
            self._measures.update(slots[rows].astype(np.int32), batch, rows)

    def advance(self, watermark: int) -> list[Batch]:
        super().advance(watermark)
        due = self.deadline()
        if due is None or due > watermark:
            return []
        self._alarms.expire(watermark)
        return self._settle()

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        keys, places = owned(self.owners, devices)
        self._alarms.expire_keys(keys, times[places])
        return self._settle()

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        keys, places = owned(self.owners, devices)
        due = earliest(self._alarms.deadlines(keys), places, len(devices))
        return Outlook(due, due, due)

    def _settle(self, *touched: Numbers) -> list[Batch]:
        """Gives the changes so far, then frees what they and the `touched` keys no longer need."""
        results = self._changes()
        ended_keys, episodes = self._alarms.drain_ended()
        if len(episodes) and self._stage.measures:
            self._measures.clear(np.concatenate([2 * episodes, 2 * episodes + 1]).astype(np.int32))
        keys = distinct(np.concatenate([ended_keys, *touched]))
        self._key_tracker.touch(keys)
        release(self.owners, self._keys, keys[self._alarms.idle_keys(keys)])
        if self.deadline() is None:
            # Only running timers hold rows.
            self._row_store.clear()
        else:
            self._row_store.tidy(self._alarms.positions())
        return results

    def _changes(self) -> list[Batch]:
        keys, sides, moments, rows, raised_at, episodes = self._alarms.drain_changes()
        if not len(sides):
            return []
        self._key_tracker.touch(keys)
        raises = sides == _RAISING
        self._raised += int(np.count_nonzero(raises))
        self._latest.note(keys, raises)
        *carried, causes = self._row_store.take(rows).columns
        cleared_at = pa.array(moments, TIMESTAMP, mask=raises)
        measures = self._measures.results((2 * episodes + sides).astype(np.int32))
        columns = [*carried, raised_at, cleared_at, *measures, moments, causes]
        return [pa.record_batch(columns, schema=self._stage.schema)]

    def raised(self) -> Batch:
        """The alarms that are raised now: their keys, and `raised_at`."""
        return self._listed(*self._alarms.raised())

    def _listed(self, keys: Numbers, since: Numbers) -> Batch:
        columns = [*self._keys.keys(keys.astype(np.int32)), pa.array(since, TIMESTAMP)]
        return pa.record_batch(columns, names=[*self._stage.keys, "raised_at"])

    def status(self) -> dict[str, Any]:
        latest = self._listed(*self._latest.latest(_LISTED))
        keys = {name: [_spelt(key) for key in latest.column(name)] for name in self._stage.keys}
        alarms = [
            {"key": {name: values[row] for name, values in keys.items()}, "time": time}
            for row, time in enumerate(latest.column("raised_at").cast(pa.int64()).to_pylist())
        ]
        return {"raised": self._latest.count, "latest_raised": alarms}

    def deadline(self) -> int | None:
        return self._alarms.deadline()

    def held(self) -> int:
        return len(self._keys) + len(self._members) + self._measures.held()

    def shed(self, count: int) -> int:
        """Forgets running hold times. A raised alarm stays, or it would never be cleared."""
        before = self.held()
        self._alarms.abandon(count)
        self._settle()
        return before - self.held()

    def progress(self) -> list[tuple[str, int]]:
        return [("events", self._events), ("met RAISE WHEN", self._triggering), ("raised", self._raised)]

    def snapshot(self) -> State:
        keys = by_key(self._key_tracker, self._keys, self._saved_keys, self.held() - len(self._members))
        members = by_key(self._member_tracker, self._members, self._saved_members)
        return super().snapshot() | {"tables": {"keys": keys, "members": members}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for rows in state["tables"]["members"]:
            members = enter(self._members, rows)
            self._alarms.votes(len(self._members))[members] = numbers_in(rows, _MEMBER)
        starters = [self._load_keys(rows) for rows in state["tables"]["keys"]]
        self._alarms.sort_timers(np.concatenate([np.zeros(0, np.int64), *starters]), self.owners is not None)
        self._latest.search()

    def _saved_members(self, members: Slots) -> Columns:
        return number_columns(_MEMBER, self._alarms.votes(0)[members])

    def _saved_keys(self, keys: Slots) -> Columns:
        """The event is the one that started the timer. It is all NULL while none runs."""
        records, episodes, positions = self._alarms.listed(keys)
        columns = number_columns(_KEY, records) | event_column(self._row_store.take(positions))
        is_open = episodes != NONE
        for side, name in enumerate(_MEASURES):
            values = self._measures.save(2 * episodes[is_open] + side)
            if not is_open.all():
                values = [take(each, np.cumsum(is_open) - 1, is_open) for each in values]
            columns |= value_columns(values, name)
        return columns

    def _load_keys(self, rows: Batch) -> Numbers:
        """Gives the SEQ of the events that started timers."""
        keys, events = enter_owned(self.owners, self._keys, rows, self._stage.keys), events_in(rows)
        is_timed = flags(events.column(SEQ).is_valid())
        events = events.filter(is_timed)
        positions = np.where(is_timed, self._row_store.add(events) + np.cumsum(is_timed) - 1, NONE)
        episodes = self._alarms.load(keys, numbers_in(rows, _KEY), positions)
        is_open = episodes != NONE
        for side, name in enumerate(_MEASURES):
            values = [each.filter(is_open) for each in values_in(rows, name)]
            self._measures.load(2 * episodes[is_open] + side, values)
        return seqs(events)


def _spelt(key: pa.Scalar) -> str | None:
    return str(key) if key.is_valid else None
