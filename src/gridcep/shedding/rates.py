"""How often events go into a match, by their role and by one of their values. Recent ones count most."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import Vector
from gridcep.compute.hashing import hash_keys

_HASHED, _RANGES = 4096, 16
_SMALLEST_SAMPLE = 4 * _RANGES


class Rates:
    """Numbers fall into ranges that hold equally many, and keys and texts into buckets by their hash."""

    def __init__(self, roles: int, *, is_number: bool, only: int = -1) -> None:
        """It counts the events of the roles in the mask `only`. With one role, they all share its counts."""
        self._only = only
        self._is_number = is_number
        self._edges: Vector | None = None
        self._least, self._most = np.inf, -np.inf
        self._is_steady = not is_number
        self.seen, self.won = np.zeros((2, roles, _RANGES if is_number else _HASHED))
        self._lifts = np.ones_like(self.seen)

    def buckets(self, columns: list[pa.Array]) -> NDArray[np.int64]:
        if not self._is_number:
            return (hash_keys(columns) >> np.uint64(32)).astype(np.int64) % _HASHED
        if self._edges is None:
            return np.zeros(len(columns[0]), np.int64)
        return np.asarray(self._edges.searchsorted(columns[0].to_numpy(zero_copy_only=False), side="right"))

    def fit(self, columns: list[pa.Array]) -> None:
        """Starts anew with these values' ranges if many lie beyond the old ones. Serial numbers always do."""
        if not self._is_number or len(values := columns[0].drop_null().to_numpy()) < _SMALLEST_SAMPLE:
            return
        has_drifted = bool(
            4 * np.count_nonzero((values < self._least) | (values > self._most)) >= len(values)
        )
        self._is_steady = not has_drifted
        if has_drifted:
            values = np.sort(values)
            self._edges = values[np.arange(1, _RANGES) * len(values) // _RANGES]
            self._least, self._most = values[0], np.fmax.reduce(values)
            self.seen[:], self.won[:], self._lifts[:] = 0, 0, 1

    def count(self, counts: Vector, roles: Vector, columns: list[pa.Array], rows: Vector | slice) -> None:
        """Adds to `seen` or `won`."""
        places = roles % len(counts) * counts.shape[1] + self.buckets(columns)[rows]
        np.add.at(counts.reshape(-1), places[self._only >> roles & 1 == 1], 1.0)

    def settle(self) -> None:
        """A bucket is believed as far as the buckets differ by more than chance would make them."""
        for role in np.flatnonzero(self.won.any(axis=1) & self.seen.any(axis=1) & self._is_steady):
            seen, won = self.seen[role], self.won[role]
            expected = seen * (won.sum() / seen.sum())
            spread = (((won - expected) ** 2).sum() - expected.sum()) / (expected**2).sum()
            self._lifts[role] = (1 + spread * won) / (1 + spread * expected) if spread > 0 else 1

    def lifts(self, columns: list[pa.Array]) -> Vector:
        """By role and event, how many times the usual chance it has."""
        return self._lifts[:, self.buckets(columns)]
