"""Windows with their aggregates, as a stage."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Named
from gridcep.model.time import Period, format_duration
from gridcep.model.types import TIMESTAMP
from gridcep.plan.stage import Stage

WINDOW_START = "window_start"
WINDOW_END = "window_end"


@dataclass(frozen=True)
class Hopping:
    """Tumbling when `slide` equals `size`. Weeks start on Monday."""

    size: Period
    slide: Period
    offset: int = 0

    def __str__(self) -> str:
        return f"every {self.size}" if self.size == self.slide else f"{self.size}, every {self.slide}"


@dataclass(frozen=True)
class Session:
    """Ends `gap` after its last event; an event at that very time starts the next."""

    gap: int

    def __str__(self) -> str:
        return f"sessions {format_duration(self.gap)} apart"


@dataclass(frozen=True)
class Counted:
    """`size` events of a group, starting every `slide` events. Its bounds are its first and last times."""

    size: int
    slide: int

    def __str__(self) -> str:
        return f"{self.size} events, every {self.slide}"


@dataclass(frozen=True)
class Whole:
    """A GROUP BY without a window, answered at the end of the input. Its bounds are NULL."""

    def __str__(self) -> str:
        return "the whole input"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Window(Stage):
    """Outputs `keys`, the window's bounds, then `aggregates`, each of which is an Aggregate.

    A result's TIME is the last microsecond of its window, so that windows of windows line up (for a
    counted or whole one, its last event's). Its SEQ is that of the group's first event.
    """

    kind = "window"
    needs_order = True

    shape: Hopping | Session | Counted | Whole
    keys: tuple[str, ...]
    aggregates: tuple[Named, ...]
    timezone: str = "UTC"

    @cached_property
    def schema(self) -> pa.Schema:
        bounds = [pa.field(WINDOW_START, TIMESTAMP), pa.field(WINDOW_END, TIMESTAMP)]
        keys = map(self.input_schema.field, self.keys)
        return event_schema([*keys, *bounds, *(aggregate.field for aggregate in self.aggregates)])

    @property
    def state_bound(self) -> str | None:
        if isinstance(self.shape, Hopping | Session):
            return "one row for each key of an open window"
        return None if self.keys else "one row for each open window"

    @property
    def horizon(self) -> int | None:
        return self.shape.size.longest - 1 if isinstance(self.shape, Hopping) else None

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    def describe(self) -> str:
        return f"aggregate {self.shape}" + (f" by {', '.join(self.keys)}" if self.keys else "")
