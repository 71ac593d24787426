"""What the names in an expression mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from gridcep.compute import functions
from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.model.expr import Expr, Literal, SortKey
from gridcep.model.types import BOOLEAN, NULL, TEXT, type_name
from gridcep.sql.names import nearest, positions
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.syntax import Node

# A user's function, which takes Arrow arrays, and the type of its result.
UserFunction = tuple[Callable[..., Any], pa.DataType]


@dataclass(frozen=True)
class Environment:
    timezone: str = "UTC"
    # By name in lower case.
    functions: Mapping[str, UserFunction] = field(default_factory=dict)
    # The statement's name, which is the type of the events that it makes.
    name: str = ""
    # Whether its stages must stay those that hold its saved state, although there are better ones.
    is_pinned: bool = False


class NoSuchColumn(ProgramError):
    column_name = ""


class Resolver(ABC):
    """Finds the columns of a relation by name."""

    def __init__(self, environment: Environment, relation: Relation) -> None:
        self.environment = environment
        self.relation = relation
        self._visible = relation.visible

    @abstractmethod
    def bind(self, node: Node) -> Expr: ...

    def condition(self, node: Node) -> Expr:
        expr = self.bind(node)
        if expr.type not in (BOOLEAN, NULL):
            raise node.error(f"A condition must be true or false, but this is {type_name(expr.type)}.")
        return self.cast(expr, BOOLEAN)

    def sort_key(self, node: Node, expr: Expr | None = None) -> SortKey:
        """NULLs come last unless the key says otherwise."""
        if node[0].kind == "string" and self.find(node[0][0]):
            raise node[0].error(
                f'This is text, which orders nothing. For the column, write "{node[0][0].text}".'
            )
        expr = expr or self.bind(node[0])
        if pa.types.is_nested(expr.type):
            raise node.error(f"{type_name(expr.type)} has no order.")
        return SortKey(expr, node.find("descending") is not None, node.find("nulls_first") is not None)

    def key(self, node: Node, expr: Expr | None = None) -> Expr:
        """What events are grouped or partitioned by."""
        expr = expr or self.bind(node)
        if pa.types.is_nested(expr.type):
            raise node.error(f"{type_name(expr.type)} cannot be a key. Use one of its parts.")
        return self.cast(expr, BOOLEAN) if expr.type == NULL else expr

    def call(self, name: str, *args: Expr) -> Expr:
        return functions.call(name, args, self.environment.timezone)

    def cast(self, expr: Expr, target: pa.DataType) -> Expr:
        return functions.cast(expr, target, self.environment.timezone)

    def read(self, attribute: Attribute, node: Node) -> Expr:
        """Every reference to a column ends here."""
        return attribute.expr

    def column(self, node: Node) -> Expr:
        return self.read(self.attribute(node[0]), node)

    def dot(self, node: Node) -> Expr:
        """`alias.column`, or a field of a ROW."""
        base, name = node
        if base.kind == "column":
            if self.members(base[0]) and (self.find(name, base[0]) or not self._is_row(base[0])):
                return self.read(self.attribute(name, base[0]), node)
            if not self.find(base[0]):
                known = [
                    *self.qualifiers(),
                    *(a.name for a in self._visible if pa.types.is_struct(a.expr.type)),
                ]
                raise base.error(f'Nothing is named "{base[0].text}" here.{nearest(base[0], known)}')
        row = self.bind(base)
        if row.type == NULL:
            return row
        if not pa.types.is_struct(row.type):
            raise node.error(f"{base.label} is {type_name(row.type)}, and only a ROW has fields.")
        known = row.type.names
        if not (found := positions(name, known)):
            raise name.error(f'{base.label} has no field "{name.text}".{nearest(name, known)}')
        return self.call("field", row, Literal(TEXT, known[found[0]]))

    def qualifiers(self) -> list[str]:
        return list(dict.fromkeys(a.qualifier for a in self.relation.attributes if a.qualifier))

    def members(self, qualifier: Node) -> list[Attribute]:
        """The attributes under an alias, those of the event model included."""
        folded = qualifier.text.casefold()
        return [a for a in self.relation.attributes if a.qualifier and a.qualifier.casefold() == folded]

    def find(self, name: Node, qualifier: Node | None = None) -> list[Attribute]:
        """The different attributes that a name may mean."""
        among = self._among(qualifier)
        found = [among[index] for index in positions(name, [attribute.name for attribute in among])]
        if found and name.kind == "NAME":
            # An exact spelling settles it within one stream, but not between two.
            owners, folded = {attribute.qualifier for attribute in found}, name.text.casefold()
            found += [a for a in among if a.qualifier not in owners and a.name.casefold() == folded]
        if len(found) > 1:
            # A key that several operands share is listed once without an alias.
            found = [attribute for attribute in found if attribute.qualifier is None] or found
            return list({attribute.expr: attribute for attribute in found}.values())
        return found

    def attribute(self, name: Node, qualifier: Node | None = None) -> Attribute:
        found = self.find(name, qualifier)
        if len(found) == 1:
            return found[0]
        if found:
            options = dict.fromkeys(f"{a.qualifier}.{a.name}" if a.qualifier else a.name for a in found)
            advice = f"Write {' or '.join(options)}." if len(options) > 1 else "Give them different names."
            raise name.error(f'More than one column is named "{name.text}". {advice}')
        owners = [qualifier.text] if qualifier else self.qualifiers()
        subject = f"{owners[0]} has" if len(owners) == 1 else "There is"
        known = list(dict.fromkeys(attribute.name for attribute in self._among(qualifier)))
        hint = nearest(name, known)
        if name.kind == "QUOTED" and name.source[0] == '"' and "Did you" not in hint:
            hint = f" Text goes in single quotes: '{name.text}'."
        error = NoSuchColumn(f'{subject} no column "{name.text}".{hint}', name.place)
        error.column_name = name.text
        raise error

    def _among(self, qualifier: Node | None) -> Sequence[Attribute]:
        return [a for a in self.members(qualifier) if not is_hidden(a.name)] if qualifier else self._visible

    def _is_row(self, name: Node) -> bool:
        return any(pa.types.is_struct(attribute.expr.type) for attribute in self.find(name))
