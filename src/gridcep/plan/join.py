"""A join that keeps the times of its left side, as a stage."""

from dataclasses import dataclass, replace

from gridcep.model.expr import columns_of
from gridcep.model.time import format_duration
from gridcep.plan.lookup import Paired
from gridcep.plan.stage import Stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Join(Paired):
    """Inputs: the rows, then the events. An event is answered once all rows that could fit it have come.

    The two inputs share no column but `on`, TIME and SEQ, and no row is NULL in `on`. Outputs `kept`, then
    `found`, once for each row that fits, with the event's TIME and SEQ.
    """

    kind = "join"
    operator = "join.JoinOperator"
    remedy = "Limit how early a partner may be, as in b.ts >= a.ts - 1 HOUR."
    naming = ("on", "until")
    showing = ("kept", "found", "aggregates")
    streaming_form = "Limit how late a partner may be, as in b.ts <= a.ts + 1 HOUR."

    # What `where` and `on` imply: how long before its event a row can lie, and whether it can lie after it.
    back: int | None = None
    looks_ahead: bool = True
    # If so, the event's column with the last time that a row can have. Without one it waits for the end.
    until: str | None = None

    @property
    def state_bound(self) -> str | None:
        if self.back is None or self.answers_at_end:
            return None
        recent = f"the last {format_duration(max(self.back, 1))} of {self.name}"
        return recent + ", and the events that wait for later rows" * self.looks_ahead

    @property
    def horizon(self) -> int | None:
        return None if self.back is None or self.looks_ahead else max(self.back, 0)

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.on

    @property
    def backdates(self) -> bool:
        return self.looks_ahead

    @property
    def waits_sometimes(self) -> bool:
        return self.until is not None

    @property
    def answers_at_end(self) -> bool:
        return self.looks_ahead and self.until is None

    @property
    def follows_one_event(self) -> bool:
        return not self.looks_ahead

    def meaning(self) -> dict[str, object]:
        return super().meaning() | {"once": bool(self.aggregates)}

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        aggregates = tuple(named for named in self.aggregates if named.name in wanted) or self.aggregates[:1]
        used = wanted | columns_of([*(named.expr for named in aggregates), self.where])
        kept = tuple(name for name in self.kept if name in used)
        found = tuple(name for name in self.found if name in used)
        reads = {*self.on, *kept, *found, *filter(None, [self.until])}
        return replace(self, kept=kept, found=found, aggregates=aggregates), reads

    def describe(self) -> str:
        return f"join with {self.name}{', if there' * self.outer}"
