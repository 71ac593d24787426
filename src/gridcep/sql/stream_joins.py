"""Joining two streams: ALL OF both gives the pairs, and ALL OF one and NOT the other gives the rest."""

from dataclasses import replace

from gridcep.compute.functions import call, cast, common_type
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Expr
from gridcep.plan.basic import Union
from gridcep.plan.situation import Form, Pick, Step
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.join_bounds import implied_limit
from gridcep.sql.literals import duration
from gridcep.sql.lookups import join_kind, table_join
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.situation_draft import Draft, Operand, Port, conjuncts
from gridcep.sql.situation_scopes import ConditionScope
from gridcep.sql.syntax import Node

_SIDES = ("left", "right")
# For each kind of join, the sides that may be missing.
_MISSING = {"INNER": (), "CROSS": (), "LEFT": ("right",), "RIGHT": ("left",), "FULL": _SIDES}


def _join(binder: Binder, left: Relation, node: Node) -> Relation:
    return table_join(binder, left, node) or _stream_join(binder, left, node)


def _stream_join(binder: Binder, left: Relation, node: Node) -> Relation:
    source = node.child("stream", "subquery")
    right = binder.relation(source)
    if len(node.all("within")) > 1:
        raise node.all("within")[1].error("WITHIN is given twice.")
    if not node.find("within") and not (left.timed and right.timed):
        raise _unbounded(node)
    kind = join_kind(node)
    for side in (left, right):
        binder.require_time(side, node)
    aliases = [{a.qualifier.casefold() for a in side.attributes if a.qualifier} for side in (left, right)]
    if clash := aliases[0] & aliases[1]:
        raise source.error(f'Both sides are named "{min(clash)}". Give each its own alias.')
    parts = [_part(binder, (left, right), node, missing) for missing in (None, *_MISSING[kind])]
    if len(parts) == 1:
        return parts[0]
    parts = [part.projected(part.attributes) for part in parts]
    return replace(parts[0], stage=Union(inputs=tuple(part.stage for part in parts)))


def _part(binder: Binder, sides: tuple[Relation, Relation], node: Node, missing: str | None) -> Relation:
    """The pairs, or the events that have no partner on the `missing` side."""
    operands = [
        Operand(Step(name, absent=name == missing), Port(side))
        for name, side in zip(_SIDES, sides, strict=True)
    ]
    ports = [operand.port for operand in operands]
    draft = Draft(binder, Form.ALL_OF, operands, ports[::-1] if _right_is_first(binder, node) else ports)
    halves = [draft.attributes(operand, operand.port.relation.attributes) for operand in operands]
    owner = draft.operands.get(missing or "")
    attributes = [*halves[0], *halves[1]]
    scope = ConditionScope(draft, attributes)
    conditions = []
    for part in (part for condition in node.inside("join_on") for part in conjuncts(condition)):
        conditions.append(scope.condition(part))
        draft.require(conditions[-1], part, owner)
    within = duration(limit[0]) if (limit := node.find("within")) else implied_limit(conditions, *_SIDES)
    if within is None:
        raise _unbounded(node)
    shared = []
    for name in (name for names in node.inside("join_using") for name in names):
        pair = [ConditionScope(draft, half).attribute(name) for half in halves]
        equal, value = _using(pair, name, binder.timezone)
        draft.require(equal, name, owner)
        shared.append(Attribute(pair[0].name, value))
        attributes = [replace(known, starred=False) if known in pair else known for known in attributes]
    draft.infer_keys(node)
    return draft.relation(
        [draft.measured(replace(known, is_time=False)) for known in (*shared, *attributes)],
        within=within,
        pick=Pick.EVERY,
        label=f"join, events without a {missing} partner" if missing else "join",
        place=node.place,
    )


def _unbounded(node: Node) -> ProgramError:
    return node.error(
        "To join two streams, say how far apart their events may lie: add WITHIN 1 MINUTE, or bound their "
        "times both ways in ON. To look up a table, declare it with CREATE TABLE or give it with --table."
    )


def _right_is_first(binder: Binder, node: Node) -> bool:
    clause = next(each for each in binder.statement.nodes["from"] if node in each.children)
    return binder.rank(node) < binder.rank(clause[0])


def _using(pair: list[Attribute], name: Node, timezone: str) -> tuple[Expr, Expr]:
    """The condition, and the value of the side that is there."""
    values = [side.expr for side in pair]
    with name.blamed():
        kind = common_type([value.type for value in values])
        either = call("coalesce", [cast(value, kind, timezone) for value in values])
        return call("=", values, timezone), either


EXTENSION = Extension(suffixes={"join": _join})
