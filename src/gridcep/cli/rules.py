"""`gridcep rules`: lists and changes the rules of a running server, through its HTTP API."""

import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from gridcep.cli.client import Client, ServerAddress
from gridcep.cli.tokens import TokenFile
from gridcep.connectors.text import read_text
from gridcep.model.encodings import decode_text
from gridcep.model.errors import ProgramError
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.reports import describe_changes
from gridcep.runtime.live.rules import split

commands = typer.Typer(
    help="List, add, replace and remove the rules of a running server.", no_args_is_help=True
)

RuleFile = Annotated[
    Path, typer.Argument(metavar="RULE.sql", help="One or more CREATE statements, or - for standard input.")
]


@commands.command("list")
def list_rules(http: ServerAddress, token_file: TokenFile = None) -> None:
    """Print the running program."""
    for rule in Client(http, token_file).call("GET", "/queries"):
        print(f"{rule['sql']};")


@commands.command()
def add(file: RuleFile, http: ServerAddress, token_file: TokenFile = None) -> None:
    """Add rules whose names are new."""
    _report(Client(http, token_file).call("POST", "/queries", _read(file), file))


@commands.command()
def replace(file: RuleFile, http: ServerAddress, token_file: TokenFile = None) -> None:
    """Replace the rules of the same names. Only what changes loses its state."""
    sql = _read(file)
    if not (statements := split(sql)):
        raise ProgramError(f"{file} holds no statement.")
    _report(Client(http, token_file).call("PUT", f"/queries/{quote(statements[0].name, safe='')}", sql, file))


@commands.command()
def remove(name: str, http: ServerAddress, token_file: TokenFile = None) -> None:
    """Remove a rule that no other reads."""
    _report(Client(http, token_file).call("DELETE", f"/queries/{quote(name, safe='')}"))


def _read(file: Path) -> str:
    return decode_text(sys.stdin.buffer.read(), "<stdin>") if str(file) == "-" else read_text(file)


def _report(changes: dict[str, Any]) -> None:
    print(describe_changes(Changes(*(tuple(changes[key]) for key in ("kept", "reset", "added", "removed")))))
    for message in changes.get("warnings", ()):
        print(f"warning: {message}", file=sys.stderr)
