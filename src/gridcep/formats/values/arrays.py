"""Moving values between Python, NumPy and Arrow, and bringing foreign Arrow types to the language's."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.compute.columns import flags, lists, lists_like, present
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

Mask: TypeAlias = NDArray[np.bool_]
Longs: TypeAlias = NDArray[np.int64]

# Values of several kinds in one column, each written as text. Unlike TEXT, they may be meant as numbers.
MIXED = pa.large_string()
# A time without a zone.
WALL_TIME = pa.timestamp("us")
MAX_DEPTH = 32

_PLAIN = {bool: BOOLEAN, int: BIGINT, float: DOUBLE, str: TEXT, date: DATE, timedelta: INTERVAL}
_NOTHING = type(None)


def only(values: pa.Array, keep: Mask) -> pa.Array:
    """NULL wherever `keep` is false."""
    return values if keep.all() else pc.if_else(pa.array(keep), values, pa.scalar(None, values.type))


def matches(text: pa.Array, pattern: str) -> Mask:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def try_cast(text: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        # A cast that fails for every value is slow, so a few go first.
        if len(text) > 64:
            text.slice(0, 8).cast(target)
        return text.cast(target)
    except pa.ArrowInvalid:
        return None


def structs(names: Sequence[str], fields: Sequence[pa.Array], valid: Mask) -> pa.Array:
    if not names:
        return pa.nulls(len(valid))
    return pa.StructArray.from_arrays(fields, names=list(names), mask=pa.array(~valid))


def from_python(values: Sequence[Any], depth: int = 0) -> pa.Array:
    """A column of any Python values. What has no common type becomes MIXED, so this never fails."""
    kinds = set(map(type, values)) - {_NOTHING}
    if not kinds:
        return pa.nulls(len(values))
    if not kinds <= {*_PLAIN, datetime, dict, list}:
        values = [_plain(value) for value in values]
        kinds = set(map(type, values)) - {_NOTHING}
    try:
        if kinds == {int, float}:
            return pa.array(values, DOUBLE)
        if len(kinds) == 1 and (column := _of_one_kind(values, next(iter(kinds)), depth)) is not None:
            return column
    except (pa.ArrowException, OverflowError, ValueError, TypeError):
        pass
    return pa.array([None if value is None else as_text(value) for value in values], MIXED)


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float):
        return repr(value)
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (RecursionError, TypeError, ValueError):
        return f"<{type(value).__name__}>"


def cell(values: pa.Array, row: int) -> object:
    """As a Python value; the bare number for a time that Python cannot hold."""
    try:
        return values[row].as_py()
    except (OverflowError, ValueError):
        return getattr(values[row], "value", None)


def row_text(columns: Mapping[str, pa.Array], row: int) -> str:
    return as_text({name: cell(column, row) for name, column in columns.items()})


def normalise(values: pa.Array) -> pa.Array:
    """The same values in one of the language's types, WALL_TIME or MIXED."""
    kind, types = values.type, pa.types
    if kind in (TEXT, DOUBLE, BIGINT, TIMESTAMP, WALL_TIME, BOOLEAN, DATE, INTERVAL, NULL):
        return values
    if types.is_dictionary(kind):
        return normalise(values.dictionary).take(values.indices)
    if isinstance(kind, pa.BaseExtensionType):
        return normalise(values.storage)
    if types.is_struct(kind):
        return structs(kind.names, [normalise(field) for field in values.flatten()], present(values))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return lists_like(values, normalise(values.flatten()))
    if kind == pa.float32():
        # By way of its shortest spelling, so that 230.1 does not become 230.10000610351562.
        return values.cast(TEXT).cast(DOUBLE)
    if types.is_decimal(kind):
        whole = try_cast(values, BIGINT) if kind.scale == 0 else None
        return values.cast(TEXT).cast(DOUBLE) if whole is None else whole
    try:
        return values.cast(_nearest_type(kind), safe=not types.is_temporal(kind))
    except pa.ArrowException:
        if types.is_map(kind):
            return from_python([None if pairs is None else dict(pairs) for pairs in values.to_pylist()])
        return from_python(values.to_pylist())


def _nearest_type(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_timestamp(kind):
        return TIMESTAMP if kind.tz else WALL_TIME
    tests = (
        (types.is_integer, BIGINT),
        (types.is_floating, DOUBLE),
        (types.is_date, DATE),
        (types.is_duration, INTERVAL),
    )
    return next((target for test, target in tests if test(kind)), TEXT)


def _of_one_kind(values: Sequence[Any], kind: type, depth: int) -> pa.Array | None:
    if kind in _PLAIN:
        return pa.array(values, _PLAIN[kind])
    if kind is datetime:
        naive = {value.utcoffset() is None for value in values if value is not None}
        return pa.array(values, WALL_TIME if naive.pop() else TIMESTAMP) if len(naive) == 1 else None
    if depth >= MAX_DEPTH:
        return None
    valid = np.array([value is not None for value in values])
    if kind is list:
        items = from_python([item for value in values if value for item in value], depth + 1)
        return lists(np.array([len(value or ()) for value in values], np.int64), items, valid)
    keys = list(dict.fromkeys(key for value in values if value for key in value))
    # An object whose keys are data (one per meter, say) would make a column for each of them.
    if len(keys) > 1000:
        return None
    fields = [from_python([value.get(key) if value else None for value in values], depth + 1) for key in keys]
    return structs([as_text(key) for key in keys], fields, valid)


def _plain(value: Any) -> Any:
    """The value as one of the few built-in types that `from_python` tells apart."""
    if value is None or type(value) in _PLAIN:
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, Decimal):
        return float(value) if value.is_finite() else math.nan
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return str.__str__(value)
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), str(value))
