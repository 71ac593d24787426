import json
from datetime import date, timedelta

import pyarrow as pa
import pytest

import gridcep
from gridcep.compat.ids import released_ids
from tests.sql.programs import METERS, kinds, plan, readings, rows

DATA = readings((0, "a", 1), (4, "b", 10), (6, "a", 2), (11, "a", 3), (30, "a", 4))
TUMBLE = "TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '10' SECOND))"
HOP = "TABLE(HOP(TABLE t, DESCRIPTOR(ts), 5 SECONDS, 10 SECONDS))"
SESSION = "TABLE(SESSION(TABLE t PARTITION BY meter, DESCRIPTOR(ts), 6 SECONDS))"
COUNTED = "TABLE(TUMBLE(TABLE t PARTITION BY meter, DESCRIPTOR(ts), 3 EVENTS))"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2 * 3 - -v", 8),
        ("7 / 2", 3),
        ("'.'", "."),
        ("1_000 + .5e1", 1005.0),
        ("-9223372036854775808", -(2**63)),
        ("'it''s' || ' ' || meter", "it's a"),
        ("v BETWEEN 1 AND 2 AND v NOT BETWEEN 2 AND 3", True),
        ("v NOT IN (2, NULL)", None),
        ("NOT v = 2 OR FALSE", True),
        ("'5%' LIKE '_!%' ESCAPE '!' AND meter NOT LIKE 'b%'", True),
        ("(NULL = v) IS NOT TRUE", True),
        ("v IS NOT DISTINCT FROM NULL", False),
        ("CASE v WHEN 2 THEN 'two' WHEN 1 THEN 'one' END", "one"),
        ("CASE WHEN v > 5 THEN 1 END", None),
        ("CAST(v / 3.0 AS DECIMAL(5, 2))", 0.33),
        ("TRY_CAST(meter AS DOUBLE PRECISION)", None),
        ("ARRAY[5, v][2]", 1),
        ("EXTRACT(YEAR FROM ts)", 2026),
        (
            "TRIM(LEADING 'x' FROM 'xxax') || TRIM('x' FROM 'xbx') || TRIM(BOTH FROM ' c ') || trim(' d')",
            "axbcd",
        ),
        ("SUBSTRING('voltage' FROM 2 FOR 3)", "olt"),
        ("POSITION('t' IN 'volt')", 4),
        ("ts + INTERVAL '2' MINUTE - 30 SECONDS + INTERVAL '500 ms'", 90.5),
        ("INTERVAL '1' MONTH + ts", 31 * 86400),
        ("ts - TIMESTAMP '2025-12-31 23:00:00'", timedelta(hours=1)),
        ("DATE '2026-03-01'", date(2026, 3, 1)),
        ("FLOOR(ts + 90 MINUTES TO HOUR)", 3600),
        ("TIMESTAMPDIFF(MINUTE, ts, ts + 1.5 HOURS)", 90),
        ("v IN (SELECT 1) AND EXISTS (SELECT 'x') AND (SELECT TRUE)", True),
    ],
)
def test_expression(expression, expected):
    assert rows(f"SELECT {expression} FROM t WHERE v = 1", t=DATA) == [(expected,)]


def test_a_day_added_follows_the_zone():
    sql = "SELECT TIMESTAMP '2026-03-28 12:00:00' + 1 DAY - TIMESTAMP '2026-03-28 12:00:00' FROM t LIMIT 1"
    assert rows(sql, t=DATA, timezone="Europe/Paris") == [(timedelta(hours=23),)]


WORDS = (
    "value match partition last first date time timestamp count end start day key table order group limit "
    "offset left on all one pattern define final running interval position cast array row rows id priority "
    "quality stream with within distinct desc measures trim exists permute skip next during sequence case in"
)


@pytest.mark.parametrize("word", WORDS.split())
def test_keywords_serve_as_names(word):
    sql = f"""SELECT {word}.{word} AS {word} FROM t MATCH_RECOGNIZE (
        ORDER BY {word} MEASURES {word}.{word} AS {word} PATTERN ({word}+) DEFINE {word} AS {word} > 1)
        AS {word}"""
    assert gridcep.query(sql, t=pa.table({word: [1, 2, 3]})).to_pydict() == {word: [3]}


def test_names_ignore_case_and_outputs_keep_their_spelling():
    table = pa.table({"Battery State": [1], "from": [2], "x": [3]})
    sql = 'SELECT BATTERY_state, `Battery State`, "from", T.from, x, X, x + 1 FROM t'
    assert gridcep.query(sql, t=table).to_pylist() == [
        {"BATTERY_state": 1, "Battery State": 1, "from": 2, "from_2": 2, "x": 3, "X": 3, "x + 1": 4}
    ]


def test_keys_that_are_constant_or_have_no_values():
    table = pa.table({"m": [None, None], "v": [1.25, 2.0]})
    assert rows("SELECT m, 1, round(avg(v), 1) FROM t GROUP BY m, 2", t=table) == [(None, 1, 1.6)]
    assert rows("SELECT DISTINCT m, 'x' FROM t", t=table) == [(None, "x")]


def test_nested_fields():
    events = [{"ts": "2026-01-01T00:00:00Z", "rx": [{"rssi": -70}], "place": {"Site": {"name": "north"}}}]
    sql = """CREATE STREAM t (ts TIMESTAMP, rx ARRAY<ROW<rssi INT>>, place ROW(Site ROW(name TEXT)));
        SELECT rx[1].rssi, t.place.site.name, rx[2].rssi FROM t"""
    assert rows(sql, t=events) == [(-70, "north", None)]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT v FROM t ORDER BY meter DESC, v DESC LIMIT 2 OFFSET 1", [(4,), (3,)]),
        ("SELECT -v AS v FROM t ORDER BY v FETCH FIRST 1 ROW ONLY", [(-10,)]),
        ("SELECT nullif(v, 3) FROM t ORDER BY 1 NULLS FIRST LIMIT 2", [(None,), (1,)]),
        ("SELECT v FROM t LIMIT 0", []),
        ("SELECT count(*) FROM (SELECT * FROM t UNION ALL SELECT * FROM t)", [(10,)]),
        ("SELECT DISTINCT meter FROM t ORDER BY meter", [("a",), ("b",)]),
        (
            "SELECT meter, sum(v) AS total FROM t GROUP BY 1 HAVING total > 1 ORDER BY count(*)",
            [("b", 10), ("a", 10)],
        ),
        ("SELECT v % 2 AS odd, count(*) FROM t GROUP BY odd ORDER BY 1", [(0, 3), (1, 2)]),
        ("SELECT v % 2 + 1, max(v) FROM t GROUP BY v % 2 ORDER BY 1", [(1, 10), (2, 3)]),
        (
            "SELECT count(DISTINCT meter), count(*) FILTER (WHERE v > 2), first(v), last(v) FROM t",
            [(2, 3, 1, 4)],
        ),
        ("SELECT count(*), sum(v) FROM t WHERE v < 0", [(0, None)]),
        (
            "WITH t (x) AS (SELECT v FROM t), u AS (SELECT x + x AS y FROM t) SELECT y FROM u WHERE y > 8",
            [(20,)],
        ),
        ("SELECT q.b FROM (SELECT meter, v FROM t) q (a, b) WHERE a = 'b'", [(10,)]),
        (
            "SELECT v FROM t WHERE v = 2 UNION ALL SELECT 0.5 FROM t WHERE v < 3 ORDER BY v",
            [(0.5,), (0.5,), (2.0,)],
        ),
        ("SELECT meter FROM t UNION SELECT 'c' FROM t ORDER BY 1 DESC", [("c",), ("b",), ("a",)]),
        (
            "WITH u AS (SELECT * FROM t) SELECT meter FROM (SELECT meter, v FROM u WHERE v = 1 "
            "UNION ALL SELECT meter, 0 FROM u WHERE v = 10) ORDER BY 1",
            [("a",), ("b",)],
        ),
    ],
)
def test_query(sql, expected):
    assert rows(sql, t=DATA) == expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"SELECT window_start, sum(v) FROM {TUMBLE} GROUP BY window_start", [(0, 13), (10, 3), (30, 4)]),
        (f"SELECT window_end, v FROM {TUMBLE} WHERE v > 3", [(10, 10), (40, 4)]),
        (
            "SELECT window_start, count(*) FROM TUMBLE(TABLE t, DESCRIPTOR(ts), 20 SECONDS, 5 SECONDS) "
            "GROUP BY window_start",
            [(-15, 2), (5, 2), (25, 1)],
        ),
        (
            f"SELECT window_start, sum(v) FROM {HOP} WHERE meter = 'a' GROUP BY window_start, window_end",
            [(-5, 1), (0, 3), (5, 5), (10, 3), (25, 4), (30, 4)],
        ),
        (f"SELECT window_start, window_end FROM {HOP} WHERE v = 2", [(0, 10), (5, 15)]),
        (f"SELECT count(*) FROM {HOP}", [(10,)]),
        (
            f"SELECT window_start, sum(v) FROM {HOP} WHERE ts = window_start GROUP BY window_start",
            [(0, 1), (30, 4)],
        ),
        (
            f"SELECT meter, window_start, window_end, sum(v) FROM {SESSION} GROUP "
            "BY meter, window_start, window_end",
            [("a", 0, 6, 1), ("a", 6, 17, 5), ("a", 30, 36, 4), ("b", 4, 10, 10)],
        ),
        (f"SELECT v, window_start, window_end FROM {SESSION} WHERE v IN (2, 3)", [(2, 6, 17), (3, 6, 17)]),
        (
            "SELECT meter, window_end, count(*) FROM TABLE(SESSION(TABLE t, DESCRIPTOR(ts), 6 SECONDS)) "
            "GROUP BY meter, window_end",
            [("a", 17, 3), ("a", 36, 1), ("b", 17, 1)],
        ),
        (
            f"SELECT meter, sum(v) FROM {COUNTED} GROUP BY meter, window_start",
            [("a", 4), ("a", 6), ("b", 10)],
        ),
        (f"SELECT v, window_end FROM {COUNTED} WHERE meter = 'a'", [(1, 11), (2, 11), (3, 11), (4, 30)]),
        (
            "SELECT window_start, sum(v) FROM TABLE(TUMBLE(TABLE (SELECT ts + v * 1 MINUTE AS due, v "
            "FROM t), "
            "DESCRIPTOR(due), 5 MINUTES)) GROUP BY window_start",
            [(0, 10), (600, 10)],
        ),
    ],
)
def test_window(sql, expected):
    assert sorted(rows(sql, t=DATA)) == expected


SUMS = f"""CREATE STREAM t (ts TIMESTAMP, meter TEXT, v BIGINT);
    CREATE STREAM sums AS SELECT window_start AS began, window_time, sum(v) AS v FROM {TUMBLE}
    GROUP BY window_start, window_time;"""


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT * FROM sums MATCH_RECOGNIZE (ORDER BY began MEASURES B.v AS v PATTERN (A B) WITHIN 11 s)",
            [(3,)],
        ),
        *(
            (
                f"SELECT sum(v) FROM TABLE(TUMBLE(TABLE sums, DESCRIPTOR({time}), 20 SECONDS)) GROUP "
                "BY window_end",
                [(16,), (4,)],
            )
            for time in ("began", "window_time")
        ),
        (
            "CREATE STREAM pairs AS SELECT seen AS t2 FROM t MATCH_RECOGNIZE (MEASURES B.ts AS seen "
            "PATTERN (A B));"
            "SELECT * FROM pairs MATCH_RECOGNIZE (ORDER BY t2 MEASURES A.t2 AS x PATTERN (A B) WITHIN 8 "
            "SECONDS)",
            [(4,)],
        ),
        ("SELECT count(*) FROM t GROUP BY date_trunc('day', ts)", [(5,)]),
    ],
)
def test_chains_do_not_wait_for_the_end_of_the_input(sql, expected):
    assert rows(SUMS + sql, t=DATA) == expected
    assert "sort" not in kinds(SUMS + sql)
    assert all(stage.state_bound for stage in plan(SUMS + sql).stages if stage.kind == "window")


@pytest.mark.parametrize(
    ("order", "expected"),
    [("ts DESC", [4, 3, 2, 10, 1]), ("meter DESC, -v", [10, 4, 3, 2, 1]), ("v * 0.5", [1, 2, 3, 4, 10])],
)
def test_rows_are_matched_in_any_order_asked_for(order, expected):
    sql = f"SELECT * FROM t MATCH_RECOGNIZE (ORDER BY {order} MEASURES array_agg(v) AS path PATTERN (A+))"
    assert rows(sql, t=DATA) == [(expected,)]


def test_a_repeated_order_key_is_output_twice():
    sql = (
        "SELECT * FROM t MATCH_RECOGNIZE (ORDER BY v, v DESC MEASURES 7 AS n ALL ROWS PER MATCH PATTERN (^A))"
    )
    assert rows(sql, t=DATA) == [(1, 1, 7, 0, "a")]


def test_constant_subqueries_inside_navigation():
    sql = """SELECT * FROM t MATCH_RECOGNIZE (ORDER BY v MEASURES FINAL LAST(A.v + (SELECT 1000)) AS x,
        array_agg(EXISTS (SELECT 'Y')) AS y, arbitrary(meter) AS z
        PATTERN (^A{2}) DEFINE A AS FIRST(v * 0 IN (SELECT 0)))"""
    assert rows(sql, t=DATA) == [(1002, [True, True], "a")]


EVENTS = """CREATE STREAM t (ts TIMESTAMP, meter TEXT, v BIGINT)
    PRIORITY CASE WHEN v = 2 THEN 0 WHEN v = 3 THEN NULL ELSE 7 END PRODUCER meter;
    CREATE STREAM rise AS SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY meter MEASURES B.v AS v
    PATTERN (A B));"""


def test_event_model_of_a_raw_event():
    sql = """SELECT event_type(), producer(e), detection_time(), production_time(),
        priority() FROM T e WHERE v < 4 ORDER BY v"""
    assert rows(EVENTS + sql, t=DATA) == [("t", "a", 0, 0, 7), ("t", "a", 6, 6, 1), ("t", "a", 11, 11, 5)]


def test_asking_for_a_time_gives_an_inferred_input_one():
    assert rows("SELECT reception_time(), notification_time() FROM t WHERE v = 2", t=DATA) == [(6, 6)]


def test_a_composite_takes_its_most_urgent_operand():
    assert rows(EVENTS + "SELECT event_type(), priority() FROM rise", t=DATA) == [("rise", 1), ("rise", 5)]
    assert rows(EVENTS + f"SELECT priority() FROM {TUMBLE} GROUP BY window_end", t=DATA) == [(1,), (5,), (7,)]


def test_event_model_inside_a_pattern_and_through_a_union():
    sql = """SELECT * FROM (SELECT v FROM t UNION ALL SELECT v FROM rise) MATCH_RECOGNIZE (
        MEASURES detection_time(A) AS ts, priority(A) AS p PATTERN (A) DEFINE A AS event_type() = 'rise')"""
    assert rows(EVENTS + sql, t=DATA) == [(6, 1), (30, 5)]


def test_evidence_names_causes_and_their_causes():
    (text,), _ = rows(EVENTS + "SELECT evidence() FROM rise", t=DATA)
    (rise,) = json.loads(text)
    assert (rise["type"], rise["attributes"]) == ("rise", {"meter": "a", "v": 2})
    assert [(cause["type"], cause["attributes"]["v"]) for cause in rise["causes"]] == [("t", 1), ("t", 2)]
    assert rise["time"].startswith("2026-01-01T00:00:06")


@pytest.mark.parametrize(
    "source", ["t GROUP BY meter", "t MATCH_RECOGNIZE (PARTITION BY meter PATTERN (A+) DEFINE A AS v > 0)"]
)
def test_evidence_of_many_events_is_the_first_and_the_last(source):
    found = dict(rows(f"SELECT meter, evidence() FROM {source}", t=DATA))
    values = {
        meter: [cause["attributes"]["v"] for cause in json.loads(text)] for meter, text in found.items()
    }
    assert values == {"a": [1, 4], "b": [10]}


@pytest.mark.parametrize(
    ("lengths", "zone", "stored_id"),
    [
        ("6 HOURS, 1 DAY", "Europe/Paris", "select-79163f20df794465"),
        ("1 DAY, 2 DAYS, 150 MINUTES", "Europe/Paris", "select-df9aa72b8ccf97f6"),
        ("1 DAY, 3 DAYS", "Asia/Beirut", "select-45c7bfdaff3b2498"),
        ("1 MONTH, 2 MONTHS, INTERVAL '-1' DAY", "UTC", "select-231a9d72650d5566"),
        ("2 DAYS, 1 DAY, 150 MINUTES", "Europe/Paris", "select-8677295183a2119a"),
    ],
)
def test_hops_are_the_same_with_and_without_grouping(lengths, zone, stored_id):
    around_the_change = readings(*((hour * 3600, "a", hour) for hour in range(84 * 24, 91 * 24)))
    sql = f"SELECT v, window_start, window_end FROM TABLE(HOP(TABLE m, DESCRIPTOR(ts), {lengths}))"
    grouped = rows(f"{sql} GROUP BY v, window_start, window_end", m=around_the_change, timezone=zone)
    assert sorted(rows(sql, m=around_the_change, timezone=zone)) == sorted(grouped)
    planned = plan(METERS + sql, timezone=zone)
    assert released_ids(planned)[planned.queries[0].stage.id] == stored_id
