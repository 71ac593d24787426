"""Functions on times. Days and longer units follow the time zone."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa

from gridcep.compute import calendar
from gridcep.compute.arithmetic import moments, rounded_to
from gridcep.compute.calendar import first_days, months_of, to_wall
from gridcep.compute.columns import Vector, column, filled, numbers, present
from gridcep.compute.signatures import Library, Signature
from gridcep.compute.time_text import format_times, parse_times
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.time import DAY, HOUR, MILLISECOND, MINUTE, SECOND, UNITS, Period
from gridcep.model.time import zone as known_zone
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP

# More than lie between the years 1 and 9999, and few enough not to overflow.
_MOST_DAYS, _MOST_MONTHS = 4_000_000, 130_000


def _day_of_year(days: Vector) -> Vector:
    return np.asarray(days - first_days(months_of(days) // 12 * 12) + 1)


def _thursday(walls: Vector) -> Vector:
    """The day that decides which year a week belongs to."""
    return np.asarray((walls // DAY + 3) // 7 * 7)


# Each as a function of the wall time.
PARTS: dict[str, Callable[[Vector], Vector]] = {
    "year": lambda walls: months_of(walls // DAY) // 12 + 1970,
    "quarter": lambda walls: months_of(walls // DAY) % 12 // 3 + 1,
    "month": lambda walls: months_of(walls // DAY) % 12 + 1,
    "week": lambda walls: (_day_of_year(_thursday(walls)) + 6) // 7,
    "year_of_week": lambda walls: months_of(_thursday(walls)) // 12 + 1970,
    "day": lambda walls: walls // DAY - first_days(months_of(walls // DAY)) + 1,
    "day_of_week": lambda walls: (walls // DAY + 3) % 7 + 1,
    "dayofweek": lambda walls: (walls // DAY + 4) % 7 + 1,
    "day_of_year": lambda walls: _day_of_year(walls // DAY),
    "hour": lambda walls: walls // HOUR % 24,
    "minute": lambda walls: walls // MINUTE % 60,
    "second": lambda walls: walls // SECOND % 60,
    "millisecond": lambda walls: walls // MILLISECOND % 1000,
}
# The length of each part of an interval, and of the next larger one.
_INTERVAL_PARTS = {
    "day": (DAY, 2**63 - 1),
    "hour": (HOUR, DAY),
    "minute": (MINUTE, HOUR),
    "second": (SECOND, MINUTE),
    "millisecond": (MILLISECOND, SECOND),
}


def known_word(word: str, known: Collection[str], what: str) -> str:
    """A unit or part as the tables spell it; plurals and capitals are fine."""
    for spelling in (word.lower(), word.lower().removesuffix("s")):
        if spelling in known:
            return spelling
    hint = suggestion(word, known) or f" There are: {', '.join(known)}."
    raise ProgramError(f'There is no {what} "{word}".{hint}')


def unit_period(word: str) -> Period:
    return UNITS[known_word(word, UNITS, "unit of time")]


def _part(name: str) -> list[Signature]:
    def of_time(times: pa.Array, *, zone: str) -> pa.Array:
        return column(PARTS[name](to_wall(filled(times), zone)), BIGINT, present(times))

    def of_interval(intervals: pa.Array) -> pa.Array:
        size, larger = _INTERVAL_PARTS[name]
        return column(_whole_units(np.fmod(numbers(intervals), larger), size), BIGINT, present(intervals))

    of_intervals = [Signature((INTERVAL,), BIGINT, of_interval)] if name in _INTERVAL_PARTS else []
    return [Signature((TIMESTAMP,), BIGINT, of_time, zoned=True), *of_intervals]


def _whole_units(amounts: Vector, size: int) -> Vector:
    return np.asarray((amounts - np.fmod(amounts, size)) // size)


def _date_trunc(unit: str, times: pa.Array, *, zone: str) -> pa.Array:
    period, micros = unit_period(unit), filled(times)
    if period.micros:
        return moments(micros - to_wall(micros, zone) % period.micros, present(times), zone)
    periods = calendar.Periods(period, zone)
    return moments(periods.starts(periods.numbers(micros)), present(times), zone)


def _add_period(times: pa.Array, months: pa.Array, days: pa.Array, *, zone: str) -> pa.Array:
    month_counts = np.clip(filled(months), -_MOST_MONTHS, _MOST_MONTHS)
    day_counts = np.clip(filled(days), -_MOST_DAYS, _MOST_DAYS)
    moved = calendar.add_period(filled(times), month_counts, day_counts, zone)
    return moments(moved, present(times, months, days), zone)


def _add_period_to_date(dates: pa.Array, months: pa.Array, days: pa.Array) -> pa.Array:
    moved = _add_period(column(filled(dates) * DAY, TIMESTAMP, present(dates)), months, days, zone="UTC")
    return column(numbers(moved) // DAY, DATE, present(moved))


def _date_add(unit: str, counts: pa.Array, times: pa.Array, *, zone: str) -> pa.Array:
    period = unit_period(unit)
    most = _MOST_DAYS * DAY // (period.micros or DAY)
    steps, valid = np.clip(filled(counts), -most, most), present(counts, times)
    if period.micros:
        return moments(filled(times) + steps * period.micros, valid, zone)
    months, days = column(steps * period.months, BIGINT, valid), column(steps * period.days, BIGINT)
    return _add_period(times, months, days, zone=zone)


def _date_diff(unit: str, since: pa.Array, until: pa.Array, *, zone: str) -> pa.Array:
    period, valid = unit_period(unit), present(since, until)
    if period.micros:
        return column(_whole_units(filled(until) - filled(since), period.micros), BIGINT, valid)
    start, end = to_wall(filled(since), zone), to_wall(filled(until), zone)
    if period.days:
        return column(_whole_units(end - start, period.days * DAY), BIGINT, valid)
    low, high = np.minimum(start, end), np.maximum(start, end)
    months = months_of(high // DAY) - months_of(low // DAY)
    months -= calendar.add_period(low, months, 0, "UTC") > high
    return column(np.sign(end - start) * (months // period.months), BIGINT, valid)


def _in_seconds(values: pa.Array) -> pa.Array:
    return column(numbers(values) / SECOND, DOUBLE, present(values))


def _from_epoch(counts: pa.Array, digits: int = 0) -> pa.Array:
    if digits not in (0, 3, 6):
        raise ProgramError("The precision must be 0 for seconds, 3 for milliseconds or 6 for microseconds.")
    scale = 10 ** (6 - digits)
    with np.errstate(all="ignore"):
        estimate = rounded_to(numbers(counts) * float(scale), BIGINT, present(counts))
    return moments(numbers(counts) * scale if counts.type == BIGINT else numbers(estimate), present(estimate))


def _in_whole_seconds(times: pa.Array) -> pa.Array:
    return column(numbers(times) // SECOND, BIGINT, present(times))


def _period_bound(which: int) -> list[Signature]:
    """Takes a time, a Period's three fields and an offset."""

    def run(times: pa.Array, micros: int, days: int, months: int, offset: int = 0, *, zone: str) -> pa.Array:
        periods = calendar.Periods(Period(micros, days, months), zone, offset)
        return moments(periods.starts(periods.numbers(filled(times)) + which), present(times), zone)

    return [Signature((TIMESTAMP, *[BIGINT] * 4), TIMESTAMP, run, (1, 2, 3, 4), optional=1, zoned=True)]


def _hop_bound(times: pa.Array, *settings: int, zone: str) -> pa.Array:
    """The settings are the slide's three fields, the offset, how many slides back, and the size's fields."""
    slide, (offset, back), size = settings[:3], settings[3:5], settings[5:]
    periods = calendar.Periods(Period(*slide), zone, offset)
    return moments(periods.ends(periods.numbers(filled(times)) - back, Period(*size)), present(times), zone)


def _at_time_zone(times: pa.Array, other: str, *, zone: str) -> pa.Array:
    """The time at which the clocks of `zone` show what those of the other zone do."""
    known_zone(other)
    return moments(calendar.from_wall(to_wall(filled(times), other), zone), present(times), zone)


def _time_of_day(times: pa.Array, *, zone: str) -> pa.Array:
    return column(to_wall(filled(times), zone) % DAY, INTERVAL, present(times))


_IDENTITY = [Signature((TIMESTAMP,), TIMESTAMP, lambda times: times)]
_FROM_SECONDS = [Signature((kind,), TIMESTAMP, _from_epoch) for kind in (BIGINT, DOUBLE)]

FUNCTIONS: Library = {
    **{name: _part(name) for name in PARTS},
    "date_trunc": [Signature((TEXT, TIMESTAMP), TIMESTAMP, _date_trunc, settings=(0,), zoned=True)],
    "at_time_zone": [Signature((TIMESTAMP, TEXT), TIMESTAMP, _at_time_zone, settings=(1,), zoned=True)],
    "time_of_day": [Signature((TIMESTAMP,), INTERVAL, _time_of_day, zoned=True)],
    "date_add": [Signature((TEXT, BIGINT, TIMESTAMP), TIMESTAMP, _date_add, settings=(0,), zoned=True)],
    "date_diff": [Signature((TEXT, TIMESTAMP, TIMESTAMP), BIGINT, _date_diff, settings=(0,), zoned=True)],
    "add_period": [
        Signature((DATE, BIGINT, BIGINT), DATE, _add_period_to_date),
        Signature((TIMESTAMP, BIGINT, BIGINT), TIMESTAMP, _add_period, zoned=True),
    ],
    "seconds": [Signature((INTERVAL,), DOUBLE, _in_seconds)],
    "to_unixtime": [Signature((TIMESTAMP,), DOUBLE, _in_seconds)],
    "unix_timestamp": [Signature((TIMESTAMP,), BIGINT, _in_whole_seconds)],
    "to_micros": [Signature((TIMESTAMP,), BIGINT, lambda times: times.view(BIGINT))],
    "from_micros": [Signature((BIGINT,), TIMESTAMP, lambda micros: micros.view(TIMESTAMP))],
    "period_start": _period_bound(0),
    "period_end": _period_bound(1),
    "hop_bound": [
        Signature((TIMESTAMP, *[BIGINT] * 8), TIMESTAMP, _hop_bound, tuple(range(1, 9)), zoned=True)
    ],
    "from_unixtime": _FROM_SECONDS,
    "to_timestamp_ltz": [
        Signature((kind, BIGINT), TIMESTAMP, _from_epoch, settings=(1,)) for kind in (BIGINT, DOUBLE)
    ],
    "to_timestamp": [
        Signature((TEXT, TEXT), TIMESTAMP, parse_times, settings=(1,), optional=1, zoned=True),
        *_FROM_SECONDS,
    ],
    "date_format": [Signature((TIMESTAMP, TEXT), TEXT, format_times, settings=(1,), zoned=True)],
    # The planner puts the moment in; the names mark it for drivers, which know the clock.
    "production_time": _IDENTITY,
    "notification_time": _IDENTITY,
}
