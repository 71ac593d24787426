"""A layout without a topology: each stratum has its own workers, and its keyed stages a replica on each."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gridcep.placement.demands import has_state, stage_labels
from gridcep.placement.deployment import Deployment, PlacedUnit, Routing
from gridcep.plan.basic import Select, Source
from gridcep.plan.devices import PASSED_ON, map_devices
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage
from gridcep.plan.ties import divisible_stages
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.timeline import Arrival

# Unless measured, a stratum is taken to have a third of the work of the one before, as in the paper.
_USUAL_RATIO = 3


def measure_loads(plan: Plan, sample: Iterable[list[Arrival]]) -> dict[str, float]:
    """By stage id, the processor seconds that the sample takes: a stage's rate times its cost per event."""
    runtime = Runtime(plan, lambda query, batch: None, adjust=lambda limits: replace(limits, memory=None))
    runtime.node.stopwatch = time.thread_time
    for arrivals in sample:
        for arrival in arrivals:
            if arrival.batch is not None:
                runtime.push(arrival.source.name, arrival.batch)
            runtime.advance(arrival.source.name, arrival.watermark)
        runtime.node.work()
    return {stage: runtime.node.busy_seconds[stage] for stage in runtime.node.units}


def strata_of(plan: Plan) -> dict[str, int]:
    """For the stages that hold state. The others run where their input arises, which saves a crossing."""
    strata: dict[str, int] = {}
    for query in sorted(plan.queries, key=lambda query: query.stratum):
        for stage in filter(has_state, plan.own_stages[query.name]):
            strata.setdefault(stage.id, query.stratum)
    return strata


def size_strata(plan: Plan, loads: Mapping[str, float], workers: int) -> dict[int, int]:
    """One worker for each stratum; each further one goes to the slowest stratum that it can help."""
    strata, may_split = strata_of(plan), divisible_stages(plan)
    divisible: dict[int, float] = dict.fromkeys(sorted(strata.values()), 0.0)
    whole: dict[int, list[float]] = {level: [] for level in divisible}
    for stage in plan.stages:
        if (level := strata.get(stage.id)) is not None:
            load = loads.get(stage.id, _USUAL_RATIO**-level) + 1e-9
            if stage.id in may_split:
                divisible[level] += load
            else:
                whole[level].append(load)
    sizes = dict.fromkeys(divisible, 1)
    for _ in range(workers - len(sizes)):
        helped = [level for level in sizes if divisible[level] or sizes[level] < len(whole[level])]
        if helped:
            sizes[max(helped, key=lambda at: (divisible[at] + sum(whole[at])) / sizes[at])] += 1
    return sizes


def stratify(
    plan: Plan,
    workers: Sequence[str],
    loads: Mapping[str, float],
    kept: Mapping[str, Sequence[str]] | None = None,
    readers: Mapping[str, Sequence[str]] | None = None,
) -> Layout:
    """The first worker takes the input, or a stream's `readers` do. `kept` has the nodes of some stages."""
    strata, pools = strata_of(plan), pools_of(size_strata(plan, loads, len(workers) - 1), workers)
    labels, may_split = stage_labels(plan), divisible_stages(plan)
    # A bounded unit could be filled by one reader's events while it waits for another's.
    is_bounded = any(query.qos.memory_events is not None for query in plan.queries)
    entries = {} if is_bounded or readers is None else readers
    units: dict[str, list[PlacedUnit]] = {}
    burden = dict.fromkeys(workers, 0.0)
    keyed = []
    for stage in plan.stages:
        senders = [units[source.id] for source in stage.inputs]
        if isinstance(stage, Source):
            nodes = list(entries.get(stage.name, workers[:1]))
        elif stage.id not in strata:
            beside = senders[0] if isinstance(stage, Select) else senders[0][:1]
            nodes = [unit.node for unit in beside]
        elif stage.id in may_split:
            nodes = pools[strata[stage.id]]
        else:
            nodes = [min(pools[strata[stage.id]], key=burden.__getitem__)]
            burden[nodes[0]] += loads.get(stage.id, 1.0)
        nodes = list((kept or {}).get(stage.id, nodes))
        units[stage.id] = _units(stage, labels.get(stage.id, stage.id), nodes, senders)
        if len(nodes) > 1 and stage.id in strata:
            keyed.append(stage.id)
    routings = tuple(
        Routing(s.name, tuple(u.node for u in units[s.id]), tuple(u.name for u in units[s.id]))
        for s in plan.sources
    )
    outputs = {query.name: tuple(unit.name for unit in units[query.stage.id]) for query in plan.queries}
    placed = tuple(unit for stage in units.values() for unit in stage)
    deployment = Deployment(placed, routings, (), outputs, "feasible", 0.0, 0.0)
    # A run over files has readers, and keeps no time by device.
    divided_by = {} if readers else {s: places for s, places in _device_keys(plan).items() if s in keyed}
    nodes_as_workers = {name: name for name in workers}
    return Layout(deployment, nodes_as_workers, tuple(keyed), divided_by=divided_by, sized_for=len(workers))


def _device_keys(plan: Plan) -> dict[str, tuple[int, ...]]:
    """A stage can pass a device's time on to later rules only if one replica has all of its events."""
    found, stages = {}, map_devices(plan).stages
    for stage in plan.stages:
        own = stages[stage.id]
        if PASSED_ON in own.passes_on and 0 < len(own.device) < len(stage.split_keys):
            found[stage.id] = tuple(map(list(stage.split_keys).index, own.device))
    return found


def pools_of(sizes: Mapping[int, int], workers: Sequence[str]) -> dict[int, list[str]]:
    """Strata share workers only if there are too few."""
    others = workers[1:] or workers
    pools, taken = {}, 0
    for level, size in sizes.items():
        pools[level] = [others[(taken + number) % len(others)] for number in range(size)]
        taken += size
    return pools


def _units(stage: Stage, label: str, nodes: list[str], senders: list[list[PlacedUnit]]) -> list[PlacedUnit]:
    units = []
    for number, node in enumerate(nodes):
        heard = [[senders[0][number]]] if isinstance(stage, Select) else senders
        inputs = tuple(tuple(unit.name for unit in port) for port in heard)
        replica = (str(number + 1),) if len(nodes) > 1 else ()
        name = "#".join([label, *replica])
        units.append(PlacedUnit(name, stage.id, node, inputs, 0, None, 0.0, 0.0, replica))
    return units
