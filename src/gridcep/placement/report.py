"""A solved problem as plain data, which the JSON, the tables and the picture all show."""

import math
from typing import Any, TypeAlias

import numpy as np

from gridcep.placement.network import Indices
from gridcep.placement.problem import Problem, Solution

Json: TypeAlias = dict[str, Any]


def report(problem: Problem, solution: Solution) -> Json:
    """Nodes and links that the placement does not use are left out."""
    head = {"status": solution.status.value, "cost": _plain(solution.cost), "bound": _plain(solution.bound)}
    if (placement := solution.placement) is None:
        return head | {"placement": {}}
    names = problem.network.names
    spots = [(task, names[node]) for task, node in zip(problem.tasks, placement, strict=True)]
    return head | {
        "placement": {task.name: node for task, node in spots if task.is_operator},
        "objective": problem.objective.value,
        "moved": [
            problem.tasks[task].name for task, node in problem.previous.items() if placement[task] != node
        ],
        "nodes": _nodes(problem, placement),
        "links": _links(problem, placement),
        "consumers": _consumers(problem, placement),
    }


def _nodes(problem: Problem, placement: Indices) -> Json:
    network, loads = problem.network, problem.node_loads(placement)
    nodes: dict[int, Json] = {
        node: {
            "operators": [],
            "producers": [],
            "consumers": [],
            "memory_used": _plain(loads[node, 0]),
            "memory": _plain(network.memory[node]),
            "cpu_load": _plain(loads[node, 1] / network.cpu[node]),
        }
        for node in np.unique(placement).tolist()
    }
    for number, task in enumerate(problem.tasks):
        role = "operators" if task.is_operator else "consumers" if problem.feeders[number] else "producers"
        nodes[int(placement[number])][role].append(task.name)
    return {network.names[node]: entry for node, entry in nodes.items()}


def _links(problem: Problem, placement: Indices) -> list[Json]:
    channels = problem.link_loads(placement, np.ones(len(problem.edges)))
    traffic = problem.link_loads(placement, problem.traffic)
    return [
        {
            "a": link.a,
            "b": link.b,
            "latency_ms": link.latency_ms,
            "channels": int(channels[number]),
            "traffic_bps": _plain(traffic[number]),
            "bandwidth_bps": link.bandwidth_bps,
        }
        for number, link in enumerate(problem.network.links)
        if channels[number]
    ]


def _consumers(problem: Problem, placement: Indices) -> list[Json]:
    latencies = problem.latencies(placement)
    return [
        {
            "name": task.name,
            "node": problem.network.names[placement[number]],
            "latency_ms": _plain(latencies[number]),
            "latency_bound_ms": _plain(problem.deadlines[number]),
        }
        for number, task in enumerate(problem.tasks)
        if problem.feeders[number] and not problem.readers[number]
    ]


def _plain(value: float | None) -> float | None:
    return None if value is None or math.isinf(value) else round(float(value), 9)
