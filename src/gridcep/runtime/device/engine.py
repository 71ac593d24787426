"""One node's units, behind the interface that the live server drives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gridcep.compat.formats import device_state
from gridcep.model.events import VIOLATIONS, Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver, admit, built_in_events
from gridcep.node.incidents import Incidents
from gridcep.node.lane import Lane, Owner
from gridcep.node.messages import End, Message, Watermark
from gridcep.node.unit import Unit
from gridcep.runtime.channels import Receiver
from gridcep.runtime.device.carry import carried_units
from gridcep.runtime.device.ends import SIGN_OF_LIFE, Ends
from gridcep.runtime.device.share import Flow, Share
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.reach import is_built_in
from gridcep.runtime.wiring import wire
from gridcep.runtime.worker import Worker

_QUEUE_EVENTS = 32_768
# With this many events waiting to get in, units that may shed do so, and then intake stops.
LARGEST_BACKLOG = 20_000


@dataclass
class _Input:
    watermark: int = BEGINNING
    events: int = 0


class DeviceEngine(Ends):
    def __init__(self, share: Share, folder: Path, deliver: Deliver, clock: Callable[[], int]) -> None:
        super().__init__(share, folder, deliver, clock)
        (name,) = share.here
        adjust = partial(replace, queue=_QUEUE_EVENTS)
        wiring = wire(share.plan, share.deployment, share.here, adjust, live=True, clock=clock)
        self.node = wiring.nodes.get(name) or Worker(name, clock)
        self._inlets = self.node.inlets
        self._inputs = {stream: _Input() for stream in share.entrances}
        self._restored = False
        for flow in share.incoming:
            target = self._consumers[flow.name].send if flow.receiver is None else self._lane(flow)
            self._connect(flow, Receiver(flow.name, share.epoch, target))
        for flow in share.outgoing:
            self.node.units[flow.sender].connect(flow.outlet, self.outbounds[flow.name])
        for flow in share.consumed:
            if flow.origin == name:
                self.node.units[flow.sender].connect(flow.outlet, self._consumers[flow.name])

    @property
    def backlog(self) -> int:
        return self.node.backlog

    def push(self, source: str, batch: Batch) -> None:
        if not batch.num_rows:
            return
        entrance, now = self.share.entrances[source.casefold()], self.node.tick()
        self._inputs[source.casefold()].events += batch.num_rows
        self._read_times.note(source.casefold(), batch)
        owners = entrance.owners(batch) if len(entrance.here) > 1 else None
        batch = admit(entrance.source, entrance.renumbered(batch))
        for number, unit in zip(entrance.here, entrance.units, strict=True):
            part = batch if owners is None else batch.filter(pa.array(owners == number))
            if part.num_rows:
                self._inlets[unit].put(part, now)

    def advance(self, source: str, watermark: int) -> None:
        entry = self._inputs[source.casefold()]
        if watermark > entry.watermark:
            entry.watermark = watermark
            for unit in self.share.entrances[source.casefold()].units:
                self._inlets[unit].put_mark(Watermark(watermark))
                if watermark == FOREVER:
                    self._inlets[unit].put_mark(End())

    def tell(self, source: str, clocks: Clocks) -> None:
        entrance = self.share.entrances[source.casefold()]
        self._read_times.note(source.casefold(), clocks)
        for unit, own in zip(entrance.units, entrance.clocks_by_unit(clocks), strict=True):
            self._inlets[unit].put_mark(own)

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        entrance = self.share.entrances.get(stream.casefold())
        if rows and entrance is not None and is_built_in(entrance.source):
            entry, time = self._inputs[stream.casefold()], self._present()
            stamp = max(time, entry.watermark, self._clock() if time == BEGINNING else BEGINNING)
            self.push(stream, built_in_events(entrance.source, rows, stamp, entry.events))

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.node.before_step = before_step

    def run(self) -> None:
        self.node.tick()
        if self._restored:
            self._restored = False
            self.node.resume_all()
        self._take_frames()
        for flow in self.share.outgoing:
            if (outbound := self.outbounds[flow.name]).refused or self.node.units[flow.sender].unsent:
                outbound.refused = False
                self.node.resume(self.node.units[flow.sender])
        self.node.work()
        if self.backlog >= LARGEST_BACKLOG:
            self.node.shed_backlog()
            self.node.work()
        self._feed_built_ins()
        self.node.break_deadlock(self._stuck)
        units = self.node.units
        self._read_times.rest(lambda flow: flow.sender in units and units[flow.sender].unsent > 0)

    def time_on(self, flow: Flow) -> int:
        return self._lane(flow).watermark

    def snapshot(self) -> State:
        return {
            **self._snapshot_parts(),
            "manifest": self.share.manifest.to_state(),
            "stages": self._stages(),
            "units": {name: unit.snapshot() for name, unit in self.node.units.items()},
            "inlets": {name: inlet.queue.snapshot() for name, inlet in self._inlets.items()},
            "inputs": {name: [entry.watermark, entry.events] for name, entry in self._inputs.items()},
        }

    def restore(self, state: State) -> Changes:
        now = self.node.tick()
        state = device_state(state, self.share.manifest, self._stages())
        self._restore_parts(state)
        for name, saved in carried_units(state, self.node.units, self.share).items():
            self.node.units[name].restore(saved)
        for name, inlet in self._inlets.items():
            inlet.queue.restore(state["inlets"][name], now)
        for name, entry in self._inputs.items():
            entry.watermark, entry.events = state["inputs"][name]
        # The next `run` resumes the units: results may be delivered only once the outputs are open.
        self._restored = True
        return self.replan(self.share.plan)

    def status(self) -> dict[str, Any]:
        sources = {name: entrance.source.name for name, entrance in self.share.entrances.items()}
        return {
            **self._result_status(),
            "sources": {sources[name]: {"events": entry.events} for name, entry in self._inputs.items()},
            "units": {name: unit.status() for name, unit in self.node.units.items()},
            "shed": self.node.lost,
        }

    def _own_waiting(self) -> dict[str, Waiting]:
        return {
            name: Waiting.of(unit.deadline(), unit.furthest, unit.wakeup())
            for name, unit in self.node.units.items()
        }

    def _own_incidents(self) -> Incidents:
        return self.node.incidents()

    def _revive(self, cause: str | None) -> None:
        self.node.work()
        failures = {
            unit: failure for unit in self.node.troubled if (failure := unit.faults.failure) is not None
        }
        for unit in self.node.troubled:
            if cause is None or failures.get(unit) == cause:
                unit.revive()
        for unit in failures:
            failure = unit.faults.failure
            for outlet in unit.outlets.values():
                outlet.put_mark(SIGN_OF_LIFE if failure is None else End(failure))

    def _hand_on(self, flow: Flow, message: Message) -> None:
        self._lane(flow).send(message)

    def _stages(self) -> dict[str, str]:
        return {name: unit.stage.id for name, unit in self.node.units.items()}

    def _lane(self, flow: Flow) -> Lane:
        assert flow.receiver is not None
        return self.node.units[flow.receiver].lanes[flow.lane]

    def _present(self) -> int:
        """The furthest that anything on this node has come, or that a rule waits for."""
        return max(waiting.lead for waiting in self.unit_waiting().values())

    def _feed_built_ins(self) -> None:
        built_ins = [each.source for each in self.share.entrances.values() if is_built_in(each.source)]
        self.report(VIOLATIONS, [vars(violation) for violation in self.watch.take_new()])
        for source in built_ins:
            self.advance(source.name, self._present())
        if built_ins:
            self.node.work()

    def _stuck(self) -> list[Unit]:
        """The units whose slowest lane has no room, or is fed by a unit that waits for this very one.

        No other node and no slower input can then be what they wait for.
        """
        stuck = []
        # For each lane, the units that something before it waits for.
        awaited: dict[Lane, set[Owner]] = {}
        for unit in self.node.units.values():
            slowest = min(unit.lanes, key=lambda lane: (lane.watermark, lane.queue.rows))
            before = awaited.get(slowest, set())
            if unit.terms.memory is not None and not (unit.unsent or unit.queued or slowest.ended):
                is_full = not (slowest.credit or slowest.room())
                if is_full or unit in before:
                    stuck.append(unit)
            lanes = {o.channel: o.queue.rows for o in unit.outlets.values() if isinstance(o.channel, Lane)}
            blocked = before | {lane.unit for lane, waiting in lanes.items() if waiting}
            awaited |= dict.fromkeys(lanes, blocked)
        return [unit for unit in stuck if not (unit.terms.lossy and unit.stretched)]
