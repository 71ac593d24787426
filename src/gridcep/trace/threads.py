"""Follows one attempt of MATCH_RECOGNIZE row by row, to see where its last thread ends."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gridcep.compute.evaluate import evaluate
from gridcep.compute.ranges import aggregate_ranges
from gridcep.matcher.program import ACCEPT, compile_pattern
from gridcep.model.events import Batch, times
from gridcep.model.expr import Aggregate, Classifier, Column, Expr, Literal, MatchNumber, Navigate
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.match import Match
from gridcep.trace.answer import Check
from gridcep.trace.conditions import Condition
from gridcep.trace.spelling import Speller

_LABEL = "$label"


@dataclass(frozen=True)
class Thread:
    # The variable of each row so far.
    labels: tuple[str, ...]
    # The states of the program that can come next.
    following: tuple[int, ...]


@dataclass(frozen=True)
class Offer:
    """A variable that a thread could give the next row."""

    thread: Thread
    variable: str
    following: tuple[int, ...]
    # The fewest rows that a match still needs, that one included.
    missing: int


@dataclass
class Ending:
    """How an attempt's furthest threads ended, at the row `at` of the partition."""

    at: int
    # "condition", "time_limit", "end" of the rows, "matched", or "cut" short by the limit of work.
    cause: str
    offers: list[Offer] = field(default_factory=list)
    # The latest thread that had taken a whole match, but for `$`.
    all_but_end: Thread | None = None


class Definitions:
    """A pattern with its conditions, and how much work is left for trying them."""

    def __init__(self, stage: Match, speller: Speller, work: int) -> None:
        self.stage = stage
        self.program = compile_pattern(stage.pattern)
        self.work = work
        self.conditions = {named.name: Condition(named.expr, speller) for named in stage.definitions}
        self.atoms = list(dict.fromkeys(a for each in self.conditions.values() for a in each.atoms))
        self.reads_labels = any(isinstance(part, Classifier) for atom in self.atoms for part in atom.walk())
        # Those whose value depends on which rows a thread gave to which variable.
        self.recalled = [
            atom
            for atom in self.atoms
            if isinstance(atom, Navigate | Aggregate)
            and any(atom in each.atoms and not _is_own_row(atom, n) for n, each in self.conditions.items())
        ]


def _is_own_row(atom: Navigate | Aggregate, variable: str) -> bool:
    is_last = isinstance(atom, Navigate) and not (atom.first or atom.logical)
    return is_last and (not atom.variables or variable in atom.variables)


@dataclass
class Attempt:
    definitions: Definitions
    # The rows of the partition.
    rows: Batch
    start: int
    # What MATCH_NUMBER() gives.
    number: int

    def follow(self, *, finished: bool) -> Ending:
        stage, program, time = self.definitions.stage, self.definitions.program, times(self.rows)
        threads, at = [Thread((), program.start if self.start else program.start_of_partition)], self.start
        all_but_end = None
        while True:
            offers = self._offers(threads, at_end=finished and at == len(time))
            if offers is None:
                return Ending(at, "matched")
            all_but_end = next(
                (t for t in threads if t.labels and program.at_end in t.following), all_but_end
            )
            if at == len(time):
                return Ending(at, "end", offers, all_but_end)
            if stage.within is not None and time[at] - time[self.start] >= stage.within:
                return Ending(at, "time_limit", offers, all_but_end)
            self.definitions.work -= len(offers)
            if self.definitions.work < 0:
                return Ending(at, "cut", offers)
            if not (threads := self._taking(offers)):
                return Ending(at, "condition", offers, all_but_end)
            at += 1

    def failures(self, offer: Offer) -> list[Check]:
        """Why the row after the thread's last does not fit."""
        labels = (*offer.thread.labels, offer.variable)
        condition = self.definitions.conditions.get(offer.variable)
        return [] if condition is None else condition.failures(lambda atom: self._read(atom, labels))

    def _offers(self, threads: list[Thread], *, at_end: bool) -> list[Offer] | None:
        """None if a thread has reached the end of the pattern."""
        program, offers = self.definitions.program, []
        for thread in threads:
            for state in thread.following:
                if state == ACCEPT or (at_end and state == program.at_end):
                    return None
                if variable := program.variable_of(state):
                    offers.append(Offer(thread, variable, program.follows[state], program.remaining[state]))
        return offers

    def _taking(self, offers: list[Offer]) -> list[Thread]:
        """Of threads that no later condition can tell apart, one goes on."""
        alive: dict[Hashable, Thread] = {}
        for offer in offers:
            labels = (*offer.thread.labels, offer.variable)
            identity = (offer.following, self._memory(labels))
            if identity not in alive and self._fits(labels):
                alive[identity] = Thread(labels, offer.following)
        return list(alive.values())

    def _fits(self, labels: tuple[str, ...]) -> bool:
        condition = self.definitions.conditions.get(labels[-1])
        return condition is None or bool(condition.holds(lambda atom: self._read(atom, labels))[0])

    def _memory(self, labels: tuple[str, ...]) -> Hashable:
        if self.definitions.reads_labels:
            return labels
        return tuple(tuple(self._counted_rows(atom, labels)) for atom in self.definitions.recalled)

    def _counted_rows(self, atom: Navigate | Aggregate, labels: tuple[str, ...]) -> list[int]:
        """The rows that an aggregate goes over, or that a navigation counts off, its target last."""
        rows = [
            self.start + i for i, name in enumerate(labels) if not atom.variables or name in atom.variables
        ]
        if isinstance(atom, Aggregate):
            return rows
        return (rows if atom.first else rows[::-1])[: atom.logical + 1]

    def _read(self, atom: Expr, labels: tuple[str, ...]) -> pa.Array:
        if not isinstance(atom, Navigate | Aggregate):
            return pa.array([self.number], BIGINT)
        rows = self._counted_rows(atom, labels)
        if isinstance(atom, Aggregate):
            arguments = [self._over(argument, rows, labels) for argument in atom.args]
            return aggregate_ranges(atom, arguments, np.array([0]), np.array([len(rows)]))
        if len(rows) <= atom.logical or not 0 <= rows[-1] + atom.physical < self.rows.num_rows:
            return pa.nulls(1, atom.type)
        return self._over(atom.args[0], [rows[-1] + atom.physical], labels)

    def _over(self, expr: Expr, rows: list[int], labels: tuple[str, ...]) -> pa.Array:
        batch = self.rows.slice(rows[0], 1) if len(rows) == 1 else self.rows.take(np.array(rows, np.intp))
        if any(isinstance(part, Classifier | MatchNumber) for part in expr.walk()):
            places = [row - self.start for row in rows]
            names = [labels[place] if 0 <= place < len(labels) else None for place in places]
            batch = batch.append_column(_LABEL, pa.array(names, TEXT))
            expr = expr.rewrite(self._of_match)
        return evaluate(expr, batch)

    def _of_match(self, part: Expr) -> Expr | None:
        if isinstance(part, MatchNumber):
            return Literal(BIGINT, self.number)
        return Column(TEXT, _LABEL) if isinstance(part, Classifier) else None
