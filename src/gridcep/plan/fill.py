"""FILL, which gives a key a row for each window in which it had no event."""

from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.model.expr import Named
from gridcep.plan.stage import Stage, by_keys
from gridcep.plan.window import WINDOW_END, WINDOW_START, Hopping

# After so many empty windows in a row a key is forgotten, so that one wrong clock cannot flood the output.
MOST_FILLED = 10_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fill(Stage):
    """Passes on the results of hopping windows, and adds the missing ones from each key's first on.

    An added row has its window's last microsecond as its TIME, and the SEQ of the key's row before it.
    """

    kind = "fill"
    operator = "fill.FillOperator"
    needs_order = True
    passes_keys = True
    naming = ("keys",)
    showing = ("values", "linear")

    shape: Hopping
    timezone: str
    keys: tuple[str, ...]
    # The other columns of an added row, over the key's row before it.
    values: tuple[Named, ...]
    # Those of them that lie on the line from there to the key's next row instead.
    linear: tuple[str, ...] = ()

    @property
    def schema(self) -> pa.Schema:
        return self.inputs[0].schema

    @property
    def state_bound(self) -> str:
        return f"one row for each key of the last {MOST_FILLED:,} windows"

    @property
    def horizon(self) -> int:
        return MOST_FILLED * self.shape.slide.longest

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    @property
    def waits_sometimes(self) -> bool:
        return True

    @property
    def backdates(self) -> bool:
        return bool(self.linear)

    @property
    def follows_one_event(self) -> bool:
        return False

    def meaning(self) -> dict[str, object]:
        return super().meaning() | {"interpolates": bool(self.linear)}

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        values = tuple(named for named in self.values if named.name in wanted)
        linear = tuple(name for name in self.linear if name in wanted)
        reads = {*self.keys, WINDOW_START, WINDOW_END, *(named.name for named in values)}
        return replace(self, values=values, linear=linear), reads

    def describe(self) -> str:
        return f"fill empty windows{by_keys(self.keys)}"
