# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, show_performance_hints=False
"""The inner loops of aggregation. Each takes rows strictly in order, so cuts between batches leave no trace.

`add_*` and `pick_*` fold row i into the state of slots[i]. `range_*` fold rows [starts[i], ends[i]), and
carry on from the range before where the next only extends it. NULLs have been taken out beforehand.
"""

from typing import Any

import cython
from cython.cimports.gridcep.model.native import (
    ConstDoubles,
    ConstInts,
    ConstLongs,
    Doubles,
    Int,
    Ints,
    Long,
    Longs,
    LongTable,
)


def add_counts(slots: ConstInts, counts: Longs) -> None:
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            counts[slots[i]] += 1


def add_doubles(slots: ConstInts, values: ConstDoubles, counts: Longs, sums: Doubles) -> None:
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            counts[slots[i]] += 1
            sums[slots[i]] += values[i]


def add_wholes(slots: ConstInts, values: ConstLongs, counts: Longs, highs: Longs, lows: Longs) -> None:
    """The sum is highs * 2**32 + lows, which has room for sums that pass 64 bits on their way."""
    i: Long
    mask: Long = 0xFFFF_FFFF
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            low: Long = lows[slot] + (values[i] & mask)
            counts[slot] += 1
            highs[slot] += (values[i] >> 32) + (low >> 32)
            lows[slot] = low & mask


def add_moments(
    slots: ConstInts, values: ConstDoubles, counts: Longs, means: Doubles, squares: Doubles
) -> None:
    """Welford's method: `squares` sums the squared distances from the mean."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            distance: cython.double = values[i] - means[slot]
            counts[slot] += 1
            means[slot] += distance / counts[slot]
            squares[slot] += distance * (values[i] - means[slot])


def pick_least(slots: ConstInts, ranks: ConstLongs, counts: Longs, best: Longs, winners: Longs) -> None:
    """Notes in `winners` the row that beats all earlier ones of its slot, if one does."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            if not counts[slot] or ranks[i] < best[slot]:
                best[slot], winners[slot] = ranks[i], i
            counts[slot] += 1


def pick_text(slots: ConstInts, texts: list[str], greatest: cython.bint, best: Any, winners: Longs) -> None:
    """As `pick_least`; `best` is an array of objects, with None where there is nothing yet."""
    i: Long
    for i in range(slots.shape[0]):
        text, held = texts[i], best[slots[i]]
        if held is None or (text > held if greatest else text < held):
            best[slots[i]], winners[slots[i]] = text, i


def pick_end(slots: ConstInts, last: cython.bint, counts: Longs, winners: Longs) -> None:
    """As `pick_least`, for the first or the last row of each slot."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            if last or not counts[slots[i]]:
                winners[slots[i]] = i
            counts[slots[i]] += 1


def collect_winners(slots: ConstInts, winners: Longs, rows: Longs) -> Long:
    """Moves the winning rows to `rows`, leaving -1 behind, and counts them."""
    i: Long
    count: Long = 0
    with cython.nogil:
        for i in range(slots.shape[0]):
            if winners[slots[i]] == i:
                winners[slots[i]], rows[count] = -1, i
                count += 1
    return count


def link_items(slots: ConstInts, items: ConstInts, lists: LongTable, previous: Ints) -> None:
    """Appends item i to the list of slots[i]. `lists` holds each slot's length and last item."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            previous[items[i]], lists[slot, 1] = lists[slot, 1], items[i]
            lists[slot, 0] += 1


def list_items(slots: ConstInts, lists: LongTable, previous: ConstInts, items: Ints) -> None:
    """Fills `items` with the lists of these slots, one after the other."""
    i: Long
    at: Long
    start: Long = 0
    with cython.nogil:
        for i in range(slots.shape[0]):
            item: Int = lists[slots[i], 1]
            for at in range(start + lists[slots[i], 0] - 1, start - 1, -1):
                items[at], item = item, previous[item]
            start += lists[slots[i], 0]


def range_sums(values: ConstDoubles, starts: ConstLongs, ends: ConstLongs, sums: Doubles) -> None:
    i: Long
    row: Long = 0
    total: cython.double = 0
    with cython.nogil:
        for i in range(starts.shape[0]):
            if not i or starts[i] != starts[i - 1] or ends[i] < row:
                row, total = starts[i], 0
            while row < ends[i]:
                total += values[row]
                row += 1
            sums[i] = total


def range_squares(values: ConstDoubles, starts: ConstLongs, ends: ConstLongs, squares: Doubles) -> None:
    i: Long
    row: Long = 0
    mean: cython.double = 0
    total: cython.double = 0
    with cython.nogil:
        for i in range(starts.shape[0]):
            if not i or starts[i] != starts[i - 1] or ends[i] < row:
                row, mean, total = starts[i], 0, 0
            while row < ends[i]:
                distance: cython.double = values[row] - mean
                mean += distance / (row - starts[i] + 1)
                total += distance * (values[row] - mean)
                row += 1
            squares[i] = total


def range_least(ranks: ConstLongs, starts: ConstLongs, ends: ConstLongs, winners: Longs) -> None:
    i: Long
    row: Long = 0
    best: Long = 0
    with cython.nogil:
        for i in range(starts.shape[0]):
            if not i or starts[i] != starts[i - 1] or ends[i] < row:
                row = best = starts[i]
            while row < ends[i]:
                if ranks[row] < ranks[best]:
                    best = row
                row += 1
            winners[i] = best


def track_groups(
    slots: ConstInts, times: ConstLongs, seqs: ConstLongs, groups: LongTable, firsts: Longs
) -> Long:
    """Keeps for each group: its number of events, then time and SEQ of the first, and of the last.

    Notes in `firsts` the rows that start a group, and counts them.
    """
    i: Long
    count: Long = 0
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            if not groups[slot, 0]:
                groups[slot, 1], groups[slot, 2], firsts[count] = times[i], seqs[i], i
                count += 1
            groups[slot, 0] += 1
            groups[slot, 3], groups[slot, 4] = times[i], seqs[i]
    return count


def track_unsorted(
    slots: ConstInts, times: ConstLongs, seqs: ConstLongs, groups: LongTable, firsts: Longs
) -> Long:
    """As `track_groups`, for rows in any order: first and last go by time, then by SEQ."""
    i: Long
    count: Long = 0
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            new: cython.bint = not groups[slot, 0]
            if new:
                firsts[count] = i
                count += 1
            if new or times[i] < groups[slot, 1] + (seqs[i] < groups[slot, 2]):
                groups[slot, 1], groups[slot, 2] = times[i], seqs[i]
            if new or times[i] > groups[slot, 3] - (seqs[i] > groups[slot, 4]):
                groups[slot, 3], groups[slot, 4] = times[i], seqs[i]
            groups[slot, 0] += 1
    return count


def number_sessions(slots: ConstInts, times: ConstLongs, gap: Long, keys: LongTable, sessions: Longs) -> None:
    """Numbers each key's sessions from 1. `keys` holds a key's current session and its last time."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            slot: Int = slots[i]
            if not keys[slot, 0] or times[i] - keys[slot, 1] >= gap:
                keys[slot, 0] += 1
            keys[slot, 1], sessions[i] = times[i], keys[slot, 0]


def number_rows(slots: ConstInts, keys: LongTable, positions: Longs) -> None:
    """Numbers each key's rows from 0. `keys` holds how many a key has had."""
    i: Long
    with cython.nogil:
        for i in range(slots.shape[0]):
            positions[i] = keys[slots[i], 0]
            keys[slots[i], 0] += 1
