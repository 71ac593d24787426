"""Joining a stream with a table."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from gridcep.compute.aggregates import aggregate
from gridcep.model.events import SEQ
from gridcep.model.expr import Call, Column, Expr, Literal, Named, conjuncts
from gridcep.model.types import BIGINT, BOOLEAN, NULL, TEXT
from gridcep.plan.basic import Select
from gridcep.plan.lookup import Lookup
from gridcep.sql.binder import Binder, of_source
from gridcep.sql.join_kinds import Inequality, JoinKind, asof_inequality, join_kind, using_signs
from gridcep.sql.lookups import Table
from gridcep.sql.names import unused
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.situation_draft import is_known
from gridcep.sql.syntax import Node


def table_join(binder: Binder, events: Relation, table: Table, node: Node) -> Relation:
    kind = _kind(node, table)
    if table.source.time_column is not None:
        binder.require_time(events, node)
    # The table's columns get names that the events do not have.
    taken = set(events.stage.schema.names)
    offered = {claim(f"{table.name}.{column.name}", taken): column for column in table.columns}
    own = [Attribute(column.name, Column(column.expr.type, name)) for name, column in offered.items()]
    right = binder.aliased(
        Relation(table.source, tuple(own)).qualified(node.child("stream")[0][0].text), node.child("stream")
    )
    attributes, terms = join_condition(binder, events, right, node)
    pairs, rest = equalities(terms, offered, table.groups)
    scope = binder.scope(events)
    where = scope.call("and", *rest) if rest else None
    if table.groups:
        _check_groups(node, table, [row for _, row in pairs], kind.name == "LEFT" and where is not None)

    stage = _lookup(scope, table, offered, pairs, None if table.groups else where)
    stage = replace(stage, outer=kind.name in ("LEFT", "ANTI"), place=node.place)
    if kind.filters:
        return _filtered(scope, stage, claim("$rows", taken), where if table.groups else None)
    if kind.asof:
        nearness = asof_inequality(node, rest, offered.__contains__)
        _check_versions(node, events, table, offered, nearness)
        stage = replace(stage, aggregates=nearest_row(offered, nearness))
    joined = replace(events, stage=stage, attributes=attributes)
    if table.groups and where is not None:
        joined = joined.extended(where=where, label=node.child("join_on")[0].label)
    return joined if stage.outer else merge_equals(joined, terms, offered)


def _kind(node: Node, table: Table) -> JoinKind:
    if within := node.find("within"):
        raise within.error(f"{table.name} is a table, and is looked up as of each event's time. Drop WITHIN.")
    kind = join_kind(node)
    if kind.name in ("RIGHT", "FULL"):
        raise node[0].error(
            "A row of a table is no event, so it cannot come out alone. Use JOIN or LEFT JOIN."
        )
    if kind.asof and table.groups:
        raise node[0].error(f"{table.name} has one row for each group, so none is the nearest. Use JOIN.")
    return kind


def _filtered(scope: Scope, stage: Lookup, count: str, where: Expr | None) -> Relation:
    """The events that find a row, or if the lookup is an outer one, those that do not."""
    # With an aggregate, an event comes out once however many rows it finds.
    stage = replace(stage, aggregates=(Named(count, aggregate("count", [])), *stage.aggregates))
    fits = is_known(Column(BIGINT, count))
    if where is not None:
        fits = scope.call("and", fits, scope.call("coalesce", where, Literal(BOOLEAN, False)))
    events = scope.relation
    kept = Select(
        inputs=(stage,),
        columns=events.passed(stage.kept),
        where=scope.call("not", fits) if stage.outer else fits,
        label=f"{'no' if stage.outer else 'some'} row of {stage.name} fits",
    )
    return replace(events, stage=kept)


def nearest_row(offered: dict[str, Named], nearness: Inequality) -> tuple[Named, ...]:
    function = "max_by" if nearness.looks_back else "min_by"
    return tuple(
        Named(name, aggregate(function, [Column(column.expr.type, name), nearness.right]))
        for name, column in offered.items()
    )


def _check_versions(
    node: Node, events: Relation, table: Table, offered: dict[str, Named], nearness: Inequality
) -> None:
    """An event sees only the versions that hold at its time, so it can ask for no others."""
    since = table.source.time_column
    if all(offered[name].name != since for name in nearness.right.columns()):
        return
    is_current = nearness.sign == ">=" and isinstance(nearness.right, Column)
    if not (is_current and events.describing("", nearness.left).is_time):
        raise node.child("join_on", "join_using").error(
            f"An event sees only the rows of {table.name} that hold at its time. "
            f"Compare that time >= {since}, or declare the table without VALID FROM."
        )


def claim(name: str, taken: set[str]) -> str:
    name = unused(name, taken)
    taken.add(name)
    return name


def join_condition(
    binder: Binder, events: Relation, table: Relation, node: Node
) -> tuple[tuple[Attribute, ...], list[Expr]]:
    """The attributes of the join, and the terms of its condition."""
    attributes = (*events.attributes, *table.attributes)
    scope = binder.scope(replace(events, attributes=attributes))
    if on := node.find("join_on"):
        return attributes, conjuncts(scope.condition(on[0]))
    terms, shared, replaced = [], [], []
    for name, sign in using_signs(node):
        sides = [binder.scope(side).attribute(name) for side in (events, table)]
        with name.blamed():
            terms.append(scope.call(sign, *(side.expr for side in sides)))
        shared.append(replace(sides[0], qualifier=None))
        replaced += sides
    others = (replace(a, starred=False) if a in replaced else a for a in attributes)
    return (*shared, *others), terms


def equalities(
    terms: Sequence[Expr], offered: dict[str, Named], groups: Sequence[Named] = ()
) -> tuple[list[tuple[Expr, Expr]], list[Expr]]:
    """Pairs of what the event and the source's row must have in common, and the other terms."""
    keys = {group.name: group.expr for group in groups}
    indexed = {name: keys.get(c.name, c.expr) for name, c in offered.items() if c.name in keys or not keys}
    pairs, rest = [], []
    for term in terms:
        sides = term.args if isinstance(term, Call) and term.function == "=" else ()
        for event, row in (sides, sides[::-1]) if sides else ():
            of_row = row.columns() and row.columns() <= indexed.keys() and not pa.types.is_nested(row.type)
            if of_row and event.columns().isdisjoint(offered):
                pairs.append(
                    (event, row.rewrite(lambda e: indexed[e.name] if isinstance(e, Column) else None))
                )
                break
        else:
            rest.append(term)
    return pairs, rest


def _check_groups(node: Node, table: Table, given: Sequence[Expr], leftover: bool) -> None:
    plain = [row.args[0] if isinstance(row, Call) and row.function == "cast" else row for row in given]
    for group in table.groups:
        if group.expr not in plain:
            raise node.error(f"A join with {table.name} must say what its {group.name} equals.")
    if leftover:
        raise node.error(
            f"A LEFT JOIN with {table.name} can only give its keys. Put other conditions in WHERE."
        )


def indexed_by(
    scope: Scope, pairs: Sequence[tuple[Expr, Expr]], taken: set[str]
) -> dict[str, tuple[Expr, Expr]]:
    """The pairs, each under the name of the column that both inputs of a Lookup get for it."""

    def keyed(expr: Expr) -> Expr:
        return scope.cast(expr, TEXT) if expr.type == NULL else expr

    return {claim("$on", taken): (keyed(event), keyed(row)) for event, row in pairs}


def _lookup(
    scope: Scope,
    table: Table,
    offered: dict[str, Named],
    pairs: Sequence[tuple[Expr, Expr]],
    where: Expr | None,
) -> Lookup:
    events, source = scope.relation, table.source
    taken = {*events.stage.schema.names, *offered}

    on = indexed_by(scope, pairs, taken)
    rows = {name: row for name, (_, row) in on.items()}
    key = []
    # Without a key, each row stands for itself.
    for expr in map(of_source(source).column, source.key) if source.key else [Column(BIGINT, SEQ)]:
        key.append(next((name for name in on if rows[name] == expr), None) or claim("$key", taken))
        rows[key[-1]] = expr

    aggregates: tuple[Named, ...] = ()
    found = {name: column.expr for name, column in offered.items()}
    if table.groups:
        stored = {column.name: claim(f"{table.name}.{column.name}", taken) for column in source.columns}

        def located(expr: Expr) -> Expr:
            return expr.rewrite(lambda e: Column(e.type, stored[e.name]) if isinstance(e, Column) else None)

        aggregates = tuple(Named(name, located(expr)) for name, expr in found.items())
        found = {stored[column.name]: Column(column.type, column.name) for column in source.columns}
        where = table.where and located(table.where)
    return Lookup(
        inputs=(
            Select(inputs=(source,), columns=tuple(Named(*column) for column in (rows | found).items())),
            events.extended([Named(name, event) for name, (event, _) in on.items()]).stage,
        ),
        key=tuple(key),
        on=tuple(on),
        kept=events.columns_but(),
        found=tuple(found),
        where=where,
        aggregates=aggregates,
        name=table.name,
    )


def merge_equals(joined: Relation, terms: Sequence[Expr], offered: dict[str, Named]) -> Relation:
    """A table's column that must equal one of the event is that one, so its bare name is not ambiguous."""
    same: dict[Expr, Expr] = {}
    for term in terms:
        if isinstance(term, Call) and term.function == "=":
            for event, row in (term.args, term.args[::-1]):
                if isinstance(row, Column) and isinstance(event, Column) and event.name not in offered:
                    same |= {row: event} if row.name in offered else {}
    return replace(
        joined, attributes=tuple(replace(a, expr=same.get(a.expr, a.expr)) for a in joined.attributes)
    )
