"""Whatever the network, placement, priorities and queue sizes, a simulation gives the answers of a run."""

import json
import random
from dataclasses import replace

import pytest

import gridcep
from gridcep.connectors.topology.network import parse_topology
from gridcep.model.events import visible
from gridcep.placement.application import place_application
from gridcep.runtime.job import Job
from gridcep.runtime.memory_input import MemoryInput
from gridcep.simulation import sampling
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.sql.compile import parse
from tests.events import as_multiset, at

QUERIES = {
    "Low": "SELECT ts, k, v FROM A WHERE v < 4",
    "High": "SELECT ts, k, v FROM A WHERE v > 2",
    "Sums": """SELECT k, window_start, sum(v) AS v, last(v) AS latest
               FROM TABLE(TUMBLE(TABLE High, DESCRIPTOR(ts), INTERVAL '1' SECOND))
               GROUP BY k, window_start, window_end""",
    "Rise": """SELECT * FROM A MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES S.ts AS ts, count(*) AS v
               PATTERN (S UP+) WITHIN INTERVAL '1' SECOND DEFINE UP AS v > PREV(v))""",
    "Pair": """SELECT k, a.v AS first, b.v AS second
               FROM SEQUENCE (A a, B b) PARTITION BY k WITHIN 1 SECOND CONSUME""",
    "Diamond": """SELECT k, l.v AS low, s.v AS total
                  FROM SEQUENCE (Low l, Sums s) PARTITION BY k WITHIN 1 SECOND""",
    "Both": "SELECT ts, k, v FROM Low UNION ALL SELECT ts, k, v FROM Rise",
    "Lonely": "SELECT k, x.ts FROM SEQUENCE (Both x, NOT B b) PARTITION BY k WITHIN 1 SECOND",
}


def application(chance):
    priorities = ["", "PRIORITY 1", "PRIORITY 7", "PRIORITY 1 + v"]
    text = [
        f"CREATE STREAM {s} (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts {chance.choice(priorities)};"
        for s in "AB"
    ]
    for name, select in QUERIES.items():
        qos = chance.choice(["", f"QOS priority = {chance.randint(1, 9)}", "QOS latency <= 10 s"])
        text.append(f"CREATE STREAM {name} AS {select} {qos};")
    return "\n".join(text)


def network(chance):
    names = [f"n{number}" for number in range(chance.randint(2, 6))]
    links = [
        {
            "a": name,
            "b": chance.choice(names[:number]),
            "latency": chance.choice([0, 1, 80]),
            "jitter": chance.choice([0, 30]),
        }
        | chance.choice([{}, {"bandwidth": "20 kbit/s"}])
        for number, name in enumerate(names)
        if number
    ]
    document = {
        "nodes": [{"name": name, "cpu": chance.choice([0.01, 1])} for name in names],
        "links": links,
        "producers": {s: {"nodes": chance.sample(names, chance.randint(1, 2)), "key": "k"} for s in "AB"},
        "consumers": {name: chance.choice(names) for name in QUERIES},
        "faults": [{"cut": [links[0]["a"], links[0]["b"]], "at": "1 s", "for": chance.choice([1, 2000])}],
    }
    return parse_topology(json.dumps(document))


def events(chance):
    ticks = sorted(chance.randrange(60) for _ in range(chance.randint(20, 70)))
    return [{"ts": at(tick / 10), "k": chance.choice("xyz"), "v": chance.randrange(7)} for tick in ticks]


def simulate(chance, sql, inputs, limit):
    topology = network(chance)
    results = {name: [] for name in QUERIES}

    def adjust(limits):
        return replace(limits, queue=chance.choice([1, 2, 5, 100]), starvation_bound=chance.randint(0, 3))

    def drive(plan, arrivals):
        deployment = place_application(plan, topology, method="auto", time_limit=0.1)
        scattered = [
            replace(
                unit,
                node=chance.choice(topology.nodes).name if unit.inputs else unit.node,
                memory_limit=limit(),
            )
            for unit in deployment.units
        ]
        deployment = replace(deployment, units=tuple(scattered))

        def deliver(query, batch):
            results[query.name] += visible(batch).to_pylist()

        simulator = Simulator(plan, topology, deployment, deliver, Settings(adjust=adjust))
        simulator.run(arrivals)
        return simulator

    opened = {name: MemoryInput(rows) for name, rows in inputs.items()}
    return Job(parse(sql), opened).run(drive), results


def check(seed, limits):
    chance = random.Random(seed)
    sql, inputs = application(chance), {"A": events(chance), "B": events(chance)}
    simulator, results = simulate(chance, sql, inputs, lambda: chance.choice(limits))
    for name in QUERIES:
        assert as_multiset(results[name]) == as_multiset(
            gridcep.query(sql, select=name, **inputs).to_pylist()
        ), name
    for unit in simulator.devices.wiring.units.values():
        assert unit.finished
        assert unit.counts.lost == 0
        assert unit.counts.received == unit.counts.processed
        assert unit.counts.peak_memory <= (unit.limits.memory or unit.counts.peak_memory)
    return simulator


@pytest.mark.parametrize("seed", range(3))
def test_same_answers_within_every_bound_and_without_deadlock(seed):
    check(seed, limits=[None, 60, 120])


@pytest.mark.parametrize("seed", range(12, 20))
def test_too_little_memory_gives_the_right_answers_or_an_error_but_never_a_hang(seed):
    try:
        check(seed, limits=[None, 3, 12, 25])
    except gridcep.Error as error:
        assert "needs more than its memory limit" in str(error)


@pytest.mark.parametrize("seed", range(20, 24))
def test_untimed_stretches_change_no_answer(seed, monkeypatch):
    monkeypatch.setattr(sampling, "_FREE_STEPS", 50)
    monkeypatch.setattr(sampling, "_RETRY_STEPS", 50)
    monkeypatch.setattr(sampling, "_STRETCH_EVENTS", 20)
    monkeypatch.setattr(sampling.Sampler, "_is_calm", lambda self: True)
    sampler = check(seed, limits=[None, 120]).sampler
    assert 0 < sampler.timed_events < sampler.events
