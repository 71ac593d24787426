# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# cython: show_performance_hints=False
# mypy: warn-return-any=False
"""Knows the least and greatest values among a key's rows from any row on, and what probes make of them.

A survey notes at each of a key's rows the extremes from there to the last. Rows that come after it widen a
span of the key's own. A new survey is needed only for one of those rows, so each row costs a constant.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher.kernel import Rows
from cython.cimports.gridcep.matcher.records import (
    FIRST_REGISTER,
    GREATEST,
    HAS_NULL,
    LEAST,
    NONE,
    NULL_CELL,
    ROW_SLOT,
    SPAN_WIDTH,
    LongRef,
    ProbeRef,
    StepRef,
)
from cython.cimports.gridcep.matcher.threads import Threads
from cython.cimports.gridcep.model.native import Int, Long
from cython.cimports.libc.stdint import INT64_MAX, INT64_MIN

from gridcep.matcher.kernel import enlarge

# The rank of a double's infinity. Those of NaN lie beyond.
_INFINITE = cython.declare(Long, 0x7FF0000000000000)


class Extremes:
    """A line of its tables has the number of a survey or 0, and then a span for each column."""

    def __init__(self, probes: Any, rows: Rows, threads: Threads) -> None:
        self.rows, self.threads = rows, threads
        self.probes, self.begins, self.provable = probes.table, probes.begins, probes.provable
        self.columns, self.are_doubles = probes.columns, probes.are_doubles
        width = 1 + SPAN_WIDTH * len(probes.columns)
        self.of_rows = self.row_array = np.zeros((1, width), np.int64)
        self.of_keys = self.key_array = np.zeros((1, width), np.int64)
        self.span = np.zeros(width, np.int64)
        self.stamp = 0

    def add(self, slot: Int, row: Int) -> Int:
        """Takes a key's newest row."""
        if slot < self.of_keys.shape[0] and self.of_keys[slot, 0]:
            self.reserve(slot, row)
            self.of_rows[row, 0] = 0
            self.widen(cython.address(self.of_keys[slot, 1]), row)
        return 0

    def are_decisive(self, slot: Int, row: Int, last: Int, first: Int) -> cython.bint:
        """Whether the stored list `first` does the same on each of the key's rows from `row` to `last`."""
        at: Int
        column: Int
        self.reserve(slot, row)
        if not self.of_keys[slot, 0] or self.of_rows[row, 0] != self.of_keys[slot, 0]:
            self.survey(slot, last)
        for column in range(self.columns.shape[0]):
            at = 1 + SPAN_WIDTH * column
            self.span[at + LEAST] = min(self.of_rows[row, at + LEAST], self.of_keys[slot, at + LEAST])
            self.span[at + GREATEST] = max(
                self.of_rows[row, at + GREATEST], self.of_keys[slot, at + GREATEST]
            )
            self.span[at + HAS_NULL] = self.of_rows[row, at + HAS_NULL] | self.of_keys[slot, at + HAS_NULL]
        while first != NONE:
            step: StepRef = cython.address(self.threads.steps[self.threads.records[first].state])
            for at in range(self.threads.registers):
                self.threads.evaluator.slots[FIRST_REGISTER + at] = self.threads.stored[first, at]
            verdict: Int = 0 if step.label == NONE else self.verdict(step.label)
            if verdict == NONE or (verdict and step.update < step.update_end):
                return False
            first = self.threads.records[first].next
        return True

    def verdict(self, label: Int) -> Int:
        """That of every row in `span`, or NONE if they may differ."""
        proven: cython.bint = self.provable[label]
        index: Int
        for index in range(self.begins[label], self.begins[label + 1]):
            probe: ProbeRef = cython.address(self.probes[index])
            span: LongRef = cython.address(self.span[1 + SPAN_WIDTH * probe.column])
            result: Long = NULL_CELL
            if span[LEAST] <= span[GREATEST]:
                result = self.run(probe.entry, probe.column, span[LEAST])
                if result != self.run(probe.entry, probe.column, span[GREATEST]):
                    result = NULL_CELL
            if result == 0 and probe.refutes:
                return 0
            proven = proven and result == 1 and not span[HAS_NULL]
        return 1 if proven else NONE

    def run(self, entry: Int, column: Int, rank: Long) -> Long:
        if self.are_doubles[column]:
            if not ~_INFINITE < rank < _INFINITE:
                return NULL_CELL
            rank = _ranked(rank)
        self.threads.evaluator.slots[ROW_SLOT] = rank
        return self.threads.evaluator.run(entry)

    def survey(self, slot: Int, last: Int) -> Int:
        at: Int
        column: Int
        self.stamp += 1
        self.of_keys[slot, 0] = self.span[0] = self.stamp
        for column in range(self.columns.shape[0]):
            at = 1 + SPAN_WIDTH * column
            self.of_keys[slot, at + LEAST] = self.span[at + LEAST] = INT64_MAX
            self.of_keys[slot, at + GREATEST] = self.span[at + GREATEST] = INT64_MIN
            self.of_keys[slot, at + HAS_NULL] = self.span[at + HAS_NULL] = False
        while last != NONE:
            self.reserve(slot, last)
            self.widen(cython.address(self.span[1]), last)
            for at in range(self.span.shape[0]):
                self.of_rows[last, at] = self.span[at]
            last = self.rows.links[last].previous
            self.threads.work += 1
        return 0

    def widen(self, span: LongRef, row: Int) -> Int:
        column: Int
        for column in range(self.columns.shape[0]):
            cell: Long = self.rows.cells[row, self.columns[column]]
            if cell == NULL_CELL:
                span[HAS_NULL] = True
            else:
                rank: Long = _ranked(cell) if self.are_doubles[column] else cell
                span[LEAST], span[GREATEST] = min(span[LEAST], rank), max(span[GREATEST], rank)
            span += SPAN_WIDTH
        return 0

    def reserve(self, slot: Int, row: Int) -> Int:
        return self.grow(slot, row) if row >= self.of_rows.shape[0] or slot >= self.of_keys.shape[0] else 0

    def grow(self, slot: Int, row: Int) -> Int:
        if row >= self.of_rows.shape[0]:
            enlarge(self.row_array, row + 1)
            self.of_rows = self.row_array
        if slot >= self.of_keys.shape[0]:
            enlarge(self.key_array, slot + 1)
            self.of_keys = self.key_array
        return 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _ranked(bits: Long) -> Long:
    """Turns a double's bits into a whole number that is ordered alike, and back."""
    return bits ^ INT64_MAX if bits < 0 else bits
