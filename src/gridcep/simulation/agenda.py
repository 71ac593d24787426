"""Virtual time."""

import heapq
from collections.abc import Callable

from gridcep.model.time import BEGINNING, FOREVER


class Agenda:
    """Things to do, by time and then in the order they were planned, so that ties always fall alike."""

    def __init__(self) -> None:
        self.now = BEGINNING
        # While this is off, work and messages take no time.
        self.timed = True
        self._heap: list[tuple[int, int, Callable[[], None]]] = []
        self._planned = 0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def at(self, time: float, action: Callable[[], None]) -> None:
        self._planned += 1
        due = max(round(time), self.now) if self.timed else self.now
        heapq.heappush(self._heap, (due, self._planned, action))

    def run_next(self, until: int) -> bool:
        """Does the next thing, if it is due by then."""
        if not self._heap or self._heap[0][0] > until:
            return False
        self.now, _, action = heapq.heappop(self._heap)
        action()
        return True

    def run_all(self) -> None:
        while self.run_next(FOREVER):
            pass
