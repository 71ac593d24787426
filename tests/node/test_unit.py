import random
from dataclasses import replace

import pytest

from gridcep.matcher.situation_program import Program
from gridcep.model import state
from gridcep.model.time import FOREVER
from gridcep.operators import lookup
from tests.events import Harnessed, as_multiset, at

STREAMS = """
CREATE STREAM A (ts TIMESTAMP, k TEXT, n BIGINT) TIME ts;
CREATE STREAM B (ts TIMESTAMP, k TEXT, n BIGINT) TIME ts;
CREATE TABLE T (ts TIMESTAMP, k TEXT, n BIGINT) KEY n VALID FROM ts;
CREATE CONTEXT C PARTITION BY k OPENED BY A WHERE n % 9 = 0 UNTIL B WHERE n % 13 = 0;
"""
PAIRS = "SELECT a.n, b.n AS m FROM SEQUENCE (A a, B b) PARTITION BY k {} PICK EVERY"


def short_queues(sql):
    return Harnessed(sql, adjust=lambda limits: replace(limits, queue=4))


def recovered(engine, sql):
    saved = state.encode(engine.runtime.snapshot())
    successor = short_queues(sql)
    successor.results = engine.results
    successor.runtime.restore(state.decode(saved))
    return successor


def test_the_end_of_an_input_survives_a_snapshot_while_it_is_queued():
    sql = STREAMS + "CREATE STREAM Q AS SELECT count(*) AS c FROM A"
    engine = short_queues(sql)
    engine.push("A", [{"ts": at(n), "k": "x", "n": n} for n in range(3)])
    engine.runtime.advance("A", FOREVER)
    node = engine.runtime.node
    while not node.units[engine.runtime.plan.source("A").id].finished:
        node.complete(node.begin())
    engine = recovered(engine, sql)
    engine.runtime.finish()
    assert engine.results == {"Q": [{"c": 3}]}


@pytest.mark.parametrize(
    "query",
    [
        PAIRS.format("WITHIN 20 SECONDS"),
        PAIRS.format("DURING C"),
        "SELECT a.n, b.n AS m FROM A a FULL JOIN B b ON a.k = b.k WITHIN 9 SECONDS",
        "SELECT a.n, t.n AS m FROM A a LEFT JOIN T t ON a.k = t.k",
    ],
)
def test_events_with_many_results_are_taken_in_small_steps(query, monkeypatch):
    sql = f"{STREAMS} CREATE STREAM Q AS {query}"

    def run(seed, *, recovering):
        chance, engine = random.Random(seed), short_queues(sql) if recovering else Harnessed(sql)
        for stream in {source.name for source in engine.runtime.plan.sources}:
            chance.seed(f"{seed}{stream}")
            seconds = sorted(chance.choices(range(40), k=80))
            rows = [{"ts": at(s), "k": chance.choice("xy"), "n": n % 50} for n, s in enumerate(seconds)]
            engine.push(stream, rows)
            engine.runtime.advance(stream, FOREVER)
        largest = 0
        while work := engine.runtime.node.begin():
            largest = max(largest, sum(batch.num_rows for batch in work.results))
            engine.runtime.node.complete(work)
            if recovering and chance.random() < 0.05:
                engine = recovered(engine, sql)
        engine.runtime.finish()
        return as_multiset(engine.results["Q"]), largest

    whole = [run(seed, recovering=False) for seed in range(2)]
    monkeypatch.setattr(Program, "pause_at", 20)
    monkeypatch.setattr(lookup, "_PAIRS_AT_ONCE", 10)
    monkeypatch.setattr(lookup, "_RESULTS_AT_ONCE", 10)
    for seed, (expected, at_once) in enumerate(whole):
        assert run(seed, recovering=True)[0] == expected
        results, largest = run(seed, recovering=False)
        assert results == expected
        assert largest < at_once / 3


def test_what_one_watermark_releases_is_worked_off_in_steps_that_an_urgent_bound_can_afford():
    sql = f"""{STREAMS} CREATE STREAM Urgent AS SELECT n FROM B QOS priority = 1 AND latency <= 80 ms;
        CREATE STREAM Routine AS SELECT a.n, b.n AS m FROM SEQUENCE (A a, A b) PARTITION BY k WITHIN 1 DAY"""
    rows = [{"ts": at(n // 500), "k": f"k{n % 7}", "n": n} for n in range(2_000)]
    whole, paced = Harnessed(sql), Harnessed(sql, clock=lambda: 0)
    for engine in (whole, paced):
        engine.push("A", rows)
    node, micros_per_event, released = paced.runtime.node, 100, []
    while work := node.begin():
        node.complete(work, micros_per_event * work.released)
        released.append(work.released)
    for engine in (whole, paced):
        engine.runtime.finish()
    assert sum(released) >= 1_500
    assert max(released) * micros_per_event <= 80_000 / 8
    assert paced.results == whole.results != {}


@pytest.mark.parametrize("queue", [2, 3, 1_000])
def test_priorities_do_not_reorder_the_matches_that_one_event_completes(queue):
    sql = """CREATE STREAM A (ts TIMESTAMP, k TEXT, n BIGINT) TIME ts {};
        CREATE STREAM Pair AS SELECT a.n FROM SEQUENCE (A a, A b WHERE k = 'y') WITHIN 1 MINUTE;
        CREATE STREAM First AS SELECT n FROM Pair THROTTLE 1 SECOND"""
    chance = random.Random(queue)
    rows = [{"ts": at(2 * n), "k": chance.choice("xxxy"), "n": n} for n in range(200)]

    def firsts(priority):
        engine = Harnessed(sql.format(priority), adjust=lambda limits: replace(limits, queue=queue))
        engine.push("A", rows)
        engine.runtime.finish()
        return as_multiset(engine.results["First"])

    assert firsts("PRIORITY CASE WHEN n % 3 = 0 THEN 1 ELSE 5 END") == firsts("")
