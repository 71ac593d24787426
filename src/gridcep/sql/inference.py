"""What a program says about the inputs that it does not declare, and about their time above all."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import pyarrow as pa

from gridcep.compute.aggregates import depends_on_order
from gridcep.model.errors import Document
from gridcep.model.types import BIGINT, DATE, DOUBLE, TEXT, TIMESTAMP
from gridcep.sql.names import positions
from gridcep.sql.script import InputNeed, Statement, read_by
from gridcep.sql.syntax import Node, selects_of

_NEED_TIME = {"detection_time", "match_rowtime"}
# These, and joins, use the events' time where there is one to be had.
_SHOW_TIME = {"evidence", "reception_time", "production_time", "notification_time"}
# The usual names of a time that is a number or text. "time" is not among them, as it may be a time of day.
_TIME_NAME = re.compile(r"(?i)_?(ts|timestamp|datetime|epoch|event_?time)")


def undeclared_inputs(
    statements: Sequence[Statement], ordered: Sequence[Statement], timed: Collection[str]
) -> list[InputNeed]:
    """`timed` holds the kinds of node that need real time."""
    declared = {statement.key: statement for statement in statements}
    needs: dict[str, InputNeed] = {}
    for statement in statements:
        for reference in statement.references:
            key = reference[0].text.casefold()
            if key not in declared and key not in needs:
                needs[key] = InputNeed(reference[0].text, place=reference.place)
            if key in needs and (reference.kind == "table_name" or statement.node.kind == "derived_table"):
                needs[key] = replace(needs[key], is_table=True)
    if not needs:
        return []
    # The column of a window or a time limit is surely a time. Another order may be a mere counter's.
    for surely_time, statement in product((True, False), statements):
        for source, column in _orderings(statement, surely_time):
            for key, name in _origins(source, column, statement, declared):
                if key in needs and needs[key].time_column is None:
                    needs[key] = replace(needs[key], time_column=name.text, needs_time=True)
    for statement in statements:
        for source, column in _window_orders(statement):
            for key, name in _origins(source, column, statement, declared):
                if key in needs:
                    needs[key] = replace(needs[key], ordered_by=(*needs[key].ordered_by, name.text))
    real = read_by(ordered, timed, _NEED_TIME)
    for key in (real | read_by(ordered, ("join",), _SHOW_TIME)) & needs.keys():
        if not needs[key].is_table:
            needs[key] = replace(needs[key], needs_time=True, real_time=key in real)
    for key in _aggregated_in_order(statements, declared) & needs.keys():
        needs[key] = replace(needs[key], wants_order=True)
    return list(needs.values())


def time_column(need: InputNeed, schema: pa.Schema) -> str | None:
    """A named column that cannot be the time leaves none: its query sorts by it instead."""
    if need.time_column is not None:
        if found := _named(need.time_column, schema, (TIMESTAMP,) if need.real_time else (TIMESTAMP, BIGINT)):
            return found
    elif found := next(filter(None, (_named(name, schema, (TIMESTAMP,)) for name in need.ordered_by)), None):
        return found
    if need.real_time or (need.needs_time and need.time_column is None):
        return next((column.name for column in schema if column.type == TIMESTAMP), None)
    return None


def _named(name: str, schema: pa.Schema, usable: Collection[pa.DataType]) -> str | None:
    found = positions(Node("NAME", Document("", ""), 0, 0, name), schema.names)
    return str(schema.names[found[0]]) if len(found) == 1 and schema.field(found[0]).type in usable else None


def order_column(schema: pa.Schema) -> str | None:
    """What is likeliest to be the time of an input for which no query names one."""
    plain = [column for column in schema if column.type in (BIGINT, DOUBLE, TEXT)]
    candidates = [
        *(column for column in schema if column.type == TIMESTAMP),
        *(column for column in plain if _TIME_NAME.fullmatch(column.name)),
        *(column for column in schema if column.type == DATE),
        *(column for name in ("date", "time") for column in plain if column.name.casefold() == name),
    ]
    return str(candidates[0].name) if candidates else None


def _aggregated_in_order(statements: Sequence[Statement], declared: Mapping[str, Statement]) -> set[str]:
    """The streams whose own order reaches an aggregate such as last()."""
    pending = [
        (source, statement)
        for statement in statements
        if any(map(depends_on_order, statement.functions))
        for query in statement.nodes.get("query", ())
        for select in selects_of(query)
        if any(map(_aggregates_in_order, [select, *query.all("order_by")]))
        for source in select.all("from")
    ]
    keys: set[str] = set()
    seen = set()
    while pending:
        node, statement = pending.pop()
        # These two have an order of their own.
        if node in seen or node.find("match_recognize") or (node.kind == "query" and node.find("order_by")):
            continue
        seen.add(node)
        if node in statement.local:
            pending.append((statement.local[node], statement))
        elif node.kind != "stream_name":
            pending += [(child, statement) for child in node if child.kind != "with"]
        elif (key := node[0].text.casefold()) in declared:
            pending.append((declared[key].node, declared[key]))
        else:
            keys.add(key)
    return keys


def _aggregates_in_order(node: Node) -> bool:
    if node.kind == "function" and depends_on_order(node[0].text):
        return True
    if node.kind == "over":
        return any(map(_aggregates_in_order, [*node[0], *node.children[1:]]))
    return any(_aggregates_in_order(child) for child in node if child.kind != "from")


def _orderings(statement: Statement, surely_time: bool) -> Iterator[tuple[Node, Node]]:
    """What is read in order of a column, and that column's name."""
    for call in statement.nodes.get("window_call", ()) if surely_time else ():
        for argument in call.all("window_argument"):
            if descriptor := argument.find("descriptor"):
                yield call[1].child("stream_name", "query"), descriptor[0]
    for clause in statement.nodes.get("from", ()):
        recognize = clause.find("match_recognize")
        if recognize is None or bool(recognize.find("within")) != surely_time:
            continue
        for key in recognize.inside("order_by")[:1]:
            if len(key.children) == 1 and (name := _column_name(key[0])):
                yield clause[0], name


def _window_orders(statement: Statement) -> Iterator[tuple[Node, Node]]:
    """What OVER, FILL or GROUP BY TUMBLE reads in order of a column, and that column's name."""
    for select in statement.nodes.get("select", ()):
        for key in (key for key in select.inside("group_by") if key.kind == "function"):
            is_window = key[0].text.casefold() in ("tumble", "hop", "session") or select.find("fill")
            yield from (
                (select.child("from")[0], name)
                for name in map(_column_name, key)
                if name and is_window and select.find("from")
            )
        if select.find("fill") and (source := select.find("from")):
            items = (
                part
                for item in select.child("select_items")
                for part in item.children[:1]
                if part.kind == "function"
            )
            cuts = (
                part for part in items if part[0].text.casefold() in ("time_bucket", "date_bin", "date_trunc")
            )
            yield from ((source[0], name) for cut in cuts for name in map(_column_name, cut) if name)
        specs = (
            p for clause in select if clause.kind != "from" for p in clause.walk() if p.kind == "window_spec"
        )
        for key in (
            key
            for spec in (specs if "window_spec" in statement.nodes else ())
            for key in spec.inside("order_by")[:1]
        ):
            if len(key.children) == 1 and (name := _column_name(key[0])) and (source := select.find("from")):
                yield source[0], name


def _column_name(expr: Node) -> Node | None:
    is_column = expr.kind == "column" or (expr.kind == "dot" and expr[0].kind == "column")
    return expr[-1] if is_column else None


def _origins(
    start: Node, column: Node, owner: Statement, declared: dict[str, Statement]
) -> Iterator[tuple[str, Node]]:
    """The inputs from which a column comes unchanged, with its name in each."""
    pending, seen = [(start, column, owner)], set()
    while pending:
        node, name, statement = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in statement.local:
            pending.append((statement.local[node], name, statement))
        elif node.kind == "stream_name":
            key = node[0].text.casefold()
            if key in declared:
                pending.append((declared[key].node, name, declared[key]))
            else:
                yield key, name
        elif node.kind == "select":
            source = node.find("from")
            inner = _before_select(node, name) if source and not node.find("group_by") else None
            if source and inner and (inner := _before_pattern(source, inner)):
                pending.append((source[0], inner, statement))
        else:
            pending += [
                (child, name, statement) for child in node.all("stream_name", "query", "select", "union")
            ]


def _before_pattern(source: Node, name: Node) -> Node | None:
    """A measure such as `LAST(A.ts) AS ended` comes unchanged from `ts`."""
    recognize = source.find("match_recognize")
    for expr, alias in recognize.inside("measures") if recognize else ():
        if alias.text.casefold() == name.text.casefold():
            navigates = expr.kind == "function" and expr[0].text.casefold() in ("first", "last")
            return _column_name(expr[1] if navigates and len(expr.children) > 1 else expr)
    return name


def _before_select(select: Node, name: Node) -> Node | None:
    items = select.child("select_items")
    for item in items.all("select_item"):
        output = item[1] if len(item.children) > 1 else _column_name(item[0])
        if output and output.text.casefold() == name.text.casefold():
            return _column_name(item[0])
    return name if items.find("star", "changed_star") else None
