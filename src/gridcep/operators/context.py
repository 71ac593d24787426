"""Opens and closes the instances of a context, aggregates over them, and throttles."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.accumulators import Accumulators
from gridcep.compute.columns import Vector, column, flags, grown
from gridcep.model.events import PORT, Batch, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.kept_values import KeptValues
from gridcep.operators.keyed import (
    NONE,
    Numbers,
    distinct,
    enter_owned,
    key_table,
    known_slots,
    owned,
    release,
    slots_of,
)
from gridcep.operators.owners import earliest
from gridcep.operators.rule_loops import Instances, RowIndex
from gridcep.plan.context import CLOSES, END, START, Context, ContextAggregate, Throttle
from gridcep.state.tables import (
    Columns,
    by_key,
    enter,
    key_columns,
    keys_in,
    number_columns,
    numbers_in,
    value_columns,
    values_in,
)
from gridcep.state.tracking import Slots, Table, Tracker

_INSTANCE = ("start", "number", "seq", "arrival")
# Of a group: how many came before it, its first event's SEQ, and its planned end or BEGINNING.
_GROUP = ("order", "first_seq", "end")


class _InstanceOperator(Operator):
    """Keeps instances by key. A throttle's pause is an instance too: opened by the event that passes."""

    def __init__(self, stage: Context | Throttle, instances: Instances) -> None:
        super().__init__()
        self.key_names = stage.keys
        self._tracker = Tracker()
        self._keys = key_table(stage.input_schema, stage.keys)
        self._instances = instances

    def _run(self, batch: Batch, closes: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Gives the events' keys, the events that opened an instance, and the numbers of those."""
        keys = slots_of(self._keys, batch, self.key_names)
        self._tracker.touch(keys)
        opened, numbers = self._instances.run(
            times(batch), seqs(batch), keys, closes, self.owners is not None
        )
        if self.owners is not None and len(opened):
            self.owners.assign(keys, batch)
        return keys, opened, numbers

    def _free(self, *touched: Numbers) -> None:
        keys = distinct(np.concatenate(touched))
        self._tracker.touch(keys)
        release(self.owners, self._keys, keys[self._instances.idle(keys)])

    def _first_ends(self, devices: NDArray[np.int32]) -> NDArray[np.int64]:
        keys, places = owned(self.owners, devices)
        return np.asarray(earliest(self._instances.deadlines(keys), places, len(devices)))

    def deadline(self) -> int | None:
        return self._instances.deadline()

    def held(self) -> int:
        return len(self._instances)

    def snapshot(self) -> State:
        keys = self._keys
        table = Table(
            self._tracker, lambda: keys.capacity, self._instances.counts, self._saved, len(keys), self.held()
        )
        return super().snapshot() | {"tables": {"instances": table}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for rows in state["tables"]["instances"]:
            self._load(enter_owned(self.owners, self._keys, rows, self.key_names), rows)
        self._instances.sort_timers(self.owners is not None)

    def _saved(self, slots: Slots) -> Batch:
        return pa.record_batch(self._columns_of(np.repeat(slots, self._instances.counts(slots)), slots))

    def _columns_of(self, keys: Slots, slots: Slots) -> dict[str, pa.Array]:
        """`keys` has each of `slots` once for each of its instances."""
        return key_columns(self._keys.keys(keys)) | number_columns(_INSTANCE, self._instances.listed(slots))

    def _load(self, keys: Slots, rows: Batch) -> None:
        self._instances.load(keys, numbers_in(rows, _INSTANCE))


class ThrottleOperator(_InstanceOperator):
    def __init__(self, stage: Throttle) -> None:
        super().__init__(stage, Instances(stage.pause, overlapping=False))
        self._columns = stage.schema.names

    def push(self, batch: Batch) -> list[Batch]:
        _, passed, _ = self._run(batch, np.zeros(batch.num_rows, np.uint8))
        self._forget()
        return [batch.select(self._columns).take(passed)] if len(passed) else []

    def advance(self, watermark: int) -> list[Batch]:
        self._instances.expire(watermark)
        self._forget()
        return super().advance(watermark)

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        keys, places = owned(self.owners, devices)
        self._instances.expire_keys(keys, times[places])
        self._forget()
        return []

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        return super().outlook(devices)._replace(expiry=self._first_ends(devices))

    def shed(self, count: int) -> int:
        """A key whose pause is forgotten may pass again early."""
        before = self.held()
        self._instances.close_oldest(count, self.now)
        self._forget()
        return before - self.held()

    def _forget(self) -> None:
        keys = self._instances.drain_closed()[0]
        if len(keys):
            self._free(keys)


class ContextOperator(_InstanceOperator):
    def __init__(self, stage: Context) -> None:
        super().__init__(stage, Instances(stage.duration or 0, stage.overlapping))
        self._stage = stage
        self._latest = BEGINNING
        # With time by device: the latest time that each key is known to have reached.
        self._reached: Vector = np.zeros(0, np.int64)
        self._opened = 0
        # Rows that end the instances that were shed, until there is a call that can return them.
        self._unsent: list[Batch] = []

    def push(self, batch: Batch) -> list[Batch]:
        keys, opened, numbers = self._run(batch, flags(batch.column(CLOSES)).view(np.uint8))
        self._latest = _latest_of(self, batch, self._latest)
        if self.owners is not None:
            self._reached = grown(self._reached, self._keys.capacity)
            self._reached[keys] = times(batch)
        self._opened += len(opened)
        # An instance may open and close at one time, so its opening row must leave first.
        openings = [self._openings(batch.take(opened), numbers)] if len(opened) else []
        return [*self._send_unsent(), *openings, *self._closings(keys)]

    def advance(self, watermark: int) -> list[Batch]:
        super().advance(watermark)
        self._instances.expire(watermark)
        return [*self._send_unsent(), *self._closings()]

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        keys, places = owned(self.owners, devices)
        self._instances.expire_keys(keys, times[places])
        self._reached[keys] = np.maximum(self._reached[keys], times[places])
        self._tracker.touch(keys)
        return [*self._send_unsent(), *self._closings()]

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        due = self._first_ends(devices)
        return Outlook(due, due, due)

    def finish(self) -> list[Batch]:
        return self._send_unsent()

    def deadline(self) -> int | None:
        return self.now if self._unsent else super().deadline()

    def shed(self, count: int) -> int:
        """Closes the oldest instances early: with time by device, each at the time of its own key."""
        before = self.held()
        self._instances.close_oldest(count, max(self.now, self._latest))
        self._unsent += self._closings(at_own_times=self.owners is not None)
        return before - self.held()

    def progress(self) -> list[tuple[str, int]]:
        return [(f"instances of {self._stage.name} opened", self._opened)]

    def snapshot(self) -> State:
        return super().snapshot() | {"latest": self._latest, "results": self._unsent}

    def restore(self, state: State) -> None:
        self._latest, self._unsent = state["latest"], list(state["results"])
        super().restore(state)

    def _columns_of(self, keys: Slots, slots: Slots) -> dict[str, pa.Array]:
        reached = {} if self.owners is None else {"reached": column(self._reached[keys], BIGINT)}
        return super()._columns_of(keys, slots) | reached

    def _load(self, keys: Slots, rows: Batch) -> None:
        super()._load(keys, rows)
        if self.owners is not None:
            self._reached = grown(self._reached, self._keys.capacity)
            is_known = "reached" in rows.schema.names
            self._reached[keys] = (
                np.asarray(rows.column("reached")) if is_known else max(self.now, self._latest)
            )

    def _send_unsent(self) -> list[Batch]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def _openings(self, openers: Batch, numbers: Numbers) -> Batch:
        stage, starts = self._stage, times(openers)
        ends = starts + stage.duration if stage.duration else pa.nulls(len(starts), TIMESTAMP)
        taken = openers.select([*stage.keys, *stage.carried]).columns
        own = [starts, numbers, ends, np.zeros(len(starts), bool), starts, seqs(openers)]
        return pa.record_batch([*taken, *own], schema=stage.schema)

    def _closings(self, *touched: Numbers, at_own_times: bool = False) -> list[Batch]:
        keys, starts, numbers, opener_seqs, ends = self._instances.drain_closed()
        results = []
        if len(keys):
            schema = self._stage.schema
            ends = self._reached[keys] if at_own_times else ends
            blanks = [pa.nulls(len(keys), schema.field(name).type) for name in self._stage.carried]
            own = [starts, numbers, ends, np.ones(len(keys), bool), ends, opener_seqs]
            names = self._keys.keys(keys.astype(np.int32))
            results.append(pa.record_batch([*names, *blanks, *own], schema=schema))
        if results or touched:
            self._free(keys, *touched)
        return results


class ContextAggregateOperator(Operator):
    """Groups are chained under their instance, so closing one costs only its own groups."""

    def __init__(self, stage: ContextAggregate) -> None:
        super().__init__()
        self._stage = stage
        self._groups = key_table(stage.input_schema, (*stage.instance, *stage.keys))
        self._instances = key_table(stage.input_schema, stage.instance)
        self._index = RowIndex()
        self._accumulators = Accumulators([named.expr for named in stage.aggregates])
        self._facts: Vector = np.zeros((0, len(_GROUP)), np.int64)
        self._tracker, self._kept = Tracker(), KeptValues(self._groups, self._accumulators)
        self.key_names = stage.instance
        self._started = 0
        self._latest = BEGINNING

    def push(self, batch: Batch) -> list[Batch]:
        self._latest = _latest_of(self, batch, self._latest)
        closing = np.asarray(batch.column(PORT)) == 0
        if not closing.all():
            self._take_in(batch.filter(~closing) if closing.any() else batch)
        # An instance that closes as it opens has no events, and may share its name with one that has.
        closings = batch.filter(closing)
        closings = closings.filter(times(closings) > np.asarray(closings.column(START).view(BIGINT)))
        if not closings.num_rows:
            return []
        instances = known_slots(self._instances, closings, self._stage.instance)
        nothing = np.full(len(instances), NONE, np.int32)
        _, closers, groups = self._index.run(nothing.astype(np.int64), nothing, instances, 0, self.held() + 1)
        ends = times(closings)[closers]
        return self._emit(groups, pa.array(ends, TIMESTAMP), ends - 1)

    def _take_in(self, events: Batch) -> None:
        groups = slots_of(self._groups, events, (*self._stage.instance, *self._stage.keys))
        self._accumulators.update(groups, events)
        self._tracker.touch(groups)
        facts = self._facts = grown(self._facts, self._groups.capacity, NONE)
        unknown = np.flatnonzero(facts[groups, 0] == NONE)
        if not len(unknown):
            return
        firsts = np.sort(unknown[np.unique(groups[unknown], return_index=True)[1]])
        new, openers = groups[firsts], events.take(firsts)
        facts[new, 0] = self._started + np.arange(len(new))
        facts[new, 1] = seqs(openers)
        facts[new, 2] = np.asarray(openers.column(END).view(BIGINT).fill_null(BEGINNING))
        self._started += len(new)
        instances = slots_of(self._instances, openers, self._stage.instance)
        self._index.run(new.astype(np.int64), new, instances, 0, 1)

    def finish(self) -> list[Batch]:
        groups = self._oldest_first()
        ends = self._facts[groups, 2]
        unknown = ends == BEGINNING
        moments = np.where(unknown, max(self.now, self._latest), ends - 1)
        return self._emit(groups, pa.array(ends, TIMESTAMP, mask=unknown), moments)

    def _oldest_first(self) -> Numbers:
        order = self._facts[:, 0]
        groups = np.flatnonzero(order != NONE)
        return groups[np.argsort(order[groups])]

    def _emit(self, groups: Numbers, ends: pa.Array, moments: Numbers) -> list[Batch]:
        if not len(groups):
            return []
        slots = groups.astype(np.int32)
        values = [*self._groups.keys(slots), ends, *self._accumulators.results(slots)]
        result = pa.record_batch([*values, moments, self._facts[groups, 1]], schema=self._stage.schema)
        self._drop(groups)
        return [result]

    def _drop(self, groups: Numbers) -> None:
        slots = groups.astype(np.int32)
        self._accumulators.clear(slots)
        self._groups.release(slots)
        self._facts[groups] = NONE
        self._tracker.touch(slots)
        nothing = np.full(len(groups), NONE, np.int32)
        self._index.run(nothing.astype(np.int64), slots, nothing, 0, 1)
        instances = distinct(self._index.drain_vacated())
        self._instances.release(instances[self._index.empty(instances)])

    def watermark(self) -> int:
        # An instance may still close at `now`, and its result is a microsecond earlier.
        return max(BEGINNING, self.now - 1)

    def held(self) -> int:
        return len(self._groups) + self._accumulators.held()

    def shed(self, count: int) -> int:
        before = self.held()
        self._drop(self._oldest_first()[:count])
        return before - self.held()

    def snapshot(self) -> State:
        tables = {"groups": by_key(self._tracker, self._groups, self._saved), **self._kept.tables()}
        return super().snapshot() | {"tables": tables, "latest": self._latest, "started": self._started}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._latest, self._started = state["latest"], state["started"]
        # A new key table hands out its slots in order, so these are by group.
        instances = [np.zeros(0, np.int32)]
        for rows in state["tables"]["groups"]:
            groups = enter(self._groups, rows)
            self._facts = grown(self._facts, self._groups.capacity, NONE)
            self._facts[groups] = numbers_in(rows, _GROUP)
            self._accumulators.load(groups, values_in(rows))
            instances.append(self._instances.slots(keys_in(rows)[: len(self.key_names)], rows.num_rows))
        self._kept.restore(state["tables"])
        order = self._oldest_first()
        self._index.run(order, order.astype(np.int32), np.concatenate(instances)[order], 0, 1)

    def _saved(self, slots: Slots) -> Columns:
        return number_columns(_GROUP, self._facts[slots]) | value_columns(self._accumulators.save(slots))


def _latest_of(operator: Operator, batch: Batch, before: int) -> int:
    """The latest time of all rows so far."""
    return int(times(batch)[-1]) if operator.owners is None else max(before, int(times(batch).max()))
