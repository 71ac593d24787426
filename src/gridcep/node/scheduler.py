"""A node: its units, and the scheduler that shares one processor among them."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gridcep.model.time import FOREVER
from gridcep.node.latency import Latencies
from gridcep.node.limits import Limits
from gridcep.node.out_channel import OutChannel
from gridcep.node.unit import Unit, Work
from gridcep.plan.stage import Stage

# Once in this many steps the unit that has waited longest is served, however routine its work.
STARVATION_STEPS = 32
# An urgent event may meet a routine step at every unit on its way, so each may take only part of its bound.
_STEPS_PER_BOUND = 8
_FIRST_STEP_EVENTS = 64


@dataclass(slots=True)
class _Entry:
    unit: Unit
    rank: tuple[int, int]
    step: int
    cancelled: bool = False


class Node:
    """Serves the most urgent unit first, then the nearest deadline.

    Equals take turns, so that an overload piles up at its bottleneck, where it can be shed with knowledge.
    Without a clock nothing is shed, and the unit closest to the consumer goes first, which saves memory.

    A driver sets `now`, calls `begin`, lets the time of the work pass, and calls `complete`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.now: int | None = None
        self.units: dict[str, Unit] = {}
        # Whether senders leave lossy receivers to shed at once, instead of waiting until `shed_backlog`.
        self.impatient = False
        # With a clock: about how long one step may take, even where no query has a bound on latency.
        self.longest_step: int | None = None
        self.troubled: dict[Unit, None] = {}
        self.before_step: Callable[[Unit], None] | None = None
        self._depth: dict[Unit, int] = {}
        self._senders: dict[Unit, list[Unit | OutChannel]] = {}
        self._heap: list[tuple[tuple[int, int], int, int, _Entry]] = []
        self._by_age: deque[_Entry] = deque()
        self._ready: dict[Unit, _Entry] = {}
        self._woken: dict[Unit, None] = {}
        self._steps = 0
        self._entries = 0
        self._last_rescue = 0
        self._tightest_bound: dict[int, int] = {}
        # Microseconds for each event. One that is fetched only to be put in order costs little until later.
        self._fetching: dict[Unit, float] = {}
        self._releasing: dict[Unit, float] = {}

    def add(
        self, name: str, stage: Stage, limits: Limits, ports: Sequence[int], former: Unit | None = None
    ) -> Unit:
        """Add units after those that feed them. A `former` one of another node must then `move_to` this."""
        unit = self.units[name] = former or Unit(name, stage, limits, ports, self)
        self._depth[unit] = len(self.units)
        self._senders[unit] = []
        if limits.latency is not None and not limits.fifo:
            bounds = self._tightest_bound
            bounds[limits.priority] = min(limits.latency, bounds.get(limits.priority, FOREVER))
        return unit

    def join(self, sender: Unit, receiver: Unit, in_channel: int) -> None:
        """A channel between two units of this node."""
        sender.connect(f"{receiver.name}/{in_channel}", receiver.in_channels[in_channel])
        self._senders[receiver].append(sender)

    def inlet(self, receiver: Unit, in_channel: int = 0) -> OutChannel:
        """Where a producer's events wait until the unit has room. They are not yet in the node's memory."""
        out_channel = OutChannel(receiver.in_channels[in_channel], receiver.limits, Latencies())
        self._senders[receiver].append(out_channel)
        return out_channel

    def wake(self, unit: Unit) -> None:
        self._woken[unit] = None

    def resume(self, unit: Unit) -> None:
        """Call when one of the unit's channels has gained room."""
        self._refill([unit], flush_first=True)

    def begin(self, preferred: Sequence[Unit] = ()) -> Work | None:
        """Fetches and produces for a preferred unit, or the one whose turn it is. None if none can work."""
        for first in preferred:
            if first.urgency() is not None:
                return first.produce(*self._step_events(first))
        while (unit := self._next_unit()) is not None:
            if unit.urgency() is not None:
                self._steps += 1
                return unit.produce(*self._step_events(unit))
        return None

    def complete(self, work: Work, micros: float = 0.0) -> None:
        """Notifies the results of a step that took this long."""
        unit = work.unit
        for costs, events in ((self._fetching, work.events), (self._releasing, work.released)):
            if events:
                measured = max(micros, 1) / events
                costs[unit] = (costs.get(unit, measured) + measured) / 2
        unit.notify(work)
        if self.impatient and unit.unsent:
            unit.flush(impatient=True)
        self._refill([unit], flush_first=False)

    def shed_backlog(self) -> None:
        """Stops waiting for lossy units: they get all that waits for them, and shed what they cannot hold."""
        for unit in self.units.values():
            for sender in self._senders[unit]:
                if isinstance(sender, OutChannel):
                    sender.flush(self.now or 0, impatient=True)
            if unit.unsent:
                unit.flush(impatient=True)
                self.resume(unit)

    def stretch(self) -> None:
        """At a deadlock, lets bounded units use their last room."""
        tight = [u for u in self.units.values() if u.limits.memory is not None and not u.stretched]
        for unit in tight:
            unit.stretched = True
        self._refill(tight, flush_first=True)

    def relax(self) -> None:
        """Undoes `stretch`, once events flow again."""
        for unit in self.units.values():
            unit.stretched = False

    def fullest(self) -> Unit | None:
        """The bounded unit to blame for a deadlock."""
        bounded = [unit for unit in self.units.values() if unit.limits.memory is not None]
        return max(bounded, key=Unit.pressure, default=None)

    def _refill(self, units: list[Unit], *, flush_first: bool) -> None:
        """Room in a unit lets its senders notify, which makes room in them in turn."""
        if flush_first:
            for unit in units:
                unit.flush(impatient=self.impatient)
        pending = list(units)
        while pending:
            unit = pending.pop()
            self.wake(unit)
            for sender in self._senders[unit]:
                if isinstance(sender, OutChannel):
                    if sender.queue:
                        sender.flush(self.now or 0, impatient=self.impatient)
                elif before := sender.unsent:
                    sender.flush(impatient=self.impatient)
                    if sender.unsent < before:
                        pending.append(sender)

    def _enlist(self, unit: Unit) -> None:
        urgency = unit.urgency()
        if urgency is None:
            return
        priority, since = urgency
        bound = unit.limits.latency
        rank = (0, since) if unit.limits.fifo else (priority, FOREVER if bound is None else since + bound)
        earlier = self._ready.get(unit)
        if earlier is not None and earlier.rank <= rank:
            return
        entry = self._ready[unit] = _Entry(unit, rank, self._steps)
        self._entries += 1
        depth = self._depth[unit] if self.now is None else 0
        heapq.heappush(self._heap, (rank, -depth, self._entries, entry))
        self._by_age.append(entry)
        if earlier is not None:
            earlier.cancelled = True

    def _next_unit(self) -> Unit | None:
        for unit in self._woken:
            self._enlist(unit)
        self._woken.clear()
        while self._by_age and self._by_age[0].cancelled:
            self._by_age.popleft()
        if not self._by_age:
            self._heap.clear()
            return None
        entry = self._by_age[0]
        if self._steps - max(entry.step, self._last_rescue) >= STARVATION_STEPS:
            self._last_rescue = self._steps
        else:
            while (entry := heapq.heappop(self._heap)[-1]).cancelled:
                pass
        entry.cancelled = True
        del self._ready[entry.unit]
        return entry.unit

    def _step_events(self, unit: Unit) -> list[int]:
        """The events to fetch and to release in a time that work at least as urgent can afford to wait."""
        if self.now is None or not (self._tightest_bound or self.longest_step):
            return [FOREVER, FOREVER]
        urgency = unit.urgency()
        priority = unit.limits.priority if urgency is None else urgency[0]
        limits = [
            bound / _STEPS_PER_BOUND for level, bound in self._tightest_bound.items() if level <= priority
        ]
        if not (limits := limits + ([self.longest_step] if self.longest_step else [])):
            return [FOREVER, FOREVER]
        micros, costs = min(limits), (self._fetching.get(unit), self._releasing.get(unit))
        return [_FIRST_STEP_EVENTS if cost is None else max(1, int(micros / cost)) for cost in costs]
