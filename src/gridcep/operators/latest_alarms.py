"""Counts the alarms that are raised, and knows the latest without looking at all of them."""

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import BEGINNING
from gridcep.operators.rule_loops import Alarms

Longs = NDArray[np.int64]

# About so many can clear before all keys must be searched again.
_KEPT = 4096


class LatestAlarms:
    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self.count = 0
        # The keys of all alarms that were raised after `_floor`, among others. Empty until someone asks.
        self._candidates: list[Longs] = []
        self._noted, self._floor = 0, BEGINNING

    def note(self, keys: Longs, raises: NDArray[np.bool_]) -> None:
        """Takes the keys whose alarms have changed."""
        self.count += 2 * int(np.count_nonzero(raises)) - len(keys)
        if self._candidates:
            self._candidates.append(keys[raises])
            self._noted += len(keys)
            if self._noted > _KEPT:
                self._sift()

    def search(self) -> tuple[Longs, Longs]:
        keys, since = self._alarms.raised()
        self.count, self._floor = len(keys), BEGINNING
        return self._keep(keys, since)

    def latest(self, most: int) -> tuple[Longs, Longs]:
        """Their keys, and when they were raised."""
        keys, since = self._sift() if self._candidates else self.search()
        if np.count_nonzero(since >= self._floor) < min(most, self.count):
            keys, since = self.search()
        return keys[:most], since[:most]

    def _sift(self) -> tuple[Longs, Longs]:
        return self._keep(*self._alarms.raised(np.unique(np.concatenate(self._candidates))))

    def _keep(self, keys: Longs, since: Longs) -> tuple[Longs, Longs]:
        """The latest, and those first."""
        if len(keys) > _KEPT:
            chosen = np.sort(np.argpartition(since, -_KEPT)[-_KEPT:])
            keys, since = keys[chosen], since[chosen]
            self._floor = max(self._floor, int(since.min()))
        self._candidates, self._noted = [keys], 0
        order = np.argsort(-since, kind="stable")
        return keys[order], since[order]
