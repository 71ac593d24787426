"""What a worker has to tell the driver, and when. No clock and no I/O.

Replies that wait are merged into one, so the driver's work depends on time, and not on the workers' traffic.
"""

from dataclasses import dataclass, field, replace

from gridcep.runtime.cluster.share import Report
from gridcep.runtime.cluster.snapshots import Copied, Rows
from gridcep.runtime.cluster.tally import Tally

# A poll that has nothing to bring ends after this long.
HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Answer:
    """What an order has returned, or one of a share's notes."""

    value: object


@dataclass(frozen=True)
class Snapshot:
    """A worker's state at a barrier."""

    states: dict[str, bytes]
    # The packets that it had sent to other workers by then, less those that it had received from them.
    surplus: int
    # The names of the `Rows` that it refers to.
    needed: set[str]


@dataclass(frozen=True)
class InFlight:
    """A packet that left its sender before the barrier, and reached this worker after it."""

    packet: bytes


@dataclass(frozen=True)
class Reply:
    worker: str
    epoch: int
    # In the order in which they arose. Bytes are a packet of results.
    news: list[bytes | Answer | Rows | Copied | Snapshot | InFlight | Exception]
    # The least time between the reply before and this one.
    gap_seconds: float = 0.0
    report: Report = field(default_factory=Report)
    # The calls that it has made and taken.
    calls: Tally = field(default_factory=lambda: Tally(True, {}, {}))


class Outbox:
    def __init__(self) -> None:
        self._waiting: Reply | None = None
        self._taken_at = float("-inf")

    @property
    def due_at(self) -> float | None:
        return None if self._waiting is None else self._taken_at + self._waiting.gap_seconds

    def put(self, reply: Reply) -> None:
        if (earlier := self._waiting) is not None and earlier.epoch == reply.epoch:
            # All else in a report is a total.
            old, new = earlier.report.incidents, reply.report.incidents
            new.late, new.errors = old.late + new.late, old.errors | new.errors
            earlier.news.extend(reply.news)
            reply = replace(reply, news=earlier.news, gap_seconds=min(earlier.gap_seconds, reply.gap_seconds))
        if earlier is None or earlier.epoch <= reply.epoch:
            self._waiting = reply

    def take(self, now: float) -> Reply | None:
        reply, self._waiting = self._waiting, None
        if reply is not None:
            self._taken_at = now
        return reply
