"""What a query requires of the system, and of its input."""

from dataclasses import dataclass, field

from gridcep.model.errors import Place
from gridcep.model.expr import Expr

# The column that marks a result whose input did not meet its quality policy.
BELOW_QUALITY = "below_quality"


@dataclass(frozen=True)
class Qos:
    """A conjunction of QoS expressions, reduced to its tightest inclusive bounds. None is no bound."""

    latency_ms: float | None = None
    priority: int | None = None
    memory_events: int | None = None
    bandwidth_bps: float | None = None
    # Lose the least useful events when memory is full, instead of slowing the producer.
    shed: bool = False
    place: Place | None = field(default=None, compare=False)


@dataclass(frozen=True)
class QualityTerm:
    """One term of a quality policy. A threshold that reads columns of the raw stream is dynamic."""

    metric: str
    comparison: str
    threshold: Expr
    place: Place | None = field(default=None, compare=False)
