"""Events that wait for the time of their own devices. Any of them may leave, in any order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gridcep.model import events as columns
from gridcep.model.events import Batch, seqs, times
from gridcep.model.time import FOREVER
from gridcep.node import sweeps
from gridcep.node.device_clocks import Wait
from gridcep.node.sweeps import AWAITED, BY_WALL, BY_WATERMARK, DEVICE, PORT, SINCE, TIME
from gridcep.operators.ordering import sort_order
from gridcep.operators.row_store import RowStore
from gridcep.plan.stage import Stage

Longs = NDArray[np.int64]

_GONE = -1


class DeviceBuffer:
    """Events are known by position. One that has left keeps its position until most have."""

    def __init__(self, stage: Stage) -> None:
        self.rows = 0
        self._schema, self._tie_keys = stage.input_schema, stage.tie_keys
        self._row_store = RowStore(self._schema)
        self._records = np.empty((7, 16), np.int64)
        self._stamped = 0

    @property
    def records(self) -> Longs:
        """By column, then position."""
        return self._records[:, : len(self._row_store)]

    def add(self, batch: Batch, devices: NDArray[np.int32], port: int) -> None:
        first = self._row_store.add(batch)
        if (size := len(self._row_store)) > self._records.shape[1]:
            larger = np.empty((7, 2 * size), np.int64)
            larger[:, :first] = self._records[:, :first]
            self._records = larger
        own = self._records[:, first:size]
        own[DEVICE], own[TIME], own[PORT:SINCE], own[SINCE:] = devices, times(batch), port, FOREVER
        self.rows += batch.num_rows

    def stamp(self, port: int, serial: int, devices: NDArray[np.int32] | None = None) -> Longs:
        """Dates a port's new events, or those of some devices only, and gives their devices."""
        own = self._records[:, self._stamped : len(self._row_store)]
        new = (own[SINCE] == FOREVER) & (own[DEVICE] != _GONE)
        chosen = new & (own[PORT] == port)
        if devices is not None:
            chosen &= np.isin(own[DEVICE], devices)
        own[SINCE, chosen], own[BY_WATERMARK:, chosen] = serial, FOREVER
        left = new & ~chosen
        self._stamped += int(left.argmax()) if left.any() else len(left)
        return np.asarray(own[DEVICE, chosen])

    def set_alarms(self, positions: Longs, held: NDArray[np.bool_], waits: Sequence[Wait]) -> list[Wait]:
        """Each held event gets the alarms of the first of `waits` that holds it. Gives those shares."""
        records, unassigned, shares = self.records, held.copy(), []
        records[BY_WATERMARK:, positions] = FOREVER
        for wait in waits:
            own = unassigned & wait.waits
            unassigned &= ~own
            records[AWAITED, positions[own]] = wait.port
            records[BY_WATERMARK, positions[own]] = wait.by_watermark[own]
            records[BY_WALL, positions[own]] = wait.by_wall[own]
            shares.append(wait._replace(waits=own))
        return shares

    def clear_alarms(self) -> None:
        self.records[BY_WATERMARK:] = FOREVER

    def ring(self, watermarks: Sequence[int], walls: Sequence[int]) -> tuple[Longs, Longs]:
        found: tuple[Longs, Longs] = sweeps.ring(
            self._records, len(self._row_store), np.array(watermarks), np.array(walls)
        )
        return found

    def to_judge(self, places: NDArray[np.int32], anew: NDArray[np.bool_]) -> Longs:
        return np.asarray(sweeps.to_judge(self._records, len(self._row_store), places, anew.view(np.uint8)))

    def let_through(self, places: NDArray[np.int32], chosen: int, free: Longs) -> tuple[Longs, Longs]:
        found: tuple[Longs, Longs] = sweeps.let_through(
            self._records, len(self._row_store), places, chosen, free
        )
        return found

    def in_order(self, positions: Longs, ties_in_order: Sequence[bool]) -> Longs:
        """As the operator must get them. `positions` rise, and `ties_in_order` is by port."""
        has_ports = len(ties_in_order) > 1
        if self._tie_keys:
            after = (columns.PORT, columns.SEQ) if has_ports else (columns.SEQ,)
            order = sort_order(
                self.events(positions), before=(columns.TIME,), keys=self._tie_keys, after=after
            )
            return positions.take(np.asarray(order, np.int64))
        moments = self.records[TIME].take(positions)
        if not has_ports and ties_in_order[0]:
            return positions[np.argsort(moments, kind="stable")]
        return positions[np.lexsort((seqs(self.events(positions)), self.records[PORT, positions], moments))]

    def waiting(self) -> Longs:
        return np.flatnonzero(self.records[DEVICE] != _GONE)

    def events(self, positions: Longs) -> Batch:
        return self._row_store.take(positions)

    def remove(self, positions: Longs) -> None:
        """All positions may change."""
        self.rows -= len(positions)
        if not self.rows:
            self._row_store, self._stamped = RowStore(self._schema), 0
            if self._records.shape[1] > 1 << 16:
                self._records = np.empty((7, 16), np.int64)
            return
        self._records[DEVICE, positions], self._records[BY_WATERMARK:, positions] = _GONE, FOREVER
        if len(self._row_store) > 2 * self.rows + 64:
            kept = self.waiting()
            self._stamped = int(kept.searchsorted(self._stamped))
            self._records = self._records.take(kept, axis=1)
            self._row_store.compact(kept)
