"""A join with a table can show more columns at any time, since it can be given the table's rows again."""

import pytest

from gridcep.formats.frames import conform
from gridcep.model.time import FOREVER, to_micros
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.embedded import Runtime
from tests.events import at, plan_of
from tests.runtime.cluster.rig import Collected, site

SQL = """
CREATE STREAM E (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts;
CREATE TABLE T (k TEXT, name TEXT) KEY (k);
CREATE STREAM Joined AS SELECT k, v{} FROM E JOIN T USING (k);
CREATE STREAM High AS SELECT k, state FROM ALARM (Joined) PARTITION BY k RAISE WHEN v > 5;
"""
TOPOLOGY = """
nodes: {a: {}, b: {}}
links: [{a: a, b: b, latency: 5 ms}]
producers: {E: {nodes: [a, b], key: k}}
"""
ENGINES = {
    "embedded": Runtime,
    "strata": lambda plan, deliver: ClusterEngine(plan, deliver, *site()),
    "topology": lambda plan, deliver: ClusterEngine(plan, deliver, *site(TOPOLOGY)),
}


def give(engine, name, row, watermark):
    engine.push(name, conform([row], engine.plan.source(name), "UTC", print))
    engine.advance(name, watermark)
    engine.run()


def started(kind, results, watermark):
    engine = ENGINES[kind](plan_of(SQL.format("")), results.deliver)
    give(engine, "T", {"k": "a", "name": "Ann"}, FOREVER)
    give(engine, "E", {"ts": at(1), "k": "a", "v": 9}, to_micros(at(watermark)))
    return engine


@pytest.mark.parametrize("kind", ENGINES)
def test_the_readers_of_a_join_keep_their_state_when_it_shows_more(kind):
    engine = started(kind, results := Collected(), watermark=2)
    results.clear()
    assert engine.replan(plan_of(SQL.format(", name"))).kept == ("Joined", "High")
    give(engine, "E", {"ts": at(3), "k": "a", "v": 1}, to_micros(at(4)))
    assert sorted(results) == [
        ("High", "{'k': 'a', 'state': 'cleared'}"),
        ("Joined", "{'k': 'a', 'v': 1, 'name': 'Ann'}"),
    ]


def test_the_loss_of_an_event_that_waited_in_the_join_is_reported():
    engine = started("embedded", Collected(), watermark=0)
    assert engine.replan(plan_of(SQL.format(", name"))).reset == ("Joined", "High")
