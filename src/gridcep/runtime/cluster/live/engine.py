"""The engine behind a live server, with its units on a pool of workers.

`run_for` gives the workers what has come in, and delivers the results that they have so far; `run` waits for
all. If a worker is lost, a new epoch starts from the last checkpoint and is given all input since then
again; the results that were delivered before are known by their content, and left out.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from gridcep.compat.formats import cluster_state
from gridcep.connectors.live.contract import Outage
from gridcep.model.errors import DataError, Error, ProgramError
from gridcep.model.events import VIOLATIONS
from gridcep.model.state import State, decode
from gridcep.model.time import BEGINNING, FOREVER, SECOND
from gridcep.node.ends import Deliver
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Message, Watermark
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.carry import carried_layout, transfer_of
from gridcep.runtime.cluster.checkpoint import Cut
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Coordinator
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.layout import UNDIVIDED, Layout, Misfit
from gridcep.runtime.cluster.live.from_serve import as_deployed
from gridcep.runtime.cluster.live.history import History
from gridcep.runtime.cluster.live.pace import STEP_MICROS, Pace
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.reports import describe_layout, report_change
from gridcep.runtime.cluster.rescaling import rescaled
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.mishaps import listed
from gridcep.runtime.reach import is_built_in, stages_fed_by
from gridcep.runtime.streams import Streams
from gridcep.state.changes import Changes
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer, label_of

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_FORMAT = 3
# The driver only waits while the workers work, so it may as well look at its sources this often.
_LONGEST_WAIT_SECONDS = 0.01
_RETRY_SECONDS = 10.0


class ClusterEngine(Streams):
    """Nothing starts on the workers until it is needed, so that `restore` can come first."""

    def __init__(
        self,
        plan: Plan,
        deliver: Deliver,
        pool: WorkerPool,
        placer: Placer,
        coordinator: Coordinator | None = None,
    ) -> None:
        super().__init__(wall_clock)
        self.coordinator = coordinator or Coordinator(pool, timed=True)
        self.recoveries = 0
        self._deliver, self._pool, self._placer = deliver, pool, placer
        self._history = History()
        # What the next epoch inherits from, and whether the present one is still good.
        self._layout: Layout | None = None
        self._started = False
        # How many of the history's inputs this epoch has had.
        self._fed = 0
        # And how many the checkpoint in the making covers.
        self._covered = 0
        self._replaying = self._has_joined = False
        # Whether input has come since the last run that is worth waiting for.
        self._has_input = self._is_overdue = False
        # Whether the one that `begin_checkpoint` asked for is under way, or complete and not yet saved.
        self._is_preparing = self.has_new_checkpoint = False
        # Why no epoch can get through the history, until the rules or the workers change.
        self._failure: Error | None = None
        # Not while the replicas have to stay as they are, because events wait for them.
        self.is_divided_as_wanted = True
        self._redivided_at = 0.0
        self._pace = Pace(self.coordinator, plan, self._awaits_input)
        self._take_on(plan, Manifest.of(plan), {})

    @property
    def backlog(self) -> int:
        if self._failure is not None:
            return FOREVER
        return sum(self.coordinator.backlog(source.name) for source in self.plan.sources)

    @property
    def has_work(self) -> bool:
        """Whether a run would have anything to wait for, or to deliver."""
        return self.coordinator.busy or self.coordinator.has_results or bool(self._history.ready)

    def waiting(self, source: str) -> int:
        if self._failure is not None:
            return FOREVER
        found, coordinator = self.plan.source(source), self.coordinator
        # What waits for a worker that does not answer is no reason to keep the stream from other queries.
        queued = 0 if coordinator.late else coordinator.waiting(self._reached[found.id])
        return coordinator.backlog(found.name) + queued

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
        """Says whether the workers may still be at work.

        After a whole step has taken too long, none is waited for until they have come to rest.
        """
        is_step = micros >= STEP_MICROS and self._has_input and not self._is_overdue
        working = self._run(micros / SECOND if is_step else min(micros / SECOND, _LONGEST_WAIT_SECONDS))
        self._is_overdue = working and (is_step or self._is_overdue)
        return working

    def _run(self, seconds: float | None) -> bool:
        self._busy_since = self._busy_since or wall_clock()
        self._advance_built_ins()
        working, self._has_input = self._step(seconds), False
        if (violations := self.watch.take_new()) and self._built_ins:
            self.report(VIOLATIONS, [vars(violation) for violation in violations])
            working = self._step(seconds)
        self._busy_since = self._busy_since if working else None
        if self._pace.broken is not None:
            raise self._pace.broken.with_traceback(None)
        return working

    def deadline(self) -> int | None:
        return self.coordinator.deadline

    def begin_checkpoint(self) -> None:
        """Does not wait. Later runs bring it in, and then set `has_new_checkpoint`."""
        if not self.has_new_checkpoint:
            with suppress(Error):
                self._survive(self._begin_checkpoint)
                self._is_preparing = True

    def snapshot(self) -> State:
        """The input since the last checkpoint stays in it as it is, such as what a frozen worker owes."""
        try:
            if not self.has_new_checkpoint:
                self._survive(partial(self._checkpoint, patient=self._history.checkpoint.layout is None))
        except Error:
            if self._history.checkpoint.layout is None:
                raise
        self.has_new_checkpoint = False
        return {
            "cluster": _FORMAT,
            "incarnation": self.coordinator.epoch,
            "history": self._history.to_state(),
            "streams": self._positions(),
            "manifest": self._manifest.to_state(),
        }

    def restore(self, state: State) -> Changes:
        if "tables" in state:
            state, changes = as_deployed(state, self.plan)
            self.restore({"cluster": _FORMAT, **state})
            return changes
        if "cluster" not in state:
            raise ProgramError("The state folder was made with --placement. Use one of its own.")
        if state["cluster"] > _FORMAT:
            raise DataError(f"The state has format {state['cluster']}, and this gridcep reads {_FORMAT}.")
        state = cluster_state(state, self.plan)
        self.coordinator.epoch = state["incarnation"]
        history = History.from_state(state["history"])
        transfer = transfer_of(history.checkpoint, Manifest.from_state(state["manifest"]), self.plan)
        self._history = history.carried(transfer)
        self._layout = self._history.checkpoint.layout
        self._take_on(self.plan, transfer.new, _carried(state["streams"], transfer))
        self._restore_relays(state, transfer)
        self._survive(self._start)
        self._redivide()
        return transfer.changes()

    def replan(self, plan: Plan) -> Changes:
        """If the new plan cannot be placed, the old one stays."""
        with suppress(Error):
            self._step(None)
            self._survive(self._checkpoint)
        self._deliver_ready()
        transfer = transfer_of(self._history.checkpoint, self._manifest, plan)
        history, previous = self._history.carried(transfer), carried_layout(self._layout, transfer)
        try:
            layout = self._place(plan, previous)
        except Misfit:
            # The new rules do not allow the copies that there are.
            layout = previous = self._place(plan, UNDIVIDED)
            if (divided := rescaled(history.checkpoint, plan, layout, live=True)) is None:
                raise
            history = replace(history, checkpoint=divided)
        already = self._layout.suspended if self._layout else ()
        if crowded := [name for name in layout.suspended if name not in already]:
            raise ProgramError(f"With nodes lost, these rules would leave no room for {', '.join(crowded)}.")
        self._history, self._layout = history, previous
        self._take_on(plan, transfer.new, _carried(self._positions(), transfer))
        self._restart(layout)
        self._redivide()
        return transfer.changes()

    def status(self) -> dict[str, Any]:
        own: dict[str, Any] = {"units": {}, "shed": 0, "hot_keys": [], "suspended": []}
        with suppress(Error):
            own = self._survive(self._ask_status, despite_failure=self._started)
        received, workers = self.coordinator.received(), self._pool.workers
        alive = {node for nodes in workers.values() for node in nodes}
        return {
            **own,
            "sources": self._source_status(),
            "streams": {q.name: self.watch.status(q.name, received[q.name]) for q in self.plan.queries},
            "violations": [vars(violation) for violation in self.watch.violations],
            "workers": {name: list(nodes) for name, nodes in workers.items()},
            "lost_nodes": [node for node in self._placer.nodes if node not in alive],
            "recoveries": self.recoveries,
        }

    def repeated_by(self) -> int | None:
        """The time on the server's clock by which a replay that has just ended has given its results."""
        return self._history.repeated_by()

    def has_passed(self, moment: int) -> bool:
        """Whether the workers were told of this time on the server's clock, and have done what was due."""
        return self._history.has_told(moment) and not self.has_work

    def look_after_workers(self) -> None:
        """Call often: notices a loss while nothing arrives, and makes use of a worker that has joined."""
        try:
            if self._pool.watch():
                _log.warning("The workers are now: %s.", ", ".join(self._pool.workers))
                self._has_joined = True
        except WorkerLost:
            self._lose()
        with suppress(Error):
            if self._has_joined and self._layout is not None and not self._pool.late:
                self.move(self._place(self.plan, self._layout))
            elif not self._started:
                self._survive(partial(self._catch_up, 0))
            elif not self.is_divided_as_wanted and time.monotonic() > self._redivided_at + _RETRY_SECONDS:
                self._redivide()

    def await_workers(self) -> None:
        """Raises Outage unless all answer within some seconds. A new epoch needs them all."""
        while self._pool.late:
            if silent := sorted(self._pool.workers.keys() & self._pool.silent):
                raise Outage(f"The rules cannot change while there is no answer from {listed(silent)}.")
            time.sleep(_LONGEST_WAIT_SECONDS)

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
        """Goes on with the units elsewhere. They take their state with them, or it is divided anew."""
        if self._started and self._layout is not None and layout.is_wired_as(self._layout):
            # It may know of a worker that has joined, and has no unit yet.
            self._layout = self.coordinator.layout = layout
            self._has_joined = False
            return False
        rescales = self._layout is not None and layout.divides_anew(self._layout)
        with suppress(Error):
            self._survive(self._checkpoint_at_rest if rescales else partial(self._checkpoint, patient=False))
        if self._pool.late or (rescales and not self._rescale(layout)):
            return False
        self._has_joined = False
        self._restart(layout)
        return True

    def _place(self, plan: Plan, previous: Layout | None) -> Layout:
        try:
            return self._placer.place(plan, self._pool.workers, previous)
        except Misfit:
            assert previous is not None
            if previous.by_stage.keys() != {stage.id for stage in previous.running(plan).stages}:
                raise
            workers = dict.fromkeys(previous.workers, min(self._pool.workers))
            return replace(previous, workers=workers, is_provisional=True)

    def _redivide(self) -> None:
        """If the replicas no longer suit the rules, the number of workers or the topology."""
        assert self._layout is not None
        self.is_divided_as_wanted, self._redivided_at = False, time.monotonic()
        with suppress(Error):
            if self._layout.is_provisional:
                wanted = self._place(self.plan, UNDIVIDED)
            else:
                wanted = self._placer.redivide(self.plan, self._pool.workers, self._layout)
            self.is_divided_as_wanted = wanted is self._layout or self.move(wanted) or self._layout is wanted

    def _checkpoint_at_rest(self) -> None:
        self._feed()
        with self.coordinator.readers_held():
            if not self._pace.settle(give_up=lambda: self.coordinator.late):
                self._checkpoint(patient=False)

    def _rescale(self, layout: Layout) -> bool:
        history = self._history
        if history.inputs or (divided := rescaled(history.checkpoint, self.plan, layout, live=True)) is None:
            return False
        history.checkpoint, self._layout = divided, layout
        _log.warning("Divided the state anew. %s", describe_layout(layout))
        return True

    def _restore_relays(self, state: State, transfer: Transfer) -> None:
        """For an engine that has only a part of a deployment."""

    def _enter(self, source: Source, message: Message) -> None:
        self._history.inputs.append((source.id, message))
        self._has_input = self._has_input or not is_built_in(source)

    def _positions(self) -> dict[str, list[int]]:
        return {s.source.id: [s.watermark, s.latest, s.events] for s in self.streams.values()}

    def _take_on(self, plan: Plan, manifest: Manifest, positions: Mapping[str, Sequence[int]]) -> None:
        self._adopt(plan)
        self._manifest = manifest
        self._reached = {source.id: stages_fed_by(plan, source) for source in plan.sources}
        for stream in self.streams.values():
            if stream.source.id in positions:
                stream.watermark, stream.latest, stream.events = positions[stream.source.id]

    def _restart(self, layout: Layout) -> None:
        """A failure here shows at the next `run`."""
        self._started, self._failure = False, None
        with suppress(Error):
            self._survive(lambda: self._start(layout))
            # New source units have yet to learn the time.
            timed = (stream for stream in self.streams.values() if BEGINNING < stream.watermark < FOREVER)
            self._history.inputs += [(stream.source.id, Watermark(stream.watermark)) for stream in timed]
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
            layout = self._place(plan, layout or self._layout)
        report_change(self._layout, layout)
        self._layout, self._started = layout, False
        saved, afresh, rows = history.refill(layout.running(plan), layout)
        coordinator.start(plan, layout, saved, [query.name for query in plan.queries], afresh)
        coordinator.feed(rows)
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
        self._history.note_step(self._fed, at_rest=not working, found_late=self.coordinator.found_late)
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
        return self.watermark(source.name) <= time and not self.coordinator.backlog(source.name)

    def _collect(self) -> None:
        for query, batch in self.coordinator.take_results():
            self._history.take(query, batch)
        if (cut := self.coordinator.take_checkpoint()) is not None:
            self._advance_to(cut)

    def _advance_to(self, cut: Cut) -> None:
        self._history.advance_to(cut, self.plan, self._covered)
        self._fed -= self._covered
        self.has_new_checkpoint, self._is_preparing = self._is_preparing, False

    def _step(self, seconds: float | None) -> bool:
        working = self._survive(partial(self._catch_up, seconds))
        self._deliver_ready()
        return working

    def _deliver_ready(self) -> None:
        ready, self._history.ready = self._history.ready, []
        for name, batch in ready:
            self._time_results(query := self.plan.query(name), batch)
            self._deliver(query, batch)

    def _begin_checkpoint(self) -> None:
        self._feed()
        if not self.coordinator.is_checkpointing:
            self.coordinator.begin_checkpoint(self._note_barrier)

    def _note_barrier(self) -> None:
        self._covered = self._fed

    def _await_checkpoint(self, *, patient: bool) -> None:
        self._collect()
        while self.coordinator.is_checkpointing and (patient or not self.coordinator.late):
            self.coordinator.listen()
            self._collect()

    def _checkpoint(self, *, patient: bool = True) -> None:
        """Of all input so far. Unless `patient`, it leaves that to later runs if a worker is late."""
        self._feed()
        self._await_checkpoint(patient=patient)
        self._begin_checkpoint()
        self._await_checkpoint(patient=patient)

    def _ask_status(self) -> dict[str, Any]:
        if not self._started:
            self._catch_up()
        return self.coordinator.status()


def _carried(positions: Mapping[str, _T], transfer: Transfer) -> dict[str, _T]:
    return {label: positions[origin] for label, origin in transfer.origins.items() if origin in positions}
