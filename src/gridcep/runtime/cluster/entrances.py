"""Where events wait to enter a worker's share: those of the streams, and those that the driver relays."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pyarrow as pa

from gridcep.model.state import decode, encode
from gridcep.node.clocks import Clocks
from gridcep.node.ends import admit, fitted
from gridcep.node.in_channel import InChannel
from gridcep.node.messages import Message
from gridcep.node.out_channel import OutChannel
from gridcep.node.unit import Unit
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.names import entry_key
from gridcep.runtime.cluster.readers.steps import Merge, Part, contents, merge_key
from gridcep.runtime.routing import among_producers
from gridcep.runtime.worker import Worker


class Entrances:
    def __init__(self, plan: Plan, deployment: Deployment, worker: Worker) -> None:
        self._plan, self._deployment, self._worker = plan, deployment, worker
        # For each stream that enters here, the way to each of its source units.
        self.streams: dict[str, dict[str, OutChannel]] = {}
        # By channel.
        self.relayed: dict[str, OutChannel] = {}
        # By stream or channel, the events that the driver has fed.
        self.fed: Counter[str] = Counter()
        # By stream, what merges its readers' steps. Those wait in `_held` while the driver needs rest.
        self._merges: dict[str, Merge] = {}
        self._held: list[Part] | None = []

    def out_channels(self) -> dict[str, OutChannel]:
        """By their entry keys."""
        groups = (*self.streams.values(), self.relayed)
        return {entry_key(name): out_channel for ways in groups for name, out_channel in ways.items()}

    def backlog(self) -> dict[str, int]:
        waiting = {name: sum(way.queue.rows for way in ways.values()) for name, ways in self.streams.items()}
        return waiting | {name: out_channel.queue.rows for name, out_channel in self.relayed.items()}

    def feed(self, name: str, message: Message, now: int) -> None:
        self.fed[name] += message.num_rows if isinstance(message, pa.RecordBatch) else 0
        if name in self.relayed:
            self.relayed[name].feed(message, now)
        else:
            self._enter(name, message, now)

    def read(self, parts: Sequence[Part]) -> None:
        if self._held is None:
            for part in parts:
                merge = self._merges.get(self._plan.source(part.stream).name)
                if part.previous not in (None, merge and merge.offsets.get(part.reader)):
                    raise WorkerLost(f"A step of the reader on {part.reader} has not arrived.")
                self.take(part)
        else:
            self._held += parts

    def hold(self, *, held: bool) -> None:
        waiting, self._held = self._held or [], [] if held else None
        self.read(waiting)

    def take(self, part: Part) -> None:
        source, now = self._plan.source(part.stream), self._worker.tick()
        events, clocks = contents(part)
        # It may have been read before the rules changed.
        events = None if events is None else fitted(events, source)
        for message in self._merges.setdefault(source.name, Merge()).take(part, events, clocks):
            self._enter(source.name, message, now)
        if (unit := self._worker.units.get(next(iter(self.streams[source.name])))) is not None:
            _count_as_filtered(unit, part.filtered)

    def _enter(self, name: str, message: Message, now: int) -> None:
        ways, routing = self.streams[name], self._deployment.routing(name)
        if isinstance(message, pa.RecordBatch):
            events = admit(self._plan.source(name), message)
            # If producers took turns in a live run, a device's events could overtake each other.
            is_whole = routing.key is None and self._worker.clock is not None
            for unit, part in [(routing.units[0], events)] if is_whole else routing.split(events):
                ways[unit].put(part, now)
        elif isinstance(message, Clocks):
            for unit, own in zip(routing.units, among_producers(message, routing), strict=True):
                ways[unit].put_mark(own)
        else:
            for out_channel in ways.values():
                out_channel.feed(message, now)

    def snapshot(self) -> dict[str, bytes]:
        merges = {merge_key(name): encode(merge.snapshot()) for name, merge in self._merges.items()}
        return merges | {
            key: encode({"queue": way.queue.snapshot()}) for key, way in self.out_channels().items()
        }

    def restore(self, saved: Mapping[str, bytes]) -> None:
        for key, out_channel in self.out_channels().items():
            if key in saved:
                out_channel.queue.restore(decode(saved[key])["queue"], self._worker.tick())
        for name in self.streams:
            if merge_key(name) in saved:
                self._merges[name] = Merge()
                self._merges[name].restore(decode(saved[merge_key(name)]))
        self._worker.admit()


def _count_as_filtered(source: Unit, events: int) -> None:
    """The reader has done the work of the filters that follow the source."""
    in_channels = (out_channel.channel for out_channel in source.out_channels.values())
    source.counts.emitted += events
    for unit in (
        source,
        *(in_channel.unit for in_channel in in_channels if isinstance(in_channel, InChannel)),
    ):
        if isinstance(unit, Unit):
            unit.counts.received += events
            unit.counts.processed += events
