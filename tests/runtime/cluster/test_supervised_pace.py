"""With a quality controller, a slice of work may leave routine queries behind, but not what it reads."""

import pytest

from gridcep.model.events import times
from gridcep.quality.agents import is_agent
from gridcep.quality.controller import Controller
from gridcep.quality.models import Setup
from gridcep.runtime.cluster import share
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.sensors import supervised_plan
from tests.runtime.cluster.rig import SPECULATORS, Collected, events_of, plan_of, site, trades

PROGRAM = f"""{SPECULATORS}
CREATE STREAM L (ts TIMESTAMP, who TEXT, sensor TEXT) TIME ts PRIORITY 8;
CREATE STREAM Counted AS SELECT who, count(*) AS n
FROM TABLE(TUMBLE(TABLE L, DESCRIPTOR(ts), INTERVAL '10' SECOND))
GROUP BY who, window_start, window_end QUALITY accuracy < 2 QOS priority = 8;"""
WRITTEN = plan_of(PROGRAM)
PLAN = supervised_plan(WRITTEN, Setup())


def ticking():
    """Each look at it takes a microsecond, so a slice of one holds a single step."""
    return iter(range(10**9)).__next__


def give(engine, step):
    sightings = [{"ts": 1_767_225_600 + 9 * step + n, "who": f"w{n % 5}", "sensor": "s"} for n in range(9)]
    for stream, rows in ("Trade", trades(400)[50 * step :][:50]), ("L", sightings):
        batch = events_of(WRITTEN, stream, rows, 50 * step)
        batch = Controller(PLAN, Setup().tuning).gate(stream, batch, 0)
        engine.push(stream, batch)
        engine.advance(stream, int(times(batch)[-1]) + 1)


class Heard(Collected):
    def supervised(self):
        wanted = {query.name for query in PLAN.queries if query.marked or is_agent(query)}
        return {key: count for key, count in self.items() if key[0] in wanted}


@pytest.mark.parametrize("seed", [None, *range(5)])
def test_each_slice_ends_with_all_supervised_results(seed, monkeypatch):
    monkeypatch.setattr(share, "_LONGEST_SLICE", 1)
    monkeypatch.setattr(share, "_SHORTEST_SLICE", 1)
    wanted, heard = Heard(), Heard()
    reference = Runtime(PLAN, wanted.deliver)
    if seed is None:
        engine = Runtime(PLAN, heard.deliver, ticking())
    else:
        engine = ClusterEngine(PLAN, heard.deliver, *site(seed=seed))
    engine.run()
    left_behind = 0
    for step in range(8):
        give(reference, step)
        reference.run()
        give(engine, step)
        engine.run_for(1)
        assert heard.supervised() == wanted.supervised()
        left_behind += heard != wanted
    engine.run()
    assert left_behind
    assert heard == wanted
    assert any(query == "Counted" for query, _ in heard)
