"""Tells an observer what became of a situation's attempts. The machine knows events only by number."""

import numpy as np
from numpy.typing import NDArray

from gridcep.matcher.observer import Observer, SituationAttempt, Taken, Veto
from gridcep.matcher.trails import appended


class SituationReporter:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seqs = np.empty(0, np.int64)

    def name(self, first: int, seqs: NDArray[np.int64]) -> None:
        """Takes the SEQ of the events from number `first` on."""
        self._seqs = appended(self._seqs, first, seqs)

    def watches(self, start: int) -> bool:
        return int(self._seqs[start]) in self._observer.watched

    def left(self, taken: Taken, closes: int) -> None:
        """The machine is done with the attempt that has these events, or is asked how it stands."""
        named = self._named(taken)
        self._observer.situations[named[0][0]] = SituationAttempt(named, closes)

    def vetoed(self, taken: Taken, step: int, event: int) -> None:
        if self.watches(min(taken)[0]):
            named = self._named(taken)
            self._observer.vetoes.setdefault(named[0][0], Veto(int(self._seqs[event]), step, named))

    def _named(self, taken: Taken) -> Taken:
        """Oldest first."""
        return [(int(self._seqs[event]), step) for event, step in sorted(taken)]
