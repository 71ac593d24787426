"""WITH RECURSIVE as a stage."""

from dataclasses import dataclass, field

import pyarrow as pa

from gridcep.model.events import event_schema
from gridcep.plan.basic import Source
from gridcep.plan.stage import Stage

MOST_ROUNDS = 1_000
MOST_ROWS = 10_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recursion(Stage):
    """Outputs its first input's rows, then what `step` makes of those, and so on until a round gives none.

    `step` is a plan of its own. Its `sources` stand for the last round's rows and for the further inputs.
    The results hold at all times, as a table's rows do.
    """

    kind = "recursion"
    operator = "recursion.RecursionOperator"
    streaming_form = "Let it read only tables, and JOIN the stream with its result."

    step: Stage
    sources: tuple[Source, ...]
    # Whether a row that has been found before is dropped.
    distinct: bool
    name: str = field(default="", compare=False)

    @property
    def schema(self) -> pa.Schema:
        return event_schema(self.sources[0].columns)

    @property
    def state_bound(self) -> None:
        return None

    @property
    def horizon(self) -> None:
        return None

    @property
    def answers_at_end(self) -> bool:
        return True

    @property
    def follows_one_event(self) -> bool:
        return False

    def describe(self) -> str:
        return f"recursion of {self.name}"
