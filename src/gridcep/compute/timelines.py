# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""For each slot, a queue of entries in order of time. An entry is a time, a tag and a deadline."""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.compute.merges import Words
from cython.cimports.gridcep.model.native import ConstInts, ConstLongs, Long, Longs
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memcpy

TIME, TAG, DUE = range(3)
_TIME = cython.declare(cython.int, TIME)
_TAG = cython.declare(cython.int, TAG)
_DUE = cython.declare(cython.int, DUE)
_WIDTH = cython.declare(cython.int, 3)

Queue = cython.struct(words=Words, head=Long, size=Long, room=Long)


@cython.final
@cython.cclass
class Timelines:
    """Entries are counted from the head of their queue."""

    total = cython.declare(Long, visibility="readonly")
    _queues: cython.pointer[Queue]
    _capacity: Long

    def __dealloc__(self) -> None:
        slot: Long
        for slot in range(self._capacity):
            free(self._queues[slot].words)
        free(self._queues)

    def append(self, slots: ConstInts, times: ConstLongs, tags: ConstLongs, dues: ConstLongs) -> None:
        i: Long
        for i in range(slots.shape[0]):
            queue: cython.pointer[Queue] = self._queue(slots[i])
            if queue.head + queue.size == queue.room:
                _move(queue, 2 * queue.size + 1)
            entry: Words = queue.words + _WIDTH * (queue.head + queue.size)
            entry[_TIME], entry[_TAG], entry[_DUE] = times[i], tags[i], dues[i]
            queue.size, self.total = queue.size + 1, self.total + 1

    def drop(self, slots: ConstInts, counts: ConstLongs) -> None:
        i: Long
        for i in range(slots.shape[0]):
            queue: cython.pointer[Queue] = self._queue(slots[i])
            assert 0 <= counts[i] <= queue.size
            queue.head, queue.size = queue.head + counts[i], queue.size - counts[i]
            self.total -= counts[i]
            if queue.room > 4 * queue.size + 1:
                _move(queue, 2 * queue.size + 1)

    def sizes(self, slots: ConstInts) -> Any:
        i: Long
        result = np.empty(slots.shape[0], np.int64)
        found: Longs = result
        for i in range(slots.shape[0]):
            found[i] = self._queue(slots[i]).size
        return result

    def before(self, slots: ConstInts, times: ConstLongs) -> Any:
        """How many entries lie before each time."""
        i: Long
        result = np.empty(slots.shape[0], np.int64)
        found: Longs = result
        for i in range(slots.shape[0]):
            queue: cython.pointer[Queue] = self._queue(slots[i])
            low: Long = 0
            high: Long = queue.size
            while low < high:
                middle: Long = (low + high) // 2
                if queue.words[_WIDTH * (queue.head + middle) + _TIME] < times[i]:
                    low = middle + 1
                else:
                    high = middle
            found[i] = low
        return result

    def ripe(self, slots: ConstInts, times: ConstLongs) -> Any:
        """How many entries at the head are due by each time."""
        i: Long
        result = np.zeros(slots.shape[0], np.int64)
        found: Longs = result
        for i in range(slots.shape[0]):
            queue: cython.pointer[Queue] = self._queue(slots[i])
            while found[i] < queue.size and queue.words[_WIDTH * (queue.head + found[i]) + _DUE] <= times[i]:
                found[i] += 1
        return result

    def read(self, slots: ConstInts, starts: ConstLongs, ends: ConstLongs, word: cython.int) -> Any:
        """This word of each slot's entries from its start to its end."""
        result = np.empty(int(np.sum(ends)) - int(np.sum(starts)), np.int64)
        self._copy(slots, starts, ends, word, result, False)
        return result

    def retag(self, slots: ConstInts, tags: Longs) -> None:
        """Takes one for each entry of these slots."""
        self._copy(slots, np.zeros(slots.shape[0], np.int64), self.sizes(slots), _TAG, tags, True)

    @cython.cfunc
    def _copy(
        self,
        slots: ConstInts,
        starts: ConstLongs,
        ends: ConstLongs,
        word: cython.int,
        flat: Longs,
        write: cython.bint,
    ) -> cython.void:
        i: Long
        at: Long
        done: Long = 0
        for i in range(slots.shape[0]):
            queue: cython.pointer[Queue] = self._queue(slots[i])
            assert 0 <= starts[i] <= ends[i] <= queue.size and 0 <= word < _WIDTH
            for at in range(queue.head + starts[i], queue.head + ends[i]):
                if write:
                    queue.words[_WIDTH * at + word] = flat[done]
                else:
                    flat[done] = queue.words[_WIDTH * at + word]
                done += 1

    @cython.cfunc
    @cython.inline
    def _queue(self, slot: Long) -> cython.pointer[Queue]:
        assert slot >= 0
        if slot >= self._capacity:
            queues = cython.cast(cython.pointer[Queue], calloc(2 * slot + 1, cython.sizeof(Queue)))
            if not queues:
                raise MemoryError
            if self._capacity:
                memcpy(queues, self._queues, self._capacity * cython.sizeof(Queue))
            free(self._queues)
            self._queues, self._capacity = queues, 2 * slot + 1
        return self._queues + slot


@cython.cfunc
def _move(queue: cython.pointer[Queue], room: Long) -> cython.void:
    words: Words = cython.cast(Words, malloc(8 * _WIDTH * room))
    if not words:
        raise MemoryError
    if queue.size:
        memcpy(words, queue.words + _WIDTH * queue.head, 8 * _WIDTH * queue.size)
    free(queue.words)
    queue.words, queue.head, queue.room = words, 0, room
