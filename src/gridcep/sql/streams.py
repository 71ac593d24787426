"""CREATE STREAM, for inputs and for queries."""

from dataclasses import replace

import pyarrow as pa

from gridcep.model.events import DEFAULT_PRIORITY, LEAST_URGENT, MOST_URGENT, RECEIVED
from gridcep.model.expr import Literal, Named
from gridcep.model.types import BIGINT, NULL, TIMESTAMP, is_number, type_name
from gridcep.plan.basic import Source
from gridcep.sql import literals
from gridcep.sql.binder import Binder, Extension, of_source
from gridcep.sql.event_model import as_read
from gridcep.sql.names import nearest, new_name, positions, refuse_repeats
from gridcep.sql.relation import Relation
from gridcep.sql.script import InputNeed
from gridcep.sql.syntax import Node


def _need(node: Node) -> InputNeed:
    kinds = [option.kind for option in node]
    for at, option in enumerate(node):
        if option.kind in kinds[:at]:
            raise option.error(f"{option.label.split()[0].upper()} is given twice.")
    columns = _stored_columns(node)
    # The types of computed columns are known only once they are bound.
    time = None if node[1].find("computed_column") else _time_column(node, columns)
    is_real = time is not None and time.type == TIMESTAMP
    return InputNeed(
        node[0].text, columns, time and time.name, time is not None, is_real, place=node[0].place
    )


def _stored_columns(node: Node) -> tuple[pa.Field, ...]:
    refuse_repeats([column[0] for column in node[1]], "column")
    stored = [column for column in node[1] if column.kind == "column_definition"]
    return tuple(pa.field(new_name(column[0]), literals.data_type(column[1])) for column in stored)


def _computed_columns(binder: Binder, node: Node, stored: tuple[pa.Field, ...]) -> tuple[Named, ...]:
    given = Source(name=node[0].text, columns=(*stored, pa.field(RECEIVED, TIMESTAMP)))
    events = as_read(of_source(given), given.name, ["reception_time"], evidence=False)
    scope, computed = binder.scope(events.qualified(given.name)), []
    for name, definition in (column for column in node[1] if column.kind == "computed_column"):
        expr = scope.bind(definition)
        if not expr.columns() <= {column.name for column in given.columns}:
            raise definition.error(
                "A computed column can read only the stream's own columns and reception_time()."
            )
        if expr.type == NULL:
            raise definition.error("This is always NULL, so it has no type. CAST it.")
        computed.append(Named(new_name(name), expr))
    return tuple(computed)


def _time_column(node: Node, columns: tuple[pa.Field, ...]) -> pa.Field | None:
    column = _column(node, "time_option", columns)
    if column is None:
        times = [column for column in columns if column.type == TIMESTAMP]
        if len(times) > 1:
            raise node[0].error(
                f"Say which column is the events' time: add TIME {times[0].name} after the columns."
            )
        return times[0] if times else None
    if column.type not in (TIMESTAMP, BIGINT):
        raise node.child("time_option")[0].error(
            f'"{column.name}" is {type_name(column.type)}. '
            "The time is a TIMESTAMP, or a BIGINT that only gives an order."
        )
    return column


def _column(node: Node, option: str, columns: tuple[pa.Field, ...]) -> pa.Field | None:
    names = [column.name for column in columns]
    for name in node.inside(option):
        if not (found := positions(name, names)):
            raise name.error(f'{node[0].text} has no column "{name.text}".{nearest(name, names)}')
        if pa.types.is_nested(columns[found[0]].type):
            raise name.error(
                f'"{name.text}" is {type_name(columns[found[0]].type)}, and this needs a plain value.'
            )
        return columns[found[0]]
    return None


def _wait(node: Node, option: str, words: str) -> int:
    wait = sum(literals.duration(length, positive=False) for length in node.inside(option))
    if wait < 0:
        raise node.child(option).error(f"{words} cannot be negative.")
    return wait


def _declared_stream(binder: Binder, node: Node) -> Source:
    need = _need(node)
    derived = _computed_columns(binder, node, need.columns or ())
    stored, computed = iter(need.columns or ()), iter(derived)
    columns = tuple(
        next(computed).field if each.kind == "computed_column" else next(stored) for each in node[1]
    )
    time = _time_column(node, columns)
    producer, identity = (_column(node, option, columns) for option in ("producer_option", "id_option"))
    source = Source(
        name=need.name,
        columns=columns,
        derived=derived,
        time_column=time and time.name,
        lateness=_wait(node, "lateness_option", "LATENESS"),
        delivered=_wait(node, "delivered_option", "DELIVERED WITHIN"),
        producer_column=producer and producer.name,
        id_column=identity and identity.name,
        place=need.place,
    )
    option = node.find("priority_option")
    return _with_priority(binder, source, option[0]) if option else source


def _with_priority(binder: Binder, source: Source, node: Node) -> Source:
    scope = binder.scope(of_source(source).qualified(source.name))
    level = scope.bind(node)
    if isinstance(level, Literal):
        if level.type != BIGINT or level.value not in range(MOST_URGENT, LEAST_URGENT + 1):
            raise node.error(
                f"A priority is a whole number from {MOST_URGENT}, the most urgent, to {LEAST_URGENT}."
            )
        return replace(source, priority=level.value)
    if not (is_number(level.type) or level.type == NULL):
        raise node.error(f"A priority is a number, but this is {type_name(level.type)}.")
    if not level.columns() <= {column.name for column in source.columns}:
        raise node.error("A priority can read only the stream's own columns.")
    level = scope.call("coalesce", scope.cast(level, BIGINT), Literal(BIGINT, DEFAULT_PRIORITY))
    level = scope.call("greatest", level, Literal(BIGINT, MOST_URGENT))
    return replace(source, priority_expr=scope.call("least", level, Literal(BIGINT, LEAST_URGENT)))


def _derived_stream(binder: Binder, node: Node) -> Relation:
    return binder.relation(node.child("query"))


EXTENSION = Extension(
    statements={
        "declared_stream": _declared_stream,
        "derived_stream": _derived_stream,
        "bare_query": _derived_stream,
        "macro": lambda binder, node: None,
    },
    inputs={"declared_stream": _need},
)
