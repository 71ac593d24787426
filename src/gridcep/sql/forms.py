"""SQL's operators and special forms, as calls of plain functions."""

from collections.abc import Callable
from itertools import islice

from gridcep.model.expr import Expr, Literal
from gridcep.model.time import Period
from gridcep.model.types import BIGINT, BOOLEAN, DATE, INTERVAL, NULL, TEXT, TIMESTAMP
from gridcep.sql import limits, literals
from gridcep.sql.resolver import Resolver
from gridcep.sql.syntax import Node

Form = Callable[[Resolver, Node], Expr]

_CONSTANTS = {"NULL": Literal(NULL, None), "TRUE": Literal(BOOLEAN, True), "FALSE": Literal(BOOLEAN, False)}
_TRIMS = {"BOTH": "trim", "LEADING": "ltrim", "TRAILING": "rtrim"}


def shifted(scope: Resolver, moment: Expr, period: Period, times: int = 1) -> Expr:
    """Days and months follow the calendar."""
    if period.days or period.months:
        steps = (Literal(BIGINT, period.months * times), Literal(BIGINT, period.days * times))
        return scope.call("add_period", moment, *steps)
    return scope.call("+", moment, Literal(INTERVAL, period.micros * times))


def _binary(scope: Resolver, node: Node) -> Expr:
    left, sign, right = node
    operator = sign.words
    if operator == "+" and left.kind == "duration":
        left, right = right, left
    first = scope.bind(left)
    if operator in ("+", "-") and right.kind == "duration":
        period = literals.signed_period(right)
        # Months can be added to nothing but a time.
        if first.type in (TIMESTAMP, DATE) or (first.type == NULL and period.months):
            return shifted(scope, first, period, 1 if operator == "+" else -1)
    return scope.call(operator, first, scope.bind(right))


def _unary(scope: Resolver, node: Node) -> Expr:
    sign, operand = node
    if operand.kind == "number":
        return literals.number(operand[0], -1 if sign.words == "-" else 1)
    value = scope.bind(operand)
    # Negating checks the operand's type for either sign.
    negated = scope.call("neg", value)
    return negated if sign.words == "-" else value


def _repeated(scope: Resolver, node: Node, times: int) -> Expr:
    """An operand that is written once and used several times, which nesting would multiply."""
    expr = scope.bind(node)
    allowed = max(limits.EXPRESSION_SIZE // (times * max(1, node.depth)), 16)
    if any(islice(expr.walk(), allowed, None)):
        raise node.error("This expression is too large to repeat. Give it a name in a subquery.")
    return expr


def _between(scope: Resolver, node: Node) -> Expr:
    value = _repeated(scope, node[0], 2)
    low, high = scope.bind(node[1]), scope.bind(node[2])
    return scope.call("and", scope.call(">=", value, low), scope.call("<=", value, high))


def _is(scope: Resolver, node: Node) -> Expr:
    value, other = node
    if other.words == "NULL":
        return scope.call("is_null", scope.bind(value))
    return scope.call("not", scope.call("is_distinct", scope.condition(value), _CONSTANTS[other.words]))


def _case(scope: Resolver, node: Node) -> Expr:
    branches = node.all("case_when")
    subject = None if node[0].kind == "case_when" else _repeated(scope, node[0], len(branches))
    args: list[Expr] = []
    for test, result in branches:
        holds = scope.condition(test) if subject is None else scope.call("=", subject, scope.bind(test))
        args += [holds, scope.bind(result)]
    otherwise = node.find("case_else")
    return scope.call("case", *args, scope.bind(otherwise[0]) if otherwise else _CONSTANTS["NULL"])


def _cast(scope: Resolver, node: Node) -> Expr:
    value, target = node
    expr = scope.cast(scope.bind(value), literals.data_type(target))
    if len(target.children) > 1 and target[0].text.upper() in ("DECIMAL", "NUMERIC"):
        scale = literals.whole_number(target[2], "The scale", most=38) if len(target.children) > 2 else 0
        return scope.call("round", expr, Literal(BIGINT, scale))
    if len(target.children) > 1 and target.kind == "type" and expr.type == TEXT:
        return scope.call("left", expr, Literal(BIGINT, literals.whole_number(target[1], "The length")))
    return expr


def _moment(scope: Resolver, node: Node) -> Expr:
    is_date = node.kind == "date_literal"
    expr = scope.cast(Literal(TEXT, node[0].text), DATE if is_date else TIMESTAMP)
    if isinstance(expr, Literal) and expr.value is None:
        example = "DATE '2026-03-29'" if is_date else "TIMESTAMP '2026-03-29 14:30:00'"
        raise node.error(f"There is no such {'date' if is_date else 'time'}. Write it like {example}.")
    return expr


def _trim(scope: Resolver, node: Node) -> Expr:
    side, *characters, text = node
    return scope.call(_TRIMS[side.words], scope.bind(text), *map(scope.bind, characters))


def _function_from(scope: Resolver, node: Node) -> Expr:
    name, first, *rest = node
    function = name.text.casefold()
    if function in ("substring", "substr"):
        return scope.call("substring", scope.bind(first), *map(scope.bind, rest))
    if function == "trim" and len(rest) == 1:
        return scope.call("trim", scope.bind(rest[0]), scope.bind(first))
    if function == "extract" and len(rest) == 1:
        return scope.call("extract", _word(first), scope.bind(rest[0]))
    raise name.error(
        "Only EXTRACT(part FROM time), SUBSTRING and TRIM take FROM. Separate arguments by commas."
    )


def _function_to(scope: Resolver, node: Node) -> Expr:
    name, moment, unit = node
    if name.text.casefold() != "floor":
        raise name.error("Only FLOOR(time TO unit) takes TO.")
    return scope.call("date_trunc", Literal(TEXT, literals.time_unit(unit.text)), scope.bind(moment))


def _word(node: Node) -> Literal:
    if node.kind not in ("column", "string"):
        raise node.error("Name a part of the time, such as YEAR or HOUR.")
    return Literal(TEXT, node[0].text.casefold())


def _timestamp_diff(scope: Resolver, node: Node) -> Expr:
    if len(node.children) != 4:
        raise node.error("Write TIMESTAMPDIFF(unit, earlier, later).")
    return scope.call("date_diff", _word(node[1]), scope.bind(node[2]), scope.bind(node[3]))


def _timestamp_add(scope: Resolver, node: Node) -> Expr:
    if len(node.children) != 4:
        raise node.error("Write TIMESTAMPADD(unit, count, time).")
    return scope.call("date_add", _word(node[1]), scope.bind(node[2]), scope.bind(node[3]))


def _scalar_query(scope: Resolver, node: Node) -> Expr:
    select = node[0][0]
    items = select[0]
    if (
        len(node[0].children) > 1
        or select.kind != "select"
        or len(select.children) > 1
        or len(items.children) > 1
        or items[0].kind == "star"
    ):
        raise node.error("A subquery without FROM must be one value.")
    return scope.bind(items[0][0])


def _exists(scope: Resolver, node: Node) -> Expr:
    _scalar_query(scope, node[0])
    return _CONSTANTS["TRUE"]


def _call(name: str) -> Form:
    return lambda scope, node: scope.call(name, *map(scope.bind, node))


def _logic(name: str) -> Form:
    return lambda scope, node: scope.call(name, *map(scope.condition, node))


def _negated(form: Form) -> Form:
    return lambda scope, node: scope.call("not", form(scope, node))


# By kind of node, or by a function's name followed by "()".
FORMS: dict[str, Form] = {
    "number": lambda scope, node: literals.number(node[0]),
    "string": lambda scope, node: Literal(TEXT, node[0].text),
    "constant": lambda scope, node: _CONSTANTS[node.words],
    "duration": lambda scope, node: Literal(INTERVAL, literals.duration(node, positive=False)),
    "timestamp_literal": _moment,
    "date_literal": _moment,
    "disjunction": _logic("or"),
    "conjunction": _logic("and"),
    "not": _logic("not"),
    "binary": _binary,
    "unary": _unary,
    "between": _between,
    "not_between": _negated(_between),
    "in": _call("in"),
    "not_in": _negated(_call("in")),
    "like": _call("like"),
    "not_like": _negated(_call("like")),
    "is": _is,
    "is_not": _negated(_is),
    "is_distinct": _call("is_distinct"),
    "is_not_distinct": _negated(_call("is_distinct")),
    "element": _call("element"),
    "array": _call("array"),
    "case": _case,
    "cast": _cast,
    "position": lambda scope, node: scope.call("strpos", scope.bind(node[1]), scope.bind(node[0])),
    "trim": _trim,
    "function_from": _function_from,
    "function_to": _function_to,
    "scalar_query": _scalar_query,
    "exists": _exists,
    "timestampdiff()": _timestamp_diff,
    "timestampadd()": _timestamp_add,
}
