import random

import pyarrow as pa
import pytest

import gridcep
from gridcep.compute.evaluate import evaluate
from gridcep.model.events import EVIDENCE, PRODUCER
from gridcep.model.qos import Qos
from gridcep.model.types import BIGINT, DOUBLE, TEXT, TIMESTAMP
from gridcep.plan import rewrites
from gridcep.sql import tables
from gridcep.sql.compile import parse, parse_qos
from tests.sql.programs import METERS, kinds, plan, readings, rows

EVENTS = pa.schema({"seen": TIMESTAMP, "Read At": TIMESTAMP, "id": BIGINT, "kind": TEXT, "v": DOUBLE})
TAMPER = """SELECT * FROM e MATCH_RECOGNIZE (PARTITION BY id ORDER BY seen MEASURES A.seen AS opened
    PATTERN (A X*? B) WITHIN 2 MINUTES DEFINE A AS kind = 'open', B AS kind = 'bad')"""
PAIR = "MATCH_RECOGNIZE ({} MEASURES A.v AS x PATTERN (A B) {})"


@pytest.mark.parametrize(
    ("source", "hint", "real", "time"),
    [
        ("e", None, False, None),
        ("e " + PAIR.format("", ""), None, False, None),
        ("e " + PAIR.format("", "WITHIN 1 DAY"), None, True, "seen"),
        ("e " + PAIR.format("ORDER BY ID", ""), "ID", False, "id"),
        ("e " + PAIR.format("ORDER BY id DESC", ""), None, False, None),
        ("e " + PAIR.format("ORDER BY kind", ""), "kind", False, None),
        (
            "(SELECT read_at AS t, v FROM e) " + PAIR.format("ORDER BY t ASC", "WITHIN 1 DAY"),
            "read_at",
            True,
            "Read At",
        ),
        ("TABLE(TUMBLE(TABLE e, DESCRIPTOR(read_at), 1 DAY))", "read_at", True, "Read At"),
    ],
)
def test_the_time_of_an_inferred_input(source, hint, real, time):
    (need,) = parse(f"SELECT * FROM {source}").inputs()
    assert (need.name, need.columns, need.time_column, need.real_time) == ("e", None, hint, real)
    assert plan(f"SELECT * FROM {source}", inferred={"E": EVENTS}).sources[0].time_column == time


def test_a_declared_stream():
    sql = """CREATE STREAM s (a TIMESTAMP(3), b TIMESTAMP, k INT) ID k TIME B PRIORITY 2
        LATENESS 1.5 SECONDS PRODUCER k"""
    (s,) = plan(sql).sources
    assert (s.time_column, s.lateness, s.priority, s.id_column, s.producer_column) == (
        "b",
        1_500_000,
        2,
        "k",
        "k",
    )


def test_strata_follow_dependencies_in_any_order_of_declaration():
    made = plan(
        "CREATE STREAM c AS SELECT v FROM b UNION ALL SELECT v FROM m; CREATE STREAM b AS SELECT v FROM A;"
        + METERS
        + "CREATE STREAM a AS SELECT v FROM m"
    )
    assert [(q.name, q.stratum, q.reads) for q in made.queries] == [
        ("c", 3, ("b", "m")),
        ("b", 2, ("a",)),
        ("a", 1, ("m",)),
    ]


def test_a_built_in_stream_is_planned_only_when_read():
    sql = "SELECT query FROM violations WHERE measured > 2 * bound"
    assert parse(sql).inputs() == []
    assert [source.name for source in plan(sql).sources] == ["Violations"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "latency <= 2 s AND priority = 1 AND memory <= 10000 EVENTS AND bandwidth <= 64 kbps ON "
            "OVERLOAD SHED",
            Qos(2000, 1, 10_000, 64_000, shed=True),
        ),
        ("latency < 5 ms AND latency <= INTERVAL '1' SECOND AND latency > 1 ms", Qos(latency_ms=4.999)),
        (
            "memory < 100 AND memory <> 99 AND bandwidth = 1.5 Mbit/s",
            Qos(memory_events=98, bandwidth_bps=1.5e6),
        ),
        ("priority < 3", Qos(priority=2)),
        ("priority >= 7 AND priority <> 7", Qos(priority=8)),
    ],
)
def test_qos(text, expected):
    assert plan(f"{METERS}SELECT v FROM m QOS {text}").queries[0].qos == expected
    assert plan(f"{METERS}SELECT v FROM m QOS memory <= 1", qos={"RESULT": text}).queries[0].qos == expected


def test_bad_qos_given_apart():
    with pytest.raises(gridcep.Error, match="qos:1:12: Write latency like"):
        parse_qos("latency <= 5 kbps")
    with pytest.raises(gridcep.Error, match="only requirements"):
        parse_qos("priority = 1; SELECT 1")
    with pytest.raises(gridcep.Error, match='no query "other"'):
        plan(f"{METERS}SELECT v FROM m", qos={"other": "priority = 1"})


def test_quality_thresholds_read_the_raw_stream():
    sql = "SELECT id FROM e QUALITY Accuracy < CASE WHEN v < 100 THEN 2 ELSE 5 END AND latency <= 1.5 SECONDS"
    made = plan(sql, inferred={"e": EVENTS})
    batch = pa.record_batch({"v": [50.0, 150.0]})
    terms = [
        (t.metric, t.comparison, evaluate(t.threshold, batch).to_pylist()) for t in made.queries[0].quality
    ]
    assert terms == [("accuracy", "<", [2, 5]), ("latency", "<=", [1500, 1500])]
    assert [column.name for column in made.sources[0].columns] == ["id", "v"]


def test_what_nothing_reads_costs_nothing():
    made = plan(TAMPER, inferred={"e": EVENTS})
    assert [stage.kind for stage in made.stages] == ["source", "select", "match"]
    assert made.stages[1].inputs[0].schema.names == ["seen", "id", "kind", "$time", "$seq"]
    assert kinds(METERS + "SELECT a FROM (SELECT n, v + 1 AS a FROM m WHERE n > 1) WHERE n < 9") == [
        "source",
        "select",
    ]
    both = plan(METERS + "CREATE STREAM o (ts TIMESTAMP); SELECT producer() FROM o")
    assert [PRODUCER in source.schema.names for source in both.sources] == [False, True]


def test_a_users_function_sees_each_row_once_and_no_filtered_one():
    seen = []

    def noted(values):
        seen.extend(values.to_pylist())
        return values

    sql = "SELECT y FROM (SELECT noted(v) AS y FROM t WHERE v > 0) WHERE y < 9"
    data = readings((0, "a", 0), (1, "a", 1), (2, "a", 9))
    assert rows(sql, t=data, functions={"noted": (noted, "BIGINT")}) == [(1,)]
    assert seen == [1, 9]


def test_a_filter_goes_ahead_of_the_pattern():
    ahead = plan(TAMPER, inferred={"e": EVENTS}).stages[1]
    batch = pa.record_batch({"kind": ["open", "reading", "bad"]})
    assert evaluate(ahead.where, batch).to_pylist() == [True, False, True]
    assert plan(TAMPER.replace("A.seen", "count(*)"), inferred={"e": EVENTS}).stages[1].where is None


def test_evidence_for_the_console_is_a_hidden_column():
    assert EVIDENCE in plan(TAMPER, inferred={"e": EVENTS}, evidence=True).queries[0].stage.schema.names


def test_a_querys_ids_do_not_depend_on_other_rules():
    def ids(sql, schema):
        return {stage.id for stage in plan(sql, inferred={"e": schema}).stages}

    other = "CREATE STREAM other AS SELECT v, producer(), evidence() FROM e WHERE v > 1;"
    assert ids(TAMPER, EVENTS) < ids(
        other + TAMPER.lower().replace("'open'", "'open' "), pa.schema([*EVENTS][::-1])
    )


def random_query(chance):
    gap = chance.choice(["X*?", "X*?", "X*", "X+?", "X?", ""])
    step = chance.choice(["B", "B", "(B | C)", "B+", "B $", f"B {chance.choice(['X*?', 'Y*'])} C"])
    measure = chance.choice(
        ["B.v", "B.v", "LAST(v)", "count(*)", "PREV(B.v)", "sum(B.v)", "MATCH_NUMBER()", "FIRST(v, 1)"]
    )
    skip = chance.choice(["PAST LAST ROW", "TO NEXT ROW"])
    pattern = f"{chance.choice(['A', 'A', 'A', '^ A', 'A?'])} {gap} {step}"
    conditions = {
        "A": "v < 2",
        "B": chance.choice(["v = 2", "v > 3 AND v > A.v + 3"]),
        "C": "v = 3",
        "X": "v <> 4",
    }
    defined = [f"{name} AS {test}" for name, test in conditions.items() if name in pattern]
    source = chance.choice(
        ["t", "(SELECT ts, meter, v + 0 AS v, v * v AS w FROM t WHERE v <> 5 OR v IS NULL)"]
    )
    return f"""SELECT meter, began, x FROM {source} MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
        MEASURES A.ts AS began, {measure} AS x, max(B.ts) AS unread AFTER MATCH SKIP {skip}
        PATTERN ({pattern})
        {chance.choice(["", "WITHIN 6 SECONDS"])} DEFINE {", ".join(defined[: chance.choice([2, 3, 4])])})"""


def test_rewrites_leave_the_answer_as_it_is(monkeypatch):
    chance, matched = random.Random(1), 0
    for _ in range(80):
        sql = random_query(chance)
        data = readings(*((n, chance.choice("ab"), chance.choice([None, *range(8)])) for n in range(40)))
        rewritten = sorted(rows(sql, t=data), key=repr)
        with monkeypatch.context() as patch:
            patch.setattr(rewrites, "PASSES", ())
            # The operator applies the same filter itself, unless it is told of none.
            patch.setattr("gridcep.plan.match.Match.prefilter", None)
            assert rewritten == sorted(rows(sql, t=data), key=repr), sql
        matched += bool(rewritten)
    assert matched > 40


def test_stale_or_damaged_parser_tables_are_computed_anew(tmp_path, monkeypatch):
    stored = tmp_path / "tables.json"
    monkeypatch.setattr(tables, "_STORED", stored)
    for text, content in (('start: "A"', "{"), ('start: "B"', None)):
        monkeypatch.setattr(tables, "grammar", lambda text=text: text)
        if content:
            stored.write_text(content)
        assert list(tables.load()["spellings"]) == [text[-2]]
    monkeypatch.delattr(tables, "compute")
    assert list(tables.load()["spellings"]) == ["B"]
