"""Contexts, lookups, throttles and alarms against their references, under any cuts and restores."""

import random
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call
from gridcep.model import state
from gridcep.model.events import PORT, SEQ, TIME
from gridcep.model.expr import Column, Literal, Named
from gridcep.model.types import BIGINT, BOOLEAN, TEXT, TIMESTAMP
from gridcep.operators import alarm as alarm_module
from gridcep.operators import latest_alarms, row_store
from gridcep.operators import lookup as lookup_module
from gridcep.operators.alarm import AlarmOperator
from gridcep.operators.context import ContextAggregateOperator, ContextOperator, ThrottleOperator
from gridcep.operators.lookup import LookupOperator
from gridcep.plan.alarm import CLEARED_AT, RAISED_AT, Alarm, Quorum, Trigger
from gridcep.plan.basic import Source
from gridcep.plan.context import CLOSES, END, NUMBER, START, Context, ContextAggregate, Throttle
from gridcep.plan.lookup import Lookup
from tests.harness import drive
from tests.reference import rules as reference

SEEDS = range(120)
V = Column(BIGINT, "v")
INSTANCE = ("key", START, NUMBER)


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """So that short inputs are compacted, and answered in pieces."""
    monkeypatch.setattr(row_store, "_SLACK_ROWS", 0)
    monkeypatch.setattr(lookup_module, "_PAIRS_AT_ONCE", 3)


def source(name, **columns):
    return Source(name=name, columns=tuple(pa.field(*column) for column in columns.items()))


def random_events(chance, **choices):
    moments = sorted(chance.randrange(40) for _ in range(chance.randrange(45)))
    choices = {"key": ["a", "b", None], **choices}
    return [
        {"t": time, "n": n, **{name: chance.choice(values) for name, values in choices.items()}}
        for n, time in enumerate(moments)
    ]


def ordered(stage, *ports):
    rows = [
        {TIME: event["t"], SEQ: event["n"], PORT: port, **event}
        for port, events in enumerate(ports)
        for event in events
    ]
    rows.sort(key=lambda row: (row[TIME], row[PORT], row[SEQ]))
    return pa.RecordBatch.from_pylist(rows, schema=stage.input_schema)


def micros(moment):
    return None if moment is None else round(moment.timestamp() * 1e6)


def context_stage(**options):
    events = source("e", key=TEXT, n=BIGINT, **{CLOSES: BOOLEAN})
    return Context(inputs=(events,), keys=("key",), carried=("n",), **options)


def random_context(chance):
    """The stage, the rows that it gives, and the instances that it should find."""
    options = {"duration": chance.choice([None, 3, 10]), "overlapping": chance.random() < 0.5}
    events = random_events(chance, closes=[False, False, True])
    stage = context_stage(**options)
    batch = ordered(stage, [{**event, CLOSES: event["closes"]} for event in events])
    rows = drive(lambda: ContextOperator(stage), batch, seed=chance.random(), until=42)
    rows = [{**row, "t": row[TIME], "opener": row["n"], "n": row[SEQ]} for row in rows]
    return stage, rows, reference.instances(events, **options, now=42)


@pytest.mark.parametrize("seed", SEEDS)
def test_events_meet_the_instances_that_cover_them(seed):
    chance = random.Random(seed)
    context, rows, instances = random_context(chance)
    events = random_events(chance)
    inputs = (source("c", key=TEXT, opener=BIGINT, **instance_columns()), source("s", key=TEXT))
    stage = Lookup(inputs=inputs, key=INSTANCE, on=("key",), kept=(), found=("opener", END), withdraws=CLOSES)
    found = drive(lambda: LookupOperator(stage), ordered(stage, rows, events), seed=seed)
    assert Counter((row[SEQ], row["opener"], micros(row[END])) for row in found) == Counter(
        (event["n"], each["opener"]["n"], context.duration and each["start"] + context.duration)
        for event in events
        for each in instances
        if reference.inside(each, event)
    )


def instance_columns():
    return {START: TIMESTAMP, NUMBER: BIGINT, END: TIMESTAMP, CLOSES: BOOLEAN}


@pytest.mark.parametrize("seed", SEEDS)
def test_each_group_of_an_instance_is_aggregated_when_it_closes(seed):
    chance = random.Random(seed)
    context, rows, instances = random_context(chance)
    openings = {row["opener"]: row for row in rows if not row[CLOSES]}
    events = random_events(chance, v=[1, 2, 5], kind=["x", "y"])
    scoped, expected = [], {}
    for event in events:
        for each in (each for each in instances if reference.inside(each, event)):
            opening = openings[each["opener"]["n"]]
            scoped.append(event | {name: opening[name] for name in (START, NUMBER, END)})
            end = each["end"] or (context.duration and each["start"] + context.duration)
            group = (event["key"], each["start"], opening[NUMBER], event["kind"], end - 1 if end else 42)
            expected.setdefault(group, [event["n"], 0])[1] += event["v"]
    stage = ContextAggregate(
        inputs=(context, source("s", key=TEXT, kind=TEXT, v=BIGINT)),
        instance=INSTANCE,
        keys=("kind",),
        aggregates=(Named("total", aggregate("sum", [V])),),
    )
    batch = ordered(stage, [row for row in rows if row[CLOSES]], scoped)
    found = drive(lambda: ContextAggregateOperator(stage), batch, seed=seed, until=42)
    assert len(found) == len(expected)
    assert {
        (row["key"], micros(row[START]), row[NUMBER], row["kind"], row[TIME]): [row[SEQ], row["total"]]
        for row in found
    } == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lookup_sees_the_rows_of_the_events_time(seed):
    chance = random.Random(seed)
    rows = random_events(chance, id=[1, 2, 3, 4, 5], limit=[1, 3, None])
    events = random_events(chance, v=[0, 2, 4])
    outer, conditional, counted = (chance.random() < 0.5 for _ in range(3))
    stage = Lookup(
        inputs=(source("table", id=BIGINT, key=TEXT, limit=BIGINT), source("s", key=TEXT, v=BIGINT)),
        key=("id",),
        on=("key",),
        kept=("v",),
        found=("id", "limit"),
        where=call("<", [V, Column(BIGINT, "limit")]) if conditional else None,
        aggregates=(Named("id", aggregate("sum", [Column(BIGINT, "id")])),) if counted else (),
        outer=outer,
    )
    expected = Counter()
    for event in events:
        ids = [
            row["id"]
            for row in reference.rows_as_of(rows, event["t"])
            if row["key"] is not None and row["key"] == event["key"]
            if not conditional or event["v"] < (row["limit"] or 0)
        ]
        answers = [sum(ids)] if counted and ids else ids
        expected.update((event["n"], event["v"], answer) for answer in answers or [None] * outer)
    found = drive(lambda: LookupOperator(stage), ordered(stage, rows, events), seed=seed)
    assert Counter((row[SEQ], row["v"], row["id"]) for row in found) == expected


def throttle_stage(keys=("key",)):
    return Throttle(inputs=(source("s", key=TEXT),), keys=keys, pause=5)


@pytest.mark.parametrize("seed", range(40))
def test_a_throttle_passes_one_event_for_each_pause(seed):
    events = random_events(random.Random(seed), **({"key": ["a"]} if seed % 2 else {}))
    stage = throttle_stage(() if seed % 2 else ("key",))
    found = drive(lambda: ThrottleOperator(stage), ordered(stage, events), seed=seed)
    assert [row[SEQ] for row in found] == [event["n"] for event in reference.throttled(events, 5)]


def alarm_stage(raising=(Quorum.LATEST, 5), clearing=(Quorum.LATEST, 0)):
    return Alarm(
        inputs=(source("s", key=TEXT, member=BIGINT, v=BIGINT),),
        keys=("key",),
        member=None if raising[0] is clearing[0] is Quorum.LATEST else "member",
        raising=Trigger(call("<", [V, Literal(BIGINT, 3)]), *raising),
        clearing=Trigger(call(">", [V, Literal(BIGINT, 3)]), *clearing),
        carried=("key", "v"),
        measures=(Named("events", aggregate("count", [])), Named("least", aggregate("min", [V]))),
    )


@pytest.mark.parametrize("seed", range(250))
def test_an_alarm_changes_as_the_reference_does(seed):
    chance = random.Random(seed)
    events = random_events(chance, member=[1, 2], v=[1, 2, 3, 4, 5, 6, None])
    sides = [(chance.choice(list(Quorum)), chance.choice([0, 0, 2, 5])) for _ in range(2)]
    conditions = (lambda event: event["v"] in (1, 2), lambda event: event["v"] in (4, 5, 6))
    quorums = {Quorum.LATEST: None, Quorum.ANY: any, Quorum.EVERY: all}
    plain = [(test, quorums[quorum], hold) for test, (quorum, hold) in zip(conditions, sides, strict=True)]
    expected = Counter()
    for key in ("a", "b", None):
        own = [event for event in events if event["key"] == key]
        for change, time, began, episode in reference.alarm_changes(own, *plain, now=42):
            if change == "raised":
                raised_at = time
            least = min((event["v"] for event in episode if event["v"]), default=None)
            cleared_at = time if change == "cleared" else None
            expected[key, time, began["n"], began["v"], raised_at, cleared_at, len(episode), least] += 1
    stage = alarm_stage(*sides)
    found = drive(lambda: AlarmOperator(stage), ordered(stage, events), seed=seed, until=42)
    assert expected == Counter(
        (
            *(row[name] for name in ("key", TIME, SEQ, "v")),
            *(micros(row[name]) for name in (RAISED_AT, CLEARED_AT)),
            *(row[name] for name in ("events", "least")),
        )
        for row in found
    )


def crowd(stage, time=0, **values):
    return ordered(stage, [{"t": time, "n": n, "key": f"k{n}", CLOSES: False, **values} for n in range(1000)])


@pytest.mark.parametrize(
    ("make", "stage"), [(ThrottleOperator, throttle_stage()), (ContextOperator, context_stage(duration=5))]
)
def test_expired_instances_leave_no_state(make, stage):
    operator = make(stage)
    empty = len(state.encode(operator.snapshot()))
    operator.push(crowd(stage))
    assert (operator.held(), operator.deadline()) == (1000, 5)
    operator.advance(5)
    assert (operator.held(), operator.deadline(), len(operator._keys)) == (0, None, 0)
    assert len(state.encode(operator.snapshot())) <= empty


def test_an_alarm_lists_what_is_raised_and_forgets_what_has_cleared():
    stage = alarm_stage((Quorum.ANY, 5), (Quorum.EVERY, 0))
    operator = AlarmOperator(stage)
    operator.push(crowd(stage, member=1, v=1))
    assert (operator.deadline(), operator.raised().num_rows) == (5, 0)
    operator.advance(6)
    raised = operator.raised().to_pylist()
    assert {(row["key"], micros(row["raised_at"])) for row in raised} == {(f"k{n}", 5) for n in range(1000)}
    operator.push(crowd(stage, time=7, member=1, v=6))
    assert (operator.held(), operator.raised().num_rows) == (0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_status_lists_the_latest_alarms_however_many_come_and_go(seed, monkeypatch):
    monkeypatch.setattr(latest_alarms, "_KEPT", 6)
    monkeypatch.setattr(alarm_module, "_LISTED", 3)
    chance, stage = random.Random(seed), alarm_stage((Quorum.LATEST, 0), (Quorum.LATEST, 0))
    operator = AlarmOperator(stage)
    for time in range(80):
        events = crowd(stage, time=time, member=1, v=chance.choice([1, 6, 6][: 2 + time // 40]))
        operator.push(events.take(chance.sample(range(30), chance.choice([1, 2, 12]))))
        if chance.random() < 0.1:
            saved, operator = state.encode(operator.snapshot()), AlarmOperator(stage)
            operator.restore(state.decode(saved))
        if chance.random() < 0.5:
            raised = {row["key"]: micros(row["raised_at"]) for row in operator.raised().to_pylist()}
            status = operator.status()
            assert status["raised"] == len(raised)
            assert [each["time"] for each in status["latest_raised"]] == sorted(raised.values())[::-1][:3]
            assert all(raised[each["key"]["key"]] == each["time"] for each in status["latest_raised"])


def test_shedding_spares_raised_alarms():
    stage = alarm_stage()
    operator = AlarmOperator(stage)
    operator.push(crowd(stage, v=1))
    assert operator.shed(900) == 900
    (raised,) = operator.advance(5)
    assert raised.column("key").to_pylist() == [f"k{n}" for n in range(900, 1000)]
    assert (operator.shed(10), operator.held()) == (0, 100)


def test_a_shed_instance_is_closed_for_those_downstream():
    stage = replace(context_stage(), duration=None)
    operator = ContextOperator(stage)
    operator.push(crowd(stage, time=3))
    assert operator.shed(2) == 2
    restored = ContextOperator(stage)
    restored.restore(state.decode(state.encode(operator.snapshot())))
    assert restored.deadline() is not None
    (closings,) = restored.advance(4)
    assert closings.select(["key", CLOSES, TIME]).to_pydict() == {
        "key": ["k0", "k1"],
        CLOSES: [True, True],
        TIME: [3, 3],
    }
