"""A new rule that reads a table is given its rows again. The old rules must not notice."""

import pytest

from gridcep.model.errors import ProgramError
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


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_new_reader_is_refused_while_an_old_one_has_yet_to_get_some_rows(on_cluster):
    def bounded(sql, limit):
        bound = f"Price USING (meter) QOS memory <= {limit} EVENTS;"
        return plan_of(sql.replace("Price USING (meter);", bound, 1))

    results, seconds, plan = Collected(), range(10, 3010, 10), bounded(FIRST, 60)
    engine = ClusterEngine(plan, results.deliver, *site()) if on_cluster else Runtime(plan, results.deliver)
    begin(engine)
    for second in seconds:
        give(engine, "Price", second, cents=second + 1, meter=f"m{second}")
    with pytest.raises(ProgramError, match="wait for room"):
        engine.replan(bounded(SECOND_RULES % "", 60))
    engine.replan(bounded(FIRST, 6000))
    for second in seconds:
        give(engine, "Use", second + 1, meter=f"m{second}")
    assert engine.replan(bounded(SECOND_RULES % "", 6000)).added == ("Added",)
    assert sum(query == "Billed" for query, _ in results) == 1 + len(seconds)
