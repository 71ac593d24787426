# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""The events that a situation retains, threaded on a few trails for each key.

- Events are numbered in order of arrival, so comparing numbers compares times. -1 is no event.
- A trail is a doubly linked list, oldest first. An event joins its trails on arrival, or never.
- Every event, on a trail or not, has an `earlier` link with no member of that trail in between. So its
  neighbours on any trail are found without a scan.
- Numbers are not reused. The owner starts afresh with the live events when most are dead.
"""

import mmap
from typing import Any

import numpy as np
from cython.cimports.gridcep.model.native import ConstInts, Int, Ints, Long
from numpy.typing import NDArray

_LARGE = 1 << 18


def grown(view: Any, size: int) -> NDArray[Any]:
    """With room for at least `size` items."""
    old = np.asarray(view)
    if size <= len(old):
        return old
    length = max(size, 2 * len(old)) * old.itemsize
    # The C library would keep what a large array outgrows, where a mapping goes back to the system.
    memory = bytearray(length) if length < _LARGE else mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    new = np.frombuffer(memory, old.dtype)
    new[: len(old)] = old
    return new


def appended(view: Any, used: int, items: NDArray[Any]) -> NDArray[Any]:
    """With `items` after the first `used`."""
    array = grown(view, used + len(items))
    array[used : used + len(items)] = items
    return array


class Groups:
    """The events of each group, such as an instance of a context, chained from the newest back."""

    def __init__(self) -> None:
        self._earlier = self._newest = np.empty(0, np.int32)

    def add(self, first: Int, groups: ConstInts, capacity: int) -> None:
        """Takes the groups, each below `capacity`, of the events from number `first` on."""
        known = len(self._newest)
        self._earlier, self._newest = grown(self._earlier, first + len(groups)), grown(self._newest, capacity)
        self._newest[known:] = -1
        earlier: Ints = self._earlier
        newest: Ints = self._newest
        index: Int
        for index in range(groups.shape[0]):
            earlier[first + index] = newest[groups[index]]
            newest[groups[index]] = first + index

    def events(self, groups: ConstInts, end: Int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The events of these groups below number `end`, and for each its group's place in `groups`."""
        earlier: Ints = self._earlier
        newest: Ints = self._newest
        events, places = [], []
        index: Int
        for index in range(groups.shape[0]):
            event: Int = newest[groups[index]]
            while event >= 0:
                if event < end:
                    events.append(event)
                    places.append(index)
                event = earlier[event]
        return np.array(events, np.int64), np.array(places, np.int64)


class Trails:
    def __init__(self, width: Int) -> None:
        self.width = width
        self.count = self.live = self.key_count = 0
        # Once it is a list, it gets each event that leaves a trail.
        self.changed: list[int] | None = None
        self.times = np.empty(0, np.int64)
        self.keys = self.members = self.earlier = self.later = self.heads = self.tails = np.empty(0, np.int32)

    def reserve(self, events: int, keys: int) -> None:
        """Makes room for this many more events, and for keys below `keys`."""
        size = self.count + events
        if size > len(self.times):
            self.times = grown(self.times, size)
            size = len(self.times)
            self.keys = grown(self.keys, size)
            self.members = grown(self.members, size)
            self.earlier = grown(self.earlier, size * self.width)
            self.later = grown(self.later, size * self.width)
        if keys > self.key_count:
            self.heads = grown(self.heads, keys * self.width)
            self.tails = grown(self.tails, keys * self.width)
            self.heads[self.key_count * self.width : keys * self.width] = -1
            self.tails[self.key_count * self.width : keys * self.width] = -1
            self.key_count = keys

    def memberships(self) -> NDArray[np.int32]:
        """For each event, a bit for each trail that it is on."""
        return np.asarray(self.members)[: self.count]

    def keys_of(self, events: NDArray[np.int64]) -> NDArray[np.int32]:
        return np.asarray(self.keys)[events]

    def add(self, time: Long, key: Int, members: Int) -> Int:
        event: Int = self.count
        trail: Int
        last: Int
        self.count += 1
        self.live += members != 0
        self.times[event] = time
        self.keys[event] = key
        self.members[event] = members
        for trail in range(self.width):
            last = self.tails[key * self.width + trail]
            self.earlier[event * self.width + trail] = last
            if members >> trail & 1:
                self.later[event * self.width + trail] = -1
                self.tails[key * self.width + trail] = event
                if last < 0:
                    self.heads[key * self.width + trail] = event
                else:
                    self.later[last * self.width + trail] = event
        return event

    def remove(self, event: Int, trails: Int) -> Int:
        """Takes the event off those of these trails that it is on."""
        trail: Int
        previous: Int
        following: Int
        trails &= self.members[event]
        if trails == 0:
            return 0
        if self.changed is not None:
            self.changed.append(event)
        ends: Int = self.keys[event] * self.width
        for trail in range(self.width):
            if trails >> trail & 1:
                previous = self.earlier[event * self.width + trail]
                following = self.later[event * self.width + trail]
                if previous < 0:
                    self.heads[ends + trail] = following
                else:
                    self.later[previous * self.width + trail] = following
                if following < 0:
                    self.tails[ends + trail] = previous
                else:
                    self.earlier[following * self.width + trail] = previous
        self.members[event] &= ~trails
        self.live -= self.members[event] == 0
        return 0

    def head(self, key: Int, trail: Int) -> Int:
        event: Int = self.heads[key * self.width + trail]
        return event

    def oldest(self, key: Int, trails: Int) -> Int:
        """The key's first event on any of these trails."""
        found: Int = -1
        trail: Int
        for trail in range(self.width):
            event: Int = self.heads[key * self.width + trail]
            if trails >> trail & 1 and event >= 0 and (found < 0 or event < found):
                found = event
        return found

    def tail(self, key: Int, trail: Int) -> Int:
        event: Int = self.tails[key * self.width + trail]
        return event

    def before(self, event: Int, trail: Int) -> Int:
        """The latest member of the trail that came before this event of its key."""
        found: Int = self.earlier[event * self.width + trail]
        while found >= 0 and not self.members[found] >> trail & 1:
            found = self.earlier[found * self.width + trail]
        # Shorten the way over removed events for whoever comes next.
        passed: Int
        while event != found:
            passed = self.earlier[event * self.width + trail]
            self.earlier[event * self.width + trail] = found
            event = passed
        return found

    def after(self, event: Int, trail: Int) -> Int:
        """The earliest member of the trail that came after this event of its key."""
        member: Int = event if self.members[event] >> trail & 1 else self.before(event, trail)
        if member < 0:
            return self.head(self.keys[event], trail)
        following: Int = self.later[member * self.width + trail]
        return following
