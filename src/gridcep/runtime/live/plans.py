"""What a plan asks of a live server: its ways in and out, its pace, and which streams meet."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from gridcep.model.time import MILLISECOND
from gridcep.model.types import TIMESTAMP
from gridcep.node.ends import result_schema
from gridcep.plan.basic import Source
from gridcep.plan.devices import map_devices
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.intake import SIDE_SCHEMA
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import StreamTerms
from gridcep.runtime.reach import is_built_in

# An urgent event may wait for one slice in its broker, and for the reading of the other inputs.
_SLICES_PER_BOUND = 8
_SHORTEST_SLICE, _LONGEST_SLICE = 5 * MILLISECOND, 250 * MILLISECOND


def live_sources(plan: Plan) -> dict[str, Source]:
    """Those that take events from outside, by name in lower case."""
    return {
        source.name.casefold(): source
        for source in plan.sources
        if not is_built_in(source) and (source.time_column is not None or not source.is_table)
    }


def output_schemas(plan: Plan, rules: Rules) -> dict[str, pa.Schema]:
    """Without those that are provisional, which must not become the header of a file."""
    awaited = rules.awaited(plan)
    known = (
        query
        for query in plan.queries
        if awaited is None or awaited.name.casefold() not in streams_read(query)
    )
    results = {query.name: result_schema(query) for query in known}
    return {**results, REJECTS: SIDE_SCHEMA, LATE: SIDE_SCHEMA}


def streams_read(query: Query) -> set[str]:
    return {stage.name.casefold() for stage in upstream([query.stage]) if isinstance(stage, Source)}


def without_tables(plan: Plan, tables: set[str]) -> Plan:
    sources = tuple(source for source in plan.sources if source.name.casefold() not in tables)
    return replace(
        plan, sources=sources, queries=tuple(q for q in plan.queries if not streams_read(q) & tables)
    )


def time_slice(plan: Plan) -> int | None:
    """How long the engine works before the sources are read again. None if no query would gain by it."""
    bounds = [query.qos.latency_ms for query in plan.queries if query.qos.latency_ms is not None]
    if not bounds:
        may_shed = any(query.qos.shed for query in plan.queries)
        return _LONGEST_SLICE if may_shed or _has_mixed_priorities(plan) else None
    return round(min(max(min(bounds) * MILLISECOND / _SLICES_PER_BOUND, _SHORTEST_SLICE), _LONGEST_SLICE))


def shared_streams(plan: Plan) -> set[str]:
    """Those whose urgent events come among routine ones, or feed routine queries too."""
    found = {name for name, source in live_sources(plan).items() if source.priority_expr is not None}
    ranks: dict[str, set[tuple[int, float | None]]] = {}
    for query in plan.queries:
        for name in streams_read(query):
            ranks.setdefault(name, set()).add((plan.priorities[query.stage.id], query.qos.latency_ms))
    return found | {name for name, own in ranks.items() if len(own) > 1}


def _has_mixed_priorities(plan: Plan) -> bool:
    stages = upstream(query.stage for query in plan.queries)
    by_event = any(isinstance(stage, Source) and stage.priority_expr is not None for stage in stages)
    return by_event or len({plan.priorities[stage.id] for stage in stages}) > 1


def _waits_for_time(query: Query) -> bool:
    return not all(stage.stateless for stage in upstream([query.stage]))


def stream_terms(plan: Plan, sources: Mapping[str, Source]) -> dict[str, StreamTerms]:
    meetings = {frozenset(streams_read(query) & sources.keys()) for query in plan.queries}
    waits = {
        frozenset(streams_read(query) & sources.keys()) for query in plan.queries if _waits_for_time(query)
    }
    terms, keys = {}, map_devices(plan).keys
    for name, source in sources.items():
        peers = frozenset[str]().union(*(meeting for meeting in meetings if name in meeting)) - {name}
        companions = peers.intersection(*(meeting for meeting in waits if name in meeting))
        time = source.time_column
        is_clock_time = time is None or source.input_schema.field(time).type == TIMESTAMP
        terms[name] = StreamTerms(
            source.lateness, peers, is_clock_time, companions, None if source.is_table else source, keys[name]
        )
    return terms
