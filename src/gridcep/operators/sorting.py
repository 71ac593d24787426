"""Orders rows of any types by whole numbers, so that NULL and NaN have one place in all of them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gridcep.compute import summaries
from gridcep.compute.columns import Vector, present
from gridcep.model.events import Batch, seqs, times
from gridcep.model.expr import SortKey


def sortable(values: pa.Array, key: SortKey | None = None) -> list[Vector]:
    """Whole numbers, the weightiest first, that order the values and are equal where those are."""
    known = present(values)
    ranks = np.where(known, summaries.ranks(values, key is not None and key.descending), 0)
    return [known if key and key.nulls_first else ~known, ranks] if values.null_count else [ranks]


def changes(parts: Sequence[Vector], order: Vector) -> Vector:
    """Where, in this order, a row differs from the one before."""
    differs = np.zeros(len(order), bool)
    for part in parts:
        ordered = part[order]
        differs[1:] |= ordered[1:] != ordered[:-1]
    return differs


def time_order(rows: Batch, keys: Sequence[str]) -> Vector | None:
    """None if the rows are in it. Slots are reused, so only keys can part the rows made of one event."""
    moments, positions = times(rows), seqs(rows)
    steps = np.diff(moments)
    if (np.where(steps == 0, np.diff(positions), steps) > 0).all():
        return None
    order = np.lexsort([positions, moments])
    if changes([positions, moments], order)[1:].all():
        return order
    return np.lexsort([*(part for key in keys for part in sortable(rows.column(key))), positions, moments])
