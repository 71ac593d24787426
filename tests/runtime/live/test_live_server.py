import errno
import json
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.compute as pc
import pytest

from gridcep.cli.live_options import table_readers
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.live import refusals
from gridcep.runtime.live.rules import NoSuchRule, split
from tests.runtime.live.rig import Rig, at, route
from tests.services import read_lines, wait_until

STREAM = "CREATE STREAM S (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts LATENESS 2 SECONDS;\n"
COPY = STREAM + "CREATE STREAM Copy AS SELECT v FROM S;\n"
RISE = """CREATE STREAM Rise AS SELECT * FROM S MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts
    MEASURES A.v AS low, B.v AS high PATTERN (A B) WITHIN INTERVAL '1' MINUTE DEFINE B AS v > A.v);\n"""

taken = []


def take(results):
    """A user's own sink."""
    if taken[:1] == ["away"]:
        raise ConnectionError("away")
    taken.extend(results)


@pytest.fixture
def callback():
    taken.clear()
    return route("Copy", f"python:{__name__}:take")


def test_every_event_is_accounted_for(make_rig):
    rig = make_rig(COPY.replace("TIME ts", "TIME ts ID v") + RISE)
    events = [(10, 1), (8, 2), (7.5, 3), (10, 1), (11, "many"), (None, 5), (10**6, 6), (11, None), (11, None)]
    for event in [b"[1]", *({"ts": second and at(second), "v": v} for second, v in events)]:
        rig.send("S", event)
    rig.crash()
    rig.start().send("S", {"ts": at(12), "v": 2})
    counts = {"read": 11, "accepted": 4, "rejected": 4, "late": 1, "duplicate": 2}
    assert rig.status()["events"]["S"].items() >= counts.items()
    assert rig.results("Copy") == [(1,), (2,), (3,), (None,), (None,)]
    causes = {row["text"][-7:]: (row["kind"], row["cause"]) for row in rig.set_aside}
    assert len(causes) == len(rig.set_aside) == 5
    assert causes[',"v":3}'] == ("late", "late for Rise. LATENESS 3 SECONDS would have kept it")
    assert "is not a BIGINT" in causes['"many"}'][1]


def test_a_cloud_event_counts_once(make_rig):
    rig = make_rig(COPY)
    event = {"specversion": "1.0", "id": "1", "source": "m1", "time": at(0), "data": {"v": 7}}
    assert rig.send("S", event, event, {**event, "source": "m2"}).duplicate == 1
    assert rig.results("Copy") == [(7,), (7,)]


def test_a_stream_without_a_time_column_is_timed_by_arrival(make_rig):
    rig = make_rig("CREATE STREAM S (v BIGINT); CREATE STREAM Copy AS SELECT v FROM S")
    rig.send("S", {"v": 1})
    rig.go_to(5)
    rig.send("S", {"v": 2})
    assert rig.results("Copy") == [(1,), (2,)]


@pytest.mark.parametrize("seed", range(4))
def test_crashes_torn_checkpoints_and_cut_outputs_change_no_result(tmp_path, callback, seed):
    def run(folder, chance):
        taken.clear()
        rig = Rig(folder, COPY + RISE, outputs=[callback, route("Rise", folder / "rise.csv")]).start()
        events = random.Random(seed)
        for second in range(25):
            before = (folder / "out.jsonl").stat().st_size
            keys = ["a", 'two\n"lines"']
            rig.send(
                "S",
                *({"ts": at(second), "k": events.choice(keys), "v": events.randrange(3)} for _ in range(4)),
            )
            if second == 12:
                rig.put(RISE.replace("v > A.v", "v >= A.v"))
            elif chance and chance.random() < 0.3:
                rig.crash()
                os.truncate(
                    folder / "out.jsonl", chance.randint(before, (folder / "out.jsonl").stat().st_size)
                )
                if chance.random() < 0.5:
                    os.truncate(max(folder.glob("state/checkpoint-*")), 100)
                rig.start()
            elif chance and chance.random() < 0.3:
                rig.server.checkpoint()
        wait_until(lambda: len({result["_id"] for result in taken}) == 100)
        rig.crash()
        sent = dict.fromkeys((result["_id"], result["v"]) for result in taken)
        return (folder / "out.jsonl").read_text(), (folder / "rise.csv").read_text(), [v for _, v in sent]

    undisturbed = run(tmp_path / "calm", None)
    assert undisturbed[1].count("\n") > 20
    assert run(tmp_path / "rough", random.Random(seed)) == undisturbed


@pytest.mark.parametrize("victim", ["journal-", "out.jsonl"])
def test_a_full_disk_stops_intake_until_there_is_room(make_rig, monkeypatch, victim):
    rig, write, full = make_rig(COPY), os.write, threading.Event()

    def write_half(descriptor, data):
        files = rig.folder.rglob(f"{victim}*")
        if full.is_set() and any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in files):
            if len(data) < 10:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            data = data[: len(data) // 2]
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_half)
    full.set()
    posted = rig.server.post("S", [b'{"ts":"2026-01-01T00:00:00Z","v":1}'])
    stepping = threading.Thread(target=rig.server.step)
    stepping.start()
    wait_until(lambda: rig.server.health == "stalled")
    assert "No space left" in rig.server.status().result(60)["stalled"]
    assert not posted.done() and rig.results("Copy") == []
    full.clear()
    stepping.join()
    rig.crash()
    assert rig.start().results("Copy") == [(1,)] and rig.server.health == "ok"


def test_a_full_outbox_stops_intake_and_loses_nothing(make_rig, callback):
    taken.append("away")
    rig = make_rig(COPY, outputs=[callback], outbox_bytes=10)
    rig.send("S", {"ts": at(0), "v": 1}, {"ts": at(0), "v": 2})
    waiting = rig.server.post("S", [b'{"ts":"2026-01-01T00:00:00Z","v":3}'])
    assert "--outbox-limit" in (rig.server.step() or rig.server.stalled) and not waiting.done()
    taken.clear()
    wait_until(lambda: rig.server.step() or len(taken) == 3)
    assert [result["v"] for result in taken] == [1, 2, 3]


def test_a_second_server_on_the_folder_is_refused(make_rig):
    make_rig(COPY)
    with pytest.raises(DataError, match="is in use"):
        make_rig(COPY)


def test_an_output_file_keeps_what_it_had_and_is_followed_when_it_is_moved(make_rig, tmp_path):
    path = tmp_path / "copy.jsonl"
    path.write_text('{"v":0}')
    rig = make_rig(COPY, outputs=[route("copy", path)])
    rig.send("S", {"ts": at(0), "v": 1})
    old = path.rename(tmp_path / "old.jsonl")
    rig.server.checkpoint()
    rig.send("S", {"ts": at(0), "v": 2})
    rig.crash()
    rig.start()
    assert (read_lines(old), read_lines(path)) == ([{"v": 0}, {"v": 1}], [{"v": 2}])


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("\nCREATE STREAM Bad AS SELECT v,\n volts FROM S", r"^rule:3:2: .*volts"),
        ("CREATE STREAM Bad AS SELEKT 1", "^rule:1:"),
        ("CREATE STREAM Bad AS SELECT * FROM Elsewhere", "to be declared"),
        ("CREATE STREAM Bad AS SELECT * FROM '/etc/hostname'", "^rule:1:"),
        ("CREATE STREAM Good AS SELECT v FROM S; CREATE STREAM Rise AS SELECT * FROM Rise", "cycle"),
        ("CREATE STREAM Copy AS SELECT k FROM S", "copy.csv has the columns v"),
        ("CREATE STREAM S (ts TIMESTAMP, k TEXT) TIME ts", r"^app.sql:2:"),
        ("-- nothing", "empty"),
    ],
)
def test_a_bad_rule_is_refused_and_disturbs_nothing(make_rig, tmp_path, sql, message):
    rig = make_rig(COPY + RISE, outputs=[route("Copy", tmp_path / "copy.csv")])
    rig.live("S", 0, k="a", v=1)
    with pytest.raises(ProgramError, match=message):
        rig.put(sql)
    rig.live("S", 1, k="a", v=2)
    rig.go_to(5)
    assert rig.results("Rise") == [("a", 1, 2)] and not rig.server.pipeline.rules.edits


def test_edits_outlast_a_restart_until_the_file_overrules_them(make_rig):
    def query(name, value):
        return f"CREATE STREAM {name} AS SELECT v + {value} AS v FROM S;"

    rig = make_rig(STREAM + query("Kept", 1) + query("Overruled", 1) + query("Gone", 1))
    rig.put(query("kept", 2) + query("Overruled", 2) + query("New", 2))
    assert rig.remove("gone").removed == ("Gone",)
    with pytest.raises(NoSuchRule):
        rig.remove("Gone")
    with pytest.raises(ProgramError):
        rig.remove("S")
    rig.crash()
    rig.start(STREAM + query("Kept", 1) + query("Overruled", 3) + query("Gone", 1))
    rig.send("S", {"ts": at(0), "v": 0})
    assert [rig.results(name) for name in ("kept", "Overruled", "New", "Gone")] == [
        [(2,)],
        [(3,)],
        [(2,)],
        [],
    ]


def test_statements_are_split_outside_quotes_and_comments():
    program = """-- a;b\nCREATE /* ; */ STREAM "a;""b" AS SELECT ';''' FROM `x;` ;;\nSELECT 1 -- end"""
    assert [(each.name, each.line, each.text[-4:]) for each in split(program)] == [
        ('a;"b', 2, "`x;`"),
        ("result", 3, "CT 1"),
    ]


def test_a_table_serves_new_rules_and_a_changed_one_resets_only_its_readers(make_rig, tmp_path, caplog):
    table = tmp_path / "owners.csv"
    table.write_text("k,owner,town\na,Ann,Ulm\n")
    joined = "CREATE STREAM %s AS SELECT %s FROM S JOIN Owners o ON S.k = o.k;"
    sql = (
        STREAM
        + RISE
        + "CREATE TABLE Owners (k TEXT, owner TEXT, town TEXT) KEY (k);"
        + joined % ("Own", "owner")
    )
    rig = make_rig(sql, tables=table_readers([f"Owners={table}"], ReadOptions()))
    rig.live("S", 0, k="a", v=5)
    rig.go_to(5)
    assert rig.put(joined % ("Town", "town")).reset == ()
    rig.live("S", 10, k="a", v=1)
    rig.go_to(15)
    rig.crash()
    table.write_text("k,owner,town\na,Bob,Ulm\n")
    rig.start().live("S", 20, k="a", v=2)
    rig.go_to(25)
    assert rig.results("Own") == [("Ann",), ("Ann",), ("Bob",)]
    assert rig.results("Town") == [("Ulm",), ("Ulm",)]
    assert rig.results("Rise") == [("a", 1, 2)] and "state is reset: Own, Town." in caplog.text


def test_state_survives_turning_the_api_off(make_rig, tmp_path):
    source = tmp_path / "in.jsonl"
    rig = make_rig(STREAM + RISE, inputs=[route("S", source)], evidence=None)
    source.write_text(f'{{"ts":"{at(0)}","k":"a","v":1}}\n')
    rig.go_to(5)
    rig.stop()
    with source.open("a") as file:
        file.write(f'{{"ts":"{at(5)}","k":"a","v":2}}\n')
    rig.start(has_api=False).go_to(10)
    assert rig.results("Rise") == [("a", 1, 2)]


class Threshold:
    """A supervisor that lets through the events above the last threshold that it heard."""

    threshold = 0

    def attach(self, plan, engine, publish):
        self.publish = publish

    def receive(self, channel, message, clock):
        if "above" not in message:
            raise DataError("it names no threshold")
        self.threshold = message["above"]
        self.publish("$commands", [{"confirmed": self.threshold}])

    def gate(self, source, batch, clock):
        return batch.filter(pc.greater(batch.column("v"), self.threshold))

    def tick(self, clock):
        pass

    def due(self):
        return None

    def snapshot(self):
        return {"threshold": self.threshold}

    status = snapshot

    def restore(self, state):
        self.threshold = state["threshold"]


def test_a_supervisor_gates_events_and_is_recovered_with_the_rest(make_rig, tmp_path):
    rig = make_rig(COPY, supervisor=Threshold, outputs=[route("$commands", tmp_path / "commands.jsonl")])
    assert rig.send("$control", {"above": 5}, {}).rejected == 1
    for restart in (rig.crash, rig.stop):
        restart()
        rig.start().send("S", {"ts": at(0), "v": 5}, {"ts": at(0), "v": 6})
    assert rig.results("Copy") == [(6,), (6,)]
    assert read_lines(tmp_path / "commands.jsonl") == [{"confirmed": 5}]
    assert rig.status()["supervisor"] == {"threshold": 5}


@pytest.mark.parametrize("age", [0, 90 * 86_400])
def test_a_quiet_stream_moves_no_further_than_a_waiting_event_needs(make_rig, age):
    rig = make_rig("""
        CREATE STREAM Cover (ts TIMESTAMP) TIME ts LATENESS 5 SECONDS;
        CREATE STREAM Voltage (ts TIMESTAMP, v BIGINT) TIME ts;
        CREATE STREAM Low AS SELECT v FROM Voltage WHERE v < 207;
        CREATE STREAM Suspected AS SELECT b.v FROM SEQUENCE (Cover c, Voltage b) WITHIN 2 MINUTES;""")
    rig.send("Cover", {"ts": at(-age)})
    rig.go_to(3)
    rig.crash()
    rig.start().go_to(30)
    assert rig.send("Voltage", {"ts": at(1 - age), "v": 190}).accepted == 1
    rig.go_to(45)
    assert rig.results("Suspected") == [(190,)]


def test_a_result_that_a_webhook_refuses_is_set_aside_and_the_next_leaves(make_rig, tmp_path, monkeypatch):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["v"])
            self.send_response(422 if received[-1] < 0 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, args=(0.01,), daemon=True).start()
        rig = make_rig(COPY, outputs=[route("Copy", f"http://127.0.0.1:{hook.server_port}/sesame")])
        rig.send("S", *({"ts": at(0), "v": v} for v in (1, -2, 3)))
        wait_until(lambda: received == [1, -2, 3])
        [refused] = read_lines(tmp_path / "state" / "refused.jsonl")
        assert refused["result"] == {"v": -2} and "422" in refused["cause"] and "sesame" not in str(refused)
        monkeypatch.setattr(refusals, "LARGEST_FILE", 1)
        rig.send("S", {"ts": at(0), "v": -4})
        wait_until(lambda: rig.server.health == "degraded")
        assert rig.status()["outputs"][-1].items() >= {"refused": 1, "waiting": 1}.items()
        hook.shutdown()
