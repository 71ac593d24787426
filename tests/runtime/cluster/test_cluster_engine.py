import pytest

from gridcep.model.errors import RequirementError
from gridcep.model.state import decode, encode
from gridcep.model.time import FOREVER
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.overload import OverloadDetector
from gridcep.runtime.cluster.live.server import Adaptation
from gridcep.runtime.embedded import Runtime
from tests.runtime.cluster.rig import (
    SPECULATORS,
    TRADE,
    Collected,
    events_of,
    line_of_three,
    live_reference,
    plan_of,
    play,
    site,
    trades,
)

STEPS = [trades(600)[start : start + 50] for start in range(0, 600, 50)]
PLACES = pytest.mark.parametrize("topology", [None, line_of_three(SPECULATORS)], ids=["strata", "net"])


def engine_for(sql, topology=None, **site_options):
    results, (fleet, placer) = Collected(), site(topology, **site_options)
    return ClusterEngine(plan_of(sql), results.deliver, fleet, placer), fleet, results


@PLACES
@pytest.mark.parametrize("seed", range(4))
def test_a_death_in_mid_stream_loses_nothing_and_repeats_nothing(topology, seed):
    engine, fleet, results = engine_for(SPECULATORS, topology, seed=seed)
    play(engine, STEPS[:4])
    engine.snapshot()
    play(engine, STEPS[4:8], first=4)
    fleet.doom[fleet.calls + 1 + seed] = ["a", "b"][seed % 2] if topology else f"worker-{1 + seed}"
    play(engine, STEPS[8:], first=8)
    assert results == live_reference(SPECULATORS, STEPS) != {}
    status = engine.status()
    assert (status["recoveries"], len(status["lost_nodes"])) == (1, 1)
    assert status["streams"]["Speculation"]["events"] == sum(
        count for (query, _), count in results.items() if query == "Speculation"
    )


@PLACES
def test_a_new_driver_goes_on_from_a_snapshot(topology):
    engine, _, before = engine_for(SPECULATORS, topology)
    play(engine, STEPS[:6])
    successor, _, after = engine_for(SPECULATORS, topology, workers=2)
    assert successor.restore(decode(encode(engine.snapshot()))).kept == ("Speculation", "SpeculativeCustomer")
    play(successor, STEPS[6:], first=6)
    assert before + after == live_reference(SPECULATORS, STEPS)


def test_late_results_for_long_enough_move_units_with_their_state():
    sql = SPECULATORS.replace("DAYS CONSUME;", "DAYS CONSUME QOS latency <= 500 ms;")
    engine, _, results = engine_for(sql, line_of_three(sql))
    adaptation, nodes = Adaptation(engine, patience=5), []
    for number, step in enumerate(STEPS):
        play(engine, [step], first=number)
        engine.watch.overdue["SpeculativeCustomer"] = number
        adaptation.look(now=100.0 + number)
        nodes.append(engine.status()["units"]["Speculation.situation"]["worker"])
    assert nodes[:6] == ["b"] * 6
    assert "b" not in nodes[6:]
    assert results == live_reference(sql, STEPS)


def test_a_spell_of_timely_results_ends_the_strain():
    strain = OverloadDetector(patience=3)
    due = [strain.note(at, results=1, overdue=int(at != 3), loads={}) for at in range(9)]
    assert due.index(True) == 7


def test_a_suspended_query_comes_back_with_its_node():
    window = "FROM TABLE(TUMBLE(TABLE Trade, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start"
    sql = f"""{TRADE} CREATE STREAM Routine AS SELECT count(*) AS n {window}, window_end, side;
        CREATE STREAM Urgent AS SELECT count(*) AS n {window}, window_end QOS priority = 1;"""
    topology = """
        nodes: {a: {memory: 1500}, b: {memory: 1500}}
        links: [{a: a, b: b, latency: 1 ms}]
        producers: {Trade: a}
        demands: {Routine: {memory: 1000}, Urgent: {memory: 1000}}"""
    engine, fleet, results = engine_for(sql, topology)
    play(engine, STEPS[:4])
    engine.snapshot()
    routine = engine.status()["streams"]["Routine"]["events"]
    fleet.kill("b")
    engine.look_after_workers()
    play(engine, STEPS[4:8], first=4)
    engine.snapshot()
    assert engine.status()["suspended"] == ["Routine"]
    assert engine.status()["streams"]["Routine"]["events"] == routine > 0
    fleet.revive("b")
    engine.look_after_workers()
    play(engine, STEPS[8:], first=8)
    assert engine.status()["suspended"] == []
    assert engine.status()["streams"]["Routine"]["events"] > routine
    wanted = live_reference(sql, STEPS)
    assert all(results[key] == count for key, count in wanted.items() if key[0] == "Urgent")


@pytest.mark.parametrize("with_topology", [False, True])
def test_a_rule_added_while_running_gets_the_table_and_the_others_keep_their_state(with_topology):
    watched = "SELECT t.ts, t.customer FROM Trade t JOIN Watched w ON t.customer = w.customer"
    first = f"""{SPECULATORS} CREATE TABLE Watched (customer TEXT, PRIMARY KEY (customer));
        CREATE STREAM Seen AS {watched};"""
    second = f"{first} CREATE STREAM Sold AS SELECT t.ts, side FROM Trade t JOIN Watched w USING (customer);"
    cluster, fleet, results = engine_for(first, line_of_three(first) if with_topology else None)
    wanted = Collected()
    for engine in (Runtime(plan_of(first), wanted.deliver), cluster):
        engine.push("Watched", events_of(engine.plan, "Watched", [{"customer": "c1"}, {"customer": "c2"}]))
        engine.advance("Watched", FOREVER)
        play(engine, STEPS[:6])
        assert engine.replan(plan_of(second)).added == ("Sold",)
        if engine is cluster:
            fleet.kill("b" if with_topology else "worker-2")
        play(engine, STEPS[6:], first=6)
    assert results == wanted
    assert any(query == "Sold" for query, _ in results)


def test_a_query_that_cannot_keep_its_bound_is_reported_until_it_is_removed():
    never = """CREATE STREAM Never AS SELECT a.ts FROM SEQUENCE (Trade a, Trade b WHERE side = 'swap')
        PARTITION BY customer WITHIN 1 DAY QOS memory <= 60 EVENTS;"""
    engine, _, results = engine_for(SPECULATORS + never)
    engine.snapshot()
    failures = 0
    for number, step in enumerate(STEPS):
        try:
            play(engine, [step], first=number)
        except RequirementError:
            failures += 1
            encode(engine.snapshot())
    assert 0 < failures < len(STEPS)
    engine.replan(plan_of(SPECULATORS))
    engine.run()
    assert results == live_reference(SPECULATORS, STEPS)


def test_violations_reach_the_rules_that_read_them():
    sql = f"""{TRADE} CREATE STREAM Fast AS SELECT * FROM Trade QOS latency <= 0.001 ms;
        CREATE STREAM Broken AS SELECT query FROM Violations;"""
    engine, _, results = engine_for(sql)
    play(engine, STEPS[:1])
    assert results["Broken", "{'query': 'Fast'}"] == 1


def test_urgent_events_cross_a_narrow_channel_first():
    sql = f"""{TRADE[:-1]} PRIORITY CASE WHEN customer = 'c1' THEN 1 ELSE 5 END;
        CREATE STREAM Copy AS SELECT customer FROM Trade QOS memory <= 64 EVENTS;"""
    engine, _, _ = engine_for(sql, workers=2)
    engine.run()
    engine.move(engine.coordinator.layout.moved({"Copy.project": "worker-2"}))
    engine.coordinator.feed([("Trade", events_of(engine.plan, "Trade", trades(600)))])
    engine.coordinator.settle()
    arrived = [name for _, batch in engine.coordinator.results for name in batch["customer"].to_pylist()]
    urgent = arrived.count("c1")
    assert len(arrived) == 600
    assert arrived[:urgent] == ["c1"] * urgent != []


def test_under_overload_only_a_query_that_allows_it_sheds():
    flip = """SELECT customer, b.ts FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 20 SECONDS QOS memory <= 40 EVENTS AND latency <= 0.01 ms"""
    sql = f"{SPECULATORS} CREATE STREAM Flip AS {flip} ON OVERLOAD SHED;"
    engine, _, results = engine_for(sql)
    engine.run()
    play(engine, [trades(600)])
    shedders = {name.partition(".")[0] for name, unit in engine.status()["units"].items() if unit["shed"]}
    assert shedders == {"Flip"}
    assert {key: n for key, n in results.items() if key[0] != "Flip"} == live_reference(SPECULATORS, STEPS)
