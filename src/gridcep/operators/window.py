"""Aggregates over windows. A group is one key in one window; it lives from its first event until due."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute import folds
from gridcep.compute.accumulators import Accumulators
from gridcep.compute.columns import Vector, column, grown, numbers, take
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.operators.contract import Operator
from gridcep.operators.window_shapes import DUE, FIRST_SEQ, FIRST_TIME, LAST_SEQ, LAST_TIME, shape_of
from gridcep.plan.window import Counted, Hopping, Whole, Window

# Pairs of an event and a window handled at a time, and rows in a batch of results.
_MOST_AT_ONCE = 1 << 17


class WindowOperator(Operator):
    """Results leave in the order of their windows' ends, then of their first events, then of their keys."""

    def __init__(self, stage: Window) -> None:
        super().__init__()
        self._stage = stage
        self._shape = shape_of(stage)
        self._table = KeyTable([*(stage.input_schema.field(key).type for key in stage.keys), BIGINT])
        self._accumulators = Accumulators([aggregate.expr for aggregate in stage.aggregates])
        self._groups: Vector = np.zeros((0, DUE + 1), np.int64)
        # No group is due before this.
        self._next_due = FOREVER
        self._finished = False

    def push(self, batch: Batch) -> list[Batch]:
        results = []
        step = max(1, _MOST_AT_ONCE // self._shape.overlap)
        for start in range(0, batch.num_rows, step):
            part = batch if batch.num_rows <= step else batch.slice(start, step)
            moments = times(part)
            self._add(part, moments)
            results += self.advance(int(moments[-1]))
        return results

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        if self.now < self._next_due or self._next_due == FOREVER:
            return []
        live = self._table.live()
        due = self._groups[live, DUE]
        ripe = due <= min(self.now, FOREVER - 1)
        self._next_due = int(due[~ripe].min(initial=FOREVER))
        return self._close(live[ripe])

    def finish(self) -> list[Batch]:
        stage = self._stage
        if isinstance(stage.shape, Whole) and not stage.keys and not self._finished:
            # Without GROUP BY there is one row, even for no events.
            self._slots([], np.zeros(1, np.int64))
        self._finished, self._next_due = True, FOREVER
        return self._close(self._table.live())

    def watermark(self) -> int:
        return BEGINNING if isinstance(self._stage.shape, Whole) and not self._finished else self.now

    def deadline(self) -> int | None:
        return None if self._next_due == FOREVER else self._next_due

    def held(self) -> int:
        return len(self._table) + self._accumulators.held() + self._shape.held()

    def snapshot(self) -> State:
        return super().snapshot() | {
            "table": self._table.snapshot(),
            "groups": self._groups[self._table.live()],
            "accumulators": self._accumulators.snapshot(),
            "shape": self._shape.snapshot(),
            "finished": self._finished,
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._table.restore(state["table"])
        self._groups = grown(self._groups, self._table.capacity)
        self._groups[self._table.live()] = state["groups"]
        self._accumulators.restore(state["accumulators"])
        self._shape.restore(state["shape"])
        self._next_due = int(state["groups"][:, DUE].min(initial=FOREVER))
        self._finished = state["finished"]

    def _slots(self, keys: list[pa.Array], windows: Vector) -> Vector:
        slots: Vector = self._table.slots([*keys, column(windows, BIGINT)])
        self._groups = grown(self._groups, self._table.capacity)
        return slots

    def _add(self, batch: Batch, moments: Vector) -> None:
        keys, positions = [batch.column(key) for key in self._stage.keys], seqs(batch)
        rows, windows = self._shape.assign(keys, moments)
        if rows is not None:
            keys, moments, positions = [take(key, rows) for key in keys], moments[rows], positions[rows]
        slots, firsts = self._slots(keys, windows), np.empty(len(windows), np.int64)
        firsts = firsts[: folds.track_groups(slots, moments, positions, self._groups, firsts)]
        self._accumulators.update(slots, batch, rows)
        if isinstance(self._stage.shape, Hopping | Whole):
            # Their ends are fixed, so only a new group needs to learn its own.
            slots, windows = slots[firsts], windows[firsts]
        if len(slots):
            due = self._groups[slots, DUE] = self._shape.due(windows, self._groups, slots)
            self._next_due = min(self._next_due, int(due.min()))

    def _close(self, slots: Vector) -> list[Batch]:
        if not len(slots):
            return []
        slots = self._in_order(slots)
        results = [
            self._results(slots[at : at + _MOST_AT_ONCE]) for at in range(0, len(slots), _MOST_AT_ONCE)
        ]
        self._accumulators.clear(slots)
        self._table.release(slots)
        self._groups[slots] = 0
        return results

    def _in_order(self, slots: Vector) -> Vector:
        # A counted window ends with an event, so events of equal time have an order.
        ends = (LAST_SEQ, DUE) if isinstance(self._stage.shape, Counted) else (DUE,)
        parts = [self._groups[slots, part] for part in (FIRST_SEQ, FIRST_TIME, *ends)]
        order = np.lexsort(parts)
        alike = np.flatnonzero(np.diff(parts[0][order]) == 0)
        for part in parts[1:]:
            alike = alike[part[order[alike]] == part[order[alike + 1]]]
        if len(alike):
            # Their first events were made of one event. Slots are reused, so only keys give a firm order.
            columns = [*reversed(parts), *self._table.keys(slots)]
            table = pa.table({str(number): values for number, values in enumerate(columns)})
            order = np.asarray(pc.sort_indices(table, [(name, "ascending") for name in table.column_names]))
        return slots[order]

    def _results(self, slots: Vector) -> Batch:
        *keys, windows = self._table.keys(slots)
        groups, shape = self._groups[slots], self._stage.shape
        starts, ends = self._shape.bounds(numbers(windows), groups)
        self._shape.closed(keys, numbers(windows))
        if isinstance(shape, Whole):
            bounds, moments = [pa.nulls(len(slots), TIMESTAMP)] * 2, groups[:, LAST_TIME]
        else:
            bounds = [column(starts, TIMESTAMP), column(ends, TIMESTAMP)]
            moments = np.minimum(groups[:, DUE], self.now) if isinstance(shape, Counted) else ends - 1
        hidden = [column(moments, BIGINT), column(groups[:, FIRST_SEQ], BIGINT)]
        arrays = [*keys, *bounds, *self._accumulators.results(slots), *hidden]
        return pa.RecordBatch.from_arrays(arrays, schema=self._stage.schema)
