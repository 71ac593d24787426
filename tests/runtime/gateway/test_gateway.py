"""Devices and a Ray cluster in one placement. The results must be those of the embedded runtime."""

from dataclasses import replace

import pytest

from gridcep.connectors.live.contract import Outage
from gridcep.model.errors import ProgramError
from gridcep.model.time import MILLISECOND, SECOND
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster import share
from gridcep.runtime.cluster.control import read_status
from gridcep.runtime.cluster.live import relay
from gridcep.runtime.device import ray
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.device import test_device_examples as examples
from tests.runtime.device.fleet import STREAMS, TAMPER, TOPOLOGY, Load, at, placed
from tests.runtime.device.test_device_nodes import QUERIES, assert_same_as_run
from tests.runtime.gateway.mixed import GATEWAY
from tests.services import read_lines, wait_until

# A bound on latency makes the server take turns with the workers, and not wait for them.
PACED = TAMPER.rstrip().removesuffix(";") + " QOS latency <= 1 SECOND;"


def matcher(mixed):
    return mixed.engine["units"]["Suspected.situation"]


def test_a_lost_nodes_units_move_with_their_state_and_return_with_it(mixed):
    mixed.deploy()
    load = Load()
    mixed.feed(load.burst(30))
    mixed.settle()
    before = matcher(mixed)
    mixed.ray.kill("hub")
    mixed.round()
    assert (before["worker"], matcher(mixed)["worker"]) == ("hub", "control")
    assert matcher(mixed)["memory"] == before["memory"] > 0
    assert mixed.engine["lost_nodes"] == ["hub"]
    mixed.feed(load.burst(30))
    mixed.settle()
    mixed.ray.revive("hub")
    assert_same_as_run(mixed, load)
    assert matcher(mixed)["worker"] == "hub"


def test_a_device_is_held_back_while_the_unit_on_ray_is_full(mixed, monkeypatch):
    monkeypatch.setattr(ray, "_LARGEST_WINDOW", 256)
    mixed.deploy(limit=80)
    load, mixed.cut = Load(), {"east"}
    mixed.feed(load.burst(600))
    mixed.round(100)
    incoming = mixed.status(GATEWAY)["channels"]["incoming"].values()
    assert (
        256
        <= sum(each["events"] for each in incoming if each["from"] == "west") - len(mixed.results("Low"))
        <= 336
    )
    assert sum(each["waiting"] for each in mixed.status("west")["channels"]["outgoing"].values()) > 400
    assert mixed.servers[GATEWAY].health == "ok"
    mixed.cut = set()
    assert_same_as_run(mixed, load)
    assert 0 < matcher(mixed)["peak_memory"] <= 80


def test_a_device_is_held_back_while_a_worker_is_behind(mixed, monkeypatch):
    monkeypatch.setattr(ray, "_LARGEST_WINDOW", 256)
    monkeypatch.setattr(relay, "_MOST_QUEUED", 300)
    monkeypatch.setattr("gridcep.runtime.cluster.live.engine._LONGEST_WAIT_SECONDS", 0)
    mixed.deploy(PACED)
    mixed.settle()
    load = Load()
    with monkeypatch.context() as slow:
        slow.setattr(share.Share, "work", lambda share: True)
        mixed.feed(load.burst(1_500))
        mixed.round(200)
        assert 300 <= matcher(mixed)["queued"] <= 300 + 2 * 256
    assert_same_as_run(mixed, load, PACED)


def test_input_stops_while_the_output_for_a_cut_device_is_at_its_limit(mixed, monkeypatch):
    monkeypatch.setattr(ray, "_LARGEST_WINDOW", 256)
    mixed.on_ray = ["hub", "east"]
    plan = Rules("", TAMPER).compile()
    deployment = placed(plan, TOPOLOGY)
    units = tuple(replace(unit, node="hub") if unit.inputs else unit for unit in deployment.units)
    mixed.run(TAMPER, replace(deployment, units=units), outbox_bytes=150_000)
    load, mixed.cut = Load(), {"control"}
    while mixed.servers[GATEWAY].health != "stalled":
        mixed.feed(load.burst(100))
        mixed.round(5)
    with pytest.raises(Outage):
        mixed.post("east", "Cover", [{"ts": at(10**6)}])
    rest = load.burst(400)
    mixed.post("west", "Voltage", rest["Voltage"])
    mixed.round(60)
    assert sum(each["waiting"] for each in mixed.status("west")["channels"]["outgoing"].values()) > 0
    mixed.cut = set()
    mixed.settle()
    mixed.post("east", "Cover", rest["Cover"])
    assert_same_as_run(mixed, load)


def test_a_rule_on_ray_that_cannot_keep_its_memory_says_so(mixed):
    """Its results go to a device and come back, which is no reason to wait."""
    deployment = placed(Rules("", TAMPER).compile(), TOPOLOGY, "hub", limit=16)
    last = deployment.units[-1]
    mixed.run(TAMPER, replace(deployment, units=(*deployment.units[:-1], replace(last, node="east"))))
    covers = [{"ts": at(second), "meter": "m", "place": "p"} for second in range(40)]
    mixed.feed({"Cover": covers, "Voltage": [{"ts": at(100), "place": "q", "voltage": 230}]})
    mixed.round(20)
    assert "memory limit of 16 events on hub" in mixed.status(GATEWAY)["stalled"]


@pytest.mark.parametrize("on_ray", [["hub"], ["control"]])
def test_a_loss_on_one_side_makes_results_on_the_other_uncertain(mixed, on_ray):
    mixed.on_ray = on_ray
    mixed.deploy(TAMPER.rstrip().removesuffix(";") + " QOS memory <= 16 EVENTS ON OVERLOAD SHED;")
    covers = [{"ts": at(second), "meter": f"m{second}", "place": "p"} for second in range(40)]
    mixed.feed({"Cover": covers, "Voltage": [{"ts": at(50), "place": "p", "voltage": 230}]})
    mixed.feed(Load().last())
    mixed.settle()
    results = read_lines(mixed.folder / "Suspected.jsonl")
    assert 0 < len(results) < 40 and all(row["uncertain"] for row in results)


@pytest.mark.parametrize("on_ray", [["hub"], ["east"], ["east", "hub"]])
def test_time_moves_on_a_quiet_stream_for_a_rule_that_waits_on_the_other_side(mixed, on_ray):
    sql = f"""{STREAMS} CREATE STREAM Low AS SELECT ts FROM Cover;
    CREATE STREAM Suspected AS SELECT v.ts FROM ANY OF (Cover c, Voltage v) PARTITION BY place;"""
    mixed.on_ray = on_ray
    mixed.deploy(sql, timing=Timing(idle=20 * MILLISECOND))
    mixed.post("west", "Voltage", [{"ts": at(5), "place": "p", "voltage": 1}])
    wait_until(lambda: mixed.round() or mixed.results("Suspected"), 20, step=0.005)
    assert len(mixed.results("Suspected")) == 1


@pytest.mark.parametrize("on_ray", [["control", "east"], ["west", "east"]])
def test_a_table_reaches_its_join_and_outlives_a_worker_and_the_driver(mixed, tmp_path, on_ray):
    sql = f"""{STREAMS} CREATE TABLE Places (place TEXT PRIMARY KEY, town TEXT);
    CREATE STREAM Low AS SELECT v.ts, p.town FROM Voltage v JOIN Places p ON v.place = p.place;
    CREATE STREAM Suspected AS SELECT meter FROM Cover;"""
    (table := tmp_path / "places.csv").write_text("place,town\np1,Ayr\np2,Rye\n")
    mixed.on_ray = on_ray
    mixed.deploy(sql, inner_node="west", tables={"Places": table})
    load = Load()
    mixed.feed(load.burst(30))
    mixed.round(5)
    mixed.ray.kill(on_ray[0])
    mixed.feed(load.burst(30))
    mixed.kill(GATEWAY)
    mixed.start(GATEWAY)
    mixed.feed(load.last())
    mixed.settle()
    assert mixed.results("Low") == load.expected(sql, "Low", Places=table) != []


def test_a_stream_may_have_producers_on_both_sides(mixed):
    mixed.on_ray = ["east", "hub", "control"]
    producers = "Voltage: {nodes: [east, west, hub], key: place, assign: {p0: west, p1: west, p2: hub}}"
    mixed.deploy(topology=TOPOLOGY.replace("Voltage: west", producers))
    load = Load()
    for events in (load.burst(60), load.last()):
        mixed.post("east", "Cover", events["Cover"])
        for node, places in (("west", ("p0", "p1")), ("hub", ("p2", "p3", "p4", "p5"))):
            mixed.post(node, "Voltage", [each for each in events["Voltage"] if each["place"] in places])
    assert mixed.post("hub", "Voltage", [{"ts": at(9_999), "place": "p0"}]).counts.rejected == 1
    mixed.settle()
    for query in QUERIES:
        assert mixed.results(query) == load.expected(TAMPER, query) != []


def test_the_results_for_two_consumers_on_ray_are_written_once(mixed):
    both = "{Low: [control, hub], Suspected: [control, hub]}"
    mixed.deploy(topology=TOPOLOGY.replace("{Low: control, Suspected: control}", both))
    load = Load()
    mixed.feed(load.burst(30))
    assert_same_as_run(mixed, load)


def test_a_rule_on_a_device_reads_the_violations_seen_on_ray(mixed):
    sql = f"""{STREAMS} CREATE STREAM Low AS SELECT place FROM Voltage QOS latency <= 1 SECOND;
    CREATE STREAM Suspected AS SELECT query FROM Violations;"""
    mixed.on_ray, delay = ["control"], []
    mixed.clock = lambda: wall_clock() + sum(delay)
    mixed.deploy(sql, TOPOLOGY.replace("Cover: east, ", "").replace("Suspected: control", "Suspected: west"))
    mixed.cut = {"west"}
    mixed.post("west", "Voltage", [{"ts": at(5), "place": "p", "voltage": 1}])
    delay.append(2 * SECOND)
    mixed.cut = set()
    mixed.settle()
    assert read_lines(mixed.folder / "Suspected.jsonl") == [{"query": "Low"}]


def test_the_status_says_what_it_covers(mixed):
    mixed.deploy()
    mixed.feed(Load().burst(10))
    mixed.settle()
    for status in (mixed.status(GATEWAY), read_status(mixed.folder / GATEWAY)):
        assert (status["covers"], status["elsewhere"]) == (["control", "hub"], ["east", "west"])
        assert {each["from"] for each in status["channels"]["incoming"].values()} == {"east", "west"}
    own = {unit.name: unit.node for unit in mixed.deployment.units if unit.node in mixed.on_ray}
    assert {name: unit["worker"] for name, unit in mixed.engine["units"].items()} == own
    assert mixed.engine["streams"]["Low"]["events"] == len(mixed.results("Low")) > 0


def test_a_state_folder_belongs_to_its_nodes(mixed):
    mixed.deploy()
    mixed.close()
    mixed.on_ray = ["hub"]
    with pytest.raises(ProgramError, match="state of another node"):
        mixed.start(GATEWAY)
    mixed.on_ray = ["west"]
    with pytest.raises(ProgramError, match="state of another node"):
        mixed.start(GATEWAY, state="west")


@pytest.mark.parametrize("app", examples.EXAMPLES, ids=lambda app: app.parent.name)
def test_an_example_gives_the_results_of_run_with_every_third_node_a_device(mixed, app):
    nodes = {unit.node for unit in examples.scattered(Rules("", app.read_text()).compile()).units}
    mixed.on_ray = sorted(node for node in nodes if int(node[1:]) % 3)
    examples.check_example(mixed, app)
