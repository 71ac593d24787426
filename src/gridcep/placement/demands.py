"""What each stage of a plan needs: guessed, measured on a sample, or stated in the topology file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.topology import StatedDemand
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

_TEXT_BYTES = 16


@dataclass(frozen=True)
class Demand:
    """Times are those of the reference node."""

    # For an event that comes alone, and for each further one of a batch.
    time_ms: float
    busy_ms: float
    # The events in the operator's state.
    memory: int
    # Results for each event taken in.
    selectivity: float
    # The size of a result.
    event_bytes: float
    memory_is_guess: bool = False


def guess_demand(stage: Stage) -> Demand:
    size = sum(_width(column.type) for column in stage.schema)
    if isinstance(stage, Source):
        return Demand(0.0, 0.0, 0, 1.0, size)
    if has_state(stage):
        return Demand(0.2, 0.002, 100, 0.1, size, memory_is_guess=True)
    return Demand(0.05, 0.0005, 0, 0.5 if _is_filter(stage) else 1.0, size)


def has_state(stage: Stage) -> bool:
    return stage.needs_order or stage.state_bound != "no state"


def stage_labels(plan: Plan) -> dict[str, str]:
    """Readable names by stage id: a stream's own, or the first query's with the operator's kind."""
    labels = {source.id: source.name for source in plan.sources}
    for query, stages in plan.own_stages.items():
        seen: Counter[str] = Counter()
        for stage in stages:
            if stage.id not in labels:
                seen[kind := _kind(stage)] += 1
                labels[stage.id] = f"{query}.{kind}{seen[kind] if seen[kind] > 1 else ''}"
    return labels


def settle_demands(
    plan: Plan, measured: Mapping[str, Demand], stated: Iterable[StatedDemand]
) -> dict[str, Demand]:
    """By stage id. What is stated comes before what was measured, and that before a guess."""
    demands = {stage.id: measured.get(stage.id) or guess_demand(stage) for stage in plan.stages}
    stages = {label: stage for stage, label in stage_labels(plan).items()}
    for query, own in plan.own_stages.items():
        if not isinstance(own[-1], Source):
            stages[query] = max(reversed(own), key=lambda stage: (has_state(stage), _is_filter(stage))).id
    folded = {name.casefold(): stage for name, stage in stages.items()}
    for statement in stated:
        if (stage := folded.get(statement.name.casefold())) is None:
            message = f'The application has no stream, query or operator "{statement.name}".'
            raise ProgramError(message + suggestion(statement.name, stages), statement.place)
        demands[stage] = _as_stated(demands[stage], statement)
    return demands


def _as_stated(demand: Demand, stated: StatedDemand) -> Demand:
    if stated.time_ms is not None:
        demand = replace(demand, time_ms=stated.time_ms, busy_ms=stated.time_ms)
    if stated.memory is not None:
        demand = replace(demand, memory=stated.memory, memory_is_guess=False)
    if stated.selectivity is not None:
        demand = replace(demand, selectivity=stated.selectivity)
    return replace(demand, event_bytes=stated.event_bytes or demand.event_bytes)


def _is_filter(stage: Stage) -> bool:
    return isinstance(stage, Select) and stage.where is not None


def _kind(stage: Stage) -> str:
    if isinstance(stage, Select):
        return "filter" if _is_filter(stage) else "project"
    return stage.kind


def _width(column: pa.DataType) -> int:
    return max(1, column.bit_width // 8) if pa.types.is_primitive(column) else _TEXT_BYTES
