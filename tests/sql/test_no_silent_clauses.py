"""Whatever the grammar takes has its meaning, or is refused."""

import pytest

from tests.sql.programs import METERS, readings, refusal, rows

VALUES = readings((0, "a", 0.0), (1, "b", 1.0), (2, "b", 2.0), (3, "b", 2.0), (4, "b", None), (5, "c", 9.0))
B = "(SELECT * FROM r WHERE meter = 'b')"
# Each place that takes an aggregate, over the values 1, 2, 2 and NULL.
PLACES = [
    f"SELECT {{}} FROM {B} b",
    f"SELECT {{}} FROM TUMBLE(TABLE {B}, DESCRIPTOR(ts), 1 HOUR) b GROUP BY window_start",
    f"SELECT {{}} FROM SESSION(TABLE {B}, DESCRIPTOR(ts), 1 HOUR) b GROUP BY window_start",
    f"CREATE CONTEXT c OPENED BY r FOR 1 HOUR; SELECT {{}} FROM {B} b DURING c",
    "SELECT {} FROM SEQUENCE (r a WHERE meter = 'a', r b+ WHERE meter = 'b', r c WHERE meter = 'c')",
    "SELECT * FROM r MATCH_RECOGNIZE (MEASURES {} AS x PATTERN (b+) DEFINE b AS meter = 'b')",
    "SELECT x FROM ALARM (r b) RAISE WHEN meter = 'b' CLEAR WHEN v IS NULL "
    "MEASURES {} AS x WHERE state = 'cleared'",
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("count(*) FILTER (WHERE b.v > 1)", 2),
        ("count(DISTINCT b.v)", 2),
        ("sum(DISTINCT b.v) FILTER (WHERE b.v > 1)", 2),
        ("avg(DISTINCT b.v)", 1.5),
        ("min(b.v) FILTER (WHERE b.v > 1)", 2),
        ("any_value(b.v) FILTER (WHERE b.v > 1)", 2),
        ("count_if(DISTINCT b.v > 0)", 1),
        ("listagg(DISTINCT b.v, '|') FILTER (WHERE b.v > 0)", "1.0|2.0"),
        ("median(DISTINCT b.v)", 1.5),
        ("var_pop(DISTINCT b.v)", 0.25),
        ("array_agg(DISTINCT b.v)", [1, 2, None]),
    ],
)
def test_filter_and_distinct_wherever_an_aggregate_stands(place, call, value):
    assert rows(place.format(call), r=VALUES) == [(value,)]


@pytest.mark.parametrize("place", PLACES[4:6])
@pytest.mark.parametrize(
    ("condition", "count"), [("b.v > 1", 2), ("b.v IS NULL", 1), ("true", 4), ("false", 0)]
)
def test_counting_the_events_of_a_step_with_a_filter(place, condition, count):
    assert rows(place.format(f"count(b.*) FILTER (WHERE {condition})"), r=VALUES) == [(count,)]


def test_the_filter_of_a_steps_count_may_leave_out_its_name():
    sql = PLACES[4].format("b.meter") + " WHERE count(b.*) FILTER (WHERE v < 2) = 1"
    assert rows(sql, r=VALUES) == [("b",)]


def test_where_comes_after_a_right_join_with_a_situation():
    sql = """SELECT r.v FROM SEQUENCE (r a WHERE meter = 'a', r c WHERE meter = 'c')
        RIGHT JOIN r ON r.ts = c.ts WHERE c.v < 5"""
    assert rows(sql, r=VALUES, until="2027-01-01") == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT count(b.*) FILTER (WHERE a.v > 1) FROM SEQUENCE (m a, m b{2})", "this names a and b"),
        ("CREATE CONTEXT c EVERY DAY; SELECT v FROM m DURING c AS d (x, y)", "keep their names"),
        ("SELECT v FROM m FINAL", "there is no FINAL"),
        ("SELECT v FROM m LIMIT", "Write LIMIT and a whole number"),
        ("SELECT * FROM (SELECT v FROM m) EXCEPT (v)", "a SELECT after EXCEPT"),
        (
            "SELECT count(*) FROM TUMBLE(TABLE m, DESCRIPTOR(ts), 1 HOUR) FILL GROUP BY window_start",
            "Write FILL",
        ),
        ("SELECT v FROM m EMIT CHANGES", "There is no EMIT"),
        ("SELECT v FROM m TABLESAMPLE BERNOULLI (10)", "Every event is read"),
        ("SELECT v FROM m CROSS JOIN LATERAL (SELECT 1)", "cannot read the columns beside it"),
        ("SELECT last(v) IGNORE NULLS FROM m", "OVER"),
        ("SELECT last(v IGNORE NULLS) FROM m", "OVER"),
        ("SELECT v FROM m ORDER BY 'v'", "orders nothing"),
        ("SELECT v ISNULL FROM m", "Write IS NULL"),
        ("SELECT n + 0x1F FROM m", "decimal digits"),
    ],
)
def test_what_has_no_meaning_is_refused(query, message):
    assert message in refusal(METERS + query)[0]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT v FROM r AS fill",
        "SELECT final.v FROM r final",
        "SELECT v FROM (SELECT v FROM r) final",
        "SELECT v FROM r window",
        "SELECT (v)AS isnull FROM r",
        "SELECT v/* as it is */AS/* named */notnull FROM r",
    ],
)
def test_such_words_are_still_names(query):
    assert rows(query + " LIMIT 1", r=VALUES) == [(0,)]
