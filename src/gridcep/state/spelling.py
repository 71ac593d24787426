"""Digests of expressions and settings that hold no name of a column, a variable or a Python class.

They are stored. Whoever changes one resets that state for every user, unless `compat` makes up for it.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from typing import Any

import pyarrow as pa

from gridcep.model.events import PRIORITY
from gridcep.model.expr import (
    Call,
    Classifier,
    Column,
    Expr,
    Literal,
    Named,
    Navigate,
)
from gridcep.model.types import type_name
from gridcep.plan.pattern import Variable
from gridcep.plan.situation import Step, steps_named
from gridcep.plan.stage import settings


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def operands(condition: Expr, connective: str = "and") -> list[Expr]:
    if isinstance(condition, Call) and condition.function == connective:
        return [part for arg in condition.args for part in operands(arg, connective)]
    return [condition]


@dataclass(frozen=True)
class Speller:
    """A column stands for the digest of its values, so it does not show in how many steps they are computed.

    Priority and evidence say how an event travels and where it came from. They are the same column
    whatever the QOS clauses and the names that go into them.
    """

    columns: Mapping[str, str]
    # Of a pattern, or the steps of a situation. Each stands for its position.
    variables: tuple[str, ...] = ()
    # For conditions: the columns that are equal in all steps, whichever of them they are read from.
    keys: Collection[str] = ()

    def column(self, name: str) -> str:
        return self.columns.get(name, name)

    def output(self, named: Named) -> str:
        return PRIORITY if named.name == PRIORITY else self.expr(named.expr)

    def expr(self, expr: Expr) -> str:
        match expr:
            case Column(name=name):
                return self.column(name)
            case Navigate(args=(Column(name=name),)) if name in self.keys:
                return self.column(name)
            case Literal(value=value):
                return digest(type_name(expr.type), value)
            case Classifier():
                return digest("classifier", self.variables)
            case Call(function="and" | "or" as connective):
                return digest(connective, sorted(map(self.expr, operands(expr, connective))))
            case Call(function="concat_ws", args=(_, _, _, Literal(value=',"attributes":'), *_)):
                return "evidence"
            case Call(function=function, args=args):
                spelled = [self.expr(arg) for arg in args]
                if function == "least" and spelled[0] == PRIORITY and isinstance(args[-1], Literal):
                    return PRIORITY
                return digest(function, type_name(expr.type), spelled)
        return digest(self._record(expr))

    def setting(self, name: str, value: Any) -> object:
        if name in ("variables", "skip_variables"):
            return sorted(map(self._position, value))
        if name == "definitions":
            return sorted((self._position(each.name), self.expr(each.expr)) for each in value)
        if name == "conditions":
            return [(self.setting("variables", steps_named(each)), self.expr(each)) for each in value]
        if isinstance(value, tuple):
            return [self.setting("", each) for each in value]
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, pa.DataType):
            return type_name(value)
        return self._record(value) if is_dataclass(value) else value

    def _record(self, value: Any) -> object:
        spelled = {name: self.setting(name, given) for name, given in settings(value)}
        if isinstance(value, Variable | Step):
            spelled["name"] = self._position(value.name)
        # A class has a tag where its fields do not tell it from another.
        return getattr(value, "tag", ""), spelled

    def _position(self, variable: str) -> int:
        return self.variables.index(variable) if variable in self.variables else -1
