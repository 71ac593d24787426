# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Writes times and short decimals as text. Each function gives the offsets and the bytes of a column.

Bounds are not checked: whatever the values, a row takes no more than the width that is set aside for it.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import Byte, Bytes, ConstDoubles, ConstLongs, Ints, Long
from cython.cimports.libc.math import fabs, floor

_DAY = cython.declare(Long, 86_400_000_000)
_DAYS_BEFORE_1970 = cython.declare(Long, 719_162)


@cython.final
@cython.cclass
class _Text:
    offsets: Ints
    letters: Bytes
    at: Long

    def __init__(self, count: int, widest: int) -> None:
        self.offsets, self.letters = np.zeros(count + 1, np.int32), np.empty(count * widest, np.uint8)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def letter(self, letter: Byte) -> cython.void:
        self.letters[self.at] = letter
        self.at += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def number(self, value: cython.ulonglong, width: Long) -> cython.void:
        place: Long
        for place in range(self.at + width - 1, self.at - 1, -1):
            self.letters[place] = ord("0") + value % 10
            value //= 10
        self.at += width

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def date(self, days: Long) -> cython.void:
        """Counted from 0001-01-01. Years begin in March here, which puts the leap day last."""
        days += 306
        year: Long = (400 * days + 591) // 146_097
        if days < 365 * year + year // 4 - year // 100 + year // 400:
            year -= 1
        days -= 365 * year + year // 4 - year // 100 + year // 400
        month: Long = (5 * days + 2) // 153
        self.number(year + month // 10, 4)
        self.letter(ord("-"))
        self.number((month + 2) % 12 + 1, 2)
        self.letter(ord("-"))
        self.number(days - (153 * month + 2) // 5 + 1, 2)


def iso_times(walls: ConstLongs, offsets: ConstLongs) -> tuple[Any, Any]:
    """Microseconds on the wall clock, in the years 1 to 9999, and how far that is ahead of UTC."""
    text: _Text = _Text(walls.shape[0], len("2024-03-14T15:04:00.000000+01:00"))
    row: Long
    with cython.nogil:
        for row in range(walls.shape[0]):
            micros: Long = walls[row] + _DAYS_BEFORE_1970 * _DAY
            text.date(micros // _DAY)
            second: Long = micros % _DAY // 1_000_000
            text.letter(ord("T"))
            text.number(second // 3600, 2)
            text.letter(ord(":"))
            text.number(second // 60 % 60, 2)
            text.letter(ord(":"))
            text.number(second % 60, 2)
            micros %= 1_000_000
            if micros:
                text.letter(ord("."))
                text.number(micros // 1000, 3)
                if micros % 1000:
                    text.number(micros % 1000, 3)
            minutes: Long = offsets[row] // 60_000_000
            text.letter(ord("-") if minutes < 0 else ord("+"))
            minutes = -minutes if minutes < 0 else minutes
            text.number(minutes // 60, 2)
            text.letter(ord(":"))
            text.number(minutes % 60, 2)
            text.offsets[row + 1] = cython.cast(cython.int, text.at)
    return np.asarray(text.offsets), np.asarray(text.letters)


def short_decimals(values: ConstDoubles) -> tuple[Any, Any] | None:
    """None unless each has at most nine digits before the point and five after it."""
    text: _Text = _Text(values.shape[0], 17)
    row: Long
    for row in range(values.shape[0]):
        size: cython.double = fabs(values[row])
        if not size < 1e9:
            return None
        scaled: Long = cython.cast(Long, floor(size * 1e5 + 0.5))
        if cython.cast(cython.double, scaled) / 1e5 != size:
            return None
        if values[row] < 0:
            text.letter(ord("-"))
        whole: Long = scaled // 100_000
        width: Long = 1
        limit: Long = 10
        while whole >= limit:
            width, limit = width + 1, 10 * limit
        text.number(whole, width)
        text.letter(ord("."))
        scaled, width = scaled % 100_000, 5
        while width > 1 and scaled % 10 == 0:
            scaled, width = scaled // 10, width - 1
        text.number(scaled, width)
        text.offsets[row + 1] = cython.cast(cython.int, text.at)
    return np.asarray(text.offsets), np.asarray(text.letters)
