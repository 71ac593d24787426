"""Merges what all readers have for one source unit into the order of `run`: by time, file and line.

A gate's events are in no checkpoint. It saves how far it has let them in, and the rest is read again.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch, concat, in_order, seqs, times, with_seqs
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.messages import End, Mark, Watermark
from gridcep.node.out_channel import OutChannel
from gridcep.runtime.cluster.files.ranks import add_earlier
from gridcep.runtime.cluster.files.readers import START, Position, count_before, first_position

# Few enough that little is queued in the units when a checkpoint comes.
_ROWS_PER_STEP = 100_000


@dataclass(frozen=True)
class Cut:
    """All events before `position` have gone in."""

    position: Position = START
    # Where a gate numbers events: how many of the whole stream lie before.
    number: int = 0


class Gate:
    def __init__(self, inlet: OutChannel, cut: Cut, *, numbers: bool) -> None:
        """If it `numbers` events, their SEQ becomes their place in the whole stream."""
        self.inlet, self.cut, self._numbers = inlet, cut, numbers
        self.entered = 0
        self._watermark, self._has_ended = BEGINNING, False
        # Each batch is in order. The second list has the positions of all events of the stream, if needed.
        self._events: list[Batch] = []
        self._positions: list[Batch] = []
        # Merged events that wait for room, each batch with the cut before it; and the cut behind them all.
        self._ready: deque[tuple[Batch, Cut]] = deque()
        self._after = cut

    def receive(self, batch: Batch, *, only_positions: bool = False) -> None:
        """Readers go on from the gate that was furthest behind, so another may get events twice."""
        if (known := count_before(batch, self.cut.position)) < batch.num_rows:
            (self._positions if only_positions else self._events).append(batch.slice(known))

    def let_in(self, limit: Position, watermark: int) -> bool:
        """Some events before `limit`. No reader will send one before `watermark`. True if there is news."""
        if self._has_ended:
            return False
        if not self._ready and limit > self.cut.position:
            self._merge(limit)
        before = self.entered, self._watermark
        while self._ready and not self.inlet.queue.rows and self.entered < before[0] + _ROWS_PER_STEP:
            self.inlet.put(batch := self._ready.popleft()[0], 0)
            self.entered += batch.num_rows
        self.cut = self._ready[0][1] if self._ready else self._after
        held = [self.cut.position] if self._ready else map(first_position, self._events)
        waiting = min((time for time, _ in held), default=FOREVER)
        self._watermark = max(self._watermark, min(watermark, waiting))
        self._mark(Watermark(self._watermark))
        return (self.entered, self._watermark) != before

    def end(self, time: int) -> bool:
        """Once no reader has more. True if this has ended it, which takes until it is empty."""
        if self._has_ended or self._ready or self._events:
            return False
        self._mark(Watermark(time))
        self._mark(End())
        self._has_ended = True
        return True

    def _mark(self, mark: Mark) -> None:
        self.inlet.put_mark(mark)
        if self.inlet.queue:
            self.inlet.flush(0)

    def _merge(self, limit: Position) -> None:
        events, positions = _take_before(self._events, limit), _take_before(self._positions, limit)
        self._after = Cut(limit, self.cut.number + sum(batch.num_rows for batch in positions or events))
        overlap = (first_position(a.slice(len(a) - 1)) > first_position(b) for a, b in pairwise(events))
        if events[1:] and (self._numbers or any(overlap)):
            events = [in_order(concat(events))]
        for batch in events:
            numbers = self.cut.number + _ranks(batch, positions) if self._numbers else None
            for start in range(0, batch.num_rows, _ROWS_PER_STEP):
                part = batch.slice(start, _ROWS_PER_STEP)
                cut = Cut(first_position(part), 0 if numbers is None else int(numbers[start]))
                own = part if numbers is None else with_seqs(part, numbers[start : start + _ROWS_PER_STEP])
                self._ready.append((own, cut))


def _ranks(events: Batch, positions: Sequence[Batch]) -> NDArray[np.int64]:
    """The only gate of a stream gets all of its events, and no positions beside them."""
    ranks = np.zeros(events.num_rows, np.int64) if positions else np.arange(events.num_rows)
    for others in positions:
        add_earlier(times(events), seqs(events), times(others), seqs(others), ranks)
    return ranks


def _take_before(batches: list[Batch], limit: Position) -> list[Batch]:
    counts = [count_before(batch, limit) for batch in batches]
    taken = [batch.slice(0, count) for batch, count in zip(batches, counts, strict=True) if count]
    batches[:] = [each.slice(n) for each, n in zip(batches, counts, strict=True) if n < each.num_rows]
    return taken
