"""What spans the nodes beside their channels: quality control, the built-in streams and the status."""

import zlib
from dataclasses import replace

import pytest

from gridcep.model.errors import ProgramError
from gridcep.model.time import SECOND, to_micros
from gridcep.quality.models import Setup
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.packets import pack_note
from gridcep.runtime.device.peers import Answer, Reports
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.supervision import COMMANDS, SENSORS, Supervision
from gridcep.runtime.live.watermarks import Timing
from tests.quality.test_live_sensors import PROGRAM, advert
from tests.runtime.device.fleet import STREAMS, TOPOLOGY, Fleet, at, driven, placed
from tests.runtime.gateway.mixed import GATEWAY, Mixed
from tests.runtime.live import rig
from tests.services import read_lines

FIELD = TOPOLOGY.partition("producers")[0] + "producers: {L: east}\nconsumers: {Counted: control}"


def controlled(kind):
    class Controlled(kind):
        """The sensors of `east`, worked by hand."""

        def __init__(self, folder):
            super().__init__(folder)
            self.second, self.on, self._obeyed, self.writes_all = 0.0, set(), 0, True
            self.clock = lambda: to_micros(rig.START) + round(self.second * SECOND)

        def settings(self, nodes, state):
            settings, commands = super().settings(nodes, state), self.folder / "commands.jsonl"
            outputs = [rig.route(COMMANDS, commands)] if "east" in nodes else []
            return replace(settings, outputs=[*settings.outputs, *outputs])

        def supervision(self, nodes):
            return Supervision(Setup()) if "east" in nodes else None

        def work(self, seconds):
            for self.second in seconds:
                commands = read_lines(self.folder / "commands.jsonl")
                for command in commands[self._obeyed :]:
                    (self.on.add if command["action"] == "on" else self.on.discard)(command["source"])
                    confirmation = {
                        "type": "confirm",
                        "source": command["source"],
                        "command": command["command"],
                    }
                    self.post("east", SENSORS, [confirmation])
                self._obeyed = len(commands)
                event = {"ts": rig.at(self.second), "who": "a", "x": 0, "y": 0}
                self.post("east", "L", [event | {"sensor": name} for name in sorted(self.on)])
                self.settle()

    return Controlled


@pytest.fixture(params=[(Fleet, ()), (Mixed, ("east", "control"))], ids=["devices", "controller on Ray"])
def site(request, tmp_path, monkeypatch):
    kind, on_ray = request.param
    made = controlled(kind)(tmp_path)
    made.on_ray = on_ray
    yield from driven(made, monkeypatch)


def test_a_node_controls_its_sensors_and_marks_results_that_are_made_and_consumed_elsewhere(site):
    site.deploy(PROGRAM, FIELD, controllers=["east"], timing=Timing())
    controller = "east" if "east" in site.servers else GATEWAY
    site.post("east", SENSORS, [advert("coarse", 900, accuracy=5)])
    site.work(range(4))
    site.kill(controller)
    site.start(controller)
    site.work(range(4, 8))
    site.post("east", SENSORS, [advert("fine")])
    site.work(range(8, 14))
    site.change(PROGRAM + "CREATE STREAM Seen AS SELECT who FROM L;")
    site.work(range(14, 33))
    results = site.all_results()
    counted = sorted((row["n"], row["below_quality"]) for row in results["Counted"])
    assert counted == [(10, False), (10, False), (10, True)]
    assert (site.on, len(results["Seen"])) == ({"fine"}, 19)
    assert {"source": "fine", "kind": "switched"} in results["Control"]


def test_a_policy_needs_the_controller_to_read_its_stream(fleet):
    deployment = placed(Rules("", PROGRAM).compile(), FIELD, "hub")
    with pytest.raises(ProgramError, match="exactly one --controller must read its streams"):
        fleet.run(PROGRAM, deployment, controllers=["hub"])


def test_a_violation_on_any_node_reaches_the_rules_that_read_them_once(fleet):
    sql = f"""{STREAMS} CREATE STREAM Low AS SELECT place FROM Voltage QOS latency <= 1 SECOND;
    CREATE STREAM Suspected AS SELECT query FROM Violations;"""
    topology, delay = (
        TOPOLOGY.replace("Cover: east", "Violations: hub").replace("Low: control", "Low: east"),
        [],
    )
    fleet.clock = lambda: wall_clock() + sum(delay)
    fleet.deploy(sql, topology)
    fleet.cut = {"west", "hub"}
    fleet.post("west", "Voltage", [{"ts": at(5), "place": "p", "voltage": 1}])
    delay.append(2 * SECOND)
    fleet.cut = {"hub"}
    fleet.until(lambda: fleet.results("Low"))
    fleet.cut = set()
    fleet.until(lambda: fleet.results("Suspected"))
    fleet.kill("hub")
    fleet.start("hub")
    fleet.mail["hub"] += [(origin, packet) for origin, to, packet in fleet.carried if to == "hub"]
    fleet.round(60)
    assert read_lines(fleet.folder / "Suspected.jsonl") == [{"query": "Low"}]
    epoch = fleet.servers["hub"].pipeline.engine.version.epochs[0]
    damaged = [
        Reports([(2**62, "Violations", {"query": 1.5})]),
        Answer(b"x"),
        Answer(zlib.compress(b"{}")),
    ]
    fleet.mail["hub"] += [("east", pack_note(epoch, note)) for note in damaged]
    fleet.round()
    assert fleet.servers["hub"].exchange.rejected == len(damaged)
