"""A simulation with modelled sensors. The input of a stream that they observe is taken as the truth."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gridcep.model.events import QUALITY_EVENTS, RECEIVED, SEQ, TIME, Batch, times
from gridcep.model.time import FOREVER, MILLISECOND
from gridcep.model.topology import Topology
from gridcep.model.types import TEXT, TIMESTAMP
from gridcep.node.ends import Deliver
from gridcep.placement.deployment import Deployment
from gridcep.plan.agent import SENSOR, STAMPS
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.quality.agents import is_agent
from gridcep.quality.controller import Controller
from gridcep.quality.models import Fleet, Row, Setup, fleet_of
from gridcep.runtime.sensors import advertise, quality_events
from gridcep.runtime.timeline import Arrival
from gridcep.simulation.simulator import Settings, Simulator

# The controller looks at what the agents have sent it this long after any work in the network.
_REACTION = 100 * MILLISECOND
# The sensors have this long to start before the first event of the input.
_RUN_UP = 500 * MILLISECOND


class Sensing:
    """`plan` is a supervised one."""

    def __init__(self, plan: Plan, setup: Setup, deliver: Deliver, seed: int = 0) -> None:
        self.controller = Controller(plan, setup.tuning)
        self.fleet = Fleet((), 0)
        self._plan, self._setup, self._deliver, self._seed = plan, setup, deliver, seed
        self._now: int | None = None
        self._produced: dict[str, int] = {}
        advertise(Controller(plan, setup.tuning), setup, setup.adverts, 0)

    def simulator(self, topology: Topology, deployment: Deployment) -> Simulator:
        """Every event is timed, since what the sensors do next depends on when it arrives."""
        self._simulator = Simulator(
            self._plan, topology, deployment, self._receive, Settings(self._seed, exact=True)
        )
        return self._simulator

    def run(self, rounds: Iterable[Iterable[Arrival]], until: int | None = None) -> None:
        for arrivals in rounds:
            events = []
            for arrival in arrivals:
                if arrival.source.is_table:
                    self._simulator.play([arrival])
                elif arrival.batch is not None:
                    events.append((self._plan.source(arrival.source.name), arrival.batch))
            if events:
                self._play(events)
        if self._now is not None:
            self._work(max(self._now, until or self._now), [])
            for sensor in self.fleet.sensors.values():
                sensor.meter(self._now)
        self._simulator.finish(until)

    def _play(self, events: list[tuple[Source, Batch]]) -> None:
        """Up to just before the round's last time, of which the next round may hold more."""
        if self._now is None:
            self._begin(min(int(times(batch)[0]) for _, batch in events))
        last = max(int(times(batch)[-1]) for _, batch in events)
        remaining = self._work(last - 1, events)
        self._take(last, remaining)

    def _begin(self, first_event: int) -> None:
        self._now = start = first_event - _RUN_UP
        advertise(self.controller, self._setup, self._setup.adverts, start)
        self.fleet = fleet_of(self._setup, self.controller.knowledge, first_event, self._seed)
        self._simulator.begin(first_event)

    def _work(self, end: int, events: list[tuple[Source, Batch]]) -> list[tuple[Source, Batch]]:
        """Gives the events that are still to come."""
        while (now := self._next_moment()) <= end:
            events = self._take(now, events)
            self._simulator.wait_until(now)
            messages, seen = self.fleet.step(now)
            for message in messages:
                self.controller.receive(message, now)
            if seen:
                self._send([self._batch(stream, rows, now) for stream, rows in seen.items()], now)
            actions = self.controller.tick(now)
            self.fleet.send(actions.commands, now)
            self._simulator.report(QUALITY_EVENTS, quality_events(actions))
        return events

    def _next_moment(self) -> int:
        assert self._now is not None
        due = self.controller.due()
        reaction = max(self._now, self._simulator.next_activity()) + _REACTION
        return max(self._now, min(self.fleet.due(), reaction, FOREVER if due is None else due))

    def _take(self, time: int, events: list[tuple[Source, Batch]]) -> list[tuple[Source, Batch]]:
        """Takes the input through `time`: as the truth, or as events where no sensor is modelled."""
        remaining, plain = [], []
        for source, batch in events:
            count = int(times(batch).searchsorted(time, side="right"))
            if count and self.fleet.observes(source.name):
                self.fleet.learn(source.name, batch.slice(0, count).to_pylist())
            elif count:
                plain.append((source, batch.slice(0, count)))
            if count < batch.num_rows:
                remaining.append((source, batch.slice(count)))
        if plain:
            self._send(plain, time)
        self._now = time
        return remaining

    def _send(self, events: list[tuple[Source, Batch]], now: int) -> None:
        admitted = [(source, self.controller.gate(source.name, batch, now)) for source, batch in events]
        self._simulator.play([Arrival(source, batch, now) for source, batch in admitted if batch.num_rows])

    def _batch(self, stream: str, rows: list[Row], now: int) -> tuple[Source, Batch]:
        source, first = self._plan.source(stream), self._produced.get(stream, 0)
        self._produced[stream] = first + len(rows)
        moment = pa.array(np.full(len(rows), now))
        made = {TIME: moment, SEQ: pa.array(np.arange(first, first + len(rows)))}
        made |= dict.fromkeys((RECEIVED, source.time_column or RECEIVED), moment.cast(TIMESTAMP))
        fields = [*(c for c in source.input_schema if c not in STAMPS), pa.field(SENSOR, TEXT)]
        arrays = [
            made[c.name] if c.name in made else pa.array([row[c.name] for row in rows], c.type)
            for c in fields
        ]
        return source, pa.RecordBatch.from_arrays(arrays, names=[c.name for c in fields])

    def _receive(self, query: Query, batch: Batch) -> None:
        if is_agent(query):
            self.controller.observe(query, batch, self._simulator.agenda.now)
        else:
            self._deliver(query, self.controller.mark(query, batch))
