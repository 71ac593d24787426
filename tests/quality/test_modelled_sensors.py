"""The whole loop, in the simulator."""

import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from gridcep.connectors.sensors import read_sensors
from gridcep.connectors.topology.network import parse_topology
from gridcep.formats.frames import conform
from gridcep.model.errors import ProgramError
from gridcep.model.events import visible
from gridcep.placement.application import place_application
from gridcep.quality.status import describe
from gridcep.runtime.sensors import supervised_plan
from gridcep.runtime.timeline import Arrival
from gridcep.simulation.sensing import Sensing
from tests.events import START, at, plan_of
from tests.services import GRIDCEP

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "trespass"
NEAR = "accuracy < CASE WHEN x > 100 THEN 1 ELSE 5 END"


def sensor(power, accuracy, interval="1 s", **more):
    normal = {"power": power, "accuracy": accuracy, "interval": interval} | more.pop("metrics", {})
    return {"stream": "L", "key": "who", "targets": ["a"], "configurations": {"normal": normal}} | more


@dataclass
class Run:
    seen: list
    events: list
    status: dict

    @property
    def seconds(self):
        return [(row["ts"] - START).total_seconds() for row in self.seen]

    @property
    def below(self):
        return [second for second, row in zip(self.seconds, self.seen, strict=True) if row["below_quality"]]

    @property
    def turns(self):
        return [switch["to"] for switch in self.status["switches"]]

    def times_of(self, kind):
        return [(row["ts"] - START).total_seconds() for row in self.events if row["kind"] == kind]

    def first_from(self, name):
        return next(s for s, row in zip(self.seconds, self.seen, strict=True) if row["sensor"] == name)


def simulate(policy, sources, seconds=40, x=lambda t: 0.0, **controller):
    plain = plan_of(f"""
        CREATE STREAM L (ts TIMESTAMP, who TEXT, sensor TEXT, x DOUBLE, y DOUBLE) TIME ts;
        CREATE STREAM Control AS SELECT * FROM QualityEvents;
        CREATE STREAM Seen AS SELECT ts, who, sensor FROM L QUALITY {policy};""")
    topology = parse_topology(
        json.dumps({"nodes": ["n"], "sensors": {"sources": sources, "controller": controller}})
    )
    setup = read_sensors(topology)
    plan, results = supervised_plan(plain, setup), {"Seen": [], "Control": []}
    sensing = Sensing(
        plan, setup, lambda query, batch: results[query.name].extend(visible(batch).to_pylist())
    )
    sensing.simulator(topology, place_application(plan, topology))
    rows = [{"ts": at(t), "who": "a", "x": float(x(t)), "y": 0.0} for t in range(seconds)]
    truth = conform(rows, plain.source("L"), "UTC", pytest.fail, 0)
    sensing.run([[Arrival(plain.source("L"), part, 0)] for part in (truth.slice(0, 7), truth.slice(7))])
    return Run(results["Seen"], results["Control"], describe(sensing.controller))


def test_it_switches_before_a_threshold_tightens_with_no_gap_and_nothing_twice():
    run = simulate(
        NEAR, {"rough": sensor(100, 1.5), "fine": sensor(900, 0.1)}, x=lambda t: 151 - 5 * abs(t - 20)
    )
    assert run.turns == ["fine", "rough", "fine", "rough"]
    assert run.seconds == list(range(40))
    assert {row["sensor"] for row in run.seen[10:31]} == {"fine"}
    assert run.below == []
    assert run.status["switches"][2]["reason"] == "Seen needs accuracy < 1, and rough gives 1.5"
    assert len(run.times_of("threshold_changed")) == 2


def test_it_reconfigures_a_source_when_that_is_enough():
    flexible = sensor(100, 1.5)
    flexible["configurations"]["sharp"] = {"power": 402, "accuracy": 0.5, "interval": "500 ms"}
    run = simulate(NEAR, {"flexible": flexible, "other": sensor(400, 0.5)}, x=lambda t: 4 * t)
    assert run.turns == ["other", "flexible", "flexible"]
    assert [switch["configuration"] for switch in run.status["switches"][1:]] == ["normal", "sharp"]
    assert run.times_of("unreachable") == []


def test_a_target_that_lingers_at_a_threshold_or_an_edge_does_not_make_it_flap():
    chance = random.Random(0)
    at_threshold = {"rough": sensor(100, 1.5), "fine": sensor(900, 0.5)}
    at_edge = {
        "rough": sensor(100, 0.5, coverage=[{"x": 0, "y": 0, "radius": 100}]),
        "fine": sensor(900, 0.5),
    }
    for sources, policy in ((at_threshold, NEAR), (at_edge, "accuracy < 9")):
        wander = {"seconds": 200, "x": lambda t: chance.gauss(100, 0.5)}
        held, unheld = simulate(policy, sources, **wander), simulate(policy, sources, hold=0, **wander)
        settled, restless = (sum(time > 100 for time in run.times_of("switched")) for run in (held, unheld))
        assert len(held.turns) <= 10 and settled <= 2 and restless > 5


def test_it_hands_over_before_the_target_leaves_a_coverage():
    near = sensor(100, 0.5, coverage=[{"x": 0, "y": 0, "radius": 50}])
    run = simulate("accuracy < 2", {"near": near, "wide": sensor(900, 0.5)}, x=lambda t: 2 * t)
    assert run.turns == ["wide", "near", "wide"]
    assert run.seconds == list(range(40))
    assert len(run.times_of("out_of_coverage")) == 1


def test_a_dead_source_is_replaced_and_taken_back_when_it_returns():
    run = simulate(
        "accuracy < 2",
        {"cheap": sensor(100, 1, model={"fails": "10 s", "recovers": "25 s"}), "dear": sensor(900, 1)},
    )
    assert run.turns == ["cheap", "dear", "cheap"]
    assert sorted(set(range(40)) - set(run.seconds)) == [10, 11, 12]
    assert "unreachable" in run.status["switches"][1]["reason"]


def test_the_only_source_is_used_again_when_it_returns():
    run = simulate("accuracy < 2", {"only": sensor(100, 1, model={"fails": "10 s", "recovers": "25 s"})})
    assert run.seconds[10:] == list(range(26, 40))
    assert len(run.times_of("unmet")) == len(run.times_of("met")) == 1


def test_a_command_that_is_not_confirmed_leads_to_another_choice():
    run = simulate("accuracy < 2", {"deaf": sensor(100, 1, model={"fails": 0}), "dear": sensor(900, 1)})
    assert run.turns == ["dear"]
    assert run.seconds == list(range(2, 40))
    assert len(run.times_of("unconfirmed")) == 2


@pytest.mark.parametrize(("heal", "turns"), [("60 s", ["cheap"]), ("3 s", ["cheap", "dear"])])
def test_a_noisy_source_has_time_to_heal_and_its_results_are_marked(heal, turns):
    noisy = sensor(100, 1, model={"degrades": "20 s", "recovers": "50 s", "factor": 8})
    run = simulate("accuracy < 2", {"cheap": noisy, "dear": sensor(900, 1)}, 80, heal=heal, retry="99 s")
    assert run.turns == turns
    assert 20 < run.times_of("degraded")[0] < run.below[0] < 45
    assert run.below[-1] < (run.first_from("dear") if "dear" in turns else 79)
    assert bool(run.times_of("healed")) == ("dear" not in turns)


def test_losses_are_measured_whatever_is_advertised():
    lossy = sensor(100, 1, metrics={"completeness": "100%"}, model={"loss": "25%"})
    run = simulate("completeness >= 0.95", {"lossy": lossy, "dear": sensor(900, 1)}, heal="2 s")
    assert run.turns[:2] == ["lossy", "dear"]
    assert "completeness is 0." in run.status["switches"][1]["reason"]


def test_a_low_battery_is_spared():
    phone = sensor(1000, 1, battery=30, model={"full_battery": "100 J"})
    run = simulate("accuracy < 2", {"phone": phone, "dear": sensor(2000, 1)})
    assert run.turns == ["phone", "dear"]
    assert run.times_of("battery_low") == [10]
    assert run.seconds == list(range(40))
    assert run.status["energy_joules"] == pytest.approx(1 * 11.5 + 2 * 28, abs=1)


def test_any_advertised_metric_and_the_time_of_day_can_be_asked_for():
    sources = {
        name: sensor(power, 1, metrics={"Resolution": lines})
        for name, power, lines in (("sd", 100, 480), ("hd", 500, 1080))
    }
    policy = "resolution >= CASE WHEN second(ts) >= 20 THEN 720 ELSE 240 END AND interval <= 1 SECOND"
    run = simulate(policy, sources | {"blind": sensor(1, 1)})
    assert run.turns == ["hd", "sd", "hd"]
    assert {row["sensor"] for row in run.seen[20:]} == {"hd"}


def test_when_nothing_qualifies_the_nearest_policy_is_proposed_and_results_are_marked():
    run = simulate(NEAR, {"rough": sensor(100, 4), "nearest": sensor(900, 1.25)}, x=lambda t: 5 * t + 2.5)
    assert (
        run.status["policies"][0]["proposal"]
        == "accuracy <= greatest(CASE WHEN x > 100 THEN 1 ELSE 5 END, 1.25)"
    )
    assert set(range(21, 40)) <= set(run.below) and not set(range(2, 20)) & set(run.below)
    accepted = simulate(
        run.status["policies"][0]["proposal"], {"nearest": sensor(900, 1.25)}, x=lambda t: 5 * t
    )
    assert accepted.below == [] and accepted.status["policies"][0]["met"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stream": "M"}, 'No stream "M"'),
        ({"key": "whom"}, 'L has no column "whom". Did you mean "who"?'),
        ({"key": "x"}, "must hold text or whole numbers"),
        ({"budget": "phone"}, 'There is no budget "phone"'),
        ({"battery": 120}, "at most 100"),
        ({"configurations": {"on": {"power": 1}}}, '"interval" is missing'),
        ({"model": {"noise": ["who"]}}, "must be a DOUBLE column"),
    ],
)
def test_a_faulty_source_is_an_error_in_the_topology_file(change, message):
    with pytest.raises(ProgramError) as raised:
        simulate("accuracy < 2", {"s": sensor(1, 1) | change})
    assert message in raised.value.message and raised.value.place.file == "topology.yaml"


def test_the_example_is_simulated_from_the_command_line(tmp_path):
    flags = [
        "--topology",
        "topology.yaml",
        "--input",
        "Location=Location.csv",
        "--report",
        tmp_path / "r.json",
    ]
    run = subprocess.run(
        [*GRIDCEP, "simulate", "app.sql", *flags], cwd=EXAMPLE, capture_output=True, text=True
    )
    assert run.stdout.startswith("person,ts,below_quality\n"), run.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert [switch["to"] for switch in report["quality"]["switches"]][-3:] == ["lte", "camera", "lte"]
    assert any("agent" in unit for unit in report["units"])
