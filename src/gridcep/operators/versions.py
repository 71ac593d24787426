# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True
# mypy: warn-return-any=False
"""Every version of a table's rows, so that an event of any age finds those that held at its time."""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstInts, ConstLongs, Long, LongTable

from gridcep.compute.columns import column, grown, spread
from gridcep.compute.keys import KeyTable
from gridcep.model.types import BIGINT

_NONE = cython.declare(Long, -1)
# The columns of a version. Its POSITION in the row store is also its place in the order of arrival.
_TIME = cython.declare(Long, 0)
_POSITION = cython.declare(Long, 1)
_BUCKET = cython.declare(Long, 2)
_KEY = cython.declare(Long, 3)


@cython.final
@cython.cclass
class Versions:
    """Keys and buckets are slots. A member is a key that has been in a bucket at some time.

    The versions of a key lie side by side, sorted by time, in a block whose size is a power of two.
    """

    _versions: LongTable
    _used: Long
    _count: Long
    _blocks: LongTable  # for each key: where its versions start, how many there are
    _members: Any
    _links: LongTable  # for each member: its key, the next member of its bucket
    _ends: LongTable  # for each bucket: its first and last member
    _pairs: LongTable  # event, time of the version, position

    def __init__(self) -> None:
        self._versions, self._pairs = np.empty((0, 4), np.int64), np.empty((0, 3), np.int64)
        self._blocks = np.empty((0, 2), np.int64)
        self._links, self._ends = np.empty((0, 2), np.int64), np.empty((0, 2), np.int64)
        self._members = KeyTable([BIGINT, BIGINT])
        self._used = self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, keys: Any, buckets: Any, times: ConstLongs, first_position: Long) -> None:
        """A version replaces one with the same key and time. Its bucket may be NONE."""
        members: ConstInts = self._members.slots([column(buckets, BIGINT), column(keys, BIGINT)])
        self._blocks = grown(np.asarray(self._blocks), int(keys.max(initial=0)) + 1)
        self._ends = grown(np.asarray(self._ends), int(buckets.max(initial=0)) + 1, _NONE)
        self._links = grown(np.asarray(self._links), self._members.capacity, _NONE)
        own_keys: ConstInts = keys
        own_buckets: ConstInts = buckets
        i: Long
        for i in range(times.shape[0]):
            at: Long = self._place_for(own_keys[i], times[i])
            self._versions[at, _TIME], self._versions[at, _POSITION] = times[i], first_position + i
            self._versions[at, _BUCKET], self._versions[at, _KEY] = own_buckets[i], own_keys[i]
            if own_buckets[i] != _NONE and self._links[members[i], 0] == _NONE:
                self._enrol(members[i], own_keys[i], own_buckets[i])

    def find(self, times: ConstLongs, buckets: ConstInts, start: Long, limit: Long) -> Any:
        """Answers events from `start`, until there are about `limit` pairs.

        Gives where it stopped, and the pairs: events, and the positions of their rows, the oldest first.
        """
        event: Long = start
        count: Long = 0
        in_order: cython.bint = True
        while event < times.shape[0] and count < limit:
            bucket: Long = buckets[event]
            member: Long = self._ends[bucket, 0] if 0 <= bucket < self._ends.shape[0] else _NONE
            before: Long = _NONE
            while member != _NONE:
                key: Long = self._links[member, 0]
                at: Long = self._after(key, times[event]) - 1
                if at >= self._blocks[key, 0] and self._versions[at, _BUCKET] == bucket:
                    self._note(count, event, at)
                    in_order = in_order and (before == _NONE or self._precedes(before, at))
                    count, before = count + 1, at
                member = self._links[member, 1]
            event += 1
        events, since, positions = np.asarray(self._pairs)[:count].T.copy()
        return event, events, positions if in_order else positions[np.lexsort((positions, since, events))]

    def counts(self, keys: Any) -> Any:
        self._blocks = grown(np.asarray(self._blocks), int(keys.max(initial=0)) + 1)
        return np.asarray(self._blocks)[keys, 1]

    def listed(self, keys: Any) -> Any:
        """The keys, buckets, positions and order of arrival of these keys' versions, key after key."""
        versions = np.asarray(self._versions)[spread(*np.asarray(self._blocks)[keys].T)]
        return versions[:, _KEY], versions[:, _BUCKET], versions[:, _POSITION].copy(), versions[:, _POSITION]

    @cython.cfunc
    def _after(self, key: Long, time: Long) -> Long:
        """The place after the key's last version that holds from `time` or earlier."""
        low: Long = self._blocks[key, 0]
        high: Long = low + self._blocks[key, 1]
        while low < high:
            middle: Long = (low + high) // 2
            if self._versions[middle, _TIME] <= time:
                low = middle + 1
            else:
                high = middle
        return low

    @cython.cfunc
    def _place_for(self, key: Long, time: Long) -> Long:
        count: Long = self._blocks[key, 1]
        earlier: Long = self._after(key, time) - self._blocks[key, 0]
        if earlier and self._versions[self._blocks[key, 0] + earlier - 1, _TIME] == time:
            return self._blocks[key, 0] + earlier - 1
        if not count & (count - 1):
            self._move_block(key, max(1, 2 * count))
        start: Long = self._blocks[key, 0]
        at: Long
        for at in range(start + count, start + earlier, -1):
            self._move(at - 1, at)
        self._blocks[key, 1] += 1
        self._count += 1
        return start + earlier

    @cython.cfunc
    def _move_block(self, key: Long, size: Long) -> cython.void:
        if self._used + size > self._versions.shape[0]:
            self._versions = grown(np.asarray(self._versions), self._used + size, _NONE)
        i: Long
        for i in range(self._blocks[key, 1]):
            self._move(self._blocks[key, 0] + i, self._used + i)
        self._blocks[key, 0] = self._used
        self._used += size

    @cython.cfunc
    def _move(self, source: Long, target: Long) -> cython.void:
        part: Long
        for part in range(4):
            self._versions[target, part] = self._versions[source, part]
        self._versions[source, _POSITION] = _NONE

    @cython.cfunc
    def _enrol(self, member: Long, key: Long, bucket: Long) -> cython.void:
        self._links[member, 0] = key
        if self._ends[bucket, 0] == _NONE:
            self._ends[bucket, 0] = member
        else:
            self._links[self._ends[bucket, 1], 1] = member
        self._ends[bucket, 1] = member

    @cython.cfunc
    def _note(self, pair: Long, event: Long, at: Long) -> cython.void:
        if pair == self._pairs.shape[0]:
            self._pairs = grown(np.asarray(self._pairs), pair + 64)
        self._pairs[pair, 0] = event
        self._pairs[pair, 1], self._pairs[pair, 2] = self._versions[at, _TIME], self._versions[at, _POSITION]

    @cython.cfunc
    def _precedes(self, one: Long, other: Long) -> cython.bint:
        if self._versions[one, _TIME] == self._versions[other, _TIME]:
            return self._versions[one, _POSITION] < self._versions[other, _POSITION]
        return self._versions[one, _TIME] < self._versions[other, _TIME]
