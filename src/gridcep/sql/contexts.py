"""CREATE CONTEXT, and DURING."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.compute.functions import common_type
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.time import UNITS, Period
from gridcep.model.types import BIGINT, BOOLEAN, NULL, TEXT, TIMESTAMP, type_name
from gridcep.plan.basic import Select
from gridcep.plan.context import CLOSES, END, NUMBER, START, Context, ContextAggregate
from gridcep.plan.lookup import Lookup
from gridcep.plan.stage import Stage
from gridcep.plan.window import WINDOW_END, WINDOW_START, Hopping, Window
from gridcep.sql import event_model
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.literals import duration, period
from gridcep.sql.names import unused
from gridcep.sql.relation import Attribute, Enclosure, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node

_ONE = {unit: UNITS[unit] for unit in ("day", "week", "month", "quarter", "year", "second", "minute", "hour")}
_BOUNDS = {"context_start": Column(TIMESTAMP, START), "context_end": Column(TIMESTAMP, END)}


@dataclass(frozen=True)
class _Definition:
    name: str
    # As written, since each stream reads them from its own columns.
    keys: Sequence[Node]
    every: Period | None = None
    # For a context that events open: its stage, the types of its keys, and the opening event's columns.
    stage: Context | None = None
    key_types: Sequence[pa.DataType] = ()
    opener: Sequence[Attribute] = ()


@dataclass(frozen=True)
class Scoped:
    """The events of a stream that lie in an instance of a context."""

    relation: Relation
    # Columns of the relation's stage that together identify the instance.
    keys: tuple[str, ...]
    # A TIMESTAMP column: when the instance is due to end. NULL if only a closing event can tell.
    end: str | None = None
    # If events can close instances: a row with `keys` at the moment that one closes.
    closings: Stage | None = None


def _declared_context(binder: Binder, node: Node) -> _Definition:
    definition = _Definition(node[0].text, node.inside("partition_by"))
    if every := node.find("context_every"):
        return replace(definition, every=_period(every[0]))
    if node.find("context_opener"):
        return _opened(binder, node, definition)
    if not definition.keys:
        raise node[0].error("A context needs PARTITION BY, EVERY or OPENED BY.")
    return definition


def _period(node: Node) -> Period:
    if node.children:
        return period(node)
    if node.text.casefold() not in _ONE:
        raise node.error(f"Write EVERY and a duration, or one of: {', '.join(_ONE).upper()}.")
    return _ONE[node.text.casefold()]


def _opened(binder: Binder, node: Node, definition: _Definition) -> _Definition:
    for kind, word in (("closer", "UNTIL"), ("for", "FOR"), ("overlapping", "OVERLAPPING")):
        if len(found := node.all(f"context_{kind}")) > 1:
            raise found[1].error(f"A context takes {word} only once.")
    clauses = node.all("context_opener", "context_closer")
    scopes = [binder.scope(binder.relation(clause[0])) for clause in clauses]
    for scope, clause in zip(scopes, clauses, strict=True):
        binder.require_time(scope.relation, clause[0])
    keys = [_keys(scope, definition, clause[0]) for scope, clause in zip(scopes, clauses, strict=True)]
    types = [
        _key_type([each.type for each in sides], written, clauses[-1][0])
        for written, *sides in zip(definition.keys, *keys, strict=True)
    ]
    names: list[str] = []
    for written in definition.keys:
        names.append(unused(written.label, names))
    opener = {f"$opener{at}": attribute for at, attribute in enumerate(scopes[0].relation.visible)}

    inputs = []
    for scope, clause, own in zip(scopes, clauses, keys, strict=True):
        closes, where = clause.kind == "context_closer", clause.find("where")
        columns = [Named(n, scope.cast(key, _stored(t))) for n, key, t in zip(names, own, types, strict=True)]
        columns += [] if closes else [Named(name, attribute.expr) for name, attribute in opener.items()]
        inputs.append(
            Select(
                inputs=(scope.relation.stage,),
                columns=(*columns, Named(CLOSES, Literal(BOOLEAN, closes))),
                where=scope.condition(where[0]) if where else None,
                label=where[0].label if where else "",
            )
        )
    order = [binder.rank(clause[0]) for clause in clauses]
    limit = node.find("context_for")
    stage = Context(
        inputs=tuple(inputs if order[0] < order[-1] else reversed(inputs)),
        keys=tuple(names),
        carried=tuple(opener),
        duration=duration(limit[0]) if limit else None,
        overlapping=node.find("context_overlapping") is not None,
        one_stream=len(order) > 1 and order[0] == order[1],
        name=definition.name,
        place=node[0].place,
    )
    offered = [Attribute(a.name, Column(a.expr.type, name), starred=False) for name, a in opener.items()]
    return replace(definition, stage=stage, key_types=types, opener=offered)


def _keys(scope: Scope, definition: _Definition, use: Node) -> list[Expr]:
    try:
        keys = [scope.bind(key) for key in definition.keys]
        return [
            key if key.type == NULL else scope.key(n, key)
            for n, key in zip(definition.keys, keys, strict=True)
        ]
    except ProgramError as error:
        written = ", ".join(key.label for key in definition.keys)
        # The same error, so that a NoSuchColumn stays one.
        error.message = f"{definition.name} is partitioned by {written}. {error.message}"
        error.place = use.place
        raise


def _key_type(types: Sequence[pa.DataType], written: Node, use: Node) -> pa.DataType:
    try:
        return common_type(types)
    except ProgramError:
        there, here = type_name(types[0]), type_name(types[-1])
        raise use.error(
            f"The key {written.label} is {there} in the events that open the context, but {here} here."
        ) from None


def _stored(key_type: pa.DataType) -> pa.DataType:
    """A column of an empty file has no type of its own."""
    return TEXT if key_type == NULL else key_type


def during(binder: Binder, events: Relation, name: Node, alias: str | None = None) -> Scoped:
    """`name` is a `declared_name`. The relation gains the context's columns, under `alias` or its name."""
    definition = binder.lookup(name)
    if not isinstance(definition, _Definition):
        raise name.error(f"DURING needs a context, and {name[0].text} is not one. See CREATE CONTEXT.")
    if events.enclosure is not None:
        raise name.error("These events are in a context already. Put the first DURING in a subquery.")
    if definition.every or definition.stage:
        binder.require_time(events, name)
    scope = binder.scope(events)
    keys = _keys(scope, definition, name)
    scoped = (
        _in_instances(scope, definition, keys, name)
        if definition.stage
        else _in_periods(scope, definition, keys)
    )
    bounds = [Attribute(n, expr, starred=False) for n, expr in _BOUNDS.items()] if scoped.end else []
    offered = [replace(a, qualifier=alias or name[0].text) for a in (*bounds, *definition.opener)]
    relation = _offering(scoped.relation, offered)
    return replace(scoped, relation=_with_facts(relation, _mentioned(binder, events, offered)))


def _mentioned(binder: Binder, events: Relation, offered: Sequence[Attribute]) -> set[str]:
    """The columns of those `offered` that the statement may read."""
    nodes = binder.statement.nodes
    bare = {node[0].text.casefold() for node in nodes.get("column", ())}
    bare -= {attribute.name.casefold() for attribute in events.visible}
    names = bare | {node[1].text.casefold() for node in nodes.get("dot", ())}
    return {column for a in offered if a.name.casefold() in names for column in a.expr.columns()}


def _with_facts(events: Relation, columns: set[str]) -> Relation:
    """These columns are the same throughout an instance. As further keys they outlast a group or a match."""
    assert events.enclosure
    facts = [name for name in sorted(columns) if not pa.types.is_nested(events.column(name).type)]
    keys = tuple(dict.fromkeys([*events.enclosure.keys, *facts]))
    return replace(events, enclosure=replace(events.enclosure, keys=keys))


def _offering(events: Relation, offered: Sequence[Attribute]) -> Relation:
    """The event's columns win a bare name that the context has too, and its keys outlast a row pattern."""
    assert events.enclosure
    names = {attribute.name.casefold() for attribute in offered}
    keys = set(map(events.column, events.enclosure.keys))
    own = (a for a in events.visible if a.starred and (a.name.casefold() in names or a.expr in keys))
    preferred = [replace(attribute, qualifier=None, starred=False) for attribute in own]
    return replace(events, attributes=(*events.attributes, *preferred, *offered))


def _in_periods(scope: Scope, definition: _Definition, keys: Sequence[Expr]) -> Scoped:
    """A context by key alone, or by the calendar: neither needs state."""
    events, names = scope.relation.computed([scope.cast(key, _stored(key.type)) for key in keys])
    names, every = tuple(dict.fromkeys(names)), definition.every
    if every is None:
        return Scoped(replace(events, enclosure=Enclosure(names)), names)
    size = [Literal(BIGINT, part) for part in (every.micros, every.days, every.months)]
    bounds = ((START, "period_start"), (END, "period_end"))
    events = events.extended([Named(n, scope.call(f, event_model.event_time(), *size)) for n, f in bounds])

    def aggregate(source: Stage, by: tuple[str, ...], aggregates: tuple[Named, ...]) -> Stage:
        return _windowed(source, by, aggregates, every, scope.environment.timezone)

    enclosure = Enclosure((*names, START), (), every.longest, aggregate)
    return Scoped(replace(events, enclosure=enclosure), enclosure.keys, END)


def _windowed(
    source: Stage, by: tuple[str, ...], aggregates: tuple[Named, ...], every: Period, timezone: str
) -> Stage:
    """Calendar instances are tumbling windows, whose bounds need not be worked out for each event."""
    keys = tuple(key for key in by if key not in (START, END))
    shape = Hopping(every, every)
    window = Relation(
        Window(inputs=(source,), shape=shape, keys=keys, aggregates=aggregates, timezone=timezone), ()
    )
    return window.extended(
        [Named(START, window.column(WINDOW_START)), Named(END, window.column(WINDOW_END))]
    ).stage


def _in_instances(scope: Scope, definition: _Definition, keys: Sequence[Expr], use: Node) -> Scoped:
    context = definition.stage
    assert context is not None
    sides = zip(definition.key_types, keys, definition.keys, strict=True)
    types = [_stored(_key_type([there, key.type], written, use)) for there, key, written in sides]
    events, names = scope.relation.computed(
        [scope.cast(key, to) for key, to in zip(keys, types, strict=True)]
    )
    instances = Relation(context, ())
    own = {
        name: scope.cast(instances.column(key), to)
        for name, key, to in zip(names, context.keys, types, strict=True)
    }
    identity = (*(Named(*column) for column in own.items()), *instances.passed((START, NUMBER)))
    instance = tuple(column.name for column in identity)
    lookup = Lookup(
        inputs=(
            Select(
                inputs=(context,), columns=(*identity, *instances.passed((END, CLOSES, *context.carried)))
            ),
            events.stage,
        ),
        key=instance,
        on=tuple(own),
        kept=events.columns_but(),
        found=(START, NUMBER, END, *context.carried),
        withdraws=CLOSES,
        name=definition.name,
        place=use.place,
    )
    closings = Select(
        inputs=(context,), columns=identity, where=instances.column(CLOSES), label="instances that close"
    )

    def aggregate(source: Stage, by: tuple[str, ...], aggregates: tuple[Named, ...]) -> Stage:
        return ContextAggregate(
            inputs=(closings, source),
            instance=instance,
            keys=tuple(key for key in by if key not in (*instance, END)),
            aggregates=aggregates,
            name=definition.name,
            place=use.place,
        )

    relation = replace(
        events, stage=lookup, enclosure=Enclosure(instance, (END,), context.duration, aggregate)
    )
    return Scoped(relation, instance, END, closings if len(context.inputs) > 1 else None)


def _during(binder: Binder, events: Relation, node: Node) -> Relation:
    alias = node.find("alias")
    if names := alias and alias.find("column_names"):
        raise names.error("The columns of a context keep their names. Rename them in SELECT.")
    return during(binder, events, node[0], alias[0].text if alias else None).relation


EXTENSION = Extension(
    statements={"declared_context": _declared_context},
    suffixes={"during_context": _during},
    timed=frozenset({"declared_context", "during_context"}),
)
