"""Protocol Buffers. A nested message is a ROW, a repeated field an ARRAY, and an enum its name."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gridcep.compute.columns import lists, take
from gridcep.formats.frames import Columns
from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.payloads.contract import each_decoded
from gridcep.formats.values.arrays import MAX_DEPTH, from_python, normalise, only, structs
from gridcep.model.errors import suggestion
from gridcep.model.time import SECOND
from gridcep.model.types import INTERVAL, TIMESTAMP

_TIMES = {"google.protobuf.Timestamp": TIMESTAMP, "google.protobuf.Duration": INTERVAL}
# Ten thousand years. More would not fit into microseconds.
_MOST_SECONDS = 315_576_000_000


def last_file_of(descriptors: bytes) -> Any:
    """From a FileDescriptorSet in which each file follows those that it imports."""
    pool = descriptor_pool.DescriptorPool()
    try:
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptors).file
        for file in files:
            pool.Add(file)
        return pool.FindFileByName(files[-1].name)
    except (DecodeError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"it is not a set of Protobuf descriptors with their imports ({error})") from None


def message_of(file: Any, name: str | None) -> Any:
    known = {each.name: each for each in file.message_types_by_name.values()}
    if name is None and len(known) == 1:
        return next(iter(known.values()))
    if name is not None and (short := name.removeprefix(f"{file.package}.")) in known:
        return known[short]
    hint = suggestion(name or "", known) or f" It has: {', '.join(known)}."
    raise ValueError(f"say which of its messages is sent, with message=NAME.{hint}".rstrip("."))


class Protobuf:
    def __init__(self, descriptor: Any) -> None:
        self._descriptor = descriptor
        self._parse = message_factory.GetMessageClass(descriptor).FromString

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        decoded = each_decoded(messages.payloads, self._read)
        decoded.rows = Columns(_fields(decoded.rows, self._descriptor, 0))
        yield decoded

    def _read(self, payload: bytes) -> Any:
        try:
            return self._parse(payload)
        except DecodeError:
            raise ValueError(f"not a Protobuf message of the type {self._descriptor.full_name}") from None


class IndexedProtobuf:
    """As a registry's clients write it: first the path to the message's type within its file."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        start = 0
        for (descriptor, skipped), run in groupby(messages.payloads, self._type_of):
            payloads = list(run)
            if descriptor is None:
                cause = "the message names a type that its schema does not have"
                yield Decoded(
                    faults=[(index, cause, payload) for index, payload in enumerate(payloads, start)]
                )
            else:
                bare = Messages([payload[skipped:] for payload in payloads])
                yield from (part.shifted(start) for part in Protobuf(descriptor).decode(bare, clock))
            start += len(payloads)

    def _type_of(self, payload: bytes) -> tuple[Any, int]:
        """The path's length, then its steps, all as zigzag varints. A length of 0 means the first type."""
        numbers, at = list[int](), 0
        try:
            while not numbers or len(numbers) <= min(numbers[0], MAX_DEPTH):
                size = 1 + (payload[at] >= 0x80)
                numbers.append(
                    sum((byte & 0x7F) << 7 * place for place, byte in enumerate(payload[at : at + size])) >> 1
                )
                at += size
            first, *rest = numbers[1:] or [0]
            descriptor = list(self._file.message_types_by_name.values())[first]
            for step in rest:
                descriptor = descriptor.nested_types[step]
        except IndexError:
            return None, 0
        return descriptor, at


def _fields(messages: Sequence[Any], descriptor: Any, depth: int) -> dict[str, pa.Array]:
    return {field.name: _field(messages, field, depth) for field in descriptor.fields}


def _field(messages: Sequence[Any], field: Any, depth: int) -> pa.Array:
    values = list(map(attrgetter(field.name), messages))
    if field.is_repeated:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            pairs = [(key, each[key]) for each in values for key in sorted(each)]
            parts = [
                _values([pair[at] for pair in pairs], part, depth)
                for at, part in enumerate(field.message_type.fields)
            ]
            return lists(lengths, structs(["key", "value"], parts, np.ones(len(pairs), np.bool_)))
        return lists(lengths, _values(list(chain.from_iterable(values)), field, depth))
    if not field.has_presence:
        return _values(values, field, depth)
    given = np.array([message.HasField(field.name) for message in messages], np.bool_)
    found = _values(
        [value for value, is_given in zip(values, given.tolist(), strict=True) if is_given], field, depth
    )
    return take(found, given.cumsum() - 1, given)


def _values(values: list[Any], field: Any, depth: int) -> pa.Array:
    if not values or depth >= MAX_DEPTH:
        return pa.nulls(len(values))
    if (kind := field.message_type) is not None:
        if kind.full_name in _TIMES:
            seconds, nanos = (np.array(list(map(attrgetter(name), values))) for name in ("seconds", "nanos"))
            fits = (seconds >= -_MOST_SECONDS) & (seconds <= _MOST_SECONDS)
            return only(pa.array(seconds * fits * SECOND + nanos // 1000, _TIMES[kind.full_name]), fits)
        parts = _fields(values, kind, depth + 1)
        if kind.file.name == "google/protobuf/wrappers.proto":
            return parts["value"]
        return structs(list(parts), list(parts.values()), np.ones(len(values), np.bool_))
    if field.enum_type is not None:
        names = {each.number: each.name for each in reversed(field.enum_type.values)}
        return from_python([names.get(value) or str(value) for value in values])
    if field.type == field.TYPE_BYTES:
        return from_python([b64encode(value).decode() for value in values])
    return (
        normalise(pa.array(values, pa.float32())) if field.type == field.TYPE_FLOAT else from_python(values)
    )
