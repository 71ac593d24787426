"""Attempts that leap over rows give the answers of those that walk them, at a cost that does not grow."""

import math
import random
from unittest import mock

import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import cast
from gridcep.matcher import probes
from gridcep.model.expr import Classifier, Literal
from gridcep.model.time import FOREVER
from gridcep.model.types import DOUBLE, TEXT
from gridcep.operators.match import MatchOperator
from gridcep.plan.match import SkipTo
from tests.harness import drive
from tests.matcher.builders import TAG, V, at, events, f, stage
from tests.matcher.test_random_patterns import spelled
from tests.operators.devices import Fleet

# 0 becomes NULL, and 1 to 3 are not finite.
ODD = f(
    "case",
    *(
        part
        for n, x in enumerate([None, math.nan, math.inf, -math.inf])
        for part in (f("=", V, n), Literal(DOUBLE, x))
    ),
    f("-", cast(V, DOUBLE), 9),
)


def relation(chance, earlier):
    value = chance.choice([V, V, ODD])
    own, other, step = at(value), at(value, earlier), chance.randint(0, 12)
    sign = chance.choice(["<", "<=", ">", ">=", "=", "<>"])
    makers = [
        lambda: f(sign, own, f(chance.choice("+-"), other, step)),
        lambda: f(sign, step, f("abs", f("-", own, other))),
        lambda: f(sign, f("ln", f("/", cast(own, DOUBLE), other)), Literal(DOUBLE, chance.uniform(-2, 2))),
        lambda: f(sign, f("/", other, f("-", own, 9)), step),
        lambda: f(sign, f("*", f("-", own, other), f("-", own, 9)), step),
        lambda: f(chance.choice(["and", "or"]), relation(chance, earlier), relation(chance, earlier)),
        lambda: f("and", f("=", at(TAG), "rare"), relation(chance, earlier)),
    ]
    return chance.choice(makers)()


def compare(seed):
    """Says whether there were matches."""
    chance = random.Random(seed)
    pattern = chance.choice(["A X*? B", "A X*? B", "A X* B", "A X*? B Y*? C", "A X+? B C?"])
    definitions = {"B": relation(chance, "A"), "C": relation(chance, chance.choice("AB"))}
    if chance.random() < 0.4:
        definitions["X"] = relation(chance, "A")
    skip = chance.choice([{}, {}, {"skip": SkipTo.LAST, "skip_variables": ("B",)}])
    measures = {"a": at(V, "A"), "path": aggregate("array_agg", [Classifier(TEXT)])}
    rule = stage(pattern, definitions, measures, within=chance.choice([None, 6, 15]), **skip)
    values = chance.choices(range(20), [0.2] * 4 + [0.5] * 4 + [8] * 3 + [0.5] * 9, k=36)
    batch = events(
        values, keys=chance.choices("kl", [9, 1], k=36), tags=chance.choices(["rare", ""], [1, 9], k=36)
    )
    with mock.patch.object(probes, "_lasting", return_value=frozenset()):
        walker = MatchOperator(rule)
    expected = drive(lambda: walker, batch)
    assert spelled(drive(lambda: MatchOperator(rule), batch, seed=seed)) == spelled(expected), seed
    return bool(expected)


def test_leaps_change_no_result():
    assert 20 < sum(map(compare, range(60))) < 60


RISE = f(">", at(V), f("+", at(V, "A"), 10**6))


@pytest.mark.parametrize(
    ("definitions", "values"),
    [
        ({"B": RISE}, lambda count: range(count)),
        ({"B": f(">", at(V), at(V, "A"))}, lambda count: range(count, 0, -1)),
        (
            {"B": f(">", f("ln", f("/", cast(at(V), DOUBLE), at(V, "A"))), 20)},
            lambda count: range(1, count + 1),
        ),
        ({"B": f(">", f("abs", f("-", at(V), at(V, "A"))), 10**6)}, lambda count: range(count)),
        ({"B": RISE, "X": f(">=", at(V), at(V, "A"))}, lambda count: range(count)),
    ],
)
@pytest.mark.parametrize("share", [1, 0.25])
def test_attempts_that_expire_together_or_in_turn_cost_the_same_however_many(definitions, values, share):
    def work_per_row(count):
        operator = MatchOperator(stage("A X*? B", definitions, within=int(share * count)))
        assert operator.push(events(list(values(count)))) + operator.advance(3 * count) == []
        assert operator.held() == 0
        return operator.work / count

    assert work_per_row(8000) <= 1.05 * work_per_row(500) < 10


def test_shedding_them_costs_no_more():
    operator = MatchOperator(stage("A X*? B", {"B": RISE}, within=10_000))
    operator.push(events(list(range(8000))))
    assert operator.shed(7000) == 7000
    assert operator.work < 10 * 8000


@pytest.mark.parametrize(("last", "due"), [(0, FOREVER), (10**6 + 1, 20_000)])
def test_a_device_with_thousands_of_attempts_is_due_only_if_one_has_a_match(last, due):
    fleet = Fleet(lambda: MatchOperator(stage("A X*? B", {"B": RISE}, within=20_000)))
    fleet.push(events([5000, *range(3000), last]))
    assert fleet.outlook(0)[:2] == [due, 20_000]
