"""Follows one attempt of MATCH_RECOGNIZE row by row, to see where its last thread ends."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from gridcep.compute.aggregates import aggregate_ranges
from gridcep.compute.evaluate import evaluate
from gridcep.model.events import Batch, times
from gridcep.model.expr import Aggregate, Classifier, Column, Expr, Literal, MatchNumber, Navigate
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.match import (
    Alternation,
    Anchor,
    Concatenation,
    Exclusion,
    Match,
    Pattern,
    Permutation,
    Quantified,
    Variable,
)
from gridcep.trace.answer import Check
from gridcep.trace.conditions import Condition
from gridcep.trace.wording import Speller

# What is left of the pattern.
Rest: TypeAlias = tuple[Pattern, ...]
_LABEL = "$label"


@dataclass(frozen=True)
class Thread:
    # The variable of each row so far.
    labels: tuple[str, ...]
    rest: Rest


@dataclass(frozen=True)
class Offer:
    """A variable that a thread could give the next row."""

    thread: Thread
    variable: str
    rest: Rest

    @property
    def missing(self) -> int:
        return 1 + fewest_rows(Concatenation(self.rest))


@dataclass
class Ending:
    """How an attempt's furthest threads ended, at the row `at` of the partition."""

    at: int
    # "condition", "time_limit", "end" of the rows, "matched", or "cut" short by the limit of work.
    cause: str
    offers: list[Offer] = field(default_factory=list)


def fewest_rows(pattern: Pattern) -> int:
    match pattern:
        case Concatenation(parts) | Permutation(parts):
            return sum(map(fewest_rows, parts))
        case Alternation(parts):
            return min(map(fewest_rows, parts))
        case Quantified(part, least):
            return least * fewest_rows(part)
        case Exclusion(part):
            return fewest_rows(part)
    return int(isinstance(pattern, Variable))


def openings(rest: Rest, *, at_start: bool, at_end: bool) -> Iterator[tuple[str | None, Rest]]:
    """Each variable that can come next, with what follows it. None is the end of the pattern."""
    pending, passed = [rest], set()
    while pending:
        if (rest := pending.pop()) in passed:
            continue
        passed.add(rest)
        if not rest:
            yield None, ()
        elif isinstance(head := rest[0], Variable):
            yield head.name, rest[1:]
        elif not isinstance(head, Anchor) or (at_start if head.at_start else at_end):
            pending += [way + rest[1:] for way in reversed(_ways(head))]


def _ways(pattern: Pattern) -> list[Rest]:
    match pattern:
        case Concatenation(parts):
            return [parts]
        case Alternation(parts):
            return [(part,) for part in parts]
        case Permutation(parts) if parts:
            return [(part, Permutation(parts[:i] + parts[i + 1 :])) for i, part in enumerate(parts)]
        case Exclusion(part):
            return [(part,)]
        case Quantified(part, least, most) if most != 0:
            again = replace(pattern, least=max(0, least - 1), most=most and most - 1)
            return [(part, again)] if least else [(part, again), ()]
    return [()]


class Definitions:
    """The conditions of a pattern, and how much work is left for trying them."""

    def __init__(self, stage: Match, speller: Speller, work: int) -> None:
        self.stage = stage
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
        stage, time = self.definitions.stage, times(self.rows)
        threads, at = [Thread((), (stage.pattern,))], self.start
        while True:
            offers = self._offers(threads, at_start=at == 0, at_end=finished and at == len(time))
            if offers is None:
                return Ending(at, "matched")
            if at == len(time):
                return Ending(at, "end", offers)
            if stage.within is not None and time[at] - time[self.start] >= stage.within:
                return Ending(at, "time_limit", offers)
            self.definitions.work -= len(offers)
            if self.definitions.work < 0:
                return Ending(at, "cut", offers)
            if not (threads := self._taking(offers)):
                return Ending(at, "condition", offers)
            at += 1

    def failures(self, offer: Offer) -> list[Check]:
        """Why the row after the thread's last does not fit."""
        labels = (*offer.thread.labels, offer.variable)
        condition = self.definitions.conditions.get(offer.variable)
        return [] if condition is None else condition.failures(lambda atom: self._read(atom, labels))

    def _offers(self, threads: list[Thread], *, at_start: bool, at_end: bool) -> list[Offer] | None:
        """None if a thread has reached the end of the pattern."""
        offers = []
        for thread in threads:
            for variable, rest in openings(thread.rest, at_start=at_start, at_end=at_end):
                if variable is None:
                    return None
                offers.append(Offer(thread, variable, rest))
        return offers

    def _taking(self, offers: list[Offer]) -> list[Thread]:
        """Of threads that no later condition can tell apart, one goes on."""
        alive: dict[Hashable, Thread] = {}
        for offer in offers:
            labels = (*offer.thread.labels, offer.variable)
            identity = (offer.rest, self._memory(labels))
            if identity not in alive and self._fits(labels):
                alive[identity] = Thread(labels, offer.rest)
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
