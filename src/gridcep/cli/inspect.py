"""`gridcep inspect`: how a file is read, before any query is written."""

import json
from contextlib import closing
from typing import Annotated, Any

import typer

from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.connectors.files.input import FileInput
from gridcep.formats.writers import printable
from gridcep.runtime.inspection import inspect_input

Files = Annotated[str, typer.Argument(metavar="FILE", help="A file, a glob or a folder.", show_default=False)]
Name = Annotated[str, typer.Option("--name", metavar="STREAM", help="The name in the CREATE STREAM.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]


@with_file_flags
def command(path: Files, name: Name = "events", as_json: AsJson = False, *, flags: FileFlags) -> None:
    """Show how a file is read: its header, types and time, the rows set aside, and a CREATE STREAM."""
    with closing(FileInput(name, [path], flags.read_options([name])[name])) as opened:
        found, doubt = inspect_input(opened)
    print(json.dumps(found, indent=2) if as_json else "\n".join(map(printable, _lines(found))))
    if doubt is not None:
        raise doubt


def _lines(found: dict[str, Any]) -> list[str]:
    facts = dict(found["layout"])
    if (time := found["time"]) is not None:
        span = f", from {time['first']} to {time['last']}" if time["first"] else ""
        facts |= {"time": time["column"] + span, "zone": time["zone"]}
    else:
        facts["time"] = "none found"
    if (rows := found["rows"]) is not None:
        facts["rows"] = f"{rows['read']:,} read, {rows['rejected']:,} set aside"
    lines = [found["file"], *(f"  {name:<10} {value}" for name, value in facts.items()), ""]
    table = [("column", "type", "first value")]
    table += [(each["name"], each["type"], (each["example"] or "")[:40]) for each in found["columns"]]
    widths = [max(len(row[at]) for row in table) for at in (0, 1)]
    lines += [f"  {name:<{widths[0]}}  {kind:<{widths[1]}}  {first}".rstrip() for name, kind, first in table]
    remarks = [*(f"{each['place']}: {each['cause']}" for each in found["set_aside"]), *found["notes"]]
    return [*lines, *([""] if remarks else []), *remarks, "", found["declaration"]]
