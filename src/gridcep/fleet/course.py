"""How a stream has gone so far: its time, whether it is in order, and how far out of it."""

from dataclasses import dataclass

import numpy as np

from gridcep.fleet.devices import Longs
from gridcep.model.time import BEGINNING, FOREVER, HOUR, MILLISECOND
from gridcep.node.clocks import IN_STEP

# Measured disorder is remembered for one to two of these, and waited for with a margin.
_DISORDER_SPAN = HOUR
_DISORDER_MARGIN = 100 * MILLISECOND


@dataclass
class Course:
    level: int = BEGINNING
    in_order: bool = True
    events: int = 0
    serial: int = BEGINNING
    # Its earliest event, the fleet's time then, and the server's clock.
    first_time: int = FOREVER
    first_level: int = BEGINNING
    first_clock: int = FOREVER
    judged_at: int = BEGINNING
    # The worst disorder in this span of the fleet's time, and in the one before.
    span: int = 0
    disorder: int = 0
    earlier_disorder: int = 0

    def reach(self, moments: Longs) -> int:
        """How far these events take its time by small steps. A wrong clock shows as a jump."""
        if (level := self.level) == BEGINNING:
            return level
        if (top := int(moments.max())) <= level + IN_STEP:
            return max(top, level)
        ordered = np.concatenate([[level], np.sort(moments[moments > level])])
        jumps = np.flatnonzero(np.diff(ordered) > IN_STEP)
        return int(ordered[jumps[0]]) if len(jumps) else top

    def measure_disorder(self, moments: Longs) -> None:
        if self.in_order or self.level == BEGINNING:
            return
        if (span := self.level // _DISORDER_SPAN) != self.span:
            self.span, self.earlier_disorder, self.disorder = span, self.disorder, 0
        earliest = int(moments.min(where=moments >= self.level - IN_STEP, initial=self.level))
        self.disorder = max(self.disorder, self.level - earliest)

    def allowance(self) -> int:
        """How long to wait for the disorder."""
        worst = max(self.disorder, self.earlier_disorder)
        return min(IN_STEP, worst + worst // 4 + _DISORDER_MARGIN) if worst else 0
