# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""Retained rows, and the evaluator of scalar conditions over them. Values are cells: see cells.py."""

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher import records
from cython.cimports.gridcep.matcher.records import (
    NONE,
    NULL_CELL,
    RELEASED,
    InstructionRef,
    LinkRef,
    LoadRef,
    Number,
)
from cython.cimports.gridcep.model.native import Int, Long, LongTable
from cython.cimports.libc.math import asin, cos, fabs, fmod, hypot, isfinite, pow, sin, sqrt
from cython.cimports.libc.stdint import INT64_MAX, INT64_MIN

_LINK = np.dtype([("previous", np.int32), ("next", np.int32), ("mark", np.int32)])
_Helper = Callable[..., int]


def enlarge(array: Any, size: int = 0) -> None:
    """Grows a table in place, so that it is never in memory twice. Views of it must be taken anew."""
    array.resize((max(size, len(array) + len(array) // 8 + 64), *array.shape[1:]), refcheck=False)


@cython.final
@cython.cclass
class Rows:
    """Rows of cells with stable ids, optionally linked into chains. Ids of released rows are used again."""

    def __init__(self, width: Int) -> None:
        self.width = width
        self.cell_array = np.zeros((1, width), np.int64)
        self.link_array = np.zeros(1, _LINK)
        self.cells, self.links = self.cell_array, self.link_array
        self.count = self.used = 0
        self.free: Int = NONE

    def add(self, staged: LongTable, index: Long, previous: Int) -> Int:
        """Copies row `index` of `staged`, which is from Layout.stage, and chains it after `previous`."""
        row: Int = self.free
        column: Int
        if row != NONE:
            self.free = self.links[row].next
        else:
            row = self.used
            if row == self.links.shape[0]:
                self.grow()
            self.used += 1
        for column in range(self.cells.shape[1]):
            self.cells[row, column] = staged[column, index]
        link: LinkRef = cython.address(self.links[row])
        link.previous, link.next = previous, NONE
        if previous != NONE:
            self.links[previous].next = row
        self.count += 1
        return row

    def release(self, row: Int) -> Int:
        """Takes the row out of its chain, and gives the one after it."""
        link: LinkRef = cython.address(self.links[row])
        previous: Int = link.previous
        following: Int = link.next
        if previous != NONE:
            self.links[previous].next = following
        if following != NONE:
            self.links[following].previous = previous
        link.previous, link.next = RELEASED, self.free
        self.free = row
        self.count -= 1
        return following

    def shift(self, row: Int, offset: Long) -> Int:
        """The row so many places along the chain, or -1."""
        while offset < 0 and row != NONE:
            row = self.links[row].previous
            offset += 1
        while offset > 0 and row != NONE:
            row = self.links[row].next
            offset -= 1
        return row

    def grow(self) -> Int:
        enlarge(self.cell_array)
        enlarge(self.link_array)
        self.cells, self.links = self.cell_array, self.link_array
        return 0

    def ids(self) -> Any:
        """Those of all retained rows."""
        return np.flatnonzero(self.link_array["previous"][: self.used] != RELEASED)


@cython.final
@cython.cclass
class Evaluator:
    """Runs what bytecode.Assembler wrote. The caller fills the first `slots` with operands."""

    def __init__(self, tables: tuple[Any, Any, Any], rows: Rows, helpers: tuple[_Helper, _Helper]) -> None:
        self.code, self.loads, self.slots = tables
        self.rows = rows
        self.call, self.compare_text = helpers

    def run(self, entry: Int) -> Long:
        """The cell that the code at `entry` gives. A condition holds when that is 1."""
        while True:
            step: InstructionRef = cython.address(self.code[entry])
            entry += 1
            left: Long = self.read(step.left)
            right: Long = self.read(step.right)
            if records.JUMP <= step.op <= records.JUMP_IF_KNOWN:
                if _jumps(step.op, left, right):
                    entry = step.extra
            elif step.target == NONE:
                return self.compute(step, left, right)
            else:
                self.slots[step.target] = self.compute(step, left, right)

    def read(self, operand: Int) -> Long:
        if operand >= 0:
            return self.slots[operand]
        load: LoadRef = cython.address(self.loads[~operand])
        row: Int = self.slots[load.slot]
        if load.offset:
            row = self.rows.shift(row, load.offset)
        return NULL_CELL if row == NONE else self.rows.cells[row, load.column]

    def compute(self, step: InstructionRef, left: Long, right: Long) -> Long:
        if step.op <= records.OR:
            return _logic(step.op, left, right)
        if step.op == records.CALL:
            return self.call(step.extra)
        if left == NULL_CELL or right == NULL_CELL:
            return NULL_CELL
        if step.op == records.COMPARE_DOUBLE:
            return _compare_doubles(_to_double(left), _to_double(right)) & step.extra != 0
        if step.op == records.COMPARE_LONG:
            return _compare_longs(left, right) & step.extra != 0
        if step.op == records.COMPARE_TEXT:
            return _compare_longs(self.compare_text(left, right), 0) & step.extra != 0
        if step.op == records.TO_DOUBLE:
            return _to_cell(cython.cast(cython.double, left))
        if step.op <= records.ABS_LONG:
            return _long_arithmetic(step.op, left, right)
        return _double_arithmetic(step.op, _to_double(left), _to_double(right))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _to_double(cell: Long) -> cython.double:
    number: Number = cython.declare(Number)
    number.bits = cell
    return number.value


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _to_cell(value: cython.double) -> Long:
    number: Number = cython.declare(Number)
    number.value = value
    return number.bits


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _jumps(op: Int, left: Long, right: Long) -> cython.bint:
    if op == records.JUMP_UNLESS:
        return left != 1
    if op == records.JUMP_IF_EQUAL:
        return left == right
    return op == records.JUMP or left != NULL_CELL


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _logic(op: Int, left: Long, right: Long) -> Long:
    if op == records.MOVE:
        return left
    if op == records.IS_NULL:
        return left == NULL_CELL
    if op == records.NOT:
        return NULL_CELL if left == NULL_CELL else 1 - left
    decisive: Long = op == records.OR
    if left == decisive or right == decisive:
        return decisive
    return NULL_CELL if left == NULL_CELL or right == NULL_CELL else 1 - decisive


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _compare_longs(left: Long, right: Long) -> Int:
    return (left < right) * records.LESS + (left == right) * records.EQUAL + (left > right) * records.GREATER


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _compare_doubles(left: cython.double, right: cython.double) -> Int:
    outcome: Int = (
        (left < right) * records.LESS + (left == right) * records.EQUAL + (left > right) * records.GREATER
    )
    return outcome or records.UNORDERED


@cython.cfunc
@cython.exceptval(check=False)
def _long_arithmetic(op: Int, left: Long, right: Long) -> Long:
    """Overflow and division by zero give NULL. Division cuts towards zero."""
    if op == records.ADD_LONG:
        fits = left <= INT64_MAX - right if right > 0 else left >= INT64_MIN - right
        return left + right if fits else NULL_CELL
    if op == records.SUBTRACT_LONG:
        fits = left >= INT64_MIN + right if right > 0 else left <= INT64_MAX + right
        return left - right if fits else NULL_CELL
    if op == records.ABS_LONG:
        return NULL_CELL if left == INT64_MIN else max(left, -left)
    if op == records.MULTIPLY_LONG:
        return left * right if _product_fits(left, right) else NULL_CELL
    if right == 0 or (op == records.DIVIDE_LONG and left == INT64_MIN and right == -1):
        return NULL_CELL
    if op == records.DIVIDE_LONG:
        return left // right
    return 0 if right == -1 else left % right


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _product_fits(left: Long, right: Long) -> cython.bint:
    if left > 0:
        return right <= INT64_MAX // left if right > 0 else right >= INT64_MIN // left
    if right > 0:
        return left >= INT64_MIN // right
    return left == 0 or right >= INT64_MAX // left


@cython.cfunc
@cython.exceptval(check=False)
def _double_arithmetic(op: Int, left: cython.double, right: cython.double) -> Long:
    if op == records.ADD_DOUBLE:
        return _to_cell(left + right)
    if op == records.SUBTRACT_DOUBLE:
        return _to_cell(left - right)
    if op == records.MULTIPLY_DOUBLE:
        return _to_cell(left * right)
    if op == records.ABS_DOUBLE:
        return _to_cell(fabs(left))
    if op >= records.SQRT:
        value: cython.double = _real_function(op, left, right)
        return _to_cell(value) if isfinite(value) else NULL_CELL
    if right == 0:
        return NULL_CELL
    return _to_cell(left / right if op == records.DIVIDE_DOUBLE else fmod(left, right))


@cython.cfunc
@cython.exceptval(check=False)
def _real_function(op: Int, left: cython.double, right: cython.double) -> cython.double:
    if op == records.SQRT:
        return sqrt(left)
    if op == records.POWER:
        return pow(left, right)
    if op == records.HYPOT:
        return hypot(left, right)
    if op == records.SIN:
        return sin(left)
    return cos(left) if op == records.COS else asin(left)
