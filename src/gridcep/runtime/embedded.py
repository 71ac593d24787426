"""The embedded runtime: every unit on one node, in the caller's thread."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gridcep.model.errors import ProgramError, RequirementError
from gridcep.model.events import VIOLATIONS, Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import Consumer, Deliver, admit
from gridcep.node.incidents import Incidents
from gridcep.node.limits import Limits, limits_by_stage
from gridcep.node.messages import End, Message
from gridcep.node.order import with_leads
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, stages_on_tables, upstream
from gridcep.runtime.reach import stages_fed_by, supervised_stages
from gridcep.runtime.refill import restore_unit, saved_unit, starting_afresh
from gridcep.runtime.streams import Stream, Streams
from gridcep.runtime.worker import Worker
from gridcep.state.changes import Changes

# A run over files saves no state, so these are loaded where they are used.
if TYPE_CHECKING:
    from gridcep.state.manifest import Manifest

__all__ = ["Changes", "Runtime"]


class Runtime(Streams):
    """`push` and `advance` only queue; `run` does the work and calls `deliver`.

    `clock` gives microseconds since 1970, and makes the run live. Without one, nothing is timed or late,
    and a lossy unit sheds only state, since its input can wait. `adjust` changes the limits of every unit.
    """

    def __init__(
        self,
        plan: Plan,
        deliver: Deliver,
        clock: Callable[[], int] | None = None,
        adjust: Callable[[Limits], Limits] = lambda limits: limits,
    ) -> None:
        super().__init__(clock)
        self._deliver = deliver
        self._adjust = adjust
        self._before_step: Callable[[Unit], None] | None = None
        # Whether the last slice left work.
        self._is_overloaded = False
        self._build(plan)

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if not self._finished:
            super().report(stream, rows)

    def run(self, until: int | None = None) -> None:
        """Works until no unit can, or until the clock shows `until`."""
        node = self.node
        self._busy_since = self._busy_since or node.tick()
        self._advance_built_ins()
        is_left = self._work(until)
        if self.congested and self._clock is not None:
            node.shed_backlog()
            is_left = is_left or self._work(until)
        if not is_left:
            node.break_deadlock(self._stuck)
        if self.watch.violations and (new := self.watch.take_new()):
            self.report(VIOLATIONS, [vars(violation) for violation in new])
            is_left = is_left or self._work(until)
        self._is_overloaded, node.has_urgent_results = is_left, False
        if not is_left:
            self._busy_since = None

    def run_for(self, micros: int) -> bool:
        """Says whether work may be left. Under overload it ends early for a result with a latency bound."""
        self.run(self.node.tick() + micros)
        self._finish_supervised()
        return self._is_overloaded

    def waiting(self, source: str) -> int:
        """The events of a source, and those made of them, that are queued where nothing will be shed."""
        found = self.stream(source).source
        if found.id not in self._reached:
            self._reached[found.id] = [self.node.units[stage] for stage in stages_fed_by(self.plan, found)]
        return self.node.inlets[found.id].queue.rows + sum(unit.waiting for unit in self._reached[found.id])

    def finish(self, until: int | None = None) -> None:
        """Ends every input. Time stops at the last event, or at `until` if that is later."""
        self.run()
        self._finished = True
        last = max(self.time, BEGINNING if until is None else until)
        for source in self.plan.sources:
            self.advance(source.name, FOREVER if source.is_table else last)
            self._enter(source, End())
        self.run()

    def pause(self, query: str, *, paused: bool = True) -> None:
        """While a consumer is paused its results wait, and in the end so do the producers."""
        consumer = self.consumers[self.plan.query(query).name]
        consumer.paused = paused
        self.node.resume(self.node.units[consumer.query.stage.id])

    @property
    def backlog(self) -> int:
        return self.node.backlog

    @property
    def shed(self) -> int:
        return self.node.lost

    @property
    def congested(self) -> bool:
        return any(self.node.blocked_queues())

    def deadline(self) -> int | None:
        return self.node.deadline()

    def wakeup(self) -> int | None:
        return self.node.wakeup()

    def incidents(self) -> Incidents:
        return self.node.incidents()

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.node.before_step = self._before_step = before_step

    def revive(self) -> None:
        """Stages that have stopped, and keys that are set aside, start afresh."""
        self.node.readmit_keys()
        if stopped := {unit.name for unit in self.node.troubled if unit.faults.failure is not None}:
            state = self.snapshot()
            state["units"] = {name: own for name, own in state["units"].items() if name not in stopped}
            self._build(self.plan)
            self.restore(state)

    def snapshot(self) -> State:
        return {
            "manifest": self._described().to_state(),
            "units": {name: saved_unit(unit) for name, unit in self.node.units.items()},
            "inputs": {
                s.source.id: [s.watermark, s.latest, s.events, self.node.inlets[s.source.id].queue.snapshot()]
                for s in self.streams.values()
            },
            "tables": dict(self._rows),
            "queries": {name: consumer.snapshot() for name, consumer in self.consumers.items()},
        }

    def restore(self, state: State) -> Changes:
        """On a new runtime. The snapshot may be of another plan: what means the same keeps its state."""
        from gridcep.compat.formats import embedded_state
        from gridcep.state.manifest import Manifest
        from gridcep.state.transfer import Transfer

        if "tables" not in state:
            raise ProgramError("The state folder was made with --placement. Use one of its own.")
        now = self.node.tick()
        state = embedded_state(state, self.plan)
        transfer = Transfer(Manifest.from_state(state["manifest"]), self.plan, self._described())
        carried = transfer.units(state["units"])
        senders = {stage.id: [source.id for source in stage.inputs] for stage in self.plan.stages}
        afresh = starting_afresh(senders, stages_on_tables(self.plan), carried)
        for name, unit in self.node.units.items():
            if name in carried:
                restore_unit(unit, carried[name], afresh, is_kept=name in self._kept)
        for stream in self.streams.values():
            if (origin := transfer.origins.get(label := stream.source.id)) is not None:
                stream.watermark, stream.latest, stream.events, queued = state["inputs"][origin]
                rows = state["tables"].get(origin, [])
                if label not in afresh:
                    self.node.inlets[label].queue.restore(queued, now)
                    self._rows |= {label: rows} if rows else {}
                else:
                    self._replay_table(stream, rows)
        self.node.resume_all()
        changes = transfer.changes()
        self._restore_consumers(state["queries"], changes.kept)
        return changes

    def replan(self, plan: Plan) -> Changes:
        """Goes on with other rules. If the new plan cannot be built, the old one stays."""
        # Events that wait for room follow the change. Other rules may be their only way out.
        with suppress(RequirementError):
            self.run()
        state = self.snapshot()
        self._build(plan, self._undisturbed(plan))
        return self.restore(state)

    def status(self) -> dict[str, Any]:
        """Counts, queue depths and latencies, ready for JSON."""
        units = {name: unit.status() for name, unit in self.node.units.items()}
        return {
            "sources": self._source_status(),
            "streams": {
                name: self.watch.status(name, consumer.events) for name, consumer in self.consumers.items()
            },
            "units": units,
            "shed": self.shed,
            "violations": [vars(violation) for violation in self.watch.violations],
        }

    def _undisturbed(self, plan: Plan) -> dict[str, Unit]:
        """The units that may go on as they are, which spares copying their state. None feeds anything new."""
        from gridcep.state.manifest import Manifest
        from gridcep.state.transfer import Transfer

        transfer = Transfer(self._described(), plan, Manifest.of(plan))
        old, new = transfer.old.stages, transfer.new.stages
        same = {
            label
            for label, origin in transfer.origins.items()
            if label == origin and old[label] == new[label]
        }
        disturbed = {stage.id for stage in upstream(stage for stage in plan.stages if stage.id not in same)}
        units = (self.node.units[label] for label in same - disturbed)
        return {unit.name: unit for unit in units if unit.state and unit.faults.failure is None}

    def _build(self, plan: Plan, formers: Mapping[str, Unit] | None = None) -> None:
        node = Worker("local", self._clock)
        node.before_step = self._before_step
        limits = with_leads(
            {
                name: self._adjust(replace(own, single_path=True))
                for name, own in limits_by_stage(plan, live=self._clock is not None).items()
            },
            {stage.id: stage for stage in plan.stages},
            {stage.id: [source.id for source in stage.inputs] for stage in plan.stages},
        )
        kept = {name: unit for name, unit in (formers or {}).items() if unit.limits == limits[name]}
        for stage in plan.stages:
            node.add(stage.id, stage, limits[stage.id], range(max(1, len(stage.inputs))), kept.get(stage.id))
        # Only now, when nothing can fail.
        for stage in plan.stages:
            unit = node.units[stage.id]
            if stage.id in kept:
                unit.move_to(node, stage)
            for in_channel, source in enumerate(stage.inputs):
                node.join(node.units[source.id], unit, in_channel)
            if isinstance(stage, Source):
                node.inlets[stage.id] = node.inlet(unit)
        consumers = {query.name: Consumer(query, self._receive) for query in plan.queries}
        for name, consumer in consumers.items():
            node.units[consumer.query.stage.id].connect(name, consumer)
        self.node, self.consumers, self._kept = node, consumers, set(kept)
        self._adopt(plan)
        # By source: a table's rows, kept for rules that are added later; and the units that its events reach.
        self._rows: dict[str, list[Batch]] = {}
        self._reached: dict[str, list[Unit]] = {}
        self._manifest: Manifest | None = None
        self._finished = False
        supervised = supervised_stages(plan)
        self._supervised = [unit for name, unit in node.units.items() if name in supervised]

    def _enter(self, source: Source, message: Message) -> None:
        if isinstance(message, pa.RecordBatch):
            if source.is_table:
                self._rows.setdefault(source.id, []).append(message)
            message = admit(source, message)
        self.node.inlets[source.id].feed(message, self.node.tick())

    def _work(self, until: int | None) -> bool:
        """Says whether work may be left."""
        if until is None:
            return self.node.work()
        return (left := until - self.node.tick()) <= 0 or self.node.work(left)

    def _finish_supervised(self) -> None:
        """Other units work only if these wait for room in them."""
        node = self.node
        inlets = [node.inlets[unit.name] for unit in self._supervised if unit.name in node.inlets]
        while any(inlet.queue for inlet in inlets) or not all(unit.is_idle for unit in self._supervised):
            if not node.step(self._supervised):
                node.break_deadlock(self._stuck)
                return

    def _stuck(self) -> list[Unit]:
        """At rest: the fullest unit, if events wait that neither a consumer nor a slower input can free."""
        node = self.node
        if (stuck_at := node.stuck_at) is None or any(each.paused for each in self.consumers.values()):
            return []
        behind = (stream.source for stream in self.streams.values() if stream.watermark <= stuck_at)
        is_final = self._finished or all(node.inlets[source.id].queue for source in behind)
        return [unit] if is_final and (unit := node.fullest()) else []

    def _receive(self, query: Query, batch: Batch) -> None:
        self._time_results(query, batch)
        self.node.has_urgent_results |= self._is_overloaded and query.qos.latency_ms is not None
        self._deliver(query, batch)

    def _replay_table(self, stream: Stream, rows: list[Batch]) -> None:
        for batch in rows:
            self._enter(stream.source, batch)
        watermark, stream.watermark = stream.watermark, BEGINNING
        self.advance(stream.source.name, watermark)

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
