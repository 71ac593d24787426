"""The engine behind a live server, with its units on a pool of workers.

`run_for` gives the workers what has come in, and delivers the results that they have so far; `run` waits for
all. If a worker is lost, a new epoch starts from the last checkpoint and is given all input since then
again; the results that were delivered before are known by their content, and left out.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gridcep.compat.formats import cluster_state
from gridcep.model.errors import DataError, Error, ProgramError
from gridcep.model.events import VIOLATIONS, Batch, times
from gridcep.model.state import State, decode
from gridcep.model.time import BEGINNING, FOREVER, SECOND
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver, built_in_events
from gridcep.node.incidents import Incidents
from gridcep.node.messages import End, Watermark
from gridcep.node.unit import Unit
from gridcep.node.watch import Detections, Watch, follows_one_event
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.carry import carried_layout, transfer_of
from gridcep.runtime.cluster.checkpoint import Cut
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Coordinator
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.live.history import History
from gridcep.runtime.cluster.live.pace import Pace
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.reports import report_change
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import WorkerLost, WorkerPool
from gridcep.runtime.reach import is_built_in, stages_fed_by, stages_on_tables
from gridcep.state.changes import Changes
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer, label_of

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_FORMAT = 3
# The driver only waits while the workers work, so it may as well look at its sources this often.
_LONGEST_WAIT_SECONDS = 0.01


@dataclass
class _Stream:
    watermark: int = BEGINNING
    latest: int = BEGINNING
    events: int = 0
    arrivals: Detections = field(default_factory=Detections)


class ClusterEngine:
    """Nothing starts on the workers until it is needed, so that `restore` can come first."""

    def __init__(
        self,
        plan: Plan,
        deliver: Deliver,
        pool: WorkerPool,
        placer: Placer,
        coordinator: Coordinator | None = None,
    ) -> None:
        self.watch = Watch()
        self.coordinator = coordinator or Coordinator(pool, timed=True)
        self.recoveries = 0
        self._deliver, self._pool, self._placer = deliver, pool, placer
        self._history = History()
        self._streams: dict[str, _Stream] = {}
        # What the next epoch inherits from, and whether the present one is still good.
        self._layout: Layout | None = None
        self._started = False
        # How many of the history's inputs this epoch has had.
        self._fed = 0
        # And how many the checkpoint in the making covers.
        self._covered = 0
        self._replaying = False
        self._busy_since: int | None = None
        # Why no epoch can get through the history, until the rules or the workers change.
        self._failure: Error | None = None
        self._pace = Pace(self.coordinator, plan, self._awaits_input)
        self._adopt(plan, Manifest.of(plan), {})

    @property
    def backlog(self) -> int:
        if self._failure is not None:
            return FOREVER
        return sum(self.coordinator.backlog(source.name) for source in self.plan.sources)

    def waiting(self, source: str) -> int:
        if self._failure is not None:
            return FOREVER
        found, coordinator = self.plan.source(source), self.coordinator
        return coordinator.backlog(found.name) + coordinator.waiting(self._reached[found.id])

    def push(self, source: str, batch: Batch) -> None:
        if batch.num_rows:
            found = self.plan.source(source)
            stream = self._streams[found.id]
            stream.events += batch.num_rows
            stream.latest = max(stream.latest, int(times(batch).max()))
            stream.arrivals.note_events(batch, found.lateness, wall_clock())
            self._history.inputs.append((found.id, batch))

    def advance(self, source: str, watermark: int) -> None:
        found = self.plan.source(source)
        stream = self._streams[found.id]
        if watermark > stream.watermark:
            stream.watermark = watermark
            stream.arrivals.note_watermark(watermark, wall_clock())
            self._history.inputs.append((found.id, Watermark(watermark)))
            if watermark == FOREVER:
                self._history.inputs.append((found.id, End()))

    def tell(self, source: str, clocks: Clocks) -> None:
        self._history.inputs.append((self.plan.source(source).id, clocks))

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        for source in self._built_ins if rows else ():
            if source.name == stream:
                own = self._streams[source.id]
                self.push(stream, built_in_events(source, rows, max(self.time, own.watermark), own.events))

    def wakeup(self) -> int | None:
        return self.coordinator.wakeup

    def incidents(self) -> Incidents:
        return self.coordinator.take_incidents()

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        """No unit runs in this process, and a worker that crashes does not end it."""

    @property
    def failures(self) -> dict[str, str]:
        """By the id of a stage, why a unit of it has stopped."""
        reports = self.coordinator.reports.values()
        return {stage: cause for report in reports for stage, cause in report.incidents.failures.items()}

    def revive(self) -> None:
        self.revive_where(lambda stage, cause: True, keys=True)

    def revive_where(self, is_chosen: Callable[[str, str], bool], *, keys: bool) -> set[str]:
        """Gives the stages whose stopped units start afresh. Their other replicas keep their state."""
        with suppress(Error):
            self._step(None)
            if keys:
                self._survive(self._readmit_keys)
            self._survive(self._checkpoint)
        stopped = {stage for stage, cause in self.failures.items() if is_chosen(stage, cause)}
        if stopped and self._layout is not None:
            saved = self._history.checkpoint
            units = {
                name: state
                for name, state in saved.units.items()
                if label_of(name) not in stopped or not decode(state).get("faults", {}).get("failure")
            }
            self._history.checkpoint = replace(saved, units=units)
            self._restart(self._layout)
        return stopped

    def _readmit_keys(self) -> None:
        self._catch_up()
        self.coordinator.tell_all(Share.readmit_keys)
        self._checkpoint()

    def run(self) -> None:
        self._run(None)

    def run_for(self, micros: int) -> bool:
        """Says whether the workers may still be at work."""
        return self._run(min(micros / SECOND, _LONGEST_WAIT_SECONDS))

    def _run(self, seconds: float | None) -> bool:
        self._busy_since = self._busy_since or wall_clock()
        for source in self._built_ins:
            self.advance(source.name, self.time)
        working = self._step(seconds)
        if (violations := self.watch.take_new()) and self._built_ins:
            self.report(VIOLATIONS, [vars(violation) for violation in violations])
            working = self._step(seconds)
        self._busy_since = self._busy_since if working else None
        if self._pace.broken is not None:
            raise self._pace.broken.with_traceback(None)
        return working

    @property
    def time(self) -> int:
        """That of the built-in streams. No single clock moves it."""
        streams = [self._streams[source.id] for source in self.plan.sources if not source.is_table]
        watermarks = (stream.watermark for stream in streams if stream.watermark > BEGINNING)
        return max(watermarks, default=max((stream.latest for stream in streams), default=BEGINNING))

    def deadline(self) -> int | None:
        return self.coordinator.deadline

    def snapshot(self) -> State:
        """If the workers cannot get through the input, it stays in the snapshot as it is."""
        try:
            self._survive(self._checkpoint)
        except Error:
            if self._history.checkpoint.layout is None:
                raise
        return {
            "cluster": _FORMAT,
            "incarnation": self.coordinator.epoch,
            "history": self._history.to_state(),
            "streams": {key: [s.watermark, s.latest, s.events] for key, s in self._streams.items()},
            "manifest": self._manifest.to_state(),
        }

    def restore(self, state: State) -> Changes:
        if "cluster" not in state:
            raise ProgramError(
                'The state folder was made by "gridcep serve", or with --placement. Use one of its own.'
            )
        if state["cluster"] > _FORMAT:
            raise DataError(f"The state has format {state['cluster']}, and this gridcep reads {_FORMAT}.")
        state = cluster_state(state, self.plan)
        self.coordinator.epoch = state["incarnation"]
        history = History.from_state(state["history"])
        transfer = transfer_of(history.checkpoint, Manifest.from_state(state["manifest"]), self.plan)
        self._history = history.carried(transfer)
        self._layout = self._history.checkpoint.layout
        self._streams = {key: _Stream(*values) for key, values in state["streams"].items()}
        self._adopt(self.plan, transfer.new, transfer.origins)
        self._restore_relays(state, transfer)
        self._survive(self._start)
        return transfer.changes()

    def replan(self, plan: Plan) -> Changes:
        """If the new plan cannot be placed, the old one stays."""
        with suppress(Error):
            self._step(None)
            self._survive(self._checkpoint)
        self._deliver_ready()
        transfer = transfer_of(self._history.checkpoint, self._manifest, plan)
        history, previous = self._history.carried(transfer), carried_layout(self._layout, transfer)
        layout = self._placer.place(plan, self._pool.workers, previous)
        already = self._layout.suspended if self._layout else ()
        if crowded := [name for name in layout.suspended if name not in already]:
            raise ProgramError(f"With nodes lost, these rules would leave no room for {', '.join(crowded)}.")
        if self._has_rows_on_their_way(plan, transfer) and history.without_tables(
            layout.running(plan), layout
        ):
            raise ProgramError(
                "A rule that reads a table cannot be added while rows of a table wait for room. "
                "Try again when they have left, or first remove the rule that they wait for."
            )
        self._history, self._layout = history, previous
        self._adopt(plan, transfer.new, transfer.origins)
        self._restart(layout)
        return transfer.changes()

    def status(self) -> dict[str, Any]:
        own: dict[str, Any] = {"units": {}, "shed": 0, "hot_keys": [], "suspended": []}
        with suppress(Error):
            own = self._survive(self._ask_status, despite_failure=self._started)
        received, workers = self.coordinator.received(), self._pool.workers
        alive = {node for nodes in workers.values() for node in nodes}
        return {
            **own,
            "sources": {s.name: {"events": self._streams[s.id].events} for s in self.plan.sources},
            "streams": {q.name: self.watch.status(q.name, received[q.name]) for q in self.plan.queries},
            "violations": [vars(violation) for violation in self.watch.violations],
            "workers": {name: list(nodes) for name, nodes in workers.items()},
            "lost_nodes": [node for node in self._placer.nodes if node not in alive],
            "recoveries": self.recoveries,
        }

    def look_after_workers(self) -> None:
        """Call often: notices a loss while nothing arrives, and makes use of a worker that has joined."""
        try:
            joined = self._pool.watch()
        except WorkerLost:
            self._lose()
            joined = False
        with suppress(Error):
            if joined and self._layout is not None:
                _log.warning("The workers are now: %s.", ", ".join(self._pool.workers))
                self.move(self._placer.place(self.plan, self._pool.workers, self._layout))
            elif not self._started:
                self._survive(self._catch_up)

    def relieve(self, busy: Mapping[str, float]) -> bool:
        """Takes work from the busiest worker, if there is a way."""
        if self._layout is None or not self._started:
            return False
        return self.move(self._placer.relieve(self.plan, self._pool.workers, self._layout, busy))

    def resize(self, busy: Mapping[str, float]) -> bool:
        """Gives each stratum the workers that its measured work calls for."""
        if self._layout is None or not self._started:
            return False
        return self.move(self._placer.resize(self.plan, self._pool.workers, self._layout, busy))

    def move(self, layout: Layout) -> bool:
        """Goes on with the units elsewhere. They take their state with them."""
        if self._started and self._layout is not None and layout.wired == self._layout.wired:
            # It may know of a worker that has joined, and has no unit yet.
            self._layout = self.coordinator.layout = layout
            return False
        with suppress(Error):
            self._survive(self._checkpoint)
        self._restart(layout)
        return True

    def _restore_relays(self, state: State, transfer: Transfer) -> None:
        """For an engine that has only a part of a deployment."""

    def _adopt(self, plan: Plan, manifest: Manifest, origins: Mapping[str, str]) -> None:
        self.plan, self._manifest = plan, manifest
        self._streams = {s.id: self._streams.get(origins.get(s.id, ""), _Stream()) for s in plan.sources}
        self._built_ins = list(filter(is_built_in, plan.sources))
        self._sources_of: dict[str, tuple[list[str], bool]] = {}
        self._reached = {source.id: stages_fed_by(plan, source) for source in plan.sources}

    def _has_rows_on_their_way(self, plan: Plan, transfer: Transfer) -> bool:
        """A refill would lose them, since it takes the old readers to have had all."""
        kept = {transfer.origins.get(label, "") for label in stages_on_tables(plan)}
        entering = (self.coordinator.backlog(table.name) for table in self.plan.sources if table.id in kept)
        return any(entering) or self.coordinator.waiting(kept) > 0

    def _restart(self, layout: Layout) -> None:
        """A failure here shows at the next `run`."""
        self._started, self._failure = False, None
        with suppress(Error):
            self._survive(lambda: self._start(layout))
            # New source units have yet to learn the time.
            marks = [
                (key, s.watermark) for key, s in self._streams.items() if BEGINNING < s.watermark < FOREVER
            ]
            self._history.inputs += [(key, Watermark(watermark)) for key, watermark in marks]
            self._survive(self._checkpoint)

    def _survive(self, action: Callable[[], _T], *, despite_failure: bool = False) -> _T:
        if self._failure is not None and not despite_failure:
            raise self._failure.with_traceback(None)
        try:
            for _ in range(MOST_LOSSES):
                try:
                    return action()
                except WorkerLost:
                    self._lose()
            raise DataError("Workers keep dying. Their logs are in Ray's session folder.")
        except Error as error:
            self._failure = error
            raise

    def _lose(self) -> None:
        self._started, self._failure = False, None
        self.recoveries += 1
        self._pool.regroup()

    def _start(self, layout: Layout | None = None) -> None:
        history, coordinator, plan = self._history, self.coordinator, self.plan
        if layout is None or not {unit.node for unit in layout.wired.units} <= self._pool.workers.keys():
            layout = self._placer.place(plan, self._pool.workers, layout or self._layout)
        report_change(self._layout, layout)
        self._layout, self._started = layout, False
        wanted = [query.name for query in plan.queries]
        if (refill := history.without_tables(layout.running(plan), layout)) is not None:
            on_tables = stages_on_tables(plan)
            on_streams = [query.name for query in plan.queries if query.stage.id not in on_tables]
            coordinator.start(plan, layout, refill[0], on_streams, muted=refill[1])
            tables = (source for source in plan.sources if source.id in history.tables)
            coordinator.feed((table.name, given) for table in tables for given in history.tables[table.id])
            coordinator.settle()
            filled = coordinator.checkpoint()
            history.rewind()
            self._collect()
            history.rebase(replace(filled, consumers=history.checkpoint.consumers | filled.consumers))
        coordinator.start(plan, layout, history.checkpoint, wanted)
        history.rewind()
        self._pace = Pace(coordinator, plan, self._awaits_input)
        self._started, self._fed, self._replaying = True, 0, bool(history.inputs or history.delivered)

    def _catch_up(self, seconds: float | None = None) -> bool:
        """True if the workers may still be at work, which they are not unless `seconds` is given."""
        self._feed()
        if seconds is None:
            self._pace.settle()
        working = seconds is not None and self._pace.attend(seconds)
        self._collect()
        if not working and self.coordinator.stuck_at is None:
            self._history.caught_up()
        if not working:
            self._history.note_rest(self._fed, found_late=self.coordinator.found_late)
            self.coordinator.found_late = False
        return working

    def _feed(self) -> None:
        if not self._started:
            self._start()
        coordinator, history = self.coordinator, self._history
        for place in history.pauses if self._replaying else ():
            coordinator.is_repeating = True
            self._feed_until(place)
            self._pace.settle(shedding=False)
        coordinator.is_repeating = False
        self._feed_until(len(history.inputs))
        if self._replaying:
            # It comes all at once, which is no reason to shed it.
            self._replaying = False
            self._pace.settle(shedding=False)

    def _feed_until(self, place: int) -> None:
        names, inputs = {source.id: source.name for source in self.plan.sources}, self._history.inputs
        self.coordinator.feed((names.get(key, key), message) for key, message in inputs[self._fed : place])
        self._fed = place

    def _awaits_input(self, stuck_at: int) -> bool:
        """Whether a stream that is behind may yet free the events that wait."""
        return any(self._is_behind(source, stuck_at) for source in self.plan.sources)

    def _is_behind(self, source: Source, time: int) -> bool:
        return self._streams[source.id].watermark <= time and not self.coordinator.backlog(source.name)

    def _collect(self) -> None:
        for query, batch in self.coordinator.take_results():
            self._history.take(query, batch)
        if (cut := self.coordinator.take_checkpoint()) is not None:
            self._advance_to(cut)

    def _advance_to(self, cut: Cut) -> None:
        self._history.advance_to(cut, self.plan, self._covered)
        self._fed -= self._covered

    def _step(self, seconds: float | None) -> bool:
        working = self._survive(partial(self._catch_up, seconds))
        self._deliver_ready()
        return working

    def _deliver_ready(self) -> None:
        ready, self._history.ready = self._history.ready, []
        for name, batch in ready:
            self._time(query := self.plan.query(name), batch)
            self._deliver(query, batch)

    def _time(self, query: Query, batch: Batch) -> None:
        if query.name not in self._sources_of:
            stages = upstream([query.stage])
            streams = [s.id for s in stages if isinstance(s, Source) and not s.is_table]
            self._sources_of[query.name] = streams, follows_one_event(query)
        now = wall_clock()
        detected = np.full(batch.num_rows, now)
        streams, is_prompt = self._sources_of[query.name]
        busy_since = None if is_prompt else self._busy_since or now
        for key in streams:
            detected = np.minimum(detected, self._streams[key].arrivals.clocks(batch, busy_since))
        self.watch.received(query, now - detected, now)

    def _begin_checkpoint(self) -> None:
        self._feed()
        if not self.coordinator.is_checkpointing:
            self._covered = self._fed
            self.coordinator.begin_checkpoint()

    def _await_checkpoint(self) -> None:
        self._collect()
        while self.coordinator.is_checkpointing:
            self.coordinator.listen()
            self._collect()

    def _checkpoint(self) -> None:
        """Of all input so far."""
        self._feed()
        self._await_checkpoint()
        self._begin_checkpoint()
        self._await_checkpoint()

    def _ask_status(self) -> dict[str, Any]:
        if not self._started:
            self._catch_up()
        return self.coordinator.status()
