"""IN, EXISTS and scalar subqueries. Each becomes a join that gives every event one value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from gridcep.compute.aggregates import aggregate
from gridcep.model.events import TIME
from gridcep.model.expr import Aggregate, Call, Column, Expr, Literal, Named, conjuncts, connected
from gridcep.model.types import BIGINT, BOOLEAN
from gridcep.plan.basic import Source
from gridcep.plan.window import Whole, Window
from gridcep.sql.binder import Binder
from gridcep.sql.grouping import GroupScope
from gridcep.sql.pairing import Pairing
from gridcep.sql.relation import EVENT_TIME, Relation
from gridcep.sql.resolver import Resolver
from gridcep.sql.syntax import Node
from gridcep.sql.table_joins import claim
from gridcep.sql.windows import with_bounds

_COUNT = aggregate("count", [])
_ZERO, _UNKNOWN = Literal(BIGINT, 0), Literal(BOOLEAN, None)


@dataclass(frozen=True)
class _Outer(Expr):
    """Inside a subquery, one of the values that it takes from the event."""

    place: int


@dataclass(frozen=True, eq=False)
class _Inner:
    """`value` is made of aggregates over the rows that meet `terms`."""

    rows: Relation
    terms: tuple[Expr, ...]
    value: Expr
    node: Node


@dataclass(frozen=True)
class Subquery(Expr):
    inner: _Inner
    outer: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.outer

    def with_children(self, children: tuple[Expr, ...]) -> Self:
        return replace(self, outer=children)


class QueryScope(GroupScope):
    """Of a SELECT, in whose expressions subqueries may stand. Names that it lacks are those of `around`."""

    def __init__(self, binder: Binder, relation: Relation, around: Resolver | None = None) -> None:
        super().__init__(binder.environment, relation)
        self._binder, self._around = binder, around
        self.outer: list[Expr] = []

    def column(self, node: Node) -> Expr:
        if self._around and not self.find(node[0]) and self._around.find(node[0]):
            return self.taken(self._around.bind(node))
        return super().column(node)

    def dot(self, node: Node) -> Expr:
        base = node[0]
        is_own = base.kind != "column" or self.members(base[0]) or self.find(base[0])
        return super().dot(node) if is_own or not self._around else self.taken(self._around.bind(node))

    def taken(self, expr: Expr) -> Expr:
        self.outer.append(expr)
        return _Outer(expr.type, len(self.outer) - 1)

    def subquery(self, node: Node, query: Node) -> Expr:
        inner, terms, values = self._taken_apart(query, node.kind == "exists")
        if node.kind != "exists" and len(values) != 1:
            raise query.error(f"This subquery must have one column, and it has {len(values)}.")

        def asked(value: Expr, *more: Expr) -> Expr:
            return Subquery(
                value.type, _Inner(inner.relation, (*terms, *more), value, node), tuple(inner.outer)
            )

        is_one_row = bool(inner.aggregates)
        if node.kind == "exists":
            return Literal(BOOLEAN, True) if is_one_row else asked(self.call(">", _COUNT, _ZERO))
        (value,) = values
        if node.kind == "scalar_query":
            is_alone = self.call("=", _COUNT, Literal(BIGINT, 1))
            return asked(value if is_one_row else self.call("case", is_alone, aggregate("first", [value])))
        wanted = self.bind(node[0])
        if is_one_row:
            return self.call("=", wanted, asked(value))
        # Where nothing is equal, a NULL on either side leaves the answer unknown.
        is_unsure = self.call(
            "or",
            self.call("is_null", taken := inner.taken(wanted)),
            self.call("<", aggregate("count", [value]), _COUNT),
        )
        doubt = asked(self.call("and", self.call(">", _COUNT, _ZERO), is_unsure))
        found = asked(self.call(">", _COUNT, _ZERO), self.call("=", taken, value))
        return connected("or", [found, connected("and", [_UNKNOWN, doubt])])

    def _taken_apart(self, query: Node, any_row: bool) -> tuple["QueryScope", list[Expr], list[Expr]]:
        """Its scope, the terms of its WHERE that are still to be tried, and what it selects."""
        binder, select = self._binder, query.find("select")
        order, limit = query.inside("order_by"), query.inside("limit")
        takes_first = len(limit) == 1 and limit[0].text == "1" and (any_row or len(order) == 1)
        if select is None or not _is_plain(binder, query, select) or (limit and not takes_first):
            rows = binder.relation(query)
            return QueryScope(binder, rows), [], [attribute.expr for attribute in rows.visible]
        rows = binder.relation(select.child("from"))
        scope = QueryScope(binder, rows := with_bounds(binder.scope(rows), rows), self)
        terms = [part for test in select.inside("where") for part in conjuncts(scope.row_condition(test))]
        items = select.child("select_items")
        values = [scope.bind(item[0]) for item in items.all("select_item")]
        values += [
            attribute.expr for _ in items.all("star") for attribute in rows.visible if attribute.starred
        ]
        if limit and not any_row and not scope.aggregates:
            key = scope.sort_key(order[0])
            values = [
                aggregate("max_by" if key.descending else "min_by", [value, key.expr]) for value in values
            ]
            scope.aggregates |= dict.fromkeys(value for value in values if isinstance(value, Aggregate))
        if scope.aggregates and any(map(_loose_columns, values)):
            raise items.error("Beside an aggregate, a subquery's columns must be inside one too.")
        own = [t for t in terms if not _takes_outer(t) and (not _has_versions(rows) or has_subquery(t))]
        if own:
            rows, (test,) = with_subqueries(binder, rows, [connected("and", own)], filters=True)
            scope.relation = rows.extended(where=test, label=select.child("where")[0].label)
        terms = [term for term in terms if term not in own]
        if any(map(has_subquery, [*terms, *values])):
            raise query.error(
                "Inside a subquery, another may stand only in a condition on that one's own rows."
            )
        return scope, terms, values


def _is_plain(binder: Binder, query: Node, select: Node) -> bool:
    """Whether it only filters rows, and perhaps aggregates them all. Only then can it read the event."""
    others = select.find("group_by", "having", "qualify", "distinct_on") or query.find("with", "offset")
    is_over = any(part.kind in ("over", "changed_star") for part in select.child("select_items").walk())
    is_distinct = select.find("distinct") is not None
    return not (others or is_over or is_distinct or select.child("from")[0].kind in binder.language.selects)


def _loose_columns(expr: Expr) -> bool:
    return isinstance(expr, Column) or (
        not isinstance(expr, Aggregate) and any(map(_loose_columns, expr.children))
    )


def _has_versions(rows: Relation) -> bool:
    """Such a table is looked up as of each event's time, so no version of a row may be filtered out first."""
    return isinstance(rows.stage, Source) and rows.stage.is_table and rows.stage.time_column is not None


def _takes_outer(expr: Expr) -> bool:
    return any(isinstance(part, _Outer) for part in expr.walk())


def has_subquery(expr: Expr) -> bool:
    return any(isinstance(part, Subquery) for part in expr.walk())


def with_subqueries(
    binder: Binder, relation: Relation, exprs: Sequence[Expr], *, filters: bool = False
) -> tuple[Relation, list[Expr]]:
    """The relation with what these expressions' subqueries need, and the expressions over that."""
    exprs = [_as_filter(expr) if filters and has_subquery(expr) else expr for expr in exprs]
    parts = (part for expr in exprs for part in reversed(list(expr.walk())))
    values: dict[Expr, Expr] = {}
    for subquery in (part for part in parts if isinstance(part, Subquery) and part not in values):
        outer = [each.rewrite(values.get) for each in subquery.outer]
        relation, values[subquery] = _joined(binder, relation, subquery.inner, outer)
    return relation, [expr.rewrite(values.get) for expr in exprs] if values else exprs


def _as_filter(condition: Expr) -> Expr:
    """A filter takes unknown for false, which spares IN its second join."""
    match condition:
        case Call(function="or", args=(found, Call(function="and", args=(first, _)))) if first == _UNKNOWN:
            return found
        case Call(function="and" | "or"):
            return condition.with_children(tuple(map(_as_filter, condition.args)))
    return condition


def _joined(binder: Binder, events: Relation, inner: _Inner, outer: Sequence[Expr]) -> tuple[Relation, Expr]:
    calls = list(dict.fromkeys(part for part in inner.value.walk() if isinstance(part, Aggregate)))
    rows = inner.rows
    if is_common := not (inner.terms or _has_versions(rows)):
        # All events have the same answer, so it is worked out once.
        totals = tuple(Named(f"$total{at}", call) for at, call in enumerate(calls))
        rows = Relation(
            Window(inputs=(rows.stage,), shape=Whole(), keys=(), aggregates=totals), (), timed=False
        )
    # An attribute such as window_start may be worked out from the row's own TIME, which a pair lacks.
    made = [a.expr for a in rows.attributes if TIME in a.expr.columns()]
    known = [rows.describing(name, rows.column(name)) for name in (*rows.columns_but(), TIME)]
    known += [rows.describing("time", expr) for expr in dict.fromkeys([EVENT_TIME, *made])]
    label = next((a.qualifier for a in inner.rows.attributes if a.qualifier), "a subquery")
    pairing = Pairing(binder, events, replace(rows, attributes=tuple(known)), label)
    moved: dict[Expr, Expr] = {
        old.expr: new.expr for old, new in zip(known, pairing.right.attributes, strict=True)
    }
    moved |= {_Outer(value.type, at): value for at, value in enumerate(outer)}
    results: dict[Expr, Expr] = {}
    aggregates = []
    for at, call in enumerate(calls):
        if is_common:
            result = moved[Column(call.type, f"$total{at}")]
        else:
            aggregates.append(Named(claim("$found", pairing.taken), call.rewrite(moved.get)))
            result = Column(call.type, aggregates[-1].name)
        is_count = call.function in ("count", "count_if")
        results[call] = binder.scope(events).call("coalesce", result, _ZERO) if is_count else result
    terms = [term.rewrite(moved.get) for term in inner.terms]
    joined, _ = pairing.relation(terms, inner.node, outer=True, aggregates=aggregates)
    return joined, inner.value.rewrite((moved | results).get)
