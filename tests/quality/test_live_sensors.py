"""The controller beside a live server."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from gridcep.connectors.sensors import read_sensors
from gridcep.connectors.topology.network import parse_topology
from gridcep.demo.sensors import running_sensors
from gridcep.model.errors import ProgramError
from gridcep.quality.models import Setup
from gridcep.quality.wording import with_policy
from gridcep.runtime.live.server import Server, embedded_engine
from gridcep.runtime.live.supervision import COMMANDS, SENSORS, Supervision
from tests.runtime.live.rig import Rig, route
from tests.services import GRIDCEP, kafka, mosquitto, read_lines, serve, wait_until  # noqa: F401

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "trespass"
PROGRAM = """
CREATE STREAM L (ts TIMESTAMP, who TEXT, sensor TEXT, x DOUBLE, y DOUBLE) TIME ts;
CREATE STREAM Control AS SELECT source, kind FROM QualityEvents;
CREATE STREAM Counted AS SELECT who, count(*) AS n
FROM TABLE(TUMBLE(TABLE L, DESCRIPTOR(ts), INTERVAL '10' SECOND))
GROUP BY who, window_start, window_end QUALITY accuracy < 2 QOS priority = 2;
"""


def advert(name, power=100, accuracy=1, **more):
    configurations = {"on": {"power": power, "interval": 1000, "accuracy": accuracy}}
    fields = {"stream": "L", "key": "who", "targets": ["a"], "configurations": configurations}
    return {"type": "advertise", "source": name} | fields | more


class Site(Rig):
    """Sensors that the test works by hand."""

    def __init__(self, folder):
        super().__init__(folder, PROGRAM, outputs=[route(COMMANDS, folder / "commands.jsonl")])
        self.settings = replace(self.settings, rules=replace(self.settings.rules, supervised=True))
        self.on, self.obeyed = set(), 0

    def start(self, setup=None):
        supervision = Supervision(setup or Setup())
        engine = supervision.engine_maker(embedded_engine)
        self.server = Server(self.settings, engine, supervision, lambda: self.now).__enter__()
        return self

    def work(self, seconds, dead=()):
        for second in seconds:
            commands = read_lines(self.folder / "commands.jsonl")
            for command in (c for c in commands[self.obeyed :] if c["source"] not in dead):
                (self.on.add if command["action"] == "on" else self.on.discard)(command["source"])
                self.send(
                    SENSORS, {"type": "confirm", "source": command["source"], "command": command["command"]}
                )
            self.obeyed = len(commands)
            for name in sorted(self.on - set(dead)):
                self.live("L", second, who="a", sensor=name, x=0, y=0)
            self.go_to(second + 0.5)

    @property
    def quality(self):
        return self.status()["supervisor"]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path).start()
    yield site
    site.crash()


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_a_handover_survives_a_restart_and_counts_each_second_once(site, ending):
    site.send(SENSORS, advert("dear", 900))
    site.work(range(4))
    site.send(SENSORS, advert("cheap"))
    before = site.quality
    getattr(site, ending)()
    assert site.start().quality == before
    site.work(range(4, 12))
    assert site.results("Counted") == [("a", 10, False)]
    assert site.on == {"cheap"}
    assert [c["command"] for c in read_lines(site.folder / "commands.jsonl")] == [1, 2, 3]


def test_silence_is_noticed_though_no_event_moves_time(site):
    site.send(SENSORS, advert("dear", 900), advert("cheap"))
    site.work(range(3))
    site.work(range(3, 10), dead=["cheap"])
    assert [switch["to"] for switch in site.quality["switches"]] == ["cheap", "dear"]
    assert ("cheap", "unreachable") in site.results("Control")


def test_a_source_without_a_position_takes_over_from_a_dead_one(tmp_path):
    site = Site(tmp_path)
    site.settings = replace(
        site.settings, rules=replace(site.settings.rules, text=PROGRAM.replace("y D", "z D"))
    )
    try:
        site.start().send(SENSORS, advert("dear", 900), advert("cheap"))
        site.work(range(3))
        site.work(range(3, 12), dead=["cheap"])
        assert [source["state"] for source in site.quality["sources"]] == ["unreachable", "on"]
    finally:
        site.crash()


def test_a_source_that_advertises_a_longer_interval_is_not_missed(site):
    site.send(SENSORS, advert("s"))
    site.work(range(3))
    site.send(SENSORS, advert("s", configurations={"on": {"power": 1, "interval": "8 s", "accuracy": 1}}))
    site.work([3, 11, 19])
    assert ("s", "unreachable") not in site.results("Control")


def test_revising_a_policy_keeps_the_state_and_moves_to_another_source(site):
    site.send(SENSORS, advert("fine", 900, 0.1), advert("cheap"))
    site.work(range(4))
    changes = site.put(with_policy(site.server.pipeline.plan.query("Counted").text, "accuracy < 0.5"))
    assert (changes.kept, changes.reset) == (("Control", "Counted"), ())
    site.work(range(4, 22))
    assert site.on == {"fine"}
    assert [row[:2] for row in site.results("Counted")] == [("a", 10), ("a", 10)]
    assert site.results("Counted")[1][2] is False
    site.remove("Counted")
    site.work(range(22, 24))
    assert site.on == set()


@pytest.mark.parametrize("policy", ["accuracy < 1; DROP", "accuracy < 1 QOS priority = 1", "1 < 2"])
def test_a_revision_holds_nothing_but_a_policy(policy):
    with pytest.raises(ProgramError):
        with_policy("CREATE STREAM Q AS SELECT x FROM L", policy)


@pytest.mark.parametrize(
    ("policy", "proposal"),
    [
        (
            "accuracy < (x + 1) / (2) AND interval < (9 SECONDS)",
            "accuracy <= greatest((x + 1) / (2), 1) AND interval < (9 SECONDS)",
        ),
        ("interval < 0.5 SECONDS", "interval <= 1000 MILLISECONDS"),
        ("interval < x * 1 SECOND", "interval <= greatest(x * 1 SECOND, 1000 MILLISECONDS)"),
        ("accuracy = 7 AND resolution > 9", "accuracy = 1.0"),
        ("resolution > 9", ""),
    ],
)
def test_a_proposal_can_be_met_once_accepted(site, policy, proposal):
    def revise(text):
        site.put(with_policy(site.server.pipeline.plan.query("Counted").text, text))

    site.send(SENSORS, advert("s"))
    revise(policy)
    site.work(range(3))
    assert site.quality["policies"][0]["proposal"] == proposal
    revise(proposal)
    site.work(range(3, 6))
    assert [each["met"] for each in site.quality["policies"]] == [True] * bool(proposal)


def test_the_file_changes_the_sources_at_a_restart(site):
    def setup(*adverts):
        sources = {a.pop("source"): a for a in adverts if a.pop("type")}
        return read_sensors(parse_topology(json.dumps({"nodes": ["n"], "sensors": {"sources": sources}})))

    site.stop()
    site.start(setup(advert("first"), advert("second", 200))).work(range(3))
    site.stop()
    site.start(setup(advert("second", 200))).work(range(3, 6))
    assert [(source["name"], source["state"]) for source in site.quality["sources"]] == [("second", "on")]


def test_a_malformed_message_is_rejected_with_its_cause(site):
    faults = {
        '"type" is missing': {"source": "s"},
        'There is no type of message "advertize". Did you mean "advertise"?': advert("s", type="advertize"),
        '"power" cannot be negative': advert("s", -1),
        '"accuracy" should hold a number': advert("s", accuracy="good"),
        'There is no key "target". Did you mean "targets"?': advert("s", target="a"),
        '"radius" is missing': advert("s", coverage=[{"x": 0, "y": 0}]),
        "from 1 to 32 configurations": advert("s", configurations={}),
        "version 1 only": advert("s", version=2),
        "nested too deeply": advert("s", targets=[[[[[[[1]]]]]]]),
        "all of them printable": advert("s\x1b[2J"),
        'No stream "Nope"': advert("s", stream="Nope"),
        'No source "ghost"': {"type": "confirm", "source": "ghost", "command": 1},
        "not valid JSON": b"{",
    }
    for cause, message in faults.items():
        assert site.send(SENSORS, message).rejected == 1
        assert cause in site.set_aside[-1]["cause"]
    assert site.quality["sources"] == []


@pytest.mark.slow
def test_modelled_sensors_run_live_and_one_that_fails_is_replaced(tmp_path):
    sources = {
        name: {"stream": "L", "key": "who", "targets": "a", "model": model}
        | {"configurations": {"on": {"power": power, "interval": "100 ms", "accuracy": 1}}}
        for name, power, model in (("cheap", 1, {"fails": "2 s"}), ("dear", 900, {}))
    }
    supervision = Supervision(
        read_sensors(parse_topology(json.dumps({"nodes": ["n"], "sensors": {"sources": sources}})))
    )
    server = Server(Site(tmp_path).settings, supervision.engine_maker(embedded_engine), supervision)
    with server, running_sensors(server, supervision, lambda _: {"L": [{"who": "a", "x": 0.0, "y": 0.0}]}):
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            wait_until(
                lambda: "dear" in [s["to"] for s in server.status().result()["supervisor"]["switches"]],
                step=0.2,
            )
        finally:
            server.stop()
            thread.join()
    assert [source["state"] for source in supervision.status()["sources"]] == ["unreachable", "on"]


def test_adverts_and_commands_travel_over_kafka(kafka, tmp_path):  # noqa: F811
    heard, commanded = kafka.new_topic(), kafka.new_topic()
    kafka.publish(heard, [advert("s")])
    site = Site(tmp_path)
    site.settings = replace(
        site.settings,
        inputs=[route(SENSORS, kafka.url(heard))],
        outputs=[route(COMMANDS, kafka.url(commanded))],
    )
    try:
        wait_until(lambda: site.quality["sources"] if site.server else not site.start())
        (command,) = kafka.read(commanded, 1)
    finally:
        site.crash()
    expected = {
        "version": 1,
        "command": 1,
        "source": "s",
        "action": "on",
        "configuration": "on",
        "targets": ["a"],
    }
    assert json.loads(command.value()).items() >= expected.items()


@pytest.mark.slow
def test_the_alerts_go_on_when_the_active_sensor_is_killed(mosquitto, serve, tmp_path):  # noqa: F811
    alerts, processes = tmp_path / "alerts.jsonl", {}
    flags = ["--input", f"Location={mosquitto.url('location')}", "--output", f"Trespass={alerts}"]
    flags += ["--sensors", mosquitto.url("sensors/#"), "--commands", mosquitto.url("commands/{source}")]
    server = serve(EXAMPLE / "app.sql", *flags, "--state", "state", "--http", "127.0.0.1:0").start()

    def quality(*words, status=0):
        run = subprocess.run(
            [*GRIDCEP, "quality", *words, "--http", server.url], capture_output=True, text=True
        )
        assert run.returncode == status, run.stderr
        return run.stdout + run.stderr

    def wait_for_alerts(*, below):
        count = len(read_lines(alerts))
        wait_until(lambda: [row["below_quality"] for row in read_lines(alerts)[count:]][-3:] == [below] * 3)

    try:
        for name, power in (("camera", 374), ("lte", 1634)):
            options = f"{name} --power {power} --accuracy 0.5 --interval 200"
            options += f" --host 127.0.0.1 --port {mosquitto.port}"
            processes[name] = subprocess.Popen([sys.executable, EXAMPLE / "sensor.py", *options.split()])
            server.wait_for("alice has camera")
        wait_for_alerts(below=False)
        processes["camera"].kill()
        server.wait_for("alice has lte (normal): camera is unreachable")
        wait_for_alerts(below=False)

        assert "now has QUALITY accuracy < 0.1" in quality("revise", "trespass", "accuracy < 0.1")
        wait_for_alerts(below=True)
        assert "Proposal: accuracy <= 0.5" in quality("status")
        assert "now has QUALITY accuracy <= 0.5" in quality("accept", "Trespass")
        wait_for_alerts(below=False)
        assert "Nothing is proposed" in quality("withdraw", "Trespass", status=2)
        processes["lte"].kill()
        server.wait_for("no source can observe alice")
        assert "Withdrawn: Trespass" in quality("withdraw", "Trespass")
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    moments = [row["ts"] for row in read_lines(alerts)]
    assert moments == sorted(set(moments))
