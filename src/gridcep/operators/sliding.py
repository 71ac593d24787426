"""Hopping windows of a fixed length, as frames that slide across each key's rows."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.calendar import Periods
from gridcep.compute.columns import Vector, column
from gridcep.compute.partitions import DUE
from gridcep.model.events import SEQ, Batch, times
from gridcep.model.expr import Aggregate, Column, Expr
from gridcep.model.state import State
from gridcep.model.time import DAY, FOREVER
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.frames import Frames
from gridcep.operators.keyed import enter_owned, key_table, owned, release, slots_of
from gridcep.operators.owners import earliest
from gridcep.operators.sorting import time_order
from gridcep.plan.over import NTH, Frame, Framed
from gridcep.plan.sliding import Sliding
from gridcep.state.tables import by_key
from gridcep.state.tracking import Slots, Tracker

_ROWS_AT_ONCE = 1 << 16


class SlidingOperator(Operator):
    """Results leave in the order of their windows' ends, and then of their first events' positions."""

    def __init__(self, stage: Sliding) -> None:
        super().__init__()
        self._stage, self.key_names, shape = stage, stage.keys, stage.shape
        self._size, self._slide = shape.size.micros + shape.size.days * DAY, shape.slide.micros
        self._first_end = (
            int(Periods(shape.slide, stage.timezone, shape.offset).starts(np.zeros(1, np.int64))[0])
            + self._size
        )
        self._keys, self._tracker = key_table(stage.input_schema, stage.keys), Tracker()
        first_seq = Aggregate(BIGINT, (Column(BIGINT, SEQ),), "first")
        self._frames = Frames([*(_framed(named.expr) for named in stage.aggregates), _framed(first_seq)])
        self._next_due = FOREVER

    def push(self, batch: Batch) -> list[Batch]:
        slots = slots_of(self._keys, batch, self._stage.keys)
        self._frames.partitions.reserve(self._keys.capacity)
        self._frames.keep(slots, batch, self._first_end, self._slide)
        self._tracker.touch(slots)
        if self.owners is not None:
            self.owners.assign(slots, batch)
            return []
        self._next_due = int(self._frames.records[slots, DUE].min(initial=self._next_due))
        return self.advance(int(times(batch)[-1]))

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        if self.now < self._next_due:
            return []
        results = self._close(live := self._keys.live(), np.full(len(live), self.now))
        self._next_due = int(self._frames.records[self._keys.live(), DUE].min(initial=FOREVER))
        return results

    def finish(self) -> list[Batch]:
        self._next_due = FOREVER
        return self._close(live := self._keys.live(), np.full(len(live), FOREVER))

    def deadline(self) -> int | None:
        return None if self._next_due == FOREVER else self._next_due

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        slots, places = owned(self.owners, devices)
        return self._close(slots, times[places])

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        slots, places = owned(self.owners, devices)
        due = earliest(self._frames.records[slots, DUE], places, len(devices))
        return Outlook(due, due, due - (due != FOREVER))

    def held(self) -> int:
        return int(self._frames.partitions.kept)

    def snapshot(self) -> State:
        partitions = by_key(self._tracker, self._keys, self._frames.save, self.held())
        return super().snapshot() | {"tables": {"partitions": partitions}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for rows in state["tables"]["partitions"]:
            slots = enter_owned(self.owners, self._keys, rows, self._stage.keys)
            self._frames.partitions.reserve(self._keys.capacity)
            self._frames.load(slots, rows)
            self._next_due = int(self._frames.records[slots, DUE].min(initial=self._next_due))

    def _close(self, slots: Slots, now: Vector) -> list[Batch]:
        results, now = [], np.minimum(now, FOREVER - 1)
        while (is_due := (due := self._frames.records[slots, DUE]) <= now).any():
            slots, now = slots[is_due], now[is_due]
            # A stretch of time in which all keys together have only so many windows.
            until = np.minimum(
                now, int(due[is_due].min()) + min(self._size, _ROWS_AT_ONCE // len(slots) * self._slide)
            )
            self._tracker.touch(slots)
            owners, (ends, (*values, firsts)) = self._frames.slide(slots, until, self._size, self._slide)
            bounds = column(ends - self._size, TIMESTAMP), column(ends, TIMESTAMP)
            arrays = [*self._keys.keys(owners), *bounds, *values, column(ends - 1, BIGINT), firsts]
            rows = pa.RecordBatch.from_arrays(arrays, schema=self._stage.schema)
            results.append(
                rows if (order := time_order(rows, self._stage.keys)) is None else rows.take(order)
            )
            is_empty = self._frames.records[slots, DUE] == FOREVER
            self._frames.partitions.clear(slots[is_empty])
            release(self.owners, self._keys, slots[is_empty])
            slots, now = slots[~is_empty], now[~is_empty]
        if self._frames.is_wasteful(len(self._keys)):
            self._frames.tidy(self._keys.live())
        return results


def _framed(call: Expr) -> Framed:
    """The edges of its frame come from the window."""
    assert isinstance(call, Aggregate)
    if call.function in ("first", "last") and not call.distinct:
        n = 1 if call.function == "first" else -1
        return Framed(call.type, call.args, NTH, frame=Frame(False, -1, -1), n=n, ignores_nulls=True)
    return Framed(call.type, call.args, call.function, call.distinct, frame=Frame(False, -1, -1))
