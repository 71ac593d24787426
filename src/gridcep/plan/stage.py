"""A stage is one vertex of the plan: what an operator is to do, without its state."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from functools import cached_property
from typing import ClassVar

import pyarrow as pa

from gridcep.model.errors import Place
from gridcep.model.events import PORT, is_hidden
from gridcep.model.expr import SortKey
from gridcep.model.types import BIGINT, type_name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage(ABC):
    """Subclasses are declared with the same dataclass options."""

    kind: ClassVar[str]
    # Whether the operator must see its inputs as one stream, in order of time.
    needs_order: ClassVar[bool] = False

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


def _spell_fields(value: object) -> str:
    assert is_dataclass(value)
    chosen = (
        f"{spec.name}={_spell(getattr(value, spec.name))}"
        for spec in sorted(fields(value), key=lambda spec: spec.name)
        if spec.compare and (spec.default is MISSING or getattr(value, spec.name) != spec.default)
    )
    return f"({','.join(chosen)})"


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
