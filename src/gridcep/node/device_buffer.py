"""Events that wait for the time of their own devices. Any of them may leave, in any order."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import Batch, times
from gridcep.model.time import FOREVER
from gridcep.operators.shelf import RowShelf

# The columns of an event's record. SINCE is the serial of the first clocks after it. It may be free to leave
# once the watermark of the port AWAITED reaches BY_WATERMARK, or its clock BY_WALL.
DEVICE, TIME, PORT, AWAITED, SINCE, BY_WATERMARK, BY_WALL = range(7)
_GONE = -1


class DeviceBuffer:
    """Events are known by position. One that has left keeps its position until most have."""

    def __init__(self, schema: pa.Schema) -> None:
        self.rows = 0
        self._schema = schema
        self._shelf = RowShelf(schema)
        self._records = np.empty((7, 16), np.int64)
        self._stamped = 0

    @property
    def records(self) -> NDArray[np.int64]:
        """By column, then position."""
        return self._records[:, : len(self._shelf)]

    def add(self, batch: Batch, devices: NDArray[np.int32], port: int) -> None:
        first = self._shelf.add(batch)
        if (size := len(self._shelf)) > self._records.shape[1]:
            larger = np.empty((7, 2 * size), np.int64)
            larger[:, :first] = self._records[:, :first]
            self._records = larger
        own = self._records[:, first:size]
        own[DEVICE], own[TIME], own[PORT:SINCE], own[SINCE:] = devices, times(batch), port, FOREVER
        self.rows += batch.num_rows

    def stamp(self, port: int, serial: int, devices: NDArray[np.int32] | None = None) -> NDArray[np.int64]:
        """Dates a port's new events, or those of some devices only, and gives their devices."""
        own = self._records[:, self._stamped : len(self._shelf)]
        new = (own[SINCE] == FOREVER) & (own[DEVICE] != _GONE)
        chosen = new & (own[PORT] == port)
        if devices is not None:
            chosen &= np.isin(own[DEVICE], devices)
        own[SINCE, chosen] = serial
        left = new & ~chosen
        self._stamped += int(left.argmax()) if left.any() else len(left)
        return np.asarray(own[DEVICE, chosen])

    def of_devices(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The positions of the events of the devices that a mask marks. Its last entry must be false."""
        return np.flatnonzero(chosen[self.records[DEVICE]])

    def waiting(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.records[DEVICE] != _GONE)

    def events(self, positions: NDArray[np.int64]) -> Batch:
        return self._shelf.take(positions)

    def remove(self, positions: NDArray[np.int64]) -> None:
        """All positions may change."""
        self.rows -= len(positions)
        self._records[DEVICE, positions], self._records[BY_WATERMARK:, positions] = _GONE, FOREVER
        if not self.rows:
            self._shelf, self._stamped = RowShelf(self._schema), 0
            if self._records.shape[1] > 1 << 16:
                self._records = np.empty((7, 16), np.int64)
        elif len(self._shelf) > 2 * self.rows + 64:
            kept = self.waiting()
            self._stamped = int(kept.searchsorted(self._stamped))
            self._records = self._records[:, kept].copy()
            self._shelf.compact(kept)
