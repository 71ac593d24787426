"""A situation's machine together with its keys and values: batches in, matches by event number out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import numbers, present
from gridcep.compute.evaluate import evaluate
from gridcep.compute.keys import KeyTable
from gridcep.matcher.situation_machine import Machine
from gridcep.matcher.situation_program import SET_ASIDE, Program
from gridcep.matcher.situation_reporter import SituationReporter
from gridcep.matcher.trails import Groups, appended
from gridcep.model.events import Batch, seqs, times
from gridcep.model.time import FOREVER
from gridcep.plan.situation import CLOSES, FITS, Form, Situation, first_fit


@dataclass(frozen=True)
class Matches:
    """Match i has the events from `ends[i - 1]` up to `ends[i]`, oldest first, each with its step."""

    events: NDArray[np.int32]
    steps: NDArray[np.uint8]
    ends: NDArray[np.int32]
    # Whether a deadline decided the match, and the event whose deadline or arrival that was.
    waited: NDArray[np.uint8]
    causes: NDArray[np.int32]

    def pieces(self, size: int) -> Iterator["Matches"]:
        for first in range(0, len(self.ends), size):
            chosen = slice(first, first + size)
            begin, ends = self.ends[first - 1] if first else 0, self.ends[chosen]
            events, steps = self.events[begin : ends[-1]], self.steps[begin : ends[-1]]
            yield Matches(events, steps, ends - begin, self.waited[chosen], self.causes[chosen])


class Detector:
    """Numbers the events that it is given from 0, and keeps a little of each until it is `reset`."""

    def __init__(self, stage: Situation) -> None:
        self._stage = stage
        self._program = Program(stage)
        # How many events fitted each step, and then how many attempts an absent step ended.
        self.counts = np.zeros(len(self._program.extras) + 1, np.int64)
        # How many events at the end of its last batch `feed` left.
        self.untaken = 0
        # As in the machine. They hold from the next `reset` on.
        self.by_key = self.isolating = False
        self.reporter: SituationReporter | None = None
        self.reset()

    def reset(self) -> None:
        """Forgets all events, with their keys and values."""
        stage = self._stage
        kind = stage.input_schema.field
        self.keys = KeyTable([kind(name).type for name in stage.partition_by])
        self._values = None if stage.distinct is None else KeyTable([kind(stage.distinct).type])
        self._instances = KeyTable([kind(name).type for name in stage.instance]) if stage.instance else None
        # For each event, if the situation has a context.
        self._instance_of, self._expiries = np.empty(0, np.int32), np.empty(0, np.int64)
        self._members = Groups()
        self._conditions = self._program.assemble()
        self.machine = Machine(self._program, self._conditions, self.counts)
        self.machine.by_key, self.machine.isolating = self.by_key, self.isolating
        self.machine.search.reporter = self.reporter

    def load(self, rows: Batch, memberships: NDArray[np.int32]) -> None:
        """Takes back events that were on these trails."""
        self.machine.load(times(rows), self._make_room(rows), memberships)

    def feed(self, batch: Batch, set_aside: NDArray[np.bool_] | None = None) -> Iterator[Matches]:
        """Yields matches only when many have piled up. The rest are left for `matches`.

        With PICK EVERY it stops there, sets `untaken`, and needs a `reset` before more events.
        """
        first, self.untaken = self.machine.trails.count, 0
        moments, keys, fits = times(batch), self._make_room(batch), self._fits(batch)
        if set_aside is not None:
            fits = np.where(set_aside & (fits != CLOSES), SET_ASIDE, fits)
        closed = self._close(first, moments, fits)
        done = 0
        while (done := done + self.machine.feed(moments[done:], keys[done:], fits[done:])) < len(keys):
            yield self._collect()
            if self._program.every and done:
                self.untaken, moments = len(keys) - done, moments[:done]
                closed = self._close(first, moments, fits[:done])
                break
        if not self.by_key:
            yield from self.advance(int(moments[-1]))
        elif closed is not None:
            yield from self.advance_keys(self.machine.trails.keys_of(closed), self._expiries[closed])
        if closed is not None:
            self.machine.drop(closed)

    def advance(self, now: int) -> Iterator[Matches]:
        """Yields as `feed` does."""
        while not self.machine.advance(now):
            yield self._collect()

    def advance_keys(self, keys: NDArray[np.int32], moments: NDArray[np.int64]) -> Iterator[Matches]:
        """Yields as `feed` does."""
        done = 0
        while (done := done + self.machine.advance_keys(keys[done:], moments[done:])) < len(keys):
            yield self._collect()

    def matches(self) -> Matches | None:
        """Those found and not yet given."""
        return self._collect() if self.machine.search.match_count else None

    def _collect(self) -> Matches:
        events, steps, ends, *rest = self.machine.search.collect()
        if self._program.needs_sorting:
            numbers = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
            order = np.argsort(numbers << 32 | events, kind="stable")
            events, steps = events[order], steps[order]
        return Matches(events, steps, ends, *rest)

    def starts(self) -> NDArray[np.int64]:
        """The events at which open attempts begin."""
        return np.flatnonzero(self.machine.trails.memberships() & 1 << self._program.starts)

    def awaiting(self, keys: list[pa.Array], count: int) -> NDArray[np.int64]:
        """As the machine's, but with the stage's steps, and without a first step that takes one event."""
        answer: NDArray[np.int64] = self.machine.awaiting(self.keys.find(keys, count))
        if self._stage.form is Form.AT_LEAST:
            answer[0] *= (1 << len(self._stage.steps)) - 1
        else:
            answer[0] &= ~(1 << self._program.starts)
        return answer

    def _make_room(self, batch: Batch) -> NDArray[np.int32]:
        """Hands the machine all that it reads of these events, and gives their keys."""
        stage, machine = self._stage, self.machine
        keys: NDArray[np.int32] = self.keys.slots(self._key_columns(batch), batch.num_rows)
        machine.reserve(batch.num_rows, self.keys.capacity)
        if self.reporter is not None:
            self.reporter.name(machine.trails.count, seqs(batch))
        if self._conditions is not None:
            machine.add_rows(self._conditions.layout.stage(batch))
            machine.search.add_marks(batch.num_rows)
        if stage.distinct == FITS:
            machine.search.add_values(first_fit(numbers(batch.column(FITS))), len(stage.steps))
        elif self._values is not None:
            values = self._values.slots([batch.column(stage.distinct)], batch.num_rows)
            machine.search.add_values(values, self._values.capacity)
        if self._instances is not None:
            instances = self._instances.slots([batch.column(name) for name in stage.instance], batch.num_rows)
            self._instance_of = appended(self._instance_of, machine.trails.count, instances)
            self._members.add(machine.trails.count, instances, self._instances.capacity)
        if self._program.expires:
            ends = pa.nulls(batch.num_rows) if stage.expiry is None else evaluate(stage.expiry, batch)
            expiries = np.where(present(ends), numbers(ends), FOREVER) if ends.null_count else numbers(ends)
            self._expiries = appended(self._expiries, machine.trails.count, expiries)
            machine.use_expiries(self._expiries)
        return keys

    def _close(
        self, first: int, moments: NDArray[np.int64], fits: NDArray[np.int64]
    ) -> NDArray[np.int64] | None:
        """The events of the instances that the rows from `first` on close. Lets them expire then."""
        if not self._stage.instance or not (closes := fits == CLOSES).any():
            return None
        # Newest first, for the last word on an instance counts.
        rows = np.flatnonzero(closes)[::-1]
        instances, chosen = np.unique(self._instance_of[first + rows], return_index=True)
        events, places = self._members.events(instances, first + len(closes))
        self._expiries[events] = np.minimum(self._expiries[events], moments[rows[chosen]][places])
        return events

    def _key_columns(self, batch: Batch) -> list[pa.Array]:
        return [batch.column(name) for name in self._stage.partition_by]

    def _fits(self, batch: Batch) -> NDArray[np.int64]:
        fits = np.asarray(batch.column(FITS))
        # To the program, all operands of AT LEAST are one step.
        return np.minimum(fits, 1) if self._stage.form is Form.AT_LEAST else fits
