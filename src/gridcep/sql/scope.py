"""Expressions: from syntax to typed form, with names resolved."""

from gridcep.compute import functions
from gridcep.compute.aggregates import aggregate, aggregate_names, is_aggregate
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.expr import Aggregate, Expr, Literal
from gridcep.model.types import BIGINT, NULL
from gridcep.sql import event_model
from gridcep.sql.forms import FORMS
from gridcep.sql.resolver import Resolver
from gridcep.sql.syntax import Node, selects_of

_FUNCTIONS = frozenset(functions.function_names())
_PATTERN_FUNCTIONS = ("prev", "next", "classifier", "match_number", "match_rowtime")
# These need OVER.
WINDOW_FUNCTIONS = (
    "lag",
    "lead",
    "nth_value",
    "row_number",
    "rank",
    "dense_rank",
    "percent_rank",
    "cume_dist",
    "ntile",
)
# Flink's older spelling of windows, in GROUP BY and in the SELECT list.
GROUP_WINDOWS = tuple(
    f"{kind}{end}" for kind in ("tumble", "hop", "session") for end in ("", "_start", "_end", "_rowtime")
)
# What other dialects have.
_ADVICE = {
    **dict.fromkeys(GROUP_WINDOWS, " It goes with GROUP BY TUMBLE(ts, 1 HOUR), HOP or SESSION."),
    "unnest": " Write FROM stream CROSS JOIN UNNEST(array) AS u(item).",
    **dict.fromkeys(("approx_distinct", "approx_count_distinct"), " Write count(DISTINCT x)."),
    "now": " The clock's time is production_time().",
}
# What a call of an aggregate may hold beside its arguments.
_MODIFIERS = ("distinct", "star", "function_filter", "order_by", "within_group")
_KEEP_NULLS = (
    "list",
    "array_agg",
    "first",
    "last",
    "first_value",
    "last_value",
    "max_by",
    "min_by",
    "arg_max",
    "arg_min",
)


class Scope(Resolver):
    """Binds expressions over a relation. Subclasses give names and calls a meaning of their own."""

    def bind(self, node: Node) -> Expr:
        try:
            if node.kind == "column":
                return self.column(node)
            if node.kind == "dot":
                return self.dot(node)
            if node.kind in ("function", "running", "final"):
                return self.function(node)
            if node.kind == "over":
                return self.over(node)
            if query := _subquery_of(node):
                found = self.subquery(node, query)
                return self.call("not", found) if node.kind == "not_in" else found
            return FORMS[node.kind](self, node)
        except ProgramError as error:
            if error.place is None:
                raise node.error(error.message) from None
            raise

    def function(self, node: Node) -> Expr:
        if node.kind != "function":
            raise node.error(f"{node.kind.upper()} belongs in the MEASURES of MATCH_RECOGNIZE.")
        name = node[0].text.casefold()
        if name not in self.environment.functions and is_aggregate(name):
            return self.aggregate(node)
        args = plain_arguments(node)
        if name in self.environment.functions:
            function, result = self.environment.functions[name]
            return functions.python_call(name, function, result, [self.bind(arg) for arg in args])
        if name in event_model.FUNCTIONS or name == "proctime":
            return self.event_attribute(name.replace("proctime", "production_time"), node)
        if name in _PATTERN_FUNCTIONS:
            raise node.error(f"{name.upper()} belongs in the MEASURES or DEFINE of MATCH_RECOGNIZE.")
        if name in WINDOW_FUNCTIONS:
            raise node.error(f"{name}() needs a window, such as OVER (PARTITION BY meter ORDER BY ts).")
        if f"{name}()" in FORMS:
            return FORMS[f"{name}()"](self, node)
        if name not in _FUNCTIONS:
            known = [*_FUNCTIONS, *self.environment.functions, *event_model.FUNCTIONS, *aggregate_names()]
            hint = _ADVICE.get(name) or suggestion(
                name, sorted([*known, *_PATTERN_FUNCTIONS, *WINDOW_FUNCTIONS])
            )
            raise node[0].error(f'There is no function "{node[0].text}".{hint}')
        return self.call(name, *map(self.bind, args))

    def event_attribute(self, function: str, node: Node) -> Expr:
        return event_model.attribute(self, function, node)

    def aggregate(self, node: Node) -> Expr:
        raise node.error(
            f"{node[0].text}() sums up many rows, so it cannot stand here. "
            "Use it in SELECT, HAVING or MEASURES."
        )

    def over(self, node: Node) -> Expr:
        raise node.error(
            "OVER looks at other rows, so it cannot stand here. Use it in SELECT, or filter with QUALIFY."
        )

    def subquery(self, node: Node, query: Node) -> Expr:
        raise query.error(
            "A subquery with FROM cannot stand here. Use it in SELECT, WHERE or HAVING, or JOIN it."
        )

    def aggregate_call(self, node: Node) -> Aggregate:
        """An aggregate whose arguments are bound in this scope."""
        name, star = node[0].text.casefold(), node.find("star")
        if order := node.find("order_by", "within_group"):
            raise order.error("Here an aggregate takes its values in the order of their events.")
        if star and (name != "count" or star.children):
            raise star.error("Only count takes *, as count(*).")
        args = [self.bind(arg) for arg in node.children[1:] if arg.kind not in _MODIFIERS]
        if only := node.find("function_filter"):
            if name in _KEEP_NULLS:
                raise only.error(f"{name} does not take FILTER. Filter the rows with WHERE.")
            args[:1] = [
                self.call(
                    "case", self.condition(only[0]), *(args[:1] or [Literal(BIGINT, 1)]), Literal(NULL, None)
                )
            ]
        return aggregate(name, args, node.find("distinct") is not None, self.environment.timezone)


def _subquery_of(node: Node) -> Node | None:
    """The query with a FROM that this is, or that it asks with IN or EXISTS."""
    if node.kind == "exists" or (node.kind in ("in", "not_in") and len(node.children) == 2):
        node = node[-1]
    is_query = node.kind == "scalar_query" and any(select.find("from") for select in selects_of(node[0]))
    return node[0] if is_query else None


def plain_arguments(call: Node) -> list[Node]:
    """The arguments of a function that is no aggregate."""
    if extra := call.find(*_MODIFIERS):
        raise extra.error(f"{call[0].text}() is not an aggregate here, so it does not take this.")
    return list(call.children[1:])
