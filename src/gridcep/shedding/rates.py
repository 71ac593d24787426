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

    def __init__(self, roles: int, *, is_number: bool) -> None:
        self._is_number = is_number
        self._edges: Vector | None = None
        self.seen, self.won = np.zeros((2, roles, _RANGES if is_number else _HASHED))
        self._lifts = np.ones_like(self.seen)

    def buckets(self, columns: list[pa.Array]) -> NDArray[np.int64]:
        if not self._is_number:
            return (hash_keys(columns) >> np.uint64(32)).astype(np.int64) % _HASHED
        if self._edges is None:
            return np.zeros(len(columns[0]), np.int64)
        return np.asarray(self._edges.searchsorted(columns[0].to_numpy(zero_copy_only=False), side="right"))

    def fit(self, columns: list[pa.Array]) -> None:
        """Sets the ranges by these values, at first and once most have drifted into one outer range."""
        outer = self.seen[:, [0, -1]].sum(axis=0).max()
        if self._is_number and (self._edges is None or 2 * outer > self.seen.sum()):
            values = np.sort(columns[0].drop_null().to_numpy())
            if len(values) >= _SMALLEST_SAMPLE:
                edges = values[np.arange(1, _RANGES) * len(values) // _RANGES]
                if self._edges is None or not np.array_equal(edges, self._edges):
                    self._edges, self.seen[:], self.won[:] = edges, 0, 0

    def count(self, counts: Vector, roles: Vector, columns: list[pa.Array], rows: Vector | slice) -> None:
        """Adds to `seen` or `won`."""
        np.add.at(counts.reshape(-1), roles * counts.shape[1] + self.buckets(columns)[rows], 1.0)

    def settle(self) -> None:
        """A bucket is believed as far as the buckets differ by more than chance would make them."""
        for role in np.flatnonzero(self.won.any(axis=1) & self.seen.any(axis=1)):
            seen, won = self.seen[role], self.won[role]
            expected = seen * (won.sum() / seen.sum())
            spread = (((won - expected) ** 2).sum() - expected.sum()) / (expected**2).sum()
            self._lifts[role] = (1 + spread * won) / (1 + spread * expected) if spread > 0 else 1

    def lifts(self, columns: list[pa.Array]) -> Vector:
        """By role and event, how many times the usual chance it has."""
        return self._lifts[:, self.buckets(columns)]
