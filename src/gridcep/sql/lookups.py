"""CREATE TABLE, and joining a stream with a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.compute.aggregates import aggregate, is_aggregate
from gridcep.model.events import SEQ
from gridcep.model.expr import Call, Column, Expr, Named, conjuncts
from gridcep.model.types import BIGINT, NULL, TEXT, TIMESTAMP, type_name
from gridcep.plan.basic import Select, Source
from gridcep.plan.lookup import Lookup
from gridcep.sql.binder import Binder, Extension, of_source
from gridcep.sql.literals import data_type
from gridcep.sql.names import nearest, new_name, positions, refuse_repeats, unused
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.script import InputNeed
from gridcep.sql.syntax import Node


@dataclass(frozen=True)
class _Table:
    """What can be looked up: the rows of a source, or aggregates over groups of them."""

    name: str
    source: Source
    # Over the source's columns: Columns, or for a table of groups, Aggregates.
    columns: tuple[Named, ...]
    where: Expr | None = None
    # For a table of groups: the columns that a join must give, and the source's expression for each.
    groups: tuple[Named, ...] = ()


def _declared_table(node: Node) -> Source:
    entries = node.child("table_columns")
    definitions = [e[0] if e.kind == "key_column" else e for e in entries if e.kind != "table_key"]
    refuse_repeats([definition[0] for definition in definitions], "column")
    columns = tuple(pa.field(new_name(name), data_type(kind)) for name, kind in definitions)

    def column(name: Node) -> pa.Field:
        known = [each.name for each in columns]
        if not (found := positions(name, known)):
            raise name.error(f'{node[0].text} has no column "{name.text}".{nearest(name, known)}')
        return columns[found[0]]

    keys = [*entries.all("key_column", "table_key"), *node.all("table_key")]
    versions = node.all("table_valid_from")
    for clauses, word in ((keys, "KEY"), (versions, "VALID FROM")):
        if len(clauses) > 1:
            raise clauses[1].error(f"A table has only one {word}.")
    key_names = [name for key in keys for name in (key[0] if key.kind == "key_column" else key).names]
    refuse_repeats(key_names, "key column")
    for name in key_names:
        if pa.types.is_nested(column(name).type):
            raise name.error(f"{type_name(column(name).type)} cannot be a key.")
    since = column(versions[0][0]) if versions else None
    if since is not None and since.type != TIMESTAMP:
        raise versions[0][0].error(
            f"VALID FROM needs a TIMESTAMP, but {since.name} is {type_name(since.type)}."
        )
    return Source(
        name=node[0].text,
        columns=columns,
        time_column=None if since is None else since.name,
        is_table=True,
        # The versions of a row differ in their time anyway, and must replace each other.
        key=tuple(column(name).name for name in key_names if column(name) is not since),
        place=node[0].place,
    )


def _need(node: Node) -> InputNeed:
    table = _declared_table(node)
    return InputNeed(table.name, table.columns, table.time_column, is_table=True, place=table.place)


def _derived_table(binder: Binder, node: Node) -> _Table:
    name = node.child("table_name")
    if not binder.is_table(name):
        raise name.error(f"CREATE TABLE ... AS reads a table from a file, and {name[0].text} is not one.")
    source: Source = binder.lookup(name)
    scope = binder.scope(of_source(source).qualified(name[0].text))
    keys = {scope.key(key): key for key in node.inside("group_by")}
    columns, groups, names = [], [], []
    for item in node.inside("select_items"):
        value = item[0] if item.kind == "select_item" else item
        if value.kind == "function" and is_aggregate(value[0].text.casefold()):
            names.append(item[1] if len(item.children) > 1 else value[0])
            columns.append(Named(new_name(names[-1]), scope.aggregate_call(value)))
        elif value.kind in ("column", "dot") and (key := scope.bind(value)) in keys:
            names.append(item[1] if len(item.children) > 1 else value[-1])
            columns.append(Named(new_name(names[-1]), aggregate("first", [key])))
            groups.append(Named(names[-1].text, key))
        else:
            raise item.error("A column of this table must be a column of GROUP BY, or an aggregate.")
    refuse_repeats(names, "column")
    for key, written in keys.items():
        if all(group.expr != key for group in groups):
            raise written.error(f"Select {written.label} too, since a join finds a group by it.")
    where = next((scope.condition(test) for test in node.inside("where")), None)
    return _Table(node[0].text, source, tuple(columns), where, tuple(groups))


def _table_of(binder: Binder, right: Node | None) -> _Table | None:
    found = right and binder.lookup(right[0])
    if isinstance(found, Source) and found.is_table:
        return _Table(found.name, found, tuple(Named(a.name, a.expr) for a in of_source(found).attributes))
    return found if isinstance(found, _Table) else None


def table_join(binder: Binder, events: Relation, node: Node) -> Relation | None:
    """None if what is joined is no table."""
    table = _table_of(binder, node.find("stream"))
    if table is None:
        return None
    outer = _is_outer(node, table)
    if table.source.time_column is not None:
        binder.require_time(events, node)
    # The table's columns get names that the events do not have.
    taken = set(events.stage.schema.names)
    offered = {_claim(f"{table.name}.{column.name}", taken): column for column in table.columns}
    own = [Attribute(column.name, Column(column.expr.type, name)) for name, column in offered.items()]
    right = binder.aliased(
        Relation(table.source, tuple(own)).qualified(node.child("stream")[0][0].text), node.child("stream")
    )
    attributes, terms = _condition(binder, events, right, node)
    pairs, rest = _equalities(terms, offered, table)
    scope = binder.scope(events)
    where = scope.call("and", *rest) if rest else None
    if table.groups:
        _check_groups(node, table, [row for _, row in pairs], outer and where is not None)

    stage = _lookup(scope, table, offered, pairs, None if table.groups else where)
    joined = replace(events, stage=replace(stage, outer=outer, place=node.place), attributes=attributes)
    if table.groups and where is not None:
        joined = joined.extended(where=where, label=node.child("join_on")[0].label)
    return joined if outer else _merge_equals(joined, terms, offered)


def _claim(name: str, taken: set[str]) -> str:
    name = unused(name, taken)
    taken.add(name)
    return name


def _is_outer(node: Node, table: _Table) -> bool:
    if within := node.find("within"):
        raise within.error(f"{table.name} is a table, and is looked up as of each event's time. Drop WITHIN.")
    written = node.find("join_kind")
    if written and written[0].text.upper() in ("RIGHT", "FULL"):
        raise written.error(
            "A row of a table is no event, so it cannot come out alone. Use JOIN or LEFT JOIN."
        )
    return join_kind(node) == "LEFT"


def join_kind(node: Node) -> str:
    written = node.find("join_kind")
    kind = written[0].text.upper() if written else "INNER"
    if len(node.all("join_on", "join_using")) != (kind != "CROSS"):
        raise node.error("A JOIN takes one ON or USING, and a CROSS JOIN takes none.")
    return kind


def _condition(
    binder: Binder, events: Relation, table: Relation, node: Node
) -> tuple[tuple[Attribute, ...], list[Expr]]:
    """The attributes of the join, and the terms of its condition."""
    attributes = (*events.attributes, *table.attributes)
    scope = binder.scope(replace(events, attributes=attributes))
    if on := node.find("join_on"):
        return attributes, conjuncts(scope.condition(on[0]))
    terms, shared, replaced = [], [], []
    for name in (name for names in node.inside("join_using") for name in names):
        sides = [binder.scope(side).attribute(name) for side in (events, table)]
        with name.blamed():
            terms.append(scope.call("=", *(side.expr for side in sides)))
        shared.append(replace(sides[0], qualifier=None))
        replaced += sides
    others = (replace(a, starred=False) if a in replaced else a for a in attributes)
    return (*shared, *others), terms


def _equalities(
    terms: Sequence[Expr], offered: dict[str, Named], table: _Table
) -> tuple[list[tuple[Expr, Expr]], list[Expr]]:
    """Pairs of what the event and the source's row must have in common, and the other terms."""
    groups = {group.name: group.expr for group in table.groups}
    indexed = {
        name: groups.get(c.name, c.expr) for name, c in offered.items() if c.name in groups or not groups
    }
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


def _check_groups(node: Node, table: _Table, given: Sequence[Expr], leftover: bool) -> None:
    plain = [row.args[0] if isinstance(row, Call) and row.function == "cast" else row for row in given]
    for group in table.groups:
        if group.expr not in plain:
            raise node.error(f"A join with {table.name} must say what its {group.name} equals.")
    if leftover:
        raise node.error(
            f"A LEFT JOIN with {table.name} can only give its keys. Put other conditions in WHERE."
        )


def _lookup(
    scope: Scope,
    table: _Table,
    offered: dict[str, Named],
    pairs: Sequence[tuple[Expr, Expr]],
    where: Expr | None,
) -> Lookup:
    events, source = scope.relation, table.source
    taken = {*events.stage.schema.names, *offered}

    def keyed(expr: Expr) -> Expr:
        return scope.cast(expr, TEXT) if expr.type == NULL else expr

    on = {_claim("$on", taken): (keyed(event), keyed(row)) for event, row in pairs}
    rows = {name: row for name, (_, row) in on.items()}
    key = []
    # Without a key, each row stands for itself.
    for expr in map(of_source(source).column, source.key) if source.key else [Column(BIGINT, SEQ)]:
        key.append(next((name for name in on if rows[name] == expr), None) or _claim("$key", taken))
        rows[key[-1]] = expr

    aggregates: tuple[Named, ...] = ()
    found = {name: column.expr for name, column in offered.items()}
    if table.groups:
        stored = {column.name: _claim(f"{table.name}.{column.name}", taken) for column in source.columns}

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


def _merge_equals(joined: Relation, terms: Sequence[Expr], offered: dict[str, Named]) -> Relation:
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


EXTENSION = Extension(
    statements={"declared_table": lambda _, node: _declared_table(node), "derived_table": _derived_table},
    inputs={"declared_table": _need},
)
