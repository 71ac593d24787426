"""A memory bound stops a run only if state needs the room, and a loss marks every result that it changes."""

import random
from collections import Counter

import pytest

import gridcep
from tests.events import as_multiset, at

STREAMS = """
CREATE STREAM A (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts {0};
CREATE STREAM B (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts {0};
CREATE STREAM Both AS SELECT * FROM A UNION ALL SELECT * FROM B;
CREATE STREAM Q AS
"""
PAIR = "SELECT k, a.ts, b.v FROM SEQUENCE (A a, B b) PARTITION BY k WITHIN 1 SECOND"
SUMS = """SELECT window_start, sum(v) AS total, last(v) AS latest
          FROM TABLE(TUMBLE(TABLE {}, DESCRIPTOR(ts), INTERVAL '1' SECOND))
          GROUP BY window_start, window_end"""
RISE = """SELECT * FROM A MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES S.ts AS ts, count(*) AS n
          PATTERN (S UP+) WITHIN INTERVAL '1' SECOND DEFINE UP AS v > PREV(v))"""


def events(chance, seconds):
    return [{"ts": at(time), "k": chance.choice("xyz"), "v": chance.randrange(7)} for time in sorted(seconds)]


def steady(seed):
    chance = random.Random(seed)
    return {name: events(chance, (chance.randrange(500) / 10 for _ in range(200))) for name in "AB"}


def start(sql):
    engine, results = gridcep.Engine(sql), []
    engine.subscribe("Q", lambda table: results.extend(table.to_pylist()))
    return engine, results


@pytest.mark.parametrize("later", [[], [6]], ids=["at the end", "in the middle"])
@pytest.mark.parametrize("firsts", [[4.5], [5] * 3, [4.5, 5, 7]])
def test_equal_times_on_a_later_input_do_not_fill_a_unit(firsts, later):
    chance = random.Random(0)
    inputs = {"A": events(chance, firsts), "B": events(chance, [5] * 300 + later)}
    sql = STREAMS.format("") + PAIR
    expected = gridcep.query(sql, **inputs)
    assert expected.num_rows
    assert gridcep.query(sql + " QOS memory <= 20 EVENTS", **inputs) == expected


@pytest.mark.parametrize("select", [PAIR, RISE, SUMS.format("A"), SUMS.format("Both")])
@pytest.mark.parametrize("overload", ["", "ON OVERLOAD SHED"])
def test_neither_priorities_nor_a_union_fill_a_unit_in_a_file_run(select, overload):
    sql = STREAMS.format("PRIORITY 1 + v") + select
    expected = gridcep.query(sql, **steady(0))
    bounded = gridcep.query(f"{sql} QOS memory <= 30 EVENTS {overload}", **steady(0))
    assert as_multiset(bounded.select(expected.column_names).to_pylist()) == as_multiset(expected.to_pylist())


def test_a_file_run_gives_windows_in_order_of_time_whatever_their_priority():
    starts = gridcep.query(STREAMS.format("PRIORITY 1 + v") + SUMS.format("A"), **steady(0))["window_start"]
    assert starts == starts.sort()


@pytest.mark.parametrize("select", [PAIR, RISE, SUMS.format("A")])
def test_urgent_events_of_a_large_push_leave_room_for_the_routine_ones(select):
    sql = STREAMS.format("PRIORITY 1 + v") + select
    engine, results = start(sql + " QOS memory <= 64 EVENTS")
    for name, rows in steady(1).items():
        engine.push(name, rows)
    engine.finish()
    assert as_multiset(results) == as_multiset(gridcep.query(sql, **steady(1)).to_pylist())


def test_an_engine_that_may_shed_does_not_hoard_events_for_a_silent_stream():
    engine, _ = start(STREAMS.format("") + PAIR + " QOS memory <= 20 EVENTS ON OVERLOAD SHED")
    engine.push("B", steady(2)["B"])
    assert 180 <= engine.status()["shed"] < 200


@pytest.mark.parametrize("select", [PAIR, PAIR + " CONSUME"])
def test_a_result_that_is_not_marked_uncertain_is_the_lossless_runs(select):
    sql, shed, certain = STREAMS.format("") + select, 0, 0
    for seed in range(4):
        chance = random.Random(seed)
        # A storm, a steady flow through which its errors can travel, a pause, and calm.
        spans = [(2, 3, 80), (0, 9, 70), (20, 24, 20)]
        inputs = {
            name: events(chance, (round(chance.uniform(a, b), 2) for a, b, n in spans for _ in range(n)))
            for name in "AB"
        }
        engine, results = start(sql + " QOS memory <= 24 EVENTS ON OVERLOAD SHED")
        for second in range(24):
            for name, rows in inputs.items():
                engine.push(name, [row for row in rows if at(second) <= row["ts"] < at(second + 1)])
        engine.finish()
        sure = as_multiset(row for row in results if not row.pop("uncertain"))
        assert not Counter(sure) - Counter(as_multiset(gridcep.query(sql, **inputs).to_pylist()))
        shed, certain = shed + engine.status()["shed"], certain + len(sure)
    assert shed
    assert certain
