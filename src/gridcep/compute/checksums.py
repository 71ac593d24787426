# cython: language_level=3, boundscheck=True, wraparound=False, show_performance_hints=False
"""The CRC-32 of each text of a column, as `zlib.crc32` gives it."""

import zlib

import cython
import numpy as np
import pyarrow as pa
from cython.cimports.gridcep.model.native import ConstBytes, ConstInts, ConstLongs, Long, Longs
from numpy.typing import NDArray

from gridcep.compute.columns import text_buffers

_ONES = 0xFFFFFFFF
_BY_BYTE = np.array([zlib.crc32(bytes([byte]), _ONES) ^ _ONES for byte in range(256)], np.int64)


def crc32s(texts: pa.Array) -> NDArray[np.int64]:
    """NULL counts as empty."""
    sums = np.empty(len(texts), np.int64)
    _fill(*text_buffers(texts.fill_null("") if texts.null_count else texts), _BY_BYTE, _ONES, sums)
    return sums


def _fill(bounds: ConstInts, data: ConstBytes, by_byte: ConstLongs, ones: Long, sums: Longs) -> None:
    row: Long
    at: Long
    crc: Long
    with cython.nogil:
        for row in range(sums.shape[0]):
            crc = ones
            for at in range(bounds[row], bounds[row + 1]):
                crc = by_byte[(crc ^ data[at]) & 255] ^ (crc >> 8)
            sums[row] = crc ^ ones
