"""Operators and functions on numbers. Where there is no answer, or it does not fit, they give NULL."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.calendar import EARLIEST, LATEST, in_range
from gridcep.compute.columns import Datum, Vector, column, filled, kernel, numbers, only_where, present
from gridcep.compute.signatures import Library, Signature
from gridcep.model.types import BIGINT, DOUBLE, INTERVAL, TIMESTAMP

# The mean radius, in metres.
EARTH_RADIUS = 6_371_008.8
_SMALLEST = -(2**63)

_divide = kernel("divide")
_divide_checked = kernel("divide_checked")


def to_double(values: Datum) -> Datum:
    return values.cast(DOUBLE, safe=False)


def rounded_to(values: Vector, data_type: pa.DataType, valid: Vector) -> pa.Array:
    """Doubles as whole numbers, halves away from zero."""
    fits = valid & (values >= -(2.0**63)) & (values < 2.0**63)
    return column(_round_half_away(np.where(fits, values, 0)), data_type, fits)


def moments(micros: Vector, valid: Vector, zone: str = "UTC") -> pa.Array:
    """Timestamps; NULL beyond the years that can be printed."""
    return column(micros, TIMESTAMP, valid & in_range(micros, zone))


def _round_half_away(values: Vector) -> Vector:
    whole = np.trunc(values)
    return np.asarray(whole + np.copysign(np.abs(values - whole) >= 0.5, values))


def _exact(name: str) -> Callable[..., Datum]:
    checked, wrapping = kernel(f"{name}_checked"), kernel(name)

    def run(*args: Datum) -> Datum:
        try:
            return checked(*args)
        except pa.ArrowInvalid:
            # A wrapped result is off by 2**64 or more, a floating-point one by far less.
            wrapped = wrapping(*args)
            estimate = wrapping(*(to_double(arg.cast(BIGINT)) for arg in args))
            error = pc.abs(pc.subtract(estimate, to_double(wrapped.cast(BIGINT))))
            return only_where(pc.less(error, 2.0**62), wrapped)

    return run


def _time_among(left: Datum, right: Datum) -> pa.Array:
    time = left if left.type == TIMESTAMP else right
    return pa.repeat(time, 1) if isinstance(time, pa.Scalar) else time


def _shifted(name: str) -> Callable[..., Datum]:
    exact = _exact(name)

    def run(left: Datum, right: Datum) -> pa.Array:
        result = exact(left, right)
        moved, valid = numbers(result), present(result)
        if not (inside := in_range(moved)).all():
            # A time that only its zone's clocks keep in the years 1 to 9999 can still move towards them.
            start = numbers(_time_among(left, right))
            inside |= (moved >= np.minimum(start, EARLIEST)) & (moved <= np.maximum(start, LATEST))
        return column(moved, TIMESTAMP, valid & inside)

    return run


def _divide_doubles(left: Datum, right: Datum) -> Datum:
    try:
        return _divide_checked(left, right)
    except pa.ArrowInvalid:
        return _divide(left, only_where(pc.not_equal(right, 0.0), right))


def _divide_whole(left: pa.Array, right: pa.Array) -> pa.Array:
    dividend, divisor = numbers(left), filled(right)
    valid = present(left) & (divisor != 0) & ((dividend != _SMALLEST) | (divisor != -1))
    divisor = np.where(valid, divisor, 1)
    return column((dividend - np.fmod(dividend, divisor)) // divisor, left.type, valid)


def _remainder(left: pa.Array, right: pa.Array) -> pa.Array:
    divisor = filled(right)
    with np.errstate(all="ignore"):
        return column(np.fmod(numbers(left), divisor), left.type, present(left) & (divisor != 0))


def _real(formula: Callable[..., Vector], arity: int = 1) -> Signature:
    def run(*args: pa.Array) -> pa.Array:
        with np.errstate(all="ignore"):
            result = formula(*map(numbers, args))
        return column(result, DOUBLE, present(*args) & np.isfinite(result))

    return Signature((DOUBLE,) * arity, DOUBLE, run)


def _scaled(formula: Callable[..., Vector]) -> Callable[..., pa.Array]:
    def run(left: pa.Array, right: pa.Array) -> pa.Array:
        with np.errstate(all="ignore"):
            return rounded_to(formula(numbers(left), numbers(right)), INTERVAL, present(left, right))

    return run


def _round_double(
    values: pa.Array, digits: int = 0, rounding: Callable[..., Vector] = _round_half_away
) -> Datum:
    given, scale = numbers(values), 10.0 ** min(abs(digits), 308)
    with np.errstate(all="ignore"):
        scaled = given * scale if digits >= 0 else given / scale
        # 1.005 is stored a little below what was written. Rounding goes by what was written.
        halves = np.round(scaled * 2) / 2
        scaled = np.where((halves / scale if digits >= 0 else halves * scale) == given, halves, scaled)
        result = rounding(scaled) / scale if digits >= 0 else rounding(scaled) * scale
    return column(np.where(np.abs(scaled) < 2.0**52, result + 0.0, given), DOUBLE, present(values))


def _round_whole(values: pa.Array, digits: int = 0, truncate: bool = False) -> Datum:
    if digits >= 0:
        return values
    given, valid = numbers(values), present(values)
    if digits < -18:
        overflows = digits == -19 and not truncate and np.abs(given / 5e18) >= 1
        return column(np.zeros_like(given), BIGINT, valid & ~np.asarray(overflows))
    rest = np.fmod(given, 10**-digits)
    carry = np.sign(rest) * (2 * np.abs(rest) >= 10**-digits) * (0 if truncate else 10**-digits)
    return _exact("add")(column(given - rest, BIGINT, valid), column(carry, BIGINT))


def _geo_distance(*degrees: Vector) -> Vector:
    lat1, lon1, lat2, lon2 = map(np.radians, degrees)
    haversine = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    metres = 2 * EARTH_RADIUS * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))
    return np.where((np.abs(degrees[0]) <= 90) & (np.abs(degrees[2]) <= 90), metres, np.nan)


def _operator(name: str, arity: int, *whole_types: pa.DataType) -> list[Signature]:
    kernels = [(BIGINT, _exact(name)), (DOUBLE, kernel(name)), *((t, _exact(name)) for t in whole_types)]
    return [Signature((kind,) * arity, kind, run, scalars=True) for kind, run in kernels]


def _to_whole(name: str) -> list[Signature]:
    return [Signature((BIGINT,), BIGINT, lambda values: values), Signature((DOUBLE,), DOUBLE, kernel(name))]


def _rounding(whole: Callable[..., Datum], double: Callable[..., Datum]) -> list[Signature]:
    return [
        Signature((kind, BIGINT), kind, run, settings=(1,), optional=1)
        for kind, run in ((BIGINT, whole), (DOUBLE, double))
    ]


_UNARY = ("sqrt", "cbrt", "exp", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")

FUNCTIONS: Library = {
    "+": [
        *_operator("add", 2, INTERVAL),
        Signature((TIMESTAMP, INTERVAL), TIMESTAMP, _shifted("add"), scalars=True),
        Signature((INTERVAL, TIMESTAMP), TIMESTAMP, _shifted("add"), scalars=True),
    ],
    "-": [
        *_operator("subtract", 2, INTERVAL),
        Signature((TIMESTAMP, INTERVAL), TIMESTAMP, _shifted("subtract"), scalars=True),
        Signature((TIMESTAMP, TIMESTAMP), INTERVAL, _exact("subtract"), scalars=True),
    ],
    "*": [
        *_operator("multiply", 2),
        Signature((INTERVAL, DOUBLE), INTERVAL, _scaled(np.multiply)),
        Signature((DOUBLE, INTERVAL), INTERVAL, _scaled(np.multiply)),
    ],
    "/": [
        Signature((BIGINT, BIGINT), BIGINT, _divide_whole),
        Signature((DOUBLE, DOUBLE), DOUBLE, _divide_doubles, scalars=True),
        Signature((INTERVAL, DOUBLE), INTERVAL, _scaled(np.divide)),
        Signature((INTERVAL, INTERVAL), DOUBLE, _real(np.divide).kernel),
    ],
    "%": [Signature((kind, kind), kind, _remainder) for kind in (BIGINT, DOUBLE, INTERVAL)],
    "neg": _operator("negate", 1, INTERVAL),
    "abs": _operator("abs", 1, INTERVAL),
    "sign": [
        Signature((kind,), kind, lambda values: pc.sign(values).cast(values.type))
        for kind in (BIGINT, DOUBLE)
    ],
    "floor": _to_whole("floor"),
    "ceil": _to_whole("ceil"),
    "round": _rounding(_round_whole, _round_double),
    "truncate": _rounding(
        lambda values, digits=0: _round_whole(values, digits, truncate=True),
        lambda values, digits=0: _round_double(values, digits, np.trunc),
    ),
    **{name: [_real(getattr(np, name))] for name in (*_UNARY, "degrees", "radians")},
    **{f"a{name}": [_real(getattr(np, f"arc{name}"))] for name in ("sin", "cos", "tan")},
    "atan2": [_real(np.arctan2, 2)],
    "ln": [_real(np.log)],
    "log": [_real(np.log), _real(lambda base, value: np.log(value) / np.log(np.where(base > 0, base, 1)), 2)],
    "power": [_real(np.power, 2)],
    "distance": [_real(lambda x1, y1, x2, y2: np.hypot(x2 - x1, y2 - y1), 4)],
    "geo_distance": [_real(_geo_distance, 4)],
}
