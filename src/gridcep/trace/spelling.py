"""Expressions as the user wrote them. The planner's hidden columns are spelt as what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.model.events import TIME, is_hidden
from gridcep.model.expr import Aggregate, Call, Classifier, Column, Expr, Literal, Named, Navigate
from gridcep.model.time import format_duration
from gridcep.model.types import DATE, INTERVAL, TEXT, TIMESTAMP, type_name
from gridcep.plan.alarm import CLEARED_AT
from gridcep.plan.basic import Select, Source
from gridcep.plan.over import NTH, Framed
from gridcep.plan.stage import Stage
from gridcep.trace.wording import MOST_ITEMS, Style, shortened, shown

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")
_COMPARISON = 4
_PRECEDENCE = {
    "or": 1,
    "and": 2,
    "||": 5,
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
    "%": 7,
    **dict.fromkeys(COMPARISONS, _COMPARISON),
}
_ATOM = 9
_ALARM_STATE = (Literal(TEXT, "raised"), Literal(TEXT, "cleared"))


def is_atom(expr: Expr) -> bool:
    """Whether users know it by a name, and not by its parts."""
    if isinstance(expr, Call):
        return _is_event_time(expr) or _is_alarm_state(expr)
    return not isinstance(expr, Literal)


def _is_event_time(call: Call) -> bool:
    return call.function == "from_micros" and call.columns() == {TIME} and isinstance(call.args[0], Column)


def _is_alarm_state(call: Call) -> bool:
    return call.function == "case" and call.args[1:] == _ALARM_STATE and call.columns() == {CLEARED_AT}


@dataclass(frozen=True)
class Speller:
    """Prints expressions over the output of `producers`."""

    producers: tuple[Stage, ...]
    style: Style
    # Such as "c." for the columns of a step.
    prefix: str = ""

    def text(self, expr: Expr, least: int = 0) -> str:
        """In parentheses if it binds less tightly than `least`."""
        text, precedence = self._spelt(expr)
        return f"({text})" if precedence < least else text

    def name(self, column: str) -> str:
        return self._column(column)[0]

    def _spelt(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Column):
            return self._column(expr.name)
        if isinstance(expr, Call):
            return self._call(expr)
        if isinstance(expr, Literal):
            return self._literal(expr), _ATOM
        if isinstance(expr, Navigate):
            return self._navigation(expr)
        if isinstance(expr, Framed):
            return (
                f"{expr.written}({self._list(expr.args[:1] if expr.function == NTH else expr.args)})",
                _ATOM,
            )
        if isinstance(expr, Aggregate):
            inner = self._of(expr.variables)
            arguments = inner._list(expr.args) or f"{inner.prefix}*"
            return f"{expr.function}({'DISTINCT ' * expr.distinct}{arguments})", _ATOM
        return "CLASSIFIER()" if isinstance(expr, Classifier) else "MATCH_NUMBER()", _ATOM

    def _column(self, name: str) -> tuple[str, int]:
        if not is_hidden(name):
            return self.prefix + name, _ATOM
        if name == TIME:
            return self._time(), _ATOM
        for producer in reversed(self.producers):
            if name in producer.schema.names and producer.inputs:
                earlier = replace(self, producers=producer.inputs)
                for named in _computed(producer):
                    if named.name == name:
                        return earlier._spelt(named.expr)
                return earlier._column(name)
        return name.lstrip("$"), _ATOM

    def _time(self) -> str:
        stage = self.producers[-1]
        while isinstance(stage, Select):
            stage = stage.inputs[0]
        column = stage.time_column if isinstance(stage, Source) else None
        return self.prefix + (column or "time") if column or self.prefix else "detection_time()"

    def _literal(self, literal: Literal) -> str:
        if literal.value is None:
            return "NULL"
        if literal.type == INTERVAL:
            return format_duration(literal.value)
        if literal.type in (TIMESTAMP, DATE):
            value = self.style.values({"value": pa.array([literal.value], literal.type)})["value"]
            return f"{type_name(literal.type)} {shown(value)}"
        return shown(shortened(literal.value))

    def _of(self, variables: tuple[str, ...]) -> "Speller":
        return replace(self, prefix=f"{'|'.join(variables)}.") if variables else self

    def _navigation(self, step: Navigate) -> tuple[str, int]:
        text, precedence = self._of(step.variables)._spelt(step.args[0])
        if step.first or step.logical:
            offset = f", {step.logical}" if step.logical else ""
            text, precedence = f"{'FIRST' if step.first else 'LAST'}({text}{offset})", _ATOM
        if step.physical:
            offset = f", {abs(step.physical)}" if abs(step.physical) > 1 else ""
            text, precedence = f"{'NEXT' if step.physical > 0 else 'PREV'}({text}{offset})", _ATOM
        return text, precedence

    def _list(self, args: Sequence[Expr]) -> str:
        return ", ".join([*map(self.text, args[:MOST_ITEMS]), *["..."] * (len(args) > MOST_ITEMS)])

    def _call(self, call: Call) -> tuple[str, int]:
        name, args = call.function, call.args
        if is_atom(call):
            return self._time() if _is_event_time(call) else "state", _ATOM
        if name in _PRECEDENCE:
            level = _PRECEDENCE[name]
            parts = [self.text(args[0], level), *(self.text(arg, level + 1) for arg in args[1:])]
            return f" {name.upper()} ".join(parts), level
        if name == "not":
            inner = args[0]
            predicate = self._predicate(inner, "NOT ") if isinstance(inner, Call) else None
            return (predicate, _COMPARISON) if predicate else (f"NOT {self.text(inner, _ATOM)}", 3)
        if predicate := self._predicate(call, ""):
            return predicate, _COMPARISON
        if name == "cast" and TEXT not in (call.type, args[0].type):
            return self._spelt(args[0])
        return self._function(call), _ATOM

    def _predicate(self, call: Call, negation: str) -> str | None:
        if call.function not in ("is_null", "in", "like", "is_distinct"):
            return None
        subject, rest = self.text(call.args[0], _COMPARISON + 1), call.args[1:]
        return {
            "is_null": f"{subject} IS {negation}NULL",
            "in": f"{subject} {negation}IN ({self._list(rest)})",
            "like": f"{subject} {negation}LIKE {self._list(rest[:1])}",
            "is_distinct": f"{subject} IS {negation}DISTINCT FROM {self._list(rest)}",
        }[call.function]

    def _function(self, call: Call) -> str:
        args = call.args
        match call.function:
            case "neg":
                return f"-{self.text(args[0], _ATOM)}"
            case "cast":
                return f"CAST({self.text(args[0])} AS {type_name(call.type)})"
            case "field" if isinstance(args[1], Literal):
                return f"{self.text(args[0], _ATOM)}.{args[1].value}"
            case "element":
                return f"{self.text(args[0], _ATOM)}[{self.text(args[1])}]"
            case "case":
                pairs = zip(args[:-1:2], args[1::2], strict=True)
                branches = " ".join(f"WHEN {self.text(test)} THEN {self.text(then)}" for test, then in pairs)
                return f"CASE {branches} ELSE {self.text(args[-1])} END"
        zoned = args[-1:] == (Literal(TEXT, self.style.timezone),)
        return f"{call.function}({self._list(args[:-1] if zoned else args)})"


def _computed(stage: Stage) -> tuple[Named, ...]:
    if isinstance(stage, Select):
        return stage.columns
    return stage.computed
