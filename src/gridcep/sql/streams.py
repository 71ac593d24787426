"""CREATE STREAM, for inputs and for queries."""

from dataclasses import replace

import pyarrow as pa

from gridcep.model.events import DEFAULT_PRIORITY, LEAST_URGENT, MOST_URGENT
from gridcep.model.expr import Literal
from gridcep.model.types import BIGINT, NULL, TIMESTAMP, is_number, type_name
from gridcep.plan.basic import Source
from gridcep.sql import literals
from gridcep.sql.binder import Binder, Extension, of_source
from gridcep.sql.names import nearest, positions
from gridcep.sql.relation import Relation
from gridcep.sql.script import InputNeed
from gridcep.sql.syntax import Node


def _need(node: Node) -> InputNeed:
    kinds = [option.kind for option in node]
    for at, option in enumerate(node):
        if option.kind in kinds[:at]:
            raise option.error(f"{option.label.split()[0].upper()} is given twice.")
    columns = literals.fields(node[1])
    time = _time_column(node, columns)
    is_real = time is not None and time.type == TIMESTAMP
    return InputNeed(
        node[0].text, columns, time and time.name, time is not None, is_real, place=node[0].place
    )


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
    columns = need.columns or ()
    producer, identity = (_column(node, option, columns) for option in ("producer_option", "id_option"))
    source = Source(
        name=need.name,
        columns=columns,
        time_column=need.time_column,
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
