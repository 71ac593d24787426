"""State that is divided anew: among other workers, for other rules, and between `serve` and `deploy`."""

from contextlib import closing

import pytest

from gridcep.model.errors import ProgramError, RequirementError
from gridcep.model.state import decode, encode
from gridcep.runtime.cluster.files import readers
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.live.engine import ServeEngine
from tests.runtime.cluster import rig
from tests.runtime.cluster.rig import (
    SPECULATORS,
    TRADE,
    Collected,
    line_of_three,
    live_reference,
    plan_of,
    play,
)
from tests.runtime.cluster.test_cluster_engine import STEPS, engine_for
from tests.runtime.cluster.test_pace import NEVER, give

BESIDE_PRODUCERS = line_of_three(SPECULATORS, "customer").replace("cpu: 10", "cpu: 0.05")
BESIDE_PRODUCERS = BESIDE_PRODUCERS.replace("latency: 1 ms", "latency: 1 ms, bandwidth: 100 kbit/s")
PLACES = {
    "serve": None,
    "two": {"workers": 2},
    "six": {"workers": 6},
    "line": {"topology": line_of_three(SPECULATORS)},
    "beside": {"topology": BESIDE_PRODUCERS},
}


def engine_at(place, sql=SPECULATORS):
    if PLACES[place] is None:
        results = Collected()
        return ServeEngine(plan_of(sql), results.deliver), results
    return engine_for(sql, **PLACES[place])[::2]


def replicas(engine, name="Speculation.situation"):
    return sum(unit.startswith(name) for unit in engine.status()["units"])


@pytest.mark.parametrize(
    "journey", ["two six two", "serve six serve", "serve beside serve", "six beside line six"]
)
def test_state_moves_in_the_midst_of_work(journey):
    places, results, saved = journey.split(), Collected(), None
    share = len(STEPS) // len(places)
    for number, place in enumerate(places):
        engine, own = engine_at(place)
        if saved is not None:
            assert engine.restore(decode(saved)).kept == ("Speculation", "SpeculativeCustomer")
        play(engine, STEPS[number * share :][: share - 1], first=number * share)
        if place != "serve":
            assert replicas(engine) == {"two": 1, "six": 3, "line": 1, "beside": 2}[place]
        give(engine, (number + 1) * share - 1)
        if number == len(places) - 1:
            engine.run()
        saved = encode(engine.snapshot())
        results += own
    assert results == live_reference(SPECULATORS, STEPS)
    counted = engine.status()["streams"]["Speculation"]["events"]
    assert counted == sum(count for (query, _), count in results.items() if query == "Speculation")


@pytest.mark.parametrize("beside_producers", [False, True])
def test_replicas_merge_for_a_rule_that_depends_on_the_order_of_their_results(beside_producers):
    def play_both(engine, numbers):
        for number in numbers:
            give(engine, number)
            give(engine, number, "Other")
            engine.run()

    first = f"""{TRADE} {TRADE.replace("Trade", "Other")} CREATE STREAM Both AS SELECT customer, a.ts
        FROM ALL OF (Trade a WHERE side = 'buy', Other b WHERE side = 'sell')
        PARTITION BY customer WITHIN 10 MINUTES;"""
    second = f"{first} CREATE STREAM Few AS SELECT * FROM Both THROTTLE 1 SECOND;"
    topology = BESIDE_PRODUCERS + "  Other: {nodes: [a, b], key: customer}\n" if beside_producers else None
    (cluster, _, results), (reference, wanted) = engine_for(first, topology), engine_at("serve", first)
    for engine in (reference, cluster):
        play_both(engine, range(3))
        before = replicas(engine, "Both.situation")
        assert engine.replan(plan_of(second)).kept == ("Both",)
        play_both(engine, range(3, 6))
    assert (before, replicas(cluster, "Both.situation")) == (2 if beside_producers else 3, 1)
    assert results == wanted and any(query == "Few" for query, _ in results)


def test_replicas_for_which_events_wait_stay_until_they_have_room(monkeypatch):
    flips = TRADE + NEVER.replace("'swap'", "'sell'").replace("60 EVENTS", "12 EVENTS")
    roomy = flips.replace("12 EVENTS", "5000 EVENTS")
    engine, _, before = engine_for(flips, workers=4)
    for number in range(len(STEPS)):
        give(engine, number)
    with pytest.raises(RequirementError):
        engine.run()
    saved = encode(engine.snapshot())
    with pytest.raises(ProgramError, match="while a query is stalled"):
        engine_at("serve", flips)[0].restore(decode(saved))
    successor, _, after = engine_for(flips, workers=3)
    successor.restore(decode(saved))
    assert replicas(successor, "Never.situation") == 3
    successor.replan(plan_of(roomy))
    successor.run()
    assert replicas(successor, "Never.situation") == 2
    assert before + after == live_reference(roomy, STEPS)


def test_a_run_over_files_goes_on_with_other_replicas(tmp_path, monkeypatch):
    monkeypatch.setattr("gridcep.connectors.files.input.BLOCK_BYTES", 2_048)
    monkeypatch.setattr("gridcep.connectors.files.input._SMALL_BYTES", 0)
    monkeypatch.setattr(readers, "_ROWS_PER_READ", 1)
    paths = {"Trade": rig.write_csv(tmp_path / "t.csv", rig.trades(1_500))}

    def die(run):
        if run.checkpoints and run.sources.saved["Trade"].rows > 300:
            raise KeyboardInterrupt

    with closing(Ledger(tmp_path / "state")) as ledger, pytest.raises(KeyboardInterrupt):
        rig.deployed(
            SPECULATORS, paths, *rig.site(workers=4), ledger=ledger, checkpoint_seconds=0, on_progress=die
        )
    with closing(Ledger(tmp_path / "state")) as ledger:
        results, _, status, _ = rig.deployed(SPECULATORS, paths, *rig.site(workers=6), ledger=ledger)
    assert results == rig.embedded(SPECULATORS, paths)
    matchers = [unit for name, unit in status["units"].items() if name.startswith("Speculation.situation")]
    assert len(matchers) == 3 and matchers[0]["received"] > matchers[1]["received"] > 0
