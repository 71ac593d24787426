"""The live server for a share of a placement, whose other nodes it meets on a broker.

A step commits as the server's does, with the frames that came among its messages. Then:
5. Append the units' output to the spools, with a note of what is to leave now, and sync them.
6. Send those frames, and receipts for what is in the journal.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, is_hidden, visible
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.channels import Data, unpack
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.ends import UNCHANGEABLE, Ends
from gridcep.runtime.device.engine import LARGEST_BACKLOG, DeviceEngine
from gridcep.runtime.device.exchange import CHANNELS, Exchange
from gridcep.runtime.device.settings import ShareSettings
from gridcep.runtime.device.share import listed
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.intake import Admission
from gridcep.runtime.live.pipeline import Pipeline
from gridcep.runtime.live.records import Arrival, Step
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import DRAIN_SECONDS, Server
from gridcep.runtime.live.store import has_checkpoint
from gridcep.state.capture import Capture, Captured
from gridcep.state.disk import replace_durably

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport

_log = logging.getLogger(__name__)

# Names the node and the placement that a state folder belongs to, and the format of its spools.
_IDENTITY_FILE, _FORMAT_VERSION = "node.json", 1


class _SharePipeline(Pipeline):
    engine: Ends

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        admission = super().admit(arrival, clock)
        if arrival.stream == CHANNELS:
            for reject in (reject for messages in arrival.messages for reject in messages.unreadable):
                admission.reject(str(reject.place), reject.cause, reject.text.encode())
        admission.batches = [self._own_events(admission, batch) for batch in admission.batches]
        return admission

    def process(self, step: Step, admissions: Sequence[Admission], clocks: Mapping[str, Clocks]) -> None:
        arrivals = (arrival for arrival in step.arrivals if arrival.stream == CHANNELS)
        for packet in (
            packet for each in arrivals for messages in each.messages for packet in messages.payloads
        ):
            for frame in unpack(packet):
                assert isinstance(frame, Data)
                self.engine.hear(frame)
        super().process(step, admissions, clocks)

    def position_of(self, stream: str, seq: int) -> int | None:
        return self.engine.share.entrances[stream.casefold()].position_of(seq)

    def fed_sources(self) -> dict[str, Source]:
        entrances = self.engine.share.entrances
        return {name: source for name, source in super().fed_sources().items() if name in entrances}

    def _own_events(self, admission: Admission, batch: Batch) -> Batch:
        """A rule that runs beside each producer would give wrong answers for a key of another one."""
        stream = admission.arrival.stream
        entrance = self.engine.share.entrances[stream.casefold()]
        strangers = entrance.strangers(batch)
        if not (count := int(strangers.sum())):
            return batch
        routing, totals = entrance.routing, self.intakes[stream.casefold()].counts
        misplaced = batch.filter(pa.array(strangers))
        owners = (routing.producers[owner] for owner in routing.owners(misplaced))
        for row, owner in zip(visible(misplaced).to_pylist(), owners, strict=True):
            cause = f"the placement reads the events of this {routing.key} on {owner}"
            admission.reject(admission.arrival.label, cause, msgspec.json.encode(row))
        admission.counts.accepted -= count
        totals.accepted, totals.rejected = totals.accepted - count, totals.rejected + count
        return batch.filter(pa.array(~strangers))


class ShareServer(Server, ABC):
    pipeline_type = _SharePipeline
    may_defer_sync = False

    def __init__(
        self, settings: ShareSettings, transport: "MqttTransport", clock: Callable[[], int] = wall_clock
    ) -> None:
        super().__init__(settings, self._engine_for, clock=clock)
        self.share, self._transport = settings.share, transport
        self._full = self._draining = False
        self._spooled_at_checkpoint = 0

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        super().run(on_ready)
        self._draining = True
        give_up_at, exchange = time.monotonic() + DRAIN_SECONDS, self.exchange
        while not (exchange.is_idle or exchange.is_behind) and time.monotonic() < give_up_at:
            if not self.step():
                time.sleep(0.01)
        self.checkpoint()
        if waiting := sum(outbound.waiting_events for outbound in self._engine.outbounds.values()):
            _log.warning("%d events for other nodes wait on disk for the next start.", waiting)
        if exchange.rejected:
            _log.info("%d packets on the channels' topic were rejected.", exchange.rejected)

    def step(self) -> bool:
        self.exchange.listen()
        self._note_fullness()
        more = super().step()
        self.retry(self.exchange.commit)
        return (self.exchange.speak() and not self.stalled) or more

    @property
    def has_unsaved_work(self) -> bool:
        """Only a checkpoint frees the disk of what has left."""
        return super().has_unsaved_work or self._spooled() != self._spooled_at_checkpoint

    def capture(self, capture: Capture) -> Captured | None:
        self.retry(self.exchange.commit)
        self._captured = [(each, each.cursor, each.spool.end) for each in self._engine.outbounds.values()]
        return super().capture(capture)

    def sync(self) -> None:
        for outbound, _, _ in self._captured:
            outbound.spool.sync()
        super().sync()

    def checkpointed(self) -> None:
        super().checkpointed()
        freed = [outbound.checkpointed(cursor) for outbound, cursor, _ in self._captured]
        self._spooled_at_checkpoint = sum(end for _, _, end in self._captured) if all(freed) else -1

    @property
    def health(self) -> str:
        return "stalled" if self._hindrance() else super().health

    def status_now(self) -> dict[str, Any]:
        status = super().status_now()
        for flow, cause in self._engine.stopped_queries():
            status["queries"][flow.query]["failure"] = cause
        return status | self._coverage() | {"stalled": status["stalled"] or self._hindrance()}

    @abstractmethod
    def _new_engine(self, spools: Path, deliver: Deliver) -> Ends: ...

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """Whose state the folder holds."""

    def _engine_for(self, plan: Plan, deliver: Deliver) -> Ends:
        self._engine = self._new_engine(self.settings.state / "spool", deliver)
        self._opened.callback(self._engine.close)
        self.exchange = Exchange(self._engine, self._transport, self.settings.outbox_bytes)
        return self._engine

    def recover(self, stack: ExitStack) -> None:
        self._opened = stack
        self._claim_folder()
        super().recover(stack)
        self.pipeline.waits = self._engine.stream_waiting
        # After a failure some of the journal's work is still to be repeated.
        for outbound in () if self.pipeline.trouble else self._engine.outbounds.values():
            outbound.recovered()
        self.inputs.append(Input(CHANNELS, CHANNELS, self._transport.label, self.exchange))

    def _edit(self, edit: Callable[[Rules], Rules], submitted: str, *, read_tables: bool) -> Changes:
        """Even a change of QoS alone, since the other nodes would not hear of it."""
        if edit(self.pipeline.rules) != self.pipeline.rules:
            raise ProgramError(UNCHANGEABLE)
        return super()._edit(edit, submitted, read_tables=read_tables)

    def _claim_folder(self) -> None:
        folder, share = self.settings.state, self.share
        identity = {"gridcep_node": _FORMAT_VERSION, **self._identity(), "placement": share.epoch}
        path, wanted = folder / _IDENTITY_FILE, msgspec.json.encode(identity)
        if not has_checkpoint(folder):
            replace_durably(path, wanted)
        elif not path.exists() or path.read_bytes() != wanted:
            raise ProgramError(
                f"{folder} holds the state of another node, placement or application than "
                f"{listed(share.here)} in this one. Use a new --state."
            )

    def _coverage(self) -> dict[str, Any]:
        share = self.share
        return {"covers": share.here, "elsewhere": share.elsewhere, "channels": self.exchange.status()}

    def _spooled(self) -> int:
        return sum(outbound.spool.end for outbound in self._engine.outbounds.values())

    def _hindrance(self) -> str | None:
        full = "the output that waits for other nodes has reached --outbox-limit"
        return self.exchange.fault or (full if self._full else None)

    def _note_fullness(self) -> None:
        """Frames are still heard while the spools are full, since it is their receipts that empty them."""
        was_full, self._full = self._full, self.exchange.full
        if self._full and not was_full:
            _log.error("Intake has stopped: %s.", self._hindrance())
        elif was_full and not self._full:
            _log.info("Intake goes on.")

    def is_held(self, stream: str) -> bool:
        if is_hidden(stream):
            return False
        is_ahead = self.pipeline.generator.is_ahead_of_peers(stream.casefold())
        must_wait = is_ahead and self.pipeline.waiting(stream) >= LARGEST_BACKLOG
        return self._full or self._draining or must_wait or super().is_held(stream)


class DeviceServer(ShareServer):
    """One node, whose units run in this process."""

    # A small device takes long to repeat a journal.
    largest_journal = 4 * 2**20

    def status_now(self) -> dict[str, Any]:
        return super().status_now() | self._identity()

    def _new_engine(self, spools: Path, deliver: Deliver) -> DeviceEngine:
        return DeviceEngine(self.share, spools, deliver, self._clock)

    def _identity(self) -> dict[str, Any]:
        return {"node": self.share.here[0]}
