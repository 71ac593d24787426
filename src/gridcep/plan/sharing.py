"""Lets rules that differ only in a filter share their scan.

Sibling filters are put under a tree of shared ones. A shared filter keeps what any rule below it could
want, judged by comparisons with constants, so most events are dropped once instead of once for each rule.
Every rule still applies its own filter, so the tree can only change the cost.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from gridcep.model.events import SEQ, TIME
from gridcep.model.expr import Call, Column, Expr, Literal, Named
from gridcep.model.types import BOOLEAN
from gridcep.plan.basic import Select
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

# The most filters that are left to scan the same events.
FAN_OUT = 6
# A subject that fewer than one rule in this many compare is not worth a branch.
_LEAST_SHARE = 32
_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedFilter(Select):
    """Drops only events that the filters it feeds would drop, so their ids and saved state ignore it."""

    rules: int = field(compare=False)

    @property
    def lineage(self) -> str:
        return self.inputs[0].lineage

    def describe(self) -> str:
        return f"shared filter for {self.rules} rules on {self.label}"


@dataclass(frozen=True)
class _Span:
    """Where a value must lie: among `values` if there are any, and between inclusive bounds. None is open."""

    low: Any = None
    high: Any = None
    values: frozenset[Any] = frozenset()

    def order(self) -> tuple[Any, ...]:
        return (not self.values, self.low is not None, self.low, self.high is None, self.high)


# What a condition requires of each subject, which is an expression that it compares with constants.
_Guard: TypeAlias = dict[Expr, _Span]
_Rule: TypeAlias = tuple[Select, _Guard]


def share_scans(plan: Plan) -> Plan:
    siblings: dict[str, list[Select]] = defaultdict(list)
    for stage in plan.stages:
        if isinstance(stage, Select) and stage.where is not None:
            siblings[stage.inputs[0].id].append(stage)
    crowded = {source: filters for source, filters in siblings.items() if len(filters) > FAN_OUT}
    if not crowded:
        return plan

    rebuilt: dict[str, Stage] = {}
    feeders: dict[str, Stage] = {}
    for stage in plan.stages:
        inputs = (feeders[stage.id],) if stage.id in feeders else tuple(rebuilt[s.id] for s in stage.inputs)
        rebuilt[stage.id] = stage if inputs == stage.inputs else replace(stage, inputs=inputs)
        if stage.id in crowded:
            rules = [(each, _guard(each.where)) for each in crowded[stage.id]]
            _branch(rebuilt[stage.id], {}, rules, feeders)
    return replace(plan, queries=tuple(replace(q, stage=rebuilt[q.stage.id]) for q in plan.queries))


def _branch(source: Stage, known: _Guard, rules: Sequence[_Rule], feeders: dict[str, Stage]) -> None:
    """Feeds `rules` from `source`, whose events all satisfy `known`."""
    hull = _hull([guard for _, guard in rules])
    if len(rules) > 1 and hull != known:
        source = _shared_filter(source, hull, len(rules))
    groups = _divide(rules, hull) if len(rules) > FAN_OUT else []
    if len(groups) > 1:
        for group in groups:
            _branch(source, hull, group, feeders)
    else:
        feeders.update((stage.id, source) for stage, _ in rules)


def _divide(rules: Sequence[_Rule], hull: _Guard) -> list[list[_Rule]]:
    """Groups of rules that want similar events."""
    # A subject on which all agree cannot tell them apart.
    uses = Counter(s for _, guard in rules for s, span in guard.items() if span != hull.get(s))
    if max(uses.values(), default=0) < max(2, len(rules) // _LEAST_SHARE):
        return []
    # Equalities first: unlike thresholds, they send an event down one branch only.
    equalities = Counter(s for _, guard in rules for s, span in guard.items() if span.values and s in uses)
    subject = max(uses, key=lambda candidate: (uses[candidate], equalities[candidate]))
    kinds: dict[object, list[_Rule]] = defaultdict(list)
    for rule in rules:
        span = rule[1].get(subject)
        kinds[span and (bool(span.values), span.low is None, span.high is None)].append(rule)
    if len(kinds) > 1:
        return list(kinds.values())

    alike: dict[_Span, list[_Rule]] = defaultdict(list)
    for rule in rules:
        alike[rule[1][subject]].append(rule)
    spans = sorted(alike, key=_Span.order)
    size = -(-len(spans) // FAN_OUT)
    return [[r for span in spans[at : at + size] for r in alike[span]] for at in range(0, len(spans), size)]


def _guard(condition: Expr | None) -> _Guard:
    """Something that every event for which `condition` is true satisfies."""
    if not isinstance(condition, Call):
        return {}
    if condition.function == "or":
        return _hull([_guard(part) for part in condition.args])
    if condition.function != "and":
        return _comparison(condition)
    guard: _Guard = {}
    for part in condition.args:
        for subject, span in _guard(part).items():
            guard[subject] = _narrow(guard[subject], span) if subject in guard else span
    return guard


def _comparison(call: Call) -> _Guard:
    if call.function not in (*_MIRRORED, "in"):
        return {}
    function, (subject, *others) = call.function, call.args
    if isinstance(subject, Literal) and function != "in":
        function, subject, others = _MIRRORED[function], others[0], [subject]
    values = [other.value for other in others if isinstance(other, Literal) and other.type == subject.type]
    # NaN has no place in an order.
    if len(values) < len(others) or not all(isinstance(v, int | float | str) and v == v for v in values):
        return {}
    if function in ("=", "in"):
        return {subject: _Span(min(values), max(values), frozenset(values))}
    return {subject: _Span(low=values[0]) if function.startswith(">") else _Span(high=values[0])}


def _narrow(one: _Span, other: _Span) -> _Span:
    """A span that holds what lies in both."""
    if one.values or other.values:
        return one if one.values else other
    low = max((bound for bound in (one.low, other.low) if bound is not None), default=None)
    high = min((bound for bound in (one.high, other.high) if bound is not None), default=None)
    return _Span(low, high)


def _hull(guards: Sequence[_Guard]) -> _Guard:
    """What follows from each of the guards."""
    hull = {}
    for subject in guards[0]:
        spans = [span for guard in guards if (span := guard.get(subject))]
        if len(spans) < len(guards):
            continue
        lows, highs = [span.low for span in spans], [span.high for span in spans]
        values = [span.values for span in spans]
        wide = _Span(
            None if None in lows else min(lows),
            None if None in highs else max(highs),
            frozenset().union(*values) if all(values) else frozenset(),
        )
        if wide != _Span():
            hull[subject] = wide
    return hull


def _shared_filter(source: Stage, guard: _Guard, rules: int) -> SharedFilter:
    # Numbers first: they are cheaper to compare than text, and later terms may then be spared.
    ordered = sorted(guard.items(), key=lambda item: bool(item[1].values))
    terms = tuple(term for subject, span in ordered for term in _terms(subject, span))
    passed = [column for column in source.schema if column.name not in (TIME, SEQ)]
    return SharedFilter(
        inputs=(source,),
        columns=tuple(Named(column.name, Column(column.type, column.name)) for column in passed),
        where=terms[0] if len(terms) == 1 else Call(BOOLEAN, terms, "and"),
        label=", ".join(sorted({name for subject in guard for name in subject.columns()})),
        rules=rules,
    )


def _terms(subject: Expr, span: _Span) -> Iterable[Expr]:
    def compare(function: str, *values: object) -> Expr:
        return Call(BOOLEAN, (subject, *(Literal(subject.type, value) for value in values)), function)

    if span.values:
        yield compare("=" if len(span.values) == 1 else "in", *sorted(span.values))
        return
    if span.low is not None:
        yield compare(">=", span.low)
    if span.high is not None:
        yield compare("<=", span.high)
