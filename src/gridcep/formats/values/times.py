"""Dates and times in the spellings that exports use."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute import calendar
from gridcep.compute.calendar import first_days
from gridcep.compute.columns import filled, flags, present, text_buffers
from gridcep.formats.values.arrays import WALL_TIME, Longs, Mask, matches, only, try_cast
from gridcep.model.time import DAY, HOUR, MINUTE, SECOND
from gridcep.model.types import BIGINT, TEXT, TIMESTAMP

# Nanoseconds in each unit of an epoch number.
EPOCH_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# The years 1 to 9999; the end is not in them.
EARLIEST, LATEST = calendar.EARLIEST, calendar.LATEST + 1
# 1990 to 2100. The span is under a factor of 1000, so no number falls in it under two units.
PLAUSIBLE = (631_152_000 * SECOND, 4_102_444_800 * SECOND)

# CST, IST and others are left out, since each is in wide use for several zones.
_ZONE_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "wet": 0,
    "west": 1,
    "bst": 1,
    "cet": 1,
    "mez": 1,
    "cest": 2,
    "mesz": 2,
    "eet": 2,
    "eest": 3,
    "est": -5,
    "edt": -4,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
}
ZONES = "|".join(_ZONE_HOURS)

# The column that joins a date with a time of day.
JOINED_TIME = "ts"
CLOCK = rf"(?i)\d\d?[ab]?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)? ?({ZONES})? ?([+-]\d\d(:?\d\d)?)?"
# 02:00* and 2B:00 are in the second pass through the hour that comes twice.
SECOND_PASS = r"\*$|\dB:"
_UNTIL = "(?: - | ?\u2013 ?| to | bis |/)"
CLOCK += rf"(\*|{_UNTIL}\d\d?:\d\d.*)?"
_DAY = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
# An interval stands for its start.
_INTERVALS = (
    (rf"(?i) \(({ZONES})\)", r" \1"),
    (rf"^({_DAY}[T ,]+[\d:]+){_UNTIL}.*\d ?(UTC|GMT|Z)$", r"\1 \2"),
    (rf"^({_DAY}(?:[T ,].*?)??){_UNTIL}{_DAY}.*$", r"\1"),
    (rf"^({_DAY}[T ,]+\d\d?:\d\d.*?){_UNTIL}\d\d?:\d\d.*$", r"\1"),
)
# Written so, the end of an interval looks like the offset of a zone.
_TIGHT_INTERVAL = r"(?P<a>\d\d?):(?P<b>\d\d)(?::\d\d)?-(?P<c>\d\d?):(?P<d>\d\d)(?::\d\d)?$"

_CLOCK = (
    r"(?P<hour>\d{1,2})(?:[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    rf"[ \x{{202f}}]?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>{ZONES})?"
    r" ?(?:(?P<sign>[+-])(?P<ahead>\d{1,2}?)(?::?(?P<ahead_minutes>\d\d))?)?(?: utc|\[[\w/+-]+\])?"
)
_DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-zä]{3,9})(?P<mark>[-/. ]) ?(?P<b>\d{1,2}|[a-zä]{3,9})[-/., ] ?(?P<c>\d{1,4})"
)
_MOMENT = rf"(?i)^{_DATE}(?:(?:[t_]|,? +){_CLOCK}(?: ?\*)?)?$"
_ISO = r"\d{4}-(?:0[1-9]|1[0-2])-[0-3]\d[T ][0-2]\d:[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"
_COMPACT = (
    (r"^(\d{4})(\d\d)(\d\d)[T _]?(\d\d)(\d\d)(\d\d)([^\d].*)?$", r"\1-\2-\3 \4:\5:\6\7"),
    (r"^(\d{4})(\d\d)(\d\d)[T _]?(\d\d)(\d\d)$", r"\1-\2-\3 \4:\5"),
    (r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3"),
)
# As C's ctime and the date command write it: Mon Jan  1 10:00:00 UTC 2024.
_YEAR_LAST = r"^[A-Za-z]{3} ([A-Za-z]{3}) +(\d\d?) (\d\d?:\d\d.*) (\d{4})$"
_MONTH_NAMES = (
    "jan january januar",
    "feb february februar",
    "mar march mär märz mrz",
    "apr april",
    "may mai",
    "jun june juni",
    "jul july juli",
    "aug august",
    "sep sept september",
    "oct october okt oktober",
    "nov november",
    "dec december dez dezember",
)


@dataclass(frozen=True)
class Moments:
    """Times as written: instants, or wall-clock times where `local` is set."""

    micros: Longs
    valid: Mask
    local: Mask
    # Whether a time of day was written.
    timed: Mask

    def or_else(self, other: "Moments") -> "Moments":
        mine = self.valid
        return Moments(
            np.where(mine, self.micros, other.micros),
            mine | other.valid,
            np.where(mine, self.local, other.local),
            np.where(mine, self.timed, other.timed),
        )

    def take(self, indices: Longs, known: Mask) -> "Moments":
        return Moments(
            self.micros[indices], self.valid[indices] & known, self.local[indices], self.timed[indices]
        )


def read_moments(text: pa.Array, date_order: str | None, compact: bool = True) -> Moments:
    """Without a `date_order`, a date that could be read both ways is not valid."""
    if (iso := read_iso(text)) is not None:
        return iso
    iso, rest = peel_iso(text)
    coded = rest.dictionary_encode()
    distinct = starts_of(spell_out(coded.dictionary) if compact else coded.dictionary)
    others = (
        WrittenTimes(distinct).moments(date_order).take(filled(coded.indices.cast(BIGINT)), present(rest))
    )
    return others if iso is None else iso.or_else(others)


def peel_iso(text: pa.Array) -> tuple[Moments | None, pa.Array]:
    """Reads the ISO times among others the quick way, and leaves the rest."""
    for zone in ("", r"(?:Z|[+-]\d\d:?\d\d)"):
        shaped = matches(text, _ISO + zone)
        if 2 * shaped.sum() > len(text) - text.null_count and not shaped.all():
            iso = read_iso(only(text, shaped))
            return (iso, only(text, ~shaped)) if iso else (None, text)
    return None, text


def spell_out(text: pa.Array) -> pa.Array:
    """Puts the dashes and colons into times such as 20240131T1030, and a last year beside its date."""
    if flags(pc.match_substring_regex(text, _YEAR_LAST)).any():
        text = pc.replace_substring_regex(text, _YEAR_LAST, r"\2 \1 \4 \3")
    if flags(pc.match_substring_regex(text, r"\d[AB]:")).any():
        text = pc.replace_substring_regex(text, r"(\d)[AB](:\d\d)", r"\1\2")
    if flags(pc.match_substring_regex(text, r"^\d{8}")).any():
        for pattern, replacement in _COMPACT:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def starts_of(text: pa.Array) -> pa.Array:
    """Each interval cut down to its start."""
    if flags(pc.match_substring_regex(text, r" - |\x{2013}| to | bis | \(|(?:[-.:]\d+|Z)/\d")).any():
        for pattern, replacement in _INTERVALS:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def are_tight_intervals(text: pa.Array) -> bool:
    """Whether the second part of times such as 08:00-08:30 moves on, as no zone's offset would."""
    if text.type != TEXT or not len(text) or not re.search(_TIGHT_INTERVAL, text[0].as_py() or ""):
        return False
    found = pc.extract_regex(text, _TIGHT_INTERVAL).drop_null()
    a, b, c, d = (filled(part.cast(BIGINT)) for part in found.flatten())
    lengths = (60 * (c - a) + d - b) % (24 * 60)
    ends = len(set((60 * c + d).tolist()))
    return ends > 2 or (ends == 2 and bool(((lengths > 0) & (lengths <= 60)).all()))


def without_tight_ends(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"(:\d\d)-\d\d?:\d\d(?::\d\d)?$", r"\1")


def read_iso(text: pa.Array) -> Moments | None:
    """The quick way, for a column that is all ISO 8601: either all with a zone or all without."""
    # A cast that fails is slow, so the first value says which to try.
    first = text[0].as_py() if len(text) and text.type == TEXT else None
    if first is not None and first[4:5] != "-":
        return None
    is_local = first is not None and not any(mark in first[10:] for mark in "Z+-")
    for kind in (WALL_TIME,) if is_local else (TIMESTAMP, WALL_TIME):
        if (parsed := try_cast(text, kind)) is not None:
            timed = np.diff(text_buffers(text)[0]) > len("2024-01-01")
            return Moments(filled(parsed), present(parsed), np.full(len(text), kind == WALL_TIME), timed)
    return None


def add_clock(days: Moments, clock: pa.Array) -> Moments:
    """Joins a column of dates with a column of times of day."""
    coded = clock.fill_null("").dictionary_encode()
    clocks = WrittenTimes(
        starts_of(spell_out(pc.binary_join_element_wise("1970-01-01", coded.dictionary, " ")))
    ).moments(None)
    clocks = clocks.take(filled(coded.indices.cast(BIGINT)), days.valid)
    return Moments(days.micros // DAY * DAY + clocks.micros, clocks.valid, clocks.local, clocks.timed)


def from_epoch(numbers: pa.Array, unit: str | None) -> Moments:
    """Without a `unit`, only a number that some unit puts between 1990 and 2100 is valid."""
    values = np.asarray(numbers.fill_null(0) if numbers.null_count else numbers)
    count = len(values)
    micros, valid = np.zeros(count, np.int64), np.zeros(count, np.bool_)
    low, high = (EARLIEST, LATEST) if unit else PLAUSIBLE
    for nanos in [EPOCH_UNITS[unit]] if unit else EPOCH_UNITS.values():
        fits = (values >= low * 1000 / nanos) & (values < high * 1000 / nanos)
        if fits.all():
            micros, valid = _scale(values, nanos), fits
            break
        micros[fits] = _scale(values[fits], nanos)
        valid |= fits
    return Moments(micros, valid & present(numbers), np.zeros(count, np.bool_), np.ones(count, np.bool_))


def _scale(values: np.ndarray, nanos: int) -> Longs:
    scaled = values // 1000 if nanos == 1 else values * (nanos // 1000)
    return np.asarray(np.rint(scaled) if scaled.dtype.kind == "f" else scaled, np.int64)


class WrittenTimes:
    """Times cut into their fields, which can then be read with the day or with the month first."""

    def __init__(self, text: pa.Array) -> None:
        found = pc.extract_regex(text, _MOMENT)
        self._parts = {
            name: part.fill_null("") for name, part in zip(found.type.names, found.flatten(), strict=True)
        }
        self._timed = self._width("hour") > 0
        self._clock, self._local, clock_valid = self._read_clock()
        self._valid = present(found) & clock_valid
        self._read_date()

    def moments(self, date_order: str | None) -> Moments:
        days, valid = _civil_days(self._year, self._month, self._day)
        if date_order != "dmy" and self._swappable.any():
            other_days, other_valid = _civil_days(self._year, self._day, self._month)
            if date_order == "mdy":
                swap = self._swappable
            else:
                swap = self._swappable & ~valid
                valid = valid & ~(self._swappable & ~self.dotted & other_valid & (days != other_days))
            days, valid = np.where(swap, other_days, days), np.where(swap, other_valid, valid)
        return Moments(days * DAY + self._clock, valid & self._valid, self._local, self._timed)

    def _read_date(self) -> None:
        (a, a_named), (b, b_named), c = (
            self._number_or_month("a"),
            self._number_or_month("b"),
            self._number("c"),
        )
        year_first = (self._width("a") == 4) & ~a_named
        short_year = ~year_first & (self._width("c") == 2)
        self.dotted = flags(pc.equal(self._parts["mark"], "."))
        self._swappable = ~(year_first | a_named | b_named)
        # Without these signs of a date, 1.2.10 is a version and 10-11-12 an id.
        padded = self.dotted & (self._width("a") == 2) & (self._width("b") == 2)
        datelike = flags(pc.equal(self._parts["mark"], "/")) | ~self._swappable | self._timed | padded
        self._valid &= year_first | (self._width("c") == 4) | (short_year & datelike)
        self._valid &= ~(a_named & b_named)
        self._year = np.where(year_first, a, np.where(short_year, c + np.where(c < 69, 2000, 1900), c))
        self._month = np.where(a_named, a, b)
        self._day = np.where(year_first, c, np.where(a_named, b, a))

    def _read_clock(self) -> tuple[Longs, Mask, Mask]:
        hour, minute, second = map(self._number, ("hour", "minute", "second"))
        digits = pc.utf8_slice_codeunits(pc.utf8_rpad(self._parts["fraction"], 6, "0"), 0, 6)
        halved = self._width("half") > 0
        valid = (minute < 60) & (second <= 60) & ~(halved & (hour > 12))
        afternoon = flags(pc.equal(pc.ascii_lower(self._parts["half"]), "p"))
        hour = np.where(halved, hour % 12 + 12 * afternoon, hour)
        clock = hour * HOUR + minute * MINUTE + second * SECOND + filled(digits.cast(BIGINT))
        ahead, ahead_minutes = self._number("ahead"), self._number("ahead_minutes")
        valid &= (clock <= DAY) & (ahead < 24) & (ahead_minutes < 60)
        signed = self._width("sign") > 0
        offset = (ahead * HOUR + ahead_minutes * MINUTE) * (1 - 2 * flags(pc.equal(self._parts["sign"], "-")))
        offset = np.where(signed, offset, _look_up(self._parts["zone"], _ZONE_HOURS) * HOUR)
        return clock - offset, ~signed & (self._width("zone") == 0), valid

    def _width(self, name: str) -> Longs:
        return np.asarray(pc.binary_length(self._parts[name]))

    def _number(self, name: str) -> Longs:
        part = self._parts[name]
        return filled(only(part, flags(pc.ascii_is_decimal(part))).cast(BIGINT))

    def _number_or_month(self, name: str) -> tuple[Longs, Mask]:
        named = flags(pc.utf8_is_alpha(self._parts[name]))
        if not named.any():
            return self._number(name), named
        months = {word: number for number, words in enumerate(_MONTH_NAMES, 1) for word in words.split()}
        return self._number(name) + _look_up(self._parts[name], months), named


def _look_up(words: pa.Array, table: dict[str, int]) -> Longs:
    """0 for a word that is not in the table."""
    found = pc.index_in(pc.utf8_lower(words), pa.array(list(table))).fill_null(len(table))
    return np.array([*table.values(), 0], np.int64).take(filled(found.cast(BIGINT)))


def _civil_days(year: Longs, month: Longs, day: Longs) -> tuple[Longs, Mask]:
    months = (year - 1970) * 12 + month - 1
    start, end = first_days(months), first_days(months + 1)
    return start + day - 1, (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
