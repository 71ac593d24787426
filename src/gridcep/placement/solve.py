"""Solves a problem by the chosen method."""

from dataclasses import replace

from gridcep.placement.costs import Costs, fitting_nodes
from gridcep.placement.greedy import greedy
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.problem import Bound, Problem, Solution, Status
from gridcep.placement.relaxation import Relaxation
from gridcep.placement.search import search


def solve(problem: Problem, method: Method, budget: Budget) -> Solution:
    if method is Method.GREEDY:
        return _by_greedy(problem, budget)
    exact = method is Method.EXACT
    if problem.objective is not Objective.SLOWEST_PATH:
        return search(problem, budget, exact=exact)
    return _tidied(problem, search(problem, budget.part(0.9), exact=exact), budget)


def _by_greedy(problem: Problem, budget: Budget) -> Solution:
    placement = greedy(problem, budget)
    if placement is None:
        return Solution(Status.UNKNOWN)
    cost, bound = problem.cost(placement), None
    if problem.objective is not Objective.SLOWEST_PATH and not problem.previous:
        bound = min(cost, Relaxation(Costs.of(problem, fitting_nodes(problem))).bound)
    return Solution(Status.FEASIBLE, placement, cost, bound)


def _tidied(problem: Problem, solution: Solution, budget: Budget) -> Solution:
    """The slowest path says nothing of the operators that are not on it, so the paper's cost places those."""
    if solution.placement is None or solution.cost is None:
        return solution
    no_slower = Bound("", tuple(range(len(problem.tasks))), solution.cost)
    held = replace(problem, objective=Objective.COST, latency_bounds=(*problem.latency_bounds, no_slower))
    tidy = search(held, replace(budget, repeatable=True)).placement
    if tidy is None or problem.moves(tidy) != problem.moves(solution.placement):
        return solution
    return replace(solution, placement=tidy, cost=problem.cost(tidy))
