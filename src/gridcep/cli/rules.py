"""`gridcep rules`: lists and changes the rules of a running server, through its HTTP API."""

import http.client
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from gridcep.cli.tokens import TokenFile, read_token
from gridcep.connectors.live.address import parse_address
from gridcep.connectors.program import read_program
from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.reports import describe_changes
from gridcep.runtime.live.rules import SUBMITTED, split

commands = typer.Typer(
    help="List, add, replace and remove the rules of a running server.", no_args_is_help=True
)

_PATIENCE_SECONDS = 120

ServerAddress = Annotated[
    str, typer.Option("--http", metavar="HOST:PORT", help="Where the server offers its HTTP API; or a URL.")
]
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


@dataclass(frozen=True)
class Client:
    server: str
    token_file: Path | None

    def call(
        self, method: str, path: str, body: str | dict[str, str] | None = None, file: Path | None = None
    ) -> Any:
        server = f"127.0.0.1:{self.server}" if self.server.isdecimal() else self.server
        address = parse_address(server if "://" in server else f"http://{server}")
        secure = address.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = connect(*address.host_and_port(443 if secure else 80), timeout=_PATIENCE_SECONDS)
        text = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json" if isinstance(body, dict) else "application/sql"}
        if (token := read_token(self.token_file)) is not None:
            headers["Authorization"] = f"Bearer {token}"
        try:
            connection.request(method, address.path.rstrip("/") + path, text and text.encode(), headers)
            response = connection.getresponse()
            answer = json.load(response)
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it gave no answer that could be read"
            raise DataError(f"No gridcep server answers at {address}: {cause}.") from None
        finally:
            connection.close()
        if response.status < 300:
            return answer
        message = str(answer.get("error", answer) if isinstance(answer, dict) else answer)
        if file is not None and message.startswith(f"{SUBMITTED}:"):
            message = str(file) + message.removeprefix(SUBMITTED)
        raise (DataError if response.status >= 500 else ProgramError)(message)


def _read(file: Path) -> str:
    return sys.stdin.read() if str(file) == "-" else read_program(file)


def _report(changes: dict[str, Any]) -> None:
    print(describe_changes(Changes(*(tuple(changes[key]) for key in ("kept", "reset", "added", "removed")))))
