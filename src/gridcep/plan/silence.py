"""SILENCE OF as a stage: a key that has not been heard from for a while."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Named, columns_of
from gridcep.model.time import format_duration
from gridcep.plan.stage import Stage, by_keys

ROSTER_PORT = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Silence(Stage):
    """Outputs the partition's columns, then `measures`, once for each silence.

    Its inputs are the stream alone, or a roster and then the stream. A result has the deadline as its
    TIME, and the SEQ of the last event heard, or else of the key's row in the roster.
    """

    kind = "silence"
    operator = "silence.SilenceOperator"
    needs_order = True
    naming = ("partition_by",)
    showing = ("measures",)

    partition_by: tuple[str, ...] = ()
    duration: int
    # Expressions over the last event heard, whose columns are NULL for a key that never was.
    measures: tuple[Named, ...] = ()
    # When the keys of the roster start to count; None is at the stream's first event.
    since: int | None = None
    # The stream's name.
    label: str = field(default="", compare=False)

    @property
    def has_roster(self) -> bool:
        return len(self.inputs) == 2

    @cached_property
    def schema(self) -> pa.Schema:
        keys = map(self.input_schema.field, self.partition_by)
        return event_schema([*keys, *(measure.field for measure in self.measures)])

    @property
    def state_bound(self) -> str:
        if self.has_roster:
            return "one timer for each key of the roster"
        return f"one timer for each key heard in the last {format_duration(self.duration)}"

    @property
    def horizon(self) -> int | None:
        # Whether a key was never heard depends on the whole past.
        return None if self.has_roster else self.duration

    @property
    def look_back(self) -> int:
        return self.duration

    @property
    def split_keys(self) -> tuple[str, ...]:
        # A replica would not see the stream's first event.
        return () if self.has_roster and self.since is None else self.partition_by

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        measures = tuple(measure for measure in self.measures if measure.name in wanted)
        reads = {*self.partition_by, *columns_of(measure.expr for measure in measures)}
        return replace(self, measures=measures), reads

    @property
    def device_keys(self) -> tuple[str, ...]:
        # With a roster the work cannot be split, but each key still has a time of its own.
        return self.partition_by

    @property
    def waits_always(self) -> bool:
        return True

    @property
    def reports_absence(self) -> bool:
        return True

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.measures

    @property
    def event_inputs(self) -> tuple[Stage, ...]:
        return self.inputs[-1:]

    def describe(self) -> str:
        roster = ", expecting a roster" if self.has_roster else ""
        keys = by_keys(self.partition_by)
        return f"silence of {self.label}{keys} for {format_duration(self.duration)}{roster}"
