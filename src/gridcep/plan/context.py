"""Contexts that events open and close, what is aggregated over their instances, and throttles.

A calendar context needs none of this: its bounds are a function of the event's time.
"""

from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import SEQ, event_schema
from gridcep.model.expr import Column, Expr, Named, SortKey
from gridcep.model.time import format_duration
from gridcep.model.types import BIGINT, BOOLEAN, TIMESTAMP
from gridcep.plan.stage import Stage, by_keys

# An instance is identified by its context's keys, its START and its NUMBER.
START = "$context_start"
# Counts the instances of one key that open at the same time.
NUMBER = "$context_number"
# NULL while only a closing event can tell.
END = "$context_end"
# True in a row that ends an instance.
CLOSES = "$closes"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Context(Stage):
    """Turns opening and closing events, told apart by CLOSES, into a row at each end of each instance.

    An instance covers [START, END). A closing event ends all instances of its key. Both rows have the
    SEQ of the opening event; the one that closes is NULL in `carried`.
    """

    kind = "context"
    operator = "context.ContextOperator"
    remedy = "Give the context a limit with FOR."
    needs_order = True
    naming = ("keys",)
    showing = ("carried",)
    purpose_column = CLOSES

    keys: tuple[str, ...]
    # The opening event's other columns.
    carried: tuple[str, ...] = ()
    duration: int | None = None
    # Otherwise an opening event is ignored while its key has an instance.
    overlapping: bool = False
    # Both inputs come from one stream, so their positions say which of two simultaneous events was first.
    one_stream: bool = False
    name: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        own = [(START, TIMESTAMP), (NUMBER, BIGINT), (END, TIMESTAMP), (CLOSES, BOOLEAN)]
        taken = map(self.input_schema.field, (*self.keys, *self.carried))
        return event_schema([*taken, *(pa.field(*column) for column in own)])

    @property
    def state_bound(self) -> str | None:
        if self.duration is not None:
            return f"the instances opened in the last {format_duration(self.duration)}"
        if self.overlapping:
            return None
        return "one instance for each key, until it is closed" if self.keys else "one instance"

    @property
    def horizon(self) -> int | None:
        # Without overlap, whether an event opens an instance depends on all that came before.
        return self.duration if self.overlapping else None

    @property
    def look_back(self) -> int:
        return self.duration or 0

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    @property
    def tie_keys(self) -> tuple[SortKey, ...]:
        return (SortKey(Column(BIGINT, SEQ)),) if self.one_stream else ()

    @property
    def waits_sometimes(self) -> bool:
        return True

    def describe(self) -> str:
        limit = "" if self.duration is None else f" for {format_duration(self.duration)}"
        return f"context {self.name}{by_keys(self.keys)}{limit}{', overlapping' * self.overlapping}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ContextAggregate(Stage):
    """Aggregates each group of an instance. Inputs: the closing rows of a Context, then the events.

    Outputs `instance`, `keys`, END, then `aggregates`. As with a window, a result's TIME is the last
    microsecond of its instance, and its SEQ is that of the group's first event.
    """

    kind = "context_aggregate"
    operator = "context.ContextAggregateOperator"
    needs_order = True
    # An instance may still close now, and its result is a microsecond earlier.
    result_lag = 1
    naming = ("instance", "keys")
    showing = ("aggregates",)

    instance: tuple[str, ...]
    keys: tuple[str, ...]
    aggregates: tuple[Named, ...]
    name: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        keys = map(self.input_schema.field, (*self.instance, *self.keys, END))
        return event_schema([*keys, *(aggregate.field for aggregate in self.aggregates)])

    @property
    def state_bound(self) -> str:
        return "one row for each group of an open instance"

    @property
    def horizon(self) -> None:
        return None

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.instance

    @property
    def follows_one_event(self) -> bool:
        return False

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.aggregates

    @property
    def accumulated(self) -> tuple[Expr, ...]:
        return tuple(aggregate.expr for aggregate in self.aggregates)

    @property
    def event_inputs(self) -> tuple[Stage, ...]:
        return self.inputs[1:]

    @property
    def group_keys(self) -> tuple[str, ...]:
        return (*self.instance, *self.keys)

    def describe(self) -> str:
        return f"aggregate each instance of {self.name}{by_keys(self.keys)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Throttle(Stage):
    """Passes an event, then drops those of its key that come less than `pause` after it."""

    kind = "throttle"
    operator = "context.ThrottleOperator"
    needs_order = True
    naming = ("keys",)

    keys: tuple[str, ...]
    pause: int

    @property
    def schema(self) -> pa.Schema:
        return self.inputs[0].schema

    @property
    def state_bound(self) -> str:
        if not self.keys:
            return "one timer"
        return f"one timer for each key passed in the last {format_duration(self.pause)}"

    @property
    def horizon(self) -> None:
        return None

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    @property
    def keeps_position(self) -> bool:
        return True

    def describe(self) -> str:
        return f"throttle to one in {format_duration(self.pause)}{by_keys(self.keys)}"
