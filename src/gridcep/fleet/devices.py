"""What is known of the clocks of a stream's devices, as one key tells them apart."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import grown
from gridcep.compute.keys import KeyTable
from gridcep.fleet import hearing
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER, MINUTE
from gridcep.node.clocks import IN_STEP
from gridcep.state.tables import key_columns, keys_in
from gridcep.state.tracking import Slots, Table, Tracker

Longs = NDArray[np.int64]

# A device that gets this much further ahead of the fleet in one step is believed only after its next event.
LEAP = 2 * MINUTE
# Past this many, the half that has been quiet longest is forgotten. That costs them no event.
MOST_DEVICES = 130_000
# Further flags: it is named as ahead, or as behind; and the units know that it is ahead.
AHEAD, BEHIND, TOLD_AHEAD = 4, 8, 16

_BLANK: dict[str, tuple[Any, int]] = {
    "time": (np.int64, BEGINNING),
    "heard": (np.int64, 0),
    "turn": (np.int64, -1),
    "lag": (np.int64, 0),
    "flags": (np.uint8, 0),
}


class Heard(NamedTuple):
    """For each device of a batch: its record until then, and its first, highest and last time in the batch.

    The last two leave out an event that leapt and has no other after it to bear it out.
    """

    slots: Longs
    before: Longs
    heard_before: Longs
    first: Longs
    top: Longs
    last: Longs
    turn_before: Longs


class Devices:
    """By slot: the device's time, the server's clock and the count of events when it was last heard, its lag.

    The lag is how far the fleet was then ahead of it, and negative for a clock that is fast.
    """

    time: Longs
    heard: Longs
    turn: Longs
    lag: Longs
    flags: NDArray[np.uint8]

    def __init__(self, types: Sequence[pa.DataType]) -> None:
        self.keys = KeyTable(types)
        for name, (kind, _) in _BLANK.items():
            setattr(self, name, np.empty(0, kind))
        # By slot, a hash of the last topic or Kafka key, once any has been noted.
        self._sender = np.empty(0, np.uint16)
        # Events, and those that suggest that a key has several clocks: by a small or a large step back in
        # time, or by another sender.
        self.doubts = np.zeros(4, np.int64)
        self._tracker = Tracker()
        # Many parts of the fleet write lags and flags, so their changes are found by comparing: with those of
        # the last snapshot, and for devices that were copied with others in between, by this list.
        self._at_snapshot = self.lag, self.flags
        self._copied_changed: list[Slots] = []

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._sender.nbytes + sum(getattr(self, name).nbytes for name in _BLANK)

    def known(self) -> Longs:
        return np.flatnonzero(self.turn >= 0)

    def enter(self, columns: Sequence[pa.Array]) -> NDArray[np.int32]:
        slots: NDArray[np.int32] = self.keys.slots(columns)
        self._tracker.touch(slots)
        if len(self.keys) > len(self.time):
            more = max(len(self.keys) - len(self.time), len(self.time) // 16)
            for name, (kind, blank) in _BLANK.items():
                setattr(self, name, np.concatenate([getattr(self, name), np.full(more, blank, kind)]))
        return slots

    def receive(
        self,
        slots: NDArray[np.int32],
        moments: Longs,
        clock: int,
        turn: int,
        lateness: int,
        present: int,
        *,
        wary: bool,
    ) -> Heard:
        """`present` is the time of a device in step, or FOREVER where no event can leap."""
        leap = IN_STEP if wary else LEAP
        ahead_of = min(present, FOREVER - leap) + leap
        found, small, large = hearing.receive(
            self, slots, moments, clock, turn, lateness, ahead_of, leap, IN_STEP, wary
        )
        if self.doubts[0] > 1 << 20:
            self.doubts //= 2
        self.doubts += (len(slots), small, large, 0)
        return Heard(*found)

    def note_senders(self, slots: NDArray[np.int32], senders: Sequence[bytes]) -> None:
        codes = (np.fromiter(map(zlib.crc32, senders), np.uint32, len(senders)) | 1).astype(np.uint16)
        if (more := len(self.time) - len(self._sender)) > 0:
            self._sender = np.pad(self._sender, (0, more))
        earlier = self._sender[slots]
        self._sender[slots] = codes
        self.doubts[3] += np.count_nonzero(
            (self._sender[slots] != codes) | (earlier != codes) & (earlier != 0)
        )

    def has_several_clocks(self, *, certain: bool) -> bool:
        """Whether the key is of something like a feeder, whose events come from many devices."""
        events, small, large, senders = self.doubts.tolist()
        if small + large >= 64 and 4 * (small + large) > events:
            return True
        return not certain and bool(
            (small >= 8 and 50 * small > events) or (senders >= 2 and 10 * senders > events)
        )

    def forget_quiet(self) -> None:
        if len(self) > MOST_DEVICES:
            known, count = self.known(), len(self) - MOST_DEVICES // 2
            quiet = known[np.argpartition(self.turn[known], count)[:count]]
            self.keys.release(quiet)
            self._tracker.touch(quiet)
            self._sender[quiet[quiet < len(self._sender)]] = 0
            for name, (_, blank) in _BLANK.items():
                getattr(self, name)[quiet] = blank

    def names(self, slots: Longs) -> list[str]:
        columns = (column.cast(pa.string()).to_pylist() for column in self.keys.keys(slots))
        return [
            ", ".join("NULL" if part is None else part for part in parts)
            for parts in zip(*columns, strict=True)
        ]

    def snapshot(self) -> State:
        if self._tracker.is_on:
            lags, flags = self._at_snapshot
            changed = (self.lag[: len(lags)] != lags) | (self.flags[: len(lags)] != flags)
            self._tracker.touch(np.concatenate([np.flatnonzero(changed), *self._copied_changed]))
        self._at_snapshot, self._copied_changed = (self.lag.copy(), self.flags.copy()), []
        table = Table(
            self._tracker, lambda: len(self.turn), lambda s: self.turn[s] >= 0, self._saved, len(self)
        )
        return {"keys": self.keys.keys([]), "doubts": self.doubts, "table": table}

    @classmethod
    def restore(cls, state: State) -> "Devices":
        """Its `keys` are empty, and only give their types."""
        devices = cls([column.type for column in state["keys"]])
        devices.doubts = state["doubts"].copy()
        for rows in state["table"]:
            slots = devices.enter(keys_in(rows))
            for name in _BLANK:
                getattr(devices, name)[slots] = rows.column(name)
            if (senders := np.asarray(rows.column("sender"))).any():
                devices._sender = grown(devices._sender, len(devices.time))
                devices._sender[slots] = senders
        return devices

    def _saved(self, slots: Slots) -> Batch:
        self._copied_changed.append(slots[self._differs(slots)])
        senders, is_noted = np.zeros(len(slots), np.uint16), slots < len(self._sender)
        senders[is_noted] = self._sender[slots[is_noted]]
        own = {name: getattr(self, name)[slots] for name in _BLANK}
        return pa.record_batch(key_columns(self.keys.keys(slots)) | own | {"sender": senders})

    def _differs(self, slots: Slots) -> NDArray[np.bool_]:
        """From the last snapshot. One that had no record then does."""
        (lags, flags), differs = self._at_snapshot, np.ones(len(slots), np.bool_)
        known = slots[had := slots < len(lags)]
        differs[had] = (self.lag[known] != lags[known]) | (self.flags[known] != flags[known])
        return differs
