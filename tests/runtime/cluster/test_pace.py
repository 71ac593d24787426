"""A live deployment whose driver does not wait for the workers."""

import random

import pytest

from gridcep.model.errors import RequirementError
from gridcep.model.events import times
from gridcep.model.state import decode, encode
from gridcep.runtime.cluster import share
from gridcep.runtime.cluster.live.server import Adaptation
from gridcep.runtime.cluster.strata import strata_of
from tests.runtime.cluster.rig import SPECULATORS, TRADE, events_of, live_reference, play, trades
from tests.runtime.cluster.test_cluster_engine import PLACES, STEPS, engine_for

NEVER = """CREATE STREAM Never AS SELECT a.ts FROM SEQUENCE (Trade a, Trade b WHERE side = 'swap')
    PARTITION BY customer WITHIN 1 DAY QOS memory <= 60 EVENTS;"""


@pytest.fixture
def short_slices(monkeypatch):
    """A worker takes one step in each, so that work is left wherever it is interrupted."""
    monkeypatch.setattr(share, "_LONGEST_SLICE", 1)


def give(engine, number, stream="Trade"):
    batch = events_of(engine.plan, stream, STEPS[number], number * len(STEPS[number]))
    engine.push(stream, batch)
    engine.advance(stream, int(times(batch)[-1]) + 1)


@PLACES
@pytest.mark.parametrize("seed", range(6))
def test_checkpoints_deaths_and_new_drivers_in_the_midst_of_work_change_no_result(
    short_slices, topology, seed
):
    chance, delivered = random.Random(seed), []
    engine, fleet, results = engine_for(SPECULATORS, topology, seed=seed)
    engine.run()
    left_in_checkpoints = 0
    for number in range(len(STEPS)):
        give(engine, number)
        for _ in range(chance.choice([1, 5, 25]) if number else 0):
            engine.run_for(0)
        if number % 3 == 0:
            saved = encode(engine.snapshot())
            left_in_checkpoints += engine.waiting("Trade")
        if number == 6:
            delivered.append(results)
            engine, fleet, results = engine_for(SPECULATORS, topology, seed=seed)
            engine.restore(decode(saved))
        if number in (3, 8):
            fleet.doom[fleet.calls + chance.randint(1, 8)] = chance.choice(sorted(engine.coordinator.reports))
    while engine.run_for(0):
        pass
    assert left_in_checkpoints
    assert engine.recoveries == 1
    assert delivered[0] + results == live_reference(SPECULATORS, STEPS)


def test_a_result_that_a_checkpoint_finds_on_its_way_is_delivered_by_the_next_driver():
    sql = f"{TRADE} CREATE STREAM Copy AS SELECT ts, customer FROM Trade;"
    engine, fleet, before = engine_for(sql)
    engine.run()
    give(engine, 0)
    fleet.slow = {"worker-1"}
    engine.run_for(0)
    fleet.slow = set()
    engine.coordinator.settle()
    successor, _, after = engine_for(sql)
    successor.restore(decode(encode(engine.snapshot())))
    successor.run()
    assert (before, after) == ({}, live_reference(sql, STEPS[:1]))


def test_a_node_that_does_not_answer_holds_up_only_the_queries_that_need_it():
    sql = f"{SPECULATORS} CREATE STREAM Urgent AS SELECT ts, customer FROM Trade QOS priority = 1;"
    engine, fleet, results = engine_for(sql)
    engine.run()
    fleet.slow = {"worker-2", "worker-3"}
    for number in range(len(STEPS)):
        give(engine, number)
        assert all(engine.run_for(0) for _ in range(20))
    wanted = live_reference(sql, STEPS)
    assert results == {key: count for key, count in wanted.items() if key[0] == "Urgent"}
    assert engine.waiting("Trade") > 0
    fleet.slow = set()
    engine.run()
    assert (results, engine.waiting("Trade")) == (wanted, 0)


def test_a_worker_takes_in_all_that_has_arrived_and_then_serves_the_most_urgent(short_slices):
    sql = f"""{TRADE} {TRADE.replace("Trade", "Alert")} CREATE STREAM Routine AS SELECT ts FROM Trade;
        CREATE STREAM Urgent AS SELECT ts FROM Alert QOS priority = 1;"""
    engine, fleet, results = engine_for(sql, workers=1)
    engine.run()
    fleet.slow = {"worker-1"}
    for number, stream in enumerate(["Trade"] * 5 + ["Alert"]):
        give(engine, number, stream)
        engine.run_for(0)
    fleet.slow, fleet.in_turn = set(), True
    while not results:
        engine.run_for(0)
    assert {query for query, _ in results} == {"Urgent"}


@pytest.mark.parametrize("paced", [False, True])
def test_a_query_that_cannot_keep_its_bound_stalls_no_other(paced):
    engine, _, results = engine_for(SPECULATORS + NEVER)
    complaints = set()
    for number in range(len(STEPS)):
        give(engine, number)
        try:
            while engine.run_for(0) if paced else engine.run():
                pass
        except RequirementError as error:
            complaints.add(str(error).partition(" needs more than its memory")[0].split()[-1])
    assert complaints == {"Never"}
    assert results == live_reference(SPECULATORS, STEPS)


def test_the_events_that_a_stalled_query_has_not_had_wait_until_its_bound_is_raised():
    flips = NEVER.replace("'swap'", "'sell'").replace("60 EVENTS", "12 EVENTS")
    roomy = TRADE + flips.replace("12 EVENTS", "5000 EVENTS")
    engine, _, before = engine_for(TRADE + flips)
    for number in range(len(STEPS)):
        give(engine, number)
    with pytest.raises(RequirementError):
        engine.run()
    successor, _, after = engine_for(TRADE + flips)
    successor.restore(decode(encode(engine.snapshot())))
    assert successor.replan(engine_for(roomy)[0].plan).kept == ("Never",)
    successor.run()
    assert before + after == live_reference(roomy, STEPS) != before


def workers_by_stratum(engine):
    strata, found = strata_of(engine.plan), {}
    for unit in engine.status()["units"].values():
        if unit["stage"] in strata:
            found.setdefault(strata[unit["stage"]], set()).add(unit["worker"])
    return found


def test_a_stratum_that_turns_out_to_have_the_work_gets_the_workers_and_keeps_its_state():
    engine, _, results = engine_for(SPECULATORS, workers=5)
    play(engine, STEPS[:6])
    assert [len(workers) for workers in workers_by_stratum(engine).values()] == [3, 1]

    def busy():
        units = engine.status()["units"]
        matchers = [name for name in units if "Customer.situation" in name]
        return dict.fromkeys(units, 1.0) | dict.fromkeys(matchers, 60 / len(matchers))

    assert engine.resize(busy())
    first, second = workers_by_stratum(engine).values()
    assert (len(first), len(second), first & second) == (1, 3, set())
    assert not engine.resize(busy())
    play(engine, STEPS[6:], first=6)
    assert results == live_reference(SPECULATORS, STEPS)


def test_a_server_sizes_the_strata_from_what_it_measures_once_the_sample_is_large_enough(monkeypatch):
    engine, _, _ = engine_for(SPECULATORS, workers=5)
    play(engine, [trades(600)])
    measured = {name: unit["busy_seconds"] for name, unit in engine.status()["units"].items()}
    asked = []
    monkeypatch.setattr(engine, "resize", asked.append)
    Adaptation(engine, sample=2 * sum(measured.values())).look(now=100.0)
    assert not asked
    Adaptation(engine, sample=sum(measured.values()) / 2).look(now=100.0)
    assert asked == [measured]


@pytest.mark.parametrize("seed", range(3))
def test_results_of_one_position_from_several_replicas_are_told_apart_after_a_death(short_slices, seed):
    sql = f"""{TRADE} CREATE STREAM Counted AS WITH Pair AS (
        SELECT a.customer, b.ts FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY security WITHIN 5 MINUTES)
        SELECT customer, count(*) AS n FROM TABLE(TUMBLE(TABLE Pair, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
        GROUP BY customer, window_start, window_end;"""
    buys = [{**row, "side": "buy"} for row in STEPS[0]]
    steps = [[*buys[:-1], {**buys[-1], "side": "sell"}], STEPS[1]]
    engine, fleet, results = engine_for(sql, seed=seed)
    play(engine, steps[:1])
    engine.snapshot()
    give(engine, 1)
    while not results:
        engine.run_for(0)
    fleet.kill("worker-2")
    engine.look_after_workers()
    engine.run()
    assert (engine.recoveries, results) == (1, live_reference(sql, steps))


def test_a_worker_that_returns_after_its_units_have_left_it_can_be_given_work_again():
    engine, fleet, results = engine_for(SPECULATORS)
    play(engine, STEPS[:4])
    fleet.kill("worker-4")
    engine.look_after_workers()
    layout = engine.coordinator.layout
    engine.move(layout.moved({u.name: "worker-2" for u in layout.deployment.units if u.node == "worker-4"}))
    fleet.revive("worker-4")
    engine.look_after_workers()
    assert engine.resize(dict.fromkeys(engine.status()["units"], 1.0))
    assert "worker-4" in {unit["worker"] for unit in engine.status()["units"].values()}
    play(engine, STEPS[4:], first=4)
    assert results == live_reference(SPECULATORS, STEPS)
