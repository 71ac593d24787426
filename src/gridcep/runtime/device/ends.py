"""What the engine of any share has, wherever its units run: consumers, and the ends of its channels."""

import hashlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import Consumer, Deliver
from gridcep.node.terms import terms_by_stage
from gridcep.node.watch import Watch
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.channels import Data, Receiver, Sender
from gridcep.runtime.device.outbound import Outbound
from gridcep.runtime.device.share import Flow, Share
from gridcep.runtime.device.spool import Spool
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.contract import Engine
from gridcep.runtime.repeats import identifying
from gridcep.state.manifest import Manifest

UNCHANGEABLE = (
    "A node of a placement cannot change its rules or tables. "
    "Place the application again, and start every node with a new --state."
)


class Waiting(NamedTuple):
    """The earliest time that a rule further on waits for, and the furthest that others have brought it."""

    deadline: int = FOREVER
    lead: int = BEGINNING
    # The earliest time on the server's clock that it waits for.
    wakeup: int = FOREVER

    @staticmethod
    def of(deadline: int | None, lead: int, wakeup: int | None) -> "Waiting":
        return Waiting(FOREVER if deadline is None else deadline, lead, FOREVER if wakeup is None else wakeup)

    def joined(self, other: "Waiting") -> "Waiting":
        return Waiting(
            min(self.deadline, other.deadline), max(self.lead, other.lead), min(self.wakeup, other.wakeup)
        )


class Ends(Engine):
    """A subclass joins them to its units."""

    def __init__(self, share: Share, folder: Path, deliver: Deliver, clock: Callable[[], int]) -> None:
        self.share = share
        self.watch = Watch()
        # What the nodes further on have said that they wait for, by channel.
        self.waits: dict[str, Waiting] = {}
        self.receivers: dict[str, Receiver] = {}
        self.outbounds = _outbounds(share, folder)
        self._consumers = {f.name: Consumer(share.plan.query(f.query), self._receive) for f in share.consumed}
        self._deliver, self._clock = deliver, clock
        self._heard: deque[Data] = deque()

    @abstractmethod
    def time_on(self, flow: Flow) -> int:
        """The watermark of an incoming channel to a unit."""

    @abstractmethod
    def _own_waiting(self) -> Mapping[str, Waiting]:
        """For each unit that is here, what it waits for itself."""

    def hear(self, frame: Data) -> None:
        """Like `push`, it only queues."""
        self._heard.append(frame)

    def deadline(self) -> int | None:
        waits = (*self._own_waiting().values(), *self.waits.values())
        return min((each.deadline for each in waits if each.deadline < FOREVER), default=None)

    def wakeup(self) -> int | None:
        waits = (*self._own_waiting().values(), *self.waits.values())
        return min((each.wakeup for each in waits if each.wakeup < FOREVER), default=None)

    def unit_waiting(self) -> dict[str, Waiting]:
        """For each unit, what it and all that follow it wait for."""
        found = dict(self._own_waiting())
        for flow in reversed(self.share.onward):
            further = found.get(flow.receiver or "") or self.waits.get(flow.name, Waiting())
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
        return {kind: {name: part.snapshot() for name, part in parts.items()} for kind, parts in kinds}

    def _restore_parts(self, state: State) -> None:
        for kind, parts in self._parts().items():
            for name, part in parts.items():
                part.restore(state[kind][name])

    def _connect(self, receiver: Receiver) -> None:
        # A broker keeps the order, so what is missing before a frame is lost, and all will come again.
        receiver.most_early = 0
        self.receivers[receiver.name] = receiver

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

    def _receive(self, query: Query, batch: Batch) -> None:
        """Latency counts from the event's own time, the only one that both ends know."""
        now = self._clock()
        self.watch.received(query, np.maximum(0, now - np.maximum(times(batch), 0)), now)
        self._deliver(query, batch)


def _outbounds(share: Share, folder: Path) -> dict[str, Outbound]:
    """The most urgent first."""
    placed, terms = share.deployment.by_name, terms_by_stage(share.plan)
    outbounds = {}
    for flow in sorted(share.outgoing, key=lambda flow: terms[flow.stage.id].priority):
        if flow.receiver is None:
            sender = Sender(flow.name, share.incarnation, credit=FOREVER)
        else:
            sender = Sender(flow.name, share.incarnation, lossy=terms[placed[flow.receiver].stage].lossy)
        spool = Spool(folder / hashlib.sha256(flow.name.encode()).hexdigest()[:12])
        outbounds[flow.name] = Outbound(sender, spool, identifying(flow.stage))
    return outbounds


def _outline(manifest: Manifest) -> object:
    return manifest.outline(), {each.signature for each in manifest.stages.values() if each.role == "source"}
