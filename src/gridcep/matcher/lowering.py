"""Functions that often relate two rows, spelt out in those which the evaluator has instructions for."""

import math
from collections.abc import Callable
from functools import reduce

from gridcep.compute.arithmetic import EARTH_RADIUS
from gridcep.compute.dates import unit_period
from gridcep.model.expr import Call, Expr, Literal
from gridcep.model.time import DAY, SECOND
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE

# Gives a stand-in that computes an expression once, however often it is used.
Once = Callable[[Expr], Expr]


def lowered(call: Call, once: Once) -> Expr | None:
    match call.function, call.args:
        case "greatest" | "least", args:
            sign = ">" if call.function == "greatest" else "<"
            return reduce(lambda best, other: _better(once(best), once(other), sign), args)
        case "seconds" | "to_unixtime", (micros,):
            as_double = Call(DOUBLE, (Call(BIGINT, (micros, Literal(BIGINT, 0)), "+"),), "cast")
            return _real("/", as_double, SECOND)
        case "date_diff", (Literal(value=str(unit)), since, until, Literal(value=zone)):
            period = unit_period(unit)
            if size := period.micros or (zone == "UTC") * period.days * DAY:
                return Call(BIGINT, (Call(BIGINT, (until, since), "-"), Literal(BIGINT, size)), "/")
        case "geo_distance", degrees:
            return _geo_distance(*map(once, degrees))
    return None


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
