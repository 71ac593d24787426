"""A node's traffic with the others. To the server it is one more source, whose messages are frames."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from gridcep.connectors.live.contract import Delivery, Messages, Position
from gridcep.model.errors import DataError, Place
from gridcep.model.events import Reject
from gridcep.model.time import FOREVER
from gridcep.runtime.channels import Data, Receipt, pack
from gridcep.runtime.device.agreement import Pause
from gridcep.runtime.device.durable import DurableChannel
from gridcep.runtime.device.engine import RegionEngine
from gridcep.runtime.device.packets import Note, Validator, Wait, pack_note, pack_waits
from gridcep.runtime.device.peers import Reports
from gridcep.runtime.device.region import Flow
from gridcep.runtime.live.reader import Waiting

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport

_log = logging.getLogger(__name__)

CHANNELS = "$channels"

# In seconds. The silence after which a frame is sent again doubles from the first to the longest.
_FIRST_SILENCE, _LONGEST_SILENCE = 0.5, 8.0
_SPILL_AFTER = 1.0
_LOOK_FOR_WAITS, _REPEAT_WAITS, _FORGET_WAITS = 0.2, 2.0, 6.0
_BYTES_PER_POLL = 8 * 2**20
_REJECTS_PER_POLL = 1_000
_SHOWN_BYTES = 100


class NoteWriter(Protocol):
    def messages(self, now: float) -> Iterator[tuple[str, Note]]:
        """What is due, each with the node that it is for."""


@dataclass
class _Link:
    """How an outgoing channel stands with its receiver."""

    channel: DurableChannel
    flow: Flow
    # When it was last idle or made progress.
    moved_at: float
    repeat_at: float = 0.0
    silence: float = _FIRST_SILENCE
    # While it is set, the channel has sent one frame again and waits for an answer.
    probing: bool = False
    # Whether the receiver has ever answered, and whether its last answer ended a long wait with no credit.
    greeted: bool = False
    denied: bool = False
    wait_heard_at: float = 0.0
    fault: str | None = None

    @property
    def is_open(self) -> bool:
        """A new state folder asks first, or its numbers could pass for those of a lost one."""
        return self.fault is None and (self.greeted or self.channel.numbered > 0)


class Exchange:
    """In each step the server calls `receive`, polls and runs the engine, and calls `commit` and `send`."""

    def __init__(self, engine: RegionEngine, transport: "MqttTransport", spool_bytes: float) -> None:
        self.rejected = 0
        self._engine, self._transport, self._spool_bytes = engine, transport, spool_bytes
        self._rejects: list[Reject] = []
        self.reset()

    def reset(self) -> None:
        """For the channels that the engine has now."""
        engine = self._engine
        self._validator = Validator(engine.region, engine.version)
        self._incoming = {flow.name: flow for flow in engine.region.incoming}
        flows = {flow.name: flow for flow in engine.region.outgoing}
        self._links = {
            name: _Link(out, flows[name], time.monotonic()) for name, out in engine.outgoing.items()
        }
        self._frames: list[bytes] = []
        self._frame_bytes = 0
        self.has_notes = False
        self._connections = 0
        self._owed: set[str] = set()
        self._waits: dict[str, tuple[Wait, float]] = {}
        self._looked_at = 0.0
        # Work that no input causes must be a step of the journal too, or recovery would not repeat it.
        self.has_work = True

    @property
    def connected(self) -> bool:
        return self._transport.connected

    @property
    def full(self) -> bool:
        return sum(link.channel.waiting_bytes for link in self._links.values()) >= self._spool_bytes

    @property
    def fault(self) -> str | None:
        return next((link.fault for link in self._links.values() if link.fault), None)

    @property
    def is_idle(self) -> bool:
        return all(link.channel.is_idle for link in self._links.values())

    @property
    def is_behind(self) -> bool:
        return any(self._is_held_up(link, time.monotonic()) for link in self._links.values())

    def open(self, position: Position) -> None:
        self._transport.open()

    def fileno(self) -> int:
        return self._transport.fileno()

    def poll(self) -> Delivery:
        frames, rejects, has_work = self._frames, self._rejects, self.has_work
        self._frames, self._frame_bytes, self._rejects, self.has_work = [], 0, [], False
        self.has_notes = False
        return Delivery([Messages(frames, unreadable=rejects)] if frames or rejects or has_work else ())

    def acknowledge(self) -> None:
        """Receipts follow in `send`, once the engine has made room."""

    def close(self) -> None:
        self._transport.close()

    def receive(self, take_note: Callable[[str, Note, float], None]) -> None:
        now = time.monotonic()
        if self._connections != self._transport.connections:
            self._connections = self._transport.connections
            self._owed.update(self._incoming)
            for link in self._links.values():
                link.repeat_at, link.silence = now, _FIRST_SILENCE
        for origin, destination, packet in self._transport.take():
            try:
                self._receive(origin, packet, now, take_note)
            except DataError as error:
                self._reject(origin, destination, packet, str(error))
        full = self.full
        for name, link in self._links.items():
            channel = link.channel
            if channel.is_idle:
                link.moved_at = now
            channel.spilling = not full and (channel.has_backlog or self._is_held_up(link, now))
            self.has_work = self.has_work or (channel.refused and channel.room() > 0)
            if now - link.wait_heard_at > _FORGET_WAITS:
                self._engine.waits.pop(name, None)

    def commit(self) -> None:
        """After an OSError it may be called again."""
        for link in self._links.values():
            if self.connected and link.is_open:
                link.channel.commit(beyond_credit=link.channel.lossy and link.denied)
                link.denied = False
            else:
                link.channel.write()

    def send(self) -> bool:
        """Says whether the engine has gained room, so that another step should follow at once."""
        if not self.connected:
            return False
        now = time.monotonic()
        self._send_receipts()
        # Asked first, so that the frames say where credit is wanted.
        rooms = [link.channel.room() for link in self._links.values() if link.channel.refused]
        for link in self._links.values():
            self._send_frames(link, now)
        if now - self._looked_at >= _LOOK_FOR_WAITS:
            self._looked_at = now
            self._send_waits(now)
        return any(rooms)

    def journal(self, note: Pause | Reports) -> None:
        """Has the next step take it."""
        self._frames.append(pack_note(0, note))
        self.has_work = self.has_notes = True

    def send_notes(self, *writers: NoteWriter) -> None:
        for writer in writers:
            for node, note in writer.messages(self.now()):
                self._transport.send(
                    self._engine.region.here[0], node, pack_note(self._engine.version.epochs[0], note)
                )

    def now(self) -> float:
        return time.monotonic()

    def status(self) -> dict[str, Any]:
        outgoing = {
            name: {
                "to": link.flow.destination,
                "events": link.channel.events,
                "waiting": link.channel.waiting_events,
                "waiting_bytes": link.channel.waiting_bytes,
                "unacknowledged_messages": link.channel.sender.unacknowledged,
                "too_large": link.channel.too_large,
                "failure": link.fault,
            }
            for name, link in self._links.items()
        }
        incoming = {
            name: {"from": self._incoming[name].origin, "events": receiver.events}
            for name, receiver in self._engine.incoming.items()
        }
        return {"outgoing": outgoing, "incoming": incoming, "rejected_packets": self.rejected}

    def _is_held_up(self, link: _Link, now: float) -> bool:
        return not self.connected or now - link.moved_at > _SPILL_AFTER

    def _receive(
        self, origin: str, packet: bytes, now: float, take_note: Callable[[str, Note, float], None]
    ) -> None:
        for frame in self._validator.read(origin, packet, is_paused=bool(self._engine.pause.attempt)):
            if isinstance(frame, Data):
                self._receive_data(frame)
            elif isinstance(frame, Receipt):
                self._receive_receipt(self._links[frame.channel], frame, now)
            elif isinstance(frame, Wait):
                self._links[frame.channel].wait_heard_at = now
                self._engine.waits[frame.channel] = Waiting(frame.deadline, frame.lead, frame.wakeup)
            else:
                take_note(origin, frame, now)

    def _receive_data(self, frame: Data) -> None:
        """Every frame gets an answer, or its sender could not tell a full receiver from a dead one."""
        self._owed.add(frame.channel)
        # While intake stands still, what does not fit is left to the replay.
        if self._frame_bytes < _BYTES_PER_POLL:
            self._frames.append(pack([frame]))
            self._frame_bytes += len(self._frames[-1])

    def _receive_receipt(self, link: _Link, receipt: Receipt, now: float) -> None:
        channel = link.channel
        if not channel.acknowledged <= receipt.messages <= channel.numbered:
            self._note_fault(link, receipt)
            return
        link.fault, link.greeted = None, True
        if not channel.receive(receipt):
            link.denied = not channel.sender.unacknowledged and self._is_held_up(link, now)
        else:
            link.moved_at = now
            link.silence = max(_FIRST_SILENCE, link.silence * 0.75)
            link.repeat_at = now + link.silence
        if link.probing:
            link.probing = False
            channel.sender.replay()

    def _note_fault(self, link: _Link, receipt: Receipt) -> None:
        lost = link.flow.origin if receipt.messages > link.channel.numbered else link.flow.destination
        if link.fault is None:
            link.fault = f"{lost} has forgotten part of the channel {receipt.channel}"
            _log.error(
                "%s, as if its --state were new or a copy. Output waits on disk. "
                "Put that folder back, or start every node with a new one.",
                link.fault,
            )

    def _reject(self, origin: str, destination: str, packet: bytes, cause: str) -> None:
        self.rejected += 1
        if len(self._rejects) < _REJECTS_PER_POLL:
            place = Place(self._transport.topic(origin[:_SHOWN_BYTES], destination))
            shown = packet[:_SHOWN_BYTES].decode(errors="backslashreplace")
            self._rejects.append(Reject(CHANNELS, place, cause[:500], shown))

    def _send_receipts(self) -> None:
        due: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
        for name, receiver in self._engine.incoming.items():
            if (receipt := receiver.receipt(0 if name in self._owed else 1)) is not None:
                due[self._incoming[name].way_back].append(receipt)
        self._owed.clear()
        for way, receipts in due.items():
            self._transport.send(*way, pack(receipts))

    def _send_frames(self, link: _Link, now: float) -> None:
        """After a silence one frame goes again, and the rest only once that is answered."""
        channel = link.channel
        sender = channel.sender
        if channel.is_idle and link.is_open:
            link.repeat_at = now + link.silence
        elif now >= link.repeat_at:
            sender.replay()
            frame = sender.frame(1) if link.is_open else None
            self._send(link.flow, frame or Data(sender.name, sender.epoch, 0, []))
            link.probing = True
            link.silence = min(2 * link.silence, _LONGEST_SILENCE)
            link.repeat_at = now + link.silence
        if link.is_open and not link.probing:
            for frame in channel.frames():
                self._send(link.flow, frame)

    def _send(self, flow: Flow, frame: Data) -> None:
        self._transport.send(flow.origin, flow.destination, pack([frame]))

    def _send_waits(self, now: float) -> None:
        flows = [flow for flow in self._incoming.values() if flow.receiver is not None]
        waiting_after, due = cache(self._engine.unit_waiting), defaultdict(list)
        for flow in flows:
            assert flow.receiver is not None
            deadline, lead, wakeup = waiting_after(self._engine.units.time_on(flow))[flow.receiver]
            wait = over = Wait(flow.name, self._engine.epoch, *Waiting())
            if deadline < FOREVER:
                wait = Wait(flow.name, over.epoch, deadline, lead)
            wait = msgspec.structs.replace(wait, wakeup=wakeup)
            told, told_at = self._waits.get(flow.name, (over, now))
            if wait != told or (wait != over and now - told_at >= _REPEAT_WAITS):
                self._waits[flow.name] = wait, now
                due[flow.way_back].append(wait)
        for way, waits in due.items():
            self._transport.send(*way, pack_waits(waits))
