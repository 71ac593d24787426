"""Times each result from when its event could first have been read until every sink has it.

Nothing says when a message reached a socket. So between its pieces of work the loop looks how many bytes wait
there, and a message counts from the last look at which it had not come. That errs towards late: by one piece
of work, or by the age of a backlog.
"""

import fcntl
import sys
import termios
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import MILLISECOND, SECOND
from gridcep.node.watch import Watch
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.outputs import Outputs
from gridcep.runtime.live.plans import streams_read
from gridcep.runtime.live.reader import TICK, Polled
from gridcep.runtime.live.records import Arrival

_KEPT_STEPS = 16_384
_BETWEEN_LOOKS = 2 * MILLISECOND


@dataclass
class _Intake:
    # What it brings next has come since then.
    since: int
    # When it last had nothing unread, if it has ever had.
    caught_up_at: int | None = None
    is_behind: bool = True
    # The messages that waited for the server to connect, for who knows how long.
    untimed: int = 0
    # Since it was read: the clock at each look, and the bytes that waited.
    looks: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class _Results:
    query: Query
    detected: NDArray[np.int64]
    written: int = 0
    # How many sinks do not have them yet.
    sinks: int = 0


class _Spans:
    """When the loop was busy with one kind of work."""

    def __init__(self) -> None:
        self._starts, self._ends, self._totals = [0], [0], [0]

    def add(self, start: int, end: int) -> None:
        if len(self._starts) > _KEPT_STEPS:
            for kept in (self._starts, self._ends, self._totals):
                del kept[1 : _KEPT_STEPS // 2]
        if self._ends[-1] <= start < end:
            self._starts.append(start)
            self._ends.append(end)
            self._totals.append(self._totals[-1] + end - start)

    def within(self, start: int, end: int) -> int:
        return min(end - start, self._until(end) - self._until(start))

    def _until(self, clock: int) -> int:
        index = max(0, bisect_right(self._starts, clock) - 1)
        return self._totals[index] - max(0, self._ends[index] - clock)


class Timer:
    def __init__(self, watch: Watch, outputs: Outputs, clock: Callable[[], int]) -> None:
        self._watch, self._outputs, self._clock = watch, outputs, clock
        watch.forward = self._note_results
        self._began = self._attentive_at = clock()
        self._intakes: dict[str, _Intake] = {}
        # By an arrival's `since`, when it was read.
        self._read_at: dict[int, int] = {}
        self._spans = {"journal": _Spans(), "checkpoint": _Spans()}
        self._is_spending = False
        # The inputs whose sockets the last poll emptied.
        self._emptied: list[Input] = []
        self._looked_at = 0
        self._unwritten: list[_Results] = []
        # The sinks' threads add to it.
        self._sent: deque[tuple[_Results, int]] = deque()

    @contextmanager
    def spending(self, part: str) -> Iterator[None]:
        """Time that is spent on one part within another counts for the outer."""
        began, is_outer, self._is_spending = self._clock(), not self._is_spending, True
        try:
            yield
        finally:
            if is_outer:
                self._is_spending = False
                self._spans[part].add(began, self._clock())
                self.look()

    def look(self, *, is_last: bool = False) -> None:
        """The last look, just before a poll, tells what share of its messages the earlier ones saw."""
        if not self._emptied or not (is_last or abs(self._clock() - self._looked_at) >= _BETWEEN_LOOKS):
            return
        self._looked_at = now = self._clock()
        for each in self._emptied:
            intake = self._intakes[each.key]
            if (intake.looks or not is_last) and (descriptor := each.source.fileno()) is not None:
                with suppress(OSError):
                    waiting = int.from_bytes(
                        fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder
                    )
                    intake.looks.append((now, waiting))

    def slept(self, inputs: Sequence[Input], until: int) -> None:
        """It would have been woken if one of these had brought anything earlier."""
        self._attentive_at = until
        for each in inputs:
            if each.source.connected and each.source.fileno() is not None:
                intake = self._intake(each.key)
                intake.since, intake.looks = until, []

    def note_poll(self, polled: Polled, arrivals: Sequence[Arrival], began: int, clock: int) -> int:
        """Dates the arrivals. Gives the moment from which the step's watermarks could have been known."""
        emptied = {each.key: each for each, got in polled if each.source.connected and not got.more}
        for arrival in arrivals:
            if not arrival.since:
                intake = self._intake(arrival.input)
                arrival.since, total = intake.since, intake.looks[-1][1] if intake.looks else 0
                for then, waiting in intake.looks:
                    if not waiting:
                        arrival.since = then
                    elif waiting < total and arrival.input in emptied:
                        arrival.later.append((waiting / total, then))
            self._read_at |= dict.fromkeys([arrival.since, *(then for _, then in arrival.later)], clock)
        if len(self._read_at) > _KEPT_STEPS:
            self._read_at = dict(list(self._read_at.items())[_KEPT_STEPS // 2 :])
        self._emptied, self._looked_at = list(emptied.values()), clock
        for each, got in polled:
            intake, is_drained = self._intake(each.key), each.key in emptied
            intake.looks = []
            if intake.caught_up_at is None:
                intake.untimed += sum(len(messages.payloads) for messages in got.messages)
            # Each poll of a backlog gets its own, by which its results find when they were read.
            intake.since = began if is_drained else intake.since + 1
            intake.is_behind = not (is_drained and all(got.caught_up.values()))
            if not intake.is_behind:
                intake.caught_up_at = clock
        since, self._attentive_at = self._attentive_at, began
        return since

    def note_written(self) -> None:
        """The results so far are in their files and outboxes."""
        unwritten, self._unwritten, now = self._unwritten, [], self._clock()
        for results in unwritten:
            outboxes = self._outputs.outboxes_of(results.query.name)
            results.written, results.sinks = now, len(outboxes)
            for outbox in outboxes:
                outbox.when_sent(partial(self._note_sent, results))
            if not outboxes:
                self._record(results, now)

    def collect(self) -> None:
        """Records the results that the sinks have taken."""
        while self._sent:
            results, clock = self._sent.popleft()
            results.sinks -= 1
            if not results.sinks:
                self._record(results, clock)

    def input_status(self, each: Input) -> dict[str, Any]:
        intake = self._intake(each.key)
        return {"backlog_seconds": self._backlog(each.key) / SECOND, "untimed": intake.untimed}

    def bound_kept(self, query: Query, inputs: Sequence[Input]) -> bool | None:
        """None if there is no bound, or if events or results may have waited longer than is known."""
        if query.qos.latency_ms is None:
            return None
        if self._watch.overdue.get(query.name):
            return False
        read, bound = streams_read(query), query.qos.latency_ms * MILLISECOND
        own = [each.key for each in inputs if each.stream.casefold() in read]
        unknown = any(self._intake(key).untimed or self._backlog(key) > bound for key in own)
        return None if unknown or any(box.failure for box in self._outputs.outboxes_of(query.name)) else True

    def add_status(self, streams: dict[str, Any], plan: Plan, inputs: Sequence[Input]) -> None:
        for query in plan.queries:
            if query.name in streams:
                streams[query.name]["bound_kept"] = self.bound_kept(query, inputs)

    def _backlog(self, key: str) -> int:
        """For how long the input has had something unread, or has not been read."""
        intake = self._intake(key)
        age = self._clock() - (intake.caught_up_at or self._began)
        return max(0, age) if intake.is_behind or age > 2 * TICK else 0

    def _intake(self, key: str) -> _Intake:
        return self._intakes.get(key) or self._intakes.setdefault(key, _Intake(self._began))

    def _note_results(self, query: Query, latencies: NDArray[np.int64], now: int) -> None:
        self._unwritten.append(_Results(query, now - latencies))

    def _note_sent(self, results: _Results) -> None:
        self._sent.append((results, self._clock()))

    def _record(self, results: _Results, end: int) -> None:
        """The parts are those of the slowest, and add up to its latency."""
        since = int(results.detected.min())
        written = max(since, results.written)
        read = min(written, max(since, self._read_at.get(since, since)))
        parts = {"input": read - since, "engine": written - read, "output": max(0, end - written)}
        for name, spans in self._spans.items():
            before, after = spans.within(since, read), spans.within(read, written)
            parts |= {
                name: before + after,
                "input": parts["input"] - before,
                "engine": parts["engine"] - after,
            }
        self._watch.record(results.query, np.maximum(end - results.detected, 0), end, parts)
