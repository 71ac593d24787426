"""The live benchmark's events in each payload format, with the options and the program that read them."""

import io
import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import fastavro
from google.protobuf import message_factory

from benchmarks.workloads import OUTPUT
from gridcep.connectors.live.formats import _compiled
from gridcep.formats.payloads.protobuf import last_file_of

_COLUMNS = "ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE, sent BIGINT"
_PROTO = """syntax = "proto2"; import "google/protobuf/timestamp.proto";
message Event { required google.protobuf.Timestamp ts = 1; required string meter = 2;
  required string kind = 3; required double voltage = 4; required int64 sent = 5; }
message Metric { optional string name = 1; optional uint64 timestamp = 3; optional double value = 13; }
message Payload { optional uint64 timestamp = 1; repeated Metric metrics = 2; }"""
_TYPES = {"meter": "string", "kind": "string", "voltage": "double", "sent": "long"}
_AVRO = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        *({"name": name, "type": kind} for name, kind in _TYPES.items()),
    ],
}


class Encoding(NamedTuple):
    options: str
    program: str
    encode: Callable[[dict[str, Any]], bytes]


def _program(columns: str = _COLUMNS, marked: str = "kind") -> str:
    marker = f"CREATE STREAM Marker AS SELECT {marked} FROM events WHERE {marked} = 'marker';"
    return f"CREATE STREAM events ({columns}) TIME ts; {marker}"


def _millis(event: dict[str, Any]) -> int:
    return round(1000 * datetime.fromisoformat(event["ts"]).timestamp())


@cache
def encodings() -> dict[str, Encoding]:
    OUTPUT.mkdir(exist_ok=True)
    avsc, proto = OUTPUT / "event.avsc", OUTPUT / "event.proto"
    avsc.write_text(json.dumps(_AVRO))
    proto.write_text(_PROTO)
    schema, types = fastavro.parse_schema(_AVRO), last_file_of(_compiled(proto)).message_types_by_name
    message, payload = (message_factory.GetMessageClass(types[name]) for name in ("Event", "Payload"))

    def avro(event: dict[str, Any]) -> bytes:
        fastavro.schemaless_writer(stream := io.BytesIO(), schema, event | {"ts": _millis(event)})
        return stream.getvalue()

    def protobuf(event: dict[str, Any]) -> bytes:
        seconds, millis = divmod(_millis(event), 1000)
        return message(**event | {"ts": {"seconds": seconds, "nanos": millis * 10**6}}).SerializeToString()

    def sparkplug(event: dict[str, Any]) -> bytes:
        metric = {"name": event["kind"], "value": event["voltage"]}
        return payload(timestamp=_millis(event), metrics=[metric]).SerializeToString()

    def influx(event: dict[str, Any]) -> bytes:
        line = "grid,meter={meter},kind={kind} voltage={voltage},sent={sent}i".format_map(event)
        return f"{line} {_millis(event) * 10**6}".encode()

    bare, metrics = "value TEXT, ts AS reception_time()", "ts TIMESTAMP, metric TEXT, value DOUBLE"
    return {
        "json": Encoding("format=json", _program(), lambda event: json.dumps(event).encode()),
        "raw": Encoding("format=raw", _program(bare, "value"), lambda event: event["kind"].encode()),
        "csv": Encoding("format=csv", _program(), lambda event: ",".join(map(str, event.values())).encode()),
        "influx": Encoding("format=influx", _program(), influx),
        "avro": Encoding(f"format=avro&schema={avsc}", _program(), avro),
        "protobuf": Encoding(f"format=protobuf&schema={proto}&message=Event", _program(), protobuf),
        "sparkplug": Encoding("format=sparkplug", _program(metrics, "metric"), sparkplug),
    }
