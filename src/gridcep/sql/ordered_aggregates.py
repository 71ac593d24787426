"""Aggregates with an order of their own: `array_agg(x ORDER BY y)` and WITHIN GROUP."""

from collections.abc import Callable

from gridcep.compute.aggregates import aggregate
from gridcep.compute.summaries import STEPPING
from gridcep.model.expr import Aggregate, Expr, Literal, SortKey
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node, branch


def keeps_nulls(node: Node) -> bool:
    """Whether FILTER must choose among its collected values, since it cannot hide a row as a NULL."""
    return node[0].text.casefold() in ("array_agg", "list")


def ordered(scope: Scope, node: Node, used: Callable[[Aggregate], Expr]) -> Expr:
    """As an expression over plain aggregates, each of which it hands to `used`."""
    order = (node.find("within_group") or node).find("order_by") or branch(node, "order_by", [])
    if node.find("within_group") and node.find("order_by"):
        raise order.error("The order is given twice.")
    keys = [scope.sort_key(key) for key in order]
    parts = [part for part in node if part.kind not in ("order_by", "within_group")]
    if node.find("within_group") and node[0].text.casefold() == "percentile_cont" and len(keys) == 1:
        total = scope.aggregate_call(branch(node, node.kind, [parts[0], order[0][0], *parts[1:]]))
        rest = scope.call("-", Literal(DOUBLE, 1.0), total.args[1])
        return used(total.with_children((total.args[0], rest)) if keys[0].descending else total)
    only = node.find("function_filter")
    total = scope.aggregate_call(branch(node, node.kind, [part for part in parts if part is not only]))
    first = keys[0] if keys else SortKey(total.args[0])
    is_own_order = (
        len(keys) == 1 and not first.descending and scope.relation.describing("", first.expr).is_time
    )
    if total.function not in ("first", "last", "array_agg", "listagg") or (is_own_order and not only):
        if total.function.endswith("_by") or total.function in STEPPING:
            raise order.error(f"{node[0].text} takes its rows in the order of their events.")
        return used(scope.aggregate_call(branch(node, node.kind, parts)))
    value = total.args[0]
    if total.distinct and (only or [scope.cast(key.expr, value.type) for key in keys] != [value]):
        raise order.error("With DISTINCT, order by the value itself, and use no FILTER.")

    def listed(expr: Expr) -> Expr:
        return used(aggregate("array_agg", [expr], total.distinct))

    tests = [scope.condition(only[0])] if only else []
    tests += [scope.call("not", scope.call("is_null", value))] * (
        total.function != "array_agg" and not total.distinct
    )
    # A stable sort by each key in turn, the last key first, of the places of the rows that count.
    places = scope.call(
        "places_where",
        listed(scope.call("and", *tests)) if tests else listed(value),
        Literal(BOOLEAN, bool(tests)),
    )
    if total.distinct and first.expr.type != value.type:
        raise order.error("With DISTINCT, the value must be text already. Cast it in both places.")
    for key in reversed(keys):
        settings = Literal(BOOLEAN, key.descending), Literal(BOOLEAN, key.nulls_first)
        places = scope.call("places_by", places, listed(key.expr), *settings)
    values = scope.call("items_at", listed(value), places)
    if total.function == "listagg":
        return scope.call("array_join", values, total.args[1])
    if total.function == "array_agg":
        return values
    return scope.call("element", values, Literal(BIGINT, 1 if total.function == "first" else -1))
