"""Translates the queries' QoS into the limits that each unit works under."""

from dataclasses import dataclass

from gridcep.model.events import DEFAULT_PRIORITY
from gridcep.model.time import MILLISECOND
from gridcep.operators.contract import Crew
from gridcep.plan.devices import Timekeeping, map_devices
from gridcep.plan.graph import Plan, Query, upstream


@dataclass(frozen=True)
class Limits:
    # The query to name when the memory bound cannot be kept.
    query: str = ""
    priority: int = DEFAULT_PRIORITY
    # The tightest latency bound among the queries served, in microseconds.
    latency: int | None = None
    # Queues, reorder buffer and operator state together, in events.
    memory: int | None = None
    # The node, if it is its memory and not the query's requirement that sets the bound.
    device: str = ""
    lossy: bool = False
    # The most events that one input queue, or the output queue, holds.
    queue: int = 1 << 18
    # The time to live: how many notifications may overtake a waiting event.
    starvation_bound: int = 100
    # How many events may overtake a waiting one, if a bounded unit has to put them back in order.
    lead: int | None = None
    # The inputs are files and nobody waits for a result, so keeping order is worth more than urgency.
    unhurried: bool = False
    # Whether its input channels are fed by files' readers, of which one may be far ahead of another.
    skewed: bool = False
    # Serve strictly in order of arrival, as an engine without priorities would.
    fifo: bool = False
    # No stage that feeds this unit is split over several units, whose events could meet in any order.
    single_path: bool = False
    # Only in a live run, where events may come late and a failure must stay where it is.
    timekeeping: Timekeeping | None = None
    # Whether other units run the same stage.
    is_copy: bool = False
    # For each input channel a number, shared by those that carry the same devices. Empty if not known.
    homes: tuple[int, ...] = ()
    # Whether each stream brings its events in order, so that they tell the devices' times themselves.
    sorted_input: bool = False
    # Only in a run that saves no state.
    crew: Crew | None = None

    @property
    def keeps_arrival_order(self) -> bool:
        return self.fifo or self.unhurried or self.lead == 0


def limits_by_stage(plan: Plan, *, live: bool = False) -> dict[str, Limits]:
    """Latency and priority pass up to all that feeds a query. Memory binds each of the query's own units.

    A unit sheds only if every query that it serves allows that.
    """
    served: dict[str, list[Query]] = {stage.id: [] for stage in plan.stages}
    owners: dict[str, list[Query]] = {stage.id: [] for stage in plan.stages}
    for query in plan.queries:
        for stage in upstream([query.stage]):
            served[stage.id].append(query)
        for stage in plan.own_stages[query.name]:
            owners[stage.id].append(query)
    timekeeping = map_devices(plan).stages if live else {}
    return {
        stage.id: _limits(
            plan.priorities[stage.id], served[stage.id], owners[stage.id], timekeeping.get(stage.id)
        )
        for stage in plan.stages
    }


def _limits(
    priority: int, served: list[Query], owners: list[Query], timekeeping: Timekeeping | None
) -> Limits:
    latencies = [query.qos.latency_ms for query in served if query.qos.latency_ms is not None]
    bounds = [
        (query.qos.memory_events, query.name) for query in owners if query.qos.memory_events is not None
    ]
    memory, name = min(bounds) if bounds else (None, next((query.name for query in owners or served), ""))
    return Limits(
        query=name,
        priority=priority,
        latency=round(min(latencies) * MILLISECOND) if latencies else None,
        memory=memory,
        lossy=bool(served) and all(query.qos.shed for query in served),
        timekeeping=timekeeping,
    )
