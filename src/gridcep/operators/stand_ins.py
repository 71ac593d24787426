"""The keys of a roster that have never been heard, while each device keeps its own time."""

import heapq

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.matcher.trails import appended
from gridcep.model.events import TIME, Batch, times
from gridcep.model.time import BEGINNING
from gridcep.operators.keyed import NONE
from gridcep.operators.row_store import RowStore
from gridcep.state.tables import event_column
from gridcep.state.tracking import Table, Tracker


class StandIns:
    """Holds each such key's row of the roster, by its slot there.

    The row stands in for an event at `start`, or at its own time if that is later.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self.start: int | None = None
        self._count = 0
        self._row_store = RowStore(self._schema)
        # For each slot: its row's position in the row store, or NONE.
        self._positions = np.empty(0, np.int64)
        self._known = 0
        # A heap of (when they joined, a tie-breaker, slots). Those heard since are passed over.
        self._queue: list[tuple[int, int, NDArray[np.int32]]] = []
        self._tracker = Tracker()

    def __len__(self) -> int:
        return self._count

    def add(self, slots: NDArray[np.int32], rows: Batch) -> None:
        """Each slot may come only once."""
        if (more := int(slots.max()) + 1 - self._known) > 0:
            self._positions = appended(self._positions, self._known, np.full(more, NONE))
            self._known += more
        self._positions[slots] = self._row_store.add(rows) + np.arange(len(slots))
        self._count += len(slots)
        self._tracker.touch(slots)
        order = np.argsort(times(rows), kind="stable")
        moments, firsts = np.unique(times(rows)[order], return_index=True)
        for moment, group in zip(moments.tolist(), np.split(slots[order], firsts[1:]), strict=True):
            heapq.heappush(self._queue, (moment, int(group[0]), group))

    def waiting(self, slots: NDArray[np.int32]) -> NDArray[np.bool_]:
        found = slots < self._known
        found[found] = self._positions[slots[found]] != NONE
        return found

    def earliest(self) -> int | None:
        """A time that no stand-in lies before."""
        return max(self.start, self._queue[0][0]) if self._queue and self.start is not None else None

    def take(self, slots: NDArray[np.int32]) -> Batch:
        """Removes these distinct waiting slots, and gives their stand-in events."""
        rows = self._row_store.take(self._positions[slots])
        self._positions[slots] = NONE
        self._count -= len(slots)
        self._tracker.touch(slots)
        if not self._count:
            # The positions stay, or each key that joins later would pay for a new array.
            self._row_store, self._queue = RowStore(self._schema), []
        moments = np.maximum(times(rows), BEGINNING if self.start is None else self.start)
        return rows.set_column(rows.schema.get_field_index(TIME), TIME, pa.array(moments))

    def take_until(self, time: int) -> Batch | None:
        """Removes and gives the stand-ins up to this time."""
        groups = []
        while (earliest := self.earliest()) is not None and earliest <= time:
            groups.append(heapq.heappop(self._queue)[-1])
        slots = np.concatenate(groups) if groups else np.empty(0, np.int32)
        slots = slots[self.waiting(slots)]
        return self.take(slots) if len(slots) else None

    def shed(self, count: int) -> int:
        slots = self._oldest_first()[:count]
        self.take(slots)
        return len(slots)

    def save(self) -> Table:
        """The rows as they were added."""

        def rows(slots: NDArray[np.int32]) -> Batch:
            return pa.record_batch(event_column(self._row_store.take(self._positions[slots])))

        return Table(self._tracker, lambda: self._known, self.waiting, rows, self._count)

    def _oldest_first(self) -> NDArray[np.int32]:
        slots = np.flatnonzero(self._positions[: self._known] != NONE).astype(np.int32)
        return slots[np.argsort(self._positions[slots])]
