"""How many of the last minute's events were lost to a rule."""

from collections import deque

from gridcep.model.time import MINUTE, SECOND

_HEALTHY_SHARE = 0.01


class Losses:
    """One thread adds. Others may ask, since each entry is replaced whole."""

    def __init__(self) -> None:
        # A second of the server's clock, the events read in it, and those lost.
        self._seconds: deque[tuple[int, int, int]] = deque(maxlen=MINUTE // SECOND)

    def add(self, clock: int, read: int, lost: int) -> None:
        if not (read or lost):
            return
        second, seconds = clock // SECOND, self._seconds
        if seconds and seconds[-1][0] == second:
            seconds[-1] = second, seconds[-1][1] + read, seconds[-1][2] + lost
        else:
            seconds.append((second, read, lost))

    def last_minute(self, clock: int) -> tuple[int, int]:
        recent = [entry for entry in self._seconds.copy() if entry[0] > (clock - MINUTE) // SECOND]
        return sum(entry[1] for entry in recent), sum(entry[2] for entry in recent)

    def problem(self, clock: int) -> str | None:
        read, lost = self.last_minute(clock)
        if lost <= _HEALTHY_SHARE * read:
            return None
        return f"Rules lost {lost:,} event{'s' * (lost != 1)} in the last minute, of {read:,} read."
