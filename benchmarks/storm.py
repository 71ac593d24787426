"""An outage storm at five times a gateway's capacity: `python -m benchmarks.storm [--json]`.

Meters send a last gasp when they lose power and a restore when it is back. A routine query pairs the
two; an urgent one looks for tampering on the same gateway. The workload is simulated with QoS, in order
of arrival, and with random shedding, and then run on the real clock.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from benchmarks import feeder_simulation
from gridcep.connectors.topology.network import parse_topology
from gridcep.model.events import times
from gridcep.model.time import MILLISECOND, SECOND, parse_moment
from gridcep.model.types import TIMESTAMP
from gridcep.placement.application import place_application
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Job, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.sql.compile import parse

BOUND_MS = 100
# The gateway takes a millisecond for each event that reaches a pattern.
EVENT_MS = 1.0
OVERLOAD = 5
CALM_SECONDS, STORM_SECONDS = 3, 20
ALERTS_PER_SECOND = 10
START = parse_moment("2026-01-01")

APP = f"""
CREATE STREAM Alarm (ts TIMESTAMP, meter BIGINT, kind TEXT) TIME ts PRIORITY 1;
CREATE STREAM Supply (ts TIMESTAMP, meter BIGINT, kind TEXT) TIME ts PRIORITY 7;

CREATE STREAM Urgent AS SELECT meter, c.ts AS opened
FROM SEQUENCE (Alarm c WHERE c.kind = 'cover_open', Alarm v WHERE v.kind = 'bad_voltage')
PARTITION BY meter WITHIN 2 MINUTES
QOS latency <= {BOUND_MS} ms AND priority = 1 AND memory <= 4000 EVENTS;

CREATE STREAM Routine AS SELECT meter, g.ts AS lost
FROM SEQUENCE (Supply g WHERE g.kind = 'gasp', Supply r WHERE r.kind = 'restore')
PARTITION BY meter WITHIN 10 SECONDS
QOS priority = 7 AND memory <= 4000 EVENTS ON OVERLOAD SHED;
"""
TOPOLOGY = f"""
nodes: [gateway]
producers: {{Alarm: gateway, Supply: gateway}}
consumers: {{Urgent: gateway, Routine: gateway}}
demands: {{Urgent: {{time: {EVENT_MS}}}, Routine: {{time: {EVENT_MS}}}}}
"""


@dataclass
class Outcome:
    results: dict[str, Counter]
    urgent_ms: dict[str, float]
    shed: int

    def summary(self, truth):
        recall = {name: (self.results[name] & found).total() / found.total() for name, found in truth.items()}
        return {
            "urgent_p99_ms": self.urgent_ms["p99"],
            "urgent_max_ms": self.urgent_ms["max"],
            "urgent_recall": recall["Urgent"],
            "routine_recall": recall["Routine"],
            "shed": self.shed,
        }


def storm(seed=0):
    """Both streams as tables. Every gasp is followed by its restore after 2 to 6 s."""
    chance = np.random.default_rng(seed)
    whole = 2 * CALM_SECONDS + STORM_SECONDS
    capacity = 1000 / EVENT_MS
    calm = chance.uniform(0, whole, int(0.1 * capacity * whole))
    peak = chance.uniform(
        CALM_SECONDS, CALM_SECONDS + STORM_SECONDS, int((OVERLOAD / 2 - 0.1) * capacity * STORM_SECONDS)
    )
    gasps = np.concatenate([calm, peak])
    opened = chance.uniform(0, whole, ALERTS_PER_SECOND * whole)
    return {
        "Alarm": _pairs(opened, opened + chance.uniform(0.1, 1, len(opened)), ("cover_open", "bad_voltage")),
        "Supply": _pairs(gasps, gasps + chance.uniform(2, 6, len(gasps)), ("gasp", "restore")),
    }


def _pairs(first, second, kinds):
    moments = START + (np.concatenate([first, second]) * SECOND).astype(np.int64)
    columns = {"meter": np.tile(np.arange(len(first)), 2), "kind": np.repeat(kinds, len(first))}
    return pa.table({"ts": pa.array(moments).cast(TIMESTAMP), **columns}).sort_by("ts")


def _run(tables, drive):
    """Calls `drive(plan, arrivals, deliver)`; gives its value and each query's meters."""
    results = {"Urgent": Counter(), "Routine": Counter()}

    def deliver(query, batch):
        results[query.name].update(batch.column("meter").to_pylist())

    job = Job(parse(APP), {name: MemoryInput(table) for name, table in tables.items()})
    return job.run(lambda plan, arrivals: drive(plan, arrivals, deliver)), results


def all_matches(tables):
    def drive(plan, arrivals, deliver):
        unbounded = [replace(query, qos=replace(query.qos, memory_events=None)) for query in plan.queries]
        run_embedded(replace(plan, queries=tuple(unbounded)), arrivals, deliver)

    return _run(tables, drive)[1]


def simulate(tables, *, fifo=False, blind=False):
    def drive(plan, arrivals, deliver):
        topology = parse_topology(TOPOLOGY)
        simulator = Simulator(
            plan, topology, place_application(plan, topology), deliver, Settings(exact=True, fifo=fifo)
        )
        chance = np.random.default_rng(1)
        for unit in simulator.devices.wiring.units.values() if blind else ():
            unit.operator.usefulness = lambda batch: chance.random(batch.num_rows)
        simulator.run(arrivals)
        return simulator

    simulator, results = _run(tables, drive)
    shed = sum(unit.counts.lost for unit in simulator.devices.wiring.units.values())
    return Outcome(results, simulator.watch.latencies["Urgent"].summary_ms(), shed)


def on_real_clock(tables):
    """A computer is far faster than the gateway, so the pattern units spin until they have taken as long."""

    def drive(plan, arrivals, deliver):
        batches = {}
        for arrival in (arrival for arrived in arrivals for arrival in arrived if arrival.batch is not None):
            batches.setdefault(arrival.source.name, []).append(arrival.batch)
        waiting = {name: pa.concat_batches(parts) for name, parts in batches.items()}
        began = time.perf_counter()

        def clock():
            return START + int((time.perf_counter() - began) * SECOND)

        latencies = []

        def timed(query, batch):
            if query.name == "Urgent":
                latencies.extend((clock() - times(batch)) / MILLISECOND)
            deliver(query, batch)

        runtime = Runtime(plan, timed, clock)
        for unit in runtime.node.units.values():
            if unit.stage.needs_order:
                unit.produce = _slowed(unit.produce)
        while any(batch.num_rows for batch in waiting.values()):
            now = clock()
            for name, batch in waiting.items():
                due = int(times(batch).searchsorted(now))
                runtime.push(name, batch.slice(0, due))
                runtime.advance(name, now)
                waiting[name] = batch.slice(due)
            runtime.run(until=now + 5 * MILLISECOND)
        runtime.finish()
        return {"p99": float(np.quantile(latencies, 0.99)), "max": float(max(latencies))}, runtime.shed

    (urgent_ms, shed), results = _run(tables, drive)
    return Outcome(results, urgent_ms, shed)


def _slowed(produce):
    def slow_produce(*limits):
        began = time.perf_counter()
        work = produce(*limits)
        while time.perf_counter() < began + work.events * EVENT_MS / 1000:
            pass
        return work

    return slow_produce


def measure(*, with_feeder=True):
    tables = storm()
    truth = all_matches(tables)
    outcomes = {
        "qos": simulate(tables),
        "fifo": simulate(tables, fifo=True, blind=True),
        "random_shedding": simulate(tables, blind=True),
        "real_clock": on_real_clock(tables),
    }
    figures = {name: outcome.summary(truth) for name, outcome in outcomes.items()}
    qos, real = figures["qos"], figures["real_clock"]
    return figures | {
        "bound_ms": BOUND_MS,
        "events": sum(table.num_rows for table in tables.values()),
        "p99_gain": figures["fifo"]["urgent_p99_ms"] / qos["urgent_p99_ms"],
        "shedding_gain": qos["routine_recall"] / figures["random_shedding"]["routine_recall"],
        "prediction_error": {
            key: qos[key] / real[key] - 1 for key in ("urgent_p99_ms", "routine_recall", "shed")
        },
        "feeder": feeder_simulation.measure() if with_feeder else None,
    }


def show(figures):
    print(f"{figures['events']:,} events, {OVERLOAD}x capacity for {STORM_SECONDS} s; bound {BOUND_MS} ms\n")
    print(f"{'':<17}{'urgent p99':>12}{'max':>12}{'alerts kept':>13}{'routine kept':>14}{'shed':>9}")
    for name in ("qos", "fifo", "random_shedding", "real_clock"):
        row = figures[name]
        latency = f"{row['urgent_p99_ms']:>9.1f} ms{row['urgent_max_ms']:>9.1f} ms"
        print(
            f"{name:<17}{latency}{row['urgent_recall']:>13.1%}{row['routine_recall']:>14.1%}{row['shed']:>9,}"
        )
    print(f"\np99 against FIFO: {figures['p99_gain']:.1f}x lower (target: 20x)")
    print(f"Matches against random shedding: {figures['shedding_gain']:.2f}x (target: 2x)")
    errors = ", ".join(f"{key} {error:+.0%}" for key, error in figures["prediction_error"].items())
    print(f"Simulator against the real clock: {errors}")
    if figures["feeder"]:
        print(feeder_simulation.describe(figures["feeder"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--no-feeder", action="store_true", help="leave out the million events on 907 buses")
    arguments = parser.parse_args()
    figures = measure(with_feeder=not arguments.no_feeder)
    print(json.dumps(figures, indent=2)) if arguments.json else show(figures)


if __name__ == "__main__":
    main()
