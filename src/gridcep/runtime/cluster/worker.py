"""What runs on each node, and what the driver needs of whatever connects it with them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, TypeVar

from gridcep.model.errors import DataError
from gridcep.runtime.cluster.files.readers import Reader
from gridcep.runtime.cluster.files.share import FileShare
from gridcep.runtime.cluster.share import DRIVER, Assignment, Report, Share

_T = TypeVar("_T")
Order: TypeAlias = Callable[[Share], object]


class WorkerLost(DataError):
    """A worker has died or cannot be reached."""


@dataclass(frozen=True)
class Reply:
    """What the driver learns of one order."""

    worker: str
    epoch: int
    report: Report
    answer: object = None
    results: bytes | None = None


@dataclass(frozen=True)
class Outcome:
    reply: Reply | None = None
    # Packets for other workers, each to be heard by the share of the same epoch.
    packets: Mapping[str, bytes] = field(default_factory=dict)
    # Whether the worker must be told to go on, once it has seen what has arrived meanwhile.
    unfinished: bool = False


class Worker:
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
        for reader in self.readers.values():
            reader.rewind()
        self.share = (
            Share(self.name, assignment)
            if assignment.timed
            else FileShare(self.name, assignment, self.readers)
        )

    def execute(self, epoch: int, order: Order) -> Outcome:
        """A worker that was taken for dead may still be sending. What it sends is of an old epoch."""
        share = self.share
        if share is None or share.epoch != epoch:
            return Outcome()
        answer = order(share)
        unfinished = share.work()
        packets = share.outgoing()
        results = packets.pop(DRIVER, None)
        return Outcome(Reply(self.name, epoch, share.report(), answer, results), packets, unfinished)

    def consult(self, question: Callable[[Share], _T]) -> _T:
        assert self.share is not None
        return question(self.share)


class WorkerPool(Protocol):
    """All but `regroup` may raise WorkerLost, and whatever an order or a question raises."""

    @property
    def workers(self) -> Mapping[str, tuple[str, ...]]:
        """Those that are alive, each with the nodes that it stands for."""

    @property
    def busy(self) -> bool:
        """False once every order, and all that it caused between the workers, has been replied to."""

    @property
    def silent(self) -> Sequence[str]:
        """Those, or their supervisor, that have not answered for some seconds. Any thread may ask."""

    def tell(self, worker: str, epoch: int, order: Order) -> None:
        """Does not wait. One worker executes the driver's orders in turn."""

    def replies(self, seconds: float) -> list[Reply]:
        """Waits that long at most for some. They may come in any order."""

    def ask(self, questions: Mapping[str, Callable[[Worker], _T]]) -> dict[str, _T]:
        """Waits for the answer of each of these workers."""

    def forget(self) -> None:
        """Stops waiting for the replies to all orders so far."""

    def regroup(self) -> None:
        """Finds out who is alive. Waits for one worker at least."""

    def watch(self) -> bool:
        """For quiet times. True if a worker has joined."""
