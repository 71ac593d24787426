"""At a hub, a rule that is keyed by device does not wait for the producers of other devices."""

from collections import defaultdict
from dataclasses import replace

import pytest

from gridcep.connectors.topology.network import parse_topology
from gridcep.model.events import times, visible
from gridcep.model.time import SECOND, parse_moment
from gridcep.runtime.job import Job, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.sql.compile import parse
from tests.fleet.fleets import RULES, program, random_fleet, rows
from tests.runtime.device.timed import NETWORK, node_of, placement
from tests.runtime.live.rig import at

CUT = "faults: [{cut: [west, hub], at: 3 s, for: 100 s}]"
UNTIL = parse_moment(at(90), "UTC")


def job(sql, inputs):
    return Job(parse(sql), {name: MemoryInput(events) for name, events in inputs.items()})


def simulate(sql, inputs, *, key=True, limit=None):
    """By query, each result with its latency in seconds."""
    results = {}

    def drive(plan, arrivals):
        def deliver(query, batch):
            waits = (simulator.agenda.now - times(batch)) / SECOND
            results[query.name] += zip(visible(batch).to_pylist(), waits, strict=True)

        results.update({query.name: [] for query in plan.queries})
        deployment = placement(sql, key=key, plan=plan)
        units = tuple(replace(unit, memory_limit=limit) for unit in deployment.units)
        topology = parse_topology(NETWORK + CUT)
        simulator = Simulator(plan, topology, replace(deployment, units=units), deliver, Settings())
        simulator.run(arrivals, UNTIL)

    job(sql, inputs).run(drive)
    return results


def inputs_of(seed):
    """Whole seconds, so that there are ties."""
    fleet = random_fleet(seed, length=25)
    events = [(each.stream, each.event | {"ts": at(round(each.arrival))}) for each in fleet.sent]
    return {name: [event for own, event in events if own == name] for name in "RC"} | {
        "Tariff": fleet.tariffs
    }


@pytest.mark.parametrize(
    ("seed", "options", "limit"), [(0, "", None), (1, "PRODUCER meter DELIVERED WITHIN 1 HOUR", 200)]
)
def test_every_kind_of_rule_gives_the_answer_of_run(seed, options, limit):
    sql, inputs = program(options), inputs_of(seed)
    wanted = defaultdict(list)

    def deliver(query, batch):
        wanted[query.name] += visible(batch).to_pylist()

    job(sql, inputs).run(lambda plan, arrivals: run_embedded(plan, arrivals, deliver, UNTIL))
    assert len(wanted) > 15
    for name, found in simulate(sql, inputs, limit=limit).items():
        assert rows(row for row, _ in found) == rows(wanted[name]), name


@pytest.mark.parametrize("key", [True, False])
def test_a_cut_link_delays_only_the_results_of_its_own_meters(key):
    rules = {name: RULES[name] for name in ("Throttled", "Across", "Sums", "Silent", "Feeders")}
    results = simulate(program("", rules), inputs_of(0), key=key)
    assert max(wait for _, wait in results.pop("Feeders")) > 50
    for name, found in results.items():
        east, west = ([w for row, w in found if node_of(row["meter"]) == node] for node in ("east", "west"))
        assert max(west) > 50, name
        assert max(east) < 0.1 if key else max(east) > 50, name
