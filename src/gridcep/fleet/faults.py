"""Names the devices whose time is ahead of the fleet's or behind it."""

from typing import Any

import numpy as np

from gridcep.fleet.devices import AHEAD, BEHIND, Devices, Longs
from gridcep.model.time import SECOND
from gridcep.node.clocks import IN_STEP

_LISTED = 100
_FAULTY = AHEAD | BEHIND
_WORDS = {AHEAD: "ahead", BEHIND: "behind", 0: "recovered"}


def changes(devices: Devices, slots: Longs, may_be_ahead: Any, may_lag: int) -> list[dict[str, Any]]:
    """Judges these devices by their lags, and gives a row of ClockFaults for each whose verdict is new."""
    lags, before = devices.lag[slots], devices.flags[slots] & _FAULTY
    # A fault ends at half the limit, so that a clock near it does not flap.
    limit = np.where(before, IN_STEP // 2, IN_STEP)
    is_ahead = (lags < -limit) & ((before == AHEAD) | may_be_ahead)
    verdicts = (AHEAD * is_ahead + BEHIND * (lags > limit + may_lag)).astype(np.uint8)
    if not len(changed := np.flatnonzero(verdicts != before)):
        return []
    devices.flags[slots[changed]] ^= (verdicts ^ before)[changed]
    found = zip(
        devices.names(slots[changed]), verdicts[changed].tolist(), lags[changed].tolist(), strict=True
    )
    return [
        {"device": name, "fault": _WORDS[word], "seconds": abs(lag) / SECOND} for name, word, lag in found
    ]


def status(devices: Devices | None) -> dict[str, Any]:
    """How many there are of each kind, and those that are furthest off."""
    if devices is None:
        return {"ahead": 0, "behind": 0, "faults": []}
    slots = np.flatnonzero(devices.flags & _FAULTY)
    # A lag can be mended between two of a device's events.
    slots = slots[np.abs(devices.lag[slots]) > IN_STEP // 2]
    ahead = int(np.count_nonzero(devices.flags[slots] & AHEAD))
    listed = []
    for flag in (AHEAD, BEHIND):
        own = slots[devices.flags[slots] & flag != 0]
        own = own[np.argsort(-np.abs(devices.lag[own]), kind="stable")[:_LISTED]]
        found = zip(devices.names(own), devices.lag[own].tolist(), strict=True)
        listed += [
            {"device": name, "fault": _WORDS[flag], "seconds": abs(lag) / SECOND} for name, lag in found
        ]
    return {"ahead": ahead, "behind": len(slots) - ahead, "faults": listed}
