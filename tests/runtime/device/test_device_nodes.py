"""Several nodes in one process. A node is killed by closing its files, with no checkpoint."""

import json
import random
import time
import zlib
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from gridcep.connectors.live.contract import Outage
from gridcep.model.errors import ProgramError
from gridcep.model.events import SEQ, TIME
from gridcep.model.state import encode
from gridcep.model.time import FOREVER, MILLISECOND
from gridcep.node.clocks import WIDTH, Clocks, DeviceTimes
from gridcep.runtime.channels import Data, Receipt, Sender, _Clocks, pack, unpack
from gridcep.runtime.device.packets import LARGEST_PACKET, Wait, pack_waits
from gridcep.runtime.live.watermarks import Timing
from gridcep.state import log
from tests.runtime.device.fleet import STREAMS, TAMPER, TOPOLOGY, Load, at
from tests.services import read_lines, wait_until

QUERIES = ("Low", "Suspected")


def assert_same_as_run(fleet, load, sql=TAMPER):
    fleet.feed(load.last())
    fleet.settle()
    for query in QUERIES:
        assert fleet.results(query) == load.expected(sql, query) != []


def hub_unit(fleet):
    return max(fleet.status("hub")["engine"]["units"].values(), key=lambda unit: unit["peak_memory"])


def test_a_tight_memory_limit_holds_through_crashes_cuts_and_lost_packets(fleet):
    fleet.deploy(limit=60)
    chance, load = random.Random(4), Load(4)
    fleet.loss = 0.1
    for _ in range(25):
        fleet.feed(load.burst(chance.randint(1, 15)))
        fleet.round(chance.randint(0, 4))
        node = chance.choice(sorted(fleet.servers))
        if (luck := chance.random()) < 0.4:
            fleet.kill(node)
            fleet.start(node)
        elif luck < 0.7:
            fleet.servers[node].checkpoint()
        else:
            fleet.cut = set() if fleet.cut else {node}
    fleet.cut, fleet.loss = set(), 0
    assert_same_as_run(fleet, load)
    assert hub_unit(fleet)["peak_memory"] <= hub_unit(fleet)["memory_limit"]


def test_a_torn_checkpoint_and_a_torn_spool_lose_nothing(fleet):
    fleet.deploy()
    load = Load()
    for _ in range(3):
        fleet.feed(load.burst(20))
        fleet.round(5)
        fleet.servers["west"].checkpoint()
    fleet.cut = {"west"}
    fleet.feed(load.burst(20))
    fleet.kill("west")
    max((fleet.folder / "west").glob("checkpoint-*")).write_bytes(b"torn")
    for segment in (fleet.folder / "west").glob("spool/*/*.log"):
        segment.write_bytes(segment.read_bytes()[:-100])
    fleet.start("west")
    fleet.cut = set()
    assert_same_as_run(fleet, load)


def test_a_backlog_far_larger_than_the_receivers_memory_gets_through(fleet):
    fleet.deploy(limit=80)
    load, fleet.cut = Load(), {"east", "west"}
    fleet.feed(load.burst(400))
    assert sum(each["waiting"] for each in fleet.status("east")["channels"]["outgoing"].values()) == 400
    assert all(unit["queued"] == 0 for unit in fleet.status("east")["engine"]["units"].values())
    fleet.cut = set()
    assert_same_as_run(fleet, load)
    assert 0 < hub_unit(fleet)["peak_memory"] <= 80


def test_intake_stops_at_the_limit_and_the_disk_is_freed_afterwards(fleet, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 2_000)
    fleet.deploy(outbox_bytes=30_000)
    load, fleet.cut = Load(), {"east"}
    while fleet.servers["east"].health != "stalled":
        fleet.feed(load.burst(50))
        fleet.round()
    with pytest.raises(Outage):
        fleet.post("east", "Cover", [{"ts": at(10**6)}])
    assert "--outbox-limit" in fleet.status("east")["stalled"]

    def on_disk():
        return sum(path.stat().st_size for path in (fleet.folder / "east").glob("spool/*/*"))

    assert 30_000 <= on_disk() < 40_000
    fleet.cut = set()
    fleet.settle()
    assert_same_as_run(fleet, load)
    for _ in range(2):
        fleet.servers["east"].checkpoint()
    assert on_disk() < 10_000


def test_a_rule_that_cannot_keep_its_memory_says_so(fleet):
    fleet.deploy(limit=16)
    covers = [{"ts": at(second), "meter": "m", "place": "p"} for second in range(40)]
    fleet.feed({"Cover": covers, "Voltage": [{"ts": at(100), "place": "q", "voltage": 230}]})
    fleet.round(200)
    assert "memory limit of 16 events on hub" in fleet.status("hub")["stalled"]


def test_the_urgent_channel_leaves_first(fleet):
    sql = f"""{STREAMS}
    CREATE STREAM Suspected AS SELECT place FROM Voltage WHERE voltage > 207 QOS priority = 9;
    CREATE STREAM Low AS SELECT place, voltage FROM Voltage WHERE voltage < 207 QOS priority = 1;"""
    fleet.deploy(sql, TOPOLOGY.replace("Cover: east, ", ""))
    fleet.settle()
    fleet.carried.clear()
    fleet.post("west", "Voltage", Load().burst(20)["Voltage"])
    channels = [frame.channel for _, _, packet in fleet.carried for frame in unpack(packet)]
    assert ["Low@" in name for name in channels] == [True, False]


def test_urgent_events_overtake_those_that_wait_for_credit(fleet):
    sql = """CREATE STREAM Voltage (ts TIMESTAMP, voltage DOUBLE) TIME ts
    PRIORITY CASE WHEN voltage < 100 THEN 1 ELSE 9 END;
    CREATE STREAM Low AS SELECT voltage FROM Voltage;"""
    fleet.deploy(sql, TOPOLOGY.replace("Cover: east, ", "").replace(", Suspected: control", ""))
    fleet.settle()
    fleet.post("west", "Voltage", [{"ts": at(0), "voltage": 230}] * 40_000)
    fleet.post("west", "Voltage", [{"ts": at(1), "voltage": 50}])
    fleet.settle()
    voltages = [row["voltage"] for row in read_lines(fleet.folder / "Low.jsonl")]
    assert len(voltages) == 40_001 and voltages.index(50) < 35_000


def test_a_loss_on_one_node_makes_results_on_another_uncertain(fleet):
    sql = TAMPER.rstrip().removesuffix(";") + " QOS memory <= 16 EVENTS ON OVERLOAD SHED;"
    fleet.deploy(sql)
    covers = [{"ts": at(second), "meter": f"m{second}", "place": "p"} for second in range(40)]
    fleet.feed({"Cover": covers, "Voltage": [{"ts": at(50), "place": "p", "voltage": 230}]})
    fleet.feed(Load().last())
    fleet.settle()
    results = read_lines(fleet.folder / "Suspected.jsonl")
    assert fleet.status("hub")["engine"]["shed"] > 0
    assert 0 < len(results) < 40 and all(row["uncertain"] for row in results)


@pytest.mark.parametrize("policy", ["", "ON OVERLOAD SHED"])
def test_while_a_rule_waits_for_a_cut_node_the_other_input_stops_or_is_shed(fleet, policy):
    sql = f"""{STREAMS} CREATE STREAM Suspected AS SELECT v.ts FROM SEQUENCE (Cover c, Voltage v)
    PARTITION BY place WITHIN 1 SECOND QOS memory <= 4000 EVENTS {policy};"""
    topology = TOPOLOGY.replace("Low: control, ", "").replace("100000", "10000")
    fleet.deploy(sql, topology, inner_node="west")
    fleet.cut = {"east"}
    readings = [{"ts": at(0), "place": "p", "voltage": 1}] * 40_000
    fleet.post("west", "Voltage", readings)
    if policy:
        fleet.post("west", "Voltage", readings[:1])
    else:
        with pytest.raises(Outage):
            fleet.post("west", "Voltage", readings[:1])
    assert (fleet.status("west")["engine"]["shed"] > 0) == bool(policy)


def test_a_table_travels_to_the_node_that_joins_it(fleet, tmp_path):
    sql = f"""{STREAMS} CREATE TABLE Places (place TEXT PRIMARY KEY, town TEXT);
    CREATE STREAM Low AS SELECT v.ts, p.town FROM Voltage v JOIN Places p ON v.place = p.place;
    CREATE STREAM Suspected AS SELECT meter FROM Cover;"""
    (tmp_path / "places.csv").write_text("place,town\np1,Ayr\np2,Rye\n")
    fleet.deploy(sql, tables={"Places": tmp_path / "places.csv"})
    load = Load()
    fleet.feed(load.burst(30))
    fleet.kill("control")
    fleet.start("control")
    fleet.feed(load.last())
    fleet.settle()
    assert fleet.results("Low") == load.expected(sql, "Low", Places=tmp_path / "places.csv") != []


def test_time_moves_on_a_quiet_node_for_a_rule_that_waits_on_another(fleet):
    """Nothing ever comes on Cover, so only the hub can tell its node how far time has come."""
    sql = f"""{STREAMS} CREATE STREAM Low AS SELECT ts FROM Cover;
    CREATE STREAM Suspected AS SELECT v.ts FROM ANY OF (Cover c, Voltage v) PARTITION BY place;"""
    fleet.deploy(sql, timing=Timing(idle=20 * MILLISECOND))
    fleet.post("west", "Voltage", [{"ts": at(5), "place": "p", "voltage": 1}])
    wait_until(lambda: fleet.round() or fleet.results("Suspected"), 20, step=0.005)
    fleet.round(20)
    fleet.carried.clear()
    for _ in range(20):
        time.sleep(0.005)
        fleet.round()
    assert fleet.carried == []


def test_an_event_of_another_nodes_key_is_rejected(fleet):
    topology = TOPOLOGY.replace("Voltage: west", "Voltage: {nodes: [east, west], key: place}")
    fleet.deploy(topology=topology)
    readings = [{"ts": at(1), "place": place, "voltage": 1} for place in ("east", "west", "other")]
    assert fleet.post("west", "Voltage", readings).counts.status()["rejected"] == 1
    fleet.settle()
    assert [json.loads(line)["place"] for line in fleet.results("Low")] == ["other", "west"]
    (reject,) = read_lines(fleet.folder / "west" / "rejects.jsonl")
    assert reject["cause"] == "the placement reads the events of this place on east"


def test_foreign_and_malformed_packets_are_rejected_and_counted(fleet):
    fleet.deploy()
    load = Load()
    fleet.feed(load.burst(20))
    fleet.settle()
    sent = (packet for origin, to, packet in fleet.carried if (origin, to) == ("east", "hub"))
    good = max(sent, key=len)
    (frame,) = unpack(good)
    other = Sender(frame.channel, frame.epoch)
    other.send(pa.record_batch({TIME: [1], SEQ: [1]}))
    (flow,) = fleet.servers["hub"].region.outgoing
    onward = flow.name
    news = DeviceTimes("place", [pa.array(["p1"])], np.zeros((1, WIDTH), np.int64))
    wrong = [
        Clocks(serial=FOREVER + 1),
        Clocks(disorder=-1),
        Clocks(devices=(replace(news, values=np.zeros((2, WIDTH), np.int64)),)),
        Clocks(devices=(replace(news, values=np.zeros((1, WIDTH))),)),
        Clocks(devices=(replace(news, values=np.full((1, WIDTH), np.iinfo(np.int64).min)),)),
        Clocks(devices=(replace(news, devices=["p1"]),)),
        Clocks(devices=(replace(news, devices=[]),)),
        Clocks(devices=(replace(news, devices=[pa.array([1.5])] * 2),)),
    ]
    states = [encode({"clocks": clocks.to_state()}) for clocks in wrong] + [b"", encode({})]
    marks = [
        *map(_Clocks, states),
        _Clocks(b"not deflated", True),
        _Clocks(zlib.compress(bytes(2**25)), True),
    ]
    bad = [
        *(("east", pack([msgspec.structs.replace(frame, messages=[mark])])) for mark in marks),
        ("east", b""),
        ("east", b"\xff" * 50),
        ("east", good[:-9]),
        ("east", good.replace(frame.channel.encode(), b"\xff" * len(frame.channel))),
        ("east", good.replace(b"\xff\xff\xff\xff", b"\x01\xff\xff\x7f")),
        ("east", good + bytes(LARGEST_PACKET)),
        ("west", good),
        ("east", pack([msgspec.structs.replace(frame, epoch=7)])),
        ("east", pack([msgspec.structs.replace(frame, first=-1)])),
        ("east", pack([Data("unknown", frame.epoch, 0, [])])),
        ("east", pack([other.frame()])),
        ("stranger", pack([Receipt(onward, frame.epoch, 0, 0)])),
        (flow.destination, pack([Receipt(onward, frame.epoch, 0, FOREVER + 1)])),
        ("control", pack_waits([Wait("unknown", frame.epoch, 0, 0)])),
        ("control", pack_waits([])[:-1]),
    ]
    fleet.mail["hub"] += [*bad, ("east", good)]
    fleet.feed(load.burst(20))
    assert_same_as_run(fleet, load)
    assert fleet.status("hub")["channels"]["rejected_packets"] == len(bad)
    assert len(read_lines(fleet.folder / "hub" / "rejects.jsonl")) == len(bad)


@pytest.mark.parametrize("forgetful", ["west", "control"])
def test_a_lost_state_folder_is_noticed_and_can_be_put_back(fleet, forgetful):
    fleet.deploy()
    load = Load()
    fleet.feed(load.burst(20))
    fleet.settle()
    fleet.kill(forgetful)
    fleet.start(forgetful, state="new")
    fleet.round(5)
    assert f"{forgetful} has forgotten" in fleet.status("west")["stalled"]
    fleet.kill(forgetful)
    fleet.start(forgetful)
    fleet.feed(load.burst(20))
    assert_same_as_run(fleet, load)
    assert fleet.status("west")["stalled"] is None


def test_a_state_folder_belongs_to_one_node(fleet):
    fleet.deploy()
    fleet.kill("east")
    with pytest.raises(ProgramError, match="state of another node"):
        fleet.start("west", state="east")
