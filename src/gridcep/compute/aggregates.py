"""Aggregates: their names and types."""

from collections.abc import Sequence

import pyarrow as pa

from gridcep.compute.functions import call, cast
from gridcep.compute.summaries import COLLECTING, PAIRED, STEPPING
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.expr import Aggregate, Expr, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP, type_name

_ALIASES = {
    "stddev": "stddev_samp",
    "variance": "var_samp",
    "first_value": "first",
    "arbitrary": "first",
    "any_value": "first",
    "last_value": "last",
    "every": "bool_and",
    "string_agg": "listagg",
    **dict.fromkeys(("approx_percentile", "percentile_cont", "quantile_cont"), "percentile"),
    "list": "array_agg",
    "arg_min": "min_by",
    "arg_max": "max_by",
}
_NUMBERS = (BIGINT, DOUBLE)
# The types that the first argument may have; None for any.
_TAKES: dict[str, tuple[pa.DataType, ...] | None] = {
    **dict.fromkeys(("sum", "avg"), (*_NUMBERS, INTERVAL)),
    **dict.fromkeys(("stddev_samp", "stddev_pop", "var_samp", "var_pop", "median", "percentile"), _NUMBERS),
    **dict.fromkeys((*PAIRED, *STEPPING), _NUMBERS),
    **dict.fromkeys(("bool_and", "bool_or", "count_if"), (BOOLEAN,)),
    **dict.fromkeys(("count", "min", "max", "first", "last", "min_by", "max_by", "array_agg", "listagg")),
}
_COUNTS = {"count": (0, 1), "listagg": (1, 2), "percentile": (2,), "min_by": (2,), "max_by": (2,)}
_COUNTS |= dict.fromkeys((*PAIRED, "ema"), (2,)) | dict.fromkeys(("integral", "time_weighted_avg"), (2, 3))
_COUNTS["counter_increase"] = (1, 2)


def is_aggregate(name: str) -> bool:
    return name.lower() in _TAKES or name.lower() in _ALIASES


def depends_on_order(name: str) -> bool:
    """Whether it is an aggregate whose value changes with the order of its rows."""
    return _ALIASES.get(name.lower(), name.lower()) in (
        "first",
        "last",
        "min_by",
        "max_by",
        "array_agg",
        "listagg",
        *STEPPING,
    )


def aggregate_names() -> list[str]:
    return sorted({*_TAKES, *_ALIASES})


def aggregate(name: str, args: Sequence[Expr], distinct: bool = False, timezone: str = "UTC") -> Aggregate:
    """The aggregate under its one proper name. Raises a ProgramError without a place."""
    written = name.lower()
    name = _ALIASES.get(written, written)
    _check(name, written, args, distinct)
    if not args:
        return Aggregate(BIGINT, (), name)
    value, *others = args
    takes = _TAKES[name]
    if value.type == NULL and takes:
        value = cast(value, takes[0])
    if name == "listagg":
        value, others = cast(value, TEXT, timezone), others or [Literal(TEXT, ",")]
        if not isinstance(others[0], Literal) or not isinstance(others[0].value, str):
            raise ProgramError(f'The separator of "{written}" must be a constant in single quotes.')
    elif name in (*PAIRED, *STEPPING):
        value, others = cast(value, DOUBLE), _further_arguments(name, others, timezone)
    elif written.startswith("arg_"):
        # Unlike min_by and max_by, these pass over the rows that lack the value.
        others = [call("case", [call("is_null", [value]), Literal(NULL, None), others[0]])]
    elif takes == _NUMBERS:
        value, others = cast(value, DOUBLE), [_fraction(other) for other in others]
    return Aggregate(_result_type(name, value.type), (value, *others), name, distinct)


def keeps_values(agg: Expr) -> bool:
    """Whether its state grows with the rows of a group."""
    return isinstance(agg, Aggregate) and (agg.distinct or agg.function in COLLECTING)


def _check(name: str, written: str, args: Sequence[Expr], distinct: bool) -> None:
    if name not in _TAKES:
        raise ProgramError(f'There is no aggregate "{written}".{suggestion(written, aggregate_names())}')
    counts = _COUNTS.get(name, (1,))
    if len(args) not in counts:
        wanted = " or ".join(str(count) for count in counts if count)
        raise ProgramError(f'"{written}" takes {wanted} argument{"s" * (wanted != "1")}, not {len(args)}.')
    if distinct and (not args or name in ("min_by", "max_by", *PAIRED, *STEPPING)):
        raise ProgramError(f'DISTINCT needs one value to compare, which this "{written}" does not have.')
    takes = _TAKES[name]
    if takes and args[0].type not in (*takes, NULL):
        wanted = " or ".join(map(type_name, takes))
        raise ProgramError(f'"{written}" cannot take {type_name(args[0].type)}. It takes {wanted}.')
    compared = args[:1] if distinct or name in ("min", "max") else args[1:]
    if any(pa.types.is_nested(arg.type) for arg in compared):
        raise ProgramError(f'"{written}" cannot compare {type_name(compared[0].type)}.')


def _further_arguments(name: str, others: Sequence[Expr], timezone: str) -> list[Expr]:
    first = others[0] if others else Literal(DOUBLE, 0.0)
    if name in ("integral", "time_weighted_avg"):
        method = others[1] if others[1:] else Literal(TEXT, "linear")
        if first.type not in (TIMESTAMP, DATE) or method not in (
            Literal(TEXT, "linear"),
            Literal(TEXT, "step"),
        ):
            raise ProgramError(
                f"Write {name}(value, time), or add 'step' for a value that holds until the next."
            )
        return [cast(first, TIMESTAMP, timezone), Literal(BOOLEAN, method == Literal(TEXT, "step"))]
    if first.type not in (*_NUMBERS, NULL):
        raise ProgramError(f'"{name}" cannot take {type_name(first.type)}. It takes BIGINT or DOUBLE.')
    constant = first.value if isinstance(first, Literal) else None
    if name == "ema" and not (constant and 0 < constant <= 1):
        raise ProgramError(
            "The weight of each new value must be a constant above 0 and up to 1, such as 0.2."
        )
    if name == "counter_increase":
        return [call("coalesce", [cast(first, DOUBLE), Literal(DOUBLE, 0.0)])]
    return [cast(first, DOUBLE)]


def _fraction(expr: Expr) -> Expr:
    if not (
        isinstance(expr, Literal)
        and expr.type in _NUMBERS
        and expr.value is not None
        and 0 <= expr.value <= 1
    ):
        raise ProgramError("A percentile must be a constant from 0 to 1, such as 0.95.")
    return cast(expr, DOUBLE)


def _result_type(name: str, value: pa.DataType) -> pa.DataType:
    if name in ("count", "count_if"):
        return BIGINT
    if name == "array_agg":
        return pa.list_(value)
    return DOUBLE if name == "avg" and value == BIGINT else value
