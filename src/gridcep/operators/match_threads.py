"""MATCH_RECOGNIZE on several threads, each with a machine for its share of the keys.

One table still gives the keys their slots, and results are merged by what settled them. So they leave in the
order in which one machine would give them. This serves a run over files: it neither sheds nor saves state.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, flags
from gridcep.compute.evaluate import holds
from gridcep.compute.keys import KeyTable
from gridcep.compute.python_calls import PythonCall
from gridcep.matcher.measures import CAUSE, SLOT, Matches
from gridcep.model.events import Batch, times
from gridcep.operators.contract import Crew
from gridcep.operators.keyed import slots_of
from gridcep.operators.match import MatchOperator
from gridcep.plan.match import Match

# With fewer rows in a batch, handing them over takes longer than matching them.
_FEWEST_ROWS = 4096


class _Part(MatchOperator):
    """Has the keys whose slots leave `number` when divided by `count`, and knows them by the quotient."""

    def __init__(self, stage: Match, keys: KeyTable, number: int, count: int) -> None:
        super().__init__(stage)
        self._keys, self._number, self._count = keys, number, count
        # While its machine takes rows: their places in the whole batch.
        self._places: Vector | None = None
        # For each result: whether time settled it, its cause, and its key's slot.
        self._ranks: list[Vector] = []

    def run(self, rows: Batch | None, slots: Vector, now: int) -> None:
        if rows is not None and len(places := np.flatnonzero(slots % self._count == self._number)):
            self._places = places
            self._feed(rows.take(places), slots[places] // self._count)
            self._found.flush()
            self._places = None
        self._machine.advance(now)
        self._found.flush()

    def end(self, slots: Vector) -> None:
        self._machine.finish(slots[slots % self._count == self._number] // self._count)
        self._found.flush()

    def collect(self) -> tuple[list[Batch], list[Vector], Vector]:
        """The results, their ranks, and the slots that are free again."""
        results, ranks, self._ready, self._ranks = self._ready, self._ranks, [], []
        self._layout.pool.tidy(self._cells_in_use)
        return results, ranks, np.asarray(self._machine.take_idle(), np.int32) * self._count + self._number

    def _deliver(self, cells: Vector, marks: Vector, matches: Vector) -> None:
        matches = matches.copy()
        matches[:, SLOT] = matches[:, SLOT] * self._count + self._number
        found = Matches(cells, marks, matches, self._rules.one_row)
        if len(found.shown):
            self._ready.append(self._measured(found))
            causes, by_time = found.matches[:, CAUSE], self._places is None
            causes = causes if self._places is None else self._places[causes]
            self._ranks.append(np.stack([found.matches[:, SLOT], causes, np.full(len(causes), by_time)]))


class ThreadedMatchOperator(MatchOperator):
    """The first batch decides whether threads pay. If not, it is its own only machine."""

    def __init__(self, stage: Match, crew: Crew) -> None:
        super().__init__(stage)
        self._crew = crew
        self._parts: list[_Part] = []
        self._has_begun = False

    @property
    def work(self) -> int:
        return super().work + sum(part.work for part in self._parts)

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        if not self._has_begun and (count := self._threads_for(batch)) > 1:
            self._parts = [_Part(self._stage, self._keys, number, count) for number in range(count)]
        self._has_begun = True
        if not self._parts:
            return super().push_some(batch)
        self.now = max(self.now, int(times(batch)[-1]))
        rows = batch if self._relevance is None else batch.filter(flags(holds(self._relevance, batch)))
        slots = slots_of(self._keys, rows, self._stage.partition_by)
        tasks = [partial(part.run, rows, slots, self.now) for part in self._parts]
        (self._crew.run if rows.num_rows >= _FEWEST_ROWS else _in_turn)(tasks)
        return self._merged(), batch.num_rows

    def advance(self, watermark: int) -> list[Batch]:
        if not self._parts:
            return super().advance(watermark)
        self.now = max(self.now, watermark)
        _in_turn([partial(part.run, None, np.empty(0), self.now) for part in self._parts])
        return self._merged()

    def finish(self) -> list[Batch]:
        if not self._parts:
            return super().finish()
        _in_turn([partial(part.end, self._keys.live()) for part in self._parts])
        return self._merged()

    def watermark(self) -> int:
        if not self._parts:
            return super().watermark()
        earliest = min(part._machine.earliest_result() for part in self._parts)
        self._promised = max(self._promised, min(self.now, earliest))
        return self._promised

    def deadline(self) -> int | None:
        deadlines = (super().deadline(), *(part.deadline() for part in self._parts))
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def held(self) -> int:
        return max(super().held(), sum(int(part._rows.count) for part in self._parts))

    def progress(self) -> list[tuple[str, int]]:
        each = [super().progress(), *(part.progress() for part in self._parts)]
        return [(steps[0][0], sum(count for _, count in steps)) for steps in zip(*each, strict=True)]

    def _threads_for(self, batch: Batch) -> int:
        """Without registers, matching is so quick that reading and writing need half of the threads."""
        stage = self._stage
        parts = (part for named in (*stage.definitions, *stage.measures) for part in named.expr.walk())
        if not stage.partition_by or batch.num_rows < _FEWEST_ROWS or self._machine.calls_python:
            return 1
        if any(isinstance(part, PythonCall) for part in parts):
            return 1
        return self._crew.size if self._tables.has_registers else self._crew.size // 2

    def _merged(self) -> list[Batch]:
        results, ranks, idle = zip(*(part.collect() for part in self._parts), strict=True)
        if len(free := np.concatenate(idle)):
            self._keys.release(np.sort(free))
        batches = [batch for own in results for batch in own]
        if len(batches) < 2:
            return batches
        slots, causes, by_time = np.concatenate([rank for own in ranks for rank in own], axis=1)
        # A row settles the matches of one key only, so slots matter only among those that time settled.
        order = np.lexsort((slots, causes, by_time)) if by_time.any() else np.argsort(causes, kind="stable")
        return [pa.concat_batches(batches).take(order)]


def _in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()
