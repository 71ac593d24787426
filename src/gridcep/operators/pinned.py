"""The operators of pinned queries."""

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, numbers, present
from gridcep.compute.evaluate import evaluate
from gridcep.compute.keys import KeyTable
from gridcep.model.events import SEQ, TIME, Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT
from gridcep.operators.basic import SortOperator
from gridcep.operators.window import WindowOperator
from gridcep.operators.window_shapes import DUE, FIRST_TIME, Memberships, Shape
from gridcep.plan.pinned import PinnedGroups, PinnedSort


class _Computed(Shape):
    def __init__(self, stage: PinnedGroups, table: KeyTable) -> None:
        self._stage, self._table = stage, table

    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        return Memberships(None, np.zeros(len(times), np.int64))

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        columns = [*self._table.keys(slots)[:-1], column(groups[slots, FIRST_TIME], BIGINT)]
        firsts = pa.record_batch(columns, names=[*self._stage.keys, TIME])
        return np.asarray(evaluate(self._stage.closes, firsts).view(BIGINT))


class PinnedGroupsOperator(WindowOperator):
    def __init__(self, stage: PinnedGroups) -> None:
        super().__init__(stage)
        self._shape = _Computed(stage, self._table)

    def restore(self, state: State) -> None:
        """The groups may have been saved without a closing time."""
        super().restore(state)
        if len(slots := self._table.live()):
            due = self._groups[slots, DUE] = self._shape.due(np.zeros_like(slots), self._groups, slots)
            self._next_due = int(due.min())


class PinnedSortOperator(SortOperator):
    def __init__(self, stage: PinnedSort) -> None:
        super().__init__(stage)
        self._lag, self._time = stage.lag, stage.time_column
        # The least time among the rows that it holds, and how many have left.
        self._least, self._sent = FOREVER, 0

    def push(self, batch: Batch) -> list[Batch]:
        super().push(batch)
        self._least = min(self._least, int(self._times(batch).min()))
        return self.advance(int(times(batch)[-1]))

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        return self._take(self._complete_before() - 1) if self.behind else []

    @property
    def behind(self) -> bool:
        return self._least < self._complete_before()

    def finish(self) -> list[Batch]:
        return self._take(FOREVER) if self._rows else []

    def watermark(self) -> int:
        return min(self._least, self._complete_before())

    def deadline(self) -> int | None:
        return None if self._least == FOREVER else self._least + self._lag + 1

    def snapshot(self) -> State:
        return super().snapshot() | {"sent": self._sent}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._sent = state.get("sent", 0)
        self._least = min((int(self._times(rows).min()) for rows in self._batches), default=FOREVER)

    def _complete_before(self) -> int:
        return self.now if self.now in (BEGINNING, FOREVER) else max(BEGINNING, self.now - self._lag)

    def _times(self, rows: Batch) -> Vector:
        """A row without a time is sorted last, so it waits for the end."""
        values = rows.column(self._time)
        return np.where(present(values), numbers(values.cast(BIGINT)), FOREVER)

    def _take(self, last: int) -> list[Batch]:
        rows = self._sorted()
        moments = self._times(rows)
        count = int(np.searchsorted(moments, last, "right"))
        self._batches = [rows.slice(count)] if count < rows.num_rows else []
        self._rows, self._least = rows.num_rows - count, int(moments[count:].min(initial=FOREVER))
        moments = moments[:count]
        known = moments != FOREVER
        # Those without a time take the latest.
        moments = np.where(known, moments, moments.max(where=known, initial=self._complete_before()))
        replaced = {TIME: column(moments, BIGINT), SEQ: column(self._sent + np.arange(count), BIGINT)}
        self._sent += count
        columns = [replaced.get(name, rows.column(name)[:count]) for name in rows.schema.names]
        return [pa.RecordBatch.from_arrays(columns, schema=self._stage.schema)]
