"""UNNEST and UNPIVOT, which make several rows of one event."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, columns_of
from gridcep.model.types import BIGINT
from gridcep.plan.stage import Stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Unnest(Stage):
    """Outputs `kept`, an item of each of `arrays`, and their `number` from 1, with the event's TIME and SEQ.

    The shorter arrays are padded with NULLs.
    """

    kind = "unnest"
    operator = "unnest.UnnestOperator"
    stateless = True
    showing = ("kept",)

    kept: tuple[str, ...]
    arrays: tuple[Named, ...]
    number: str
    # Over the output.
    where: Expr | None = None
    # An event without a row comes out too, with NULLs.
    outer: bool = False

    @cached_property
    def schema(self) -> pa.Schema:
        items = (pa.field(named.name, named.expr.type.value_type) for named in self.arrays)
        return event_schema([*map(self.input_schema.field, self.kept), *items, pa.field(self.number, BIGINT)])

    def copies_of(self, columns: Sequence[set[str]]) -> set[str]:
        return columns[0].intersection(self.kept)

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        kept = tuple(name for name in self.kept if name in wanted | columns_of([self.where]))
        return replace(self, kept=kept), {*kept, *columns_of(named.expr for named in self.arrays)}

    def describe(self) -> str:
        return "a row for each item"
