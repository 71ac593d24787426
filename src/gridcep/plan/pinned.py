"""The stages of pinned queries, which keep the layout that their saved state has.

Each stands where one stood that waited for the end of the input. It has that one's columns and state, but
answers as time passes.
"""

from dataclasses import dataclass

from gridcep.model.expr import Expr
from gridcep.plan.basic import Sort
from gridcep.plan.window import Window


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PinnedGroups(Window):
    """Its shape is Closing, but the closing time is no key: `closes` works it out from the keys and TIME."""

    operator = "pinned.PinnedGroupsOperator"

    closes: Expr


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PinnedSort(Sort):
    """Its `time_column` lies at most `lag` before an event's own time."""

    operator = "pinned.PinnedSortOperator"
    needs_order = True

    lag: int

    @property
    def state_bound(self) -> str:
        return "the events that later ones may still precede"

    @property
    def waits_always(self) -> bool:
        return True

    @property
    def answers_at_end(self) -> bool:
        return False

    def describe(self) -> str:
        return "sort as time passes"
