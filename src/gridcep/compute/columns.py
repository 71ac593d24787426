"""Between Arrow arrays and NumPy, and other small things that kernels share."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, NULL, TEXT

Vector: TypeAlias = NDArray[Any]
# An array, or a scalar that stands for every row.
Datum: TypeAlias = Any


def numbers(array: pa.Array) -> Vector:
    """float64 for DOUBLE and int64 for the other types of fixed width. NULLs hold arbitrary values."""
    kind = array.type
    if kind == DOUBLE:
        dtype: type = np.float64
    elif kind == DATE:
        dtype = np.int32
    elif kind in (BOOLEAN, NULL):
        return numbers(array.cast(BIGINT))
    else:
        dtype = np.int64
    if not len(array):
        return np.empty(0, np.int64 if dtype is np.int32 else dtype)
    values: Vector = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]
    return values.astype(np.int64) if dtype is np.int32 else values


def column(values: Vector, data_type: pa.DataType, valid: Vector | None = None) -> pa.Array:
    """The inverse of `numbers`. It may share memory with `values`."""
    if data_type == BOOLEAN:
        data = np.packbits(values.astype(bool, copy=False), bitorder="little")
    elif data_type == NULL:
        return pa.nulls(len(values))
    else:
        dtype = np.float64 if data_type == DOUBLE else np.int32 if data_type == DATE else np.int64
        data = np.ascontiguousarray(values, dtype)
    bitmap = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(data_type, len(values), [bitmap, pa.py_buffer(data)])


def flags(array: pa.Array) -> Vector:
    """Where a BOOLEAN array is true."""
    known = array.fill_null(False) if array.null_count else array
    return np.asarray(known.to_numpy(zero_copy_only=False))


def present(*arrays: pa.Array) -> Vector:
    """Where none of the arrays is NULL."""
    masks = [flags(array.is_valid()) for array in arrays if array.null_count]
    return reduce(np.logical_and, masks) if masks else np.ones(len(arrays[0]), bool)


def filled(array: pa.Array) -> Vector:
    """As `numbers`, with 0 for NULL."""
    return np.where(present(array), numbers(array), 0) if array.null_count else numbers(array)


def take(array: pa.Array, rows: Vector, valid: Vector | None = None) -> pa.Array:
    return array.take(column(rows, BIGINT, valid))


def only_where(keep: Datum, values: Datum) -> Datum:
    return pc.if_else(keep, values, pa.scalar(None, values.type))


def joined(*parts: Datum | str, separator: str = "") -> Datum:
    """The texts side by side; NULL if one is."""
    texts = [_text_scalar(part) if isinstance(part, str) else part for part in (*parts, separator)]
    return pc.call_function("binary_join_element_wise", texts)


@lru_cache(maxsize=1024)
def _text_scalar(text: str) -> pa.Scalar:
    """Making a scalar costs Arrow more than joining a small batch does."""
    return pa.scalar(text, TEXT)


def lists(lengths: Vector, items: pa.Array, valid: Vector | None = None) -> pa.Array:
    offsets = column(np.concatenate([[0], np.cumsum(lengths)]), BIGINT).cast(pa.int32())
    mask = None if valid is None else column(~valid, BOOLEAN)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def list_lengths(arrays: pa.Array) -> Vector:
    """0 for NULL."""
    return filled(arrays.value_lengths().cast(BIGINT))


def lists_like(model: pa.Array, items: pa.Array) -> pa.Array:
    """Lists of the same lengths as `model`, filled from `items`."""
    return lists(list_lengths(model), items, present(model))


def text_buffers(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each value starts (and the last ends), and the bytes. Neither is a copy."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return bounds, np.frombuffer(data or b"\0", np.uint8)


def spread(starts: Vector, lengths: Vector) -> Vector:
    """The numbers of all the ranges, one range after the other."""
    before = np.cumsum(lengths) - lengths
    return np.asarray(np.repeat(starts - before, lengths) + np.arange(int(lengths.sum())))


def grown(array: Vector, size: int, fill: object = 0) -> Vector:
    """The array with at least `size` rows. It doubles, so that growing stays cheap."""
    if size <= len(array):
        return array
    larger = np.full((max(size, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger


def kernel(name: str, options: object = None) -> Callable[..., Datum]:
    """An Arrow function without the wrapper, which takes longer than the work on a small batch."""
    run = pc.get_function(name).call
    return lambda *args: run(args, options)


def as_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def concatenated(arrays: Sequence[pa.Array], data_type: pa.DataType) -> pa.Array:
    return pa.concat_arrays(arrays) if arrays else pa.nulls(0, data_type)
