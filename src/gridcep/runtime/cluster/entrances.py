"""Where events wait to enter a worker's share: those of the streams, and those that the driver relays."""

from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from gridcep.model.state import decode, encode
from gridcep.node.clocks import Clocks
from gridcep.node.ends import admit
from gridcep.node.messages import End, Loss, Message, Watermark
from gridcep.node.outlet import Outlet
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.names import entry_key
from gridcep.runtime.routing import among_producers


class Entrances:
    def __init__(self, plan: Plan, deployment: Deployment) -> None:
        self._plan, self._deployment = plan, deployment
        # For each stream that enters here, the way to each of its source units.
        self.streams: dict[str, dict[str, Outlet]] = {}
        # By channel.
        self.relayed: dict[str, Outlet] = {}
        # By stream or channel, the events that the driver has fed.
        self.fed: Counter[str] = Counter()

    def outlets(self) -> dict[str, Outlet]:
        """By their entry keys."""
        groups = (*self.streams.values(), self.relayed)
        return {entry_key(name): outlet for ways in groups for name, outlet in ways.items()}

    def backlog(self) -> dict[str, int]:
        waiting = {name: sum(way.queue.rows for way in ways.values()) for name, ways in self.streams.items()}
        return waiting | {name: outlet.queue.rows for name, outlet in self.relayed.items()}

    def feed(self, name: str, message: Message, now: int) -> None:
        self.fed[name] += message.num_rows if isinstance(message, pa.RecordBatch) else 0
        if name in self.relayed:
            _relay(self.relayed[name], message, now)
            return
        ways = self.streams[name]
        if isinstance(message, pa.RecordBatch):
            for unit, part in self._deployment.routing(name).split(admit(self._plan.source(name), message)):
                ways[unit].put(part, now)
        elif isinstance(message, Clocks):
            routing = self._deployment.routing(name)
            for unit, own in zip(routing.units, among_producers(message, routing), strict=True):
                ways[unit].put_mark(own)
        for outlet in ways.values():
            if isinstance(message, Watermark | End):
                outlet.put_mark(message)
            if outlet.queue:
                outlet.flush(now)

    def flush(self, now: int, *, impatient: bool = False) -> None:
        for outlet in self.outlets().values():
            outlet.flush(now, impatient=impatient)

    def snapshot(self) -> dict[str, bytes]:
        return {key: encode({"queue": outlet.queue.snapshot()}) for key, outlet in self.outlets().items()}

    def restore(self, saved: Mapping[str, bytes], now: int) -> None:
        for key, outlet in self.outlets().items():
            if key in saved:
                outlet.queue.restore(decode(saved[key])["queue"], now)
                outlet.flush(now)


def _relay(outlet: Outlet, message: Message, now: int) -> None:
    if isinstance(message, pa.RecordBatch):
        outlet.put(message, now)
    elif isinstance(message, Loss):
        outlet.channel.send(message)
    else:
        outlet.put_mark(message)
    outlet.flush(now)
