"""The latest results of each stream, for readers on other threads. A slow reader costs no memory."""

import secrets
from collections import deque
from threading import Lock
from typing import NamedTuple

from gridcep.model.events import Batch

_MOST_BATCHES = 1_000
_MOST_ROWS = 20_000


class Entry(NamedTuple):
    # The number of the batch's first row in its stream, from 1 since the server started.
    first: int
    clock: int
    batch: Batch

    @property
    def last(self) -> int:
        return self.first + int(self.batch.num_rows) - 1


class Feed:
    def __init__(self) -> None:
        # Tells this run's numbers from an earlier one's.
        self.run = secrets.token_hex(4)
        self._lock = Lock()
        self._entries: dict[str, deque[Entry]] = {}

    def add(self, stream: str, batch: Batch, clock: int) -> None:
        with self._lock:
            entries = self._entries.setdefault(stream.casefold(), deque(maxlen=_MOST_BATCHES))
            entry = Entry(entries[-1].last + 1 if entries else 1, clock, batch)
            entries.append(entry)
            while entries[0].last <= entry.last - _MOST_ROWS:
                entries.popleft()

    def newest(self, stream: str) -> int:
        with self._lock:
            entries = self._entries.get(stream.casefold())
            return entries[-1].last if entries else 0

    def after(self, stream: str, number: int) -> list[Entry]:
        """The rows after that one, as far as they are still kept; oldest first."""
        found = []
        with self._lock:
            for entry in reversed(self._entries.get(stream.casefold(), deque())):
                if entry.last <= number:
                    break
                seen = max(0, number + 1 - entry.first)
                found.append(Entry(entry.first + seen, entry.clock, entry.batch.slice(seen)))
        return found[::-1]

    def forget(self, stream: str) -> None:
        with self._lock:
            self._entries.pop(stream.casefold(), None)
