"""Joining two streams, as the union of situations over the two."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gridcep.compute.functions import call, cast, common_type
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Call, Column, Expr
from gridcep.plan.basic import Select, Union
from gridcep.plan.situation import Form, Pick, Step
from gridcep.plan.stage import Stage
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.free_joins import free_join
from gridcep.sql.join_bounds import implied_limit
from gridcep.sql.join_kinds import JoinKind, join_kind
from gridcep.sql.latest_joins import AsofJoin
from gridcep.sql.literals import duration
from gridcep.sql.lookups import table_of
from gridcep.sql.pairing import is_on_tables
from gridcep.sql.relation import Attribute, Relation, around
from gridcep.sql.situation_draft import Draft, Operand, Port, conjuncts
from gridcep.sql.situation_scopes import ConditionScope
from gridcep.sql.syntax import Node
from gridcep.sql.table_joins import table_join

_LEFT, _RIGHT = Step("left"), Step("right")
_NO_LEFT, _NO_RIGHT = Step("left", absent=True), Step("right", absent=True)


@dataclass(frozen=True)
class _Part:
    """A situation that gives some of a join's rows. Every step but "left" reads the right side."""

    label: str
    steps: tuple[Step, ...]
    form: Form = Form.ALL_OF
    pick: Pick = Pick.EVERY


_PAIRS = _Part("join", (_LEFT, _RIGHT))
_LONE_LEFT = _Part("join, events without a right partner", (_LEFT, _NO_RIGHT))
_LONE_RIGHT = _Part("join, events without a left partner", (_NO_LEFT, _RIGHT))
_LATEST = _Part("join with the latest partner", (_RIGHT, _LEFT), Form.SEQUENCE, Pick.LATEST)
_NEXT = _Part("join with the next partner", (_LEFT, _RIGHT), Form.SEQUENCE, Pick.NEXT)
_NONE_EARLIER = replace(_NEXT, label="join, events without an earlier partner", steps=(_NO_RIGHT, _LEFT))
_NONE_LATER = replace(_NEXT, label="join, events without a later partner", steps=(_LEFT, _NO_RIGHT))
_PARTS = {
    "INNER": (_PAIRS,),
    "CROSS": (_PAIRS,),
    "LEFT": (_PAIRS, _LONE_LEFT),
    "RIGHT": (_PAIRS, _LONE_RIGHT),
    "FULL": (_PAIRS, _LONE_RIGHT, _LONE_LEFT),
    "ANTI": (_LONE_LEFT,),
    # Each event once: at once if it has an earlier partner, or else when the first later one comes.
    "SEMI": (_LATEST, replace(_NEXT, steps=(Step("earlier", absent=True), _LEFT, _RIGHT))),
}


class _Unbounded(Exception):
    """The join is no situation, since its ON does not limit how far apart the events' own times lie."""


def _join(binder: Binder, left: Relation, node: Node) -> Relation:
    source, kind = node.child("stream", "subquery"), join_kind(node)
    if as_of := source.find("as_of"):
        _check_as_of(binder, left, as_of, node)
    table = table_of(binder, node.find("stream"))
    if table is not None and table.groups and table.source.time_column is None:
        # Without versions to follow, any other join can use the table's rows instead.
        with suppress(ProgramError):
            return table_join(binder, left, table, node)
    elif table is not None and (table.groups or not node.find("comma")):
        return table_join(binder, left, table, node)
    right = binder.relation(source)
    if len(limits := node.all("within")) > 1:
        raise limits[1].error("WITHIN is given twice.")
    aliases = [{a.qualifier.casefold() for a in side.attributes if a.qualifier} for side in (left, right)]
    if clash := aliases[0] & aliases[1]:
        raise source.error(f'Both sides are named "{min(clash)}". Give each its own alias.')
    is_timed = left.timed and right.timed
    if not limits and (
        (is_on_tables(right) and not (is_timed and kind.asof)) or (kind.asof and not is_timed)
    ):
        return free_join(binder, left, right, node)
    if limits or kind.asof or as_of:
        for side in (left, right):
            binder.require_time(side, node)
    if as_of and not kind.asof:
        return AsofJoin(binder, left, right, node).latest()
    if kind.asof:
        return _asof_join(binder, (left, right), node)
    with suppress(_Unbounded):
        if is_timed:
            return _united(binder, (left, right), node, _PARTS[kind.name], _right_is_first(binder, node))
    return free_join(binder, left, right, node)


def _check_as_of(binder: Binder, left: Relation, clause: Node, join: Node) -> None:
    time = binder.scope(left).bind(clause[0])
    if not (left.describing("", time).is_time or _is_clock(left.stage, time)):
        raise clause[0].error(
            "Rows are looked up as of each event's own time. Name the column that is its TIME."
        )
    if join_kind(join) not in (JoinKind("INNER"), JoinKind("LEFT")):
        raise clause.error("FOR SYSTEM_TIME AS OF goes with JOIN and LEFT JOIN.")


def _is_clock(stage: Stage, time: Expr) -> bool:
    """Whether it is PROCTIME(), perhaps under a name that a subquery gave it."""
    while isinstance(time, Column) and isinstance(stage, Select):
        time = next(column.expr for column in stage.columns if column.name == time.name)
        stage = stage.inputs[0]
    return isinstance(time, Call) and time.function == "production_time"


def _asof_join(binder: Binder, sides: tuple[Relation, Relation], node: Node) -> Relation:
    join = AsofJoin(binder, *sides, node)
    is_unlimited = not node.find("within")
    if is_unlimited and not (
        join.by_times and (join.nearness.sign == ">=" or join_kind(node).name != "LEFT")
    ):
        return free_join(binder, *sides, node)
    if not join.by_times:
        raise node.child("join_on", "join_using").error(
            "With WITHIN, an ASOF JOIN compares the columns that are their events' times. "
            "Name those with TIME in CREATE STREAM."
        )
    if join.nearness.sign == ">=":
        return join.latest()
    parts = (_LATEST, _NONE_EARLIER) if join.nearness.looks_back else (_NEXT, _NONE_LATER)
    if join_kind(node).name != "LEFT":
        return _united(binder, sides, node, parts[:1], join.nearness.sign == "<")
    return _united(binder, sides, node, parts, join.nearness.sign == "<")


def _united(
    binder: Binder, sides: tuple[Relation, Relation], node: Node, parts: Sequence[_Part], right_first: bool
) -> Relation:
    """`right_first` says which side's events come first among those of equal time."""
    results = [_rows(binder, sides, node, part, right_first) for part in parts]
    if len(results) == 1:
        return results[0]
    results = [result.projected(result.attributes) for result in results]
    attributes = (
        same[0] if all(a.of_time for a in same) else same[0].untimed
        for same in zip(*(result.attributes for result in results), strict=True)
    )
    stage = Union(inputs=tuple(result.stage for result in results))
    return replace(results[0], stage=stage, attributes=tuple(attributes))


def _rows(
    binder: Binder, sides: tuple[Relation, Relation], node: Node, part: _Part, right_first: bool
) -> Relation:
    kind, ports = join_kind(node), [Port(side) for side in sides]
    operands = [Operand(step, ports[step.name != "left"]) for step in part.steps]
    draft = Draft(binder, part.form, operands, ports[::-1] if right_first else ports)
    own = {o.step.name: draft.attributes(o, o.port.relation.attributes) for o in operands}
    for name in [name for name in own if name not in ("left", "right")]:
        _require(draft, node, (own["left"], own[name]), draft.operands[name])
    owner = next((o for o in map(draft.operands.get, ("left", "right")) if o and o.step.absent), None)
    conditions, attributes = _require(draft, node, (own["left"], own["right"]), owner)
    within = (
        duration(limit[0]) if (limit := node.find("within")) else implied_limit(conditions, "left", "right")
    )
    if within is None and not kind.asof:
        raise _Unbounded
    draft.infer_keys(node)
    # A result has the time of its later event, or of its deadline.
    of_times = {
        new.expr: around(of_time, -within, 0)
        for operand in operands
        for old, new in zip(operand.port.relation.attributes, own[operand.step.name], strict=True)
        if within and not operand.step.absent and (of_time := operand.port.relation.of_time(old.expr))
    }
    return draft.relation(
        [
            draft.measured(replace(known, is_time=False, of_time=of_times.get(known.expr)))
            for known in (own["left"] if kind.filters else attributes)
        ],
        within=within,
        pick=part.pick,
        flushes=not (kind.asof or node.find("within")),
        label=part.label,
        place=node.place,
    )


def _require(
    draft: Draft, node: Node, halves: tuple[list[Attribute], list[Attribute]], owner: Operand | None
) -> tuple[list[Expr], list[Attribute]]:
    """Makes two steps meet the join's condition. Gives the parts of its ON, and the attributes of a pair."""
    attributes = [*halves[0], *halves[1]]
    scope = ConditionScope(draft, attributes)
    conditions = []
    for part in (part for condition in node.inside("join_on") for part in conjuncts(condition)):
        conditions.append(scope.condition(part))
        draft.require(conditions[-1], part, owner)
    shared = []
    for name in (name for names in node.inside("join_using") for name in names):
        pair = [ConditionScope(draft, half).attribute(name) for half in halves]
        equal, value = _using(pair, name, draft.binder.timezone)
        draft.require(equal, name, owner)
        shared.append(Attribute(pair[0].name, value))
        attributes = [replace(known, starred=False) if known in pair else known for known in attributes]
    return conditions, [*shared, *attributes]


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
