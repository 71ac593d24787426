"""The two things that `gridcep place` places: a bare problem, and an application on a topology."""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from gridcep.connectors.text import read_text
from gridcep.connectors.topology.documents import read_document
from gridcep.connectors.topology.network import load_topology
from gridcep.connectors.topology.problem import load_problem
from gridcep.placement.conflicts import refusal
from gridcep.placement.network import Network
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.problem import Problem
from gridcep.placement.report import Json, report
from gridcep.placement.solve import solve

# The values of --input and --table, and the time zone.
Sample = tuple[list[str] | None, list[str] | None, str]


@dataclass(frozen=True)
class Request:
    method: Method
    objective: Objective
    budget: Budget
    previous: Path | None
    without: list[str]
    # The files that are to be written.
    written: tuple[Path | None, ...]


@dataclass(frozen=True)
class PlaceResult:
    network: Network
    report: Json
    # What --save writes, and --previous reads.
    saved: str


def place_problem(path: Path, request: Request) -> PlaceResult:
    if any(request.written):
        # Its module loads Arrow, which solving does not need.
        from gridcep.connectors.files.output import refuse_overwriting

        refuse_overwriting([path], request.written)
    problem = load_problem(path)
    previous = {} if request.previous is None else _earlier_nodes(request.previous, problem)
    hosts = problem.network.without(request.without)
    tasks = tuple(
        task if task.pin is None else replace(task, pin=problem.network.nearest(task.pin, hosts))
        for task in problem.tasks
    )
    problem = replace(problem, tasks=tasks, objective=request.objective, previous=previous, hosts=hosts)
    solution = solve(problem, request.method, request.budget)
    if solution.placement is None:
        raise refusal(problem, solution, request.method, request.budget)
    result = report(problem, solution)
    return PlaceResult(
        problem.network, result, json.dumps({"gridcep_solution": 1, **result}, indent=2) + "\n"
    )


def place_program(path: Path, topology_path: Path, request: Request, sample: Sample) -> PlaceResult:
    # A bare problem needs none of these, nor Arrow behind them.
    from gridcep.cli.file_options import FileFlags
    from gridcep.cli.job_options import open_job, spare_inputs
    from gridcep.compat.pins import placement_pins
    from gridcep.connectors.sensors import read_sensors
    from gridcep.placement.application import make_setting, place_setting
    from gridcep.placement.deployment import Deployment
    from gridcep.placement.fitting import relabelled, transfer_from
    from gridcep.runtime.demands import measure_demands
    from gridcep.runtime.sensors import supervised_plan

    inputs, tables, timezone = sample
    topology = load_topology(topology_path)
    previous = None
    if request.previous is not None:
        previous = Deployment.from_json(read_text(request.previous), str(request.previous))
    job = open_job(path, inputs, tables, FileFlags(), timezone)
    spare_inputs(path, job, None, *request.written, also_read=[topology_path])
    if previous is not None:
        job.pin(placement_pins(previous.manifest, job.pin))
    if inputs:
        plan, measured = job.run(lambda plan, arrivals: (plan, measure_demands(plan, arrivals)))
    else:
        with closing(job):
            plan, measured = job.plan(), {}
    if (sensors := read_sensors(topology)) is not None:
        plan = supervised_plan(plan, sensors)
    if previous is not None:
        previous = relabelled(previous, transfer_from(previous, plan))
    setting = replace(make_setting(plan, topology, measured, request.without), objective=request.objective)
    placed = place_setting(setting, request.method, request.budget, previous)
    return PlaceResult(setting.network, report(placed.problem, placed.solution), placed.deployment.to_json())


def _earlier_nodes(path: Path, problem: Problem) -> dict[int, int]:
    """Operators and nodes that the problem no longer has are passed over."""
    root = read_document(path)
    saved = root.fields(root.mapping(), required=["placement"])["placement"].mapping()
    index = problem.network.index
    return {
        number: index[saved[task.name].text()]
        for number, task in enumerate(problem.tasks)
        if task.name in saved and saved[task.name].text() in index
    }
