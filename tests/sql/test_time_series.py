"""Groups that rise with time, further windows, FILL, and the aggregates of time series."""

import os
import random
from datetime import UTC, datetime
from itertools import pairwise

import pytest

import gridcep
from gridcep.operators import fill
from gridcep.plan.explain import explain
from gridcep.plan.warnings import live_warnings
from tests.sql import duck
from tests.sql.programs import at, plan, readings, refusal, rows

SEEDS = int(os.environ.get("SEEDS", 8))
METERS = "CREATE STREAM m (ts TIMESTAMP, meter TEXT, v DOUBLE);"
# The clocks in Berlin go back on the second day.
AUTUMN = datetime(2026, 10, 23, 22, tzinfo=UTC)
HOURS = (
    "(SELECT k, window_start AS h, sum(v) AS v FROM TUMBLE(TABLE e, DESCRIPTOR(ts), 1 HOUR) GROUP BY k, h)"
)
DUCK_HOURS = "(SELECT k, time_bucket(INTERVAL 1 HOUR, ts) AS h, sum(v) AS v FROM e GROUP BY k, h)"


@pytest.mark.parametrize("timezone", ["UTC", "Europe/Berlin"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT date_trunc('minute', ts) AS t, k, sum(v) FROM e GROUP BY t, k",
        "SELECT ts, count(*) FROM e GROUP BY ts",
        "SELECT date_trunc('day', ts - INTERVAL '4' HOUR) AS d, k, max(n) FROM e GROUP BY d, k",
        "SELECT date_trunc('week', h) AS w, k, max(v) FROM {hours} GROUP BY w, k",
        "SELECT DISTINCT k, ts FROM e",
        "SELECT d, min(n) FROM (SELECT CAST(ts + INTERVAL '1' DAY AS DATE) AS d, n FROM e) GROUP BY d",
        "SELECT time_bucket(INTERVAL '7' MINUTE, ts, TIMESTAMP '2026-01-01 00:03:00') AS t, count(*) "
        "FROM e GROUP BY t",
        "SELECT d, s - lag(s) OVER (ORDER BY d) FROM (SELECT CAST(ts AS DATE) AS d, sum(n) AS s FROM e "
        "GROUP BY d)",
        "SELECT date_trunc('minute', a.ts) AS t, count(*) FROM e a JOIN e b "
        "ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '3' HOUR GROUP BY t",
    ],
)
def test_groups_that_rise_with_time_stream(sql, timezone):
    chance = random.Random(sql)
    ours = sql.format(hours=HOURS)
    theirs = sql.format(hours=DUCK_HOURS).replace("TIMESTAMP '", "TIMESTAMPTZ '")
    assert duck.check(
        ours, chance, theirs, streams=True, timezone=timezone, e=duck.events(chance, 40, 3000, AUTUMN)
    )
    assert live_warnings(plan(duck.declared("e") + ours, timezone=timezone), ["result"]) == []


BUCKET = "time_bucket(INTERVAL 10 SECOND, {})"
STEPS = "(SELECT INTERVAL 1 SECOND * x AS step FROM unnest({}) t(x))"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            "SELECT k, TUMBLE_END(ts, 10 SECONDS), count(*) FROM e GROUP BY TUMBLE(ts, 10 SECONDS), k",
            f"SELECT k, {BUCKET.format('ts')} + INTERVAL 10 SECOND, count(*) FROM e GROUP BY ALL",
        ),
        (
            "SELECT HOP_START(ts, 10 SECONDS, 20 SECONDS), sum(n) FROM e GROUP BY HOP(ts, 10 SECONDS, 20 "
            "SECONDS)",
            f"SELECT {BUCKET.format('ts')} - step, sum(n) FROM e, {STEPS.format([0, 10])} GROUP BY ALL",
        ),
        (
            "SELECT k, SESSION_START(e.ts, 5 SECONDS), count(*) FROM e GROUP BY k, SESSION(e.ts, 5 SECONDS)",
            "SELECT k, min(ts), count(*) FROM (SELECT *, count_if(gap) OVER (PARTITION BY k ORDER BY ts) "
            "AS run FROM "
            "(SELECT *, coalesce(ts - lag(ts) OVER (PARTITION BY k ORDER BY ts) >= INTERVAL 5 SECOND, "
            "true) AS gap FROM e)) "
            "GROUP BY k, run",
        ),
        (
            "SELECT k, window_start, window_end, sum(n) FROM CUMULATE(TABLE e, DESCRIPTOR(ts), 4 "
            "SECONDS, 10 SECONDS) "
            "GROUP BY k, window_start, window_end",
            f"SELECT k, {BUCKET.format('ts')} AS b, b + step, sum(n) FROM e, {STEPS.format([4, 8, 10])} "
            "WHERE ts < b + step GROUP BY ALL",
        ),
        (
            "SELECT window_start, count(*) FROM HOP((SELECT a.ts FROM e a JOIN e b ON a.k = b.k WITHIN 5 "
            "SECONDS), "
            "DESCRIPTOR(ts), 10 SECONDS, 20 SECONDS) GROUP BY window_start",
            f"SELECT {BUCKET.format('a.ts')} - step, count(*) FROM e a, e b, {STEPS.format([0, 10])} "
            "WHERE a.k = b.k AND abs(epoch(a.ts) - epoch(b.ts)) < 5 GROUP BY ALL",
        ),
        (
            "SELECT window_start, count(*) FROM TUMBLE((SELECT b.ts FROM e a JOIN e b ON a.k = b.k "
            "WITHIN 5 SECONDS), "
            "DESCRIPTOR(ts), 10 SECONDS) GROUP BY window_start, window_end",
            f"SELECT {BUCKET.format('b.ts')}, count(*) FROM e a, e b "
            "WHERE a.k = b.k AND abs(epoch(a.ts) - epoch(b.ts)) < 5 GROUP BY ALL",
        ),
    ],
)
def test_windows(ours, theirs):
    chance = random.Random(ours)
    assert duck.check(ours, chance, theirs, streams=True, e=duck.events(chance))


def test_cumulate_follows_a_day_of_25_hours():
    sql = "SELECT count(*) FROM CUMULATE(TABLE m, DESCRIPTOR(ts), 1 HOUR, 1 DAY) GROUP BY window_end"
    event = [{"ts": datetime(2026, 10, 24, 22, tzinfo=UTC)}]
    assert len(rows(sql, m=event, timezone="Europe/Berlin")) == 25


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 4)))
@pytest.mark.parametrize(
    "ours",
    [
        "covar_samp(v, n), covar_pop(v, id), corr(v, id), regr_slope(v, id), regr_intercept(v, id), "
        "regr_r2(v, id)",
        "percentile_cont(0.3) WITHIN GROUP (ORDER BY v DESC), arg_max(s, id), arg_min(n, id)",
        "array_agg(s ORDER BY n DESC NULLS FIRST, id), string_agg(s, '/' ORDER BY id) FILTER (WHERE n > 0)",
        "array_agg(DISTINCT n ORDER BY n), first(id ORDER BY v, id), last(id ORDER BY s DESC, id), sum(n "
        "ORDER BY v)",
    ],
)
def test_aggregates(ours, seed):
    chance = random.Random(seed)
    duck.check(f"SELECT k, {ours} FROM e GROUP BY k", chance, e=duck.events(chance, 60))


def by_the_book(points):
    values, steps = [v for _, v in points], list(pairwise(points))
    average = values[0]
    for value in values:
        average += 0.3 * (value - average)
    area, span = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in steps), points[-1][0] - points[0][0]
    rises = [b - a if b >= a else b + 100 - a if b + 100 - a < 50 else b for a, b in pairwise(values)]
    held = sum((b[0] - a[0]) * a[1] for a, b in steps)
    return sum(rises), area, held, area / span if span else values[-1], average


@pytest.mark.parametrize("seed", range(SEEDS))
def test_aggregates_that_step_from_row_to_row(seed):
    chance = random.Random(seed)
    times = sorted(chance.choices(range(40), k=25))
    points = [(time, chance.choice([None, *[float(chance.randrange(100))] * 5])) for time in times]
    calls = [
        "counter_increase(v, 100)",
        "integral(v, ts)",
        "integral(v, ts, 'step')",
        "time_weighted_avg(v, ts)",
        "ema(v, 0.3)",
    ]
    table = readings(*((time, "a", value) for time, value in points))

    def expected(own):
        known = [point for point in own if point[1] is not None]
        return by_the_book(known) if known else (None,) * 5

    duck.assert_same(rows(f"SELECT {', '.join(calls)} FROM m", m=table), [expected(points)], "grouped")
    sliding = ", ".join(f"{call} OVER (ORDER BY ts ROWS 4 PRECEDING)" for call in calls)
    frames = [expected(points[max(0, n - 4) : n + 1]) for n in range(25)]
    duck.assert_same(rows(f"SELECT {sliding} FROM m", m=table), frames, "sliding")
    measures = ", ".join(f"{call} AS c{n}" for n, call in enumerate(calls))
    matched = rows(f"SELECT * FROM m MATCH_RECOGNIZE (ORDER BY ts MEASURES {measures} PATTERN (A+))", m=table)
    duck.assert_same(matched, [expected(points)], "matched")


FILLS = {
    "NULL": "s",
    "7": "CASE WHEN c IS NULL THEN 7 ELSE s END",
    "PREVIOUS": "(last_value(r IGNORE NULLS) OVER back).s",
    "LINEAR": "CASE WHEN c IS NOT NULL THEN s ELSE (last_value(r IGNORE NULLS) OVER back).s + "
    "((first_value(r IGNORE NULLS) OVER ahead).s - (last_value(r IGNORE NULLS) OVER back).s) * "
    "(epoch(b) - (last_value(r IGNORE NULLS) OVER back).t) / "
    "((first_value(r IGNORE NULLS) OVER ahead).t - (last_value(r IGNORE NULLS) OVER back).t) END",
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_fill(seed):
    chance, method = random.Random(seed), list(FILLS)[seed % 4]
    ours = f"SELECT k, time_bucket(4 SECONDS, ts) AS b, count(*), sum(v) FROM e GROUP BY k, b FILL ({method})"
    theirs = f"""WITH sums AS (SELECT k, time_bucket(INTERVAL 4 SECOND, ts) AS b, count(*) AS c, sum(v) AS
        s FROM e GROUP BY ALL),
        grid AS (SELECT k, unnest(generate_series(min(b), (SELECT max(b) FROM sums), INTERVAL 4 SECOND)) AS
        b FROM sums GROUP BY k),
        known AS (SELECT grid.*, c, s, CASE WHEN c IS NOT NULL THEN {{'s': s, 't': epoch(sums.b)}} END AS r
          FROM grid LEFT JOIN sums ON grid.k IS NOT DISTINCT FROM sums.k AND grid.b = sums.b)
        SELECT k, b, coalesce(c, 0), {FILLS[method]} FROM known WINDOW back AS (PARTITION BY k ORDER BY b),
          ahead AS (PARTITION BY k ORDER BY b ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)"""
    table = duck.events(chance, duck.some(chance))
    expected = duck.check(ours, chance, theirs, live=False, e=table)
    duck.assert_same(duck.from_engine(ours, chance, passing=0, e=table)[0], expected, ours)


COUNTS = """CREATE STREAM c AS SELECT meter, window_start, count(*) AS n FROM TUMBLE(TABLE m,
        DESCRIPTOR(ts), 1 MINUTE)
    GROUP BY meter, window_start, window_end FILL (NULL);"""


def test_an_alarm_on_a_count_clears_in_an_empty_window():
    engine = gridcep.Engine(METERS + COUNTS + "SELECT * FROM ALARM (c) PARTITION BY meter RAISE WHEN n >= 3")
    found = []
    engine.subscribe("result", lambda table: found.extend(table["state"].to_pylist()))
    engine.push("m", readings(*((n, "a", 1.0) for n in range(3))))
    engine.advance(at(130))
    assert found == ["raised", "cleared"]
    engine.push("m", readings(*((420 + n, "a", 1.0) for n in range(3))))
    engine.advance(at(481))
    assert found == ["raised", "cleared", "raised"]


@pytest.mark.parametrize("method", ["PREVIOUS", "LINEAR"])
def test_a_key_is_given_up_after_too_many_empty_windows(method, monkeypatch):
    monkeypatch.setattr(fill, "MOST_FILLED", 3)
    sql = METERS + f"SELECT time_bucket(1 SECOND, ts) AS t, max(v) FROM m GROUP BY meter, t FILL ({method})"
    found = rows(sql, m=readings((0, "a", 1.0), (10**8, "a", 2.0)))
    value = 1.0 if method == "PREVIOUS" else None
    assert found == [(0, 1.0), (1, value), (2, value), (3, value), (10**8, 2.0)]


def test_zones_and_times_of_day():
    sql = """SELECT hour(ts AT TIME ZONE 'Asia/Tokyo'), CAST(ts AS TIME) = TIME '01:00:30',
        date_bin(1 DAY, ts, DATE '2025-01-01') = DATE '2026-01-01' FROM m"""
    assert rows(sql, m=readings((30, "a", 1.0)), timezone="Europe/Berlin") == [(9, True, True)]


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("SELECT v FROM m ORDER BY v DESC LIMIT 10", "QUALIFY row_number()"),
        ("SELECT meter, sum(v) FROM m GROUP BY meter", "time_bucket"),
        ("SELECT rank() OVER (ORDER BY v) FROM m", "PARTITION BY"),
        ("SELECT a.v FROM m a JOIN m b ON a.meter = b.meter", "b.ts <= a.ts"),
        ("SELECT v FROM m WHERE v > (SELECT avg(v) FROM m)", "time_bucket"),
    ],
)
def test_a_rule_that_never_answers_is_named(sql, advice):
    said = live_warnings(plan(METERS + sql), ["result"])[0]
    with pytest.warns(UserWarning, match="gives no result"):
        gridcep.Engine(METERS + sql)
    assert explain(plan(METERS + sql))["warnings"][0]["message"] == said
    assert said.startswith("result gives no result while its input is live") and advice in said


def test_sunday_is_not_day_zero():
    (said,) = live_warnings(plan(METERS + "SELECT v FROM m WHERE EXTRACT(DOW FROM ts) IN (0, 6)"), ["result"])
    assert "never 0" in said


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT sum(v) FROM m GROUP BY meter FILL (0)", "FILL needs"),
        ("SELECT sum(v) FROM m GROUP BY time_bucket(1 HOUR, ts) FILL (NEXT)", "FILL (LINEAR)"),
        ("SELECT * FROM CUMULATE(TABLE m, DESCRIPTOR(ts), 1 HOUR, 1 DAY)", "GROUP BY window_end"),
        ("SELECT TUMBLE_END(ts, 2 HOURS) FROM m GROUP BY TUMBLE(ts, 1 HOUR)", "the window of GROUP BY"),
        ("SELECT ema(v, 2) FROM m", "up to 1"),
        ("SELECT integral(v, v) FROM m", "integral(value, time)"),
        ("SELECT ts AT TIME ZONE 'Mars/Base' FROM m", "Mars/Base"),
        ("SELECT TIME '25:00' FROM m", "no such time of day"),
    ],
)
def test_refusals(sql, said):
    assert said in refusal(METERS + sql)[0]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_windows_that_share_their_rows_answer_as_the_others_do(seed, monkeypatch):
    chance = random.Random(seed)
    slide, size = sorted(chance.sample([1, 2, 3, 7, 12], 2))
    sql = f"""SELECT k, window_start, window_end, median(v), sum(v), count(*), first(s), last(n), max(s),
        count(DISTINCT n)
        FROM HOP(TABLE e, DESCRIPTOR(ts), {slide} SECONDS, {size} SECONDS, 500 ms) GROUP BY k,
        window_start, window_end"""
    table = duck.events(chance, duck.some(chance))
    expected = duck.from_files(sql, e=table)
    monkeypatch.setattr("gridcep.plan.sliding._MOST_COPIES", 1)
    monkeypatch.setattr("gridcep.operators.sliding._ROWS_AT_ONCE", 8)
    assert "sliding" in [stage.kind for stage in plan(duck.declared("e") + sql).stages]
    assert duck.from_files(sql, e=table) == expected
    found, early = duck.from_engine(sql, chance, e=table)
    duck.assert_same(found, expected, sql)
    assert early == len(found)


def test_a_median_over_a_day_that_slides_by_a_second_keeps_only_its_rows():
    sql = "SELECT median(v) AS v FROM HOP(TABLE m, DESCRIPTOR(ts), 1 SECOND, 24 HOURS) GROUP BY window_start"
    engine, found = gridcep.Engine(METERS + sql), []
    engine.subscribe("result", lambda table: found.extend(table["v"].to_pylist()))
    engine.push("m", readings(*((n, "a", float(n)) for n in range(3000))))
    engine.advance(at(3000))
    assert found == [n / 2 for n in range(3000)]
    assert len(engine.snapshot()) < 3000 * 200
