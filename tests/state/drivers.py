"""Runs the application in two parts under each driver, with a crash between them.

`python -m tests.state.drivers FILE.tar.xz` saves what the first part leaves, with the running version.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from gridcep.cli.live_options import table_readers
from gridcep.formats.options import ReadOptions
from gridcep.placement.deployment import Deployment
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing
from tests.events import at
from tests.runtime.cluster.rig import site
from tests.runtime.device.fleet import Fleet, placed
from tests.runtime.gateway.mixed import Mixed
from tests.runtime.live.rig import Rig
from tests.services import read_lines
from tests.state.rig import FIRST, PLACES, SECOND, SQL, by_stream, later_results, started

TOPOLOGY = """
nodes: {east: {memory: 1000000}, west: {memory: 1000000}, hub: {memory: 1000000}, control: {memory: 1000000}}
links:
  - {a: east, b: hub, latency: 5 ms}
  - {a: west, b: hub, latency: 5 ms}
  - {a: hub, b: control, latency: 5 ms}
producers: {Cover: east, Voltage: west}
tables: {Places: hub}
"""
# From every place, since one alone could have a fast clock.
LAST = [
    event
    for place in ("p0", "p1", "p2", "p3")
    for event in [
        ("Cover", {"ts": at(900), "meter": "m", "place": place}),
        ("Voltage", {"ts": at(900), "place": place, "voltage": 230.5}),
    ]
]


class Served:
    def __init__(self, folder, sql):
        tables = table_readers([f"Places={PLACES}"], ReadOptions())
        self.rig = Rig(folder, sql, tables=tables, timing=Timing(idle=None))
        self.open()

    def open(self):
        self.rig.start()

    def play(self, events):
        for stream, sent in by_stream(events).items():
            self.rig.send(stream, *sent)
        while self.rig.server.pipeline.busy:
            self.rig.server.step()

    def checkpoint(self):
        self.rig.server.checkpoint()

    def crash(self):
        self.rig.crash()

    def results(self):
        return [json.dumps(row) for row in read_lines(self.rig.folder / "out.jsonl")]


class Deployed(Served):
    topology = None

    def open(self):
        rig, maker = self.rig, EngineMaker(*site(self.topology, workers=4))
        rig.server = ClusterServer(rig.settings, maker, None, lambda: rig.now)
        rig.server.maker = maker
        rig.server.__enter__()


class DeployedOnTopology(Deployed):
    topology = TOPOLOGY.replace("Voltage: west", "Voltage: {nodes: [east, west], key: place}")


class Devices:
    kind = Fleet

    def __init__(self, folder, sql):
        folder.mkdir(exist_ok=True)
        if not (path := folder / "placed.json").exists():
            path.write_text(placed(Rules("", sql).compile(), TOPOLOGY, "hub").to_json())
        self.fleet, self._patch = self.kind(folder), pytest.MonkeyPatch()
        self.fleet.on_ray = ("hub",)
        self._patch.setattr("gridcep.runtime.device.exchange.time", self.fleet)
        self._patch.setattr("gridcep.state.disk.AppendFile.sync", lambda _: None)
        try:
            self.fleet.run(sql, Deployment.from_json(path.read_text()), {"Places": PLACES})
            self.fleet.until(self.fleet.is_changed)
        except BaseException:
            self.crash()
            raise

    def play(self, events):
        self.fleet.feed(by_stream(events))
        self.fleet.settle()

    def checkpoint(self):
        for server in self.fleet.servers.values():
            server.checkpoint()

    def crash(self):
        self.fleet.close()
        self._patch.undo()

    def results(self):
        paths = sorted(self.fleet.folder.glob("*.jsonl"))
        return [f"{path.stem} {line}" for path in paths for line in path.read_text().splitlines()]


class Gateway(Devices):
    kind = Mixed


DRIVERS = {
    "serve": Served,
    "deploy": Deployed,
    "topology": DeployedOnTopology,
    "devices": Devices,
    "gateway": Gateway,
}


def first_part(driver):
    """Leaves a checkpoint, and a journal after it."""
    driver.play(FIRST[:80])
    driver.checkpoint()
    driver.play(FIRST[80:])
    return driver


def second_part(driver):
    """The results of both parts. Versions differ in how soon they give some."""
    try:
        driver.play(SECOND + LAST)
        return sorted(driver.results())
    finally:
        driver.crash()


def save(target):
    with tempfile.TemporaryDirectory() as folder, closing(tarfile.open(target, "w:xz")) as archive:
        for name, kind in DRIVERS.items():
            first_part(kind(Path(folder, name), SQL)).crash()
        Path(folder, "engine.snapshot").write_bytes(started(SQL).snapshot())
        Path(folder, "engine.json").write_text(json.dumps(later_results(started(SQL))))
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file() and path.name != "lock":
                archive.add(path, path.relative_to(folder))


if __name__ == "__main__":
    save(sys.argv[1])
