"""What latency is within reach if every task may have whichever of its nodes it likes."""

import numpy as np

from gridcep.placement.costs import spreader
from gridcep.placement.network import Floats, Indices, Mask
from gridcep.placement.problem import SLACK, Problem


def earliest(problem: Problem, allowed: Mask) -> Floats:
    """For each task and node, a lower bound on the latency up to and including that task."""
    spread = spreader(problem.network, problem.network.latency).spread
    done = np.where(allowed, np.outer(problem.times, 1 / problem.network.cpu), np.inf)
    for task in problem.order:
        if feeders := problem.feeders[task]:
            done[task] += np.max([spread(done[feeder], 1.0) for feeder in feeders], axis=0)
    return done


def in_time(problem: Problem, allowed: Mask, deadlines: Floats) -> Mask:
    """Leaves out the nodes from which a task cannot meet its deadline, or a later task's."""
    spread = spreader(problem.network, problem.network.latency).spread
    done = earliest(problem, allowed)
    allowed = allowed.copy()
    # Negated, so that the latest time over all nodes is a minimum, as `spread` takes it.
    due = np.repeat(-deadlines[:, None] * SLACK, len(problem.network), axis=1)
    for task in reversed(problem.order):
        allowed[task] &= done[task] <= -due[task]
        start = np.where(allowed[task], due[task] + problem.times[task] / problem.network.cpu, np.inf)
        if feeders := problem.feeders[task]:
            due[feeders] = np.maximum(due[feeders], spread(start, 1.0))
    return allowed


def fastest_placement(problem: Problem, allowed: Mask) -> Indices:
    """Takes no heed of capacity. Where no task has two readers, none has a faster slowest path."""
    done = earliest(problem, allowed)
    placement = np.zeros(len(problem.tasks), np.int64)
    rest = np.zeros(len(problem.tasks))
    for task in reversed(problem.order):
        readers = problem.readers[task]
        onward = (problem.network.distance[placement[readers]] + rest[readers, None]).max(axis=0, initial=0)
        placement[task] = node = np.argmin(done[task] + onward)
        rest[task] = onward[node] + problem.times[task] / problem.network.cpu[node]
    return placement


def late_edges(problem: Problem, placement: Indices, deadlines: Floats) -> Mask:
    """The edges on paths that miss a deadline."""
    own = problem.times / problem.network.cpu[placement]
    distance = problem.network.distance
    due = deadlines * SLACK
    for task in reversed(problem.order):
        if readers := problem.readers[task]:
            starts = due[readers] - own[readers] - distance[placement[task], placement[readers]]
            due[task] = min(due[task], starts.min())
    tails, heads = problem.tails, problem.heads
    arrivals = problem.latencies(placement)[tails] + distance[placement[tails], placement[heads]]
    return np.asarray(arrivals + own[heads] > due[heads])
