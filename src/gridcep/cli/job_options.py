"""The flags of the commands that read an application and its files."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gridcep.cli.file_options import FileFlags
from gridcep.cli.program_options import read_program
from gridcep.connectors.files.input import FileInput
from gridcep.connectors.files.output import refuse_overwriting
from gridcep.model.errors import ProgramError
from gridcep.model.time import zone
from gridcep.runtime.job import Job
from gridcep.sql.compile import parse


class OutputFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


App = Annotated[Path, typer.Argument(metavar="APP.sql", help="The application.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=PATH",
        help="A stream's file or glob, or - for standard input. May repeat.",
    ),
]
Tables = Annotated[
    list[str] | None, typer.Option("--table", metavar="NAME=PATH", help="A reference table's file.")
]
Select = Annotated[
    str | None, typer.Option("--select", metavar="STREAM", help="The query to print. Default: the last one.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", "-o", metavar="STREAM=PATH", help="Write a query to a .csv, .jsonl or .parquet file."
    ),
]
Format = Annotated[
    OutputFormat | None, typer.Option("--format", help="Default: a table on a terminal, CSV elsewhere.")
]
Timezone = Annotated[
    str,
    typer.Option("--timezone", metavar="ZONE", help="For times without a zone, calendar days and output."),
]
Until = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Move time on to here after the last event.")
]
Rejects = Annotated[
    Path | None, typer.Option("--rejects", metavar="PATH", help="Keep the malformed rows here.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Stop at the first malformed row.")]


def named_values(
    flag: str, values: Sequence[str] | None, only_name: str | None = None
) -> dict[str, list[str]]:
    """The values of a NAME=VALUE flag by name. The name may be left out where only one is possible."""
    spellings: dict[str, str] = {}
    found: dict[str, list[str]] = {}
    for value in values or ():
        name, equals, rest = value.partition("=")
        # A path may hold "=" too, as in lake/year=2026/part.parquet.
        is_nameless = not equals or ("/" in name and Path(name).parent.is_dir())
        if is_nameless and only_name is not None:
            name, rest = only_name, value
        if not (name and rest):
            raise ProgramError(f'{flag} takes NAME=PATH, not "{value}".')
        found.setdefault(spellings.setdefault(name.casefold(), name), []).append(rest)
    return found


def spare_inputs(
    app: Path,
    job: Job,
    outputs: Sequence[str] | None,
    *others: Path | None,
    also_read: Sequence[Path | None] = (),
) -> None:
    """Refuses to write the outputs, or the `others`, over a file that the run reads."""
    inputs = [opened for opened in job.inputs.values() if isinstance(opened, FileInput)]
    read = [app, *also_read, *(path for opened in inputs for path in opened.paths)]
    written = [Path(path) for paths in named_values("--output", outputs, "result").values() for path in paths]
    refuse_overwriting(read, [*written, *others])


def open_job(
    app: Path, inputs: Sequence[str] | None, tables: Sequence[str] | None, flags: FileFlags, timezone: str
) -> Job:
    zone(timezone)
    script = parse(read_program(app), str(app))
    streams = [need.name for need in script.inputs() if not need.is_table]
    # Where nothing else is read, a file without a name takes the place of a built-in stream.
    streams = streams or [need.name for need in script.built_in]
    table_paths = named_values("--table", tables)
    paths = named_values("--input", inputs, streams[0] if len(streams) == 1 else None) | table_paths
    if sum(path == "-" for given in paths.values() for path in given) > 1:
        raise ProgramError("Standard input can feed only one input.")
    options = flags.read_options(list(paths), timezone)
    opened = {name: FileInput(name, given, options[name]) for name, given in paths.items()}
    return Job(script, opened, {"timezone": timezone, "tables": list(table_paths)})
