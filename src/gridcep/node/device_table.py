"""What a unit knows of the devices that it has heard of."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.hashing import hash_keys
from gridcep.compute.keys import KeyTable
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import UNTOLD
from gridcep.node.ports import ANYWHERE
from gridcep.state.tables import Columns, by_key, keys_in, number_columns, numbers_in
from gridcep.state.tracking import PART_SLOTS, Tracker

Slots = NDArray[np.int32]

# The columns of a device's record. Before SETTLED its events are late. At DEADLINE the operator has work
# for it. HOLD is the earliest time that a result can bear which needs no further event of it.
LAG, OFFSET, SETTLED, DEADLINE, HOLD, HEARD, HOME = range(7)
# Then, for each branch, the time that the device has proven and the cap on its time.
BRANCHES = 7
_OWN = ("lag", "offset", "settled", "deadline", "hold", "heard", "home")
_BUCKETS = 1 << 16


class DeviceTable:
    def __init__(self, types: Sequence[pa.DataType], branches: int) -> None:
        self.types = list(types)
        self.keys = KeyTable(types)
        own = [0, UNTOLD, BEGINNING, FOREVER, FOREVER, BEGINNING, ANYWHERE]
        self._blank = np.array([*own, *[BEGINNING, FOREVER] * branches], np.int64)
        self.records = np.empty((0, len(self._blank)), np.int64)
        # By hash, the latest that any forgotten device had settled. It errs towards late.
        self._forgotten: NDArray[np.int64] | None = None
        # For devices whose time has gone back, where it had been. Only the advice on late events needs it.
        self._peaks = np.empty(0, np.int64)
        self._names = (
            *_OWN,
            *(f"{name}{branch}" for branch in range(branches) for name in ("proven", "cap")),
        )
        # Whoever writes to `records` tells it.
        self.tracker = Tracker()
        # How many have a clock of their own.
        self._told = 0

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        arrays = self.records.nbytes + self._peaks.nbytes
        return self.keys.nbytes + arrays + (0 if self._forgotten is None else 8 * _BUCKETS)

    @property
    def follows_fleet(self) -> bool:
        """Whether devices have been heard, and none has a clock of its own."""
        pieces = (self.records[at : at + PART_SLOTS, HEARD] for at in range(0, len(self.records), PART_SLOTS))
        return not self._told and any((heard > BEGINNING).any() for heard in pieces)

    def tell(self, slots: Slots, lags: NDArray[np.int64], offsets: NDArray[np.int64]) -> None:
        """Takes each device at most once."""
        self._told += _count_told(offsets) - _count_told(self.records[slots, OFFSET])
        self.records[slots, LAG], self.records[slots, OFFSET] = lags, offsets
        self.tracker.touch(slots)

    def enter(self, columns: Sequence[pa.Array]) -> Slots:
        before = len(self.keys)
        slots: Slots = self.keys.slots(columns)
        if len(self.keys) == before:
            return slots
        self.tracker.touch(slots)
        if (size := int(slots.max()) + 1) > (old := len(self.records)):
            added = np.tile(self._blank, (max(size - old, old // 8, 8), 1))
            self.records = np.concatenate([self.records, added])
        if self._forgotten is not None and len(
            new := np.flatnonzero(self.records[slots, HEARD] == BEGINNING)
        ):
            buckets = _buckets([column.take(new) for column in columns])
            settled = self.records[slots[new], SETTLED]
            self.records[slots[new], SETTLED] = np.maximum(settled, self._forgotten[buckets])
        return slots

    def prove(self, slots: Slots, branch: int, times: NDArray[np.int64]) -> None:
        before = self.records[slots, BRANCHES + 2 * branch]
        if (back := times < before).any():
            self._cover_peaks()
            np.maximum.at(self._peaks, slots[back], before[back])
        self.records[slots, BRANCHES + 2 * branch] = times

    def furthest(self, slots: Slots) -> NDArray[np.int64]:
        """The latest time that each has ever proven."""
        proven = np.asarray(self.records[slots, BRANCHES::2].max(axis=1))
        if not len(self._peaks):
            return proven
        self._cover_peaks()
        return np.asarray(np.maximum(proven, self._peaks[slots]))

    def distinct(self, slots: NDArray[np.int64]) -> Slots:
        """Each once, rising."""
        if 64 * len(slots) < len(self.records):
            return np.unique(slots).astype(np.int32)
        is_among = np.zeros(len(self.records), np.bool_)
        is_among[slots] = True
        return np.flatnonzero(is_among).astype(np.int32)

    def forget(self, slots: Slots, fleet_time: int) -> None:
        if self._forgotten is None:
            self._forgotten = np.full(_BUCKETS, BEGINNING)
        # A fast clock must not make others late.
        settled = np.minimum(self.records[slots, SETTLED], fleet_time)
        np.maximum.at(self._forgotten, _buckets(self.keys.keys(slots)), settled)
        self.keys.release(slots)
        self._told -= _count_told(self.records[slots, OFFSET])
        self.tracker.touch(slots)
        self.records[slots] = self._blank
        self._peaks[slots[slots < len(self._peaks)]] = BEGINNING

    def snapshot(self) -> State:
        def columns(slots: Slots) -> Columns:
            return number_columns(self._names, self.records.take(slots, axis=0))

        return {
            "types": list(map(str, self.types)),
            "table": by_key(self.tracker, self.keys, columns),
            "forgotten": self._forgotten,
        }

    def restore(self, state: State) -> None:
        """A device comes several times if replicas that each had some of its keys were merged."""
        for rows in state["table"]:
            slots = self.enter(keys_in(rows))
            has_branches = rows.num_columns == len(self.types) + len(self._names)
            saved, known = numbers_in(rows, self._names if has_branches else _OWN), self.records[slots]
            records = known.copy()
            is_newer = saved[:, HEARD] >= known[:, HEARD]
            records[is_newer, : saved.shape[1]] = saved[is_newer]
            for place, merged in ((SETTLED, np.maximum), (DEADLINE, np.minimum), (HOLD, np.minimum)):
                records[:, place] = merged(saved[:, place], known[:, place])
            self.records[slots] = records
        self._told = _count_told(self.records[:, OFFSET])
        self._forgotten = None if state["forgotten"] is None else state["forgotten"].copy()

    def _cover_peaks(self) -> None:
        if (more := len(self.records) - len(self._peaks)) > 0:
            self._peaks = np.concatenate([self._peaks, np.full(more, BEGINNING)])


def _count_told(offsets: NDArray[np.int64]) -> int:
    return int(np.count_nonzero(offsets != UNTOLD))


def _buckets(columns: Sequence[pa.Array]) -> NDArray[np.int64]:
    return (hash_keys(columns) >> np.uint64(48)).astype(np.int64)
