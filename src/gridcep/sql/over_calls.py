"""A call with OVER: from its syntax to an expression that sql/over.py then gives a stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from gridcep.compute.aggregates import aggregate_names, is_aggregate
from gridcep.compute.functions import cast
from gridcep.model.errors import Place, suggestion
from gridcep.model.expr import Expr, Literal, SortKey
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, TIMESTAMP, is_number, type_name
from gridcep.plan.over import NTH, RANKINGS, WHOLE_PARTITION, Frame, Framed
from gridcep.sql.names import nearest, positions, refuse_repeats
from gridcep.sql.scope import WINDOW_FUNCTIONS, Scope, plain_arguments
from gridcep.sql.syntax import Node, branch

_UP_TO_PEERS = Frame(False, None, 0)


@dataclass(frozen=True)
class OverCall(Expr):
    call: Framed
    keys: tuple[Expr, ...]
    order: tuple[SortKey, ...]
    place: Place | None = field(default=None, compare=False)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*self.call.args, *self.keys, *(key.expr for key in self.order))

    def with_children(self, children: tuple[Expr, ...]) -> Self:
        args, keys = len(self.call.args), len(self.call.args) + len(self.keys)
        order = (replace(key, expr=expr) for key, expr in zip(self.order, children[keys:], strict=True))
        call = self.call.with_children(children[:args])
        return replace(self, call=call, keys=children[args:keys], order=tuple(order))


@dataclass(frozen=True)
class Spec:
    """What follows OVER."""

    keys: tuple[Expr, ...]
    order: tuple[SortKey, ...]
    frame: Frame
    place: Place | None

    def over(self, call: Framed) -> OverCall:
        return OverCall(call.type, call, self.keys, self.order, self.place)

    def ranking(self, name: str) -> Expr:
        if name != "row_number" and not self.order:
            return Literal(BIGINT, 1)
        return self.over(Framed(BIGINT, (), name))

    def count(self, frame: Frame, *args: Expr) -> Expr:
        return self.over(Framed(BIGINT, args, "count", frame=frame))

    def nth(self, value: Expr, frame: Frame, n: int = 1, ignores_nulls: bool = False) -> Expr:
        return self.over(Framed(value.type, (value,), NTH, frame=frame, n=n, ignores_nulls=ignores_nulls))


def bind_over(scope: Scope, node: Node, named: Sequence[Node]) -> Expr:
    """`named` are the windows of the query's WINDOW clause."""
    call, spec = node[0], _spec(scope, _written_out(node[-1], named), node)
    name = call[0].text.casefold()
    nulls = call.find("null_treatment") or node.find("null_treatment")
    call = branch(call, "function", [part for part in call if part is not nulls])
    skips = nulls is not None and nulls.words == "IGNORE NULLS"
    if name in ("lag", "lead"):
        return _neighbour(scope, spec, call, skips)
    if name in ("first_value", "last_value", "nth_value", "first", "last") and not call.find(
        "function_filter"
    ):
        value, *rest = _arguments(call, *(("value", "n") if name == "nth_value" else ("value",)))
        n = _constant(scope, rest[0], "n", 1) if rest else -1 if name.startswith("last") else 1
        # As aggregates, first and last skip NULLs.
        return spec.nth(scope.bind(value), spec.frame, n, skips or (nulls is None and "_" not in name))
    if nulls is not None:
        raise nulls.error("Only lag, lead, first_value, last_value and nth_value take this.")
    if name in WINDOW_FUNCTIONS:
        return _ranking(scope, spec, call)
    if not is_aggregate(name) or name in scope.environment.functions:
        hint = suggestion(name, [*WINDOW_FUNCTIONS, *aggregate_names()])
        raise call[0].error(
            f'"{call[0].text}" takes no OVER, as it is no aggregate or window function.{hint}'
        )
    total = scope.aggregate_call(call)
    if total.function in ("first", "last") and not total.distinct:
        return spec.nth(total.args[0], spec.frame, 1 if total.function == "first" else -1, True)
    return spec.over(Framed(total.type, total.args, total.function, total.distinct, frame=spec.frame))


def check_windows(named: Sequence[Node]) -> None:
    refuse_repeats([window[0] for window in named], "window")
    for at, window in enumerate(named):
        _written_out(window[1], named[:at])


def _written_out(spec: Node, named: Sequence[Node]) -> dict[str, Node]:
    """The clauses by kind, with those of the named window that it builds on."""
    own = {part.kind: part for part in spec.all("partition_by", "order_by", "frame")}
    for name in spec.names if spec.kind == "window_spec" else [spec]:
        known = [window[0].text for window in named]
        if not (found := positions(name, known)):
            raise name.error(f'There is no window "{name.text}".{nearest(name, known)}')
        base = _written_out(named[found[0]][1], named[: found[0]])
        for kind in own.keys() & base.keys():
            raise own[kind].error(f"The window {name.text} has this already.")
        own |= base
    return own


def _spec(scope: Scope, clauses: dict[str, Node], node: Node) -> Spec:
    keys = tuple(dict.fromkeys(scope.key(key) for key in clauses.get("partition_by", ())))
    written = [scope.sort_key(key) for key in clauses.get("order_by", ())]
    frame = _UP_TO_PEERS
    if clause := clauses.get("frame"):
        frame, written = _frame(scope, clause, written)
    # A key that is the same throughout a partition orders nothing.
    order = [key for key in written if key.expr not in keys and not isinstance(key.expr, Literal)]
    if not frame.in_rows and (frame.start or frame.end):
        order = written
    elif not frame.in_rows and not order:
        frame = WHOLE_PARTITION
    return Spec(
        keys, tuple(order), WHOLE_PARTITION if frame.start is frame.end is None else frame, node.place
    )


def _frame(scope: Scope, node: Node, order: list[SortKey]) -> tuple[Frame, list[SortKey]]:
    unit, *edges = node
    in_rows = unit.words == "ROWS"
    if unit.words == "GROUPS":
        raise unit.error("Write ROWS or RANGE. To count groups of peers, use RANGE over their dense_rank().")
    values: list[float | None] = []
    for at, edge in enumerate(edges):
        ahead = edge[-1].words == "FOLLOWING" if edge.children else False
        if edge.kind == "unbounded" and ahead != bool(at):
            raise edge.error(f"A frame cannot {'end' if at else 'start'} there.")
        if edge.kind == "frame_offset":
            amount = (
                _constant(scope, edge[0], "A number of rows", 0)
                if in_rows
                else _distance(scope, edge[0], order)
            )
            values.append(amount if ahead else -amount)
        else:
            values.append(None if edge.kind == "unbounded" else 0)
    start, end = (*values, 0)[:2]
    if start is not None and end is not None and start >= 0 >= end and start != end:
        raise node.error("This frame starts after it ends. Write the earlier edge first.")
    if not in_rows and (start or end):
        kind = order[0].expr.type
        wanted = TIMESTAMP if kind == DATE else DOUBLE if float in map(type, values) else kind
        order = [replace(order[0], expr=cast(order[0].expr, wanted))]
    return Frame(in_rows, start, end), order


def _distance(scope: Scope, node: Node, order: Sequence[SortKey]) -> float:
    if len(order) != 1:
        raise node.error("A RANGE with a distance needs exactly one key in ORDER BY.")
    kind, amount = order[0].expr.type, scope.bind(node)
    if not (is_number(kind) or kind in (TIMESTAMP, DATE, INTERVAL)):
        raise node.error(f"The key of ORDER BY is {type_name(kind)}, which has no distances. Use ROWS.")
    fits = is_number(amount.type) if is_number(kind) else amount.type == INTERVAL
    if not (fits and isinstance(amount, Literal) and amount.value is not None and 0 <= amount.value < 2**61):
        example = "a number" if is_number(kind) else "a duration such as 1 HOUR"
        raise node.error(f"The key of ORDER BY is {type_name(kind)}, so write {example}, of zero or more.")
    distance: float = amount.value
    return distance


def _constant(scope: Scope, node: Node, what: str, least: int) -> int:
    value = scope.bind(node)
    if (
        not (isinstance(value, Literal) and value.type == BIGINT and least <= (value.value or 0) < 2**31)
        or value.value is None
    ):
        raise node.error(f"{what} must be a constant whole number{f' from {least}' * (least >= 0)}.")
    return int(value.value)


def _arguments(call: Node, *names: str, optional: int = 0) -> list[Node]:
    args = plain_arguments(call)
    if not len(names) - optional <= len(args) <= len(names):
        required = ", ".join(names[: len(names) - optional])
        rest = "".join(f" [, {name}]" for name in names[len(names) - optional :])
        raise call.error(f"Write {call[0].text}({required}{rest}).")
    return args


def _neighbour(scope: Scope, spec: Spec, call: Node, skips: bool) -> Expr:
    written, *rest = _arguments(call, "value", "offset", "default", optional=2)
    value, steps = scope.bind(written), _constant(scope, rest[0], "The offset", -(2**31)) if rest else 1
    steps = -steps if call[0].text.casefold() == "lag" else steps
    if not steps:
        return value
    if skips:
        found = spec.nth(value, Frame(True, None, -1) if steps < 0 else Frame(True, 1, None), steps, True)
        return scope.call("coalesce", found, scope.bind(rest[1])) if rest[1:] else found
    found = spec.nth(value, frame := Frame(True, steps, steps))
    if not rest[1:]:
        return found
    return scope.call(
        "case", scope.call("=", spec.count(frame), Literal(BIGINT, 0)), scope.bind(rest[1]), found
    )


def _ranking(scope: Scope, spec: Spec, call: Node) -> Expr:
    name, one, do = call[0].text.casefold(), Literal(BIGINT, 1), scope.call
    args = _arguments(call, *("buckets",) * (name == "ntile"))
    if name in RANKINGS:
        return spec.ranking(name)
    rows = spec.count(WHOLE_PARTITION)
    if name == "cume_dist":
        return do("/", scope.cast(spec.count(_UP_TO_PEERS) if spec.order else rows, DOUBLE), rows)
    if name == "percent_rank":
        return do(
            "/",
            scope.cast(do("-", spec.ranking("rank"), one), DOUBLE),
            do("greatest", do("-", rows, one), one),
        )
    buckets = Literal(BIGINT, _constant(scope, args[0], "The number of buckets", 1))
    before, size, larger = (
        do("-", spec.ranking("row_number"), one),
        do("/", rows, buckets),
        do("%", rows, buckets),
    )
    # The first `larger` buckets have one row more.
    early, late = do("/", before, do("+", size, one)), do("/", do("-", before, larger), size)
    return do("+", do("case", do("<", early, larger), early, late), one)
