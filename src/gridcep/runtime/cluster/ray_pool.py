"""Workers as Ray actors: one for each node, synchronous, and with retries off.

A worker sends its packets straight to its peers. The driver keeps one long poll open to each, which brings
its replies and is its heartbeat.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gridcep.model.errors import DataError, Error, ProgramError
from gridcep.runtime.channels import FORMAT_VERSION
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.heartbeats import (
    LATE_SECONDS,
    Calls,
    HeartbeatMonitor,
    ready_now,
)
from gridcep.runtime.cluster.outbox import HEARTBEAT_SECONDS, Outbox, Reply
from gridcep.runtime.cluster.slots import RayNode, Slot
from gridcep.runtime.cluster.worker import Call, Executor

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_WAIT_SECONDS = 0.25
_SURVEY_SECONDS = 1.0
_START_SECONDS = 120.0
# Each try starts a process on the node, whose gridcep may have been replaced meanwhile.
_RETRY_SECONDS = 15.0
# How long the poll's thread may have to wait for the worker's, each time that it needs the interpreter.
_SWITCH_SECONDS = 0.001
# It doubles with each worker that is replaced, in case the work itself takes that long.
_HUNG_SECONDS = 20.0
_GONE = "its process or its node is gone"


def software() -> str:
    """What must be the same on all nodes. Ray itself compares its own version and Python's."""
    try:
        release = version("gridcep")
    except PackageNotFoundError:
        release = "from source"
    return f"gridcep {release} (channel format {FORMAT_VERSION})"


class Host:
    """The actor. `poll` has a thread of its own, so it answers while the worker is at work."""

    def __init__(self, name: str) -> None:
        self._worker = Executor(name)
        # Arrow's first array imports pandas where it is installed. No event should have to wait for that.
        pa.array([0])
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._peers: Mapping[str, Any] = {}
        self._calls = Calls()
        self._outbox = Outbox()
        self._has_news = threading.Condition()
        self._working_since: float | None = None

    def software(self) -> str:
        return software()

    def meet(self, peers: Mapping[str, Any]) -> None:
        self._peers = peers

    def ask(self, question: Callable[[Executor], _T]) -> _T:
        return question(self._worker)

    def execute(self, call: Call) -> None:
        self._working_since = time.monotonic()
        try:
            reply, calls = self._worker.execute(call)
        except Exception as error:
            if not isinstance(error, Error):
                error.add_note(f"On {self._worker.name}: {traceback.format_exc()}")
            reply, calls = Reply(self._worker.name, call.epoch, [error]), ()
        self._working_since = None
        for to, onward in calls:
            self._calls.make(to, self._peers[to], onward)
        if reply is not None:
            with self._has_news:
                before = self._outbox.due_at
                self._outbox.put(reply)
                if self._outbox.due_at != before:
                    self._has_news.notify()

    @ray.method(concurrency_group="poll")
    def poll(self) -> tuple[list[Reply], float]:
        """Also says for how many seconds the worker has been within one call."""
        until = time.monotonic() + HEARTBEAT_SECONDS
        with self._has_news:
            while True:
                now, due_at = time.monotonic(), self._outbox.due_at
                if (left := (until if due_at is None else min(until, due_at)) - now) <= 0:
                    break
                self._has_news.wait(left)
            reply = self._outbox.take(now)
        replies = [*filter(None, [reply]), *self._calls.failures()]
        return replies, now - (self._working_since or now)


@dataclass(frozen=True)
class _Member:
    slot: Slot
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


def start_actor(kind: type, ray_node: str, *arguments: object, **options: object) -> Any:
    """It reserves no processor: a reservation that cannot be met would wait for ever, without a word."""
    pinned = NodeAffinitySchedulingStrategy(ray_node, soft=False)
    options |= {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "scheduling_strategy": pinned}
    remote: Any = ray.remote
    return remote(**options)(kind).remote(*arguments)


class RayPool:
    """`slots` says, of the Ray nodes that are alive, where which worker belongs."""

    def __init__(self, slots: Callable[[Sequence[RayNode]], list[Slot]]) -> None:
        self._slots = slots
        self._members: dict[str, _Member] = {}
        # By the future of their first answer.
        self._joining: dict[Any, _Member] = {}
        self._hung_seconds = _HUNG_SECONDS
        self.on_reply: Callable[[], None] = lambda: None
        self._recruited_at = 0.0
        # When each was last turned away.
        self._refused: dict[Slot, float] = {}
        self._heartbeats = HeartbeatMonitor(alive_nodes, lambda: self.on_reply())
        try:
            self._recruit()
            self._await_all()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> Mapping[str, tuple[str, ...]]:
        return {name: member.slot.nodes for name, member in sorted(self._members.items())}

    @property
    def late(self) -> Collection[str]:
        return [name for name, seconds in self._heartbeats.quiet.items() if seconds >= LATE_SECONDS]

    @property
    def silent(self) -> Sequence[str]:
        return self._heartbeats.silent

    def ray_node(self, worker: str) -> str:
        return self._members[worker].slot.ray_node

    def actor(self, worker: str) -> Any:
        if worker not in self._members:
            raise WorkerLost(f"{worker} is lost.")
        return self._members[worker].actor

    def tell(self, worker: str, call: Call) -> None:
        self._heartbeats.calls.make(worker, self.actor(worker), call)

    def replies(self, seconds: float) -> list[Reply]:
        self._heed_heartbeats()
        return self._heartbeats.replies(seconds)

    def ask(
        self, questions: Mapping[str, Callable[[Executor], _T]], *, patient: bool = True
    ) -> dict[str, _T]:
        asked = questions.keys() - (() if patient else self.late)
        futures = {self.actor(worker).ask.remote(questions[worker]): worker for worker in asked}
        answers = {}
        while set(futures.values()).difference(() if patient else self.late):
            for future in self._wait(list(futures)):
                worker = futures.pop(future)
                answers[worker] = self._outcome(future, worker)
        return {worker: answers[worker] for worker in questions if worker in answers}

    def regroup(self) -> None:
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
        self._heartbeats.minds_long_calls = True
        self._recruit()
        if joined := self._admit():
            self._introduce()
        return joined

    def close(self) -> None:
        self._heartbeats.close()
        for member in [*self._members.values(), *self._joining.values()]:
            ray.kill(member.actor)
        self._members, self._joining = {}, {}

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
        lost |= {name: "Ray takes its node for dead" for name, m in members if m.slot.ray_node not in alive}
        lost |= dict.fromkeys(self._hung() - lost.keys(), "it hangs on a healthy node, and is replaced")
        for name, cause in lost.items():
            self._dismiss(name, cause)
        if lost:
            raise WorkerLost(f"{min(lost)} is lost.")

    def _hung(self) -> set[str]:
        """A node is healthy if another worker can be started on it. One that is not is left to Ray."""
        quiet, spares = (
            self._heartbeats.quiet,
            {m.slot.name: greeting for greeting, m in self._joining.items()},
        )
        suspects = {name for name in self._members if quiet.get(name, 0) >= self._hung_seconds}
        for name in suspects - spares.keys():
            self._start(self._members[name].slot)
        hung = {
            name
            for name in suspects & spares.keys()
            if ready_now([spares[name]]) and not _fault(spares[name])
        }
        self._hung_seconds *= 2 if hung else 1
        return hung

    def _dismiss(self, worker: str, cause: str) -> None:
        _log.error("%s is lost: %s. Going back to the last checkpoint.", worker, cause)
        self._heartbeats.actors = {
            name: actor for name, actor in self._heartbeats.actors.items() if name != worker
        }
        ray.kill(self._members.pop(worker).actor)

    def _recruit(self) -> None:
        now = self._recruited_at = time.monotonic()
        passed_over = [member.slot for member in self._joining.values()]
        passed_over += [
            slot for slot, refused_at in self._refused.items() if now < refused_at + _RETRY_SECONDS
        ]
        for slot in self._slots(self._heartbeats.nodes):
            if slot.name not in self._members and slot not in passed_over:
                self._start(slot)

    def _start(self, slot: Slot) -> None:
        actor = start_actor(Host, slot.ray_node, slot.name, concurrency_groups={"poll": 1})
        self._joining[actor.software.remote()] = _Member(slot, actor)

    def _admit(self, *, strictly: bool = False) -> bool:
        """Takes in the workers that have started. One that has failed to is tried again later."""
        before = len(self._members)
        for future in ready_now(list(self._joining)):
            if self._joining[future].slot.name in self._members.keys() & self.silent:
                # It is there to replace one that hangs.
                continue
            member = self._joining.pop(future)
            if (fault := _fault(future)) is None and member.slot.name not in self._members:
                self._members[member.slot.name] = member
                continue
            ray.kill(member.actor)
            if fault is not None:
                self._turn_away(member.slot, fault, strictly=strictly)
        return len(self._members) > before

    def _turn_away(self, slot: Slot, fault: str, *, strictly: bool) -> None:
        """Ray lists a dead node as alive for a while, so this failure may be the first sign of it."""
        if strictly:
            time.sleep(_SURVEY_SECONDS)
        message = f"The Ray node of {slot.name} cannot take part: {fault}"
        if slot.ray_node not in {node.id for node in alive_nodes()}:
            if strictly:
                _log.warning("The Ray node of %s has just died. Going on without it.", slot.name)
        elif strictly:
            raise ProgramError(message)
        else:
            if slot not in self._refused:
                _log.error("%s", message)
            self._refused[slot] = time.monotonic()

    def _await_all(self) -> None:
        give_up_at = time.monotonic() + _START_SECONDS
        while self._joining:
            if time.monotonic() > give_up_at:
                late = ", ".join(member.slot.name for member in self._joining.values())
                raise DataError(f"Ray has started no worker for {late} in {_START_SECONDS:.0f} s.")
            ray.wait(list(self._joining), timeout=_WAIT_SECONDS)
            self._admit(strictly=True)
        if not self._members:
            raise DataError("No Ray node is left to run on.")
        self._introduce()

    def _introduce(self) -> None:
        """No one waits for this: each actor serves the driver's calls in turn."""
        peers = {name: member.actor for name, member in self._members.items()}
        self._heartbeats.actors = peers
        for actor in peers.values():
            actor.meet.remote(peers)


def _fault(greeting: Any) -> str | None:
    try:
        theirs = ray.get(greeting)
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        return f"its worker did not start. Is {software()} installed there? Ray says: {cause}"
    return None if theirs == software() else f"it has {theirs}, and this machine {software()}."
