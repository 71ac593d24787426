"""Situations across streams: SEQUENCE, ALL OF and AT LEAST, and the joins that are planned as them."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, Navigate, columns_of
from gridcep.model.time import format_duration
from gridcep.plan.stage import Stage, by_keys

# An input column whose bit i says that the event meets the conditions that concern step i alone; BIGINT.
FITS = "$fits"
# In FITS: no event, but the news that a context's instance has closed.
CLOSES = -1

MOST_STEPS = 30
# How many events the counts of a situation may require in all.
MOST_REQUIRED = 1_000


class Form(Enum):
    SEQUENCE = auto()
    ALL_OF = auto()
    AT_LEAST = auto()


class Pick(Enum):
    NEXT = auto()
    LATEST = auto()
    EVERY = auto()


@dataclass(frozen=True)
class Step:
    """A step of a sequence, or an operand of the other forms. An absent one requires no event."""

    name: str
    least: int = 1
    most: int | None = 1
    absent: bool = False

    @property
    def required(self) -> int:
        return 0 if self.absent else self.least

    @property
    def is_range(self) -> bool:
        return self.least != self.most


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Situation(Stage):
    """Outputs the partition's columns, then `measures`. docs/situations.md defines the matches.

    A match has the TIME and SEQ of its last event. One that waits for its time limit has that deadline
    and the SEQ of its first event.
    """

    kind = "situation"
    operator = "situation.SituationOperator"
    remedy = "Add WITHIN."
    needs_order = True
    passes_keys = True
    naming = ("partition_by", "distinct", "instance")
    showing = ("measures",)
    purpose_column = FITS

    form: Form
    steps: tuple[Step, ...]
    # Conditions that relate steps. Every Column stands under a Navigate that names one step.
    conditions: tuple[Expr, ...] = ()
    # Each is a Navigate, to the first or last event of its variables, or an Aggregate over their events.
    measures: tuple[Named, ...] = ()
    partition_by: tuple[str, ...] = ()
    # A match's last event lies less than this after its first.
    within: int | None = None
    pick: Pick = Pick.NEXT
    consume: bool = False
    # For AT LEAST: how many events, and the column in which they must all differ (FITS: in their operand).
    count: int = 1
    distinct: str | None = None
    # When an event's partition closes, as a TIMESTAMP or NULL: none of its events comes from then on.
    expiry: Expr | None = None
    # The keys that name an instance, if rows with CLOSES can come. Those rows have no other keys.
    instance: tuple[str, ...] = ()
    # Whether the end of the input proves an absence, as it does for a join in plain SQL.
    flushes: bool = field(default=False, compare=False)
    # The operands as the user wrote them.
    label: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        keys = map(self.input_schema.field, self.partition_by)
        return event_schema([*keys, *(measure.field for measure in self.measures)])

    @property
    def looks_back(self) -> bool:
        """Whether an event before a match's first can rule it out."""
        steps = self.steps[:1] if self.form is Form.SEQUENCE else self.steps
        return any(step.absent for step in steps)

    @property
    def waits(self) -> bool:
        """Whether a match can be undecided until its time limit ends."""
        steps = self.steps[-1:] if self.form is Form.SEQUENCE else self.steps
        return any(step.absent or step.is_range for step in steps)

    @property
    def ends_in_range(self) -> bool:
        """Whether a match waits for more events to take, and for no absence."""
        last_required = max(index for index, step in enumerate(self.steps) if step.required)
        tail = self.steps[last_required:]
        return self.waits and self.form is Form.SEQUENCE and not any(step.absent for step in tail)

    @property
    def state_bound(self) -> str | None:
        if self.form is Form.AT_LEAST and self.count == 1:
            return "no state"
        if self.within is not None:
            return f"the last {format_duration(self.horizon or self.within)} of each key"
        if self.expiry is not None or self.instance:
            return "the events of the open contexts"
        return None

    @property
    def horizon(self) -> int | None:
        return None if self.within is None else self.within * (1 + self.looks_back)

    @property
    def chains(self) -> bool:
        return self.consume

    @property
    def look_back(self) -> int | None:
        return self.horizon

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.instance or self.partition_by

    @property
    def recalled(self) -> set[str]:
        """The columns that are read of an event after it has arrived."""
        names = columns_of([*self.conditions, *(measure.expr for measure in self.measures), self.expiry])
        return {*names, *self.partition_by, *([self.distinct] if self.distinct else [])}

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        stage = replace(self, measures=tuple(measure for measure in self.measures if measure.name in wanted))
        return stage, stage.recalled | {FITS}

    @property
    def keeps_position(self) -> bool:
        return not self.waits

    @property
    def waits_sometimes(self) -> bool:
        return self.waits

    @property
    def reports_absence(self) -> bool:
        return any(step.absent for step in self.steps)

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.measures

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(step.name for step in self.steps)

    @property
    def shared_keys(self) -> tuple[str, ...]:
        return self.partition_by

    @property
    def group_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.instance, *self.partition_by)))

    def describe(self) -> str:
        words = [
            self.label or self.form.name.lower().replace("_", " "),
            by_keys(self.partition_by).lstrip(),
            "" if self.within is None else f"within {format_duration(self.within)}",
            "" if self.pick is Pick.NEXT else f"pick {self.pick.name.lower()}",
            "consume" if self.consume else "",
        ]
        return " ".join(filter(None, words))


def first_fit(fits: NDArray[np.int64]) -> NDArray[np.uint8]:
    """In AT LEAST, an event that fits several operands counts as the first of them."""
    return np.asarray(np.bitwise_count((fits & -fits) - 1))


def steps_named(condition: Expr) -> set[str]:
    return {name for part in condition.walk() if isinstance(part, Navigate) for name in part.variables}
