"""Reads a portion of an input's files on the worker that has them."""

from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.connectors.files.input import LINE_BITS, FileInput, Reread
from gridcep.formats.converters import Converter
from gridcep.formats.options import ReadOptions
from gridcep.formats.parquet import Parquet
from gridcep.model.events import Batch, Reject, concat, seqs, times
from gridcep.model.state import batch_to_bytes
from gridcep.model.time import BEGINNING
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.files.stamps import Stamp

# Enough to make the cost of the calls that carry them small.
_ROWS_PER_READ = 100_000
# What inference asks of a file's format.
_FORMAT_FACTS = ("names", "nameless", "has_types", "has_fixed_columns", "quotes_text", "separator")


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
    """How far an input, or a portion of it, has been read. A checkpoint holds it."""

    rows: int = 0
    rejects: int = 0
    # The time of the next event, or of the last one once there is no more.
    watermark: int = BEGINNING
    done: bool = False
    fraction: float = 0.0


@dataclass(frozen=True)
class Brief:
    """How a portion is to be read. The driver decides that, since it knows the files of all nodes."""

    source: Source
    recipes: list[list[Converter]]
    must_sort: bool
    # Whether every column that any file has is known.
    has_all_names: bool
    after: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Reading:
    batch: Batch | None
    # For each event, the number of its file or stripe in the whole input.
    pieces: NDArray[np.unsignedinteger[Any]]
    # The time and the piece of the next event, if there is one.
    following: tuple[int, int] | None
    rejects: list[Reject]
    # With the last events: the labels of the files that had a good row.
    accepted_from: frozenset[str]


class Doubt(Exception):
    """A reader has met rows that do not fit its brief: `shaken` columns, or with None, rows out of order."""

    def __init__(self, stream: str, shaken: list[str] | None) -> None:
        super().__init__(stream, shaken)
        self.stream, self.shaken = stream, shaken


class Reader(FileInput):
    def __init__(self, files: Files, division: Division, number: int) -> None:
        portion, labels = division.portions[number], division.labels()
        super().__init__(files.name, [division.files[index].name for index in portion.files], files.options)
        for stored, index in zip(self._files, portion.files, strict=True):
            stored.label = labels[index]
        self._stripe = portion.stripe
        # Where each piece begins, as a SEQ of `in_order`, and its number.
        self._bounds = np.arange(len(portion.files)) << LINE_BITS
        self._pieces = np.array(portion.files, np.min_scalar_type(len(division.files)))
        self._batches: Generator[Batch, None, None] | None = None
        self._next: Batch | None = None
        self._rejects: list[Reject] = []
        self._position = self._rejects_seen = 0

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
        while rows > 0 and (batch := self.read().batch) is not None:
            sample.append(batch_to_bytes(batch.slice(0, rows)))
            rows -= batch.num_rows
        self.rewind()
        return sample

    def begin(self, brief: Brief) -> None:
        """What the brief says is done is read again, and left out."""
        self.rewind()
        self._brief, self._must_sort = brief, brief.must_sort

    def rewind(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches, self._rejects = None, []
        self._position = self._rejects_seen = 0

    def read(self) -> Reading:
        if self._batches is None:
            self._batches = self._events()
            self._pull()
        done, parts = self._brief.after.rows, []
        enough = max(done, self._position) + _ROWS_PER_READ
        while self._next is not None and self._position < enough:
            if (known := done - self._position) < self._next.num_rows:
                parts.append(self._next.slice(max(0, known)))
            self._position += self._next.num_rows
            self._pull()
        batch, following = concat(parts) if parts else None, None
        if self._next is not None:
            following = int(times(self._next)[0]), int(self._pieces_of(self._next.slice(0, 1))[0])
        rejects, self._rejects = self._rejects, []
        pieces = self._pieces[:0] if batch is None else self._pieces_of(batch)
        return Reading(batch, pieces, following, rejects, frozenset(() if following else self.accepted_from))

    def close(self) -> None:
        self.rewind()
        super().close()

    def _events(self) -> Generator[Batch, None, None]:
        brief, own = self._brief, self._striped() if self._stripe[1] > 1 else self
        try:
            with closing(own.in_order(brief.source, brief.recipes, self._reject)) as batches:
                yield from batches
            self.accepted_from = own.accepted_from
        except Reread:
            raise Doubt(self.name, None) from None

    def _striped(self) -> "Reader":
        """A copy that reads its stripes alone, while a survey still covers the whole file."""
        own, survey = copy(self), copy(self._surveys[0])
        survey.format = parquet = copy(survey.format)
        assert isinstance(parquet, Parquet)
        every, (first, step) = _stripes(parquet), self._stripe
        parquet.stretches = every[first::step]
        own._surveys = [survey]
        self._bounds = np.array([parquet.starts[groups.start] + 1 for groups in parquet.stretches])
        self._pieces = np.arange(first, len(every), step, dtype=np.min_scalar_type(len(every)))
        return own

    def _reconsider(self, recipes: list[list[Converter]], source: Source, shaken: list[str]) -> None:
        if shaken or not self._brief.has_all_names:
            raise Doubt(self.name, shaken)

    def _reject(self, rejected: Reject) -> None:
        self._rejects_seen += 1
        if self._rejects_seen > self._brief.after.rejects:
            self._rejects.append(rejected)

    def _pieces_of(self, batch: Batch) -> NDArray[np.unsignedinteger[Any]]:
        if len(self._pieces) == 1:
            return np.repeat(self._pieces, batch.num_rows)
        return np.take(self._pieces, self._bounds.searchsorted(seqs(batch), side="right") - 1)

    def _pull(self) -> None:
        self._next = next((batch for batch in self._batches or () if batch.num_rows), None)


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
