"""Quick placements, and their improvement by annealing."""

import numpy as np

from gridcep.placement.costs import Costs
from gridcep.placement.kernels import Annealer
from gridcep.placement.network import Floats, Indices, Mask
from gridcep.placement.options import Budget
from gridcep.placement.problem import SLACK, Problem
from gridcep.placement.timing import late_edges

_TEMPERATURES = 50
# Steps between two looks at the clock.
_CHUNK = 50_000
_FAVOURITES = 24


def quick_start(costs: Costs, promise: Floats) -> Indices:
    """Largest first, each task goes to the most promising node that still has room, on its path or off it."""
    problem = costs.problem
    placement: Indices = promise.argmin(axis=1)
    room = costs.room_left(placement)
    np.add.at(room, placement[costs.free], problem.use[costs.free])
    for task in costs.free[np.argsort(-problem.use[costs.free, 0], kind="stable")]:
        fitting = np.where((problem.use[task] <= room).all(axis=1), promise[task], np.inf)
        if np.isfinite(fitting.min()):
            placement[task] = fitting.argmin()
        room[placement[task]] -= problem.use[task]
    return placement


def favourite_nodes(promise: Floats) -> Indices:
    return np.ascontiguousarray(np.argsort(promise, axis=1, kind="stable")[:, :_FAVOURITES])


def anneal(
    costs: Costs, favourites: Indices, start: Indices, *, steps: int, seed: int, budget: Budget
) -> Indices:
    """Cools in about `steps` steps, or in as many as the budget has time for."""
    annealer = Annealer(costs, favourites, start, seed)
    heat = costs.typical_step * (1.0, 0.5, 2.0)[seed % 3]
    for level, temperature in enumerate(np.geomspace(heat, costs.typical_step / 20, _TEMPERATURES)):
        turn = budget.part(1 / (_TEMPERATURES - level))
        left = steps // _TEMPERATURES
        while left > 0 and turn.left:
            annealer.run(min(left, _CHUNK), temperature, level < 0.9 * _TEMPERATURES)
            left -= _CHUNK
    if budget.left:
        annealer.run(min(steps // _TEMPERATURES, _CHUNK), 0.0, False)
    return np.asarray(annealer.result())


def strained_edges(problem: Problem, placement: Indices, deadlines: Floats) -> Mask:
    """The edges on a path that is too slow, and the heavier ones over a link that is too full."""
    strained = late_edges(problem, placement, deadlines)
    if problem.link_limits:
        edges, links = problem.network.crossings(placement[problem.tails], placement[problem.heads])
        for traffic, room in problem.link_limits:
            full = np.bincount(links, traffic[edges], len(room)) > room * SLACK
            if len(crossing := edges[full[links]]):
                strained[crossing[traffic[crossing] * SLACK >= traffic[crossing].mean()]] = True
    return strained
