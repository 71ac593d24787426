"""Whole columns as text: plain, for CSV, and as JSON."""

from collections.abc import Callable
from datetime import datetime, timedelta

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.calendar import utc_offsets
from gridcep.compute.columns import filled, flags, joined, lists_like, present, text_buffers
from gridcep.formats.values.arrays import Longs, only
from gridcep.formats.values.times import EARLIEST, LATEST
from gridcep.model.time import MINUTE, SECOND
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP

# Up to this many values, as in live use, Python is quicker than setting up Arrow's kernels.
_FEW = 32
# What a spreadsheet would run, unless it is only a number.
_FORMULA = r"^(?:\s*[=+@-]|[\t\r])"
_NUMBER = r"^[+-](?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)?$"


def _byte_table(members: bytes) -> np.ndarray:
    table = np.zeros(256, np.bool_)
    table[list(members)] = True
    return table


_CSV_CARE = _byte_table(b'",;\n\r\t')
_FORMULA_STARTS = _byte_table(b"=+@- \t\r\n\f")
_JSON_CARE = _byte_table(b'"\\' + bytes(range(32)))


def text_bytes(text: pa.Array) -> np.ndarray:
    """All the values, end to end."""
    bounds, data = text_buffers(text)
    return data[bounds[0] : bounds[-1]]


def plain_text(values: pa.Array, timezone: str) -> pa.Array:
    kind = values.type
    if kind == TIMESTAMP:
        return _times(values, timezone)
    if kind == INTERVAL:
        return _seconds(values)
    if kind == DOUBLE:
        return _doubles(values)
    if pa.types.is_nested(kind):
        return only(json_text(values, timezone), present(values))
    return values.cast(TEXT)


def csv_text(values: pa.Array, timezone: str) -> pa.Array:
    """NULL is an empty field, and empty text is two quotes."""
    text = plain_text(values, timezone)
    if values.type == TEXT or pa.types.is_nested(values.type):
        bounds, data = text_buffers(text)
        if _FORMULA_STARTS[data.take(bounds[:-1], mode="clip")].any():
            risky = pc.and_not(
                pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
            )
            text = pc.if_else(risky, joined("'", text), text)
        if _CSV_CARE[text_bytes(text)].any() or pc.min(pc.binary_length(text)).as_py() == 0:
            quoted = joined('"', pc.replace_substring(text, '"', '""'), '"')
            text = pc.if_else(pc.match_substring_regex(text, r'[",;\n\r\t]|^$'), quoted, text)
    return text.fill_null("") if text.null_count else text


def json_text(values: pa.Array, timezone: str) -> pa.Array:
    """JSON has no NaN or infinity, so those are null."""
    kind = values.type
    if pa.types.is_struct(kind):
        text = only(json_objects(kind.names, values.flatten(), timezone, len(values)), present(values))
    elif pa.types.is_list(kind):
        text = joined(
            "[", pc.binary_join(lists_like(values, json_text(values.flatten(), timezone)), ","), "]"
        )
    elif kind == TEXT and _JSON_CARE[text_bytes(values)].any():
        text = pa.array([msgspec.json.encode(value) for value in values.to_pylist()], TEXT)
    elif kind in (TEXT, TIMESTAMP, DATE):
        text = joined('"', plain_text(values, timezone), '"')
    elif kind == DOUBLE and (finite := pc.is_finite(values)).false_count:
        text = _doubles(only(values, flags(finite)))
    else:
        text = plain_text(values, timezone)
    return text.fill_null("null") if text.null_count else text


def json_objects(
    names: list[str], columns: list[pa.Array], timezone: str, count: int, end: str = ""
) -> pa.Array:
    if not names:
        return pa.repeat("{}" + end, count)
    parts: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        parts += [
            f"{',' if parts else '{'}{msgspec.json.encode(name).decode()}:",
            json_text(column, timezone),
        ]
    return joined(*parts, "}" + end)


def _doubles(values: pa.Array) -> pa.Array:
    """Arrow writes 230.0 as 230, which would be read back as a BIGINT."""
    text = values.cast(TEXT)
    if len(values) <= _FEW:
        pairs = zip(values.to_pylist(), text.to_pylist(), strict=True)
        return pa.array(
            [f"{int(n)}.0" if s and n.is_integer() and abs(n) < 1e15 else s for n, s in pairs], TEXT
        )
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 1e15))
    if not whole.true_count:
        return text
    digits = pc.if_else(whole, values, 0.0).cast(BIGINT, safe=False).cast(TEXT)
    return pc.if_else(whole, joined(digits, ".0"), text)


def _seconds(intervals: pa.Array) -> pa.Array:
    micros = filled(intervals)
    whole, fraction = np.divmod(np.abs(micros), SECOND)
    digits = pc.utf8_rtrim(joined(".", pc.utf8_lpad(pa.array(fraction).cast(TEXT), 6, "0")), ".0")
    sign = pc.if_else(pa.array(micros < 0), "-", "")
    return only(joined(sign, pa.array(whole).cast(TEXT), digits), present(intervals))


def _times(values: pa.Array, timezone: str) -> pa.Array:
    instants = filled(values)
    # Whole minutes, as ISO 8601 wants: the local mean times of long ago have seconds too.
    offsets = utc_offsets(instants, timezone) // MINUTE * MINUTE
    if (
        len(values) <= _FEW
        and not values.null_count
        and all(EARLIEST <= n < LATEST for n in (instants + offsets).tolist())
    ):
        return pa.array(list(map(_time, instants.tolist(), offsets.tolist())), TEXT)
    seconds, fraction = np.divmod(instants + offsets, SECOND)
    days, clock = np.divmod(seconds, 86_400)
    minutes, second = np.divmod(clock, 60)
    parts = [
        _by_value(days, lambda day: f"{np.datetime64(day, 'D')}T"),
        _by_value(minutes, lambda minute: f"{minute // 60:02}:{minute % 60:02}:"),
        _by_value(second, "{:02}".format),
    ]
    if fraction.any():
        millis, micros = np.divmod(fraction, 1000)
        parts.append(_by_value(np.where(fraction > 0, millis, -1), lambda n: f".{n:03}" if n >= 0 else ""))
        parts.append(_by_value(micros, lambda number: f"{number:03}" if number else ""))
    parts.append(_by_value(offsets // MINUTE, _offset))
    return only(joined(*parts), present(values))


def _time(instant: int, offset: int) -> str:
    wall = datetime(1970, 1, 1) + timedelta(microseconds=instant + offset)
    return wall.isoformat().removesuffix("000") + _offset(offset // MINUTE)


def _offset(minutes: int) -> str:
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def _by_value(numbers: Longs, spell: Callable[[int], str]) -> pa.Array:
    """Spells each distinct number once."""
    coded = pa.array(numbers).dictionary_encode()
    return pa.array(map(spell, coded.dictionary.to_pylist()), TEXT).take(coded.indices)
