"""The units of a small device, which run in this process."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from gridcep.compat.formats import device_state
from gridcep.model.state import State
from gridcep.node.clocks import Clocks
from gridcep.node.ends import admit
from gridcep.node.in_channel import InChannel, Owner
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Channel, End, Message
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.runtime.channels import Receiver
from gridcep.runtime.cluster.layout import lasting_name
from gridcep.runtime.device.carry import carried_units
from gridcep.runtime.device.engine import SIGN_OF_LIFE
from gridcep.runtime.device.region import Flow, Region
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.wiring import wire
from gridcep.runtime.worker import Worker
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer

_QUEUE_EVENTS = 32_768
# With this many events waiting to get in, units that may shed do so, and then intake stops.
LARGEST_BACKLOG = 20_000


class LocalUnits:
    """A unit waits for room in its channels, so it needs no word of the spools being full."""

    gives_credit = True

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock

    @property
    def backlog(self) -> int:
        return self.worker.backlog

    @property
    def is_idle(self) -> bool:
        worker = self.worker
        return not any(inlet.queue for inlet in worker.inlets.values()) and all(
            unit.is_idle for unit in worker.units.values()
        )

    def wire(self, region: Region, outputs: Mapping[Flow, Channel]) -> None:
        (name,) = region.here
        adjust = partial(replace, queue=_QUEUE_EVENTS)
        wiring = wire(region.plan, region.deployment, region.here, adjust, live=True, clock=self._clock)
        self.worker, self._region = wiring.nodes.get(name) or Worker(name, self._clock), region
        for flow, channel in outputs.items():
            self.worker.units[flow.sender].connect(flow.out_channel, channel)
        self._senders = {self.worker.units[flow.sender]: None for flow in outputs}
        self._restored = False

    def receiver(self, flow: Flow, epoch: int) -> Receiver:
        return Receiver(flow.name, epoch, self._in_channel(flow))

    def enter(self, source: Source, message: Message) -> None:
        ingress, now = self._region.sources[source.name.casefold()], self.worker.tick()
        parts: list[Any] = [message] * len(ingress.units)
        if isinstance(message, Clocks):
            parts = ingress.clocks_by_unit(message)
        elif isinstance(message, pa.RecordBatch):
            parts = ingress.events_by_unit(admit(source, message))
        for unit, part in zip(ingress.units, parts, strict=True):
            if not isinstance(part, pa.RecordBatch) or part.num_rows:
                self.worker.inlets[unit].feed(part, now)

    def hand_on(self, flow: Flow, message: Message) -> None:
        self._in_channel(flow).send(message)

    def run(self, micros: int | None) -> bool:
        worker = self.worker
        worker.tick()
        for unit in worker.units.values() if self._restored else self._senders:
            if self._restored or unit.unsent:
                worker.resume(unit)
        self._restored = False
        worker.work()
        if worker.backlog >= LARGEST_BACKLOG:
            worker.shed_backlog()
            worker.work()
        worker.break_deadlock(self._stuck)
        return False

    def settle(self) -> None:
        self.run(None)

    def is_busy(self, flow: Flow) -> bool:
        return flow.sender in self.worker.units and self.worker.units[flow.sender].unsent > 0

    def waiting(self, source: str) -> int:
        return self.worker.backlog

    def time_on(self, flow: Flow) -> int:
        return self._in_channel(flow).watermark

    def waits(self) -> dict[str, Waiting]:
        units = self.worker.units.items()
        return {name: Waiting.of(unit.deadline(), unit.furthest, unit.wakeup()) for name, unit in units}

    def incidents(self) -> Incidents:
        return self.worker.incidents()

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.worker.before_step = before_step

    def revive(self, cause: str | None) -> None:
        self.worker.work()
        troubled = self.worker.troubled
        failures = {unit: failure for unit in troubled if (failure := unit.faults.failure) is not None}
        for unit in troubled:
            if cause is None or failures.get(unit) == cause:
                unit.revive()
        for unit in failures:
            failure = unit.faults.failure
            for out_channel in unit.out_channels.values():
                out_channel.put_mark(SIGN_OF_LIFE if failure is None else End(failure))

    def snapshot(self) -> State:
        return {
            "manifest": self._region.manifest.to_state(),
            "stages": self._stages(),
            "units": {name: unit.snapshot() for name, unit in self.worker.units.items()},
            "inlets": {name: inlet.queue.snapshot() for name, inlet in self.worker.inlets.items()},
        }

    def restore(self, state: State) -> None:
        now, state = self.worker.tick(), device_state(state, self._region.manifest, self._stages())
        self._restore(carried_units(state, self.worker.units, self._region))
        for name, inlet in self.worker.inlets.items():
            inlet.queue.restore(state["inlets"][name], now)

    def inherit(self, state: State, old: Region, manifest: Manifest) -> None:
        region = self._region
        widths = {lasting_name(unit): [len(port) for port in unit.inputs] for unit in old.units}
        saved = {lasting_name(unit): state["units"][unit.name] | {"outlets": {}} for unit in old.units}
        carried = Transfer(manifest, region.plan, region.manifest, widths).units(saved)
        self._restore({u.name: carried[lasting_name(u)] for u in region.units if lasting_name(u) in carried})

    def status(self) -> dict[str, Any]:
        units = {name: unit.status() for name, unit in self.worker.units.items()}
        return {"units": units, "shed": self.worker.lost}

    def _restore(self, saved: Mapping[str, State]) -> None:
        for name, state in saved.items():
            self.worker.units[name].restore(state)
        # The next `run` resumes the units: results may be delivered only once the outputs are open.
        self._restored = True

    def _stages(self) -> dict[str, str]:
        return {name: unit.stage.id for name, unit in self.worker.units.items()}

    def _in_channel(self, flow: Flow) -> InChannel:
        assert flow.receiver is not None
        return self.worker.units[flow.receiver].in_channels[flow.in_channel]

    def _stuck(self) -> list[Unit]:
        """The units whose slowest channel has no room, or is fed by a unit that waits for this very one.

        No other node and no slower input can then be what they wait for.
        """
        stuck = []
        # For each input channel, the units that something before it waits for.
        awaited: dict[InChannel, set[Owner]] = {}
        for unit in self.worker.units.values():
            slowest = min(
                unit.in_channels, key=lambda in_channel: (in_channel.watermark, in_channel.queue.rows)
            )
            before = awaited.get(slowest, set())
            if unit.limits.memory is not None and not (unit.unsent or unit.queued or slowest.ended):
                is_full = not (slowest.credit or slowest.room())
                if is_full or unit in before:
                    stuck.append(unit)
            in_channels = {
                o.channel: o.queue.rows
                for o in unit.out_channels.values()
                if isinstance(o.channel, InChannel)
            }
            blocked = before | {in_channel.unit for in_channel, waiting in in_channels.items() if waiting}
            awaited |= dict.fromkeys(in_channels, blocked)
        return [unit for unit in stuck if not (unit.limits.lossy and unit.stretched)]
