# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""Gives each distinct key a small number, its slot, so that state can live in plain arrays.

A key is spelled as 64-bit words, column after column, such that no spelling is the start of another:
- a value of fixed width is one word. NULL, and the value that equals _ESCAPE, are _ESCAPE and a second word;
- text is its length in four bytes (-1 for NULL), then its bytes, padded with zeros to whole words.

The spellings lie end to end in an arena, which is compacted instead of grown while much of it is dead.
The index is an open-addressing table of slots, at most half full. Releasing a key shifts its followers
back and leaves no tombstone. Slots depend on the order of the keys alone, never on their hashes.
"""

from collections.abc import Sequence
from typing import Any

import cython
import numpy as np
import pyarrow as pa
from cython.cimports.gridcep.model.native import (
    Bytes,
    ConstBytes,
    ConstInts,
    ConstLongs,
    Hash,
    Int,
    Ints,
    Long,
    Longs,
)
from cython.cimports.libc.string import memcpy

from gridcep.compute.columns import column, numbers
from gridcep.model.errors import ProgramError
from gridcep.model.types import DOUBLE, TEXT, type_name

_ESCAPE = cython.declare(Long, -0x7A5B_3C1D_2E4F_6071)
_MIXER = cython.declare(Hash, 0x9E37_79B9_7F4A_7C15)
# Python's own hash differs from process to process, so that no one can prepare keys that collide.
_SEED = cython.declare(Long, hash("gridcep"))
_FREE = cython.declare(Int, -1)
# Rows spelled at a time: few enough to stay in the cache.
_BLOCK = cython.declare(Long, 2048)
_SMALLEST = 8
_NO_BYTES = np.zeros(0, np.uint8)


def check_key_type(data_type: pa.DataType) -> None:
    if pa.types.is_nested(data_type):
        raise ProgramError(f"A key cannot be of type {type_name(data_type)}. Use its fields or elements.")


@cython.final
@cython.cclass
class _KeyColumn:
    """The buffers of one array."""

    is_text: cython.bint
    has_nulls: cython.bint
    offset: Long
    validity: ConstBytes
    values: ConstLongs
    bounds: ConstInts
    text: ConstBytes

    def __init__(self, array: Any, is_text: cython.bint, is_double: cython.bint) -> None:
        buffers = array.buffers()
        self.is_text, self.has_nulls, self.offset = is_text, array.null_count > 0, array.offset
        if self.has_nulls:
            # An array of type NULL has no bitmap.
            bitmap = buffers[0] or bytes((self.offset + len(array)) // 8 + 1)
            self.validity = np.frombuffer(bitmap, np.uint8)
        if is_text:
            self.bounds = np.frombuffer(buffers[1], np.int32, len(array) + 1, 4 * self.offset)
            self.text = np.frombuffer(buffers[2], np.uint8) if buffers[2] else _NO_BYTES
        elif is_double:
            # The two zeros are one key, and so are all NaNs.
            doubles = numbers(array)
            self.values = np.where(doubles == doubles, doubles + 0.0, np.nan).view(np.int64)
        else:
            self.values = numbers(array)

    @cython.cfunc
    @cython.inline
    def is_null(self, row: Long) -> cython.bint:
        bit: Long = row + self.offset
        if self.has_nulls:
            return not (self.validity[bit >> 3] >> (bit & 7)) & 1
        return False

    @cython.cfunc
    def measure(self, first: Long, count: Long, sizes: Longs) -> cython.void:
        """Adds each row's number of words to `sizes`."""
        i: Long
        if self.is_text:
            bounds: ConstInts = self.bounds[first:]
            for i in range(count):
                sizes[i] += 1 if self.is_null(first + i) else _text_words(bounds[i + 1] - bounds[i])
        else:
            values: ConstLongs = self.values[first:]
            for i in range(count):
                sizes[i] += 2 if values[i] == _ESCAPE or self.is_null(first + i) else 1

    @cython.cfunc
    def spell_numbers(self, first: Long, count: Long, cursors: Longs, words: Longs) -> cython.void:
        values: ConstLongs = self.values[first:]
        i: Long
        for i in range(count):
            null: cython.bint = self.is_null(first + i)
            word: Long = _ESCAPE if null else values[i]
            at: Long = cursors[i]
            words[at], cursors[i] = word, at + 1
            if word == _ESCAPE:
                words[at + 1], cursors[i] = null, at + 2

    @cython.cfunc
    def spell_texts(self, first: Long, count: Long, cursors: Longs, words: Longs) -> cython.void:
        bounds: ConstInts = self.bounds[first:]
        text: ConstBytes = self.text
        i: Long
        for i in range(count):
            start: Long = bounds[i]
            length: Int = -1 if self.is_null(first + i) else bounds[i + 1] - start
            at: Long = cursors[i]
            end: Long = at + _text_words(length)
            words[end - 1], cursors[i] = 0, end
            memcpy(cython.address(words[at]), cython.address(length), 4)
            if length > 0:
                if start + length > text.shape[0]:
                    raise IndexError("a text runs past its buffer")
                memcpy(_after_length(cython.address(words[at])), cython.address(text[start]), length)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _text_words(length: Long) -> Long:
    return (length + 11) >> 3


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _after_length(word: cython.p_void) -> cython.p_uchar:
    return cython.cast(cython.p_uchar, word) + 4


@cython.cfunc
@cython.inline
def _length_at(words: Longs, at: Long) -> Int:
    length: Int = 0
    memcpy(cython.address(length), cython.address(words[at]), 4)
    return length


@cython.final
@cython.cclass
class KeyTable:
    """NULL is a key like any other. With no columns there is one key, and `rows` says how many rows."""

    _types: list[Any]
    _kinds: list[Any]
    _count: Long
    _index: Ints
    # For each slot: where its spelling starts, its number of words (_FREE for a free slot), and its hash.
    # The start of a free slot is the next free slot.
    _starts: Longs
    _sizes: Ints
    _hashes: Ints
    _next_free: Long
    _arena: Longs
    _arena_used: Long
    _arena_live: Long

    def __init__(self, types: Sequence[Any]) -> None:
        for data_type in types:
            check_key_type(data_type)
        self._types = list(types)
        self._kinds = [(data_type == TEXT, data_type == DOUBLE) for data_type in types]
        self._count = self._arena_used = self._arena_live = 0
        self._starts = np.empty(0, np.int64)
        self._sizes = self._hashes = np.empty(0, np.int32)
        self._arena = np.empty(_SMALLEST, np.int64)
        self._grow(_SMALLEST)

    def __len__(self) -> Long:
        return self._count

    @property
    def capacity(self) -> Long:
        """Every slot is below this. It doubles when it must grow."""
        return len(self._sizes)

    @property
    def nbytes(self) -> Long:
        return 4 * len(self._index) + 16 * len(self._sizes) + 8 * len(self._arena)

    def slots(self, columns: Sequence[Any], rows: Long = 1) -> Any:
        """Each row's slot, as int32. An unknown key gets a free one."""
        return self._look_up(columns, rows, True)

    def find(self, columns: Sequence[Any], rows: Long = 1) -> Any:
        """Each row's slot, or -1."""
        return self._look_up(columns, rows, False)

    def live(self) -> Any:
        """The slots in use, rising."""
        return np.flatnonzero(np.asarray(self._sizes) != _FREE).astype(np.int32)

    def in_use(self, slots: Any) -> Any:
        return np.asarray(self._sizes)[slots] != _FREE

    def keys(self, slots: Any) -> list[Any]:
        """An array for each column."""
        chosen = np.asarray(slots, np.int64)
        if (np.asarray(self._sizes)[chosen] == _FREE).any():
            raise KeyError("a free slot has no key")
        cursors = np.asarray(self._starts)[chosen]
        return [
            self._read_texts(cursors) if data_type == TEXT else self._read_numbers(cursors, data_type)
            for data_type in self._types
        ]

    def release(self, slots: Any) -> None:
        """Forgets the keys. A slot that is free already is passed over."""
        chosen: ConstInts = np.ascontiguousarray(slots, np.int32)
        i: Long
        for i in range(chosen.shape[0]):
            slot: Int = chosen[i]
            if self._sizes[slot] != _FREE:
                self._unlink(slot)
                self._count -= 1
                self._arena_live -= self._sizes[slot]
                self._sizes[slot], self._starts[slot], self._next_free = _FREE, self._next_free, slot

    @cython.cfunc
    def _look_up(self, arrays: Any, rows: Long, add: cython.bint) -> Any:
        if len(arrays):
            rows = len(arrays[0])
        result = np.empty(rows, np.int32)
        if not rows:
            return result
        columns = []
        for array, data_type, kind in zip(arrays, self._types, self._kinds, strict=True):
            if array.type != data_type:
                raise TypeError(f"a key column of {array.type} was given for one of {data_type}")
            columns.append(_KeyColumn(array, *kind))
        found: Ints = result
        ends: Longs = np.empty(min(rows, _BLOCK), np.int64)
        first: Long = 0
        while first < rows:
            count: Long = min(rows - first, _BLOCK)
            self._probe_all(_spell(columns, first, count, ends), ends, found[first : first + count], add)
            first += count
        return result

    @cython.cfunc
    def _probe_all(self, words: Longs, ends: Longs, found: Ints, add: cython.bint) -> cython.void:
        i: Long
        at: Long
        start: Long = 0
        # Hashing in a pass of its own lets the processor wait for several cache misses at once below.
        for i in range(found.shape[0]):
            mixed: Hash = _SEED
            for at in range(start, ends[i]):
                mixed = (mixed ^ cython.cast(Hash, words[at])) * _MIXER
                mixed ^= mixed >> 32
            found[i] = (mixed * _MIXER) >> 33
            start = ends[i]
        start = 0
        for i in range(found.shape[0]):
            code: Int = found[i]
            size: Long = ends[i] - start
            mask: Long = self._index.shape[0] - 1
            place: Long = code & mask
            slot: Int = self._index[place]
            while slot != _FREE:
                if self._hashes[slot] == code and self._sizes[slot] == size:
                    stored: Long = self._starts[slot]
                    at = 0
                    while at < size and self._arena[stored + at] == words[start + at]:
                        at += 1
                    if at == size:
                        break
                place = (place + 1) & mask
                slot = self._index[place]
            if slot == _FREE and add:
                slot = self._add(code, size)
                for at in range(size):
                    self._arena[self._starts[slot] + at] = words[start + at]
            found[i] = slot
            start += size

    @cython.cfunc
    def _add(self, code: Int, size: Long) -> Int:
        if self._next_free == _FREE:
            self._grow(2 * self._sizes.shape[0])
        if self._arena_used + size > self._arena.shape[0]:
            self._compact(size)
        slot: Int = self._next_free
        self._next_free = self._starts[slot]
        self._starts[slot], self._sizes[slot], self._hashes[slot] = self._arena_used, size, code
        self._arena_used += size
        self._arena_live += size
        self._count += 1
        self._link(slot)
        return slot

    @cython.cfunc
    def _link(self, slot: Int) -> cython.void:
        mask: Long = self._index.shape[0] - 1
        place: Long = self._hashes[slot] & mask
        while self._index[place] != _FREE:
            place = (place + 1) & mask
        self._index[place] = slot

    @cython.cfunc
    def _unlink(self, slot: Int) -> cython.void:
        mask: Long = self._index.shape[0] - 1
        hole: Long = self._hashes[slot] & mask
        while self._index[hole] != slot:
            hole = (hole + 1) & mask
        place: Long = (hole + 1) & mask
        while self._index[place] != _FREE:
            # A follower may fill the hole if its search passes through it.
            if (place - self._hashes[self._index[place]]) & mask >= (place - hole) & mask:
                self._index[hole] = self._index[place]
                hole = place
            place = (place + 1) & mask
        self._index[hole] = _FREE

    @cython.cfunc
    def _grow(self, capacity: Long) -> cython.void:
        """Called when every slot is in use."""
        used: Long = self._sizes.shape[0]
        free = np.full(capacity - used, _FREE, np.int32)
        self._starts = np.concatenate([self._starts, np.arange(used + 1, capacity), [_FREE]])
        self._sizes = np.concatenate([self._sizes, free])
        self._hashes = np.concatenate([self._hashes, free])
        self._index = np.full(2 * capacity, _FREE, np.int32)
        self._next_free = used
        slot: Long
        for slot in range(used):
            self._link(slot)

    @cython.cfunc
    def _compact(self, wanted: Long) -> cython.void:
        """Moves the live keys to a new arena, with enough spare room to pay for the move."""
        needed: Long = self._arena_live + wanted
        arena: Longs = np.empty(needed + max(needed // 2, self._sizes.shape[0] // 2), np.int64)
        used: Long = 0
        slot: Long
        at: Long
        for slot in range(self._sizes.shape[0]):
            if self._sizes[slot] != _FREE:
                for at in range(self._sizes[slot]):
                    arena[used + at] = self._arena[self._starts[slot] + at]
                self._starts[slot] = used
                used += self._sizes[slot]
        self._arena, self._arena_used = arena, used

    def _read_numbers(self, cursors: Any, data_type: Any) -> Any:
        """Reads the next column of each key, and moves the cursors past it."""
        arena = np.asarray(self._arena)
        values = arena[cursors]
        escaped = values == _ESCAPE
        valid = ~escaped | (arena[cursors + escaped] == 0)
        cursors += 1 + escaped
        return column(values.view(np.float64) if data_type == DOUBLE else values, data_type, valid)

    def _read_texts(self, cursors: Longs) -> Any:
        count: Long = cursors.shape[0]
        bounds: Ints = np.zeros(count + 1, np.int32)
        valid: Bytes = np.empty(count, np.uint8)
        total: Long = 0
        i: Long
        for i in range(count):
            length: Int = _length_at(self._arena, cursors[i])
            valid[i] = length >= 0
            total += max(length, 0)
            bounds[i + 1] = total
        if total != bounds[count]:
            raise OverflowError("the keys hold more than 2 GB of text")
        text: Bytes = np.empty(total + 1, np.uint8)
        for i in range(count):
            length = bounds[i + 1] - bounds[i]
            word: cython.p_void = cython.address(self._arena[cursors[i]])
            memcpy(cython.address(text[bounds[i]]), _after_length(word), length)
            cursors[i] += _text_words(length)
        buffers = (np.packbits(valid, bitorder="little"), np.asarray(bounds), np.asarray(text))
        return pa.Array.from_buffers(TEXT, count, [pa.py_buffer(buffer) for buffer in buffers])


@cython.cfunc
def _spell(columns: list[Any], first: Long, count: Long, ends: Longs) -> Longs:
    """The keys of some rows, end to end. `ends` is filled with where each stops."""
    part: _KeyColumn
    i: Long
    ends[:] = 0
    for part in columns:
        part.measure(first, count, ends)
    total: Long = 0
    for i in range(count):
        ends[i], total = total, total + ends[i]
    words: Longs = np.empty(total, np.int64)
    for part in columns:
        if part.is_text:
            part.spell_texts(first, count, ends, words)
        else:
            part.spell_numbers(first, count, ends, words)
    return words
