"""A problem's objective as a sum over tasks and edges, which is the form that all searches work on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gridcep.placement.kernels import Spreader
from gridcep.placement.network import Floats, Indices, Mask, Network
from gridcep.placement.options import Objective
from gridcep.placement.problem import SLACK, Problem


@dataclass(frozen=True, eq=False)
class Costs:
    """For the slowest path, which is no such sum, the paper's cost stands in to guide the search."""

    problem: Problem
    # Each task's cost on each node; infinite where it may not run.
    own: Floats
    # An edge costs its weight times the `metric` between its ends, which is at least the sum of `lengths`
    # on the shortest path between them.
    weights: Floats
    metric: Floats
    lengths: Floats
    # What moving a task from its previous node adds to `own`: more than any saving could make up for.
    move_fine: float

    @staticmethod
    def of(problem: Problem, allowed: Mask) -> "Costs":
        network = problem.network
        own: Floats
        if problem.objective is Objective.TRAFFIC:
            own, weights = np.zeros(allowed.shape), problem.traffic
            metric, lengths = network.hops, np.ones(len(network.links))
        else:
            weighted = problem.objective is Objective.COST
            shares = [task.weight if weighted else 1.0 for task in problem.tasks]
            own = np.outer(problem.times * shares, 1 / network.cpu)
            weights = np.array([edge.weight if weighted else 1.0 for edge in problem.edges], float)
            metric, lengths = network.distance, network.latency
        fine = 1 + float(own.max(axis=1).sum() + weights.sum() * metric.max()) if problem.previous else 0.0
        own += fine * moved(problem)
        own[~allowed] = np.inf
        return Costs(problem, own, weights, metric, lengths, fine)

    def stressed(self, tasks: Floats, edges: Floats) -> "Costs":
        """With more weight on the time of some tasks and the length of some edges."""
        extra = np.outer(tasks * self.problem.times, 1 / self.problem.network.cpu)
        return replace(self, own=self.own + extra, weights=self.weights + edges)

    @property
    def use(self) -> Floats:
        return self.problem.use

    def room_left(self, placement: Indices) -> Floats:
        return self.problem.room - self.problem.node_loads(placement)

    @cached_property
    def free(self) -> Indices:
        """The tasks that have a choice."""
        return np.flatnonzero(np.isfinite(self.own).sum(axis=1) > 1)

    @cached_property
    def typical_step(self) -> float:
        """What taking one end of an edge one link further usually costs."""
        step = _mean_positive(self.weights) * _mean_positive(self.lengths)
        return max(
            step, 0.1 * _mean_positive(self.problem.times) * (self.problem.objective is not Objective.TRAFFIC)
        )

    @cached_property
    def adjacency(self) -> tuple[Indices, Indices, Floats]:
        starts, ends, edges = _adjacency(self.problem.tails, self.problem.heads, len(self.own))
        return starts, ends, self.weights[edges]

    @cached_property
    def link_adjacency(self) -> tuple[Indices, Indices]:
        network = self.problem.network
        return _adjacency(network.ends[:, 0], network.ends[:, 1], len(network))[:2]

    def neighbours(self, task: int) -> tuple[Indices, Floats]:
        starts, ends, weights = self.adjacency
        return ends[starts[task] : starts[task + 1]], weights[starts[task] : starts[task + 1]]


def spreader(network: Network, lengths: Floats) -> Spreader:
    near, far, links = network.sweep
    return Spreader(near, far, lengths[links], network.is_tree)


def moved(problem: Problem) -> Mask:
    """For each task and node, whether being there is a move."""
    table = np.zeros((len(problem.tasks), len(problem.network)), bool)
    table[list(problem.previous)] = True
    table[list(problem.previous), list(problem.previous.values())] = False
    return table


def fitting_nodes(problem: Problem) -> Mask:
    """For each task, the nodes that its pin allows and that have room for it beside the pinned tasks."""
    pins = {i: task.pin for i, task in enumerate(problem.tasks) if task.pin is not None}
    tasks, nodes = list(pins), list(pins.values())
    room = problem.room * SLACK
    np.subtract.at(room, np.array(nodes, np.int64), problem.use[tasks])
    allowed: Mask = (problem.use[:, :1] <= room[:, 0]) & (problem.use[:, 1:] <= room[:, 1])
    if problem.hosts is not None:
        allowed &= problem.hosts
    allowed[tasks] = False
    allowed[tasks, nodes] = (room[nodes] >= 0).all(axis=1)
    return allowed


def _adjacency(a: Indices, b: Indices, size: int) -> tuple[Indices, Indices, Indices]:
    """For an undirected graph: where each vertex's list starts, the other ends, and the edges' numbers."""
    here, there = np.concatenate([a, b]), np.concatenate([b, a])
    order = np.argsort(here, kind="stable")
    return np.searchsorted(here[order], np.arange(size + 1)), there[order], order % max(1, len(a))


def _mean_positive(values: Floats) -> float:
    return float(values[values > 0].mean()) if values.any() else 1e-3
