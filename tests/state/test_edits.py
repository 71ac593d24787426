"""After a harmless edit the results are those of an engine that had the new rules from the start."""

import re

import pytest

import gridcep
from gridcep.model.state import decode, encode
from tests.events import Harnessed, at, plan_of
from tests.state import rig
from tests.state.rig import PLAIN, SQL, drop_pass, later_results, salt_ids, snapshot_of, steady_results


def renamed(sql, **names):
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), sql)


def edited(sql, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in sql
        sql = sql.replace(old, new)
    return sql


def reordered(sql):
    return ";".join(reversed(sql.split(";")[:-1])) + ";"


HARMLESS = {
    "variables": lambda sql: renamed(sql, Lo="Hi", Hi="Lo", Back="Again", cov="z", dip="a"),
    "columns": lambda sql: renamed(
        sql, site="zz", volts="aa", mean="levels", levels="mean", began="t", seen="s", noticed="a", due="d"
    ),
    "select items": lambda sql: edited(
        sql,
        *("place AS site, voltage AS volts", "voltage AS volts, place AS site"),
        *(
            "avg(volts) AS mean, count(DISTINCT volts) AS levels",
            "count(DISTINCT volts) AS levels, avg(volts) AS mean",
        ),
        *("min(mean) AS lowest, sum(levels) AS total", "sum(levels) AS total, min(mean) AS lowest"),
        *("Lo.ts AS began, count(Hi.volts) AS steps", "count(Hi.volts) AS steps, Lo.ts AS began"),
        *("cov.meter AS opened, dip.voltage AS seen", "dip.voltage AS seen, cov.meter AS opened"),
        *("count(*) AS readings, min(voltage) AS deepest", "min(voltage) AS deepest, count(*) AS readings"),
        *("zone, voltage AS noticed", "voltage AS noticed, zone"),
    ),
    "projections and filters": lambda sql: edited(
        sql,
        *("site, began, steps, top", "site, top * 2 AS twice"),
        *("PREV(volts))", "PREV(volts)) WHERE steps < 3"),
        *("raised_at, lowest, total", "total + 1 AS more"),
        *("cov.meter AS opened, dip.voltage AS seen", "upper(cov.meter) AS opened"),
        *("count(*) AS readings, min", "min"),
        *("Opened GROUP BY place", "Opened GROUP BY place HAVING min(voltage) < 200"),
    ),
    "qos": lambda sql: edited(sql, "priority = 3", "priority = 1 AND latency <= 1000000 ms"),
    "no qos": lambda sql: edited(sql, " QOS priority = 3", ""),
    "declarations": reordered,
    "queries": lambda sql: renamed(
        sql, Level="Raw", Rise="Climb", Minutely="Means", Opened="Ajar", Notice="N"
    ),
    "a column more": lambda sql: edited(sql, "voltage AS volts", "voltage AS volts, 1 AS one"),
}


def but_reasons(results):
    """Evidence that was gathered before an edit has the names of that time."""
    return {name: len(rows) if name == "Reasons" else rows for name, rows in results.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sql", [PLAIN, SQL], ids=["plain", "evidence"])
@pytest.mark.parametrize("edit", HARMLESS)
def test_a_harmless_edit_keeps_state(sql, edit):
    after = HARMLESS[edit](sql)
    engine = gridcep.Engine(after, snapshot=snapshot_of(sql))
    expected = steady_results(after)
    assert all(expected.values()) and engine.status()["reset"] == []
    assert but_reasons(later_results(engine)) == but_reasons(expected)


def test_every_query_with_state_would_show_its_loss():
    expected, cold = steady_results(PLAIN), gridcep.Engine(PLAIN, tables={"Places": rig.PLACES})
    assert [name for name, rows in later_results(cold).items() if rows == expected[name]] == ["Level"]


@pytest.mark.parametrize(
    ("old", "new", "reset"),
    [
        ("Lo AS volts < 200", "Lo AS volts < 201", ["Rise"]),
        ("(Lo Hi+ Back)", "(Hi Lo+ Back)", ["Rise"]),
        ("INTERVAL '1' MINUTE))", "INTERVAL '2' MINUTE))", ["Minutely", "Sagging"]),
        ("avg(volts)", "max(volts)", ["Minutely", "Sagging"]),
        ("raised_at, lowest", "raised_at, mean, lowest", ["Sagging"]),
        ("dip.voltage < 200", "dip.voltage < 210", ["Suspected"]),
        ("(Cover cov, Voltage dip)", "(Voltage dip, Cover cov)", ["Suspected"]),
        ("voltage AS volts", "voltage + 1 AS volts", ["Rise", "Minutely", "Sagging"]),
        ("FOR 40 SECONDS", "FOR 41 SECONDS", ["WhileOpen"]),
        ("FOR 30 SECONDS", "FOR 31 SECONDS", ["Silent"]),
        (" THROTTLE 45 SECONDS PER zone", "", ["Notice"]),
    ],
)
def test_a_change_of_meaning_resets_and_says_so(old, new, reset):
    saved = snapshot_of(PLAIN)
    with pytest.warns(UserWarning, match=f"start afresh: {', '.join(reset)}\\."):
        engine = gridcep.Engine(edited(PLAIN, old, new), snapshot=saved)
    assert engine.status()["reset"] == reset
    expected, results = steady_results(edited(PLAIN, old, new)), later_results(engine)
    assert all(results[name] == rows for name, rows in expected.items() if name not in reset)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("without", ["push_filters", "fuse_selects", "drop_identities"])
def test_state_outlives_other_ids_and_another_planner(monkeypatch, without):
    saved, expected, before = snapshot_of(SQL), steady_results(SQL), plan_of(SQL)
    ids = {stage.id for stage in before.stages}
    salt_ids(monkeypatch)
    drop_pass(monkeypatch, without)
    assert ids.isdisjoint(stage.id for stage in plan_of(SQL).stages)
    assert later_results(gridcep.Engine(SQL, snapshot=saved)) == expected


def test_a_raised_version_resets_that_operator_alone(monkeypatch):
    saved = snapshot_of(PLAIN)
    monkeypatch.setattr("gridcep.plan.window.Window.state_version", 2)
    with pytest.warns(UserWarning, match="Minutely, Sagging"):
        results = later_results(gridcep.Engine(PLAIN, snapshot=saved))
    # An alarm that was raised before the snapshot is still there to be cleared.
    assert any(re.search(r"'cleared'.*2026, 1, 1, 0, [01], 59", row) for row in results["Sagging"])


PAIRS = """
CREATE STREAM E (ts TIMESTAMP, v BIGINT) TIME ts;
CREATE STREAM One AS SELECT a.v AS x, b.v AS y FROM SEQUENCE (E a, E b) WITHIN 1 HOUR;
CREATE STREAM Two AS SELECT a.v AS x, b.v AS y FROM SEQUENCE (E a, E b) WITHIN 1 HOUR;
"""


def test_queries_that_shared_an_operator_both_keep_its_state():
    run = Harnessed(PAIRS)
    run.push("E", [{"ts": at(1), "v": 1}])
    head, _, tail = PAIRS.partition("Two")
    assert run.runtime.replan(plan_of(f"{head}Two{renamed(tail, a='c')}")).kept == ("One", "Two")
    run.push("E", [{"ts": at(2), "v": 2}])
    run.runtime.finish()
    assert run.results == {"One": [{"x": 1, "y": 2}], "Two": [{"x": 1, "y": 2}]}


def test_a_context_stays_open_when_its_streams_change_places():
    streams = [f"CREATE STREAM {name} (ts TIMESTAMP) TIME ts;" for name in ("Opens", "Closes", "E")]
    rules = "CREATE CONTEXT c OPENED BY Opens UNTIL Closes; CREATE STREAM Q AS SELECT ts FROM E DURING c"
    run = Harnessed("".join(streams) + rules)
    run.push("Opens", [{"ts": at(1)}])
    run.push("Closes", [{"ts": at(3)}])
    assert run.runtime.replan(plan_of("".join(reversed(streams)) + rules)).kept == ("Q",)
    run.push("E", [{"ts": at(2)}, {"ts": at(4)}])
    run.runtime.finish()
    assert run.results == {"Q": [{"ts": at(2)}]}


@pytest.mark.parametrize(
    ("items", "reset", "results"),
    [("v AS w", (), [{"w": 1}, {"w": 2}]), ("v + 1 AS w", ("Q",), None)],
)
def test_results_that_wait_are_renamed_or_their_loss_is_reported(items, reset, results):
    sql = "CREATE STREAM E (ts TIMESTAMP, v BIGINT) TIME ts; CREATE STREAM Q AS SELECT {} FROM E"
    before, after = Harnessed(sql.format("v")), Harnessed(sql.format(items))
    before.runtime.pause("Q")
    before.push("E", [{"ts": at(1), "v": 1}, {"ts": at(2), "v": 2}])
    before.runtime.run()
    assert after.runtime.restore(decode(encode(before.runtime.snapshot()))).reset == reset
    after.runtime.run()
    assert after.results.get("Q") == results
