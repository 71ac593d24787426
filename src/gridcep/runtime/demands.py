"""Measures what each operator needs by running a sample of the input through it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import median

from gridcep.model.events import Batch
from gridcep.operators.contract import Operator
from gridcep.placement.demands import Demand, guess_demand
from gridcep.plan.graph import Plan
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.timeline import Arrival

SAMPLE_EVENTS = 200_000
# The state's size is looked at after each slice of this many events.
_SLICE = 256
# The first events go in one by one, which shows the time for an event that comes alone.
_SINGLES = 32


def measure_demands(
    plan: Plan, arrivals: Iterable[list[Arrival]], *, timed: bool = True
) -> dict[str, Demand]:
    """By stage id, for the stages that the start of the input reaches. This machine is the reference node.

    Unless `timed`, times stay guesses, so that the same sample always gives the same demands.
    """
    runtime = Runtime(plan, lambda query, batch: None, adjust=lambda limits: replace(limits, memory=None))
    probes = {}
    # A sample does not come through the gate, so it says nothing about a quality agent.
    for stage in (stage for stage in plan.stages if stage.kind != "agent"):
        unit = runtime.node.units[stage.id]
        unit.operator = probes[stage] = _Probe(unit.operator)
    events = 0
    for arrived in arrivals:
        for arrival in arrived:
            if arrival.batch is not None:
                runtime.push(arrival.source.name, arrival.batch)
                events += 0 if arrival.source.is_table else arrival.batch.num_rows
            runtime.advance(arrival.source.name, arrival.watermark)
        runtime.run()
        if events >= SAMPLE_EVENTS:
            break
    runtime.finish()
    return {
        stage.id: probe.demand(guess_demand(stage), timed) for stage, probe in probes.items() if probe.taken
    }


class _Probe(Operator):
    """Stands in for an operator, and watches it."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self._operator = operator
        self.taken = self._results = self._bytes = self._peak = 0
        self._singles: list[float] = []
        self._bulk_seconds = 0.0

    def demand(self, guess: Demand, timed: bool) -> Demand:
        # A sample without results shows only that they are rare.
        selectivity = (self._results or 0.5) / self.taken
        size = self._bytes / self._results if self._results else guess.event_bytes
        demand = Demand(guess.time_ms, guess.busy_ms, self._peak, selectivity, size)
        if not timed:
            return demand
        alone, in_bulk = 1000 * median(self._singles), self.taken - len(self._singles)
        busy = 1000 * self._bulk_seconds / in_bulk if in_bulk >= _SLICE else guess.busy_ms
        return replace(demand, time_ms=alone, busy_ms=min(alone, busy))

    def push(self, batch: Batch) -> list[Batch]:
        results, start = [], 0
        while start < batch.num_rows:
            part = batch.slice(start, 1 if self.taken < _SINGLES else _SLICE)
            results += self._watched(self._operator.push, part, alone=self.taken < _SINGLES)
            self.taken += part.num_rows
            start += part.num_rows
        return results

    def advance(self, watermark: int) -> list[Batch]:
        self.now = watermark
        return self._watched(self._operator.advance, watermark)

    def finish(self) -> list[Batch]:
        return self._watched(self._operator.finish)

    def watermark(self) -> int:
        return self._operator.watermark()

    def deadline(self) -> int | None:
        return self._operator.deadline()

    def held(self) -> int:
        return self._operator.held()

    def _watched(
        self, call: Callable[..., list[Batch]], *arguments: object, alone: bool = False
    ) -> list[Batch]:
        started = time.thread_time()
        results = call(*arguments)
        seconds = time.thread_time() - started
        if alone:
            self._singles.append(seconds)
        else:
            self._bulk_seconds += seconds
        self._results += sum(batch.num_rows for batch in results)
        self._bytes += sum(batch.nbytes for batch in results)
        self._peak = max(self._peak, self._operator.held())
        return results
