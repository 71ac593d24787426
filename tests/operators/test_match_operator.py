"""Time, cost and the rest of the operator contract for MATCH_RECOGNIZE."""

import random
from dataclasses import replace

import pyarrow as pa
import pytest

import gridcep
from gridcep.compute.aggregates import aggregate
from gridcep.model import state
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import TIME
from gridcep.model.expr import MatchNumber
from gridcep.model.types import BIGINT
from gridcep.operators import match
from gridcep.operators.match import MatchOperator
from gridcep.plan.match import SkipTo
from gridcep.plan.pattern import Alternation, Anchor, Concatenation, Quantified, Variable
from tests.harness import drive
from tests.matcher.builders import TAG, V, at, chain, events, f, stage

STEPS = {name: f("=", at(V), value) for value, name in enumerate("ABC", 1)}
OVERLAPPING = {"A": f(">=", at(V), 0), "B": f("<=", at(V), 2), "C": STEPS["C"]}


def spans(batches):
    return [(row["first"], row["last"], row[TIME]) for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize(
    ("values", "clauses", "expected"),
    [
        ([1, 2, 23], "PATTERN (A B+ C) DEFINE A AS v = 1, B AS v IN (2, 23), C AS v IN (3, 23)", "ABC"),
        ([1, 2, 3], "PATTERN ((B | A)* X) DEFINE X AS FIRST(A.v, 1) = 2", "AAX"),
        ([1, 2, 3], "PATTERN ((A | B) X) DEFINE X AS PREV(CLASSIFIER()) = 'B'", "BX"),
        ([5, 5, 7, 7, 9], "PATTERN (A+ B) DEFINE A AS count(DISTINCT A.v) <= 2", "AAAAB"),
        ([1, 3, 2, 40], "PATTERN (A+? B) DEFINE B AS B.v > avg(A.v) + 3 * stddev(A.v)", "AAAB"),
        ([1, 3, 2, 40], "PATTERN (A+? B) DEFINE B AS B.v > 10 * median(A.v)", "AAAB"),
        ([1, 2, 3], "PATTERN ((A | B)+ X) DEFINE X AS array_agg(CLASSIFIER())[2] = 'B'", "ABX"),
    ],
)
def test_labels_through_sql(values, clauses, expected):
    table = pa.table({"id": range(len(values)), "v": values})
    output = "MEASURES CLASSIFIER() AS c ALL ROWS PER MATCH"
    sql = f"SELECT * FROM t MATCH_RECOGNIZE (ORDER BY id {output} {clauses})"
    rows = gridcep.query(sql, t=table).sort_by("id")
    assert "".join(rows["c"].to_pylist()) == expected
    assert rows["id"].to_pylist() == list(range(len(expected)))


@pytest.mark.parametrize(("time", "count"), [(119, 1), (120, 0)])
def test_the_limit_is_half_open(time, count):
    rule = stage("A X*? B", STEPS, within=120)
    assert len(drive(lambda: MatchOperator(rule), events([1, 2], times=[0, time]))) == count


def test_time_alone_settles_a_greedy_match():
    operator = MatchOperator(stage("A B+", STEPS, within=10))
    assert operator.push(events([1, 2, 2])) == []
    assert operator.deadline() == 10
    assert operator.advance(9) == []
    assert operator.watermark() <= 2
    assert spans(operator.advance(10)) == [(1, 2, 2)]
    assert (operator.watermark(), operator.held()) == (10, 0)


@pytest.mark.parametrize(("pattern", "within"), [("A X*? B", 1000), ("A X*? B", None), ("A B", None)])
def test_an_open_attempt_does_not_hold_the_watermark_back(pattern, within):
    operator = MatchOperator(stage(pattern, STEPS, within=within))
    operator.push(events([1]))
    operator.advance(500)
    assert operator.watermark() == 500


def test_overlapping_matches_do_not_wait_for_older_attempts():
    rule = stage("A X*? B", {"B": f(">", at(V), at(V, "A"))}, skip=SkipTo.NEXT_ROW)
    assert spans(MatchOperator(rule).push(events([9, 1, 2]))) == [(1, 2, 2)]


def test_the_end_of_a_partition_may_come_after_the_limit():
    rule = stage(Concatenation((Variable("A"), Anchor(at_start=False))), STEPS, within=5)
    assert [row[TIME] for row in drive(lambda: MatchOperator(rule), events([1, 1]), until=100)] == [1]


@pytest.mark.parametrize(
    ("pattern", "definitions", "options"),
    [
        ("A+ B+ C", OVERLAPPING, {}),
        ("A+ B+ C", OVERLAPPING, {"within": 500}),
        ("A+ B+ C", OVERLAPPING, {"within": 500, "skip": SkipTo.NEXT_ROW}),
        ("A+ B+ C", OVERLAPPING | {"C": f(">", at(V), f("+", at(V, "A"), 5))}, {"within": 500}),
        ("A X*? C", STEPS, {"within": 500}),
        ("A X*? C", STEPS | {"C": f(">", at(V), f("+", at(V, "A"), 5))}, {"within": 500}),
        (Concatenation((Quantified(chain("A B"), 1, None), Variable("C"))), OVERLAPPING, {"within": 500}),
        (Alternation((chain("A+ C"), Variable("B"))), OVERLAPPING, {}),
        (Concatenation((Quantified(chain("A+"), 1, None), Variable("C"))), OVERLAPPING, {}),
    ],
)
def test_work_per_row_does_not_grow(pattern, definitions, options):
    def work_per_row(count, scale):
        within = options.get("within")
        operator = MatchOperator(
            stage(pattern, definitions, **options | {"within": within and within * scale})
        )
        operator.push(events([1, 2] * (count // 2)))
        operator.finish()
        return operator.work / count

    assert 0 < work_per_row(20_000, 10) <= 1.05 * work_per_row(2_000, 1) < 40


def test_a_later_start_takes_over_when_the_earliest_expire():
    rule = stage("A+ B+ C", OVERLAPPING, {"rows": aggregate("count", [])}, within=100)
    assert [row["rows"] for row in drive(lambda: MatchOperator(rule), events([1] * 5000 + [3]))] == [100]


def test_rows_and_texts_that_no_attempt_can_reach_are_dropped():
    falls = {"B": f("<", at(V), at(V, physical=-1)), "C": f(">", at(V), at(V, physical=-1))}
    operator = MatchOperator(stage("A B+ C", falls, {"tag": at(TAG, "A")}))
    for start in range(0, 20_000, 100):
        numbers = list(range(start, start + 100))
        results = operator.push(events([3, 2, 1, 2] * 25, times=numbers, tags=list(map(str, numbers))))
        assert results[0]["tag"].to_pylist() == list(map(str, numbers[::4]))
        assert operator.held() == 0
    assert len(operator._layout.pool) < 1000


def test_texts_in_open_attempts_outlive_a_sweep():
    rule = stage("A X*? B", {"A": STEPS["A"], "B": f("=", at(f("||", TAG, "!")), at(TAG, "A"))}, within=400)
    rule = replace(rule, skip=SkipTo.NEXT_ROW)
    tags = [f"{index}!" if index % 2 == 0 else str(index - 301) for index in range(3000)]
    results = drive(lambda: MatchOperator(rule), events([1, 0] * 1500, tags=tags), seed=3)
    assert sorted(row[TIME] for row in results) == list(range(301, 3000, 2))


def test_the_snapshot_shrinks_when_attempts_expire():
    operator = MatchOperator(stage("A X*? B", STEPS, within=5))
    empty = len(state.encode(operator.snapshot()))
    operator.push(events([1] * 1000, times=[0] * 1000, keys=list(map(str, range(1000)))))
    assert operator.held() == 1000
    assert len(state.encode(operator.snapshot())) > 10 * empty
    operator.advance(10)
    assert len(state.encode(operator.snapshot())) < empty + 20
    assert (operator.held(), operator.deadline()) == (0, None)


def test_a_snapshot_of_another_version_is_refused():
    rule = stage("A B", STEPS)
    with pytest.raises(DataError, match="another version"):
        MatchOperator(rule).restore(MatchOperator(rule).snapshot() | {"version": 0})


def test_shedding_takes_the_least_progress_then_the_oldest():
    operator = MatchOperator(stage("A B C", STEPS))
    operator.push(events([1, 2, 1, 1], keys=["far", "far", "old", "new"]))
    assert operator.shed(1) == 1
    results = operator.push(events([3, 2, 2, 3, 3], times=[9] * 5, keys=["far", "old", "new", "old", "new"]))
    assert results[0]["key"].to_pylist() == ["far", "new"]


def test_shedding_on_a_busy_key_keeps_the_youngest_attempts():
    operator = MatchOperator(stage("A X*? B", STEPS, skip=SkipTo.NEXT_ROW, within=21_600))
    operator.push(events([1] * 1000))
    assert operator.shed(900) == 900
    assert len(spans(operator.push(events([2], times=[1000])))) == 100


def test_a_match_that_shedding_uncovers_is_kept():
    rule = stage(Alternation((chain("A X* C"), Variable("B"))), STEPS)
    operator = MatchOperator(rule)
    operator.push(events([1, 2, 0]))
    assert operator.shed(1) == 3
    assert operator.watermark() <= 1
    restored = MatchOperator(rule)
    restored.restore(state.decode(state.encode(operator.snapshot())))
    assert spans(restored.advance(restored.deadline())) == [(2, 2, 1)]


def test_remnants_are_shed_last():
    operator = MatchOperator(stage("A B", STEPS, {"n": MatchNumber(BIGINT)}))
    operator.push(events([1, 2, 1], keys=["done", "done", "open"]))
    assert operator.shed(1) == 1
    assert operator.push(events([1, 2], times=[5, 6], keys=["done"] * 2))[0]["n"].to_pylist() == [2]
    assert (operator.shed(5), operator.held()) == (1, 0)


def test_usefulness_ranks_an_awaited_event_over_a_start_over_the_rest():
    operator = MatchOperator(stage("A X*? B", STEPS, within=100))
    operator.push(events([1], keys=["open"]))
    awaited, start, *rest = operator.usefulness(events([2, 1, 2, 0], keys=["open", "new", "idle", "open"]))
    assert 1 >= awaited > start > 0
    assert rest == [0, 0]
    assert operator.held() == 1


def test_progress_says_where_attempts_stopped():
    operator = MatchOperator(stage("A B C", STEPS))
    operator.push(events([1, 2, 1, 1, 2, 2, 0, 3]))
    progress = dict(operator.progress())
    assert [progress[f"events that fit {name}"] for name in "ABC"] == [3, 3, 1]
    assert [progress[f"attempts that reached {name}"] for name in "ABC"] == [3, 2, 0]


def test_too_many_threads(monkeypatch):
    monkeypatch.setattr(match, "MAX_THREADS", 1000)
    pattern = Concatenation((Quantified(Alternation((Variable("A"), Variable("B"))), 0, None), Variable("C")))
    rule = stage(pattern, {"C": f("<", replace(aggregate("sum", [V]), variables=("A",)), 0)})
    with pytest.raises(DataError, match=r"more than 1,000 ways.*WITHIN"):
        MatchOperator(rule).push(events([2**power for power in range(40)]))


def test_too_many_registers():
    with pytest.raises(ProgramError, match="more than 256 values"):
        MatchOperator(stage("A+ B", {"B": f("<", at(V), at(V, "A", logical=10**9))}))


def test_far_offsets_reach_nothing():
    far = {name: at(V, physical=offset) for name, offset in (("back", -(2**40)), ("on", 2**40))}
    rule = stage("A", {"A": f("is_null", far["back"])}, far | {"deep": at(V, logical=2**62)})
    results = drive(lambda: MatchOperator(rule), events([1, 2, 3]), seed=1)
    assert [(row["back"], row["on"], row["deep"]) for row in results] == [(None, None, None)] * 3


def test_many_keys():
    keys = list(map(str, range(5000)))
    batch = events([value for value in (1, 2, 2, 3) for _ in keys], keys=keys * 4)
    assert sorted(
        row["key"] for row in drive(lambda: MatchOperator(stage("A B+ C", STEPS)), batch)
    ) == sorted(keys)


def test_more_lists_of_threads_than_can_be_shared():
    any_row = Alternation((Variable("A"), Variable("B")))
    pattern = Concatenation((chain("X*"), Variable("A"), Quantified(any_row, 14, 14), Variable("C")))
    rule = stage(pattern, STEPS, {"rows": aggregate("count", [])})
    values = [*random.Random(1).choices([1, 2], [1, 9], k=20_000), 1, *[2] * 14, 3]
    assert [row["rows"] for row in drive(lambda: MatchOperator(rule), events(values))] == [len(values)]
