"""Puts the results of a run over files in order, and hands on what a checkpoint has covered."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
import numpy as np

from gridcep.model.events import Batch, Reject, concat, in_order, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import Deliver, is_shuffled
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.job import AllRejected


class Output:
    def __init__(self, plan: Plan, deliver: Deliver, reject: Callable[[Reject], None]) -> None:
        self._plan, self._deliver, self._reject = plan, deliver, reject
        # By query, as of the last checkpoint: results of replicas that were further on than others.
        self.early: dict[str, list[Batch]] = {}
        # By stream and file.
        self._rejected: Counter[tuple[str, str]] = Counter()
        self._first_rejects: dict[tuple[str, str], Reject] = {}

    def begin(self, deployment: Deployment) -> None:
        """Forgets all that has come since the last checkpoint."""
        self._rejects: list[Reject] = []
        # The results that have come since the last `merge`, and since the last commit.
        self.unmerged = self.uncommitted = 0
        self._waiting = defaultdict(list, {name: list(batches) for name, batches in self.early.items()})
        self._merged: dict[str, list[Batch]] = defaultdict(list)
        units = Counter(unit.stage for unit in deployment.units)
        overtakes = any(source.priority_expr is not None for source in self._plan.sources)
        # The queries whose results come as one unit has made them, and so with their ties as in `run`.
        self._single = {
            query.name
            for query in self._plan.queries
            if units[query.stage.behind_filters().id] <= 1 and not (overtakes or is_shuffled(query.stage))
        }

    def add(self, results: Iterable[tuple[Query, Batch]], rejects: Sequence[Reject] = ()) -> None:
        self._rejects += rejects
        self.uncommitted += len(rejects)
        for query, batch in results:
            self._waiting[query.name].append(batch)
            self.unmerged += batch.num_rows
            self.uncommitted += batch.num_rows

    def merge(self, watermarks: Mapping[str, int] | None) -> None:
        """Those before their query's watermark, or with None all."""
        self.unmerged = 0
        for name, waiting in self._waiting.items():
            is_single, due, later = name in self._single, list[Batch](), list[Batch]()
            limit = FOREVER + 1 if watermarks is None or is_single else watermarks.get(name, BEGINNING)
            for batch in filter(len, waiting):
                (due if times(batch).min() < limit else later).append(batch)
            if due:
                whole = concat(due)
                whole = whole.take(np.argsort(times(whole), kind="stable")) if is_single else in_order(whole)
                count = int(times(whole).searchsorted(limit))
                self._merged[name].append(whole.slice(0, count))
                waiting[:] = [whole.slice(count), *later]

    def take_commit(self, files: Mapping[str, Mapping[str, int]]) -> State:
        """All that is merged, and the rejects. Those go by line, and by the number of their stream's file."""
        self._rejects.sort(key=lambda r: (r.stream, files[r.stream][r.place.file], r.place.line))
        commit = {"results": dict(self._merged), "rejects": msgspec.to_builtins(self._rejects)}
        self.early = {name: list(batches) for name, batches in self._waiting.items()}
        self._merged, self._rejects, self.uncommitted = defaultdict(list), [], 0
        return commit

    def hand_on(self, commit: State) -> None:
        for reject in msgspec.convert(commit["rejects"], list[Reject]):
            self._rejected[reject.stream, reject.place.file] += 1
            self._first_rejects.setdefault((reject.stream, reject.place.file), reject)
            self._reject(reject)
        for name, batches in commit["results"].items():
            for batch in batches:
                self._deliver(self._plan.query(name), batch)

    def require_rows(self, was_accepted: Callable[[str, str], bool]) -> None:
        """As in a run on one machine. The function says whether a stream's file had a good row."""
        for (stream, file), first in self._first_rejects.items():
            if not was_accepted(stream, file):
                lost = f"Every row of this file was rejected, {self._rejected[stream, file]:,} in all."
                raise AllRejected(f"{lost} The first: {first.cause}", first.place)
