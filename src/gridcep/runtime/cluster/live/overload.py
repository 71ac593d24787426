"""Decides when a requirement has been broken for long enough to move units."""

from collections.abc import Mapping

# A worker that is busy for more of the time than this cannot keep up.
_FULL_LOAD = 0.9
_LEAST_BAD_SPELLS = 3
_LONGEST_PATIENCE = 600.0


class OverloadDetector:
    """Is told of one spell of time after another. A spell without results or load changes nothing."""

    def __init__(self, patience: float) -> None:
        self._usual = self._patience = patience
        self._since: float | None = None
        self._bad_spells = 0

    @property
    def begun(self) -> bool:
        return self._since is not None

    def note(self, now: float, *, results: int, overdue: int, loads: Mapping[str, float]) -> bool:
        """True when it is time to act. A move may not help, so each wait in a row is twice as long."""
        if not overdue and max(loads.values(), default=0.0) < _FULL_LOAD:
            if results:
                self._since, self._bad_spells, self._patience = None, 0, self._usual
            return False
        self._since = now if self._since is None else self._since
        self._bad_spells += 1
        if self._bad_spells < _LEAST_BAD_SPELLS or now - self._since < self._patience:
            return False
        self._since, self._bad_spells = None, 0
        self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
        return True
