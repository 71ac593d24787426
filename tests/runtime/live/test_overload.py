"""A server with more to do than it has time for. The engine's clock ticks each time that it is read."""

import itertools
import json
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pytest

from gridcep.connectors.live.contract import Delivery, Messages, PolledSource
from gridcep.model.time import MILLISECOND
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import read_whole
from gridcep.runtime.live import backpressure
from gridcep.runtime.live.plans import time_slice
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.memory_input import MemoryInput
from tests.runtime.live.rig import Rig, at, route

STREAMS = """
CREATE STREAM Fire (ts TIMESTAMP, v BIGINT) TIME ts PRIORITY 1;
CREATE STREAM Reading (ts TIMESTAMP, v BIGINT) TIME ts PRIORITY 8;
"""
URGENT = "CREATE STREAM Urgent AS SELECT v FROM Fire QOS latency <= 160 ms AND priority = 1;\n"
ROUTINE = "CREATE STREAM Routine AS SELECT v + 0 AS v FROM Reading QOS priority = 8 AND memory <= 20 EVENTS"
PAIRS = "CREATE STREAM Pair AS SELECT r.v FROM SEQUENCE (Reading r, Fire f) WITHIN 1 HOUR;\n"
POLL = 200


def slow_engine(plan, deliver, tick_ms=3):
    return Runtime(plan, deliver, itertools.count(0, tick_ms * MILLISECOND).__next__)


class Broker(PolledSource):
    def __init__(self):
        self.payloads = []

    def publish(self, values, second=0):
        self.payloads += [json.dumps({"ts": at(second + v / 1000), "v": v}).encode() for v in values]

    def open(self, position):
        self.position = position

    @property
    def unread(self):
        return len(self.payloads) - self.position.get("read", 0)

    def poll(self):
        start = self.position.get("read", 0)
        if not (self.connected and self.unread):
            return Delivery(caught_up={"": self.connected})
        taken = self.payloads[start : start + POLL]
        return Delivery([Messages(taken)], {"read": start + len(taken)}, {"": False}, more=True)


@pytest.fixture
def start(make_rig):
    def start(queries, **settings):
        brokers = {"Fire": Broker(), "Reading": Broker()}
        inputs = [route(name, name) for name in brokers]
        rig = make_rig(STREAMS + queries, inputs=inputs, opener=lambda url, *_: brokers[url.path], **settings)
        return rig, *brokers.values()

    return start


def drain(rig):
    while rig.server.step():
        pass


def test_an_urgent_event_overtakes_a_flood_of_which_nothing_is_lost(start, monkeypatch):
    monkeypatch.setattr(backpressure, "MOST_QUEUED", 2 * POLL)
    rig, fires, readings = start(URGENT + ROUTINE, engine=slow_engine)
    readings.publish(range(1000))
    for _ in range(6):
        rig.server.step()
    fires.publish([7])
    rig.server.step()
    assert rig.results("Urgent") == [(7,)]
    assert len(rig.results("Routine")) < POLL and readings.unread >= POLL
    drain(rig)
    assert rig.results("Routine") == [(v,) for v in range(1000)]


SHARED = """
CREATE STREAM Mixed (ts TIMESTAMP, v BIGINT) TIME ts PRIORITY CASE WHEN v % 1000 = 999 THEN 1 ELSE 8 END;
CREATE STREAM Urgent AS SELECT v FROM Mixed WHERE v % 1000 = 999 QOS latency <= 320 ms;
CREATE STREAM Routine AS SELECT v + 0 AS v FROM Mixed QOS memory <= 20 EVENTS;"""


def test_an_urgent_event_overtakes_the_routine_ones_on_its_own_input(make_rig, monkeypatch):
    monkeypatch.setattr(backpressure, "MOST_QUEUED", POLL)
    broker = Broker()
    engine = partial(slow_engine, tick_ms=1)
    rig = make_rig(SHARED, inputs=[route("Mixed", "m")], opener=lambda *_: broker, engine=engine)
    broker.publish(range(1000))
    for _ in range(1000 // POLL + 1):
        rig.server.step()
    assert rig.results("Urgent") == [(999,)] and len(rig.results("Routine")) < POLL
    drain(rig)
    assert sorted(rig.results("Routine")) == [(v,) for v in range(1000)]


def test_routine_events_that_may_be_overtaken_no_more_do_not_hold_urgent_ones_up():
    def impatient(limits):
        return replace(limits, starvation_bound=0)

    plan = Rules("app.sql", SHARED).compile()
    runtime, source = Runtime(plan, lambda *_: None, lambda: 0, impatient), plan.source("Mixed")
    events = MemoryInput(pa.table({"ts": [at(0), at(1)], "v": [0, 999]}))
    (batch,) = read_whole(events, source, None)
    runtime.push("Mixed", batch.slice(0, 1))
    runtime.push("Mixed", batch.slice(1))
    unit = runtime.node.units[source.id]
    assert (unit.in_channels[0].queue.head().priority, unit.urgency()[0]) == (8, 1)


def test_under_overload_a_slice_ends_as_soon_as_it_has_an_urgent_result(start):
    rig, fires, readings = start(URGENT + ROUTINE, engine=partial(slow_engine, tick_ms=1))
    readings.publish(range(POLL))
    for _ in range(3):
        rig.server.step()
    done = len(rig.results("Routine"))
    fires.publish([7])
    rig.server.step()
    assert (rig.results("Urgent"), len(rig.results("Routine"))) == ([(7,)], done)
    rig.server.step()
    assert len(rig.results("Routine")) > done


def test_priority_alone_lets_an_urgent_event_in_while_routine_work_is_left(start):
    queries = "CREATE STREAM Urgent AS SELECT v FROM Fire;" + ROUTINE
    rig, fires, readings = start(queries, engine=partial(slow_engine, tick_ms=20))
    readings.publish(range(POLL))
    rig.server.step()
    fires.publish([7])
    rig.server.step()
    assert rig.results("Urgent") == [(7,)]
    assert len(rig.results("Routine")) < POLL


@pytest.mark.parametrize(
    ("priority", "wanted", "is_sliced"),
    [("", "", False), ("PRIORITY 8", "", False), ("PRIORITY v", "", True), ("", "QOS priority = 2", True)],
)
def test_the_engine_works_in_slices_only_if_priorities_differ(priority, wanted, is_sliced):
    sql = f"""CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts {priority};
        CREATE STREAM Unread (ts TIMESTAMP) TIME ts PRIORITY 1;
        CREATE STREAM A AS SELECT v FROM S WHERE v > 1;
        CREATE STREAM B AS SELECT v + 1 AS w FROM S {wanted};"""
    assert (time_slice(Rules("app.sql", sql).compile()) is not None) == is_sliced


@pytest.mark.parametrize("steps_after_checkpoint", [0, 3])
def test_work_that_a_checkpoint_left_is_done_once_after_a_crash(start, steps_after_checkpoint):
    rig, _, readings = start(URGENT + ROUTINE, engine=slow_engine)
    readings.publish(range(POLL))
    rig.server.step()
    rig.server.checkpoint()
    for _ in range(steps_after_checkpoint):
        rig.server.step()
    assert 0 < len(rig.results("Routine")) < POLL
    rig.crash()
    drain(rig.start())
    assert rig.results("Routine") == [(v,) for v in range(POLL)]


def test_a_query_that_may_shed_does_so_and_counts_it(start):
    rig, _, readings = start(URGENT + ROUTINE + " ON OVERLOAD SHED", engine=slow_engine)
    readings.publish(range(1000))
    drain(rig)
    shed = rig.status()["engine"]["shed"]
    assert shed > 0 and shed + len(rig.results("Routine")) == 1000


def test_a_count_that_shedding_has_lowered_is_marked(start):
    counts = """CREATE STREAM N AS SELECT count(*) AS n
    FROM TABLE(TUMBLE(TABLE Reading, DESCRIPTOR(ts), INTERVAL '1' SECOND)) GROUP BY window_start, window_end
    QOS memory <= 20 EVENTS ON OVERLOAD SHED"""
    rig, _, readings = start(URGENT + counts, engine=slow_engine)
    readings.publish(range(1000))
    drain(rig)
    for second in (5, 9):
        readings.publish([0], second)
        drain(rig)
    shed = rig.status()["engine"]["shed"]
    assert rig.results("N") == [(1000 - shed, True), (1, False)]


def test_a_server_that_keeps_up_sheds_nothing(start):
    rig, _, readings = start(ROUTINE + " ON OVERLOAD SHED", engine=lambda *given: Runtime(*given, lambda: 0))
    readings.publish(range(1000))
    drain(rig)
    assert len(rig.results("Routine")) == 1000


def test_what_waits_for_an_absent_input_is_bounded_and_other_streams_go_on(start, monkeypatch, caplog):
    monkeypatch.setattr(backpressure, "MOST_HELD_IN_AN_OUTAGE", POLL)
    rig, fires, readings = start("CREATE STREAM Other (ts TIMESTAMP) TIME ts;" + PAIRS)
    fires.connected = False
    rig.go_to(2)
    readings.publish(range(2000))
    rig.go_to(20)
    assert readings.unread >= 1000 and "Until it is back, Reading is not read" in caplog.text
    assert rig.send("Other", {"ts": at(20)}).accepted == 1
    fires.connected = True
    fires.publish([0], second=20)
    rig.go_to(45)
    assert len(rig.results("Pair")) == 2000


def test_a_full_query_holds_up_only_its_own_streams(start, monkeypatch):
    monkeypatch.setattr(backpressure, "MOST_QUEUED", POLL)
    monkeypatch.setattr(backpressure, "MOST_BLOCKED", 0)
    bounded = PAIRS.replace("1 HOUR;", "1 MILLISECOND QOS memory <= 100 EVENTS;")
    rig, fires, readings = start("CREATE STREAM Other (ts TIMESTAMP) TIME ts;" + bounded)
    fires.connected = False
    readings.publish(range(2000))
    rig.go_to(20)
    assert readings.unread >= 1000
    assert rig.send("Other", {"ts": at(20)}).accepted == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_memory_limit_that_cannot_be_kept_can_be_raised_and_nothing_is_lost(tmp_path, restarts):
    stream = "CREATE STREAM R (ts TIMESTAMP, meter TEXT) TIME ts;"
    query = """CREATE STREAM W AS SELECT meter, count(*) AS n
        FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), 10 SECONDS)) GROUP BY meter, window_start
        QOS memory <= %d EVENTS;"""
    rig = Rig(tmp_path, stream + query % 20).start()
    rig.send("R", *({"ts": at(0), "meter": f"m{number}"} for number in range(100)))
    rig.go_to(5)
    if restarts:
        rig.stop()
        rig.start(stream + query % 2000)
    else:
        rig.put(query % 2000)
    rig.go_to(20)
    assert rig.server.health == "ok"
    assert sorted(rig.results("W")) == sorted((f"m{number}", 1) for number in range(100))
    rig.crash()
