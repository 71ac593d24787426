"""Each format, on bytes from an encoder that is not ours, through a source and the intake."""

import io
import json
import random
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import msgspec
import pytest
from google.protobuf import json_format, message_factory
from influxdb_client import Point

from gridcep.connectors.live import formats, schemes
from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.contract import Delivery, PolledSource
from gridcep.formats.decoding import decode
from gridcep.formats.frames import conform
from gridcep.formats.messages import Messages
from gridcep.formats.options import ReadOptions
from gridcep.formats.payloads.protobuf import last_file_of
from gridcep.model.errors import ProgramError
from gridcep.model.events import visible
from gridcep.runtime.live.rules import Rules
from tests.connectors.live.reading import Reading

NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)
# Written by pysparkplug, which cannot be installed beside our MQTT client.
NBIRTH = "0880d0eab6b73312120a0562645365711880d0eab6b733200458031800"
DBIRTH = (
    "0880d0eab6b73312170a05566f6c747310011880d0eab6b7332009659a19664312170a064f666673657410021880d0eab6b7"
    "33200250fbff0312130a04446f6f7210031880d0eab6b733200b700012170a044d6f646510041880d0eab6b733200c7a0461"
    "75746f1801"
)
DDATA = (
    "08e8d7eab6b733120e10011884d7eab6b7336500806543120f100218e8d7eab6b733280150d4fd03120b100318e8d7eab6b7"
    "337001120b100418e8d7eab6b73338011802"
)
NDEATH = "12120a0562645365711880d0eab6b733200458"
METRIC = "ts TIMESTAMP, device TEXT, kind TEXT, metric TEXT, value DOUBLE, text TEXT, historical BOOLEAN"
RECORD = "ts TIMESTAMP, meter TEXT, volts DOUBLE, mode TEXT, site ROW(floor BIGINT), phases ARRAY(BIGINT)"
ROW = {"ts": NEW_YEAR, "meter": "m1", "volts": 230.1, "mode": "AUTO", "site": {"floor": 2}, "phases": [1, 3]}
AVRO = {
    "type": "record",
    "name": "Reading",
    "fields": [
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "meter", "type": "string"},
        {"name": "volts", "type": ["null", "double"]},
        {"name": "mode", "type": {"type": "enum", "name": "Mode", "symbols": ["OFF", "AUTO"]}},
        {
            "name": "site",
            "type": {"type": "record", "name": "Site", "fields": [{"name": "floor", "type": "int"}]},
        },
        {"name": "phases", "type": {"type": "array", "items": "int"}},
    ],
}
PROTO = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
message Site { sint32 floor = 1; Site within = 2; map<string, bytes> labels = 3; }
message Reading { enum Mode { OFF = 0; AUTO = 1; } google.protobuf.Timestamp ts = 1; string meter = 2;
  optional float volts = 3; Mode mode = 4; Site site = 5; repeated int64 phases = 6; }"""


class Transport(PolledSource):
    def __init__(self):
        self.waiting, self.acknowledged = [], 0

    def open(self, position):
        pass

    def poll(self):
        messages, self.waiting = self.waiting, []
        return Delivery(messages)

    def acknowledge(self):
        self.acknowledged += 1


@pytest.fixture
def connect(monkeypatch):
    class Input:
        def __init__(self, columns, options, position=None):
            self.source = (
                Rules("app.sql", f"CREATE STREAM S ({columns}); SELECT * FROM S").compile().source("S")
            )
            self.transport = Transport()
            monkeypatch.setattr(schemes, "_open_transport", lambda *_: self.transport)
            address = parse_address(f"mqtt://localhost/t?{options}")
            self.reading = Reading(schemes.open_source(address, self.source, ReadOptions(), "id"), position)

        def send(self, *payloads, **others):
            """The events and the causes of the rejects, after a journey through the journal."""
            self.reading.messages.clear()
            self.transport.waiting = [Messages(list(payloads), **others)]
            self.reading.until(lambda: self.reading.messages)
            rows, causes = [], []
            for messages in msgspec.msgpack.decode(
                msgspec.msgpack.encode(self.reading.messages), type=list[Messages]
            ):
                decoded, rejects = decode(messages, None), list(messages.unreadable)
                rows += visible(conform(decoded.rows or [], self.source, "UTC", rejects.append)).to_pylist()
                causes += [reject.cause for reject in rejects] + [fault[1] for fault in decoded.faults]
            return rows, causes

    return Input


def avro(row, schema=AVRO):
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, schema, row)
    return stream.getvalue()


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    path = tmp_path_factory.mktemp("schemas") / "reading.proto"
    path.write_text(PROTO)
    kind = message_factory.GetMessageClass(
        last_file_of(formats._compiled(path)).message_types_by_name["Reading"]
    )
    return path, lambda row: json_format.ParseDict(
        row | {"ts": "2026-01-01T00:00:00Z"}, kind()
    ).SerializeToString()


def test_a_bare_value_fills_value_and_the_topic_the_rest(connect):
    columns = [{"device": name} for name in "abcd"]
    rows, causes = connect("device TEXT, value DOUBLE", "format=raw").send(
        b"1.5\n", b"\xff", b"hot", b"7", columns=columns
    )
    assert rows == [{"device": "a", "value": 1.5}, {"device": "d", "value": 7}]
    assert causes == ["the payload is not UTF-8 text", 'value: "hot" is not a DOUBLE']


def test_csv_goes_by_position_or_by_its_own_header(connect):
    payloads = [b"1;a\n2,5;b\n", b"K;other;v\nc;x;3", b'4;"d', b"", b"5;e"]
    rows, causes = connect("v DOUBLE, k TEXT", "format=csv&separator=;&decimal=,").send(*payloads)
    assert [tuple(row.values()) for row in rows] == [(1, "a"), (2.5, "b"), (3, "c"), (5, "e")]
    assert causes == ["a quote is not closed", "the message has no row"]


def test_line_protocol(connect):
    point = Point("po wer").tag("meter", "m,1").field("watts", 1.5).field("n", 3).field("note", 'a "b"')
    lines = [point.time(NEW_YEAR, unit).to_line_protocol() for unit in ("ns", "s")]
    stream = connect(
        "ts TIMESTAMP, measurement TEXT, meter TEXT, watts DOUBLE, n BIGINT, note TEXT", "format=influx"
    )
    rows, causes = stream.send(f"{lines[0]}\nno fields\n# remark\n{lines[1]}\n".encode(), b"m n=1i")
    assert [tuple(row.values()) for row in rows[:2]] == [(NEW_YEAR, "po wer", "m,1", 1.5, 3, 'a "b"')] * 2
    assert abs((rows[2]["ts"] - datetime.now(UTC)).total_seconds()) < 240
    assert [cause[:17] for cause in causes] == ["not line protocol"]


def test_sparkplug_keeps_the_aliases_and_types_of_a_birth_over_a_restart(connect):
    def send(stream, *messages):
        topics = [f"spBv1.0/g/{kind}/n" + "/d" * kind.startswith("D") for kind, _ in messages]
        rows, causes = stream.send(*(bytes.fromhex(payload) for _, payload in messages), origins=topics)
        return [tuple(row.values())[2:] for row in rows], causes, rows

    first = connect(METRIC, "format=sparkplug")
    born, causes, _ = send(first, ("DDATA", DDATA), ("NBIRTH", NBIRTH), ("DBIRTH", DBIRTH))
    assert [row[1:4] for row in born[1:]] == [
        ("Volts", 230.1, None),
        ("Offset", -5, None),
        ("Door", 0, None),
        ("Mode", None, "auto"),
    ]
    assert causes == ["no birth has named the alias 1; have the node send a rebirth"]
    second = connect(
        METRIC, "format=sparkplug", msgspec.msgpack.decode(msgspec.msgpack.encode(first.reading.position))
    )
    later, causes, rows = send(second, ("DDATA", DDATA), ("NDEATH", NDEATH + "02"), ("NDEATH", NDEATH + "03"))
    assert later == [
        ("DDATA", "Volts", 229.5, None, False),
        ("DDATA", "Offset", -300, None, True),
        ("DDATA", "Door", 1, None, False),
        ("DDATA", "Mode", None, None, False),
        ("NDEATH", None, None, None, False),
    ]
    assert (rows[0]["ts"], len(causes)) == (NEW_YEAR.replace(microsecond=900_000), 1)


def test_avro_with_a_schema_file(connect, tmp_path):
    (tmp_path / "r.avsc").write_text(json.dumps(AVRO))
    rows, causes = connect(RECORD, f"format=avro&schema={tmp_path}/r.avsc").send(
        avro(ROW)[:-3], avro(ROW), avro(ROW) + b"x"
    )
    assert (rows, len(causes)) == ([ROW], 2)


def test_protobuf_with_a_schema_file(connect, proto):
    path, encode = proto
    rows, causes = connect(RECORD, f"format=protobuf&schema={path}&message=Reading").send(
        encode(ROW), b"\xff", encode({})
    )
    assert rows == [
        ROW,
        {"ts": NEW_YEAR, "meter": "", "volts": None, "mode": "OFF", "site": None, "phases": []},
    ]
    assert causes == ["not a Protobuf message of the type Reading"]


def test_a_registry_is_waited_for_and_an_unknown_id_spoils_only_its_message(connect, proto):
    site = AVRO["fields"][4]["type"]
    referring = AVRO | {
        "fields": [each | {"type": "Site"} if each["type"] is site else each for each in AVRO["fields"]]
    }
    answers = {
        "/schemas/ids/1": {
            "schema": json.dumps(referring),
            "references": [{"name": "Site", "subject": "s", "version": 2}],
        },
        "/subjects/s/versions/2": {"schema": json.dumps(site)},
        "/schemas/ids/2": {"schema": PROTO, "schemaType": "PROTOBUF"},
    }
    seen = []

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(stream.transport.acknowledged)
            self.send_response(503 if len(seen) == 1 else 200 if self.path in answers else 404)
            self.end_headers()
            self.wfile.write(json.dumps(answers.get(self.path, {"error_code": 40403})).encode())

    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        registry = f"registry=http://127.0.0.1:{server.server_port}"
        stream = connect(RECORD, f"format=avro&{registry}")
        rows, causes = stream.send(b"\0\0\0\0\x09", b"\0\0\0\0\x01" + avro(ROW), b"{}", b"\0\0\0\0\x02")
        assert (rows, set(seen)) == ([ROW], {0})
        assert [cause[:27] for cause in causes] == [
            "the registry has no schema ",
            "the message does not begin ",
            "the registry's schema 2 can",
        ]
        stream = connect(RECORD, f"format=protobuf&{registry}")
        rows, causes = stream.send(b"\0\0\0\0\x02\x02\x02" + proto[1](ROW), b"\0\0\0\0\x02\x02\x08")
        assert (rows, causes) == ([ROW], ["the message names a type that its schema does not have"])
        server.shutdown()


@pytest.mark.parametrize("name", ["raw", "csv", "influx", "sparkplug", "avro", "protobuf"])
def test_damaged_messages_spoil_only_themselves(connect, proto, tmp_path, name, rounds=12):
    (tmp_path / "r.avsc").write_text(json.dumps(AVRO))
    nested = ROW | {"site": {"floor": 2, "within": {"labels": {"a": "AA=="}}}}
    columns, options, good = {
        "raw": ("value DOUBLE", "", b"230.5"),
        "csv": ("ts TIMESTAMP, k TEXT, v DOUBLE", "", b'2026-01-01 00:00,"a",1.5'),
        "influx": ("ts TIMESTAMP, k TEXT, v DOUBLE", "", b'm,k=a v=1.5,s="x",n=1i 1767225600000000000'),
        "sparkplug": (METRIC, "", bytes.fromhex(DBIRTH)),
        "avro": (RECORD, f"&schema={tmp_path}/r.avsc", avro(ROW)),
        "protobuf": (RECORD, f"&schema={proto[0]}&message=Reading", proto[1](nested)),
    }[name]
    chance, stream = random.Random(1), connect(columns, f"format={name}{options}")
    alone, _ = stream.send(good, origins=["spBv1.0/g/DBIRTH/n/d"])
    for _ in range(rounds):
        damaged = [bytearray(good) for _ in range(60)]
        for payload in damaged * 2:
            at = chance.randrange(len(payload) + 1)
            payload[at : at + chance.randrange(3)] = chance.choice(
                [chance.randbytes(1), b"\xff" * 7, b"9" * 9, b""]
            )
        rows, _ = stream.send(good, *map(bytes, damaged), good, origins=["spBv1.0/g/DBIRTH/n/d"] * 62)
        assert rows[: len(alone)] == rows[-len(alone) :] == alone != []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mqtt://localhost/t?format=xml", "format must be one of json, raw"),
        ("mqtt://localhost/t?format=avro", "either schema=FILE or registry=URL"),
        ("mqtt://localhost/t?format=raw&precision=s", 'no option "precision"'),
        ("mqtt://localhost/t?format=protobuf&schema={proto}", "message=NAME. It has: Site, Reading"),
        ("mqtt://localhost/t?format=avro&schema={proto}", "not an Avro schema"),
        ("file:in.txt?format=sparkplug", "format must be one of"),
    ],
)
def test_bad_options_say_what_to_do(url, message, proto):
    source = Rules("app.sql", "CREATE STREAM S (v DOUBLE); SELECT * FROM S").compile().source("S")
    with pytest.raises(ProgramError, match=message):
        schemes.open_source(parse_address(url.format(proto=proto[0])), source, ReadOptions(), "id")
