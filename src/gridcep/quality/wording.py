"""A policy as SQL text: reading it, replacing it, and loosening it to what the sources can give."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from gridcep.model.errors import ProgramError
from gridcep.model.expr import Call
from gridcep.model.qos import QualityTerm
from gridcep.model.types import INTERVAL
from gridcep.plan.graph import Query
from gridcep.quality.policies import is_upper_bound
from gridcep.sql.lexer import document
from gridcep.sql.parser import parse_tree
from gridcep.sql.syntax import Node

_DURATIONS = ("interval", "latency")
_SIGNIFICANT_DIGITS = 3


def policy_text(query: Query) -> str:
    return " AND ".join(term.source for term in _clause(query.text) or ())


def with_policy(statement: str, policy: str) -> str:
    """The statement with another QUALITY clause, or with none if `policy` is empty."""
    clause = _clause(statement)
    before, after = (statement[: clause.start], statement[clause.end :]) if clause else (statement, "")
    if not policy.strip():
        return before.rstrip() + after
    if policy.split()[0].upper() == "QUALITY":
        policy = policy.lstrip()[len("QUALITY") :]
    return f"{before.rstrip()}\nQUALITY {_checked(policy)}{after}"


def loosened(query: Query, offers: Mapping[int, float | None]) -> str:
    """`offers` has the worst value on offer for each term, by its index, that is not met."""
    written = _clause(query.text) or ()
    terms = (
        _loosened(term, node, offers[index]) if index in offers else node.source
        for index, (term, node) in enumerate(zip(query.quality, written, strict=True))
    )
    return " AND ".join(filter(None, terms))


def _loosened(term: QualityTerm, node: Node, offer: float | None) -> str:
    """A dynamic threshold stays as it is wherever it can be met."""
    if offer is None:
        return ""
    metric, threshold = node[0].source, term.threshold
    if term.comparison == "=":
        return f"{metric} = {offer!r}"
    upper = is_upper_bound(term)
    bound = f"{_rounded(offer, up=upper):.12g}"
    if not threshold.columns():
        bound += " MILLISECONDS" if term.metric in _DURATIONS and bound.isdecimal() else ""
    else:
        if isinstance(threshold, Call) and threshold.args[0].type == INTERVAL:
            bound = f"{math.ceil(offer) if upper else math.floor(offer)} MILLISECONDS"
        bound = f"{'greatest' if upper else 'least'}({node[2].source}, {bound})"
    return f"{metric} {'<=' if upper else '>='} {bound}"


def _rounded(value: float, *, up: bool) -> float:
    """Few digits, and on the side on which the source still qualifies."""
    nearest = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    if nearest == value or (nearest > value) == up:
        return nearest
    step = 10.0 ** (math.floor(math.log10(abs(value))) - _SIGNIFICANT_DIGITS + 1)
    return nearest + step if up else nearest - step


def _checked(policy: str) -> str:
    """Nothing but terms, so that a policy cannot bring another clause or statement along."""
    try:
        tree = parse_tree(document(f"SELECT 1 QUALITY\n{policy}", "policy"))
    except ProgramError as error:
        place = error.place and replace(error.place, line=max(1, error.place.line - 1))
        raise ProgramError(error.message, place) from None
    clauses = tree[0].inside("clauses")
    if len(tree.children) > 1 or len(clauses) != 1:
        raise ProgramError("Write only a policy, such as: accuracy < 3 AND interval <= 2 SECONDS.")
    return " AND ".join(term.source for term in clauses[0])


@lru_cache(maxsize=1024)
def _clause(statement: str) -> Node | None:
    nodes = parse_tree(document(statement, "policy")).walk()
    return next((node for node in nodes if node.kind == "quality"), None)
