"""A row pattern, its variables, and the expressions that read them."""

from collections.abc import Iterator
from dataclasses import replace

from gridcep.compute.aggregates import is_aggregate
from gridcep.model.events import is_hidden
from gridcep.model.expr import Aggregate, Classifier, Expr, MatchNumber, Navigate
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.pattern import (
    Alternation,
    Anchor,
    Concatenation,
    Exclusion,
    Pattern,
    Permutation,
    Quantified,
    Variable,
)
from gridcep.sql import event_model, literals
from gridcep.sql.names import nearest
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.resolver import Environment
from gridcep.sql.scope import Scope, plain_arguments
from gridcep.sql.syntax import Node, branch

_NAVIGATIONS = ("prev", "next", "first", "last")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
# Stands for every row of the match.
_ANY = ""


def label(name: Node) -> str:
    """A variable's name as CLASSIFIER gives it."""
    return name.text if name.kind == "QUOTED" else name.text.upper()


def pattern_of(node: Node) -> Pattern:
    match node.kind:
        case "row_variable":
            if not node[0].text:
                raise node.error("A name cannot be empty.")
            return Variable(label(node[0]))
        case "row_start" | "row_end":
            return Anchor(node.kind == "row_start")
        case "row_alternation":
            return Alternation(tuple(map(pattern_of, node)))
        case "row_permutation":
            return Permutation(tuple(map(pattern_of, node)))
        case "row_exclusion":
            return Exclusion(pattern_of(node[0]))
        case "row_quantified":
            return Quantified(pattern_of(node[0]), *_repeats(node[1]), greedy=not node.find("reluctant"))
    return Concatenation(tuple(map(pattern_of, node)))


def _repeats(quantifier: Node) -> tuple[int, int | None]:
    if quantifier.words in _SIGNS:
        return _SIGNS[quantifier.words]
    low, high = quantifier[1], quantifier[-2]
    least = literals.whole_number(low, "The number of repeats") if low.kind == "NUMBER" else 0
    most = literals.whole_number(high, "The largest number of repeats", 1) if high.kind == "NUMBER" else None
    if most is not None and most < least:
        raise quantifier.error(f"At least {least} and at most {most} cannot both hold.")
    return least, most


def occurrences(pattern: Pattern, repeats: bool = False) -> Iterator[tuple[str, bool]]:
    """Each variable where it stands, and whether a quantifier repeats it there."""
    match pattern:
        case Variable(name):
            yield name, repeats
        case Quantified(part, _, most):
            yield from occurrences(part, repeats or most != 1)
        case Exclusion(part):
            yield from occurrences(part, repeats)
        case Concatenation(parts) | Alternation(parts) | Permutation(parts):
            for part in parts:
                yield from occurrences(part, repeats)


class Variables:
    """The variables of a pattern, and the unions of them that SUBSET names."""

    def __init__(self, pattern: Pattern, recognize: Node) -> None:
        self.primary = tuple(dict.fromkeys(name for name, _ in occurrences(pattern)))
        self.members: dict[str, tuple[str, ...]] = {_ANY: (), **{name: (name,) for name in self.primary}}
        for subset in recognize.inside("subsets"):
            if label(subset[0]) in self.members:
                raise subset[0].error(f'"{subset[0].text}" already names a variable or a subset.')
            self.members[label(subset[0])] = tuple(dict.fromkeys(map(self.in_pattern, subset.children[1:])))

    def in_pattern(self, name: Node) -> str:
        if label(name) not in self.primary:
            raise name.error(f'The pattern has no variable "{name.text}".{nearest(name, self.primary)}')
        return label(name)

    def known(self, name: Node) -> str:
        """A variable or a subset."""
        return label(name) if name.text and label(name) in self.members else self.in_pattern(name)


class PatternScope(Scope):
    """The scope of MEASURES, or of the DEFINE of one variable. The relation must be settled."""

    def __init__(
        self, environment: Environment, relation: Relation, variables: Variables, defined: str | None = None
    ) -> None:
        super().__init__(environment, relation)
        self._variables = variables
        self._defined = defined
        # Inside a navigation or an aggregate: its call, and the variables that its columns name.
        self._within: Node | None = None
        self._labels: set[str] = set()

    def read(self, attribute: Attribute, node: Node) -> Expr:
        return self._at(_ANY, attribute.expr, node)

    def dot(self, node: Node) -> Expr:
        base, name = node
        if base.kind == "column" and (label(base[0]) in self._variables.members or not self.find(base[0])):
            return self._at(self._variables.known(base[0]), self.attribute(name).expr, node)
        return super().dot(node)

    def members(self, qualifier: Node) -> list[Attribute]:
        return []

    def event_attribute(self, function: str, node: Node) -> Expr:
        alias = event_model.event_alias(node)
        found = [known.expr for known in self.relation.attributes if known.name == f"${function}"]
        if len(found) != 1:
            raise node.error(f"The {function} of these rows is not known here. Read it in a subquery.")
        return self._at(self._variables.known(alias) if alias else _ANY, found[0], node)

    def function(self, node: Node) -> Expr:
        call, final = (node, False) if node.kind == "function" else (node[0], node.kind == "final")
        name = call[0].text.casefold()
        if final and self._defined is not None:
            raise node.error("DEFINE cannot use FINAL: it sees only the rows matched so far.")
        if name in _NAVIGATIONS and (call is node or name in ("first", "last")):
            return self._navigation(call, final)
        if is_aggregate(name):
            return self._aggregate(call, final)
        if call is not node:
            raise node.error(f"{node.kind.upper()} goes only with FIRST, LAST and aggregates.")
        if name == "classifier":
            args = plain_arguments(call)
            if len(args) > 1 or (args and args[0].kind != "column"):
                raise call.error("CLASSIFIER takes nothing, or the name of a variable or a subset.")
            return self._at(self._variables.known(args[0][0]) if args else _ANY, Classifier(TEXT), call)
        if name == "match_number" and len(call.children) > 1:
            raise call.error("MATCH_NUMBER takes no arguments.")
        if name == "match_rowtime":
            return self._rowtime(call)
        return MatchNumber(BIGINT) if name == "match_number" else super().function(node)

    def _rowtime(self, call: Node) -> Expr:
        args = plain_arguments(call)
        if len(args) > 1 or any(arg.kind != "column" or not self.attribute(arg[0]).is_time for arg in args):
            raise call.error("MATCH_ROWTIME takes nothing, or the name of the time column.")
        for attribute in self.relation.attributes:
            if attribute.is_time and not is_hidden(attribute.name):
                return self._at(_ANY, attribute.expr, call)
        raise call.error("These events have no time column. Name one in ORDER BY.")

    def _at(self, variable: str, expr: Expr, node: Node) -> Expr:
        """A value of a variable's row: the last so far, unless a navigation or an aggregate says which."""
        if self._within is None:
            return self._navigate(expr, variable)
        self._labels.add(variable)
        if len(self._labels) > 1:
            raise node.error(f"All columns inside {self._within[0].text}() must belong to the same variable.")
        return expr

    def _navigate(self, expr: Expr, variable: str, first: bool = False, logical: int = 0) -> Navigate:
        variables = self._variables.members[variable]
        # While a variable is being defined, its last row is the current one.
        if self._defined in variables and not first and not logical:
            variables = ()
        return Navigate(expr.type, (expr,), variables, first, logical)

    def _enter(self, call: Node) -> None:
        if self._within is not None:
            raise call.error(
                f"{call[0].text}() cannot stand inside {self._within[0].text}(). "
                "Only FIRST or LAST can be nested, as the whole first argument of PREV or NEXT."
            )
        self._within, self._labels = call, set()

    def _navigation(self, call: Node, final: bool) -> Navigate:
        name, args = call[0].text.casefold(), plain_arguments(call)
        if not 1 <= len(args) <= 2:
            raise call.error(f"{name.upper()} takes an expression, and perhaps a number of rows.")
        is_physical = name in ("prev", "next")
        offset = literals.whole_number(args[1], "The number of rows") if len(args) > 1 else int(is_physical)
        if is_physical and self._within is None and _is_logical(args[0]):
            start = self.bind(args[0])
            assert isinstance(start, Navigate)
        else:
            self._enter(call)
            expr = self.bind(args[0])
            self._within = None
            if not self._labels:
                raise call.error(f"{name.upper()} must read a column or CLASSIFIER().")
            start = self._navigate(expr, self._labels.pop(), name == "first", 0 if is_physical else offset)
        return (
            replace(start, physical=offset if name == "next" else -offset)
            if is_physical
            else replace(start, final=final)
        )

    def _aggregate(self, call: Node, final: bool) -> Aggregate:
        self._enter(call)
        star = call.find("star")
        if star and star.children and star[0].kind == "column":
            self._labels.add(self._variables.known(star[0][0]))
            if call[0].text.casefold() == "count":
                call = branch(call, call.kind, [child for child in call if child is not star])
        with call.blamed():
            bound = self.aggregate_call(call)
        self._within = None
        return replace(bound, variables=self._variables.members[next(iter(self._labels), _ANY)], final=final)


def _is_logical(node: Node) -> bool:
    call = node[0] if node.kind in ("running", "final") else node
    return call.kind == "function" and call[0].text.casefold() in ("first", "last")
