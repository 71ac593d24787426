"""Fleets of meters with clocks of their own behind two nodes, whose hub is a small device or runs on Ray."""

import json
import random

import msgspec
import pytest

from gridcep.model.time import SECOND, to_micros
from gridcep.node.clocks import PROVEN, Clocks
from gridcep.operators.lookup import LookupOperator
from gridcep.operators.window import WindowOperator
from gridcep.runtime.channels import Receiver, unpack
from tests.fleet.fleets import RULES, program, random_fleet
from tests.runtime.device.fleet import Fleet, driven
from tests.runtime.device.timed import NODES, Timed, placement
from tests.runtime.gateway.mixed import Mixed
from tests.runtime.live.rig import START, at
from tests.services import read_lines

OFFSETS = (-3 * 3600, -600, 45, 3600)
METERS = [f"m{number}" for number in range(6)]
CLOCKS = {"m0": -3 * 3600, "m3": 600}
SKIP = """SELECT * FROM R MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts MEASURES C.ts AS ts
    AFTER MATCH SKIP TO B PATTERN (A B? C) DEFINE A AS v = 1, B AS v = 2, C AS v = 3)"""


@pytest.fixture(params=[Fleet, Mixed], ids=["devices", "gateway"])
def nodes(request, tmp_path, monkeypatch):
    made = request.param(tmp_path)
    made.on_ray = ("hub",)
    yield from driven(made, monkeypatch)


def run_out_of_memory(*_):
    raise MemoryError


def some(*names):
    return {name: RULES[name] for name in names}


def started(nodes, rules, options="PRODUCER meter", **layout):
    sql = program(options, rules)
    return Timed(nodes, sql, placement(sql, **layout))


def check_fleet(nodes, seed, rules, options, *, topics):
    fleet, sql = random_fleet(seed, offsets=OFFSETS, length=30), program(options, rules)
    (table := nodes.folder / "tariff.jsonl").write_text("".join(json.dumps(r) + "\n" for r in fleet.tariffs))
    deployment = placement(sql)
    nodes.on_ray = [node for node in ("hub", "west") if deployment.units_on(node)][: 1 + seed % 2]
    timed, chance = Timed(nodes, sql, deployment, {"Tariff": table}, topics=topics), random.Random(seed)
    kills = chance.sample(range(len(fleet.sent)), 3)
    for number, sent in enumerate(fleet.sent):
        timed.go_to(sent.arrival)
        timed.send(sent.stream, sent.event)
        if number + 5 in kills:
            chance.choice(list(nodes.servers.values())).checkpoint()
        if number in kills:
            timed.restart(chance.choice(sorted(nodes.servers)))
    timed.go_to(timed.second + 35)
    for name in rules:
        found, wanted = timed.rows(name), fleet.answer(sql, name)
        assert (name, found - wanted, wanted - found) == (name, {}, {})
    assert any(map(timed.rows, rules))


@pytest.mark.parametrize(
    ("nodes", "seed", "options", "topics"),
    [(Mixed, 1, "PRODUCER meter", False), (Fleet, 2, "", True)],
    ids=["producer", "topics"],
    indirect=["nodes"],
)
def test_meters_keep_their_own_time_although_the_topology_has_no_key(nodes, seed, options, topics):
    check_fleet(nodes, seed, some("Tamper", "Across", "Sums", "Silent"), options, topics=topics)


@pytest.mark.parametrize(
    ("nodes", "from_the_start"), [(Fleet, False), (Fleet, True), (Mixed, True)], indirect=["nodes"]
)
def test_a_cut_node_holds_up_only_its_own_meters(nodes, from_the_start):
    timed = started(nodes, some("Throttled", "Sums", "Silent"))
    nodes.cut = {"west"} if from_the_start else set()
    timed.report(range(8), METERS, CLOCKS)
    nodes.cut = {"west"}
    timed.report(range(8, 13), METERS, CLOCKS)
    # m2 stops, so its deadline is at 18 s.
    timed.report(range(13, 19), set(METERS) - {"m2"}, CLOCKS)
    assert not timed.rows("Silent")
    timed.report(range(19, 21), set(METERS) - {"m2"}, CLOCKS)
    assert list(timed.rows("Silent")) == [("m2", 18)]
    timed.go_to(20.75)
    assert {row[0] for row in timed.rows("Sums")} == {"m0", "m2", "m4"}
    assert {("m4", 10, 50), ("m0", CLOCKS["m0"] + 10, 50)} <= timed.rows("Sums").keys()
    assert {("m4", 14), ("m0", CLOCKS["m0"] + 14)} <= timed.rows("Throttled").keys()
    nodes.cut = set()
    timed.report(range(21, 33), set(METERS) - {"m2"}, CLOCKS)
    assert list(timed.rows("Silent")) == [("m2", 18)]
    assert {("m2", 10, 15), ("m1", 10, 50), ("m3", 610, 50)} <= timed.rows("Sums").keys()
    assert not any(query["late"] for query in timed.status("hub")["queries"].values())


def test_late_events_and_wrong_clocks_are_told_where_they_are_found(nodes):
    timed = started(nodes, some("Throttled") | {"Off": "SELECT device, fault FROM ClockFaults"})
    timed.report(range(8), METERS, CLOCKS)
    timed.send("R", {"ts": at(2.5), "meter": "m1", "feeder": "f", "v": 5})
    timed.go_to(9)
    assert {("m0", "behind"), ("m3", "ahead")} <= timed.rows("Off").keys()
    assert [fault["device"] for fault in timed.status("east")["clocks"]["R"]["faults"]] == ["m0"]
    hub = timed.status("hub")
    assert (hub["health"], hub["queries"]["Throttled"]["late"]) == ("degraded", 1)
    (late,) = read_lines(nodes.folder / timed.process("hub") / "rejects.jsonl")
    assert "late for Throttled" in late["cause"] and "m1" in json.dumps(late)


def test_latency_counts_a_cut_link_but_not_a_slow_clock(nodes):
    timed = started(nodes, {name: f"{RULES[name]} QOS latency <= 2 SECONDS" for name in ("Copy", "Sums")})
    timed.report(range(14), METERS, CLOCKS)
    engine = timed.status("control")["engine"]
    assert not engine["violations"] and all(stream["events"] for stream in engine["streams"].values())
    nodes.cut = {"west"}
    timed.report(range(14, 28), METERS, CLOCKS)
    assert not timed.status("control")["engine"]["violations"]
    nodes.cut = set()
    timed.go_to(38)
    assert {each["query"] for each in timed.status("control")["engine"]["violations"]} == {"Copy", "Sums"}


def test_a_failed_key_is_set_aside_until_sighup(nodes):
    timed = started(nodes, {"Skip": SKIP})

    def pattern(start, lacking):
        for step in (1, 2, 3):
            timed.report([start + step], set(METERS) - (lacking if step == 2 else set()), v=step)
        timed.go_to(start + 6)

    pattern(0, {"m1"})
    pattern(10, set())
    hub = timed.status("hub")
    assert (hub["health"], hub["queries"]["Skip"]["failed_keys"]) == ("degraded", 1)
    assert "meter = m1" in hub["problems"][0]
    timed.hang_up("hub")
    assert timed.status("hub")["queries"]["Skip"]["failed_keys"] == 0
    pattern(20, set())
    others = {(meter, second): 1 for meter in METERS if meter != "m1" for second in (3, 13, 23)}
    assert timed.rows("Skip") == others | {("m1", 3): 1, ("m1", 23): 1}


@pytest.mark.parametrize(
    ("nodes", "on_ray"), [(Fleet, []), (Mixed, ["hub"]), (Mixed, ["west"])], indirect=["nodes"]
)
def test_the_readers_of_a_stopped_query_stop_and_go_on_with_it(nodes, monkeypatch, on_ray):
    sql = program("PRODUCER meter", some("Copy", "Sums") | {"Loud": "SELECT * FROM Sums THROTTLE 1 SECOND"})
    nodes.on_ray = on_ray
    timed = Timed(nodes, sql, placement(sql, beside=True))
    timed.report(range(5), METERS)

    with monkeypatch.context() as patch:
        patch.setattr(WindowOperator, "push_some", run_out_of_memory)
        timed.report([5], ["m1"])
        timed.go_to(5.9)
    timed.server("west").checkpoint()
    timed.hang_up("hub")
    timed.restart("control")
    timed.report(range(6, 14), METERS)
    for node in ("west", "hub", "control"):
        status = timed.status(node)
        assert status["health"] == "degraded" and "Loud" in " ".join(status["problems"]), node
        assert status["queries"]["Sums" if node == "west" else "Loud"]["failure"] == "Memory ran out."
    assert timed.status("east")["health"] == "ok"
    assert len(timed.rows("Copy")) >= 12 * len(METERS) and not timed.rows("Loud")
    timed.hang_up("west")
    timed.go_to(14.9)
    assert not any(
        q["failure"] for node in ("west", "hub", "control") for q in timed.status(node)["queries"].values()
    )
    timed.report(range(15, 34), METERS)
    assert {(meter, 20, 50) for meter in METERS} <= timed.rows("Sums").keys()
    assert any(row[1] == 20 for row in timed.rows("Loud"))


def test_a_rule_that_has_lost_the_rows_of_a_table_stays_stopped(nodes, monkeypatch):
    sql, table = program(rules=some("Priced")), nodes.folder / "tariff.jsonl"
    table.write_text(json.dumps({"meter": "m0", "since": at(0), "price": 1}))
    timed = Timed(nodes, sql, placement(sql), {"Tariff": table})
    timed.report(range(5), METERS)
    with monkeypatch.context() as patch:
        patch.setattr(LookupOperator, "push_some", run_out_of_memory)
        timed.report(range(5, 7), METERS)
    timed.hang_up("hub")
    timed.report(range(7, 10), METERS)
    assert 0 < len(timed.rows("Priced")) <= 5
    for node in ("hub", "control"):
        assert timed.status(node)["queries"]["Priced"]["failure"] == "Memory ran out."


@pytest.mark.parametrize("nodes", [Fleet], indirect=True)
def test_a_rule_without_deadlines_hears_only_of_the_meters_whose_events_pass_its_filters(nodes):
    rules = {
        "High": "SELECT * FROM (SELECT meter, ts FROM R WHERE v > 7) THROTTLE 3 SECONDS PER meter",
        "Twice": """SELECT meter, b.ts FROM SEQUENCE (R a WHERE v > 7, R b WHERE v > 8)
            PARTITION BY meter WITHIN 5 SECONDS""",
    }
    timed = started(nodes, rules)
    for second in range(20):
        timed.report([second], METERS[1:], CLOCKS)
        timed.report([second], ["m0"], CLOCKS, v=9 if second in (8, 9) else 5)
    assert list(timed.rows("High")) == [("m0", CLOCKS["m0"] + 8)]
    assert list(timed.rows("Twice")) == [("m0", CLOCKS["m0"] + 9)]
    sent = []
    for frame in (f for origin, _, packet in nodes.carried if origin in NODES for f in unpack(packet)):
        Receiver(frame.channel, frame.epoch, sent.append).receive(msgspec.structs.replace(frame, first=0))
    news = [times for message in sent if isinstance(message, Clocks) for times in message.devices]
    assert {meter for times in news for meter in times.devices[0].to_pylist()} == {"m0"}
    assert {(int(times.values[0, PROVEN]) - to_micros(START)) // SECOND - CLOCKS["m0"] for times in news} == {
        8,
        9,
        10,
    }
