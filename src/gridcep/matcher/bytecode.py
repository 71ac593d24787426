"""Compiles scalar expressions for kernel.Evaluator, whose instructions work on numbered slots."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from gridcep.compute.evaluate import evaluate
from gridcep.matcher.cells import NULL_CELL, Layout
from gridcep.matcher.kernel import Evaluator, Rows
from gridcep.matcher.lowering import lowered
from gridcep.model.expr import Call, Column, Expr, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP


@dataclass(frozen=True)
class Slot(Expr):
    """The cell that the caller put in a slot."""

    index: int


@dataclass(frozen=True)
class Cell(Expr):
    """A column of the row whose id is in `slot`, or of the one `offset` along its chain. NULL if none."""

    slot: int
    column: int
    offset: int = 0


class Op(IntEnum):
    """In the order of records.pxd."""

    MOVE, JUMP, JUMP_UNLESS, JUMP_IF_EQUAL, JUMP_IF_KNOWN, IS_NULL, NOT, AND, OR = range(9)
    COMPARE_LONG, COMPARE_DOUBLE, COMPARE_TEXT, TO_DOUBLE, TO_LONG, IN_SET, CALL = range(9, 16)
    ADD_LONG, SUBTRACT_LONG, MULTIPLY_LONG, DIVIDE_LONG, MODULO_LONG, ABS_LONG = range(16, 22)
    ADD_DOUBLE, SUBTRACT_DOUBLE, MULTIPLY_DOUBLE, DIVIDE_DOUBLE, MODULO_DOUBLE, ABS_DOUBLE = range(22, 28)
    FLOOR, CEIL, ROUND, TRUNCATE, REAL = range(28, 33)


# The functions of Op.REAL, in the order of records.pxd. A result that is not finite is NULL.
_REAL = (
    *("finite", "sqrt", "cbrt", "exp", "ln", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "atan2", "power", "hypot", "log"),
)

_INSTRUCTION = np.dtype([(name, np.int32) for name in ("op", "target", "left", "right", "extra")])
_LOAD = np.dtype([(name, np.int32) for name in ("slot", "column", "offset")])
# As a target: the instruction gives the result.
_RESULT = -1
# No chain of rows is longer.
_FARTHEST = 2**31 - 1
# The outcomes that make a comparison true: 1 less, 2 equal, 4 greater, 8 unordered (NaN).
_OUTCOMES = {"<": 1, "=": 2, "<=": 3, ">": 4, ">=": 6, "<>": 13}
_ARITHMETIC = ("+", "-", "*", "/", "%", "abs")
# Calls that cost next to nothing wherever they are evaluated.
CHEAP = frozenset((*_OUTCOMES, *_ARITHMETIC, "and", "or", "not", "is_null", "in", "case", "coalesce", "neg"))
_MICROS = (BIGINT, TIMESTAMP, INTERVAL)
_ORDERED = (*_MICROS, DOUBLE, TEXT, DATE, BOOLEAN)
_REMEMBERED_CALLS = 4096
# Up to this many constants, comparing with each is quicker than a search.
_FEW = 4


def hoist(expr: Expr, layout: Layout, locate: Callable[[Column], tuple[int, Expr]]) -> Expr:
    """Makes a Cell of every largest part that reads just one row, so that it is computed once per batch.

    `locate` gives the slot that will hold the id of a column's row, and the column as that row calls it.
    """

    def rule(part: Expr) -> Expr | None:
        leaves = [leaf for leaf in part.walk() if not leaf.children and not isinstance(leaf, Literal)]
        slots = {locate(leaf)[0] if isinstance(leaf, Column) else None for leaf in leaves}
        if len(slots) != 1 or (slot := slots.pop()) is None:
            return None
        local = part.rewrite(lambda leaf: locate(leaf)[1] if isinstance(leaf, Column) else None)
        return Cell(part.type, slot, layout.column(local))

    return expr.rewrite(rule)


class Assembler:
    """Collects expressions over Slots, Cells and Literals. Slots below `operands` are the caller's.

    A function without an instruction is handed to compute.evaluate, one row at a time.
    """

    def __init__(self, layout: Layout, operands: int) -> None:
        self._pool = layout.pool
        self._slots = [NULL_CELL] * operands
        self._constants: dict[int, int] = {}
        self._code: list[list[int]] = []
        self._loads: list[tuple[int, int, int]] = []
        self._calls: list[tuple[Expr, dict[int, pa.DataType]]] = []

    @property
    def falls_back(self) -> bool:
        return bool(self._calls)

    @property
    def calls_python(self) -> bool:
        return any(op in (Op.CALL, Op.COMPARE_TEXT) for op, *_ in self._code)

    def add(self, expr: Expr) -> int:
        """Gives the entry for `Evaluator.run`."""
        entry = len(self._code)
        result = self._value(expr)
        code = self._code[entry:]
        if not code or code[-1][1] != result or any(Op.JUMP <= op <= Op.JUMP_IF_KNOWN for op, *_ in code):
            self._emit(Op.MOVE, result)
        self._code[-1][1] = _RESULT
        return entry

    def evaluator(self, rows: Rows) -> Evaluator:
        pool, calls = self._pool, self._calls
        slots = np.array(self._slots or [0], np.int64)
        remembered: dict[tuple[int, ...], int] = {}

        def call(index: int) -> int:
            expr, inputs = calls[index]
            question = (pool.generation, index, *slots[list(inputs)].tolist())
            if question not in remembered:
                if len(remembered) == _REMEMBERED_CALLS:
                    remembered.clear()
                row = {str(slot): pool.decode(slots[[slot]], kind) for slot, kind in inputs.items()}
                remembered[question] = int(pool.encode(evaluate(expr, pa.record_batch(row)))[0])
            return remembered[question]

        code = np.array([tuple(step) for step in self._code], _INSTRUCTION)
        return Evaluator((code, np.array(self._loads, _LOAD), slots), rows, (call, pool.compare))

    def _value(self, expr: Expr) -> int:
        """Writes the code that computes `expr`, and gives the operand that reads it."""
        if isinstance(expr, Slot):
            return expr.index
        if isinstance(expr, Cell):
            self._loads.append((expr.slot, expr.column, max(-_FARTHEST, min(expr.offset, _FARTHEST))))
            return ~(len(self._loads) - 1)
        if not any(isinstance(part, Slot | Cell) for part in expr.walk()):
            (cell,) = self._pool.constants(evaluate(expr, pa.record_batch({"": pa.nulls(1)})))
            return self._constant(cell)
        slot = self._control(expr) if isinstance(expr, Call) else None
        if slot is None and isinstance(expr, Call):
            slot = self._operation(expr)
        if slot is None and isinstance(expr, Call):
            simpler = lowered(expr, lambda part: Slot(part.type, self._value(part)))
            slot = None if simpler is None else self._value(simpler)
        return self._fall_back(expr) if slot is None else slot

    def _control(self, call: Call) -> int | None:
        name, args = call.function, call.args
        if name in ("and", "or"):
            return self._connective(Op.AND if name == "and" else Op.OR, args)
        if name == "in" and all(item.type == args[0].type for item in args) and args[0].type in _ORDERED:
            return self._membership(Slot(args[0].type, self._value(args[0])), args[1:])
        if name == "case":
            return self._case(args)
        if name == "coalesce":
            return self._coalesce(args)
        if name in ("not", "is_null"):
            return self._emit(Op.NOT if name == "not" else Op.IS_NULL, self._value(args[0]))
        return None

    def _operation(self, call: Call) -> int | None:
        name, args = call.function, call.args
        kinds = {arg.type for arg in args}
        if name in _OUTCOMES and len(kinds) == 1 and args[0].type in _ORDERED:
            op = Op.COMPARE_DOUBLE if DOUBLE in kinds else Op.COMPARE_LONG
            op = Op.COMPARE_TEXT if TEXT in kinds and name not in ("=", "<>") else op
            return self._emit(op, self._value(args[0]), self._value(args[1]), _OUTCOMES[name])
        if name == "cast" and (args[0].type, call.type) == (BIGINT, DOUBLE):
            return self._emit(Op.TO_DOUBLE, self._value(args[0]), self._constant(0))
        if name == "cast" and (args[0].type, call.type) == (DOUBLE, BIGINT):
            return self._emit(Op.TO_LONG, self._value(args[0]), self._constant(0))
        kinds.add(call.type)
        if name in _REAL and (name != "log" or args[1:]):
            right = self._value(args[1]) if args[1:] else self._constant(0)
            return self._emit(Op.REAL, self._value(args[0]), right, _REAL.index(name))
        if name in ("floor", "ceil", "round", "truncate"):
            return self._rounding(Op[name.upper()], *args)
        if name == "neg" and call.type in (BIGINT, DOUBLE, INTERVAL):
            op, minus = (Op.MULTIPLY_LONG, -1)
            if call.type == DOUBLE:
                op, minus = Op.MULTIPLY_DOUBLE, _bits(-1.0)
            return self._emit(op, self._value(args[0]), self._constant(minus))
        if name in _ARITHMETIC and (kinds == {DOUBLE} or kinds <= set(_MICROS)):
            first = Op.ADD_DOUBLE if DOUBLE in kinds else Op.ADD_LONG
            right = self._value(args[1]) if args[1:] else self._constant(0)
            return self._emit(Op(first + _ARITHMETIC.index(name)), self._value(args[0]), right)
        return None

    def _rounding(self, op: Op, value: Expr, digits: Expr | None = None) -> int | None:
        places = 0 if digits is None else digits.value if isinstance(digits, Literal) else None
        if not isinstance(places, int) or (value.type == BIGINT and places < 0):
            return None
        if value.type == BIGINT:
            return self._value(value)
        return self._emit(
            op, self._value(value), self._constant(_bits(10.0 ** min(abs(places), 308))), places >= 0
        )

    def _membership(self, subject: Slot, items: tuple[Expr, ...]) -> int:
        """A long list of constants is a set: a run of slots with their cells in order."""
        values = [item.value for item in items if isinstance(item, Literal) and item.value is not None]
        tests: list[Expr] = []
        if len(values) > _FEW:
            items = tuple(item for item in items if not isinstance(item, Literal) or item.value is None)
            if subject.type == DOUBLE:
                # Zero has two cells, and NaN equals nothing.
                values = [v for v in values if not math.isnan(v)] + [0.0, -0.0] * (0 in values)
            cells = sorted({NULL_CELL, *self._pool.constants(pa.array(values, subject.type))})
            first = self._new_slot(len(self._slots) + 1)
            self._slots += cells
            tests.append(Slot(BOOLEAN, self._emit(Op.IN_SET, subject.index, first, len(cells))))
        return self._connective(Op.OR, (*tests, *(Call(BOOLEAN, (subject, item), "=") for item in items)))

    def _connective(self, op: Op, args: tuple[Expr, ...]) -> int:
        result = self._emit(Op.MOVE, self._value(args[0]))
        exits = []
        for arg in args[1:]:
            exits.append(self._jump(Op.JUMP_IF_EQUAL, result, self._constant(int(op == Op.OR))))
            self._code.append([op, result, result, self._value(arg), 0])
        return self._land(exits, result)

    def _case(self, args: tuple[Expr, ...]) -> int:
        result, exits = self._new_slot(), []
        for condition, value in zip(args[:-1:2], args[1::2], strict=True):
            miss = self._jump(Op.JUMP_UNLESS, self._value(condition))
            self._move(value, result)
            exits.append(self._jump(Op.JUMP, result))
            self._land([miss], result)
        self._move(args[-1], result)
        return self._land(exits, result)

    def _coalesce(self, args: tuple[Expr, ...]) -> int:
        result, exits = self._new_slot(), []
        for arg in args:
            self._move(arg, result)
            exits.append(self._jump(Op.JUMP_IF_KNOWN, result))
        return self._land(exits, result)

    def _fall_back(self, expr: Expr) -> int:
        inputs: dict[int, pa.DataType] = {}

        def as_input(child: Expr) -> Expr:
            if isinstance(child, Literal):
                return child
            slot = self._emit(Op.MOVE, self._value(child))
            inputs[slot] = child.type
            return Column(child.type, str(slot))

        self._calls.append((expr.with_children(tuple(map(as_input, expr.children))), inputs))
        return self._emit(Op.CALL, 0, 0, len(self._calls) - 1)

    def _emit(self, op: Op, left: int, right: int = 0, extra: int = 0) -> int:
        target = self._new_slot()
        self._code.append([op, target, left, right, extra])
        return target

    def _move(self, expr: Expr, target: int) -> None:
        self._code.append([Op.MOVE, target, self._value(expr), 0, 0])

    def _jump(self, op: Op, left: int, right: int = 0) -> list[int]:
        self._code.append([op, 0, left, right, 0])
        return self._code[-1]

    def _land(self, jumps: list[list[int]], result: int) -> int:
        for jump in jumps:
            jump[-1] = len(self._code)
        return result

    def _constant(self, cell: int) -> int:
        if cell not in self._constants:
            self._constants[cell] = self._new_slot(cell)
        return self._constants[cell]

    def _new_slot(self, cell: int = NULL_CELL) -> int:
        self._slots.append(cell)
        return len(self._slots) - 1


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))
