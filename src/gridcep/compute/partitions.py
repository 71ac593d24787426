# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False, allow-untyped-calls
"""The inner loop of OVER: each partition's recent rows, and functions that slide across them.

A partition has a record and a ring of rows, each a fixed number of words. Rows are numbered from 0 in their
partition, and leave in that order as soon as all their frames are complete. A ring keeps only the rows that
a frame can still reach. No word depends on how the rows were cut into batches, and none is an address.

Frames only move forwards, so each row enters and leaves each once:
- An aggregate is kept as two stacks. Each row before MIDDLE holds the merged rows from itself up to MIDDLE,
  and the record holds the merged rows from there on. Nothing is ever subtracted, so no error builds up.
- A percentile keeps the frame's rows in a treap whose nodes know their sizes.
- NTH walks a cursor to the wanted row.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.compute.merges import Words, merge
from cython.cimports.gridcep.model.native import ConstBytes, ConstInts, Hash, Int, Long, Longs, LongTable
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memcpy, memset

from gridcep.model import time

# The operations beside those of compute/merges.py, which are not negative.
ROW_NUMBER, RANK, DENSE_RANK, NTH, PERCENTILE, GATHER = range(-1, -7, -1)
# How an edge of a frame is given.
UNBOUNDED, ROWS, PEERS, RANGE = range(4)
# A row starts with its place in the order, its first peer's number, and a word of the caller's.
ORDER, PEER, TAG, ROW_HEAD = range(4)
# A record starts with: the first row kept, the rows seen, the next to leave, the last row's ORDER and PEER,
# when the partition closes, and the earliest time that lets the next row leave.
FIRST, COUNT, NEXT, LAST_ORDER, LAST_PEER, CLOSES, DUE, RECORD_HEAD = range(8)
# A function's part of a record starts with: the edges as far as they are known, and the rows taken in.
FROM, TO, LOW, MIDDLE, HIGH, STATE_HEAD = range(6)
# ORDER beyond this, either way, stands for NULL or NaN, from which no offset leads away.
OUTERMOST = 2**63 - 3

_ROW_NUMBER = cython.declare(cython.int, ROW_NUMBER)
_RANK = cython.declare(cython.int, RANK)
_DENSE_RANK = cython.declare(cython.int, DENSE_RANK)
_NTH = cython.declare(cython.int, NTH)
_PERCENTILE = cython.declare(cython.int, PERCENTILE)
_GATHER = cython.declare(cython.int, GATHER)
_UNBOUNDED = cython.declare(cython.int, UNBOUNDED)
_ROWS = cython.declare(cython.int, ROWS)
_PEERS = cython.declare(cython.int, PEERS)
_ORDER = cython.declare(cython.int, ORDER)
_PEER = cython.declare(cython.int, PEER)
_TAG = cython.declare(cython.int, TAG)
_FIRST = cython.declare(cython.int, FIRST)
_COUNT = cython.declare(cython.int, COUNT)
_NEXT = cython.declare(cython.int, NEXT)
_LAST_ORDER = cython.declare(cython.int, LAST_ORDER)
_LAST_PEER = cython.declare(cython.int, LAST_PEER)
_CLOSES = cython.declare(cython.int, CLOSES)
_DUE = cython.declare(cython.int, DUE)
_FROM = cython.declare(cython.int, FROM)
_TO = cython.declare(cython.int, TO)
_LOW = cython.declare(cython.int, LOW)
_MIDDLE = cython.declare(cython.int, MIDDLE)
_HIGH = cython.declare(cython.int, HIGH)
_STATE_HEAD = cython.declare(cython.int, STATE_HEAD)
_OUTERMOST = cython.declare(Long, OUTERMOST)
_FOREVER = cython.declare(Long, time.FOREVER)
_MAGNITUDE = cython.declare(Long, 2**63 - 1)
# A treap's node, after the word that says whether the row counts. A link is a row's number plus one.
_VALUE = cython.declare(cython.int, 1)
_LEFT = cython.declare(cython.int, 2)
_RIGHT = cython.declare(cython.int, 3)
_SIZE = cython.declare(cython.int, 4)

# `setting` is NTH's n, which counts from the end if negative, or the bits of a percentile's fraction.
# The last four are where its words lie in a row, a record and a result, and how many a row has.
Function = cython.struct(
    operation=Long,
    setting=Long,
    start_kind=Long,
    start=Long,
    end_kind=Long,
    end=Long,
    in_row=Long,
    in_record=Long,
    in_result=Long,
    width=Long,
)
# During a call, `pending` is one more than the place of the partition's first new row.
Ring = cython.struct(rows=Words, size=Long, pending=Long)


@cython.final
@cython.cclass
class Partitions:
    """A result is a row's TAG and its partition's slot, then the words of the functions."""

    records = cython.declare(object, visibility="readonly")
    # The rows in all rings, and those of them that have not left.
    kept = cython.declare(Long, visibility="readonly")
    waiting = cython.declare(Long, visibility="readonly")
    _records: LongTable
    _functions: cython.pointer[Function]
    _count: cython.int
    _width: Long
    _result_width: Long
    _real: cython.bint
    _gathers: cython.bint
    _waits: cython.bint
    _rings: cython.pointer[Ring]
    # The partition at hand, and the results of the call at hand.
    _record: Words
    _ring: cython.pointer[Ring]
    _results: LongTable
    _made: Long
    _capacity: Long

    def __init__(self, functions: Any, widths: tuple[int, int, int], real: bool, waits: bool) -> None:
        """`widths` are those of a row, a record and a result. With `real`, ORDER ranks a DOUBLE."""
        table: LongTable = np.array(functions, np.int64)
        assert table.shape[1] * 8 == cython.sizeof(Function)
        self._count, self._real, self._waits = table.shape[0], real, waits
        self._functions = cython.cast(cython.pointer[Function], _checked(malloc(table.nbytes)))
        memcpy(self._functions, cython.address(table[0, 0]), table.nbytes)
        self._gathers = any(function[0] == GATHER for function in functions)
        self._width, self._result_width = widths[0], widths[2]
        self.records = self._records = np.zeros((0, widths[1]), np.int64)

    def __dealloc__(self) -> None:
        slot: Long
        for slot in range(self._capacity):
            free(self._rings[slot].rows)
        free(self._rings)
        free(self._functions)

    def reserve(self, capacity: Long) -> None:
        if capacity <= self._capacity:
            return
        capacity = max(capacity, 2 * self._capacity)
        records = np.zeros((capacity, self._records.shape[1]), np.int64)
        records[: self._capacity] = self.records
        rings = cython.cast(cython.pointer[Ring], _checked(calloc(capacity, cython.sizeof(Ring))))
        if self._capacity:
            memcpy(rings, self._rings, self._capacity * cython.sizeof(Ring))
        free(self._rings)
        self._rings, self._capacity = rings, capacity
        self.records = self._records = records

    def add(self, slots: ConstInts, rows: LongTable, breaks: ConstBytes, closes: Longs) -> Any:
        """Gives the results that these rows settle. If no frame looks ahead, they are in the rows' order.

        A row is a peer of the one before if it has that one's ORDER and is no break. `breaks` and `closes`
        may be empty.
        """
        i: Long
        assert rows.shape[1] == self._width
        results = self._start(slots.shape[0])
        # Taking a partition's rows together spares most misses of the processor's cache.
        following: Longs = np.empty(slots.shape[0], np.int64)
        for i in range(slots.shape[0] - 1, -1, -1):
            self._turn_to(slots[i])
            following[i], self._ring.pending = self._ring.pending - 1, i + 1
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            at: Long = self._ring.pending - 1
            self._ring.pending = 0
            while at >= 0:
                if not self._record[_COUNT]:
                    self._record[_CLOSES] = closes[at] if closes.shape[0] else _FOREVER
                self._append(cython.address(rows[at, 0]), breaks.shape[0] and breaks[at])
                self._made = self._made if self._waits else at
                self._drain(slots[i], rows[at, _ORDER], False)
                at = following[at]
        self._made = self._made if self._waits else slots.shape[0]
        return self._finish(results)

    def settle(self, slots: ConstInts, times: Longs, ended: cython.bint) -> Any:
        """Gives the results that are settled once each partition has reached its time, or has ended."""
        i: Long
        results = self._start(0)
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            closes: Long = self._record[_CLOSES]
            self._drain(slots[i], times[i], ended or (closes != _FOREVER and closes <= times[i]))
        return self._finish(results)

    def keep(self, slots: ConstInts, rows: LongTable, some_end: Long, slide: Long) -> None:
        """For windows that end every `slide`: takes rows that give no results of their own."""
        i: Long
        assert rows.shape[1] == self._width
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            if not self._record[_COUNT]:
                self._record[_DUE] = _end_after(rows[i, _ORDER], some_end, slide)
            self._append(cython.address(rows[i, 0]), False)
            self.waiting, self._record[_NEXT] = self.waiting - 1, self._record[_COUNT]

    def slide(self, slots: ConstInts, times: Longs, size: Long, slide: Long) -> Any:
        """Gives each window with rows that has ended by its partition's time. A result's TAG is its end.

        A partition's DUE is the end of its next such window, and FOREVER once it has none.
        """
        i: Long
        at: cython.int
        most: Long = 0
        for i in range(slots.shape[0]):
            if times[i] >= self._records[slots[i], _DUE]:
                most += (times[i] - self._records[slots[i], _DUE]) // slide + 1
        results = self._start(most)
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            record: Words = self._record
            edges: Words = record + self._functions[0].in_record
            while record[_DUE] <= times[i]:
                end: Long = record[_DUE]
                low: Long = self._first_from(edges[_FROM], end - size)
                high: Long = self._first_from(max(low, edges[_TO]), end)
                result: Words = cython.address(self._results[self._made, 0])
                result[0], result[1], self._made = end, slots[i], self._made + 1
                for at in range(self._count):
                    state: Words = record + self._functions[at].in_record
                    state[_FROM], state[_TO] = low, high
                    self._answer(self._functions + at, 0, result + self._functions[at].in_result)
                low = self._first_from(low, end + slide - size)
                if low < record[_COUNT]:
                    record[_DUE] = max(end + slide, _end_after(self._row(low)[_ORDER], end, slide))
                else:
                    record[_DUE] = _FOREVER
            if not self._gathers:
                self._trim()
        return self._finish(results)

    def trim(self, slots: ConstInts) -> None:
        """With a GATHER, rows stay until the caller has read its frames and calls this."""
        i: Long
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            self._trim()

    def clear(self, slots: ConstInts) -> None:
        i: Long
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            self.kept -= self._record[_COUNT] - self._record[_FIRST]
            self.waiting -= self._record[_COUNT] - self._record[_NEXT]
            free(self._ring.rows)
            memset(self._ring, 0, cython.sizeof(Ring))
            memset(self._record, 0, 8 * self._records.shape[1])

    def load(self, slots: ConstInts, records: LongTable) -> None:
        """Takes saved records into empty slots. Their rows are to be written next."""
        i: Long
        assert records.shape[1] == self._records.shape[1]
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            if not 0 <= records[i, _FIRST] <= records[i, _NEXT] <= records[i, _COUNT]:
                raise ValueError("a partition's rows are misnumbered")
            self._fit(records[i, _COUNT] - records[i, _FIRST])
            memcpy(self._record, cython.address(records[i, 0]), 8 * records.shape[1])
            self.kept += records[i, _COUNT] - records[i, _FIRST]
            self.waiting += records[i, _COUNT] - records[i, _NEXT]

    def copy(
        self, slots: ConstInts, starts: Longs, ends: Longs, at: Long, words: LongTable, write: cython.bint
    ) -> None:
        """Between `words` and each partition's rows from its start to its end, from their word `at` on."""
        i: Long
        number: Long
        done: Long = 0
        size: Long = 8 * words.shape[1]
        assert 0 <= at <= self._width - words.shape[1]
        for i in range(slots.shape[0]):
            self._turn_to(slots[i])
            for number in range(starts[i], ends[i]):
                assert self._record[_FIRST] <= number < self._record[_COUNT]
                if write:
                    memcpy(self._row(number) + at, cython.address(words[done, 0]), size)
                else:
                    memcpy(cython.address(words[done, 0]), self._row(number) + at, size)
                done += 1

    @cython.cfunc
    def _start(self, more: Long) -> Any:
        results = np.empty((self.waiting + more, self._result_width), np.int64)
        self._results, self._made = results, 0
        return results

    @cython.cfunc
    def _finish(self, results: Any) -> Any:
        self._results = None
        return results[: self._made]

    @cython.cfunc
    @cython.inline
    def _turn_to(self, slot: Int) -> cython.void:
        self._record = cython.address(self._records[slot, 0])
        self._ring = self._rings + slot

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _row(self, number: Long) -> Words:
        """A ring's size is a power of two, so no number leads outside it."""
        return self._ring.rows + (number & (self._ring.size - 1)) * self._width

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _first_from(self, number: Long, edge: Long) -> Long:
        while number < self._record[_COUNT] and self._row(number)[_ORDER] < edge:
            number += 1
        return number

    @cython.cfunc
    @cython.inline
    def _fit(self, needed: Long) -> cython.void:
        if self._ring.size and needed <= self._ring.size <= 8 * needed:
            return
        size: Long = 1
        number: Long
        while size < needed:
            size *= 2
        rows: Words = cython.cast(Words, _checked(malloc(8 * size * self._width)))
        for number in range(self._record[_FIRST], self._record[_COUNT]):
            memcpy(rows + (number & (size - 1)) * self._width, self._row(number), 8 * self._width)
        free(self._ring.rows)
        self._ring.rows, self._ring.size = rows, size

    @cython.cfunc
    @cython.inline
    def _append(self, new: Words, is_break: cython.bint) -> cython.void:
        record: Words = self._record
        number: Long = record[_COUNT]
        if is_break or new[_ORDER] != record[_LAST_ORDER]:
            record[_LAST_PEER] = number
        self._fit(number + 1 - record[_FIRST])
        row: Words = self._row(number)
        memcpy(row, new, 8 * self._width)
        row[_PEER], record[_LAST_ORDER], record[_COUNT] = record[_LAST_PEER], new[_ORDER], number + 1
        self.kept, self.waiting = self.kept + 1, self.waiting + 1

    @cython.cfunc
    def _drain(self, slot: Int, now: Long, ended: cython.bint) -> cython.void:
        record: Words = self._record
        at: cython.int
        before: Long = record[_NEXT]
        record[_DUE] = _FOREVER
        while record[_NEXT] < record[_COUNT]:
            number: Long = record[_NEXT]
            is_complete: cython.bint = True
            due: Long = -_FOREVER
            for at in range(self._count):
                function: cython.pointer[Function] = self._functions + at
                is_framed: cython.bint = function.operation >= 0 or function.operation <= _NTH
                if is_framed and not self._find_frame(function, number, now):
                    is_complete, due = False, max(due, self._due(function, number))
            if not (is_complete or ended):
                record[_DUE] = min(due, record[_CLOSES])
                break
            result: Words = cython.address(self._results[self._made, 0])
            result[0], result[1] = self._row(number)[_TAG], slot
            for at in range(self._count):
                self._answer(self._functions + at, number, result + self._functions[at].in_result)
            self._made, self.waiting, record[_NEXT] = self._made + 1, self.waiting - 1, number + 1
        if record[_NEXT] > before and not self._gathers:
            self._trim()

    @cython.cfunc
    @cython.exceptval(check=False)
    def _find_frame(self, function: cython.pointer[Function], number: Long, now: Long) -> cython.bint:
        """Moves FROM and TO as far as the rows so far tell. Says whether the answer is then certain."""
        state: Words = self._record + function.in_record
        row: Words = self._row(number)
        count: Long = self._record[_COUNT]
        edge: Long
        if function.start_kind == _ROWS:
            state[_FROM] = min(max(number + function.start, 0), count)
        elif function.start_kind == _PEERS:
            state[_FROM] = row[_PEER]
        elif function.start_kind != _UNBOUNDED:
            edge = self._shifted(row[_ORDER], function.start)
            state[_FROM] = self._first_from(state[_FROM], edge)
        is_complete: cython.bint = False
        if function.end_kind == _UNBOUNDED:
            state[_TO] = count
        elif function.end_kind == _ROWS:
            state[_TO], is_complete = (
                min(max(number + function.end + 1, 0), count),
                number + function.end < count,
            )
        elif function.end_kind == _PEERS:
            while state[_TO] < count and self._row(state[_TO])[_PEER] <= row[_PEER]:
                state[_TO] += 1
            is_complete = state[_TO] < count or now > row[_ORDER]
        else:
            edge = self._shifted(row[_ORDER], function.end)
            while state[_TO] < count and self._row(state[_TO])[_ORDER] <= edge:
                state[_TO] += 1
            is_complete = state[_TO] < count or now > edge
        if function.operation == _NTH and function.setting > 0 and not is_complete:
            return self._count_rows(function) >= function.setting
        return is_complete

    @cython.cfunc
    @cython.exceptval(check=False)
    def _due(self, function: cython.pointer[Function], number: Long) -> Long:
        if function.end_kind == _UNBOUNDED or function.end_kind == _ROWS:
            return _FOREVER
        order: Long = self._row(number)[_ORDER]
        return (
            min(order if function.end_kind == _PEERS else self._shifted(order, function.end), _FOREVER - 1)
            + 1
        )

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _shifted(self, order: Long, offset: Long) -> Long:
        if order > _OUTERMOST or order < -_OUTERMOST:
            return order
        if self._real:
            moved: cython.double = _real_of(_flipped(order)) + _real_of(offset) + 0.0
            memcpy(cython.address(order), cython.address(moved), 8)
            return _flipped(order)
        if offset > 0:
            return min(order, _OUTERMOST - offset) + offset
        return max(order, -_OUTERMOST - offset) + offset

    @cython.cfunc
    @cython.exceptval(check=False)
    def _answer(self, function: cython.pointer[Function], number: Long, result: Words) -> cython.void:
        state: Words = self._record + function.in_record
        if function.operation >= 0:
            self._aggregate(function, state, result)
        elif function.operation == _NTH:
            self._nth(function, state, result)
        elif function.operation == _ROW_NUMBER:
            result[0] = number + 1
        elif function.operation == _RANK:
            result[0] = self._row(number)[_PEER] + 1
        elif function.operation == _DENSE_RANK:
            state[0] += self._row(number)[_PEER] == number
            result[0] = state[0]
        elif function.operation == _PERCENTILE:
            self._percentile(function, state, result)
        else:
            result[0], result[1] = state[_FROM], max(state[_FROM], state[_TO])

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _aggregate(self, function: cython.pointer[Function], state: Words, result: Words) -> cython.void:
        low: Long = state[_FROM]
        at: Long = function.in_row
        back: Words = state + _STATE_HEAD
        operation: cython.int = function.operation
        number: Long
        if low >= state[_HIGH]:
            state[_MIDDLE] = state[_HIGH] = low
            memset(back, 0, 8 * function.width)
        while state[_HIGH] < state[_TO]:
            merge(operation, back, self._row(state[_HIGH]) + at, back)
            state[_HIGH] += 1
        if low > state[_MIDDLE]:
            for number in range(state[_HIGH] - 2, low - 1, -1):
                merge(operation, self._row(number) + at, self._row(number + 1) + at, self._row(number) + at)
            state[_MIDDLE] = state[_HIGH]
            memset(back, 0, 8 * function.width)
        if low < state[_MIDDLE]:
            merge(operation, self._row(low) + at, back, result)
        else:
            memcpy(result, back, 8 * function.width)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _count_rows(self, function: cython.pointer[Function]) -> Long:
        """Of NTH's frame. Its state has the cursor's row, then how many rows count before LOW and HIGH."""
        state: Words = self._record + function.in_record
        own: Words = state + _STATE_HEAD
        while state[_LOW] < state[_FROM]:
            own[3] += self._row(state[_LOW])[function.in_row]
            state[_LOW] += 1
        while state[_HIGH] < state[_TO]:
            own[4] += self._row(state[_HIGH])[function.in_row]
            state[_HIGH] += 1
        return own[4] - own[3]

    @cython.cfunc
    @cython.exceptval(check=False)
    def _nth(self, function: cython.pointer[Function], state: Words, result: Words) -> cython.void:
        own: Words = state + _STATE_HEAD
        size: Long = self._count_rows(function)
        wanted: Long = own[3] + function.setting if function.setting > 0 else own[4] + function.setting + 1
        while state[_MIDDLE] < state[_HIGH]:
            row: Words = self._row(state[_MIDDLE]) + function.in_row
            if row[0]:
                if own[0] >= wanted:
                    break
                own[0], own[1], own[2] = own[0] + 1, row[1], row[2]
            state[_MIDDLE] += 1
        if size >= max(function.setting, -function.setting):
            result[0], result[1], result[2] = 1, own[1], own[2]
        else:
            memset(result, 0, 24)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _percentile(self, function: cython.pointer[Function], state: Words, result: Words) -> cython.void:
        """Gives the number of values, and the two between which the percentile lies."""
        at: Long = function.in_row
        root: Words = state + _STATE_HEAD
        if state[_FROM] >= state[_HIGH]:
            state[_LOW] = state[_HIGH] = state[_FROM]
            root[0] = 0
        while state[_LOW] < state[_FROM]:
            state[_LOW] += 1
            if self._node(state[_LOW], at)[0]:
                root[0] = self._without(root[0], state[_LOW], at)
        while state[_HIGH] < state[_TO]:
            state[_HIGH] += 1
            if self._node(state[_HIGH], at)[0]:
                root[0] = self._with(root[0], state[_HIGH], at)
        count: Long = self._size(root[0], at)
        memset(result, 0, 24)
        if count:
            position: cython.double = (count - 1) * _real_of(function.setting)
            below: Long = cython.cast(Long, position)
            result[0], result[1] = count, self._select(root[0], below, at)
            result[2] = self._select(root[0], below + 1, at) if position > below else result[1]

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _node(self, link: Long, at: Long) -> Words:
        return self._row(link - 1) + at

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _size(self, link: Long, at: Long) -> Long:
        return self._node(link, at)[_SIZE] if link else 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _select(self, link: Long, place: Long, at: Long) -> Long:
        while link:
            node: Words = self._node(link, at)
            before: Long = self._size(node[_LEFT], at)
            if place == before:
                return node[_VALUE]
            link, place = (node[_LEFT], place) if place < before else (node[_RIGHT], place - before - 1)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _with(self, tree: Long, link: Long, at: Long) -> Long:
        """A new row goes after those of equal value."""
        new: Words = self._node(link, at)
        if not tree:
            new[_LEFT], new[_RIGHT], new[_SIZE] = 0, 0, 1
            return link
        node: Words = self._node(tree, at)
        side: cython.int = _LEFT if new[_VALUE] < node[_VALUE] else _RIGHT
        other: cython.int = _LEFT + _RIGHT - side
        node[side] = self._with(node[side], link, at)
        node[_SIZE] += 1
        if node[side] != link or _priority(link) <= _priority(tree):
            return tree
        node[side], new[other], new[_SIZE] = new[other], tree, node[_SIZE]
        node[_SIZE] = 1 + self._size(node[_LEFT], at) + self._size(node[_RIGHT], at)
        return link

    @cython.cfunc
    @cython.exceptval(check=False)
    def _without(self, tree: Long, link: Long, at: Long) -> Long:
        """The row that leaves is the oldest, so it stands before those of equal value."""
        if not tree:
            return 0
        node: Words = self._node(tree, at)
        if tree == link:
            return self._joined(node[_LEFT], node[_RIGHT], at)
        side: cython.int = _LEFT if self._node(link, at)[_VALUE] <= node[_VALUE] else _RIGHT
        node[side] = self._without(node[side], link, at)
        node[_SIZE] -= 1
        return tree

    @cython.cfunc
    @cython.exceptval(check=False)
    def _joined(self, left: Long, right: Long, at: Long) -> Long:
        if not left or not right:
            return left + right
        size: Long = self._size(left, at) + self._size(right, at)
        node: Words
        if _priority(left) > _priority(right):
            node = self._node(left, at)
            node[_RIGHT] = self._joined(node[_RIGHT], right, at)
            node[_SIZE] = size
            return left
        node = self._node(right, at)
        node[_LEFT] = self._joined(left, node[_LEFT], at)
        node[_SIZE] = size
        return right

    @cython.cfunc
    @cython.exceptval(check=False)
    def _trim(self) -> cython.void:
        record: Words = self._record
        first: Long = record[_NEXT]
        at: cython.int
        for at in range(self._count):
            function: cython.pointer[Function] = self._functions + at
            state: Words = record + function.in_record
            if _NTH < function.operation < 0:
                continue
            first = min(first, state[_TO])
            if function.operation == _NTH:
                # From the start of its partition, the cursor stays where it has found its row.
                has_found: cython.bint = (
                    function.start_kind == _UNBOUNDED and 0 < function.setting <= state[_STATE_HEAD]
                )
                first = min(first, state[_HIGH], state[_HIGH] if has_found else state[_MIDDLE])
                if function.start_kind != _UNBOUNDED:
                    first = min(first, state[_LOW])
            elif function.operation >= 0 and function.start_kind == _UNBOUNDED:
                first = min(first, state[_HIGH])
            else:
                first = min(first, state[_LOW] if function.operation == _PERCENTILE else state[_FROM])
        if first > record[_FIRST]:
            self.kept -= first - record[_FIRST]
            record[_FIRST] = first


@cython.cfunc
def _checked(memory: cython.p_void) -> cython.p_void:
    if not memory:
        raise MemoryError
    return memory


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _end_after(moment: Long, some_end: Long, slide: Long) -> Long:
    # C's remainder has the sign of the number.
    return moment + slide - ((moment - some_end) % slide + slide) % slide


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _real_of(word: Long) -> cython.double:
    real: cython.double = 0
    memcpy(cython.address(real), cython.address(word), 8)
    return real


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _flipped(word: Long) -> Long:
    """Between a DOUBLE's bits and a whole number of the same rank."""
    return word ^ ((word >> 63) & _MAGNITUDE)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _priority(link: Long) -> Hash:
    mixed: Hash = cython.cast(Hash, link) * cython.cast(Hash, 0x9E37_79B9_7F4A_7C15)
    mixed = (mixed ^ (mixed >> 32)) * cython.cast(Hash, 0xD6E8_FEB8_6659_FD93)
    return mixed ^ (mixed >> 32)
