"""Windows with their aggregates, as a stage."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import pyarrow as pa

from gridcep.compute.aggregates import keeps_values
from gridcep.model.errors import ProgramError
from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, columns_of
from gridcep.model.time import DAY, LONGEST_DURATION, Period, format_duration
from gridcep.model.types import TIMESTAMP
from gridcep.plan.stage import Stage, by_keys

WINDOW_START = "window_start"
WINDOW_END = "window_end"

# Each event is added to every window that holds it, so this bounds the work for one event.
MOST_OVERLAP = 10_000
# And this the results for one event.
MOST_SHARED = 1_000_000


def _check_sizes(size: int, slide: int, longest: int, most: int = MOST_OVERLAP) -> None:
    if size <= 0 or slide <= 0:
        raise ProgramError("A window's size, slide and gap must be more than zero.")
    if max(size, slide) > longest:
        raise ProgramError("A window can span at most 1,000 years, or 10^15 events.")
    if size > most * slide:
        raise ProgramError(
            f"Each event would lie in {size // slide:,} windows; the limit is {most:,}. "
            "Use a longer slide, or aggregate short tumbling windows first."
        )


def _nominal(period: Period) -> int:
    return period.micros + (period.days + 30 * period.months) * DAY


@dataclass(frozen=True)
class Hopping:
    """Tumbling when `slide` equals `size`. Weeks start on Monday."""

    tag: ClassVar[str] = "hopping"

    size: Period
    slide: Period
    offset: int = 0

    def __post_init__(self) -> None:
        # Windows of a fixed length can share their rows.
        most = MOST_SHARED if self.slide.micros else MOST_OVERLAP
        _check_sizes(_nominal(self.size), _nominal(self.slide), LONGEST_DURATION, most)
        if abs(self.offset) > LONGEST_DURATION:
            raise ProgramError("A window's offset can be at most 1,000 years.")
        if self.size.months and self.slide.micros:
            raise ProgramError("A window of months must slide by days, weeks or months.")

    def __str__(self) -> str:
        return f"every {self.size}" if self.size == self.slide else f"{self.size}, every {self.slide}"


@dataclass(frozen=True)
class Session:
    """Ends `gap` after its last event; an event at that very time starts the next."""

    gap: int

    def __post_init__(self) -> None:
        _check_sizes(self.gap, self.gap, LONGEST_DURATION)

    def __str__(self) -> str:
        return f"sessions {format_duration(self.gap)} apart"


@dataclass(frozen=True)
class Counted:
    """`size` events of a group, starting every `slide` events. Its bounds are its first and last times."""

    tag: ClassVar[str] = "counted"

    size: int
    slide: int

    def __post_init__(self) -> None:
        _check_sizes(self.size, self.slide, 10**15)

    def __str__(self) -> str:
        return f"{self.size} events, every {self.slide}"


@dataclass(frozen=True)
class Cumulating:
    """Windows that all start with their period of `size`, and end a `step` further each, up to its end."""

    tag: ClassVar[str] = "cumulating"

    size: Period
    step: Period
    offset: int = 0

    def __post_init__(self) -> None:
        _check_sizes(_nominal(self.size), _nominal(self.step), LONGEST_DURATION)
        if _nominal(self.step) > _nominal(self.size) or (self.size.micros and not self.step.micros):
            raise ProgramError("The step of CUMULATE comes first, and must be shorter than the size.")

    def __str__(self) -> str:
        return f"{self.size} so far, every {self.step}"


@dataclass(frozen=True)
class Closing:
    """The last key is the time at which a group is complete. Its bounds are its first time and that one."""

    tag: ClassVar[str] = "closing"

    def __str__(self) -> str:
        return "as time passes"


@dataclass(frozen=True)
class Whole:
    """A GROUP BY without a window, answered at the end of the input. Its bounds are NULL."""

    def __str__(self) -> str:
        return "the whole input"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Window(Stage):
    """Outputs `keys`, the window's bounds, then `aggregates`, each of which is an Aggregate.

    A result's TIME is the last microsecond of its window, so that windows of windows line up (for a
    counted or whole one, its last event's; for a counted one that the end of the input cuts short, the
    time at which the input ended). Its SEQ is that of the group's first event.
    """

    kind = "window"
    operator = "window.WindowOperator"
    remedy = "Group by a window or a context."
    needs_order = True
    passes_keys = True
    naming = ("keys",)
    showing: ClassVar[tuple[str, ...]] = ("aggregates",)
    streaming_form = (
        "Add a key that rises with time to GROUP BY or DISTINCT, such as time_bucket(1 HOUR, ts)."
    )

    shape: Hopping | Cumulating | Closing | Session | Counted | Whole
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
        collects = any(keeps_values(aggregate.expr) for aggregate in self.aggregates)
        values = ", and the values that it collects" if collects else ""
        if isinstance(self.shape, Hopping | Cumulating | Closing | Session):
            return f"one row for each key of an open window{values}"
        if self.keys or (collects and isinstance(self.shape, Whole)):
            return None
        return f"one row for each open window{values}"

    @property
    def horizon(self) -> int | None:
        return self.shape.size.longest - 1 if isinstance(self.shape, Hopping | Cumulating) else None

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        aggregates = tuple(aggregate for aggregate in self.aggregates if aggregate.name in wanted)
        return replace(self, aggregates=aggregates), {*self.keys, *columns_of(a.expr for a in aggregates)}

    @property
    def waits_always(self) -> bool:
        return isinstance(self.shape, Hopping | Cumulating | Closing | Session)

    @property
    def answers_at_end(self) -> bool:
        return isinstance(self.shape, Whole)

    @property
    def follows_one_event(self) -> bool:
        return False

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.aggregates

    @property
    def accumulated(self) -> tuple[Expr, ...]:
        return tuple(aggregate.expr for aggregate in self.aggregates)

    def describe(self) -> str:
        return f"aggregate {self.shape}{by_keys(self.keys)}"
