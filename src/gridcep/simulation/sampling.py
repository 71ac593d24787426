"""Decides which stretches of a long input are timed.

Timing takes a step of Python for each hop of each event. Past an allowance of steps, calm stretches go
through the same units in bulk, which changes no result. Faults, backlogs, losses and any traffic heavier
than what has been timed are never skipped.
"""

import numpy as np
from numpy.typing import NDArray

from gridcep.simulation.devices import Devices
from gridcep.simulation.faults import Fault

_FREE_STEPS = 100_000
_STEPS_PER_EVENT = 0.02
_STRETCH_EVENTS = 50_000
# How many more steps are timed before a stretch that could not be skipped is looked at again.
_RETRY_STEPS = 500
_HEAVIER = 1.5


class Sampler:
    """`window` is the span over which traffic is compared, and the longest wait that still counts as calm."""

    def __init__(self, devices: Devices, faults: list[Fault], window: int, *, exact: bool) -> None:
        self.timed_events = 0
        self.events = 0
        self._devices = devices
        self._faults = faults
        self._window = max(1, window)
        self._exact = exact
        self._not_before = 0
        self._untimed_steps = 0
        self._steps = 0
        self._lost = 0
        self._current = (0, 0)
        self._heaviest = 0

    def skippable(self, moments: NDArray[np.int64], start: int) -> int:
        """How many of the coming events, whose times these are, need not be timed."""
        steps = self._devices.steps - self._untimed_steps
        if self._exact or steps < max(self._not_before, _FREE_STEPS + _STEPS_PER_EVENT * self.events):
            return 0
        self._not_before = steps + _RETRY_STEPS
        if not self._is_calm():
            return 0
        moments = moments[:_STRETCH_EVENTS]
        count = len(moments)
        for fault in self._faults:
            if start + fault.end > moments[0]:
                count = min(count, int(moments.searchsorted(start + fault.start)))
        ahead = moments.searchsorted(moments + self._window) - np.arange(len(moments))
        heavy = np.flatnonzero(ahead > _HEAVIER * self._heaviest + 10)
        return min(count, int(heavy[0])) if len(heavy) else count

    def played(self, moments: NDArray[np.int64], *, timed: bool) -> None:
        self.events += len(moments)
        if timed:
            self.timed_events += len(moments)
            window, events = self._current
            self._current = (now := int(moments[0]) // self._window), len(moments) + events * (now == window)
            self._heaviest = max(self._heaviest, self._current[1])
        else:
            self._untimed_steps += self._devices.steps - self._steps
        self._steps = self._devices.steps

    def _is_calm(self) -> bool:
        lost, self._lost = self._lost, sum(unit.counts.lost for unit in self._devices.wiring.units.values())
        calm = lost == self._lost and self._devices.longest_wait() <= self._window
        if not calm:
            # Traffic that the network could not keep up with is no proof that as much is harmless.
            self._heaviest = 0
        return calm
