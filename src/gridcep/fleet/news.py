"""What the units are told of single devices: the time that each has proven, and how it runs on when quiet."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gridcep.fleet.course import Course
from gridcep.fleet.devices import LEAP, TOLD_AHEAD, Devices, Longs
from gridcep.fleet.hearing import ERRATIC, LEAPT
from gridcep.fleet.identity import Identity
from gridcep.fleet.pace import Pace
from gridcep.fleet.votes import Votes
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import IMPOSSIBLE, IN_STEP, NEVER, SUSPECT, UNLIKELY, UNTOLD, DeviceTimes

# In idle limits: how long a pause in a replay says nothing about the events' time.
PATIENCE = 10


@dataclass
class Teller:
    """Adds to `untold`, from how the fleet stands."""

    untold: list[DeviceTimes]
    course: Course
    pace: Pace
    votes: Votes
    lateness: int
    idle: int | None

    def withdraw(self, identity: Identity) -> None:
        """The key has turned out not to be a device, so its rules follow the fleet."""
        slots = identity.devices.known()
        values = np.tile((BEGINNING, 0, UNTOLD, FOREVER, 0), (len(slots), 1))
        self.untold.append(
            DeviceTimes(identity.name, identity.devices.keys.keys(slots), values, certain=True)
        )

    def retell(self, identity: Identity, slots: Longs, *, wary: bool) -> None:
        if identity.wanted and len(slots):
            devices = identity.devices
            moments, flags = devices.time[slots], devices.flags[slots]
            is_impossible = (flags & ERRATIC != 0) | (
                self.pace.live & (moments > devices.heard[slots] + LEAP)
            )
            least = SUSPECT if wary else UNLIKELY
            doubts = np.where(flags & LEAPT, np.where(is_impossible, IMPOSSIBLE, least), 0)
            self.tell(identity, slots, moments, moments, doubts)

    def tell(self, identity: Identity, slots: Longs, top: Longs, last: Longs, doubts: Any = 0) -> None:
        if not len(slots):
            return
        devices, lateness = identity.devices, self.lateness
        values = np.empty((len(slots), 5), np.int64)
        columns = (
            top - lateness,
            self._lags(devices, slots, last),
            self._offsets(devices, slots, last),
            FOREVER,
        )
        for at, column in enumerate((*columns, doubts)):
            values[:, at] = column
        self.untold.append(
            DeviceTimes(identity.name, devices.keys.keys(slots), values, certain=identity.certain)
        )

    def _lags(self, devices: Devices, slots: Longs, last: Longs) -> Any:
        if not self.pace.live:
            lags = devices.lag[slots]
            lags = np.where(devices.flags[slots] & TOLD_AHEAD, lags, np.maximum(lags, 0))
            return lags if self.course.in_order else lags + self.votes.stride * (np.abs(lags) > IN_STEP)
        lags = devices.heard[slots] + self.pace.skew - last
        is_apart = (np.abs(lags) > IN_STEP + self.lateness) | (not self.course.in_order)
        # Where the server's clock must not move a quiet device's time, the fleet's events do.
        return is_apart * (lags if self.idle is None else NEVER)

    def _offsets(self, devices: Devices, slots: Longs, last: Longs) -> Any:
        if self.idle is None or self.course.first_clock == FOREVER:
            return -NEVER
        heard, lateness = devices.heard[slots], self.lateness
        offsets = last - self.pace.quiet_since(heard) - (lateness + self.idle)
        if self.pace.live:
            return offsets
        is_current = np.abs(last - heard) <= IN_STEP + lateness
        return np.where(
            is_current, offsets, -NEVER if self.course.in_order else offsets - (PATIENCE - 1) * self.idle
        )
