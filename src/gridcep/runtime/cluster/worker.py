"""What runs on each node, and what the driver needs of whatever connects it with them."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from gridcep.runtime.cluster.files.readers import Reader
from gridcep.runtime.cluster.files.share import FileShare
from gridcep.runtime.cluster.names import call_channel
from gridcep.runtime.cluster.outbox import Answer, InFlight, Reply, Snapshot
from gridcep.runtime.cluster.share import DRIVER, Assignment, Share
from gridcep.runtime.cluster.snapshots import Copied
from gridcep.runtime.cluster.tally import Tally

_T = TypeVar("_T")
Order: TypeAlias = Callable[[Share], object]

# As the origin of a call: a reader of a live source, which is outside barriers and the count of calls.
OUTSIDE = "$outside"
# The driver hears from a worker at least this often while anything changes.
_REPORT_SECONDS = 0.25


class Call(NamedTuple):
    epoch: int
    origin: str
    # Bytes are a packet from another worker.
    order: Order | bytes
    # The number of the last barrier that its origin has sent or passed.
    barrier: int = 0
    # From the driver: whether it waits for the workers, which should then report whenever they fall idle.
    hurried: bool = False


class Outcome(NamedTuple):
    reply: Reply | None = None
    # Each with its destination. A worker with work left calls itself, behind what has arrived meanwhile.
    calls: Sequence[tuple[str, Call]] = ()


class Executor:
    """Carries out the calls to one worker: counts them, minds their epochs and barriers, and replies."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.share: Share | None = None
        # By the input's name in lower case, and the number of the portion.
        self.readers: dict[tuple[str, int], Reader] = {}

    def enter(self, folder: str) -> None:
        """Paths are relative to the driver's folder, where this node has one of that name."""
        with suppress(OSError):
            os.chdir(folder)

    def start(self, assignment: Assignment) -> None:
        self.share = None
        self._sent: Counter[str] = Counter()
        self._heard: Counter[str] = Counter()
        self._barrier = self._surplus = self._results = 0
        self._hurried = False
        # Packets from behind a barrier that has not come here yet.
        self._early: list[Call] = []
        for reader in self.readers.values():
            reader.rewind()
        self.share = (
            Share(self.name, assignment)
            if assignment.timed
            else FileShare(self.name, assignment, self.readers)
        )

    def execute(self, call: Call) -> Outcome:
        """A worker that was taken for dead may still be sending. What it sends is of an old epoch."""
        share = self.share
        if share is None or share.epoch != call.epoch:
            return Outcome()
        reply, taken = Reply(self.name, share.epoch, []), [call]
        if call.barrier > self._barrier:
            if call.origin != DRIVER:
                self._early.append(call)
                return Outcome()
            states = share.snapshot()
            reply.news.append(Snapshot(states, self._surplus, share.snapshots.needed))
            self._barrier, taken, self._early = call.barrier, [call, *self._early], []
        for each in taken:
            self._take(share, each, reply)
        is_awaited = bool(reply.news)
        calls = self._work(share, reply)
        is_awaited = is_awaited or any(isinstance(each, Copied) for each in reply.news)
        is_idle = not self._will_go_on
        if not (is_idle or reply.news or call.origin == self.name):
            # The end of the next slice will tell.
            return Outcome(None, calls)
        at_once = is_awaited or (is_idle and (self._hurried or share.is_finished))
        return Outcome(self._completed(share, reply, at_once=at_once), calls)

    def consult(self, question: Callable[[Share], _T]) -> _T:
        assert self.share is not None
        return question(self.share)

    @property
    def _will_go_on(self) -> bool:
        own = call_channel(self.name, self.name)
        return self._sent[own] > self._heard[own]

    def _take(self, share: Share, call: Call, reply: Reply) -> None:
        if call.origin != OUTSIDE:
            self._heard[call_channel(call.origin, self.name)] += 1
        if call.origin == DRIVER:
            self._hurried = call.hurried
        if isinstance(call.order, bytes):
            self._surplus -= 1
            if call.barrier < self._barrier:
                reply.news.append(InFlight(call.order))
            share.receive(call.order)
        elif (answer := call.order(share)) is not None:
            reply.news.append(Answer(answer))

    def _work(self, share: Share, reply: Reply) -> list[tuple[str, Call]]:
        unfinished, snapshots = share.work(), share.snapshots
        if snapshots.is_copying and not self._will_go_on:
            snapshots.copy()
        # Rows go before the snapshot that needs them.
        reply.news[:0], snapshots.news = snapshots.news, []
        orders: dict[str, Order | bytes] = dict(packets := share.outgoing())
        if orders.pop(DRIVER, None) is not None:
            reply.news.append(packets[DRIVER])
        reply.news.extend(map(Answer, share.notes))
        share.notes.clear()
        self._surplus += len(orders)
        if (unfinished or snapshots.is_copying) and not self._will_go_on:
            orders[self.name] = Share.go_on
        calls = [*share.orders().items(), *orders.items()]
        self._sent.update(call_channel(self.name, to) for to, _ in calls)
        return [(to, Call(share.epoch, self.name, order, self._barrier)) for to, order in calls]

    def _completed(self, share: Share, reply: Reply, *, at_once: bool) -> Reply:
        report = share.report()
        is_wanted = self._hurried or report.results > self._results or report.incidents.late
        gap = 0.0 if at_once else share.result_gap_seconds if is_wanted else _REPORT_SECONDS
        self._results = report.results
        calls = Tally(True, dict(self._sent), dict(self._heard))
        return Reply(self.name, share.epoch, reply.news, gap, report, calls)


class WorkerPool(Protocol):
    """All but `regroup` may raise WorkerLost, and whatever an order or a question raises."""

    # Called on any thread when there is a reply to fetch.
    on_reply: Callable[[], None]

    @property
    def workers(self) -> Mapping[str, tuple[str, ...]]:
        """Those that are alive, each with the nodes that it stands for."""

    @property
    def late(self) -> Collection[str]:
        """Those that have not answered for about a second, and are not worth waiting for."""

    @property
    def silent(self) -> Sequence[str]:
        """Those, or their supervisor, that have not answered for some seconds. Any thread may ask."""

    def tell(self, worker: str, call: Call) -> None:
        """Does not wait. Calls between any two parties keep their order."""

    def replies(self, seconds: float) -> list[Reply]:
        """Waits that long at most for some. Those of one worker keep their order."""

    def ask(
        self, questions: Mapping[str, Callable[[Executor], _T]], *, patient: bool = True
    ) -> dict[str, _T]:
        """Waits for each worker's answer. Unless `patient`, it leaves out those that are late."""

    def regroup(self) -> None:
        """Finds out who is alive. Waits for one worker at least."""

    def watch(self) -> bool:
        """For quiet times. True if a worker has joined."""
