"""`gridcep demo`."""

import sys
from collections import Counter
from time import monotonic

import pyarrow as pa
import pyarrow.compute as pc

from gridcep.cli.simulate import verdict_lines
from gridcep.connectors.output import open_writer
from gridcep.connectors.topology import parse_topology
from gridcep.model.events import Batch
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.demo.feeder import EVENING, METERS, feeder_day, packaged
from gridcep.runtime.job import Job, Rounds, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.runtime.simulation.report import build_report
from gridcep.runtime.simulation.simulator import Settings, Simulator
from gridcep.sql.compile import parse


def command() -> None:
    """Find tampering and voltage dips in a generated day of a feeder's events."""
    day = feeder_day()
    _heading("The rules")
    print(packaged("app.sql"), end="")
    _detect(day)
    _simulate(day)
    print("\nNext, your own data: gridcep run APP.sql --input NAME=FILE.csv")


def _detect(day: dict[str, pa.Table]) -> None:
    results: dict[str, list[Batch]] = {}
    job, started = _job(day), monotonic()
    job.run(
        lambda plan, arrivals: run_embedded(
            plan, arrivals, lambda query, batch: results.setdefault(query.name, []).append(batch)
        )
    )
    seconds = monotonic() - started
    for name, batches in sorted(results.items()):
        _heading(f"{name}: {sum(batch.num_rows for batch in batches)} found")
        sys.stdout.flush()
        writer = open_writer("table", sys.stdout.buffer, batches[0].schema)
        for batch in batches:
            writer.write(batch)
        writer.close()
    print(f"\nA day of {METERS} meters: {job.tally.read:,} events in {seconds:.2f} s.")


def _simulate(day: dict[str, pa.Table]) -> None:
    topology = parse_topology(packaged("topology.yaml"))

    def drive(plan: Plan, arrivals: Rounds) -> Simulator:
        deployment = place_application(plan, topology)
        _show_placement(deployment)
        simulator = Simulator(plan, topology, deployment, lambda query, batch: None, Settings())
        simulator.run(arrivals)
        return simulator

    time = pc.field("ts").cast(pa.int64())
    evening = {name: table.filter((time >= EVENING[0]) & (time < EVENING[1])) for name, table in day.items()}
    report = build_report(_job(evening).run(drive))
    _heading("QoS, with the evening peak simulated on that network")
    print("\n".join(verdict_lines(report)))


def _show_placement(deployment: Deployment) -> None:
    _heading(f"Placement on the feeder's network ({deployment.status})")
    for node in dict.fromkeys(unit.node for unit in deployment.units):
        names = Counter(unit.name.partition("@")[0] for unit in deployment.units_on(node))
        print(f"{node:<12} {', '.join(name if n == 1 else f'{name} ({n})' for name, n in names.items())}")


def _job(inputs: dict[str, pa.Table]) -> Job:
    opened = {name: MemoryInput(table) for name, table in inputs.items()}
    return Job(parse(packaged("app.sql"), "demo.sql"), opened)


def _heading(text: str) -> None:
    print(f"\n{text}\n{'=' * len(text)}")
