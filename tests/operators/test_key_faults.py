"""A key that fails is set aside, and the others' results come exactly once."""

import itertools
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.model import state
from gridcep.model.errors import DataError
from gridcep.model.events import TIME
from gridcep.operators import key_faults, match
from gridcep.operators.match import MatchOperator
from gridcep.operators.situation import SituationOperator
from gridcep.plan.match import SkipTo
from gridcep.plan.pattern import Alternation, Concatenation, Quantified, Variable
from gridcep.plan.situation import Pick, Step
from tests.harness import drive
from tests.matcher.builders import V, at, events, f, stage
from tests.matcher.test_random_patterns import Maker, any_pattern, long_attempts
from tests.operators import test_situation as situations
from tests.operators.devices import Fleet, rows_of, spelled

STEPS = {name: f("=", at(V), value) for value, name in enumerate("ABC", 1)}
SKIPPING = stage("A B? C", STEPS, skip=SkipTo.LAST, skip_variables=("B",))


def isolating(kind, rule, made=None):
    def make():
        operator = kind(rule)
        operator.isolate_keys()
        if made is not None:
            made.append(operator)
        return operator

    return make


def outcomes(kind, rule, batch, until, seeds):
    """Results and status: of the whole batch, cut at random, and with time by device."""
    made = []
    make = isolating(kind, rule, made)

    def outcome(rows):
        status = made[-1].status()
        failed = sorted(status.pop("latest_failed_keys", []), key=repr)
        return spelled(rows), status | {"failed": failed}

    yield outcome(drive(make, batch, until=until))
    for seed in seeds:
        yield outcome(drive(make, batch, seed=seed, until=until))
        fleet = Fleet(make)
        fleet.play(batch, seed)
        yield outcome(fleet.end(until))


def alone(kind, rule, batch, key, until):
    """The key's results, or None if it fails."""
    try:
        return drive(lambda: kind(rule), batch.filter(pc.equal(batch["key"], key)), until=until)
    except DataError:
        return None


@pytest.mark.parametrize("make", [any_pattern, long_attempts])
def test_random_patterns_fail_only_for_the_keys_that_fail_alone(make, monkeypatch):
    monkeypatch.setattr(match, "_SPARE_ROWS", 0)
    mixed = 0
    for seed in range(60):
        maker = Maker(seed)
        rule, batch = make(maker)
        rule = replace(rule, skip=maker.choice([SkipTo.FIRST, SkipTo.LAST]), skip_variables=("B", "C"))
        batch = batch.set_column(0, "key", pa.array(maker.choices("kkllm", k=batch.num_rows)))
        until = batch[TIME][-1].as_py() + 2
        apart = {key: alone(MatchOperator, rule, batch, key, until) for key in "klm"}
        (rows, status), *others = outcomes(MatchOperator, rule, batch, until, [seed])
        assert all(other == (rows, status) for other in others), seed
        failed = [key for key in "klm" if apart[key] is None]
        assert [fault["key"]["key"] for fault in status["failed"]] == failed
        sound = spelled(row for found in apart.values() for row in found or ())
        assert sound <= rows
        assert all(any(f"('key', '{key}')" in row for key in failed) for row in rows - sound)
        mixed += 0 < len(failed) < 3
    assert mixed > 5


def test_a_failed_skip_sets_its_key_aside_until_it_is_readmitted():
    operator = isolating(MatchOperator, SKIPPING)()
    assert (operator.status(), operator.key_faults()) == ({}, [])
    keys = ["good", "bad", "bad", "good", "bad", "bad", "good", "bad"]
    results = operator.push(events([1, 1, 3, 2, 1, 2, 3, 3], keys=keys))
    assert [(row["key"], row[TIME]) for row in rows_of(results)] == [("bad", 2), ("good", 6)]
    (fault,) = operator.key_faults()
    assert fault.cause.startswith("AFTER MATCH SKIP TO LAST B failed: a match has no row of B.")
    listed = [{"key": {"key": "bad"}, "cause": fault.cause}]
    assert operator.status() == {"failed_keys": 1, "latest_failed_keys": listed, "set_aside": 3}
    assert operator.held() == 0
    again = events([1, 2, 3], keys=["bad"] * 3, times=[10, 11, 12])
    assert operator.push(again) == []
    operator.readmit_keys()
    assert len(rows_of(operator.push(again))) == 1
    assert (operator.status(), operator.key_faults()) == ({"set_aside": 6}, [])


def test_a_pattern_without_keys_has_one():
    operator = isolating(MatchOperator, replace(SKIPPING, partition_by=()))()
    operator.push(events([1, 3, 1]))
    restored = isolating(MatchOperator, replace(SKIPPING, partition_by=()))()
    restored.restore(state.decode(state.encode(operator.snapshot())))
    assert restored.push(events([1, 2, 3], times=[5, 6, 7])) == []
    assert ([fault.key for fault in restored.key_faults()], restored.status()["set_aside"]) == ([{}], 4)


def test_too_many_failed_keys_fail_the_operator(monkeypatch):
    monkeypatch.setattr(key_faults, "MOST_FAILED_KEYS", 150)
    operator = isolating(MatchOperator, SKIPPING)()
    operator.push(events([1, 3] * 150, keys=[str(n // 2) for n in range(300)]))
    status = operator.status()
    assert (status["failed_keys"], len(status["latest_failed_keys"])) == (150, 100)
    assert status["latest_failed_keys"][-1]["key"] == {"key": "149"}
    with pytest.raises(DataError, match=r"More than 150 keys have failed.*SKIP"):
        operator.push(events([1, 3], times=[300, 301]))


def branching():
    either = Quantified(Alternation((Variable("A"), Variable("B"))), 0, None, False)
    total = replace(aggregate("sum", [V]), variables=("A",))
    positive, last = f(">", at(V), 0), f("<", f("+", at(V), f("coalesce", total, 0)), 0)
    return stage(Concatenation((either, Variable("C"))), {"A": positive, "B": positive, "C": last})


def test_too_many_threads_of_one_key(monkeypatch):
    monkeypatch.setattr(match, "MAX_THREADS", 100)
    values = [value for power in range(20) for value in (2**power, -1 if power % 2 else 5)]
    batch = events(values, keys=["bad", "good"] * 20)
    (rows, status), *others = outcomes(MatchOperator, branching(), batch, 50, range(3))
    assert all(other == (rows, status) for other in others)
    assert rows == spelled(alone(MatchOperator, branching(), batch, "good", 50))
    assert rows.total() == 10
    assert status["failed_keys"] == 1 < status["set_aside"]


def test_a_key_may_fail_while_it_is_restored(monkeypatch):
    operator = MatchOperator(branching())
    operator.push(events([*(2**power for power in range(10)), 5], keys=["bad"] * 10 + ["good"]))
    monkeypatch.setattr(match, "MAX_THREADS", 100)
    fleet = Fleet(isolating(MatchOperator, branching()))
    fleet.start(state.encode(operator.snapshot()))
    assert [fault.key for fault in fleet.operator.key_faults()] == [{"key": "bad"}]
    fleet.push(events([-1, -1], keys=["bad", "good"], times=[20, 21]))
    assert [(row["key"], row["first"]) for row in fleet.results] == [("good", 5)]


@pytest.mark.parametrize("at_deadline", [False, True])
def test_too_many_combinations_of_one_key(at_deadline):
    """The bad key has one early match, and then an event or a deadline with 320 * 320 of them."""
    steps = [Step("a"), Step("b"), Step("c")]
    flood = [1] * 320 + [2] * 320 + [4]
    if at_deadline:
        steps, flood = [*steps, Step("d", absent=True)], [1] + [2] * 320 + [4] * 320
    rule = replace(situations.stage_of(steps, within=10, pick=Pick.EVERY), measures=())
    chance = random.Random(1)
    rows = [(time, "bad", fits) for time, fits in [(0, 1), (1, 2), (2, 4), (40, 1), (41, 2), (42, 4)]]
    rows += zip(itertools.repeat(20), itertools.repeat("bad"), flood)
    rows += [(time, chance.choice("kl"), chance.choice([1, 2, 4])) for time in range(50) for _ in range(2)]
    times, keys, fits = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    batch = situations.batch_of(times, fits, keys)
    (found, status), *others = outcomes(SituationOperator, rule, batch, 70, range(2))
    assert all(other == (found, status) for other in others)
    sound = spelled(row for key in "kl" for row in alone(SituationOperator, rule, batch, key, 70))
    assert sound.total() > 20
    assert found == sound + spelled(alone(SituationOperator, rule, batch.slice(0, 20), "bad", 70))
    assert found.total() == sound.total() + 1
    assert (status["set_aside"], status["failed"][0]["key"]) == (3, {"key": "bad"})
    assert "more than 100,000 matches" in status["failed"][0]["cause"]
