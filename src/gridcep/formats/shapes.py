# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""Tells the commonest kinds of value apart without a regular expression, which Arrow is slow to set up."""

from collections.abc import Container
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import Byte, Bytes, ConstBytes, ConstInts, Long

# 12; 1.5; 1.234; M12; and words.
WHOLE, POINT, POINT_AND_THREE, CODE, WORD = range(5)


def shapes_of(bounds: ConstInts, data: ConstBytes, reserved: Container[bytes]) -> Any:
    """The shape of each text, or None if one has no shape or is, in lower case, `reserved`."""
    shapes: Bytes = np.empty(bounds.shape[0] - 1, np.uint8)
    row: Long
    for row in range(shapes.shape[0]):
        start: Long = bounds[row]
        end: Long = bounds[row + 1]
        if start == end:
            return None
        shape: Long = _word(data, start, end) if _is_letter(data[start]) else _number(data, start, end)
        # Every reserved word is short, and starts with one of these.
        may_be_reserved: cython.bint = shape == 4 and end - start <= 8 and data[start] | 32 in b"tfinm"
        if shape < 0 or (may_be_reserved and bytes(data[start:end]).lower() in reserved):
            return None
        shapes[row] = cython.cast(Byte, shape)
    return np.asarray(shapes)


@cython.cfunc
def _is_letter(letter: Byte) -> cython.bint:
    return ord("a") <= letter | 32 <= ord("z")


@cython.cfunc
def _after_digits(data: ConstBytes, at: Long, end: Long) -> Long:
    while at < end and ord("0") <= data[at] <= ord("9"):
        at += 1
    return at


@cython.cfunc
def _number(data: ConstBytes, start: Long, end: Long) -> Long:
    first: Long = start + (data[start] == ord("-"))
    point: Long = _after_digits(data, first, end)
    if not 0 < point - first <= 18 or (data[first] == ord("0") and point - first > 1):
        return -2
    if point == end:
        return 0
    if data[point] != ord(".") or point + 1 == end or _after_digits(data, point + 1, end) != end:
        return -2
    return 2 if end - point == 4 and point - first <= 3 and data[first] != ord("0") else 1


@cython.cfunc
def _word(data: ConstBytes, at: Long, end: Long) -> Long:
    while at < end and _is_letter(data[at]):
        at += 1
    digits: Long = at + (at < end and data[at] in b"-_")
    if digits < end and _after_digits(data, digits, end) == end:
        return 3
    while at < end and (
        _is_letter(data[at]) or data[at] in b"_-." or (data[at] == ord(" ") and at + 1 < end)
    ):
        at += 1
    return 4 if at == end else -2
