"""CAST between types, and values as JSON. A value that cannot be converted becomes NULL."""

import json
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.arithmetic import moments, rounded_to, to_double
from gridcep.compute.calendar import from_wall, to_wall
from gridcep.compute.columns import (
    column,
    filled,
    joined,
    lists_like,
    numbers,
    only_where,
    present,
    text_buffers,
)
from gridcep.compute.time_text import iso_text, parse_dates, parse_times
from gridcep.model.time import DAY, SECOND
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

Converter = Callable[[pa.Array, str], pa.Array]

_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


def converter(source: pa.DataType, target: pa.DataType) -> Converter | None:
    """A function of the values and the time zone; None if there is no such cast."""
    if source == target:
        return lambda values, zone: values
    if source == NULL:
        return lambda values, zone: pa.nulls(len(values), target)
    if pa.types.is_list(source) and pa.types.is_list(target):
        convert = converter(source.value_type, target.value_type)
        return convert and (lambda arrays, zone: lists_like(arrays, convert(arrays.flatten(), zone)))
    if pa.types.is_nested(source) and target == TEXT:
        return lambda values, zone: only_where(values.is_valid(), json_text(values, zone))
    return _CONVERTERS.get((source, target))


def needs_zone(source: pa.DataType, target: pa.DataType) -> bool:
    return TIMESTAMP in (source, target) or pa.types.is_nested(source)


def json_object(keys: list[str], values: list[pa.Array], zone: str) -> pa.Array:
    parts: list[pa.Array | str] = []
    for key, array in zip(keys, values, strict=True):
        parts += ["," if parts else "{", json.dumps(key, ensure_ascii=False) + ":", json_text(array, zone)]
    return joined(*parts, "}")


def json_text(values: pa.Array, zone: str) -> pa.Array:
    """Never NULL. Times are ISO 8601, intervals are seconds, and numbers that JSON lacks are null."""
    kind = values.type
    if pa.types.is_list(kind):
        text = joined("[", pc.binary_join(lists_like(values, json_text(values.flatten(), zone)), ","), "]")
    elif pa.types.is_struct(kind):
        fields = json_object(kind.names, values.flatten(), zone) if kind.num_fields else pa.scalar("{}", TEXT)
        text = only_where(values.is_valid(), fields)
    elif kind == TEXT:
        text = joined('"', _escaped(values), '"')
    elif kind in (TIMESTAMP, DATE):
        text = joined('"', _CONVERTERS[kind, TEXT](values, zone), '"')
    elif kind == DOUBLE:
        text = _double_text(only_where(pc.is_finite(values), values))
    else:
        text = _seconds_text(values) if kind == INTERVAL else values.cast(TEXT)
    return text.fill_null("null") if text.null_count else text


def _escaped(texts: pa.Array) -> pa.Array:
    if not len(texts):
        return texts
    bounds, data = text_buffers(texts)
    codes = data[bounds[0] : bounds[-1]]
    special = np.unique(codes[(codes < 0x20) | (codes == ord('"')) | (codes == ord("\\"))])
    # The backslash has the highest code, and must go first.
    for character in map(chr, special[::-1]):
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts


def _double_text(values: pa.Array) -> pa.Array:
    text = values.cast(TEXT)
    return pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), joined(text, ".0"), text)


def _seconds_text(intervals: pa.Array) -> pa.Array:
    return column(numbers(intervals) / SECOND, DOUBLE, present(intervals)).cast(TEXT)


def _fitting(texts: pa.Array, regex: str) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(texts)
    return pc.ascii_ltrim(only_where(pc.match_substring_regex(trimmed, regex), trimmed), "+")


def _parse_whole(texts: pa.Array) -> pa.Array:
    wide = _fitting(texts, r"^[+-]?0*\d{1,19}$").cast(pa.decimal128(19, 0))
    narrow = wide.cast(BIGINT, safe=False)
    return only_where(pc.equal(narrow.cast(wide.type), wide), narrow)


def _parse_double(texts: pa.Array) -> pa.Array:
    values = _fitting(texts, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$").cast(DOUBLE)
    return only_where(pc.is_finite(values), values)


def _parse_boolean(texts: pa.Array) -> pa.Array:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return pc.less(pc.index_in(words, pa.array([*_TRUE, *_FALSE], TEXT)), len(_TRUE))


def _to_date(times: pa.Array, zone: str) -> pa.Array:
    return column(to_wall(filled(times), zone) // DAY, DATE, present(times))


_CONVERTERS: dict[tuple[pa.DataType, pa.DataType], Converter] = {
    (BIGINT, DOUBLE): lambda values, zone: to_double(values),
    (DOUBLE, BIGINT): lambda values, zone: rounded_to(numbers(values), BIGINT, present(values)),
    (BOOLEAN, BIGINT): lambda values, zone: values.cast(BIGINT),
    (BOOLEAN, DOUBLE): lambda values, zone: values.cast(DOUBLE),
    **{(kind, BOOLEAN): lambda values, zone: values.cast(BOOLEAN) for kind in (BIGINT, DOUBLE)},
    **{(kind, TEXT): lambda values, zone: values.cast(TEXT) for kind in (BOOLEAN, BIGINT, DATE)},
    (DOUBLE, TEXT): lambda values, zone: _double_text(values),
    (INTERVAL, TEXT): lambda values, zone: joined("PT", _seconds_text(values), "S"),
    (TIMESTAMP, TEXT): iso_text,
    (TEXT, BIGINT): lambda texts, zone: _parse_whole(texts),
    (TEXT, DOUBLE): lambda texts, zone: _parse_double(texts),
    (TEXT, BOOLEAN): lambda texts, zone: _parse_boolean(texts),
    (TEXT, TIMESTAMP): lambda texts, zone: parse_times(texts, zone=zone),
    (TEXT, DATE): lambda texts, zone: parse_dates(texts),
    (TIMESTAMP, DATE): _to_date,
    (DATE, TIMESTAMP): lambda dates, zone: moments(
        from_wall(filled(dates) * DAY, zone), present(dates), zone
    ),
}
