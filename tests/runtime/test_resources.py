"""Memory bounds, overload and priorities in the embedded runtime."""

from dataclasses import replace
from itertools import count

import pytest

import gridcep
from gridcep.model import state
from gridcep.model.time import to_micros
from tests.events import Harnessed, at

STREAMS = """
CREATE STREAM A (ts TIMESTAMP, k TEXT) TIME ts;
CREATE STREAM B (ts TIMESTAMP, k TEXT) TIME ts;
"""
NUMBERED = """
CREATE STREAM E (ts TIMESTAMP, n BIGINT) TIME ts PRIORITY CASE WHEN n IN (5, 15, 25) THEN 1 ELSE 5 END;
CREATE STREAM Out AS SELECT n FROM E QOS memory <= 10 EVENTS
"""
A_THEN_B = "CREATE STREAM Q AS SELECT a.ts FROM SEQUENCE (A a, B b) PARTITION BY k WITHIN 6 HOURS"
BUSY_KEY = {"A": [{"ts": at(n), "k": "x"} for n in range(1, 1001)], "B": [{"ts": at(1001), "k": "x"}]}


def overload(sql):
    engine = Harnessed(sql, clock=count().__next__, adjust=lambda limits: replace(limits, queue=10))
    engine.runtime.pause("Out")
    for n in range(1, 51):
        engine.push("E", [{"ts": at(n), "n": n}])
        engine.runtime.run()
    return engine


def arrived(engine):
    engine.runtime.pause("Out", paused=False)
    engine.runtime.run()
    assert all(
        unit.counts.peak_memory <= 10 for unit in engine.runtime.node.units.values() if unit.limits.memory
    )
    return [row["n"] for row in engine.results["Out"]]


def test_a_full_unit_makes_its_producer_wait_and_loses_nothing():
    engine = overload(NUMBERED)
    assert engine.runtime.backlog > 0
    assert sorted(arrived(engine)) == list(range(1, 51))
    assert engine.runtime.shed == 0


def test_shedding_keeps_the_urgent_and_counts_the_rest():
    engine = overload(NUMBERED + " ON OVERLOAD SHED")
    numbers = arrived(engine)
    assert len(numbers) == 10
    assert numbers[:3] == [5, 15, 25]
    assert engine.runtime.shed == 40


def test_events_that_wait_for_room_are_in_the_snapshot():
    saved = state.encode(overload(NUMBERED).runtime.snapshot())
    engine = Harnessed(NUMBERED, adjust=lambda limits: replace(limits, queue=10))
    engine.runtime.restore(state.decode(saved))
    assert sorted(arrived(engine)) == list(range(1, 51))


def test_state_that_outgrows_its_limit_stops_the_run_and_names_the_query():
    with pytest.raises(gridcep.Error, match="Q needs more than its memory limit of 100 events") as raised:
        gridcep.query(f"{STREAMS} {A_THEN_B} QOS memory <= 100 EVENTS", **BUSY_KEY)
    assert raised.value.exit_status == 3


def test_a_busy_key_with_room_for_a_hundred_attempts_keeps_the_newest():
    # The limit also counts a place in each of the two input queues.
    engine = Harnessed(f"{STREAMS} {A_THEN_B} QOS memory <= 102 EVENTS ON OVERLOAD SHED")
    engine.runtime.advance("B", to_micros(at(1001)))
    for stream, rows in BUSY_KEY.items():
        engine.push(stream, rows)
        engine.runtime.advance(stream, to_micros(at(1001)))
        engine.runtime.run()
    engine.runtime.finish()
    assert sorted(row["ts"] for row in engine.results["Q"]) == [at(n) for n in range(901, 1001)]
    assert engine.runtime.shed == 900


def test_an_absence_that_shedding_may_have_faked_is_marked_uncertain():
    sql = """CREATE STREAM Q AS SELECT k FROM SEQUENCE (A a, NOT B b) PARTITION BY k WITHIN 5 SECONDS
             QOS memory <= 8 EVENTS ON OVERLOAD SHED"""
    engine = Harnessed(STREAMS + sql)
    engine.push("A", [{"ts": at(0), "k": "x"}])
    # While A is silent the Bs cannot be put in order. They overflow, and x's is the oldest.
    engine.push("B", [{"ts": at(2), "k": "x"}] + [{"ts": at(3), "k": "y"}] * 30)
    engine.runtime.node.stretch()
    engine.runtime.run()
    engine.push("A", [{"ts": at(100), "k": "z"}])
    engine.runtime.finish(to_micros(at(200)))
    assert engine.runtime.shed > 0
    assert engine.results["Q"] == [{"k": "x", "uncertain": True}, {"k": "z", "uncertain": False}]


def test_urgent_work_goes_first_and_routine_work_is_not_starved():
    sql = """CREATE STREAM Routine AS SELECT k FROM A WHERE k <> '' QOS priority = 9;
             CREATE STREAM Urgent AS SELECT k FROM B WHERE k <> '' QOS priority = 1;"""
    engine = Harnessed(STREAMS + sql)
    node = engine.runtime.node
    engine.push("A", [{"ts": at(0), "k": "r"}])
    urgent_before_routine = 0
    while "Routine" not in engine.results and urgent_before_routine < 1000:
        urgent_before_routine += 1
        engine.push("B", [{"ts": at(urgent_before_routine), "k": "u"}])
        node.complete(node.begin())
    assert 10 < len(engine.results["Urgent"]) < 100


def test_a_broken_latency_bound_is_an_event_that_rules_can_read():
    sql = """CREATE STREAM Slow AS SELECT k FROM A QOS latency <= 5 ms;
             CREATE STREAM Page AS SELECT query, dimension, bound, measured FROM Violations;"""
    now = [0]
    engine = Harnessed(STREAMS + sql, clock=lambda: now[0])
    for delay in (4_000, 9_000):
        engine.push("A", [{"ts": at(delay), "k": "x"}])
        now[0] += delay
        engine.runtime.run()
    assert engine.results["Page"] == [
        {"query": "Slow", "dimension": "latency", "bound": 5.0, "measured": 9.0}
    ]
    assert engine.runtime.status()["streams"]["Slow"]["overdue"] == 1


def test_without_a_memory_bound_shedding_keeps_the_queues_to_their_size():
    engine = overload(NUMBERED.replace("memory <= 10 EVENTS", "latency <= 1 s ON OVERLOAD SHED"))
    numbers = arrived(engine)
    assert {5, 15, 25} <= set(numbers)
    assert len(numbers) == 50 - engine.runtime.shed <= 20
