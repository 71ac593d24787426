"""How a command reaches the HTTP API of a running server."""

import http.client
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from gridcep.cli.tokens import read_token
from gridcep.connectors.live.address import parse_address
from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.live.rules import SUBMITTED

_PATIENCE_SECONDS = 120

ServerAddress = Annotated[
    str, typer.Option("--http", metavar="HOST:PORT", help="Where the server offers its HTTP API; or a URL.")
]


@dataclass(frozen=True)
class Client:
    server: str
    token_file: Path | None

    def call(
        self, method: str, path: str, body: str | dict[str, str] | None = None, file: Path | None = None
    ) -> Any:
        server = f"127.0.0.1:{self.server}" if self.server.isdecimal() else self.server
        address = parse_address(server if "://" in server else f"http://{server}")
        if address.scheme not in ("http", "https"):
            raise ProgramError("--http takes HOST:PORT, or a URL that starts with http:// or https://.")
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
