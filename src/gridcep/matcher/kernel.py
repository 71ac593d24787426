# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# cython: show_performance_hints=False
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
from cython.cimports.libc import math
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

    @cython.boundscheck(False)  # type: ignore[untyped-decorator]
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
    """Runs what bytecode.Assembler wrote. The caller fills the first `slots` with operands.

    The hottest loops check no bounds: the assembler's numbers and the ids of rows are always in range.
    """

    def __init__(self, tables: tuple[Any, Any, Any], rows: Rows, helpers: tuple[_Helper, _Helper]) -> None:
        self.code, self.loads, self.slots = tables
        self.rows = rows
        self.call, self.compare_text = helpers

    @cython.boundscheck(False)  # type: ignore[untyped-decorator]
    def run(self, entry: Int) -> Long:
        """The cell that the code at `entry` gives. A condition holds when that is 1."""
        while True:
            step: InstructionRef = cython.address(self.code[entry])
            entry += 1
            left: Long = self.read(step.left)
            right: Long = self.read(step.right)
            result: Long
            if step.op == records.COMPARE_DOUBLE or step.op == records.COMPARE_LONG:
                result = _compare(step, left, right)
            elif records.JUMP <= step.op <= records.JUMP_IF_KNOWN:
                entry = step.extra if _jumps(step.op, left, right) else entry
                continue
            else:
                result = self.compute(step, left, right)
            if step.target == NONE:
                return result
            self.slots[step.target] = result

    @cython.boundscheck(False)  # type: ignore[untyped-decorator]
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
            return self.ask_python(step, left, right)
        if left == NULL_CELL or right == NULL_CELL:
            return NULL_CELL
        if step.op == records.COMPARE_TEXT:
            return self.ask_python(step, left, right)
        if step.op == records.TO_DOUBLE:
            return _to_cell(cython.cast(cython.double, left))
        if step.op == records.TO_LONG:
            return _to_long(_to_double(left))
        if step.op == records.IN_SET:
            return self.contains(right, step.extra, left)
        if step.op <= records.ABS_LONG:
            return _long_arithmetic(step.op, left, right)
        if step.op == records.REAL:
            value: cython.double = _real_function(step.extra, _to_double(left), _to_double(right))
            return _to_cell(value) if math.isfinite(value) else NULL_CELL
        if step.op >= records.ROUND:
            return _to_cell(_round(step.op, _to_double(left), _to_double(right), step.extra))
        return _double_arithmetic(step.op, _to_double(left), _to_double(right))

    def ask_python(self, step: InstructionRef, left: Long, right: Long) -> Long:
        if step.op == records.CALL:
            return self.call(step.extra)
        return _compare_longs(self.compare_text(left, right), 0) & step.extra != 0

    def contains(self, first: Long, count: Int, cell: Long) -> cython.bint:
        """Searches so many slots, whose cells ascend."""
        while count > 1:
            half: Int = count // 2
            first += half * (self.slots[first + half] <= cell)
            count -= half
        return self.slots[first] == cell


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _to_double(cell: Long) -> cython.double:
    number: Number = cython.declare(Number)
    number.bits = cell
    return number.value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _to_cell(value: cython.double) -> Long:
    number: Number = cython.declare(Number)
    number.value = value
    return number.bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _jumps(op: Int, left: Long, right: Long) -> cython.bint:
    if op == records.JUMP_UNLESS:
        return left != 1
    if op == records.JUMP_IF_EQUAL:
        return left == right
    return op == records.JUMP or left != NULL_CELL


@cython.cfunc
@cython.inline
@cython.nogil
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
@cython.nogil
@cython.exceptval(check=False)
def _compare(step: InstructionRef, left: Long, right: Long) -> Long:
    if left == NULL_CELL or right == NULL_CELL:
        return NULL_CELL
    if step.op == records.COMPARE_LONG:
        return _compare_longs(left, right) & step.extra != 0
    return _compare_doubles(_to_double(left), _to_double(right)) & step.extra != 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compare_longs(left: Long, right: Long) -> Int:
    return (left < right) * records.LESS + (left == right) * records.EQUAL + (left > right) * records.GREATER


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compare_doubles(left: cython.double, right: cython.double) -> Int:
    outcome: Int = (
        (left < right) * records.LESS + (left == right) * records.EQUAL + (left > right) * records.GREATER
    )
    return outcome or records.UNORDERED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _long_arithmetic(op: Int, left: Long, right: Long) -> Long:
    """Overflow and division by zero give NULL. Division cuts towards zero."""
    if op == records.ADD_LONG:
        fits: cython.bint = left <= INT64_MAX - right if right > 0 else left >= INT64_MIN - right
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
@cython.nogil
@cython.exceptval(check=False)
def _product_fits(left: Long, right: Long) -> cython.bint:
    if left > 0:
        return right <= INT64_MAX // left if right > 0 else right >= INT64_MIN // left
    if right > 0:
        return left >= INT64_MIN // right
    return left == 0 or right >= INT64_MAX // left


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _double_arithmetic(op: Int, left: cython.double, right: cython.double) -> Long:
    if op == records.ADD_DOUBLE:
        return _to_cell(left + right)
    if op == records.SUBTRACT_DOUBLE:
        return _to_cell(left - right)
    if op == records.MULTIPLY_DOUBLE:
        return _to_cell(left * right)
    if op == records.ABS_DOUBLE:
        return _to_cell(math.fabs(left))
    if op >= records.FLOOR:
        return _to_cell(math.floor(left) if op == records.FLOOR else math.ceil(left))
    if right == 0:
        return NULL_CELL
    return _to_cell(left / right if op == records.DIVIDE_DOUBLE else math.fmod(left, right))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _to_long(value: cython.double) -> Long:
    return cython.cast(Long, math.round(value)) if -(2.0**63) <= value < 2.0**63 else NULL_CELL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _round(op: Int, given: cython.double, scale: cython.double, to_decimals: cython.bint) -> cython.double:
    """As in compute/arithmetic.py: by the number as it was written, not as it is stored."""
    scaled: cython.double = given * scale if to_decimals else given / scale
    halves: cython.double = math.rint(scaled * 2) / 2
    if (halves / scale if to_decimals else halves * scale) == given:
        scaled = halves
    whole: cython.double = math.round(scaled) if op == records.ROUND else math.trunc(scaled)
    if math.fabs(scaled) < 2.0**52:
        return (whole / scale if to_decimals else whole * scale) + 0.0
    return given


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _real_function(function: Int, left: cython.double, right: cython.double) -> cython.double:
    if function == records.SQRT:
        return math.sqrt(left)
    if function == records.CBRT:
        return math.cbrt(left)
    if function == records.EXP:
        return math.exp(left)
    if function == records.LN:
        return math.log(left)
    if function == records.LOG2:
        return math.log2(left)
    if function == records.LOG10:
        return math.log10(left)
    if function == records.SIN:
        return math.sin(left)
    if function == records.COS:
        return math.cos(left)
    if function == records.TAN:
        return math.tan(left)
    if function == records.SINH:
        return math.sinh(left)
    if function == records.COSH:
        return math.cosh(left)
    if function == records.TANH:
        return math.tanh(left)
    if function == records.ASIN:
        return math.asin(left)
    if function == records.ACOS:
        return math.acos(left)
    if function == records.ATAN:
        return math.atan(left)
    if function == records.ATAN2:
        return math.atan2(left, right)
    if function == records.POWER:
        return math.pow(left, right)
    if function == records.HYPOT:
        return math.hypot(left, right)
    if function == records.LOG:
        return math.log(right) / math.log(left if left > 0 else 1)
    return left
