"""What each query demands of the sources of a stream."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

from gridcep.model.errors import ProgramError
from gridcep.model.expr import Call, Column, Expr, Literal
from gridcep.model.qos import BELOW_QUALITY, QualityTerm
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, upstream

# For each term of a policy, its threshold for one target at one time. None asks for nothing.
Limits: TypeAlias = list[float | None]

_COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}
# Shortfalls are whole thousandths of the threshold, so that equal ones compare equal.
_LARGEST_SHORTFALL = 100_000


@dataclass(frozen=True)
class Demand:
    """A query that reads the stream. One without a policy is content with any source."""

    query: str
    priority: int
    terms: tuple[QualityTerm, ...]

    @property
    def first_limits(self) -> Limits:
        """Before a target's first event: the strictest that each threshold is known to get."""
        return [_strictest_known(term, term.threshold) for term in self.terms]


def raw_streams(query: Query) -> list[Source]:
    sources = (stage for stage in upstream([query.stage]) if isinstance(stage, Source))
    return [source for source in sources if not source.is_table and not source.built_in]


def demands_by_stream(plan: Plan, queries: Sequence[Query]) -> dict[str, list[Demand]]:
    """A dynamic term binds only the streams that have the columns of its threshold."""
    demands: dict[str, list[Demand]] = {}
    for query in queries:
        priority = query.qos.priority or plan.priorities[query.stage.id]
        for stream in raw_streams(query):
            terms = tuple(term for term in query.quality if _fits(term.threshold, stream))
            demands.setdefault(stream.name, []).append(Demand(query.name, priority, terms))
    return demands


def marked(plan: Plan) -> Plan:
    """The plan in which the results of queries with a policy say whether they are below quality."""
    for query in plan.queries:
        if query.quality and BELOW_QUALITY in map(str.casefold, query.stage.schema.names):
            raise ProgramError(
                f'gridcep adds "{BELOW_QUALITY}" to {query.name}. Rename that column.', query.place
            )
    return replace(plan, queries=tuple(replace(query, marked=bool(query.quality)) for query in plan.queries))


def meets(term: QualityTerm, value: float | None, limit: float | None) -> bool:
    """A source that says nothing of a metric does not meet a threshold on it."""
    return limit is None or (value is not None and _COMPARISONS[term.comparison](value, limit))


def failures(demand: Demand, limits: Limits, metrics: Mapping[str, float]) -> list[tuple[QualityTerm, float]]:
    return [
        (term, limit)
        for term, limit in zip(demand.terms, limits, strict=True)
        if limit is not None and not meets(term, metrics.get(term.metric), limit)
    ]


def shortfall(value: float | None, limit: float) -> int:
    if value is None:
        return _LARGEST_SHORTFALL
    return round(min(_LARGEST_SHORTFALL, 1000 * abs(value - limit) / (abs(limit) or 1)))


def stricter(term: QualityTerm, earlier: float | None, later: float | None) -> float | None:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if term.comparison == "=":
        return later
    return min(earlier, later) if is_upper_bound(term) else max(earlier, later)


def is_upper_bound(term: QualityTerm) -> bool:
    return term.comparison.startswith("<")


def spell(term: QualityTerm, limit: float | None) -> str:
    return f"any {term.metric}" if limit is None else f"{term.metric} {term.comparison} {limit:g}"


def _fits(threshold: Expr, stream: Source) -> bool:
    columns = {(column.name, column.type) for column in stream.columns}
    return all((part.name, part.type) in columns for part in threshold.walk() if isinstance(part, Column))


def _strictest_known(term: QualityTerm, expr: Expr) -> float | None:
    if isinstance(expr, Literal):
        return float(expr.value) if isinstance(expr.value, int | float) else None
    if not isinstance(expr, Call):
        return None
    values = [_strictest_known(term, arg) for arg in expr.args]
    match expr.function, values:
        case "cast", [value, *_]:
            return value
        case "/", [float(value), float(divisor)] if divisor > 0 and isinstance(expr.args[1], Literal):
            return value / divisor
        case "greatest" | "least" as function, _ if None not in values:
            return (max if function == "greatest" else min)(value for value in values if value is not None)
        case "case", _:
            return reduce(partial(stricter, term), [*values[1::2], values[-1]])
    return None
