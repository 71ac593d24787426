"""The modelled network: how long a message takes, and the channels that cross it."""

import random
from collections.abc import Callable
from functools import partial

import numpy as np

from gridcep.model.events import LEAST_URGENT, PRIORITY, Batch, visible
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.node.messages import Loss, Mark, Message
from gridcep.node.unit import Unit
from gridcep.placement.network import Network
from gridcep.runtime.channels import Data, Receipt, Receiver, Sender
from gridcep.simulation.agenda import Agenda
from gridcep.simulation.faults import Fault


class Links:
    """A link carries one message at a time, the most urgent first, as the QoS paper assumes of its network.

    A message waits for the fullest link of its route, and is then stored and forwarded at every hop.
    """

    def __init__(
        self, network: Network, agenda: Agenda, faults: list[Fault], seed: int, *, fifo: bool
    ) -> None:
        self.network = network
        self.agenda = agenda
        self.faults = [fault for fault in faults if fault.link >= 0]
        self.fifo = fifo
        self.chance = random.Random(seed)
        # The time of the first event, from which faults count.
        self.origin = 0
        self.bits = np.zeros(len(network.links))
        # For each priority and link: when it has sent all that is at least as urgent.
        self.free_at = np.full((LEAST_URGENT + 1, len(network.links)), float(BEGINNING))

    def backlog(self) -> float:
        return float(self.free_at.max(initial=BEGINNING)) - self.agenda.now


class Route:
    def __init__(self, links: Links, origin: str, destination: str) -> None:
        network = links.network
        self._links = links
        self._hops = np.array(network.route(origin, destination), np.int64)
        self._latency = float(network.latency[self._hops].sum()) * MILLISECOND
        self._jitter = sum(network.links[hop].jitter_ms for hop in self._hops) * MILLISECOND
        self._narrow = self._hops[np.isfinite(network.bandwidth[self._hops])]
        self._faults = [fault for fault in links.faults if fault.link in self._hops]
        # On the slowest link; zero if none is limited.
        self.micros_per_bit = SECOND / float(network.bandwidth[self._hops].min(initial=np.inf))

    def carry(self, bits: int = 0, priority: int = 0) -> tuple[float, float]:
        """When a message sent now has cleared the route's slowest link, and when it arrives."""
        links = self._links
        links.bits[self._hops if bits else []] += bits
        now = links.agenda.now
        if not links.agenda.timed:
            return now, now
        start, latency, slowed = self._under_faults(now)
        cleared = sent = float(start)
        if bits and len(self._narrow):
            sending = bits * SECOND / links.network.bandwidth[self._narrow]
            for fault in slowed:
                sending[self._narrow == fault.link] *= fault.factor
            level = 0 if links.fifo else priority
            free_at = np.maximum(links.free_at[level:, self._narrow], start)
            links.free_at[level:, self._narrow] = free_at + sending
            cleared, sent = float((free_at[0] + sending).max()), float(free_at[0].max() + sending.sum())
        return cleared, sent + latency + (self._jitter and links.chance.uniform(0, self._jitter))

    def _under_faults(self, now: int) -> tuple[int, float, list[Fault]]:
        """A cut link loses nothing: what is sent meanwhile leaves when it is back."""
        if not self._faults:
            return now, self._latency, []
        elapsed = now - self._links.origin
        for fault in sorted(self._faults, key=lambda fault: fault.start):
            if fault.kind == "cut" and fault.start <= elapsed < fault.end:
                elapsed = fault.end
        slowed = [
            fault for fault in self._faults if fault.kind == "slow" and fault.start <= elapsed < fault.end
        ]
        extra = sum(self._links.network.latency[fault.link] * (fault.factor - 1) for fault in slowed)
        return self._links.origin + elapsed, self._latency + extra * MILLISECOND, slowed


class Wire:
    """A FIFO channel across the network. It has no room while its route is backed up by more than `slack`."""

    # A sender holds its events back for a full link, even for a receiver that sheds.
    lossy = False

    def __init__(self, route: Route, agenda: Agenda, priority: int, slack: int) -> None:
        self.arrive: Callable[[Message], None] = lambda message: None
        self.on_room: Callable[[], None] = lambda: None
        # The stage or query at the far end, and what has been sent to it.
        self.serves = ""
        self.bits = 0
        self._route = route
        self._agenda = agenda
        self._priority = priority
        self._slack = slack
        self._last_arrival = float(BEGINNING)
        self._backed_up = False
        self._bits_per_event = 512.0

    def room(self) -> int:
        if self._backed_up:
            return 0
        if not (self._route.micros_per_bit and self._agenda.timed):
            return FOREVER
        return max(1, int(self._slack / self._route.micros_per_bit / self._bits_per_event))

    def send(self, message: Message) -> None:
        if isinstance(message, Mark | Loss):
            _, arrival = self._route.carry()
        else:
            bits = 8 * (visible(message).nbytes + 8 * message.num_rows)
            self.bits += bits
            self._bits_per_event = bits / message.num_rows
            cleared, arrival = self._route.carry(bits, self._priority_of(message))
            if cleared > self._agenda.now + self._slack and not self._backed_up:
                self._backed_up = True
                self._agenda.at(cleared - self._slack / 2, self._clear)
        self._last_arrival = max(arrival, self._last_arrival)
        self._agenda.at(self._last_arrival, self._delivery(message))

    def _delivery(self, message: Message) -> Callable[[], None]:
        return partial(self.arrive, message)

    def _clear(self) -> None:
        self._backed_up = False
        self.on_room()

    def _priority_of(self, batch: Batch) -> int:
        if PRIORITY not in batch.schema.names:
            return self._priority
        return int(np.asarray(batch.column(PRIORITY).fill_null(self._priority)).min())


class CreditedWire(Wire):
    """A wire into an input channel. It carries the frames and receipts of the real channel protocol."""

    def __init__(self, route: Route, agenda: Agenda, unit: Unit, in_channel: int, slack: int) -> None:
        super().__init__(route, agenda, unit.limits.priority, slack)
        self.unit, self.serves = unit, unit.stage.id
        self.on_frame: Callable[[Data], None] = lambda frame: None
        self._sender, self.receiver = Sender("", 0), Receiver("", 0, unit.in_channels[in_channel])
        self._sender.packs = False
        if self.receiver.lends_ahead:
            # The channel was opened before the first event.
            self.receiver.receive(Data("", 0, 0, [], wants_credit=True))
            if (receipt := self.receiver.receipt()) is not None:
                self._sender.receive(receipt)

    def room(self) -> int:
        if self.unit.limits.lossy and self._agenda.timed:
            return super().room()
        if not (credit := self._sender.room()) and (request := self._sender.frame()) is not None:
            self._agenda.at(self._route.carry()[1], partial(self.on_frame, request))
        return min(credit, super().room())

    def answer(self) -> None:
        """At the receiver: sends what credit it can."""
        if (receipt := self.receiver.receipt(every=FOREVER)) is not None:
            self._agenda.at(self._route.carry()[1], partial(self._credit, receipt))

    def revoke(self) -> None:
        """Only at a deadlock, when nothing is on its way."""
        self._sender.revoke()
        self.receiver.revoke()

    def _delivery(self, message: Message) -> Callable[[], None]:
        self._sender.send(message)
        frame = self._sender.frame()
        assert frame is not None
        self._sender.forget()
        return partial(self.on_frame, frame)

    def _credit(self, receipt: Receipt) -> None:
        if self._sender.receive(receipt):
            self.on_room()
