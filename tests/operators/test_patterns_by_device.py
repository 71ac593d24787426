"""Patterns, situations and silence with time by device, against the same input in order of time."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from gridcep.matcher.situation_program import Program
from gridcep.model import state
from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators import match, situation
from gridcep.operators.match import MatchOperator
from gridcep.operators.silence import SilenceOperator
from gridcep.operators.situation import SituationOperator
from gridcep.plan.situation import Form, Pick, Step
from tests.harness import drive
from tests.matcher.builders import V, at, events, f, stage
from tests.matcher.test_random_patterns import Maker, any_pattern, long_attempts, with_gaps
from tests.operators import test_silence as silences
from tests.operators import test_situation as situations
from tests.operators.devices import Fleet, rows_of, spelled

OPENED, BAD = f("=", at(V), 1), f("=", at(V), 2)


def compare(make_operator, batch, until, seed, device_of):
    """Sometimes starts from a snapshot that was taken with one time for all."""
    expected = drive(make_operator, batch, until=until)
    fleet, cut = Fleet(make_operator, device_of), batch.num_rows // 2 * (seed % 4 == 0)
    if cut:
        classic = make_operator()
        fleet.collect(classic.push(batch.slice(0, cut)))
        fleet.start(state.encode(classic.snapshot()))
    fleet.play(batch.slice(cut), seed)
    assert spelled(fleet.end(until)) == spelled(expected), seed
    return bool(expected)


@pytest.mark.parametrize("make", [any_pattern, long_attempts, with_gaps])
def test_patterns_match_whatever_the_interleaving(make, monkeypatch):
    monkeypatch.setattr(match, "_SPARE_ROWS", 0)
    matched = 0
    for seed in range(100):
        maker = Maker(seed)
        rule, batch = make(maker)
        batch = batch.set_column(0, "key", pa.array(maker.choices("kkkllm", k=batch.num_rows)))
        until = batch[TIME][-1].as_py() + maker.choice([0, 2, 50])
        try:
            matched += compare(lambda rule=rule: MatchOperator(rule), batch, until, seed, lambda k: k == "l")
        except DataError as error:
            assert "AFTER MATCH SKIP" in error.message
    assert matched > 25


@pytest.mark.parametrize("pick", Pick)
@pytest.mark.parametrize("form", Form)
def test_situations_match_whatever_the_interleaving(form, pick, monkeypatch):
    monkeypatch.setattr(situation, "_SLACK", 3)
    monkeypatch.setattr(Program, "pause_at", 6)
    matched, seeds = 0, situations.SEEDS[form] // 2
    for seed in range(seeds):
        chance = random.Random(f"{form}{pick}{seed}")
        rule, _ = situations.random_case(chance, form, pick, chance.random() < 0.4)
        rows, batch = situations.random_events(chance, rule)
        if rule.instance and seed % 2:
            # An instance has several keys, and the row that closes it is of one of them or none.
            rule = replace(rule, partition_by=("key", "v"))
        until = rows[-1]["time"] + chance.choice([0, 2, 50])
        device_of = chance.choice([lambda key: key, lambda key: key[0]])
        matched += compare(lambda rule=rule: SituationOperator(rule), batch, until, seed, device_of)
    assert matched > seeds // 4


@pytest.mark.parametrize("kind", ["no roster", "roster", "stated start"])
def test_silences_are_found_whatever_the_interleaving(kind):
    total = 0
    for seed in range(50):
        chance = random.Random(seed)
        heard = sorted((chance.randint(5, 40), chance.choice("abcd")) for _ in range(chance.randint(1, 20)))
        roster = sorted((chance.choice([BEGINNING, 0, 12, 30]), chance.choice("abce")) for _ in range(5))
        roster = None if kind == "no roster" else roster
        since = chance.randint(0, 15) if kind == "stated start" else None
        rule, until = silences.stage_of(chance.randint(1, 9), roster=roster, since=since), 45
        batch = silences.batch_of(rule, heard, roster)
        expected = drive(lambda rule=rule: SilenceOperator(rule), batch, until=until)
        fleet, cut = Fleet(lambda rule=rule: SilenceOperator(rule)), chance.choice([0, 0, 2, 8])
        if cut:
            classic = SilenceOperator(rule)
            fleet.collect(classic.push(batch.slice(0, cut)))
            fleet.start(state.encode(classic.snapshot()))
            fleet.identify(batch)
        fleet.operator.begin(heard[0][0], True)
        # A stand-in lies outside its device's time, so its silence is not bound by the device's floor.
        fleet.checks_floor = roster is None
        fleet.play(batch.slice(cut), seed)
        fleet.results += rows_of(fleet.operator.advance_unheard(until))
        assert spelled(fleet.end(until)) == spelled(expected), seed
        total += len(expected)
    assert total > 100


def roster_of(keys, duration=10):
    rule = silences.stage_of(duration, roster=True)
    fleet = Fleet(lambda: SilenceOperator(rule))
    fleet.push(silences.batch_of(rule, [], [(BEGINNING, key) for key in keys]))
    return rule, fleet


def test_no_clock_makes_a_key_of_the_roster_silent():
    rule, fleet = roster_of(["slow", "fast", "never"])
    assert fleet.operator.unheard_deadline() is None
    fleet.operator.begin(-5000, True)
    fleet.push(silences.batch_of(rule, [(-5000, "slow")]))
    fleet.operator.begin(100, False)
    fleet.restart()
    fleet.push(silences.batch_of(rule, [(9000, "fast")]))
    assert fleet.results == fleet.operator.advance_unheard(109) == []
    assert fleet.operator.unheard_deadline() == 110
    assert rows_of(fleet.operator.advance_unheard(110)) == [{"key": "never", "at": None, TIME: 110, SEQ: 2}]
    assert fleet.operator.unheard_deadline() is None
    assert dict(fleet.operator.progress())["fell silent"] == 1


def test_sheds_keys_that_were_never_heard_first():
    rule, fleet = roster_of("abc")
    fleet.operator.begin(0, True)
    fleet.push(silences.batch_of(rule, [(0, "a")]))
    assert (fleet.operator.shed(1), fleet.operator.held()) == (1, 2)
    assert [row["key"] for row in rows_of(fleet.operator.advance_unheard(10))] == ["c"]


@pytest.mark.parametrize(
    ("pattern", "last", "values", "due"),
    [
        ("A X*? B", BAD, [1, 0, 1, 0], FOREVER),
        ("A X*? B", f(">", at(V), f("+", at(V, "A"), 5)), [1, 0, 1, 0], FOREVER),
        ("A B+", BAD, [1, 2, 2], 100),
        ("A X* B", BAD, [1, 0, 1], FOREVER),
        ("A X* B", BAD, [1, 2, 1], 100),
    ],
)
def test_a_pattern_is_due_only_if_time_can_give_a_match(pattern, last, values, due):
    fleet = Fleet(lambda: MatchOperator(stage(pattern, {"A": OPENED, "B": last}, within=100)))
    fleet.push(events(values))
    assert fleet.outlook(0)[:2] == [due, 100]


@pytest.mark.parametrize(
    ("steps", "fits", "due"),
    [
        ([Step("a"), Step("b")], [1, 1], FOREVER),
        ([Step("a"), Step("b"), Step("c", absent=True)], [1, 1], FOREVER),
        ([Step("a"), Step("b"), Step("c", absent=True)], [1, 2], 100),
        ([Step("a"), Step("b", 1, None)], [1, 1], FOREVER),
        ([Step("a"), Step("b", 1, None)], [1, 2], 100),
    ],
)
def test_a_situation_is_due_only_if_time_can_give_a_match(steps, fits, due):
    fleet = Fleet(lambda: SituationOperator(situations.stage_of(steps, within=100)))
    fleet.push(situations.batch_of([0, 1], fits))
    assert fleet.outlook(0)[:2] == [due, 100]


def opening(kind):
    """An operator, and what makes a batch that opens an attempt for each key."""
    if kind == "pattern":
        rule = stage("A X*? B", {"A": OPENED, "B": BAD}, within=5)
        return lambda: MatchOperator(rule), lambda keys: events([1] * len(keys), keys=keys)
    rule = situations.stage_of([Step("a"), Step("b")], within=5)
    return lambda: SituationOperator(rule), lambda keys: situations.batch_of(
        [0] * len(keys), [1] * len(keys), keys
    )


@pytest.mark.parametrize("kind", ["pattern", "situation"])
def test_a_device_without_state_owns_nothing(kind):
    make_operator, open_for = opening(kind)
    fleet, devices = Fleet(make_operator), np.arange(3, dtype=np.int32)
    fleet.push(open_for(["a", "b", "c"]))
    fleet.operator.now = 1000
    assert fleet.operator.shed(1) == 1
    assert fleet.owners.have_state(devices).tolist() == [False, True, True]
    fleet.advance({2: 50})
    assert fleet.owners.have_state(devices).tolist() == [False, True, False]
    assert fleet.operator.held() == 1


def test_a_match_that_shedding_settles_is_due_at_once():
    rule = stage("A X*? B", {"A": f("<", at(V), 3), "B": f("=", at(V), f("+", at(V, "A"), 10))}, within=100)
    fleet = Fleet(lambda: MatchOperator(rule))
    fleet.push(events([1, 2, 12]))
    assert (fleet.results, fleet.outlook(0)[:2]) == ([], [100, 100])
    fleet.operator.shed(1)
    fleet.restart()
    fleet.advance({0: 2})
    assert [(row["first"], row["last"]) for row in fleet.results] == [(2, 12)]
