"""Events from data in memory: Arrow, pandas, Polars, and lists of dicts."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.formats.profile import Fallback, Profile, fallback_of
from gridcep.formats.values.arrays import (
    MIXED,
    WALL_TIME,
    as_text,
    cell,
    from_python,
    matches,
    normalise,
    row_text,
    try_cast,
)
from gridcep.formats.values.conversion import (
    Converted,
    ParseOptions,
    complaint,
    convert,
    find_name,
    language_type,
    unique_names,
    without_marks,
)
from gridcep.formats.values.events import Rows, duplicate_key, stored_fields
from gridcep.formats.values.folds import resolve_folds
from gridcep.formats.values.numbers import read_doubles
from gridcep.formats.values.times import CLOCK, JOINED_TIME
from gridcep.model.errors import DataError, Place, ProgramError, suggestion
from gridcep.model.events import Batch, Reject
from gridcep.model.types import BIGINT, DATE, DOUBLE, NULL, TEXT, TIMESTAMP, is_number
from gridcep.plan.basic import Source

_DATE_TYPES = (TEXT, DATE, WALL_TIME)


@dataclass
class Columns(Sequence[dict[str, Any]]):
    """Live rows by column. A missing column is NULL, and no row says how to read another."""

    arrays: dict[str, pa.Array]
    decimal: str = "."
    date_order: str | None = None

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    @overload
    def __getitem__(self, row: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, row: int | slice) -> Any:
        at = range(len(self))[row]
        if isinstance(at, range):
            return [self[each] for each in at]
        return {name: cell(values, at) for name, values in self.arrays.items()}


def table_schema(
    data: object,
    time_column: str | None = None,
    needs_real_time: bool = False,
    *,
    epoch_unit: str | None = None,
) -> pa.Schema:
    """The data's columns in the language's types. Text stays text unless it is wanted as the time."""
    columns = _columns(data)
    time_name = find_name(time_column, columns.names) if time_column else None
    fields = []
    for name in columns.names:
        values = columns.get(name)
        as_time = name == time_name and (
            name in columns.date_and_time or _holds_time(values, needs_real_time or epoch_unit is not None)
        )
        fields.append(pa.field(name, TIMESTAMP if as_time else _type_of(values)))
    if columns.date_and_time and find_name(JOINED_TIME, columns.names) is None:
        fields.append(pa.field(JOINED_TIME, TIMESTAMP))
    return pa.schema(fields)


def text_fallback(data: object, column: str) -> Fallback:
    """What a text column could be read as instead."""
    values, profile = _columns(data).get(column), Profile()
    profile.add(values, np.arange(len(values)))
    return fallback_of([(profile, ".")], TEXT)


def conform(
    data: object,
    source: Source,
    timezone: str,
    on_reject: Callable[[Reject], None],
    first_seq: int = 0,
    *,
    epoch_unit: str | None = None,
    date_order: str | None = None,
    received: int | None = None,
    second_pass: Callable[[Batch, NDArray[np.int64]], NDArray[np.bool_] | None] | None = None,
) -> Batch:
    """The rows as a batch of `source.input_schema`, in the order given.

    A row with a bad value is rejected, and its place gives its position from 1 as the line. SEQ counts
    rejected rows too. `second_pass` is asked about local times that come twice, with how much later.
    """
    columns = _columns(data)
    parsing = ParseOptions(timezone, date_order=date_order, epoch_unit=epoch_unit)
    if is_live := isinstance(data, Columns):
        parsing = replace(parsing, decimal=data.decimal, date_order=date_order or data.date_order)
    rows = Rows(np.arange(1, columns.count + 1))
    for field in stored_fields(source):
        raw = columns.wanted(field, source)
        converted = convert(raw, field.type, parsing)
        if converted.bad is not None and not (date_order or is_live) and isinstance(columns, _Frame):
            converted = _in_either_order(raw, field.type, parsing) or converted
        for row in rows.add(field.name, converted):
            rows.causes[row] = complaint(field.name, cell(raw, row), field.type, parsing)
    rows.causes.update(columns.causes)
    rows.derive(source, received)
    rows.require_time(source)
    for row, cause in sorted(rows.causes.items()):
        on_reject(Reject(source.name, Place(source.name, row + 1), cause, columns.text(row)))
    rows, known = rows.accepted(), None
    if second_pass is not None and (again := rows.again.get(source.time_column or "")) is not None:
        known = second_pass(rows.batch(source, source.name, rows.lines + (first_seq - 1)), again)
    if rows.again:
        rows = resolve_folds(rows, source.time_column, known=known)
        rows.derive(source, received)
    batch = rows.batch(source, source.name, rows.lines + (first_seq - 1))
    if source.key and (twins := duplicate_key(batch, source)):
        first, second, key = twins
        raise DataError(
            f"Rows {rows.lines[first]} and {rows.lines[second]} of {source.name} both have {key}."
        )
    return batch


def _in_either_order(raw: pa.Array, target: pa.DataType, parsing: ParseOptions) -> Converted | None:
    """The column read with the day or with the month first, if one of the two reads more of it."""
    if target not in (TIMESTAMP, DATE):
        return None
    readings = [convert(raw, target, replace(parsing, date_order=order)) for order in ("dmy", "mdy")]
    better, worse = sorted(readings, key=lambda reading: reading.values.null_count)
    return better if better.values.null_count < worse.values.null_count else None


class _Frame:
    """Columns that are all of one length. Each is converted only if it is asked for."""

    def __init__(self, names: Sequence[object], count: int, column_at: Callable[[int], pa.Array]) -> None:
        self.names = unique_names(map(str, names), fold=str)
        self.count = count
        self.causes: dict[int, str] = {}
        self._column_at = column_at
        self._converted: dict[str, pa.Array] = {}

    def get(self, name: str) -> pa.Array:
        if name not in self._converted:
            self._converted[name] = self._column_at(self.names.index(name))
        return self._converted[name]

    @cached_property
    def date_and_time(self) -> tuple[str, ...]:
        """The columns "date" and "time", if there are both and the second has times of day."""
        date, time = (find_name(word, self.names) for word in ("date", "time"))
        if not (date and time) or self.get(time).type != TEXT or self.get(date).type not in _DATE_TYPES:
            return ()
        clocks = matches(self.get(time).drop_null().slice(0, 100), CLOCK)
        return (date, time) if 2 * clocks.sum() > len(clocks) else ()

    def wanted(self, field: pa.Field, source: Source) -> pa.Array:
        name, stream = field.name, source.name
        found = find_name(name, self.names)
        is_time = field.type == TIMESTAMP and name in (source.time_column, JOINED_TIME)
        if is_time and self.date_and_time and found in (None, *self.date_and_time):
            dates, clocks = map(self.get, self.date_and_time)
            dates = dates if dates.type == TEXT else dates.cast(DATE, safe=False).cast(TEXT)
            return pc.binary_join_element_wise(dates, clocks, " ")
        if found is not None:
            return self.get(found)
        if self.count:
            raise DataError(f'The data for {stream} has no column "{name}".{suggestion(name, self.names)}')
        return pa.nulls(0)

    def text(self, row: int) -> str:
        return row_text({name: self.get(name) for name in self.names}, row)


class _LiveFrame(_Frame):
    def wanted(self, field: pa.Field, source: Source) -> pa.Array:
        try:
            return super().wanted(field, source)
        except DataError:
            return pa.nulls(self.count)


class _Records:
    """Dicts, each with keys of its own."""

    date_and_time: tuple[str, ...] = ()

    def __init__(self, records: Sequence[Any]) -> None:
        self.count = len(records)
        self.causes: dict[int, str] = {}
        self._given = records
        if set(map(type, records)) - {dict}:
            strays = (row for row, record in enumerate(records) if not isinstance(record, Mapping))
            self.causes = dict.fromkeys(strays, "an event must be an object with named fields")
            records = [{} if row in self.causes else record for row, record in enumerate(records)]
        self._records = records
        self._keys: dict[str, list[Any]] = {}
        for key in dict.fromkeys(key for record in records for key in record):
            self._keys.setdefault(str(key).lstrip("$").casefold(), []).append(key)

    @property
    def names(self) -> list[str]:
        """Keys that differ only in case are one column, unless the first dict has both."""
        groups = (keys for folded, keys in self._keys.items() if folded)
        chosen = ([key for key in keys if key in self._records[0]] or keys[:1] for keys in groups)
        return list(dict.fromkeys(str(key).lstrip("$") for keys in chosen for key in keys))

    def get(self, name: str) -> pa.Array:
        keys = self._keys.get(name.casefold(), ())
        if len(keys) == 1:
            return from_python([record.get(keys[0]) for record in self._records])
        keys = sorted(keys, key=lambda key: key != name)
        return from_python([next((each[key] for key in keys if key in each), None) for each in self._records])

    def wanted(self, field: pa.Field, source: Source) -> pa.Array:
        return self.get(field.name)

    def text(self, row: int) -> str:
        return as_text(self._given[row])


def _columns(data: Any) -> _Frame | _Records:
    if isinstance(data, Columns):
        return _LiveFrame(list(data.arrays), len(data), list(data.arrays.values()).__getitem__)
    if isinstance(data, list | tuple):
        return _Records(data)
    if isinstance(data, Mapping):
        lengths = {
            len(column) if isinstance(column, list | tuple | np.ndarray) else -1 for column in data.values()
        }
        if len(lengths) != 1 or -1 in lengths:
            raise ProgramError("A dict of columns needs lists of one length. Put a single event in a list.")
        lists = list(data.values())
        return _Frame(list(data), lengths.pop(), lambda position: from_python(lists[position]))
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return _pandas_columns(data)
    if type(data).__name__ == "LazyFrame":
        data = data.collect()
    if not isinstance(data, pa.Table | pa.RecordBatch):
        if not (hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")):
            raise ProgramError(
                f"Cannot read events from a {type(data).__name__}. "
                "Give an Arrow table, a pandas or Polars frame, or a list of dicts."
            )
        try:
            data = pa.table(data)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ProgramError(f"Cannot read a {type(data).__name__} as a table: {error}") from None
    return _Frame(data.schema.names, data.num_rows, lambda position: _whole(data.column(position)))


def _pandas_columns(frame: Any) -> _Frame:
    index = frame.index
    levels = [name for name in index.names if name is not None and name not in frame.columns]
    series = [*map(index.get_level_values, levels), *(column for _, column in frame.items())]

    def column_at(position: int) -> pa.Array:
        column = series[position]
        if column.dtype != object:
            try:
                return _whole(pa.array(column, from_pandas=True))
            except (pa.ArrowException, TypeError):
                pass
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return from_python([None if missing else value for value, missing in pairs])

    return _Frame([*levels, *frame.columns], len(frame), column_at)


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return normalise(column)


def _type_of(values: pa.Array) -> pa.DataType:
    if values.type != MIXED:
        return language_type(values.type)
    # Numbers with a "?" among them, or with a few that are unreadable.
    text = without_marks(values)
    if try_cast(text, BIGINT) is not None:
        return BIGINT
    doubles = read_doubles(text, ".")
    if doubles.null_count == len(doubles) or (doubles.null_count - text.null_count) * 10 > len(text):
        return TEXT
    largest = np.abs(np.asarray(doubles.fill_null(0))).max()
    return TEXT if 2**63 <= largest < np.inf else DOUBLE


def _holds_time(values: pa.Array, needs_real_time: bool) -> bool:
    if values.type in (DATE, NULL) or not (needs_real_time or values.type in (TEXT, MIXED)):
        # A DATE that only gives an order stays one in the results.
        return values.type == NULL or (values.type == DATE and needs_real_time)
    if not (is_number(values.type) or values.type in (TEXT, MIXED)):
        return False
    sample = values.drop_null().slice(0, 1000)
    parsed = convert(sample, TIMESTAMP, ParseOptions(date_order="dmy")).values
    return needs_real_time or parsed.null_count * 2 <= len(sample)
