"""Solves a problem by the chosen method."""

from gridcep.placement.costs import Costs, fitting_nodes
from gridcep.placement.greedy import greedy
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.problem import Problem, Solution, Status
from gridcep.placement.relaxation import Relaxation
from gridcep.placement.search import search


def solve(problem: Problem, method: Method, budget: Budget) -> Solution:
    if method is not Method.GREEDY:
        return search(problem, budget, exact=method is Method.EXACT)
    placement = greedy(problem, budget)
    if placement is None:
        return Solution(Status.UNKNOWN)
    cost = problem.cost(placement)
    bound = None
    if problem.objective is not Objective.SLOWEST_PATH and not problem.previous:
        bound = min(cost, Relaxation(Costs.of(problem, fitting_nodes(problem))).bound)
    return Solution(Status.FEASIBLE, placement, cost, bound)
