"""Functions that often relate two rows, spelt out in those which the evaluator has instructions for."""

import math
from collections.abc import Callable
from functools import reduce

import pyarrow as pa

from gridcep.compute.arithmetic import EARTH_RADIUS
from gridcep.compute.dates import unit_period
from gridcep.model.expr import Call, Expr, Literal
from gridcep.model.time import DAY, SECOND
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, INTERVAL

# Gives a stand-in that computes an expression once, however often it is used.
Once = Callable[[Expr], Expr]


def lowered(call: Call, once: Once) -> Expr | None:
    match call.function, call.args:
        case "greatest" | "least", args:
            sign = ">" if call.function == "greatest" else "<"
            return reduce(lambda best, other: _better(once(best), once(other), sign), args)
        case "seconds" | "to_unixtime", (micros,):
            return _real("/", _as_double(micros), SECOND)
        case "date_diff", (Literal(value=str(unit)), since, until, Literal(value=zone)):
            period = unit_period(unit)
            if size := period.micros or (zone == "UTC") * period.days * DAY:
                return Call(BIGINT, (Call(BIGINT, (until, since), "-"), Literal(BIGINT, size)), "/")
        case "geo_distance", degrees:
            return _geo_distance(*map(once, degrees))
        case "nullif" | "is_distinct", (left, right) if not pa.types.is_nested(left.type):
            return (_null_if if call.function == "nullif" else _is_distinct)(once(left), once(right))
    return _numeric(call, once)


def _numeric(call: Call, once: Once) -> Expr | None:
    match call.function, call.args:
        case "log", (value,):
            return _real("ln", value)
        case "degrees" | "radians", (angle,):
            return _real(
                "finite", _real("*", angle, 180 / math.pi if call.function == "degrees" else math.pi / 180)
            )
        case "distance", (x1, y1, x2, y2):
            return _real("hypot", _real("-", x2, x1), _real("-", y2, y1))
        case "sign", (value,):
            return _sign(once(value))
        case "*" | "/", (left, right) if INTERVAL in (left.type, right.type):
            result = _real(call.function, _as_double(left), _as_double(right))
            return _real("finite", result) if call.type == DOUBLE else Call(BIGINT, (result,), "cast")
    return None


def _as_double(value: Expr) -> Expr:
    """A number, or the microseconds of a time."""
    if value.type == DOUBLE:
        return value
    if isinstance(value, Literal):
        return Literal(DOUBLE, None if value.value is None else float(value.value))
    return Call(DOUBLE, (Call(BIGINT, (value, Literal(BIGINT, 0)), "+"),), "cast")


def _null_if(left: Expr, right: Expr) -> Expr:
    return Call(left.type, (Call(BOOLEAN, (left, right), "="), Literal(left.type, None), left), "case")


def _is_distinct(left: Expr, right: Expr) -> Expr:
    nulls = tuple(Call(BOOLEAN, (side,), "is_null") for side in (left, right))
    return Call(BOOLEAN, (Call(BOOLEAN, (left, right), "<>"), Call(BOOLEAN, nulls, "<>")), "coalesce")


def _sign(value: Expr) -> Expr:
    number = float if value.type == DOUBLE else int
    branches = (
        part
        for sign, result in ((">", 1), ("<", -1), ("=", 0))
        for part in (
            Call(BOOLEAN, (value, Literal(value.type, number(0))), sign),
            Literal(value.type, number(result)),
        )
    )
    return Call(value.type, (*branches, value), "case")


def _better(best: Expr, other: Expr, sign: str) -> Expr:
    beats = Call(BOOLEAN, (other, best), sign)
    return Call(
        best.type, (beats, other, Call(BOOLEAN, (beats,), "not"), best, Literal(best.type, None)), "case"
    )


def _geo_distance(lat1: Expr, lon1: Expr, lat2: Expr, lon2: Expr) -> Expr:
    def radians(degrees: Expr) -> Expr:
        return _real("*", degrees, math.pi / 180)

    def haversine(start: Expr, end: Expr) -> Expr:
        return _real("power", _real("sin", _real("/", _real("-", radians(end), radians(start)), 2)), 2)

    widths = _real("*", _real("cos", radians(lat1)), _real("cos", radians(lat2)))
    total = _real("+", haversine(lat1, lat2), _real("*", widths, haversine(lon1, lon2)))
    metres = _real("*", 2 * EARTH_RADIUS, _real("asin", _real("sqrt", _real("least", total, 1))))
    highest = _real("greatest", _real("abs", lat1), _real("abs", lat2))
    on_globe = Call(BOOLEAN, (highest, Literal(DOUBLE, 90.0)), "<=")
    return Call(DOUBLE, (on_globe, metres, Literal(DOUBLE, None)), "case")


def _real(function: str, *args: Expr | float) -> Expr:
    return Call(
        DOUBLE, tuple(arg if isinstance(arg, Expr) else Literal(DOUBLE, float(arg)) for arg in args), function
    )
