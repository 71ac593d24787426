"""Time is a whole number of microseconds since 1970, UTC."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from gridcep.model.errors import ProgramError, suggestion

MILLISECOND = 1_000
SECOND = 1_000 * MILLISECOND
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Far enough inside 64 bits that adding a time limit cannot overflow.
BEGINNING = -(2**62)
FOREVER = 2**62
LONGEST_DURATION = 1_000 * 366 * DAY

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ABBREVIATIONS = (("d", DAY), ("h", HOUR), ("min", MINUTE), ("s", SECOND), ("ms", MILLISECOND))


@dataclass(frozen=True)
class Period:
    """The size of a window or context. One field is set; days and months follow the time zone."""

    micros: int = 0
    days: int = 0
    months: int = 0

    @property
    def longest(self) -> int:
        """An upper bound in microseconds, which allows for a change of the clocks."""
        return self.micros or (self.days + 31 * self.months) * DAY + 2 * HOUR

    def __str__(self) -> str:
        if self.micros:
            return format_duration(self.micros)
        count, unit = (self.days, "day") if self.days else (self.months, "month")
        return f"{count} {unit}{'s' * (count != 1)}"


UNITS = {
    "microsecond": Period(micros=1),
    "millisecond": Period(micros=MILLISECOND),
    "second": Period(micros=SECOND),
    "minute": Period(micros=MINUTE),
    "hour": Period(micros=HOUR),
    "day": Period(days=1),
    "week": Period(days=7),
    "month": Period(months=1),
    "quarter": Period(months=3),
    "year": Period(months=12),
}


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except TypeError:
        raise ProgramError(f'Give the time zone by its name, such as "Europe/Paris", not {name!r}.') from None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggestion(name, available_timezones()) or " Use a name such as Europe/Paris."
        raise ProgramError(f'There is no time zone "{name}".{hint}') from None


def to_micros(moment: datetime, timezone: str = "UTC") -> int:
    """A moment without a zone is read in `timezone`."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone(timezone))
    return (moment - _EPOCH) // timedelta(microseconds=1)


def to_datetime(micros: int, timezone: str = "UTC") -> datetime:
    """In UTC, if the zone's clocks would show a year beyond 1 to 9999."""
    moment = _EPOCH + timedelta(microseconds=micros)
    try:
        return moment.astimezone(zone(timezone))
    except OverflowError:
        return moment


def format_duration(micros: int) -> str:
    for unit, size in _ABBREVIATIONS:
        if micros and micros % size == 0:
            return f"{micros // size} {unit}"
    return f"{micros / MILLISECOND:g} ms"


def parse_moment(moment: datetime | str, timezone: str = "UTC") -> int:
    """A time that a user gave, as a datetime or in ISO 8601."""
    if isinstance(moment, datetime):
        return to_micros(moment, timezone)
    try:
        return to_micros(datetime.fromisoformat(moment.strip()), timezone)
    except (ValueError, AttributeError):
        raise ProgramError(f"{moment!r} is not a time. Write it like 2026-03-29T12:00:00+02:00.") from None
