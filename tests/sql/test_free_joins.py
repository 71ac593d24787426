"""Joins without WITHIN, and subqueries, against DuckDB."""

import os
import random

import pyarrow as pa
import pytest

import gridcep
from gridcep.operators import join, row_store
from tests.sql import duck
from tests.sql.programs import at, plan, readings, refusal, rows

SEEDS = int(os.environ.get("SEEDS", 16))
SECONDS = "INTERVAL '{}' SECOND"
# Each with whether it limits how long an event waits.
LIMITS = [
    ("TRUE", False),
    ("b.ts <= a.ts", True),
    ("b.ts >= a.ts", False),
    ("b.ts = a.ts", True),
    (f"b.ts < a.ts + {SECONDS.format(4)}", True),
    (f"a.ts - b.ts BETWEEN {SECONDS.format(-3)} AND {SECONDS.format(9)}", True),
    ("date_trunc('minute', a.ts) = date_trunc('minute', b.ts)", True),
    (f"b.ts BETWEEN a.ts AND a.ts + a.n * {SECONDS.format(2)}", True),
]
KEYS = [
    "TRUE",
    "a.k = b.k",
    "a.k = b.k",
    "a.k = b.k AND a.g = b.g",
    "a.k = b.k AND a.v < b.v",
    "a.n = b.g + 1",
]
SUMS = """(SELECT k, window_start AS began, sum(v) AS v
    FROM TUMBLE(TABLE {}, DESCRIPTOR(ts), 10 SECONDS) GROUP BY k, window_start)"""
DUCK_SUMS = "(SELECT k, time_bucket(INTERVAL 10 SECOND, ts) AS began, sum(v) AS v FROM {} GROUP BY ALL)"


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(row_store, "_SLACK_ROWS", 0)
    monkeypatch.setattr(join, "_PAIRS_AT_ONCE", 50)


def streams(chance, names="ab", count=None):
    return {name: duck.events(chance, count or min(25, duck.some(chance))) for name in names}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_joins(seed):
    chance = random.Random(seed)
    (limit, is_limited), keys = chance.choice(LIMITS), chance.choice(KEYS)
    kind = chance.choice(["", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI", ","])
    shown = "a.id" if kind in ("SEMI", "ANTI") else "a.id, b.id, b.s"
    joined = f", b WHERE {keys} AND {limit}" if kind == "," else f"{kind} JOIN b ON {keys} AND {limit}"
    early = True if is_limited and kind not in ("RIGHT", "FULL") else None
    duck.check(f"SELECT {shown} FROM a {joined}", chance, streams=early, **streams(chance))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_subqueries(seed):
    chance = random.Random(seed)
    (limit, is_limited), keys = chance.choice(LIMITS), chance.choice(KEYS)
    inner = f"FROM b WHERE {keys} AND {limit}{chance.choice(['', ' AND b.n > 0', ' AND b.s IS NOT NULL'])}"
    tests = [f"EXISTS (SELECT * {inner})", f"n IN (SELECT n {inner})", f"s NOT IN (SELECT s {inner})"]
    tests += [f"v > (SELECT avg(v) {inner})", f"NOT EXISTS (SELECT 1 {inner})"]
    values = [f"(SELECT count(*) + a.n {inner})", f"(SELECT s {inner} ORDER BY id DESC LIMIT 1)", *tests]
    sql = f"SELECT id, {', '.join(chance.sample(values, 2))} FROM a"
    sql += chance.choice(["", f" WHERE {chance.choice(tests)}"])
    duck.check(sql, chance, streams=is_limited or None, **streams(chance))


@pytest.mark.parametrize(
    ("sql", "early"),
    [
        ("SELECT a.id, s.v FROM a JOIN {b} s ON a.ts = s.began AND a.k = s.k", True),
        (
            "SELECT a.id, s.v FROM a ASOF LEFT JOIN {b} s ON a.k = s.k AND a.ts >= s.began + INTERVAL "
            "'10' SECOND",
            True,
        ),
        ("SELECT a.id, b.id FROM a ASOF JOIN b ON a.k = b.k AND a.n < b.id", False),
        ("SELECT x.began, x.v - y.v FROM {a} x LEFT JOIN {b} y USING (k, began)", True),
        ("SELECT k, began, x.v, y.v FROM {a} x FULL JOIN {b} y USING (k, began)", True),
        ("SELECT a.id, b.id, c.id FROM a JOIN b ON a.ts = b.ts JOIN c ON c.ts = b.ts", True),
        ("SELECT a.id, b.id, c.id FROM a, b, c WHERE a.ts = b.ts AND c.k = a.k AND c.ts <= b.ts", True),
        (
            "SELECT a.id, b.id FROM a JOIN b ON a.k = b.k "
            "WHERE b.ts BETWEEN a.ts AND a.ts + INTERVAL '5' SECOND",
            True,
        ),
        (
            "SELECT k, count(*) FROM a GROUP BY k HAVING count(*) > (SELECT count(*) FROM b WHERE b.k = a.k)",
            False,
        ),
        (
            "SELECT id FROM a WHERE v >= (SELECT max(v) FROM a) "
            "OR k IN (SELECT k FROM b GROUP BY k HAVING count(*) > 6)",
            False,
        ),
        (
            "SELECT id FROM a WHERE k IN (SELECT k FROM b "
            "WHERE n IN (SELECT g FROM c UNION SELECT 3 FROM c))",
            False,
        ),
    ],
)
def test_queries(sql, early):
    chance = random.Random(sql)
    ours, theirs = (sql.format(a=sums.format("a"), b=sums.format("b")) for sums in (SUMS, DUCK_SUMS))
    assert duck.check(ours, chance, theirs, streams=early, **streams(chance, "abc", 25))


def test_both_sides_of_a_join_may_be_windows():
    windows = "TABLE(TUMBLE(TABLE {}, DESCRIPTOR(ts), 10 SECONDS))"
    ours = (
        f"SELECT x.id, y.id FROM {windows.format('a')} x JOIN {windows.format('b')} y USING (k, window_start)"
    )
    theirs = (
        "SELECT a.id, b.id FROM a JOIN b ON a.k = b.k AND epoch(a.ts)::BIGINT / 10 = epoch(b.ts)::BIGINT / 10"
    )
    chance = random.Random(1)
    assert duck.check(ours, chance, theirs, streams=True, **streams(chance, "ab", 25))


def test_the_loss_of_a_transformer():
    sql = """CREATE STREAM t (ts TIMESTAMP, meter TEXT, v DOUBLE);
        CREATE STREAM m (ts TIMESTAMP, meter TEXT, v DOUBLE);
        CREATE STREAM c AS SELECT window_start, sum(v) AS v FROM TUMBLE(TABLE m, DESCRIPTOR(ts), 15 MINUTES)
        GROUP BY window_start;
        SELECT t.v - c.v AS loss FROM t JOIN c ON t.ts = c.window_start"""
    engine, found = gridcep.Engine(sql), []
    engine.subscribe("result", lambda table: found.extend(table["loss"].to_pylist()))
    engine.push("t", readings((0, "t", 4.0)))
    engine.push("m", readings((0, "a", 1.0), (0, "b", 2.0)))
    engine.advance(at(900))
    assert found == [1.0]
    assert all(stage.state_bound for stage in plan(sql).stages)


def test_rows_are_dropped_once_no_event_can_need_them():
    sql = """SELECT id FROM a WHERE EXISTS (
        SELECT 1 FROM b WHERE b.id = a.id AND a.ts - b.ts BETWEEN -5 SECONDS AND 5 SECONDS)"""
    engine, sizes = gridcep.Engine(duck.declared("ab") + sql), []
    for start in (0, 1000, 2000):
        for name in "ab":
            engine.push(name, duck.events(random.Random(1), start=at(start)))
        engine.advance(at(start + 999))
        sizes.append(len(engine.snapshot()))
    assert sizes[2] < sizes[0] + 200


TABLES = """CREATE STREAM m (ts TIMESTAMP, meter TEXT, v DOUBLE);
    CREATE TABLE t (meter TEXT, phase BIGINT, since TIMESTAMP) KEY meter VALID FROM since;
    CREATE TABLE u (meter TEXT, w DOUBLE);"""


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT v, phase FROM m JOIN t FOR SYSTEM_TIME AS OF m.ts AS x ON x.meter = m.meter",
            [(1, 1), (2, 2)],
        ),
        ("SELECT v FROM m WHERE meter IN (SELECT meter FROM t WHERE phase = 1)", [(1,)]),
        ("SELECT v FROM m WHERE meter NOT IN (SELECT meter FROM u WHERE w > 1)", [(3,)]),
        ("SELECT v / (SELECT sum(w) FROM u) FROM m", [(0.125,), (0.25,), (0.375,)]),
        ("SELECT v, w FROM m, u WHERE u.meter = m.meter AND w < 3", [(1, 2), (2, 2), (3, 1)]),
        (
            "SELECT v, n FROM m JOIN (SELECT meter, max(w) AS n FROM u GROUP BY meter) x USING (meter)",
            [(1, 5), (2, 5), (3, 1)],
        ),
        (
            "SELECT m.v, x.v FROM m JOIN m FOR SYSTEM_TIME AS OF m.ts x ON x.meter = m.meter WHERE m.v = 2",
            [(2, 2)],
        ),
    ],
)
def test_tables_hold_up_no_live_event(sql, expected):
    tables = {
        "t": pa.table({"meter": ["a", "a"], "phase": [1, 2], "since": [at(0), at(10)]}),
        "u": pa.table({"meter": ["a", "a", "b"], "w": [2.0, 5.0, 1.0]}),
    }
    events = readings((5, "a", 1.0), (15, "a", 2.0), (16, "b", 3.0))
    assert rows(TABLES + sql, m=events, **tables) == expected
    engine, found = gridcep.Engine(TABLES + sql, tables=tables), []
    engine.push("m", events.slice(0, 0))
    engine = gridcep.Engine(TABLES + sql, tables=tables, snapshot=engine.snapshot())
    engine.subscribe("result", lambda table: found.extend(tuple(row.values()) for row in table.to_pylist()))
    engine.push("m", events)
    engine.advance(at(17))
    assert found == expected


def test_a_scalar_subquery_with_several_rows_is_null():
    sql = "SELECT (SELECT x.v FROM m x WHERE x.meter = m.meter) FROM m"
    assert rows(sql, m=readings((0, "a", 1.0), (1, "a", 2.0), (2, "b", 3.0))) == [(None,), (None,), (3.0,)]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT v FROM m WHERE v IN (SELECT v, v FROM m)", "one column"),
        ("SELECT sum((SELECT max(w) FROM u)) FROM m", "cannot stand here"),
        ("SELECT (SELECT w + max(w) FROM u) FROM m", "inside one too"),
        ("SELECT 1 FROM m JOIN t FOR SYSTEM_TIME AS OF m.ts - 1 HOUR ON TRUE", "own time"),
        ("SELECT 1 FROM m, m x RIGHT JOIN m y ON x.v = y.v", "Write CROSS JOIN"),
    ],
)
def test_refusals(sql, said):
    assert said in refusal(TABLES + sql)[0]
