"""Reads an input's files on the worker where its events arise."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from gridcep.connectors.files.input import FileInput
from gridcep.connectors.files.options import ReadOptions
from gridcep.model.events import Batch, Reject, concat, times
from gridcep.model.state import batch_to_bytes
from gridcep.model.time import BEGINNING
from gridcep.plan.basic import Source

# Enough to make the cost of the calls that carry them small.
_ROWS_PER_READ = 100_000


@dataclass(frozen=True)
class Files:
    name: str
    paths: Sequence[str]
    options: ReadOptions


@dataclass(frozen=True)
class Progress:
    """How far an input has been read. A checkpoint holds it."""

    rows: int = 0
    rejects: int = 0
    # The time of the next event, or of the last one once there is no more.
    watermark: int = BEGINNING
    done: bool = False
    fraction: float = 0.0


@dataclass(frozen=True)
class Reading:
    stream: str
    progress: Progress
    rejects: list[Reject]


class Reader:
    def __init__(self, files: Files) -> None:
        self.input = FileInput(files.name, files.paths, files.options)
        self._batches: Generator[Batch, None, None] | None = None
        self._next: Batch | None = None
        self._rejects: list[Reject] = []
        self._rows = self._rejects_seen = 0

    def sample(self, source: Source, rows: int) -> list[bytes]:
        self.rewind()
        sample = []
        with closing(self.input.batches(source, lambda reject: None)) as batches:
            for batch in batches:
                sample.append(batch_to_bytes(batch.slice(0, rows)))
                if (rows := rows - batch.num_rows) <= 0:
                    break
        return sample

    def rewind(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches, self._rejects = None, []
        self._rows = self._rejects_seen = 0

    def read(self, source: Source, after: Progress) -> tuple[Batch | None, Reading]:
        """The next events. After a rewind, what `after` covers is read again and left out."""

        def reject(rejected: Reject) -> None:
            self._rejects_seen += 1
            if self._rejects_seen > after.rejects:
                self._rejects.append(rejected)

        if self._batches is None:
            self._batches = self.input.batches(source, reject)
            self._pull()
        parts = []
        while self._next is not None and self._rows < after.rows + _ROWS_PER_READ:
            if (known := after.rows - self._rows) < self._next.num_rows:
                parts.append(self._next.slice(max(0, known)))
            self._rows += self._next.num_rows
            self._pull()
        batch = concat(parts) if parts else None
        if self._next is not None:
            watermark = int(times(self._next)[0])
        else:
            watermark = after.watermark if batch is None else int(times(batch)[-1])
        rejects, self._rejects = self._rejects, []
        done, fraction = self._next is None, self.input.fraction_read
        progress = Progress(self._rows, after.rejects + len(rejects), watermark, done, fraction)
        return batch, Reading(source.name, progress, rejects)

    def close(self) -> None:
        self.rewind()
        self.input.close()

    def _pull(self) -> None:
        self._next = next((batch for batch in self._batches or () if batch.num_rows), None)
