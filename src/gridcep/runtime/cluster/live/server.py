"""The live server of a deployment. Between its steps it looks after the workers."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from gridcep.model.errors import Error
from gridcep.node.ends import Deliver
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.control import Control
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.overload import OverloadDetector
from gridcep.runtime.cluster.live.pace import STEP_MICROS
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.reports import describe_hot_key, describe_layout
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.live.contract import MakeEngine, Supervisor
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.mishaps import listed
from gridcep.state.changes import Changes

_log = logging.getLogger(__name__)

_SPELL_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0
# The strata are sized after this much work, and again after twice as much each time.
_FIRST_SAMPLE_SECONDS, _LARGEST_SAMPLE_SECONDS = 2.0, 600.0

# Of the server's status, beside the engine's.
_PUBLISHED = ("health", "problems", "last_minute", "clocks", "queries")


class Adaptation:
    """Sizes the strata by their work. Moves units if results are late, or a worker fully busy, for long."""

    def __init__(
        self,
        engine: ClusterEngine,
        patience: float = _PATIENCE_SECONDS,
        sample: float = _FIRST_SAMPLE_SECONDS,
    ) -> None:
        self._engine = engine
        self._overload = OverloadDetector(patience)
        self._epoch = self._results = self._overdue = 0
        self._at = 0.0
        self._busy: dict[str, float] = {}
        # Each unit's busy seconds when the strain began.
        self._units_busy: dict[str, float] = {}
        # And when the strata were last sized.
        self._sampled: dict[str, float] = {}
        self._sample = sample

    def look(self, now: float) -> None:
        if now < self._at + _SPELL_SECONDS:
            return
        engine = self._engine
        if engine.coordinator.epoch != self._epoch:
            self._epoch = engine.coordinator.epoch
            self._busy, self._units_busy, self._sampled = {}, {}, {}
        if engine.coordinator.late:
            # Nothing can be measured or moved without it.
            return
        busy = {worker: report.busy_seconds for worker, report in engine.coordinator.reports.items()}
        results = sum(latencies.count for latencies in engine.watch.latencies.values())
        overdue = sum(engine.watch.overdue.values())
        loads = {worker: (busy[worker] - before) / (now - self._at) for worker, before in self._busy.items()}
        had_begun = self._overload.begun
        due = self._overload.note(
            now, results=results - self._results, overdue=overdue - self._overdue, loads=loads
        )
        self._at, self._busy, self._results, self._overdue = now, busy, results, overdue
        if due:
            _log.warning("Results have been late, or a worker fully busy, for some time.")
            recent = _since(self._units_busy, self._measure())
            if not (recent and engine.relieve(recent)):
                _log.warning("No move of a unit would help.")
        elif self._overload.begun and not had_begun:
            self._units_busy = self._measure()
        elif sum(busy.values()) - sum(self._sampled.values()) >= self._sample:
            self._sample = min(2 * self._sample, _LARGEST_SAMPLE_SECONDS)
            earlier, self._sampled = self._sampled, self._measure()
            if self._sampled and engine.resize(_since(earlier, self._sampled)):
                _log.info("Sized the strata by their work. %s", describe_layout(engine.coordinator.layout))

    def _measure(self) -> dict[str, float]:
        return {name: unit["busy_seconds"] for name, unit in self._engine.status()["units"].items()}


def _since(earlier: Mapping[str, float], totals: Mapping[str, float]) -> dict[str, float]:
    return {name: max(0.0, total - earlier.get(name, 0.0)) for name, total in totals.items()}


class EngineMaker:
    """Keeps the engine that it makes, which a supervisor may hide from the server."""

    def __init__(self, pool: WorkerPool, placer: Placer) -> None:
        self._pool, self._placer = pool, placer

    def __call__(self, plan: Plan, deliver: Deliver) -> ClusterEngine:
        self.engine = ClusterEngine(plan, deliver, self._pool, self._placer)
        return self.engine

    def deployment(self) -> Deployment:
        return self.engine.coordinator.layout.deployment

    def server(
        self, settings: Settings, make_engine: MakeEngine, supervisor: Supervisor | None = None
    ) -> "ClusterServer":
        """`make_engine` is this maker, or calls it."""
        server = ClusterServer(settings, make_engine, supervisor)
        server.maker = self
        return server


class ClusterServer(Server):
    maker: EngineMaker

    def __enter__(self) -> Self:
        super().__enter__()
        self.engine = self._cluster_engine()
        self._adaptation = Adaptation(self.engine)
        self._control = Control(self.settings.state)
        self._hot_units: set[str] = set()
        self._has_replies = False
        self.engine.coordinator.pool.on_reply = self._note_reply
        self.pipeline.usual_slice = STEP_MICROS
        _log.info("%s", self._greeting())
        return self

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        super().run(on_ready)
        self._control.publish(self._summary, now=True)

    def problems(self) -> list[str]:
        coordinator, problems = self.engine.coordinator, super().problems()
        if suspended := coordinator.layout.suspended:
            problems.append(f"Suspended for lack of room: {listed(list(suspended))}.")
        if silent := coordinator.pool.silent:
            problems.append(f"Not answering: {listed(list(silent))}.")
        return problems

    def step(self) -> bool:
        self.engine.look_after_workers()
        with suppress(Error):
            self._adaptation.look(time.monotonic())
        checkpointer = self.checkpointer
        is_due = time.monotonic() >= checkpointer.due and self.wants_checkpoint
        if is_due or 2 * checkpointer.journal_bytes > self.largest_journal:
            self.engine.begin_checkpoint()
        has_replies, self._has_replies = self._has_replies, False
        self.pipeline.busy = self.pipeline.busy or has_replies or self.engine.has_work
        more = super().step()
        self._control.publish(self._summary)
        if self._control.is_stop_wanted():
            self.stop()
        return more

    @property
    def wants_checkpoint(self) -> bool:
        return super().has_unsaved_work

    @property
    def has_unsaved_work(self) -> bool:
        """The workers' checkpoint comes first, so that little input has to be saved beside it."""
        return self.engine.has_new_checkpoint

    def _edit(self, edit: Callable[[Rules], Rules], submitted: str, *, read_tables: bool) -> Changes:
        self.engine.await_workers()
        return super()._edit(edit, submitted, read_tables=read_tables)

    def _note_caught_up(self) -> None:
        """An event of the replay may wait longer than it did, and give its result again only then."""
        if not self._outputs.awaits_repeats:
            return
        engine, until = self._cluster_engine(), self._repeated_by
        if engine.coordinator.stuck_at is None and (until is None or engine.has_passed(until)):
            super()._note_caught_up()

    @cached_property
    def _repeated_by(self) -> int | None:
        """First asked for at the end of the recovery."""
        return self._cluster_engine().repeated_by()

    def _note_reply(self) -> None:
        self._has_replies = True
        self.wake()

    def _cluster_engine(self) -> ClusterEngine:
        return self.maker.engine

    def _greeting(self) -> str:
        return describe_layout(self.engine.coordinator.layout)

    def _summary(self) -> dict[str, Any]:
        whole = self.status_now()
        status = whole["engine"]
        for hot in status["hot_keys"]:
            if hot["unit"] not in self._hot_units:
                self._hot_units.add(hot["unit"])
                _log.warning("%s", describe_hot_key(hot))
        return {**status, **{key: whole[key] for key in _PUBLISHED}, "trouble": whole["stalled"]}
