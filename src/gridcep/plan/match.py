"""MATCH_RECOGNIZE as a stage, in the standard's words."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, SortKey, columns_of
from gridcep.model.time import format_duration
from gridcep.plan.pattern import Pattern, variables_in
from gridcep.plan.prefilters import relevance
from gridcep.plan.stage import Stage, by_keys


class RowsPerMatch(Enum):
    ONE = auto()
    ALL_SHOW_EMPTY = auto()
    ALL_OMIT_EMPTY = auto()
    ALL_WITH_UNMATCHED = auto()


class SkipTo(Enum):
    PAST_LAST_ROW = auto()
    NEXT_ROW = auto()
    FIRST = auto()
    LAST = auto()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Match(Stage):
    """Outputs the partition's columns, `measures`, then `carried`.

    One row per match has the TIME and SEQ of the match's last row (of the starting row, if it is
    empty). With all rows per match each row keeps its own.
    """

    kind = "match"
    operator = "match.MatchOperator"
    remedy = "Add WITHIN after the PATTERN."
    threaded_operator = "match_threads.ThreadedMatchOperator"
    needs_order = True
    passes_keys = True
    naming = ("partition_by",)
    showing = ("measures", "carried")

    partition_by: tuple[str, ...]
    # The ORDER BY keys after the stream's time.
    then_by: tuple[SortKey, ...] = ()
    pattern: Pattern
    # A condition for each variable that has one.
    definitions: tuple[Named, ...]
    measures: tuple[Named, ...]
    # With all rows per match: the other input columns that are output.
    carried: tuple[str, ...] = ()
    rows: RowsPerMatch = RowsPerMatch.ONE
    skip: SkipTo = SkipTo.PAST_LAST_ROW
    skip_variables: tuple[str, ...] = ()
    # A match's last row lies less than this after its first.
    within: int | None = None
    # The pattern as the user wrote it.
    label: str = field(default="", compare=False)

    @cached_property
    def schema(self) -> pa.Schema:
        column = self.input_schema.field
        measures = [measure.field for measure in self.measures]
        return event_schema([*map(column, self.partition_by), *measures, *map(column, self.carried)])

    @property
    def state_bound(self) -> str | None:
        return None if self.within is None else f"the last {format_duration(self.within)} of each key"

    @property
    def horizon(self) -> int | None:
        return self.within

    @property
    def chains(self) -> bool:
        return self.skip is not SkipTo.NEXT_ROW

    @property
    def look_back(self) -> int | None:
        return self.horizon

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.partition_by

    @property
    def tie_keys(self) -> tuple[SortKey, ...]:
        return self.then_by

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        measures = tuple(measure for measure in self.measures if measure.name in wanted)
        carried = tuple(name for name in self.carried if name in wanted)
        reads = columns_of(part.expr for part in (*measures, *self.definitions))
        reads |= {*self.partition_by, *carried, *columns_of(key.expr for key in self.then_by)}
        return replace(self, measures=measures, carried=carried), reads

    @property
    def backdates(self) -> bool:
        return True

    @property
    def keeps_position(self) -> bool:
        return True

    @property
    def waits_sometimes(self) -> bool:
        return True

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.measures

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(variables_in(self.pattern)))

    @property
    def prefilter(self) -> Expr | None:
        if self.rows is not RowsPerMatch.ONE:
            return None
        return relevance(self.pattern, self.definitions, self.measures, self.skip_variables)

    def describe(self) -> str:
        limit = "" if self.within is None else f" within {format_duration(self.within)}"
        return f"match ({self.label}){by_keys(self.partition_by)}{limit}"
