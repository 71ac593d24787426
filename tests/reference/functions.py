"""Functions on one row of Python values, written without Arrow or NumPy."""

import calendar
import math
import operator
import re
from datetime import UTC, datetime, timedelta
from decimal import ROUND_DOWN, ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction


def apply(name, args, zone):
    if name in _SEE_NULLS:
        return _SEE_NULLS[name](*args)
    if any(arg is None for arg in args):
        return None
    try:
        result = _ZONED[name](zone, *args) if name in _ZONED else _PLAIN[name](*args)
    except (ArithmeticError, ValueError, IndexError):
        return None
    return None if isinstance(result, int) and not -(2**63) <= result < 2**63 else result


def _or(*values):
    return True if True in values else None if None in values else False


def _and(*values):
    return False if False in values else None if None in values else True


def _divide(a, b):
    return int(Fraction(a, b)) if isinstance(a, int) and isinstance(b, int) else a / b


def _remainder(a, b):
    return a - b * _divide(a, b) if isinstance(a, int) and isinstance(b, int) else math.fmod(a, b)


def _rounder(mode):
    def rounded(value, digits=0):
        with localcontext(prec=60):
            return type(value)(Decimal(repr(value)).quantize(Decimal(1).scaleb(-digits), mode))

    return rounded


def _substring(text, start, length=10**6):
    if length < 0:
        raise ValueError
    if start < 0:
        return text[start:][:length] if -start <= len(text) else ""
    return "".join(c for place, c in enumerate(text, 1) if start <= place < start + length)


def _like(text, pattern):
    return bool(
        re.fullmatch("".join({"%": ".*", "_": "."}.get(c, re.escape(c)) for c in pattern), text, re.S)
    )


def _filling(text, size, padding):
    if size < 0 or not padding:
        raise ValueError
    return (padding * size)[: max(size - len(text), 0)]


def _trunc(zone, unit, time):
    local = time.astimezone(zone)
    if unit == "hour":
        return time - timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
    day = {
        "day": local.date(),
        "week": local.date() - timedelta(local.weekday()),
        "month": local.date().replace(day=1),
        "quarter": local.date().replace(month=(local.month - 1) // 3 * 3 + 1, day=1),
        "year": local.date().replace(month=1, day=1),
    }[unit]
    return datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC)


def _months_on(wall, count):
    year, month = divmod(wall.year * 12 + wall.month - 1 + count, 12)
    return wall.replace(year, month + 1, min(wall.day, calendar.monthrange(year, month + 1)[1]))


_MONTHS = {"month": 1, "quarter": 3, "year": 12}


def _add(zone, unit, count, time):
    if unit == "hour" or not count:
        return time + timedelta(hours=count)
    wall = time.astimezone(zone).replace(fold=0)
    moved = (
        _months_on(wall, count * _MONTHS[unit])
        if unit in _MONTHS
        else wall + timedelta(**{f"{unit}s": count})
    )
    return moved.astimezone(UTC)


def _diff(zone, unit, start, end):
    if unit != "hour":
        start, end = (time.astimezone(zone).replace(tzinfo=None) for time in (start, end))
    if unit not in _MONTHS:
        return int((end - start) / timedelta(**{f"{unit}s": 1}))
    months = 0
    while _months_on(min(start, end), months + 1) <= max(start, end):
        months += 1
    return months // _MONTHS[unit] * (1 if end > start else -1)


_SEE_NULLS = {
    "and": _and,
    "or": _or,
    "is_null": lambda value: value is None,
    "is_distinct": operator.ne,
    "in": lambda value, *items: _or(*(None if None in (value, item) else value == item for item in items)),
    "coalesce": lambda *values: next((value for value in values if value is not None), None),
    "nullif": lambda a, b: None if a == b else a,
    "if": lambda condition, a, b=None: a if condition else b,
    "case": lambda c1, v1, c2, v2, otherwise: v1 if c1 else v2 if c2 else otherwise,
    "array": lambda *items: list(items),
    "concat_ws": lambda glue, *texts: None if glue is None else glue.join(t for t in texts if t is not None),
}
_PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "neg": operator.neg,
    "not": operator.not_,
    "abs": abs,
    "greatest": max,
    "least": min,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log10", "sin", "acos", "floor", "ceil")},
    "ln": math.log,
    "power": math.pow,
    "sign": lambda value: (value > 0) - (value < 0),
    "round": _rounder(ROUND_HALF_UP),
    "truncate": _rounder(ROUND_DOWN),
    "distance": lambda x1, y1, x2, y2: math.dist((x1, y1), (x2, y2)),
    "lower": str.lower,
    "upper": str.upper,
    "length": len,
    "trim": str.strip,
    "ltrim": str.lstrip,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
    "like": _like,
    "substring": _substring,
    "||": lambda *texts: "".join(texts),
    "replace": lambda text, old, new: text.replace(old, new) if old else text,
    "strpos": lambda text, part: text.find(part) + 1,
    "split_part": lambda text, separator, n: text.split(separator)[n - 1] if n > 0 else None,
    "left": lambda text, n: text[: max(n, 0)],
    "right": lambda text, n: text[-n:] if n > 0 else "",
    "lpad": lambda text, size, padding: _filling(text, size, padding) + text[:size],
    "rpad": lambda text, size, padding: text[:size] + _filling(text, size, padding),
    "seconds": timedelta.total_seconds,
    "to_unixtime": datetime.timestamp,
}
_ZONED = {
    **{
        part: lambda zone, time, part=part: getattr(time.astimezone(zone), part)
        for part in ("year", "month", "day", "hour", "minute", "second")
    },
    "week": lambda zone, time: time.astimezone(zone).isocalendar().week,
    "year_of_week": lambda zone, time: time.astimezone(zone).isocalendar().year,
    "day_of_week": lambda zone, time: time.astimezone(zone).isoweekday(),
    "day_of_year": lambda zone, time: time.astimezone(zone).timetuple().tm_yday,
    "date": lambda zone, time: time.astimezone(zone).date(),
    "date_trunc": _trunc,
    "date_add": _add,
    "date_diff": _diff,
}
