"""Which columns hold the key that is asked about. It keeps its value through renamings and joins."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import flags
from gridcep.compute.evaluate import evaluate
from gridcep.compute.functions import cast
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.events import Batch, is_hidden
from gridcep.model.expr import Call, Column, Expr, Literal, Navigate
from gridcep.model.types import BIGINT, TEXT, type_name
from gridcep.plan.basic import Select, Source
from gridcep.plan.stage import Stage
from gridcep.trace.conditions import Mask

# A stage's id, and a column of its output.
_Spot: TypeAlias = tuple[str, str]
_MOST_KEYS = 8


@dataclass(frozen=True)
class Key:
    name: str
    text: str
    spots: frozenset[_Spot]
    timezone: str

    def columns(self, *producers: Stage) -> list[str]:
        """Those that hold it in the output of these stages."""
        found = (name for s in producers for name in s.schema.names if (s.id, name) in self.spots)
        return list(dict.fromkeys(found))

    def matches(self, batch: Batch, columns: Sequence[str]) -> Mask:
        """Whether any of the columns has its value."""
        found = np.zeros(batch.num_rows, bool)
        for column in map(batch.column, columns):
            if (value := self.value(column.type)).is_valid:
                found |= flags(pc.equal(column, value))
        return found

    def value(self, kind: pa.DataType) -> pa.Scalar:
        """NULL if the text is not of this type."""
        if kind not in self._values:
            self._values[kind] = pa.scalar(None)
            if not (pa.types.is_nested(kind) or pa.types.is_null(kind)):
                typed = cast(Column(TEXT, "key"), kind, self.timezone)
                self._values[kind] = evaluate(typed, pa.record_batch({"key": [self.text]}))[0]
        return self._values[kind]

    @cached_property
    def _values(self) -> dict[pa.DataType, pa.Scalar]:
        return {}


class Lineage:
    """Of one query. `stages` are all that feed it, inputs first, and then its own."""

    def __init__(self, stages: Sequence[Stage], timezone: str) -> None:
        self._stages = stages
        self._timezone = timezone
        self._links: dict[_Spot, set[_Spot]] = defaultdict(set)
        for stage in stages:
            for output, column in _copies(stage):
                for source in stage.inputs:
                    if column in source.schema.names:
                        self._link((stage.id, output), (source.id, column))
            for column in stage.meeting_keys:
                for source in stage.inputs[1:]:
                    self._link((stage.inputs[0].id, column), (source.id, column))

    @cached_property
    def key_columns(self) -> list[str]:
        """The keys of the last stages first. A query without keys goes by a column that names something."""
        spots = [
            (stage.inputs[-1].id, column) for stage in reversed(self._stages) for column in stage.meeting_keys
        ]
        spots = spots or [(s.id, name) for s in self._stages if isinstance(s, Source) for name in _labels(s)]
        found: dict[frozenset[_Spot], str | None] = {}
        for spot in spots:
            linked = self._linked(spot)
            found.setdefault(linked, next((name for at, name in self._named() if at in linked), None))
        return list(dict.fromkeys(filter(None, found.values())))

    def keys(self, written: Sequence[str]) -> tuple[Key, ...]:
        if len(written) > _MOST_KEYS:
            raise ProgramError(f"A key has at most {_MOST_KEYS} parts.")
        keys: list[Key] = []
        for part in written:
            name, equals, text = part.partition("=")
            if not equals:
                name, text = self._next_column(keys, part), part
            if name.strip().casefold() in (key.name.casefold() for key in keys):
                raise ProgramError(f"The key names {name[:200]} twice. Ask for one value at a time.")
            keys.append(self._key(name.strip(), text))
        return tuple(keys)

    def columns(self, name: str, stage: Stage) -> list[str]:
        """The stage's columns that hold one of `key_columns`."""
        linked = self._linked(next(spot for spot, known in self._named() if known == name))
        return [column for column in stage.schema.names if (stage.id, column) in linked]

    def _next_column(self, given: Sequence[Key], text: str) -> str:
        for name in self.key_columns:
            if name not in (key.name for key in given):
                return name
        raise ProgramError(f'Say which column "{text[:200]}" is a value of: COLUMN=VALUE.')

    def _key(self, name: str, text: str) -> Key:
        for spot, known in self._named():
            if known.casefold() == name.casefold():
                key = Key(known, text, self._linked(spot), self._timezone)
                kind = next(s for s in self._stages if s.id == spot[0]).schema.field(spot[1]).type
                if not (key.value(kind).is_valid or pa.types.is_null(kind)):
                    raise ProgramError(f'The key {known} is {type_name(kind)}, which "{text[:200]}" is not.')
                return key
        hint = suggestion(name, [known for _, known in self._named()])
        listing = f" Its keys are: {', '.join(self.key_columns)}." if self.key_columns else ""
        raise ProgramError(f'The query reads no column "{name[:200]}".{hint or listing}')

    def _named(self) -> Iterator[tuple[_Spot, str]]:
        """The columns that users can name, those nearest to the result first."""
        for stage in reversed(self._stages):
            for column in stage.schema.names:
                if not is_hidden(column):
                    yield (stage.id, column), column if isinstance(stage, Source) else column.split(".")[-1]

    def _link(self, one: _Spot, other: _Spot) -> None:
        self._links[one].add(other)
        self._links[other].add(one)

    def _linked(self, spot: _Spot) -> frozenset[_Spot]:
        found, pending = {spot}, [spot]
        while pending:
            new = self._links[pending.pop()] - found
            found |= new
            pending += new
        return frozenset(found)


def _copies(stage: Stage) -> Iterator[tuple[str, str]]:
    """Each output column that has the value of an input column, with that column."""
    computed = stage.columns if isinstance(stage, Select) else stage.computed
    for named in computed:
        if isinstance(inner := _unwrapped(named.expr), Column):
            yield named.name, inner.name
    if not isinstance(stage, Select):
        made = {named.name for named in computed}
        yield from ((name, name) for name in stage.schema.names if name not in made)


def _unwrapped(expr: Expr) -> Expr:
    is_copy = isinstance(expr, Navigate) or (isinstance(expr, Call) and expr.function == "cast")
    return expr.children[0] if is_copy and not isinstance(expr.children[0], Literal) else expr


def _labels(source: Source) -> list[str]:
    fields = [field for field in source.columns if field.name not in (source.time_column, source.id_column)]
    names = [field.name for kind in (TEXT, BIGINT) for field in fields if field.type == kind]
    return [source.producer_column] if source.producer_column else names[:1]
