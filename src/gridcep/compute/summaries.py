"""The last step of each aggregate, shared by running groups and by ranges of rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import Vector, column, flags, lists, numbers, present, spread, take
from gridcep.model.expr import Aggregate, Literal
from gridcep.model.types import BIGINT, DOUBLE, INTERVAL, TEXT

MOMENTS = ("stddev_samp", "stddev_pop", "var_samp", "var_pop")
LEAST = ("min", "min_by", "bool_and")
GREATEST = ("max", "max_by", "bool_or")
PAIRED = ("corr", "covar_pop", "covar_samp", "regr_slope", "regr_intercept", "regr_r2")
# These go from each row to the next.
STEPPING = ("counter_increase", "integral", "time_weighted_avg", "ema")
# These need all the values at the end.
COLLECTING = ("array_agg", "listagg", "median", "percentile")


def counted_rows(agg: Aggregate, arrays: list[pa.Array]) -> Vector | None:
    """Which rows the aggregate looks at; None for all."""
    if agg.function == "count_if":
        return flags(arrays[0])
    if not arrays or agg.function == "array_agg":
        return None
    if agg.function in (*PAIRED, *STEPPING):
        return present(*arrays) if any(array.null_count for array in arrays) else None
    deciding = arrays[1 if agg.function in ("min_by", "max_by") else 0]
    return present(deciding) if deciding.null_count else None


def ranks(values: pa.Array, greatest: bool) -> Vector:
    """Whole numbers that are least where the wanted value is. NaN is above every number.

    Those of text can only be compared within one array.
    """
    if values.type == TEXT:
        order = numbers(pc.rank(values, tiebreaker="dense").cast(BIGINT))
    elif values.type == DOUBLE:
        doubles = numbers(values)
        bits = np.where(doubles == doubles, doubles + 0.0, np.nan).view(np.int64)
        order = bits ^ ((bits >> 63) & (2**63 - 1))
    else:
        order = numbers(values)
    return ~order if greatest else order


def from_double_sums(agg: Aggregate, counts: Vector, sums: Vector) -> pa.Array:
    return column(sums / np.maximum(counts, 1) if agg.function == "avg" else sums, DOUBLE, counts > 0)


def from_whole_sums(agg: Aggregate, counts: Vector, highs: Vector, lows: Vector) -> pa.Array:
    """Each sum is highs * 2**32 + lows."""
    highs, lows = highs + (lows >> 32), lows & 0xFFFF_FFFF
    if agg.function == "sum":
        return column((highs << 32) + lows, agg.type, (counts > 0) & (highs >= -(2**31)) & (highs < 2**31))
    means = (highs * 2.0**32 + lows) / np.maximum(counts, 1)
    return column(np.rint(means) if agg.type == INTERVAL else means, agg.type, counts > 0)


def from_squares(agg: Aggregate, counts: Vector, squares: Vector) -> pa.Array:
    freedom = counts - agg.function.endswith("_samp")
    with np.errstate(invalid="ignore"):
        variances = squares / np.maximum(freedom, 1)
        return column(np.sqrt(variances) if "stddev" in agg.function else variances, DOUBLE, freedom > 0)


def from_values(agg: Aggregate, values: pa.Array, starts: Vector, counts: Vector) -> pa.Array:
    """For an aggregate that collects: each result is made of `counts` values from `starts` on."""
    items = take(values, spread(starts, counts))
    if agg.function == "array_agg":
        return lists(counts, items, counts > 0)
    if agg.function == "median":
        return _percentiles(numbers(items), counts, 0.5)
    assert isinstance(agg.args[1], Literal)
    setting = agg.args[1].value
    if agg.function == "listagg":
        return pc.binary_join(lists(counts, items, counts > 0), setting)
    return _percentiles(numbers(items), counts, setting)


def _percentiles(values: Vector, counts: Vector, fraction: float) -> pa.Array:
    """Between the two nearest values, as the standard's PERCENTILE_CONT."""
    ordered = np.append(values[np.lexsort((values, np.repeat(np.arange(len(counts)), counts)))], 0)
    position = np.maximum(counts - 1, 0) * fraction
    starts = np.cumsum(counts) - counts
    low, high = (ordered[starts + whole(position).astype(np.int64)] for whole in (np.floor, np.ceil))
    return between(low, high, counts, fraction)


def between(low: Vector, high: Vector, counts: Vector, fraction: float) -> pa.Array:
    """The percentile of `counts` values, given the two nearest."""
    share = np.maximum(counts - 1, 0) * fraction % 1
    with np.errstate(all="ignore"):
        return column(np.where(low == high, low, low + (high - low) * share), DOUBLE, counts > 0)
