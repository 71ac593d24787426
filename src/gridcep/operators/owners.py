# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""Which device each slot of an operator's state belongs to, so that time can pass for one device alone."""

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstInts, ConstLongs, Int, Ints, Long, Longs

from gridcep.model import time

_NONE = cython.declare(Int, -1)


def _enlarged(array: Any, size: int) -> Any:
    larger = np.full(max(size, len(array) + len(array) // 4), _NONE, np.int32)
    larger[: len(array)] = array
    return larger


@cython.final
@cython.cclass
class Owners:
    """Devices are small numbers. `identify` gives that of each row of a batch with the operator's keys.

    A device may own several slots, such as its open windows. They form a doubly linked list.
    """

    _identify: Callable[[Any], Any]
    _owner: Ints
    _previous: Ints
    _next: Ints
    _first: Ints

    def __init__(self, identify: Callable[[Any], Any]) -> None:
        self._identify = identify
        self.clear()

    @property
    def nbytes(self) -> int:
        return 4 * (3 * len(self._owner) + len(self._first))

    def clear(self) -> None:
        """For an operator that numbers its slots anew."""
        self._owner, self._previous = np.empty(0, np.int32), np.empty(0, np.int32)
        self._next, self._first = np.empty(0, np.int32), np.empty(0, np.int32)

    def assign(self, slots: Any, rows: Any) -> None:
        """Gives each slot to the device of the row in the same place. Repeating that is harmless."""
        if not len(slots):
            return
        found = self._identify(rows)
        chosen: ConstInts = np.ascontiguousarray(slots, np.int32)
        devices: ConstInts = found
        if (size := int(slots.max()) + 1) > len(self._owner):
            self._owner, self._previous = _enlarged(self._owner, size), _enlarged(self._previous, size)
            self._next = _enlarged(self._next, size)
        if (size := int(found.max()) + 1) > len(self._first):
            self._first = _enlarged(self._first, size)
        i: Long
        for i in range(chosen.shape[0]):
            slot: Int = chosen[i]
            if self._owner[slot] != devices[i]:
                self._unlink(slot)
                following: Int = self._first[devices[i]]
                self._owner[slot], self._previous[slot], self._next[slot] = devices[i], _NONE, following
                self._first[devices[i]] = slot
                if following != _NONE:
                    self._previous[following] = slot

    def release(self, slots: Any) -> None:
        """Call when the operator frees slots. One that has no owner is passed over."""
        chosen: ConstInts = np.ascontiguousarray(slots, np.int32)
        i: Long
        for i in range(chosen.shape[0]):
            if chosen[i] < self._owner.shape[0]:
                self._unlink(chosen[i])

    def slots(self, devices: ConstInts) -> Any:
        """The slots of these devices, and for each the place of its owner in `devices`."""
        i: Long
        slot: Int
        count: Long = 0
        for i in range(devices.shape[0]):
            slot = self._head(devices[i])
            while slot != _NONE:
                count, slot = count + 1, self._next[slot]
        found, places = np.empty(count, np.int32), np.empty(count, np.int32)
        slots: Ints = found
        owners: Ints = places
        count = 0
        for i in range(devices.shape[0]):
            slot = self._head(devices[i])
            while slot != _NONE:
                slots[count], owners[count] = slot, i
                count, slot = count + 1, self._next[slot]
        return found, places

    def have_state(self, devices: ConstInts) -> Any:
        i: Long
        heads = np.empty(devices.shape[0], np.int32)
        view: Ints = heads
        for i in range(devices.shape[0]):
            view[i] = self._head(devices[i])
        return heads != _NONE

    @cython.cfunc
    @cython.inline
    def _head(self, device: Int) -> cython.longlong:
        return self._first[device] if device < self._first.shape[0] else _NONE

    @cython.cfunc
    def _unlink(self, slot: Int) -> cython.void:
        device: Int = self._owner[slot]
        if device == _NONE:
            return
        before: Int = self._previous[slot]
        after: Int = self._next[slot]
        if before == _NONE:
            self._first[device] = after
        else:
            self._next[before] = after
        if after != _NONE:
            self._previous[after] = before
        self._owner[slot] = _NONE


def earliest(moments: ConstLongs, places: ConstInts, count: int) -> Any:
    """For each of `count` devices, the least of the moments whose place is its own, or FOREVER."""
    result = np.full(count, time.FOREVER, np.int64)
    least: Longs = result
    i: Long
    for i in range(moments.shape[0]):
        least[places[i]] = min(least[places[i]], moments[i])
    return result
