"""Keeps asking Ray's head and the workers whether they are there, on threads of its own.

A question to a head that is away blocks until Ray ends the process, and the driver's loop may itself be
waiting for a worker that hangs. Either would otherwise go unreported.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from gridcep.model.errors import DataError
from gridcep.runtime.cluster.seats import RayNode

_log = logging.getLogger(__name__)

_HEAD = "Ray's head"
_ROUND_SECONDS = 0.5
# Counted in rounds, so that a driver which was itself held up accuses nobody.
_SILENT_ROUNDS = 10
_CLOSE_SECONDS = 2.0


class HeartbeatMonitor:
    """Its attributes are only ever replaced, so any thread may use them."""

    def __init__(self, survey: Callable[[], list[RayNode]]) -> None:
        # Those that were alive when the head last answered.
        self.nodes: Sequence[RayNode] = survey()
        # To be set: by name, the actors to ask.
        self.actors: Mapping[str, Any] = {}
        # Those actors whose answer was an error.
        self.failed: Sequence[Any] = ()
        # The names of the workers, or of the head, that have long owed an answer.
        self.silent: Sequence[str] = ()
        self._survey = survey
        self._closed, self._head_answered = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._ask_head, self._ask_all)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Before the connection ends: a call to Ray after that would start a cluster."""
        self._closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _ask_head(self) -> None:
        while not self._closed.wait(_ROUND_SECONDS):
            with suppress(DataError):
                self.nodes = self._survey()
                self._head_answered.set()

    def _ask_all(self) -> None:
        pings: dict[Any, Any] = {}
        # By name, the rounds since the last answer.
        owed: dict[str, int] = {}
        while not self._closed.wait(_ROUND_SECONDS):
            actors = self.actors
            pings = {actor: pings.get(actor) or actor.software.remote() for actor in actors.values()}
            ready = set(ready_now(list(pings.values())))
            answers = {actor: pings.pop(actor) for actor in list(pings) if pings[actor] in ready}
            self.failed = [
                actor for actor in actors.values() if actor in self.failed or _is_error(answers.get(actor))
            ]
            awaited = [name for name, actor in actors.items() if actor not in answers]
            if not self._head_answered.is_set():
                awaited.append(_HEAD)
            self._head_answered.clear()
            owed = {name: owed.get(name, 0) + 1 for name in awaited}
            lost = [name for name, actor in actors.items() if actor in self.failed]
            self._report(
                [name for name, n in owed.items() if n >= _SILENT_ROUNDS], {_HEAD, *actors} - {*lost}
            )

    def _report(self, silent: list[str], alive: set[str]) -> None:
        for name in silent:
            if name not in self.silent:
                outlook = (
                    "If it is lost, Ray will end this process. Then deploy again, with the same --state"
                    if name == _HEAD
                    else "It is very busy, hung or cut off"
                )
                seconds = _SILENT_ROUNDS * _ROUND_SECONDS
                _log.warning("%s has not answered for %g s. %s.", name, seconds, outlook)
        for name in self.silent:
            if name not in silent and name in alive:
                _log.warning("%s answers again.", name)
        self.silent = silent


def ready_now(futures: list[Any]) -> list[Any]:
    return ray.wait(futures, num_returns=len(futures), timeout=0)[0] if futures else []


def _is_error(answer: Any) -> bool:
    try:
        if answer is not None:
            ray.get(answer)
    except RayError:
        return True
    return False
