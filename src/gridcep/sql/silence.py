"""SILENCE OF."""

from dataclasses import replace

from gridcep.compute.functions import common_type
from gridcep.model.errors import ProgramError
from gridcep.model.events import PRIORITY
from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.types import TIMESTAMP, type_name
from gridcep.plan.basic import Select
from gridcep.plan.silence import Silence
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.event_model import priority_or
from gridcep.sql.literals import duration
from gridcep.sql.names import unused
from gridcep.sql.relation import CAUSES, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node


def _silence(binder: Binder, node: Node) -> Relation:
    source, expecting = node[0], node.find("expecting")
    events = binder.relation(source)
    binder.refuse_table(source[0])
    binder.require_time(events, source)
    scopes = [binder.scope(events)]
    if expecting:
        scopes.insert(0, binder.scope(_roster(binder, node, expecting[0])))
    keys = _keys(scopes, node)

    written = (scopes[-1].key(key) for key in node.inside("partition_by"))
    places = {
        expr: Column(sides[0].type, name) for expr, (name, sides) in zip(written, keys.items(), strict=True)
    }
    heard: list[Named] = []

    def last_heard(expr: Expr) -> Expr:
        if expr not in places:
            heard.append(Named(f"$heard{len(heard)}", expr))
            places[expr] = Column(expr.type, heard[-1].name)
        return places[expr]

    attributes = tuple(replace(a.untimed, expr=last_heard(a.expr)) for a in events.attributes)
    carried = []
    if events.has(PRIORITY):
        carried.append(Named(PRIORITY, priority_or(last_heard(events.column(PRIORITY)), events.priority)))
    if events.has(CAUSES):
        carried.append(Named(CAUSES, last_heard(events.column(CAUSES))))
    inputs = [
        Select(
            inputs=(scope.relation.stage,),
            columns=(
                *(Named(name, sides[port]) for name, sides in keys.items()),
                *(heard if scope is scopes[-1] else ()),
            ),
        )
        for port, scope in enumerate(scopes)
    ]
    stage = Silence(
        inputs=tuple(inputs),
        partition_by=tuple(keys),
        duration=duration(node.child("duration")),
        measures=(*(Named(each.name, Column(each.expr.type, each.name)) for each in heard), *carried),
        since=_since(scopes[-1], expecting[1]) if expecting and len(expecting.children) > 1 else None,
        label=source[0].label if source.kind == "stream" else "a query",
        place=node.place,
    )
    return Relation(stage, attributes, priority=events.priority)


def _roster(binder: Binder, silence: Node, name: Node) -> Relation:
    if not silence.find("partition_by"):
        raise name.error("EXPECTING needs PARTITION BY, to know which columns of the table are the keys.")
    if not binder.is_table(name):
        raise name.error(
            f"EXPECTING needs a table from a file, and {name[0].text} is not one. See CREATE TABLE."
        )
    return binder.relation(name)


def _keys(scopes: list[Scope], node: Node) -> dict[str, list[Expr]]:
    """For each key, its expression in each input."""
    keys: dict[str, list[Expr]] = {}
    for written in node.inside("partition_by"):
        sides = [scope.key(written) for scope in scopes]
        try:
            kind = common_type([side.type for side in sides])
        except ProgramError:
            there, here = (type_name(side.type) for side in sides)
            raise written.error(
                f"{written.label} is {here} in the stream, but {there} in the table."
            ) from None
        keys[unused(written.label, keys)] = [scopes[0].cast(side, kind) for side in sides]
    return keys


def _since(scope: Scope, node: Node) -> int:
    moment = scope.cast(scope.bind(node), TIMESTAMP)
    if not isinstance(moment, Literal) or moment.value is None:
        raise node.error("SINCE takes a fixed time, such as TIMESTAMP '2026-03-29 14:30:00'.")
    return int(moment.value)


EXTENSION = Extension(relations={"silence": _silence}, timed=frozenset({"silence"}))
