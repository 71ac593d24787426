# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: allow-untyped-defs, allow-untyped-calls
"""Merges the partial aggregates of two adjacent runs of rows.

A partial aggregate is a few 64-bit words. The first counts its rows, and a run without rows is all zeros.
compute/partials.py makes one of each row, says what the other words are, and reads results from them.
"""

import cython
from cython.cimports.gridcep.compute.merges import Words
from cython.cimports.gridcep.model.native import ConstInts, ConstLongs, Long, LongTable
from cython.cimports.libc.string import memcpy

COUNT, SUM, WHOLE_SUM, MOMENTS, LEAST, COMOMENTS, INCREASE, AREA, DECAY = range(9)
WIDTHS = (1, 2, 3, 3, 4, 6, 5, 7, 4)

_SUM = cython.declare(cython.int, SUM)
_WHOLE_SUM = cython.declare(cython.int, WHOLE_SUM)
_MOMENTS = cython.declare(cython.int, MOMENTS)
_LEAST = cython.declare(cython.int, LEAST)
_COMOMENTS = cython.declare(cython.int, COMOMENTS)
_INCREASE = cython.declare(cython.int, INCREASE)
_AREA = cython.declare(cython.int, AREA)
_DECAY = cython.declare(cython.int, DECAY)
_WIDTHS = cython.declare(cython.int[9], list(WIDTHS))


def merge(operation, earlier, later, out):
    """`out` may be either of the two. The types are in merges.pxd."""
    # With a width that the compiler knows, the copies of the commonest take no calls.
    if operation == _SUM:
        _merge(operation, 2, earlier, later, out)
    elif operation == _MOMENTS:
        _merge(operation, 3, earlier, later, out)
    else:
        _merge(operation, _WIDTHS[operation], earlier, later, out)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _merge(operation: cython.int, width: cython.int, earlier: Words, later: Words, out: Words) -> cython.void:
    new = cython.declare(cython.double[7])  # type: ignore[misc, valid-type]
    count: Long = earlier[0] + later[0]
    whole: cython.p_longlong = cython.cast(cython.p_longlong, new)
    takes_later: cython.bint = not earlier[0] or (operation == _LEAST and later[0] and later[3] < earlier[3])
    memcpy(new, later if takes_later else earlier, 8 * width)
    if earlier[0] and later[0]:
        other = cython.declare(cython.double[7])  # type: ignore[misc, valid-type]
        memcpy(other, later, 8 * width)
        if operation == _SUM:
            new[1] += other[1]
        elif operation == _WHOLE_SUM:
            low: Long = earlier[2] + later[2]
            whole[1], whole[2] = earlier[1] + later[1] + (low >> 32), low & 0xFFFF_FFFF
        elif operation == _MOMENTS or operation == _COMOMENTS:  # noqa: SIM109
            _merge_moments(new, other, earlier[0], later[0], operation == _COMOMENTS)
        elif operation == _INCREASE:
            new[3] += _step(new[2], other[1], new[4]) + other[3]
            new[2] = other[2]
        elif operation == _AREA:
            height: cython.double = new[4] if earlier[6] else (new[4] + other[2]) / 2
            new[5] += height * (later[1] - earlier[3]) + other[5]
            whole[3], new[4] = later[3], other[4]
        elif operation == _DECAY:
            new[2], new[3] = new[2] * other[2], new[3] * other[2] + other[3]
    memcpy(out, new, 8 * width)
    out[0] = count


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _merge_moments(
    into: cython.p_double, other: cython.p_double, own: Long, more: Long, paired: cython.bint
) -> cython.void:
    """Chan's formula, which never subtracts two large sums."""
    share: cython.double = more / cython.cast(cython.double, own + more)
    gap: cython.double = other[1] - into[1]
    into[1] += gap * share
    into[2] += other[2] + gap * gap * own * share
    if paired:
        second: cython.double = other[3] - into[3]
        into[3] += second * share
        into[4] += other[4] + second * second * own * share
        into[5] += other[5] + gap * second * own * share


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _step(old: cython.double, new: cython.double, rollover: cython.double) -> cython.double:
    """A counter that falls has rolled over if that takes less than half a turn. Else it was reset."""
    if new >= old:
        return new - old
    return new + rollover - old if 0 <= 2 * (new + rollover - old) < rollover else new


def merge_into(operation: cython.int, slots: ConstInts, rows: LongTable, states: LongTable) -> None:
    """Row i into the state of slots[i]."""
    i: Long
    assert rows.shape[1] == states.shape[1] == WIDTHS[operation]
    for i in range(slots.shape[0]):
        merge(
            operation,
            cython.address(states[slots[i], 0]),
            cython.address(rows[i, 0]),
            cython.address(states[slots[i], 0]),
        )


def merge_ranges(
    operation: cython.int, rows: LongTable, starts: ConstLongs, ends: ConstLongs, totals: LongTable
) -> None:
    """`totals` are zeros at first. A range that only extends the one before it costs just its new rows."""
    i: Long
    row: Long
    assert rows.shape[1] == totals.shape[1] == WIDTHS[operation]
    for i in range(starts.shape[0]):
        first: Long = starts[i]
        if i and starts[i] == starts[i - 1] and ends[i] >= ends[i - 1]:
            memcpy(cython.address(totals[i, 0]), cython.address(totals[i - 1, 0]), 8 * totals.shape[1])
            first = ends[i - 1]
        for row in range(first, ends[i]):
            merge(
                operation,
                cython.address(totals[i, 0]),
                cython.address(rows[row, 0]),
                cython.address(totals[i, 0]),
            )
