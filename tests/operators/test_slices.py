"""An operator that works in slices does little in each call, and gives the same results."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from gridcep.formats.frames import conform
from gridcep.model import state
from gridcep.model.events import TIME
from gridcep.operators import match, situation, window
from gridcep.operators.build import build_operator
from gridcep.plan.match import SkipTo
from tests.events import at, plan_of
from tests.harness import drive
from tests.matcher import builders
from tests.matcher.builders import V, f
from tests.matcher.test_random_patterns import Maker, long_attempts, spelled


def in_slices(stage, batch, until, *, restarts=0.0, most=None):
    """Yields the operator and its results after each call, as a live unit makes them."""
    chance, operator, promised = random.Random(0), build_operator(stage), None
    while batch.num_rows or operator.behind or operator.now < until:
        operator.sliced = True
        if operator.behind or not batch.num_rows:
            results = operator.advance(batch.column(TIME)[0].as_py() if batch.num_rows else until)
        else:
            results, taken = operator.push_some(batch.slice(0, most))
            batch = batch.slice(taken)
        rows = [row for result in results for row in result.to_pylist()]
        assert all(promised is None or row[TIME] >= promised for row in rows)
        promised = operator.watermark()
        yield operator, rows
        if chance.random() < restarts:
            saved, operator = state.encode(operator.snapshot()), build_operator(stage)
            operator.restore(state.decode(saved))
    yield operator, [row for result in operator.finish() for row in result.to_pylist()]


def test_random_patterns_give_the_same_in_the_smallest_slices(monkeypatch):
    monkeypatch.setattr(match, "_SLICE", 1)
    for seed in range(40):
        rule, batch = long_attempts(Maker(seed))
        if rule.skip in (SkipTo.PAST_LAST_ROW, SkipTo.NEXT_ROW):
            found = [row for _, rows in in_slices(rule, batch, 1000, restarts=0.05) for row in rows]
            assert spelled(found) == spelled(
                drive(lambda rule=rule: build_operator(rule), batch, until=1000)
            ), seed


def test_attempts_that_cannot_leap_expire_in_slices():
    odd = f("=", f("%", f("+", builders.at(V), builders.at(V, "A")), 2), 1)
    rule = builders.stage("A X*? B", {"B": odd}, within=1000)
    work = [operator.work for operator, _ in in_slices(rule, builders.events(list(range(0, 1600, 2))), 5000)]
    assert work[-1] > 10 * match._SLICE
    assert max(after - before for before, after in pairwise(work)) <= match._SLICE + 2 * 800


@pytest.mark.parametrize(
    "select",
    [
        "SELECT k, count(*) FROM TABLE(TUMBLE(TABLE E, DESCRIPTOR(ts), 5 SECONDS)) GROUP BY k, window_end",
        """SELECT k, count(*) FROM TABLE(SESSION(TABLE E PARTITION BY k, DESCRIPTOR(ts), 5 SECONDS))
           GROUP BY k, window_end""",
        """SELECT * FROM E MATCH_RECOGNIZE (PARTITION BY k MEASURES count(*) AS n PATTERN (A+)
           WITHIN 5 SECONDS DEFINE A AS k >= 0)""",
        "SELECT k FROM SEQUENCE (E a, NOT E b WHERE k < 0) PARTITION BY k WITHIN 5 SECONDS",
    ],
)
@pytest.mark.parametrize("restarts", [0, 0.2])
def test_what_falls_due_together_leaves_in_slices(select, restarts, monkeypatch):
    for module in (match, situation, window):
        monkeypatch.setattr(module, "_SLICE", 10)
    plan = plan_of("CREATE STREAM E (ts TIMESTAMP, k BIGINT) TIME ts; " + select)
    rows = [{"ts": at(second), "k": key} for second in (0, 9) for key in range(100)]
    batch = conform(rows, plan.source("E"), "UTC", None, 0)
    for stage in plan.stages:
        if stage.needs_order:
            break
        (batch,) = build_operator(stage).push(batch)
    until = batch.column(TIME)[-1].as_py() + 10**8
    steps = [rows for _, rows in in_slices(stage, batch, until, restarts=restarts, most=10)]
    expected = drive(lambda: build_operator(stage), batch, until=until)
    assert Counter(repr(row) for rows in steps for row in rows) == Counter(map(repr, expected))
    assert len(expected) == 200 and max(map(len, steps)) <= 10
