"""A hash of keys that is the same on every machine."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import text_buffers

Hashes: TypeAlias = NDArray[np.uint64]
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hash_keys(columns: Sequence[pa.Array]) -> Hashes:
    """Saved state depends on these values: they must never change."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = mix(hashes * GOLDEN + _as_numbers(column))
    return hashes


def _as_numbers(column: pa.Array) -> Hashes:
    """Equal for equal values. A type that has no cheap number gives 0, and so does not help to divide."""
    kind = column.type
    if pa.types.is_string(kind):
        encoded = column.fill_null("").dictionary_encode()
        return np.asarray(_hash_texts(encoded.dictionary)[np.asarray(encoded.indices)])
    if pa.types.is_floating(kind):
        # Adding 0 turns -0 into 0.
        values = np.nan_to_num(np.asarray(column.cast(pa.float64()).fill_null(0.0))) + 0.0
        return np.asarray(values).view(np.uint64)
    if pa.types.is_date32(kind):
        column = column.cast(pa.int32())
    elif not pa.types.is_primitive(kind) or pa.types.is_null(kind):
        return np.zeros(len(column), np.uint64)
    return np.asarray(column.cast(pa.int64()).fill_null(0)).view(np.uint64)


def _hash_texts(texts: pa.Array) -> Hashes:
    """The sum of a hash of each byte with its position."""
    ends, data = text_buffers(texts)
    letters = data[ends[0] : ends[-1]]
    ends = ends - ends[0]
    positions = np.arange(len(letters)) - np.repeat(ends[:-1], np.diff(ends))
    sums = np.zeros(len(letters) + 1, np.uint64)
    np.cumsum(mix((256 * positions + letters + 1).view(np.uint64)), out=sums[1:])
    return np.asarray(np.diff(sums[ends]))


def mix(values: Hashes) -> Hashes:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(31))) * GOLDEN
    return values
