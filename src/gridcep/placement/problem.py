"""The placement problem of the QoS paper, with further limits and objectives, and what a placement gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from graphlib import TopologicalSorter

import numpy as np

from gridcep.model.errors import Place
from gridcep.placement.network import Floats, Indices, Mask, Network
from gridcep.placement.options import Objective

# A limit still counts as kept when it is passed by this share, which is rounding.
SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Task:
    """An operator, a producer or a consumer."""

    name: str
    time: float = 0.0
    memory: float = 0.0
    # The share of a reference node's time that it takes.
    load: float = 0.0
    # How much its time counts in the cost.
    weight: float = 1.0
    pin: int | None = None
    # False for a producer or consumer.
    is_operator: bool = True


@dataclass(frozen=True)
class Edge:
    tail: int
    head: int
    weight: float = 1.0
    traffic_bps: float = 0.0


@dataclass(frozen=True)
class Bound:
    """A query's limit on the latency to some tasks, or on the traffic of some edges over any link."""

    name: str
    members: tuple[int, ...]
    limit: float
    place: Place | None = None


@dataclass(frozen=True, eq=False)
class Capacity:
    """Each node's memory and CPU coefficient, and each link's bandwidth. Infinite is unbounded."""

    memory: Floats
    cpu: Floats
    bandwidth: Floats

    @staticmethod
    def of(network: Network) -> "Capacity":
        return Capacity(network.memory, network.cpu, network.bandwidth)


class Status(StrEnum):
    OPTIMAL = "optimal"
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Solution:
    status: Status
    # The node of each task.
    placement: Indices | None = None
    cost: float | None = None
    bound: float | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """The edges form no cycle."""

    network: Network
    capacity: Capacity
    tasks: tuple[Task, ...]
    edges: tuple[Edge, ...]
    latency_bounds: tuple[Bound, ...] = ()
    traffic_bounds: tuple[Bound, ...] = ()
    objective: Objective = Objective.COST
    # Where tasks were before. As few of them move as can be, whatever that costs.
    previous: Mapping[int, int] = field(default_factory=dict)
    # The nodes that may take tasks without a pin; None is all.
    hosts: Mask | None = None

    @cached_property
    def tails(self) -> Indices:
        return np.array([edge.tail for edge in self.edges], np.int64)

    @cached_property
    def heads(self) -> Indices:
        return np.array([edge.head for edge in self.edges], np.int64)

    @cached_property
    def traffic(self) -> Floats:
        return np.array([edge.traffic_bps for edge in self.edges], float)

    @cached_property
    def times(self) -> Floats:
        return np.array([task.time for task in self.tasks], float)

    @cached_property
    def use(self) -> Floats:
        """Each task's memory and load."""
        return np.array([(task.memory, task.load) for task in self.tasks], float).reshape(-1, 2)

    @cached_property
    def room(self) -> Floats:
        """Each node's memory and the load that it can bear."""
        return np.column_stack([self.capacity.memory, self.capacity.cpu])

    @cached_property
    def feeders(self) -> list[list[int]]:
        feeders: list[list[int]] = [[] for _ in self.tasks]
        for edge in self.edges:
            feeders[edge.head].append(edge.tail)
        return feeders

    @cached_property
    def readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.tasks]
        for edge in self.edges:
            readers[edge.tail].append(edge.head)
        return readers

    @cached_property
    def order(self) -> list[int]:
        """Each task after those that feed it."""
        return list(TopologicalSorter(dict(enumerate(self.feeders))).static_order())

    @cached_property
    def deadlines(self) -> Floats:
        """Each task's tightest latency bound."""
        deadlines = np.full(len(self.tasks), np.inf)
        for bound in self.latency_bounds:
            np.minimum.at(deadlines, list(bound.members), bound.limit)
        return deadlines

    @cached_property
    def link_limits(self) -> list[tuple[Floats, Floats]]:
        """The limits that traffic could reach: what each edge adds, and what each link may carry."""
        limits = [(self.traffic, self.capacity.bandwidth)]
        for bound in self.traffic_bounds:
            limits.append((self.traffic_of(bound), np.full(len(self.network.links), bound.limit)))
        return [(traffic, room) for traffic, room in limits if (room < traffic.sum()).any()]

    def traffic_of(self, bound: Bound) -> Floats:
        return np.where(np.isin(np.arange(len(self.edges)), bound.members), self.traffic, 0.0)

    def node_loads(self, placement: Indices) -> Floats:
        """Laid out like `room`."""
        return np.column_stack([np.bincount(placement, use, len(self.network)) for use in self.use.T])

    def link_loads(self, placement: Indices, traffic: Floats) -> Floats:
        edges, links = self.network.crossings(placement[self.tails], placement[self.heads])
        return np.bincount(links, traffic[edges], len(self.network.links)).astype(float)

    def latencies(self, placement: Indices) -> Floats:
        """For each task, when the slowest path from a producer has passed it."""
        done: Floats = self.times / self.network.cpu[placement]
        for task in self.order:
            if feeders := self.feeders[task]:
                done[task] += (
                    done[feeders] + self.network.distance[placement[feeders], placement[task]]
                ).max()
        return done

    def cost(self, placement: Indices) -> float:
        """The value of the objective."""
        ends = placement[self.tails], placement[self.heads]
        if self.objective is Objective.SLOWEST_PATH:
            return float(self.latencies(placement).max(initial=0))
        if self.objective is Objective.TRAFFIC:
            return float(self.traffic @ self.network.hops[ends])
        processing = np.dot([task.weight for task in self.tasks], self.times / self.network.cpu[placement])
        return float(processing + np.dot([edge.weight for edge in self.edges], self.network.distance[ends]))

    def moves(self, placement: Indices) -> int:
        return sum(int(placement[task]) != node for task, node in self.previous.items())

    def admits(self, placement: Indices) -> bool:
        """Whether every limit is kept."""
        if (self.node_loads(placement) > self.room * SLACK).any():
            return False
        if self.latency_bounds and (self.latencies(placement) > self.deadlines * SLACK).any():
            return False
        return all((self.link_loads(placement, add) <= room * SLACK).all() for add, room in self.link_limits)
