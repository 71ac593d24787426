"""The stages that every plan is made of: sources, filters with projections, unions and sorts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import CLOCK, DEFAULT_PRIORITY, PRIORITY, event_schema, is_hidden
from gridcep.model.expr import Column, Expr, Named, SortKey, columns_of
from gridcep.model.types import BIGINT
from gridcep.plan.stage import Stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Source(Stage):
    """A raw stream or a reference table. A driver hands it `columns`, TIME and SEQ.

    Its id holds little but its name, so that a rule which reads one more column disturbs no other.
    """

    kind = "source"
    operator = "basic.SourceOperator"
    stateless = True

    name: str
    # May end with PRODUCER and RECEIVED, if a query reads them: the driver fills those in.
    columns: tuple[pa.Field, ...] = field(compare=False)
    # Those of `columns` that the reader works out from the others and from RECEIVED.
    derived: tuple[Named, ...] = field(default=(), compare=False)
    # A TIMESTAMP column, or a BIGINT one that only gives an order. None: all events have time 0, and
    # all rows of a table hold from the beginning.
    time_column: str | None = None
    # If so, `time_column` only puts a file's rows in order. It may be text, and rows that lack it go last.
    only_orders: bool = field(default=False, compare=False)
    declared: bool = field(default=True, compare=False)
    # Whether gridcep itself produces it. The name does not tell: a program may have its own of that name.
    built_in: bool = field(default=False, compare=False)
    is_table: bool = False
    # A table's key; no two rows that hold from the same time may share it.
    key: tuple[str, ...] = ()
    lateness: int = field(default=0, compare=False)
    # How long a device may hold its events back before it sends them, in microseconds.
    delivered: int = field(default=0, compare=False)
    priority: int = field(default=DEFAULT_PRIORITY, compare=False)
    # A priority from the event's data, which becomes the PRIORITY column.
    priority_expr: Expr | None = field(default=None, compare=False)
    # The column by which a redelivered event is recognised.
    id_column: str | None = field(default=None, compare=False)
    # The column that names the producer.
    producer_column: str | None = field(default=None, compare=False)

    @cached_property
    def input_schema(self) -> pa.Schema:
        return event_schema(self.columns)

    @cached_property
    def schema(self) -> pa.Schema:
        if self.priority_expr is None:
            return self.input_schema
        return event_schema([*self.columns, pa.field(PRIORITY, BIGINT)])

    def describe(self) -> str:
        return f"{'table' if self.is_table else 'stream'} {self.name}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Select(Stage):
    """Keeps the events for which `where` is true and computes `columns`. TIME and SEQ pass through."""

    kind = "select"
    operator = "basic.SelectOperator"
    stateless = True

    columns: tuple[Named, ...]
    where: Expr | None = None
    # The condition as the user wrote it, for messages.
    label: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        return event_schema([column.field for column in self.columns])

    @property
    def expressions(self) -> list[Expr]:
        return [*(column.expr for column in self.columns), *([self.where] if self.where else [])]

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        columns = tuple(column for column in self.columns if column.name in wanted)
        stage = self if len(columns) == len(self.columns) else replace(self, columns=columns)
        return stage, columns_of(stage.expressions)

    def copies_of(self, columns: Sequence[set[str]]) -> set[str]:
        return {c.name for c in self.columns if isinstance(c.expr, Column) and c.expr.name in columns[0]}

    @property
    def reads_clock(self) -> bool:
        expressions = [column.expr for column in self.columns] + ([] if self.where is None else [self.where])
        return any(CLOCK in expression.columns() for expression in expressions)

    def describe(self) -> str:
        if self.where is not None:
            return f"filter {self.label}".rstrip()
        return f"project {', '.join(c.name for c in self.columns if not is_hidden(c.name))}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Union(Stage):
    """The events of all inputs, which have one schema. Equal times keep the order of the inputs."""

    kind = "union"
    operator = "basic.UnionOperator"
    stateless = True

    @property
    def schema(self) -> pa.Schema:
        return self.inputs[0].schema

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        return self, wanted

    @property
    def follows_one_event(self) -> bool:
        return False

    def copies_of(self, columns: Sequence[set[str]]) -> set[str]:
        return set.intersection(*columns)

    def describe(self) -> str:
        return f"union of {len(self.inputs)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sort(Stage):
    """Orders by something other than the stream's time, so it can only answer at the end of the input.

    The output has SEQ counting from 0 in the new order. Its TIME is that of `time_column`, which must
    then be the first key and ascending, or else 0.
    """

    kind = "sort"
    operator = "basic.SortOperator"
    remedy = "Add LIMIT, or order by the stream's time."
    naming = ("keys", "time_column")
    streaming_form = (
        "Order windows and patterns by the stream's TIME, which may be a column ts AS reception_time(). "
        "For a top ten, write "
        "QUALIFY row_number() OVER (PARTITION BY time_bucket(1 HOUR, ts) ORDER BY v DESC) <= 10."
    )

    keys: tuple[SortKey, ...]
    time_column: str | None = None
    limit: int | None = None
    # Whether its TIME is BEGINNING instead, as for the rows of a table that always hold.
    timeless: bool = False

    @property
    def schema(self) -> pa.Schema:
        return self.inputs[0].schema

    @property
    def state_bound(self) -> str | None:
        return None if self.limit is None else f"{self.limit} rows"

    @property
    def horizon(self) -> None:
        return None

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        return self, wanted | columns_of(key.expr for key in self.keys)

    @property
    def answers_at_end(self) -> bool:
        return True

    @property
    def follows_one_event(self) -> bool:
        return False

    def describe(self) -> str:
        return "sort at the end of the input" + ("" if self.limit is None else f", first {self.limit}")
