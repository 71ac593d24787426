"""Numbers, durations and types as they are written."""

import math
import re
from decimal import Decimal

import pyarrow as pa

from gridcep.model.errors import suggestion
from gridcep.model.expr import Literal
from gridcep.model.time import DAY, LONGEST_DURATION, UNITS, Period
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP
from gridcep.sql.names import new_name, refuse_repeats
from gridcep.sql.syntax import Node

_SHORT_UNITS = {"us": "microsecond", "ms": "millisecond", "s": "second", "min": "minute", "h": "hour"}
_TYPES = {
    **dict.fromkeys(("BOOLEAN", "BOOL"), BOOLEAN),
    **dict.fromkeys(("BIGINT", "INTEGER", "INT", "SMALLINT", "TINYINT"), BIGINT),
    **dict.fromkeys(("DOUBLE", "FLOAT", "REAL", "DECIMAL", "NUMERIC"), DOUBLE),
    **dict.fromkeys(("TEXT", "VARCHAR", "CHAR", "STRING"), TEXT),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP_LTZ"), TIMESTAMP),
    "DATE": DATE,
    "INTERVAL": INTERVAL,
}


def number(token: Node, sign: int = 1) -> Literal:
    digits = token.text.replace("_", "")
    if digits.isdigit() and len(digits) < 40 and -(2**63) <= sign * int(digits) < 2**63:
        return Literal(BIGINT, sign * int(digits))
    if math.isinf(float(digits)):
        raise token.error("This number is too large.")
    return Literal(DOUBLE, sign * float(digits))


def whole_number(node: Node, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
    """From a NUMBER token, or an expression that is nothing but one."""
    token = node[0] if node.kind == "number" else node
    value = number(token).value if token.kind == "NUMBER" else None
    if not isinstance(value, int) or not least <= value <= most:
        raise node.error(f"{what} must be a whole number from {least} to {most:,}.")
    return value


def time_unit(word: str) -> str | None:
    """In the singular and in full."""
    word = word.casefold()
    unit = _SHORT_UNITS.get(word, word.removesuffix("s"))
    return unit if unit in UNITS else None


def signed_period(node: Node) -> Period:
    """From a `duration` node. It may be zero or negative."""
    written = " ".join(token.text for token in node.children[:2]).replace("_", "")
    found = re.fullmatch(
        r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([A-Za-z]+)\s*", written[:100]
    )
    if not found or not (unit := time_unit(found[2])):
        raise node.error("Write a duration as one number and one unit: 90 SECONDS, or INTERVAL '90' SECOND.")
    amount, one = Decimal(found[1]), UNITS[unit]
    months, days = amount * one.months, amount * one.days
    micros = amount * one.micros + days * DAY
    if abs(micros + months * 30 * DAY) > LONGEST_DURATION:
        raise node.error("A duration may be 1,000 years at most.")
    if months % 1 or micros % 1:
        raise node.error(f"This is not a whole number of {'months' if months else 'microseconds'}.")
    if months:
        return Period(months=int(months))
    return Period(days=int(days)) if days and not days % 1 else Period(micros=int(micros))


def period(node: Node) -> Period:
    """A length above zero, whose days and months follow the calendar."""
    length = signed_period(node)
    if length.micros + length.days + length.months <= 0:
        raise node.error("This duration must be more than zero.")
    return length


def duration(node: Node, *, positive: bool = True) -> int:
    """A fixed length in microseconds, in which a day has 24 hours."""
    length = period(node) if positive else signed_period(node)
    if length.months:
        raise node.error("Months and years have no fixed length. Write this duration in DAYS.")
    return length.micros + length.days * DAY


def data_type(node: Node) -> pa.DataType:
    if node.kind == "array_type":
        return pa.list_(data_type(node[0]))
    if node.kind == "row_type":
        return pa.struct(fields(node.find("column_definitions") or node))
    name = node[0].text.upper()
    if name not in _TYPES:
        hint = (
            suggestion(name, _TYPES) or " Use TEXT, BIGINT, DOUBLE, BOOLEAN, TIMESTAMP, DATE, ARRAY or ROW."
        )
        raise node[0].error(f'There is no type "{node[0].text}".{hint}')
    return _TYPES[name]


def fields(definitions: Node) -> tuple[pa.Field, ...]:
    """From a `column_definitions` node."""
    refuse_repeats([column[0] for column in definitions], "column")
    return tuple(pa.field(new_name(column[0]), data_type(column[1])) for column in definitions)
