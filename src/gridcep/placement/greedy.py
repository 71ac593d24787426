"""The greedy method of the QoS paper.

For each producer in turn, the operators that its events reach get their best placement on the nodes
between it and the consumer. An operator placed earlier stays where it is, even off that path.
"""

from dataclasses import replace

import numpy as np

from gridcep.placement.network import Indices, Mask
from gridcep.placement.options import Budget, Objective
from gridcep.placement.problem import Capacity, Problem
from gridcep.placement.search import search


def greedy(problem: Problem, budget: Budget) -> Indices | None:
    """Knows the paper's cost and the capacity of nodes; any other limit can only make it fail."""
    placed = {number: task.pin for number, task in enumerate(problem.tasks) if task.pin is not None}
    room = problem.room.copy()
    np.subtract.at(room, np.array(list(placed.values()), np.int64), problem.use[list(placed)])
    producers = [task for task, feeders in enumerate(problem.feeders) if not feeders]
    for producer in sorted(producers, key=lambda task: problem.tasks[task].pin is None):
        reached = _reached(problem, producer)
        if all(task in placed for task in reached):
            continue
        memory, cpu = np.maximum(room.T, 0)
        capacity = Capacity(memory, cpu, problem.capacity.bandwidth)
        part = _subproblem(replace(problem, capacity=capacity), reached, placed)
        found = search(part, budget, exact=True).placement if budget.left else None
        if found is None:
            return None
        for task, node in zip(reached, found.tolist(), strict=True):
            if task not in placed:
                placed[task] = node
                room[node] -= problem.use[task]
    placement = np.array([placed[task] for task in range(len(problem.tasks))], np.int64)
    return placement if problem.admits(placement) else None


def _reached(problem: Problem, producer: int) -> list[int]:
    reached, seen = [producer], {producer}
    for task in reached:
        fresh = [reader for reader in dict.fromkeys(problem.readers[task]) if reader not in seen]
        seen.update(fresh)
        reached += fresh
    return reached


def _subproblem(problem: Problem, reached: list[int], placed: dict[int, int]) -> Problem:
    number = {task: i for i, task in enumerate(reached)}
    tasks = tuple(
        replace(problem.tasks[task], pin=placed[task], memory=0, load=0)
        if task in placed
        else problem.tasks[task]
        for task in reached
    )
    edges = tuple(
        replace(edge, tail=number[edge.tail], head=number[edge.head], traffic_bps=0)
        for edge in problem.edges
        if edge.tail in number
    )
    hosts = _path_nodes(problem, reached)
    return Problem(problem.network, problem.capacity, tasks, edges, objective=Objective.COST, hosts=hosts)


def _path_nodes(problem: Problem, reached: list[int]) -> Mask | None:
    """With several consumers, the paths to all that the producer reaches. Without pinned ends, any node."""
    start = problem.tasks[reached[0]].pin
    last = (task for task in reached if not problem.readers[task])
    ends = [pin for task in last if (pin := problem.tasks[task].pin) is not None]
    if start is None or not ends:
        return problem.hosts
    hosts = np.zeros(len(problem.network), bool)
    for end in ends:
        hosts[problem.network.path(start, end)] = True
    return hosts if problem.hosts is None else hosts & problem.hosts
