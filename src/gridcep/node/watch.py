"""Watches each query's latency, from detection to reception, against its bound."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch, seqs, times
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.node.latency import Latencies
from gridcep.plan.basic import Source
from gridcep.plan.graph import Query, upstream

# A storm of late results gives one violation in this time for each query, not a storm of its own.
_QUIET = SECOND
_KEPT_VIOLATIONS = 1_000
_KEPT_SECONDS = 10
_KEPT_ARRIVALS = 8_192


@dataclass(frozen=True)
class Violation:
    """`time` is the driver's; a latency is in milliseconds."""

    time: int
    query: str
    dimension: str
    bound: float
    measured: float


class Watch:
    def __init__(self) -> None:
        self.latencies: dict[str, Latencies] = {}
        # For each query, the results that came later than its bound.
        self.overdue: dict[str, int] = {}
        self.violations: deque[Violation] = deque(maxlen=_KEPT_VIOLATIONS)
        # For each query and each of the last seconds that brought results, the longest latency.
        self._slowest: dict[str, dict[int, int]] = {}
        self._unreported: list[Violation] = []
        self._quiet_until: dict[str, int] = {}
        # While a server feeds the engine: when what it now brings could first have been read.
        self.arrived: int | None = None
        # Shares of those events, each with a later time for the rest.
        self.later: Sequence[tuple[float, int]] = ()
        # A server takes the results on, and has them recorded once their sinks have them.
        self.forward: Callable[[Query, NDArray[np.int64], int], None] | None = None
        # For each query, where its results' time went, and where it went in the latest violation.
        self._parts: dict[str, dict[str, Latencies]] = {}
        self._violation_parts: dict[str, dict[str, float]] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._unreported)

    def received(self, query: Query, latencies: NDArray[np.int64], now: int) -> None:
        (self.forward or self.record)(query, latencies, now)

    def record(
        self, query: Query, latencies: NDArray[np.int64], now: int, parts: Mapping[str, int] | None = None
    ) -> None:
        self.latencies.setdefault(query.name, Latencies()).add_all(latencies)
        if parts is not None:
            own = self._parts.setdefault(query.name, defaultdict(Latencies))
            for name, micros in parts.items():
                own[name].add(micros, len(latencies))
        slowest, second = self._slowest.setdefault(query.name, {}), now // SECOND
        slowest[second] = max(slowest.get(second, 0), int(latencies.max()))
        if len(slowest) > _KEPT_SECONDS:
            del slowest[next(iter(slowest))]
        bound = query.qos.latency_ms
        if bound is None or not (overdue := int((latencies > bound * MILLISECOND).sum())):
            return
        self.overdue[query.name] = self.overdue.get(query.name, 0) + overdue
        if now >= self._quiet_until.get(query.name, now):
            self._quiet_until[query.name] = now + _QUIET
            violation = Violation(now, query.name, "latency", bound, int(latencies.max()) / MILLISECOND)
            self.violations.append(violation)
            self._unreported.append(violation)
            if parts is not None:
                self._violation_parts[query.name] = {name: part / MILLISECOND for name, part in parts.items()}

    def status(self, query: str, events: int) -> dict[str, Any]:
        latency = self.latencies.get(query, Latencies()).summary_ms()
        overdue, slowest = self.overdue.get(query, 0), self._slowest_ms(query)
        status = {"events": events, "latency_ms": latency, "overdue": overdue, "slowest_ms": slowest}
        if self.forward is not None:
            parts = self._parts.get(query, {})
            status["latency_parts_ms"] = {name: part.summary_ms() for name, part in parts.items()}
            status["last_violation_ms"] = self._violation_parts.get(query)
        return status

    def _slowest_ms(self, query: str) -> list[tuple[int, float]]:
        """The latest seconds of the driver's clock that brought results, each with its longest latency."""
        return [(second, micros / MILLISECOND) for second, micros in self._slowest.get(query, {}).items()]

    def take_new(self) -> list[Violation]:
        new, self._unreported = self._unreported, []
        return new


class Arrivals:
    """When, by the driver's clock, a source first reached each event time.

    Latency counts from there, so that it means the same for old data and for a device whose clock is off.
    """

    def __init__(self) -> None:
        self._times: list[int] = []
        self._clocks: list[int] = []

    def reached(self, time: int, now: int) -> None:
        if self._times and time <= self._times[-1]:
            return
        if len(self._times) >= _KEPT_ARRIVALS:
            # Thin out the older half; a merged entry keeps its earlier clock, which errs towards late.
            half = _KEPT_ARRIVALS // 2
            self._times[:half] = self._times[1:half:2]
            self._clocks[:half] = self._clocks[0:half:2]
        self._times.append(time)
        self._clocks.append(now)

    def clocks(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """FOREVER for a time that the source has not reached."""
        first = bisect_left(self._times, int(times.min()))
        last = bisect_left(self._times, int(times.max())) + 1
        clocks = np.array([*self._clocks[first:last], FOREVER], np.int64)
        return clocks[np.searchsorted(self._times[first:last], times)]


class Detections:
    """When, by the driver's clock, the results of a stream's events could first have been made."""

    def __init__(self) -> None:
        self._by_time, self._by_position = Arrivals(), Arrivals()
        self._latest = BEGINNING
        self._in_order = True

    def note_events(
        self, batch: Batch, lateness: int, now: int, later: Sequence[tuple[float, int]] = ()
    ) -> None:
        moments, positions, first = times(batch), seqs(batch), 0
        self._in_order = self._in_order and int(moments.min()) >= self._latest - lateness
        for share, then in (*later, (1.0, now)):
            if (end := math.ceil(share * batch.num_rows)) > first:
                self._latest = max(self._latest, int(moments[first:end].max()))
                self._by_position.reached(int(positions[first:end].max()), now)
                if self._in_order:
                    self._by_time.reached(self._latest, now)
                first = end
            now = then

    def note_watermark(self, watermark: int, now: int) -> None:
        self._by_time.reached(watermark, now)

    def clocks(self, results: Batch, busy_since: int | None, *, is_only: bool = False) -> NDArray[np.int64]:
        """Once devices differ in their clocks, a result's time no longer tells.

        One that an event has caused then counts from that event's arrival. Any other, for which
        `busy_since` is given, counts from when the engine last had nothing to do, or from the arrival of
        its own event if the query has only this stream.
        """
        if self._in_order:
            return self._by_time.clocks(times(results))
        if busy_since is None:
            return self._by_position.clocks(seqs(results))
        known = [self._by_time.clocks(times(results))]
        if is_only:
            known.append(self._by_position.clocks(seqs(results)))
        latest: NDArray[np.int64] = np.max(known, axis=0, initial=busy_since, where=np.less(known, FOREVER))
        return latest


def follows_one_event(query: Query) -> bool:
    """Whether each result has the SEQ of the event that made it possible."""
    stages = upstream([query.stage])
    streams = sum(isinstance(stage, Source) and not stage.is_table for stage in stages)
    return streams == 1 and all(stage.follows_one_event for stage in stages)
