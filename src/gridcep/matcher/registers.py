"""What DEFINE needs of a match so far, kept in a few registers per thread.

Every navigation and aggregate is a fold over the match's rows. A register starts as NULL, and has an
expression for its value after one more row. In these expressions a Slot is a value from before that row, and
a Column is one of the row itself.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gridcep.compute.evaluate import evaluate
from gridcep.compute.functions import cast, python_call
from gridcep.compute.python_calls import PythonCall
from gridcep.compute.ranges import aggregate_ranges
from gridcep.matcher.bytecode import CHEAP, Cell, Slot
from gridcep.matcher.cells import Layout
from gridcep.model.errors import Place, ProgramError
from gridcep.model.events import TIME
from gridcep.model.expr import Aggregate, Call, Classifier, Column, Expr, Literal, MatchNumber, Navigate
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, NULL, TEXT

ROW_SLOT, NUMBER_SLOT, FIRST_REGISTER = range(3)
MAX_REGISTERS = 256

# From a register's old value and the variable that the row is mapped to, its new value.
Fold = Callable[[Slot, str], Expr]

_EXTREMES = {"min": "<", "bool_and": "<", "min_by": "<", "max": ">", "bool_or": ">", "max_by": ">"}
_SPREADS = ("stddev_samp", "stddev_pop", "var_samp", "var_pop")
_ROWS = Aggregate(BIGINT, (), "count")


class Registers:
    def __init__(self, layout: Layout, place: Place | None) -> None:
        self.slots: list[Slot] = []
        self._layout = layout
        self._place = place
        self._by_meaning: dict[Hashable, Slot] = {}
        self._folds: dict[Slot, tuple[tuple[str, ...], Fold]] = {}

    def translate(self, expr: Expr, variable: str) -> Expr:
        """The expression's value once the current row is mapped to `variable`."""

        def rule(part: Expr) -> Expr | None:
            match part:
                case Navigate():
                    return self._navigation(part, variable)
                case Aggregate():
                    return self._aggregate(part, variable)
                case Classifier():
                    return Literal(TEXT, variable)
                case MatchNumber():
                    return Slot(BIGINT, NUMBER_SLOT)
                case Call() if (navigation := _as_navigation(part)) is not None:
                    return self._navigation(navigation, variable)
            return None

        return expr.rewrite(rule)

    def updated(self, register: Slot, variable: str) -> Expr:
        variables, fold = self._folds[register]
        return fold(register, variable) if not variables or variable in variables else register

    def _register(self, meaning: Hashable, kind: pa.DataType, variables: tuple[str, ...], fold: Fold) -> Slot:
        meaning = (meaning, variables)
        if meaning not in self._by_meaning:
            if len(self.slots) == MAX_REGISTERS:
                raise ProgramError(
                    f"DEFINE needs more than {MAX_REGISTERS} values from earlier rows of a match. "
                    "LAST(x, n) takes n + 1 of them; PREV(x, n) takes none.",
                    self._place,
                )
            self.slots.append(Slot(kind, FIRST_REGISTER + len(self.slots)))
            self._by_meaning[meaning] = self.slots[-1]
            self._folds[self.slots[-1]] = (variables, fold)
        return self._by_meaning[meaning]

    def _navigation(self, target: Navigate, variable: str) -> Expr:
        (argument,) = target.args
        of_match = any(isinstance(part, Classifier | MatchNumber) for part in argument.walk())
        if not (target.physical and of_match) or isinstance(argument, Classifier):
            return self.updated(self._pointer(target), variable)

        # Another row's columns are in the store and its label is in a register, so fetch each apart.
        def fetch(leaf: Expr) -> Expr | None:
            is_value = isinstance(leaf, Column | Classifier)
            return replace(target, type=leaf.type, args=(leaf,)) if is_value else None

        missing = _is_null(replace(target, type=BIGINT, args=(Column(BIGINT, TIME),)))
        return self.translate(_case(missing, Literal(target.type, None), argument.rewrite(fetch)), variable)

    def _pointer(self, target: Navigate) -> Slot:
        def fold(old: Slot, variable: str) -> Expr:
            if target.variables and variable not in target.variables:
                value: Expr = old
            elif target.first:
                seen = _or_zero(self._rows_up_to(target.logical + 1, target.variables))
                value = _case(_test(seen, "=", _whole(target.logical)), self._here(target, variable), old)
            elif target.logical:
                value = self._pointer(replace(target, logical=target.logical - 1))
            else:
                value = self._here(target, variable)
            if target.physical <= 0 or not isinstance(target.args[0], Classifier):
                return value
            # A later row's label becomes known when the match gets there.
            place = replace(target, type=BIGINT, args=(_ROWS,), physical=0)
            arrived = _test(_compute(place, "+", _whole(target.physical)), "=", _ROWS)
            return _case(self.translate(arrived, variable), Literal(TEXT, variable), value)

        return self._register(target, target.type, (), fold)

    def _here(self, target: Navigate, variable: str) -> Expr:
        """The navigation's value if the current row is the one that it picks."""
        (argument,) = target.args
        if not target.physical:
            return self.translate(argument, variable)
        if not isinstance(argument, Classifier):
            return Cell(target.type, ROW_SLOT, self._layout.column(argument), target.physical)
        if target.physical > 0:
            return Literal(TEXT, None)
        return self._pointer(Navigate(TEXT, (argument,), logical=-target.physical - 1))

    def _rows_up_to(self, most: int, variables: tuple[str, ...]) -> Slot:
        """A count that stops, so that threads which have passed it can merge."""

        def fold(old: Slot, variable: str) -> Expr:
            return _case(_test(old, "=", _whole(most)), old, _compute(_or_zero(old), "+", _whole(1)))

        return self._register(most, BIGINT, variables, fold)

    def _aggregate(self, total: Aggregate, variable: str) -> Expr:
        name = "" if total.distinct and total.function not in _EXTREMES else total.function
        if name in ("count", "count_if"):
            return _or_zero(self.updated(self._count(total), variable))
        if name == "sum":
            return self.updated(self._sum(total), variable)
        if name in _EXTREMES and not pa.types.is_nested(total.args[-1].type):
            return self.updated(self._extreme(total), variable)
        if name == "avg" and total.type == DOUBLE:
            summed = replace(total, function="sum", args=(_double(total.args[0]),))
            return self.translate(_compute(summed, "/", _double(_count_of(total))), variable)
        if name in _SPREADS:
            count = _double(self.translate(_count_of(total), variable))
            degrees = count if name.endswith("_pop") else _compute(count, "-", Literal(DOUBLE, 1.0))
            variance = _compute(self.updated(self._squares(total), variable), "/", degrees)
            return Call(DOUBLE, (variance,), "sqrt") if name.startswith("stddev") else variance
        gathered = self.updated(self._gathered(total), variable)
        return python_call(repr(total), partial(_aggregate_list, total), total.type, (gathered,))

    def _count(self, total: Aggregate) -> Slot:
        def fold(old: Slot, variable: str) -> Expr:
            more = _compute(_or_zero(old), "+", _whole(1))
            if not total.args:
                return more
            value = self.translate(total.args[0], variable)
            return (
                _case(value, more, old) if total.function == "count_if" else _case(_is_null(value), old, more)
            )

        return self._register(total, BIGINT, total.variables, fold)

    def _sum(self, total: Aggregate) -> Slot:
        # Tells a sum that has not begun from one that has overflowed.
        begun = self._extreme(
            Aggregate(BOOLEAN, (_is_null(total.args[0]),), "min", variables=total.variables)
        )

        def fold(old: Slot, variable: str) -> Expr:
            value = self.translate(total.args[0], variable)
            return _case(
                _is_null(value), old, _case(Call(BOOLEAN, (begun,), "not"), _compute(old, "+", value), value)
            )

        return self._register(total, total.type, total.variables, fold)

    def _extreme(self, total: Aggregate) -> Slot:
        def fold(old: Slot, variable: str) -> Expr:
            value, key = self.translate(total.args[0], variable), self.translate(total.args[-1], variable)
            plain = replace(total, type=key.type, args=total.args[1:], function=total.function[:3])
            best = self._extreme(plain) if total.function.endswith("_by") else old
            beats = Call(BOOLEAN, (_is_null(best), _test(key, _EXTREMES[total.function], best)), "or")
            return _case(_is_null(key), old, _case(beats, value, old))

        return self._register(total, total.type, total.variables, fold)

    def _squares(self, total: Aggregate) -> Slot:
        """Welford's sum of squared distances from the mean."""
        argument, count = _double(total.args[0]), _count_of(total)

        def move(old: Slot, variable: str) -> Expr:
            value, rows = self.translate(argument, variable), _double(self.translate(count, variable))
            moved = _compute(old, "+", _compute(_compute(value, "-", old), "/", rows))
            return Call(DOUBLE, (moved, old, value), "coalesce")

        mean = self._register(("mean", argument), DOUBLE, total.variables, move)

        def fold(old: Slot, variable: str) -> Expr:
            value = self.translate(argument, variable)
            square = _compute(_compute(value, "-", mean), "*", _compute(value, "-", move(mean, variable)))
            return _case(
                _is_null(value),
                old,
                Call(DOUBLE, (_compute(old, "+", square), Literal(DOUBLE, 0.0)), "coalesce"),
            )

        return self._register(("squares", argument), DOUBLE, total.variables, fold)

    def _gathered(self, total: Aggregate) -> Slot:
        """For an aggregate without a fold of its own: the list of its arguments so far."""
        kind = pa.list_(pa.struct([(str(index), arg.type) for index, arg in enumerate(total.args)]))

        def append(old: pa.Array, *values: pa.Array) -> pa.Array:
            rows = old.flatten()
            row = pa.StructArray.from_arrays(values, fields=list(kind.value_type))
            if not (total.distinct and row[0] in rows):
                rows = pa.concat_arrays([rows, row])
            return pa.ListArray.from_arrays([0, len(rows)], rows)

        def fold(old: Slot, variable: str) -> Expr:
            values = (self.translate(arg, variable) for arg in total.args)
            return python_call(f"gather {total!r}", append, kind, (old, *values))

        return self._register(total, kind, total.variables, fold)


def _as_navigation(call: Call) -> Navigate | None:
    """`hour(A.ts)` as `LAST(hour(A.ts))`, which is computed for a whole batch and not row by row."""
    parts = list(call.walk())
    places = {replace(part, type=NULL, args=()) for part in parts if isinstance(part, Navigate)}
    widens = call.function == "cast" and (call.args[0].type, call.type) == (BIGINT, DOUBLE)
    if call.function in CHEAP or widens or len(places) != 1:
        return None
    if any(isinstance(part, Aggregate | Classifier | MatchNumber | PythonCall | Slot) for part in parts):
        return None
    # Where there is no such row, a navigation gives NULL.
    without_row = call.rewrite(lambda part: Literal(part.type, None) if isinstance(part, Navigate) else None)
    if evaluate(without_row, pa.record_batch({"": pa.nulls(1)}))[0].is_valid:
        return None
    of_row = call.rewrite(lambda part: part.args[0] if isinstance(part, Navigate) else None)
    return replace(places.pop(), type=call.type, args=(of_row,))


def _aggregate_list(total: Aggregate, gathered: pa.Array) -> pa.Array:
    rows = gathered.flatten()
    return aggregate_ranges(total, rows.flatten(), np.array([0]), np.array([len(rows)]))


def _count_of(total: Aggregate) -> Aggregate:
    return replace(total, type=BIGINT, function="count")


def _whole(value: int) -> Expr:
    return Literal(BIGINT, value)


def _double(expr: Expr) -> Expr:
    return cast(expr, DOUBLE, "UTC")


def _or_zero(count: Expr) -> Expr:
    return Call(BIGINT, (count, _whole(0)), "coalesce")


def _is_null(expr: Expr) -> Expr:
    return Call(BOOLEAN, (expr,), "is_null")


def _test(left: Expr, comparison: str, right: Expr) -> Expr:
    return Call(BOOLEAN, (left, right), comparison)


def _compute(left: Expr, operator: str, right: Expr) -> Expr:
    return Call(left.type, (left, right), operator)


def _case(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Call(then.type, (condition, then, otherwise), "case")
