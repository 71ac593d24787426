"""Keeps a poll open to each worker, and asks Ray's head whether it is there, on threads of its own.

A question to a head that is away blocks until Ray ends the process, and the driver's loop may itself be
waiting for a worker that hangs. Either would otherwise go unreported.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError

from gridcep.model.errors import DataError
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.outbox import HEARTBEAT_SECONDS, Reply
from gridcep.runtime.cluster.slots import RayNode
from gridcep.runtime.cluster.worker import Call

_log = logging.getLogger(__name__)

_HEAD = "Ray's head"
LATE_SECONDS = 1.0
_SILENT_SECONDS = 5.0
_ROUND_SECONDS = 0.1
_CLOSE_SECONDS = 2.0


class Calls:
    """Nobody waits for these, but one that fails would be missed for ever. One thread asks for failures."""

    def __init__(self) -> None:
        self._made: deque[tuple[Any, tuple[str, int]]] = deque()
        self._open: dict[Any, tuple[str, int]] = {}
        self._checked_at = 0.0

    def make(self, worker: str, actor: Any, call: Call) -> None:
        self._made.append((actor.execute.remote(call), (worker, call.epoch)))

    def failures(self) -> list[Reply]:
        if (now := time.monotonic()) < self._checked_at + HEARTBEAT_SECONDS:
            return []
        self._checked_at = now
        self._open.update(self._made.popleft() for _ in range(len(self._made)))
        ended = {future: self._open.pop(future) for future in ready_now(list(self._open))}
        if not ended or not _fails(list(ended)):
            return []
        failed = {ended[future] for future in ended if _fails([future])}
        return [Reply(to, epoch, [WorkerLost(f"A call to {to} has failed.")]) for to, epoch in failed]


class HeartbeatMonitor:
    """Its attributes are only ever replaced, so any thread may use them."""

    def __init__(self, survey: Callable[[], list[RayNode]], on_reply: Callable[[], None]) -> None:
        # Those that were alive when the head last answered.
        self.nodes: Sequence[RayNode] = survey()
        # To be set: by name, the actors to poll, and whether one that stays within a call counts as quiet.
        self.actors: Mapping[str, Any] = {}
        self.minds_long_calls = False
        self.calls = Calls()
        # Those actors whose poll has failed. Its replies may be lost, so they cannot go on.
        self.failed: Sequence[Any] = ()
        # For each worker, the seconds since its last sign of life.
        self.quiet: Mapping[str, float] = {}
        # The names of the workers, or of the head, that have long owed one.
        self.silent: Sequence[str] = ()
        self._survey, self._on_reply = survey, on_reply
        self._replies: SimpleQueue[list[Reply]] = SimpleQueue()
        # It stands still while this process does, so that a driver which was itself held up accuses nobody.
        self._clock = self._head_heard_at = 0.0
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._ask_head, self._poll_all)
        ]
        for thread in self._threads:
            thread.start()

    def replies(self, seconds: float) -> list[Reply]:
        try:
            first = self._replies.get(timeout=seconds)
        except Empty:
            return []
        return first + [reply for _ in range(self._replies.qsize()) for reply in self._replies.get()]

    def close(self) -> None:
        """Before the connection ends: a call to Ray after that would start a cluster."""
        self._closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _ask_head(self) -> None:
        while not self._closed.wait(2 * HEARTBEAT_SECONDS):
            with suppress(DataError):
                self.nodes, self._head_heard_at = self._survey(), self._clock

    def _poll_all(self) -> None:
        polls: dict[Any, Any] = {}
        heard_at: dict[Any, float] = {}
        polled, surveyed_at = self.actors, time.monotonic()
        while not self._closed.wait(0 if polls else _ROUND_SECONDS / 10):
            if (actors := self.actors) is not polled:
                polls |= {actor.poll.remote(): actor for actor in actors.values() if actor not in heard_at}
                polled, heard_at = actors, {a: heard_at.get(a, self._clock) for a in actors.values()}
            for poll in ray.wait(list(polls), timeout=_ROUND_SECONDS)[0] if polls else ():
                if (actor := polls.pop(poll)) in heard_at and (busy := self._take(poll, actor)) is not None:
                    polls[actor.poll.remote()] = actor
                    heard_at[actor] = self._clock - busy * self.minds_long_calls
            if (passed := time.monotonic() - surveyed_at) >= _ROUND_SECONDS:
                surveyed_at += passed
                self._clock += min(passed, 2 * _ROUND_SECONDS)
                self._hand_on(self.calls.failures())
                self._note_quiet({name: heard_at[a] for name, a in actors.items() if a not in self.failed})

    def _take(self, poll: Any, actor: Any) -> float | None:
        try:
            replies, busy_seconds = ray.get(poll)
        except RayError:
            self.failed = [*(each for each in self.failed if each in self.actors.values()), actor]
            self._replies.put([])
            self._on_reply()
            return None
        self._hand_on(replies)
        return float(busy_seconds)

    def _hand_on(self, replies: list[Reply]) -> None:
        if replies:
            self._replies.put(replies)
            self._on_reply()

    def _note_quiet(self, heard_at: Mapping[str, float]) -> None:
        self.quiet = {name: self._clock - at for name, at in heard_at.items()}
        quiet = {**self.quiet, _HEAD: self._clock - self._head_heard_at}
        self._report([name for name, seconds in quiet.items() if seconds >= _SILENT_SECONDS], set(quiet))

    def _report(self, silent: list[str], alive: set[str]) -> None:
        for name in silent:
            if name not in self.silent:
                outlook = (
                    "If it is lost, Ray will end this process. Then deploy again, with the same --state"
                    if name == _HEAD
                    else "It is very busy, hung or cut off"
                )
                _log.warning("%s has not answered for %g s. %s.", name, _SILENT_SECONDS, outlook)
        for name in self.silent:
            if name not in silent and name in alive:
                _log.warning("%s answers again.", name)
        self.silent = silent


def ready_now(futures: list[Any]) -> list[Any]:
    return ray.wait(futures, num_returns=len(futures), timeout=0)[0] if futures else []


def _fails(futures: list[Any]) -> bool:
    try:
        ray.get(futures)
    except RayError:
        return True
    return False
