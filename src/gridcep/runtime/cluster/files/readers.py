"""Reads a portion of an input's files on the worker that has them."""

from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gridcep.connectors.files.input import FileInput, Reread
from gridcep.formats.converters import Converter
from gridcep.formats.options import ReadOptions
from gridcep.formats.parquet import Parquet
from gridcep.model.events import LINE_BITS, SEQ, TIME, Batch, Reject, concat, seqs, times, with_seqs
from gridcep.model.state import batch_to_bytes
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.files.stamps import Stamp

# Enough to make the cost of the calls that carry them small.
_ROWS_PER_READ = 100_000
# What inference asks of a file's format.
_FORMAT_FACTS = ("names", "nameless", "has_types", "has_fixed_columns", "quotes_text", "separator")

# An event's TIME and SEQ.
Position: TypeAlias = tuple[int, int]
START: Position = (BEGINNING, 0)
END: Position = (FOREVER, 0)


@dataclass(frozen=True)
class Files:
    """An input as the command line gives it. Its `repr` is part of a checkpoint's fingerprint."""

    name: str
    paths: Sequence[str]
    options: ReadOptions
    # For each path, the one node that it is to be read on, or None. May be empty for all None.
    nodes: Sequence[str | None] = field(default=(), repr=False)

    @property
    def pinned(self) -> Sequence[str | None]:
        return self.nodes or [None] * len(self.paths)


@dataclass(frozen=True)
class Portion:
    node: str
    # Indexes into the division's files, rising.
    files: tuple[int, ...]
    # Of one Parquet file, it has the stripes whose number leaves the first as the remainder by the second.
    stripe: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class Division:
    """Who reads what. A checkpoint holds it."""

    request: str
    # Events of equal time are in the order of these.
    files: tuple[Stamp, ...]
    portions: tuple[Portion, ...]
    # Whether events without a key belong to the node that reads them. Otherwise the producers take turns.
    is_own: bool = True
    # Producers that were not there to be asked for their files.
    lost: tuple[str, ...] = ()

    def labels(self) -> list[str]:
        """Each file as a message names it: with its node, if another node has one of that name."""
        nodes = {index: portion.node for portion in self.portions for index in portion.files}
        holders = Counter(name for name, _ in {(s.name, nodes[index]) for index, s in enumerate(self.files)})
        return [f"{nodes[i]}:{s.path}" if holders[s.name] > 1 else s.path for i, s in enumerate(self.files)]


@dataclass(frozen=True)
class Progress:
    """What is known of a portion from reading it. A checkpoint holds it."""

    # The time of the next event, or of the last one once there is no more.
    time: int = BEGINNING
    done: bool = False
    fraction: float = 0.0
    rejects: int = 0
    # Once it is done: the labels of the files that had a good row.
    accepted_from: tuple[str, ...] = ()
    # Its first events that are left out, whatever their position. Only an older checkpoint has any.
    skipped: int = 0


@dataclass(frozen=True)
class Brief:
    """How a portion is to be read. The driver decides that, since it knows the files of all nodes."""

    source: Source
    recipes: list[list[Converter]]
    must_sort: bool
    # Whether every column that any file has is known.
    has_all_names: bool
    # Rejects that are known from before, and events before `start`, are left out.
    after: Progress = field(default_factory=Progress)
    start: Position = START


class Doubt(Exception):
    """A reader has met rows that do not fit its brief: `shaken` columns, or with None, rows out of order."""

    def __init__(self, stream: str, shaken: list[str] | None) -> None:
        super().__init__(stream, shaken)
        self.stream, self.shaken = stream, shaken


class Reader(FileInput):
    """An event's SEQ is its file and line in the whole input, or its number if there is no other reader."""

    def __init__(self, files: Files, division: Division, number: int) -> None:
        portion, labels = division.portions[number], division.labels()
        super().__init__(files.name, [division.files[index].name for index in portion.files], files.options)
        for stored, index in zip(self._files, portion.files, strict=True):
            stored.label = labels[index]
        self._stripe = portion.stripe
        self._shifts = (np.array(portion.files) - np.arange(len(portion.files))) << LINE_BITS
        self._is_alone = len(division.portions) == 1
        self.progress = Progress()
        self._batches: Generator[Batch, None, None] | None = None
        self._next: Batch | None = None
        self._rejects: list[Reject] = []
        self._rejects_seen = 0

    def survey(self, covering: Mapping[int, Collection[str | None] | None]) -> dict[int, dict[str, Any]]:
        """Surveys these columns of these files. Gives what is then known of each, for `RemoteSurvey`."""
        known = {}
        for index, names in covering.items():
            survey = self._surveys[index]
            survey.cover(names)
            facts = SimpleNamespace(**{name: getattr(survey.format, name) for name in _FORMAT_FACTS})
            known[index] = vars(survey) | {
                "format": facts,
                "stored": SimpleNamespace(label=survey.stored.label),
            }
        return known

    def sample(self, brief: Brief, rows: int) -> list[bytes]:
        self.begin(brief)
        sample = []
        while rows > 0 and (batches := self.read()[0]):
            sample.append(batch_to_bytes(batch := concat(batches).slice(0, rows)))
            rows -= batch.num_rows
        self.rewind()
        return sample

    def begin(self, brief: Brief) -> None:
        self.rewind()
        self._brief, self._must_sort, self.progress = brief, brief.must_sort, brief.after

    def rewind(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches, self._rejects, self._rejects_seen = None, [], 0

    def read(self, size: int = 1) -> tuple[list[Batch], Position, list[Reject]]:
        """So many times the usual number of events, the position of the next, and the new rejects."""
        if self._batches is None:
            self._batches = self._events()
            self._next = next(self._batches, None)
        parts, rows = [], 0
        while self._next is not None and rows < size * _ROWS_PER_READ:
            parts.append(self._next)
            rows += self._next.num_rows
            self._next = next(self._batches, None)
        following = END if self._next is None else first_position(self._next)
        self.progress = replace(
            self.progress,
            time=self._latest if following == END else following[0],
            done=following == END,
            fraction=self.fraction_read,
            rejects=max(self.progress.rejects, self._rejects_seen),
            accepted_from=tuple(self.accepted_from if following == END else ()),
        )
        rejects, self._rejects = self._rejects, []
        return parts, following, rejects

    def close(self) -> None:
        self.rewind()
        super().close()

    def _events(self) -> Generator[Batch, None, None]:
        brief, own = self._brief, self._striped() if self._stripe[1] > 1 else self
        count, self._latest = 0, BEGINNING
        try:
            with closing(own.in_order(brief.source, brief.recipes, self._reject)) as batches:
                for read in filter(len, batches):
                    if self._is_alone:
                        batch = with_seqs(read, np.arange(count, count + read.num_rows))
                    else:
                        batch = with_seqs(read, seqs(read) + self._shift(seqs(read)))
                    known = max(brief.after.skipped - count, count_before(batch, brief.start))
                    count, self._latest = count + batch.num_rows, int(times(batch)[-1])
                    if known < batch.num_rows:
                        yield batch.slice(known)
            self.accepted_from = own.accepted_from
        except Reread:
            raise Doubt(self.name, None) from None

    def _shift(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        """What turns the number of a file in the portion into that in the input."""
        return np.asarray(self._shifts if len(self._shifts) == 1 else self._shifts[own >> LINE_BITS])

    def _striped(self) -> "Reader":
        """A copy that reads its stripes alone, while a survey still covers the whole file."""
        own, survey = copy(self), copy(self._surveys[0])
        survey.format = parquet = copy(survey.format)
        assert isinstance(parquet, Parquet)
        parquet.stretches = _stripes(parquet)[self._stripe[0] :: self._stripe[1]]
        own._surveys = [survey]
        return own

    def _reconsider(self, recipes: list[list[Converter]], source: Source, shaken: list[str]) -> None:
        if shaken or not self._brief.has_all_names:
            raise Doubt(self.name, shaken)

    def _reject(self, rejected: Reject) -> None:
        self._rejects_seen += 1
        if self._rejects_seen > self._brief.after.rejects:
            self._rejects.append(rejected)


def first_position(batch: Batch) -> Position:
    return batch.column(TIME)[0].as_py(), batch.column(SEQ)[0].as_py()


def count_before(batch: Batch, position: Position) -> int:
    """In a batch that is in order."""
    moments = times(batch)
    tied, later = moments.searchsorted(position[0]), moments.searchsorted(position[0], side="right")
    return int(tied + seqs(batch)[tied:later].searchsorted(position[1]))


def stripes_of(files: Files, stamp: Stamp) -> int:
    """How many readers can share a file. In a zone with a repeated hour, a row's time rests on the last."""
    if files.options.timezone != "UTC" or not stamp.sample:
        return 1
    with closing(Reader(files, Division("", (stamp,), (Portion("", (0,)),)), 0)) as reader:
        found = reader._surveys[0].format
        return len(_stripes(found)) if isinstance(found, Parquet) else 1


def _stripes(parquet: Parquet) -> list[range]:
    """Whole row groups, enough for a read."""
    cuts, groups = [0], len(parquet.starts) - 1
    for group in range(1, groups):
        if parquet.starts[group] - parquet.starts[cuts[-1]] >= _ROWS_PER_READ:
            cuts.append(group)
    return [range(start, end) for start, end in pairwise([*cuts, groups])]
