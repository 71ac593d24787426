"""A worker: some of a plan's units, and the loop that runs them. Every mode is made of these.

It is given its clock, and the channels that lead to other workers or to consumers.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gridcep.model.errors import RequirementError
from gridcep.model.events import times
from gridcep.model.time import FOREVER, SECOND
from gridcep.node.incidents import Incidents
from gridcep.node.out_channel import OutChannel
from gridcep.node.queues import EventQueue
from gridcep.node.scheduler import Node
from gridcep.node.unit import Unit


class Worker(Node):
    """Without a `clock`, which gives microseconds since 1970, nothing is timed or late."""

    def __init__(self, name: str, clock: Callable[[], int] | None = None) -> None:
        super().__init__(name)
        self.clock = clock
        # Where events from outside the plan wait for room: by source unit, or by the name of a channel.
        self.inlets: dict[str, OutChannel] = {}
        # Set to end a stretch of `work` as soon as no unit with a latency bound has any.
        self.has_urgent_results = False
        self.stopwatch: Callable[[], float] = time.perf_counter
        # By unit.
        self.busy_seconds: defaultdict[str, float] = defaultdict(float)

    def tick(self) -> int:
        if self.clock is not None:
            self.now = self.clock()
        return self.now or 0

    def admit(self, *, impatient: bool = False) -> None:
        """Lets in what waits in the inlets, as far as there is room."""
        now = self.tick()
        for inlet in self.inlets.values():
            if inlet.queue:
                inlet.flush(now, impatient=impatient)

    def step(self, preferred: Sequence[Unit] = ()) -> bool:
        """One unit's turn. False if none can work."""
        started, began = self.tick(), self.stopwatch()
        if (work := self.begin(preferred)) is None:
            return False
        try:
            self.complete(work, self.tick() - started)
        except RequirementError:
            # The unit holds more than it may. A caller that goes on with the others needs it scheduled.
            self.wake(work.unit)
            raise
        self.busy_seconds[work.unit.name] += self.stopwatch() - began
        return True

    def work(self, micros: int | None = None, preferred: Sequence[Unit] = ()) -> bool:
        """Until no unit can work, or for that long. True if time ran out, so that work may be left."""
        clock = self.clock or _elapsed
        until = FOREVER if micros is None else clock() + micros
        self.admit()
        while self.step(preferred):
            if micros is not None and (clock() >= until or self._should_yield()):
                return True
        return False

    def _should_yield(self) -> bool:
        waiting = (*self._ready, *self._woken) if self.has_urgent_results else None
        return waiting is not None and not any(u.limits.latency is not None and u.urgency() for u in waiting)

    def resume_all(self) -> None:
        """After a restore."""
        for unit in self.units.values():
            self.resume(unit)

    def shed_backlog(self) -> None:
        super().shed_backlog()
        self.admit(impatient=True)

    def stretch(self) -> None:
        super().stretch()
        self.resume_all()
        self.admit()

    def break_deadlock(self, stuck: Callable[[], Sequence[Unit]]) -> None:
        """`stuck` gives the bounded units that may be to blame, if there is a deadlock within this worker."""
        resolver = DeadlockResolver()
        try:
            while blamed := stuck():
                if resolver.has_failed(self.moved):
                    raise max(blamed, key=Unit.pressure).overflow()
                self.stretch()
                self.work()
        finally:
            if resolver.is_over():
                self.relax()

    def blocked_queues(self) -> Iterator[EventQueue]:
        """Those whose events wait for room."""
        sending = (
            out_channel
            for unit in self.units.values()
            if unit.unsent
            for out_channel in unit.out_channels.values()
        )
        return (
            out_channel.queue for out_channel in (*self.inlets.values(), *sending) if out_channel.queue.rows
        )

    @property
    def stuck_at(self) -> int | None:
        """The earliest time of an event that waits for room."""
        heads = (queue.head() for queue in self.blocked_queues())
        return earliest(int(times(head.batch).min()) for head in heads if head)

    @property
    def moved(self) -> int:
        """Rises whenever an event gets anywhere."""
        return sum(unit.counts.received + unit.counts.processed for unit in self.units.values())

    @property
    def backlog(self) -> int:
        """Events that wait to enter. A source should not be read while there are many."""
        return sum(inlet.queue.rows for inlet in self.inlets.values())

    @property
    def lost(self) -> int:
        return sum(unit.counts.lost for unit in self.units.values())

    def deadline(self) -> int | None:
        """The earliest watermark that may bring a result."""
        return earliest(unit.deadline() for unit in self.units.values())

    def wakeup(self) -> int | None:
        """The earliest time on the clock that may bring one."""
        return earliest(unit.wakeup() for unit in self.units.values() if unit.stage.needs_order)

    def incidents(self) -> Incidents:
        return Incidents.take(self.troubled)

    def readmit_keys(self) -> None:
        for unit in self.troubled:
            unit.operator.readmit_keys()


class DeadlockResolver:
    """Events wait for room, no unit can work, and no input to come will free them.

    The workers then `stretch` their bounded units. If nothing has moved after that, a bound cannot be kept.
    """

    def __init__(self) -> None:
        self._stretched_at: int | None = None

    def has_failed(self, moved: int) -> bool:
        """Takes the sum of the workers' `moved`. After False, stretch them and let them work."""
        failed, self._stretched_at = moved == self._stretched_at, moved
        return failed

    def is_over(self) -> bool:
        """Call once no event waits. True if the workers were stretched, and should now `relax`."""
        stretched, self._stretched_at = self._stretched_at is not None, None
        return stretched


def earliest(moments: Iterable[int | None]) -> int | None:
    return min((moment for moment in moments if moment is not None), default=None)


def _elapsed() -> int:
    return round(time.perf_counter() * SECOND)
