"""TUMBLE, HOP and SESSION, which give each event the bounds of its windows."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from gridcep.compute.aggregates import aggregate, depends_on_order
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.expr import Column, Expr, Literal, Named, Navigate, SortKey
from gridcep.model.time import DAY, HOUR, MINUTE, Period
from gridcep.model.types import BIGINT, DATE, INTERVAL, TIMESTAMP, type_name
from gridcep.plan.basic import Sort, Union
from gridcep.plan.match import Match, RowsPerMatch
from gridcep.plan.pattern import Concatenation, Quantified, Variable
from gridcep.plan.pinned import PinnedSort
from gridcep.plan.window import WINDOW_END, WINDOW_START, Counted, Cumulating, Hopping, Session
from gridcep.sql import event_model, limits, literals
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.relation import Attribute, Bound, Edge, Moment, PendingWindow, Relation
from gridcep.sql.rising import offsets
from gridcep.sql.scope import GROUP_WINDOWS, Scope, plain_arguments
from gridcep.sql.syntax import Node, branch, token

_NAMES = {Edge.START: WINDOW_START, Edge.END: WINDOW_END, Edge.LAST_MOMENT: "window_time"}
_COLUMNS = {edge: Column(TIMESTAMP, f"${name}") for edge, name in _NAMES.items()}
# What stands for the bounds of a PendingWindow. They become columns in `with_bounds`.
PENDING_BOUNDS: dict[Expr, Edge] = {column: edge for edge, column in _COLUMNS.items()}
_PARAMETERS = {"TUMBLE": ("size", "offset"), "HOP": ("slide", "size", "offset"), "SESSION": ("gap",)}
_PARAMETERS["CUMULATE"] = ("step", "size", "offset")

Shape = Hopping | Cumulating | Session | Counted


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
    scope, time = binder.scope(relation), arguments[times[0]][-1][0]
    names = [*call[1].inside("window_keys"), *(key[0] for key in further_keys)]
    keys = [scope.key(name, scope.attribute(name).expr) for name in names]
    relation, bounds = _windowed(binder, relation, scope.attribute(time), time, shape, keys, call)
    # The bounds of earlier windows give way to these.
    kept = [
        attribute for attribute in relation.attributes if attribute.name.casefold() not in _NAMES.values()
    ]
    windowed = replace(relation, attributes=(*kept, *bounds))
    return binder.aliased(
        windowed.qualified(source[0].text) if source.kind == "stream_name" else windowed, node
    )


def group_window(binder: Binder, relation: Relation, select: Node) -> tuple[Relation, Node]:
    """For Flink's GROUP BY TUMBLE(ts, size): the relation with the bounds, and a SELECT that reads those."""

    def name_of(node: Node) -> str:
        name = node[0].text.casefold() if node.kind == "function" else ""
        return name if name in GROUP_WINDOWS and name not in binder.environment.functions else ""

    calls = [key for key in select.inside("group_by") if name_of(key) and "_" not in name_of(key)]
    if not calls:
        return relation, select
    if calls[1:]:
        raise calls[1].error("GROUP BY takes one window.")
    call, written = calls[0], plain_arguments(calls[0])
    if len(written) < 2:
        raise call.error(f"Write the time first and then the lengths, as in {call[0].text}(ts, 1 HOUR).")
    scope = binder.scope(relation := with_bounds(binder.scope(relation), relation))
    shape = _shape(call, [branch(length, "window_argument", [length]) for length in written[1:]])
    keys = [scope.key(key) for key in select.inside("group_by") if key is not call]
    time = relation.describing(written[0].label, scope.bind(written[0]))
    relation, bounds = _windowed(binder, relation, time, written[0], shape, keys, call)
    names = dict(zip(("start", "end", "rowtime"), bounds, strict=True))

    def rewritten(node: Node) -> Node:
        if not name_of(node):
            is_own = node.children and node.kind not in ("from", "scalar_query")
            return branch(node, node.kind, list(map(rewritten, node))) if is_own else node
        kind, _, edge = name_of(node).partition("_")
        same = [arg.label.casefold() for arg in node.children[2:]] == [
            arg.label.casefold() for arg in written[1:]
        ]
        if kind != name_of(call) or not same or scope.bind(node[1]) != time.expr:
            raise node.error(f"This must name the window of GROUP BY, which is {call.label}.")
        return branch(node, "column", [token(node, f"{kind} {edge or 'start'}")])

    named = (replace(bound, name=f"{name_of(call)} {edge}", starred=False) for edge, bound in names.items())
    return replace(relation, attributes=(*relation.attributes, *named)), rewritten(select)


def _windowed(
    binder: Binder,
    relation: Relation,
    time: Attribute,
    name: Node,
    shape: Shape,
    keys: Sequence[Expr],
    call: Node,
) -> tuple[Relation, list[Attribute]]:
    """The relation as its windows need it, and their three bounds."""
    scope = binder.scope(relation)
    if time.expr.type not in (TIMESTAMP, DATE):
        raise name.error(
            f'"{time.name}" is {type_name(time.expr.type)}, and windows need a TIMESTAMP. '
            "Declare the stream, or convert the column in a subquery."
        )
    if not (time.is_time or (time.bound and _nests(time.bound, shape))):
        # Without a sort the events keep the order of their own time, which may not be that of this one.
        is_orderless = not any(map(depends_on_order, binder.statement.functions))
        may_skip_sort = is_orderless and not scope.environment.is_pinned
        if may_skip_sort and isinstance(shape, Hopping) and (near := _near_time(scope, time, shape, call)):
            return near
        value = scope.cast(time.expr, TIMESTAMP)
        known = relation.extended(
            where=scope.call("not", scope.call("is_null", value)), label=f"{time.name} IS NOT NULL"
        )
        relation = resorted(scope, known, [SortKey(value)], name)
    if isinstance(shape, Hopping) and shape.size == shape.slide:
        edges = _edges(scope, shape, event_model.event_time())
        bounds = [Attribute(_NAMES[edge], expr, bound=Bound(shape, edge)) for edge, expr in edges.items()]
        return replace(relation, window=None), bounds
    bounds = [Attribute(_NAMES[edge], column) for edge, column in _COLUMNS.items()]
    return replace(relation, window=PendingWindow(shape, tuple(keys), call.place)), bounds


def _near_time(
    scope: Scope, time: Attribute, shape: Hopping, call: Node
) -> tuple[Relation, list[Attribute]] | None:
    """For a time that lies near the events' own, as after a join. Its windows close once that has passed."""
    relation, of_time = scope.relation, scope.relation.of_time(time.expr)
    span = offsets(of_time) if of_time else None
    if span is None or _copies(scope, shape) > limits.WINDOW_COPIES:
        return None
    value = scope.cast(time.expr, TIMESTAMP)
    if shape.size == shape.slide:
        edges = _edges(scope, shape, value)
    else:
        relation = _hops(scope, relation, shape, PendingWindow(shape, (), call.place), value)
        last = scope.call("-", _COLUMNS[Edge.END], Literal(INTERVAL, 1))
        edges = {**_COLUMNS, Edge.LAST_MOMENT: last}
    bounds = [
        Attribute(_NAMES[edge], expr, of_time=Moment(TIMESTAMP, Bound(shape, edge), *span))
        for edge, expr in edges.items()
    ]
    return replace(relation, window=None), bounds


def _shape(call: Node, arguments: Sequence[Node]) -> Shape:
    kind = call[0].text.upper()
    if kind not in _PARAMETERS:
        hint = suggestion(kind, _PARAMETERS) or " Use TUMBLE, HOP, CUMULATE or SESSION."
        raise call[0].error(f'There are no "{call[0].text}" windows.{hint}')
    parameters = _PARAMETERS[kind]
    given = {
        argument[0].text.casefold() if len(argument.children) > 1 else parameter: argument[-1]
        for parameter, argument in zip(parameters, arguments, strict=False)
    }
    required = [parameter for parameter in parameters if parameter != "offset"]
    kinds = {value.kind for value in given.values()}
    is_counted = kinds == {"event_count"} and kind in ("TUMBLE", "HOP") and "offset" not in given
    if (
        len(given) != len(arguments)
        or not {*required} <= given.keys() <= {*parameters}
        or not (is_counted or kinds == {"duration"})
    ):
        counts = " or 100 EVENTS" if kind in ("TUMBLE", "HOP") else ""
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
        if kind == "CUMULATE":
            return Cumulating(literals.period(size), literals.period(given["step"]), offset)
        return Hopping(literals.period(size), literals.period(slide), offset)


def _nests(bound: Bound, outer: Shape) -> bool:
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


def resorted(scope: Scope, relation: Relation, keys: Sequence[SortKey], node: Node) -> Relation:
    """In an order that is not its own. The first key becomes the time, if it can be one."""
    first = keys[0]
    timed = first.expr.type == TIMESTAMP and not first.descending and not first.nulls_first
    of_time = relation.of_time(first.expr) if timed and scope.environment.is_pinned else None
    span = offsets(of_time) if of_time else None
    relation, names = relation.computed([key.expr for key in keys])
    plain = tuple(replace(key, expr=relation.column(name)) for key, name in zip(keys, names, strict=True))
    stage = Sort(
        inputs=(relation.stage,), keys=plain, time_column=names[0] if timed else None, place=node.place
    )
    if span is not None:
        stage = PinnedSort(
            inputs=stage.inputs, keys=plain, time_column=names[0], lag=-span[0], place=node.place
        )
    attributes = (replace(a.untimed, is_time=timed and a.expr == first.expr) for a in relation.attributes)
    return replace(relation, stage=stage, attributes=tuple(attributes), timed=timed)


def _edges(scope: Scope, shape: Hopping, time: Expr) -> dict[Edge, Expr]:
    """Of the slide that holds the event."""
    numbers = [Literal(BIGINT, number) for number in (*astuple(shape.slide), shape.offset)]
    start, end = (scope.call(name, time, *numbers) for name in ("period_start", "period_end"))
    return {Edge.START: start, Edge.END: end, Edge.LAST_MOMENT: scope.call("-", end, Literal(INTERVAL, 1))}


def with_bounds(scope: Scope, relation: Relation) -> Relation:
    """Each event once for each of its pending windows, with that window's bounds."""
    pending = relation.window
    if pending is None:
        return relation
    relation = replace(relation, window=None)
    if isinstance(pending.shape, Hopping):
        relation = _hops(scope, relation, pending.shape, pending, event_model.event_time())
    elif isinstance(pending.shape, Cumulating):
        raise ProgramError(
            "CUMULATE needs GROUP BY window_end, and only SELECT and HAVING can read its bounds.",
            pending.place,
        )
    else:
        relation = _runs(scope, relation, pending.shape, pending)
    step = Literal(INTERVAL, 0 if isinstance(pending.shape, Counted) else 1)
    return relation.extended(
        [Named(_COLUMNS[Edge.LAST_MOMENT].name, scope.call("-", _COLUMNS[Edge.END], step))]
    )


def _copies(scope: Scope, shape: Hopping) -> int:
    slide, size = shape.slide, shape.size
    shortest = slide.micros or (slide.days + 28 * slide.months) * DAY
    # A change of the clocks brings the starts of days closer, while a size in hours stays as it is.
    may_shrink = size.micros and not slide.micros and scope.environment.timezone != "UTC"
    return -(-(size.longest + (2 * HOUR if may_shrink else 0)) // shortest)


def _hops(scope: Scope, relation: Relation, shape: Hopping, pending: PendingWindow, time: Expr) -> Relation:
    copies, size = _copies(scope, shape), shape.size
    if copies > limits.WINDOW_COPIES:
        raise ProgramError(
            f"An event would be copied into more than {limits.WINDOW_COPIES} windows. "
            "GROUP BY window_start, and read the bounds only in SELECT and HAVING.",
            pending.place,
        )
    selects = []
    for back in range(copies):
        start, end = (_hop_bound(scope, time, shape, back, length) for length in (Period(), size))
        bounds = [Named(_COLUMNS[Edge.START].name, start), Named(_COLUMNS[Edge.END].name, end)]
        selects.append(relation.extended(bounds, scope.call("<", time, end), "in the window").stage)
    return replace(
        relation, stage=Union(inputs=tuple(selects), place=pending.place) if copies > 1 else selects[0]
    )


def _hop_bound(scope: Scope, time: Expr, shape: Hopping, back: int, length: Period) -> Expr:
    """`length` after the start of the window that began `back` slides before the event's latest."""
    settings = (*astuple(shape.slide), shape.offset, back, *astuple(length))
    return scope.call("hop_bound", time, *(Literal(BIGINT, n) for n in settings))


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
