"""All that a checkpoint holds, and the work that a journal entry stands for.

Nothing here looks at a clock or a source, so the same entries after the same checkpoint do the same again.
"""

import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from gridcep.model.errors import Error, ProgramError
from gridcep.model.events import CLOCK_FAULTS, Batch, is_hidden
from gridcep.model.state import State, batch_from_bytes
from gridcep.model.time import FOREVER
from gridcep.node.clocks import Clocks
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.contract import LATE, REJECTS, MakeEngine, Paced, Supervisor
from gridcep.runtime.live.feed import Feed
from gridcep.runtime.live.intake import SIDE_SCHEMA, Admission
from gridcep.runtime.live.loss_monitor import LossMonitor
from gridcep.runtime.live.outputs import Outputs
from gridcep.runtime.live.plans import live_sources, output_schemas, time_slice, without_tables
from gridcep.runtime.live.reader import Reader
from gridcep.runtime.live.recent import Recent
from gridcep.runtime.live.records import Arrival, Change, Record, Step
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing

_log = logging.getLogger(__name__)

# In the state of a deployment: the streams that readers on its nodes have now.
LENT = "lent"
_CRASHED = "the server crashed at each start on this message, or on one that came with it"


@dataclass(frozen=True)
class Parts:
    make_engine: MakeEngine
    outputs: Outputs
    # Where recent results are kept, if anyone will ask for them.
    feed: Feed | None = None
    supervisor: Supervisor | None = None
    # Where recent input is kept, if anyone can ask why a query did not fire.
    recent: Recent | None = None


class Pipeline(Reader):
    def __init__(self, rules: Rules, timing: Timing, parts: Parts) -> None:
        super().__init__(timing)
        self.rules = rules
        self.plan = rules.compile()
        self.engine = parts.make_engine(self.plan, self._deliver)
        # A checksum of each table that was loaded from a file.
        self.tables: dict[str, int] = {}
        # Why the engine cannot go on, while that is so.
        self.trouble: str | None = None
        # Whether the engine has left work for `work`.
        self.busy = False
        # How long the engine may work where no query would gain by a limit.
        self.usual_slice: int | None = None
        # Whether urgent events may be waiting to be read, so that the engine should stop soon.
        self.is_hurried = False
        self._paced = self.engine if isinstance(self.engine, Paced) else None
        self._is_live = False
        # Results that the feed gets once their input is durable.
        self.unshown: list[tuple[str, Batch, int]] = []
        self._parts = parts
        self._clock = 0
        self.loss_monitor = LossMonitor(self.position_of)
        self._adopt_plan()

    @classmethod
    def restore(cls, state: State, parts: Parts) -> "Pipeline":
        if state.get(LENT):
            raise ProgramError(
                "This state folder is of a deployment that was not stopped, whose nodes have read further. "
                'Run "gridcep deploy" with it once more, and stop that.'
            )
        rules, timing = msgspec.convert(state["rules"], Rules), msgspec.convert(state["timing"], Timing)
        pipeline = cls(rules, timing, parts)
        for name in pipeline.engine.restore(state["engine"]).reset:
            _log.warning("This version of gridcep runs %s in another way, so its state is reset.", name)
        pipeline.generator.restore(state["time"])
        pipeline.positions, pipeline.tables = state["positions"], state["tables"]
        pipeline._adopt_plan()
        if parts.recent is not None:
            parts.recent.complete = False
        for name, intake in pipeline.intakes.items():
            intake.restore(state["intakes"][name])
        if parts.supervisor is not None and state["supervisor"] is not None:
            parts.supervisor.restore(state["supervisor"])
        return pipeline

    def snapshot(self) -> State:
        supervisor = self._parts.supervisor
        return {
            "rules": msgspec.to_builtins(self.rules),
            "timing": msgspec.to_builtins(self.generator.timing),
            "engine": self.engine.snapshot(),
            "time": self.generator.snapshot(),
            "intakes": {name: intake.snapshot() for name, intake in self.intakes.items()},
            "positions": self.positions,
            "tables": self.tables,
            "supervisor": None if supervisor is None else supervisor.snapshot(),
        }

    def replay(self, record: Record, *, readable: bool = True) -> None:
        """The messages of a step that is not `readable` are rejected unseen."""
        if isinstance(record, Change):
            record.rules = record.rules.pinning(self.rules.pinned)
            self.change(record, record.rules.compile())
            return
        for intake in self.intakes.values():
            intake.keeps_one_time = record.ticks is None
        admit = self.admit if readable else self._reject_unseen
        admissions = [admit(arrival, record.clock) for arrival in record.arrivals]
        self.note_positions(record)
        clocks = (
            {} if record.ticks is None else self.follow_fleets(record.ticks, record.arrivals, record.clock)
        )
        self.process(record, admissions, clocks)

    def go_live(self) -> None:
        """Ends a recovery with the work that its checkpoint left, whose results may be written already."""
        if self._paced is not None:
            self.work()
        self._is_live = True
        for intake in self.intakes.values():
            intake.keeps_one_time = False
        self.generator.resume()

    def waiting(self, stream: str) -> int:
        return self.engine.backlog if self._paced is None else self._paced.waiting(stream)

    def position_of(self, stream: str, seq: int) -> int | None:
        """An event's position among those that this process has read of its stream, if it has read it."""
        return seq

    def process(self, step: Step, admissions: Sequence[Admission], clocks: Mapping[str, Clocks]) -> None:
        """The second half, once the step is in the journal."""
        self._clock, supervisor, watch = step.clock, self._parts.supervisor, self.engine.watch
        for admission in admissions:
            stream = admission.arrival.stream
            watch.arrived = (self._is_live and admission.arrival.since) or None
            watch.later = admission.arrival.later if watch.arrived and len(admission.batches) == 1 else ()
            if supervisor is not None and is_hidden(stream):
                _tell(supervisor, admission)
            for batch in admission.batches:
                admitted = batch if supervisor is None else supervisor.gate(stream, batch, step.clock)
                self.engine.push(stream, admitted)
                if self._parts.recent is not None:
                    self._parts.recent.add(stream, admitted)
            for channel, rows in ((REJECTS, admission.rejects), (LATE, admission.late)):
                if rows:
                    self._emit(channel, pa.RecordBatch.from_pylist(rows, SIDE_SCHEMA))
        watch.arrived, watch.later = (self._is_live and step.since) or None, ()
        for stream, told in clocks.items():
            self.engine.tell(stream, told)
            if self._parts.recent is not None:
                self._parts.recent.tell(stream, told)
        for stream, watermark in step.watermarks.items():
            self.generator.advance(stream, watermark)
            self.engine.advance(stream, watermark)
            if self._parts.recent is not None:
                self._parts.recent.advance(stream, watermark)
        watch.arrived = None
        faults = [row for name in clocks for row in self.generator.fleets[name].take_faults()]
        self.engine.report(CLOCK_FAULTS, faults)
        self.loss_monitor.note_step(admissions, faults, step.clock)
        if supervisor is not None:
            supervisor.tick(step.clock)
        self.work()

    def change(self, change: Change, plan: Plan) -> Changes:
        """If the engine refuses the plan, nothing has changed."""
        stopped = self.loss_monitor.stopped() if change.revive else []
        if change.revive:
            self.engine.revive()
        stale = {name for name in change.tables if name in self.tables}
        before = {query.name.casefold() for query in self.plan.queries}
        if stale:
            # A table's rows hold from the beginning, so those who read the old ones must start again.
            self.engine.replan(without_tables(plan, stale))
        changes = self.engine.replan(plan)
        revived = tuple(name for name in changes.kept if name in stopped)
        kept = tuple(name for name in changes.kept if name not in revived)
        changes = Changes(kept, changes.reset + revived, changes.added, changes.removed)
        self.rules, self.plan, self.generator.timing = change.rules, plan, change.timing
        present = {source.name.casefold() for source in plan.sources}
        self.tables = {name: checksum for name, checksum in self.tables.items() if name in present}
        for name, rows in change.tables.items():
            self.tables[name] = change.digests[name] if change.digests else zlib.crc32(rows)
            self.engine.push(name, table := batch_from_bytes(rows))
            if self._parts.recent is not None:
                self._parts.recent.load(name, table)
            self.engine.advance(name, FOREVER)
        self._adopt_plan()
        self.work()
        after = {query.name.casefold() for query in plan.queries}
        if self._parts.feed is not None:
            self.unshown = [
                results for results in self.unshown if results[0].casefold() not in before - after
            ]
            for name in before - after:
                self._parts.feed.forget(name)
        if self._parts.recent is not None:
            self._parts.recent.note_restart([*changes.added, *changes.reset], self._clock)
        restarted = tuple(name for name in changes.added if name.casefold() in before)
        added = tuple(name for name in changes.added if name not in restarted)
        return Changes(changes.kept, changes.reset + restarted, added, changes.removed)

    def work(self) -> None:
        self.busy = False
        try:
            if self._is_live and self._paced is not None and (micros := self._slice or self.usual_slice):
                self.busy = self._paced.run_for(micros // 4 if self.is_hurried else micros)
            else:
                self.engine.run()
        # Operators' faults stay in their units. This is a bound that cannot be kept, or a cluster in trouble.
        except Error as error:
            if self.trouble is None:
                _log.error("A query has failed: %s", error)
            self.trouble = str(error)
        else:
            self.trouble = None
        if late := self.loss_monitor.note_work(self.engine.incidents(), self.intakes, self._clock):
            self._emit(LATE, pa.RecordBatch.from_pylist(late, SIDE_SCHEMA))

    def show(self) -> None:
        if self._parts.feed is not None:
            for results in self.unshown:
                self._parts.feed.add(*results)
        self.unshown.clear()

    def fed_sources(self) -> dict[str, Source]:
        """Those whose events enter in this process."""
        return live_sources(self.plan)

    def _adopt_plan(self) -> None:
        fed = self.fed_sources()
        self.declare(self.plan, {name: source for name, source in fed.items() if name not in self.tables})
        for intake in self.intakes.values():
            intake.awaits_sample = intake.source is self.rules.awaited(self.plan)
        self.loss_monitor.adopt(self.plan)
        if self._parts.recent is not None:
            self._parts.recent.adopt(self.plan)
        self._slice = time_slice(self.plan)
        self._parts.outputs.describe(output_schemas(self.plan, self.rules))
        if self._parts.supervisor is not None:
            self._parts.supervisor.attach(self.plan, self.engine, self._publish)

    def _reject_unseen(self, arrival: Arrival, clock: int) -> Admission:
        admission = Admission(arrival, clock)
        admission.reject_unread(_CRASHED)
        if (intake := self.intakes.get(arrival.stream.casefold())) is not None:
            intake.counts.add(admission.counts)
        return admission

    def _deliver(self, query: Query, batch: Batch) -> None:
        self._emit(query.name, batch)

    def _emit(self, stream: str, batch: Batch) -> None:
        self._parts.outputs.add(stream, batch, self.plan.timezone)
        if self._parts.feed is not None:
            self.unshown.append((stream, batch, self._clock))

    def _publish(self, channel: str, objects: Sequence[Mapping[str, Any]]) -> None:
        self._parts.outputs.add_objects(channel, objects)


def _tell(supervisor: Supervisor, admission: Admission) -> None:
    for messages in admission.arrival.messages:
        decoded = admission.decode(messages, None)
        for message, owner in zip(decoded.rows, decoded.owners, strict=True):
            try:
                supervisor.receive(admission.arrival.stream, message, admission.clock)
                admission.counts.accepted += 1
            except Error as error:
                admission.reject(admission.origin(messages, owner), str(error), messages.payloads[owner])
