"""Aggregates over windows. A group is one key in one window; it lives from its first event until due."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.compute import folds
from gridcep.compute.accumulators import Accumulators
from gridcep.compute.aggregates import depends_on_order
from gridcep.compute.columns import Vector, column, grown, numbers, take
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch, seqs, times
from gridcep.model.expr import Aggregate
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.kept_values import KeptValues
from gridcep.operators.keyed import enter_owned, owned, release
from gridcep.operators.owners import Owners, earliest
from gridcep.operators.window_shapes import (
    DUE,
    FIRST_SEQ,
    FIRST_TIME,
    GROUP_RECORD,
    LAST_SEQ,
    LAST_TIME,
    shape_of,
)
from gridcep.plan.window import Counted, Hopping, Whole, Window
from gridcep.state.tables import Columns, by_key, number_columns, numbers_in, value_columns, values_in
from gridcep.state.tracking import Tracker

# Pairs of an event and a window handled at a time, and rows in a batch of results.
_MOST_AT_ONCE = 1 << 17
# The groups that close in one slice of work.
_SLICE = 8192


class WindowOperator(Operator):
    """Results leave in the order of their windows' ends, then of their first events, then of their keys.

    With time by device, a push closes only the counted windows that it fills.
    """

    def __init__(self, stage: Window) -> None:
        super().__init__()
        self._stage = stage
        self._shape = shape_of(stage)
        self._table = KeyTable([*(stage.input_schema.field(key).type for key in stage.keys), BIGINT])
        self._accumulators = Accumulators([aggregate.expr for aggregate in stage.aggregates])
        self._groups: Vector = np.zeros((0, DUE + 1), np.int64)
        # No group is due before this.
        self._next_due = FOREVER
        # The groups that are due and wait for their slice, in order.
        self._closing: Vector = np.empty(0, np.int32)
        self._finished = False
        self._tracker, self._kept = Tracker(), KeptValues(self._table, self._accumulators)
        self.key_names = stage.keys

    @property
    def takes_stragglers(self) -> bool:
        """Whether a row may come after later ones, until time reaches its `first_due`."""
        return isinstance(self._stage.shape, Hopping | Whole) and not any(
            isinstance(named.expr, Aggregate) and depends_on_order(named.expr.function)
            for named in self._stage.aggregates
        )

    @property
    def behind(self) -> bool:
        return self.owners is None and bool(
            len(self._closing) or self._next_due <= min(self.now, FOREVER - 1)
        )

    def first_due(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """The earliest end among the hopping windows that hold each time. FOREVER if there is none."""
        return self._shape.first_due(times)

    def push(self, batch: Batch) -> list[Batch]:
        results = []
        step = max(1, _MOST_AT_ONCE // self._shape.overlap)
        for start in range(0, batch.num_rows, step):
            part = batch if batch.num_rows <= step else batch.slice(start, step)
            moments = times(part)
            slots = self._add(part, moments)
            if self.owners is None:
                results += self.advance(int(moments[-1]))
            elif isinstance(self._stage.shape, Counted):
                results += self._close(np.unique(slots[self._groups[slots, DUE] != FOREVER]))
        return results

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        if not len(self._closing) and self._next_due <= min(self.now, FOREVER - 1):
            live = self._table.live()
            due = self._groups[live, DUE]
            ripe = due <= min(self.now, FOREVER - 1)
            self._next_due = int(due[~ripe].min(initial=FOREVER))
            self._closing = self._in_order(live[ripe])
        count = _SLICE if self.sliced and not isinstance(self._stage.shape, Counted) else len(self._closing)
        slots, self._closing = self._closing[:count], self._closing[count:]
        return self._close(slots, in_order=True)

    def finish(self) -> list[Batch]:
        stage = self._stage
        if isinstance(stage.shape, Whole) and not stage.keys and not self._finished:
            # Without GROUP BY there is one row, even for no events.
            self._slots([], np.zeros(1, np.int64))
        self._finished, self._next_due, self._closing = True, FOREVER, self._closing[:0]
        return self._close(self._table.live())

    def watermark(self) -> int:
        if isinstance(self._stage.shape, Whole) and not self._finished:
            return BEGINNING
        return min(self.now, self._first_due() - 1) if self.behind else self.now

    def deadline(self) -> int | None:
        return None if self._first_due() == FOREVER else self._first_due()

    def keep_time_by_device(self, owners: Owners) -> None:
        super().keep_time_by_device(owners)
        self._shape.sorted_times = False

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        slots, places = owned(self.owners, devices)
        return self._close(slots[self._groups[slots, DUE] <= np.minimum(times, FOREVER - 1)[places]])

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        if isinstance(self._stage.shape, Counted):
            return super().outlook(devices)
        slots, places = owned(self.owners, devices)
        due = earliest(self._groups[slots, DUE], places, len(devices))
        if isinstance(self._stage.shape, Whole):
            return Outlook(due, due, earliest(self._groups[slots, LAST_TIME], places, len(devices)))
        return Outlook(due, due, due - (due != FOREVER))

    def held(self) -> int:
        return len(self._table) + self._accumulators.held() + self._shape.held()

    def snapshot(self) -> State:
        """The last column of a group's key is the number of its window."""
        groups = by_key(self._tracker, self._table, self._saved)
        tables = {"groups": groups, "keys": self._shape.save(), **self._kept.tables()}
        return super().snapshot() | {"tables": tables, "finished": self._finished}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._finished = state["finished"]
        for rows in state["tables"]["keys"]:
            self._shape.load(rows)
        for rows in state["tables"]["groups"]:
            slots = enter_owned(self.owners, self._table, rows, self._stage.keys)
            self._groups = grown(self._groups, self._table.capacity)
            self._groups[slots] = numbers_in(rows, GROUP_RECORD)
            self._accumulators.load(slots, values_in(rows))
            self._next_due = int(self._groups[slots, DUE].min(initial=self._next_due))
        self._kept.restore(state["tables"])

    def _saved(self, slots: Vector) -> Columns:
        records = number_columns(GROUP_RECORD, self._groups.take(slots, axis=0))
        return records | value_columns(self._accumulators.save(slots))

    def _slots(self, keys: list[pa.Array], windows: Vector) -> Vector:
        slots: Vector = self._table.slots([*keys, column(windows, BIGINT)])
        self._groups = grown(self._groups, self._table.capacity)
        self._tracker.touch(slots)
        return slots

    def _add(self, batch: Batch, moments: Vector) -> Vector:
        """Gives the groups whose end it has set, some maybe twice."""
        keys, positions = [batch.column(key) for key in self._stage.keys], seqs(batch)
        rows, windows = self._shape.assign(keys, moments)
        if rows is not None:
            keys, moments, positions = [take(key, rows) for key in keys], moments[rows], positions[rows]
        slots, firsts = self._slots(keys, windows), np.empty(len(windows), np.int64)
        fixed = isinstance(self._stage.shape, Hopping | Whole)
        unsorted = fixed and (self.owners is not None or (len(moments) and moments[0] < self.now))
        track = folds.track_unsorted if unsorted else folds.track_groups
        firsts = firsts[: track(slots, moments, positions, self._groups, firsts)]
        if self.owners is not None and len(firsts):
            openers = pa.record_batch([take(key, firsts) for key in keys], names=list(self._stage.keys))
            self.owners.assign(slots[firsts], openers)
        self._accumulators.update(slots, batch, rows)
        if fixed:
            # Their ends are fixed, so only a new group needs to learn its own.
            slots, windows = slots[firsts], windows[firsts]
        if len(slots):
            due = self._groups[slots, DUE] = self._shape.due(windows, self._groups, slots)
            self._next_due = min(self._next_due, int(due.min()))
        return slots

    def _first_due(self) -> int:
        return int(self._groups[self._closing[0], DUE]) if len(self._closing) else self._next_due

    def _close(self, slots: Vector, *, in_order: bool = False) -> list[Batch]:
        if not len(slots):
            return []
        slots = slots if in_order else self._in_order(slots)
        results = [
            self._results(slots[at : at + _MOST_AT_ONCE]) for at in range(0, len(slots), _MOST_AT_ONCE)
        ]
        self._accumulators.clear(slots)
        release(self.owners, self._table, slots)
        self._groups[slots] = 0
        self._tracker.touch(slots)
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
            moments = ends - 1
            if isinstance(shape, Counted):
                moments = np.where(groups[:, DUE] == FOREVER, np.maximum(ends, self.now), ends)
        hidden = [column(moments, BIGINT), column(groups[:, FIRST_SEQ], BIGINT)]
        arrays = [*keys, *bounds, *self._accumulators.results(slots), *hidden]
        return pa.RecordBatch.from_arrays(arrays, schema=self._stage.schema)
