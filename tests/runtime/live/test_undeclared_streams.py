"""A query that goes from `run` to `serve` without a CREATE STREAM."""

import json
import random
import subprocess
import time
from dataclasses import replace

import pytest

from gridcep.model.errors import ProgramError
from gridcep.runtime.live.assumptions import declaration
from gridcep.runtime.live.rules import Rules, undeclared
from tests.runtime.live.rig import Rig, at, route
from tests.services import GRIDCEP, read_lines, wait_until

TAMPER = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS opened, B.ts AS seen
  PATTERN (A X*? B) WITHIN INTERVAL '2' MINUTE
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage')"""
AVERAGE = """SELECT meter, window_start, avg(voltage) AS volts
FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '15' MINUTE))
GROUP BY meter, window_start, window_end"""
LOW = "SELECT * FROM events WHERE voltage < 207"
RISE = """SELECT * FROM events MATCH_RECOGNIZE (
  ORDER BY n MEASURES B.v AS v PATTERN (A B) DEFINE B AS B.v > A.v)"""


@pytest.fixture
def bare(tmp_path):
    made = []

    def make(sql, **settings):
        made.append(rig := Rig(tmp_path, sql, **settings))
        return rig.start(rules=replace(rig.settings.rules, may_infer=True))

    yield make
    for rig in made:
        rig.crash()


@pytest.mark.parametrize(
    ("sql", "event", "columns"),
    [
        (TAMPER, {"ts": at(0), "meter": 7, "x": 1}, "(ts TIMESTAMP, meter BIGINT, kind TEXT) TIME ts"),
        (AVERAGE, {"TS": 1767225600, "meter": "007"}, "(TS TIMESTAMP, meter TEXT, voltage DOUBLE) TIME TS"),
        (LOW, {"voltage": "230", "on": True, "and": None}, '(voltage DOUBLE, on BOOLEAN, "and" TEXT)'),
        (LOW, {"voltage": 230, "id": 2**60}, "(voltage DOUBLE, id BIGINT)"),
        (
            LOW,
            {"voltage": 1, "at": {"x": 1, "y": [2]}},
            "(voltage DOUBLE, at ROW(x DOUBLE, y ARRAY(DOUBLE)))",
        ),
        (RISE, {"n": 1, "v": "9"}, "(n BIGINT, v DOUBLE) TIME n"),
        (RISE, {"n": at(0), "v": None}, "(n TIMESTAMP, v DOUBLE) TIME n"),
        ("SELECT * FROM events", {"a": 1}, "(a DOUBLE)"),
        (
            "SELECT * FROM events MATCH_RECOGNIZE (MEASURES max(A.kwh) AS most PATTERN (A{3}))",
            {"a": 1},
            "(kwh DOUBLE)",
        ),
        (
            "CREATE CONTEXT Each PARTITION BY meter; SELECT sum(v) FROM events DURING Each",
            {"v": 1},
            "(v DOUBLE, ts TIMESTAMP, meter TEXT) TIME ts",
        ),
        ("SELECT * FROM events WHERE contains(note, 'x')", {"note": "y"}, "(note TEXT)"),
        (
            "SELECT * FROM events WHERE detection_time() < due + 1 MONTH",
            {"ts": at(0), "due": at(0)},
            "(ts TIMESTAMP, due TIMESTAMP) TIME ts",
        ),
        ("SELECT x > y AS up FROM (SELECT a AS x, b AS y FROM events)", {"a": "9"}, "(a DOUBLE, b DOUBLE)"),
        (
            "SELECT a FROM events WHERE b = 1 AND c AND d > 'm'",
            {"a": ""},
            "(a TEXT, b DOUBLE, c BOOLEAN, d TEXT)",
        ),
        ("SELECT a + b AS c FROM events WHERE d IN (1, 2)", {"a": "1"}, "(a DOUBLE, d DOUBLE, b DOUBLE)"),
        (
            "SELECT b.v FROM SEQUENCE (events a, events b) PARTITION BY k WITHIN 1 MINUTE",
            {"seen": at(0), "v": 1, "k": "a"},
            "(seen TIMESTAMP, v DOUBLE, k TEXT) TIME seen",
        ),
    ],
)
def test_the_declaration_that_is_assumed_gives_the_same_plan(sql, event, columns):
    rules = Rules("q.sql", sql, may_infer=True)
    assert rules.awaited(rules.compile())
    plan = replace(rules, samples={"events": json.dumps(event)}).compile()
    assert (assumed := declaration(undeclared(plan))) == f"CREATE STREAM events {columns};"
    assert Rules("q.sql", assumed + sql).compile().queries[0].stage.id == plan.queries[0].stage.id


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT * FORM events", "^app.sql:1:"),
        ("SELECT avrg(v) FROM events", "no function"),
        ("SELECT w FROM (SELECT v FROM events)", 'no column "w"'),
        ("SELECT * FROM a JOIN b ON a.k = b.k WITHIN 1 MINUTE", "to be declared"),
    ],
)
def test_mistakes_are_refused_at_the_start(bare, sql, message):
    with pytest.raises(ProgramError, match=message):
        bare(sql)


def test_an_output_of_another_name_is_told_the_right_one(bare, tmp_path):
    with pytest.raises(ProgramError, match='is called "result"'):
        bare(LOW, outputs=[route("events", tmp_path / "low.jsonl")])


def test_bad_first_messages_are_rejected_and_settle_nothing(bare, tmp_path):
    rig = bare(LOW + " OR voltage IS NULL", outputs=[route("result", tmp_path / "low.csv")])
    assert rig.send("events", b"{oops", b"3", {}, {"hello": 1}, {"voltage": "high"}).rejected == 5
    rig.stop()
    rig.start().send("events", b"{oops", {"meter": "a", "voltage": 230})
    rig.crash()
    rig.start().send("events", {"voltage": 199.5, "extra": 1, "meter": "b"})
    rig.stop()
    rig.start().send("events", {"voltage": 99})
    assert rig.results("result") == [("b", 199.5), (None, 99)] and len(rig.set_aside) == 6
    assert (tmp_path / "low.csv").read_text().splitlines()[:2] == ["meter,voltage", "b,199.5"]


def test_a_crash_between_the_first_event_and_its_step_loses_nothing(bare, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text('{"meter": "a", "voltage": 200}\n')
    rig = bare(LOW, inputs=[route("events", tmp_path / "in.jsonl")])
    monkeypatch.setattr(rig.server.pipeline, "admit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wait_until(rig.server.step, 5)
    rig.crash()
    rig.start()
    wait_until(lambda: rig.server.step() or rig.results("result"))
    assert rig.results("result") == [("a", 200)]


def test_numbers_sent_as_text_compare_as_numbers_and_pinning_keeps_state(bare):
    rig = bare(RISE)
    rig.send("events", {"n": 1, "v": "9"}, {"n": 2, "v": "10"}, {"n": 3, "v": "20"}, {"n": 4, "v": "3"})
    rig.send("events", {"n": 5, "v": 4})
    pinned = declaration(undeclared(rig.server.pipeline.plan)) + RISE
    rig.crash()
    rig.start(pinned).send("events", {"n": 6, "v": 0})
    assert rig.results("result") == [(10,), (4,)]
    with pytest.raises(ProgramError, match="to be declared"):
        rig.remove("events")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("sql", [TAMPER, AVERAGE, LOW], ids=["tamper", "average", "low"])
def test_under_mqtt_and_kills_it_answers_as_run_does(tmp_path, serve, mosquitto, sql):
    chance = random.Random(3)
    events = [
        {
            "ts": at(20 * n),
            "meter": f"m{chance.randrange(3)}",
            "kind": chance.choice(["cover_open", "bad_voltage", "reading"]),
            "voltage": chance.choice([190.5, 230.25]) if n else 230,
        }
        for n in range(300)
    ]
    (tmp_path / "q.sql").write_text(sql)
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    run = ["run", "q.sql", "--input", "events=events.jsonl", "--output", "result=run.jsonl"]
    subprocess.run([*GRIDCEP, *run], cwd=tmp_path, check=True, capture_output=True)
    routes = ("--input", f"events={mosquitto.url('events')}", "--output", "result=out.jsonl")
    server = serve("q.sql", *routes, "--state", "state", "--idle", "inf")
    for part in ([b"{oops"], events[:100], events[100:200]):
        server.start()
        mosquitto.publish("events", part)
        time.sleep(chance.uniform(0, 0.05))
        server.kill()
    server.start()
    mosquitto.publish("events", [*events[200:], {"ts": at(86_400)}])
    expected = read_lines(tmp_path / "run.jsonl")
    wait_until(lambda: len(read_lines(tmp_path / "out.jsonl")) >= len(expected))
    server.stop()
    assert expected and sorted(read_lines(tmp_path / "out.jsonl"), key=str) == sorted(expected, key=str)
    assert "CREATE STREAM events (ts TIMESTAMP, meter TEXT" in server.log and " 1 rejected" in server.log
