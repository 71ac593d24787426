# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""The passes over a DeviceBuffer's records, which every step makes however many events wait.

`places` gives, by device, its place among those that a step looks at, or -1.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstBytes, ConstInts, ConstLongs, Long, Longs, LongTable

from gridcep.model import time

_BEGINNING = cython.declare(Long, time.BEGINNING)
_FOREVER = cython.declare(Long, time.FOREVER)

# The columns of an event's record. SINCE is the serial of the first clocks after it. It may be free to leave
# once the watermark of the port AWAITED reaches BY_WATERMARK, or its clock BY_WALL. These are its alarms.
DEVICE, TIME, PORT, AWAITED, SINCE, BY_WATERMARK, BY_WALL = range(7)


def ring(records: LongTable, count: Long, watermarks: ConstLongs, walls: ConstLongs) -> Any:
    """Clears the alarms that are due. Gives their devices, and for each port the earliest that are left."""
    devices: Longs = records[0]
    awaited: Longs = records[3]
    by_watermark: Longs = records[5]
    by_wall: Longs = records[6]
    found, least = np.empty(count, np.int64), np.full((2, walls.shape[0]), _FOREVER, np.int64)
    due: Longs = found
    left: LongTable = least
    size: Long = 0
    i: Long
    for i in range(count):
        port: Long = awaited[i]
        if by_watermark[i] <= min(watermarks[port], _FOREVER - 1) or by_wall[i] <= walls[port]:
            by_watermark[i] = by_wall[i] = _FOREVER
            due[size], size = devices[i], size + 1
        else:
            left[0, port], left[1, port] = min(left[0, port], by_watermark[i]), min(left[1, port], by_wall[i])
    return found[:size], least


def to_judge(records: LongTable, count: Long, places: ConstInts, anew: ConstBytes) -> Any:
    """The positions of these devices' events that have no alarm, and of all where `anew` marks the place."""
    devices: Longs = records[0]
    by_watermark: Longs = records[5]
    by_wall: Longs = records[6]
    found = np.empty(count, np.int64)
    positions: Longs = found
    size: Long = 0
    i: Long
    for i in range(count):
        place: Long = places[devices[i]] if devices[i] >= 0 else -1
        if place >= 0 and (anew[place] or by_watermark[i] == by_wall[i] == _FOREVER):
            positions[size], size = i, size + 1
    return found[:size]


def let_through(records: LongTable, count: Long, places: ConstInts, chosen: Long, free: ConstLongs) -> Any:
    """What goes before an event that is free cannot be waiting for anything either.

    Gives the positions of all those, rising, and for each place the time of its earliest event that is left.
    """
    devices: Longs = records[0]
    moments: Longs = records[1]
    ports: Longs = records[2]
    by_watermark: Longs = records[5]
    by_wall: Longs = records[6]
    last: LongTable = np.full((chosen, 2), _BEGINNING, np.int64)
    found, least = np.empty(count, np.int64), np.full(chosen, _FOREVER, np.int64)
    positions: Longs = found
    left: Longs = least
    size: Long = 0
    i: Long
    at: Long
    place: Long
    for at in range(free.shape[0]):
        i = free[at]
        place = places[devices[i]]
        if moments[i] > last[place, 0] or (moments[i] == last[place, 0] and ports[i] > last[place, 1]):
            last[place, 0], last[place, 1] = moments[i], ports[i]
    for i in range(count):
        place = places[devices[i]] if devices[i] >= 0 else -1
        if place < 0:
            continue
        if moments[i] < last[place, 0] or (moments[i] == last[place, 0] and ports[i] <= last[place, 1]):
            by_watermark[i] = by_wall[i] = _FOREVER
            positions[size], size = i, size + 1
        else:
            left[place] = min(left[place], moments[i])
    return found[:size], least
