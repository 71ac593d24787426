"""An engine for part of a deployment. The driver relays between its workers and the units elsewhere.

What comes in on a channel is input like any other, so the history has it for the next epoch. What goes
out passes an `Exit`, which leaves out what an earlier epoch has sent.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.node.messages import Message, Watermark, from_state, to_state
from gridcep.plan.graph import Plan, Query
from gridcep.plan.stage import Stage
from gridcep.runtime.channels import Receiver
from gridcep.runtime.cluster.checkpoint import Checkpoint, Cut, messages_in
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.deduplicator import Deduplicator, identifying
from gridcep.state.transfer import Transfer

# While the workers are busy, a stage with this many events queued takes no more from elsewhere.
_MOST_QUEUED = 32_768


class Exit:
    """Hands on each event of a stage's unit once, and no watermark that goes back."""

    def __init__(self, stage: Stage, hand_on: Callable[[Message], None]) -> None:
        self._columns, self._hand_on = identifying(stage), hand_on
        self._promised = BEGINNING
        # What the next epoch would make again.
        self._sent: list[Batch] = []
        self._repeats = Deduplicator()
        self._ready: list[Message] = []

    def take(self, message: Message) -> None:
        if isinstance(message, pa.RecordBatch):
            if not (message := self._repeats.new_among(message)).num_rows:
                return
            self._sent.append(message.select(self._columns))
        elif isinstance(message, Watermark):
            if message.time <= self._promised:
                return
            self._promised = message.time
        self._ready.append(message)

    def flush(self) -> None:
        ready, self._ready = self._ready, []
        for message in ready:
            self._hand_on(message)

    def rewind(self) -> None:
        self._repeats = Deduplicator(self._sent)

    def checkpointed(self, beyond: Iterable[Message]) -> None:
        later = [each.select(self._columns) for each in beyond if isinstance(each, pa.RecordBatch)]
        self._sent = self._repeats.expected() + later

    def snapshot(self) -> State:
        return {"promised": self._promised, "sent": self._sent, "ready": list(map(to_state, self._ready))}

    def restore(self, state: State) -> None:
        self._promised = state["promised"]
        self._sent = [batch for batch in state["sent"] if set(batch.schema.names) <= set(self._columns)]
        self._ready = list(map(from_state, state["ready"]))


class _RelayCoordinator(Coordinator):
    """Results too go through exits, since their consumers may be elsewhere."""

    def __init__(self, pool: WorkerPool, exits: Mapping[str, Exit]) -> None:
        super().__init__(pool, timed=True)
        self.has_news = False
        self._exits = exits

    @property
    def has_results(self) -> bool:
        return self.has_news

    def _connect(self, queries: list[Query], saved: Checkpoint) -> None:
        self._receivers = {}
        for channel, way_out in self._exits.items():
            way_out.rewind()
            self._listen_to(Receiver(channel, self.epoch, partial(self._take, way_out)))

    def _take(self, way_out: Exit, message: Message) -> None:
        way_out.take(message)
        self.has_news = self.has_news or isinstance(message, pa.RecordBatch)


class RelayEngine(ClusterEngine):
    """`exits` has one for each channel from a worker to the driver. A channel in may hold `window` events."""

    coordinator: _RelayCoordinator

    def __init__(
        self, plan: Plan, pool: WorkerPool, placer: Placer, exits: dict[str, Exit], window: int
    ) -> None:
        super().__init__(plan, lambda *_: None, pool, placer, _RelayCoordinator(pool, exits))
        self._exits, self._window = exits, window
        self._marks: dict[str, int] = {}

    def relay(self, channel: str, message: Message) -> None:
        """Like `push`, it only queues."""
        if isinstance(message, Watermark):
            self._marks[channel] = max(message.time, self.time_on(channel))
        self._history.inputs.append((channel, message))
        self._has_input = True

    def time_on(self, channel: str) -> int:
        return self._marks.get(channel, BEGINNING)

    def room(self, channel: str) -> int:
        coordinator = self.coordinator
        if self._failure is not None or not self._started:
            return 0
        if coordinator.busy and coordinator.waiting([coordinator.relays[channel].stage]) >= _MOST_QUEUED:
            return 0
        return max(0, self._window - coordinator.backlog(channel))

    @property
    def present(self) -> int:
        """The region's engine moves the built-in streams."""
        return BEGINNING

    @property
    def is_idle(self) -> bool:
        is_fed = self._started and self._failure is None and self._fed == len(self._history.inputs)
        return is_fed and not self.has_work and self.coordinator.stuck_at is None

    def settle(self) -> None:
        self.run()
        self._survive(self._checkpoint)

    def rewire(self, plan: Plan, placer: Placer, exits: dict[str, Exit], window: int) -> None:
        """Then `restore`."""
        self.plan, self._placer, self._window = plan, placer, window
        self._started, self._failure = False, None
        self._exits.clear()
        self._exits |= exits

    def snapshot(self) -> State:
        state = super().snapshot()
        exits = {channel: way_out.snapshot() for channel, way_out in self._exits.items()}
        return {**state, "marks": self._marks, "exits": exits}

    def _restore_relays(self, state: State, transfer: Transfer) -> None:
        self._marks = {now: mark for was, mark in state["marks"].items() for now in transfer.names(was)}
        exits = {now: saved for was, saved in state["exits"].items() for now in transfer.names(was)}
        for channel in self._exits.keys() & exits.keys():
            self._exits[channel].restore(exits[channel])

    def _advance_to(self, cut: Cut) -> None:
        super()._advance_to(cut)
        beyond = messages_in(cut.beyond)
        for channel, way_out in self._exits.items():
            way_out.checkpointed(beyond.get(channel, ()))

    def _deliver_ready(self) -> None:
        self.coordinator.has_news = False
        for way_out in self._exits.values():
            way_out.flush()

    def _awaits_input(self, stuck_at: int) -> bool:
        """Only on a way to a unit without room. A channel that comes back from behind one cannot move."""
        coordinator = self.coordinator
        for name in _ways_to_blocked_units(coordinator):
            if name not in coordinator.layout.entries:
                if self.time_on(name) <= stuck_at and coordinator.backlog(name) < self._window:
                    return True
            elif self._is_behind(self.plan.source(name), stuck_at):
                return True
        return False


def _ways_to_blocked_units(coordinator: Coordinator) -> set[str]:
    """The streams and channels whose events reach a unit for which some wait, by any way."""
    wired, ways = coordinator.layout.wired, defaultdict[str, list[str]](list)
    for routing in wired.routings:
        for name in routing.units:
            ways[name].append(routing.stream)
    for channel, unit in coordinator.relays.items():
        ways[unit.name].append(channel)
    holding = {stage for report in coordinator.reports.values() for stage in report.waiting}
    reached: set[str] = set()
    for unit in reversed(wired.units):
        senders = [name for port in unit.inputs for name in port]
        is_blocked = unit.node in coordinator.reports and (
            any(map(coordinator.backlog, ways[unit.name]))
            or any(wired.by_name[name].stage in holding for name in senders)
        )
        if is_blocked or unit.name in reached:
            reached.update([unit.name, *senders])
    return {way for name in reached for way in ways[name]}
