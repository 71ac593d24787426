"""An event of any age gets the answer that it would have got in a sorted stream."""

import random
from operator import itemgetter

import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call
from gridcep.model import state
from gridcep.model.events import SEQ
from gridcep.model.expr import Column, Named
from gridcep.model.time import BEGINNING
from gridcep.model.types import BIGINT, TEXT
from gridcep.operators import lookup, row_store
from gridcep.operators.lookup import LookupOperator
from gridcep.plan.lookup import Lookup
from tests.harness import drive
from tests.operators.by_device import rows_of
from tests.operators.test_rule_operators import V, ordered, random_events, source


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(row_store, "_SLACK_ROWS", 0)
    monkeypatch.setattr(lookup, "_PAIRS_AT_ONCE", 3)
    monkeypatch.setattr(lookup, "_RESULTS_AT_ONCE", 1)


def stage_of(key=("id",), on=("key",), **options):
    inputs = (source("table", id=BIGINT, key=TEXT, limit=BIGINT), source("s", key=TEXT, v=BIGINT))
    return Lookup(inputs=inputs, key=key, on=on, kept=("v",), found=("id", "limit"), **options)


def reopened(stage, before=None):
    operator = LookupOperator(stage)
    operator.take_any_order()
    if before is not None:
        operator.restore(state.decode(state.encode(before.snapshot())))
        assert operator.held() == before.held()
    return operator


@pytest.mark.parametrize("seed", range(80))
def test_events_in_any_order_get_the_rows_of_their_time(seed):
    chance = random.Random(seed)
    stage = stage_of(
        chance.choice([("id",), ("id",), ("id", "key")]),
        chance.choice([("key",), ("key",), ()]),
        where=chance.choice([None, call("<", [V, Column(BIGINT, "limit")])]),
        aggregates=chance.choice([(), (Named("ids", aggregate("array_agg", [Column(BIGINT, "id")])),)]),
        outer=chance.random() < 0.5,
    )
    rows = random_events(chance, id=[1, 2, 3, 4, 5], limit=[1, 3, None])
    undated = chance.choice([0, 0, 10, 99])
    rows = [row | {"t": BEGINNING} if row["t"] < undated else row for row in rows]
    events = random_events(chance, v=[0, 2, 4])
    expected = drive(lambda: LookupOperator(stage), ordered(stage, rows, events))

    # The first rows may come from a snapshot of an operator that keeps only the current ones.
    old, found = LookupOperator(stage), []
    if first := rows[: max(chance.randrange(2), sum(row["t"] == BEGINNING for row in rows) // 2)]:
        old.push(ordered(stage, first))
    operator = reopened(stage, old)
    delays = {row["t"]: chance.randrange(6) * (row["t"] != BEGINNING) for row in rows}
    waiting = sorted(rows[len(first) :], key=lambda row: row["t"] + delays[row["t"]])
    while waiting or events:
        if count := min(len(waiting), chance.choice([0, 1, 9])):
            assert operator.push(ordered(stage, waiting[:count])) == []
            del waiting[:count]
        ready = [event for event in events if all(event["t"] < row["t"] for row in waiting)]
        if chosen := chance.sample(ready, min(len(ready), chance.choice([0, 1, 9]))):
            batch = ordered(stage, [], chosen)
            found += rows_of(operator.push(batch.take(chance.sample(range(len(chosen)), len(chosen)))))
            events = [event for event in events if event not in chosen]
        if chance.random() < 0.2:
            operator = reopened(stage, operator)
    assert sorted(found, key=itemgetter(SEQ)) == expected
    assert operator.held() == len({itemgetter(*stage.key)(row) for row in rows})


@pytest.mark.parametrize("seed", range(10))
def test_it_goes_on_from_the_current_rows_of_a_sorted_run(seed):
    chance, stage = random.Random(seed), stage_of(outer=True)
    rows = [{"t": 0, "n": -1, "id": 9, "key": "a"}, *random_events(chance, id=[1, 2, 3, 4, 5])]
    events = ordered(stage, [], [{"t": 50, "n": n, "key": key} for n, key in enumerate(["a", "b", None])])
    old = LookupOperator(stage)
    old.push(ordered(stage, rows))
    assert rows_of(reopened(stage, old).push(events)) == rows_of(old.push(events))


def test_a_version_that_is_sent_again_and_again_is_kept_once():
    stage = stage_of()
    operator = reopened(stage)
    for n in range(50):
        operator.push(ordered(stage, [{"t": 5, "n": n, "id": 1, "key": f"k{n}"}]))
    assert sum(rows.num_rows for rows in operator.snapshot()["tables"]["rows"]) == 1
    assert len(operator._buckets) <= 3
    events = [{"t": 5, "n": n, "key": f"k{n}"} for n in range(50)]
    assert [row[SEQ] for row in rows_of(operator.push(ordered(stage, [], events)))] == [49]
