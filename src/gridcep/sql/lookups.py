"""CREATE TABLE."""

from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from gridcep.compute.aggregates import aggregate, is_aggregate
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Expr, Named
from gridcep.model.types import TIMESTAMP, type_name
from gridcep.plan.basic import Source
from gridcep.sql.binder import Binder, DerivedTable, Extension, of_source, renamed
from gridcep.sql.literals import data_type
from gridcep.sql.names import nearest, new_name, positions, refuse_repeats
from gridcep.sql.script import InputNeed
from gridcep.sql.syntax import Node


@dataclass(frozen=True)
class Table:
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


def _derived_table(binder: Binder, node: Node) -> DerivedTable:
    for name in binder.statement.references:
        if not (binder.is_table(name) or isinstance(binder.lookup(name), DerivedTable)):
            raise name.error(f"CREATE TABLE ... AS reads tables, and {name[0].text} is not one.")
    query = node.child("query")
    rows, select = renamed(binder.relation(query), node), query[0]
    kinds = {part.kind for part in select} - {"where"}
    if len(node.children) == 2 and len(query.children) == 1 and kinds == {"select_items", "from", "group_by"}:
        source, *rest = select.child("from")
        if not rest and source.kind == "stream" and len(source.children) == 1 and binder.is_table(source[0]):
            with suppress(ProgramError):
                return DerivedTable(rows, _grouped(binder, node[0].text, select, source[0]))
    return DerivedTable(rows)


def _grouped(binder: Binder, label: str, node: Node, name: Node) -> Table:
    """For a SELECT of nothing but its keys and aggregates. It follows the versions of its source."""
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
    return Table(label, source, tuple(columns), where, tuple(groups))


def table_of(binder: Binder, right: Node | None) -> Table | None:
    found = right and binder.lookup(right[0])
    if isinstance(found, Source) and found.is_table:
        return Table(found.name, found, tuple(Named(a.name, a.expr) for a in of_source(found).attributes))
    return found.by_group if isinstance(found, DerivedTable) else None


EXTENSION = Extension(
    statements={"declared_table": lambda _, node: _declared_table(node), "derived_table": _derived_table},
    inputs={"declared_table": _need},
)
