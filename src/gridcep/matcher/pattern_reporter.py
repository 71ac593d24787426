# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""Tells an observer what became of a pattern's attempts.

Threads keep no paths, so that cohorts can share them. As for a match, the paths of a watched attempt come
from showing its rows to the machine's threads once more, while the machine still holds those rows.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher.attempts import Found
from cython.cimports.gridcep.matcher.kernel import Rows
from cython.cimports.gridcep.matcher.records import NONE, PATH, STATE
from cython.cimports.gridcep.matcher.threads import Threads
from cython.cimports.gridcep.model.native import Int, Long

from gridcep.matcher.failure import KeyFailure
from gridcep.matcher.observer import Observer, PatternAttempt, Stop

# For each attempt.
MOST_STEPS = 200_000


@cython.final
@cython.cclass
class PatternReporter:
    found: Found
    rows: Rows
    threads: Threads
    observer: Any
    seq_column: Int
    # The latest path that was a whole match but for `$`, and its length.
    end_path: Int
    end_length: Int

    def __init__(self, found: Found, observer: Observer, seq_column: Int) -> None:
        self.found, self.rows, self.threads = found, found.rows, found.threads
        self.observer, self.seq_column = observer, seq_column

    def skipped(self, first: Int, count: Long) -> None:
        self.observer.skips[self.rows.cells[first, self.seq_column]] = count

    def left(self, first: Int, number: Long) -> None:
        """The machine is done with the attempt at this row, or is asked how it stands."""
        seq = self.rows.cells[first, self.seq_column]
        if seq not in self.observer.watched:
            return
        stop = self.show_rows(first, number)
        paths = {}
        thread: Int
        for thread in range(self.threads.side, self.threads.side + 2 * self.threads.count, 2):
            state = self.threads.threads[thread, STATE]
            if state != self.threads.at_end and state not in paths:
                paths[state] = self.marks(self.threads.threads[thread, PATH], self.threads.position)
        all_but_end = self.marks(self.end_path, self.end_length) if self.end_length else None
        self.observer.patterns[seq] = PatternAttempt(stop, self.threads.position, number, paths, all_but_end)
        self.threads.position = NONE

    @cython.cfunc
    def show_rows(self, row: Int, number: Long) -> Any:
        """Leaves the attempt's last threads in hand, and says why they got no further."""
        threads: Threads = self.threads
        within: Long = self.found.rules.within
        began: Long = self.rows.cells[row, self.found.rules.time_column]
        most: Long = threads.work + MOST_STEPS
        threads.position = self.end_length = 0
        accepted: cython.bint = threads.begin(self.rows.links[row].previous == NONE)
        while not accepted:
            waits_for_end: cython.bint = self.note_end()
            if row == NONE:
                return Stop.MATCHED if waits_for_end and self.found.ended else Stop.NO_MORE_ROWS
            if within and self.rows.cells[row, self.found.rules.time_column] - began >= within:
                return Stop.TIME_LIMIT
            if not self.found.ended and self.rows.shift(row, self.found.rules.lookahead) == NONE:
                return Stop.NO_MORE_ROWS
            if threads.work > most:
                return Stop.CUT
            threads.look_at(row, number)
            try:
                accepted = threads.step()
            except KeyFailure:
                threads.step_back()
                return Stop.CUT
            if not (accepted or threads.count):
                threads.step_back()
                return Stop.CONDITION
            threads.position += 1
            row = self.rows.links[row].next
        return Stop.MATCHED

    @cython.cfunc
    def note_end(self) -> cython.bint:
        """Whether a thread in hand waits for the end of the partition."""
        index: Int
        for index in range(self.threads.count):
            thread: Int = self.threads.side + 2 * index
            if self.threads.threads[thread, STATE] == self.threads.at_end:
                self.end_path, self.end_length = self.threads.threads[thread, PATH], self.threads.position
                return True
        return False

    @cython.cfunc
    def marks(self, path: Int, length: Int) -> Any:
        marks = np.empty(length, np.int64)
        self.threads.write_path(path, length, marks, 0)
        return marks
