"""Expands a plan to units, and translates them and the queries' QoS into a placement problem."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from gridcep.model.errors import RequirementError
from gridcep.model.time import SECOND
from gridcep.placement.demands import Demand, stage_labels
from gridcep.placement.network import Indices, Mask, Network
from gridcep.placement.options import Objective
from gridcep.placement.pins import Pins
from gridcep.placement.problem import Bound, Capacity, Edge, Problem, Task
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.plan.stage import Stage

# The events that a stage's queues need. Its copies share them, but each needs one in and one out.
QUEUE_EVENTS = 8
_LEAST_QUEUE_EVENTS = 2
# Even results that a sample never showed should not travel for nothing.
_LEAST_WEIGHT = 1e-3

# For a stage that runs as several units, the producers that each serves.
Groups: TypeAlias = Mapping[str, list[tuple[str, ...]]]


@dataclass(frozen=True)
class Flow:
    """What enters or leaves a stage."""

    # Events for each raw event of a stream.
    weight: float
    # Events per second; 0 if no rate is stated.
    rate: float
    # How long, in microseconds, its events may wait to be put in order.
    lateness: int
    # The node of a table, if nothing but tables lies upstream.
    table_node: str | None


@dataclass(frozen=True, eq=False)
class Setting:
    """All that is given. `hosts` are the nodes that are alive; the others only pass messages on."""

    plan: Plan
    network: Network
    pins: Pins
    demands: Mapping[str, Demand]
    hosts: Mask
    objective: Objective

    @cached_property
    def labels(self) -> dict[str, str]:
        return stage_labels(self.plan)

    @cached_property
    def flows(self) -> dict[str, tuple[Flow, Flow]]:
        """Into and out of each stage."""
        flows: dict[str, tuple[Flow, Flow]] = {}
        for stage in self.plan.stages:
            flow = self._inflow(stage, [flows[source.id][1] for source in stage.inputs])
            kept = self.demands[stage.id].selectivity
            weight, rate = max(_LEAST_WEIGHT, flow.weight * kept), flow.rate * kept
            flows[stage.id] = (
                flow,
                Flow(weight, rate, 0 if stage.needs_order else flow.lateness, flow.table_node),
            )
        return flows

    def _inflow(self, stage: Stage, inputs: list[Flow]) -> Flow:
        if isinstance(stage, Source):
            producers = self.pins.producers[stage.id]
            return Flow(
                1.0, producers.rate or 0.0, stage.lateness, producers.nodes[0] if stage.is_table else None
            )
        streams = [flow for flow in inputs if flow.table_node is None] or inputs
        weight, lateness = max(flow.weight for flow in streams), max(flow.lateness for flow in streams)
        return Flow(weight, sum(flow.rate for flow in streams), lateness, streams[0].table_node)

    @cached_property
    def memory_bounds(self) -> dict[str, int]:
        """By stage id. Refuses a bound that the stage's state is known to pass, unless it may shed."""
        bounds: dict[str, int] = {}
        for query in self.plan.queries:
            if (limit := query.qos.memory_events) is None:
                continue
            for stage in self.plan.own_stages[query.name]:
                bounds[stage.id] = min(limit, bounds.get(stage.id, limit))
                demand = self.demands[stage.id]
                if demand.memory > limit and not (demand.memory_is_guess or query.qos.shed):
                    raise RequirementError(
                        f"{query.name} needs memory <= {limit} events, but {self.labels[stage.id]} holds "
                        f"{demand.memory}. With its queues, {demand.memory + QUEUE_EVENTS} would work.",
                        query.qos.place,
                    )
        return bounds

    def nearest_host(self, name: str) -> int:
        return self.network.nearest(self.network.index[name], self.hosts)


@dataclass(frozen=True)
class Copy:
    """A unit that is yet to be placed."""

    stage: Stage
    producers: tuple[str, ...]
    # Its part of the stage's events.
    share: float
    inputs: tuple[tuple[int, ...], ...]


class Expansion:
    """The problem's tasks are `copies` and then `consumers`, in their order."""

    def __init__(self, setting: Setting, groups: Groups, previous: Mapping[str, str] | None = None) -> None:
        """`previous` has the node of each unit by its name."""
        self.setting, self.groups = setting, groups
        self.copies: list[Copy] = []
        self.by_stage: dict[str, list[int]] = defaultdict(list)
        for stage in setting.plan.stages:
            self._add_copies(stage)
        self.consumers = [(query, node) for query, nodes in setting.pins.consumers.items() for node in nodes]
        self.problem = self._problem(previous or {})

    def outputs(self, query: str) -> list[int]:
        return self.by_stage[self.setting.plan.query(query).stage.id]

    def merged(self, placement: Indices) -> tuple[Groups, dict[tuple[str, str], int]]:
        """Joins copies that share a node and feed the same units. Gives each producer's node, by stage."""
        leaders = list(range(len(self.problem.tasks)))
        groups, nodes = {}, {}
        for stage in reversed(self.setting.plan.stages):
            alike: dict[object, list[int]] = defaultdict(list)
            for task in self.by_stage[stage.id]:
                readers = frozenset(leaders[reader] for reader in self.problem.readers[task])
                members = alike[task if isinstance(stage, Source) else (placement[task], readers)]
                members.append(task)
                leaders[task] = members[0]
                for producer in self.copies[task].producers or ("",):
                    nodes[stage.id, producer] = int(placement[task])
            if stage.id in self.groups:
                groups[stage.id] = [
                    tuple(producer for task in members for producer in self.copies[task].producers)
                    for members in alike.values()
                ]
        return groups, nodes

    def _add_copies(self, stage: Stage) -> None:
        groups = self.groups.get(stage.id, [()])
        total = sum(map(len, groups))
        number = {producer: i for i, group in enumerate(groups) for producer in group}
        ports: list[list[list[int]]] = [[[] for _ in stage.inputs] for _ in groups]
        for port, source in enumerate(stage.inputs):
            for task in self.by_stage[source.id]:
                ports[number[self.copies[task].producers[0]] if total else 0][port].append(task)
        for group, inputs in zip(groups, ports, strict=True):
            self.by_stage[stage.id].append(len(self.copies))
            self.copies.append(
                Copy(stage, group, len(group) / total if total else 1.0, tuple(map(tuple, inputs)))
            )

    def _problem(self, previous: Mapping[str, str]) -> Problem:
        setting, network = self.setting, self.setting.network
        tasks = [self._task(copy) for copy in self.copies]
        edges = [
            self._edge(tail, head)
            for head, copy in enumerate(self.copies)
            for port in copy.inputs
            for tail in port
            # A table is sent once, and is on no event's path.
            if self._is_table(tail) == self._is_table(head)
        ]
        for query, node in self.consumers:
            edges += [self._edge(tail, len(tasks)) for tail in self.outputs(query)]
            tasks.append(Task(query, pin=setting.nearest_host(node), is_operator=False))
        stayers = {
            number: network.index[previous[task.name]]
            for number, task in enumerate(tasks)
            if task.pin is None and previous.get(task.name) in network.index
        }
        bounds = self._latency_bounds(), self._traffic_bounds(edges)
        graph = tuple(tasks), tuple(edges)
        return Problem(
            network, Capacity.of(network), *graph, *bounds, setting.objective, stayers, setting.hosts
        )

    def _is_table(self, task: int) -> bool:
        return self.setting.flows[self.copies[task].stage.id][0].table_node is not None

    def _task(self, copy: Copy) -> Task:
        setting, stage = self.setting, copy.stage
        demand, (inflow, _) = setting.demands[stage.id], setting.flows[stage.id]
        waiting = inflow.rate * inflow.lateness / SECOND if stage.needs_order else 0
        memory = math.ceil((demand.memory + waiting) * copy.share)
        memory += max(_LEAST_QUEUE_EVENTS, math.ceil(QUEUE_EVENTS * copy.share))
        node = copy.producers[0] if isinstance(stage, Source) else inflow.table_node
        return Task(
            setting.labels[stage.id] + (f"@{copy.producers[0]}" if copy.share < 1 else ""),
            demand.time_ms,
            min(memory, setting.memory_bounds.get(stage.id, memory)),
            load=inflow.rate * copy.share * demand.busy_ms / 1000,
            weight=inflow.weight * copy.share,
            pin=None if node is None else setting.nearest_host(node),
            is_operator=not isinstance(stage, Source),
        )

    def _edge(self, tail: int, head: int) -> Edge:
        copy = self.copies[tail]
        _, outflow = self.setting.flows[copy.stage.id]
        bits = 8 * self.setting.demands[copy.stage.id].event_bytes
        return Edge(tail, head, outflow.weight * copy.share, outflow.rate * copy.share * bits)

    def _consumer_tasks(self, query: str) -> list[int]:
        return [len(self.copies) + i for i, (name, _) in enumerate(self.consumers) if name == query]

    def _latency_bounds(self) -> tuple[Bound, ...]:
        return tuple(
            Bound(query.name, tuple(self._consumer_tasks(query.name)), query.qos.latency_ms, query.qos.place)
            for query in self.setting.plan.queries
            if query.qos.latency_ms is not None
        )

    def _traffic_bounds(self, edges: list[Edge]) -> tuple[Bound, ...]:
        bounds = []
        for query in self.setting.plan.queries:
            if query.qos.bandwidth_bps is not None:
                tasks = {task for stage in upstream([query.stage]) for task in self.by_stage[stage.id]}
                tasks.update(self._consumer_tasks(query.name))
                members = tuple(number for number, edge in enumerate(edges) if edge.head in tasks)
                bounds.append(Bound(query.name, members, query.qos.bandwidth_bps, query.qos.place))
        return tuple(bounds)
