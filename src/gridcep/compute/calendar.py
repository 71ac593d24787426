"""Days, weeks and months in a time zone, for whole arrays of times.

A "wall" time is what the zone's clocks show, counted in microseconds as if it were UTC.
Arrow's own zone kernels ignore summer time after 2037, so the offsets come from `zoneinfo`.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, lru_cache

import numpy as np

from gridcep.compute.columns import Vector
from gridcep.model.time import BEGINNING, DAY, SECOND, Period, to_datetime, to_micros

# The first and the last moment of the years 1 to 9999, which can be printed.
EARLIEST = -719_162 * DAY
LATEST = 2_932_897 * DAY - 1
# Between these, a time lies in those years in every zone.
_EARLY, _LATE = EARLIEST + 2 * DAY, LATEST + 1 - 2 * DAY

_A_MONDAY = -3
# Changes of the clocks are looked up a stretch at a time, by asking for each day's offset.
_STRETCH = 256 * DAY
# Fixed windows line up with the zone's standard time of this year. Changing it would move them.
_REFERENCE_YEAR = 2025


def utc_offsets(times: Vector, timezone: str) -> Vector:
    """How far the zone's clocks are ahead at each time; 0 where only UTC keeps it in the years 1 to 9999."""
    if timezone == "UTC" or not len(times):
        return np.zeros(len(times), np.int64)
    changes, offsets = _offsets_around(times, timezone)
    found = np.asarray(offsets[np.searchsorted(changes, times, "right") - 1])
    if times.min() < _EARLY or times.max() > _LATE:
        found[_in_years(times) & ~_in_years(times + found)] = 0
    return found


def in_range(times: Vector, timezone: str = "UTC") -> Vector:
    """Which times lie in the years 1 to 9999, in UTC or on the zone's clocks."""
    inside = _in_years(times)
    if timezone == "UTC" or inside.all():
        return inside
    return np.asarray(inside | _in_years(to_wall(np.clip(times, EARLIEST - DAY, LATEST + DAY), timezone)))


def _in_years(times: Vector) -> Vector:
    return np.asarray((times >= EARLIEST) & (times <= LATEST))


def to_wall(times: Vector, timezone: str) -> Vector:
    return times if timezone == "UTC" else times + utc_offsets(times, timezone)


def from_wall(walls: Vector, timezone: str) -> Vector:
    """A repeated wall time is its first occurrence; a skipped one moves on by the length of the gap."""
    if timezone == "UTC" or not len(walls):
        return walls
    return np.asarray(walls - _wall_offsets(walls, *_offsets_around(walls, timezone), np.maximum))


def occurrences(walls: Vector, timezone: str) -> tuple[Vector, Vector]:
    """`from_wall` of one time or more, and how much later the clocks showed each again; else 0."""
    table = _offsets_around(walls, timezone)
    first, second = (_wall_offsets(walls, *table, switch) for switch in (np.maximum, np.minimum))
    return walls - first, np.maximum(first - second, 0)


def months_of(days: Vector) -> Vector:
    """Months since January 1970."""
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def first_days(months: Vector) -> Vector:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def add_months(days: Vector, count: Vector | int) -> Vector:
    """A day that the new month lacks becomes its last."""
    months = months_of(days)
    moved = first_days(months + count) + days - first_days(months)
    return np.asarray(np.minimum(moved, first_days(months + count + 1) - 1))


def add_period(times: Vector, months: Vector | int, days: Vector | int, timezone: str) -> Vector:
    """The same time on the clock, so many months and days later."""
    day, clock = np.divmod(to_wall(times, timezone), DAY)
    moved = from_wall((add_months(day, months) + days) * DAY + clock, timezone)
    return np.where((months == 0) & (days == 0), times, moved)


@dataclass(frozen=True)
class Periods:
    """Time cut into numbered periods, shifted by `offset` on the clock. Weeks start on Monday.

    Periods given in microseconds all have that length, and line up with midnight in standard time.
    """

    period: Period
    timezone: str = "UTC"
    offset: int = 0

    def numbers(self, times: Vector) -> Vector:
        """The period that each time lies in."""
        if self.period.micros:
            return np.asarray((times - self._origin) // self.period.micros)
        days = (to_wall(times, self.timezone) - self.offset) // DAY
        if self.period.days:
            guess = (days - self._first_day) // self.period.days
        else:
            guess = months_of(days) // self.period.months
        if self.timezone == "UTC":
            return np.asarray(guess)
        # A change of the clocks across a boundary puts the wall time on its wrong side.
        return np.asarray(guess + (times >= self.starts(guess + 1)) - (times < self.starts(guess)))

    def starts(self, numbers: Vector) -> Vector:
        if self.period.micros:
            return np.asarray(numbers * self.period.micros + self._origin)
        if self.period.days:
            days = numbers * self.period.days + self._first_day
        else:
            days = first_days(numbers * self.period.months)
        return from_wall(days * DAY + self.offset, self.timezone)

    def ends(self, numbers: Vector, size: Period) -> Vector:
        """Of windows that start with these periods. Under periods of fixed length, a day is 24 hours."""
        if size.micros or self.period.micros:
            return np.asarray(self.starts(numbers) + size.micros + size.days * DAY)
        # Counted on the clock from the nominal start, which a change of the clocks may have skipped.
        walls = add_period(Periods(self.period).starts(numbers), size.months, size.days, "UTC")
        return from_wall(walls + self.offset, self.timezone)

    @property
    def _first_day(self) -> int:
        return 0 if self.period.days % 7 else _A_MONDAY

    @cached_property
    def _origin(self) -> int:
        if self.timezone == "UTC":
            return self.offset
        seasons = (to_micros(datetime(_REFERENCE_YEAR, month, 1)) for month in (1, 7))
        return self.offset - min(_offset_at(time, self.timezone) for time in seasons)


def _offset_at(time: int, timezone: str) -> int:
    offset = to_datetime(min(max(time, _EARLY), _LATE), timezone).utcoffset()
    return (offset or timedelta()) // timedelta(microseconds=1)


def _wall_offsets(walls: Vector, changes: Vector, offsets: Vector, switch: np.ufunc) -> Vector:
    """A change has two wall times, by the old offset and by the new; `switch` picks the one that counts."""
    wall_changes = changes + switch(offsets, np.concatenate([offsets[:1], offsets[:-1]]))
    return np.asarray(offsets[np.searchsorted(wall_changes, walls, "right") - 1])


def _offsets_around(times: Vector, timezone: str) -> tuple[Vector, Vector]:
    """Rising moments, and the offset that holds from each; right within a day of each of `times`."""
    low, high = (min(max(int(time), _EARLY), _LATE) for time in (times.min(), times.max()))
    stretches: range | list[int] = range((low - DAY) // _STRETCH, (high + DAY) // _STRETCH + 1)
    if len(stretches) > 16:
        inside = np.clip(times, _EARLY, _LATE)
        stretches = np.union1d((inside - DAY) // _STRETCH, (inside + DAY) // _STRETCH).tolist()
    table = np.array([change for stretch in stretches for change in _changes(stretch, timezone)])
    table[0, 0] = BEGINNING
    # The start of a stretch is no change, and lying just after one it would upset the order of wall times.
    table = table[np.concatenate([[True], np.diff(table[:, 1]) != 0])]
    return table[:, 0], table[:, 1]


@lru_cache(maxsize=16_384)
def _changes(stretch: int, timezone: str) -> tuple[tuple[int, int], ...]:
    start = stretch * _STRETCH
    found = [(start, _offset_at(start, timezone))]
    for high in range(start + DAY, start + _STRETCH + 1, DAY):
        offset = _offset_at(high, timezone)
        if offset == found[-1][1]:
            continue
        low = high - DAY
        while high - low > SECOND:
            middle = (low + high) // (2 * SECOND) * SECOND
            low, high = (low, middle) if _offset_at(middle, timezone) == offset else (middle, high)
        found.append((high, offset))
    return tuple(found)
