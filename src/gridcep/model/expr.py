"""Typed expressions. Names are resolved and casts are explicit, so evaluating one cannot fail on types."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from gridcep.model.types import BOOLEAN


@dataclass(frozen=True)
class Expr:
    type: pa.DataType

    @property
    def children(self) -> tuple["Expr", ...]:
        return ()

    def with_children(self, children: tuple["Expr", ...]) -> Self:
        return self

    def walk(self) -> Iterator["Expr"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def rewrite(self, rule: Callable[["Expr"], "Expr | None"]) -> "Expr":
        """Top down: where `rule` gives an expression, that replaces the whole subtree."""
        return rule(self) or self.with_children(tuple(child.rewrite(rule) for child in self.children))

    def columns(self) -> set[str]:
        return {part.name for part in self.walk() if isinstance(part, Column)}


@dataclass(frozen=True)
class Column(Expr):
    name: str


@dataclass(frozen=True)
class Literal(Expr):
    """TIMESTAMP and INTERVAL values are microseconds; DATE values are days since 1970."""

    value: Any


@dataclass(frozen=True)
class _Applied(Expr):
    args: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: tuple[Expr, ...]) -> Self:
        return replace(self, args=children)


@dataclass(frozen=True)
class Call(_Applied):
    """A function or an operator. Build it with `compute.functions.call`, which checks the types."""

    function: str


@dataclass(frozen=True)
class Aggregate(_Applied):
    """An aggregate over a group or over the rows of a match. `count` without arguments counts rows."""

    tag: ClassVar[str] = "aggregate"

    function: str
    distinct: bool = False
    # In a pattern: only the rows of these variables (subsets expanded); empty means every row.
    variables: tuple[str, ...] = ()
    final: bool = False


@dataclass(frozen=True)
class Navigate(_Applied):
    """Its one argument, evaluated at another row of a match.

    Start at the first or last row of `variables` (empty means any), move `logical` such rows inwards,
    then `physical` rows through the partition: PREV is negative. In a pattern every Column and
    Classifier stands under a Navigate or an Aggregate, and those two never nest.
    """

    tag: ClassVar[str] = "navigate"

    variables: tuple[str, ...] = ()
    first: bool = False
    logical: int = 0
    physical: int = 0
    final: bool = False


@dataclass(frozen=True)
class Classifier(Expr):
    """The variable that the row is mapped to; NULL for a row outside the match."""


@dataclass(frozen=True)
class MatchNumber(Expr):
    """The match's number in its partition, from 1."""

    tag: ClassVar[str] = "match number"


@dataclass(frozen=True)
class Named:
    """An output column."""

    name: str
    expr: Expr

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name, self.expr.type)


@dataclass(frozen=True)
class SortKey:
    expr: Expr
    descending: bool = False
    nulls_first: bool = False


def columns_of(exprs: Iterable[Expr | None]) -> set[str]:
    return {name for expr in exprs if expr is not None for name in expr.columns()}


def conjuncts(condition: Expr) -> list[Expr]:
    """The parts that AND joins, however they nest."""
    if isinstance(condition, Call) and condition.function == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def connected(connective: str, conditions: Sequence[Expr]) -> Expr:
    """The conditions joined by "and" or "or", as they are: nothing is checked or folded."""
    return conditions[0] if len(conditions) == 1 else Call(BOOLEAN, tuple(conditions), connective)
