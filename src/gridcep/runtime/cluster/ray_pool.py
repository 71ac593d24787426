"""Workers as Ray actors: one for each node, synchronous, and with retries off.

A worker sends its packets straight to its peers, and returns the futures of those calls with its reply.
The driver follows that tree of futures, so it knows without polling when all is at rest, or one has died.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.channels import FORMAT_VERSION
from gridcep.runtime.cluster.heartbeats import HeartbeatMonitor, ready_now
from gridcep.runtime.cluster.seats import RayNode, Seat
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import Order, Reply, Worker, WorkerLost

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
# A future, and the worker that is to fulfil it.
_Call: TypeAlias = tuple[Any, str]

_WAIT_SECONDS = 0.25
_SURVEY_SECONDS = 1.0
_START_SECONDS = 120.0
# Each try starts a process on the node, whose gridcep may have been replaced meanwhile.
_RETRY_SECONDS = 15.0
_GONE = "its process or its node is gone"


def software() -> str:
    """What must be the same on all nodes. Ray itself compares its own version and Python's."""
    try:
        release = version("gridcep")
    except PackageNotFoundError:
        release = "from source"
    return f"gridcep {release} (channel format {FORMAT_VERSION})"


class Host:
    """The actor."""

    def __init__(self, name: str) -> None:
        self._worker = Worker(name)
        # Arrow's first array imports pandas where it is installed. No event should have to wait for that.
        pa.array([0])
        self._peers: Mapping[str, Any] = {}

    def software(self) -> str:
        return software()

    def meet(self, peers: Mapping[str, Any]) -> None:
        self._peers = peers

    def ask(self, question: Callable[[Worker], _T]) -> _T:
        return question(self._worker)

    def hear(self, epoch: int, packet: bytes) -> tuple[Reply | None, list[_Call]]:
        return self.execute(epoch, partial(Share.hear, packet=packet))

    def go_on(self, epoch: int) -> tuple[Reply | None, list[_Call]]:
        return self.execute(epoch, Share.go_on)

    def execute(self, epoch: int, order: Order) -> tuple[Reply | None, list[_Call]]:
        outcome, peers, name = self._worker.execute(epoch, order), self._peers, self._worker.name
        calls = [(peers[to].hear.remote(epoch, packet), to) for to, packet in outcome.packets.items()]
        if outcome.unfinished:
            calls.append((peers[name].go_on.remote(epoch), name))
        return outcome.reply, calls


@dataclass(frozen=True)
class _Member:
    seat: Seat
    actor: Any


def alive_nodes() -> list[RayNode]:
    # First, since the head may answer only after the connection has ended, when this would start a cluster.
    own = ray.get_runtime_context().get_node_id()
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    except (RayError, ConnectionError):
        raise DataError("Ray's head is lost. Deploy again, with the same --state, once it is back.") from None
    found = (RayNode(n["NodeID"], n["Labels"], n["Resources"].get("CPU", 0)) for n in nodes)
    return sorted(found, key=lambda node: (node.id != own, node.id))


def start_actor(kind: type, ray_node: str, *arguments: object) -> Any:
    """It reserves no processor: a reservation that cannot be met would wait for ever, without a word."""
    pinned = NodeAffinitySchedulingStrategy(ray_node, soft=False)
    options = {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "scheduling_strategy": pinned}
    actor_class: Any = ray.remote(kind)
    return actor_class.options(**options).remote(*arguments)


class RayPool:
    """`seats` says, of the Ray nodes that are alive, where which worker belongs."""

    def __init__(self, seats: Callable[[Sequence[RayNode]], list[Seat]]) -> None:
        self._seats = seats
        self._members: dict[str, _Member] = {}
        # By the future of their first answer.
        self._joining: dict[Any, _Member] = {}
        self._calls: dict[Any, str] = {}
        self._recruited_at = 0.0
        # When each was last turned away.
        self._refused: dict[Seat, float] = {}
        self._heartbeats = HeartbeatMonitor(alive_nodes)
        try:
            self._recruit()
            self._await_all()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> Mapping[str, tuple[str, ...]]:
        return {name: member.seat.nodes for name, member in sorted(self._members.items())}

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def silent(self) -> Sequence[str]:
        return self._heartbeats.silent

    def ray_node(self, worker: str) -> str:
        return self._members[worker].seat.ray_node

    def tell(self, worker: str, epoch: int, order: Order) -> None:
        self._calls[self._actor(worker).execute.remote(epoch, order)] = worker

    def replies(self, seconds: float) -> list[Reply]:
        ready = self._wait(list(self._calls), seconds)
        replies = []
        for future in ready:
            reply, calls = self._outcome(future, self._calls.pop(future))
            self._calls.update(calls)
            if reply is not None:
                replies.append(reply)
        return replies

    def ask(self, questions: Mapping[str, Callable[[Worker], _T]]) -> dict[str, _T]:
        futures = {self._actor(worker).ask.remote(question): worker for worker, question in questions.items()}
        answers = {}
        while futures:
            for future in self._wait(list(futures)):
                worker = futures.pop(future)
                answers[worker] = self._outcome(future, worker)
        return {worker: answers[worker] for worker in questions}

    def forget(self) -> None:
        self._calls.clear()

    def regroup(self) -> None:
        self._calls.clear()
        pings = {member.actor.software.remote(): name for name, member in self._members.items()}
        while pings:
            try:
                for future in self._wait(list(pings)):
                    self._outcome(future, pings.pop(future))
            except WorkerLost:
                pings = {ping: name for ping, name in pings.items() if name in self._members}
        give_up_at = time.monotonic() + _START_SECONDS
        self._admit()
        while not self._members:
            if time.monotonic() > give_up_at:
                raise DataError("Every node of the deployment is lost, and none has come back.")
            self._recruit()
            time.sleep(_WAIT_SECONDS)
            self._admit()
        self._introduce()

    def watch(self) -> bool:
        self._heed_heartbeats()
        if time.monotonic() < self._recruited_at + _SURVEY_SECONDS:
            return False
        # Only a live run gets here. Over files, one call may rightly take minutes.
        self._heartbeats.actors = {name: member.actor for name, member in self._members.items()}
        self._recruit()
        if joined := self._admit():
            self._introduce()
        return joined

    def close(self) -> None:
        self._heartbeats.close()
        for member in [*self._members.values(), *self._joining.values()]:
            ray.kill(member.actor)
        self._members, self._joining = {}, {}

    def _actor(self, worker: str) -> Any:
        if worker not in self._members:
            raise WorkerLost(f"{worker} is lost.")
        return self._members[worker].actor

    def _wait(self, futures: list[Any], seconds: float = _WAIT_SECONDS) -> list[Any]:
        """A call to a node that is cut off never fails by itself, so Ray's own verdict is heeded too."""
        ready, rest = ray.wait(futures, timeout=seconds)
        if not ready:
            self._heed_heartbeats()
        return [*ready, *ready_now(rest)]

    def _outcome(self, future: Any, worker: str) -> Any:
        try:
            return ray.get(future)
        except RayTaskError as error:
            if not isinstance(error.cause, RayError):
                raise error.cause from None
        except RayError:
            pass
        # The future may have been lost with the worker that made the call.
        if worker in self._members and self._is_dead(worker):
            self._dismiss(worker, _GONE)
        raise WorkerLost(f"A call to {worker} has failed.")

    def _is_dead(self, worker: str) -> bool:
        ping = self._members[worker].actor.software.remote()
        while not self._wait([ping]):
            pass
        try:
            ray.get(ping)
        except RayError:
            return True
        return False

    def _heed_heartbeats(self) -> None:
        alive, members = {node.id for node in self._heartbeats.nodes}, self._members.items()
        lost = {name: _GONE for name, member in members if member.actor in self._heartbeats.failed}
        lost |= {name: "Ray takes its node for dead" for name, m in members if m.seat.ray_node not in alive}
        for name, cause in lost.items():
            self._dismiss(name, cause)
        if lost:
            raise WorkerLost(f"{min(lost)} is lost.")

    def _dismiss(self, worker: str, cause: str) -> None:
        _log.error("%s is lost: %s. Going back to the last checkpoint.", worker, cause)
        self._heartbeats.actors = {
            name: actor for name, actor in self._heartbeats.actors.items() if name != worker
        }
        ray.kill(self._members.pop(worker).actor)

    def _recruit(self) -> None:
        now = self._recruited_at = time.monotonic()
        passed_over = [member.seat for member in self._joining.values()]
        passed_over += [
            seat for seat, refused_at in self._refused.items() if now < refused_at + _RETRY_SECONDS
        ]
        for seat in self._seats(self._heartbeats.nodes):
            if seat.name not in self._members and seat not in passed_over:
                actor = start_actor(Host, seat.ray_node, seat.name)
                self._joining[actor.software.remote()] = _Member(seat, actor)

    def _admit(self, *, strictly: bool = False) -> bool:
        """Takes in the workers that have started. One that has failed to is tried again later."""
        before = len(self._members)
        for future in ready_now(list(self._joining)):
            member = self._joining.pop(future)
            if (fault := _fault(future)) is None and member.seat.name not in self._members:
                self._members[member.seat.name] = member
                continue
            ray.kill(member.actor)
            if fault is not None:
                self._turn_away(member.seat, fault, strictly=strictly)
        return len(self._members) > before

    def _turn_away(self, seat: Seat, fault: str, *, strictly: bool) -> None:
        """Ray lists a dead node as alive for a while, so this failure may be the first sign of it."""
        if strictly:
            time.sleep(_SURVEY_SECONDS)
        message = f"The Ray node of {seat.name} cannot take part: {fault}"
        if seat.ray_node not in {node.id for node in alive_nodes()}:
            if strictly:
                _log.warning("The Ray node of %s has just died. Going on without it.", seat.name)
        elif strictly:
            raise ProgramError(message)
        else:
            if seat not in self._refused:
                _log.error("%s", message)
            self._refused[seat] = time.monotonic()

    def _await_all(self) -> None:
        give_up_at = time.monotonic() + _START_SECONDS
        while self._joining:
            if time.monotonic() > give_up_at:
                late = ", ".join(member.seat.name for member in self._joining.values())
                raise DataError(f"Ray has started no worker for {late} in {_START_SECONDS:.0f} s.")
            ray.wait(list(self._joining), timeout=_WAIT_SECONDS)
            self._admit(strictly=True)
        if not self._members:
            raise DataError("No Ray node is left to run on.")
        self._introduce()

    def _introduce(self) -> None:
        """No one waits for this: each actor serves the driver's calls in turn."""
        peers = {name: member.actor for name, member in self._members.items()}
        for actor in peers.values():
            actor.meet.remote(peers)


def _fault(greeting: Any) -> str | None:
    try:
        theirs = ray.get(greeting)
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        return f"its worker did not start. Is {software()} installed there? Ray says: {cause}"
    return None if theirs == software() else f"it has {theirs}, and this machine {software()}."
