"""Turns a column as it came into a column of one of the language's types, and says which cells would not go.

Each cell is judged alone, so the outcome does not depend on how the rows were cut into batches.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.calendar import in_range, occurrences, to_wall
from gridcep.compute.columns import filled, flags, lists_like, present
from gridcep.formats.values import numbers, times
from gridcep.formats.values.arrays import (
    MIXED,
    WALL_TIME,
    Longs,
    Mask,
    as_text,
    from_python,
    only,
    structs,
)
from gridcep.formats.values.time_formats import read_formatted
from gridcep.model.time import DAY, SECOND
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP, type_name

# In lower case. They stand for NULL in every column but one of text.
MISSING_MARKS = (
    *("", "?", "-", "--", "---", "\u2013", "\u2014", "\\n", "na", "n/a", "n.a.", "#n/a", "<na>"),
    *("nan", "-nan", "+nan", "nat", "null", "none", "nil", "missing"),
)
_PADDING = " \t\r\n\u00a0"
_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
_SHOWN = 60
GUARD = '="'


@dataclass(frozen=True)
class ParseOptions:
    """How a column's values are written."""

    timezone: str = "UTC"
    decimal: str = "."
    date_order: str | None = None
    epoch_unit: str | None = None
    # Refuse 007, 7.0, "yes" and a DATE with a time: where a type was inferred, they call for another.
    exact: bool = False
    time_format: str | None = None
    # The day of times that have none.
    date: str | None = None
    # Whether 08:00-08:30 is an interval, and not a time with an offset.
    tight_intervals: bool = False


@dataclass(frozen=True)
class Converted:
    values: pa.Array
    # The cells that held something unreadable, and are now NULL.
    bad: Mask | None = None
    # For wall-clock times that came twice: how much later the second time was. `values` has the first.
    again: Longs | None = None


def convert(values: pa.Array, target: pa.DataType, parsing: ParseOptions) -> Converted:
    """`values` has one of the language's types, WALL_TIME or MIXED. NaN counts as missing."""
    if values.type == DOUBLE:
        values = numbers.without_nan(values)
    if values.null_count == len(values):
        return Converted(pa.nulls(len(values), target))
    if target == TIMESTAMP and _are_instants(values, parsing.timezone):
        return Converted(values.view(TIMESTAMP))
    if values.type == target and target != TIMESTAMP and not pa.types.is_nested(target):
        return Converted(values)
    if target == TEXT:
        return Converted(_to_text(values))
    is_plain = not (parsing.time_format or parsing.tight_intervals)
    if values.type == TEXT and target == TIMESTAMP and is_plain and (iso := times.read_iso(values)):
        return to_instants(iso, values, parsing.timezone)
    if values.type in (TEXT, MIXED):
        values = without_marks(values)
    if pa.types.is_nested(target):
        return _to_nested(values, target, parsing)
    if target == TIMESTAMP:
        return to_instants(to_moments(values, parsing), values, parsing.timezone)
    reader = _READERS.get(target)
    result = reader(values, parsing) if reader else None
    return _judged(pa.nulls(len(values), target) if result is None else result, values)


def without_marks(text: pa.Array) -> pa.Array:
    """The text trimmed, with NULL for the marks of a missing value."""
    text = unguarded(pc.utf8_trim(text.cast(TEXT), _PADDING))
    if (pc.min(pc.binary_length(text)).as_py() or 0) > len("missing"):
        return text
    return only(text, ~flags(pc.is_in(pc.ascii_lower(text), pa.array(MISSING_MARKS))))


def unguarded(text: pa.Array) -> pa.Array:
    """Exports write ="0123" to keep a spreadsheet from taking the value for a number."""
    if not pc.starts_with(text, GUARD).true_count:
        return text
    return pc.replace_substring_regex(text, '^="([^"]*)"$', r"\1")


def to_moments(values: pa.Array, parsing: ParseOptions) -> times.Moments:
    count, kind = len(values), values.type
    if kind in (TIMESTAMP, WALL_TIME, DATE):
        micros = filled(values) * DAY if kind == DATE else filled(values)
        return times.Moments(
            micros, present(values), np.full(count, kind != TIMESTAMP), np.full(count, kind != DATE)
        )
    if parsing.time_format and kind in (TEXT, BIGINT, DOUBLE):
        return read_formatted(values, parsing.time_format, parsing.decimal)
    if parsing.tight_intervals and kind == TEXT:
        values = times.without_tight_ends(values)
    if parsing.date and kind == TEXT:
        values = pc.replace_substring_regex(values, r"^(\d\d?:\d\d)", rf"{parsing.date} \1")
    if kind == DOUBLE:
        return times.from_epoch(values, parsing.epoch_unit)
    if kind == BIGINT:
        moments = times.from_epoch(values, parsing.epoch_unit)
        if parsing.epoch_unit or moments.valid.all():
            return moments
        values = values.cast(TEXT)
    if values.type != TEXT or values.null_count == count:
        return times.from_epoch(pa.nulls(count, BIGINT), None)
    moments = times.read_moments(values, parsing.date_order, compact=not parsing.epoch_unit)
    if (left := present(values) & ~moments.valid).any():
        whole = numbers.read_integers(only(values, left), parsing.decimal, exact=False)
        fractional = numbers.read_doubles(only(values, left & ~present(whole)), parsing.decimal)
        for epochs in (whole, fractional):
            moments = moments.or_else(times.from_epoch(epochs, parsing.epoch_unit))
    return moments


def to_instants(
    moments: times.Moments, original: pa.Array, timezone: str, clock: pa.Array | None = None
) -> Converted:
    """`clock` has the times of day, if `original` has only the dates."""
    micros, again = moments.micros, None
    valid = moments.valid & in_range(micros)
    if timezone != "UTC" and not valid.all():
        valid |= moments.valid & ~moments.local & in_range(micros, timezone)
    if timezone != "UTC" and (local := moments.local & valid).any():
        micros = micros.copy()
        micros[local], repeats = occurrences(micros[local], timezone)
        if repeats.any() and (written := original if clock is None else clock).type == TEXT:
            starred = flags(pc.match_substring_regex(written, times.SECOND_PASS))[local]
            micros[local] += repeats * starred
            repeats = repeats * ~starred
        if repeats.any():
            again = np.zeros(len(micros), np.int64)
            again[local] = repeats
    instants = pa.array(micros, mask=None if valid.all() else ~valid).view(TIMESTAMP)
    return replace(_judged(instants, original), again=again)


def complaint(column: str, value: object, target: pa.DataType, parsing: ParseOptions) -> str:
    """Why a cell that `convert` called bad is so."""
    text = as_text(value)
    shown = text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
    cause = f'{column}: "{shown}" is not a {type_name(target)}'
    if target in (TIMESTAMP, DATE) and parsing.time_format:
        return f'{cause} in the format "{parsing.time_format}"'
    if target in (TIMESTAMP, DATE) and not parsing.date_order:
        start = re.match(r"\s*(\d\d?)[-/](\d\d?)[-/]\d\d", text)
        if start and start[1] != start[2] and all(1 <= int(number) <= 12 for number in start.groups()):
            return f'{column}: "{shown}" could have the day or the month first; set --date-order'
    if target == TIMESTAMP and not parsing.epoch_unit and re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", text):
        return f"{cause} between 1990 and 2100 in any unit; set --epoch-unit"
    return cause


def language_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, language_type(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(language_type(kind.value_type))
    return {WALL_TIME: TIMESTAMP, MIXED: TEXT}.get(kind, kind)


def find_name(name: str, names: Collection[str]) -> str | None:
    """The same name, or else the first that differs only in case, or else only in spaces and punctuation."""
    if name in names:
        return name
    for simplify in (str.casefold, _letters):
        wanted = simplify(name)
        if wanted and (found := next((other for other in names if simplify(other) == wanted), None)):
            return found
    return None


def unique_names(names: Iterable[str], fold: Callable[[str], str] = str.casefold) -> list[str]:
    """Names that differ even after `fold`, none empty and none hidden."""
    taken: set[str] = set()
    result = []
    for position, written in enumerate(names, 1):
        name = written.lstrip("$") or f"column{position}"
        choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        result.append(next(choice for choice in choices if fold(choice) not in taken))
        taken.add(fold(result[-1]))
    return result


def _are_instants(values: pa.Array, timezone: str) -> bool:
    if not (values.type == TIMESTAMP or (values.type == WALL_TIME and timezone == "UTC")):
        return False
    micros = filled(values)
    return bool(micros.min() >= times.EARLIEST and micros.max() < times.LATEST)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _judged(result: pa.Array, original: pa.Array) -> Converted:
    if result.null_count == original.null_count:
        return Converted(result)
    return Converted(result, present(original) & ~present(result))


def _to_text(values: pa.Array) -> pa.Array:
    if values.type in (MIXED, BIGINT, BOOLEAN, DATE):
        return values.cast(TEXT)
    if values.type == DOUBLE:
        # pandas keeps whole numbers as floats once one is missing.
        return pc.coalesce(numbers.to_integers(values).cast(TEXT), values.cast(TEXT))
    return pa.array([None if value is None else as_text(value) for value in values.to_pylist()], TEXT)


def _to_double(values: pa.Array, parsing: ParseOptions) -> pa.Array | None:
    if values.type == TEXT:
        return numbers.read_doubles(values, parsing.decimal)
    return values.cast(DOUBLE, safe=False) if values.type in (BIGINT, DOUBLE) else None


def _to_bigint(values: pa.Array, parsing: ParseOptions) -> pa.Array | None:
    if values.type == TEXT:
        return numbers.read_integers(values, parsing.decimal, parsing.exact)
    return numbers.to_integers(values) if values.type == DOUBLE and not parsing.exact else None


def _to_boolean(values: pa.Array, parsing: ParseOptions) -> pa.Array | None:
    if values.type not in (TEXT, BIGINT, DOUBLE):
        return None
    words = pc.ascii_lower(_to_text(values) if values.type != TEXT else values)
    true, false = (
        pc.is_in(words, pa.array(forms[:1] if parsing.exact else forms)) for forms in (_TRUE, _FALSE)
    )
    return only(true, flags(true) | flags(false))


def _to_date(values: pa.Array, parsing: ParseOptions) -> pa.Array:
    moments = to_moments(values, parsing)
    valid = moments.valid & ~(moments.timed & parsing.exact)
    micros = np.where(valid, moments.micros, 0)
    wall = np.where(moments.local, micros, to_wall(micros, parsing.timezone))
    return pa.array((wall // DAY).astype(np.int32), mask=~valid).view(DATE)


def _to_interval(values: pa.Array, parsing: ParseOptions) -> pa.Array | None:
    seconds = _to_double(values, parsing)
    if seconds is None:
        return None
    return numbers.to_integers(pc.round(pc.multiply(seconds, float(SECOND)))).view(INTERVAL)


_READERS: dict[pa.DataType, Callable[[pa.Array, ParseOptions], pa.Array | None]] = {
    DOUBLE: _to_double,
    BIGINT: _to_bigint,
    BOOLEAN: _to_boolean,
    DATE: _to_date,
    INTERVAL: _to_interval,
}


def _to_nested(values: pa.Array, target: pa.DataType, parsing: ParseOptions) -> Converted:
    is_row = pa.types.is_struct(target)
    bad = np.zeros(len(values), np.bool_)
    if values.type == TEXT:
        decoded = [_decode(text, dict if is_row else list) for text in values.to_pylist()]
        bad = present(values) & np.array([value is None for value in decoded])
        values = from_python(decoded)
    if not (pa.types.is_struct if is_row else pa.types.is_list)(values.type):
        bad |= present(values)
        result = pa.nulls(len(values), target)
    elif is_row:
        fields = dict(zip(values.type.names, values.flatten(), strict=True))
        found = [name if parsing.exact else find_name(name, fields) for name in target.names]
        parts = [
            convert(fields.get(name, pa.nulls(len(values))), field.type, parsing)
            for name, field in zip(found, target, strict=True)
        ]
        bad |= np.any([bad, *(part.bad for part in parts if part.bad is not None)], axis=0)
        result = structs(target.names, [part.values for part in parts], present(values))
    else:
        items = convert(values.flatten(), target.value_type, parsing)
        result = lists_like(values, items.values)
        if items.bad is not None:
            bad[np.asarray(result.value_parent_indices())[items.bad]] = True
    return Converted(result, bad if bad.any() else None)


def _decode(text: str | None, kind: type) -> Any:
    try:
        return msgspec.json.decode(text or "", type=kind)
    except (msgspec.MsgspecError, RecursionError):
        return None
