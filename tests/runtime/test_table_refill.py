"""A new rule that reads a table is given its rows again. The old rules must not notice."""

from dataclasses import replace

import pytest

from gridcep.model.state import decode, encode
from gridcep.model.time import FOREVER, SECOND
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.embedded import Runtime
from tests.runtime.cluster.rig import Collected, events_of, plan_of, site

START = 1_767_225_600
FIRST = """CREATE STREAM Use (ts TIMESTAMP, meter TEXT) TIME ts;
CREATE TABLE Price (since TIMESTAMP, meter TEXT, cents BIGINT) KEY meter VALID FROM since;
CREATE TABLE Owner (meter TEXT, name TEXT);
CREATE STREAM Billed AS SELECT cents FROM Use JOIN Price USING (meter);
CREATE STREAM Owned AS SELECT name FROM Use JOIN Owner USING (meter);"""
SECOND_RULES = (
    f"{FIRST} CREATE STREAM Added AS SELECT cents + 1 AS more FROM Use LEFT JOIN Price USING (meter) %s;"
)


def give(engine, stream, second, **row):
    row = {"since" if stream == "Price" else "ts": START + second, "meter": "m"} | row
    engine.push(stream, events_of(engine.plan, stream, [row], second))
    engine.advance(stream, (START + second + 5) * SECOND)


def begin(engine):
    engine.push("Owner", events_of(engine.plan, "Owner", [{"meter": "m", "name": "Ann"}]))
    engine.advance("Owner", FOREVER)
    give(engine, "Price", 0, cents=10)
    give(engine, "Use", 1)
    engine.run()


def end(engine):
    give(engine, "Price", 10, cents=20)
    give(engine, "Use", 11)
    engine.run()


EXPECTED = {
    ("Billed", "{'cents': 10}"): 1,
    ("Billed", "{'cents': 20}"): 1,
    ("Owned", "{'name': 'Ann'}"): 2,
    ("Added", "{'more': 21}"): 1,
}


@pytest.mark.parametrize("qos", ["", "QOS memory <= 100 EVENTS"])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_the_old_rules_go_on_getting_the_new_rows_of_a_table(on_cluster, qos):
    results, plan = Collected(), plan_of(FIRST)
    engine = ClusterEngine(plan, results.deliver, *site()) if on_cluster else Runtime(plan, results.deliver)
    begin(engine)
    engine.replan(plan_of(SECOND_RULES % qos))
    end(engine)
    assert results == EXPECTED


def bounded(sql, limit):
    return plan_of(
        sql.replace("Price USING (meter);", f"Price USING (meter) QOS memory <= {limit} EVENTS;", 1)
    )


@pytest.mark.parametrize("on_cluster", [False, True])
def test_readers_are_added_while_an_old_one_has_yet_to_get_some_rows(on_cluster):
    def engine_for(plan):
        return ClusterEngine(plan, results.deliver, *site()) if on_cluster else Runtime(plan, results.deliver)

    results, seconds = Collected(), range(10, 3010, 10)
    third = SECOND_RULES % ""
    third += "CREATE STREAM Doubled AS SELECT 2 * cents AS c FROM Use JOIN Price USING (meter);"
    engine = engine_for(bounded(FIRST, 60))
    begin(engine)
    for second in seconds:
        give(engine, "Price", second, cents=second + 1, meter=f"m{second}")
    assert engine.replan(bounded(SECOND_RULES % "", 60)).added == ("Added",)
    saved, engine = encode(engine.snapshot()), engine_for(engine.plan)
    engine.restore(decode(saved))
    assert engine.replan(bounded(third, 60)).added == ("Doubled",)
    assert engine.replan(bounded(third, 6000)).reset == ()
    for second in seconds:
        give(engine, "Use", second + 1, meter=f"m{second}")
    engine.run()
    for query, column, value in (("Billed", "cents", 1), ("Added", "more", 2)):
        assert all(results[query, repr({column: second + value})] == 1 for second in seconds)
    assert all(results["Doubled", repr({"c": 2 * second + 2})] == 1 for second in seconds)


@pytest.mark.parametrize("cut", range(1, 12, 2))
def test_a_checkpoint_in_the_midst_of_a_refill_neither_loses_rows_nor_repeats_them(cut):
    def runtime(sql):
        return Runtime(plan_of(sql), results.deliver, adjust=lambda limits: replace(limits, queue=2))

    results, names = Collected(), [f"n{number}" for number in range(9)]
    engine = runtime(FIRST)
    engine.push("Owner", events_of(engine.plan, "Owner", [{"meter": name, "name": name} for name in names]))
    engine.advance("Owner", FOREVER)
    added = f"{FIRST} CREATE STREAM Named AS SELECT name FROM Use LEFT JOIN Owner USING (meter);"
    for steps in (cut, 3):
        for _ in range(steps):
            engine.node.admit()
            engine.node.step()
        saved, engine = encode(engine.snapshot()), runtime(added)
        engine.restore(decode(saved))
    for second, name in enumerate(names):
        give(engine, "Use", 10 * second, meter=name)
    engine.run()
    assert results == {(query, repr({"name": name})): 1 for query in ("Owned", "Named") for name in names}
    lookups = [
        unit for unit in engine.node.units.values() if len(unit.in_channels) == 2 and unit.counts.emitted
    ]
    assert [unit.counts.received for unit in lookups] == [2 * len(names)] * 2
