"""How long the driver of a live deployment waits for its workers, and what it does when events stick."""

import time
from collections.abc import Callable

from gridcep.model.errors import RequirementError
from gridcep.model.time import SECOND
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.coordinator import Coordinator

# Unless some query is more urgent, the driver waits this long for a step's results, and puts them in order.
STEP_MICROS = SECOND
# A query that may shed holds the others up for this share of the tightest bound, or of the usual one.
_PATIENCE_SHARE = 1 / 8
_USUAL_BOUND_MS = 2_000.0
# A deadlock shows only at rest, which steady traffic may never allow. After this long, it is waited for.
_SUSPICION_SECONDS = 1.0


class Pace:
    """For one epoch. `awaits_input` says whether input to come may free the events of a given time."""

    def __init__(self, coordinator: Coordinator, plan: Plan, awaits_input: Callable[[int], bool]) -> None:
        # Of a query that cannot keep its memory bound. Its events wait; those of the others do not.
        self.broken: RequirementError | None = None
        self._coordinator, self._awaits_input = coordinator, awaits_input
        bound = min((query.qos.latency_ms or _USUAL_BOUND_MS for query in plan.queries), default=0.0)
        sheds = any(query.qos.shed for query in plan.queries)
        self._patience = bound / 1_000 * _PATIENCE_SHARE if sheds else None
        self._shed_at: float | None = None
        self._stuck_at: int | None = None
        self._stuck_since = 0.0

    def settle(self, *, shedding: bool = True, give_up: Callable[[], object] = lambda: False) -> bool:
        """Until no unit can work. True if it has given up before."""
        with self._coordinator.readers_held():
            while self._coordinator.busy or self._stir():
                if give_up():
                    return True
                self._coordinator.hurry()
                self._coordinator.listen()
                if shedding:
                    self._shed_if_due()
        return False

    def attend(self, seconds: float) -> bool:
        """For that long or until there are results, and for all supervised work. True if work may be left."""
        coordinator, until = self._coordinator, time.monotonic() + seconds
        if self.broken is not None or self._suspects_deadlock():
            if not self.settle(give_up=lambda: coordinator.late):
                return False
        elif seconds * SECOND >= STEP_MICROS:
            self.settle(give_up=lambda: coordinator.late or time.monotonic() >= until)
            until = 0
        while coordinator.busy or self._stir():
            if is_supervised := self._awaits_supervised():
                coordinator.hurry()
            coordinator.listen(seconds if is_supervised else max(0.0, until - time.monotonic()))
            self._shed_if_due()
            if (coordinator.has_results or time.monotonic() >= until) and not self._awaits_supervised():
                return True
        return False

    def _awaits_supervised(self) -> bool:
        return self._coordinator.has_supervised_work and not self._coordinator.silent

    def _stir(self) -> bool:
        """At rest. True if it has given the workers something to do."""
        coordinator, stuck_at = self._coordinator, self._coordinator.stuck_at
        may_move = coordinator.has_readers and not coordinator.holds_readers
        if stuck_at is None or may_move or self._awaits_input(stuck_at):
            self.broken = coordinator.overflow
            return coordinator.relax()
        self.broken = coordinator.stretch()
        return self.broken is None

    def _shed_if_due(self) -> None:
        now = time.monotonic()
        if self._patience is None or self._coordinator.stuck_at is None:
            self._shed_at = None
        elif self._shed_at is None:
            self._shed_at = now + self._patience
        elif now >= self._shed_at:
            self._shed_at = now + self._patience
            self._coordinator.shed()

    def _suspects_deadlock(self) -> bool:
        now, stuck_at = time.monotonic(), self._coordinator.stuck_at
        if stuck_at is None or stuck_at != self._stuck_at or self._awaits_input(stuck_at):
            self._stuck_at, self._stuck_since = stuck_at, now
        return now - self._stuck_since > _SUSPICION_SECONDS or self._coordinator.overflow is not None
