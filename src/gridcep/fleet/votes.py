"""The fleet's time where the server's clock is no guide, as in a replay: what most devices have reached."""

from dataclasses import dataclass

import numpy as np

from gridcep.fleet.devices import TOLD_AHEAD, Devices, Longs
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import IN_STEP

# If the others stay quiet, those who go on take over after this many events, and four for each device.
# In a stream that is in order nobody is known to hold events back, and two for each device will do.
_EVENTS_TO_TAKE_OVER = 256
# After so many rises, a fleet is past its start, and devices that join it tell how time passes.
_RISES_OF_A_START = 8


def reached_by(times: Longs, count: int) -> int:
    """The latest time that so many have reached."""
    place = len(times) - count
    return int(np.partition(times, place)[place])


@dataclass
class Votes:
    # Counts of the stream's events: at the last ballot, at the last rise, and before which nobody votes.
    held_at: int = 0
    risen_at: int = 0
    cutoff: int = 0
    # At the last rise, most voters had been heard after this one.
    confirmed: int = 0
    rises: int = 0
    # About how far the fleet's time moves at once. It may lag the true time by as much.
    stride: int = 0
    # The events ahead of the fleet since the last rise.
    ahead: int = 0
    # The devices that have joined, and those of them that were behind.
    joined: int = 0
    joined_behind: int = 0
    # Whether newcomers have left devices behind whose events were in order.
    has_doubts: bool = False

    @property
    def trusts_newcomers(self) -> bool:
        is_steady = self.rises >= _RISES_OF_A_START and 10 * self.joined_behind <= self.joined
        return is_steady or self.joined >= 1 << 16

    def skip_start(self) -> None:
        self.rises = _RISES_OF_A_START

    def level_with_newcomers(self, devices: Devices, level: int, slots: Longs, firsts: Longs) -> int:
        """Where the fleet stands just because these have joined. No time has passed for that."""
        times, is_known = devices.time.copy(), devices.turn >= 0
        times[slots] = firsts
        with_them = reached_by(times[is_known], (len(devices) + 1) // 2)
        is_known[slots] = False
        if level == BEGINNING or not is_known.any():
            return with_them
        without = reached_by(times[is_known], int(is_known.sum()) // 2 + 1)
        return level + with_them - max(without, level)

    def count(self, devices: Devices, *, in_order: bool) -> int:
        """What over half of all have reached, or half of those still heard by their own clocks' progress."""
        known = devices.known()
        majority = reached_by(devices.time[known], len(known) // 2 + 1)
        voters = known[devices.turn[known] >= self.cutoff]
        if self.ahead >= (2 * len(voters) if in_order else _EVENTS_TO_TAKE_OVER + 4 * len(voters)):
            # Those heard since the last rise go on. If that has not helped, only those heard last do.
            latest = int(devices.turn.max()) + 1 - self.ahead
            self.cutoff, self.ahead = self.risen_at if self.cutoff < self.risen_at else latest, 0
            voters = known[devices.turn[known] >= self.cutoff]
        if not len(voters):
            return majority
        votes = devices.time[voters] + np.minimum(devices.lag[voters], 0)
        return max(majority, reached_by(votes, (len(voters) + 1) // 2))

    def anchor(self, devices: Devices, before: int, level: int, turn: int, *, in_order: bool) -> Longs:
        """Sets the lags of those heard lately, and gives those that the units must be told.

        The fleet's time at an event is known only once most others have been heard after it. Until then
        the device's time stays where it is.
        """
        recent = np.flatnonzero(devices.turn >= min(self.risen_at, self.confirmed))
        times, lags = devices.time[recent], devices.lag[recent]
        if in_order:
            devices.lag[recent] = np.minimum(level - times, np.maximum(lags, 0))
            return recent[:0]
        # A rise may span many rounds, of which only the first after a device's event counts.
        since = np.maximum(devices.turn[recent] - self.risen_at, 0) + 2 * len(devices)
        share = np.minimum(since / (turn - self.risen_at), 1)
        then = level - ((1 - share) * (level - before)).astype(np.int64) if before > BEGINNING else level
        devices.lag[recent] = np.minimum(level - times, np.maximum(lags, then - times))
        return np.asarray(recent[np.maximum(devices.lag[recent], 0) != np.maximum(lags, 0)])

    def note_rise(self, devices: Devices, rise: int, turn: int) -> None:
        rounds = max(1.0, (turn - self.risen_at) / len(devices))
        self.stride = max(round(rise / rounds), self.stride - self.stride // 16)
        turns = devices.turn[devices.turn >= self.cutoff]
        self.confirmed = reached_by(turns, len(turns) // 2 + 1) if len(turns) else turn
        self.risen_at, self.rises, self.ahead = turn, self.rises + 1, 0

    def found_ahead(self, devices: Devices, level: int) -> Longs:
        """Those that are still ahead although most others were heard after them."""
        known = devices.known()
        earlier = known[devices.turn[known] < reached_by(devices.turn[known], len(known) // 2 + 1)]
        ahead = earlier[
            (devices.time[earlier] > level + IN_STEP) & (devices.flags[earlier] & TOLD_AHEAD == 0)
        ]
        devices.flags[ahead] |= TOLD_AHEAD
        devices.lag[ahead] = np.where(devices.lag[ahead] < 0, devices.lag[ahead], level - devices.time[ahead])
        return np.asarray(ahead)
