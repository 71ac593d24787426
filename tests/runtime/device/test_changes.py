"""Rules, QoS and tables change on running nodes. `tests/scenarios` has random changes."""

import errno
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from gridcep.model.errors import ProgramError
from gridcep.runtime.device import versions
from gridcep.runtime.device.agreement import Offer, Order, Pause
from gridcep.runtime.device.packets import pack_note
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.store import Store
from tests.runtime.device.fleet import STREAMS, TAMPER, TOPOLOGY, Fleet, Load, at, driven, placed
from tests.runtime.gateway.mixed import Mixed

ADDED = "CREATE STREAM Covers AS SELECT ts, meter, place FROM Cover;"
TOWNS = f"""{STREAMS} CREATE TABLE Places (place TEXT PRIMARY KEY, town TEXT);
CREATE STREAM Low AS SELECT v.ts, p.town FROM Voltage v JOIN Places p ON v.place = p.place;
CREATE STREAM Suspected AS SELECT meter FROM Cover;"""


@pytest.fixture(params=[Fleet, Mixed], ids=["devices", "beside a cluster"])
def nodes(request, tmp_path, monkeypatch):
    made = request.param(tmp_path)
    made.writes_all = True
    yield from driven(made, monkeypatch)


@pytest.fixture
def devices(fleet):
    fleet.writes_all = True
    return fleet


def results(fleet, query):
    return sorted(json.dumps(row, separators=(",", ":")) for row in fleet.all_results()[query])


def assert_kept(fleet, load, sql=TAMPER, queries=("Low", "Suspected"), **tables):
    fleet.feed(load.last())
    fleet.settle()
    for query in queries:
        assert results(fleet, query) == load.expected(sql, query, **tables) != []
    assert not any(server.exchange.rejected for server in fleet.servers.values())


def rules_of(fleet, node):
    return fleet.servers[node].coverage()["rules"]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_events_that_flow_and_nodes_that_die_during_a_change_lose_nothing(nodes, seed):
    nodes.deploy(limit=200)
    chance, load, nodes.loss = random.Random(seed), Load(seed), 0.1
    nodes.feed(load.burst(20))
    for process in nodes.servers:
        assert nodes.give(process, TAMPER + ADDED).added == ("Covers",)
    held = 0
    while not nodes.is_changed():
        nodes.round(chance.randint(0, 3))
        nodes.feed(load.burst(2))
        if paused := [name for name, server in nodes.servers.items() if server.pause.attempt]:
            process = chance.choice(paused)
            held += sum(server.pipeline.engine.held_events for server in nodes.servers.values())
            if chance.random() < 0.3:
                nodes.kill(process)
                nodes.start(process)
    nodes.loss = 0
    assert_kept(nodes, load)
    covers = Counter((row["meter"], row["place"]) for row in nodes.all_results()["Covers"])
    assert held and 6 < covers.total() <= len(load.sent["Cover"]) - 20
    assert covers == Counter((e["meter"], e["place"]) for e in load.sent["Cover"][-covers.total() :])


@pytest.mark.parametrize("node", ["control", "hub"], ids=["leader", "member"])
@pytest.mark.parametrize("saves", range(3))
def test_a_node_that_dies_within_its_switch_comes_back_on_either_side(devices, monkeypatch, node, saves):
    devices.deploy()
    load, save, count = Load(), Store.save, iter(range(100))

    def dying(store, *arguments):
        if store is doomed and next(count) == saves:
            raise KeyboardInterrupt
        save(store, *arguments)

    devices.feed(load.burst(30))
    for process in sorted(devices.servers, key=node.__ne__):
        devices.give(process, TAMPER + ADDED)
    doomed = devices.servers[node].store
    monkeypatch.setattr(Store, "save", dying)
    with pytest.raises(KeyboardInterrupt):
        while True:
            devices.feed(load.burst(2))
            devices.round()
    devices.kill(node)
    devices.start(node)
    devices.until(devices.is_changed)
    assert_kept(devices, load)
    assert devices.all_results()["Covers"] and rules_of(devices, node)["generation"] == 1
    assert [path.name for path in (devices.folder / "east").glob("spool*")] == ["spool-1"]


def test_a_full_disk_holds_a_change_up_until_there_is_room(devices, monkeypatch):
    devices.deploy()
    failures, write = iter([True, False, True]), versions.replace_durably

    def filling(path, content):
        if next(failures, False):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(versions, "replace_durably", filling)
    monkeypatch.setattr("gridcep.runtime.live.server._RETRY_SECONDS", 0)
    assert devices.change(TAMPER + ADDED).added == ("Covers",)
    assert rules_of(devices, "hub")["generation"] == 1 and next(failures, None) is None


def test_the_old_rules_run_until_every_node_has_the_new_ones(devices):
    devices.deploy()
    load = Load()
    for node in ("east", "hub"):
        devices.give(node, TAMPER + ADDED)
    devices.give("west", TAMPER + ADDED.replace("ts, ", ""))
    devices.give("control", TAMPER + ADDED)
    devices.cut = {"hub"}
    devices.round(120)
    waiting_for = {"west": "has been given other rules", "hub": "does not answer"}
    assert rules_of(devices, "east")["waiting_for"] == waiting_for
    devices.cut = set()
    devices.give("west", TAMPER)
    devices.feed(load.burst(30))
    devices.round(30)
    assert rules_of(devices, "east")["waiting_for"] == {"west": "has not been given the new rules"}
    assert_kept(devices, load)
    assert "Covers" not in devices.all_results()
    devices.change(TAMPER)
    assert rules_of(devices, "east")["generation"] == 0


def test_the_others_go_on_if_a_node_is_lost_in_the_pause(devices):
    devices.deploy()
    load = Load()
    for node in devices.servers:
        devices.give(node, TAMPER + ADDED)
    devices.until(lambda: devices.servers["control"].exchange.has_notes)
    devices.kill("east")
    devices.until(lambda: rules_of(devices, "west")["paused"])
    events = load.burst(30)
    devices.post("west", "Voltage", events["Voltage"])
    devices.until(lambda: devices.all_results()["Low"])
    assert rules_of(devices, "west")["generation"] == 0
    devices.start("east")
    devices.post("east", "Cover", events["Cover"])
    devices.until(devices.is_changed)
    assert_kept(devices, load)


def test_an_edit_through_the_api_outlasts_restarts_before_and_after_the_switch(devices):
    devices.deploy()
    load = Load()
    for node in sorted(devices.servers):
        for edit in (
            lambda rules: rules.put(ADDED),
            lambda rules: rules.put(ADDED.replace("Covers", "More")),
        ):
            done = devices.servers[node].edit(edit)
            devices.servers[node].step()
        assert done.result(0).added == ("Covers", "More")
        devices.kill(node)
        devices.start(node)
    devices.until(devices.is_changed)
    devices.close()
    devices.run(TAMPER, devices.deployment)
    devices.feed(load.burst(10))
    assert_kept(devices, load, TAMPER + ADDED, ["Covers", "Suspected"])


def test_a_higher_limit_frees_a_stalled_rule_with_no_word_to_the_other_nodes(nodes):
    tight = TAMPER.rstrip().removesuffix(";") + " QOS memory <= 16 EVENTS;"
    nodes.deploy(tight)
    load, hub = Load(), "hub" if "hub" in nodes.servers else "gateway"
    covers = [{"ts": at(0), "meter": f"m{number}", "place": "p1"} for number in range(40)]
    nodes.feed(load._noted({"Cover": covers, "Voltage": [{"ts": at(60), "place": "p1", "voltage": 200.0}]}))
    nodes.round(60)
    assert not results(nodes, "Suspected")
    assert nodes.give(hub, tight.replace("16 EVENTS", "500 EVENTS")).kept == ("Low", "Suspected")
    assert_kept(nodes, load)
    assert len(results(nodes, "Suspected")) >= 40 and rules_of(nodes, hub)["generation"] == 0


def test_a_new_reader_gets_a_table_and_a_changed_table_needs_only_its_own_node(nodes, tmp_path):
    (table := tmp_path / "places.csv").write_text("place,town\np1,Ayr\np2,Rye\n")
    nodes.on_ray = ["control", "east"]
    nodes.deploy(TOWNS, inner_node="west", tables={"Places": table})
    load, opened = Load(), "CREATE STREAM Opened AS SELECT town FROM Cover JOIN Places USING (place);"
    nodes.feed(load.burst(30))
    assert nodes.change(TOWNS + opened).kept == ("Low", "Suspected")
    assert_kept(nodes, load, TOWNS, Places=table)
    assert results(nodes, "Opened") == ['{"town":"Ayr"}', '{"town":"Rye"}']
    table.write_text("place,town\np1,Ely\n")
    assert nodes.give("control" if "control" in nodes.servers else "gateway").reset == ("Low", "Opened")
    nodes.until(nodes.is_changed)
    nodes.post("east", "Cover", [{"ts": at(10**5), "meter": "m", "place": place} for place in ("p1", "p2")])
    nodes.settle()
    assert results(nodes, "Opened") == ['{"town":"Ayr"}', '{"town":"Ely"}', '{"town":"Rye"}']


def test_a_new_placement_brings_a_stream_but_may_not_move_state(devices):
    devices.deploy()
    load = Load()
    sql = f"{TAMPER} CREATE STREAM Heat (ts TIMESTAMP) TIME ts; CREATE STREAM Hot AS SELECT ts FROM Heat;"
    plan, topology = Rules("", sql).compile(), TOPOLOGY.replace("Cover: east", "Cover: east, Heat: east")
    devices.feed(load.burst(30))
    with pytest.raises(ProgramError, match="does not say where Heat arises"):
        devices.give("hub", sql)
    refusals = {
        "Suspected.situation would have to move": placed(plan, topology, "east"),
        "divides Cover among": placed(plan, topology.replace("Cover: east", "Cover: [east, west]"), "hub"),
        "far is not among": placed(plan, topology.replace("control", "far"), "hub"),
    }
    for refusal, deployment in refusals.items():
        devices.placement.write_text(deployment.to_json())
        with pytest.raises(ProgramError, match=refusal):
            devices.give("hub", sql)
    devices.placement.write_text(placed(plan, topology, "hub").to_json())
    devices.change(sql)
    devices.post("east", "Heat", [{"ts": at(1)}])
    assert_kept(devices, load)
    assert len(results(devices, "Hot")) == 1


def test_evidence_is_gathered_on_one_node_and_shown_on_another(nodes):
    nodes.deploy()
    nodes.rules = replace(nodes.rules, evidence=True)
    assert nodes.change().reset == ("Suspected",)
    nodes.feed({"Cover": [{"ts": at(1), "meter": "m", "place": "p1"}], "Voltage": []})
    nodes.feed({"Cover": [], "Voltage": [{"ts": at(2), "place": "p1", "voltage": 230.0}]})
    nodes.feed(Load().last())
    nodes.settle()
    consumer = nodes.servers.get("control") or nodes.servers["gateway"]
    ((evidence,),) = (
        entry.batch.column("$evidence").to_pylist() for entry in consumer.feed.after("Suspected", 0)
    )
    assert [cause["type"] for cause in json.loads(evidence)] == ["Cover", "Voltage"]


def test_no_packet_makes_a_node_run_rules_that_it_was_not_given(devices):
    devices.deploy()
    hub, offer = devices.servers["hub"], Offer(12345)
    epoch = hub.pipeline.engine.version.epochs[0]
    orders = [Order(0, None, Pause(7, offer), 0, {}), Order(1, offer, Pause(), 0, None)]
    devices.mail["hub"] += [("control", pack_note(epoch, order)) for order in orders]
    bad = [("stranger", pack_note(epoch, orders[0])), ("control", pack_note(epoch + 1, orders[0]))]
    bad += [("control", pack_note(epoch, Pause(7, offer))), ("control", pack_note(epoch, orders[0])[:-1])]
    devices.mail["hub"] += bad
    devices.round(5)
    assert (hub.pause.attempt, rules_of(devices, "hub")["generation"]) == (0, 0)
    assert hub.exchange.rejected == len(bad)
