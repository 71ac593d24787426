"""What every event has beside its own attributes, and the hidden columns that carry it.

Nothing here reaches a plan unless a query asks for it.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from gridcep.compute.functions import call, cast
from gridcep.model.events import CLOCK, EVIDENCE, PRIORITY, PRODUCER, RECEIVED
from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.types import BIGINT, TEXT, TIMESTAMP
from gridcep.plan.basic import Source
from gridcep.plan.stage import Stage
from gridcep.sql.names import nearest
from gridcep.sql.relation import CAUSES, EVENT_TIME, Attribute, Relation
from gridcep.sql.resolver import Resolver
from gridcep.sql.syntax import Node

# Each reads the hidden attribute named "$" and its name.
FUNCTIONS = (
    "event_type",
    "producer",
    "detection_time",
    "production_time",
    "notification_time",
    "reception_time",
    "priority",
    "evidence",
)
# The causes of a cause are left out beyond this many characters, or they would double with each stratum.
_MOST_CAUSES = 32_000
_CLOCK = Column(TIMESTAMP, CLOCK)


def event_time() -> Expr:
    return EVENT_TIME


def priority_of(relation: Relation) -> Expr:
    return relation.column(PRIORITY) if relation.has(PRIORITY) else Literal(BIGINT, relation.priority)


def evidence_of(relation: Relation) -> Expr:
    causes = call("coalesce", [relation.column(CAUSES), _text("")]) if relation.has(CAUSES) else _text("")
    return _joined(_text("["), causes, _text("]"))


def priority_or(level: Expr, default: int) -> Expr:
    return call("coalesce", [level, Literal(BIGINT, default)])


def all_causes(causes: Sequence[Expr]) -> Expr:
    if len(causes) == 1:
        return causes[0]
    return call("nullif", [call("concat_ws", [_text(","), *causes]), _text("")])


def as_read(relation: Relation, name: str, used: Collection[str], evidence: bool) -> Relation:
    """A stream as a query sees it: with the attributes that the `used` functions read, and as a cause."""
    stream = relation.stage
    if evidence:
        relation = relation.extended([Named(CAUSES, _description(relation, name))])
    added = [
        Attribute(f"${f}", _of_stream(relation, stream, name, f), starred=False)
        for f in FUNCTIONS
        if f in used
    ]
    return replace(relation, attributes=(*relation.attributes, *added)) if added else relation


def attribute(scope: Resolver, function: str, node: Node) -> Expr:
    """Of the event at hand, or of the one that an alias names."""
    alias = event_alias(node)
    relation = scope.relation
    if function == "detection_time" and not relation.timed:
        raise node.error("These events have no time. Declare their stream with a TIME column.")
    if alias is not None:
        if not scope.members(alias):
            raise alias.error(f'No event is named "{alias.text}" here.{nearest(alias, scope.qualifiers())}')
        found = [known for known in scope.members(alias) if known.name == f"${function}"]
        if not found and len(scope.qualifiers()) > 1:
            raise node.error(f"The {function} of {alias.text} is not known here. Read it in a subquery.")
    elif function in ("event_type", "producer", "reception_time"):
        found = [known for known in relation.attributes if known.name == f"${function}"]
    else:
        found = []
    if len(found) == 1:
        return scope.read(found[0], node)
    return _of_derived(relation, scope.environment.name, function)


def event_alias(node: Node) -> Node | None:
    args = node.children[1:]
    if len(args) > 1 or (args and args[0].kind != "column"):
        raise node.error(f"{node[0].text}() takes nothing, or the alias of an event.")
    return args[0][0] if args else None


def _of_stream(relation: Relation, stream: Stage, name: str, function: str) -> Expr:
    if function == "producer" and isinstance(stream, Source) and stream.producer_column:
        return cast(relation.column(stream.producer_column), TEXT)
    column = {"producer": PRODUCER, "reception_time": RECEIVED}.get(function)
    return (
        relation.column(column) if column and relation.has(column) else _of_derived(relation, name, function)
    )


def _of_derived(relation: Relation, name: str, function: str) -> Expr:
    if function in ("event_type", "producer"):
        return _text(name)
    if function == "detection_time":
        return event_time()
    if function == "priority":
        return priority_of(relation)
    if function == "evidence":
        return evidence_of(relation)
    return call("notification_time" if function == "notification_time" else "production_time", [_CLOCK])


def _description(relation: Relation, name: str) -> Expr:
    """The event as a JSON object."""
    pairs = [part for known in relation.visible for part in (_text(known.name), known.expr)]
    moment = call("to_json", [_text("time"), event_time() if relation.timed else Literal(TIMESTAMP, None)])
    parts = [
        _text(f'{{"type":{json.dumps(name)},'),
        call("trim", [moment, _text("{}")]),
        _text(',"attributes":'),
        call("to_json", pairs) if pairs else _text("{}"),
    ]
    if relation.has(EVIDENCE):
        causes = relation.column(EVIDENCE)
        is_short = call("<=", [call("length", [causes]), Literal(BIGINT, _MOST_CAUSES)])
        parts.append(call("case", [is_short, _joined(_text(',"causes":'), causes), _text("")]))
    return _joined(*parts, _text("}"))


def _joined(*parts: Expr) -> Expr:
    return call("concat_ws", [_text(""), *parts])


def _text(value: str) -> Literal:
    return Literal(TEXT, value)
