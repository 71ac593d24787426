"""One node's units, behind the interface that the live server drives."""

import hashlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import ProgramError
from gridcep.model.events import SEQ, VIOLATIONS, Batch, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import Consumer, Deliver, admit, built_in_events
from gridcep.node.lane import Lane
from gridcep.node.messages import End, Watermark
from gridcep.node.scheduler import Node
from gridcep.node.terms import terms_by_stage
from gridcep.node.unit import Unit
from gridcep.node.watch import Watch
from gridcep.placement.deployment import Routing
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.channels import Data, Receiver, Sender
from gridcep.runtime.device.outbound import Outbound
from gridcep.runtime.device.share import Flow, Share
from gridcep.runtime.device.spool import Spool
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.rules import is_built_in
from gridcep.runtime.wiring import wire

_QUEUE_EVENTS = 32_768
# With this many events waiting to get in, units that may shed do so, and then intake stops.
LARGEST_BACKLOG = 20_000


class Waiting(NamedTuple):
    """The earliest time that a rule further on waits for, and the furthest that others have brought it."""

    deadline: int = FOREVER
    lead: int = BEGINNING

    def joined(self, other: "Waiting") -> "Waiting":
        return Waiting(min(self.deadline, other.deadline), max(self.lead, other.lead))


@dataclass
class _Input:
    source: Source
    routing: Routing
    # Of the routing's units, the numbers of those that are here.
    here: list[int]
    watermark: int = BEGINNING
    events: int = 0


class DeviceEngine:
    def __init__(self, share: Share, folder: Path, deliver: Deliver, clock: Callable[[], int]) -> None:
        self.share = share
        self.watch = Watch()
        # What the nodes further on have said that they wait for, by channel.
        self.waits: dict[str, Waiting] = {}
        self._deliver, self._clock = deliver, clock
        wiring = wire(share.plan, share.deployment, [share.node], lambda t: replace(t, queue=_QUEUE_EVENTS))
        self.node = wiring.nodes.get(share.node) or Node(share.node)
        self._inlets = wiring.inlets
        self._inputs = {
            source.name.casefold(): self._input(source)
            for source in share.plan.sources
            if share.node in share.producers(source.name)
        }
        self._consumers = {
            flow.name: Consumer(share.plan.query(flow.query), self._receive) for flow in share.consumed
        }
        self.receivers = {flow.name: self._receiver(flow) for flow in share.incoming}
        self.outbounds = self._outbounds(folder)
        self._heard: deque[Data] = deque()
        self._restored = False
        for flow in share.outgoing:
            self.node.units[flow.sender].connect(flow.outlet, self.outbounds[flow.name])
        for flow in share.consumed:
            if flow.origin == share.node:
                self.node.units[flow.sender].connect(flow.outlet, self._consumers[flow.name])

    @property
    def backlog(self) -> int:
        return sum(inlet.queue.rows for inlet in self._inlets.values())

    def strangers(self, stream: str, batch: Batch) -> NDArray[np.bool_]:
        """The events whose key the placement gives by name to a producer on another node."""
        entry = self._inputs[stream.casefold()]
        routing = entry.routing
        if routing.key is None or len(entry.here) == len(routing.units):
            return np.zeros(batch.num_rows, np.bool_)
        keys = batch.column(routing.key).dictionary_encode(null_encoding="encode")
        elsewhere = [
            (key in routing.assign or key in routing.producers) and routing.owner(key) not in entry.here
            for key in keys.dictionary.cast(pa.string()).to_pylist()
        ]
        return np.take(np.array(elsewhere, np.bool_), np.asarray(keys.indices))

    def push(self, source: str, batch: Batch) -> None:
        if not batch.num_rows:
            return
        entry, now = self._inputs[source.casefold()], self._tick()
        routing, owners = entry.routing, np.full(batch.num_rows, entry.here[0])
        entry.events += batch.num_rows
        if len(entry.here) > 1:
            named = routing.owners(batch)
            owners = np.where(np.isin(named, entry.here), named, owners)
        # Each node counts its own events, and no two of a stream may have the same position.
        positions = pa.array(seqs(batch) * len(routing.units) + entry.here[0])
        batch = admit(entry.source, batch.set_column(batch.schema.get_field_index(SEQ), SEQ, positions))
        for number in entry.here:
            part = batch if len(entry.here) == 1 else batch.filter(pa.array(owners == number))
            if part.num_rows:
                self._inlets[routing.units[number]].put(part, now)

    def advance(self, source: str, watermark: int) -> None:
        entry = self._inputs[source.casefold()]
        if watermark > entry.watermark:
            entry.watermark = watermark
            for inlet in (self._inlets[entry.routing.units[number]] for number in entry.here):
                inlet.put_mark(Watermark(watermark))
                if watermark == FOREVER:
                    inlet.put_mark(End())

    def hear(self, frame: Data) -> None:
        """Like `push`, it only queues."""
        self._heard.append(frame)

    def run(self) -> None:
        self._tick()
        if self._restored:
            self._restored = False
            for unit in self.node.units.values():
                self.node.resume(unit)
        while self._heard:
            frame = self._heard.popleft()
            self.receivers[frame.channel].hear(frame)
        for flow in self.share.outgoing:
            if (outbound := self.outbounds[flow.name]).refused or self.node.units[flow.sender].unsent:
                outbound.refused = False
                self.node.resume(self.node.units[flow.sender])
        self._work()
        if self.backlog >= LARGEST_BACKLOG:
            self.node.shed_backlog()
            self._work()
        self._feed_built_ins()
        self._resolve_standstill()

    def deadline(self) -> int | None:
        deadlines = [unit.deadline() for unit in self.node.units.values()]
        deadlines += [waiting.deadline for waiting in self.waits.values()]
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def unit_waiting(self) -> dict[str, Waiting]:
        """For each unit, what it and all that follow it wait for."""
        found: dict[str, Waiting] = {}
        for name, unit in reversed(self.node.units.items()):
            marks = [lane.watermark for lane in unit.lanes if lane.watermark < FOREVER]
            deadline = unit.deadline()
            own = Waiting(FOREVER if deadline is None else deadline, max(marks, default=BEGINNING))
            for channel in (outlet.channel for outlet in unit.outlets.values()):
                if isinstance(channel, Lane):
                    own = own.joined(found[channel.unit.name])
                elif isinstance(channel, Outbound):
                    own = own.joined(self.waits.get(channel.sender.name, Waiting()))
            found[name] = own
        return found

    def stream_waiting(self) -> dict[str, Waiting]:
        """By name in lower case, for the streams that are read here."""
        units = self.unit_waiting()
        found = dict.fromkeys(self._inputs, Waiting())
        for name, entry in self._inputs.items():
            for number in entry.here:
                found[name] = found[name].joined(units[entry.routing.units[number]])
        return found

    def snapshot(self) -> State:
        parts = self._parts()
        return {
            **{kind: {name: part.snapshot() for name, part in parts[kind].items()} for kind in parts},
            "inlets": {name: inlet.queue.snapshot() for name, inlet in self._inlets.items()},
            "inputs": {name: [entry.watermark, entry.events] for name, entry in self._inputs.items()},
        }

    def restore(self, state: State) -> Changes:
        now = self._tick()
        for kind, parts in self._parts().items():
            for name, part in parts.items():
                part.restore(state[kind][name])
        for name, inlet in self._inlets.items():
            inlet.queue.restore(state["inlets"][name], now)
        for name, entry in self._inputs.items():
            entry.watermark, entry.events = state["inputs"][name]
        # The next `run` resumes the units: results may be delivered only once the outputs are open.
        self._restored = True
        return self.replan(self.share.plan)

    def replan(self, plan: Plan) -> Changes:
        def outline(plan: Plan) -> list[tuple[str, str]]:
            ends = [(query.name, query.stage.id) for query in plan.queries]
            return ends + [(source.name, source.id) for source in plan.sources]

        if outline(plan) != outline(self.share.plan):
            raise ProgramError(
                "A node of a placement cannot change its rules or tables. "
                "Place the application again, and start every node with a new --state."
            )
        return Changes(tuple(query.name for query in plan.queries), (), (), ())

    def status(self) -> dict[str, Any]:
        results = dict.fromkeys((flow.query for flow in self.share.consumed), 0)
        for consumer in self._consumers.values():
            results[consumer.query.name] += consumer.events
        return {
            "sources": {entry.source.name: {"events": entry.events} for entry in self._inputs.values()},
            "streams": {name: self.watch.status(name, events) for name, events in results.items()},
            "units": {name: unit.status() for name, unit in self.node.units.items()},
            "shed": sum(unit.counts.lost for unit in self.node.units.values()),
            "violations": [vars(violation) for violation in self.watch.violations],
        }

    def close(self) -> None:
        for outbound in self.outbounds.values():
            outbound.spool.close()

    def _parts(self) -> dict[str, dict[str, Any]]:
        return {
            "outbounds": self.outbounds,
            "units": self.node.units,
            "receivers": self.receivers,
            "consumers": self._consumers,
        }

    def _input(self, source: Source) -> _Input:
        routing = self.share.deployment.routing(source.name)
        return _Input(source, routing, [n for n, unit in enumerate(routing.units) if unit in self._inlets])

    def _receiver(self, flow: Flow) -> Receiver:
        lane = None if flow.receiver is None else self.node.units[flow.receiver].lanes[flow.lane]
        receiver = Receiver(flow.name, self.share.incarnation, lane or self._consumers[flow.name].send)
        # A broker keeps the order, so what is missing before a frame is lost, and all will come again.
        receiver.most_early = 0
        return receiver

    def _outbounds(self, folder: Path) -> dict[str, Outbound]:
        """The most urgent first."""
        placed, terms = self.share.deployment.by_name, terms_by_stage(self.share.plan)
        outbounds = {}
        for flow in sorted(self.share.outgoing, key=self._priority):
            if flow.receiver is None:
                sender = Sender(flow.name, self.share.incarnation, credit=FOREVER)
            else:
                lossy = terms[placed[flow.receiver].stage].lossy
                sender = Sender(flow.name, self.share.incarnation, lossy=lossy)
            spool = Spool(folder / hashlib.sha256(flow.name.encode()).hexdigest()[:12])
            outbounds[flow.name] = Outbound(sender, spool)
        return outbounds

    def _priority(self, flow: Flow) -> int:
        return self.node.units[flow.sender].terms.priority

    def _tick(self) -> int:
        self.node.now = self._clock()
        return self.node.now

    def _work(self) -> None:
        now = self._tick()
        for inlet in self._inlets.values():
            if inlet.queue:
                inlet.flush(now)
        while (work := self.node.begin()) is not None:
            started, now = now, self._tick()
            self.node.complete(work, now - started)
            now = self._tick()

    def _feed_built_ins(self) -> None:
        """Their time is the furthest that anything on this node has come, or that a rule waits for."""
        built_ins = [entry for name, entry in self._inputs.items() if is_built_in(name)]
        violations = [vars(violation) for violation in self.watch.take_new()]
        if not built_ins:
            return
        time = max(waiting.lead for waiting in self.unit_waiting().values())
        for entry in built_ins:
            if violations and entry.source.name == VIOLATIONS:
                stamp = max(time, entry.watermark, self._clock() if time == BEGINNING else BEGINNING)
                self.push(VIOLATIONS, built_in_events(entry.source, violations, stamp, entry.events))
            self.advance(entry.source.name, time)
        self._work()

    def _resolve_standstill(self) -> None:
        """Only where no other node and no slower input can be what a full unit waits for."""
        if not self._stuck():
            return
        self.node.stretch()
        self._work()
        self.node.relax()
        if stuck := [unit for unit in self._stuck() if not unit.terms.lossy]:
            raise max(stuck, key=Unit.pressure).overflow()

    def _stuck(self) -> list[Unit]:
        """The units whose slowest lane has no room, or is fed by a unit that waits for this very one."""
        stuck = []
        # For each lane, the units that something before it waits for.
        awaited: dict[Lane, set[Unit]] = {}
        for unit in self.node.units.values():
            slowest = min(unit.lanes, key=lambda lane: (lane.watermark, lane.queue.rows))
            before = awaited.get(slowest, set())
            if unit.terms.memory is not None and not (unit.unsent or unit.queued or slowest.ended):
                is_full = not (slowest.credit or slowest.room())
                stuck += [unit] if is_full or unit in before else []
            lanes = {o.channel: o.queue.rows for o in unit.outlets.values() if isinstance(o.channel, Lane)}
            blocked = before | {lane.unit for lane, waiting in lanes.items() if waiting}
            awaited |= dict.fromkeys(lanes, blocked)
        return stuck

    def _receive(self, query: Query, batch: Batch) -> None:
        """Latency counts from the event's own time, the only one that both ends know."""
        now = self._clock()
        self.watch.received(query, np.maximum(0, now - np.maximum(times(batch), 0)), now)
        self._deliver(query, batch)
