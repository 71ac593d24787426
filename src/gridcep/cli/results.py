"""Where a run's results and rejects go. Nothing shows until the run has succeeded."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from types import TracebackType
from typing import BinaryIO, Self, cast

from gridcep.cli.job_options import OutputFormat, named_values
from gridcep.connectors.files.output import RejectWriter, atomic_file
from gridcep.formats.writers import Writer, format_of, open_writer
from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, Reject
from gridcep.node.ends import result_schema
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.job import AllRejected

_SPOOL_BYTES = 4 << 20
# Endings under which CSV would be a surprise.
_OTHER_FORMATS = (".tsv", ".xls", ".xlsx", ".xml", ".zip", ".bz2", ".xz", ".zst", ".arrow", ".feather")


@dataclass(frozen=True)
class Destinations:
    select: str | None = None
    outputs: Sequence[str] | None = None
    format: OutputFormat | None = None
    rejects: Path | None = None


class Results:
    """One pass's output. A file may yet turn out to be unsorted, so standard output waits for the end too."""

    def __init__(self, plan: Plan, destinations: Destinations) -> None:
        self._plan = plan
        self._destinations = destinations
        self._writers: dict[str, list[Writer]] = {}
        self._files = ExitStack()
        self._reject_file = ExitStack()
        self._spool: BinaryIO | None = None
        self._rejects: RejectWriter | None = None
        self.selected = plan.selected(destinations.select)

    def __enter__(self) -> Self:
        destinations = self._destinations
        outputs = named_values("--output", destinations.outputs, self.selected.name)
        files = [(self._plan.query(name), path) for name, paths in outputs.items() for path in paths]
        _refuse_repeats(
            [path for _, path in files] + ([str(destinations.rejects)] if destinations.rejects else [])
        )
        printed = [query for query, path in files if path == "-"]
        if not printed and (destinations.select or all(query is not self.selected for query, _ in files)):
            printed = [self.selected]
        with ExitStack() as stack:
            for query, path in files:
                if path != "-":
                    format_name = format_of(path) or destinations.format or _default_format(path)
                    writer = self._open(query, format_name, stack.enter_context(atomic_file(path)))
                    stack.callback(writer.abandon)
            for query in printed:
                self._spool = cast(BinaryIO, stack.enter_context(SpooledTemporaryFile(_SPOOL_BYTES)))
                self._open(
                    query, destinations.format or ("table" if sys.stdout.isatty() else "csv"), self._spool
                )
            if destinations.rejects is not None:
                stream = stack.enter_context(self._reject_file).enter_context(
                    atomic_file(destinations.rejects)
                )
                self._rejects = RejectWriter(stream, format_of(destinations.rejects))
            self._files = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, AllRejected):
            # They are what tells the user why, so they are kept although the results are not.
            with self._files:
                self._reject_file.close()
                raise error
        if error is not None:
            self._files.__exit__(kind, error, trace)
            return
        with self._files:
            for writers in self._writers.values():
                for writer in writers:
                    writer.close()
            if self._spool is not None:
                _print(self._spool)

    @property
    def wanted(self) -> list[str]:
        """The queries that are written somewhere."""
        return list(self._writers)

    def deliver(self, query: Query, batch: Batch) -> None:
        for writer in self._writers.get(query.name, ()):
            writer.write(batch)

    def reject(self, reject: Reject) -> None:
        if self._rejects is not None:
            self._rejects.write(reject)

    def _open(self, query: Query, format_name: str, stream: BinaryIO) -> Writer:
        writer = open_writer(str(format_name), stream, result_schema(query), self._plan.timezone)
        self._writers.setdefault(query.name, []).append(writer)
        return writer


def _default_format(path: str) -> str:
    if (ending := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise ProgramError(f"gridcep does not write {ending} files. End {path} in .csv, .jsonl or .parquet.")
    return "csv"


def _refuse_repeats(paths: Sequence[str]) -> None:
    resolved = [Path(path).resolve() for path in paths]
    for path, where in zip(paths, resolved, strict=True):
        if resolved.count(where) > 1 and not where.is_char_device():
            raise ProgramError(f"Two outputs would both be written to {path}.")


def _print(spool: BinaryIO) -> None:
    spool.seek(0)
    sys.stdout.flush()
    try:
        shutil.copyfileobj(spool, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. That must not undo the output files.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
