# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# cython: show_performance_hints=False
# mypy: warn-return-any=False
"""Attempts that are open, and matches that are settled."""

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher import records
from cython.cimports.gridcep.matcher.kernel import Rows
from cython.cimports.gridcep.matcher.records import EMPTY, NONE, OUTSIDE, AttemptRef, KeyRef, LongRef, Rules
from cython.cimports.gridcep.matcher.threads import Threads
from cython.cimports.gridcep.model.native import Bytes, ConstLongs, Int, Long, Longs, LongTable

from gridcep.matcher.kernel import enlarge

_ATTEMPT = np.dtype(
    [("accepted_at", np.int64), ("merged_at", np.int64), ("reached", np.uint64)]
    + [
        (name, np.int32)
        for name in ("row", "end", "older", "younger", "parent", "members", "threads", "next_live")
    ]
)
# Overlapping matches can hold far more rows than their batch, so they are handed over in parts.
_ROWS_PER_DELIVERY = cython.declare(Long, 1 << 16)


@cython.final
@cython.cclass
class Attempts:
    """An attempt is the search for the match that starts at `row`; `end` is the last row of its best so far.

    Attempts whose threads are equal have the same future, so they merge into a cohort, and only its leader
    keeps threads. The leader is the youngest member, which is the last to be closed. The others point towards
    it by `parent`, and take over an `end` that it found after they merged.
    """

    def __init__(self) -> None:
        self.records = self.array = np.zeros(1, _ATTEMPT)
        self.used = 0
        self.free: Int = NONE

    def open(self, key: KeyRef, row: Int) -> Int:
        """Adds the key's youngest attempt. References to other attempts go stale."""
        index: Int = self.free
        if index != NONE:
            self.free = self.records[index].younger
        else:
            index = self.used
            self.used += 1
            if index == self.records.shape[0]:
                self.grow()
        attempt: AttemptRef = cython.address(self.records[index])
        attempt.row, attempt.older, attempt.members = row, key.newest, 1
        attempt.end = attempt.younger = attempt.parent = attempt.threads = attempt.next_live = NONE
        attempt.accepted_at = attempt.reached = 0
        if key.newest == NONE:
            key.oldest = index
        else:
            self.records[key.newest].younger = index
        key.newest = index
        return index

    def grow(self) -> Int:
        enlarge(self.array)
        self.records = self.array
        return 0

    def close(self, key: KeyRef, attempt: Int) -> Int:
        """No other attempt may point to it any more."""
        older: Int = self.records[attempt].older
        younger: Int = self.records[attempt].younger
        if older == NONE:
            key.oldest = younger
        else:
            self.records[older].younger = younger
        if younger == NONE:
            key.newest = older
        else:
            self.records[younger].older = older
        self.records[attempt].younger = self.free
        self.free = attempt
        return 0

    def link(self, key: KeyRef, previous: Int, leader: Int) -> Int:
        """Puts a leader after `previous` in the key's live list."""
        if previous == NONE:
            key.live = leader
        else:
            self.records[previous].next_live = leader
        return 0

    def close_oldest(self, key: KeyRef, threads: Threads) -> Int:
        leader: Int = self.leader(key.oldest)
        attempt: AttemptRef = cython.address(self.records[leader])
        attempt.members -= 1
        if leader == key.oldest and attempt.threads != NONE:
            threads.discard(attempt.threads)
            key.live = attempt.next_live
        return self.close(key, key.oldest)

    def merge(self, older: Int, younger: Int, tick: Long) -> Int:
        self.records[older].parent = younger
        self.records[older].merged_at = tick
        self.records[younger].members += self.records[older].members
        return 0

    def leader(self, attempt: Int) -> Int:
        """Brings the attempt's `end` up to date, and halves its path so that the next search is short."""
        member: AttemptRef = cython.address(self.records[attempt])
        while member.parent != NONE:
            parent: AttemptRef = cython.address(self.records[member.parent])
            if parent.parent == NONE:
                _inherit(member, parent)
                return member.parent
            step: AttemptRef = member
            while parent.parent != NONE:
                _inherit(step, parent)
                step.parent, step.merged_at = parent.parent, parent.merged_at
                step = cython.address(self.records[step.parent])
                if step.parent == NONE:
                    break
                parent = cython.address(self.records[step.parent])
        return attempt


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _inherit(member: AttemptRef, parent: AttemptRef) -> cython.void:
    if parent.accepted_at > member.merged_at:
        member.end, member.accepted_at = parent.end, parent.accepted_at


@cython.final
@cython.cclass
class Found:
    """Copies of the rows of settled matches, with their marks, as measures.Measures takes them."""

    def __init__(
        self, rules: Rules, rows: Rows, threads: Threads, deliver: Callable[[Any, Any, Any], None]
    ) -> None:
        self.rules, self.rows, self.threads, self.deliver = rules, rows, threads, deliver
        self.cells = self.cell_array = np.zeros((1, rows.width), np.int64)
        self.marks = self.mark_array = np.zeros(1, np.int64)
        self.matches = self.match_array = np.zeros((1, records.CAUSE + 1), np.int64)
        self.size = self.count = self.cause = 0
        self.ended = False

    def add(self, slot: Int, number: Long, first: Int, last: Int, end_mark: Int) -> Long:
        """Gives the match's length. Number 0 is no match.

        With the last row's mark given, the other rows have theirs noted, unless threads differed.
        """
        if self.size >= _ROWS_PER_DELIVERY or self.count == self.matches.shape[0]:
            self.make_room()
        low: Long = self.size
        row: Int = first
        before: Long = 0 if last == EMPTY else self.rules.before
        while before and self.rows.links[row].previous != NONE:
            row, before = self.rows.links[row].previous, before - 1
        while row != first:
            row = self.copy(row, OUTSIDE)
        start: Long = self.size
        end: Long = start
        if last == EMPTY:
            self.copy(row, OUTSIDE)
        else:
            known: cython.bint = end_mark >= 0
            while row != last:
                known &= self.rows.links[row].mark >= 0
                row = self.copy(row, self.rows.links[row].mark)
            row = self.copy(row, end_mark)
            if not known:
                self.replay(start, number, first, last)
            end = self.size
            while row != NONE and self.size < end + self.rules.after:
                row = self.copy(row, OUTSIDE)
        at: Long = self.count
        self.matches[at, records.SLOT], self.matches[at, records.NUMBER] = slot, number
        self.matches[at, records.LOW], self.matches[at, records.HIGH] = low, self.size
        self.matches[at, records.START], self.matches[at, records.END] = start, end
        self.matches[at, records.CAUSE] = self.cause
        self.count += 1
        return end - start

    def find_row(self, wanted: Bytes, last: cython.bint) -> Long:
        """Where in the latest match the first or last row with a wanted mark is, or NONE."""
        start: Long = self.matches[self.count - 1, records.START]
        found: Long = NONE
        index: Long
        for index in range(self.matches[self.count - 1, records.END] - start):
            if wanted[self.marks[start + index]] and (last or found == NONE):
                found = index
        return found

    def replay(self, start: Long, number: Long, row: Int, last: Int) -> Int:
        """Runs a match again to learn its marks: threads keep no paths, so that cohorts can share them."""
        self.threads.begin(self.rows.links[row].previous == NONE)
        self.threads.position = 0
        taken: Int = NONE
        while taken != last:
            self.threads.look_at(row, number)
            self.threads.step()
            self.threads.position += 1
            taken, row = row, self.rows.links[row].next
        return self.threads.write_marks(self.marks, start, self.ended and row == NONE)

    def copy(self, row: Int, mark: Int) -> Int:
        """Gives the next row."""
        column: Int
        if self.size == self.marks.shape[0]:
            self.grow()
        source: LongRef = cython.address(self.rows.cells[row, 0])
        target: LongRef = cython.address(self.cells[self.size, 0])
        for column in range(self.cells.shape[1]):
            target[column] = source[column]
        self.marks[self.size] = mark
        self.size += 1
        return self.rows.links[row].next

    def make_room(self) -> Int:
        """For one more match."""
        if self.size >= _ROWS_PER_DELIVERY:
            return self.flush()
        enlarge(self.match_array, 2 * self.count)
        self.matches = self.match_array
        return 0

    def grow(self) -> Int:
        enlarge(self.cell_array, 2 * self.size)
        enlarge(self.mark_array, 2 * self.size)
        self.cells, self.marks = self.cell_array, self.mark_array
        return 0

    def flush(self) -> Int:
        if self.count:
            self.deliver(
                self.cell_array[: self.size], self.mark_array[: self.size], self.match_array[: self.count]
            )
            self.size = self.count = 0
        return 0


def pick_rows(marks: ConstLongs, matches: LongTable, wanted: Bytes, skipped: Long, first: cython.bint) -> Any:
    """In each match, the row with a wanted mark that so many others precede or follow, or NONE."""
    answer = np.empty(matches.shape[0], np.int64)
    picked: Longs = answer
    stride: Long = 1 if first else -1
    index: Long
    with cython.nogil:
        for index in range(matches.shape[0]):
            row: Long = matches[index, records.START] if first else matches[index, records.END] - 1
            stop: Long = matches[index, records.END] if first else matches[index, records.START] - 1
            left: Long = skipped
            while row != stop and (left or not wanted[marks[row]]):
                left -= wanted[marks[row]]
                row += stride
            picked[index] = NONE if row == stop else row
    return answer
