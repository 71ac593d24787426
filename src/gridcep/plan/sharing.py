"""Lets rules that differ only in a filter share their scan.

Sibling filters are put under a tree of shared ones. A shared filter keeps what any rule below it could
want, judged by comparisons with constants, so most events are dropped once instead of once for each rule.
Every rule still applies its own filter, so the tree can only change the cost.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeAlias, TypeVar

from gridcep.compute.python_calls import calls_python
from gridcep.model.events import CLOCK, SEQ, TIME
from gridcep.model.expr import Call, Column, Expr, Literal, Named, connected
from gridcep.model.types import BOOLEAN
from gridcep.plan.basic import Select
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

# The most filters that are left to scan the same events.
FAN_OUT = 6
# A subject that fewer than one rule in this many compare is not worth a branch.
_LEAST_SHARE = 32
# The most alternatives in a shared filter; beyond that it tests only what they have in common.
_MOST_ALTERNATIVES = 4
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

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        return bool(self.values), self.low is None, self.high is None

    def order(self) -> tuple[Any, ...]:
        return (not self.values, self.low is not None, self.low, self.high is None, self.high)


# What a condition requires of each subject, which is an expression that it compares with constants.
_Guard: TypeAlias = dict[Expr, _Span]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _Rule:
    stage: Select
    # An event that passes satisfies one of the alternatives, and so their hull.
    alternatives: list[_Guard]
    hull: _Guard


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
        # Shared filters change no id, which spares working them out again.
        vars(rebuilt[stage.id])["id"] = stage.id
        if stage.id in crowded:
            _branch(rebuilt[stage.id], [{}], list(map(_rule, crowded[stage.id])), feeders)
    return replace(plan, queries=tuple(replace(q, stage=rebuilt[q.stage.id]) for q in plan.queries))


def _rule(stage: Select) -> _Rule:
    alternatives = _alternatives(stage.where)
    return _Rule(stage, alternatives, _hull(alternatives))


def _branch(source: Stage, known: list[_Guard], rules: Sequence[_Rule], feeders: dict[str, Stage]) -> None:
    """Feeds `rules` from `source`, whose events all satisfy one of `known`."""
    wanted = _merged([guard for rule in rules for guard in rule.alternatives])
    if len(rules) > 1 and all(wanted) and any(guard not in wanted for guard in known):
        source, known = _shared_filter(source, wanted, len(rules)), wanted
    groups = _divide(rules) if len(rules) > FAN_OUT else []
    if len(groups) > 1:
        for group in groups:
            _branch(source, known, group, feeders)
    else:
        feeders.update((rule.stage.id, source) for rule in rules)


def _divide(rules: Sequence[_Rule]) -> list[list[_Rule]]:
    """Groups of rules that want similar events."""
    subject = _telling_subject([rule.hull for rule in rules])
    if subject is None:
        return _grouped(rules, lambda rule: frozenset(map(_shape, rule.alternatives)))
    kinds = _grouped(rules, lambda rule: subject in rule.hull and rule.hull[subject].kind)
    if len(kinds) > 1:
        return kinds
    alike = _grouped(rules, lambda rule: rule.hull[subject])
    alike.sort(key=lambda group: group[0].hull[subject].order())
    size = -(-len(alike) // FAN_OUT)
    return [list(chain.from_iterable(alike[at : at + size])) for at in range(0, len(alike), size)]


def _telling_subject(guards: Sequence[_Guard]) -> Expr | None:
    """The subject that most guards compare, among those on which they differ."""
    hull = _hull(guards)
    uses = Counter(
        subject for guard in guards for subject, span in guard.items() if span != hull.get(subject)
    )
    if max(uses.values(), default=0) < max(2, len(guards) // _LEAST_SHARE):
        return None
    # Equalities first: unlike thresholds, they send an event down one branch only.
    equalities = Counter(subject for guard in guards for subject, span in guard.items() if span.values)
    return max(uses, key=lambda subject: (uses[subject], equalities[subject]))


def _grouped(items: Iterable[_Item], key: Callable[[_Item], object]) -> list[list[_Item]]:
    groups: dict[object, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _shape(guard: _Guard) -> object:
    return frozenset((subject, span.kind) for subject, span in guard.items())


def _merged(guards: Sequence[_Guard]) -> list[_Guard]:
    """A few guards, one of which holds wherever one of these does. An empty guard always holds."""
    merged = [_hull(alike) for alike in _grouped(guards, _shape)]
    return merged if all(merged) and len(merged) <= _MOST_ALTERNATIVES else [_hull(merged)]


def _alternatives(condition: Expr | None) -> list[_Guard]:
    """Every event for which `condition` is true satisfies one of these."""
    if not isinstance(condition, Call):
        return [{}]
    if condition.function == "or":
        return _merged([guard for part in condition.args for guard in _alternatives(part)])
    if condition.function != "and":
        return [_comparison(condition)]
    guards: list[_Guard] = [{}]
    for others in map(_alternatives, condition.args):
        guards = _merged([_both(guard, other) for guard in guards for other in others])
    return guards


def _both(one: _Guard, other: _Guard) -> _Guard:
    return one | other | {subject: _narrow(one[subject], other[subject]) for subject in one.keys() & other}


def _comparison(call: Call) -> _Guard:
    if call.function not in (*_MIRRORED, "in"):
        return {}
    function, (subject, *others) = call.function, call.args
    if isinstance(subject, Literal) and function != "in":
        function, subject, others = _MIRRORED[function], others[0], [subject]
    values = [other.value for other in others if isinstance(other, Literal) and other.type == subject.type]
    if not _is_steady(subject):
        return {}
    # NaN has no place in an order.
    if len(values) < len(others) or not all(isinstance(v, int | float | str) and v == v for v in values):
        return {}
    if function in ("=", "in"):
        return {subject: _Span(min(values), max(values), frozenset(values))}
    return {subject: _Span(low=values[0]) if function.startswith(">") else _Span(high=values[0])}


def _is_steady(subject: Expr) -> bool:
    """The clock, or a user's function, may give another value when it is read again."""
    return CLOCK not in subject.columns() and not calls_python(subject)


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


def _shared_filter(source: Stage, guards: Sequence[_Guard], rules: int) -> SharedFilter:
    alternatives = [
        connected("and", [t for item in guard.items() for t in _terms(*item)]) for guard in guards
    ]
    where = connected("or", alternatives)
    passed = [column for column in source.schema if column.name not in (TIME, SEQ)]
    return SharedFilter(
        inputs=(source,),
        columns=tuple(Named(column.name, Column(column.type, column.name)) for column in passed),
        where=where,
        label=", ".join(sorted(where.columns())),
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
