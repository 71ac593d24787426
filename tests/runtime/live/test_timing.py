"""The clock moves only where a test says that time passes, so each part is known exactly."""

import json
import select
import socket
import threading

import pytest

from gridcep.connectors.live.contract import Delivery, Messages, PolledSource
from gridcep.model.time import MILLISECOND
from gridcep.runtime.live.store import Store
from tests.runtime.live.rig import at, route
from tests.services import wait_until

URGENT = """CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts;
CREATE STREAM Urgent AS SELECT v FROM S WHERE v > 0 QOS latency <= 200 ms;
CREATE STREAM Page AS SELECT measured FROM Violations;"""

sink_may_go_on = threading.Event()


def slow_sink(results):
    assert sink_may_go_on.wait(60)


class Broker(PolledSource):
    """Gives one message at a poll."""

    def __init__(self, *waiting):
        self.waiting, self.polled, self.acknowledged = list(waiting), 0, 0
        self.on_poll = lambda: None

    def open(self, position):
        pass

    def poll(self):
        self.on_poll()
        taken, self.waiting = self.waiting[:1], self.waiting[1:]
        self.polled += len(taken)
        messages = [Messages([json.dumps({"ts": at(self.polled), "v": v}).encode()]) for v in taken]
        return Delivery(messages, caught_up={"": not self.waiting}, more=bool(self.waiting))

    def acknowledge(self):
        self.acknowledged = self.polled


@pytest.fixture
def fed(make_rig):
    def make(broker, **settings):
        rig = make_rig(
            URGENT, inputs=[route("S", "mqtt://127.0.0.1/s")], opener=lambda *_: broker, **settings
        )
        rig.server.step()
        return rig

    return make


def wait(rig, milliseconds):
    rig.now += milliseconds * MILLISECOND


def urgent(rig):
    return rig.status()["engine"]["streams"]["Urgent"]


def test_latency_runs_from_the_input_to_the_sink_and_its_parts_add_up(fed, monkeypatch):
    sink_may_go_on.clear()
    rig, sync = fed(broker := Broker(), outputs=[route("Urgent", f"python:{__name__}:slow_sink")]), Store.sync
    advance, work = rig.server.checkpointer.advance, rig.server.pipeline.work
    with monkeypatch.context() as patch:
        patch.setattr(rig.server.checkpointer, "advance", lambda: (wait(rig, 80), advance()))
        rig.server.step()
    broker.waiting.append(1)
    wait(rig, 30)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "sync", lambda store: (wait(rig, 7), sync(store)))
        patch.setattr(rig.server.pipeline, "work", lambda: (wait(rig, 20), work()))
        rig.server.step()
    assert urgent(rig)["latency_ms"]["max"] == 0
    wait(rig, 100)
    sink_may_go_on.set()
    wait_until(lambda: urgent(rig)["overdue"])
    status, parts = urgent(rig), {"input": 30, "checkpoint": 80, "engine": 20, "journal": 7, "output": 100}
    assert (status["latency_ms"]["max"], status["last_violation_ms"]) == (237, parts)
    assert {name: part["max"] for name, part in status["latency_parts_ms"].items()} == parts
    assert status["bound_kept"] is False and rig.results("Page") == [(237,)]


def test_a_message_that_comes_during_long_work_counts_from_about_then(fed):
    ours, theirs = socket.socketpair()
    broker, coming = Broker(), [[], [0], [0], [1], [0]]

    def poll():
        values = ours.recv(99) if select.select([ours], [], [], 0)[0] else b""
        payloads = [json.dumps({"ts": at(second), "v": v}).encode() for second, v in enumerate(values)]
        return Delivery([Messages(payloads)] if values else [], caught_up={"": True})

    with ours, theirs:
        broker.fileno, broker.poll = ours.fileno, poll
        rig = fed(broker)
        for values in coming:
            theirs.send(bytes(values))
            wait(rig, 30)
            rig.server.pipeline.engine.node.before_step(None)
        rig.server.step()
        assert urgent(rig)["latency_parts_ms"]["input"]["max"] == urgent(rig)["latency_ms"]["max"] == 60


def test_a_post_counts_from_when_it_came(make_rig):
    rig = make_rig(URGENT)
    posted = rig.server.post("S", [json.dumps({"ts": at(0), "v": 1}).encode()])
    wait(rig, 150)
    rig.do(posted)
    assert (urgent(rig)["latency_ms"]["max"], urgent(rig)["bound_kept"]) == (150, True)


def test_a_backlog_is_reported_and_counts_as_waiting(fed):
    rig = fed(broker := Broker())
    broker.waiting += [0] * 5 + [1]
    for _ in range(3):
        wait(rig, 100)
        status = rig.status()
    assert status["inputs"][0]["backlog_seconds"] == 0.3
    assert status["engine"]["streams"]["Urgent"]["bound_kept"] is None
    while rig.server.step():
        pass
    assert rig.status()["inputs"][0]["backlog_seconds"] == 0
    assert urgent(rig)["last_violation_ms"]["input"] == pytest.approx(300, abs=0.01)


def test_the_bound_is_not_called_kept_for_messages_that_waited_for_the_start(fed):
    rig = fed(Broker(1, 1))
    rig.server.step()
    assert rig.status()["inputs"][0]["untimed"] == 2
    assert (urgent(rig)["overdue"], urgent(rig)["bound_kept"]) == (0, None)


def test_small_steps_share_a_sync_and_nothing_leaves_before_it(fed, monkeypatch):
    rig, sync, syncs = fed(broker := Broker()), Store.sync, []
    broker.waiting += [0, 0, 0, 1, *[0] * 30]

    def note(store):
        syncs.append((broker.polled, broker.acknowledged, len(rig.results("Urgent"))))
        assert rig.server.feed.newest("Urgent") == syncs[-1][-1]
        sync(store)

    monkeypatch.setattr(Store, "sync", note)
    broker.on_poll = lambda: wait(rig, 1) if broker.waiting else rig.server.stop()
    rig.server.run()
    # For the result, then for the age of the oldest message, then for the stop.
    assert syncs[:3] == [(4, 0, 0), (30, 4, 1), (34, 30, 1)] and broker.acknowledged == 34
