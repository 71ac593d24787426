"""Sparkplug B: a row for each metric, and one for each death.

A birth names a node's or a device's metrics and gives their types. Later messages may have only an alias
and a value, so what the births said is kept, in a dict that the caller makes durable.
"""

import math
import struct
from collections.abc import Iterator, MutableMapping
from typing import Any

import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gridcep.formats.frames import Columns
from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded, Messages
from gridcep.formats.values.arrays import from_python
from gridcep.formats.values.times import LATEST
from gridcep.model.types import TIMESTAMP

_COLUMNS = ("time", "group_id", "node", "device", "kind", "metric", "value", "text", "historical")
_NODE_KINDS, _DEVICE_KINDS = ("NBIRTH", "NDATA", "NDEATH", "NCMD"), ("DBIRTH", "DDATA", "DDEATH", "DCMD")
# The bits of Int8, Int16, Int32 and Int64, by the number of the type. They are sent as unsigned.
_SIGNED_BITS = {1: 8, 2: 16, 3: 32, 4: 64}
# Joins a node's death to its birth.
_SESSION = "bdSeq"


def _payload_class() -> Any:
    """Of the specification's Payload, the fields that are read here."""
    kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    metric, payload = file.message_type.add(name="Metric"), file.message_type.add(name="Payload")
    metric.oneof_decl.add(name="value")
    about = (
        ("name", 1, "BYTES"),
        ("alias", 2, "UINT64"),
        ("timestamp", 3, "UINT64"),
        ("datatype", 4, "UINT32"),
    )
    for name, number, held in (*about, ("is_historical", 5, "BOOL"), ("is_null", 7, "BOOL")):
        metric.field.add(name=name, number=number, type=f"TYPE_{held}", label=kind.LABEL_OPTIONAL)
    for number, held in enumerate(("UINT32", "UINT64", "FLOAT", "DOUBLE", "BOOL", "BYTES"), 10):
        metric.field.add(
            name=held.lower(), number=number, type=f"TYPE_{held}", label=kind.LABEL_OPTIONAL, oneof_index=0
        )
    payload.field.add(name="timestamp", number=1, type=kind.TYPE_UINT64, label=kind.LABEL_OPTIONAL)
    payload.field.add(
        name="metrics", number=2, type=kind.TYPE_MESSAGE, type_name=".Metric", label=kind.LABEL_REPEATED
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


_parse = _payload_class().FromString


class Sparkplug:
    def __init__(self, births: MutableMapping[Any, Any], time_column: str | None) -> None:
        """`births` has, by node or device: [names by alias, types by name, the session's number]."""
        self._births, self._time_column = births, time_column

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        rows: list[tuple[Any, ...]] = []
        decoded = Decoded()
        for index, payload in enumerate(messages.payloads):
            try:
                own = self._rows(str(messages.origins[index]) if messages.origins else "", payload, clock)
            except ValueError as error:
                decoded.faults.append((index, str(error), payload))
            else:
                rows += own
                decoded.owners += [index] * len(own)
        if rows:
            times, *others = zip(*rows, strict=True)
            arrays = dict(zip(_COLUMNS, (pa.array(times, TIMESTAMP), *map(from_python, others)), strict=True))
            if self._time_column and self._time_column.casefold() not in arrays:
                arrays[self._time_column] = arrays["time"]
            decoded.rows = Columns(arrays)
        yield decoded

    def _rows(self, topic: str, payload: bytes, clock: int) -> list[tuple[Any, ...]]:
        space, group, kind, node, device = (*topic.split("/", 4), None, None, None, None)[:5]
        if space != "spBv1.0" or node is None or kind not in (_DEVICE_KINDS if device else _NODE_KINDS):
            raise ValueError("the topic is not spBv1.0/GROUP/KIND/NODE or spBv1.0/GROUP/KIND/NODE/DEVICE")
        if len(payload) > LARGEST_MESSAGE:
            raise ValueError(TOO_LARGE)
        try:
            message = _parse(payload)
        except DecodeError:
            raise ValueError("not a Sparkplug B payload") from None
        sender, time = f"sparkplug/{group}/{node}/{device or ''}", message.timestamp * 1000 or clock
        if kind in ("NBIRTH", "DBIRTH"):
            named = [(metric.name.decode(errors="replace"), metric) for metric in message.metrics]
            aliases = {metric.alias: name for name, metric in named if metric.HasField("alias")}
            self._births[sender] = [
                aliases,
                {name: metric.datatype for name, metric in named},
                _session(message),
            ]
        aliases, types, session = self._births.get(sender) or ({}, {}, None)
        if kind == "NDEATH" and None not in (session, ended := _session(message)) and session != ended:
            raise ValueError("the death is of an earlier session, and the node has been born again")
        if kind in ("NDEATH", "DDEATH") or not message.metrics:
            # A node's death is its last will, so any time in it is that of its connecting.
            return [
                (
                    clock if kind == "NDEATH" else _checked(time),
                    group,
                    node,
                    device,
                    kind,
                    None,
                    None,
                    None,
                    False,
                )
            ]
        rows = []
        for metric in message.metrics:
            name = metric.name.decode(errors="replace") or (
                aliases.get(metric.alias) if metric.HasField("alias") else None
            )
            if name is None:
                raise ValueError(f"no birth has named the alias {metric.alias}; have the node send a rebirth")
            held = None if metric.is_null else metric.WhichOneof("value")
            value = text = None
            if held == "bytes":
                text = metric.bytes.decode(errors="replace")
            elif held is not None:
                value = _number(getattr(metric, held), held, metric.datatype or types.get(name, 0))
            rows.append(
                (
                    _checked(metric.timestamp * 1000 or time),
                    group,
                    node,
                    device,
                    kind,
                    name,
                    value,
                    text,
                    metric.is_historical,
                )
            )
        return rows


def _session(message: Any) -> int | None:
    found = (metric for metric in message.metrics if metric.name == _SESSION.encode())
    return next((metric.uint64 or metric.uint32 for metric in found), None)


def _checked(time: int) -> int:
    if time >= LATEST:
        raise ValueError("a timestamp is not in milliseconds since 1970")
    return time


def _number(value: Any, held: str, datatype: int) -> float | int:
    if held == "float" and math.isfinite(value):
        # Its shortest spelling, so that 230.1 does not become 230.10000610351562.
        exact = struct.pack("f", value)
        spelled = (float(f"{value:.{digits}g}") for digits in (6, 7, 8))
        return next(
            (each for each in spelled if abs(each) < 3.4e38 and struct.pack("f", each) == exact), value
        )
    if held.startswith("uint") and (bits := _SIGNED_BITS.get(datatype)):
        return int((value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
    return int(value) if held == "bool" else value
