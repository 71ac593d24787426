"""Nodes under a clock that the test moves, for fleets of meters that send in real time."""

import json
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

from gridcep.connectors.live.contract import Messages
from gridcep.model.time import SECOND, to_micros
from gridcep.placement import application
from gridcep.placement.copies import splittable
from gridcep.runtime.live.records import Arrival
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing
from tests.fleet.fleets import rows
from tests.runtime.device.fleet import placed
from tests.runtime.gateway.mixed import GATEWAY
from tests.runtime.live.rig import START, at
from tests.services import read_lines

NODES = ("east", "west")
NETWORK = """
nodes: {east: {}, west: {}, hub: {}, control: {}}
links:
  - {a: east, b: hub, latency: 5 ms}
  - {a: west, b: hub, latency: 5 ms}
  - {a: hub, b: control, latency: 5 ms}
"""


def node_of(meter):
    return NODES[int(meter[1:]) % 2]


def placement(sql, *, key=False, beside=False, plan=None):
    """Each stream has both producers. Rules with state run at the hub, or `beside` each producer."""
    plan = plan or Rules("", sql).compile()
    routed = {"key": "meter", "assign": {f"m{number}": node_of(f"m{number}") for number in range(10)}}
    streams = [source.name for source in plan.sources if not source.is_table]
    producers = {name: {"nodes": NODES} | (routed if beside else {}) for name in streams}
    consumers = {query.name: "control" for query in plan.queries}
    topology = f"{NETWORK}producers: {json.dumps(producers)}\nconsumers: {json.dumps(consumers)}"
    with patch.object(
        application, "splittable", lambda *given, keyed: splittable(*given, keyed=keyed if beside else ())
    ):
        deployment = placed(plan, topology)
    copies = Counter(unit.stage for unit in deployment.units)
    units = (u if copies[u.stage] > 1 or not u.inputs else replace(u, node="hub") for u in deployment.units)
    routings = (replace(r, **routed) if key and r.stream in streams else r for r in deployment.routings)
    return replace(deployment, units=tuple(units), routings=tuple(routings))


class Timed:
    def __init__(self, fleet, sql, deployment, tables=None, *, topics=False):
        self.fleet, self.second, self._topics = fleet, 0.0, topics
        fleet.clock = lambda: to_micros(START) + round(self.second * SECOND)
        fleet.run(sql, deployment, tables, timing=Timing())

    def go_to(self, second):
        while self.second < second:
            self.second = min(second, self.second + 0.25)
            self.fleet.seconds += 0.2
            self.fleet.round()

    def send(self, stream, event):
        server, meter = self.server(node_of(event["meter"])), event["meter"]
        messages = Messages([json.dumps(event).encode()], origins=[f"meters/{meter}"] * self._topics)
        taken = server._request(server._posts, Arrival(stream, "http", "http", [messages]))
        server.step()
        assert taken.result(0).counts.rejected == 0

    def process(self, node):
        return node if node in self.fleet.servers else GATEWAY

    def server(self, node):
        return self.fleet.servers[self.process(node)]

    def status(self, node):
        return self.server(node).status_now()

    def restart(self, node):
        process = self.process(node)
        self.fleet.kill(process)
        self.fleet.start(process)

    def hang_up(self, node):
        """As SIGHUP does."""
        server = self.server(node)
        done = server.reload(lambda: self.fleet.rules)
        server.step()
        done.result(0)

    def report(self, seconds, meters, offsets=None, **columns):
        """Each meter sends once a second."""
        for second in seconds:
            self.go_to(second)
            for meter in meters:
                ts = at(second + (offsets or {}).get(meter, 0))
                self.send("R", {"ts": ts, "meter": meter, "feeder": "f", "v": 5, **columns})

    def rows(self, query):
        return rows(read_lines(self.fleet.folder / f"{query}.jsonl"))
