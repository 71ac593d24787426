"""The token of the HTTP API."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gridcep.connectors.live.address import read_secret
from gridcep.model.errors import ProgramError

TokenFile = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="PATH", help="Holds the API's token. Default: $GRIDCEP_TOKEN."),
]


def read_token(token_file: Path | None) -> str | None:
    token = (
        os.environ.get("GRIDCEP_TOKEN", "").strip() or None if token_file is None else read_secret(token_file)
    )
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise ProgramError("The token must be one line of ASCII text.")
    return token
