"""The operator against the backtracking reference, however its input is cut and restored."""

import itertools
import random
from dataclasses import replace

import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.matcher.observer import Observer, Stop
from gridcep.model.errors import DataError
from gridcep.model.expr import Classifier, MatchNumber
from gridcep.model.types import BIGINT, TEXT
from gridcep.operators.match import MatchOperator
from gridcep.plan.match import RowsPerMatch, SkipTo
from gridcep.plan.pattern import (
    Alternation,
    Anchor,
    Concatenation,
    Exclusion,
    Permutation,
    Quantified,
    Variable,
)
from tests.harness import drive
from tests.matcher.builders import TAG, V, at, chain, events, f, stage
from tests.reference.backtracking import CannotSkip, TooSlow, recognize

LABEL, NUMBER = Classifier(TEXT), MatchNumber(BIGINT)
COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]


class Maker(random.Random):
    def pattern(self, depth):
        kind = self.choice("vvvvvvvae" if depth == 0 else "vcccqqqqllpx")
        if kind in "vae":
            leaves = {"v": Variable(self.choice("ABC")), "a": Anchor(self.random() < 0.5)}
            return leaves.get(kind, Concatenation(()))
        if kind == "q":
            counts = self.choice([(0, None), (1, None), (1, None), (0, 1), (2, None), (1, 3), (2, 2), (0, 0)])
            return Quantified(self.pattern(depth - 1), *counts, self.random() < 0.65)
        if kind == "x":
            return Exclusion(self.pattern(depth - 1))
        parts = tuple(self.pattern(depth - 1) for _ in range(self.randint(2, 3)))
        return {"c": Concatenation, "l": Alternation, "p": Permutation}[kind](parts)

    def variables(self):
        return self.choice(["", "", "A", "B", "C", "AB", "BC"])

    def navigation(self, argument, final):
        return at(
            argument,
            self.variables(),
            first=self.random() < 0.3,
            logical=self.choice([0, 0, 0, 1, 2]),
            physical=self.choice([0, 0, 0, 0, -1, -1, -2, 1, 2]),
            final=final and self.random() < 0.4,
        )

    def total(self, name, args, final, distinct=False):
        made = aggregate(name, args, distinct)
        return replace(made, variables=tuple(self.variables()), final=final and self.random() < 0.4)

    def number(self, final=False):
        argument = self.choice([V] * 6 + [f("+", V, 1), f("coalesce", V, 2), f("+", V, NUMBER)])
        makers = [
            *[lambda: at(V)] * 5,
            *[lambda: self.navigation(argument, final)] * 8,
            *[lambda: self.total(self.choice(["sum", "min", "max", "count", "avg"]), [argument], final)] * 3,
            lambda: self.total("count", [], final),
            lambda: self.total("count_if", [f("=", LABEL, "A")], final),
            lambda: self.total(self.choice(["min_by", "max_by"]), [V, self.choice([TAG, LABEL])], final),
            lambda: self.total(self.choice(["count", "sum"]), [V], final, distinct=True),
            lambda: f(self.choice("+-*/%"), self.navigation(V, final), at(V)),
            lambda: f(self.choice(["abs", "neg"]), f("-", self.navigation(V, final), at(V))),
            lambda: f("case", f("<", at(V), 2), self.navigation(V, final), 1),
            lambda: f("length", f("||", self.text(final), at(TAG))),
            lambda: NUMBER,
        ]
        return self.choice(makers)()

    def text(self, final=False):
        argument = self.choice([TAG, LABEL, LABEL, f("coalesce", f("||", TAG, LABEL), "B")])
        if self.random() < 0.2:
            return self.total(self.choice(["min", "max"]), [argument], final)
        return self.navigation(argument, final)

    def simple_condition(self):
        other = self.choice([self.randint(0, 3)] * 3 + [at(V, physical=-1)])
        return f(self.choice(COMPARISONS), at(V), other)

    def condition(self):
        makers = [
            *[self.simple_condition] * 4,
            *[lambda: f(self.choice(COMPARISONS), self.number(), self.choice([self.number(), 1, 2]))] * 4,
            lambda: f(self.choice(COMPARISONS), self.text(), self.choice([self.text(), "B"])),
            lambda: f("in", at(V), 0, self.navigation(V, False)),
            lambda: f("is_null", self.number()),
            lambda: f("not", self.condition()),
            *[lambda: f(self.choice(["and", "or", "or"]), self.condition(), self.condition())] * 2,
        ]
        return self.choice(makers)()

    def options(self):
        skip = self.choice([SkipTo.PAST_LAST_ROW] * 3 + [SkipTo.NEXT_ROW] * 2 + [SkipTo.FIRST, SkipTo.LAST])
        rows = self.choice([RowsPerMatch.ONE] * 3 + list(RowsPerMatch))
        return {
            "skip": skip,
            "skip_variables": tuple(self.choice(["B", "C", "BC"])) * (skip in (SkipTo.FIRST, SkipTo.LAST)),
            "rows": rows,
            "carried": ("v", "tag") * (rows is not RowsPerMatch.ONE),
            "within": self.choice([None, None, 1, 3, 6, 15]),
        }

    def events(self, most):
        count, keys = self.randint(1, most), self.choice([["k"], ["k"], ["k", "l", None]])
        return events(
            self.choices([0, 1, 2, 3, None], [4, 4, 4, 4, 1], k=count),
            times=list(itertools.accumulate(self.choices([0, 1, 2, 7], [3, 8, 2, 0.4], k=count))),
            keys=self.choices(keys, k=count),
            tags=self.choices(["A", "B", "é", "", None], k=count),
        )


def any_pattern(maker):
    definitions = {name: maker.condition() for name in "ABC" if maker.random() < 0.75}
    measures = {"n": maker.number(True), "t": maker.text(True), "path": aggregate("array_agg", [LABEL])}
    return stage(maker.pattern(maker.randint(1, 3)), definitions, measures, **maker.options()), maker.events(
        12
    )


def long_attempts(maker):
    """Few registers and many rows, so that keys turn wide and attempts merge."""
    loops = [Quantified(maker.pattern(maker.randint(0, 1)), 1, None, maker.random() < 0.7) for _ in range(2)]
    pattern = Concatenation((*loops[: maker.randint(1, 2)], maker.choice([Variable("D"), chain("D?")])))
    pattern = maker.choice([pattern, Alternation((pattern, maker.pattern(1)))])
    definitions = {name: maker.simple_condition() for name in "ABC" if maker.random() < 0.4}
    rare = maker.choice([at(V, physical=-1), at(V, physical=-2), at(V, first=True), at(V, "A")])
    definitions["D"] = f("=", f("+", at(V), rare), maker.choice([5, 6, 6]))
    measures = {"path": aggregate("array_agg", [LABEL])} | ({"n": NUMBER} if maker.random() < 0.3 else {})
    return stage(pattern, definitions, measures, **maker.options()), maker.events(50)


def with_gaps(maker):
    """Patterns whose irrelevant rows can be dropped, and near misses."""
    pattern = maker.choice(["A X*? B", "A X* B", "A X*? B Y*? C", "A B X*? C", "A X*? B X* A", "A"])
    definitions = {name: f("=", at(V), maker.randint(0, 3)) for name in "ABC"}
    if maker.random() < 0.4:
        definitions["B"] = f("and", definitions["B"], maker.condition())
    if maker.random() < 0.3:
        definitions["X"] = maker.simple_condition()
    measures = {"n": maker.number(True), "a": at(TAG, "A")}
    return stage(pattern, definitions, measures, **maker.options()), maker.events(30)


def spelled(rows):
    return sorted(repr(sorted(row.items())) for row in rows)


def compare(make, seed):
    """Gives the number of result rows."""
    match, batch = make(Maker(seed))
    try:
        expected = recognize(match, batch.to_pylist(), patience=20_000)
    except TooSlow:
        return 0
    except CannotSkip:
        with pytest.raises(DataError, match="AFTER MATCH SKIP"):
            drive(lambda: MatchOperator(match), batch, seed=seed)
        return 0
    assert spelled(drive(lambda: MatchOperator(match), batch, seed=seed)) == spelled(expected), seed
    return len(expected)


@pytest.mark.parametrize("make", [any_pattern, long_attempts, with_gaps])
@pytest.mark.parametrize("block", range(3))
def test_agrees_with_backtracking(make, block):
    results = [compare(make, seed) for seed in range(100 * block, 100 * block + 100)]
    assert sum(map(bool, results)) > 25


@pytest.mark.parametrize("make", [any_pattern, long_attempts, with_gaps])
def test_an_observer_changes_no_result_and_hears_of_every_row(make):
    for seed in range(40):
        match, batch = make(Maker(seed))
        match = replace(match, skip=SkipTo.NEXT_ROW, skip_variables=(), rows=RowsPerMatch.ONE, carried=())
        plain, observed = MatchOperator(match), MatchOperator(match)
        observed.observe(observer := Observer(range(batch.num_rows)))
        expected, found = (
            [row for result in each.push(batch) + each.finish() for row in result.to_pylist()]
            for each in (plain, observed)
        )
        assert spelled(found) == spelled(expected), seed
        assert len(observer.patterns) == batch.num_rows
        if "MatchNumber" not in repr(match.definitions):
            assert sum(each.stop is Stop.MATCHED for each in observer.patterns.values()) == len(found), seed
