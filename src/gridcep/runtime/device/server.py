"""The live server for one node of a placement.

A step commits as the server's does, with the frames that came among its messages. Then:
5. Append the units' output to the spools, with a note of what is to leave now, and sync them.
6. Send those frames, and receipts for what is in the journal.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from gridcep.connectors.live.contract import Delivery
from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, is_hidden, visible
from gridcep.node.ends import Deliver
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.channels import Data, unpack
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.engine import LARGEST_BACKLOG, DeviceEngine
from gridcep.runtime.device.exchange import CHANNELS, Exchange
from gridcep.runtime.device.share import Share, listed
from gridcep.runtime.live.contract import EVERY_QUERY
from gridcep.runtime.live.disk import replace_durably
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.intake import Admission
from gridcep.runtime.live.pipeline import Pipeline, live_sources
from gridcep.runtime.live.records import Arrival, Step
from gridcep.runtime.live.rules import is_built_in
from gridcep.runtime.live.server import DRAIN_SECONDS, Server
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.store import has_checkpoint
from gridcep.runtime.live.timekeeper import CURRENT_WITHIN, PATIENCE

if TYPE_CHECKING:
    from gridcep.connectors.live.carrier import Carrier

_log = logging.getLogger(__name__)

# Names the node and the placement that a state folder belongs to, and the format of its spools.
_IDENTITY_FILE, _FORMAT_VERSION = "node.json", 1
# Recovery holds the journal in memory.
_LARGEST_JOURNAL = 4 * 2**20


@dataclass(frozen=True)
class DeviceSettings(Settings):
    share: Share = field(kw_only=True)

    def check_inputs(self, plan: Plan) -> None:
        """This node needs a way in for its own producers and a way out for its own consumers, and no more."""
        share, node = self.share, self.share.node
        fed = {route.stream.casefold() for route in self.inputs}
        for name in (*(route.stream for route in self.inputs), *self.tables):
            source = plan.source(name)
            if node not in (nodes := share.producers(source.name)):
                raise ProgramError(f"The placement reads {source.name} on {listed(nodes)}, not on {node}.")
        live = live_sources(plan)
        for name in fed - (live.keys() - self.tables.keys()):
            raise ProgramError(f"{plan.source(name).name} cannot take a live input. A table needs --table.")
        for stage in upstream(query.stage for query in plan.queries):
            if (
                isinstance(stage, Source)
                and not is_built_in(stage.name)
                and node in share.producers(stage.name)
            ):
                name = stage.name.casefold()
                if not (name in fed or name in self.tables or (self.has_api and name in live)):
                    flag = f"--table {stage.name}=PATH" if stage.is_table else f"--input {stage.name}=URL"
                    raise ProgramError(f"The placement reads {stage.name} on {node}. Start it with {flag}.")
        self._check_outputs(plan)

    def _check_outputs(self, plan: Plan) -> None:
        share, node = self.share, self.share.node
        named = {route.stream for route in self.outputs if not is_hidden(route.stream)}
        taken = {plan.query(name).name for name in named - {EVERY_QUERY}}
        for query in sorted(taken):
            if node not in (nodes := share.consumers(query)):
                raise ProgramError(f"The placement delivers {query} to {listed(nodes)}, not to {node}.")
        for end in share.deployment.consumers:
            if end.node == node and not (end.query in taken or EVERY_QUERY in named or self.has_api):
                raise ProgramError(
                    f"The placement delivers {end.query} to {node}. "
                    f"Start it with --output {end.query}=PATH_OR_URL."
                )


class _DevicePipeline(Pipeline):
    engine: DeviceEngine

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        admission = super().admit(arrival, clock)
        if arrival.stream == CHANNELS:
            for reject in (reject for messages in arrival.messages for reject in messages.unreadable):
                admission.reject(str(reject.place), reject.cause, reject.text.encode())
        admission.batches = [self._own_events(admission, batch) for batch in admission.batches]
        return admission

    def process(self, step: Step, admissions: Sequence[Admission]) -> None:
        arrivals = (arrival for arrival in step.arrivals if arrival.stream == CHANNELS)
        for packet in (
            packet for each in arrivals for messages in each.messages for packet in messages.payloads
        ):
            for frame in unpack(packet):
                assert isinstance(frame, Data)
                self.engine.hear(frame)
        super().process(step, admissions)

    def fed_sources(self) -> dict[str, Source]:
        share = self.engine.share
        return {
            name: source
            for name, source in super().fed_sources().items()
            if share.node in share.producers(name)
        }

    def _own_events(self, admission: Admission, batch: Batch) -> Batch:
        """A rule that runs beside each producer would give wrong answers for a key of another one."""
        stream = admission.arrival.stream
        strangers = self.engine.strangers(stream, batch)
        if not (count := int(strangers.sum())):
            return batch
        routing, totals = self.engine.share.deployment.routing(stream), self.intakes[stream.casefold()].counts
        misplaced = batch.filter(pa.array(strangers))
        owners = (routing.producers[owner] for owner in routing.owners(misplaced))
        for row, owner in zip(visible(misplaced).to_pylist(), owners, strict=True):
            cause = f"the placement reads the events of this {routing.key} on {owner}"
            admission.reject(admission.arrival.label, cause, msgspec.json.encode(row))
        admission.counts.accepted -= count
        totals.accepted, totals.rejected = totals.accepted - count, totals.rejected + count
        return batch.filter(pa.array(~strangers))


class DeviceServer(Server):
    pipeline_type = _DevicePipeline

    def __init__(self, settings: DeviceSettings, carrier: "Carrier", label: str) -> None:
        """`label` names the broker to people."""
        super().__init__(settings, self._engine_for)
        self.share, self._carrier, self._label = settings.share, carrier, label
        self._full = self._draining = False
        self._spooled_at_checkpoint = 0
        # For each stream that has fallen behind those it meets on other nodes, since when.
        self._behind_since: dict[str, int] = {}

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
        self.insist(self.exchange.commit)
        more = (self.exchange.speak() and not self.stalled) or more
        # Only a checkpoint frees the disk of what has left.
        has_drained = (
            self._spooled() != self._spooled_at_checkpoint and time.monotonic() >= self.checkpoint_due
        )
        if has_drained or self.store.journal_bytes > _LARGEST_JOURNAL:
            self.checkpoint()
        return more

    def checkpoint(self) -> None:
        self.insist(self.exchange.commit)
        for outbound in self._engine.outbounds.values():
            self.insist(outbound.spool.sync)
        super().checkpoint()
        freed = [outbound.checkpointed() for outbound in self._engine.outbounds.values()]
        self._spooled_at_checkpoint = self._spooled() if all(freed) else -1

    @property
    def health(self) -> str:
        return "stalled" if self._hindrance() else super().health

    def status_now(self) -> dict[str, Any]:
        status = super().status_now()
        own = {"node": self.share.node, "channels": self.exchange.status()}
        return status | own | {"stalled": status["stalled"] or self._hindrance()}

    def _engine_for(self, plan: Plan, deliver: Deliver) -> DeviceEngine:
        self._engine = DeviceEngine(self.share, self.settings.state / "spool", deliver, wall_clock)
        self._opened.callback(self._engine.close)
        self.exchange = Exchange(self._engine, self._carrier, self.settings.outbox_bytes)
        return self._engine

    def recover(self, stack: ExitStack) -> None:
        self._opened = stack
        self._claim_folder()
        super().recover(stack)
        for outbound in self._engine.outbounds.values():
            outbound.recovered()
        self.inputs.append(Input(CHANNELS, CHANNELS, self._label, self.exchange))

    def _claim_folder(self) -> None:
        folder, share = self.settings.state, self.share
        identity = {"gridcep_node": _FORMAT_VERSION, "node": share.node, "placement": share.incarnation}
        path, wanted = folder / _IDENTITY_FILE, msgspec.json.encode(identity)
        if not has_checkpoint(folder):
            replace_durably(path, wanted)
        elif not path.exists() or path.read_bytes() != wanted:
            raise ProgramError(
                f"{folder} holds the state of another node, placement or application than {share.node} "
                "in this one. Use a new --state."
            )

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
        is_ahead = self.pipeline.timekeeper.is_ahead_of_peers(stream.casefold())
        must_wait = is_ahead and self._engine.backlog >= LARGEST_BACKLOG
        return self._full or self._draining or must_wait or super().is_held(stream)

    def watermarks(self, polled: list[tuple[Input, Delivery]], clock: int) -> dict[str, int]:
        """A quiet stream also follows those that it meets on other nodes, or it would hold them back."""
        moved, timekeeper = super().watermarks(polled, clock), self.pipeline.timekeeper
        idle = timekeeper.timing.idle
        quiet = {name: timekeeper.quiet(name, clock) for name in self.pipeline.intakes}
        behind_since, self._behind_since = self._behind_since, {}
        if idle is None or all(micros < idle for micros in quiet.values()):
            return moved
        for name, (deadline, lead) in self._engine.stream_waiting().items():
            own = moved.get(name, timekeeper.watermark(name)) if quiet.get(name, 0) >= idle else lead
            if not own < deadline <= lead:
                continue
            since = self._behind_since[name] = behind_since.get(name, clock)
            if abs(clock - lead) <= CURRENT_WITHIN + idle or clock - since >= PATIENCE * idle:
                time = min(lead, clock - idle - self.pipeline.intakes[name].source.lateness)
                if time >= deadline:
                    moved[name] = time
        return moved
