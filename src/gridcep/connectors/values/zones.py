"""Wall-clock times and instants, for whole columns.

Arrow's own zone kernels ignore summer time after 2037, so the offsets come from `zoneinfo`.
"""

from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import numpy as np

from gridcep.connectors.values.arrays import Longs
from gridcep.model.time import DAY, SECOND, zone

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_STEP_SECONDS = 3 * 86_400


def utc_offsets(instants: Longs, timezone: str) -> Longs:
    if timezone == "UTC" or not len(instants):
        return np.zeros(len(instants), np.int64)
    changes, offsets = _offset_table(instants, timezone)
    return offsets[np.searchsorted(changes, instants, "right")]


def localise(wall: Longs, timezone: str) -> tuple[Longs, Longs | None]:
    """The first instant at which clocks showed each time, and how much later they showed it again.

    A time that the clocks skipped is read with the offset from before the change.
    """
    if timezone == "UTC" or not len(wall):
        return wall, None
    changes, offsets = _offset_table(wall, timezone)
    before, after = offsets[:-1], offsets[1:]
    first = offsets[np.searchsorted(changes + np.maximum(before, after), wall, "right")]
    second = offsets[np.searchsorted(changes + np.minimum(before, after), wall, "right")]
    again = np.maximum(first - second, 0)
    return wall - first, again if again.any() else None


def _offset_table(times: Longs, timezone: str) -> tuple[Longs, Longs]:
    """The instants at which the offset changes, and the offsets around them (one more of those)."""
    first, last = _year(int(times.min()) // DAY - 2), _year(int(times.max()) // DAY + 2)
    years = sorted({first, last})
    if last - first > 1:
        years = sorted(
            {_year(day + margin) for day in np.unique(times // DAY).tolist() for margin in (-2, 2)}
        )
    table = np.array([entry for year in years for entry in _year_offsets(timezone, year)], np.int64) * SECOND
    return table[1:, 0], table[:, 1]


def _year(day: int) -> int:
    """Kept within the years whose offsets Python can work out."""
    return date.fromordinal(min(max(day + _EPOCH.toordinal(), 400), date.max.toordinal() - 400)).year


@lru_cache(maxsize=1024)
def _year_offsets(timezone: str, year: int) -> list[tuple[int, int]]:
    """The year's first second and each change in it, with the offset that holds from then, in seconds."""
    rules = zone(timezone)

    def offset(second: int) -> int:
        shift = (_EPOCH + timedelta(seconds=second)).astimezone(rules).utcoffset()
        return int(shift.total_seconds()) if shift else 0

    start, end = (int(datetime(number, 1, 1, tzinfo=UTC).timestamp()) for number in (year, year + 1))
    entries = [(start, offset(start))]
    for low in range(start, end, _STEP_SECONDS):
        high, current = min(low + _STEP_SECONDS, end - 1), entries[-1][1]
        if offset(high) != current:
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset(middle) == current else (low, middle)
            entries.append((high, offset(high)))
    return entries
