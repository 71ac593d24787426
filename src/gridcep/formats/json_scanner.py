# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""Finds the values in flat JSON objects without making a Python object of any.

It takes only what needs no thought: known keys, each at most once; text without escapes; numbers, booleans
and null. For anything else it gives up, and the messages are decoded one by one.
"""

from collections.abc import Sequence
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstBytes, ConstLongs, Long, LongTable

QUOTED, NUMBER, BOOLEAN = 0, 1, 2


@cython.final
@cython.cclass
class JsonScanner:
    _names: ConstBytes
    _name_ends: ConstLongs
    _kinds: ConstLongs
    _data: ConstBytes
    # For each column, where each message's value starts and ends; both are 0 if it has none.
    _spans: LongTable

    def __init__(self, names: Sequence[str], kinds: Sequence[int]) -> None:
        keys = [f'"{name}"'.encode() for name in names]
        self._names = np.frombuffer(b"".join(keys), np.uint8)
        self._name_ends = np.cumsum([0, *map(len, keys)], dtype=np.int64)
        self._kinds = np.array(kinds, np.int64)

    def scan(self, data: bytes, payloads: list[bytes]) -> Any:
        """`data` has the payloads, each followed by a zero byte. Gives the spans, or None."""
        spans = np.zeros((len(self._kinds), 2 * len(payloads)), np.int64)
        self._data, self._spans = data, spans
        at: Long = 0
        row: Long
        for row in range(len(payloads)):
            end: Long = at + len(payloads[row])
            if self._object(at, row) != end:
                return None
            at = end + 1
        return spans

    @cython.cfunc
    def _object(self, at: Long, row: Long) -> Long:
        """Like the others, it returns where it stopped; 0 or less on giving up."""
        column: Long = -1
        at = self._blanks(at)
        if self._data[at] != ord("{"):
            return -2
        while True:
            at = self._blanks(at + 1)
            column = self._key(at, column + 1)
            if column < 0 or self._spans[column, 2 * row + 1]:
                return -2
            at = self._blanks(at + self._name_ends[column + 1] - self._name_ends[column])
            if self._data[at] != ord(":"):
                return -2
            at = self._value(self._blanks(at + 1), column, row)
            if at < 0:
                return -2
            at = self._blanks(at)
            if self._data[at] != ord(","):
                return self._blanks(at + 1) if self._data[at] == ord("}") else -2

    @cython.cfunc
    def _key(self, at: Long, likeliest: Long) -> Long:
        count: Long = self._kinds.shape[0]
        step: Long
        for step in range(likeliest, likeliest + count):
            column: Long = step - count if step >= count else step
            letter: Long = self._name_ends[column]
            shift: Long = at - letter
            end: Long = self._name_ends[column + 1]
            while letter < end and self._data[shift + letter] == self._names[letter]:
                letter += 1
            if letter == end:
                return column
        return -2

    @cython.cfunc
    def _value(self, at: Long, column: Long, row: Long) -> Long:
        end: Long
        kind: Long = self._kinds[column]
        if self._data[at] == ord("n"):
            return self._word(at, b"null")
        if kind == 0:
            if self._data[at] != ord('"'):
                return -2
            at += 1
            end = at
            while self._data[end] != ord('"'):
                if self._data[end] < ord(" ") or self._data[end] == ord("\\"):
                    return -2
                end += 1
        elif kind == 1:
            end = self._number(at)
        else:
            end = self._word(at, b"true") if self._data[at] == ord("t") else self._word(at, b"false")
        if end < 0:
            return -2
        self._spans[column, 2 * row] = at
        self._spans[column, 2 * row + 1] = end
        return end + (kind == 0)

    @cython.cfunc
    def _number(self, start: Long) -> Long:
        first: Long = start + (self._data[start] == ord("-"))
        at: Long = first + 1 if self._data[first] == ord("0") else self._digits(first)
        if at > 0 and self._data[at] == ord("."):
            at = self._digits(at + 1)
        elif at > 0 and (at - first > 18 or (first > start and self._data[first] == ord("0"))):
            # JSON's -0 is a whole number, without a sign.
            return -2
        if at > 0 and self._data[at] | 32 == ord("e"):
            at = self._digits(at + 1 + (self._data[at + 1] == ord("+") or self._data[at + 1] == ord("-")))
        return at

    @cython.cfunc
    def _digits(self, start: Long) -> Long:
        at: Long = start
        while ord("0") <= self._data[at] <= ord("9"):
            at += 1
        return at if at > start else -2

    @cython.cfunc
    def _word(self, at: Long, word: cython.p_const_char) -> Long:
        letter: Long = 0
        while word[letter]:
            if self._data[at + letter] != word[letter]:
                return -2
            letter += 1
        return at + letter

    @cython.cfunc
    def _blanks(self, at: Long) -> Long:
        while self._data[at] in b" \t\r\n":
            at += 1
        return at
