"""Keys that rise with the events' time. A group or partition with such a key closes while the stream runs."""

from collections.abc import Iterable
from dataclasses import astuple, replace

import numpy as np

from gridcep.compute.calendar import to_wall
from gridcep.compute.functions import call
from gridcep.model.events import TIME
from gridcep.model.expr import Call, Column, Expr, Literal
from gridcep.model.time import DAY, HOUR, UNITS, Period
from gridcep.model.types import BIGINT, DATE, INTERVAL, TEXT, TIMESTAMP
from gridcep.plan.window import Hopping
from gridcep.sql.relation import Bound, Edge, Moment
from gridcep.sql.resolver import Resolver

_SEASONS = np.array([20_468, 20_649]) * DAY
# What stands for a closing time beyond the year 9999.
_LAST = Literal(TIMESTAMP, 2_932_897 * DAY - 1)


def closing_time(scope: Resolver, keys: Iterable[Expr]) -> Expr | None:
    """The time from which no event has the same keys as the one at hand; None if that may never come."""
    lasts = []
    for key in keys:
        known = scope.relation.describing("", key)
        if known.is_time or known.in_step or (known.bound and known.bound.closed):
            return next_moment(scope)
        if (made := scope.relation.of_time(key)) and (
            last := last_time(scope, made, scope.cast(key, TIMESTAMP))
        ):
            lasts.append(last)
    if not lasts:
        return None
    return scope.call(
        "coalesce", _moved(scope, scope.call("least", *lasts) if lasts[1:] else lasts[0], 1), _LAST
    )


def next_moment(scope: Resolver) -> Expr:
    return scope.call("from_micros", scope.call("+", Column(BIGINT, TIME), Literal(BIGINT, 1)))


def last_time(scope: Resolver, expr: Expr, most: Expr) -> Expr | None:
    """No event after this time has a value of `expr` that is `most` or less."""
    if isinstance(expr, Moment):
        if expr.least:
            last = last_time(scope, replace(expr, least=0), most)
            return last and _moved(scope, last, -expr.least)
        if expr.bound is None or expr.bound.edge is not Edge.START:
            return _moved(scope, most, -(expr.bound is not None and expr.bound.edge is Edge.END))
        shape = expr.bound.shape
        settings = (*astuple(shape.slide), shape.offset, 0, *astuple(shape.size))
        return _moved(scope, scope.call("hop_bound", most, *(Literal(BIGINT, n) for n in settings)), -1)
    match expr:
        case Call(function="+", args=(Literal(value=int(shift)), inner) | (inner, Literal(value=int(shift)))):
            last = _moved(scope, most, -shift)
        case Call(function="-", args=(inner, Literal(value=int(shift)) as other)) if other.type == INTERVAL:
            last = _moved(scope, most, shift)
        case Call(function="add_period", args=(inner, Literal(value=0), Literal(value=int(days)), *_)):
            # The clocks may change in between.
            last = _moved(scope, most, 2 * HOUR * (scope.environment.timezone != "UTC") - days * DAY)
        case Call(function="date_trunc", args=(Literal(value=str(unit)), inner, *_)) if (
            unit.casefold() in UNITS
        ):
            period = UNITS[unit.casefold()]
            start = scope.call("date_trunc", expr.args[0], most)
            last = (
                _moved(scope, start, period.micros - 1)
                if period.micros
                else _period_last(scope, most, period)
            )
        case Call(function="at_time_zone", args=(inner, Literal(value=str(zone)), here)):
            # The clocks of either zone may go back, and show the same time again.
            last = _moved(scope, call("at_time_zone", [most, here], zone), 2 * HOUR)
        case Call(function="period_start", args=(inner, *period_settings, _)):
            last = _moved(scope, scope.call("period_end", most, *period_settings), -1)
        case Call(function="cast", args=(inner, *_)) if {expr.type, inner.type} == {DATE, TIMESTAMP}:
            last = _period_last(scope, most, Period(days=1)) if expr.type == DATE else most
        case _:
            return None
    return last_time(scope, inner, last)


def tumbling(scope: Resolver, key: Expr) -> Hopping | None:
    """The windows whose start a key is, if it is cut from the events' own time."""
    match scope.relation.of_time(key):
        case Call(function="period_start", args=(time, *settings, _)):
            micros, days, months, offset = (each.value for each in settings if isinstance(each, Literal))
            period = Period(micros, days, months)
        case Call(function="date_trunc", args=(Literal(value=str(unit)), time, *_)) if (
            unit.casefold() in UNITS
        ):
            period, offset = UNITS[unit.casefold()], 0
            if period.micros and len(set(to_wall(_SEASONS, scope.environment.timezone) % period.micros)) > 1:
                # Where the clocks change by half an hour, hours on the clock are not equally long.
                return None
        case Call(function="cast", args=(time, *_)) if key.type == DATE:
            period, offset = Period(days=1), 0
        case _:
            return None
    return Hopping(period, period, offset) if time == Moment(TIMESTAMP) else None


def offsets(of_time: Expr) -> tuple[int, int] | None:
    """The least and the most by which a value lies after its event's time."""
    match of_time:
        case Moment(bound=None):
            return of_time.least, of_time.most
        case Moment(bound=Bound(shape=shape, edge=edge, closed=closed)):
            size, is_end = shape.size, edge is Edge.END
            shortest = size.micros or (size.days + 28 * size.months) * DAY - 2 * HOUR
            low, high = 1 - size.longest, 1 - shortest if closed else 0
            if edge is not Edge.START:
                low, high = is_end, is_end + (0 if closed else size.longest - 1)
            return of_time.least + low, of_time.most + high
        case Call(function="+", args=(Literal(value=int(shift)), inner) | (inner, Literal(value=int(shift)))):
            low = high = shift
        case Call(function="-", args=(inner, Literal(value=int(shift)) as other)) if other.type == INTERVAL:
            low = high = -shift
        case Call(function="add_period", args=(inner, Literal(value=0), Literal(value=int(days)), *zone)):
            slack = 0 if zone == [Literal(TEXT, "UTC")] else 2 * HOUR
            low, high = days * DAY - slack, days * DAY + slack
        case Call(function="date_trunc", args=(Literal(value=str(unit)), inner, *_)) if (
            unit.casefold() in UNITS
        ):
            low, high = 1 - UNITS[unit.casefold()].longest, 0
        case Call(
            function="period_start",
            args=(inner, Literal(value=micros), Literal(value=days), Literal(value=months), *_),
        ):
            low, high = 1 - Period(micros, days, months).longest, 0
        case Call(function="cast", args=(inner, *_)) if {of_time.type, inner.type} == {DATE, TIMESTAMP}:
            low, high = 1 - Period(days=1).longest if of_time.type == DATE else 0, 0
        case _:
            return None
    return (span[0] + low, span[1] + high) if (span := offsets(inner)) else None


def _period_last(scope: Resolver, moment: Expr, period: Period) -> Expr:
    return _moved(scope, scope.call("period_end", moment, *(Literal(BIGINT, n) for n in astuple(period))), -1)


def _moved(scope: Resolver, moment: Expr, micros: int) -> Expr:
    match moment:
        case Call(function="+", args=(inner, Literal(value=int(more)))):
            moment, micros = inner, micros + more
    return scope.call("+", moment, Literal(INTERVAL, micros)) if micros else moment
