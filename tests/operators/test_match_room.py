"""MATCH_RECOGNIZE gives back the room that a burst took."""

import tracemalloc

import pytest

from gridcep.model import state
from gridcep.model.errors import DataError
from gridcep.operators import match
from gridcep.operators.match import MatchOperator
from gridcep.plan.match import SkipTo
from tests.matcher.builders import V, at, events, f, stage

STEPS = {name: f("=", at(V), value) for value, name in enumerate("AB", 1)}


def new_keys(count, value, time):
    return events([value] * count, times=[time] * count, keys=[f"{time}-{key}" for key in range(count)])


def test_a_snapshot_frees_the_room_of_a_past_burst_and_keeps_the_open_attempts():
    operator = MatchOperator(stage("A B", STEPS, within=10))
    burst, calm = new_keys(30_000, 1, time=0), new_keys(3, 1, time=20)
    tracemalloc.start()
    try:
        operator.push(burst)
        operator.push(calm)
        before, _ = tracemalloc.get_traced_memory()
        saved = state.encode(operator.snapshot())
        after, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert after < before / 20
    assert state.encode(operator.snapshot()) == saved
    results = operator.push(events([2, 2], times=[21, 30], keys=["20-1", "20-2"]))
    assert [row["key"] for batch in results for row in batch.to_pylist()] == ["20-1"]


def test_a_pattern_that_has_failed_still_gives_its_snapshot(monkeypatch):
    monkeypatch.setattr(match, "_SPARE_ROWS", 0)
    operator = MatchOperator(stage("A B", STEPS, skip=SkipTo.FIRST, skip_variables=("A",)))
    with pytest.raises(DataError, match="first row of the match"):
        operator.push(events([1, 2]))
    (key,) = [row for rows in operator.snapshot()["tables"]["keys"] for row in rows.to_pylist()]
    assert (key["settled"], len(key["values"]["0"])) == (0, 2)
    assert operator.held() == 2
