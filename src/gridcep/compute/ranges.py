"""Aggregates over ranges of rows, which is what the measures of a match are."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gridcep.compute import folds, merges, partials, summaries
from gridcep.compute.columns import Vector, column, numbers, spread, take
from gridcep.compute.keys import KeyTable
from gridcep.model.expr import Aggregate
from gridcep.model.types import BIGINT, DOUBLE


def aggregate_ranges(
    agg: Aggregate, argument_arrays: Sequence[pa.Array], starts: Vector, ends: Vector
) -> pa.Array:
    """The aggregate over rows [start, end) for each range.

    Ranges may overlap. One that only extends the range before it costs just its new rows.
    """
    arrays = list(argument_arrays)
    starts = np.ascontiguousarray(starts, np.int64)
    ends = np.maximum(starts, np.asarray(ends, np.int64))
    if agg.distinct and len(starts):
        arrays[0], starts, ends = _without_repeats(arrays[0], starts, ends)
        del arrays[1:]
    counted = summaries.counted_rows(agg, arrays)
    if counted is not None:
        before, rows = _running_total(counted), np.flatnonzero(counted)
        # An empty range may lie anywhere.
        starts, ends = before.take(starts, mode="clip"), before.take(ends, mode="clip")
        arrays = [take(array, rows) for array in arrays]
    return _summarise(agg, arrays, starts, ends)


def _summarise(agg: Aggregate, arrays: list[pa.Array], starts: Vector, ends: Vector) -> pa.Array:
    name, counts = agg.function, ends - starts
    if name in ("count", "count_if"):
        return column(counts, BIGINT)
    values = arrays[0]
    if name in (*summaries.PAIRED, *summaries.STEPPING):
        rows = partials.lifted(agg, arrays)
        merged = np.zeros((len(starts), rows.shape[1]), np.int64)
        merges.merge_ranges(partials.operation(agg), rows, starts, ends, merged)
        return partials.finish(agg, merged)
    if name in ("first", "last"):
        return take(values, starts if name == "first" else ends - 1, counts > 0)
    if name in summaries.COLLECTING:
        return summaries.from_values(agg, values, starts, counts)
    if name in summaries.LEAST or name in summaries.GREATEST:
        winners = np.empty(len(starts), np.int64)
        folds.range_least(summaries.ranks(arrays[-1], name in summaries.GREATEST), starts, ends, winners)
        return take(values, winners, counts > 0)
    totals = np.empty(len(starts))
    if name in summaries.MOMENTS:
        folds.range_squares(numbers(values), starts, ends, totals)
        return summaries.from_squares(agg, counts, totals)
    if values.type == DOUBLE:
        folds.range_sums(numbers(values), starts, ends, totals)
        return summaries.from_double_sums(agg, counts, totals)
    halves = (_running_total(numbers(values) >> 32), _running_total(numbers(values) & 0xFFFF_FFFF))
    highs, lows = (half.take(ends, mode="clip") - half.take(starts, mode="clip") for half in halves)
    return summaries.from_whole_sums(agg, counts, highs, lows)


def _running_total(values: Vector) -> Vector:
    return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])


def _without_repeats(values: pa.Array, starts: Vector, ends: Vector) -> tuple[pa.Array, Vector, Vector]:
    """Lays out the rows from each distinct start, keeping the first of each value."""
    origins, which = np.unique(starts, return_inverse=True)
    lengths = np.zeros(len(origins), np.int64)
    np.maximum.at(lengths, which, ends - starts)
    laid_out = take(values, spread(origins, lengths))
    owners = column(np.repeat(np.arange(len(origins)), lengths), BIGINT)
    # A new table hands out rising slots, so a value is new where the highest slot so far rises.
    slots = KeyTable([BIGINT, values.type]).slots([owners, laid_out])
    is_new = np.diff(np.maximum.accumulate(slots), prepend=-1) > 0
    before, first = _running_total(is_new), _running_total(lengths)[which]
    return take(laid_out, np.flatnonzero(is_new)), before[first], before[first + ends - starts]
