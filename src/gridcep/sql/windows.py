"""TUMBLE, HOP and SESSION, which give each event the bounds of its windows."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from gridcep.compute.aggregates import aggregate
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.expr import Column, Expr, Literal, Named, Navigate, SortKey
from gridcep.model.time import DAY, HOUR, MINUTE, Period
from gridcep.model.types import BIGINT, DATE, INTERVAL, TIMESTAMP, type_name
from gridcep.plan.basic import Sort, Union
from gridcep.plan.match import Match, RowsPerMatch
from gridcep.plan.pattern import Concatenation, Quantified, Variable
from gridcep.plan.window import WINDOW_END, WINDOW_START, Counted, Hopping, Session
from gridcep.sql import event_model, limits, literals
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.relation import Attribute, Bound, Edge, PendingWindow, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node

_NAMES = {Edge.START: WINDOW_START, Edge.END: WINDOW_END, Edge.LAST_MOMENT: "window_time"}
_COLUMNS = {edge: Column(TIMESTAMP, f"${name}") for edge, name in _NAMES.items()}
# What stands for the bounds of a PendingWindow. They become columns in `with_bounds`.
PENDING_BOUNDS: dict[Expr, Edge] = {column: edge for edge, column in _COLUMNS.items()}
_PARAMETERS = {"TUMBLE": ("size", "offset"), "HOP": ("slide", "size", "offset"), "SESSION": ("gap",)}


def _window_table(binder: Binder, node: Node) -> Relation:
    call = node[0]
    source = call[1].child("stream_name", "query")
    relation = binder.relation(source)
    arguments = call.all("window_argument")
    times = [at for at, argument in enumerate(arguments) if argument.find("descriptor")]
    further_keys = arguments[: times[0]] if times else []
    if len(times) != 1 or any(len(key.names) != 1 or len(key.children) != 1 for key in further_keys):
        raise call.error(
            "Name the time column after the table, as in TUMBLE(TABLE t, DESCRIPTOR(ts), 1 HOUR)."
        )
    shape = _shape(call, arguments[times[0] + 1 :])
    relation = _in_order_of(binder.scope(relation), arguments[times[0]][-1][0], shape)
    scope = binder.scope(relation)
    names = [*call[1].inside("window_keys"), *(key[0] for key in further_keys)]
    keys = tuple(scope.key(name, scope.attribute(name).expr) for name in names)
    if isinstance(shape, Hopping) and shape.size == shape.slide:
        edges, pending = _edges(scope, shape), None
        bounds = [Attribute(_NAMES[edge], expr, bound=Bound(shape, edge)) for edge, expr in edges.items()]
    else:
        pending = PendingWindow(shape, keys, call.place)
        bounds = [Attribute(_NAMES[edge], column) for edge, column in _COLUMNS.items()]
    # The bounds of earlier windows give way to these.
    kept = [
        attribute for attribute in relation.attributes if attribute.name.casefold() not in _NAMES.values()
    ]
    windowed = replace(relation, attributes=(*kept, *bounds), window=pending)
    return binder.aliased(
        windowed.qualified(source[0].text) if source.kind == "stream_name" else windowed, node
    )


def _shape(call: Node, arguments: Sequence[Node]) -> Hopping | Session | Counted:
    kind = call[0].text.upper()
    if kind not in _PARAMETERS:
        hint = "" if kind == "CUMULATE" else suggestion(kind, _PARAMETERS)
        raise call[0].error(f'There are no "{call[0].text}" windows.{hint or " Use TUMBLE, HOP or SESSION."}')
    parameters = _PARAMETERS[kind]
    given = {
        argument[0].text.casefold() if len(argument.children) > 1 else parameter: argument[-1]
        for parameter, argument in zip(parameters, arguments, strict=False)
    }
    required = [parameter for parameter in parameters if parameter != "offset"]
    kinds = {value.kind for value in given.values()}
    is_counted = kinds == {"event_count"} and kind != "SESSION" and "offset" not in given
    if (
        len(given) != len(arguments)
        or not {*required} <= given.keys() <= {*parameters}
        or not (is_counted or kinds == {"duration"})
    ):
        counts = "" if kind == "SESSION" else " or 100 EVENTS"
        raise call.error(
            f"Write {kind}(TABLE t, DESCRIPTOR(ts), {', '.join(required)}), "
            f"with lengths such as 15 MINUTES{counts}."
        )
    if kind == "SESSION":
        return Session(literals.duration(given["gap"]))
    size, slide = given["size"], given.get("slide", given["size"])
    with size.blamed():
        if is_counted:
            return Counted(
                *(literals.whole_number(count[0], "A number of events", 1) for count in (size, slide))
            )
        offset = literals.duration(given["offset"], positive=False) if "offset" in given else 0
        return Hopping(literals.period(size), literals.period(slide), offset)


def _in_order_of(scope: Scope, name: Node, shape: Hopping | Session | Counted) -> Relation:
    column = scope.attribute(name)
    if column.expr.type not in (TIMESTAMP, DATE):
        raise name.error(
            f'"{column.name}" is {type_name(column.expr.type)}, and windows need a TIMESTAMP. '
            "Declare the stream, or convert the column in a subquery."
        )
    if column.is_time or (column.bound and _nests(column.bound, shape)):
        return scope.relation
    time = scope.cast(column.expr, TIMESTAMP)
    known = scope.relation.extended(
        where=scope.call("not", scope.call("is_null", time)), label=f"{name.text} IS NOT NULL"
    )
    return resorted(known, [SortKey(time)], name)


def _nests(bound: Bound, outer: Hopping | Session | Counted) -> bool:
    """Whether the start of a window always lies in the same outer windows as the rest of it."""
    inner = bound.shape
    if not isinstance(outer, Hopping) or bound.edge is not Edge.START or inner.size != inner.slide:
        return False
    return not (inner.offset or outer.offset) and all(
        _divides(inner.size, p) for p in (outer.size, outer.slide)
    )


def _divides(inner: Period, outer: Period) -> bool:
    if inner.months:
        return outer.months > 0 and outer.months % inner.months == 0
    if inner.days:
        return inner.days == 1 and not outer.micros
    # Every zone's midnight falls on a quarter of an hour.
    return (outer.micros or 15 * MINUTE) % inner.micros == 0


def resorted(relation: Relation, keys: Sequence[SortKey], node: Node) -> Relation:
    """In an order that is not its own. The first key becomes the time, if it can be one."""
    first = keys[0]
    timed = first.expr.type == TIMESTAMP and not first.descending and not first.nulls_first
    relation, names = relation.computed([key.expr for key in keys])
    plain = tuple(replace(key, expr=relation.column(name)) for key, name in zip(keys, names, strict=True))
    stage = Sort(
        inputs=(relation.stage,), keys=plain, time_column=names[0] if timed else None, place=node.place
    )
    attributes = (replace(a.untimed, is_time=timed and a.expr == first.expr) for a in relation.attributes)
    return replace(relation, stage=stage, attributes=tuple(attributes), timed=timed)


def _edges(scope: Scope, shape: Hopping) -> dict[Edge, Expr]:
    """Of the slide that holds the event."""
    numbers = [Literal(BIGINT, number) for number in (*astuple(shape.slide), shape.offset)]
    start, end = (
        scope.call(name, event_model.event_time(), *numbers) for name in ("period_start", "period_end")
    )
    return {Edge.START: start, Edge.END: end, Edge.LAST_MOMENT: scope.call("-", end, Literal(INTERVAL, 1))}


def with_bounds(scope: Scope, relation: Relation) -> Relation:
    """Each event once for each of its pending windows, with that window's bounds."""
    pending = relation.window
    if pending is None:
        return relation
    relation = replace(relation, window=None)
    if isinstance(pending.shape, Hopping):
        relation = _hops(scope, relation, pending.shape, pending)
    else:
        relation = _runs(scope, relation, pending.shape, pending)
    step = Literal(INTERVAL, 0 if isinstance(pending.shape, Counted) else 1)
    return relation.extended(
        [Named(_COLUMNS[Edge.LAST_MOMENT].name, scope.call("-", _COLUMNS[Edge.END], step))]
    )


def _hops(scope: Scope, relation: Relation, shape: Hopping, pending: PendingWindow) -> Relation:
    slide, size = shape.slide, shape.size
    shortest = slide.micros or (slide.days + 28 * slide.months) * DAY
    # A change of the clocks brings the starts of days closer, while a size in hours stays as it is.
    may_shrink = size.micros and not slide.micros and scope.environment.timezone != "UTC"
    copies = -(-(size.longest + (2 * HOUR if may_shrink else 0)) // shortest)
    if copies > limits.WINDOW_COPIES:
        raise ProgramError(
            f"An event would be copied into more than {limits.WINDOW_COPIES} windows. "
            "GROUP BY window_start, and read the bounds only in SELECT and HAVING.",
            pending.place,
        )
    selects = []
    for back in range(copies):
        start, end = (_hop_bound(scope, shape, back, length) for length in (Period(), size))
        bounds = [Named(_COLUMNS[Edge.START].name, start), Named(_COLUMNS[Edge.END].name, end)]
        selects.append(
            relation.extended(bounds, scope.call("<", event_model.event_time(), end), "in the window").stage
        )
    return replace(
        relation, stage=Union(inputs=tuple(selects), place=pending.place) if copies > 1 else selects[0]
    )


def _hop_bound(scope: Scope, shape: Hopping, back: int, length: Period) -> Expr:
    """`length` after the start of the window that began `back` slides before the event's latest."""
    settings = (*astuple(shape.slide), shape.offset, back, *astuple(length))
    return scope.call("hop_bound", event_model.event_time(), *(Literal(BIGINT, n) for n in settings))


def _runs(scope: Scope, relation: Relation, shape: Session | Counted, pending: PendingWindow) -> Relation:
    """A session, like a number of events, is a match of consecutive rows."""
    context = relation.enclosure.keys if relation.enclosure else ()
    relation, (time, *keys) = relation.computed([event_model.event_time(), *pending.keys])
    keys = list(dict.fromkeys([*context, *keys]))
    now = Navigate(TIMESTAMP, (relation.column(time),))
    end: Expr = replace(now, final=True)
    if isinstance(shape, Session):
        gap = Literal(INTERVAL, shape.gap)
        goes_on = scope.call("<", scope.call("-", now, replace(now, physical=-1)), gap)
        end = scope.call("+", end, gap)
    elif shape.size == shape.slide:
        goes_on = scope.call("<=", aggregate("count", []), Literal(BIGINT, shape.size))
    else:
        raise ProgramError(
            "Overlapping windows of a number of events need GROUP BY window_start.", pending.place
        )
    stage = Match(
        inputs=(relation.stage,),
        partition_by=tuple(keys),
        pattern=Concatenation((Variable("FIRST"), Quantified(Variable("NEXT"), 0, None))),
        definitions=(Named("NEXT", goes_on),),
        measures=(
            Named(_COLUMNS[Edge.START].name, replace(now, first=True)),
            Named(_COLUMNS[Edge.END].name, end),
        ),
        carried=relation.columns_but(*keys),
        rows=RowsPerMatch.ALL_SHOW_EMPTY,
        label=str(shape),
        place=pending.place,
    )
    return replace(relation, stage=stage)


EXTENSION = Extension(relations={"window_table": _window_table}, timed=frozenset({"window_table"}))
