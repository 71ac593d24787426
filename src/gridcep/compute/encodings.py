"""Bits, hex, base64, JSON and formatted numbers. All but the bits take a call for each distinct value."""

import base64
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from gridcep.compute.columns import column, filled, kernel, present
from gridcep.compute.signatures import Library, Signature
from gridcep.model.errors import ProgramError
from gridcep.model.types import BIGINT, DOUBLE, TEXT

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])
_STEP = re.compile(r"""\.([^.\["]+)|\."([^"]*)"|\[(-?\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")
_NUMBER_FORMAT = re.compile(r"[<>^]?[-+ ]?#?0?\d{0,2},?(\.\d\d?)?[bdoxXeEfFgG%]?")


def _each(values: pa.Array, function: Callable[[Any], object], result: pa.DataType = TEXT) -> pa.Array:
    """A value that the function refuses gives NULL."""

    def attempt(value: object) -> object:
        try:
            return function(value)
        except (ValueError, LookupError, OverflowError, RecursionError, msgspec.DecodeError):
            return None

    encoded = values.dictionary_encode()
    return pa.array(map(attempt, encoded.dictionary.to_pylist()), result).take(encoded.indices)


def _shift(is_left: bool, values: pa.Array, steps: pa.Array) -> pa.Array:
    """Bits that leave on the left are an overflow."""
    number, count = filled(values), np.clip(filled(steps), 0, 63)
    valid = present(values, steps) & (filled(steps) >= 0)
    if not is_left:
        return column(number >> count, BIGINT, valid)
    moved = number << count
    return column(moved, BIGINT, valid & (moved >> count == number) & ((filled(steps) < 64) | (number == 0)))


def _steps(path: str) -> list[str | int]:
    if not path.startswith("$"):
        return [path]
    steps: list[str | int] = []
    at = 1
    while found := _STEP.match(path, at):
        steps.append(int(found[3]) if found[3] else found[found.lastindex or 0])
        at = found.end()
    if at < len(path) or "*" in steps:
        raise ProgramError(
            f"Write a JSON path like '$.phases[0].volts', which names one value, and not {path!r}."
        )
    return steps


def _json(as_text: bool, texts: pa.Array, path: str | int) -> pa.Array:
    steps = [path] if isinstance(path, int) else _steps(path)

    def part(text: str) -> str | None:
        raw = msgspec.json.decode(text, type=msgspec.Raw) if not steps else text.encode()
        for step in steps:
            raw = _ARRAY.decode(raw)[step] if isinstance(step, int) else _OBJECT.decode(raw)[step]
        found = bytes(raw)
        if as_text and found.startswith((b'"', b"n")):
            value: str | None = msgspec.json.decode(found)
            return value
        return msgspec.json.format(found, indent=-1).decode()

    return _each(texts, part)


def _from_base(texts: pa.Array, radix: int) -> pa.Array:
    if not 2 <= radix <= 36:
        raise ProgramError("The base must be from 2 to 36.")

    def number(text: str) -> int | None:
        value = int(text, radix) if len(text) < 100 else None
        return value if value is not None and -(2**63) <= value < 2**63 else None

    return _each(texts, number, BIGINT)


def _format_number(values: pa.Array, spec: str) -> pa.Array:
    try:
        if not _NUMBER_FORMAT.fullmatch(spec):
            raise ValueError
        format(0.0 if values.type == DOUBLE else 0, spec)
    except ValueError:
        raise ProgramError(f"{spec!r} is no format for this number. Write one like .2f, 05d or x.") from None
    return _each(values, lambda value: format(value, spec))


def _of_text(function: Callable[[str], object]) -> Signature:
    return Signature((TEXT,), TEXT, partial(_each, function=function))


def _bytes_of(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


FUNCTIONS: Library = {
    **{
        sign: [Signature((BIGINT, BIGINT), BIGINT, kernel(f"bit_wise_{name}"), scalars=True)]
        for sign, name in (("&", "and"), ("|", "or"), ("xor", "xor"))
    },
    "~": [Signature((BIGINT,), BIGINT, kernel("bit_wise_not"))],
    "<<": [Signature((BIGINT, BIGINT), BIGINT, partial(_shift, True))],
    ">>": [Signature((BIGINT, BIGINT), BIGINT, partial(_shift, False))],
    "bit_count": [
        Signature(
            (BIGINT,),
            BIGINT,
            lambda n: column(np.bitwise_count(filled(n).view(np.uint64)), BIGINT, present(n)),
        )
    ],
    **{
        name: [
            Signature((TEXT, kind), TEXT, partial(_json, as_text), settings=(1,)) for kind in (TEXT, BIGINT)
        ]
        for name, as_text in (("json_extract", False), ("json_value", True))
    },
    "hex": [
        Signature((BIGINT,), TEXT, partial(_each, function=lambda number: f"{number % 2**64:X}")),
        _of_text(lambda text: text.encode().hex().upper()),
    ],
    "from_hex": [_of_text(lambda text: bytes.fromhex(text).decode())],
    "to_base64": [_of_text(lambda text: _base64(text.encode()))],
    "from_base64": [_of_text(lambda text: _bytes_of(text).decode())],
    "base64_to_hex": [_of_text(lambda text: _bytes_of(text).hex().upper())],
    "hex_to_base64": [_of_text(lambda text: _base64(bytes.fromhex(text)))],
    "from_base": [Signature((TEXT, BIGINT), BIGINT, _from_base, settings=(1,))],
    "format_number": [
        Signature((kind, TEXT), TEXT, _format_number, settings=(1,)) for kind in (BIGINT, DOUBLE)
    ],
}
