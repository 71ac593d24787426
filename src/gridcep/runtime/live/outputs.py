"""Where results go, each exactly once into a file or an outbox.

A checkpoint marks how far each had been written. Recovery repeats the work after the checkpoint, and leaves
out every line that it already finds after the mark. Nothing is rewritten, so a reader may follow the file.
"""

import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.schemes import open_sink
from gridcep.formats.writers import csv_header, csv_lines, json_lines
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.events import Batch, is_hidden
from gridcep.model.state import State
from gridcep.runtime.live.contract import EVERY_QUERY
from gridcep.runtime.live.outbox import Outbox, count_waiting
from gridcep.runtime.live.refusals import Refusals
from gridcep.runtime.live.result_file import ResultFile

_log = logging.getLogger(__name__)

_STREAM_COLUMN = "_stream"
_STANDARD_OUTPUT = ("-", "/dev/stdout")


@dataclass(frozen=True)
class Route:
    """An input or an output, as NAME=ADDRESS."""

    stream: str
    address: Address


class _Output:
    def __init__(self, target: ResultFile | Outbox, *, is_csv: bool = False) -> None:
        self.target = target
        self.is_csv = is_csv
        self.streams: list[str] = []
        self.needed_columns: Sequence[str] = ()
        self.unwritten: list[bytes] = []
        # The lines that are there already and may be made again. None in the recovery of a new output.
        self.present: Counter[bytes] | None = Counter()

    def add(self, records: list[bytes]) -> None:
        if self.present is None:
            return
        if self.present:
            # A CSV record may span lines, and a crash may fall between them.
            records = [line for record in records for line in record.split(b"\n") if not self._found(line)]
        self.unwritten += records

    def _found(self, line: bytes) -> bool:
        assert self.present is not None
        if found := self.present[line] > 0:
            self.present[line] -= 1
        return found


class Outputs:
    def __init__(self, folder: Path, instance: str) -> None:
        self._folder = folder
        self._instance = instance
        self._outputs: dict[str, _Output] = {}
        self._of_stream: dict[str, list[_Output]] = {}
        self._earlier_marks: Mapping[str, int] = {}
        self.awaits_repeats = False

    def open(self, routes: Sequence[Route], schemas: Mapping[str, pa.Schema]) -> None:
        for route in routes:
            self._open(route)
        self.check(schemas)
        for folder in self._folder.glob("outbox/*/"):
            if folder.name not in self._outputs and (waiting := count_waiting(folder)):
                _log.warning("%d results in %s wait for a sink that no --output names now.", waiting, folder)

    def check(self, schemas: Mapping[str, pa.Schema]) -> None:
        """Refuses streams whose results their outputs could not take."""
        for stream, schema in schemas.items():
            for output in self._of_stream.get(stream.casefold(), ()):
                if output.is_csv and isinstance(output.target, ResultFile):
                    output.target.check_header(_header(schema))
                names = {name.casefold() for name in schema.names}
                for column in output.needed_columns:
                    if column.casefold() not in names:
                        raise ProgramError(
                            f'{output.target.label} needs a column "{column}", which {stream} does not have.'
                            + suggestion(column, schema.names)
                        )
        for output in self._outputs.values():
            mixed = EVERY_QUERY in output.streams or len(output.streams) > 1
            if output.is_csv and mixed and not all(map(is_hidden, output.streams)):
                raise ProgramError(f"{output.target.label} can take only one stream. Use JSON lines.")

    def describe(self, schemas: Mapping[str, pa.Schema]) -> None:
        for stream, schema in schemas.items():
            for output in self._of_stream.get(stream.casefold(), ()):
                if output.is_csv and isinstance(output.target, ResultFile):
                    output.target.header = _header(schema)

    @contextmanager
    def recovering(self, saved: State) -> Iterator[None]:
        """`saved` has what `marks` gave. Call `forget_repeats` once the engine has repeated all its work."""
        marks = self._earlier_marks = saved.get("marks", {})
        for key, output in self._outputs.items():
            awaited = saved.get("repeats", {}).get(key, [])
            output.present = (
                Counter([*awaited, *output.target.lines_since(marks[key])]) if key in marks else None
            )
        yield
        for output in self._outputs.values():
            if output.present is None and isinstance(output.target, ResultFile):
                output.target.end_line()
            output.present = +(output.present or Counter())
        self.awaits_repeats = any(output.present for output in self._outputs.values())

    def forget_repeats(self) -> None:
        self.awaits_repeats = False
        for output in self._outputs.values():
            output.present = Counter()

    def start(self) -> None:
        for outbox in self._outboxes:
            outbox.start()

    def add(self, stream: str, batch: Batch, timezone: str) -> None:
        for output in self._of_stream.get(stream.casefold(), ()):
            output.add(csv_lines(batch, timezone) if output.is_csv else json_lines(batch, timezone))
        if not is_hidden(stream) and (outputs := self._of_stream.get(EVERY_QUERY)):
            named = batch.add_column(0, _STREAM_COLUMN, pa.repeat(stream, batch.num_rows))
            for output in outputs:
                output.add(json_lines(named, timezone))

    def add_objects(self, channel: str, objects: Sequence[Mapping[str, Any]]) -> None:
        for output in self._of_stream.get(channel.casefold(), ()):
            output.add(list(map(msgspec.json.encode, objects)))

    @property
    def has_unwritten(self) -> bool:
        return any(output.unwritten for output in self._outputs.values())

    def outboxes_of(self, query: str) -> list[Outbox]:
        every = () if is_hidden(query) else self._of_stream.get(EVERY_QUERY, ())
        outputs = (*self._of_stream.get(query.casefold(), ()), *every)
        return [output.target for output in outputs if isinstance(output.target, Outbox)]

    def write(self) -> None:
        """After an OSError nothing is lost, and it may be called again."""
        for output in self._outputs.values():
            if output.unwritten:
                output.target.append(b"\n".join([*output.unwritten, b""]))
                output.unwritten.clear()

    def marks(self) -> State:
        """The ends of all results so far, which `sync` then makes durable."""
        self.write()
        outputs = self._outputs.items()
        return {
            "marks": {key: output.target.mark() for key, output in outputs},
            "repeats": {key: list(output.present.elements()) for key, output in outputs if output.present},
        }

    def sync(self) -> None:
        """This and `checkpointed` may run on another thread."""
        for output in self._outputs.values():
            output.target.sync()

    def checkpointed(self, saved: State) -> None:
        for key, output in self._outputs.items():
            if isinstance(output.target, Outbox):
                output.target.release(self._earlier_marks.get(key, 0))
        self._earlier_marks = saved["marks"]

    def overfull(self, limit: float) -> str | None:
        return next((outbox.label for outbox in self._outboxes if outbox.waiting_bytes >= limit), None)

    def drain(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        for outbox in self._outboxes:
            outbox.drain(give_up_at)

    def status(self) -> list[dict[str, Any]]:
        written = {"waiting": 0, "waiting_bytes": 0, "refused": 0, "failure": None}
        return [
            {"stream": stream, "address": output.target.label}
            | (output.target.status() if isinstance(output.target, Outbox) else written)
            for output in self._outputs.values()
            for stream in output.streams
        ]

    def close(self) -> None:
        for output in self._outputs.values():
            output.target.close()

    @property
    def _outboxes(self) -> list[Outbox]:
        return [output.target for output in self._outputs.values() if isinstance(output.target, Outbox)]

    def _open(self, route: Route) -> None:
        stream, address = route.stream.casefold(), route.address
        siblings = self._of_stream.setdefault(stream, [])
        if address.scheme == "file" and address.path not in _STANDARD_OUTPUT:
            address.allow(())
            # Relative, so that the two may move together.
            key = os.path.relpath(Path(address.path).resolve(), self._folder.resolve())
            output = self._outputs.get(key) or self._open_file(Path(address.path))
        else:
            # Not by address, so that waiting results follow a sink that has moved.
            ordinal = sum(isinstance(sibling.target, Outbox) for sibling in siblings)
            key = hashlib.sha256(f"{self._instance} {stream} {ordinal}".encode()).hexdigest()[:12]
            sink = open_sink(address, route.stream)
            refusals = Refusals(self._folder / "refused.jsonl", route.stream, str(address))
            output = _Output(Outbox(self._folder / "outbox" / key, sink, str(address), refusals))
            output.needed_columns = sink.columns
        self._outputs[key] = output
        if output not in siblings:
            siblings.append(output)
            output.streams.append(route.stream)

    def _open_file(self, path: Path) -> _Output:
        own = path.resolve() == default_rejects(self._folder).resolve()
        return _Output(ResultFile(path, rotates=own), is_csv=path.suffix.lower() == ".csv")


def default_rejects(state_folder: Path) -> Path:
    return state_folder / "rejects.jsonl"


def _header(schema: pa.Schema) -> bytes:
    return csv_header(schema) + b"\n"
