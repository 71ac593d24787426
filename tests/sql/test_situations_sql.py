import json
import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import gridcep
from gridcep.sql.compile import compile_plan, parse

START = datetime(2026, 1, 1, tzinfo=UTC)
COLUMNS = {"ts": pa.timestamp("us", "UTC"), "k": pa.string(), "v": pa.int64()}
STREAMS = "".join(f"CREATE STREAM {name} (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts;" for name in "ABC")


def at(seconds):
    return START + timedelta(seconds=seconds)


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return (value - START) // timedelta(seconds=1) if isinstance(value, datetime) else value


def rows_of(table):
    return sorted((tuple(map(plain, row.values())) for row in table.to_pylist()), key=repr)


def events_of(text):
    """From `A@1 B@2:key A@3:key=7`. The value is the time unless it is given; the key `-` is NULL."""
    streams = {name: [] for name in "ABC"}
    for word in text.split():
        head, _, value = word[2:].partition("=")
        time, _, key = head.partition(":")
        streams[word[0]].append(
            {"ts": at(int(time)), "k": {"": "k", "-": None}.get(key, key), "v": int(value or time)}
        )
    return {name: pa.Table.from_pylist(rows, pa.schema(COLUMNS)) for name, rows in streams.items()}


def table_of(sql, events, until=None, **options):
    return gridcep.query(STREAMS + sql, until=until and at(until), **events_of(events), **options)


def run(sql, events, until=None, **options):
    return rows_of(table_of(sql, events, until, **options))


def stage_of(sql):
    plan = compile_plan(parse(STREAMS + sql), inferred={})
    return next(stage for stage in plan.stages if stage.kind == "situation")


def test_shared_events():
    assert run("SELECT a.v, b.v AS w FROM SEQUENCE (A a, B b)", "A@1 A@2 B@3") == [(1, 3), (2, 3)]


def test_a_counted_step_re_arms():
    sql = "SELECT array_agg(v) FROM SEQUENCE (A a{2}, B b{2}) WITHIN 10 SECONDS CONSUME"
    assert run(sql, "A@1 A@2 B@3 B@4 A@21 A@22 B@23 B@24") == [([1, 2, 3, 4],), ([21, 22, 23, 24],)]


def test_one_busy_key():
    events = " ".join(f"A@{n}" for n in range(1, 1001)) + " B@1001"
    assert len(run("SELECT a.v FROM SEQUENCE (A a, B b) WITHIN 6 HOURS", events)) == 1000


@pytest.mark.parametrize(
    ("tail", "pairs"),
    [
        ("", [(1, 3), (2, 3)]),
        ("CONSUME", [(1, 3), (2, 4)]),
        ("PICK LATEST", [(2, 3), (2, 4)]),
        ("CONSUME PICK latest", [(1, 4), (2, 3)]),
        ("PICK EVERY", [(1, 3), (1, 4), (2, 3), (2, 4)]),
        ("PICK EVERY CONSUME", [(1, 3), (2, 4)]),
        ("WITHIN 2 SECONDS", [(2, 3)]),
    ],
)
def test_picks_as_the_manual_shows(tail, pairs):
    assert run(f"SELECT a.v, b.v AS w FROM SEQUENCE (A a, B b) {tail}", "A@1 A@2 B@3 B@4") == pairs


CASES = {
    "equal times follow the declarations": ("SELECT a.v FROM SEQUENCE (A a, B b)", "B@5 A@5", [(5,)]),
    "and not the steps": ("SELECT a.v FROM SEQUENCE (B b, A a)", "B@5 A@5", []),
    "the outer WHERE chooses": (
        "SELECT b.v FROM SEQUENCE (A a, B b) WHERE b.v > 2 AND b.v > a.v + 2",
        "A@1 B@2 B@3 B@4 B@5",
        [(4,)],
    ),
    "a bare name is the step's own": (
        "SELECT b.v FROM SEQUENCE (A a, B b WHERE v > a.v + 1)",
        "A@1 B@2 B@3",
        [(3,)],
    ),
    "a key filters every step": (
        "SELECT k FROM SEQUENCE (A, B) PARTITION BY k WHERE k <> 'x'",
        "A@1:x A@2:y B@3:x B@4:y",
        [("y",)],
    ),
    "one event fills one step": ("SELECT x.v, y.v AS w FROM SEQUENCE (A x, A y)", "A@1 A@2", [(1, 2)]),
    "NULL is a key": ("SELECT b.v FROM SEQUENCE (A a, B b) PARTITION BY k", "A@1:- B@2 B@3:-", [(3,)]),
    "but equals nothing": ("SELECT b.v FROM SEQUENCE (A a, B b WHERE b.k = a.k)", "A@1:- B@2:-", []),
    "and so rules nothing out": (
        "SELECT a.v FROM SEQUENCE (A a, NOT B b WHERE b.k = a.k) WITHIN 5 SECONDS",
        "A@1:- A@2:x B@3:- B@4:x",
        [(1,)],
    ),
    "absence first": (
        "SELECT a.v FROM SEQUENCE (NOT B b WHERE b.k = a.k, A a) WITHIN 5 SECONDS",
        "B@1 A@3 A@4:x A@6",
        [(4,), (6,)],
    ),
    "absence between": ("SELECT a.v FROM SEQUENCE (A a, NOT B, C c)", "A@1 B@2 A@3 C@4", [(3,)]),
    "absence last": (
        "SELECT a.v, detection_time() FROM SEQUENCE (A a, NOT B) WITHIN 5 SECONDS",
        "A@1 B@2 A@3 B@8",
        [(3, 8)],
    ),
    "absence that depends on the other step alone": (
        "SELECT a.v FROM SEQUENCE (A a, NOT B b WHERE a.v > 1) WITHIN 5 SECONDS",
        "A@1 A@2 B@3",
        [(1,)],
    ),
    "all of": ("SELECT a.v, b.v AS w FROM ALL OF (A a, B b)", "A@1 B@2 A@3", [(1, 2), (3, 2)]),
    "all of, when an event fits both": (
        "SELECT x.v, y.v AS w FROM ALL OF (A x, A y WHERE v > 10)",
        "A@1=20 A@2=5",
        [(5, 20)],
    ),
    "all of, with an absence on either side": (
        "SELECT a.v FROM ALL OF (A a, NOT B) WITHIN 5 SECONDS",
        "B@0 A@4 A@10 A@20 B@24",
        [(10,)],
    ),
    "any of": ("SELECT v, a.v AS w FROM ANY OF (A a, B b) WHERE v > 1", "A@1 A@2 B@3", [(2, 2), (3, None)]),
    "at least finds the triple after an attempt expires": (
        "SELECT array_agg(v) FROM AT LEAST 3 OF (A) WITHIN 30 SECONDS CONSUME",
        "A@0 A@20 A@35 A@40 A@41",
        [([20, 35, 40],)],
    ),
    "at least, by operand": (
        "SELECT count(a.*), count(*), sum(b.v), FIRST(v) FROM AT LEAST 3 OF (A a, B b) CONSUME",
        "B@1 A@2 B@3",
        [(1, 3, 4, 1)],
    ),
    "distinct values": (
        "SELECT array_agg(k) FROM AT LEAST 2 DISTINCT k OF (A) CONSUME",
        "A@1:x A@2:x A@3:- A@4:y",
        [(["x", "y"],)],
    ),
    "distinct operands": (
        "SELECT a.v, b.v AS w, c.v AS x FROM AT LEAST 2 DISTINCT OF (A a, B b, C c) CONSUME",
        "A@1 A@2 C@3",
        [(1, None, 3)],
    ),
    "a range in the middle": (
        "SELECT FIRST(b.v), LAST(b.v, 1), b.v, avg(b.v) FROM SEQUENCE (A a, B b{2,4}, C c)",
        "A@1 B@2 C@3 B@4 B@6 C@7",
        [(2, 4, 6, 4.0)],
    ),
    "an empty range": ("SELECT count(b.*), b.v FROM SEQUENCE (A a, B b*, C c)", "A@1 C@2", [(0, None)]),
    "asking whether a range is empty": (
        "SELECT a.v FROM SEQUENCE (A a, B b?, C c) WHERE b.v IS NULL",
        "A@1 B@2 A@3 C@4",
        [(3,)],
    ),
    "counting matches in each instance": (
        "CREATE CONTEXT Slot EVERY 10 SECONDS; SELECT count(*) FROM SEQUENCE (A, B) DURING Slot",
        "A@1 A@2 B@3 A@11 B@12",
        [(1,), (2,)],
    ),
    "and in each that events open": (
        "CREATE CONTEXT Shift PARTITION BY k OPENED BY C FOR 10 SECONDS;"
        "SELECT count(*) FROM SEQUENCE (A, B) DURING Shift",
        "C@0 A@1 A@2 B@3 C@20 A@21 B@22",
        [(1,), (2,)],
    ),
    "a range at the end": (
        "SELECT count(b.*), detection_time() FROM SEQUENCE (A a, B b{1,3}) PARTITION BY k WITHIN 10 SECONDS",
        "A@0:x B@1:x B@2:x B@3:x A@4:y B@5:y",
        [(1, 14), (3, 3)],
    ),
    "an aggregate filters finished matches": (
        "SELECT FIRST(v) FROM SEQUENCE (A a{2}) WHERE sum(v) > 4 AND v < 4",
        "A@1 A@2 A@3 A@4",
        [(2,)],
    ),
    "counting matches": ("SELECT count(*) FROM SEQUENCE (A a, B b)", "A@1 A@2 A@3 B@4", [(3,)]),
    "grouping matches": (
        "SELECT k, count(*) FROM AT LEAST 2 OF (A) PARTITION BY k GROUP BY k",
        "A@1 A@2 A@3 A@4",
        [("k", 3)],
    ),
    "a query as a step": (
        "SELECT twice FROM SEQUENCE ((SELECT 2 * v AS twice FROM A) a, B b WHERE v > twice)",
        "A@2 B@3 B@5",
        [(4,)],
    ),
    "a function without an instruction": (
        "SELECT b.k FROM SEQUENCE (A a, B b WHERE b.k LIKE a.k || '%')",
        "A@1:x B@2:yx B@3:xy",
        [("xy",)],
    ),
    "the event model": (
        "SELECT event_type(b), detection_time(a) "
        "FROM SEQUENCE (A a, B b WHERE detection_time() > a.ts + 1 SECOND)",
        "A@1 B@2 B@3",
        [("B", 1)],
    ),
    "windows over matches": (
        "CREATE STREAM M AS SELECT b.ts FROM SEQUENCE (A a, B b);"
        "SELECT count(*) FROM TABLE(TUMBLE(TABLE M, DESCRIPTOR(ts), 10 SECONDS)) GROUP BY window_start",
        "A@1 A@2 B@3 A@4 B@15",
        [(1,), (2,)],
    ),
    "a calendar context": (
        "CREATE CONTEXT Slot PARTITION BY k EVERY 10 SECONDS;"
        "SELECT k, a.v, context_end FROM SEQUENCE (A a, B b) DURING Slot",
        "A@1 B@2 A@8 B@11",
        [("k", 1, 10)],
    ),
    "an instance that closes ends its attempts": (
        "CREATE CONTEXT Shift OPENED BY C WHERE k = 'on' UNTIL C WHERE k = 'off';"
        "SELECT k, a.v, Shift.v AS opened "
        "FROM SEQUENCE (A a, NOT B) DURING Shift PARTITION BY k WITHIN 5 SECONDS",
        "A@0 C@1:on A@2:x A@6:y C@8:off B@9:y",
        [("x", 2, 1)],
    ),
}


@pytest.mark.parametrize(("sql", "events", "expected"), CASES.values(), ids=CASES)
def test_matches(sql, events, expected):
    assert run(sql, events, until=100) == expected


def test_star_names_every_column_once():
    table = table_of("SELECT * FROM SEQUENCE (A a, NOT C, B b) PARTITION BY k", "A@1 B@2")
    assert table.column_names == ["k", "a_ts", "a_v", "b_ts", "b_v"]
    assert table_of("SELECT b.* FROM SEQUENCE (A a, B b)", "A@1 B@2").column_names == ["ts", "k", "v"]


def test_a_calendar_day_starts_in_the_time_zone():
    sql = "CREATE CONTEXT Today EVERY DAY; SELECT a.v FROM SEQUENCE (A a, B b) DURING Today"
    events = f"A@{22 * 3600} B@{23 * 3600 + 1}"
    assert len(run(sql, events)) == 1
    assert run(sql, events, timezone="Europe/Paris") == []


def test_a_match_carries_priority_and_evidence():
    sql = """
        CREATE STREAM A (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts PRIORITY v;
        CREATE STREAM B (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts PRIORITY 4;
        SELECT priority() AS level, evidence() AS why FROM SEQUENCE (A a, B b)"""
    inputs = events_of("A@1=2 A@2=7 B@3")
    rows = gridcep.query(sql, A=inputs["A"], B=inputs["B"]).to_pylist()
    assert [row["level"] for row in rows] == [2, 4]
    assert [(e["type"], e["attributes"]["v"]) for e in json.loads(rows[1]["why"])] == [("A", 7), ("B", 3)]


def test_matches_can_be_looked_up_in_a_table():
    sql = """
        CREATE TABLE Site (k TEXT, town TEXT) KEY k;
        SELECT town, b.v FROM SEQUENCE (A a, B b) PARTITION BY k JOIN Site s ON s.k = a.k
        WHERE town <> 'Ely' AND b.v > 3"""
    sites = [{"k": "x", "town": "Hull"}, {"k": "y", "town": "Ely"}]
    assert run(sql, "A@1:x A@2:y B@3:x B@4:x B@5:y", Site=sites) == [("Hull", 4)]


def test_only_conditions_between_steps_reach_the_stage():
    stage = stage_of(
        "SELECT a.v FROM SEQUENCE (A a, B b, NOT C c WHERE c.k = b.k) WITHIN 1 HOUR "
        "WHERE a.k = b.k AND b.v > 1 AND a.v < b.v"
    )
    assert (len(stage.partition_by), len(stage.conditions), len(stage.measures)) == (1, 1, 1)


@pytest.mark.parametrize("kind", ["INNER", "LEFT", "RIGHT", "FULL"])
@pytest.mark.parametrize("condition", ["ON a.k = b.k AND a.v > 1 AND a.v <> b.v", "USING (k)"])
def test_a_join_agrees_with_nested_loops(kind, condition):
    chance = random.Random(kind + condition)
    left, right = (
        sorted((chance.randint(0, 60), chance.choice("xy-"), chance.randint(1, 4)) for _ in range(30))
        for _ in "AB"
    )

    def meets(a, b):
        return abs(a[0] - b[0]) < 4 and a[1] == b[1] != "-" and ("USING" in condition or 1 < a[2] != b[2])

    expected = [(a[0], b[0], max(a[0], b[0])) for a in left for b in right if meets(a, b)]
    if kind in ("LEFT", "FULL"):
        expected += [(a[0], None, a[0] + 4) for a in left if not any(meets(a, b) for b in right)]
    if kind in ("RIGHT", "FULL"):
        expected += [(None, b[0], b[0] + 4) for b in right if not any(meets(a, b) for a in left)]
    events = " ".join(f"{name}@{t}:{k}={v}" for name, side in (("A", left), ("B", right)) for t, k, v in side)
    sql = (
        f"SELECT a.ts, b.ts AS other, detection_time() FROM A a {kind} JOIN B b {condition} WITHIN 4 SECONDS"
    )
    assert run(sql, events, until=100) == sorted(expected, key=repr)


def test_a_stream_joins_with_itself():
    assert len(run("SELECT x.v FROM A x JOIN A y ON x.k = y.k WITHIN 5 SECONDS", "A@1 A@2")) == 4


def test_missing_heartbeat():
    sql = "SELECT k, detection_time(), ts FROM SILENCE OF A PARTITION BY k FOR 5 SECONDS"
    assert run(sql, "A@0:m1 A@0:m2 A@3:m1", until=30) == [("m1", 8, 3), ("m2", 5, 0)]
    assert run(sql, "A@0:m1 A@0:m2 A@3:m1") == []


@pytest.mark.parametrize(
    ("since", "events", "deadlines"),
    [
        ("SINCE TIMESTAMP '2026-01-01 00:00:00'", "A@5:m1", [25, 20, 20]),
        ("SINCE TIMESTAMP '2026-01-01 00:00:00'", "", [20, 20, 20]),
        ("", "A@2:stranger A@5:m1", [25, 22, 22]),
    ],
)
def test_never_heard_from(since, events, deadlines):
    sql = (
        f"SELECT k, detection_time() FROM SILENCE OF A PARTITION BY k FOR 20 SECONDS EXPECTING Roster {since}"
    )
    names = ["m1", "m2", "m3"]
    roster = [{"k": name} for name in names]
    found = run("CREATE TABLE Roster (k TEXT) KEY k;" + sql, events, until=30, Roster=roster)
    assert found == list(zip(names, deadlines, strict=True))


@pytest.mark.parametrize(("ack", "escalations"), [(None, [(15,)]), (12, [])])
def test_absence_on_a_derived_stream(ack, escalations):
    engine = gridcep.Engine(
        STREAMS
        + """
        CREATE STREAM Outage AS
        SELECT detection_time() AS ts FROM SEQUENCE (A off, NOT B back) WITHIN 5 SECONDS;
        CREATE STREAM Escalate AS
        SELECT detection_time() FROM SEQUENCE (Outage, NOT C ack) WITHIN 10 SECONDS"""
    )
    seen = {"Outage": [], "Escalate": []}
    for name, rows in seen.items():
        engine.subscribe(name, lambda table, rows=rows: rows.extend(rows_of(table)))
    engine.push("A", {"ts": at(0)})
    if ack:
        engine.push("C", {"ts": at(ack)})
    engine.advance(at(100))
    assert seen == {"Outage": [(5,)], "Escalate": escalations}


def test_state_left_behind():
    engine = gridcep.Engine(STREAMS + "SELECT k FROM SEQUENCE (A, NOT B) PARTITION BY k WITHIN 5 SECONDS")
    alerts = []
    engine.subscribe("result", lambda table: alerts.extend(table.to_pylist()))
    empty = len(engine.snapshot())
    engine.push("A", [{"ts": at(0), "k": f"meter-{n}"} for n in range(1000)])
    engine.advance(at(1))
    assert len(engine.snapshot()) > empty + 10_000
    engine.advance(at(10))
    assert len(alerts) == 1000
    # What is left is the time of each device.
    assert len(engine.snapshot()) < empty + 160 * 1000


# The error must point at the text between the bars.
ERRORS = [
    ("SEQUENCE (A a, B b WHERE b.|volts| < 1)", 'b has no column "volts"'),
    ("SEQUENCE (A a, B b) WHERE |z|.v < 1", 'Nothing is named "z"'),
    ("SEQUENCE (A a, B b) WHERE |v| < 1", "Write a.v or b.v"),
    ("SEQUENCE (A a, B b WHERE |b.k < a.ts + a.k|)", "TEXT"),
    ("SEQUENCE (A a, B b) PARTITION BY |place|", "Every operand must have it"),
    ("SEQUENCE (A a, (SELECT ts AS k FROM B) b) PARTITION BY |k|", "TEXT and TIMESTAMP"),
    ("SEQUENCE (A, |A|)", "Two steps are named"),
    ("SEQUENCE (A a, |NOT B b|)", "WITHIN"),
    ("SEQUENCE (A a, |B b+|)", "WITHIN"),
    ("SEQUENCE (|A a*|, B b)", "first step"),
    ("|SEQUENCE| (NOT A) WITHIN 1 HOUR", "SILENCE OF"),
    ("SEQUENCE (A a|{3,2}|, B b)", "not below the least"),
    ("SEQUENCE (A a{|5000|}, B b)", "1,000"),
    ("SEQUENCE (A a|+|, B b) PICK EVERY", "PICK NEXT"),
    ("SEQUENCE (A a, B b) CONSUME |CONSUME|", "twice"),
    ("SEQUENCE (A a, B b WHERE |sum(v)| > 1)", "whole match"),
    ("SEQUENCE (A a{2}, B b) WHERE |sum(a.v + b.v)| > 1", "one step"),
    ("SEQUENCE (A a+, NOT B b WHERE |b.v > a.v|, C c)", "only one step"),
    ("SEQUENCE (NOT A a WHERE |a.v > c.v|, B b, C c) WITHIN 1 HOUR", "later step"),
    ("SEQUENCE (A a, B b) DURING |Nothing|", "not declared"),
    ("AT LEAST 2 OF (A a, |NOT| B b)", "no NOT"),
    ("AT LEAST 2 OF (A a, B b WHERE |b.v > a.v|)", "own operand"),
    ("AT LEAST |0| OF (A a)", "from 1"),
    ("SILENCE OF A PARTITION BY k FOR 1 HOUR EXPECTING |B|", "table"),
]


@pytest.mark.parametrize(("marked", "words"), ERRORS)
def test_an_error_says_where_and_why(marked, words):
    before, spot, after = f"SELECT 1 FROM {marked}".split("|")
    with pytest.raises(gridcep.Error, match=words) as caught:
        compile_plan(parse(f"{STREAMS}\n{before}{spot}{after}"), inferred={})
    assert caught.value.line == 2
    assert len(before) < caught.value.column <= len(before + spot)
