"""How a stream's devices stand to the server's clock: whether they send in real time, and since when."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gridcep.fleet.devices import Devices, Heard, Longs
from gridcep.model.time import BEGINNING, HOUR, SECOND
from gridcep.node.clocks import IN_STEP

# Devices that have been quiet for longer than this, compared with the latest, have no say.
_RECENT = 2 * HOUR
# Clocks keep pace with the server's if they drift by less than this share of the time that passes.
_MOST_DRIFT = 0.4
_KEPT_OUTAGES = 32


@dataclass
class Pace:
    # The clock of the median device less the server's.
    skew: int = 0
    live: bool = False
    # The server's clock as far as the units have been told that all is read.
    wall: int = BEGINNING
    # Lately, summed over devices: the time between two events, and how far the device drifted in it.
    waited: float = 0.0
    drifted: float = 0.0
    # Whether events have come that waited in a broker since `wall`.
    queued: bool = False
    # The end and the length of each span of the server's clock that does not count as quiet.
    outages: list[list[int]] = field(default_factory=list)
    # When the last outage had ended for sure.
    resumed_at: int = BEGINNING

    def receive(self, heard: Heard, now: Longs, clock: int, idle: int) -> None:
        again = heard.before > BEGINNING
        waited, stepped = (clock - heard.heard_before)[again], (now - heard.before)[again]
        if not len(waited):
            return
        if clock - self.wall > 2 * idle:
            sent = heard.heard_before[again] + stepped
            self.queued |= bool(((sent > self.wall) & (sent < clock - idle // 2)).any())
        if self.live:
            is_fair = self._is_fair(heard.heard_before[again], idle)
            waited, stepped = waited[is_fair], stepped[is_fair]
        self.waited += float(waited.sum(dtype=float))
        self.drifted += float(
            np.minimum(np.abs(stepped - waited) * (1 + waited // (2 * IN_STEP)), waited).sum(dtype=float)
        )

    def judge(self, devices: Devices, lateness: int, idle: int) -> None:
        known = devices.known()
        known = known[devices.heard[known] >= devices.heard[known].max() - _RECENT]
        offsets, middle = devices.time[known] - devices.heard[known], len(known) // 2
        if self.live:
            offsets[~self._is_fair(devices.heard[known], idle)] = self.skew
        # Of two medians, the one nearer to the server's clock.
        places = [middle, len(known) - 1 - middle]
        self.skew = int(min(np.partition(offsets, places)[places], key=abs))
        is_paced = self.waited >= SECOND and self.drifted < _MOST_DRIFT * self.waited
        self.live = abs(self.skew) <= IN_STEP + lateness or is_paced
        if (excess := self.waited / (IN_STEP * len(known))) > 1:
            self.waited, self.drifted = self.waited / excess, self.drifted / excess

    def resume(self, end: int, length: int) -> bool:
        """Says whether the outage is left out. If the fleet was heard all through it, it counts after all."""
        self.resumed_at = end
        if self.queued:
            return False
        self.outages = [*self.outages[-_KEPT_OUTAGES:], [end, length]]
        return True

    def quiet_since(self, heard: Longs) -> Longs:
        """As if there had been no outage."""
        since = heard
        for end, length in self.outages:
            since = since + np.clip(end - heard, 0, length)
        return since

    def _is_fair(self, heard: Longs, idle: int) -> NDArray[np.bool_]:
        """Events that may have waited for the server say nothing of their clocks."""
        return (heard > self.resumed_at + 2 * idle) & (not self.queued or self.wall == BEGINNING)
