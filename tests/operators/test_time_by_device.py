"""With time by device, any interleaving of devices gives the results of one sorted stream."""

import random
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call
from gridcep.model import state
from gridcep.model.events import PORT, SEQ, TIME
from gridcep.model.expr import Column, Literal, Named
from gridcep.model.time import BEGINNING, DAY, FOREVER, HOUR, Period, to_micros
from gridcep.model.types import BIGINT, BOOLEAN, TEXT
from gridcep.operators import row_store
from gridcep.operators.build import build_operator
from gridcep.plan.alarm import Alarm, Quorum, Trigger
from gridcep.plan.context import CLOSES, END, NUMBER, START, Context, ContextAggregate, Throttle
from gridcep.plan.lookup import Lookup
from gridcep.plan.window import Counted, Hopping, Session, Whole, Window
from tests.harness import drive
from tests.operators.by_device import DeviceRig, rows_of
from tests.operators.test_rule_operators import instance_columns, source

KEYS = ("meter", "phase")
INSTANCE = (*KEYS, START, NUMBER)
EVENTS = source("e", meter=TEXT, phase=BIGINT, part=BIGINT, v=BIGINT, **{CLOSES: BOOLEAN})
V = Column(BIGINT, "v")
ANY_ORDER = (
    *(Named(name, aggregate(name, [V])) for name in ("sum", "max", "median")),
    Named("kinds", aggregate("count", [V], True)),
)
IN_ORDER = (*ANY_ORDER, *(Named(name, aggregate(name, [V])) for name in ("first", "array_agg")))
OFFSETS = {"a": 0, "b": 7, "c": -1000, None: 1000}
UNTIL = 1042


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(row_store, "_SLACK_ROWS", 0)


def event(time, meter="a", seq=0, **more):
    return {TIME: time, SEQ: seq, PORT: 0, "meter": meter, "phase": 1, "v": 3, CLOSES: False, **more}


def random_events(chance, scale=1, origin=0):
    choices = {"phase": [1, 1, 2], "part": [1, 2], "v": [0, 1, 2, 3], CLOSES: [False, False, True]}
    rows = [
        event(origin + scale * (OFFSETS[meter] + chance.randrange(40)), meter, seq)
        | {name: chance.choice(values) for name, values in choices.items()}
        for seq, meter in enumerate(chance.choices(list(OFFSETS), k=chance.randint(1, 60)))
    ]
    return merged(rows)


def merged(*ports):
    rows = [row | {PORT: port} for port, each in enumerate(ports) for row in each]
    return sorted(rows, key=lambda row: (row[TIME], row[PORT], row[SEQ]))


def as_batch(stage, rows):
    return pa.RecordBatch.from_pylist(rows, stage.input_schema)


def classic(stage, rows, until=UNTIL):
    return drive(lambda: build_operator(stage), as_batch(stage, rows), until=until)


def by_key(rows):
    """Results of one key that tie in TIME and SEQ must keep their order."""
    return sorted(rows, key=lambda row: (row[TIME], row[SEQ], str(row["meter"]), row["phase"]))


def check(stage, rows, chance, until=UNTIL, **options):
    expected = classic(stage, rows, until)
    assert by_key(DeviceRig(stage, "meter").run(rows, chance, until, **options)) == by_key(expected)
    return expected


def window(shape, aggregates=ANY_ORDER, timezone="UTC"):
    return Window(inputs=(EVENTS,), shape=shape, keys=KEYS, aggregates=aggregates, timezone=timezone)


def random_shape(chance, kind):
    size = chance.randint(1, 9)
    slide = chance.choice([size, chance.randint(1, 9)])
    return [Hopping(Period(size), Period(slide), 2), Whole(), Session(size), Counted(size, slide)][kind]


def random_alarm(chance):
    member = chance.choice([None, "part"])
    raising, clearing = (
        Trigger(
            call(sign, [V, Literal(BIGINT, 1)]),
            chance.choice(list(Quorum)) if member else Quorum.LATEST,
            chance.choice([0, 2, 6]),
        )
        for sign in (">", "<=")
    )
    options = {"member": member, "raising": raising, "clearing": clearing, "measures": IN_ORDER}
    return Alarm(inputs=(EVENTS,), keys=KEYS, carried=(*KEYS, "v"), **options)


def random_context(chance):
    options = {"duration": chance.choice([None, 3, 10]), "overlapping": chance.random() < 0.5}
    return Context(inputs=(EVENTS,), keys=KEYS, carried=("part",), **options)


STAGES = [
    *(lambda chance, kind=kind: window(random_shape(chance, kind), IN_ORDER) for kind in range(4)),
    random_alarm,
    random_context,
    lambda chance: Throttle(inputs=(EVENTS,), keys=KEYS, pause=chance.randint(1, 9)),
]


@pytest.mark.parametrize("seed", range(105))
def test_devices_may_be_interleaved_in_any_way(seed):
    chance = random.Random(seed)
    check(STAGES[seed % len(STAGES)](chance), random_events(chance), chance)


@pytest.mark.parametrize("seed", range(42))
def test_state_goes_from_one_time_to_time_by_device_and_back(seed):
    chance = random.Random(seed)
    stage, rows = STAGES[seed % len(STAGES)](chance), random_events(chance, origin=1)
    rows = merged([row | {TIME: row[TIME] % 50} for row in rows])
    first, second, third = ([row for row in rows if row[TIME] // 17 == part] for part in range(3))
    operator = build_operator(stage)
    rig = DeviceRig(stage, "meter")
    rig.results += rows_of(operator.push(as_batch(stage, first))) if first else []
    rig.start(operator.snapshot())
    for meter in OFFSETS:
        if own := [row for row in second if row["meter"] == meter]:
            rig.push(own)
    rig.advance(dict.fromkeys(OFFSETS, 34))

    restored = build_operator(stage)
    restored.restore(state.decode(state.encode(rig.operator.snapshot())))
    last = restored.push(as_batch(stage, third)) if third else []
    last += restored.advance(52) + restored.finish()
    assert by_key(rig.results + rows_of(last)) == by_key(classic(stage, rows, 52))


@pytest.mark.parametrize("seed", range(20))
def test_events_meet_their_contexts_and_are_aggregated_by_device(seed):
    chance = random.Random(seed)
    instances = classic(random_context(chance), random_events(chance))
    sides = (
        source("c", meter=TEXT, phase=BIGINT, **instance_columns()),
        source("s", meter=TEXT, phase=BIGINT, v=BIGINT),
    )
    options = {"kept": (*KEYS, "v"), "found": (START, NUMBER, END), "withdraws": CLOSES}
    lookup = Lookup(inputs=sides, key=INSTANCE, on=KEYS, **options)
    inside = check(lookup, merged(instances, random_events(chance)), chance)
    stage = ContextAggregate(inputs=sides, instance=INSTANCE, keys=(), aggregates=IN_ORDER)
    check(stage, merged([row for row in instances if row[CLOSES]], inside), chance)


@pytest.mark.parametrize("seed", range(20))
def test_windows_with_fixed_ends_take_rows_in_any_order(seed):
    chance = random.Random(seed)
    check(window(random_shape(chance, seed % 5 // 4)), random_events(chance), chance, shuffled=True)


@pytest.mark.parametrize(("size", "slide"), [(1, 1), (3, 1), (5, 7)])
def test_calendar_windows_take_rows_in_any_order(size, slide):
    chance, origin = random.Random(size), to_micros(datetime(2026, 3, 25))
    stage = window(Hopping(Period(days=size), Period(days=slide)), timezone="Europe/Paris")
    rows = random_events(chance, 7 * HOUR, origin)
    found = check(stage, rows, chance, origin + 400 * DAY, shuffled=True)
    bounds = [(to_micros(row["window_start"]), to_micros(row["window_end"])) for row in found]
    times = [row[TIME] for row in chance.sample(rows, len(rows))]
    assert build_operator(stage).first_due(np.array(times)).tolist() == [
        min((end for start, end in bounds if start <= time < end), default=FOREVER) for time in times
    ]


@pytest.mark.parametrize("seed", range(20))
def test_with_one_time_a_window_takes_stragglers_until_they_are_due(seed):
    chance = random.Random(seed)
    stage = window(random_shape(chance, seed % 5 // 4))
    operator, taken, found = build_operator(stage), [], []
    assert operator.takes_stragglers
    for row in sorted(random_events(chance), key=lambda row: row[TIME] + chance.randrange(8)):
        if operator.first_due(np.array([row[TIME]]))[0] > operator.now:
            taken.append(row | {SEQ: len(taken)})
            found += operator.push(as_batch(stage, taken[-1:]))
    assert by_key(rows_of(found + operator.finish())) == by_key(classic(stage, merged(taken)))


def test_no_stragglers_where_order_matters():
    stages = [window(Session(3)), window(Counted(2, 2)), window(Whole(), IN_ORDER)]
    assert not any(build_operator(stage).takes_stragglers for stage in stages)


def test_a_push_closes_a_counted_window_but_no_hopping_one():
    rows = [event(1), event(500, "b"), event(100, seq=1)]
    counted, hopping = (
        DeviceRig(window(s), "meter") for s in (Counted(2, 2), Hopping(Period(10), Period(10)))
    )
    assert [row[TIME] for row in counted.push(rows)] == [100]
    assert hopping.push(rows) == []
    assert (hopping.outlook("a"), hopping.outlook("b")) == ((10, 10, 9), (510, 510, 509))


def test_a_pause_expires_but_is_never_due():
    rig = DeviceRig(Throttle(inputs=(EVENTS,), keys=KEYS, pause=5), "meter")
    rig.push([event(1)])
    assert rig.outlook("a") == (FOREVER, 6, FOREVER)
    rig.advance({"a": 6})
    assert not rig.operator.held() and not rig.owners.have_state(rig.devices("a")).any()


@pytest.mark.parametrize("now", [BEGINNING, 10**6])
def test_an_instance_that_is_shed_closes_at_the_time_of_its_own_key(now):
    rig = DeviceRig(Context(inputs=(EVENTS,), keys=KEYS), "meter")
    rig.push([event(900, "b"), event(1), event(4)])
    rig.start(rig.operator.snapshot())
    rig.operator.now = now
    assert rig.operator.shed(2) == 2
    assert [(row["meter"], row[TIME]) for row in rig.advance({})] == [("b", 900), ("a", 4)]
