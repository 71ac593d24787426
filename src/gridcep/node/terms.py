"""Translates the queries' QoS into the terms that each unit works under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gridcep.model.events import DEFAULT_PRIORITY
from gridcep.model.time import MILLISECOND
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.plan.stage import Stage


@dataclass(frozen=True)
class Terms:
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
    patience: int = 100
    # How many events may overtake a waiting one, if a bounded unit has to put them back in order.
    lead: int | None = None
    # The inputs are files and nobody waits for a result, so keeping order is worth more than urgency.
    unhurried: bool = False
    # Serve strictly in order of arrival, as an engine without priorities would.
    fifo: bool = False
    # No stage that feeds this unit is split over several units, whose events could meet in any order.
    single_path: bool = False


def terms_by_stage(plan: Plan) -> dict[str, Terms]:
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
    return {
        stage.id: _terms(plan.priorities[stage.id], served[stage.id], owners[stage.id])
        for stage in plan.stages
    }


def with_leads(
    terms: Mapping[str, Terms], stages: Mapping[str, Stage], senders: Mapping[str, Sequence[str]]
) -> dict[str, Terms]:
    """Keeps urgent events from filling a bounded unit that needs the routine ones first.

    All three are by unit, and `terms` has senders first. The lead halves at each unit on the way up,
    so that all overtaking on a path takes at most half of the bound.
    """
    leads: dict[str, int] = {}
    for name, own in reversed([*terms.items()]):
        if stages[name].needs_order and own.memory is not None and (own.unhurried or not own.lossy):
            leads[name] = min(0 if own.unhurried else own.memory // 8, leads.get(name, own.memory))
        if name in leads:
            half = leads[name] // 2
            leads |= {sender: min(half, leads.get(sender, half)) for sender in senders[name]}
    return {name: replace(own, lead=leads[name]) if name in leads else own for name, own in terms.items()}


def _terms(priority: int, served: list[Query], owners: list[Query]) -> Terms:
    latencies = [query.qos.latency_ms for query in served if query.qos.latency_ms is not None]
    bounds = [
        (query.qos.memory_events, query.name) for query in owners if query.qos.memory_events is not None
    ]
    memory, name = min(bounds) if bounds else (None, next((query.name for query in owners or served), ""))
    return Terms(
        query=name,
        priority=priority,
        latency=round(min(latencies) * MILLISECOND) if latencies else None,
        memory=memory,
        lossy=bool(served) and all(query.qos.shed for query in served),
    )
