"""A live source that is subscribed on its producer's node, where its broker or file may be all that is near.

The messages still pass through the driver's journal, and are acknowledged only once they are durable there.
"""

import logging
import os
import select
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Delivery, Outage, Position
from gridcep.connectors.live.schemes import open_source
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.model.errors import DataError, Error
from gridcep.runtime.cluster.live.hosts import Subscription
from gridcep.runtime.cluster.live.soundings import Sounding, machine_id, sound
from gridcep.runtime.cluster.placers import Placer, owners_of
from gridcep.runtime.cluster.ray_pool import RayPool, start_actor

_log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.2
_POLL_SECONDS = 0.01
# After this long without word, the source is not known to be caught up, so time does not move on.
_STALE_SECONDS = 3 * _WAIT_SECONDS
_RETRY_SECONDS = 1.0
_CLOSE_SECONDS = 3.0
_SOUNDING_SECONDS = 60.0


@dataclass(frozen=True)
class _Word:
    delivery: Delivery
    connected: bool
    log: list[tuple[int, str]]


class SourceActor:
    """The actor. It is apart from the node's worker, because it spends its time waiting."""

    def open(self, wanted: Subscription, position: Position, folder: str) -> _Word:
        with suppress(OSError):
            os.chdir(folder)
        self._records = BufferingHandler(capacity=1_000)
        logging.getLogger("gridcep").addHandler(self._records)
        logging.getLogger("gridcep").setLevel(logging.INFO)
        self._position, self._last = position, Delivery()
        self._source = open_source(wanted.address, wanted.source, wanted.spelling, wanted.client_id)
        self._source.open(position)
        return _Word(self._last, False, [])

    def next(self) -> _Word:
        """The driver asks only once what it got last is durable."""
        source = self._source
        self._position.update(self._last.progress)
        source.acknowledge()
        give_up_at = time.monotonic() + _WAIT_SECONDS
        while not (delivery := source.poll()).is_eventful and (left := give_up_at - time.monotonic()) > 0:
            if (descriptor := source.fileno()) is None:
                time.sleep(_POLL_SECONDS)
            elif not delivery.more:
                select.select([descriptor], [], [], left)
        self._last, log = delivery, [(each.levelno, each.getMessage()) for each in self._records.buffer]
        self._records.flush()
        return _Word(delivery, source.connected, log)

    def close(self) -> None:
        self._source.close()


class RemoteSource:
    """`home` gives the Ray node that it belongs on now. Moving there is like a restart after a crash."""

    def __init__(
        self, wanted: Subscription, home: Callable[[], str | None], wakeup: Wakeup, checked: bool
    ) -> None:
        self.connected = False
        self._wanted, self._home, self._wakeup, self._checked = wanted, home, wakeup, checked
        self._actor: Any = None
        self._node = ""
        self._answer: Future[_Word] | None = None
        self._caught_up: dict[str, bool] = {"": False}
        self._heard_at = self._retry_at = 0.0

    def open(self, position: Position) -> None:
        self._position = position
        if not self._checked or (home := self._home()) is None:
            return
        try:
            self._start(home).result()
        except RayTaskError as error:
            raise error.cause from None

    def fileno(self) -> int | None:
        return self._wakeup.fileno()

    def poll(self) -> Delivery:
        if (home := self._home()) is None:
            self.connected, self._node, self._answer, self._heard_at = False, "", None, 0.0
        elif self._node != home and time.monotonic() >= self._retry_at:
            self._start(home)
        if self._answer is None or not self._answer.done():
            fresh = time.monotonic() < self._heard_at + _STALE_SECONDS
            return Delivery(caught_up={name: fresh and done for name, done in self._caught_up.items()})
        answer, self._answer = self._answer, None
        try:
            word = answer.result()
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else "its node or process is lost"
            _log.warning("%s cannot be read: %s. Subscribing again.", self._wanted.address, cause)
            self.connected, self._node, self._heard_at = False, "", 0.0
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return Delivery(caught_up=dict.fromkeys(self._caught_up, False))
        return self._take(word)

    def acknowledge(self) -> None:
        if self._answer is None and self._node:
            self._expect(self._actor.next.remote())

    def close(self) -> None:
        if self._actor is not None:
            ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS)
            ray.kill(self._actor)

    def _take(self, word: _Word) -> Delivery:
        for level, message in word.log:
            _log.log(level, "%s", message)
        self.connected, self._heard_at = word.connected, time.monotonic()
        self._caught_up = dict(word.delivery.caught_up) or self._caught_up
        if not word.delivery.is_eventful:
            self.acknowledge()
        return word.delivery

    def _start(self, home: str) -> Future[_Word]:
        if self._actor is not None:
            ray.kill(self._actor)
        self.connected, self._node, self._heard_at = False, home, 0.0
        self._actor = start_actor(SourceActor, self._node)
        return self._expect(self._actor.open.remote(self._wanted, self._position, str(Path.cwd())))

    def _expect(self, call: Any) -> Future[_Word]:
        answer: Future[_Word] = call.future()
        answer.add_done_callback(lambda _: self._wakeup.ring())
        self._answer = answer
        return answer


class RayReach:
    """The hosts are Ray nodes."""

    def __init__(self, pool: RayPool, placer: Placer) -> None:
        self._pool, self._placer = pool, placer

    def hosts(self) -> Mapping[str, str]:
        pool = self._pool
        return {node: pool.ray_node(worker) for node, worker in owners_of(pool.workers).items()}

    def nearest(self, stream: str) -> str:
        return self._pool.ray_node(self._placer.entry(stream, self._pool.workers))

    def machines(self, hosts: Sequence[str]) -> dict[str, str]:
        found = zip(hosts, _call_on(hosts, machine_id), strict=True)
        return {host: machine for host, machine in found if isinstance(machine, str)}

    def sound(
        self, hosts: Sequence[str], address: Address, token: str, leave: bool
    ) -> list[Sounding | Error | None]:
        return _call_on(hosts, sound, address, token, leave, str(Path.cwd()))

    def own_host(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def spawn(self, kind: type, host: str, *arguments: object, threads: int = 1) -> "RayActor":
        return RayActor(start_actor(kind, host, *arguments, max_concurrency=threads))

    def worker(self, name: str) -> "RayActor":
        return RayActor(self._pool.actor(name))


@dataclass(frozen=True)
class RayActor:
    handle: Any

    def call(self, method: str, *arguments: object) -> Future[Any]:
        outcome: Future[Any] = Future()

        def pass_on(call: Future[Any]) -> None:
            if (error := call.exception()) is None:
                outcome.set_result(call.result())
            elif isinstance(error, RayTaskError):
                outcome.set_exception(error.cause)
            else:
                outcome.set_exception(Outage("A process of the deployment is lost."))

        getattr(self.handle, method).remote(*arguments).future().add_done_callback(pass_on)
        return outcome

    def kill(self) -> None:
        ray.kill(self.handle)


def _call_on(hosts: Sequence[str], function: Callable[..., object], *arguments: object) -> list[Any]:
    """What it returns or raises on each."""
    task: Any = ray.remote(function)
    pins = [NodeAffinitySchedulingStrategy(host, soft=False) for host in hosts]
    # A scout may outlast the connection, and a call without one would start a cluster.
    if not ray.is_initialized():
        return [Outage("The deployment has ended.")] * len(hosts)
    pinned = (task.options(num_cpus=0, max_retries=0, scheduling_strategy=pin) for pin in pins)
    calls = [each.remote(*arguments).future() for each in pinned]
    outcomes: list[object] = []
    answered = wait(calls, _SOUNDING_SECONDS).done
    for call in calls:
        error = call.exception() if call in answered else RayError()
        if isinstance(error, RayTaskError):
            outcomes.append(error.cause if isinstance(error.cause, Error) else DataError(f"{error.cause}."))
        else:
            outcomes.append(call.result() if error is None else Outage("The node is lost."))
    return outcomes
