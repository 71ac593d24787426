"""An alarm that raises once and clears, as a stage."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.model.expr import Expr, Named, columns_of
from gridcep.model.time import format_duration
from gridcep.model.types import TIMESTAMP
from gridcep.plan.stage import Stage, by_keys

RAISED_AT = "$raised_at"
# NULL in the row that raises.
CLEARED_AT = "$cleared_at"


class Quorum(Enum):
    """Which readings must satisfy a condition: the key's latest, or each member's latest."""

    LATEST = auto()
    ANY = auto()
    EVERY = auto()


@dataclass(frozen=True)
class Trigger:
    condition: Expr
    quorum: Quorum = Quorum.LATEST
    # How long the condition must last.
    hold: int = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Alarm(Stage):
    """Outputs a row when a key's alarm is raised and one when it is cleared, with that moment as TIME.

    A row has `carried` and the SEQ of the event that made the condition true, RAISED_AT, CLEARED_AT, and
    `measures`: aggregates over the key's events since the raising condition became true.
    """

    kind = "alarm"
    operator = "alarm.AlarmOperator"
    needs_order = True
    naming = ("keys", "member")
    showing = ("carried", "measures")

    keys: tuple[str, ...]
    # What tells a key's members apart, such as the phases of a supply.
    member: str | None = None
    raising: Trigger
    clearing: Trigger
    carried: tuple[str, ...]
    measures: tuple[Named, ...] = ()

    @cached_property
    def schema(self) -> pa.Schema:
        moments = [pa.field(RAISED_AT, TIMESTAMP), pa.field(CLEARED_AT, TIMESTAMP)]
        measures = [measure.field for measure in self.measures]
        return event_schema([*map(self.input_schema.field, self.carried), *moments, *measures])

    @property
    def state_bound(self) -> str:
        members = "" if self.member is None else f", and at most one for each {self.member} of a key"
        return f"one row for each alarm that is raised or about to be{members}"

    @property
    def horizon(self) -> None:
        return None

    @property
    def look_back(self) -> int:
        return max(self.raising.hold, self.clearing.hold)

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        carried = tuple(name for name in self.carried if name in wanted)
        measures = tuple(measure for measure in self.measures if measure.name in wanted)
        exprs = [self.raising.condition, self.clearing.condition, *(measure.expr for measure in measures)]
        reads = {*self.keys, *carried, *([self.member] if self.member else [])}
        return replace(self, carried=carried, measures=measures), reads | columns_of(exprs)

    @property
    def waits_sometimes(self) -> bool:
        return bool(self.raising.hold or self.clearing.hold)

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.measures

    @property
    def accumulated(self) -> tuple[Expr, ...]:
        return tuple(measure.expr for measure in self.measures)

    @property
    def retained(self) -> tuple[str, ...]:
        return self.carried

    def describe(self) -> str:
        holds = (("raised", self.raising.hold), ("cleared", self.clearing.hold))
        delays = "".join(f", {word} after {format_duration(hold)}" for word, hold in holds if hold)
        return f"alarm{by_keys(self.keys)}{delays}"
