"""The columns of a live stream that is not declared, from one event and from what the queries do with them.

Where in doubt, a type is chosen under which an unexpected value is rejected rather than misread.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from gridcep.formats.frames import table_schema
from gridcep.formats.values.conversion import ParseOptions, convert, find_name
from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, NULL, TEXT, TIMESTAMP, type_name
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.sql.lexer import RESERVED
from gridcep.sql.resolver import NoSuchColumn
from gridcep.sql.script import InputNeed
from gridcep.sql.usage import Usage

_USUAL_TIME = "ts"
_OTHER_TYPES = (DOUBLE, BIGINT, TEXT, TIMESTAMP, BOOLEAN)
_LARGEST_EXACT_DOUBLE = 2**53
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")


def assume(
    need: InputNeed, usage: Usage, event: Mapping[str, Any], compile_with: Callable[[pa.Schema], Plan]
) -> Plan:
    """With an empty event, this finds the mistakes that no event could mend."""
    values = {name: value for name, value in event.items() if name and not is_hidden(name)}
    shown = {field.name: field.type for field in table_schema([values])}
    likely = {name: _likely(name, kind, values.get(name), usage) for name, kind in shown.items()}
    # NULL fits everywhere, so the columns can be found first and then be typed one by one.
    types = dict.fromkeys(likely, NULL)
    if need.needs_time:
        first = next((name for name, kind in likely.items() if kind == TIMESTAMP), _USUAL_TIME)
        time = find_name(need.time_column or first, shown) or need.time_column or first
        only_orders = not need.real_time and shown.get(time, BIGINT) == BIGINT
        types[time] = likely[time] = BIGINT if only_orders and time in shown else TIMESTAMP
        if only_orders and time not in shown:
            types[time] = NULL

    def attempt(chosen: Mapping[str, pa.DataType]) -> Plan:
        return compile_with(pa.schema(chosen.items()))

    while (name := _missing(types, attempt)) is not None:
        types[name], likely[name] = NULL, _likely(name, NULL, None, usage)
    with suppress(ProgramError):
        return attempt(likely)
    for name in [name for name, kind in types.items() if kind == NULL]:
        types[name] = likely[name]
        for kind in dict.fromkeys([likely[name], *_OTHER_TYPES]):
            with suppress(ProgramError):
                attempt({**types, name: kind})
                types[name] = kind
                break
    return attempt(types)


def declaration(source: Source) -> str:
    columns = [column for column in source.columns if not is_hidden(column.name)]
    time = source.time_column or next((column.name for column in columns if column.type == TIMESTAMP), None)
    option = "" if time is None else f" TIME {_quoted(time)}"
    return f"CREATE STREAM {_quoted(source.name)} {_definitions(columns)}{option};"


def _missing(
    types: Mapping[str, pa.DataType], attempt: Callable[[Mapping[str, pa.DataType]], Plan]
) -> str | None:
    try:
        attempt(types)
    except NoSuchColumn as error:
        if error.column_name in types:
            raise
        return error.column_name
    return None


def _likely(name: str, shown: pa.DataType, value: Any, usage: Usage) -> pa.DataType:
    key = name.casefold()
    if pa.types.is_struct(shown):
        return pa.struct([(part.name, _likely(part.name, part.type, None, usage)) for part in shown])
    if pa.types.is_list(shown):
        return pa.list_(_likely(name, shown.value_type, None, usage))
    if shown == BIGINT:
        is_large = isinstance(value, int) and abs(value) >= _LARGEST_EXACT_DOUBLE
        return BIGINT if is_large or key in usage.keys else DOUBLE
    if shown not in (TEXT, NULL):
        return shown
    if isinstance(value, str) and _ISO_TIME.match(value) and _reads_as(value, TIMESTAMP):
        return TIMESTAMP
    may_be_number = not isinstance(value, str) or _reads_as(value, DOUBLE)
    return DOUBLE if key in usage.compared or (key in usage.sorted_by and may_be_number) else TEXT


def _reads_as(text: str, kind: pa.DataType) -> bool:
    bad = convert(pa.array([text], TEXT), kind, ParseOptions()).bad
    return bad is None or not bad.any()


def _definitions(columns: list[pa.Field]) -> str:
    return f"({', '.join(f'{_quoted(column.name)} {_spelled(column.type)}' for column in columns)})"


def _spelled(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"ARRAY({_spelled(kind.value_type)})"
    return f"ROW{_definitions(list(kind))}" if pa.types.is_struct(kind) else type_name(kind)


def _quoted(name: str) -> str:
    is_plain = name.isascii() and name.isidentifier() and name.upper() not in RESERVED
    return name if is_plain else '"' + name.replace('"', '""') + '"'
