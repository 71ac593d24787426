"""Whole columns as text: plain, for CSV, and as JSON."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.calendar import utc_offsets
from gridcep.compute.columns import filled, flags, joined, lists_like, present, text_buffers
from gridcep.formats import digits
from gridcep.formats.values.arrays import only
from gridcep.formats.values.times import EARLIEST, LATEST
from gridcep.model.time import DAY, MINUTE, SECOND
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP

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
    if (short := digits.short_decimals(filled(values))) is not None:
        return _text_like(values, *short)
    text = values.cast(TEXT)
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 1e15))
    if not whole.true_count:
        return text
    before = pc.if_else(whole, values, 0.0).cast(BIGINT, safe=False).cast(TEXT)
    return pc.if_else(whole, joined(before, ".0"), text)


def _seconds(intervals: pa.Array) -> pa.Array:
    micros = filled(intervals)
    whole, fraction = np.divmod(np.abs(micros), SECOND)
    after = pc.utf8_rtrim(joined(".", pc.utf8_lpad(pa.array(fraction).cast(TEXT), 6, "0")), ".0")
    sign = pc.if_else(pa.array(micros < 0), "-", "")
    return only(joined(sign, pa.array(whole).cast(TEXT), after), present(intervals))


def _times(values: pa.Array, timezone: str) -> pa.Array:
    instants = filled(values)
    # Whole minutes, as ISO 8601 wants: the local mean times of long ago have seconds too.
    offsets = utc_offsets(instants, timezone) // MINUTE * MINUTE
    walls = instants + offsets
    inside = (walls >= EARLIEST) & (walls < LATEST)
    if inside.all():
        return _text_like(values, *digits.iso_times(walls, offsets))
    # Another year has more or fewer digits, which NumPy knows how to write.
    days, clock = np.divmod(walls, DAY)
    clocks = pc.utf8_slice_codeunits(_text_like(values, *digits.iso_times(clock, offsets)), len("1970-01-01"))
    return joined(pa.array(np.datetime_as_string(days.astype("datetime64[D]")), TEXT), clocks)


def _text_like(values: pa.Array, offsets: np.ndarray, letters: np.ndarray) -> pa.Array:
    text = pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(letters))
    return only(text, present(values)) if values.null_count else text
