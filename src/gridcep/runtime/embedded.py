"""The embedded runtime: every unit on one node, in the caller's thread."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gridcep.model.errors import ProgramError, RequirementError
from gridcep.model.events import VIOLATIONS, Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Consumer, Deliver, admit, built_in_events
from gridcep.node.incidents import Incidents
from gridcep.node.lane import Lane
from gridcep.node.messages import End, Watermark
from gridcep.node.order import with_leads
from gridcep.node.outlet import Outlet
from gridcep.node.scheduler import Node
from gridcep.node.terms import Terms, terms_by_stage
from gridcep.node.unit import Unit
from gridcep.node.watch import Detections, Watch, follows_one_event
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.runtime.reach import is_built_in, stages_fed_by, stages_on_tables, supervised_stages
from gridcep.state.changes import Changes

# A run over files saves no state, so these are loaded where they are used.
if TYPE_CHECKING:
    from gridcep.state.manifest import Manifest

__all__ = ["Changes", "Runtime"]


@dataclass
class _Input:
    source: Source
    inlet: Outlet
    arrivals: Detections
    watermark: int = BEGINNING
    latest: int = BEGINNING
    events: int = 0
    # A table's rows, kept for rules that are added later.
    rows: list[Batch] = field(default_factory=list)
    # The units that its events reach, once a server has asked.
    reached: list[Unit] | None = None


class Runtime:
    """`push` and `advance` only queue; `run` does the work and calls `deliver`.

    `clock` gives microseconds since 1970, and makes the run live. Without one, nothing is timed or late,
    and a lossy unit sheds only state, since its input can wait. `adjust` changes the terms of every unit.
    """

    def __init__(
        self,
        plan: Plan,
        deliver: Deliver,
        clock: Callable[[], int] | None = None,
        adjust: Callable[[Terms], Terms] = lambda terms: terms,
    ) -> None:
        self.watch = Watch()
        self._deliver = deliver
        self._clock = clock
        self._adjust = adjust
        self._busy_since: int | None = None
        self._before_step: Callable[[Unit], None] | None = None
        self._build(plan)

    def push(self, source: str, batch: Batch) -> None:
        """Events in any order, but none before the source's watermark, and with SEQ ever rising."""
        if not batch.num_rows:
            return
        entry = self._input(source)
        now = self._tick()
        entry.events += batch.num_rows
        entry.latest = max(entry.latest, int(times(batch).max()))
        if self._clock is not None:
            entry.arrivals.note_events(batch, entry.source.lateness, now)
        if entry.source.is_table:
            entry.rows.append(batch)
        entry.inlet.put(admit(entry.source, batch), now)

    def advance(self, source: str, watermark: int) -> None:
        entry = self._input(source)
        if watermark > entry.watermark:
            entry.watermark = watermark
            if self._clock is not None:
                entry.arrivals.note_watermark(watermark, self._tick())
            entry.inlet.put_mark(Watermark(watermark))
            if watermark == FOREVER:
                entry.inlet.put_mark(End())

    def tell(self, source: str, clocks: Clocks) -> None:
        """After a step's events, and before its watermark."""
        self._input(source).inlet.put_mark(clocks)

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Adds events, at the present event time, to a built-in stream if a rule reads it."""
        entry = self._inputs.get(stream.casefold())
        if entry is None or not rows or self._finished or not is_built_in(entry.source):
            return
        self.push(
            stream, built_in_events(entry.source, rows, max(self.present, entry.watermark), entry.events)
        )

    def run(self, until: int | None = None) -> None:
        """Works until no unit can, or until the clock shows `until`."""
        self._busy_since = self._busy_since or self._tick()
        self._advance_built_ins()
        self._work(until)
        if self.congested and self._clock is not None:
            self.node.shed_backlog()
            self._work(until)
        if until is None or self._tick() < until:
            self._resolve_deadlock()
        if self.watch.violations and (new := self.watch.take_new()):
            self.report(VIOLATIONS, [vars(violation) for violation in new])
            self._work(until)
        if until is None or self._tick() < until:
            self._busy_since = None

    def run_for(self, micros: int) -> bool:
        """Says whether time ran out, so that work may be left."""
        until = self._tick() + micros
        self.run(until)
        self._finish_supervised()
        return self._tick() >= until

    def waiting(self, source: str) -> int:
        """The events of a source, and those made of them, that are queued where nothing will be shed."""
        entry = self._input(source)
        if entry.reached is None:
            entry.reached = [self.node.units[stage] for stage in stages_fed_by(self.plan, entry.source)]
        return entry.inlet.queue.rows + sum(unit.waiting for unit in entry.reached)

    def finish(self, until: int | None = None) -> None:
        """Ends every input. Time stops at the last event, or at `until` if that is later."""
        self.run()
        self._finished = True
        last = max(self.time, BEGINNING if until is None else until)
        for entry in self._inputs.values():
            self.advance(entry.source.name, FOREVER if entry.source.is_table else last)
            entry.inlet.put_mark(End())
        self.run()

    def pause(self, query: str, *, paused: bool = True) -> None:
        """While a consumer is paused its results wait, and in the end so do the producers."""
        consumer = self.consumers[self.plan.query(query).name]
        consumer.paused = paused
        self.node.resume(self.node.units[consumer.query.stage.id])

    def watermark(self, source: str) -> int:
        return self._input(source).watermark

    @property
    def time(self) -> int:
        """The latest event time that any stream has reached."""
        streams = (entry for entry in self._inputs.values() if not entry.source.is_table)
        return max((max(entry.latest, entry.watermark) for entry in streams), default=BEGINNING)

    @property
    def present(self) -> int:
        """The time of the built-in streams. In a live run, no single clock moves it."""
        streams = (entry.watermark for entry in self._inputs.values() if not entry.source.is_table)
        known = [watermark for watermark in streams if watermark > BEGINNING and self._clock is not None]
        return max(known, default=self.time)

    @property
    def backlog(self) -> int:
        """Events that were pushed and wait for room. A driver should stop reading while there are many."""
        return sum(entry.inlet.queue.rows for entry in self._inputs.values())

    @property
    def shed(self) -> int:
        return sum(unit.counts.lost for unit in self.node.units.values())

    @property
    def congested(self) -> bool:
        return bool(self.backlog) or any(unit.unsent for unit in self.node.units.values())

    def deadline(self) -> int | None:
        """The earliest event time at which moving time on may give a result."""
        deadlines = (unit.deadline() for unit in self.node.units.values())
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def wakeup(self) -> int | None:
        """The earliest time on the server's clock that may bring a result."""
        wakeups = (unit.wakeup() for unit in self.node.units.values() if unit.stage.needs_order)
        return min((wakeup for wakeup in wakeups if wakeup is not None), default=None)

    def incidents(self) -> Incidents:
        return Incidents.take(self.node.troubled)

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.node.before_step = self._before_step = before_step

    def revive(self) -> None:
        """Stages that have stopped, and keys that are set aside, start afresh."""
        for unit in self.node.troubled:
            unit.operator.readmit_keys()
        if stopped := {unit.name for unit in self.node.troubled if unit.faults.failure is not None}:
            state = self.snapshot()
            state["units"] = {name: own for name, own in state["units"].items() if name not in stopped}
            self._build(self.plan)
            self.restore(state)

    def snapshot(self) -> State:
        return {
            "manifest": self._described().to_state(),
            "units": {name: unit.snapshot() for name, unit in self.node.units.items()},
            "inputs": {
                entry.source.id: [entry.watermark, entry.latest, entry.events, entry.inlet.queue.snapshot()]
                for entry in self._inputs.values()
            },
            "tables": {entry.source.id: entry.rows for entry in self._inputs.values() if entry.rows},
            "queries": {name: consumer.snapshot() for name, consumer in self.consumers.items()},
        }

    def restore(self, state: State) -> Changes:
        """On a new runtime. The snapshot may be of another plan: what means the same keeps its state."""
        from gridcep.compat.formats import embedded_state
        from gridcep.state.manifest import Manifest
        from gridcep.state.transfer import Transfer

        if "tables" not in state:
            raise ProgramError(
                'The state folder was made by "gridcep deploy", or with --placement. Use one of its own.'
            )
        now = self._tick()
        state = embedded_state(state, self.plan)
        transfer = Transfer(Manifest.from_state(state["manifest"]), self.plan, self._described())
        carried = transfer.units(state["units"])
        refilled = self._tables_to_refill(carried)
        saved = {name: carried[name] for name in self.node.units if name in carried and name not in refilled}
        muted = self._mute(refilled & carried.keys(), saved)
        for name, unit_state in saved.items():
            self.node.units[name].restore(unit_state)
        for entry in self._inputs.values():
            if (origin := transfer.origins.get(entry.source.id)) is not None:
                entry.watermark, entry.latest, entry.events, queued = state["inputs"][origin]
                entry.rows = state["tables"].get(origin, [])
                if entry.source.id in saved:
                    entry.inlet.queue.restore(queued, now)
                else:
                    self._replay_table(entry)
        for unit in self.node.units.values():
            self.node.resume(unit)
        changes = transfer.changes()
        self._restore_consumers(state["queries"], changes.kept)
        if muted and self._refill(refilled, saved):
            for unit, receiver, outlet in muted:
                unit.outlets[receiver] = outlet
        return changes

    def replan(self, plan: Plan) -> Changes:
        """Goes on with other rules. If the new plan cannot be built, the old one stays."""
        # Events that wait for room follow the change. Other rules may be their only way out.
        with suppress(RequirementError):
            self.run()
        if self._would_lose_rows(plan):
            raise ProgramError(
                "A rule that reads a table cannot be added while rows of a table wait for room. "
                "Try again when they have left, or first remove the rule that they wait for."
            )
        state, arrivals = self.snapshot(), {name: entry.arrivals for name, entry in self._inputs.items()}
        self._build(plan)
        for name, entry in self._inputs.items():
            entry.arrivals = arrivals.get(name, entry.arrivals)
        return self.restore(state)

    def status(self) -> dict[str, Any]:
        """Counts, queue depths and latencies, ready for JSON."""
        units = {name: unit.status() for name, unit in self.node.units.items()}
        return {
            "sources": {entry.source.name: {"events": entry.events} for entry in self._inputs.values()},
            "streams": {
                name: self.watch.status(name, consumer.events) for name, consumer in self.consumers.items()
            },
            "units": units,
            "shed": self.shed,
            "violations": [vars(violation) for violation in self.watch.violations],
        }

    def _build(self, plan: Plan) -> None:
        node = Node("local")
        node.before_step = self._before_step
        terms = with_leads(
            {
                name: self._adjust(replace(own, single_path=True))
                for name, own in terms_by_stage(plan, live=self._clock is not None).items()
            },
            {stage.id: stage for stage in plan.stages},
            {stage.id: [source.id for source in stage.inputs] for stage in plan.stages},
        )
        inputs = {}
        for stage in plan.stages:
            unit = node.add(stage.id, stage, terms[stage.id], range(max(1, len(stage.inputs))))
            for lane, source in enumerate(stage.inputs):
                node.join(node.units[source.id], unit, lane)
            if isinstance(stage, Source):
                inputs[stage.name.casefold()] = _Input(stage, node.inlet(unit), Detections())
        consumers = {query.name: Consumer(query, self._receive) for query in plan.queries}
        for name, consumer in consumers.items():
            node.units[consumer.query.stage.id].connect(name, consumer)
        self.plan, self.node, self.consumers, self._inputs = plan, node, consumers, inputs
        self._built_ins = list(filter(is_built_in, plan.sources))
        self._streams_of: dict[str, tuple[list[_Input], bool]] = {}
        self._manifest: Manifest | None = None
        self._finished = False
        supervised = supervised_stages(plan)
        self._supervised = [unit for name, unit in node.units.items() if name in supervised]

    def _input(self, name: str) -> _Input:
        return self._inputs.get(name.casefold()) or self._inputs[self.plan.source(name).name.casefold()]

    def _tick(self) -> int:
        if self._clock is not None:
            self.node.now = self._clock()
        return self.node.now or 0

    def _work(self, until: int | None) -> None:
        node = self.node
        now = self._tick()
        for entry in self._inputs.values():
            if entry.inlet.queue:
                entry.inlet.flush(now)
        while (until is None or now < until) and (work := node.begin()) is not None:
            started, now = now, self._tick()
            node.complete(work, now - started)
            now = self._tick()

    def _finish_supervised(self) -> None:
        """Other units work only if these wait for room in them."""
        inlets = [e.inlet for e in self._inputs.values() if self.node.units[e.source.id] in self._supervised]
        while any(inlet.queue for inlet in inlets) or not all(unit.is_idle for unit in self._supervised):
            started = self._tick()
            if (work := self.node.begin(self._supervised)) is None:
                self._resolve_deadlock()
                return
            self.node.complete(work, self._tick() - started)

    def _paused(self) -> bool:
        return any(consumer.paused for consumer in self.consumers.values())

    def _resolve_deadlock(self) -> None:
        """Events wait and no unit can work: final, unless a consumer or a slower input can free them."""
        if not self.congested or self._paused() or self._awaits_input():
            return
        self.node.stretch()
        self._work(None)
        self.node.relax()
        if self.congested and not self._awaits_input() and (unit := self.node.fullest()) is not None:
            raise unit.overflow()

    def _awaits_input(self) -> bool:
        if self._finished:
            return False
        units = self.node.units.values()
        queues = [entry.inlet.queue for entry in self._inputs.values()]
        queues += [outlet.queue for unit in units for outlet in unit.outlets.values()]
        stuck_at = min(
            (int(times(head.batch).min()) for queue in queues if (head := queue.head())), default=FOREVER
        )
        return any(not entry.inlet.queue and entry.watermark <= stuck_at for entry in self._inputs.values())

    def _advance_built_ins(self) -> None:
        for source in self._built_ins:
            self.advance(source.name, self.present)

    def _receive(self, query: Query, batch: Batch) -> None:
        if self._clock is not None:
            if query.name not in self._streams_of:
                sources = (stage for stage in upstream([query.stage]) if isinstance(stage, Source))
                entries = [self._input(source.name) for source in sources if not source.is_table]
                self._streams_of[query.name] = entries, follows_one_event(query)
            now = self._clock()
            detected = np.full(batch.num_rows, now)
            entries, is_prompt = self._streams_of[query.name]
            for entry in entries:
                detected = np.minimum(
                    detected, entry.arrivals.clocks(batch, None if is_prompt else self._busy_since or now)
                )
            self.watch.received(query, now - detected, now)
        self._deliver(query, batch)

    def _would_lose_rows(self, plan: Plan) -> bool:
        """A refill takes the old readers of a table to have had all its rows."""
        from gridcep.state.transfer import Transfer

        on_tables = stages_on_tables(self.plan)
        waiting = any(entry.inlet.queue for entry in self._inputs.values() if entry.source.id in on_tables)
        if not (waiting or any(not self.node.units[name].is_idle for name in on_tables)):
            return False
        kept, on_tables = Transfer(self._described(), plan).origins, stages_on_tables(plan)
        new = (stage for stage in plan.stages if stage.id not in kept)
        return any(source.id in on_tables for stage in new for source in stage.inputs)

    def _tables_to_refill(self, saved: Collection[str]) -> set[str]:
        """If a new unit reads a table, all that works on tables alone starts afresh."""
        on_tables = stages_on_tables(self.plan)
        new = [unit.stage for name, unit in self.node.units.items() if name not in saved]
        return on_tables if any(source.id in on_tables for stage in new for source in stage.inputs) else set()

    def _mute(self, senders: Collection[str], saved: Collection[str]) -> list[tuple[Unit, str, Outlet]]:
        """Takes away the outlets to those that have had the rows, and must not get them again."""
        muted = []
        for unit in (self.node.units[name] for name in senders):
            for receiver, outlet in list(unit.outlets.items()):
                if not isinstance(outlet.channel, Lane) or outlet.channel.unit.name in saved:
                    muted.append((unit, receiver, unit.outlets.pop(receiver)))
        return muted

    def _refill(self, refilled: Collection[str], saved: Collection[str]) -> bool:
        """Takes the tables' rows to the new units. False if these have no room for them."""
        new = [unit for name, unit in self.node.units.items() if name not in saved]
        tables = [unit for unit in new if unit.name in refilled]
        inlets = [entry.inlet for entry in self._inputs.values() if entry.source.id in refilled]
        for inlet in inlets:
            inlet.flush(self._tick())
        # A broken bound shows again at the next `run`.
        with suppress(RequirementError):
            while any(inlet.queue for inlet in inlets) or not all(unit.is_idle for unit in tables):
                if all(unit.urgency() is None for unit in new) or (work := self.node.begin(new)) is None:
                    return False
                self.node.complete(work)
            return True
        return False

    def _replay_table(self, entry: _Input) -> None:
        for batch in entry.rows:
            entry.inlet.put(batch, self._tick())
        watermark, entry.watermark = entry.watermark, BEGINNING
        self.advance(entry.source.name, watermark)

    def _restore_consumers(self, saved: Mapping[str, State], kept: Collection[str]) -> None:
        before = {name.casefold(): state for name, state in saved.items()}
        for name in kept:
            self.consumers[name].restore(before[name.casefold()])

    def _described(self) -> "Manifest":
        """Made when it is first needed, which in a run over files is never."""
        from gridcep.state.manifest import Manifest

        if self._manifest is None:
            self._manifest = Manifest.of(self.plan)
        return self._manifest
