# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""The loop over a batch's events that brings each device's record up to date."""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import Bytes, ConstInts, ConstLongs, Ints, Long, Longs, LongTable

from gridcep.model import time

_BEGINNING = cython.declare(Long, time.BEGINNING)

# Flags: its last event leapt ahead; and one that did so has proven false.
LEAPT, ERRATIC = 1, 2


def receive(
    devices: Any,
    slots: ConstInts,
    moments: ConstLongs,
    clock: Long,
    turn: Long,
    lateness: Long,
    ahead_of: Long,
    leap: Long,
    small: Long,
    wary: cython.bint,
) -> Any:
    """An event leaps if it is the first of its device after `ahead_of`, and over `leap` sooner than expected.

    `wary` is for a key that may be shared by several clocks: a step back takes back what came before it,
    and once an event after `ahead_of` has proven false, all such events leap.

    Gives the columns of a `Heard`, and how many events went back in their device's time by at most `small`,
    and by more.
    """
    latest: Longs = devices.time
    heard: Longs = devices.heard
    turns: Longs = devices.turn
    flags: Bytes = devices.flags
    found = np.empty((7, slots.shape[0]), np.int64)
    own: LongTable = found
    # While the loop runs, a device's turn is its column in `own`, counted from `turn`.
    last_turns: Ints = np.empty(slots.shape[0], np.int32)
    count: Long = 0
    small_steps: Long = 0
    large_steps: Long = 0
    i: Long
    at: Long
    for i in range(slots.shape[0]):
        slot: Long = slots[i]
        moment: Long = moments[i]
        before: Long = latest[slot]
        expected: Long = before
        if turns[slot] < turn:
            at, count = count, count + 1
            own[0, at], own[1, at], own[2, at], own[3, at] = slot, before, heard[slot], moment
            own[4, at], own[5, at], own[6, at] = _BEGINNING, _BEGINNING, turns[slot]
            expected += clock - heard[slot]
            turns[slot], heard[slot] = turn + at, clock
        at = turns[slot] - turn
        last_turns[at] = i
        leapt: Long = flags[slot] & 1
        flags[slot] &= 254
        if moment < before - lateness:
            flags[slot] |= 2 * leapt
            small_steps += before - moment <= small
            large_steps += before - moment > small
            latest[slot] = moment
            if wary and before > ahead_of:
                flags[slot] |= 2
                own[4, at] = moment
        elif moment > ahead_of and (
            (wary and flags[slot] & 2)
            or (before != _BEGINNING and expected <= ahead_of and moment - expected > leap)
        ):
            flags[slot] |= 1
            latest[slot] = moment
            continue
        else:
            latest[slot] = max(before, moment)
        own[4, at], own[5, at] = max(own[4, at], latest[slot]), latest[slot]
    for at in range(count):
        turns[own[0, at]] = turn + last_turns[at]
    return found[:, :count], small_steps, large_steps
