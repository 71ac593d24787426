"""Which results a loss may have falsified."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch, times
from gridcep.model.time import BEGINNING, FOREVER, SECOND
from gridcep.node.messages import Loss
from gridcep.plan.stage import Stage

_KEPT_SPANS = 15


def loss_of(batch: Batch) -> Loss:
    return Loss(int(times(batch).min()), int(times(batch).max()))


class Doubts:
    """Spans of time, both ends included, in which a result may be wrong."""

    def __init__(self, spans: Iterable[Sequence[int]] = ()) -> None:
        self.spans = [(earliest, latest) for earliest, latest in spans]

    def add(self, earliest: int, latest: int) -> None:
        apart = [span for span in self.spans if span[1] < earliest or latest < span[0]]
        touching = [(earliest, latest), *(span for span in self.spans if span not in apart)]
        self.spans = [*apart, (min(span[0] for span in touching), max(span[1] for span in touching))]

    def forget_before(self, watermark: int) -> None:
        if self.spans:
            self.spans = [span for span in self.spans if span[1] >= watermark]

    def cover(self, time: NDArray[np.int64]) -> NDArray[np.bool_]:
        doubtful = np.zeros(len(time), bool)
        for earliest, latest in self.spans:
            doubtful |= (earliest <= time) & (time <= latest)
        return doubtful


class Fallout:
    """Turns a loss in a stage's input into the span of its results that the loss can touch.

    Where matches chain, a wrong one takes events from a later one, which may be missing altogether and so
    leave its own events to a third. The doubt therefore lasts until two horizons pass without a match.
    """

    def __init__(self, stage: Stage) -> None:
        self.doubts = Doubts()
        self._chains = stage.chains and stage.horizon is not None
        self._reach = FOREVER if stage.horizon is None else stage.horizon * (1 + stage.chains)
        # A row pattern's match bears the time of its last row, yet a later row could have made it longer.
        self._reach_back = (stage.horizon or FOREVER) if stage.backdates else 0

    def of_loss(self, loss: Loss) -> Loss:
        if not self._reach:
            return loss
        earliest = BEGINNING if self._reach_back == FOREVER else loss.earliest - self._reach_back
        latest = FOREVER if self._reach == FOREVER else min(FOREVER, loss.latest + self._reach)
        if self._chains:
            self.doubts.add(earliest, latest)
        return Loss(earliest, latest, falsifies=True)

    def of_results(self, results: Sequence[Batch]) -> list[Loss]:
        """How far these results prolong the doubt."""
        if not (self.doubts.spans and results):
            return []
        time = np.sort(np.concatenate([times(batch) for batch in results]))
        losses = []
        for chain in np.split(time, np.flatnonzero(np.diff(time) > self._reach) + 1):
            if len(doubtful := chain[self.doubts.cover(chain)]):
                losses.append(self.of_loss(Loss(int(doubtful[0]), int(chain[-1]))))
        return losses


class ShedSpans:
    """The latest spans of event time in which a unit has shed, each with how much. Near ones are merged."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int, int]] = []

    def note(self, loss: Loss, count: int) -> Loss:
        earliest, latest = loss.earliest, loss.latest
        if self.spans and earliest <= self.spans[-1][1] + SECOND:
            first, last, before = self.spans[-1]
            self.spans = self.spans[:-1]
            earliest, latest, count = min(first, earliest), max(last, latest), before + count
        self.spans = [*self.spans[-_KEPT_SPANS:], (earliest, latest, count)]
        return loss
