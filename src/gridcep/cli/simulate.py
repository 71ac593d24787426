"""`gridcep simulate`."""

from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Annotated

import msgspec
import typer

from gridcep.cli import job_options as shared
from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.cli.results import Destinations, Results
from gridcep.cli.summary import note, report_counts, with_progress
from gridcep.compat.pins import placement_pins
from gridcep.connectors.files.output import atomic_file
from gridcep.connectors.sensors import read_sensors
from gridcep.connectors.text import read_text
from gridcep.connectors.topology.network import load_topology
from gridcep.model.errors import Place, ProgramError
from gridcep.model.time import parse_moment
from gridcep.placement.deployment import Deployment
from gridcep.placement.picture import draw_deployment
from gridcep.plan.graph import Plan
from gridcep.quality.status import describe
from gridcep.runtime.job import Job, Rounds
from gridcep.runtime.sensors import supervised_plan
from gridcep.simulation.page import render_page
from gridcep.simulation.placing import place_by_sample, saved_placement
from gridcep.simulation.report import Report, build_report
from gridcep.simulation.sensing import Sensing
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.simulation.traffic import read_traffic
from gridcep.simulation.wording import verdict_lines


@with_file_flags
def command(
    app: shared.App,
    topology_file: Annotated[Path, typer.Option("--topology", metavar="FILE", help="The network.")],
    inputs: shared.Inputs = None,
    report_file: Annotated[
        Path | None, typer.Option("--report", metavar="FILE.json", help="Also writes FILE.html beside it.")
    ] = None,
    placement: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help='Run the placement that "place --save" kept.')
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For jitter and generated traffic.")] = 0,
    exact: Annotated[bool, typer.Option("--exact", help="Time every event of a long input too.")] = False,
    tables: shared.Tables = None,
    select: shared.Select = None,
    outputs: shared.Outputs = None,
    output_format: shared.Format = None,
    until: shared.Until = None,
    rejects: shared.Rejects = None,
    strict: shared.Strict = False,
    *,
    flags: FileFlags,
) -> None:
    """Run an application on a modelled network, in virtual time."""
    timezone = flags.timezone
    started = monotonic()
    job = shared.open_job(app, inputs, tables, flags, timezone)
    reports = () if report_file is None else _report_paths(report_file)
    shared.spare_inputs(app, job, outputs, rejects, *reports, also_read=[topology_file, placement])
    job.strict = strict
    end = None if until is None else parse_moment(until, timezone)
    topology = load_topology(topology_file)
    if report_file is not None and not report_file.parent.is_dir():
        raise ProgramError("There is no such folder for the report.", Place(str(report_file)))
    streams = [need.name for need in job.script.inputs() if not need.is_table]
    given = {name.casefold() for name in job.inputs}
    generated = read_traffic(topology, streams, seed, timezone)
    job.inputs = {
        **job.inputs,
        **{name: made for name, made in generated.items() if name.casefold() not in given},
    }

    _ask_for_times(job)
    if placement is not None:
        job.pin(placement_pins(Deployment.from_json(read_text(placement), str(placement)).manifest, job.pin))
    sensors = read_sensors(topology)
    quality: Report = {}

    def drive(plan: Plan, arrivals: Rounds) -> Simulator:
        plan = plan if sensors is None else supervised_plan(plan, sensors)
        with Results(plan, Destinations(select, outputs, output_format, rejects)) as results:
            job.on_reject = results.reject
            if placement is None:
                deployment, arrivals = place_by_sample(plan, topology, arrivals, results.wanted)
            else:
                deployment = saved_placement(plan, topology, read_text(placement), str(placement))
            if sensors is None:
                simulator = Simulator(plan, topology, deployment, results.deliver, Settings(seed, exact))
                simulator.run(with_progress(job, arrivals), end)
                return simulator
            sensing = Sensing(plan, sensors, results.deliver, seed)
            simulator = sensing.simulator(topology, deployment)
            sensing.run(with_progress(job, arrivals), end)
            quality["quality"] = describe(sensing.controller)
            return simulator

    simulator = job.run(drive)
    report = build_report(simulator) | quality
    if report_file is not None:
        _write_reports(report_file, app.name, report, simulator)
    for line in verdict_lines(report):
        note(line)
    matched = simulator.results[simulator.plan.selected(select).name]
    report_counts(job, matched, monotonic() - started, shed=report["shed"], kept_rejects=rejects is not None)


def _ask_for_times(job: Job) -> None:
    """Even where the query needs no time, the simulation does: an inferred stream's first TIMESTAMP."""
    tables = {name.casefold() for name in job.settings.get("tables", ())}
    needs = (
        need
        if need.columns is not None or need.is_table or need.name.casefold() in tables
        else replace(need, needs_time=True)
        for need in job.script.inputs()
    )
    job.script = replace(job.script, needs=tuple(needs))


def _report_paths(path: Path) -> tuple[Path, Path]:
    """Of the JSON and of the page, whichever of the two was named."""
    data = path.with_suffix(".json") if path.suffix.lower() == ".html" else path
    return data, path.parent / f"{path.stem}.html"


def _write_reports(path: Path, title: str, report: Report, simulator: Simulator) -> None:
    data, page = _report_paths(path)
    with atomic_file(data) as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    # No page goes beside a device or a pipe.
    if data.is_file():
        picture = draw_deployment(simulator.links.network, simulator.deployment)
        with atomic_file(page) as stream:
            stream.write(render_page(title, report, picture.svg()).encode())
