"""What to minimise, by which method, and for how long."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

_SAFETY_NET_SECONDS = 120


class Method(StrEnum):
    AUTO = "auto"
    EXACT = "exact"
    GREEDY = "greedy"


class Objective(StrEnum):
    COST = "cost"
    SLOWEST_PATH = "slowest-path"
    TRAFFIC = "traffic"


@dataclass(frozen=True)
class Budget:
    """When a search must end."""

    deadline: float
    clock: Callable[[], float]
    # Do a fixed, modest amount of work, so that the result does not depend on the machine's speed.
    # The deadline is then only a safety net.
    repeatable: bool = False

    @staticmethod
    def of(seconds: float, clock: Callable[[], float] = time.monotonic) -> "Budget":
        return Budget(clock() + seconds, clock)

    @staticmethod
    def fixed_work() -> "Budget":
        return replace(Budget.of(_SAFETY_NET_SECONDS), repeatable=True)

    @property
    def left(self) -> float:
        return max(0.0, self.deadline - self.clock())

    def part(self, share: float) -> "Budget":
        """That share of what is left."""
        return self if self.repeatable else replace(self, deadline=self.clock() + share * self.left)
