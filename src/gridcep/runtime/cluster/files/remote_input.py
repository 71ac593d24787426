"""Files on the workers' nodes, as the input of a job.

The driver infers types and spellings from the surveys of all the files, as a run on one machine does. The
events themselves never come to it, but for a sample.
"""

import logging
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from gridcep.connectors.files.input import FileInput, OnReject, Reread
from gridcep.connectors.files.survey import Survey
from gridcep.model.errors import DataError, Place
from gridcep.model.events import Batch
from gridcep.model.state import State, batch_from_bytes
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.files.division import divide, lost_file
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.readers import Brief, Division, Doubt, Files, Reader
from gridcep.runtime.cluster.files.stamps import Stamp, is_here
from gridcep.runtime.cluster.placers import Placer, owners_of
from gridcep.runtime.cluster.worker import Executor, WorkerPool

_log = logging.getLogger(__name__)

_SAMPLE_ROWS = 50_000
# The columns to survey, or None for all.
_Names: TypeAlias = Collection[str | None] | None


class RemoteSurvey(Survey):
    """A copy of what a reader knows of one file."""

    def __init__(self, extend: Callable[[_Names], None]) -> None:
        self._extend = extend

    @property
    def covered(self) -> list[str] | None:
        return None if self.is_complete else sorted(self._covered)

    def cover(self, names: _Names = None) -> None:
        if not (self.is_complete or (names is not None and all(map(self.covers, names)))):
            # A reader that has taken over has yet to survey what the last one had.
            self._extend(None if names is None else [*names, *self._covered])


class RemoteInput(FileInput):
    def __init__(
        self,
        files: Files,
        pool: WorkerPool,
        placer: Placer,
        ledger: Ledger | None = None,
        *,
        is_table: bool = False,
    ) -> None:
        self.files, self._pool = files, pool
        checkpoint = None if ledger is None else ledger.peek()
        saved = (checkpoint or {}).get("inputs", {}).get(files.name.casefold())
        earlier = saved and msgspec.convert(saved["division"], Division)
        # A checkpoint of the first format had one reader for each input.
        spread = not is_table and (checkpoint is None or "inputs" in checkpoint)
        self.division = divide(files, pool, placer, earlier, spread=spread)
        self._prepare(files.name, files.options, sum(stamp.size for stamp in self.division.files))
        self._files = []
        # Of each file, by its label.
        self.numbers = {label: index for index, label in enumerate(self.division.labels())}
        owners = owners_of(pool.workers)
        # The worker of each portion.
        self.workers = [""] * len(self.division.portions)
        self.follow(
            [owners.get(p.node) or placer.entry(files.name, pool.workers) for p in self.division.portions]
        )
        self._wanted: dict[int, _Names] | None = None
        self._copies = [RemoteSurvey(partial(self._want, index)) for index in range(len(self.division.files))]
        self._surveys = list(self._copies)
        if self.division is earlier:
            self._must_sort = saved["must_sort"]
        self._survey(
            dict(enumerate(saved["covered"] if self.division is earlier else [()] * len(self._copies)))
        )

    def labels(self) -> list[list[str]]:
        """Of each portion's files."""
        labels = self.division.labels()
        return [[labels[index] for index in portion.files] for portion in self.division.portions]

    def to_state(self) -> State:
        division = msgspec.to_builtins(self.division)
        covered = [survey.covered for survey in self._copies]
        return {"division": division | {"lost": []}, "must_sort": self._must_sort, "covered": covered}

    def identity(self) -> tuple[object, ...]:
        """For a checkpoint's fingerprint. With one reader it must stay as the first format had it."""
        portions, stamps = self.division.portions, [(s.path, s.size, s.changed) for s in self.division.files]
        return (self.files, stamps) if len(portions) == 1 else (self.files, stamps, portions)

    def follow(self, preferred: Sequence[str | None]) -> None:
        """Gives each portion a worker that is alive and has its very files: the preferred one if it can.

        A portion with None is left as it is.
        """
        for number, portion in enumerate(self.division.portions):
            if (first := preferred[number]) is None:
                continue
            alive, before = self._pool.workers, self.workers[number]
            question = partial(
                _open, files=self.files, division=self.division, number=number, folder=str(Path.cwd())
            )
            lacks = []
            for worker in dict.fromkeys(each for each in (first, before, *alive) if each in alive):
                fresh = partial(question, anew=worker != before)
                if (lacking := self._pool.ask({worker: fresh})[worker]) is None:
                    break
                lacks.append(lacking)
            else:
                if any(portion.node in nodes for nodes in alive.values()):
                    raise DataError(f"The file has changed or gone on {portion.node}.", Place(lacks[0].path))
                raise lost_file(self.files, portion.node, lacks[0])
            if before and worker != before:
                _log.warning("%s reads on from %s's files of %s.", worker, portion.node, self.name)
            self.workers[number] = worker

    def briefs(self, source: Source) -> list[Brief]:
        """For each portion."""
        self._recipes = recipes = self.converters(source)
        named = all(survey.covers(None) for survey in self._surveys)
        portions = self.division.portions
        return [Brief(source, [recipes[i] for i in each.files], self._must_sort, named) for each in portions]

    def resolve(self, doubt: Doubt, source: Source) -> None:
        """Raises Reread unless all that has been read so far stands."""
        if doubt.shaken is None:
            self._must_sort = True
            raise Reread
        with self._surveying_together():
            self._inference.cover(source, doubt.shaken)
        self._reconsider(self._recipes, source, doubt.shaken)

    def settle(self, only_names: bool = False) -> bool:
        if only_names and all(survey.covers(None) for survey in self._surveys):
            return False
        with self._surveying_together():
            self._inference.cover_all()
        return super().settle()

    def batches(self, source: Source, on_reject: OnReject) -> Generator[Batch, None, None]:
        """Only the first rows of the first portion."""
        while True:
            question = partial(_sample, brief=self.briefs(source)[0])
            try:
                sample = self._pool.ask({self.workers[0]: question})[self.workers[0]]
            except Doubt as doubt:
                self.resolve(doubt, source)
            else:
                yield from map(batch_from_bytes, sample)
                return

    @contextmanager
    def _surveying_together(self) -> Iterator[None]:
        wanted: dict[int, _Names] = {}
        self._wanted = wanted
        try:
            yield
        finally:
            self._wanted = None
        self._survey(wanted)

    def _want(self, index: int, names: _Names) -> None:
        if self._wanted is None:
            self._survey({index: names})
        else:
            self._wanted[index] = names

    def _survey(self, wanted: Mapping[int, _Names]) -> None:
        requests: dict[str, dict[int, dict[int, _Names]]] = {}
        for number, portion in enumerate(self.division.portions):
            own = {at: wanted[index] for at, index in enumerate(portion.files) if index in wanted}
            if own and not portion.stripe[0]:
                requests.setdefault(self.workers[number], {})[number] = own
        answers = self._pool.ask(
            {w: partial(_survey, name=self.name, wanted=own) for w, own in requests.items()}
        )
        for number, known in (pair for answer in answers.values() for pair in answer.items()):
            for at, facts in known.items():
                vars(self._copies[self.division.portions[number].files[at]]).update(facts)


def _open(
    worker: Executor, files: Files, division: Division, number: int, folder: str, anew: bool
) -> Stamp | None:
    """Gives a file that this node lacks, if there is one."""
    key = files.name.casefold(), number
    if key in worker.readers and not anew:
        return None
    worker.enter(folder)
    stamps = (division.files[index] for index in division.portions[number].files)
    if (lacking := next((stamp for stamp in stamps if not is_here(stamp)), None)) is None:
        if key in worker.readers:
            worker.readers.pop(key).close()
        worker.readers[key] = Reader(files, division, number)
    return lacking


def _survey(
    worker: Executor, name: str, wanted: Mapping[int, Mapping[int, _Names]]
) -> dict[int, dict[int, dict[str, Any]]]:
    return {number: worker.readers[name.casefold(), number].survey(own) for number, own in wanted.items()}


def _sample(worker: Executor, brief: Brief) -> list[bytes]:
    return worker.readers[brief.source.name.casefold(), 0].sample(brief, _SAMPLE_ROWS)
