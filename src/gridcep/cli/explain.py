"""`gridcep explain`: what an application will do, without running it."""

import json
import sys
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.cli.job_options import App, Tables, open_job
from gridcep.connectors.files.output import atomic_file
from gridcep.matcher.program import compile_pattern
from gridcep.model.errors import ProgramError
from gridcep.plan.explain import Json, explain, notable, requirements
from gridcep.plan.match import Match
from gridcep.plan.picture import draw

Samples = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=PATH", help="A file to infer an undeclared stream from."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")]
Picture = Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw the plan by strata.")]


@with_file_flags
def command(
    app: App,
    as_json: AsJson = False,
    picture: Picture = None,
    inputs: Samples = None,
    tables: Tables = None,
    *,
    flags: FileFlags,
) -> None:
    """Show an application's strata, operators and QoS, what bounds each operator's state, and its time."""
    timezone = flags.timezone
    if picture is not None and picture.suffix.casefold() != ".svg":
        raise ProgramError(f'--picture writes SVG, so its file must end in .svg, unlike "{picture}".')
    with closing(open_job(app, inputs, tables, flags, timezone)) as job:
        plan = job.plan()
    # What `run` would refuse, such as a pattern that is too large, is refused here too.
    for stage in plan.stages:
        if isinstance(stage, Match):
            compile_pattern(stage.pattern, stage.place)
    explanation = explain(plan)
    if picture is not None:
        with atomic_file(picture) as stream:
            stream.write(draw(explanation).encode())
    print(json.dumps(explanation, indent=2) if as_json else "\n".join(_report(explanation)))
    for warning in explanation["warnings"]:
        print(f"{warning['place'] or app}: warning: {warning['message']}", file=sys.stderr)


def _report(explanation: Json) -> list[str]:
    operators = {operator["id"]: operator for operator in explanation["operators"]}
    lines = []
    for stratum, streams in groupby(explanation["streams"], key=lambda stream: stream["stratum"]):
        lines += ["", f"Stratum {stratum}"]
        for stream in streams:
            lines += _query(stream, operators) if stream["kind"] == "query" else [_input(stream)]
    return lines[1:]


def _input(stream: Json) -> str:
    columns = ", ".join(f"{name} {type_name}" for name, type_name in stream["columns"].items())
    role = "table" if stream["kind"] == "table" else f"priority {stream['priority']}"
    return f"  {stream['name']} ({columns}), {role}"


def _query(stream: Json, operators: dict[str, Json]) -> list[str]:
    origin = f" from {', '.join(stream['reads'])}" if stream["reads"] else ""
    lines = [f"  {stream['name']} ({', '.join(stream['columns'])}){origin}, priority {stream['priority']}"]
    phrases = requirements(stream | {"quality": []})
    if phrases:
        lines.append(f"    QoS: {', '.join(phrases)}")
    if stream["quality"]:
        lines.append(f"    Quality: {' AND '.join(stream['quality'])}")
    for operator in notable(stream, operators):
        others = [name for name in operator["streams"][:3] if name != stream["name"]][:2]
        more = len(operator["streams"]) - 1 - len(others)
        shared = f" (shared with {', '.join(others)}{f' and {more} more' if more else ''})" if others else ""
        lines.append(f"    - {operator['description']}{shared}")
        if operator["state"] != "no state":
            lines.append(f"        state: {operator['state'] or 'UNBOUNDED'}")
        if operator["time"] is not None:
            own = f"by device ({', '.join(operator['device'])})"
            lines.append(f"        live time: {own if operator['time'] == 'device' else 'by the fleet'}")
    return lines
