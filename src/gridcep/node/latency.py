"""Latencies as percentiles, in constant memory."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import MILLISECOND

# Each bucket is 1% wider than the one before, so a percentile is at most 1% too high.
_STEP = math.log(1.01)


class Latencies:
    """A histogram of microseconds."""

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()
        self.count = 0
        self.most = 0

    def add(self, micros: int, events: int = 1) -> None:
        self._buckets[math.ceil(math.log1p(max(micros, 0)) / _STEP)] += events
        self.count += events
        self.most = max(self.most, micros)

    def add_all(self, micros: NDArray[np.int64]) -> None:
        buckets, counts = np.unique(np.ceil(np.log1p(np.maximum(micros, 0)) / _STEP), return_counts=True)
        self._buckets.update(dict(zip(buckets.astype(int).tolist(), counts.tolist(), strict=True)))
        self.count += len(micros)
        self.most = max(self.most, int(micros.max()))

    def merge(self, other: "Latencies") -> None:
        self._buckets.update(other._buckets)
        self.count += other.count
        self.most = max(self.most, other.most)

    def distribution(self) -> list[tuple[float, int]]:
        """Each bucket's upper edge in milliseconds, with its events."""
        edges = (
            (min(math.expm1(bucket * _STEP), self.most), events) for bucket, events in self._buckets.items()
        )
        return sorted((edge / MILLISECOND, events) for edge, events in edges)

    def percentile_ms(self, share: float) -> float:
        remaining = share * self.count
        for edge, events in self.distribution():
            remaining -= events
            if remaining <= 0:
                return round(edge, 3)
        return 0.0

    def summary_ms(self) -> dict[str, float]:
        return {
            "p50": self.percentile_ms(0.5),
            "p99": self.percentile_ms(0.99),
            "max": self.most / MILLISECOND,
        }
