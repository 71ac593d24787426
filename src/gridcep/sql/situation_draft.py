"""A Situation while it is being bound: sorts its conditions, and builds the Select ahead of each port.

Expressions over a match read `Navigate(Column, steps)`, where the column is one of the merged input. A
bare Column in them is a key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import pyarrow as pa

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call, cast, common_type
from gridcep.model.errors import ProgramError
from gridcep.model.events import PRIORITY, TIME
from gridcep.model.expr import Aggregate, Call, Column, Expr, Literal, Named, Navigate
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, NULL, TEXT, TIMESTAMP, type_name
from gridcep.plan.basic import Select
from gridcep.plan.situation import FITS, Form, Situation, Step, steps_named
from gridcep.plan.stage import Stage
from gridcep.sql.binder import Binder
from gridcep.sql.event_model import event_time, priority_of
from gridcep.sql.names import unused
from gridcep.sql.relation import CAUSES, Attribute, Relation
from gridcep.sql.syntax import Node


@dataclass(eq=False)
class Port:
    """One input. Ports are given in the order that breaks ties of time."""

    relation: Relation
    # What it supplies for each column of the merged input.
    supplies: dict[str, Expr] = field(default_factory=dict)


@dataclass(eq=False)
class Operand:
    step: Step
    port: Port
    # The conditions that concern this step alone, over the port's relation, and as they were written.
    filters: list[Expr] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)

    @property
    def is_special(self) -> bool:
        """Whether its events are looked for only once the required ones are chosen."""
        return self.step.absent or self.step.is_range


class Draft:
    def __init__(
        self, binder: Binder, form: Form, operands: Sequence[Operand], ports: Sequence[Port]
    ) -> None:
        self.binder = binder
        self.form = form
        self.operands = {operand.step.name: operand for operand in operands}
        self.ports = ports
        self.keys: list[Column] = []
        self._conditions: list[Expr] = []
        self._columns: dict[object, Column] = {}
        self._measures: dict[Expr, str] = {}

    def attributes(self, operand: Operand, own: Sequence[Attribute]) -> list[Attribute]:
        """Attributes of the operand's port, as those of its last event in a match."""
        found = []
        for old in own:
            value = (
                event_time()
                if old.is_time and old.expr.type == TIMESTAMP
                else self._supplied(operand.port, old)
            )
            found.append(
                replace(
                    old,
                    expr=Navigate(value.type, (value,), (operand.step.name,)),
                    bound=None,
                    in_step=False,
                    of_time=None,
                )
            )
        return found

    def _supplied(self, port: Port, attribute: Attribute) -> Column:
        """Ports share the column for a name and a type, which keeps the merged input narrow."""
        identity = (attribute.name.casefold(), attribute.expr.type)
        column = self._column(attribute.name, attribute.expr.type, identity)
        if port.supplies.setdefault(column.name, attribute.expr) != attribute.expr:
            column = self._column(attribute.name, attribute.expr.type, (identity, attribute.expr))
            port.supplies[column.name] = attribute.expr
        return column

    def _column(self, name: str, kind: pa.DataType, identity: object) -> Column:
        """A column of the merged input."""
        if identity not in self._columns:
            taken = {PRIORITY, *(column.name for column in self._columns.values())}
            self._columns[identity] = Column(kind, unused(name, taken))
        return self._columns[identity]

    def shared(self, name: str, exprs: Sequence[Expr], node: Node) -> Column:
        """A column that every port supplies, from its own expression."""
        try:
            kind = common_type([expr.type for expr in exprs])
        except ProgramError:
            kinds = " and ".join(dict.fromkeys(type_name(expr.type) for expr in exprs))
            raise node.error(f"{node.label} must have one type in all operands, but it is {kinds}.") from None
        column = self._column(name, kind, object())
        for port, expr in zip(self.ports, exprs, strict=True):
            port.supplies[column.name] = cast(expr, kind, self.binder.timezone)
        return column

    def require(self, condition: Expr, node: Node, owner: Operand | None = None) -> None:
        """Adds a condition, which `owner` is the step of if it was written there."""
        names = self.sole_operands(condition)
        if owner and (owner.is_special or self.form is Form.AT_LEAST or len(names) != 1):
            names &= {owner.step.name}
        if names:
            for name in names:
                self.operands[name].filters.append(self._localized(condition, self.operands[name]))
                self.operands[name].labels.append(node.label)
            return
        if self.form is Form.AT_LEAST:
            raise node.error("Here a condition can name only its own operand, as the others may be missing.")
        if owner and owner.is_special and owner.step.name not in steps_named(condition):
            own_time = Navigate(BIGINT, (Column(BIGINT, TIME),), (owner.step.name,))
            condition = call("and", [condition, is_known(own_time)])
        named = steps_named(condition)
        self._check_judgeable(named, node)
        self._conditions.append(condition.rewrite(lambda part: _key_as_of(part, min(named))))

    def sole_operands(self, condition: Expr) -> set[str]:
        """The operands whose event alone decides the condition."""
        read = [set(part.variables) for part in condition.walk() if isinstance(part, Navigate)]
        return set(self.operands).intersection(*read)

    def measured(self, attribute: Attribute) -> Attribute:
        return replace(attribute, expr=self.measure(attribute.expr))

    def measure(self, expr: Expr) -> Expr:
        """An expression over the stage's output, for one that reads a match's events."""

        def rule(part: Expr) -> Expr | None:
            if not isinstance(part, Navigate | Aggregate):
                return None
            return Column(part.type, self._measures.setdefault(part, f"$measure{len(self._measures)}"))

        return expr.rewrite(rule)

    def relation(
        self, attributes: Sequence[Attribute], further: Sequence[Stage] = (), **options: Any
    ) -> Relation:
        """`attributes` have been `measured`. `further` inputs follow the ports; `options` are the stage's."""
        measures = (*(Named(name, expr) for expr, name in self._measures.items()), *self._carried())
        stage = Situation(
            inputs=(*(self._input(port) for port in self.ports), *further),
            form=self.form,
            steps=tuple(operand.step for operand in self.operands.values()),
            conditions=tuple(self._conditions),
            measures=measures,
            partition_by=tuple(key.name for key in self.keys),
            **options,
        )
        timed = all(port.relation.timed for port in self.ports)
        return Relation(stage, tuple(attributes), timed, min(port.relation.priority for port in self.ports))

    def infer_keys(self, node: Node) -> None:
        """Turns equalities that tie all steps together into keys, so that no attempt is tried in vain."""
        required = [name for name, operand in self.operands.items() if not operand.is_special]
        if not required or (len(required) == 1 and self.operands[required[0]].step.least > 1):
            return
        for condition in list(self._conditions):
            for side in _sides(condition) if condition in self._conditions else ():
                if steps_named(side) == {required[0]}:
                    self._tie(side, len(required) > 1, node)

    def _tie(self, first: Expr, others_required: bool, node: Node) -> None:
        tied, used, pending = {min(steps_named(first)): first}, [], [first]
        while pending:
            known = pending.pop()
            for condition in self._conditions:
                sides = _sides(condition)
                other = sides[sides[0] == known] if known in sides else None
                if (
                    other
                    and tied.setdefault(name := min(steps_named(other)), other) == other
                    and condition not in used
                ):
                    used.append(condition)
                    # An equality with an event that may be missing says nothing about the others.
                    pending += [] if self.operands[name].is_special else [other]
        local = {
            self.operands[name]: self._localized(expr, self.operands[name]) for name, expr in tied.items()
        }
        by_port = {operand.port: expr for operand, expr in local.items()}
        if len(tied) < len(self.operands) or any(by_port[o.port] != expr for o, expr in local.items()):
            return
        self.keys.append(self.shared("$tie", [by_port[port] for port in self.ports], node))
        self._conditions = [condition for condition in self._conditions if condition not in used]
        # As a key NULL would equal NULL.
        for operand, expr in local.items():
            if others_required or operand.is_special:
                operand.filters.append(is_known(expr))

    def _check_judgeable(self, names: set[str], node: Node) -> None:
        special = [name for name, operand in self.operands.items() if name in names and operand.is_special]
        if len(special) > 1:
            raise node.error(
                f"A condition can name only one step that is a NOT or a range, not {' and '.join(special)}."
            )
        order = list(self.operands)
        first = next(name for name, operand in self.operands.items() if not operand.step.absent)
        leads = self.form is Form.SEQUENCE and special and order.index(special[0]) < order.index(first)
        if leads and names - {special[0], first}:
            raise node.error(
                f"NOT {special[0]} is judged when {first} comes, so it cannot depend on a later step."
            )

    def _localized(self, expr: Expr, operand: Operand) -> Expr:
        """Over the relation of the operand's port."""

        def rule(part: Expr) -> Expr | None:
            if isinstance(part, Navigate):
                return part.args[0].rewrite(rule)
            return operand.port.supplies.get(part.name) if isinstance(part, Column) else None

        return expr.rewrite(rule)

    def _carried(self) -> Iterator[Named]:
        relations = [port.relation for port in self.ports]
        if any(relation.has(PRIORITY) for relation in relations):
            for port in self.ports:
                port.supplies[PRIORITY] = priority_of(port.relation)
            yield Named(PRIORITY, aggregate("min", [Column(BIGINT, PRIORITY)]))
        if any(relation.has(CAUSES) for relation in relations):
            for port in self.ports:
                if port.relation.has(CAUSES):
                    port.supplies[CAUSES] = port.relation.column(CAUSES)
            yield Named(CAUSES, aggregate("listagg", [Column(TEXT, CAUSES), Literal(TEXT, ",")]))

    def _input(self, port: Port) -> Stage:
        own = self._operands_of(port)
        bits = [
            _bit(index, operand.filters if len(own) > 1 else [])
            for index, operand in enumerate(self.operands.values())
            if operand in own
        ]
        columns = [Named(name, expr) for name, expr in port.supplies.items()]
        return Select(
            inputs=(port.relation.stage,),
            columns=(*columns, Named(FITS, reduce(lambda left, right: call("+", [left, right]), bits))),
            where=self._wanted(port),
            label=self._label(port),
        )

    def _operands_of(self, port: Port) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.port is port]

    def _wanted(self, port: Port) -> Expr | None:
        """Whether an event fits any step. What the steps have in common is tested once."""
        own = self._operands_of(port)
        common = [test for test in own[0].filters if all(test in operand.filters for operand in own)]
        rests = [[test for test in operand.filters if test not in common] for operand in own]
        tests = [*common, *([call("or", [call("and", rest) for rest in rests])] if all(rests) else [])]
        return call("and", tests) if tests else None

    def _label(self, port: Port) -> str:
        written = (" AND ".join(operand.labels) for operand in self._operands_of(port))
        return " OR ".join(dict.fromkeys(filter(None, written)))


def conjuncts(node: Node) -> list[Node]:
    return [part for child in node for part in conjuncts(child)] if node.kind == "conjunction" else [node]


def is_known(expr: Expr) -> Expr:
    return call("not", [call("is_null", [expr])])


def _bit(index: int, filters: Sequence[Expr]) -> Expr:
    bit = Literal(BIGINT, 1 << index)
    return call("case", [call("and", filters), bit, Literal(BIGINT, 0)]) if filters else bit


def _key_as_of(part: Expr, step: str) -> Expr | None:
    if isinstance(part, Navigate):
        return part
    return Navigate(part.type, (part,), (step,)) if isinstance(part, Column) else None


def _sides(condition: Expr) -> tuple[Expr, ...]:
    """Those of an equality between two steps whose values can be keys."""
    if not (isinstance(condition, Call) and condition.function == "="):
        return ()
    left, right = condition.args
    # As a key NaN would equal NaN.
    usable = (
        left.type == right.type
        and left.type not in (DOUBLE, NULL, BOOLEAN)
        and not pa.types.is_nested(left.type)
    )
    return (left, right) if usable and len(steps_named(left)) == len(steps_named(right)) == 1 else ()
