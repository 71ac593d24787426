import json
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest

from gridcep.connectors.live import replay
from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.contract import Outage, Result
from gridcep.connectors.live.schemes import open_sink, open_source
from gridcep.formats.decoding import decode
from gridcep.formats.messages import LARGEST_MESSAGE
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.plan.basic import Source
from tests.connectors.live.reading import Reading

STREAM = Source(name="S", columns=(pa.field("ts", TIMESTAMP), pa.field("n", BIGINT)), time_column="ts")


def read(url, position=None):
    return Reading(open_source(parse_address(str(url)), STREAM, ReadOptions(), "reader"), position)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_growing_file_gives_whole_lines_and_survives_restart_and_rotation(tmp_path):
    path = tmp_path / "in.jsonl"
    first = read(path)
    assert not first.poll().messages
    append(path, b'{"n":1}\n\n{"n"')
    assert first.take(1) == [{"n": 1}]
    append(path, b":2}\n")
    second = read(path, first.position)
    assert second.take(1) == [{"n": 2}]
    assert second.messages[0].origins == [3]
    append(path, b'{"n":3}\n')
    path.rename(tmp_path / "old")
    append(path, b'{"n":4}\n' * 5)
    assert second.take(7) == [{"n": 2}, {"n": 3}, *[{"n": 4}] * 5]


def test_the_last_line_of_a_rotated_file_needs_no_newline(tmp_path):
    path = tmp_path / "in.jsonl"
    append(path, b'{"n":1}\n{"n":2}')
    reading = read(path)
    assert reading.take(1) == [{"n": 1}]
    path.rename(tmp_path / "old")
    append(path, b'{"n":3}\n')
    reading.until(lambda: b'{"n":3}' in reading.payloads)
    assert reading.take(1) == [{"n": 1}, {"n": 2}, {"n": 3}]


def test_an_overlong_line_is_one_message(tmp_path):
    path = tmp_path / "in.jsonl"
    append(path, b"x" * (3 * LARGEST_MESSAGE) + b'\n{"n":1}\n')
    reading = read(path)
    reading.until(lambda: b'{"n":1}' in reading.payloads)
    assert [len(payload) for payload in reading.payloads] == [LARGEST_MESSAGE + 1, 7]


def test_a_growing_csv_file_is_read_under_its_header_after_a_restart(tmp_path):
    path = tmp_path / "in.csv"
    append(path, b"\xef\xbb\xbfts;n\r\n5;\r\n")
    first = read(path)
    assert first.take(1) == [{"ts": "5", "n": None}]
    append(path, b"6\r\n7;1\r\n")
    second = read(path, first.position)
    assert second.take(1) == [{"ts": "7", "n": "1"}]
    lines = second.messages[0]
    assert [lines.origins[index] for index, _, _ in decode(lines, None).faults] == [3]


@pytest.mark.parametrize("cursor", ["", "&cursor=ts"])
def test_a_table_is_polled_past_the_last_row_seen(tmp_path, cursor):
    database = sqlite3.connect(tmp_path / "grid.db", isolation_level=None)
    database.execute('CREATE TABLE "read ings" (ts, n)')
    database.execute('INSERT INTO "read ings" VALUES (5, 1)')
    url = f"sqlite:{tmp_path}/grid.db?table=read%20ings&every=0.01{cursor}"
    first = read(url)
    assert first.take(1) == [{"ts": 5, "n": 1}]
    database.execute('INSERT INTO "read ings" VALUES (5, 2)')
    assert read(url, first.position).take(1) == [{"ts": 5, "n": 2}]
    with pytest.raises(ProgramError, match="no such column"):
        read(f"{url}&cursor=missing")


@pytest.mark.parametrize(("before", "after"), [("", "&cursor=n"), ("&cursor=ts", "")])
def test_a_position_is_not_taken_for_that_of_another_cursor(tmp_path, before, after):
    database = sqlite3.connect(tmp_path / "grid.db", isolation_level=None)
    database.execute("CREATE TABLE readings AS SELECT 5 AS ts, 1 AS n")
    url = f"sqlite:{tmp_path}/grid.db?table=readings"
    first = read(url + before)
    first.take(1)
    with pytest.raises(ProgramError, match="another cursor"):
        read(url + after, first.position).poll()


def test_a_table_is_known_to_be_quiet_only_until_it_was_last_polled(tmp_path, monkeypatch):
    sqlite3.connect(tmp_path / "grid.db").execute("CREATE TABLE readings (ts, n)")
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr("gridcep.connectors.live.database.time", clock)
    reading = read(f"sqlite:{tmp_path}/grid.db?table=readings&every=10")
    for clock.now, age in [(1, 0), (9, 8_000_000), (11, 0)]:
        assert (reading.poll().caught_up, reading.last.age) == ({"": True}, age)


def test_a_replay_keeps_the_pace_of_its_file(tmp_path, monkeypatch):
    path = tmp_path / "in.csv"
    path.write_text("ts,n\n2026-01-01T00:01:00,2\n2026-01-01T00:00:00,1\nnever,9\n2026-01-01T00:02:00,3\n")
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(replay, "time", clock)
    reading = read(f"replay:{path}?speed=60")
    for clock.now, played in [(0, 1), (0.9, 1), (1.0, 2)]:
        assert reading.poll().caught_up == {"": False}
        assert len(reading.rows) == played
    resumed = read(f"replay:{path}?speed=60", reading.position)
    assert [event["n"] for event in resumed.take(1)] == [3]
    assert resumed.poll().caught_up == {"": True}
    assert [len(messages.unreadable) for messages in (*reading.messages, *resumed.messages)] == [1, 0, 0]


class Counter:
    """A user's own source."""

    def __init__(self, limit):
        self.limit = int(limit)
        self.failed = False

    def read(self, position):
        if not self.failed:
            self.failed = True
            raise TimeoutError
        return [{"n": n} for n in range(position or 0, self.limit)], self.limit


def test_a_users_source_gets_its_position_back_and_may_fail():
    url = "python:tests.connectors.live.test_polled_sources:Counter?limit="
    first = read(url + "2")
    assert first.take(2) == [{"n": 0}, {"n": 1}]
    assert read(url + "3", first.position).take(1) == [{"n": 2}]


def test_a_webhook_gets_the_id_and_the_token_and_a_refusal_is_an_outage(monkeypatch):
    requests, statuses = [], [503, 302, 204]

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Idempotency-Key"], self.headers["Authorization"], body))
            self.send_response(statuses.pop(0))
            self.end_headers()

    monkeypatch.setenv("HOOK_TOKEN", "sesame")
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook?a=1#token_env=HOOK_TOKEN"
        sink = open_sink(parse_address(url), "S")
        for status in (503, 302):
            with pytest.raises(Outage, match=str(status)):
                sink.send([Result("id-1", b'{"n":1}')])
        sink.send([Result("id-1", b'{"n":1}')])
        server.shutdown()
    assert requests == [("/hook?a=1", "id-1", "Bearer sesame", {"n": 1, "_id": "id-1"})] * 3
