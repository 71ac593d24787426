"""VALUES, recursion and tables made by queries, against DuckDB."""

import random

import pyarrow as pa
import pytest

import gridcep
from tests.sql import duck
from tests.sql.programs import METERS, at, readings, refusal, rows

LIMITS = "(VALUES ('a', 0, 2.5), ('a', 1, 100), ('b', 2, NULL)) AS t(k, low, high)"


@pytest.mark.parametrize(
    ("sql", "streams"),
    [
        (f"SELECT id, low FROM e JOIN {LIMITS} ON e.k = t.k AND v BETWEEN low AND high", True),
        (f"SELECT id, high FROM e LEFT JOIN {LIMITS} USING (k)", True),
        (f"SELECT k, count(id) FROM {LIMITS} LEFT JOIN e USING (k) GROUP BY k", False),
        (f"SELECT id FROM e WHERE n IN (SELECT low FROM {LIMITS})", False),
        (
            "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c WHERE x < 5) SELECT id FROM "
            "e, c WHERE n = x",
            False,
        ),
        (
            "WITH RECURSIVE r AS (SELECT id, n AS up FROM e UNION SELECT r.id, e.n FROM r JOIN e ON e.id "
            "= r.up) SELECT * FROM r",
            False,
        ),
        (
            "WITH RECURSIVE r AS (SELECT id, 0 AS depth FROM e WHERE n IS NULL UNION ALL "
            "SELECT e.id, depth + 1 FROM e, r WHERE e.n = r.id AND depth < 4) SELECT depth, count(*) "
            "FROM r GROUP BY 1",
            False,
        ),
    ],
)
def test_queries(sql, streams):
    chance = random.Random(sql)
    assert duck.check(sql, chance, streams=streams, e=duck.events(chance))


def test_values_need_no_input():
    assert rows("SELECT n * 2, s FROM (VALUES (1, 'a'), (2, NULL)) t(n, s)") == [(2, "a"), (4, None)]


GRID = """CREATE STREAM m (ts TIMESTAMP, meter TEXT, v DOUBLE);
    CREATE TABLE Assets (asset TEXT, parent TEXT);
    CREATE TABLE Above AS WITH RECURSIVE r (asset, ancestor) AS (SELECT asset, parent FROM Assets
      UNION {} SELECT r.asset, p.parent FROM r JOIN Assets p ON p.asset = r.ancestor) SELECT * FROM r;
    CREATE TABLE Sizes AS SELECT ancestor, count(*) AS size FROM Above WHERE asset LIKE 'm%' GROUP BY
        ancestor;
    SELECT ancestor, count(*) * 1.0 / max(size) AS share FROM m JOIN Above a ON a.asset = meter JOIN Sizes
        USING (ancestor)
    GROUP BY ancestor, time_bucket(1 MINUTE, ts)"""


def test_one_rule_rolls_outages_up_the_grid_while_it_runs():
    tables = {
        "Assets": pa.table(
            {"asset": ["m1", "m2", "m3", "m4", "t1", "t2"], "parent": ["t1", "t1", "t2", "t2", "f", "f"]}
        )
    }
    engine, found = gridcep.Engine(GRID.format("ALL"), tables=tables), []
    engine.push("m", readings((0, "m1", 0.0)))
    engine = gridcep.Engine(GRID.format("ALL"), tables=tables, snapshot=engine.snapshot())
    engine.subscribe("result", lambda table: found.extend(tuple(row.values()) for row in table.to_pylist()))
    engine.push("m", readings((1, "m2", 0.0), (2, "m3", 0.0)))
    engine.advance(at(60))
    assert sorted(found) == [("f", 0.75), ("t1", 1.0), ("t2", 0.5)]


def test_a_cycle_ends_or_is_named(monkeypatch):
    monkeypatch.setattr("gridcep.operators.recursion.MOST_ROUNDS", 20)
    given = {"m": readings((0, "m1", 0.0)), "Assets": pa.table({"asset": ["m1", "t"], "parent": ["t", "m1"]})}
    assert len(rows(GRID.format(""), **given)) == 2
    with pytest.raises(gridcep.Error, match="has not ended after 20 rounds"):
        rows(GRID.format("ALL"), **given)


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT * FROM (VALUES (1), (1, 2))", "the first has 1"),
        ("WITH RECURSIVE r AS (SELECT * FROM r) SELECT * FROM r", "Write its first rows"),
        ("WITH RECURSIVE r(x) AS (SELECT 1 UNION SELECT x / 2.0 FROM r) SELECT * FROM r", "CAST it there"),
        ("CREATE TABLE t AS SELECT * FROM m; SELECT * FROM t", "m is not one"),
    ],
)
def test_refusals(sql, said):
    assert said in refusal(METERS + sql)[0]
