"""Plays events into a deployment at their own times, and watches what the consumers receive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gridcep.model.errors import ProgramError
from gridcep.model.events import VIOLATIONS, Batch, times
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.model.topology import Topology
from gridcep.model.types import BIGINT, DOUBLE
from gridcep.node.ends import Consumer, Deliver, admit, built_in_events
from gridcep.node.limits import Limits
from gridcep.node.messages import End, Watermark
from gridcep.node.unit import Unit
from gridcep.node.watch import Watch
from gridcep.placement.deployment import Deployment
from gridcep.placement.network import Network
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.plan.ties import divisible_stages
from gridcep.runtime.timeline import Arrival
from gridcep.runtime.wiring import wire
from gridcep.simulation.agenda import Agenda
from gridcep.simulation.devices import Devices
from gridcep.simulation.faults import read_faults, with_bursts
from gridcep.simulation.history import History
from gridcep.simulation.links import Links
from gridcep.simulation.sampling import Sampler

# With no latency bound to go by, the model is as fine as it would be for this one.
_USUAL_BOUND = SECOND


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    # Time every event, however long that takes.
    exact: bool = False
    # Serve and carry in order of arrival, and shed blindly, for comparison.
    fifo: bool = False
    adjust: Callable[[Limits], Limits] = lambda limits: limits


class Simulator:
    """Virtual time is event time: an event is detected at its producer at the time that it bears.

    A producer sends the events of one tick together. It also sends its watermark at every heartbeat, of
    which only those that can settle something are played.
    """

    def __init__(
        self, plan: Plan, topology: Topology, deployment: Deployment, deliver: Deliver, settings: Settings
    ) -> None:
        self.plan, self.topology, self.deployment, self.settings = plan, topology, deployment, settings
        self._streams = [source for source in plan.sources if not source.is_table]
        _require_time(self._streams)
        bounds = [query.qos.latency_ms * MILLISECOND for query in plan.queries if query.qos.latency_ms]
        bound = round(min([*bounds, _USUAL_BOUND]))
        self._producers = [unit for source in self._streams for unit in deployment.routing(source.name).units]
        self.tick = max(1, bound // 200)
        self.heartbeat = max(self.tick // 5 + 1, min(len(self._producers) * MILLISECOND, bound // 10))
        self.faults = read_faults(topology, plan)
        self.agenda = Agenda()
        self.links = Links(Network(topology), self.agenda, self.faults, settings.seed, fifo=settings.fifo)
        wiring = wire(
            plan,
            deployment,
            adjust=lambda limits: settings.adjust(replace(limits, fifo=settings.fifo)),
            # As with replicas, the simultaneous results of different keys may change places.
            by_device=divisible_stages(plan),
        )
        self.devices = Devices(wiring, deployment, self.links, slack=max(1, bound // 20))
        self.devices.on_step = self._expect_deadline
        self.watch = Watch()
        self.history = History(self.devices)
        self.sampler = Sampler(self.devices, self.faults, bound // 4, exact=settings.exact)
        self.results = dict.fromkeys((query.name for query in plan.queries), 0)
        self.start: int | None = None
        self._deliver = deliver
        self._ordered = [unit for unit in wiring.units.values() if unit.stage.needs_order]
        self._next_heartbeat = FOREVER
        # No event before the frontier is still to come; heartbeats have said so up to `_announced`.
        self._frontier = self._announced = self._latest = BEGINNING
        self._reported = 0
        self._ended = False
        self._tables: list[Arrival] = []
        self._connect_consumers()

    def run(self, rounds: Iterable[Iterable[Arrival]], until: int | None = None) -> None:
        for arrivals in rounds:
            self.play(arrivals)
        self.finish(until)

    def play(self, arrivals: Iterable[Arrival]) -> None:
        """One round of `timeline.rounds`."""
        events = []
        for arrival in arrivals:
            if arrival.source.is_table:
                self._tables.append(arrival)
            elif arrival.batch is not None:
                events.append((arrival.source, arrival.batch))
        if events:
            start = self.begin(min(int(times(batch)[0]) for _, batch in events))
            bursts = [fault for fault in self.faults if fault.kind == "burst"]
            self._play_events(
                [(s, admit(s, with_bursts(s.name, batch, bursts, start))) for s, batch in events], start
            )

    def finish(self, until: int | None = None) -> None:
        """Time stops at the last event, or at `until`; the network then delivers what is on its way."""
        self.begin(0 if until is None else until)
        self._frontier = last = max(self._latest, BEGINNING if until is None else until)
        self._pass_time(max(last, self.agenda.now))
        self._ended = True
        for unit in self._producers:
            self.devices.produce(unit, None, Watermark(last), End())
        self._settle()
        self.history.record(self.agenda.now, last=True)

    def wait_until(self, time: int) -> None:
        """Lets time pass, with the promise that no earlier event is still to come."""
        self._frontier = max(self._frontier, time)
        self._pass_time(time)

    def next_activity(self) -> int:
        """When something may next happen without a new event."""
        if self.agenda:
            return self.agenda.now
        deadlines = (unit.deadline() for unit in self._ordered)
        return min((deadline for deadline in deadlines if deadline is not None), default=FOREVER)

    def report(self, stream: str, rows: list[dict[str, object]]) -> None:
        """Adds events to a built-in stream, if a rule reads it."""
        source = next((source for source in self._streams if source.name == stream), None)
        if source is not None and rows and not self._ended:
            time = max(self._announced, min(self.agenda.now, self._frontier))
            unit = self.deployment.routing(stream).units[0]
            self.devices.produce(unit, built_in_events(source, rows, time, self._reported))
            self._reported += len(rows)
            self._want_heartbeat(time + 1)

    def begin(self, time: int) -> int:
        """Tables are in place before the first event. Gives the start, which only the first call sets."""
        if self.start is None:
            self.start = self.links.origin = self.agenda.now = time
            self.devices.set_timed(False)
            for arrival in self._tables:
                routing = self.deployment.routing(arrival.source.name)
                for unit, batch in [] if arrival.batch is None else routing.split(arrival.batch):
                    self.devices.produce(unit, batch)
                for unit in routing.units if arrival.watermark == FOREVER else ():
                    self.devices.produce(unit, None, Watermark(FOREVER), End())
            self._settle()
            self.devices.set_timed(True)
        return self.start

    def _play_events(self, events: list[tuple[Source, Batch]], start: int) -> None:
        moments = np.sort(np.concatenate([times(batch) for _, batch in events]), kind="stable")
        played = 0
        while played < len(moments):
            self._frontier = first = int(moments[played])
            calm = self.sampler.skippable(moments[played:], start)
            # A stretch stops short of its last instant, so that its heartbeat settles all of it.
            end = int(moments[played + calm - 1]) if calm else first
            skippable = end > first
            limit = end if skippable else first + self.tick
            upto = int(moments.searchsorted(limit))
            last = int(moments[upto - 1])
            frontier = int(moments[upto]) if upto < len(moments) else last
            if skippable:
                self._pass_time(first)
                self._skip(events, first, last, frontier)
            else:
                self._pass_time(last)
                self._produce(events, first, last, frontier)
                self._want_heartbeat(last + 1)
            self.sampler.played(moments[played:upto], timed=not skippable)
            played = upto

    def _produce(self, events: list[tuple[Source, Batch]], first: int, last: int, frontier: int) -> None:
        self._latest, self._frontier = last, frontier
        watermark = Watermark(min(last + 1, frontier))
        for source, batch in events:
            begin, end = times(batch).searchsorted([first, last + 1])
            if begin < end:
                for unit, part in self.deployment.routing(source.name).split(batch.slice(begin, end - begin)):
                    self.devices.produce(unit, part, watermark)

    def _skip(self, events: list[tuple[Source, Batch]], first: int, last: int, frontier: int) -> None:
        """Runs a calm stretch through the same units in bulk, without timing it."""
        self.agenda.run_all()
        self.devices.set_timed(False)
        self.agenda.now = max(self.agenda.now, last)
        with self.devices.in_bulk():
            self._produce(events, first, last, frontier)
            self._beat(last + 1)
            self._settle()
        self.devices.set_timed(True)

    def _pass_time(self, time: int) -> None:
        while True:
            beat = self._next_heartbeat if self._announced < self._frontier else FOREVER
            if self.agenda.run_next(min(beat, time)):
                continue
            if not self.agenda and self._is_stuck():
                self.devices.break_deadlock()
            elif beat <= time:
                self.agenda.now = max(self.agenda.now, beat)
                self._beat(min(self.agenda.now, self._frontier))
            else:
                break
        self.agenda.now = max(self.agenda.now, time)
        self.history.record(self.agenda.now)
        self.report(VIOLATIONS, [vars(violation) for violation in self.watch.take_new()])

    def _settle(self) -> None:
        self.agenda.run_all()
        while self._is_stuck():
            self.devices.break_deadlock()
            self.agenda.run_all()

    def _is_stuck(self) -> bool:
        """With nothing on its way: whether events wait for room that no heartbeat will make."""
        stuck_at = self.devices.stuck_at()
        return stuck_at is not None and (
            self._ended or self._announced > self._latest >= stuck_at > BEGINNING
        )

    def _beat(self, watermark: int) -> None:
        self._announced = max(self._announced, watermark)
        self._next_heartbeat = FOREVER
        for unit in self._producers:
            self.devices.produce(unit, None, Watermark(watermark))
        self._want_heartbeat(self._latest + 1)
        for ordered in self._ordered:
            self._expect_deadline(ordered)

    def _want_heartbeat(self, watermark: int) -> None:
        if watermark > self._announced and (self._ordered or self.devices.stuck_at() is not None):
            due = -(-max(watermark, self.agenda.now) // self.heartbeat) * self.heartbeat
            self._next_heartbeat = min(self._next_heartbeat, due)

    def _expect_deadline(self, unit: Unit) -> None:
        deadline = unit.deadline()
        if deadline is not None and deadline <= self._announced and unit.limits.homes:
            # It waits for a producer that is behind, which the devices of the others do not.
            deadline = unit.feeder.deadline_after(self._announced)
        if deadline is not None:
            self._want_heartbeat(deadline)

    def _connect_consumers(self) -> None:
        """Each result is handed out once, by the query's first consumer, and timed at all of them."""
        for query in self.plan.queries:
            nodes = [end.node for end in self.deployment.consumers if end.query == query.name]
            for unit in self.deployment.outputs[query.name]:
                for number, node in enumerate(nodes or [self.deployment.by_name[unit].node]):
                    consumer = Consumer(query, partial(self._receive, first=number == 0))
                    self.devices.connect_consumer(unit, node, consumer)

    def _receive(self, query: Query, batch: Batch, *, first: bool) -> None:
        if self.agenda.timed:
            latencies: NDArray[np.int64] = self.agenda.now - times(batch)
            # A window that the end of the input cut short has no latency, nor has a row without a time.
            if len(latencies := latencies[(latencies >= 0) & (times(batch) >= self.links.origin)]):
                self.watch.received(query, latencies, self.agenda.now)
        if first:
            self.results[query.name] += batch.num_rows
            self._deliver(query, batch)


def _require_time(streams: list[Source]) -> None:
    for source in streams:
        if source.time_column is None or source.schema.field(source.time_column).type in (BIGINT, DOUBLE):
            raise ProgramError(
                f"To be simulated, {source.name} needs a time: CREATE STREAM {source.name} (...) TIME ts;",
                source.place,
            )
