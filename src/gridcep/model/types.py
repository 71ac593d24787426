"""The language's types. They are Arrow's, one for each kind of value."""

import pyarrow as pa

from gridcep.model.errors import ProgramError

BOOLEAN = pa.bool_()
BIGINT = pa.int64()
DOUBLE = pa.float64()
TEXT = pa.string()
TIMESTAMP = pa.timestamp("us", "UTC")
DATE = pa.date32()
INTERVAL = pa.duration("us")
NULL = pa.null()

_NAMES = {
    BOOLEAN: "BOOLEAN",
    BIGINT: "BIGINT",
    DOUBLE: "DOUBLE",
    TEXT: "TEXT",
    TIMESTAMP: "TIMESTAMP",
    DATE: "DATE",
    INTERVAL: "INTERVAL",
    NULL: "NULL",
}


def type_name(data_type: pa.DataType) -> str:
    """The type as the language spells it."""
    if pa.types.is_list(data_type):
        return f"ARRAY({type_name(data_type.value_type)})"
    if pa.types.is_struct(data_type):
        return f"ROW({', '.join(f'{field.name} {type_name(field.type)}' for field in data_type)})"
    return _NAMES.get(data_type, str(data_type))


def is_number(data_type: pa.DataType) -> bool:
    return data_type in (BIGINT, DOUBLE)


def named_type(name: str) -> pa.DataType:
    """One of the simple types, by its name in the language."""
    for data_type, spelling in _NAMES.items():
        if spelling == name.upper():
            return data_type
    raise ProgramError(f'There is no type "{name}". Use one of {", ".join(_NAMES.values())}.')
