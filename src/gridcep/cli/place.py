"""`gridcep place`: decides on which node each operator runs."""

import json
import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gridcep.model.errors import ProgramError, RequirementError
from gridcep.placement.options import Budget, Method, Objective

if TYPE_CHECKING:
    from gridcep.cli.place_tasks import PlaceResult

_DEFAULT_SECONDS = {Method.AUTO: 10.0, Method.EXACT: 600.0, Method.GREEDY: 600.0}
# Of a time limit, what starting Python and printing the answer take.
_START_AND_END_SECONDS = 0.5

Target = Annotated[
    Path,
    typer.Argument(
        metavar="APP.sql|PROBLEM.json", help="An application, or a bare problem.", show_default=False
    ),
]
TopologyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The network to place an application on.")
]
MethodFlag = Annotated[
    Method, typer.Option(help="Search with a bound, prove the optimum, or the paper's greedy.")
]
TimeLimit = Annotated[float | None, typer.Option(metavar="SECONDS", help="Give the best found by then.")]
ObjectiveFlag = Annotated[Objective, typer.Option(help="What to minimise.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Picture = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the placement, as .svg or .png.")]
Save = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Keep the placement for later commands.")
]
Previous = Annotated[
    Path | None,
    typer.Option(metavar="FILE.json", help="A saved placement, of which as little as can be moves."),
]
Without = Annotated[
    list[str] | None, typer.Option(metavar="NODE", help="Run nothing on this node. May repeat.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar="NAME=PATH", help="A sample of a stream, to measure the operators on."
    ),
]
Tables = Annotated[
    list[str] | None, typer.Option("--table", metavar="NAME=PATH", help="A reference table for the sample.")
]
Timezone = Annotated[str, typer.Option(metavar="ZONE", help="The zone that the application will run with.")]


def command(
    target: Target,
    topology: TopologyFile = None,
    method: MethodFlag = Method.AUTO,
    time_limit: TimeLimit = None,
    objective: ObjectiveFlag = Objective.COST,
    as_json: AsJson = False,
    picture: Picture = None,
    save: Save = None,
    previous: Previous = None,
    without: Without = None,
    inputs: Samples = None,
    tables: Tables = None,
    timezone: Timezone = "UTC",
) -> None:
    """Decide on which node each operator runs, or show why the requirements cannot be met."""
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise ProgramError("--time-limit takes a number of seconds above zero.")
    if picture is not None and picture.suffix.casefold() not in (".svg", ".png"):
        raise ProgramError(
            f'--picture writes SVG or PNG, so its file must end in .svg or .png, unlike "{picture}".'
        )
    if topology is None and (target.suffix.casefold() == ".sql" or inputs or tables):
        raise ProgramError("Placing an application needs a network: give --topology FILE.")
    seconds = time_limit or _DEFAULT_SECONDS[method]
    budget = Budget.of(seconds - min(seconds / 4, _START_AND_END_SECONDS))
    if topology is not None and time_limit is None and method is Method.AUTO:
        budget = Budget.fixed_work()

    from gridcep.cli import place_tasks
    from gridcep.placement.conflicts import Unplaceable

    request = place_tasks.Request(method, objective, budget, previous, without or [], (save, picture))
    try:
        with _interruptible():
            if topology is None:
                outcome = place_tasks.place_problem(target, request)
            else:
                outcome = place_tasks.place_program(target, topology, request, (inputs, tables, timezone))
    except RequirementError as error:
        if as_json:
            status = error.status.value if isinstance(error, Unplaceable) else "infeasible"
            print(
                json.dumps(
                    {"status": status, "cost": None, "bound": None, "placement": {}, "reason": error.message},
                    indent=2,
                )
            )
        raise
    _write(outcome, save, picture)
    if as_json:
        print(json.dumps(outcome.report, indent=2))
    else:
        from gridcep.cli.place_tables import print_report

        print_report(outcome.report)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Python would act on Ctrl-C only once HiGHS returns."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _write(outcome: "PlaceResult", save: Path | None, picture: Path | None) -> None:
    contents = {} if save is None else {save: outcome.saved.encode()}
    if picture is not None:
        from gridcep.placement.picture import draw_report

        drawing = draw_report(outcome.network, outcome.report)
        contents[picture] = drawing.png() if picture.suffix.casefold() == ".png" else drawing.svg().encode()
    for path, content in contents.items():
        from gridcep.connectors.files.output import atomic_file

        with atomic_file(path) as stream:
            stream.write(content)
