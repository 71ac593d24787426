"""What decides the order of events, and what must not."""

import random

import pytest

from tests.sql.programs import at, plan, readings, rows

AIR, RAW = (f"CREATE STREAM {name} (ts TIMESTAMP, meter TEXT, v DOUBLE)" for name in ("Air", "Raw"))
TABLES = [
    "CREATE TABLE T (meter TEXT)",
    "CREATE TABLE G AS SELECT meter, count(*) AS n FROM T GROUP BY meter",
    "CREATE CONTEXT C PARTITION BY meter",
]
INPUTS = {"Air": readings((0, "m", 10.0), (60, "m", 35.0)), "Raw": readings((60, "m", 0.0))}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a.v FROM SEQUENCE (Air a, (SELECT Raw.* FROM Raw JOIN T USING (meter)) x) PICK LATEST",
        "SELECT a.v FROM SEQUENCE (Air a, (SELECT * FROM Raw SEMI JOIN G USING (meter)) x) "
        "DURING C PICK LATEST",
        "WITH X AS (SELECT Raw.* FROM Raw JOIN T USING (meter)) "
        "SELECT a.v FROM SEQUENCE (Air a, X x) PICK LATEST",
    ],
)
def test_only_streams_decide_between_equal_times(query):
    chance, ids = random.Random(1), set()
    for _ in range(8):
        statements = [AIR, RAW]
        for other in [*TABLES, query]:
            statements.insert(chance.randint(0, len(statements)), other)
        assert rows(";".join(statements), T=[{"meter": "m"}], **INPUTS) == [(35.0,)]
        ids.add(plan(";".join(statements)).query("result").stage.id)
    assert len(ids) == 1


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        (["SELECT a.v FROM SEQUENCE (Air a, Raw x) PICK LATEST"], [(35.0,)]),
        (["CREATE CONTEXT C OPENED BY Air UNTIL Raw", "SELECT v FROM Air DURING C"], [(10.0,)]),
    ],
)
def test_no_other_rule_bears_on_the_ties_of_undeclared_streams(statements, expected):
    other = "CREATE STREAM Other AS SELECT * FROM Raw"
    for program in (statements, [other, *statements], [*statements, other]):
        assert rows(";".join(program), select="result", **INPUTS) == expected


@pytest.mark.parametrize(
    "times",
    [
        ("ts", "2026-01-03T00:00Z", "2026-01-02T00:00Z", "2026-01-01T00:00Z"),
        ("day", "2026-01-03", "2026-01-02", "2026-01-01"),
        ("timestamp", 1767225602, 1767225601, 1767225600),
    ],
)
@pytest.mark.parametrize(
    "query",
    [
        "SELECT {} FROM r GROUP BY meter",
        "WITH w AS (SELECT meter, v FROM r WHERE v > 0) SELECT {} FROM w",
        "CREATE STREAM s AS SELECT meter, v FROM r; SELECT {} FROM s",
    ],
)
def test_aggregates_take_an_undeclared_file_in_order_of_time(tmp_path, times, query):
    path = tmp_path / "newest_first.csv"
    path.write_text(
        "".join(
            f"{t},{rest}\n" for t, rest in zip(times, ["meter,v", "m,130", "m,120", "m,100"], strict=True)
        )
    )
    calls = {
        "last(v) - first(v)": 30,
        "array_agg(v)": [100, 120, 130],
        "max_by(v, meter)": 100,
        "any_value(v)": 100,
    }
    for call, value in calls.items():
        assert rows(query.format(call), r=path) == [(value,)]


@pytest.mark.parametrize("spell", [at, lambda seconds: at(seconds).isoformat()])
def test_a_row_without_a_time_is_kept_and_goes_last(spell):
    data = [{"ts": None, "v": 0}, {"ts": spell(2), "v": 2}, {"ts": spell(1), "v": 1}]
    assert rows("SELECT array_agg(v) FROM r", r=data) == [([1, 2, 0],)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT v FROM r", [(2.0,), (1.0,)]),
        ("SELECT first(v) FROM (SELECT * FROM r ORDER BY meter)", [(2.0,)]),
        ("SELECT * FROM r MATCH_RECOGNIZE (MEASURES FIRST(v) AS x PATTERN (A+))", [(2.0,)]),
    ],
)
def test_other_queries_keep_the_order_of_the_rows(query, expected):
    assert rows(query, r=readings((2, "m", 2.0), (1, "m", 1.0))) == expected
