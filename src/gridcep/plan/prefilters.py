"""What a row says about a pattern's variables by itself, without any attempt."""

from collections.abc import Sequence

from gridcep.model.expr import (
    Aggregate,
    Call,
    Classifier,
    Expr,
    Literal,
    MatchNumber,
    Named,
    Navigate,
    conjuncts,
    connected,
)
from gridcep.model.types import BOOLEAN
from gridcep.plan.pattern import Alternation, Concatenation, Pattern, Quantified, Variable


def prefilters(definitions: Sequence[Named]) -> dict[str, Expr]:
    """For the variables that have one, a condition on input rows that every row they take fulfils."""
    found = {}
    for named in definitions:
        parts = [_on_own_row(part, named.name) for part in conjuncts(named.expr)]
        if local := [part for part in parts if part is not None]:
            found[named.name] = connected("and", local)
    return found


def relevance(
    pattern: Pattern, definitions: Sequence[Named], measures: Sequence[Named], skip_to: Sequence[str]
) -> Expr | None:
    """A condition on input rows such that dropping the rows that fail it changes no result, if there is one.

    That is so when the pattern's steps have a gap such as X*? between each two, and nothing looks at the
    gaps' rows: a row that fits no step, and does not break a gap, then only ever fills a gap.
    """
    parts = _flattened(pattern)
    steps = [_choices(part) for part in parts[::2]]
    between = gaps(pattern)
    names = {name for step in steps for name in step}
    tests = prefilters(definitions)
    if len(parts) % 2 == 0 or not all(steps) or None in between:
        return None
    if names & between or not names <= tests.keys() or not set(skip_to) <= names:
        return None
    fillers = [_on_own_row(named.expr, named.name) for named in definitions if named.name in between]
    looking = [*measures, *(named for named in definitions if named.name in names)]
    if None in fillers or not all(
        _ignores_gaps(part, names) for named in looking for part in named.expr.walk()
    ):
        return None
    no, yes = Literal(BOOLEAN, False), Literal(BOOLEAN, True)
    breaks = [Call(BOOLEAN, (filler, no, yes), "case") for filler in fillers if filler is not None]
    return connected("or", [*(tests[name] for name in sorted(names)), *breaks])


def gaps(pattern: Pattern) -> set[str | None]:
    """The variable of every second part, or None where that part is no gap."""
    return {_gap(part) for part in _flattened(pattern)[1::2]}


def _on_own_row(condition: Expr, variable: str) -> Expr | None:
    """The condition over plain columns, if it reads nothing but the row that is offered to `variable`."""

    def rule(part: Expr) -> Expr | None:
        if not isinstance(part, Navigate) or part.first or part.logical or part.physical:
            return None
        return part.args[0] if not part.variables or variable in part.variables else None

    plain = condition.rewrite(rule)
    of_match = any(isinstance(part, Navigate | Aggregate | Classifier | MatchNumber) for part in plain.walk())
    return None if of_match else plain


def _flattened(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, Concatenation):
        return [leaf for part in pattern.parts for leaf in _flattened(part)]
    return [pattern]


def _choices(step: Pattern) -> list[str]:
    """The variables of a step that takes exactly one row; none for any other."""
    parts = step.parts if isinstance(step, Alternation) else (step,)
    names = [part.name for part in parts if isinstance(part, Variable)]
    return names if len(names) == len(parts) else []


def _gap(pattern: Pattern) -> str | None:
    match pattern:
        case Quantified(Variable(name), 0, None):
            return name
    return None


def _ignores_gaps(expr: Expr, steps: set[str]) -> bool:
    if not isinstance(expr, Navigate | Aggregate):
        return True
    if isinstance(expr, Navigate) and (expr.physical or not expr.variables):
        return not expr.physical and not expr.logical
    return bool(expr.variables) and set(expr.variables) <= steps
