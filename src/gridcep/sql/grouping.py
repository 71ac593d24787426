"""GROUP BY and aggregates."""

from collections.abc import Callable, Sequence
from itertools import islice

from gridcep.compute.aggregates import aggregate
from gridcep.model.errors import ProgramError
from gridcep.model.events import CLOCK, PRIORITY, TIME, is_hidden
from gridcep.model.expr import Aggregate, Call, Column, Expr, Literal, Named
from gridcep.model.time import UNITS, Period
from gridcep.model.types import DATE, INTERVAL, NULL, TIMESTAMP
from gridcep.plan.basic import Select
from gridcep.plan.stage import Stage
from gridcep.plan.window import WINDOW_END, WINDOW_START, Counted, Hopping, Session, Whole, Window
from gridcep.sql import event_model, limits
from gridcep.sql.names import positions, unused
from gridcep.sql.over_calls import OverCall, bind_over
from gridcep.sql.relation import CAUSES, Attribute, Bound, Edge, Relation
from gridcep.sql.resolver import Environment
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node
from gridcep.sql.windows import PENDING_BOUNDS, with_bounds

Shape = Hopping | Session | Counted | Whole
# Rewrites an expression over a group's events as one over its result.
Lift = Callable[[Expr], Expr]

_FIRST_CAUSE, _LAST_CAUSE = "$first_cause", "$last_cause"
# A group's result has these of its own, so they need no GROUP BY.
_OF_EVERY_EVENT = (TIME, CLOCK, PRIORITY, CAUSES)


class GroupScope(Scope):
    """The scope of a SELECT list, where aggregates may stand."""

    def __init__(self, environment: Environment, relation: Relation) -> None:
        super().__init__(environment, relation)
        self.aggregates: dict[Aggregate, None] = {}
        # The output columns, which later clauses may name where no input column has that name.
        self.aliases: Sequence[Attribute] = ()
        self.windows: Sequence[Node] = ()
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

    def row_condition(self, node: Node) -> Expr:
        """Of WHERE, which comes before aggregates and windows."""
        self._for_rows = True
        condition = self.condition(node)
        self._for_rows = False
        return condition

    def aggregate(self, node: Node) -> Expr:
        if self._for_rows:
            return super().aggregate(node)
        call = Scope(self.environment, self.relation).aggregate_call(node)
        self.aggregates[call] = None
        return call

    def group_key(self, node: Node, expr: Expr | None) -> Expr:
        key = self.key(node, expr)
        if any(isinstance(part, Aggregate | OverCall) for part in key.walk()):
            raise node.error("GROUP BY cannot use an aggregate.")
        return key


def group(scope: GroupScope, keys: Sequence[Expr], where: Expr | None, select: Node) -> tuple[Relation, Lift]:
    relation, shape, edges = _windows(scope, keys, where)
    enclosure = relation.enclosure
    keys = [*map(relation.column, enclosure.keys if enclosure else ()), *keys]
    inputs = _Inputs()
    results: dict[Expr, Expr] = {key: inputs.column(key) for key in keys if key not in edges}
    key_names = tuple(inputs.names.values())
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
        else:
            zone = scope.environment.timezone if isinstance(shape, Hopping) else "UTC"
            stage = Window(
                inputs=(ahead,),
                shape=shape,
                keys=key_names,
                aggregates=tuple(aggregates),
                timezone=zone,
                place=select.place,
            )
    bounds = {edge: _result_bound(scope, shape, edge) for edge in set(edges.values())}
    results |= {expr: bounds[edge].expr for expr, edge in edges.items()}
    grouped = Relation(stage, tuple(bounds.values()), relation.timed, relation.priority)
    return _with_causes(scope, grouped), lambda expr: expr.rewrite(lambda part: _lifted(scope, results, part))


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
            isinstance(pending.shape, Hopping) or others == set(pending.keys)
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
    for key in keys:
        if period := _calendar_period(relation, key):
            return relation, Hopping(period, period), {}
    return relation, Whole(), {}


def _calendar_period(relation: Relation, key: Expr) -> Period | None:
    """The days or months that a key tells apart, at whose end its groups are complete."""
    match key:
        case Call(function="date_trunc", args=(Literal(value=str(unit)), time, *_)):
            period = UNITS.get(unit.casefold())
        case Call(function="cast", args=(time, *_)) if key.type == DATE:
            period = Period(days=1)
        case _:
            return None
    is_time = time.type == TIMESTAMP and relation.describing("", time).is_time
    return period if is_time and period and not period.micros else None


def _result_bound(scope: Scope, shape: Shape, edge: Edge) -> Attribute:
    expr: Expr = Column(TIMESTAMP, WINDOW_START if edge is Edge.START else WINDOW_END)
    is_time = edge is Edge.LAST_MOMENT and not isinstance(shape, Counted)
    if is_time:
        expr = scope.call("-", expr, Literal(INTERVAL, 1))
    bound = Bound(shape, edge, closed=True) if isinstance(shape, Hopping) else None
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
