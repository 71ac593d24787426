"""Joins without WITHIN, whose limits in time, if they have any, follow from ON and WHERE."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gridcep.compute.aggregates import aggregate
from gridcep.compute.python_calls import calls_python
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Expr, Literal, Named, conjuncts
from gridcep.plan.basic import Union
from gridcep.sql import situation_draft
from gridcep.sql.binder import Binder
from gridcep.sql.join_kinds import asof_inequality, join_kind, using_signs
from gridcep.sql.pairing import Pairing
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.syntax import Node
from gridcep.sql.table_joins import claim, equalities, merge_equals, nearest_row


def free_join(binder: Binder, left: Relation, right: Relation, node: Node) -> Relation:
    kind = join_kind(node).name
    if kind != "FULL":
        return _one_way(binder, (left, right), node, kind)
    parts = [_one_way(binder, (left, right), node, each) for each in ("FULL", "LONE RIGHT")]
    parts = [part.projected([each.untimed for each in part.attributes], hidden=()) for part in parts]
    return replace(parts[0], stage=Union(inputs=tuple(part.stage for part in parts), place=node.place))


def _one_way(binder: Binder, sides: tuple[Relation, Relation], node: Node, kind: str) -> Relation:
    """Goes through the events of one side. For FULL that gives all but the lone ones of the right side."""
    is_swapped = kind in ("RIGHT", "LONE RIGHT")
    events, rows = sides[::-1] if is_swapped else sides
    pairing = Pairing(
        binder, events, rows, next((a.qualifier for a in rows.attributes if a.qualifier), "a query")
    )
    halves = (pairing.right, events) if is_swapped else (events, pairing.right)
    attributes, terms = _condition(binder, halves, node, kind)
    if kind in ("INNER", "CROSS") and not join_kind(node).asof:
        terms += _of_where(binder, replace(events, attributes=attributes), node)
    if kind in ("SEMI", "ANTI", "LONE RIGHT"):
        count = Named(claim("$rows", pairing.taken), aggregate("count", []))
        joined, _ = pairing.relation(terms, node, outer=kind != "SEMI", aggregates=[count])
        if kind != "SEMI":
            lone = binder.scope(joined).call("is_null", joined.column(count.name))
            nulls = [Named(name, Literal(column.expr.type, None)) for name, column in pairing.offered.items()]
            joined = joined.extended(nulls, lone, "no row fits")
        return replace(joined, attributes=attributes) if is_swapped else joined
    nearest: tuple[Named, ...] = ()
    if join_kind(node).asof:
        nearness = asof_inequality(node, equalities(terms, pairing.offered)[1], pairing.offered.__contains__)
        nearest = nearest_row(pairing.offered, nearness)
    is_outer = kind not in ("INNER", "CROSS")
    joined, of_times = pairing.relation(terms, node, outer=is_outer, aggregates=nearest)
    timed = (
        replace(a, of_time=of_times[a.expr]) if a.expr in of_times and not is_outer else a for a in attributes
    )
    joined = replace(joined, attributes=tuple(timed))
    return joined if is_outer else merge_equals(joined, terms, pairing.offered)


def _condition(
    binder: Binder, halves: tuple[Relation, Relation], node: Node, kind: str
) -> tuple[tuple[Attribute, ...], list[Expr]]:
    attributes = (*halves[0].attributes, *halves[1].attributes)
    scope = binder.scope(replace(halves[0], attributes=attributes))
    terms = [part for on in node.inside("join_on") for part in conjuncts(scope.condition(on))]
    shared, replaced = [], []
    for name, sign in using_signs(node):
        pair = [binder.scope(half).attribute(name) for half in halves]
        with name.blamed():
            terms.append(scope.call(sign, *(side.expr for side in pair)))
            either = Attribute(pair[0].name, scope.call("coalesce", *(side.expr for side in pair)))
        shared.append(
            either if kind in ("FULL", "LONE RIGHT") else replace(pair[kind == "RIGHT"], qualifier=None)
        )
        replaced += pair
    return (*shared, *(replace(a, starred=False) if a in replaced else a for a in attributes)), terms


def _of_where(binder: Binder, joined: Relation, node: Node) -> Iterator[Expr]:
    """The parts of WHERE that an inner join can already try. They are tried again in their own place."""
    for select in binder.statement.nodes["select"]:
        parts = select.inside("from")
        if node not in parts:
            continue
        if any(
            part.kind != "unnest" and (part.kind != "join" or join_kind(part).name in ("RIGHT", "FULL"))
            for part in parts[parts.index(node) :]
        ):
            if node.find("comma"):
                raise node.error("A comma binds less tightly than what follows it here. Write CROSS JOIN.")
            return
        for part in (part for test in select.inside("where") for part in situation_draft.conjuncts(test)):
            # It may name what is joined later.
            with suppress(ProgramError):
                if not calls_python(test := binder.scope(joined).condition(part)):
                    yield from conjuncts(test)
