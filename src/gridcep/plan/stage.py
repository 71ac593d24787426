"""A stage is one vertex of the plan: what an operator is to do, without its state."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa

from gridcep.model.errors import Place
from gridcep.model.events import PORT, is_hidden
from gridcep.model.expr import Expr, Named, SortKey
from gridcep.model.types import BIGINT, type_name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage(ABC):
    """All that others must know of an operator. Subclasses use the same dataclass options."""

    kind: ClassVar[str]
    # The module in `operators` and the class that run it. A run loads only those that it uses.
    operator: ClassVar[str]
    # The same for one that shares its keys among threads, if there is one.
    threaded_operator: ClassVar[str | None] = None
    # Whether the operator must see its inputs as one stream, in order of time.
    needs_order: ClassVar[bool] = False
    # Whether it takes each event by itself, and holds none.
    stateless: ClassVar[bool] = False
    # How far a result may lie before the time that its inputs have reached, when an event sets it off.
    result_lag: ClassVar[int] = 0
    # Whether its results hold `split_keys` under the same names.
    passes_keys: ClassVar[bool] = False
    # What to write instead, where it `answers_at_end`, and where nothing bounds its state.
    streaming_form: ClassVar[str] = ""
    remedy: ClassVar[str] = ""

    # The fields that name input columns, and those that only say what a result shows.
    naming: ClassVar[tuple[str, ...]] = ()
    showing: ClassVar[tuple[str, ...]] = ()
    # Raise it when saved state is of no more use. That resets the operators of this kind, and no others.
    state_version: ClassVar[int] = 1
    # If the order of its inputs means nothing: the column that says what each is for.
    purpose_column: ClassVar[str | None] = None
    # Whether its saved state is good for an input with other columns.
    adapts_to_columns: ClassVar[bool] = False

    inputs: tuple["Stage", ...] = ()
    place: Place | None = field(default=None, compare=False)

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The output's columns, hidden ones included."""

    @abstractmethod
    def describe(self) -> str:
        """One line for people."""

    @property
    def state_bound(self) -> str | None:
        """What bounds the operator's state, in words; None when nothing does."""
        return "no state"

    @property
    def horizon(self) -> int | None:
        """How far before a result's time the events that decide it can lie; None when there is no limit."""
        return 0

    @property
    def look_back(self) -> int | None:
        """As `horizon`, but leaving out the past that only set the state in which those events found it."""
        return self.horizon or 0

    @property
    def chains(self) -> bool:
        """Whether a match keeps its events from later ones, and so bears on results beyond the horizon."""
        return False

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Columns of every input by which the work can be split among replicas; empty when it cannot."""
        return ()

    @property
    def tie_keys(self) -> tuple[SortKey, ...]:
        """With `needs_order`: what orders events of equal time, before their port and position."""
        return ()

    @property
    def device_keys(self) -> tuple[str, ...]:
        """The columns whose values can each have a time of their own."""
        return self.split_keys

    @property
    def group_keys(self) -> tuple[str, ...]:
        """The columns in which events must agree to affect each other."""
        return self.device_keys

    @property
    def meeting_keys(self) -> tuple[str, ...]:
        """The columns by which events meet each other, or the rows that they are held against."""
        return self.group_keys

    @property
    def event_inputs(self) -> tuple["Stage", ...]:
        """The inputs that bring events. One before them brings rows that events are held against."""
        return self.inputs

    @property
    def looks_up_table(self) -> bool:
        """Whether its first input is a table's rows, and the events of its second pass in any order."""
        return False

    @property
    def waits_always(self) -> bool:
        """Whether each of its results needs time to pass."""
        return False

    @property
    def waits_sometimes(self) -> bool:
        """Whether the passing of time may give a result."""
        return self.waits_always

    @property
    def reports_absence(self) -> bool:
        """Whether a result can say that an event did not come."""
        return False

    @property
    def answers_at_end(self) -> bool:
        """Whether all its results wait for the end of the input."""
        return False

    @property
    def backdates(self) -> bool:
        """Whether a result has the time of an earlier event, and leaves once later ones have decided it."""
        return False

    @property
    def follows_one_event(self) -> bool:
        """Whether each result has the SEQ of the event that made it possible."""
        return self.backdates or not self.waits_sometimes

    @property
    def keeps_position(self) -> bool:
        """Whether each result has both the TIME and the SEQ of one of its events."""
        return self.stateless

    def copies_of(self, columns: Sequence[set[str]]) -> set[str]:
        """The output columns that hold the very value of one of these, which are given for each input."""
        return set(self.split_keys).intersection(self.schema.names, *columns)

    @property
    def computed(self) -> tuple[Named, ...]:
        """The output columns that it works out from the events that it holds."""
        return ()

    @property
    def accumulated(self) -> tuple[Expr, ...]:
        """What its saved state lists by position."""
        return ()

    @property
    def retained(self) -> tuple[str, ...]:
        """The input columns that its saved state has by name, unless that has whole rows."""
        return ()

    @property
    def refillable(self) -> bool:
        """Whether all that it holds is rows of its first input, which a table can give again."""
        return False

    @property
    def variables(self) -> tuple[str, ...]:
        """The names by which its expressions tell events apart."""
        return ()

    @property
    def shared_keys(self) -> tuple[str, ...]:
        """The columns that are equal in all events that its `conditions` relate."""
        return ()

    @property
    def prefilter(self) -> Expr | None:
        """A condition such that dropping the input rows that fail it changes no result."""
        return None

    def meaning(self) -> dict[str, Any]:
        """The settings that give its state its meaning, by name. Signatures are made of them."""
        return {name: value for name, value in settings(self) if name not in ("inputs", *self.showing)}

    @cached_property
    def input_schema(self) -> pa.Schema:
        """What the operator sees. Inputs share the columns of one name, and are NULL in those they lack."""
        if len(self.inputs) == 1:
            return self.inputs[0].schema
        merged = {column.name: column for source in self.inputs for column in source.schema}
        return pa.schema([*merged.values(), pa.field(PORT, BIGINT)])

    @cached_property
    def id(self) -> str:
        """Equal for stages that compute the same thing, so they run once. No saved state depends on it."""
        return f"{self.kind}-{hashlib.sha256(_spell_fields(self).encode()).hexdigest()[:16]}"

    @property
    def lineage(self) -> str:
        """What this stage adds to the ids of the stages it feeds."""
        return self.id

    def narrowed(self, wanted: set[str]) -> tuple["Stage", set[str] | None]:
        """Without the outputs that nothing wants, and the columns that it then reads; None for all."""
        return self, None

    def before_filter(self, where: Expr) -> "Stage":
        """A stage that may leave out results for which `where` is not true, if that is cheaper."""
        return self

    def behind_filters(self) -> "Stage":
        """The nearest stage, this one included, that does more than look at each event by itself."""
        stage = self
        while len(stage.inputs) == 1 and stage.horizon == 0 and not stage.needs_order:
            stage = stage.inputs[0]
        return stage

    def __repr__(self) -> str:
        return f"<{self.id}: {self.describe()}>"


def by_keys(keys: tuple[str, ...]) -> str:
    """' by a, b' for a description, leaving hidden columns out."""
    shown = [key for key in keys if not is_hidden(key)]
    return f" by {', '.join(shown)}" if shown else ""


def settings(value: Any) -> Iterator[tuple[str, Any]]:
    """A dataclass's fields. Those at their default stay out, so that a new one changes no digest."""
    for spec in sorted(fields(value), key=lambda spec: spec.name):
        given = getattr(value, spec.name)
        if spec.compare and (spec.default is MISSING or given != spec.default):
            yield spec.name, given


def _spell_fields(value: object) -> str:
    return f"({','.join(f'{name}={_spell(given)}' for name, given in settings(value))})"


def _spell(value: object) -> str:
    if isinstance(value, Stage):
        return value.lineage
    if isinstance(value, tuple):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, pa.DataType):
        return type_name(value)
    if isinstance(value, pa.Field):
        return f"{value.name!r}:{type_name(value.type)}"
    if is_dataclass(value):
        return type(value).__name__ + _spell_fields(value)
    return repr(value)
