"""How far apart a join's condition lets two events lie, as in `b.ts BETWEEN a.ts AND a.ts + 1 HOUR`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gridcep.model.expr import Call, Expr, Literal, Navigate
from gridcep.model.time import DAY, HOUR
from gridcep.model.types import INTERVAL
from gridcep.sql.event_model import event_time

# Calendar days and months are taken at their mean length, which is off by no more than these.
_MONTH = 2_629_746_000_000
_DAYS_SLACK, _MONTHS_SLACK = 2 * HOUR, 4 * DAY


@dataclass
class _Sum:
    """Multiples of the steps' times, plus a constant that is known to within `slack`."""

    times: dict[str, int] = field(default_factory=dict)
    constant: int = 0
    slack: int = 0

    def add(self, expr: Expr, sign: int) -> bool:
        """False if the expression is no such sum."""
        match expr:
            case Navigate(args=(time,), variables=(step,)) if time == event_time():
                self.times[step] = self.times.get(step, 0) + sign
            case Literal(value=int(micros)) if expr.type == INTERVAL:
                self.constant += sign * micros
            case Call(function="+" | "-" as operator, args=(left, right)):
                return self.add(left, sign) and self.add(right, sign if operator == "+" else -sign)
            case Call(
                function="add_period", args=(time, Literal(value=int(months)), Literal(value=int(days)), *_)
            ):
                self.constant += sign * (months * _MONTH + days * DAY)
                self.slack += _MONTHS_SLACK if months else _DAYS_SLACK
                return self.add(time, sign)
            case _:
                return False
        return True


def implied_limit(conditions: Iterable[Expr], first: str, second: str) -> int | None:
    """A WITHIN that cuts off no pair which meets the conditions; None unless they bound it both ways."""
    leads: dict[str, int] = {}
    for lesser, greater, strict in (each for condition in conditions for each in inequalities(condition)):
        gap = _Sum()
        if not (gap.add(lesser, 1) and gap.add(greater, -1)):
            continue
        for later, earlier in ((first, second), (second, first)):
            if gap.times == {later: 1, earlier: -1}:
                limit = gap.slack - gap.constant + (not strict)
                leads[later] = min(limit, leads.get(later, limit))
    return max(1, *leads.values()) if len(leads) == 2 else None


def inequalities(condition: Expr) -> Iterator[tuple[Expr, Expr, bool]]:
    """What the condition implies: a lesser side, a greater side, and whether they cannot be equal."""
    match condition:
        case Call(function="and", args=parts):
            for part in parts:
                yield from inequalities(part)
        case Call(function=sign, args=(left, right)):
            if sign in ("<", "<=", "="):
                yield left, right, sign == "<"
            if sign in (">", ">=", "="):
                yield right, left, sign == ">"
