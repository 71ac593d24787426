"""The functions over one window of OVER, as a stage."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import pyarrow as pa

from gridcep.compute.summaries import GREATEST, LEAST
from gridcep.model.events import event_schema
from gridcep.model.expr import Aggregate, Call, Column, Expr, Literal, Named, SortKey, columns_of, conjuncts
from gridcep.model.time import format_duration
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.basic import Select
from gridcep.plan.stage import Stage, by_keys

RANKINGS = ("row_number", "rank", "dense_rank")
# The n-th row of the frame, counted from its end if n is negative.
NTH = "nth"


@dataclass(frozen=True)
class Frame:
    """Both edges are included, and count from the row at hand. None is the edge of the partition."""

    # Otherwise the edges are distances in the order's value, and 0 stands for the row's peers.
    in_rows: bool
    start: float | None
    end: float | None


WHOLE_PARTITION = Frame(True, None, None)


@dataclass(frozen=True)
class Framed(Aggregate):
    """An aggregate over a frame, NTH, or one of the RANKINGS, which have no frame."""

    tag: ClassVar[str] = "framed"

    frame: Frame | None = None
    n: int = 0
    ignores_nulls: bool = False

    @property
    def written(self) -> str:
        """The function's name in the language."""
        if self.function != NTH or self.frame is None:
            return self.function
        start, end = self.frame.start, self.frame.end
        if self.frame.in_rows and (
            (start == end and start) or (self.ignores_nulls and (start, end) in ((None, -1), (1, None)))
        ):
            return "lead" if start and start > 0 else "lag"
        return {1: "first_value", -1: "last_value"}.get(self.n, "nth_value")

    @property
    def gathers(self) -> bool:
        """Whether each result is worked out anew from all the rows of its frame."""
        compares_text = self.function in (*LEAST, *GREATEST) and self.args[-1].type == TEXT
        return self.distinct or compares_text or self.function in ("array_agg", "listagg")

    @property
    def looks_ahead(self) -> bool:
        frame = self.frame
        return frame is not None and (
            frame.end is None or frame.end > 0 or (frame.end == 0 and not frame.in_rows)
        )

    @property
    def needs_the_end(self) -> bool:
        return self.frame is not None and self.frame.end is None and not (self.function == NTH and self.n > 0)

    @property
    def keeps_all(self) -> bool:
        """Whether it keeps each row until the partition ends."""
        keeps_values = self.gathers or self.function in ("median", "percentile")
        return self.needs_the_end or (keeps_values and self.frame is not None and self.frame.start is None)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Over(Stage):
    """Outputs each event once, with its TIME and SEQ: `carried`, then `functions`, which are Framed."""

    kind = "over"
    operator = "over.OverOperator"
    remedy = "Give the frame a start."
    needs_order = True
    passes_keys = True
    naming = ("keys", "breaks", "closes")
    showing = ("carried",)
    streaming_form = (
        "Order by the events' time and end the frame, or add a key such as time_bucket(1 HOUR, ts) to "
        "PARTITION BY."
    )

    keys: tuple[str, ...]
    functions: tuple[Named, ...]
    carried: tuple[str, ...]
    # If there is any, a partition is sorted by it once it has closed. Otherwise its order is that of time.
    order: tuple[SortKey, ...] = ()
    # In order of time: the further keys, and the column that is true where they differ from the row before.
    then_by: tuple[SortKey, ...] = ()
    breaks: str | None = None
    # The column with the time from which no more events of the row's partition come.
    closes: str | None = None
    # Rows may be left out if this ranking puts them beyond this place.
    top: tuple[str, int] | None = None

    @cached_property
    def schema(self) -> pa.Schema:
        carried = map(self.input_schema.field, self.carried)
        return event_schema([*carried, *(function.field for function in self.functions)])

    @cached_property
    def calls(self) -> tuple[Framed, ...]:
        return tuple(named.expr for named in self.functions if isinstance(named.expr, Framed))

    @cached_property
    def reach(self) -> int | None:
        """How long after its last event a partition bears on later ones; None for ever."""
        frames = [call.frame for call in self.calls]
        starts = [f.start for f in frames if f and not f.in_rows and f.start is not None]
        return None if self.order or len(starts) < len(frames) else int(-min(0, *starts))

    @property
    def keeps_position(self) -> bool:
        return True

    @property
    def backdates(self) -> bool:
        return bool(self.order) or any(call.looks_ahead for call in self.calls)

    @property
    def waits_sometimes(self) -> bool:
        by_time = any(call.looks_ahead and call.frame and not call.frame.in_rows for call in self.calls)
        return self.backdates and (by_time or self.closes is not None)

    @property
    def answers_at_end(self) -> bool:
        return self.closes is None and (bool(self.order) or any(call.needs_the_end for call in self.calls))

    @property
    def follows_one_event(self) -> bool:
        return not self.backdates

    @property
    def state_bound(self) -> str | None:
        if self.top is not None:
            return f"the first {self.top[1]} rows of each {'open partition' if self.closes else 'key'}"
        keeps_all = self.order or any(call.keeps_all for call in self.calls)
        if self.closes is not None:
            return f"{'the' if keeps_all else 'a frame of'} rows of each open partition"
        if keeps_all:
            return None
        if self.reach:
            return f"the last {format_duration(self.horizon or self.reach)} of each key"
        return "a frame of rows for each key"

    @property
    def horizon(self) -> int | None:
        ends = [call.frame.end for call in self.calls if call.frame and call.frame.end is not None]
        return None if self.reach is None or len(ends) < len(self.calls) else int(max(self.reach, *ends))

    @property
    def split_keys(self) -> tuple[str, ...]:
        return self.keys

    @property
    def tie_keys(self) -> tuple[SortKey, ...]:
        return self.then_by

    @property
    def computed(self) -> tuple[Named, ...]:
        return self.functions

    def narrowed(self, wanted: set[str]) -> tuple[Stage, set[str]]:
        functions = tuple(named for named in self.functions if named.name in wanted)
        carried = tuple(name for name in self.carried if name in wanted)
        if not functions:
            passed = tuple(Named(name, Column(self.schema.field(name).type, name)) for name in carried)
            return Select(inputs=self.inputs, columns=passed), set(carried)
        reads = columns_of([*(f.expr for f in functions), *(key.expr for key in self.order + self.then_by)])
        reads |= {*self.keys, *carried, *filter(None, (self.breaks, self.closes))}
        return replace(self, functions=functions, carried=carried), reads

    def before_filter(self, where: Expr) -> Stage:
        """A ranking that is cut off needs only the rows that lead so far."""
        if not self.order or any(call.function not in RANKINGS for call in self.calls):
            return self
        rankings = {named.name: call.function for named, call in zip(self.functions, self.calls, strict=True)}
        for part in conjuncts(where):
            match part:
                case (
                    Call(function="<" | "<=" | "=", args=(Column(name=name), Literal(value=last)))
                    | Call(function=">" | ">=" | "=", args=(Literal(value=last), Column(name=name)))
                ) if name in rankings and part.args[0].type == BIGINT and last is not None:
                    return replace(self, top=(rankings[name], max(0, last - (part.function in ("<", ">")))))
        return self

    def describe(self) -> str:
        names = ", ".join(dict.fromkeys(call.written for call in self.calls))
        return f"{names} over {'sorted rows' if self.order else 'time'}{by_keys(self.keys)}"
