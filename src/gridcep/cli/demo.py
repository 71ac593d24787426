"""`gridcep demo`."""

import logging
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
import typer

from gridcep.cli.tokens import TokenFile, read_token
from gridcep.connectors.topology.network import parse_topology
from gridcep.demo.feeder import EVENING, METERS, feeder_day, packaged
from gridcep.formats.writers import open_writer
from gridcep.model.events import Batch
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.job import Job, Rounds, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.simulation.report import build_report
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.simulation.wording import verdict_lines
from gridcep.sql.compile import parse

Http = Annotated[
    str | None,
    typer.Option("--http", metavar="HOST:PORT", help="Keep a feeder running, and show it in the console."),
]


def command(http: Http = None, token_file: TokenFile = None) -> None:
    """Find tampering and voltage dips in a generated day of a feeder's events."""
    if http is not None:
        _serve(http, read_token(token_file))
        return
    day = feeder_day()
    _heading("The rules")
    print(packaged("app.sql"), end="")
    _detect(day)
    _simulate(day)
    print("\nNext, a living feeder in your browser: gridcep demo --http 127.0.0.1:8080")
    print("Or your own data: gridcep run APP.sql --input NAME=FILE.csv")


def _serve(address: str, token: str | None) -> None:
    from gridcep.cli.serving import Api, serve
    from gridcep.demo.gateway import DESCRIPTION
    from gridcep.demo.living import LivingFeeder, living_rules

    # The feeder's faults are meant, and the console shows them.
    logging.getLogger("gridcep").setLevel(logging.ERROR)
    api, topology = Api.bind(address, token), parse_topology(packaged("living.yaml"))
    print(f"The events and the sensors are generated. {DESCRIPTION}", file=sys.stderr)
    with TemporaryDirectory(prefix="gridcep-demo-") as state:
        serve(LivingFeeder(Path(state), topology), api, living_rules, topology)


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
