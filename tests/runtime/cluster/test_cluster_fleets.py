"""A live deployment keeps time by device across replicas and producers, and keeps a failure where it is."""

import json
import random
from collections import Counter

import pytest

from gridcep.cli.live_options import table_readers
from gridcep.formats.options import ReadOptions
from gridcep.operators.window import WindowOperator
from gridcep.runtime.cluster.control import read_status
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from tests.fleet.fleets import TUMBLE, program, random_fleet, rows
from tests.runtime.cluster.rig import line_of_three, site
from tests.runtime.device.test_device_fleets import CLOCKS, METERS, OFFSETS, SKIP, run_out_of_memory, some
from tests.runtime.live.rig import Rig, at

# The first has more keys than the one that names the device.
FINER = {
    "Parts": f"""SELECT meter, v, window_start, count(*) AS n FROM {TUMBLE % ("R", 10)}
        GROUP BY meter, v, window_start, window_end""",
    "Wholes": "SELECT meter, window_start FROM Parts THROTTLE 5 SECONDS PER meter",
}


class Deployed(Rig):
    topology = None

    def start(self):
        self.fleet, placer = site(self.topology, workers=5)
        maker = EngineMaker(self.fleet, placer)
        self.server = ClusterServer(self.settings, maker, None, lambda: self.now)
        self.server.maker = maker
        self.server.__enter__()
        return self

    def report(self, seconds, meters=METERS, clocks=None, v=5):
        for second in seconds:
            self.go_to(second)
            times = {meter: at(second + (clocks or {}).get(meter, 0)) for meter in meters}
            self.send(
                "R", *({"ts": ts, "meter": meter, "feeder": "f", "v": v} for meter, ts in times.items())
            )

    def hang_up(self):
        self.do(self.server.reload(lambda: self.settings.rules))


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.setattr("gridcep.state.disk.AppendFile.sync", lambda _: None)
    # So that later strata have replicas too.
    monkeypatch.setattr("gridcep.runtime.cluster.strata._USUAL_RATIO", 1)
    made = []

    def start(sql, topology=None, **settings):
        made.append(rig := Deployed(tmp_path, sql, **settings))
        rig.topology = topology
        return rig.start()

    yield start
    made[0].crash()


def test_rules_with_more_keys_than_the_device_give_the_answer_of_run(deploy, tmp_path):
    check_fleet(deploy, tmp_path, 1, "PRODUCER meter", "strata", FINER)


def check_fleet(deploy, folder, seed, options, layout, rules):
    fleet, sql = random_fleet(seed, offsets=OFFSETS, length=30), program(options, rules)
    (table := folder / "tariff.jsonl").write_text("".join(json.dumps(row) + "\n" for row in fleet.tariffs))
    topology = None if layout == "strata" else line_of_three(sql, "meter")
    topology = topology.replace(", key: meter", "") if layout == "turns" else topology
    rig = deploy(sql, topology, tables=table_readers([f"Tariff={table}"], ReadOptions()))
    assert len(rig.server.engine.coordinator.layout.keyed) > 1 or layout != "strata"
    chance = random.Random(seed)
    lost_driver, lost_worker = sorted(chance.sample(range(len(fleet.sent)), 2))
    for number, sent in enumerate(fleet.sent):
        rig.go_to(sent.arrival)
        rig.send(sent.stream, sent.event)
        if number + 5 in (lost_driver, lost_worker):
            rig.server.checkpoint()
        elif number == lost_driver:
            rig.crash()
            rig.start()
        if number == lost_worker:
            rig.fleet.kill(chance.choice(sorted(rig.fleet.workers)))
    rig.go_to(fleet.sent[-1].arrival + 45)
    assert rig.status()["engine"]["recoveries"] == 1
    for name in rules:
        found, wanted = rows(dict(enumerate(row)) for row in rig.results(name)), fleet.answer(sql, name)
        assert (name, found - wanted, wanted - found) == (name, {}, {})
    assert any(map(rig.results, rules))


def test_a_result_that_a_replay_makes_later_does_not_come_twice(deploy, tmp_path):
    check_fleet(deploy, tmp_path, 21, "", "strata", some("Joined", "Sums"))


def test_a_new_meter_is_not_judged_before_all_producers_have_passed_its_news_on(deploy, tmp_path):
    check_fleet(deploy, tmp_path, 23, "", "turns", some("Joined"))


def test_a_rule_behind_one_with_more_keys_keeps_each_meters_time(deploy):
    rig = deploy(program(rules=FINER))
    rig.report(range(15), clocks=CLOCKS)
    rig.put("CREATE STREAM Added AS SELECT meter FROM R")
    rig.report(range(15, 23), clocks=CLOCKS)
    assert Counter(meter for meter, _ in rig.results("Wholes")) == dict.fromkeys(METERS, 2)
    status = rig.status()
    assert (status["queries"]["Wholes"]["time"], status["queries"]["Wholes"]["late"]) == ("device", 0)
    assert sum(name.startswith("Parts.window#") for name in status["engine"]["units"]) > 1


def test_a_stopped_meter_late_events_and_wrong_clocks_are_told(deploy):
    rig = deploy(program(rules=some("Silent", "Sums") | {"Off": "SELECT device, fault FROM ClockFaults"}))
    rig.report(range(12), clocks=CLOCKS)
    rig.send("R", {"ts": at(2.5), "meter": "m1", "feeder": "f", "v": 5})
    rig.fleet.kill("worker-2")
    rig.server.step()
    rig.server._control.publish(rig.server._summary, now=True)
    told = rig.status(), read_status(rig.settings.state)
    rig.report(range(12, 20), METERS[1:], CLOCKS)
    assert [meter for meter, _ in rig.results("Silent")] == ["m0"]
    assert [row for row in rig.results("Sums") if row[0] == "m1"] == [("m1", 0, 50)]
    assert sorted(row for row in rig.results("Off") if row[0] != "m1") == [("m0", "behind"), ("m3", "ahead")]
    assert [row["kind"] for row in rig.set_aside] == ["late"]
    for status in told:
        assert (status["health"], status["last_minute"]["lost"]) == ("degraded", 1)
        assert (status["queries"]["Sums"]["late"], len(status["problems"])) == (1, 1)
        assert {fault["device"] for fault in status["clocks"]["R"]["faults"]} >= CLOCKS.keys()


def test_a_failed_key_is_set_aside_until_sighup(deploy):
    rig = deploy(program(rules={"Skip": SKIP}))

    def pattern(start, lacking=()):
        for step in (1, 2, 3):
            rig.report([start + step], [m for m in METERS if step != 2 or m not in lacking], v=step)
        rig.go_to(start + 6)

    pattern(0, ["m1"])
    rig.fleet.kill("worker-2")
    pattern(10)
    status = rig.status()
    assert (status["health"], status["queries"]["Skip"]["failed_keys"]) == ("degraded", 1)
    assert "meter = m1" in status["problems"][0]
    rig.hang_up()
    pattern(20)
    assert rig.status()["queries"]["Skip"]["failed_keys"] == 0
    wanted = [(meter, second) for meter in METERS for second in (3, 13, 23) if (meter, second) != ("m1", 13)]
    assert sorted(rig.results("Skip")) == wanted


@pytest.mark.parametrize("by_edit", [False, True])
def test_a_failed_replica_stops_its_readers_and_starts_afresh_alone(deploy, monkeypatch, by_edit):
    loud = {"Loud": "SELECT * FROM Sums THROTTLE 1 SECOND PER meter"}
    rig = deploy(program(rules=some("Copy", "Sums") | loud))
    rig.report(range(5))

    with monkeypatch.context() as patch:
        patch.setattr(WindowOperator, "push_some", run_out_of_memory)
        rig.report([5], ["m1"])
    rig.report([5], set(METERS) - {"m1"})
    rig.report(range(6, 13))
    status = rig.status()
    assert (status["health"], status["problems"][0]) == ("degraded", "Stopped by a failure: Sums, Loud.")
    assert [query["failure"] for query in status["queries"].values()] == [None, *["Memory ran out."] * 2]
    spared = {meter for meter, _, total in rig.results("Sums") if total == 50}
    assert len(spared) == len(rig.results("Sums")) > 0 and "m1" not in spared and not rig.results("Loud")
    rig.put("CREATE STREAM Added AS SELECT meter FROM R") if by_edit else rig.hang_up()
    rig.report(range(13, 34))
    assert not any(query["failure"] for query in rig.status()["queries"].values())
    assert {meter for meter, start, total in rig.results("Sums") if (start, total) == (10, 50)} == spared
    assert {(meter, 20, 50) for meter in METERS} <= set(rig.results("Loud"))
    assert len(rig.results("Copy")) == 34 * len(METERS)
