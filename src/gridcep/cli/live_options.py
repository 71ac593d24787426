"""The flags of the commands that run a live server."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import typer

from gridcep.cli.job_options import named_values
from gridcep.connectors.files.input import FileInput
from gridcep.connectors.live.address import Address, parse_address
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import Batch, Reject, concat
from gridcep.model.time import DAY, SECOND
from gridcep.plan.basic import Source
from gridcep.runtime.job import read_whole
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.outputs import Route, default_rejects
from gridcep.runtime.live.recent import USUAL_BYTES
from gridcep.runtime.live.watermarks import Timing

_log = logging.getLogger(__name__)

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=URL",
        help="mqtt://HOST:PORT/TOPIC, kafka://HOST:PORT/TOPIC, a growing file, replay:PATH, "
        "sqlite:PATH?table=T or python:MODULE:NAME. May repeat.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output",
        "-o",
        metavar="STREAM=PATH_OR_URL",
        help="A .jsonl or .csv file, mqtt://, kafka://, http(s)://, python:MODULE:NAME or -. "
        "STREAM may be *, for every query. Default: the last query to standard output.",
    ),
]
StateFolder = Annotated[
    Path, typer.Option("--state", metavar="DIR", help="Checkpoints, the journal and results that wait.")
]
Http = Annotated[str | None, typer.Option("--http", metavar="HOST:PORT", help="Offer the HTTP API here.")]
Rejects = Annotated[
    str | None,
    typer.Option("--rejects", metavar="PATH_OR_URL", help="Rejected events. Default: rejects.jsonl in DIR."),
]
Late = Annotated[
    str | None, typer.Option("--late", metavar="PATH_OR_URL", help="Late events. Default: with the rejects.")
]
Evidence = Annotated[
    bool | None,
    typer.Option(
        "--evidence/--no-evidence",
        help="Keep the events behind each result. A change resets all state. Default: as DIR has it; "
        "in a new DIR, on with --http.",
        show_default=False,
    ),
]
EpochUnit = Annotated[
    str | None,
    typer.Option("--epoch-unit", metavar="s|ms|us|ns", help="The unit of times written as numbers."),
]
DateOrder = Annotated[
    str | None, typer.Option("--date-order", metavar="dmy|mdy", help="Whether 01/02/2024 has the day first.")
]
Idle = Annotated[
    float,
    typer.Option(
        "--idle", metavar="SECONDS", help="After this quiet, a device's time runs on; inf for never."
    ),
]
MaxSkew = Annotated[
    float, typer.Option("--max-skew", metavar="SECONDS", help="Reject events this far ahead of the clock.")
]
CheckpointInterval = Annotated[
    float, typer.Option("--checkpoint-interval", metavar="SECONDS", help="Bounds the work of a recovery.")
]
OutboxLimit = Annotated[
    float, typer.Option("--outbox-limit", metavar="MIB", help="Stop intake when this much waits for a sink.")
]
WhyMemory = Annotated[
    float,
    typer.Option("--why-memory", metavar="MIB", help="Recent input kept for why, with --http; 0 for none."),
]
WHY_MEMORY = USUAL_BYTES // 2**20
Node = Annotated[
    str | None, typer.Option("--node", metavar="NAME", help="Run only this node's share of --placement.")
]
Placement = Annotated[
    Path | None,
    typer.Option("--placement", metavar="FILE", help="From place --save.", exists=True, dir_okay=False),
]
Controllers = Annotated[
    list[str] | None,
    typer.Option(
        "--controller", metavar="NODE", help="A node of --placement that controls sensors. May repeat."
    ),
]
Broker = Annotated[
    str | None,
    typer.Option("--broker", metavar="mqtt://HOST:PORT/PREFIX", help="Carries the channels between nodes."),
]


def routes(flag: str, values: Sequence[str] | None) -> list[Route]:
    """A faulty value is never quoted, since it may hold a secret."""
    found = []
    for value in values or ():
        named = re.fullmatch(r"([^=:]+)=(.+)", value, re.DOTALL)
        if named is None:
            raise ProgramError(f"{flag} takes NAME=URL, such as Reading=mqtt://localhost:1883/meters/#.")
        found.append(Route(named[1], _address(named[2])))
    return found


def side_routes(rejects: str | None, late: str | None, state: Path) -> list[Route]:
    rejected = Address("file", str(default_rejects(state))) if rejects is None else _address(rejects)
    return [Route(REJECTS, rejected), Route(LATE, rejected if late is None else _address(late))]


def timing(idle: float, max_skew: float, spelling: ReadOptions) -> Timing:
    idle_limit = None if idle == math.inf else _micros("--idle", idle)
    return Timing(idle_limit, _micros("--max-skew", max_skew), spelling.epoch_unit, spelling.date_order)


def positive(flag: str, value: float) -> float:
    if not value > 0:
        raise ProgramError(f"{flag} must be above 0.")
    return value


def why_bytes(mebibytes: float) -> float:
    if not mebibytes >= 0:
        raise ProgramError("--why-memory must be 0 or above.")
    return mebibytes * 2**20


def table_readers(
    tables: Sequence[str] | None, spelling: ReadOptions
) -> dict[str, Callable[[Source], Batch]]:
    paths = named_values("--table", tables)
    return {name.casefold(): partial(_read_table, given, spelling) for name, given in paths.items()}


def _micros(flag: str, seconds: float) -> int:
    return math.ceil(min(positive(flag, seconds) * SECOND, 10_000 * 365 * DAY))


def _address(text: str) -> Address:
    address = parse_address(text)
    if address.inline_password is not None:
        _log.warning("%s: other users can see a password on the command line. Use password_env.", address)
    return address


def _read_table(paths: list[str], spelling: ReadOptions, source: Source) -> Batch:
    def refuse(reject: Reject) -> None:
        raise DataError(reject.cause, reject.place)

    batches = read_whole(FileInput(source.name, paths, spelling), source, refuse)
    return concat(batches) if batches else pa.RecordBatch.from_pylist([], source.input_schema)
