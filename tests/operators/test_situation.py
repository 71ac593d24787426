import random
from collections import Counter
from math import inf

import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call
from gridcep.matcher.situation_program import Program
from gridcep.model import state
from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME
from gridcep.model.expr import Aggregate, Column, Named, Navigate
from gridcep.model.types import BIGINT, TEXT, TIMESTAMP
from gridcep.operators import situation
from gridcep.operators.situation import SituationOperator
from gridcep.plan.basic import Source
from gridcep.plan.situation import CLOSES, FITS, Form, Pick, Situation, Step
from tests.harness import drive
from tests.reference.situations import Operand, Rule, situations

COLUMNS = {"key": TEXT, "n": BIGINT, "v": BIGINT, "end": TIMESTAMP, FITS: BIGINT}
SOURCE = Source(name="events", columns=tuple(pa.field(*column) for column in COLUMNS.items()))
TESTS = {"<": lambda x, y: x < y, "=": lambda x, y: x == y, "<>": lambda x, y: x != y}
PERIOD = 15
SEEDS = {Form.SEQUENCE: 150, Form.ALL_OF: 80, Form.AT_LEAST: 30}


def numbers_of(name):
    listed = aggregate("array_agg", [Column(BIGINT, "n")])
    return Named(name, Aggregate(listed.type, listed.args, listed.function, variables=(name,)))


def stage_of(steps, form=Form.SEQUENCE, **options):
    measures = tuple(numbers_of(step.name) for step in steps)
    return Situation(
        inputs=(SOURCE,), form=form, steps=tuple(steps), measures=measures, partition_by=("key",), **options
    )


def batch_of(times, fits, keys=None, values=None):
    count = len(times)
    columns = {
        "key": keys or ["k"] * count,
        "n": range(count),
        "v": values or [0] * count,
        "end": [(time // PERIOD + 1) * PERIOD for time in times],
        FITS: fits,
        TIME: times,
        SEQ: range(count),
    }
    return pa.record_batch({name: list(values) for name, values in columns.items()}, schema=SOURCE.schema)


def random_steps(chance, form, pick):
    if form is Form.AT_LEAST:
        return [Step(name) for name in "ab"[: chance.randint(1, 2)]]
    counts = [(1, 1)] * 5 + [(2, 2)]
    if form is Form.SEQUENCE and pick is Pick.NEXT:
        counts += [(1, None), (0, None), (0, 1), (1, 3), (2, 3)]
    while True:
        steps = [
            Step(name, absent=True) if chance.random() < 0.25 else Step(name, *chance.choice(counts))
            for name in "abcd"[: chance.randint(1, 4)]
        ]
        present = [step for step in steps if not step.absent]
        if present and present[0].least and sum(step.least for step in present) <= 4:
            return steps


def random_relations(chance, steps, form):
    """(left, comparison, right), within the limits that the binder sets."""
    if form is Form.AT_LEAST or len(steps) < 2 or chance.random() < 0.5:
        return []
    first = next(index for index, step in enumerate(steps) if not step.absent)
    relations = []
    for _ in range(chance.randint(1, 2)):
        left, right = sorted(chance.sample(range(len(steps)), 2))
        special = sum(steps[index].absent or steps[index].is_range for index in (left, right))
        if special < 2 and (form is Form.ALL_OF or left >= first or right == first):
            relations.append((steps[left].name, chance.choice(list(TESTS)), steps[right].name))
    return relations


def random_case(chance, form, pick, consume):
    steps = random_steps(chance, form, pick)
    relations = random_relations(chance, steps, form)
    shape = stage_of(steps, form)
    within = chance.choice([3, 6, 12] + ([] if shape.waits or shape.looks_back else [None]))
    count, distinct = chance.randint(1, 4), chance.choice([None, "v"]) if form is Form.AT_LEAST else None
    expires = chance.random() < 0.2

    def value(name):
        return Navigate(BIGINT, (Column(BIGINT, "v"),), (name,))

    def related(test):
        return lambda x, y: None not in (x["v"], y["v"]) and test(x["v"], y["v"])

    stage = stage_of(
        steps,
        form,
        conditions=tuple(call(test, [value(left), value(right)]) for left, test, right in relations),
        within=within,
        pick=pick,
        consume=consume,
        count=count,
        distinct=distinct,
        expiry=Column(TIMESTAMP, "end") if expires else None,
        instance=chance.choice([(), (), ("key",)]),
    )
    rule = Rule(
        form.name,
        [Operand(s.name, s.least, inf if s.most is None else s.most, s.absent) for s in steps],
        [((left, right), related(TESTS[test])) for left, test, right in relations],
        within or inf,
        pick.name,
        consume,
        count,
        distinct,
        lambda event: (event["time"] // PERIOD + 1) * PERIOD if expires else inf,
    )
    return stage, rule


def random_events(chance, stage):
    names = [step.name for step in stage.steps]
    weights = [1 if step.absent else 3 for step in stage.steps]
    overlap, keys = chance.choice([0, 0.3]), chance.choice(["k", "kl"])
    events, time, closed = [], 0, set()
    for _ in range(chance.randint(1, 24 if stage.within else 14)):
        time += chance.choice([0, 1, 1, 1, 2])
        fits = {*chance.choices(names, weights), *(name for name in names if chance.random() < overlap)}
        key = chance.choice(keys) + (str(time // PERIOD) if stage.expiry else "")
        while key in closed:
            key += "'"
        if stage.instance and chance.random() < 0.08:
            fits = None
            closed.add(key)
        events.append({"time": time, "key": key, "fits": fits, "v": chance.choice([0, 1, 1, 2, 3, None])})
    masks = [
        CLOSES if event["fits"] is None else sum(1 << names.index(name) for name in event["fits"])
        for event in events
    ]
    times, keys, values = ([event[name] for event in events] for name in ("time", "key", "v"))
    return events, batch_of(times, masks, keys, values)


def expected_rows(rule, events, until):
    names = [operand.name for operand in rule.operands]
    for time, key, found in situations(rule, events, until):
        if rule.form == "AT_LEAST":
            found = {name: [n for n in found["any"] if min(events[n]["fits"]) == name] for name in names}
        yield time, key, *(tuple(found[name]) for name in names)


@pytest.mark.parametrize("consume", [False, True])
@pytest.mark.parametrize("pick", Pick)
@pytest.mark.parametrize("form", Form)
def test_agrees_with_the_reference(form, pick, consume, monkeypatch):
    monkeypatch.setattr(situation, "_SLACK", 3)
    monkeypatch.setattr(situation, "_BATCH_ROWS", 3)
    monkeypatch.setattr(Program, "pause_at", 6)
    matches = 0
    for seed in range(SEEDS[form]):
        chance = random.Random(f"{form}{pick}{consume}{seed}")
        stage, rule = random_case(chance, form, pick, consume)
        events, batch = random_events(chance, stage)
        until = events[-1]["time"] + chance.choice([0, 2, 50])
        rows = drive(lambda stage=stage: SituationOperator(stage), batch, seed=seed, until=until)
        found = [(row[TIME], row["key"], *(tuple(row[s.name] or ()) for s in stage.steps)) for row in rows]
        assert Counter(found) == Counter(expected_rows(rule, events, until)), (seed, rule, events)
        matches += len(found)
    assert matches > SEEDS[form] // 2


def test_the_same_results_come_in_the_same_order_however_the_input_is_cut():
    chance = random.Random(1)
    stage = stage_of([Step("a"), Step("b"), Step("c", absent=True)], within=9, pick=Pick.EVERY)
    batch = batch_of(range(200), chance.choices([1, 2, 3, 4], [5, 5, 2, 1], k=200))
    whole = drive(lambda: SituationOperator(stage), batch, until=300)
    assert whole
    assert all(drive(lambda: SituationOperator(stage), batch, seed=s, until=300) == whole for s in range(3))


def test_state_is_freed_once_everything_has_expired():
    operator = SituationOperator(stage_of([Step("a"), Step("b", absent=True)], within=5))
    empty = len(state.encode(operator.snapshot()))
    operator.push(batch_of([0] * 2000, [1] * 2000, [f"m{n}" for n in range(2000)]))
    assert (operator.held(), operator.deadline()) == (2000, 5)
    assert operator.advance(4) == []
    assert sum(batch.num_rows for batch in operator.advance(10)) == 2000
    assert (operator.held(), operator.deadline()) == (0, None)
    assert len(state.encode(operator.snapshot())) <= empty + 8


def test_an_expiry_frees_attempts_that_have_no_time_limit():
    operator = SituationOperator(stage_of([Step("a"), Step("b")], expiry=Column(TIMESTAMP, "end")))
    operator.push(batch_of([1, 2], [1, 1]))
    assert operator.deadline() == PERIOD
    operator.advance(PERIOD)
    assert operator.held() == 0


@pytest.mark.parametrize(
    ("steps", "pick", "fits", "held"),
    [
        ([Step("a"), Step("b")], Pick.NEXT, [2] * 50, 0),
        ([Step("a"), Step("b"), Step("c")], Pick.NEXT, [1] + [2] * 50, 2),
        ([Step("a"), Step("b")], Pick.LATEST, [1] * 50, 1),
        ([Step("a"), Step("x", absent=True), Step("b")], Pick.NEXT, [1] * 50 + [2] * 50, 0),
    ],
)
def test_events_that_no_match_can_use_are_not_held(steps, pick, fits, held):
    operator = SituationOperator(stage_of(steps, pick=pick))
    operator.push(batch_of(range(len(fits)), fits))
    assert operator.held() == held


def test_shedding_gives_up_the_oldest_attempts():
    operator = SituationOperator(stage_of([Step("a"), Step("b")], within=21_600))
    batch = batch_of(range(1, 1002), [1] * 1000 + [2])
    shed = 0
    for start in range(0, 1000, 50):
        operator.push(batch.slice(start, 50))
        shed += operator.shed(max(0, operator.held() - 100))
    (matches,) = operator.push(batch.slice(1000))
    assert shed == 900
    assert matches.column("a").flatten().to_pylist() == list(range(900, 1000))


def test_shedding_spares_what_rules_attempts_out():
    operator = SituationOperator(stage_of([Step("x", absent=True), Step("a"), Step("b")], within=10))
    operator.push(batch_of([0, 1], [1, 2], ["barred", "open"]))
    assert operator.shed(1) == 1
    assert operator.push(batch_of([2, 3, 3], [2, 4, 4], ["barred", "barred", "open"])) == []


def test_usefulness_prefers_what_an_attempt_waits_for():
    operator = SituationOperator(stage_of([Step("a"), Step("b")]))
    operator.push(batch_of([0], [1], ["open"]))
    scores = operator.usefulness(batch_of([1] * 3, [2, 1, 2], ["open", "other", "idle"]))
    assert (np.diff(scores) < 0).all()


def test_usefulness_puts_first_what_rules_an_attempt_out():
    operator = SituationOperator(stage_of([Step("a"), Step("x", absent=True), Step("b")]))
    operator.push(batch_of([0], [1], ["open"]))
    veto, *serving, idle = operator.usefulness(
        batch_of([1] * 4, [2, 4, 1, 4], ["open", "open", "other", "idle"])
    )
    assert veto > max(serving) and min(serving) > idle
    assert operator.held() == 1


def test_progress_tells_how_far_events_got():
    operator = SituationOperator(stage_of([Step("a"), Step("x", absent=True), Step("b")]))
    operator.push(batch_of(range(4), [1, 1, 2, 4]))
    assert dict(operator.progress()) == {
        "fit a": 2,
        "fit NOT x": 1,
        "fit b": 1,
        "ruled out by NOT": 2,
        "matched": 0,
    }


A, B, C, NOT_B, NOT_C = Step("a"), Step("b"), Step("c"), Step("b", absent=True), Step("c", absent=True)
BUSY = 150_000


@pytest.mark.parametrize(
    ("steps", "options", "matches"),
    [
        ([A, B, C], {}, BUSY),
        ([A, B, C], {"consume": True}, BUSY),
        ([A, B, C], {"consume": True, "pick": Pick.LATEST}, BUSY),
        ([A, B, C], {"consume": True, "pick": Pick.EVERY}, BUSY),
        ([A, B, C], {"consume": True, "form": Form.ALL_OF}, BUSY),
        ([A, B, C], {"form": Form.ALL_OF}, BUSY),
        ([A, NOT_B, C], {"consume": True}, 0),
        ([A, B, NOT_C], {"consume": True}, 0),
        ([A, B, NOT_C], {"form": Form.ALL_OF}, 0),
    ],
)
def test_work_does_not_grow_with_the_attempts_of_a_key(steps, options, matches):
    """Trying each event against each attempt would take ten billion steps, and so never end."""
    operator = SituationOperator(stage_of(steps, within=10 * BUSY, **options))
    results = operator.push(batch_of(range(3 * BUSY), [1] * BUSY + [2] * BUSY + [4] * BUSY))
    assert sum(batch.num_rows for batch in results + operator.advance(40 * BUSY)) == matches


def test_ranges_stop_with_an_error_before_they_explode():
    operator = SituationOperator(stage_of([Step("a", 1, None), B]))
    with pytest.raises(DataError, match="CONSUME"):
        operator.push(batch_of(range(5001), [1] * 5000 + [2]))


def test_every_stops_with_an_error_before_it_explodes():
    operator = SituationOperator(stage_of([Step("a"), Step("b"), Step("c")], pick=Pick.EVERY))
    with pytest.raises(DataError, match=r"more than 100,000 matches.*PARTITION BY"):
        operator.push(batch_of(range(801), [1] * 400 + [2] * 400 + [4]))
