"""Times to text and back: ISO 8601, and formats spelled as Flink (yyyy-MM-dd) or Trino (%Y-%m-%d) does."""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.arithmetic import moments
from gridcep.compute.calendar import EARLIEST, first_days, from_wall, months_of, to_wall
from gridcep.compute.columns import Vector, column, filled, flags, joined, only_where, present, take
from gridcep.model.errors import ProgramError
from gridcep.model.time import DAY, HOUR, MILLISECOND, MINUTE, SECOND
from gridcep.model.types import BIGINT, DATE, TEXT

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_OFFSET = r"[Zz]|UTC|[+-]\d\d(?::?\d\d)?"
_ISO = (
    r"^(?P<y>\d{4})-(?P<M>\d\d?)-(?P<d>\d\d?)"
    rf"(?:[Tt ](?P<H>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<S>\d+))?)? ?(?P<X>{_OFFSET})?)?$"
)
# Trino's codes, in Flink's letters.
_CODES = {
    "Y": "yyyy",
    "y": "yy",
    "m": "MM",
    "c": "M",
    "b": "MMM",
    "M": "MMMM",
    "d": "dd",
    "e": "d",
    "H": "HH",
    "k": "H",
    "h": "hh",
    "I": "hh",
    "l": "h",
    "i": "mm",
    "s": "ss",
    "S": "ss",
    "f": "SSSSSS",
    "p": "a",
    "a": "EEE",
    "W": "EEEE",
    "T": "HH:mm:ss",
    "%": "%",
}
_LETTERS = "yMdHhmsSaEX"

# A letter and how often it is repeated; or text and 0.
Piece = tuple[str, int]


def iso_text(times: pa.Array, zone: str) -> pa.Array:
    """With the zone's offset, and a fraction only where there is one."""
    micros = filled(times)
    walls = to_wall(micros, zone)
    valid, text = present(times), None
    for unit, size in (("s", SECOND), ("ms", MILLISECOND), ("us", 1)):
        fits = valid & (walls % size == 0)
        if fits.any() or (text is None and size == 1):
            spelled = column(walls // size, pa.timestamp(unit), fits).cast(TEXT)
            text, valid = spelled if text is None else pc.coalesce(text, spelled), valid & ~fits
    return joined(pc.binary_replace_slice(text, 10, 11, "T"), _offset_text(walls - micros))


def parse_times(texts: pa.Array, layout: str | None = None, *, zone: str) -> pa.Array:
    """NULL for text that does not fit the layout (by default ISO 8601), or names no real time."""
    return moments(*_parse(texts, _ISO if layout is None else _regex(layout), zone), zone)


def parse_dates(texts: pa.Array) -> pa.Array:
    """ISO 8601, ignoring any time of day."""
    days = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"[Tt ]\d\d?:\d\d.*", "")
    times, valid = _parse(days, _ISO, "UTC")
    return column(times // DAY, DATE, valid & (times >= EARLIEST))


def _parse(texts: pa.Array, regex: str, zone: str) -> tuple[Vector, Vector]:
    """The times, and which of them are valid."""
    found = pc.extract_regex(pc.utf8_trim_whitespace(texts), regex)
    parts = {field.name: part.fill_null("") for field, part in zip(found.type, found.flatten(), strict=True)}

    def number(letter: str, default: int = 0) -> Vector:
        return _whole(parts[letter]) if letter in parts else np.full(len(texts), default)

    year = 2000 + (number("Y") + 30) % 100 - 30 if "Y" in parts else number("y", 1970)
    month, day, hour, minute, second = number("M", 1), number("d", 1), number("H"), number("m"), number("s")
    valid = present(found)
    if "N" in parts:
        names = pa.array([name[:3].lower() for name in _MONTHS], TEXT)
        short = pc.utf8_lower(pc.utf8_slice_codeunits(parts["N"], 0, 3))
        month = filled(pc.index_in(short, names).cast(BIGINT)) + 1
    if "h" in parts:
        valid &= (number("h") >= 1) & (number("h") <= 12)
        hour = number("h") % 12 + (
            12 * flags(pc.starts_with(pc.utf8_lower(parts["a"]), "p")) if "a" in parts else 0
        )
    months = (year - 1970) * 12 + month - 1
    days = first_days(months) + day - 1
    valid &= (month >= 1) & (month <= 12) & (day >= 1) & (days < first_days(months + 1))
    valid &= (hour < 24) & (minute < 60) & (second < 60)
    walls = np.where(valid, days * DAY + hour * HOUR + minute * MINUTE + second * SECOND, 0)
    if "S" in parts:
        walls += _whole(pc.utf8_rpad(pc.utf8_slice_codeunits(parts["S"], 0, 6), 6, "0"))
    times = from_wall(walls, zone)
    if "X" in parts:
        offsets, sound = _offset_micros(parts["X"])
        times, valid = np.where(flags(pc.equal(parts["X"], "")), times, walls - offsets), valid & sound
    return times, valid


def format_times(times: pa.Array, layout: str, *, zone: str) -> pa.Array:
    micros = filled(times)
    walls = to_wall(micros, zone)
    pieces = [
        _offset_text(walls - micros) if (text, bool(width)) == ("X", True) else _printed(walls, text, width)
        for text, width in _pieces(layout)
    ]
    return only_where(times.is_valid(), joined("", *pieces))


def _printed(walls: Vector, letter: str, width: int) -> pa.Array | str:
    if not width:
        return letter
    days, clock = np.divmod(walls, DAY)
    months = months_of(days)
    if letter == "a":
        return take(pa.array(["AM", "PM"], TEXT), clock // (12 * HOUR))
    if letter == "E" or (letter == "M" and width > 2):
        names, which = (_WEEKDAYS, (days + 3) % 7) if letter == "E" else (_MONTHS, months % 12)
        return take(pa.array([name if width > 3 else name[:3] for name in names], TEXT), which)
    if letter == "S":
        return pc.utf8_rpad(pc.utf8_slice_codeunits(_digits(clock % SECOND, 6), 0, width), width, "0")
    year = months // 12 + 1970
    values = {
        "y": year % 100 if width == 2 else year,
        "M": months % 12 + 1,
        "d": days - first_days(months) + 1,
        "H": clock // HOUR,
        "h": (clock // HOUR + 11) % 12 + 1,
        "m": clock // MINUTE % 60,
        "s": clock // SECOND % 60,
    }
    return _digits(values[letter], width)


def _digits(values: Vector, width: int) -> pa.Array:
    return pc.utf8_lpad(column(values, BIGINT).cast(TEXT), width, "0")


def _whole(digits: pa.Array) -> Vector:
    return filled(pc.utf8_lpad(digits, 1, "0").cast(BIGINT))


def _offset_text(offsets: Vector) -> pa.Array | str:
    def spell(offset: int) -> str:
        minutes, seconds = divmod(abs(offset) // SECOND, 60)
        return f"{'+-'[offset < 0]}{minutes // 60:02}:{minutes % 60:02}" + (
            f":{seconds:02}" if seconds else ""
        )

    if len(offsets) and (offsets == offsets[0]).all():
        return spell(int(offsets[0]))
    distinct, which = np.unique(offsets, return_inverse=True)
    return take(pa.array([spell(offset) for offset in distinct.tolist()], TEXT), which)


def _offset_micros(texts: pa.Array) -> tuple[Vector, Vector]:
    digits = pc.utf8_rpad(pc.replace_substring_regex(texts, r"\D", ""), 4, "0")
    hours, minutes = np.divmod(_whole(digits), 100)
    sign = np.where(flags(pc.starts_with(texts, "-")), -1, 1)
    return sign * (hours * HOUR + minutes * MINUTE), (hours < 24) & (minutes < 60)


@lru_cache(maxsize=256)
def _pieces(layout: str) -> tuple[Piece, ...]:
    if "%" not in layout:
        return _lettered(layout)
    pieces: list[Piece] = []
    for part in re.findall(r"%.?|[^%]+", layout, flags=re.S):
        if part[0] == "%" and part[1:] not in _CODES:
            raise ProgramError(f"A time format has no code {part}. It has %{', %'.join(_CODES)}.")
        pieces.extend(_lettered(_CODES[part[1]]) if part[0] == "%" else [(part, 0)])
    return tuple(pieces)


def _lettered(layout: str) -> tuple[Piece, ...]:
    pieces: list[Piece] = []
    for part in re.finditer(r"'([^']*)'|([A-Za-z])\2*|.", layout, flags=re.S):
        if part[2] and part[2] not in _LETTERS:
            raise ProgramError(
                f"A time format has no letter {part[2]}. Write it like yyyy-MM-dd HH:mm:ss.SSS, "
                "with other letters in single quotes."
            )
        pieces.append(
            (part[2], len(part[0])) if part[2] else (part[0] if part[1] is None else part[1] or "'", 0)
        )
    return tuple(pieces)


def _regex(layout: str) -> str:
    groups = {"a": "(?P<a>[ap]m)", "E": "[a-z]+", "S": r"(?P<S>\d+)", "X": f"(?P<X>{_OFFSET})"}
    parts = []
    for text, width in _pieces(layout):
        if not width:
            parts.append("".join(f"\\x{{{ord(character):x}}}" for character in text))
        elif text == "y":
            parts.append(r"(?P<Y>\d\d)" if width == 2 else r"(?P<y>\d{4})")
        elif text == "M" and width > 2:
            parts.append(f"(?P<N>{'|'.join(name if width > 3 else name[:3] for name in _MONTHS)})")
        else:
            parts.append(groups.get(text, rf"(?P<{text}>\d\d?)"))
    return f"(?i)^(?P<all>{''.join(parts)})$"
