"""Looking up, for each event, what holds at its time: rows of a table, instances of a context, or events."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, columns_of
from gridcep.plan.stage import Stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Paired(Stage):
    """Pairs the events of its second input with the rows of its first."""

    needs_order = True

    # Columns of both inputs that must be equal.
    on: tuple[str, ...]
    # The event's columns.
    kept: tuple[str, ...]
    # The row's columns.
    found: tuple[str, ...]
    # What else a row and an event must satisfy; it reads `kept` and `found`.
    where: Expr | None = None
    # If there are any, an event comes out once, with these aggregates over its rows in place of `found`.
    aggregates: tuple[Named, ...] = ()
    # An event without a row comes out too, with NULLs.
    outer: bool = False
    name: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        column = self.input_schema.field
        added = [aggregate.field for aggregate in self.aggregates] or map(column, self.found)
        return event_schema([*map(column, self.kept), *added])

    @property
    def keeps_position(self) -> bool:
        return True

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.aggregates

    @property
    def event_inputs(self) -> tuple[Stage, ...]:
        return self.inputs[1:]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lookup(Paired):
    """Inputs: the rows, then the events, so a row that holds from t serves an event at t.

    A row holds until the next one with its `key`. The two inputs share no column but `on`, TIME and SEQ.
    Outputs `kept`, then `found`, once for each row that fits, with the event's TIME and SEQ.
    """

    kind = "lookup"
    operator = "lookup.LookupOperator"
    naming = ("key", "on", "withdraws")
    showing = ("kept", "found")

    key: tuple[str, ...]
    # Set unless the rows are a table's: the column that is true in a row that only withdraws its key.
    # NULL then equals NULL.
    withdraws: str | None = None
    # Whether the rows are the events of a stream, as in an ASOF JOIN.
    of_stream: bool = field(default=False, compare=False)

    @property
    def state_bound(self) -> str:
        if self.of_stream:
            return f"the latest event of {self.name} for each key"
        return f"the {'open instances' if self.withdraws else 'current rows'} of {self.name}"

    @property
    def horizon(self) -> None:
        return None

    @property
    def split_keys(self) -> tuple[str, ...]:
        # All versions of a row must reach one replica, which only columns of its key guarantee.
        return tuple(column for column in self.on if column in self.key)

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        aggregates = tuple(named for named in self.aggregates if named.name in wanted) or self.aggregates[:1]
        used = wanted | columns_of([*(named.expr for named in aggregates), self.where])
        kept, found = (tuple(name for name in side if name in used) for side in (self.kept, self.found))
        reads = {*self.key, *self.on, *kept, *found, *([self.withdraws] if self.withdraws else [])}
        return replace(self, kept=kept, found=found, aggregates=aggregates), reads

    @property
    def looks_up_table(self) -> bool:
        return not (self.withdraws or self.of_stream)

    @property
    def device_keys(self) -> tuple[str, ...]:
        return () if self.looks_up_table else self.split_keys

    @property
    def retained(self) -> tuple[str, ...]:
        return self.found

    @property
    def refillable(self) -> bool:
        return not self.withdraws

    def copies_of(self, columns: Sequence[set[str]]) -> set[str]:
        return columns[1].intersection(self.kept) if self.looks_up_table else super().copies_of(columns)

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | ({"aggregates": "one result for each event"} if self.aggregates else {})

    @property
    def meeting_keys(self) -> tuple[str, ...]:
        return self.on

    def describe(self) -> str:
        if self.withdraws and not self.of_stream:
            return f"during {self.name}"
        return f"look up {self.name}{', if there' * self.outer}"
