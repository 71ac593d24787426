"""The latest results of every query as JSON. Each is encoded once, however many browsers read it."""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import msgspec
import pyarrow as pa

from gridcep.formats.writers import json_lines
from gridcep.model.events import EVIDENCE, concat
from gridcep.model.time import MILLISECOND
from gridcep.plan.graph import Plan
from gridcep.runtime.live.feed import Feed

KEPT_RESULTS = 2_000
_MOST_OF_A_QUERY, _FEWEST_OF_A_QUERY = 100, 5
_LARGEST_JSON = 32_000
# The engine shares the interpreter with this work. Queries that miss their turn are served later.
_BUDGET_SECONDS = 0.01
_REST_SECONDS = 0.5


@dataclass
class _Tray:
    # The last result that was taken from the feed.
    number: int = 0
    taken_at: float = 0.0
    results: deque[tuple[int, msgspec.Raw]] = field(default_factory=deque)


class Inbox:
    """It works only when it is asked, and keeps nothing for any one reader."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._trays: dict[str, _Tray] = {}
        self._serials = count(1)
        self._rests_until = 0.0

    def after(self, serial: int, plan: Plan) -> list[msgspec.Raw]:
        """Each is {serial, query, number, at, result, evidence}; what is too large to show is null."""
        if time.monotonic() >= self._rests_until:
            self._refresh(plan)
            self._rests_until = time.monotonic() + _REST_SECONDS
        return [result for tray in self._trays.values() for at, result in tray.results if at > serial]

    def _refresh(self, plan: Plan) -> None:
        self._trays = {query.name: self._tray(query.name) for query in plan.queries}
        room = _room(plan)
        stop_at = time.thread_time() + _BUDGET_SECONDS
        # Waiting a second makes up for one level of priority.
        turns = {q.name: self._trays[q.name].taken_at + plan.priorities[q.stage.id] for q in plan.queries}
        for name, tray in sorted(self._trays.items(), key=lambda item: turns[item[0]]):
            if self._feed.newest(name) != tray.number:
                self._take(name, tray, room, plan.timezone)
                if time.thread_time() > stop_at:
                    break

    def _tray(self, query: str) -> _Tray:
        """The numbers of a query that was removed start again if it comes back."""
        tray = self._trays.get(query)
        return _Tray() if tray is None or self._feed.newest(query) < tray.number else tray

    def _take(self, query: str, tray: _Tray, room: int, timezone: str) -> None:
        entries = self._feed.after(query, max(tray.number, self._feed.newest(query) - room))
        # A rule that was replaced may have other columns.
        entries = [entry for entry in entries if entry.batch.schema == entries[-1].batch.schema]
        if not entries:
            return
        batch = concat([entry.batch for entry in entries])
        stamps = [(n, entry.clock) for entry in entries for n in range(entry.first, entry.last + 1)]
        batch, stamps = batch.slice(max(0, batch.num_rows - room)), stamps[-room:]
        causes = batch.column(EVIDENCE) if EVIDENCE in batch.schema.names else pa.nulls(batch.num_rows)
        rows = zip(stamps, json_lines(batch, timezone), causes.to_pylist(), strict=True)
        for (number, clock), line, evidence in rows:
            serial = next(self._serials)
            result = {"serial": serial, "query": query, "number": number, "at": clock // MILLISECOND}
            encoded = msgspec.json.encode(result | {"result": _shown(line), "evidence": _shown(evidence)})
            tray.results.append((serial, msgspec.Raw(encoded)))
        while len(tray.results) > room:
            tray.results.popleft()
        tray.number, tray.taken_at = entries[-1].last, time.monotonic()


def _room(plan: Plan) -> int:
    return max(_FEWEST_OF_A_QUERY, min(_MOST_OF_A_QUERY, KEPT_RESULTS // max(1, len(plan.queries))))


def _shown(json: str | bytes | None) -> msgspec.Raw | None:
    return msgspec.Raw(json) if json and len(json) <= _LARGEST_JSON else None
