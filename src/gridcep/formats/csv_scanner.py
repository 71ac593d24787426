# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Reads clean delimited text in one pass, without the GIL. On anything odd it gives up, and Arrow reads it.

Bounds are not checked. That is safe because the data ends with a newline, no field reader steps past a
newline, each looks at a byte only after it has accepted the one before, and rows are counted.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import Byte, Bytes, ConstLongs, Ints, Long, LongTable
from cython.cimports.libc.stdlib import strtod
from cython.cimports.libc.string import memcpy

SKIPPED, TEXT, DOUBLE, WHOLE, LOCAL_TIME, ZONED_TIME = range(6)
# The cell of an empty number. As a DOUBLE it is a NaN, and no whole number that is read is as large.
EMPTY = 2**63 - 1

_EMPTY = cython.declare(Long, EMPTY)
_DAYS_BEFORE = cython.declare(
    cython.longlong[13], [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365]
)
_TENS = cython.declare(cython.longlong[16], [10**power for power in range(16)])


def scan(data: bytes, rows: Long, separator: Byte, kinds: ConstLongs, least: Long) -> Any:
    """One row of cells for each field that is not skipped, or None. `gather` gives those of TEXT.

    A line may end after `least` fields.
    """
    size: Long = len(data)
    if not (size and data[size - 1] == ord("\n")) or size >= 2**31 or chr(separator) not in ",;|\t":
        return None
    table = np.empty((np.count_nonzero(kinds), rows), np.int64)
    cells: LongTable = table
    text: cython.p_const_uchar = data
    with cython.nogil:
        end: Long = _rows(text, size, separator, kinds, least, cells)
    return table if end == size else None


def gather(data: bytes, cells: ConstLongs) -> tuple[Any, Any, bool]:
    """The offsets and bytes of a column of text, and whether a value may be padded or stand for NULL."""
    text: cython.p_const_uchar = data
    offsets: Ints = np.empty(cells.shape[0] + 1, np.int32)
    row: Long
    size: Long = 0
    doubtful: cython.bint = False
    with cython.nogil:
        offsets[0] = 0
        for row in range(cells.shape[0]):
            size += cython.cast(cython.uint, cells[row])
            offsets[row + 1] = cython.cast(cython.int, size)
    letters: Bytes = np.empty(size + 16, np.uint8)
    spare: Long = len(data) - 16
    with cython.nogil:
        for row in range(cells.shape[0]):
            start: Long = cells[row] >> 32
            size = cython.cast(cython.uint, cells[row])
            if size <= 16 and start <= spare:
                # A copy of fixed size is one instruction.
                memcpy(cython.address(letters[offsets[row]]), text + start, 16)
            else:
                memcpy(cython.address(letters[offsets[row]]), text + start, size)
            first: Byte = text[start]
            if (
                size == 0
                or first <= 32
                or first == 0xC2
                or first == ord("\\")
                or first == ord("=")
                or text[start + size - 1] <= 32
                or text[start + size - 1] == 0xA0
                or (size == 4 and first | 32 == ord("n"))
            ):
                doubtful = True
    return np.asarray(offsets), np.asarray(letters), doubtful


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _rows(
    text: cython.p_const_uchar, size: Long, separator: Byte, kinds: ConstLongs, least: Long, cells: LongTable
) -> Long:
    """Like the readers of fields, it returns where it stopped, or -1 on giving up."""
    at: Long = 0
    row: Long
    field: Long
    last: Long = kinds.shape[0] - 1
    unused: Long = 0
    for row in range(cells.shape[1]):
        if at >= size:
            return -1
        column: Long = 0
        for field in range(last + 1):
            kind: Long = kinds[field]
            cell: cython.pointer[Long] = cython.address(unused)
            if kind:
                cell = cython.address(cells[column, row])
                column += 1
            quoted: cython.bint = text[at] == ord('"')
            at += quoted
            if kind <= 1:
                at = _text(text, at, ord('"') if quoted else separator, cell)
            elif kind <= 3:
                at = _number(text, at, kind == 3, cell)
            else:
                at = _time(text, at, kind == 5, cell)
            if at < 0 or (quoted and text[at] != ord('"')):
                return -1
            at += quoted
            if field < last and text[at] == separator:
                at += 1
                continue
            at += text[at] == ord("\r")
            # After an early end, the fields that are left find the newline, and so are empty.
            if text[at] != ord("\n") or field + 1 < least:
                return -1
        at += 1
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _text(text: cython.p_const_uchar, start: Long, end: Byte, cell: cython.pointer[Long]) -> Long:
    at: Long = start
    while text[at] != end and (text[at] > ord('"') or text[at] not in b'"\r\n'):
        at += 1
    cell[0] = start << 32 | (at - start)
    # A byte order mark in the middle is left by joining files.
    return -1 if text[start] == 0xEF and text[start + 1] == 0xBB else at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_digit(letter: Byte) -> cython.bint:
    return ord("0") <= letter <= ord("9")


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _number(text: cython.p_const_uchar, start: Long, whole: cython.bint, cell: cython.pointer[Long]) -> Long:
    negative: cython.bint = text[start] == ord("-")
    first: Long = start + negative
    at: Long = first
    digits: cython.ulonglong = 0
    while _is_digit(text[at]):
        digits = 10 * digits + (text[at] - ord("0"))
        at += 1
    if at == first:
        cell[0] = _EMPTY
        return -1 if negative else at
    if whole:
        # 007 may be an id.
        if at - first > 18 or (text[first] == ord("0") and (negative or at - first > 1)):
            return -1
        cell[0] = -cython.cast(Long, digits) if negative else cython.cast(Long, digits)
        return at
    decimals: Long = 0
    if text[at] == ord(".") and _is_digit(text[at + 1]):
        at += 1
        while _is_digit(text[at]):
            digits = 10 * digits + (text[at] - ord("0"))
            at += 1
            decimals += 1
    value: cython.double
    if at - first <= 15 and text[at] | 32 != ord("e"):
        # Both numbers are exact as doubles, so their quotient is rounded just once.
        value = cython.cast(cython.double, cython.cast(Long, digits)) / _TENS[decimals]
        value = -value if negative else value
    else:
        end: cython.p_char = cython.NULL
        value = strtod(cython.cast(cython.p_const_char, text + start), cython.address(end))
        if text[at] | 32 == ord("e"):
            at += 2 if text[at + 1] in b"+-" else 1
            while _is_digit(text[at]):
                at += 1
        # Where the locale has a decimal comma, strtod ends elsewhere.
        if cython.cast(cython.p_const_uchar, end) != text + at or value - value != 0:
            return -1
    memcpy(cell, cython.address(value), 8)
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _pair(text: cython.p_const_uchar, at: Long, limit: Long) -> Long:
    """Two digits below the limit, or -1."""
    if not (_is_digit(text[at]) and _is_digit(text[at + 1])):
        return -1
    value: Long = 10 * text[at] + text[at + 1] - 11 * ord("0")
    return value if value < limit else -1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _days(text: cython.p_const_uchar, at: Long) -> Long:
    """From 0001-01-01 to a date such as 2024-03-14, or -1."""
    century: Long = _pair(text, at, 100)
    year: Long = _pair(text, at + 2, 100) if century > 0 else -1
    month: Long = _pair(text, at + 5, 13) if year >= 0 and text[at + 4] == ord("-") else -1
    day: Long = _pair(text, at + 8, 32) if month > 0 and text[at + 7] == ord("-") else -1
    if day <= 0:
        return -1
    leap: Long = 1 if (year if year else century) % 4 == 0 else 0
    if day > _DAYS_BEFORE[month] - _DAYS_BEFORE[month - 1] + (leap if month == 2 else 0):
        return -1
    past: Long = 100 * century + year - 1
    day += _DAYS_BEFORE[month - 1] + (leap if month > 2 else 0)
    days: Long = 365 * past + past // 4 - past // 100 + past // 400 + day - 1
    return days


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _time(text: cython.p_const_uchar, at: Long, zoned: cython.bint, cell: cython.pointer[Long]) -> Long:
    days: Long = _days(text, at)
    hour: Long = _pair(text, at + 11, 24) if days >= 0 and text[at + 10] in b"T " else -1
    minute: Long = _pair(text, at + 14, 60) if hour >= 0 and text[at + 13] == ord(":") else -1
    if minute < 0:
        return -1
    at += 16
    second: Long = 0
    micros: Long = 0
    if text[at] == ord(":"):
        second = _pair(text, at + 1, 60)
        if second < 0:
            return -1
        at += 3
        if text[at] == ord(".") and _is_digit(text[at + 1]):
            missing: Long = 6
            at += 1
            while missing and _is_digit(text[at]):
                micros = 10 * micros + (text[at] - ord("0"))
                at += 1
                missing -= 1
            micros *= _TENS[missing]
    minute += 60 * (hour + 24 * (days - 719_162))
    if zoned and text[at] == ord("Z"):
        at += 1
    elif zoned:
        hours: Long = _pair(text, at + 1, 24) if text[at] in b"+-" else -1
        minutes: Long = _pair(text, at + 4, 60) if hours >= 0 and text[at + 3] == ord(":") else -1
        if minutes < 0:
            return -1
        minute -= (60 * hours + minutes) * (1 if text[at] == ord("+") else -1)
        at += 6
    cell[0] = (60 * minute + second) * 1_000_000 + micros
    return at
