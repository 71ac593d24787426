"""Opens and closes the instances of a context, aggregates over them, and throttles."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.accumulators import Accumulators
from gridcep.compute.columns import Vector, flags, grown
from gridcep.model.events import PORT, Batch, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.keyed import (
    NONE,
    Numbers,
    assign_all,
    distinct,
    key_table,
    known_slots,
    load,
    owned,
    release,
    save,
    slots_of,
)
from gridcep.operators.owners import earliest
from gridcep.operators.rule_loops import Instances, RowIndex, Table
from gridcep.plan.context import CLOSES, END, START, Context, ContextAggregate, Throttle


class _InstanceOperator(Operator):
    """Keeps instances by key. A throttle's pause is an instance too: opened by the event that passes."""

    def __init__(self, stage: Context | Throttle, instances: Instances) -> None:
        super().__init__()
        self._key_names = stage.keys
        self._keys = key_table(stage.input_schema, stage.keys)
        self._instances = instances

    def _run(self, batch: Batch, closes: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Gives the events' keys, the events that opened an instance, and the numbers of those."""
        keys = slots_of(self._keys, batch, self._key_names)
        opened, numbers = self._instances.run(
            times(batch), seqs(batch), keys, closes, self.owners is not None
        )
        if self.owners is not None and len(opened):
            self.owners.assign(keys, batch)
        return keys, opened, numbers

    def _free(self, *touched: Numbers) -> None:
        keys = distinct(np.concatenate(touched))
        release(self.owners, self._keys, keys[self._instances.idle(keys)])

    def _first_ends(self, devices: NDArray[np.int32]) -> NDArray[np.int64]:
        keys, places = owned(self.owners, devices)
        return np.asarray(earliest(self._instances.deadlines(keys), places, len(devices)))

    def deadline(self) -> int | None:
        return self._instances.deadline()

    def held(self) -> int:
        return len(self._instances)

    def snapshot(self) -> State:
        if not self.held():
            return super().snapshot()
        state = super().snapshot() | {"instances": save(self._instances), "keys": self._keys.snapshot()}
        return state if self.owners is None else state | {"by_device": True}

    def restore(self, state: State) -> None:
        super().restore(state)
        if "instances" in state:
            load(self._instances, state["instances"])
            self._keys.restore(state["keys"])
            assign_all(self.owners, self._keys, self._key_names)
            if self.owners is None and "by_device" in state:
                self._instances.sort_timers()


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
        state = super().snapshot() | {"latest": self._latest, "unsent": self._unsent}
        return state if self.owners is None else state | {"reached": self._reached[self._keys.live()]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._latest, self._unsent = state["latest"], state["unsent"]
        if self.owners is not None:
            self._reached = grown(self._reached, self._keys.capacity)
            self._reached[self._keys.live()] = state.get("reached", max(self.now, self._latest))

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
        # For each group: how many came before it, its first event's SEQ, and its planned end or BEGINNING.
        self._facts = Table(3)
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
        self._facts.reserve(self._groups.capacity)
        facts = self._facts.view()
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
        ends = self._facts.view()[groups, 2]
        unknown = ends == BEGINNING
        moments = np.where(unknown, max(self.now, self._latest), ends - 1)
        return self._emit(groups, pa.array(ends, TIMESTAMP, mask=unknown), moments)

    def _oldest_first(self) -> Numbers:
        order = self._facts.view()[:, 0]
        groups = np.flatnonzero(order != NONE)
        return groups[np.argsort(order[groups])]

    def _emit(self, groups: Numbers, ends: pa.Array, moments: Numbers) -> list[Batch]:
        if not len(groups):
            return []
        slots = groups.astype(np.int32)
        values = [*self._groups.keys(slots), ends, *self._accumulators.results(slots)]
        result = pa.record_batch([*values, moments, self._facts.view()[groups, 1]], schema=self._stage.schema)
        self._drop(groups)
        return [result]

    def _drop(self, groups: Numbers) -> None:
        slots = groups.astype(np.int32)
        self._accumulators.clear(slots)
        self._groups.release(slots)
        self._facts.view()[groups] = NONE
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
        state = super().snapshot() | {"latest": self._latest, "started": self._started}
        if not self.held():
            return state
        return state | {
            "groups": self._groups.snapshot(),
            "instances": self._instances.snapshot(),
            "index": save(self._index),
            "accumulators": self._accumulators.snapshot(),
            "facts": self._facts.view(),
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._latest, self._started = state["latest"], state["started"]
        if "groups" in state:
            self._groups.restore(state["groups"])
            self._instances.restore(state["instances"])
            load(self._index, state["index"])
            self._accumulators.restore(state["accumulators"])
            self._facts.load(state["facts"])


def _latest_of(operator: Operator, batch: Batch, before: int) -> int:
    """The latest time of all rows so far."""
    return int(times(batch)[-1]) if operator.owners is None else max(before, int(times(batch).max()))
