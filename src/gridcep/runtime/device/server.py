"""The live server of a region of a placement, which meets the other nodes on a broker.

A step commits as the server's does, with the frames that came among its messages. Then:
- Append the units' output to the spools, with a note of what is to leave now, and sync them.
- Send those frames, and receipts for what is in the journal.

A change of rules is first staged on disk, until `agreement.py` finds the point for it. No unit works during
the switch itself, and two checkpoints commit it, so no recovery repeats work across one.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from gridcep.model.errors import Error, ProgramError
from gridcep.model.events import is_hidden
from gridcep.model.state import State
from gridcep.node.ends import Deliver
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.agreement import Agreement, Offer, Order, Pause, Standing
from gridcep.runtime.device.engine import RegionEngine, Units
from gridcep.runtime.device.exchange import CHANNELS, Exchange
from gridcep.runtime.device.handover import Handover
from gridcep.runtime.device.local import LARGEST_BACKLOG, LocalUnits
from gridcep.runtime.device.packets import Note
from gridcep.runtime.device.peers import Reports, Seen, Survey
from gridcep.runtime.device.pipeline import RegionPipeline
from gridcep.runtime.device.region import Region
from gridcep.runtime.device.settings import RegionSettings
from gridcep.runtime.device.versions import Staged, Version, Versions
from gridcep.runtime.live.contract import Engine
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.records import Change
from gridcep.runtime.live.reports import describe_changes
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import DRAIN_SECONDS, Server
from gridcep.runtime.mishaps import listed
from gridcep.state.capture import Capture, Captured
from gridcep.state.changes import Changes
from gridcep.state.disk import replace_durably

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport
    from gridcep.runtime.live.supervision import Supervision

_log = logging.getLogger(__name__)

# Names the nodes and the first placement that a state folder belongs to, and the format of its spools.
_IDENTITY_FILE, _FORMAT_VERSION = "node.json", 1


class RegionServer(Server):
    """One node, whose units run in this process. `ray.py` has the variant for several on a cluster."""

    pipeline_type = RegionPipeline
    may_defer_sync = False
    # A small device takes long to repeat a journal.
    largest_journal = 4 * 2**20
    settings: RegionSettings

    def __init__(
        self,
        settings: RegionSettings,
        transport: "MqttTransport",
        supervision: "Supervision | None" = None,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        super().__init__(settings, self._engine_for, supervision, clock)
        self._transport, self._supervision, self._versions = transport, supervision, Versions(settings)
        self._full = self._draining = False
        self._spooled_at_checkpoint = 0
        self._inputs: list[Input] = []
        self._staged: Staged | None = None
        self._proposed: Region | None = None
        # Why it has declined the leader's last order to pause.
        self._refusal: str | None = None

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        super().run(on_ready)
        self._draining = True
        give_up_at, exchange = time.monotonic() + DRAIN_SECONDS, self.exchange
        while not (exchange.is_idle or exchange.is_behind) and time.monotonic() < give_up_at:
            if not self.step():
                time.sleep(0.01)
        self.checkpoint()
        if waiting := sum(channel.waiting_events for channel in self._engine.outgoing.values()):
            _log.warning("%d events for other nodes wait on disk for the next start.", waiting)
        if exchange.rejected:
            _log.info("%d packets on the channels' topic were rejected.", exchange.rejected)

    def step(self) -> bool:
        exchange = self.exchange
        exchange.receive(self._take_note)
        self._note_fullness()
        more = super().step()
        self.retry(exchange.commit)
        more = (exchange.send() and not self.stalled) or more
        exchange.send_notes(self._agreement, self._engine.reporter, self._survey)
        return more or (exchange.has_work and not self.stalled)

    def is_held(self, stream: str) -> bool:
        if is_hidden(stream):
            return False
        is_ahead = self.pause.attempt or self.pipeline.generator.is_ahead_of_peers(stream.casefold())
        must_wait = bool(is_ahead) and self.pipeline.waiting(stream) >= LARGEST_BACKLOG
        return self._full or self._draining or must_wait or super().is_held(stream)

    def recover(self, stack: ExitStack) -> None:
        self._opened = stack
        super().recover(stack)
        self.pipeline.waits = self._engine.stream_waiting
        self._engine.reporter.clear()
        # After a failure some of the journal's work is still to be repeated.
        for channel in () if self.pipeline.trouble else self._engine.outgoing.values():
            channel.recovered()
        self._inputs = [*self.inputs, Input(CHANNELS, CHANNELS, self._transport.label, self.exchange)]
        self.inputs[:] = self._known_inputs()

    # Checkpoints.

    @property
    def has_unsaved_work(self) -> bool:
        """Only a checkpoint frees the disk of what has left."""
        spooled = sum(channel.spool.end for channel in self._engine.outgoing.values())
        return super().has_unsaved_work or spooled != self._spooled_at_checkpoint

    def capture(self, capture: Capture) -> Captured | None:
        self.retry(self.exchange.commit)
        self._captured = [(each, each.cursor, each.spool.end) for each in self._engine.outgoing.values()]
        return super().capture(capture)

    def sync(self) -> None:
        for channel, _, _ in self._captured:
            channel.spool.sync()
        super().sync()

    def checkpointed(self) -> None:
        super().checkpointed()
        freed = [channel.checkpointed(cursor) for channel, cursor, _ in self._captured]
        self._spooled_at_checkpoint = sum(end for _, _, end in self._captured) if all(freed) else -1

    # Status.

    @property
    def health(self) -> str:
        return "stalled" if self._hindrance() else super().health

    def survey(self) -> Future[None]:
        """From any thread. Brings the other nodes' part of the status up to date."""
        future = self._survey.request()
        self.wake()
        return future

    def status_now(self) -> dict[str, Any]:
        return self._own_status() | {"nodes": self._survey.status(self.exchange.now())}

    def coverage(self) -> dict[str, Any]:
        version, obstacles = self._engine.version, self._agreement.obstacles
        return {
            "covers": self.region.here,
            "elsewhere": sorted(set(version.nodes) - set(self.region.here)),
            "channels": self.exchange.status(),
            "rules": {
                "generation": version.generation,
                "staged": self._staged is not None,
                "paused": bool(self.pause.attempt),
                "waiting_for": obstacles
                or ({version.nodes[0]: "does not answer"} if self._is_unheard else {}),
            },
        }

    # As a `Member` of the agreement.

    @property
    def pause(self) -> Pause:
        return self._engine.pause

    @property
    def takes_orders(self) -> bool:
        """What it has offered must stay as it is."""
        return not (self.pause.attempt or self.exchange.has_notes)

    def standing(self) -> Standing:
        engine, pause = self._engine, self.pause
        is_idle = pause.attempt and engine.is_drained and not (self.pipeline.busy or self.pipeline.trouble)
        self._refusal = self._refusal if self._agreement.obstacles is not None else None
        obstacle = "is stalled" if self.stalled or self.pipeline.trouble or self._hindrance() else None
        return Standing(
            self.region.here,
            engine.version.generation,
            self._offer(),
            self._staged is not None,
            self._refusal or obstacle or ("has output that waits" if self.exchange.is_behind else None),
            pause.attempt,
            {name: channel.numbered for name, channel in engine.outgoing.items()} if is_idle else None,
            {name: receiver.messages for name, receiver in engine.incoming.items() if pause.attempt},
        )

    def set_pause(self, pause: Pause) -> None:
        if (offer := pause.offer) is not None:
            own = self._offer()
            if own.fingerprint != offer.fingerprint or not set(own.tables) <= set(offer.tables):
                return
            try:
                self._handover(self._proposed or self.region, offer.tables)
            except ProgramError as error:
                self._refusal = f"refuses: {error.message}"
                return
        self.exchange.journal(pause)

    def switch(self, offer: Offer) -> None:
        engine, pipeline = self._engine, self.pipeline
        staged = self._staged or Staged(pipeline.rules, engine.version)
        region = self._proposed or self.region
        handover, version = self._handover(region, offer.tables), staged.version.next(offer)
        reloaded = handover.tables.keys() & version.tables
        manifest = handover.manifest(engine.region)
        self._switch(
            staged.rules,
            region,
            {name: version.tables[name] for name in reloaded},
            lambda own: engine.succeed(own, version, manifest),
        )
        for name in offer.tables:
            _log.warning(
                "The table %s has changed.", handover.tables[name].name if name in handover.tables else name
            )
        _log.warning("All nodes go on with the change. %s", describe_changes(handover.changes))

    # The rest.

    def _units(self) -> Units:
        return LocalUnits(self._clock)

    def _identity(self) -> dict[str, Any]:
        """Whose state the folder holds."""
        return {"node": self.settings.nodes[0]}

    def _engine_for(self, plan: Plan, deliver: Deliver, saved: State | None = None) -> Engine:
        """`saved` is the pipeline's, if there is a checkpoint."""
        if saved is not None and "version" in saved["engine"]:
            version = msgspec.convert(saved["engine"]["version"], Version)
            self._claim_folder(version, is_new=False)
            self.region = self._versions.region(version, plan)
        else:
            rules = self.settings.first_rules if saved is None else msgspec.convert(saved["rules"], Rules)
            version, self.region = self._versions.first(plan, rules, is_new=saved is None)
            self._claim_folder(version, is_new=saved is None)
            version = self._saved(version, self.region)
        if (staged := self._versions.staged(version)) is not None:
            self._staged, self._proposed = (
                staged,
                self._versions.region(staged.version, staged.rules.compile()),
            )

        def make(own: Plan, deliver: Deliver) -> RegionEngine:
            region, folder = self.region.with_agents(own), self.settings.state
            self._engine = RegionEngine(region, version, self._units(), folder, deliver, self._clock)
            return self._engine

        engine = (make if self._supervision is None else self._supervision.engine_maker(make))(plan, deliver)
        self._opened.callback(self._engine.close)
        self.exchange = Exchange(self._engine, self._transport, self.settings.outbox_bytes)
        self._agreement = Agreement(self, version.nodes, self.region.here, version.agreed)
        self._survey = Survey(self.coverage()["elsewhere"], self._own_status)
        return engine

    def _claim_folder(self, version: Version, *, is_new: bool) -> None:
        folder = self.settings.state
        identity = {"gridcep_node": _FORMAT_VERSION, **self._identity(), "placement": version.epochs[0]}
        path, wanted = folder / _IDENTITY_FILE, msgspec.json.encode(identity)
        if is_new:
            replace_durably(path, wanted)
        elif not path.exists() or path.read_bytes() != wanted:
            raise ProgramError(
                f"{folder} holds the state of another node, placement or application than "
                f"{listed(self.settings.nodes)} in this one. Use a new --state."
            )

    def _rules_after(self, changes: list[Rules | None]) -> tuple[Rules, Plan]:
        rules, plan = super()._rules_after([*changes, self._staged.rules if self._staged else None])
        self.settings.check_region(self._versions.propose(self._engine.version, self.region, plan)[1])
        return rules, plan

    def _edit(self, edit: Callable[[Rules], Rules], submitted: str, *, read_tables: bool) -> Changes:
        staged = self._staged
        return super()._edit(
            lambda rules: edit(staged.rules if staged else rules), submitted, read_tables=read_tables
        )

    def _change(self, rules: Rules, plan: Plan, *, read_tables: bool, revive: bool = False) -> Changes:
        """Says what will become of each query, also if that must wait for the other nodes."""
        pipeline, engine = self.pipeline, self._engine
        if self.pause.attempt:
            # The process has started in the midst of a change. What it has been given since comes next.
            self._request(
                self._orders, partial(self._change, rules, plan, read_tables=True)
            ).add_done_callback(_report)
            return super()._change(pipeline.rules, pipeline.plan, read_tables=False)
        version, region = self._versions.propose(self._engine.version, self.region, plan)
        self.settings.check_region(region)
        tables, changed = self._read_tables(plan, read_all=read_tables)
        version = msgspec.structs.replace(version, tables=tables)
        is_alone = region.fingerprint == self.region.fingerprint and not changed
        handover = None if is_alone else self._handover(region, changed)
        changes = super()._change(pipeline.rules, pipeline.plan, read_tables=False, revive=revive)
        if handover is not None:
            self._stage(Staged(rules, self._saved(version, region), changed), region)
            _log.warning("The change waits for all nodes to have it. %s", describe_changes(handover.changes))
            return handover.changes
        self._stage(None, None)
        if (rules, version.given) == (pipeline.rules, engine.version.given):
            engine.version = version
        else:
            version = self._saved(version, region)
            self._switch(rules, region, {}, lambda own: engine.reopen(own, version))
            _log.warning("The change concerns no other node, and is made. Every query keeps its state.")
        self._tidy()
        return changes if changes.reset else Changes(tuple(query.name for query in plan.queries), (), (), ())

    def _read_tables(
        self, plan: Plan, *, read_all: bool
    ) -> tuple[dict[str, tuple[int, int]], tuple[str, ...]]:
        """Also says which have changed. Their rows stay in the state folder, for rules that come later."""
        known = (self._staged or self._engine).version.tables
        declared, running = (_columns(region.plan) for region in (self._proposed or self.region, self.region))
        tables, changed = {}, []
        for source in (source for source in plan.sources if source.name.casefold() in self.settings.tables):
            name = source.name.casefold()
            if read_all or name not in known or declared.get(name) != source.columns:
                table = self._read_table(source)
                tables[name] = table.digest, self.retry(partial(self._versions.write, table.rows))
            else:
                tables[name] = known[name]
            if name in self.pipeline.tables:
                is_same = self.pipeline.tables[name] in tables[name] and running[name] == source.columns
                changed += [] if is_same else [name]
        return tables, tuple(sorted(changed))

    def _handover(self, region: Region, changed: tuple[str, ...]) -> Handover:
        handover = Handover(self.region, region, changed)
        for name in handover.tables.keys() & self.pipeline.intakes.keys():
            raise ProgramError(
                f"The rows of {handover.tables[name].name} arrive live and are not kept, so no rule that "
                "reads it can start afresh. For that, start every node with a new --state."
            )
        return handover

    def _offer(self) -> Offer:
        return Offer(
            (self._proposed or self.region).fingerprint, self._staged.changed if self._staged else ()
        )

    def _stage(self, staged: Staged | None, region: Region | None) -> None:
        self.retry(partial(self._versions.stage, staged))
        self._staged, self._proposed, self._refusal = staged, region, None

    def _switch(
        self,
        rules: Rules,
        region: Region,
        tables: dict[str, tuple[int, int]],
        rewire: Callable[[Region], None],
    ) -> None:
        engine, pipeline = self._engine, self.pipeline
        self.checkpoint()
        pipeline.tables = {name: checksum for name, checksum in pipeline.tables.items() if name not in tables}
        rows = {name: self._versions.read(file) for name, (_, file) in tables.items()}
        digests = {name: digest for name, (digest, _) in tables.items()}
        engine.switch = lambda plan: rewire(region.with_agents(plan))
        try:
            pipeline.change(Change(rules, pipeline.generator.timing, rows, digests=digests), region.plan)
        finally:
            engine.switch = None
            self.exchange.reset()
        self.region = region
        self.checkpoint()
        self.checkpoint()
        self._stage(None, None)
        self._tidy()
        for each in self._known_inputs() if self._inputs else ():
            if each not in self.inputs:
                each.source.open(pipeline.positions.setdefault(each.key, {}))
                self._resources.callback(each.source.close)
                self.inputs.append(each)

    def _saved(self, version: Version, region: Region) -> Version:
        return self.retry(partial(self._versions.saved, version, region))

    def _tidy(self) -> None:
        self.retry(partial(self._versions.tidy, self._engine.version))
        self._engine.delete_earlier_spools()

    def _known_inputs(self) -> list[Input]:
        """That of a stream which only the staged rules have is opened with them."""
        return [
            each
            for each in self._inputs
            if is_hidden(each.stream) or each.stream.casefold() in self.pipeline.intakes
        ]

    def _take_note(self, origin: str, note: Note, now: float) -> None:
        if isinstance(note, Standing | Order):
            self._agreement.receive(origin, note, now)
        elif isinstance(note, Reports):
            self.exchange.journal(self._engine.accept(origin, note))
        elif isinstance(note, Seen):
            self._engine.reporter.receive(origin, note)
        else:
            self._survey.receive(origin, note, now)

    def _own_status(self) -> dict[str, Any]:
        status = super().status_now()
        for flow, cause in self._engine.stopped_queries():
            status["queries"][flow.query]["failure"] = cause
        named = {"node": self.region.here[0]} if "node" in self._identity() else {}
        return status | self.coverage() | named | {"stalled": status["stalled"] or self._hindrance()}

    @property
    def _is_unheard(self) -> bool:
        return self._agreement.obstacles is None and bool(self._staged or self.pause.attempt)

    def _hindrance(self) -> str | None:
        full = "the output that waits for other nodes has reached --outbox-limit"
        return self.exchange.fault or (full if self._full else None)

    def _note_fullness(self) -> None:
        """Frames are still heard while the spools are full, since it is their receipts that empty them."""
        was_full, self._full = self._full, self.exchange.full
        self._engine.units.gives_credit = not self._full
        if self._full and not was_full:
            _log.error("Intake has stopped: %s.", self._hindrance())
        elif was_full and not self._full:
            _log.info("Intake goes on.")


def _columns(plan: Plan) -> dict[str, object]:
    return {source.name.casefold(): source.columns for source in plan.sources}


def _report(outcome: Future[Any]) -> None:
    if isinstance(error := outcome.exception(), Error):
        _log.error("The rules stay as they were. %s", error)
