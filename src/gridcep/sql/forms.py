"""SQL's operators and special forms, as calls of plain functions."""

import re
from collections.abc import Callable
from dataclasses import astuple
from itertools import islice

import numpy as np

from gridcep.compute.calendar import Periods, to_wall
from gridcep.model.expr import Expr, Literal
from gridcep.model.time import DAY, HOUR, MINUTE, SECOND, Period
from gridcep.model.types import BIGINT, BOOLEAN, DATE, INTERVAL, NULL, TEXT, TIMESTAMP
from gridcep.sql import limits, literals
from gridcep.sql.resolver import Resolver
from gridcep.sql.syntax import Node

Form = Callable[[Resolver, Node], Expr]

_CONSTANTS = {"NULL": Literal(NULL, None), "TRUE": Literal(BOOLEAN, True), "FALSE": Literal(BOOLEAN, False)}
_ORIGIN = 10_959 * DAY
_TRIMS = {"BOTH": "trim", "LEADING": "ltrim", "TRAILING": "rtrim"}


def shifted(scope: Resolver, moment: Expr, period: Period, times: int = 1) -> Expr:
    """Days and months follow the calendar."""
    if period.days or period.months:
        steps = (Literal(BIGINT, period.months * times), Literal(BIGINT, period.days * times))
        return scope.call("add_period", moment, *steps)
    return scope.call("+", moment, Literal(INTERVAL, period.micros * times))


def _binary(scope: Resolver, node: Node) -> Expr:
    left, sign, right = node
    operator = sign.words.replace(" ", "")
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


def _ilike(scope: Resolver, node: Node) -> Expr:
    return scope.call("like", *(scope.call("lower", scope.bind(part)) for part in node))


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
    if target.kind == "type" and target[0].text.upper() == "TIME":
        return (
            _time_literal(scope, value)
            if value.kind == "string"
            else scope.call("time_of_day", scope.bind(value))
        )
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


def _time_literal(scope: Resolver, node: Node) -> Expr:
    """A time of day is the interval that the clock shows since midnight."""
    found = re.fullmatch(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d{1,6})?))?", node[0].text.strip())
    micros = found and int(found[1]) * HOUR + int(found[2]) * MINUTE + round(float(found[3] or 0) * SECOND)
    if micros is None or micros > DAY:
        raise node.error("There is no such time of day. Write it like TIME '07:30' or TIME '22:15:30'.")
    return Literal(INTERVAL, micros)


def _bucket(scope: Resolver, node: Node) -> Expr:
    """The start of the period that holds a time. Without an origin, periods count from Monday 2000-01-03."""
    name, *args = node
    if len(args) not in (2, 3) or args[0].kind != "duration":
        raise node.error(
            f"Write {name.text}(15 MINUTES, time), and perhaps an origin or an offset after those."
        )
    period, time = literals.period(args[0]), scope.bind(args[1])
    origin = scope.bind(args[2]) if args[2:] else Literal(INTERVAL, 0)
    if origin.type in (TEXT, DATE):
        origin = scope.cast(origin, TIMESTAMP)
    if not isinstance(origin, Literal) or origin.type not in (TIMESTAMP, INTERVAL) or origin.value is None:
        raise args[2].error("This must be a constant time or duration.")
    if name.text.casefold() == "date_bin" and period.days:
        period = Period(micros=period.days * DAY)
    zone, length = scope.environment.timezone, period.micros or period.days * DAY
    if period.months and origin.type == TIMESTAMP:
        raise args[2].error("Months start on their first day. Give an offset instead of an origin.")
    if period.months:
        offset = origin.value
    else:
        moment = np.array([origin.value if origin.type == TIMESTAMP else _ORIGIN + origin.value])
        # Only periods of a fixed length from a given moment do not go by the clock.
        is_absolute = origin.type == TIMESTAMP and period.micros
        moment = to_wall(moment, zone) if origin.type == TIMESTAMP and period.days else moment
        offset = (
            int((moment - Periods(period, zone if is_absolute else "UTC").starts(np.zeros(1, np.int64)))[0])
            % length
        )
    start = scope.call("period_start", time, *(Literal(BIGINT, n) for n in (*astuple(period), offset)))
    return scope.cast(start, DATE) if time.type == DATE else start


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
        or items[0].kind != "select_item"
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
    "time_literal": _time_literal,
    "at_time_zone": _call("at_time_zone"),
    "time_bucket()": _bucket,
    "date_bin()": _bucket,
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
    "ilike": _ilike,
    "not_ilike": _negated(_ilike),
    "complement": _call("~"),
    "expansion": lambda scope, node: scope.bind(node[0]),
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
