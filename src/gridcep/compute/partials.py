"""Aggregates as partial results that compute/merges.py can merge. After the count of rows, the words are:

SUM        the sum
WHOLE_SUM  the sum's high and low 32 bits
MOMENTS    the mean, and the sum of squared distances from it
LEAST      whether the chosen value is known, that value, and its rank
COMOMENTS  those two of y and of x, and the sum of the products of their distances
INCREASE   the first and last reading, the increase, and the reading at which the counter rolls over
AREA       the first time and value, the last time and value, the area, and whether a value holds to the next
DECAY      the first value, the weight that is left to it, and the weighted sum
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gridcep.compute import merges, summaries
from gridcep.compute.columns import Vector, column, filled, flags, numbers, present
from gridcep.model.expr import Aggregate
from gridcep.model.time import SECOND
from gridcep.model.types import BIGINT, DOUBLE

_OPERATIONS = {
    **dict.fromkeys(("count", "count_if"), merges.COUNT),
    **dict.fromkeys(summaries.MOMENTS, merges.MOMENTS),
    **dict.fromkeys((*summaries.LEAST, *summaries.GREATEST), merges.LEAST),
    **dict.fromkeys(summaries.PAIRED, merges.COMOMENTS),
    **dict.fromkeys(("integral", "time_weighted_avg"), merges.AREA),
    "counter_increase": merges.INCREASE,
    "ema": merges.DECAY,
}


def operation(agg: Aggregate) -> int:
    if agg.function in ("sum", "avg"):
        return merges.SUM if agg.args[0].type == DOUBLE else merges.WHOLE_SUM
    return _OPERATIONS[agg.function]


def bits(values: pa.Array) -> Vector:
    """One word for each value of a fixed width; 0 for NULL."""
    return filled(values).view(np.int64)


def from_bits(words: Vector, data_type: pa.DataType, valid: Vector) -> pa.Array:
    return column(words.view(np.float64) if data_type == DOUBLE else words, data_type, valid)


def lift(agg: Aggregate, arrays: Sequence[pa.Array], words: Vector) -> None:
    """Fills `words` with each row's partial result."""
    kind, counted = operation(agg), summaries.counted_rows(agg, list(arrays))
    parts: list[Vector | int] = []
    if kind == merges.SUM:
        parts = [bits(arrays[0])]
    elif kind == merges.WHOLE_SUM:
        parts = [bits(arrays[0]) >> 32, bits(arrays[0]) & 0xFFFF_FFFF]
    elif kind == merges.MOMENTS:
        # An infinite value has no finite distance from any mean.
        with np.errstate(invalid="ignore"):
            parts = [bits(arrays[0]), (numbers(arrays[0]) - numbers(arrays[0])).view(np.int64)]
    elif kind == merges.LEAST:
        ranks = summaries.ranks(arrays[-1], agg.function in summaries.GREATEST)
        parts = [present(arrays[0]), bits(arrays[0]), ranks]
    elif kind == merges.COMOMENTS:
        parts = [bits(arrays[0]), 0, bits(arrays[1]), 0, 0]
    elif kind == merges.INCREASE:
        parts = [bits(arrays[0]), bits(arrays[0]), 0, bits(arrays[1])]
    elif kind == merges.AREA:
        parts = [*(bits(arrays[1]), bits(arrays[0])) * 2, 0, flags(arrays[2])]
    elif kind == merges.DECAY:
        values, share = filled(arrays[0]), numbers(arrays[1])
        parts = [each.view(np.int64) for each in (values, 1 - share, share * values)]
    for at, part in enumerate([1, *parts]):
        words[:, at] = part
    if counted is not None:
        words[~counted] = 0


def lifted(agg: Aggregate, arrays: Sequence[pa.Array]) -> Vector:
    words = np.empty((len(arrays[0]), merges.WIDTHS[operation(agg)]), np.int64)
    lift(agg, arrays, words)
    return words


def finish(agg: Aggregate, words: Vector) -> pa.Array:
    kind, counts, reals = operation(agg), words[:, 0], words.view(np.float64)
    if kind == merges.COUNT:
        return column(counts, BIGINT)
    if kind == merges.SUM:
        return summaries.from_double_sums(agg, counts, reals[:, 1])
    if kind == merges.WHOLE_SUM:
        return summaries.from_whole_sums(agg, counts, words[:, 1], words[:, 2])
    if kind == merges.MOMENTS:
        return summaries.from_squares(agg, counts, reals[:, 2])
    if kind == merges.LEAST:
        return from_bits(words[:, 2], agg.type, words[:, 1] != 0)
    with np.errstate(all="ignore"):
        if kind == merges.COMOMENTS:
            return _of_pairs(agg.function, counts, reals)
        if kind == merges.INCREASE:
            values = reals[:, 3]
        elif kind == merges.DECAY:
            values = reals[:, 1] * reals[:, 2] + reals[:, 3]
        elif agg.function == "integral":
            values = reals[:, 5] / SECOND
        else:
            span = words[:, 3] - words[:, 1]
            values = np.where(span != 0, reals[:, 5] / span, reals[:, 4])
    return column(values, DOUBLE, counts > 0)


def _of_pairs(name: str, counts: Vector, reals: Vector) -> pa.Array:
    mean_y, yy, mean_x, xx, xy = reals[:, 1:].T
    if name.startswith("covar"):
        freedom = counts - (name == "covar_samp")
        return column(xy / freedom, DOUBLE, freedom > 0)
    if name == "corr":
        return column(np.clip(xy / (np.sqrt(xx) * np.sqrt(yy)), -1, 1), DOUBLE, (xx != 0) & (yy != 0))
    if name == "regr_r2":
        return column(np.where(yy == 0, 1.0, np.minimum(xy / xx * (xy / yy), 1)), DOUBLE, xx != 0)
    return column(xy / xx if name == "regr_slope" else mean_y - xy / xx * mean_x, DOUBLE, xx != 0)
