"""A pool of any size in one process, in which each worker and the driver have a clock of their own.

The code that runs is that of `gridcep deploy`. A clock moves by the processor time that this code takes,
pickling included, and by what Ray was measured to take for each call and each byte. The network's bandwidth
is not limited.
"""

import gc
import heapq
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

from gridcep.runtime.cluster.outbox import HEARTBEAT_SECONDS, Outbox, Reply
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.cluster.worker import Call, Executor, WorkerPool

_T = TypeVar("_T")
_CALLS, _LARGE_CALLS, _LARGE_BYTES = 300, 60, 1 << 20


@dataclass(frozen=True)
class CallCosts:
    """Processor seconds of the caller, who also awaits the reply, and of the callee."""

    caller: float
    callee: float
    caller_per_byte: float
    callee_per_byte: float
    # One way, beyond those.
    latency: float


def measure_calls(pool: WorkerPool, worker: str) -> CallCosts:
    """On a real pool."""

    def spend(calls: int, size: int) -> tuple[float, float, float]:
        question = {worker: partial(_process_time, ballast=bytes(size))}
        theirs, ours, started = pool.ask(question)[worker], time.process_time(), time.perf_counter()
        for _ in range(calls):
            latest = pool.ask(question)[worker]
        wall, ours = time.perf_counter() - started, time.process_time() - ours
        return ours / calls, (latest - theirs) / calls, wall / calls

    caller, callee, round_trip = spend(_CALLS, 0)
    large = spend(_LARGE_CALLS, _LARGE_BYTES)
    per_byte = (
        max(0.0, more - less) / _LARGE_BYTES for more, less in ((large[0], caller), (large[1], callee))
    )
    return CallCosts(
        caller, callee, next(per_byte), next(per_byte), max(0.0, round_trip - caller - callee) / 2
    )


class VirtualPool:
    silent = late = ()

    def __init__(self, names: Sequence[str], costs: CallCosts) -> None:
        self.workers = {name: (name,) for name in names}
        self._hosts, self._costs = {name: Executor(name) for name in names}, costs
        self._numbers = count()
        self.reset()

    def reset(self) -> None:
        # No node should pay for the collection of what earlier runs have left in this process.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._clocks = dict.fromkeys([DRIVER, *self.workers], 0.0)
        self.busy_seconds: dict[str, float] = Counter()
        # A heap of what is to happen, by its time.
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._outboxes = {name: Outbox() for name in self.workers}
        # By worker, when the driver's open poll will end.
        self._polls: dict[str, float] = {}
        self._arrived: list[Reply] = []
        for name in self.workers:
            self._poll(name, 0.0)
        self._left_at = time.process_time()

    def now(self) -> float:
        with self._paused():
            return self._clocks[DRIVER]

    def tell(self, worker: str, call: Call) -> None:
        with self._paused():
            self._call(DRIVER, worker, call)

    def replies(self, seconds: float) -> list[Reply]:
        with self._paused():
            asked_at = self._clocks[DRIVER]
            while self._events[0][0] <= (asked_at if self._arrived else asked_at + seconds):
                moment, _, happen = heapq.heappop(self._events)
                happen(moment)
            if not self._arrived:
                self._clocks[DRIVER] = max(self._clocks[DRIVER], asked_at + seconds)
            arrived, self._arrived = self._arrived, []
            return arrived

    def ask(
        self, questions: Mapping[str, Callable[[Executor], _T]], *, patient: bool = True
    ) -> dict[str, _T]:
        with self._paused():
            sent, costs = {}, self._costs
            for worker, question in questions.items():
                data = self._send(DRIVER, question, costs.caller)
                question = self._receive(worker, self._clocks[DRIVER] + costs.latency, data, costs.callee)
                with self._running(worker):
                    answer = question(self._hosts[worker])
                sent[worker] = self._send(worker, answer, 0)
            return {w: self._receive(DRIVER, self._clocks[w] + costs.latency, sent[w], 0) for w in sent}

    def regroup(self) -> None:
        pass

    def watch(self) -> bool:
        return False

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Since the last call to the pool it was the driver that ran."""
        self._spend(DRIVER, time.process_time() - self._left_at)
        try:
            yield
        finally:
            self._left_at = time.process_time()

    @contextmanager
    def _running(self, who: str) -> Iterator[None]:
        started = time.process_time()
        yield
        self._spend(who, time.process_time() - started)

    def _spend(self, who: str, seconds: float) -> None:
        self._clocks[who] += seconds
        self.busy_seconds[who] += seconds

    def _at(self, moment: float, happen: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._numbers), happen))

    def _send(self, who: str, message: object, fixed: float) -> bytes:
        with self._running(who):
            data = pickle.dumps(message, protocol=5)
        self._spend(who, fixed + self._costs.caller_per_byte * len(data))
        return data

    def _receive(self, who: str, arrival: float, data: bytes, fixed: float) -> Any:
        self._clocks[who] = max(self._clocks[who], arrival)
        self._spend(who, fixed + self._costs.callee_per_byte * len(data))
        with self._running(who):
            return pickle.loads(data)  # noqa: S301

    def _call(self, caller: str, worker: str, call: Call) -> None:
        data = self._send(caller, call, self._costs.caller)
        self._at(self._clocks[caller] + self._costs.latency, partial(self._execute, worker, data))

    def _execute(self, worker: str, data: bytes, arrival: float) -> None:
        call = self._receive(worker, arrival, data, self._costs.callee)
        with self._running(worker):
            reply, calls = self._hosts[worker].execute(call)
        for receiver, onward in calls:
            self._call(worker, receiver, onward)
        if reply is not None:
            self._at(self._clocks[worker], partial(self._put, reply))

    def _put(self, reply: Reply, moment: float) -> None:
        self._outboxes[reply.worker].put(reply)
        if reply.worker in self._polls:
            self._poll(reply.worker, moment)

    def _poll(self, worker: str, moment: float) -> None:
        """Opens one, or ends the open one sooner."""
        end = self._polls.get(worker, moment + HEARTBEAT_SECONDS)
        if (due_at := self._outboxes[worker].due_at) is not None:
            end = min(end, max(moment, due_at))
        self._polls[worker] = end
        self._at(end, partial(self._end_poll, worker))

    def _end_poll(self, worker: str, moment: float) -> None:
        """A poll has a thread of its own. It takes the worker's time, but waits for no call to end."""
        if self._polls.get(worker) != moment:
            return
        del self._polls[worker]
        began = self._clocks[worker] = max(self._clocks[worker], moment)
        data = self._send(worker, self._outboxes[worker].take(moment), self._costs.callee)
        self._at(
            moment + self._clocks[worker] - began + self._costs.latency, partial(self._hear, worker, data)
        )

    def _hear(self, worker: str, data: bytes, arrival: float) -> None:
        if (reply := self._receive(DRIVER, arrival, data, self._costs.caller)) is not None:
            self._arrived.append(reply)
        self._at(self._clocks[DRIVER] + self._costs.latency, partial(self._poll, worker))


def _process_time(worker: Executor, ballast: bytes) -> float:
    return time.process_time()
