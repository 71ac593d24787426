"""Checkpoints that are taken while the workers go on, and a driver that does not see their traffic."""

import random

import numpy as np
import pyarrow as pa
import pytest

from gridcep.model.events import times
from gridcep.model.state import decode, encode
from gridcep.node.messages import Loss, to_state
from gridcep.runtime.cluster import share
from gridcep.runtime.cluster.checkpoint import Checkpoint
from gridcep.runtime.cluster.worker import OUTSIDE, Call
from tests.runtime.cluster.rig import SPECULATORS, TRADE, events_of, live_reference, trades
from tests.runtime.cluster.test_cluster_engine import PLACES, STEPS, engine_for
from tests.runtime.cluster.test_pace import give


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(share, "_LONGEST_SLICE", 1)


@PLACES
def test_a_checkpoint_that_events_and_results_overtake_is_consistent(topology):
    wanted, in_flight, beyond = live_reference(SPECULATORS, STEPS), 0, 0
    for seed in range(4):
        chance = random.Random(seed)
        engine, _, before = engine_for(SPECULATORS, topology, seed=seed)
        engine.run()
        for number in range(8):
            give(engine, number)
            if number == 5:
                engine.begin_checkpoint()
            for _ in range(chance.choice([5, 25]) if number != 5 else 0):
                engine.run_for(0)
        while not engine.has_new_checkpoint:
            engine.run_for(0)
        saved = decode(encode(engine.snapshot()))
        assert len(saved["history"]["inputs"]) == 4
        in_flight += len(saved["history"]["checkpoint"]["in_flight"])
        beyond += len(saved["history"]["delivered"])
        successor, _, after = engine_for(SPECULATORS, topology, seed=seed)
        successor.restore(saved)
        for number in range(8, len(STEPS)):
            give(successor, number)
        successor.run()
        assert before + after == wanted
        assert all(unit["received"] == unit["processed"] for unit in successor.status()["units"].values())
    assert in_flight and beyond


def test_a_loss_that_a_barrier_finds_on_its_way_still_casts_doubt_on_results():
    sql = f"""{TRADE} CREATE STREAM Counted AS SELECT count(*) AS n
        FROM TABLE(TUMBLE(TABLE Trade, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start, window_end
        QOS memory <= 1000 EVENTS ON OVERLOAD SHED;"""
    engine, _, _ = engine_for(sql)
    saved = engine.snapshot()
    layout = Checkpoint.from_state(saved["history"]["checkpoint"]).layout
    counter = next(unit for unit in layout.wired.units if unit.node != "worker-1")
    moment = STEPS[0][0]["ts"] * 10**6
    saved["history"]["checkpoint"]["in_flight"] = {f"{counter.name}/0": [to_state(Loss(moment, moment))]}
    successor, _, results = engine_for(sql)
    successor.restore(saved)
    give(successor, 0)
    successor.run()
    assert sum("'uncertain': True" in row for _, row in results) == 1 < len(results)


def test_the_driver_hears_by_time_and_not_by_traffic():
    engine, pool, results = engine_for(SPECULATORS.replace("1000000", "9000000"))
    engine.run()
    coordinator, calls, polls = engine.coordinator, pool.calls, pool.polls
    coordinator._hurried_until = 0.0
    for number in range(100):
        batch = events_of(engine.plan, "Trade", trades(200)[2 * number :][:2], 2 * number)
        messages = [["Trade", to_state(batch)], ["Trade", ["watermark", batch["$time"][0].as_py()]]]
        order = encode({"messages": messages})
        pool.tell("worker-1", Call(coordinator.epoch, OUTSIDE, lambda own, order=order: own.feed(order)))
    while coordinator.busy or coordinator.reports["worker-1"].fed.get("Trade", 0) < 200:
        coordinator.listen(0)
    assert not results
    assert pool.polls - polls < (pool.calls - calls) / 10


def test_of_large_state_only_changed_rows_travel_and_the_work_goes_on_meanwhile():
    def feed(engine, side, customers):
        nonlocal fed
        columns = {
            "ts": 1_767_225_600 + fed + np.arange(len(customers)),
            "customer": list(map(str, customers)),
        }
        same = {"side": side, "security": "s", "value": 1.0}
        rows = pa.table(columns | {name: pa.repeat(value, len(customers)) for name, value in same.items()})
        batch, fed = events_of(engine.plan, "Trade", rows, fed), fed + len(customers)
        engine.push("Trade", batch)
        engine.advance("Trade", int(times(batch)[-1]) + 1)

    def checkpoint():
        engine.begin_checkpoint()
        while not engine.has_new_checkpoint:
            engine.run_for(0)
        return engine.snapshot()

    sql = f"""{TRADE} CREATE STREAM Flip AS SELECT customer
        FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 30 DAYS CONSUME;"""
    engine, _, before = engine_for(sql, workers=3)
    fed = 0
    feed(engine, "buy", range(80_000))
    engine.run()
    engine.begin_checkpoint()
    feed(engine, "sell", range(10))
    first = checkpoint()["history"]
    assert not first["inputs"]
    feed(engine, "sell", range(10, 20))
    feed(engine, "buy", range(80_000, 80_005))
    engine.run()
    saved = checkpoint()
    old, new = first["checkpoint"]["rows"], saved["history"]["checkpoint"]["rows"]
    assert sum(rows.num_rows for rows in old.values()) > 79_000
    assert sum(rows.num_rows for name, rows in new.items() if name not in old) < 100
    successor, _, after = engine_for(sql, workers=4)
    successor.restore(decode(encode(saved)))
    feed(successor, "sell", sellers := [*range(200), *range(79_900, 80_005)])
    successor.run()
    assert before + after == {("Flip", repr({"customer": str(number)})): 1 for number in sellers}
