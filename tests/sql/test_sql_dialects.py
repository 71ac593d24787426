"""Queries as people bring them from Trino and Flink."""

from datetime import date

import pytest

import gridcep

EVENTS = [
    {"id": 2, "ts": "2026-01-01T10:00:00Z", "k": "abc"},
    {"id": 1, "ts": "2026-01-01T11:00:00Z", "k": "abc"},
]


def values(sql, events=EVENTS):
    return gridcep.query(sql, e=events).column(0).to_pylist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ARRAY[id, 1] = ARRAY[2.0, 1]", [True, False]),
        ("ARRAY[id, NULL] = ARRAY[2, 1]", [None, False]),
        ("ARRAY[id] <> ARRAY[id, 1]", [True, True]),
        ("ARRAY[id] IN (ARRAY[3], ARRAY[1])", [False, True]),
        ("ARRAY[id] = NULL", [None, None]),
        ("CAST(k AS VARCHAR(2))", ["ab", "ab"]),
    ],
)
def test_expression(expression, expected):
    assert values(f"SELECT {expression} FROM e") == expected


def test_a_definition_compares_the_labels_so_far():
    sql = """SELECT * FROM e MATCH_RECOGNIZE (MEASURES FIRST(CLASSIFIER()) AS label
        PATTERN ((A | B) Z) DEFINE Z AS array_agg(CLASSIFIER()) = ARRAY['B', 'Z'])"""
    assert values(sql) == ["B"]


def test_a_date_that_gives_the_order_stays_a_date():
    days = [{"day": date(2026, 1, 2)}, {"day": date(2026, 1, 1)}]
    sql = "SELECT * FROM e MATCH_RECOGNIZE (ORDER BY day MEASURES B.day AS later PATTERN (A B))"
    assert values(sql, days) == [date(2026, 1, 2)]


def test_match_rowtime_takes_the_time_column():
    sql = "SELECT hour(t) FROM e MATCH_RECOGNIZE (ORDER BY ts MEASURES MATCH_ROWTIME(ts) AS t PATTERN (A B))"
    assert values(sql) == [11]


def test_a_window_takes_a_quoted_parameter():
    window = "TUMBLE(DATA => TABLE e, TIMECOL => DESCRIPTOR(ts), SIZE => 1 DAY, `OFFSET` => 11 HOURS)"
    assert values(f"SELECT count(*) FROM {window} GROUP BY window_start") == [1, 1]


@pytest.mark.parametrize("windowed", ["TABLE e, DESCRIPTOR(ts)", "TABLE Seen, DESCRIPTOR(seen)"])
def test_a_counter_orders_a_pattern_beside_a_window(windowed):
    sql = f"""CREATE STREAM Seen AS SELECT * FROM e MATCH_RECOGNIZE (
        ORDER BY id MEASURES LAST(A.ts) AS seen PATTERN (A));
        SELECT hour(window_start) FROM TUMBLE({windowed}, 1 HOUR) GROUP BY window_start"""
    assert values(sql) == [10, 11]


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("CREATE STREAM e (ts TIMESTAMP NOT NULL)", "no NOT NULL"),
        ("CREATE TABLE e (ts TIMESTAMP, WATERMARK FOR ts AS ts)", "LATENESS"),
        ("app.sql", "pathlib.Path"),
    ],
)
def test_what_is_missing_gets_advice(sql, advice):
    with pytest.raises(gridcep.Error, match=advice):
        values(sql)
