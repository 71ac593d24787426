import random
from datetime import date, datetime, timedelta

import pyarrow as pa
import pytest

from gridcep.model import state
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Named
from gridcep.model.time import BEGINNING, DAY, FOREVER, HOUR, MINUTE, Period, to_micros
from gridcep.operators.window import WindowOperator
from gridcep.plan.basic import Source
from gridcep.plan.window import Counted, Hopping, Session, Whole, Window
from tests.compute.samples import AGGREGATES, FIELDS, about, as_batch, random_rows, typed
from tests.harness import drive
from tests.reference import aggregates, windows

SOURCE = Source(name="events", columns=FIELDS)
COUNT = [("count", "", False)]


def stage_of(shape, keys=(), chosen=COUNT, timezone="UTC"):
    named = tuple(Named(f"a{i}", typed(*spec)) for i, spec in enumerate(chosen))
    return Window(inputs=(SOURCE,), shape=shape, keys=tuple(keys), aggregates=named, timezone=timezone)


def events(chance, times):
    rows = random_rows(chance, len(times))
    return [row | {"$time": time, "$seq": i} for i, (row, time) in enumerate(zip(rows, times, strict=True))]


def check(chance, shape, rows, reference, timezone="UTC"):
    keys, chosen = chance.sample("nxsbtd", chance.choice([0, 1, 1, 2])), chance.sample(AGGREGATES, 4)
    stage = stage_of(shape, keys, chosen, timezone)
    by_key = {}
    for row in rows:
        by_key.setdefault(tuple(row[key] for key in keys), []).append(row)
    expected = {
        (key, start, end, time, group[0]["$seq"]): [about(aggregates.aggregate(*s, group)) for s in chosen]
        for key, own in by_key.items()
        for start, end, time, group in reference(own)
    }
    batch = as_batch(rows, SOURCE.schema)
    results = drive(lambda: WindowOperator(stage), batch)
    found = {}
    for result in results:
        bounds = (result[name] and to_micros(result[name]) for name in ("window_start", "window_end"))
        identity = (tuple(result[key] for key in keys), *bounds, result["$time"], result["$seq"])
        found[identity] = [result[named.name] for named in stage.aggregates]
    assert len(results) == len(expected)
    assert found == expected
    # To the last bit, and in the same order.
    assert drive(lambda: WindowOperator(stage), batch, seed=chance.random()) == results
    if isinstance(shape, Hopping | Session):
        assert results == sorted(results, key=lambda result: (result["window_end"], result["$seq"]))


@pytest.mark.parametrize("seed", range(160))
def test_windows_agree_with_the_reference(seed):
    chance = random.Random(seed)
    rows = events(chance, sorted(chance.randint(-20, 30) for _ in range(chance.randint(1, 30))))
    size, offset = chance.randint(1, 9), chance.randint(-3, 3)
    slide = chance.choice([size, chance.randint(1, 9)])
    shape, reference = [
        (Hopping(Period(size), Period(slide), offset), lambda own: windows.hopping(own, size, slide, offset)),
        (Session(size), lambda own: windows.sessions(own, size)),
        (Counted(size, slide), lambda own: windows.counted(own, size, slide, rows[-1]["$time"])),
        (Whole(), windows.whole),
    ][seed % 7 % 4]
    check(chance, shape, rows, reference)


def months_later(count):
    return lambda day: date(day.year + (day.month + count - 1) // 12, (day.month + count - 1) % 12 + 1, 1)


CALENDARS = [
    (Period(days=1), Period(days=1), lambda day: True, lambda day: day + timedelta(1)),
    (Period(days=3), Period(days=1), lambda day: True, lambda day: day + timedelta(3)),
    (Period(days=7), Period(days=7), lambda day: day.weekday() == 0, lambda day: day + timedelta(7)),
    (Period(days=5), Period(days=7), lambda day: day.weekday() == 0, lambda day: day + timedelta(5)),
    (Period(months=1), Period(months=1), lambda day: day.day == 1, months_later(1)),
    (Period(months=3), Period(months=1), lambda day: day.day == 1, months_later(3)),
    (Period(months=3), Period(months=3), lambda day: day.day == 1 == day.month % 3, months_later(3)),
]


@pytest.mark.parametrize("calendar", range(len(CALENDARS)))
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Paris", datetime(2026, 3, 29)),
        ("Europe/Paris", datetime(2050, 10, 30)),
        ("America/Sao_Paulo", datetime(2017, 10, 15)),
        ("America/Havana", datetime(2026, 11, 1)),
        ("Australia/Lord_Howe", datetime(2026, 4, 5)),
    ],
)
def test_calendar_windows_agree_with_the_reference(calendar, zone, change):
    chance = random.Random(f"{calendar}{zone}")
    size, slide, begins, ends_on = CALENDARS[calendar]
    steps = [chance.randint(-8, 8) for _ in range(15)] + [chance.randint(-300, 300) for _ in range(15)]
    rows = events(chance, sorted(to_micros(change, zone) + step * 30 * MINUTE for step in steps))
    hours = chance.choice([0, 0, 2, 6])
    shape = Hopping(size, slide, hours * HOUR)
    check(chance, shape, rows, lambda own: windows.by_calendar(own, zone, begins, ends_on, hours), zone)


def test_an_aggregate_over_no_events_gives_one_row_unless_it_is_grouped():
    chosen = [*COUNT, ("sum", "x", False), ("array_agg", "s", True), ("max", "s", False)]
    (result,) = WindowOperator(stage_of(Whole(), chosen=chosen)).finish()
    assert result.select(["a0", "a1", "a2", "a3"]).to_pylist() == [
        {"a0": 0, "a1": None, "a2": None, "a3": None}
    ]
    assert WindowOperator(stage_of(Whole(), ["s"])).finish() == []


def test_a_quiet_stream_closes_its_window_once():
    operator = WindowOperator(stage_of(Hopping(Period(10), Period(10))))
    assert operator.push(as_batch(events(random.Random(0), [1, 4]), SOURCE.schema)) == []
    assert (operator.deadline(), operator.advance(9)) == (10, [])
    assert operator.advance(10)[0].column("a0").to_pylist() == [2]
    assert (operator.deadline(), operator.advance(60), operator.finish()) == (None, [], [])


def test_a_whole_aggregate_waits_for_the_end_whatever_the_watermark():
    operator = WindowOperator(stage_of(Whole()))
    operator.push(as_batch(events(random.Random(0), [1, 4]), SOURCE.schema))
    assert (operator.advance(FOREVER), operator.watermark()) == ([], BEGINNING)
    assert operator.finish()[0].column("a0").to_pylist() == [2]


@pytest.mark.parametrize("shape", [Hopping(Period(4), Period(2)), Session(3), Counted(1, 1)])
def test_closed_windows_leave_nothing_behind(shape):
    chosen = [("count", "s", True), ("array_agg", "x", False), ("max", "s", False)]
    operator = WindowOperator(stage_of(shape, ["n"], chosen))
    empty = len(state.encode(operator.snapshot()))
    rows = [row | {"n": row["$seq"]} for row in events(random.Random(0), [0] * 1000)]
    results = operator.push(as_batch(rows, SOURCE.schema)) + operator.advance(10)
    assert len(set(pa.Table.from_batches(results).column("n").to_pylist())) == 1000
    assert operator.held() == 0
    assert len(state.encode(operator.snapshot())) < empty + 50


def test_a_large_overlap_is_worked_through_in_pieces():
    rows = events(random.Random(0), range(300))
    results = drive(
        lambda: WindowOperator(stage_of(Hopping(Period(1000), Period(1)))), as_batch(rows, SOURCE.schema)
    )
    assert [result["a0"] for result in results] == [*range(1, 300), *[300] * 701, *range(299, 0, -1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Hopping(Period(DAY), Period(1_000)), "86,400,000 windows; the limit is 1,000,000"),
        (lambda: Counted(0, 1), "more than zero"),
        (lambda: Session(2**62), "at most 1,000 years"),
        (lambda: Hopping(Period(months=1), Period(HOUR)), "must slide by days"),
    ],
)
def test_impossible_windows_are_refused(make, message):
    with pytest.raises(ProgramError, match=message):
        make()
