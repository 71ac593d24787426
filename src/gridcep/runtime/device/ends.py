"""What the engine of any share has, wherever its units run: consumers, and the ends of its channels."""

import hashlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import UNHEARD
from gridcep.node.ends import Consumer, Deliver
from gridcep.node.incidents import Incidents
from gridcep.node.messages import End, Loss, Message
from gridcep.node.terms import terms_by_stage
from gridcep.node.watch import Watch
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.channels import Data, Receiver, Sender
from gridcep.runtime.deduplicator import identifying
from gridcep.runtime.device.news import news_filters
from gridcep.runtime.device.outbound import Outbound
from gridcep.runtime.device.read_times import ReadTimes
from gridcep.runtime.device.share import Flow, Share
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.contract import Engine
from gridcep.runtime.live.reader import Waiting
from gridcep.state.log import Log
from gridcep.state.manifest import Manifest

UNCHANGEABLE = (
    "A node of a placement cannot change its rules or tables. "
    "Place the application again, and start every node with a new --state."
)

# It says nothing, but shows another node that a unit which had stopped goes on.
SIGN_OF_LIFE = UNHEARD


class Ends(Engine):
    """A subclass joins them to its units."""

    def __init__(self, share: Share, folder: Path, deliver: Deliver, clock: Callable[[], int]) -> None:
        self.share = share
        self.watch = Watch()
        # What the nodes further on have said that they wait for, by channel.
        self.waits: dict[str, Waiting] = {}
        self.receivers: dict[str, Receiver] = {}
        # The incoming channels whose senders have stopped, each with the cause.
        self.stopped: dict[str, str] = {}
        self._read_times = ReadTimes(share, clock)
        self.outbounds = _outbounds(share, folder)
        filters = news_filters(share)
        for name, outbound in self.outbounds.items():
            outbound.stamp, outbound.news = partial(self._read_times.stamped, name), filters.get(name)
        self._consumers = {
            flow.name: Consumer(share.plan.query(flow.query), partial(self._receive, flow.name))
            for flow in share.consumed
        }
        self._deliver, self._clock = deliver, clock
        self._heard: deque[Data] = deque()

    @abstractmethod
    def time_on(self, flow: Flow) -> int:
        """The watermark of an incoming channel to a unit."""

    @abstractmethod
    def _own_waiting(self) -> Mapping[str, Waiting]:
        """For each unit that is here, what it waits for itself."""

    @abstractmethod
    def _own_incidents(self) -> Incidents: ...

    @abstractmethod
    def _revive(self, cause: str | None) -> None:
        """The units that have stopped for this cause, or all and their keys too."""

    @abstractmethod
    def _hand_on(self, flow: Flow, message: Message) -> None:
        """As if it had come by this channel to a unit."""

    def incidents(self) -> Incidents:
        found = self._own_incidents()
        found.failures |= {flow.stage.id: cause for flow, cause in self.stopped_queries()}
        return found

    def stopped_queries(self) -> list[tuple[Flow, str]]:
        """Those that are consumed here and have stopped on another node."""
        consumed = self.share.consumed if self.stopped else ()
        return [(flow, self.stopped[flow.name]) for flow in consumed if flow.name in self.stopped]

    def revive(self, cause: str | None = None) -> None:
        """A unit whose sender on another node is still stopped stops again."""
        self._revive(cause)
        for flow in self.share.incoming:
            if flow.receiver is not None and flow.name in self.stopped:
                self._hand_on(flow, End(self.stopped[flow.name]))

    def hear(self, frame: Data) -> None:
        """Like `push`, it only queues."""
        self._heard.append(frame)

    def deadline(self) -> int | None:
        waits = (*self._own_waiting().values(), *self.waits.values())
        return min((each.deadline for each in waits if each.deadline < FOREVER), default=None)

    def wakeup(self) -> int | None:
        waits = (*self._own_waiting().values(), *self.waits.values())
        return min((each.wakeup for each in waits if each.wakeup < FOREVER), default=None)

    def unit_waiting(self, after: int = BEGINNING - 1) -> dict[str, Waiting]:
        """For each unit, what it and all that follow it wait for. Only deadlines `after` a time count."""
        found = {name: own.after(after) for name, own in self._own_waiting().items()}
        for flow in reversed(self.share.onward):
            further = found.get(flow.receiver or "") or self.waits.get(flow.name, Waiting()).after(after)
            found[flow.sender] = found[flow.sender].joined(further)
        return found

    def stream_waiting(self) -> dict[str, Waiting]:
        """By name in lower case, for the streams that are read here."""
        units = self.unit_waiting()
        found = dict.fromkeys(self.share.entrances, Waiting())
        for name, entrance in self.share.entrances.items():
            for unit in entrance.units:
                found[name] = found[name].joined(units[unit])
        return found

    def replan(self, plan: Plan) -> Changes:
        if _outline(Manifest.of(plan)) != _outline(self.share.manifest):
            raise ProgramError(UNCHANGEABLE)
        return Changes(tuple(query.name for query in plan.queries), (), (), ())

    def close(self) -> None:
        for outbound in self.outbounds.values():
            outbound.spool.close()

    def _parts(self) -> dict[str, Mapping[str, Any]]:
        """By kind and name, all that has a snapshot."""
        return {"outbounds": self.outbounds, "receivers": self.receivers, "consumers": self._consumers}

    def _snapshot_parts(self) -> State:
        kinds = self._parts().items()
        own = {kind: {name: part.snapshot() for name, part in parts.items()} for kind, parts in kinds}
        return own | {"stopped": dict(self.stopped)}

    def _restore_parts(self, state: State) -> None:
        self.stopped = state.get("stopped", {})
        for kind, parts in self._parts().items():
            for name, part in parts.items():
                part.restore(state[kind][name])

    def _connect(self, flow: Flow, receiver: Receiver) -> None:
        # A broker keeps the order, so what is missing before a frame is lost, and all will come again.
        receiver.most_early = 0
        receiver.inspect = partial(self._arrive, flow)
        self.receivers[receiver.name] = receiver

    def _arrive(self, flow: Flow, message: Message) -> Message:
        """A sender that has stopped sends nothing but losses, so anything else means that it goes on."""
        if isinstance(message, Loss):
            return message
        if isinstance(message, End) and message.failure is not None:
            self.stopped[flow.name] = message.failure
        elif (cause := self.stopped.pop(flow.name, None)) is not None and flow.receiver is not None:
            self.revive(cause)
        return self._read_times.note(flow.name, message)

    def _take_frames(self) -> None:
        while self._heard:
            frame = self._heard.popleft()
            self.receivers[frame.channel].hear(frame)

    def _result_status(self) -> dict[str, Any]:
        results = dict.fromkeys((flow.query for flow in self.share.consumed), 0)
        for consumer in self._consumers.values():
            results[consumer.query.name] += consumer.events
        return {
            "streams": {name: self.watch.status(name, events) for name, events in results.items()},
            "violations": [vars(violation) for violation in self.watch.violations],
        }

    def _receive(self, flow: str, query: Query, batch: Batch) -> None:
        now = self._clock()
        self.watch.received(query, np.full(batch.num_rows, max(0, now - self._read_times.of(flow))), now)
        self._deliver(query, batch)


def _outbounds(share: Share, folder: Path) -> dict[str, Outbound]:
    """The most urgent first."""
    placed, terms = share.deployment.by_name, terms_by_stage(share.plan)
    outbounds = {}
    for flow in sorted(share.outgoing, key=lambda flow: terms[flow.stage.id].priority):
        if flow.receiver is None:
            sender = Sender(flow.name, share.epoch, credit=FOREVER)
        else:
            sender = Sender(flow.name, share.epoch, lossy=terms[placed[flow.receiver].stage].lossy)
        sender.deflates = True
        spool = Log(folder / hashlib.sha256(flow.name.encode()).hexdigest()[:12])
        outbounds[flow.name] = Outbound(sender, spool, identifying(flow.stage))
    return outbounds


def _outline(manifest: Manifest) -> object:
    return manifest.outline(), {each.signature for each in manifest.stages.values() if each.role == "source"}
