"""A worker's side of checkpoints. Of large state it sends only changed rows, most ahead of the barrier."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from gridcep.model.events import Batch
from gridcep.model.state import State, batch_to_bytes, encode
from gridcep.node.unit import Unit
from gridcep.runtime.refill import saved_unit
from gridcep.state.capture import Capture


@dataclass(frozen=True)
class Rows:
    """A part of a large table. Snapshots refer to it by name."""

    name: str
    arrow_ipc: bytes
    # If so, the driver stores these very bytes. Over files, many workers' state would otherwise swamp it.
    is_compressed: bool


class Copied:
    """Little is left to copy, so the barrier may come."""


class Snapshots:
    """`seconds` is how long it may copy between two slices of work."""

    def __init__(self, units: Mapping[str, Unit], seconds: float, *, compresses: bool) -> None:
        self.is_copying = False
        # For the driver.
        self.news: list[Rows | Copied] = []
        # The names of all rows that the last snapshot refers to.
        self.needed: set[str] = set()
        self._units, self._seconds, self._compresses = units, seconds, compresses
        self._capture = Capture(self._send)

    def copy(self) -> None:
        until = time.perf_counter() + self._seconds
        while not self._capture.copy(self._states):
            if time.perf_counter() >= until:
                return
        self.is_copying = False
        self.news.append(Copied())

    def take(self) -> dict[str, bytes]:
        states, self.needed = self._capture.finish(self._states)
        return {name: encode(state) for name, state in states.items()}

    def _states(self) -> State:
        return {name: saved_unit(unit) for name, unit in self._units.items()}

    def _send(self, rows: Batch) -> str:
        name, data = secrets.token_hex(8), batch_to_bytes(rows, compressed=self._compresses)
        self.news.append(Rows(name, data, self._compresses))
        return name
