"""What events and attempts are worth, by the operator's state, the queue, and what has been learnt."""

import random

import numpy as np
import pytest

from gridcep.model.events import SEQ
from gridcep.operators.match import MatchOperator
from gridcep.operators.situation import SituationOperator
from gridcep.plan.match import SkipTo
from gridcep.plan.situation import Step
from tests.harness import drive
from tests.matcher.builders import V, at, events, f, stage
from tests.matcher.test_random_patterns import Maker, any_pattern, with_gaps
from tests.operators.test_situation import batch_of, stage_of

STEPS = {name: f("=", at(V), value) for value, name in enumerate("ABC", 1)}


def lossy(operator):
    operator.lossy = True
    return operator


def test_a_queued_start_and_the_event_that_completes_it_are_worth_the_same():
    operator = SituationOperator(stage_of([Step("a"), Step("b")], within=10))
    keys = ["pair", "alone", "stray", "slow", "pair", "stray", "slow"]
    scores = operator.usefulness(batch_of([0, 15, 15, 1, 5, 16, 16], [1, 1, 2, 1, 2, 2, 2], keys)).tolist()
    assert scores[0] == scores[4] > scores[1] > 0
    assert [scores[row] for row in (2, 3, 5, 6)] == [0, 0, 0, 0]


def test_adjacent_rows_stay_with_the_one_that_ends_their_attempt():
    operator = MatchOperator(stage("A B+", STEPS))
    scores = operator.usefulness(events([0, 1, 2, 2, 0, 0, 1, 0, 2])).tolist()
    assert scores[1] == scores[2] == scores[3] == scores[4] > 0
    assert scores[0] == scores[5] == scores[6] == scores[8] == 0


def test_an_absent_steps_event_is_vital_only_where_it_can_end_an_attempt():
    operator = SituationOperator(stage_of([Step("a"), Step("x", absent=True)], within=10))
    operator.push(batch_of([0], [1], ["open"]))
    scores = operator.usefulness(batch_of([1, 1, 2, 3], [2, 2, 1, 2], ["open", "idle", "queued", "queued"]))
    assert scores[[0, 1, 3]].tolist() == [1, 0, 1]


def test_it_learns_which_values_start_and_complete_matches():
    chance = random.Random(0)
    operator = lossy(MatchOperator(stage("A X*? B", {"B": f(">", at(V), f("+", at(V, "A"), 80))}, within=5)))
    noise = events([chance.randrange(100) for _ in range(5000)])
    for start in range(0, 5000, 1000):
        operator.push(noise.slice(start, 1000))
    operator.push(events([50] * 600, times=[6000] * 600))
    low, middle, high, stray = operator.usefulness(
        events([2, 50, 97, 97], times=[6001] * 4, keys=[*"kkk", "new"])
    )
    assert min(low, high) > 10 * max(middle, stray)


def test_it_learns_which_keys_match_and_finds_no_difference_where_there_is_none():
    def rated(completes):
        chance, operator = (
            random.Random(0),
            lossy(SituationOperator(stage_of([Step("a"), Step("b")], within=2))),
        )
        for second in range(0, 600, 3):
            keys = [*"abcd", *(key for key in "abcd" if chance.random() < completes(key))]
            operator.push(batch_of([second] * len(keys), [1] * 4 + [2] * (len(keys) - 4), keys))
        return operator.usefulness(batch_of([700] * 4, [1] * 4, [*"abcd"]))

    scores = rated(lambda key: 0.9 if key == "c" else 0.1)
    assert scores[2] > 4 * np.delete(scores, 2).max()
    assert np.ptp(rated(lambda key: 0.5)) == 0


def test_an_attempt_goes_first_once_it_is_older_than_matches_get():
    operator = lossy(SituationOperator(stage_of([Step("a"), Step("b")], within=160, consume=True)))
    for number in range(300):
        operator.push(batch_of([100 * number, 100 * number + 45], [1, 2], [f"m{number}"] * 2))
    operator.push(batch_of([40_000, 40_060, 40_100], [1, 1, 1], ["overdue", "ripe", "young"]))
    for expected in ("overdue", "young", "ripe"):
        assert operator.shed(1) == 1
        assert operator.shed_keys.column(0).to_pylist() == [expected]


@pytest.mark.parametrize("make", [any_pattern, with_gaps])
def test_no_last_row_of_a_match_is_called_useless(make):
    for seed in range(60):
        rule, batch = make(Maker(seed))
        if rule.skip in (SkipTo.PAST_LAST_ROW, SkipTo.NEXT_ROW) and not rule.carried:
            operator = lossy(MatchOperator(rule))
            scores = operator.usefulness(batch)
            assert ((scores >= 0) & (scores <= 1)).all()
            lasts = [row[SEQ] for row in drive(lambda operator=operator: operator, batch)]
            assert operator._program.shortest == 0 or scores[lasts].all(), seed
