"""What happens on the living feeder, four times a second, in a cycle that repeats."""

import math
import random
from collections.abc import Iterator
from typing import Any, TypeAlias

from gridcep.model.time import SECOND, to_datetime

Event: TypeAlias = dict[str, Any]

TICKS_A_SECOND = 4
CYCLE_SECONDS = 90
STREETS = ("mill-lane", "high-street", "quay-road", "elm-grove", "kiln-way", "station-row")

_CYCLE = CYCLE_SECONDS * TICKS_A_SECOND
_METERS = 120
# A cover is opened at each of these seconds. The thief keeps to a street for two of them, and bridges the
# meter soon after. The technician leaves the voltage alone.
_THIEF, _TECHNICIAN = (0, 7, 18, 27, 41, 52, 66, 79), (3, 34, 60)
_BRIDGED_AFTER = 2
# From and to which second some meters sag.
_SAGS = ((0, 32, (57, 58, 59)), (24, 64, (98, 99)), (58, 86, (19,)))
# The storm's first and last second, how many meters lose power in a tick at its peak, and for how long. That
# is 2,000 events a second, twice what the gateway can match. The open attempts alone would fit in memory.
_STORM, _STORM_PEAK, _OUT_SECONDS = (8, 36), 250, 1
_GARBLED_EVERY, _DELAYED_EVERY = 29, 43


def events_at(tick: int, clock: int) -> dict[str, list[Event]]:
    """By stream. They depend on nothing but the tick, so the feeder needs no memory."""
    stamp = {"ts": to_datetime(clock).isoformat()}
    streams = {"CoverOpen": _covers(tick), "Reading": _readings(tick, clock), "Supply": _supply(tick)}
    return {stream: [stamp | event for event in events] for stream, events in streams.items()}


def windings(seconds: float) -> list[Event]:
    """The true temperatures. The southern transformer overheats once in each cycle."""
    swing = math.sin(2 * math.pi * (seconds + 10) / CYCLE_SECONDS)
    return [
        {"transformer": "north", "celsius": 72 + 6 * swing},
        {"transformer": "south", "celsius": 86 + 14 * swing},
    ]


def _meter(number: int) -> Event:
    return {"meter": f"meter-{number + 1:03}", "place": STREETS[number * len(STREETS) // _METERS]}


def _visited(cycle: int, second: int) -> int:
    """The meter whose cover is opened."""
    street = (cycle + _THIEF.index(second) // 2 if second in _THIEF else second) % len(STREETS)
    return street * _METERS // len(STREETS) + second % 16


def _covers(tick: int) -> Iterator[Event]:
    second, part = divmod(tick % _CYCLE, TICKS_A_SECOND)
    if not part and second in (*_THIEF, *_TECHNICIAN):
        yield _meter(_visited(tick // _CYCLE, second))


def _readings(tick: int, clock: int) -> Iterator[Event]:
    chance, second = random.Random(tick), tick % _CYCLE // TICKS_A_SECOND
    opened = second - _BRIDGED_AFTER
    bridged = _visited(tick // _CYCLE, opened) if opened in _THIEF else None
    sagging = {meter for start, end, meters in _SAGS if start <= second < end for meter in meters}
    for meter in range(tick % TICKS_A_SECOND, _METERS, TICKS_A_SECOND):
        level = chance.uniform(110, 170) if meter == bridged else 199 if meter in sagging else 231
        yield _meter(meter) | {"voltage": round(chance.gauss(level, 1.2), 1)}
    if tick % (_GARBLED_EVERY * TICKS_A_SECOND) == 9:
        yield _meter(chance.randrange(_METERS)) | {"voltage": "E-07"}
    if tick % (_DELAYED_EVERY * TICKS_A_SECOND) == 21:
        delayed = to_datetime(clock - 4 * SECOND).isoformat()
        yield _meter(chance.randrange(_METERS)) | {"voltage": 230.4, "ts": delayed}


def _supply(tick: int) -> Iterator[Event]:
    for kind, since in (("lost", tick), ("restored", tick - _OUT_SECONDS * TICKS_A_SECOND)):
        for index in range(_outages(since) if since >= 0 else 0):
            number = since % _CYCLE * 2 * _STORM_PEAK + index
            yield {
                "meter": f"home-{number:06}",
                "place": STREETS[(since + index) % len(STREETS)],
                "kind": kind,
            }


def _outages(tick: int) -> int:
    start, end = _STORM
    progress = (tick % _CYCLE / TICKS_A_SECOND - start) / (end - start)
    return 1 + (round(_STORM_PEAK * math.sin(math.pi * progress) ** 2) if 0 < progress < 1 else 0)
