"""A node's traffic with the others. To the server it is one more source, whose messages are frames."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from gridcep.connectors.live.contract import Delivery, Messages, Position
from gridcep.model.errors import DataError, Place
from gridcep.model.events import Reject
from gridcep.model.time import FOREVER
from gridcep.runtime.channels import Data, Receipt, pack
from gridcep.runtime.device.ends import Ends
from gridcep.runtime.device.outbound import Outbound
from gridcep.runtime.device.packets import Inspector, Wait, pack_waits
from gridcep.runtime.device.share import Flow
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


@dataclass
class _Line:
    """How an outgoing channel stands with its receiver."""

    outbound: Outbound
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
        return self.fault is None and (self.greeted or self.outbound.numbered > 0)


class Exchange:
    """In each step the server calls `listen`, polls and runs the engine, and calls `commit` and `speak`."""

    def __init__(self, engine: Ends, transport: "MqttTransport", spool_bytes: float) -> None:
        self.rejected = 0
        self._engine, self._transport, self._spool_bytes = engine, transport, spool_bytes
        self._inspector = Inspector(engine.share)
        self._incoming = {flow.name: flow for flow in engine.share.incoming}
        flows = {flow.name: flow for flow in engine.share.outgoing}
        self._lines = {
            name: _Line(out, flows[name], time.monotonic()) for name, out in engine.outbounds.items()
        }
        self._frames: list[bytes] = []
        self._frame_bytes = 0
        self._rejects: list[Reject] = []
        self._connections = 0
        self._owed: set[str] = set()
        self._waits: dict[str, tuple[Wait, float]] = {}
        self._looked_at = 0.0
        # Work that no input causes must be a step of the journal too, or recovery would not repeat it.
        self._has_work = True

    @property
    def connected(self) -> bool:
        return self._transport.connected

    @property
    def full(self) -> bool:
        return sum(line.outbound.waiting_bytes for line in self._lines.values()) >= self._spool_bytes

    @property
    def fault(self) -> str | None:
        return next((line.fault for line in self._lines.values() if line.fault), None)

    @property
    def is_idle(self) -> bool:
        return all(line.outbound.is_idle for line in self._lines.values())

    @property
    def is_behind(self) -> bool:
        return any(self._is_held_up(line, time.monotonic()) for line in self._lines.values())

    def open(self, position: Position) -> None:
        self._transport.open()

    def fileno(self) -> int:
        return self._transport.fileno()

    def poll(self) -> Delivery:
        frames, rejects, has_work = self._frames, self._rejects, self._has_work
        self._frames, self._frame_bytes, self._rejects, self._has_work = [], 0, [], False
        return Delivery([Messages(frames, unreadable=rejects)] if frames or rejects or has_work else ())

    def acknowledge(self) -> None:
        """Receipts follow in `speak`, once the engine has made room."""

    def close(self) -> None:
        self._transport.close()

    def listen(self) -> None:
        now = time.monotonic()
        if self._connections != self._transport.connections:
            self._connections = self._transport.connections
            self._owed.update(self._incoming)
            for line in self._lines.values():
                line.repeat_at, line.silence = now, _FIRST_SILENCE
        for origin, destination, packet in self._transport.take():
            try:
                self._hear(origin, packet, now)
            except DataError as error:
                self._reject(origin, destination, packet, str(error))
        full = self.full
        for name, line in self._lines.items():
            outbound = line.outbound
            if outbound.is_idle:
                line.moved_at = now
            outbound.spilling = not full and (outbound.has_backlog or self._is_held_up(line, now))
            self._has_work = self._has_work or (outbound.refused and outbound.room() > 0)
            if now - line.wait_heard_at > _FORGET_WAITS:
                self._engine.waits.pop(name, None)

    def commit(self) -> None:
        """After an OSError it may be called again."""
        for line in self._lines.values():
            if self.connected and line.is_open:
                line.outbound.commit(beyond_credit=line.outbound.lossy and line.denied)
                line.denied = False
            else:
                line.outbound.write()

    def speak(self) -> bool:
        """Says whether the engine has gained room, so that another step should follow at once."""
        if not self.connected:
            return False
        now = time.monotonic()
        self._send_receipts()
        # Asked first, so that the frames say where credit is wanted.
        rooms = [line.outbound.room() for line in self._lines.values() if line.outbound.refused]
        for line in self._lines.values():
            self._send_frames(line, now)
        if now - self._looked_at >= _LOOK_FOR_WAITS:
            self._looked_at = now
            self._send_waits(now)
        return any(rooms)

    def status(self) -> dict[str, Any]:
        outgoing = {
            name: {
                "to": line.flow.destination,
                "events": line.outbound.events,
                "waiting": line.outbound.waiting_events,
                "waiting_bytes": line.outbound.waiting_bytes,
                "unacknowledged_messages": line.outbound.sender.unacknowledged,
                "too_large": line.outbound.too_large,
                "failure": line.fault,
            }
            for name, line in self._lines.items()
        }
        incoming = {
            name: {"from": self._incoming[name].origin, "events": receiver.events}
            for name, receiver in self._engine.receivers.items()
        }
        return {"outgoing": outgoing, "incoming": incoming, "rejected_packets": self.rejected}

    def _is_held_up(self, line: _Line, now: float) -> bool:
        return not self.connected or now - line.moved_at > _SPILL_AFTER

    def _hear(self, origin: str, packet: bytes, now: float) -> None:
        for frame in self._inspector.read(origin, packet):
            if isinstance(frame, Data):
                self._hear_data(frame)
            elif isinstance(frame, Receipt):
                self._hear_receipt(self._lines[frame.channel], frame, now)
            else:
                self._lines[frame.channel].wait_heard_at = now
                self._engine.waits[frame.channel] = Waiting(frame.deadline, frame.lead, frame.wakeup)

    def _hear_data(self, frame: Data) -> None:
        """Every frame gets an answer, or its sender could not tell a full receiver from a dead one."""
        self._owed.add(frame.channel)
        # While intake stands still, what does not fit is left to the replay.
        if self._frame_bytes < _BYTES_PER_POLL:
            self._frames.append(pack([frame]))
            self._frame_bytes += len(self._frames[-1])

    def _hear_receipt(self, line: _Line, receipt: Receipt, now: float) -> None:
        outbound = line.outbound
        if not outbound.acknowledged <= receipt.messages <= outbound.numbered:
            self._note_fault(line, receipt)
            return
        line.fault, line.greeted = None, True
        if not outbound.hear(receipt):
            line.denied = not outbound.sender.unacknowledged and self._is_held_up(line, now)
        else:
            line.moved_at = now
            line.silence = max(_FIRST_SILENCE, line.silence * 0.75)
            line.repeat_at = now + line.silence
        if line.probing:
            line.probing = False
            outbound.sender.replay()

    def _note_fault(self, line: _Line, receipt: Receipt) -> None:
        lost = line.flow.origin if receipt.messages > line.outbound.numbered else line.flow.destination
        if line.fault is None:
            line.fault = f"{lost} has forgotten part of the channel {receipt.channel}"
            _log.error(
                "%s, as if its --state were new or a copy. Output waits on disk. "
                "Put that folder back, or start every node with a new one.",
                line.fault,
            )

    def _reject(self, origin: str, destination: str, packet: bytes, cause: str) -> None:
        self.rejected += 1
        if len(self._rejects) < _REJECTS_PER_POLL:
            place = Place(self._transport.topic(origin[:_SHOWN_BYTES], destination))
            shown = packet[:_SHOWN_BYTES].decode(errors="backslashreplace")
            self._rejects.append(Reject(CHANNELS, place, cause[:500], shown))

    def _send_receipts(self) -> None:
        due: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
        for name, receiver in self._engine.receivers.items():
            if (receipt := receiver.receipt(0 if name in self._owed else 1)) is not None:
                due[self._incoming[name].way_back].append(receipt)
        self._owed.clear()
        for way, receipts in due.items():
            self._transport.send(*way, pack(receipts))

    def _send_frames(self, line: _Line, now: float) -> None:
        """After a silence one frame goes again, and the rest only once that is answered."""
        outbound = line.outbound
        sender = outbound.sender
        if outbound.is_idle and line.is_open:
            line.repeat_at = now + line.silence
        elif now >= line.repeat_at:
            sender.replay()
            frame = sender.frame(1) if line.is_open else None
            self._send(line.flow, frame or Data(sender.name, sender.epoch, 0, []))
            line.probing = True
            line.silence = min(2 * line.silence, _LONGEST_SILENCE)
            line.repeat_at = now + line.silence
        if line.is_open and not line.probing:
            for frame in outbound.frames():
                self._send(line.flow, frame)

    def _send(self, flow: Flow, frame: Data) -> None:
        self._transport.send(flow.origin, flow.destination, pack([frame]))

    def _send_waits(self, now: float) -> None:
        flows = [flow for flow in self._incoming.values() if flow.receiver is not None]
        # A deadline that a channel has passed must not hide a later one, which may be what holds it up.
        waiting_after, due = cache(self._engine.unit_waiting), defaultdict(list)
        for flow in flows:
            assert flow.receiver is not None
            deadline, lead, wakeup = waiting_after(self._engine.time_on(flow))[flow.receiver]
            wait = over = Wait(flow.name, self._engine.share.epoch, *Waiting())
            if deadline < FOREVER:
                wait = Wait(flow.name, over.epoch, deadline, lead)
            wait = msgspec.structs.replace(wait, wakeup=wakeup)
            told, told_at = self._waits.get(flow.name, (over, now))
            if wait != told or (wait != over and now - told_at >= _REPEAT_WAITS):
                self._waits[flow.name] = wait, now
                due[flow.way_back].append(wait)
        for way, waits in due.items():
            self._transport.send(*way, pack_waits(waits))
