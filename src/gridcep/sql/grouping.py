"""GROUP BY and aggregates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from gridcep.compute.aggregates import aggregate
from gridcep.model.errors import ProgramError
from gridcep.model.events import CLOCK, PRIORITY, TIME, is_hidden
from gridcep.model.expr import Aggregate, Call, Column, Expr, Literal, Named
from gridcep.model.types import BIGINT, INTERVAL, NULL, TIMESTAMP
from gridcep.plan.basic import Select
from gridcep.plan.pinned import PinnedGroups
from gridcep.plan.sliding import Sliding, should_slide
from gridcep.plan.stage import Stage
from gridcep.plan.window import (
    WINDOW_END,
    WINDOW_START,
    Closing,
    Counted,
    Cumulating,
    Hopping,
    Session,
    Whole,
    Window,
)
from gridcep.sql import event_model, limits
from gridcep.sql.fill import filled
from gridcep.sql.names import positions, unused
from gridcep.sql.ordered_aggregates import keeps_nulls, ordered
from gridcep.sql.over_calls import OverCall, bind_over
from gridcep.sql.relation import CAUSES, Attribute, Bound, Edge, Moment, Relation
from gridcep.sql.resolver import Environment
from gridcep.sql.rising import closing_time, next_moment, tumbling
from gridcep.sql.scope import Scope, plain_arguments
from gridcep.sql.syntax import Node
from gridcep.sql.windows import PENDING_BOUNDS, with_bounds

Shape = Hopping | Cumulating | Closing | Session | Counted | Whole
# Rewrites an expression over a group's events as one over its result.
Lift = Callable[[Expr], Expr]

_FIRST_CAUSE, _LAST_CAUSE = "$first_cause", "$last_cause"
# A group's result has these of its own, so they need no GROUP BY.
_OF_EVERY_EVENT = (TIME, CLOCK, PRIORITY, CAUSES)


@dataclass(frozen=True)
class Grouping(Expr):
    """A bit for each of these keys, which is set where a result's grouping leaves it out."""

    keys: tuple[Expr, ...]


class GroupScope(Scope):
    """The scope of a SELECT list, where aggregates may stand."""

    def __init__(self, environment: Environment, relation: Relation) -> None:
        super().__init__(environment, relation)
        self.aggregates: dict[Aggregate, None] = {}
        # The output columns, which later clauses may name where no input column has that name.
        self.aliases: Sequence[Attribute] = ()
        self.windows: Sequence[Node] = ()
        self.groupings: dict[Grouping, Node] = {}
        self._for_rows = False
        # Where each column was first read, for the message if it is not grouped.
        self.readers: dict[str, tuple[Attribute, Node]] = {}

    def read(self, attribute: Attribute, node: Node) -> Expr:
        for column in attribute.expr.columns():
            self.readers.setdefault(column, (attribute, node))
        return attribute.expr

    def column(self, node: Node) -> Expr:
        found = positions(node[0], [alias.name for alias in self.aliases])
        if not found or self.find(node[0]):
            return super().column(node)
        # Aliases that each use the one before twice would otherwise grow without end.
        if any(islice(self.aliases[found[0]].expr.walk(), limits.EXPRESSION_SIZE // 10, None)):
            raise node.error("This expression is too large to repeat. Give it a name in a subquery.")
        return self.aliases[found[0]].expr

    def over(self, node: Node) -> Expr:
        return super().over(node) if self._for_rows else bind_over(self, node, self.windows)

    def function(self, node: Node) -> Expr:
        if self._for_rows or node.kind != "function" or node[0].text.casefold() != "grouping":
            return super().function(node)
        self.groupings[found := Grouping(BIGINT, tuple(map(self.key, plain_arguments(node))))] = node
        return found

    def row_condition(self, node: Node) -> Expr:
        """Of WHERE, which comes before aggregates and windows."""
        self._for_rows = True
        condition = self.condition(node)
        self._for_rows = False
        return condition

    def aggregate(self, node: Node) -> Expr:
        if self._for_rows:
            return super().aggregate(node)
        rows = Scope(self.environment, self.relation)
        if node.find("order_by", "within_group") or (node.find("function_filter") and keeps_nulls(node)):
            return ordered(rows, node, self._used)
        return self._used(rows.aggregate_call(node))

    def _used(self, call: Aggregate) -> Expr:
        self.aggregates[call] = None
        return call

    def group_key(self, node: Node, expr: Expr | None) -> Expr:
        key = self.key(node, expr)
        if any(isinstance(part, Aggregate | OverCall) for part in key.walk()):
            raise node.error("GROUP BY cannot use an aggregate.")
        return key


def group(scope: GroupScope, keys: Sequence[Expr], where: Expr | None, select: Node) -> tuple[Relation, Lift]:
    relation, shape, edges = _windows(scope, keys, where)
    enclosure, rows = relation.enclosure, Scope(scope.environment, relation)
    cut: dict[Expr, Expr] = {}
    closes, fill = None, select.find("fill")
    is_pinned = scope.environment.is_pinned and not fill
    stays_whole = is_pinned and isinstance(shape, Whole) and not any(_is_calendar(rows, key) for key in keys)
    if isinstance(shape, Whole) and not (stays_whole and enclosure):
        shape, cut, closes = _rising(rows, keys)
    keys = [*map(relation.column, enclosure.keys if enclosure else ()), *keys]
    inputs = _Inputs()
    results: dict[Expr, Expr] = {
        key: inputs.column(key) for key in keys if key not in (*edges, *(cut if fill else ()))
    }
    key_names = tuple(inputs.names.values())
    if closes is not None and not stays_whole:
        key_names += (inputs.column(closes).name,)
    aggregates = []
    for number, call in enumerate(scope.aggregates):
        args = tuple(arg if isinstance(arg, Literal) else inputs.column(arg) for arg in call.args)
        aggregates.append(Named(f"$aggregate{number}", call.with_children(args)))
        results[call] = Column(call.type, aggregates[-1].name)
    aggregates += _carried(relation, inputs)
    in_context = enclosure.aggregate if enclosure and isinstance(shape, Whole) else None
    needs = relation.passed(enclosure.needs) if enclosure and in_context else ()
    label = "".join(test.label for test in select.inside("where"))
    ahead = Select(inputs=(relation.stage,), columns=inputs.columns(needs), where=where, label=label)
    stage: Stage
    with select.blamed():
        if in_context:
            stage = in_context(ahead, key_names, tuple(aggregates))
        elif stays_whole and not isinstance(shape, Whole):
            closing = _closing_by_keys(rows, ahead, {key: results[key] for key in cut or keys})
            stage = PinnedGroups(
                inputs=(ahead,),
                shape=Closing(),
                keys=key_names,
                aggregates=tuple(aggregates),
                closes=closing,
                place=select.place,
            )
        else:
            zone = scope.environment.timezone if isinstance(shape, Hopping | Cumulating) else "UTC"
            slides = isinstance(shape, Hopping) and should_slide(
                shape, tuple(aggregates), is_pinned=is_pinned
            )
            kind: type[Window] = Sliding if slides else Window
            stage = kind(
                inputs=(ahead,),
                shape=shape,
                keys=key_names,
                aggregates=tuple(aggregates),
                timezone=zone,
                place=select.place,
            )
    bounds = {edge: _result_bound(scope, shape, edge) for edge in set(edges.values())}
    results |= {expr: bounds[edge].expr for expr, edge in edges.items()}
    if fill:
        stage, results = filled(rows, stage, fill), results | cut
    timed = [_timed_key(rows, key, results[key], shape, closes) for key in keys if key not in edges]
    if is_pinned:
        timed = list(map(_without_shortcuts, timed))
    grouped = Relation(stage, (*bounds.values(), *timed), relation.timed, relation.priority)
    return _with_causes(scope, grouped), lambda expr: lifted(scope, results, expr)


def distinct(environment: Environment, relation: Relation, node: Node) -> Relation:
    scope = GroupScope(environment, relation)
    grouped, lift = group(scope, [scope.key(node, a.expr) for a in relation.visible], None, node)
    return grouped.projected(
        [grouped.describing(a.name, lift(scope.key(node, a.expr))) for a in relation.visible]
    )


class _Inputs:
    """The columns of the Select ahead of the window."""

    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}

    def column(self, expr: Expr) -> Column:
        if expr not in self.names:
            keeps_name = isinstance(expr, Column) and expr.name not in _OF_EVERY_EVENT
            wanted = expr.name if isinstance(expr, Column) and keeps_name else f"$input{len(self.names)}"
            self.names[expr] = unused(wanted, {WINDOW_START, WINDOW_END, *self.names.values()})
        return Column(expr.type, self.names[expr])

    def columns(self, others: Sequence[Named]) -> tuple[Named, ...]:
        own = [Named(name, expr) for expr, name in self.names.items()]
        return (*own, *(column for column in others if column.name not in self.names.values()))


def _windows(
    scope: GroupScope, keys: Sequence[Expr], where: Expr | None
) -> tuple[Relation, Shape, dict[Expr, Edge]]:
    """The events to group, the windows that the keys ask for, and the expressions that are their edges."""
    relation = scope.relation
    pending = relation.window
    if pending and any(key in PENDING_BOUNDS for key in keys):
        others = {key for key in keys if key not in PENDING_BOUNDS}
        early = {
            part for expr in [*others, *scope.aggregates, *([where] if where else [])] for part in expr.walk()
        }
        if early.isdisjoint(PENDING_BOUNDS) and (
            isinstance(pending.shape, Hopping)
            or (
                isinstance(pending.shape, Cumulating)
                and any(PENDING_BOUNDS.get(key, Edge.START) is not Edge.START for key in keys)
            )
            or (isinstance(pending.shape, Session | Counted) and others == set(pending.keys))
        ):
            return relation, pending.shape, dict(PENDING_BOUNDS)
        if isinstance(pending.shape, Counted):
            raise ProgramError(
                "Windows of a number of events are grouped by exactly their bounds and the keys of their "
                "PARTITION BY, and only SELECT and HAVING can read the bounds.",
                pending.place,
            )
    relation = with_bounds(scope, relation)
    for key in keys:
        bound = relation.describing("", key).bound
        if bound and bound.shape.size == bound.shape.slide:
            same = [a for a in relation.attributes if a.bound and a.bound.shape == bound.shape]
            return relation, bound.shape, {a.expr: a.bound.edge for a in same if a.bound}
    return relation, Whole(), {}


def _rising(scope: Scope, keys: Sequence[Expr]) -> tuple[Shape, dict[Expr, Expr], Expr | None]:
    """When groups without a window are complete, the keys that are their start, and their closing time."""
    shapes = {key: shape for key in keys if (shape := tumbling(scope, key))}
    closes = closing_time(scope, keys)
    by_days = {key: shape for key, shape in shapes.items() if not shape.size.micros}
    if scope.relation.enclosure:
        # Shorter groups end with their context's instance.
        shapes, closes = by_days, None
    rising = [key for key in keys if closing_time(scope, [key])]
    if shapes := by_days or (shapes if len(rising) == 1 else {}):
        shape, start = next(iter(shapes.values())), Column(TIMESTAMP, WINDOW_START)
        return shape, {key: scope.cast(start, key.type) for key in shapes if shapes[key] == shape}, None
    return Closing() if closes else Whole(), {}, closes


def _timed_key(scope: Scope, key: Expr, result: Expr, shape: Shape, closes: Expr | None) -> Attribute:
    """What a key of the results says about their time."""
    if closes is not None and closes == next_moment(scope):
        return replace(scope.relation.describing("", key), name="$key", expr=result)
    if isinstance(shape, Hopping) and tumbling(scope, key) == shape:
        is_time = key.type == TIMESTAMP
        bound, of_time = (
            Bound(shape, Edge.START, closed=True) if is_time else None,
            scope.relation.of_time(key),
        )
        return Attribute("$key", result, bound=bound, in_step=True, of_time=None if is_time else of_time)
    is_deciding = closes is not None and closing_time(scope, [key]) == closes
    return Attribute("$key", result, in_step=is_deciding)


def _is_calendar(scope: Scope, key: Expr) -> bool:
    """Whether it cuts the very time of the events into days or months."""
    match key:
        case Call(function="date_trunc", args=(_, time, *_)) | Call(function="cast", args=(time, *_)):
            shape = tumbling(scope, key)
            return bool(shape and not shape.size.micros and scope.relation.describing("", time).is_time)
    return False


def _closing_by_keys(scope: Scope, ahead: Stage, columns: dict[Expr, Expr]) -> Expr:
    """The closing time, from the columns that hold the keys."""
    known = (replace(scope.relation.describing("$key", key), expr=held) for key, held in columns.items())
    closes = closing_time(Scope(scope.environment, Relation(ahead, tuple(known))), columns.values())
    assert closes is not None
    return closes


def _without_shortcuts(key: Attribute) -> Attribute:
    """It still says when later stages can answer, but spares none of them."""
    if not (key.is_time or key.bound):
        return key
    of_time = Moment(TIMESTAMP, None if key.is_time else key.bound)
    return replace(key, is_time=False, bound=None, in_step=key.in_step or of_time.is_exact, of_time=of_time)


def _result_bound(scope: Scope, shape: Shape, edge: Edge) -> Attribute:
    expr: Expr = Column(TIMESTAMP, WINDOW_START if edge is Edge.START else WINDOW_END)
    is_time = edge is Edge.LAST_MOMENT and not isinstance(shape, Counted)
    if is_time:
        expr = scope.call("-", expr, Literal(INTERVAL, 1))
    bound = Bound(shape, edge, closed=True) if isinstance(shape, Hopping) else None
    if edge is Edge.END and isinstance(shape, Cumulating | Session):
        of_time = Call(TIMESTAMP, (Moment(TIMESTAMP), Literal(INTERVAL, 1)), "+")
        return Attribute(edge.name, expr, in_step=True, of_time=of_time)
    return Attribute(edge.name, expr, is_time=is_time, bound=bound)


def _carried(relation: Relation, inputs: _Inputs) -> list[Named]:
    wanted = [(PRIORITY, "min", PRIORITY), (_FIRST_CAUSE, "first", CAUSES), (_LAST_CAUSE, "last", CAUSES)]
    return [
        Named(name, aggregate(function, [inputs.column(relation.column(column))]))
        for name, function, column in wanted
        if relation.has(column)
    ]


def _with_causes(scope: Scope, grouped: Relation) -> Relation:
    """A window's evidence is its first and last event."""
    if not grouped.has(_FIRST_CAUSE):
        return grouped
    first, last = grouped.column(_FIRST_CAUSE), grouped.column(_LAST_CAUSE)
    return grouped.extended(
        [Named(CAUSES, event_model.all_causes([first, scope.call("nullif", last, first)]))]
    )


def lifted(scope: GroupScope, results: dict[Expr, Expr], expr: Expr) -> Expr:
    """Over a group's result, in which `results` has the keys and the aggregates."""
    return expr.rewrite(lambda part: _lifted(scope, results, part))


def _lifted(scope: GroupScope, results: dict[Expr, Expr], part: Expr) -> Expr | None:
    if isinstance(part, Literal):
        return part
    if part.type == NULL:
        return Literal(NULL, None)
    if part in results:
        return results[part]
    if not isinstance(part, Column) or part.name in _OF_EVERY_EVENT:
        return None
    attribute, node = scope.readers[part.name]
    name = node.label if node.kind != "star" or is_hidden(attribute.name) else attribute.name
    raise node.error(f"{name} must be in GROUP BY, or inside an aggregate such as last({name}).")
