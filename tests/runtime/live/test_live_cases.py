"""Faults that users of other engines have reported on live streams."""

import json

import pytest

from gridcep.connectors.live.contract import Delivery, Messages, PolledSource
from gridcep.model.time import SECOND
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.live.rig import at, route
from tests.services import wait_until

STREAM = "CREATE STREAM S (ts TIMESTAMP, meter TEXT, v BIGINT) TIME ts;"
WINDOWS = "FROM TABLE(TUMBLE(TABLE S, DESCRIPTOR(ts), INTERVAL '10' SECOND))"
PER_WINDOW = (
    STREAM + f"CREATE STREAM W AS SELECT window_start, %s AS n {WINDOWS} GROUP BY window_start, window_end"
)
COPY = STREAM + "CREATE STREAM Copy AS SELECT meter, v FROM S"


class TwoPartitions(PolledSource):
    def __init__(self):
        self.unread = {"0": [], "1": []}
        self.stalled = set()

    def open(self, position):
        pass

    def poll(self):
        readable = [name for name, payloads in self.unread.items() if payloads and name not in self.stalled]
        messages = [Messages(self.unread[name], name) for name in readable]
        self.unread.update({name: [] for name in readable})
        return Delivery(messages, caught_up={name: not payloads for name, payloads in self.unread.items()})

    def add(self, partition, second):
        self.unread[partition].append(json.dumps({"ts": at(second)}).encode())


@pytest.fixture
def partitioned(make_rig):
    source = TwoPartitions()
    fed = {"inputs": [route("S", "-")], "opener": lambda *_: source}
    return source, make_rig(PER_WINDOW % "count(*)", timing=Timing(idle=5 * SECOND), **fed)


def test_a_quiet_stream(make_rig):
    rig = make_rig(PER_WINDOW % "sum(v)")
    rig.live("S", 1, v=2)
    rig.live("S", 4, v=3)
    rig.go_to(10)
    assert rig.results("W") == []
    rig.go_to(60)
    assert rig.results("W") == [(0, 5)]


def test_an_empty_partition(partitioned):
    source, rig = partitioned
    for second in (1, 2, 11):
        rig.go_to(second)
        source.add("0", second)
    rig.go_to(17)
    assert rig.results("W") == [(0, 2)]


def test_a_slow_partition_is_not_idle(partitioned):
    source, rig = partitioned
    source.stalled = {"1"}
    for partition, second in [("0", 1), ("0", 2), ("1", 3), ("0", 11)]:
        rig.go_to(second)
        source.add(partition, second)
    rig.go_to(19)
    assert rig.results("W") == []
    source.stalled = set()
    rig.go_to(26)
    assert rig.results("W")[0] == (0, 3)
    assert rig.set_aside == []


def test_one_fast_clock(make_rig):
    sql = (PER_WINDOW % "count(*)").replace("SELECT window_start", "SELECT meter") + ", meter"
    rig = make_rig(sql, timing=Timing(max_skew=60 * SECOND))
    rig.live("S", 100, meter="m1")
    rig.send("S", {"ts": at(86_500), "meter": "m2"})
    rig.live("S", 101, meter="m1")
    rig.live("S", 102, meter="m1")
    rig.go_to(115)
    assert rig.results("W") == [("m1", 3)]
    [reject] = rig.set_aside
    assert "86,400 s ahead of the server's clock" in reject["cause"] and "m2" in reject["text"]


def test_a_bad_message(make_rig):
    rig = make_rig(COPY)
    rig.send("S", {"ts": at(0), "v": 1}, b'{"ts": ', {"ts": at(0), "v": 2})
    assert rig.results("Copy") == [(None, 1), (None, 2)]
    [reject] = rig.set_aside
    assert (reject["kind"], reject["text"]) == ("rejected", '{"ts": ') and "JSON" in reject["cause"]


def test_a_sink_that_is_down_at_the_start(make_rig, mosquitto):
    mosquitto.collect("alerts", client_id="operator")
    mosquitto.stop()
    rig = make_rig(COPY, outputs=[route("Copy", mosquitto.url("alerts"))])
    for v in (1, 2, 3):
        rig.send("S", {"ts": at(0), "v": v})
    wait_until(lambda: rig.server.health == "degraded")
    rig.crash()
    rig.start()
    mosquitto.start()
    received = mosquitto.collect("alerts", client_id="operator")
    wait_until(lambda: len(received) >= 3 and rig.server.health == "ok")
    alerts = [json.loads(message.payload) for message in received]
    assert [alert["v"] for alert in alerts] == [1, 2, 3]
    assert len({alert["_id"] for alert in alerts}) == 3


ABC = "".join(f"CREATE STREAM {name} (ts TIMESTAMP, k TEXT) TIME ts;\n" for name in "ABC")
R1 = "CREATE STREAM R1 AS SELECT a.ts AS first, b.ts AS then_b FROM SEQUENCE (A a, B b) WITHIN %d SECONDS;\n"
R2 = "CREATE STREAM R2 AS SELECT detection_time() AS ts FROM SEQUENCE (A a, NOT C c) WITHIN 30 SECONDS;\n"
R3 = "CREATE STREAM R3 AS SELECT ts FROM B;\n"


@pytest.mark.parametrize("how", ["stop", "crash", "while running"])
@pytest.mark.parametrize("edit_r1", [False, True])
def test_changing_rules_keeps_state(make_rig, caplog, how, edit_r1):
    rig = make_rig(ABC + R1 % 60 + R2)
    rig.live("A", 0)
    changed = R1 % (61 if edit_r1 else 60) + R2 + R3
    if how == "while running":
        rig.put(changed)
        rig.crash()
        rig.start()
    else:
        getattr(rig, how)()
        rig.start(ABC + changed)
    rig.live("B", 10)
    rig.go_to(40)
    rig.crash()
    rig.start()
    assert rig.results("R1") == ([] if edit_r1 else [(0, 10)])
    assert (rig.results("R2"), rig.results("R3")) == ([(30,)], [(10,)])
    assert ("state is reset: R1." in caplog.text) == edit_r1
