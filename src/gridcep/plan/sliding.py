"""Hopping windows that overlap so much that they must share their rows."""

from dataclasses import dataclass

from gridcep.compute.aggregates import keeps_values
from gridcep.model.expr import Named
from gridcep.model.time import DAY, format_duration
from gridcep.plan.window import MOST_OVERLAP, Hopping, Window

# With an aggregate that keeps its values, from this many windows for each event.
_MOST_COPIES = 1_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sliding(Window):
    """Gives what a Window does. It keeps each key's rows once, and slides the aggregates across them."""

    kind = "sliding"
    operator = "sliding.SlidingOperator"
    showing = ()

    shape: Hopping

    @property
    def state_bound(self) -> str:
        return f"the last {format_duration(self.shape.size.longest)} of each key"

    @property
    def accumulated(self) -> tuple[()]:
        return ()


def should_slide(shape: Hopping, aggregates: tuple[Named, ...], *, is_pinned: bool) -> bool:
    if not shape.slide.micros:
        return False
    collects = any(keeps_values(named.expr) for named in aggregates)
    most = _MOST_COPIES if collects and not is_pinned else MOST_OVERLAP
    return shape.size.micros + shape.size.days * DAY > most * shape.slide.micros
