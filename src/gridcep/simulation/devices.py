"""The placed units at work: each node has one processor, and wires join the nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from gridcep.model.events import Batch
from gridcep.model.time import MILLISECOND
from gridcep.node.ends import Consumer
from gridcep.node.messages import Channel, Mark
from gridcep.node.unit import Unit, Work
from gridcep.placement.demands import has_state
from gridcep.placement.deployment import Deployment
from gridcep.runtime.channels import Data
from gridcep.runtime.wiring import Wiring
from gridcep.runtime.worker import DeadlockResolver, Worker, earliest
from gridcep.simulation.links import CreditedWire, Links, Route, Wire


@dataclass
class Device:
    node: Worker
    cpu: float
    working: bool = False
    busy_micros: float = 0.0
    peak_memory: int = 0
    # The most events that have waited here since this was last set back.
    deepest_queue: int = 0


class Devices:
    def __init__(self, wiring: Wiring, deployment: Deployment, links: Links, slack: int) -> None:
        self.wiring = wiring
        self.steps = 0
        # Called after each step of a unit that may have a deadline.
        self.on_step: Callable[[Unit], None] = lambda unit: None
        self._deployment = deployment
        self._links = links
        self._agenda = links.agenda
        self._slack = slack
        network = links.network
        self.by_name = {
            name: Device(node, network.nodes[network.index[name]].cpu) for name, node in wiring.nodes.items()
        }
        self._device_of = {
            unit: self.by_name[deployment.by_name[name].node] for name, unit in wiring.units.items()
        }
        self._wires: list[CreditedWire] = []
        # For each unit, the wires whose senders would like more credit.
        self._hungry: dict[Unit, dict[CreditedWire, None]] = {unit: {} for unit in wiring.units.values()}
        # Where events have had to wait for room.
        self._held_up: dict[Worker, None] = {}
        self._deadlock = DeadlockResolver()
        self._true_peaks: dict[Unit, int] = {}
        for crossing in wiring.crossings:
            sender, receiver = wiring.units[crossing.sender], wiring.units[crossing.receiver]
            route = Route(links, crossing.origin, crossing.destination)
            wire = CreditedWire(route, self._agenda, receiver, crossing.in_channel, slack)
            wire.on_frame = partial(self._arrive, wire)
            wire.on_room = partial(self._resume, sender)
            sender.connect(crossing.out_channel, wire)
            self._wires.append(wire)
        self.set_timed(True)

    def set_timed(self, timed: bool) -> None:
        """Without time there is no overload either, so nothing is shed for want of a processor."""
        self._agenda.timed = timed
        # Bulk swells the queues, so of an untimed stretch only the operators' state counts towards the peaks.
        if timed:
            for unit, peak in self._true_peaks.items():
                unit.counts.peak_memory = peak
        self._true_peaks = {} if timed else {unit: unit.counts.peak_memory for unit in self._device_of}
        for device in self.by_name.values():
            device.node.impatient = timed

    @contextmanager
    def in_bulk(self) -> Iterator[None]:
        """Lifts the bounds of the filters at the producers. They hold no state, and must be left drained."""
        fed_by_wire = {wire.unit for wire in self._wires}
        filters = (unit for unit in self._device_of if not has_state(unit.stage) and unit not in fed_by_wire)
        bounded = {unit: unit.limits for unit in filters if unit.limits.memory is not None}
        for unit, limits in bounded.items():
            unit.limits = replace(limits, memory=None)
        yield
        for unit, limits in bounded.items():
            unit.limits = limits

    def connect_consumer(self, unit_name: str, node: str, consumer: Consumer) -> None:
        unit = self.wiring.units[unit_name]
        origin = self._device_of[unit].node.name
        channel: Channel = consumer
        if origin != node:
            channel = wire = Wire(
                Route(self._links, origin, node), self._agenda, unit.limits.priority, self._slack
            )
            wire.arrive = consumer.send
            wire.on_room = partial(self._resume, unit)
            wire.serves = consumer.query.name
        unit.connect(f"{consumer.query.name}@{node}", channel)

    def produce(self, unit_name: str, batch: Batch | None, *marks: Mark) -> None:
        """What a producer hands to its source unit."""
        device = self._enter(self.wiring.units[unit_name])
        inlet = device.node.inlets[unit_name]
        if batch is not None:
            inlet.put(batch, self._agenda.now)
        for mark in marks:
            inlet.put_mark(mark)
        if inlet.queue:
            inlet.flush(self._agenda.now, impatient=self._agenda.timed)
            self._held_up[device.node] = None
        self._serve(device, measure=batch is not None)

    def longest_wait(self) -> float:
        """Of the events that are queued now."""
        queues = [
            in_channel.queue
            for unit in self.wiring.units.values()
            if unit.queued
            for in_channel in unit.in_channels
        ]
        queues += [queue for worker in self._blocked() for queue in worker.blocked_queues()]
        heads = (queue.head() for queue in queues)
        return max([self._links.backlog(), *(self._agenda.now - head.since for head in heads if head)])

    def stuck_at(self) -> int | None:
        """The earliest time of an event that waits for room."""
        stuck_at = earliest(worker.stuck_at for worker in self._blocked())
        if stuck_at is None and self._deadlock.is_over():
            for device in self.by_name.values():
                device.node.relax()
        return stuck_at

    def break_deadlock(self) -> None:
        """Frees what room there is. If that was tried and nothing has moved since, a bound cannot be kept."""
        if self._deadlock.has_failed(sum(device.node.moved for device in self.by_name.values())):
            fullest = [unit for device in self.by_name.values() if (unit := device.node.fullest())]
            raise max(fullest, key=Unit.pressure).overflow()
        for wire in self._wires:
            wire.revoke()
        for device in self.by_name.values():
            device.node.now = self._agenda.now
            device.node.stretch()
        for device in self.by_name.values():
            self._serve(device)

    def _blocked(self) -> list[Worker]:
        self._held_up = {worker: None for worker in self._held_up if any(worker.blocked_queues())}
        return list(self._held_up)

    def _enter(self, unit: Unit) -> Device:
        device = self._device_of[unit]
        device.node.now = self._agenda.now
        return device

    def _arrive(self, wire: CreditedWire, frame: Data) -> None:
        unit = wire.unit
        device, received = self._enter(unit), unit.counts.received
        wire.receiver.receive(frame)
        self._hungry[unit][wire] = None
        self._serve(device, measure=unit.counts.received > received)

    def _resume(self, unit: Unit) -> None:
        device = self._enter(unit)
        if unit.unsent or unit.name in device.node.inlets:
            device.node.resume(unit)
            self._serve(device)

    def _serve(self, device: Device, *, measure: bool = False) -> None:
        if measure:
            self._measure(device)
        while not device.working and (work := device.node.begin()) is not None:
            self.steps += 1
            micros = self._duration(work) / device.cpu
            device.busy_micros += micros
            if micros and self._agenda.timed:
                device.working = True
                self._agenda.at(self._agenda.now + micros, partial(self._finish, device, work, micros))
            else:
                self._complete(device, work, 0.0)
        for unit in device.node.units.values():
            if hungry := self._hungry[unit]:
                for wire in hungry:
                    wire.answer()
                self._hungry[unit] = {wire: None for wire in hungry if wire.receiver.owes_credit}

    def _finish(self, device: Device, work: Work, micros: float) -> None:
        device.working = False
        device.node.now = self._agenda.now
        self._complete(device, work, micros)
        self._serve(device)

    def _complete(self, device: Device, work: Work, micros: float) -> None:
        device.node.complete(work, micros)
        if work.unit.unsent:
            self._held_up[device.node] = None
        if work.unit.stage.needs_order:
            self.on_step(work.unit)
        if work.events or work.results:
            self._measure(device)

    def _duration(self, work: Work) -> float:
        """On the reference node. Passing a watermark on takes no time worth modelling."""
        if not (work.events or work.results):
            return 0.0
        placed = self._deployment.by_name[work.unit.name]
        return (placed.time_ms + placed.busy_ms * max(0, work.events - 1)) * MILLISECOND

    def _measure(self, device: Device) -> None:
        units = device.node.units.values()
        if self._agenda.timed:
            queued = sum(unit.queued + unit.unsent for unit in units)
            device.deepest_queue = max(device.deepest_queue, queued + device.node.backlog)
            memory = queued + sum(unit.state for unit in units)
        else:
            held = {unit: unit.operator.held() for unit in units}
            self._true_peaks |= {unit: max(events, self._true_peaks[unit]) for unit, events in held.items()}
            memory = sum(held.values())
        device.peak_memory = max(device.peak_memory, memory)
