"""Places an application on a topology."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gridcep.model.errors import ProgramError
from gridcep.model.topology import Topology
from gridcep.placement.conflicts import Unplaceable, refusal
from gridcep.placement.copies import splittable
from gridcep.placement.demands import Demand, has_state, settle_demands
from gridcep.placement.deployment import Deployment, Endpoint, PlacedUnit, Routing
from gridcep.placement.expansion import Expansion, Groups, Setting
from gridcep.placement.network import Indices, Network
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.pins import match_pins
from gridcep.placement.problem import Problem, Solution, Status
from gridcep.placement.solve import solve
from gridcep.plan.graph import Plan
from gridcep.plan.ties import divisible_stages
from gridcep.state.manifest import Manifest

# Copies are not tried where units times nodes would pass this.
_MOST_CHOICES = 5_000_000
# Each unit gets this much of its node's spare memory, if that takes no more than this share of it in all.
_AMPLE_QUEUE, _SPARE_FOR_QUEUES = 1_024, 0.01


@dataclass(frozen=True, eq=False)
class Placed:
    """A deployment with the problem that it solves, whose first tasks are its units."""

    deployment: Deployment
    problem: Problem
    solution: Solution


def place_application(
    plan: Plan,
    topology: Topology,
    *,
    demands: Mapping[str, Demand] | None = None,
    method: str = Method.AUTO,
    time_limit: float | None = None,
    previous: Deployment | None = None,
    without_nodes: Collection[str] = (),
    wanted: Collection[str] = (),
) -> Deployment:
    """Raises RequirementError if no placement is found.

    Without a `time_limit` the search does a fixed amount of work, so the same input gives the same
    deployment. `demands` are measured ones, by stage id. The `wanted` queries get a consumer even if the
    topology names none. Units of `previous` keep their names, and as many as can keep their nodes.
    """
    setting = make_setting(plan, topology, demands or {}, without_nodes, wanted)
    budget = Budget.fixed_work() if time_limit is None else Budget.of(time_limit)
    return place_setting(setting, Method(method), budget, previous).deployment


def make_setting(
    plan: Plan,
    topology: Topology,
    measured: Mapping[str, Demand],
    without_nodes: Collection[str] = (),
    wanted: Collection[str] = (),
) -> Setting:
    if not plan.queries:
        raise ProgramError("The application has no query to place.")
    network = Network(topology)
    demands = settle_demands(plan, measured, topology.demands)
    pins = match_pins(plan, topology, wanted)
    return Setting(plan, network, pins, demands, network.without(without_nodes), Objective.COST)


def place_setting(
    setting: Setting, method: Method, budget: Budget, previous: Deployment | None = None
) -> Placed:
    nodes = {unit.name: unit.node for unit in previous.units} if previous else {}
    if previous and (groups := _earlier_groups(setting, previous)):
        expansion = Expansion(setting, groups, nodes)
        solution = solve(expansion.problem, method, budget.part(0.7))
        if solution.placement is not None:
            return _placed(expansion, solution, solution.placement)

    attempts = []
    choices = _ways_to_copy(setting)
    for number, groups in enumerate(choices):
        expansion = Expansion(setting, groups, nodes)
        attempts.append(
            (expansion, solve(expansion.problem, method, budget.part(0.7 if choices[number + 1 :] else 0.9)))
        )
        # Copies cost only the memory of their queues, so without a limit on that, fewer cannot do better.
        if attempts[-1][1].status is Status.OPTIMAL and np.isinf(setting.network.memory).all():
            break
    expansion, solution = _best(attempts)
    if solution.placement is None:
        raise _refusal(attempts, solution, method, budget)
    groups, spots = expansion.merged(solution.placement)
    merged = Expansion(setting, groups, nodes)
    units = [spots[copy.stage.id, copy.producers[0] if copy.producers else ""] for copy in merged.copies]
    return _placed(
        merged, solution, np.array([*units, *solution.placement[len(expansion.copies) :]], np.int64)
    )


def _ways_to_copy(setting: Setting) -> list[Groups]:
    """From a copy of all that can be copied, by way of the filters alone, to none."""
    plan, producers = setting.plan, setting.pins.producers
    sources = {stage: pinned.nodes for stage, pinned in producers.items()}
    ways: list[Groups] = []
    for way in (*(splittable(plan, producers, keyed=own) for own in (divisible_stages(plan), ())), sources):
        groups: Groups = {stage: [(node,) for node in nodes] for stage, nodes in way.items()}
        small = sum(map(len, way.values())) * len(setting.network) <= _MOST_CHOICES
        if groups not in ways and (small or way is sources):
            ways.append(groups)
    return ways


def _earlier_groups(setting: Setting, previous: Deployment) -> Groups | None:
    """The units as they were, if they still fit the plan: a unit's state can move, but not be divided."""
    possible = splittable(setting.plan, setting.pins.producers, keyed={s.id for s in setting.plan.stages})
    groups: dict[str, list[tuple[str, ...]]] = {}
    for unit in previous.units:
        if unit.producers and unit.stage in possible:
            groups.setdefault(unit.stage, []).append(unit.producers)
    for source in setting.plan.sources:
        groups.setdefault(source.id, [(producer,) for producer in possible[source.id]])
    for stage in setting.plan.stages:
        if stage.id in groups:
            served = sorted(producer for group in groups.get(stage.id, ()) for producer in group)
            if served != sorted(possible[stage.id]) or any(
                source.id not in groups for source in stage.inputs
            ):
                return None
    return groups


def _best(attempts: list[tuple[Expansion, Solution]]) -> tuple[Expansion, Solution]:
    """The cheapest. It is proven only if every way to copy was settled."""
    expansion, best = min(
        attempts, key=lambda pair: math.inf if pair[1].cost is None else round(pair[1].cost, 7)
    )
    bounds = [solution.bound or 0.0 for _, solution in attempts if solution.status is not Status.INFEASIBLE]
    if best.cost is None:
        return expansion, Solution(Status.UNKNOWN if bounds else Status.INFEASIBLE)
    proven = best.status is Status.OPTIMAL and min(bounds) >= best.cost - 1e-6
    return expansion, replace(best, status=Status.OPTIMAL if proven else Status.FEASIBLE, bound=min(bounds))


def _refusal(
    attempts: list[tuple[Expansion, Solution]], overall: Solution, method: Method, budget: Budget
) -> Unplaceable:
    """Explains by the most copies that memory allows, since that way comes nearest to any other limit."""
    problems = [expansion.problem for expansion, _ in attempts]
    if overall.status is Status.INFEASIBLE:
        for problem in problems[:-1]:
            capacity = replace(problem.capacity, bandwidth=np.full_like(problem.capacity.bandwidth, np.inf))
            bare = replace(problem, capacity=capacity, latency_bounds=(), traffic_bounds=())
            if solve(bare, Method.AUTO, replace(budget.part(0.2), repeatable=True)).placement is not None:
                return refusal(problem, overall, method, budget)
    return refusal(problems[-1], overall, method, budget)


def _placed(expansion: Expansion, solution: Solution, placement: Indices) -> Placed:
    setting, problem = expansion.setting, expansion.problem
    names = [task.name for task in problem.tasks]
    latencies = problem.latencies(placement).tolist()
    outputs = {
        q.name: tuple(names[task] for task in expansion.by_stage[q.stage.id]) for q in setting.plan.queries
    }
    consumers = tuple(
        Endpoint(query, setting.network.names[placement[task]], outputs[query], latencies[task])
        for task, (query, _) in enumerate(expansion.consumers, start=len(expansion.copies))
    )
    routings = []
    for source in setting.plan.sources:
        tasks, pinned = expansion.by_stage[source.id], setting.pins.producers[source.id]
        unit_of = {expansion.copies[task].producers[0]: names[task] for task in tasks}
        units = tuple(unit_of[node] for node in pinned.nodes)
        routings.append(Routing(source.name, pinned.nodes, units, pinned.key, dict(pinned.assign)))
    cost = problem.cost(placement)
    bound = min(cost, solution.bound or 0.0)
    placed = _units(expansion, placement)
    status, manifest = solution.status.value, Manifest.of(setting.plan)
    deployment = Deployment(placed, tuple(routings), consumers, outputs, status, cost, bound, manifest)
    return Placed(deployment, problem, Solution(solution.status, placement, cost, bound))


def _units(expansion: Expansion, placement: Indices) -> tuple[PlacedUnit, ...]:
    setting, tasks = expansion.setting, expansion.problem.tasks
    units = []
    for number, (copy, limit) in enumerate(
        zip(expansion.copies, _memory_limits(expansion, placement), strict=True)
    ):
        demand = setting.demands[copy.stage.id]
        units.append(
            PlacedUnit(
                name=tasks[number].name,
                stage=copy.stage.id,
                node=setting.network.names[placement[number]],
                inputs=tuple(tuple(tasks[task].name for task in port) for port in copy.inputs),
                memory=int(tasks[number].memory),
                memory_limit=limit,
                time_ms=demand.time_ms,
                busy_ms=demand.busy_ms,
                producers=copy.producers,
            )
        )
    return tuple(units)


def _memory_limits(expansion: Expansion, placement: Indices) -> list[int | None]:
    """Shares out each node's spare memory. State is harder to foresee than queues, so it gets more."""
    setting, copies = expansion.setting, expansion.copies
    nodes, needs = placement[: len(copies)], expansion.problem.use[: len(copies), 0]
    claims = np.maximum(needs, 1) * [4 if has_state(copy.stage) else 1 for copy in copies]
    spare = np.maximum(setting.network.memory[nodes] - np.bincount(nodes, needs)[nodes], 0)
    shares = spare * claims / np.bincount(nodes, claims)[nodes]
    # Beside a large state, a queue's share could be so small that events would move a few at a time.
    least = np.minimum(_AMPLE_QUEUE, _SPARE_FOR_QUEUES * spare / np.bincount(nodes)[nodes])
    lifts = np.maximum(least - shares, 0)
    limits = needs + np.floor(shares * (1 - np.bincount(nodes, lifts)[nodes] / np.maximum(spare, 1)) + lifts)
    limits = np.minimum(limits, [setting.memory_bounds.get(copy.stage.id, np.inf) for copy in copies])
    return [int(limit) if math.isfinite(limit) else None for limit in limits]
