"""A modelled slow processor, so that the same storm overloads it on any machine.

The operators are the real ones. After each step of one that has state, the engine sleeps until the step has
taken as long as it would on the gateway. So the model costs no processor time, and a machine that is slow or
busy only sleeps less.
"""

import time
from collections.abc import Callable

from gridcep.model.time import MILLISECOND, SECOND
from gridcep.node.ends import Deliver
from gridcep.placement.demands import has_state
from gridcep.plan.graph import Plan
from gridcep.runtime.embedded import Runtime

MICROS_PER_EVENT = MILLISECOND
DESCRIPTION = (
    f"The processor is a modelled slow gateway: a pattern, window or alarm takes "
    f"{MICROS_PER_EVENT / MILLISECOND:g} ms for each event."
)


def sleep_for(micros: int) -> None:
    time.sleep(micros / SECOND)


class SlowGateway(Runtime):
    """Slow only within `run_for`. A change of rules first works off all that waits, and should not hang."""

    def __init__(
        self, plan: Plan, deliver: Deliver, now: Callable[[], int], sleep: Callable[[int], None]
    ) -> None:
        self._now, self._sleep = now, sleep
        # Within `run_for`: when the clock was last read, and the events that had been paid for by then.
        self._paid: tuple[int, int] | None = None
        super().__init__(plan, deliver, self._clock_after_work)

    def run_for(self, micros: int) -> bool:
        self._costly = [unit for unit in self.node.units.values() if has_state(unit.stage)]
        self._paid = self._now(), self._processed()
        try:
            return super().run_for(micros)
        finally:
            self._paid = None

    def _clock_after_work(self) -> int:
        """The runtime reads its clock before and after each step."""
        if self._paid is not None:
            (then, before), processed = self._paid, self._processed()
            cost = (processed - before) * MICROS_PER_EVENT
            if (left := min(cost, then + cost - self._now())) > 0:
                self._sleep(left)
            self._paid = self._now(), processed
        return self._now()

    def _processed(self) -> int:
        return sum(unit.counts.processed for unit in self._costly)
