"""Gives the calls with OVER of one SELECT their stages: one for each partitioning and order."""

from collections.abc import Sequence
from dataclasses import replace

from gridcep.model.expr import Column, Expr, Literal, Named, SortKey
from gridcep.model.types import BIGINT
from gridcep.plan.basic import Select
from gridcep.plan.over import WHOLE_PARTITION, Frame, Over
from gridcep.sql.binder import Binder
from gridcep.sql.names import unused
from gridcep.sql.over_calls import OverCall, Spec
from gridcep.sql.relation import Edge, Relation
from gridcep.sql.rising import closing_time
from gridcep.sql.syntax import Node


def has_over(expr: Expr) -> bool:
    return any(isinstance(part, OverCall) for part in expr.walk())


def with_over(binder: Binder, relation: Relation, exprs: Sequence[Expr]) -> tuple[Relation, list[Expr]]:
    """The relation with a column for each call in these expressions, and the expressions over those."""
    exprs = list(exprs)
    while calls := [call for expr in exprs for call in _innermost(expr)]:
        first = calls[0]
        alike = list(dict.fromkeys(c for c in calls if (c.keys, c.order) == (first.keys, first.order)))
        relation, columns = _add_stage(binder, relation, alike)
        exprs = [expr.rewrite(columns.get) for expr in exprs]
    return relation, exprs


def _innermost(expr: Expr) -> list[OverCall]:
    inner = [call for child in expr.children for call in _innermost(child)]
    return [expr] if isinstance(expr, OverCall) and not inner else inner


def first_of_each(
    binder: Binder, relation: Relation, keys: Sequence[Expr], order: Sequence[SortKey], node: Node
) -> Relation:
    """The first row with each value of the keys: in this order, and else in that of time."""
    spec = Spec(tuple(keys), tuple(key for key in order if key.expr not in keys), WHOLE_PARTITION, node.place)
    is_first = binder.scope(relation).call("=", spec.ranking("row_number"), Literal(BIGINT, 1))
    numbered, (test,) = with_over(binder, relation, [is_first])
    columns = relation.passed(relation.columns_but())
    return replace(
        relation, stage=Select(inputs=(numbered.stage,), columns=columns, where=test, label=node.label)
    )


def _add_stage(
    binder: Binder, relation: Relation, calls: Sequence[OverCall]
) -> tuple[Relation, dict[Expr, Expr]]:
    keys, order, place = calls[0].keys, calls[0].order, calls[0].place
    in_time = not order or _is_time_order(binder, relation, order[0], calls)
    scope, breaks = binder.scope(relation), None
    if in_time and order[1:] and any(map(_tells_peers, calls)):
        spec = Spec(keys, order, previous := Frame(True, -1, -1), place)
        changes = [scope.call("is_distinct", key.expr, spec.nth(key.expr, previous)) for key in order[1:]]
        relation, (breaks,) = with_over(binder, relation, [scope.call("or", *changes)])
    closes = closing_time(scope, keys)
    keys = (*map(relation.column, relation.enclosure.keys if relation.enclosure else ()), *keys)
    order = order[1:] if in_time else order
    args = [arg for call in calls for arg in call.call.args if not isinstance(arg, Literal)]
    wanted = [*keys, *(key.expr for key in order), *args, *filter(None, (breaks, closes))]
    relation, names = relation.computed(wanted)
    plain = {expr: relation.column(name) for expr, name in zip(wanted, names, strict=True)}
    taken, functions = set(relation.stage.schema.names), []
    for call in calls:
        taken.add(name := unused("$over", taken))
        functions.append(Named(name, call.call.with_children(tuple(plain.get(a, a) for a in call.call.args))))
    sort_keys = tuple(replace(key, expr=plain[key.expr]) for key in order)
    stage = Over(
        inputs=(relation.stage,),
        keys=tuple(dict.fromkeys(plain[key].name for key in keys)),
        functions=tuple(functions),
        carried=relation.columns_but(),
        order=() if in_time else sort_keys,
        then_by=sort_keys if in_time else (),
        breaks=plain[breaks].name if breaks else None,
        closes=plain[closes].name if closes else None,
        place=place,
    )
    columns = (Column(function.expr.type, function.name) for function in functions)
    return replace(relation, stage=stage), dict(zip(calls, columns, strict=True))


def _tells_peers(call: OverCall) -> bool:
    frame = call.call.frame
    return call.call.function != "row_number" if frame is None else not frame.in_rows


def _is_time_order(binder: Binder, relation: Relation, key: SortKey, calls: Sequence[OverCall]) -> bool:
    known = relation.describing("", key.expr)
    if key.descending or known.is_time:
        return not key.descending
    frames = [frame for call in calls if (frame := call.call.frame)]
    measures = any(not frame.in_rows and (frame.start or frame.end) for frame in frames)
    if known.bound is None or not known.bound.closed:
        return known.in_step and not measures
    # The results of windows are as far apart as their starts only if the windows are equally long.
    size = known.bound.shape.size
    is_even = bool(size.micros) or (not size.months and binder.timezone == "UTC")
    return is_even or not measures or known.bound.edge is not Edge.START
