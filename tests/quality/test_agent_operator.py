import math
import random

import pytest

from gridcep.formats.frames import conform
from gridcep.model.time import SECOND, to_micros
from gridcep.operators.build import build_operator
from gridcep.quality.agents import with_agents
from gridcep.quality.gate import Turn, TurnSchedule, admit
from tests.events import START, as_multiset, at, plan_of
from tests.harness import drive

STREAM = "CREATE STREAM L (ts TIMESTAMP, who TEXT, sensor TEXT, x DOUBLE, y DOUBLE) TIME ts;"
PLAIN = plan_of(STREAM + "SELECT who FROM L QUALITY accuracy < 2")
PLAN = with_agents(PLAIN)
ORIGIN = to_micros(START)


def batch_of(rows):
    return conform(rows, PLAIN.source("L"), "UTC", pytest.fail, 0)


def event(second, sensor="s", who="a", x=0.0, y=0.0):
    return {"ts": at(second), "who": who, "sensor": sensor, "x": x, "y": y}


def measure(rows, clock=0, **options):
    lanes = {who: TurnSchedule([Turn("s", "on", SECOND)]) for who in "abc"}
    stamped = admit(batch_of(rows), PLAN.source("L"), "who", lanes, ORIGIN + clock * SECOND).batch
    return drive(lambda: build_operator(PLAN.queries[0].stage), stamped, **options)


def test_it_measures_interval_completeness_latency_and_speed():
    last = measure([event(t, x=3.0 * t) for t in range(21) if t % 5 != 2], clock=30)[-1]
    assert last["$interval"] == 1000
    assert last["$completeness"] == pytest.approx(16 / 20)
    assert last["$latency"] == 20_000
    assert (last["$level:x"], last["$slope:x"], last["$slope:y"]) == pytest.approx((60, 3, 0))


def test_it_tells_noise_from_movement():
    chance = random.Random(1)

    def noise(error):
        rows = [
            event(t, x=chance.gauss(9 * abs(t % 40 - 20), error), y=chance.gauss(t, error))
            for t in range(600)
        ]
        found = [row["$noise"] for row in measure(rows) if row["$noise"] is not None]
        return sum(found) / len(found)

    assert noise(0) == 0
    assert noise(2 / math.sqrt(2)) == pytest.approx(2, rel=0.15)


def test_a_silence_is_raised_once_and_its_target_is_forgotten():
    results = measure([event(0), event(1), event(10), event(10, who="unknown")], until=ORIGIN + 99 * SECOND)
    silences = [((row["$time"] - ORIGIN) / SECOND, row["$sensor"]) for row in results if row["$silent"]]
    assert silences == [(4.5, "s"), (13.5, "s")]
    assert {row["$target"] for row in results} == {"a"}


@pytest.mark.parametrize("seed", range(8))
def test_results_do_not_depend_on_batches_or_restores(seed):
    chance, second, rows = random.Random(seed), 0, []
    for _ in range(120):
        second += chance.choice([0, 0.1, 0.5, 0.5, 0.5, 1] * 4 + [5])
        rows.append(
            event(second, who=chance.choice("aab"), x=chance.choice([None, *range(9)]), y=chance.random())
        )
    assert as_multiset(measure(rows, seed=seed)) == as_multiset(measure(rows))


def test_no_stage_id_depends_on_a_policy_or_on_the_agents():
    revised = with_agents(plan_of(STREAM + "SELECT who FROM L QUALITY interval < x"))
    assert {s.id for s in PLAIN.stages} < {s.id for s in PLAN.stages} == {s.id for s in revised.stages}


@pytest.mark.parametrize("seed", range(30))
def test_the_gate_admits_each_instant_once_across_a_handover(seed):
    """Both sensors report every second, each with a delay of its own."""
    chance = random.Random(seed)
    delay, starts = {"old": chance.uniform(0, 3), "new": chance.uniform(0, 3)}, chance.randint(5, 10)
    arrivals = sorted((t + delay[s], t, s) for s in delay for t in range(starts * (s == "new"), 30))
    lane, admitted = TurnSchedule([Turn("old")], expected=Turn("new")), []
    while arrivals:
        count = chance.randint(1, 5)
        batch = batch_of([event(t, sensor) for _, t, sensor in arrivals[:count]])
        admitted += admit(batch, PLAN.source("L"), "who", {"a": lane}, 0).batch.to_pylist()
        del arrivals[:count]
    sensors = [row["sensor"] for row in sorted(admitted, key=lambda row: row["ts"])]
    assert sorted(row["ts"] for row in admitted) == [at(t) for t in range(30)]
    assert sensors == sorted(sensors, reverse=True) and sensors[-1] == "new"
