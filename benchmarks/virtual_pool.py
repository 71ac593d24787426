"""A fleet of any size in one process, in which each worker and the driver have a clock of their own.

The code that runs is that of `gridcep deploy`. A clock moves by the processor time that this code takes,
and by what Ray was measured to take for each call and each byte. The network's bandwidth is not limited.
"""

import gc
import heapq
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

from gridcep.runtime.cluster.share import DRIVER, Share
from gridcep.runtime.cluster.worker import Fleet, Order, Reply, Worker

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


def measure_calls(fleet: Fleet, worker: str) -> CallCosts:
    """On a real fleet. No epoch has the number 0, so the worker does nothing with these orders."""

    def spend(calls: int, size: int) -> tuple[float, float, float]:
        clock, order = {worker: _process_time}, partial(Share.hear, packet=bytes(size))
        theirs, ours, started = fleet.ask(clock)[worker], time.process_time(), time.perf_counter()
        for _ in range(calls):
            fleet.tell(worker, 0, order)
            while fleet.busy:
                fleet.replies(1)
        wall, ours = time.perf_counter() - started, time.process_time() - ours
        return ours / calls, (fleet.ask(clock)[worker] - theirs) / calls, wall / calls

    caller, callee, round_trip = spend(_CALLS, 0)
    large = spend(_LARGE_CALLS, _LARGE_BYTES)
    per_byte = (
        max(0.0, more - less) / _LARGE_BYTES for more, less in ((large[0], caller), (large[1], callee))
    )
    return CallCosts(
        caller, callee, next(per_byte), next(per_byte), max(0.0, round_trip - caller - callee) / 2
    )


class VirtualPool:
    silent = ()

    def __init__(self, names: Sequence[str], costs: CallCosts) -> None:
        self.workers = {name: (name,) for name in names}
        self._hosts, self._costs = {name: Worker(name) for name in names}, costs
        self._numbers = count()
        # Heaps, by the time of arrival. A call and a reply each have their size last.
        self._calls: list[tuple[float, int, str, int, Order, int]] = []
        self._replies: list[tuple[float, int, Reply | None, bool, int]] = []
        self.reset()

    def reset(self) -> None:
        # No node should pay for the collection of what earlier runs have left in this process.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._clocks = dict.fromkeys([DRIVER, *self.workers], 0.0)
        self.busy_seconds: dict[str, float] = Counter()
        self._left_at = time.process_time()

    def now(self) -> float:
        self._enter()
        return self._clocks[DRIVER]

    @property
    def busy(self) -> bool:
        return bool(self._calls or self._replies)

    def tell(self, worker: str, epoch: int, order: Order) -> None:
        self._enter()
        self._call(DRIVER, worker, epoch, order, _size(order))
        self._left_at = time.process_time()

    def replies(self, seconds: float) -> list[Reply]:
        self._enter()
        calls, replies, costs = self._calls, self._replies, self._costs
        while calls and (not replies or calls[0][0] <= max(replies[0][0], self._clocks[DRIVER])):
            self._execute(*heapq.heappop(calls))
        now, ready = max(self._clocks[DRIVER], replies[0][0] if replies else 0.0), []
        self._clocks[DRIVER] = now
        while replies and replies[0][0] <= now:
            _, _, reply, is_foreign, size = heapq.heappop(replies)
            # The driver also follows the calls that the workers make.
            self._spend(DRIVER, costs.caller * is_foreign + costs.callee_per_byte * size)
            ready += [reply] if reply is not None else []
        self._left_at = time.process_time()
        return ready

    def ask(self, questions: Mapping[str, Callable[[Worker], _T]]) -> dict[str, _T]:
        self._enter()
        answers, costs = {}, self._costs
        for worker, question in questions.items():
            self._spend(DRIVER, costs.caller + costs.caller_per_byte * _size(question))
            self._clocks[worker] = max(self._clocks[worker], self._clocks[DRIVER] + costs.latency)
            started = time.process_time()
            answers[worker] = question(self._hosts[worker])
            self._spend(worker, time.process_time() - started + costs.callee)
        self._clocks[DRIVER] = max(
            [self._clocks[DRIVER], *(self._clocks[w] + costs.latency for w in questions)]
        )
        self._left_at = time.process_time()
        return answers

    def forget(self) -> None:
        self._calls.clear()
        self._replies.clear()

    def regroup(self) -> None:
        self.forget()

    def watch(self) -> bool:
        return False

    def _enter(self) -> None:
        """Since the last call to the fleet it was the driver that ran."""
        left_at, self._left_at = self._left_at, time.process_time()
        self._spend(DRIVER, self._left_at - left_at)

    def _spend(self, who: str, seconds: float) -> None:
        self._clocks[who] += seconds
        self.busy_seconds[who] += seconds

    def _call(self, caller: str, worker: str, epoch: int, order: Order, size: int) -> None:
        self._spend(caller, self._costs.caller + self._costs.caller_per_byte * size)
        arrival = self._clocks[caller] + self._costs.latency
        # Odd numbers are the calls of workers.
        number = 2 * next(self._numbers) + (caller != DRIVER)
        heapq.heappush(self._calls, (arrival, number, worker, epoch, order, size))

    def _execute(self, arrival: float, number: int, worker: str, epoch: int, order: Order, size: int) -> None:
        costs, started = self._costs, time.process_time()
        outcome = self._hosts[worker].execute(epoch, order)
        self._clocks[worker] = max(self._clocks[worker], arrival)
        self._spend(worker, time.process_time() - started + costs.callee + costs.callee_per_byte * size)
        for receiver, packet in outcome.packets.items():
            self._call(worker, receiver, epoch, partial(Share.hear, packet=packet), len(packet))
        if outcome.unfinished:
            self._call(worker, worker, epoch, Share.go_on, 0)
        size = _size(outcome.reply)
        self._spend(worker, costs.caller_per_byte * size)
        back = self._clocks[worker] + costs.latency
        heapq.heappush(self._replies, (back, number, outcome.reply, bool(number % 2), size))


def _size(message: Any) -> int:
    return len(pickle.dumps(message, protocol=5))


def _process_time(worker: Worker) -> float:
    return time.process_time()
