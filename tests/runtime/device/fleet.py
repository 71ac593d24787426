"""A placed application whose nodes run in this process, step by step, over a transport that tests control."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa

import gridcep
from gridcep.cli.live_options import side_routes, table_readers
from gridcep.connectors.live.address import Address
from gridcep.connectors.topology.network import parse_topology
from gridcep.formats.options import ReadOptions
from gridcep.formats.writers import json_lines
from gridcep.placement.application import place_application
from gridcep.plan.basic import Source
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.region import producers
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.device.settings import RegionSettings
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing

STREAMS = """
CREATE STREAM Cover (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Voltage (ts TIMESTAMP, place TEXT, voltage DOUBLE) TIME ts;
"""
TAMPER = f"""{STREAMS}
CREATE STREAM Low AS SELECT place, voltage FROM Voltage WHERE voltage < 207;
CREATE STREAM Suspected AS SELECT place, c.meter, c.ts AS opened, v.ts AS seen
FROM SEQUENCE (Cover c, Voltage v) PARTITION BY place WITHIN 2 MINUTES;
"""
TOPOLOGY = """
nodes: {east: {memory: 100000}, west: {memory: 100000}, hub: {memory: 100000}, control: {memory: 100000}}
links:
  - {a: east, b: hub, latency: 5 ms}
  - {a: west, b: hub, latency: 5 ms}
  - {a: hub, b: control, latency: 5 ms}
producers: {Cover: east, Voltage: west}
consumers: {Low: control, Suspected: control}
"""


def at(second):
    return (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=second)).isoformat()


class Load:
    """Old events on both streams, among them equal times and honest identical ones."""

    def __init__(self, seed=1):
        self.sent = {"Cover": [], "Voltage": []}
        self._chance = random.Random(seed)
        self._second = 0

    def burst(self, count):
        chance, events = self._chance, {"Cover": [], "Voltage": []}
        for _ in range(count):
            self._second += chance.choice([0, 1, 1, 7])
            ts, places = at(self._second), [f"p{chance.randrange(6)}" for _ in range(2)]
            events["Cover"].append({"ts": ts, "meter": f"m{chance.randrange(50)}", "place": places[0]})
            reading = {"ts": ts, "place": places[1], "voltage": chance.choice([190.5, 230.5])}
            events["Voltage"] += [reading] * chance.choice([1, 1, 2])
        return self._noted(events)

    def last(self):
        """Events that match nothing, and settle all before them. One place alone could have a fast clock."""
        places, second = [f"p{number}" for number in range(6)], self._second + 1_000
        covers = [{"ts": at(second + 1), "meter": "m", "place": place} for place in places]
        readings = [{"ts": at(second), "place": place, "voltage": 230.5} for place in places]
        return self._noted({"Cover": covers, "Voltage": readings})

    def expected(self, sql, query, **tables):
        inputs = {stream: pa.Table.from_pylist(events) for stream, events in self.sent.items()}
        batches = gridcep.query(sql, select=query, **inputs, **tables).to_batches()
        return sorted(line.decode() for batch in batches for line in json_lines(batch, "UTC"))

    def _noted(self, events):
        for stream, burst in events.items():
            self.sent[stream] += burst
        return events


def lines(path):
    return sorted(path.read_text().splitlines()) if path.exists() else []


def placed(plan, topology, inner_node=None, limit=None):
    """With `inner_node`, all that needs order runs there, within `limit`."""
    deployment = place_application(plan, parse_topology(topology), method="greedy")
    stages = {stage.id: stage for stage in plan.stages}

    def moved(unit):
        stage = stages[unit.stage]
        if inner_node is None or isinstance(stage, Source) or not stage.needs_order:
            return unit
        return replace(unit, node=inner_node, memory_limit=limit or unit.memory_limit)

    return replace(deployment, units=tuple(map(moved, deployment.units)))


class Post:
    """A `MqttTransport` without a broker."""

    label = "post"

    def __init__(self, fleet, nodes):
        self.connections = 1
        self._fleet, self._nodes = fleet, nodes

    @property
    def connected(self):
        return self._fleet.cut.isdisjoint(self._nodes)

    def open(self):
        self.take()

    def close(self):
        pass

    def fileno(self):
        return None

    def topic(self, origin, destination):
        return f"{destination}/{origin}"

    def send(self, origin, destination, packet):
        fleet = self._fleet
        assert origin in self._nodes
        if not fleet.cut & {origin, destination} and fleet.chance.random() >= fleet.loss:
            fleet.mail[destination].append((origin, packet))
            fleet.carried.append((origin, destination, packet))

    def take(self):
        mail = self._fleet.mail
        return [(origin, node, packet) for node in self._nodes for origin, packet in mail.pop(node, [])]


def _is_calm(server):
    return server.exchange.is_idle and not server.pipeline.busy


class Fleet:
    """It is also the nodes' steady clock, which moves a twentieth of a second in each round."""

    def __init__(self, folder):
        self.folder = folder
        self.chance = random.Random(0)
        self.servers = {}
        self.mail = defaultdict(list)
        self.carried = []
        self.cut = set()
        self.loss = 0
        # Whether each process writes the results of all queries, later ones too, to one file.
        self.writes_all = False
        self.seconds = 0.0
        self.clock = wall_clock

    def monotonic(self):
        return self.seconds

    def deploy(self, sql=TAMPER, topology=TOPOLOGY, inner_node="hub", limit=None, tables=None, **settings):
        return self.run(
            sql, placed(Rules("", sql).compile(), topology, inner_node, limit), tables, **settings
        )

    def run(self, sql, deployment, tables=None, evidence=False, **settings):
        self.rules = Rules("app.sql", sql, evidence=evidence, supervised="controllers" in settings)
        self.plan, self.deployment = self.rules.compile(), deployment
        self._tables = tables or {}
        self.placement = self.folder / "given.json"
        self.placement.write_text(deployment.to_json())
        self._settings = {"timing": Timing(idle=None), "checkpoint_seconds": 1e6, **settings}
        for node in self.processes():
            self.start(node)
        return self

    def processes(self):
        return sorted({end.node for end in (*self.deployment.units, *self.deployment.consumers)})

    def start(self, node, state=None):
        settings = self.settings([node], self.folder / (state or node))
        self.servers[node] = RegionServer(
            settings, Post(self, [node]), self.supervision([node]), self.clock
        ).__enter__()

    def supervision(self, nodes):
        return None

    def settings(self, nodes, state):
        queries = {end.query for end in self.deployment.consumers if end.node in nodes}
        placed, consumed = self.deployment.by_name, {end.query for end in self.deployment.consumers}
        for query, units in self.deployment.outputs.items():
            queries |= {query for unit in units if placed[unit].node in nodes} - consumed
        outputs = [Route(name, Address("file", str(self.folder / f"{name}.jsonl"))) for name in queries]
        if self.writes_all:
            outputs = [Route("*", Address("file", str(self.folder / f"all-{nodes[0]}.jsonl")))]
        own = (name for name in self._tables if producers(self.deployment, name)[0] in nodes)
        return RegionSettings(
            self.rules,
            state,
            outputs=[*outputs, *side_routes(None, None, state)],
            tables=table_readers([f"{name}={self._tables[name]}" for name in own], ReadOptions()),
            has_api=True,
            placement=self.placement,
            nodes=sorted(nodes),
            **self._settings,
        )

    def kill(self, node):
        self.servers.pop(node).__exit__()

    def post(self, node, stream, events):
        server = self.servers[node]
        taken = server.post(stream, [json.dumps(event).encode() for event in events])
        server.step()
        return taken.result(0)

    def feed(self, events):
        self.post("east", "Cover", events["Cover"])
        self.post("west", "Voltage", events["Voltage"])

    def round(self, count=1):
        for _ in range(count):
            self.seconds += 0.05
            for server in self.servers.values():
                server.step()

    def settle(self):
        calm = 0
        for _ in range(5_000):
            self.round()
            calm = calm + 1 if all(map(_is_calm, self.servers.values())) else 0
            if calm == 3:
                return
        raise AssertionError({node: self.status(node)["channels"] for node in self.servers})

    def give(self, node, sql=None):
        """Edits a node's program, and does as SIGHUP does."""
        rules = self.rules = replace(self.rules, text=sql or self.rules.text)
        given = self.servers[node].reload(lambda: rules)
        self.until(given.done)
        return given.result()

    def change(self, sql=None):
        changes = [self.give(node, sql) for node in self.servers]
        self.until(self.is_changed)
        return changes[0]

    def is_changed(self):
        rules = [server.coverage()["rules"] for server in self.servers.values()]
        return all(each == rules[0] and not (each["staged"] or each["paused"]) for each in rules)

    def until(self, condition):
        for _ in range(5_000):
            if condition():
                return
            self.round()
        raise AssertionError({node: server.coverage() for node, server in self.servers.items()})

    def all_results(self):
        """By query, if it `writes_all`."""
        found = defaultdict(list)
        for row in (json.loads(line) for path in self.folder.glob("all-*.jsonl") for line in lines(path)):
            found[row.pop("_stream")].append(row)
        return found

    def status(self, node):
        return self.servers[node].status_now()

    def results(self, query):
        return lines(self.folder / f"{query}.jsonl")

    def close(self):
        for node in list(self.servers):
            self.kill(node)


def driven(fleet, monkeypatch):
    """The body of a fixture."""
    monkeypatch.setattr("gridcep.runtime.device.exchange.time", fleet)
    # No test with it loses power.
    monkeypatch.setattr("gridcep.state.disk.AppendFile.sync", lambda _: None)
    yield fleet
    fleet.close()
