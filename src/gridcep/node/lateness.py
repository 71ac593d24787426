"""The events that came too late for one unit, and the setting of their stream that would have kept them."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch
from gridcep.model.time import FOREVER, SECOND

LATENESS, DELIVERED = "LATENESS", "DELIVERED WITHIN"
# No setting helps against Engine.advance.
PROMISED = "promise"
# A driver that never asks for late events must not pay for them.
_KEPT_BATCHES = 1_000


@dataclass(frozen=True)
class Late:
    # The id of the stage, and the streams that the events may be of: none, if they are results.
    stage: str
    streams: frozenset[str]
    events: Batch
    setting: str
    # For each event, the value that the setting would have needed, in microseconds.
    needed: NDArray[np.int64]


def advice(setting: str, needed: int) -> str | None:
    """The clause to write, with the duration rounded up."""
    if setting == PROMISED or needed >= FOREVER // 4:
        return None
    unit, word = next(
        pair for pair in _UNITS if needed >= 2 * pair[0] or needed == pair[0] or pair[0] == SECOND
    )
    count = max(1, -(-needed // unit))
    return f"{setting} {count} {word}{'S' * (count > 1)}"


_UNITS = ((86_400 * SECOND, "DAY"), (3_600 * SECOND, "HOUR"), (60 * SECOND, "MINUTE"), (SECOND, "SECOND"))


@dataclass
class LateLog:
    events: int = 0
    # By setting, the largest value that any of them needed.
    needed: dict[str, int] = field(default_factory=dict)
    _untaken: deque[Late] = field(default_factory=lambda: deque(maxlen=_KEPT_BATCHES))

    def note(self, late: Late) -> None:
        self.events += late.events.num_rows
        self.needed[late.setting] = max(self.needed.get(late.setting, 0), int(late.needed.max()))
        self._untaken.append(late)

    def take(self) -> list[Late]:
        taken = list(self._untaken)
        self._untaken.clear()
        return taken

    def snapshot(self) -> dict[str, Any]:
        return {"events": self.events, "needed": self.needed}
