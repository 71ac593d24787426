"""The QOS and QUALITY clauses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.events import DEFAULT_PRIORITY, LEAST_URGENT, MOST_URGENT, is_hidden
from gridcep.model.expr import Expr, Literal
from gridcep.model.qos import Qos, QualityTerm
from gridcep.model.time import MILLISECOND, UNITS, Period
from gridcep.model.types import DOUBLE, INTERVAL, is_number, type_name
from gridcep.plan.basic import Source
from gridcep.plan.graph import upstream
from gridcep.sql import literals
from gridcep.sql.binder import Binder, Extension, of_source
from gridcep.sql.relation import Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BITS = {f"{prefix}{unit}": size for prefix, size in _PREFIXES.items() for unit in ("bps", "bit/s")}
_EXAMPLES = {"latency": "2000 ms", "priority": "1", "memory": "10000 EVENTS", "bandwidth": "64 kbps"}


@dataclass
class _Range:
    """The whole numbers that the terms so far allow: microseconds, levels, events or bits a second."""

    least: int
    most: int | None
    excluded: frozenset[int] = frozenset()

    def narrow(self, comparison: str, value: float) -> None:
        if comparison in ("<", "<=", "="):
            most = math.ceil(value) - 1 if comparison == "<" else math.floor(value)
            self.most = most if self.most is None else min(self.most, most)
        if comparison in (">", ">=", "="):
            self.least = max(self.least, math.floor(value) + 1 if comparison == ">" else math.ceil(value))
        if comparison in ("<>", "!=") and value == int(value):
            self.excluded |= {int(value)}
        while self.most in self.excluded and self.most is not None:
            self.most -= 1
        while self.least in self.excluded:
            self.least += 1


def qos_of(node: Node) -> Qos:
    ranges: dict[str, _Range] = {}
    terms = node.all("qos_term")
    for at, term in enumerate(terms):
        dimension = _dimension(term[0])
        fresh = _Range(MOST_URGENT, LEAST_URGENT) if dimension == "priority" else _Range(1, None)
        allowed = ranges.setdefault(dimension, fresh)
        allowed.narrow(term[1].words, _amount(dimension, term[2]))
        if allowed.most is not None and allowed.most < allowed.least:
            raise _contradiction(dimension, terms[: at + 1])
    for term in terms:
        if ranges[_dimension(term[0])].most is None:
            example = f"{term[0].text} <= {_EXAMPLES[_dimension(term[0])]}"
            raise term.error(
                f"This sets no upper limit, so there is nothing to keep. Write one, such as {example}."
            )
    most = {dimension: allowed.most for dimension, allowed in ranges.items()}
    latency, bandwidth = most.get("latency"), most.get("bandwidth")
    return Qos(
        latency_ms=latency and latency / MILLISECOND,
        priority=_priority(ranges["priority"]) if "priority" in ranges else None,
        memory_events=most.get("memory"),
        bandwidth_bps=bandwidth and float(bandwidth),
        shed=_sheds(node),
        place=node.place,
    )


def _dimension(name: Node) -> str:
    if name.text.casefold() not in _EXAMPLES:
        hint = suggestion(name.text, _EXAMPLES) or " Use latency, priority, memory or bandwidth."
        raise name.error(f'QOS has no dimension "{name.text}".{hint}')
    return name.text.casefold()


def _amount(dimension: str, amount: Node) -> float:
    if amount[0].kind == "duration" and dimension == "latency":
        return literals.duration(amount[0])
    unit = "/".join(name.text for name in amount.names)
    sizes = {
        "latency": UNITS.get(literals.time_unit(unit) or "", Period()).micros,
        "priority": {"": 1}.get(unit),
        "memory": {"": 1, "event": 1, "events": 1}.get(unit.casefold()),
        # A capital B would mean bytes.
        "bandwidth": None if "Bps" in unit else _BITS.get(unit.casefold()),
    }
    size = sizes[dimension]
    if not size or amount[0].kind != "NUMBER":
        raise amount.error(f"Write {dimension} like {_EXAMPLES[dimension]}.")
    value = float(literals.number(amount[0]).value) * size
    if value >= 2**62:
        raise amount.error("This number is too large.")
    return round(value, 6)


def _contradiction(dimension: str, terms: Sequence[Node]) -> ProgramError:
    same = [term.label for term in terms if term[0].text.casefold() == dimension]
    note = f" Priorities go from {MOST_URGENT}, the most urgent, to {LEAST_URGENT}." * (
        dimension == "priority"
    )
    return terms[-1].error(f"No {dimension} can satisfy {' AND '.join(same[-5:])}.{note}")


def _priority(allowed: _Range) -> int:
    """The allowed level nearest to the default."""
    levels = set(range(allowed.least, (allowed.most or LEAST_URGENT) + 1)) - allowed.excluded
    return min(sorted(levels), key=lambda level: abs(level - DEFAULT_PRIORITY))


def _sheds(node: Node) -> bool:
    for policy in node.inside("overload"):
        if policy.text.upper() != "SHED":
            raise policy.error("Write ON OVERLOAD SHED, or leave it out to slow the producer instead.")
    return node.find("overload") is not None


def _qos(binder: Binder, relation: Relation, node: Node) -> Relation:
    if binder.qos.place is not None:
        raise node.error("A query has one QOS clause. Join the requirements with AND.")
    binder.qos = qos_of(node)
    return relation


def _quality(binder: Binder, relation: Relation, node: Node) -> Relation:
    if binder.quality:
        raise node.error("A query has one QUALITY clause. Join the requirements with AND.")
    raw = [stage for stage in upstream([relation.stage]) if isinstance(stage, Source) and not stage.is_table]
    if not raw:
        raise node.error("QUALITY is about the sources of a stream, and this query reads only tables.")
    scopes = [binder.scope(of_source(source).qualified(source.name)) for source in raw]
    for term in node:
        if term[1].words in ("<>", "!="):
            raise term[1].error("Compare a metric with <, <=, =, >= or >.")
    binder.quality = tuple(
        QualityTerm(term[0].text.casefold(), term[1].words, _threshold(scopes, term[2]), term.place)
        for term in node
    )
    return relation


def _threshold(scopes: Sequence[Scope], node: Node) -> Expr:
    """Over the first raw stream that has the columns. It is a DOUBLE, and a duration is in milliseconds."""
    errors = []
    for scope in scopes:
        try:
            threshold = scope.bind(node)
        except ProgramError as error:
            errors.append(error)
            continue
        if any(map(is_hidden, threshold.columns())):
            raise node.error("A threshold can read only the columns of the raw stream.")
        if threshold.type == INTERVAL:
            return scope.call("/", threshold, Literal(INTERVAL, MILLISECOND))
        if not is_number(threshold.type):
            raise node.error(
                f"A threshold is a number or a duration, but this is {type_name(threshold.type)}."
            )
        return scope.cast(threshold, DOUBLE)
    raise errors[0]


EXTENSION = Extension(clauses={"qos": _qos, "quality": _quality})
