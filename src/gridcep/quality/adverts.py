"""What sources and the controller say to each other, and the controller's settings."""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

from gridcep.model.time import MILLISECOND, SECOND

FORMAT_VERSION = 1

Point: TypeAlias = tuple[float, float]
# A source need not advertise these: it is taken at its best until it has been measured.
PRESUMED = {"latency": 0.0, "completeness": 1.0}


@dataclass(frozen=True)
class Configuration:
    power_mw: float
    # Always with "interval". That and "latency" are in milliseconds.
    metrics: dict[str, float]

    @property
    def interval(self) -> int:
        return max(1, round(self.metrics["interval"] * MILLISECOND))

    def promise(self, metric: str) -> float | None:
        return self.metrics.get(metric, PRESUMED.get(metric))


@dataclass(frozen=True)
class Circle:
    x: float
    y: float
    radius: float


@dataclass(frozen=True)
class Advert:
    source: str
    stream: str
    configurations: dict[str, Configuration]
    # The column that says whom an event is about. Without one, the whole stream is one target, "".
    key: str | None = None
    # None: every target that another source of the stream names.
    targets: tuple[str, ...] | None = None
    # Empty: everywhere.
    coverage: tuple[Circle, ...] = ()
    # In percent.
    battery: float | None = None
    # The most targets that it observes at once.
    capacity: int | None = None
    budget: str | None = None
    # In place of the controller's usual one.
    switching_cost: float | None = None

    def covers(self, point: Point) -> bool:
        x, y = point
        return not self.coverage or any(math.hypot(x - c.x, y - c.y) <= c.radius for c in self.coverage)


@dataclass(frozen=True)
class Confirmation:
    source: str
    command: int


@dataclass(frozen=True)
class BatteryStatus:
    source: str
    battery: float


@dataclass(frozen=True)
class Leave:
    source: str


Message: TypeAlias = Advert | Confirmation | BatteryStatus | Leave


@dataclass(frozen=True)
class Order:
    """The whole state that a source is to be in, so that repeating a command does no harm."""

    configuration: str | None = None
    targets: tuple[str, ...] = ()


OFF = Order()


@dataclass(frozen=True)
class Command:
    number: int
    source: str
    order: Order

    def to_json(self) -> dict[str, object]:
        return {
            "version": FORMAT_VERSION,
            "command": self.number,
            "source": self.source,
            "action": "off" if self.order == OFF else "on",
            "configuration": self.order.configuration,
            "targets": [target for target in self.order.targets if target],
        }


@dataclass(frozen=True)
class Costs:
    """The paper's four monitoring costs of one source for one query, on the scale of milliwatts."""

    switching: float = 5.0
    analysis: float = 1.0
    window: float = 1.0
    assignment: float = 1.0


@dataclass(frozen=True)
class Tuning:
    system_weight: float = 1.0
    monitoring_weight: float = 1.0
    costs: Costs = Costs()
    # The most power, in milliwatts, that the sources of each budget may draw together.
    budgets: dict[str, float] = field(default_factory=dict)
    low_battery: float = 20.0
    # How long a source may take to confirm a command.
    confirm: int = 2 * SECOND
    # How long a degraded source is given before it is judged by what was measured.
    heal: int = 10 * SECOND
    # Once a choice has gone back and forth: how long a looser threshold, or a new coverage, must last.
    hold: int = 2 * SECOND
    look_ahead: int = 2 * SECOND
    # How long a source that failed is passed over. It doubles with each failure.
    retry: int = 30 * SECOND
