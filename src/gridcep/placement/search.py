"""The methods `auto` and `exact`: good placements from above, a bound from below, until the two meet."""

from contextlib import suppress

import numpy as np

from gridcep.placement import milp, timing
from gridcep.placement.costs import Costs, fitting_nodes
from gridcep.placement.local import anneal, favourite_nodes, quick_start, strained_edges
from gridcep.placement.network import Floats, Indices, Mask
from gridcep.placement.options import Budget, Objective
from gridcep.placement.problem import SLACK, Problem, Solution, Status
from gridcep.placement.relaxation import Relaxation

# The largest programs, in columns, that HiGHS is given: in repeatable work, for each second that is left,
# and at all, which bounds its memory.
_REPEATABLE_COLUMNS = 3_000
_COLUMNS_PER_SECOND = 8_000
_MOST_COLUMNS = 200_000
_REPEATABLE_BRANCHES = 200
# Annealing steps in one repeatable run, at most.
_REPEATABLE_STEPS = 300_000


class _Finished(Exception):
    """Nothing is left to find."""


def search(problem: Problem, budget: Budget, *, exact: bool = False, any_will_do: bool = False) -> Solution:
    """`exact` spends its time on the proof; otherwise good placements come first."""
    allowed = usable_nodes(problem)
    if not allowed.any(axis=1).all() or (problem.use.sum(axis=0) > problem.room.sum(axis=0) * SLACK).any():
        return Solution(Status.INFEASIBLE)
    state = _Search(problem, allowed, budget, any_will_do)
    with suppress(_Finished):
        state.start()
        if exact:
            state.prove(budget, _MOST_COLUMNS)
        state.improve()
    return state.solution()


def usable_nodes(problem: Problem) -> Mask:
    allowed = fitting_nodes(problem)
    return timing.in_time(problem, allowed, problem.deadlines) if problem.latency_bounds else allowed


class _Search:
    """Values here are costs with the fines for moves."""

    def __init__(self, problem: Problem, allowed: Mask, budget: Budget, any_will_do: bool) -> None:
        self.problem, self.allowed, self.budget, self.any_will_do = problem, allowed, budget, any_will_do
        self.costs = Costs.of(problem, allowed)
        self.is_sum = problem.objective is not Objective.SLOWEST_PATH
        self.relaxation = Relaxation(self.costs)
        self.best: Indices | None = None
        self.value = np.inf
        self.bound = self.relaxation.bound if self.is_sum else self._fastest_bound()
        # Where annealing goes on from; it may break limits.
        self.latest = self.relaxation.placement
        self.stress = np.zeros(len(problem.edges))
        self.runs = 0
        self.chance = np.random.default_rng(0)

    def solution(self) -> Solution:
        if self.best is None:
            if self.bound == np.inf:
                return Solution(Status.INFEASIBLE)
            return Solution(Status.UNKNOWN, bound=None if self.problem.previous else max(0.0, self.bound))
        cost = self.problem.cost(self.best)
        if self._closed:
            return Solution(Status.OPTIMAL, self.best, cost, cost)
        return Solution(Status.FEASIBLE, self.best, cost, max(0.0, cost - (self.value - self.bound)))

    def start(self) -> None:
        self._offer(self.relaxation.placement)
        if self.problem.latency_bounds or not self.is_sum:
            self._offer(timing.fastest_placement(self.problem, self.allowed))
        if not len(self.costs.free):
            self._raise_bound(self.value)
        self._take_promise()
        self.latest = quick_start(self.costs, self.promise)
        self._offer(self.latest)
        self._anneal(1, 1000, self.budget.part(0.1))
        self._tighten(self.budget.part(0.25))
        has_side_limits = self.problem.latency_bounds or self.problem.link_limits or not self.is_sum
        self._anneal(12 if has_side_limits else 3, 1000, self.budget.part(0.2))

    def improve(self) -> None:
        budget = self.budget
        if budget.repeatable:
            if self.best is None:
                # Finding any placement is worth a longer wait than improving one.
                self.prove(budget, _MOST_COLUMNS // 4, 10 * _REPEATABLE_BRANCHES)
            else:
                self.prove(budget, _REPEATABLE_COLUMNS, _REPEATABLE_BRANCHES)
            return
        effort = 300 * len(self.costs.free)
        self._anneal(6, min(effort, 20_000), budget.part(0.45))
        if milp.size(self.problem, self._worth_trying()) > _REPEATABLE_COLUMNS:
            self._solve_neighbourhoods(10, budget.part(0.25))
        self.prove(budget, min(_MOST_COLUMNS, int(_COLUMNS_PER_SECOND * budget.left)))
        while budget.left > 0.05:
            self._anneal(1, min(effort, 20_000), budget)
            self._solve_neighbourhoods(20, budget.part(0.7))

    def prove(self, budget: Budget, most_columns: int, branches: int | None = None) -> None:
        """Gives the whole problem to HiGHS, less the choices that the bounds rule out."""
        allowed = self._worth_trying()
        if budget.left and milp.size(self.problem, allowed) <= most_columns:
            outcome = milp.solve_program(self.costs, allowed, budget.part(0.9), self.best, branches)
            if outcome.placement is not None:
                self._offer(outcome.placement)
            # The solver's tolerances may admit a placement that we do not, but never the reverse.
            self._raise_bound(min(outcome.bound, self.value))

    @property
    def _closed(self) -> bool:
        return self.bound == np.inf or (self.best is not None and self.value - self.bound <= self._tolerance)

    @property
    def _tolerance(self) -> float:
        return 5e-7 + 1e-11 * self.value

    def _offer(self, placement: Indices) -> None:
        value = self.problem.cost(placement) + self.costs.move_fine * self.problem.moves(placement)
        if value < self.value - 1e-9 and self.problem.admits(placement):
            self.best, self.value = placement, value
            if self._closed or self.any_will_do:
                raise _Finished

    def _raise_bound(self, bound: float) -> None:
        self.bound = max(self.bound, bound)
        if self._closed:
            raise _Finished

    def _fastest_bound(self) -> float:
        forced = sum(not self.allowed[task, node] for task, node in self.problem.previous.items())
        fastest = timing.earliest(self.problem, self.allowed).min(axis=1).max(initial=0)
        return float(fastest + self.costs.move_fine * forced)

    def _take_promise(self) -> None:
        self.promise = self.relaxation.bounds_by_node()
        self.favourites = favourite_nodes(self.promise)

    def _tighten(self, budget: Budget) -> None:
        relaxation = self.relaxation
        for _ in range(min(150, 4_000_000 // self.allowed.size) if budget.repeatable else 500):
            if relaxation.settled or not budget.left:
                break
            known = self.is_sum and self.best is not None
            relaxation.step(self.value if known else 1.1 * relaxation.bound + self.costs.typical_step)
            self._offer(relaxation.placement)
            if self.is_sum:
                self._raise_bound(relaxation.bound)
        self._take_promise()

    def _worth_trying(self) -> Mask:
        """The choices that a placement as good as the best can have."""
        if self.best is None:
            return self.allowed
        if self.is_sum:
            allowed = self.promise <= self.value + 10 * self._tolerance
        else:
            allowed = timing.in_time(
                self.problem, self.allowed, np.minimum(self.problem.deadlines, self.value)
            )
        allowed[np.arange(len(allowed)), self.best] = True
        return allowed

    def _anneal(self, runs: int, steps_per_task: int, budget: Budget) -> None:
        """Annealing knows only memory and CPU. What strains another limit weighs more in the next run."""
        steps = steps_per_task * len(self.costs.free)
        if budget.repeatable:
            steps = min(steps, _REPEATABLE_STEPS, 3 * _REPEATABLE_STEPS // runs)
        for run in range(runs):
            turn = budget.part(min(1, 2 / (runs - run)))
            if not turn.left:
                return
            self.runs += 1
            costs = self._stressed_costs()
            self.latest = anneal(
                costs, self.favourites, self.latest, steps=steps, seed=self.runs, budget=turn
            )
            self._offer(self.latest)
            self._update_stress()

    def _update_stress(self) -> None:
        strained = strained_edges(self.problem, self.latest, self._deadlines())
        if not strained.any():
            self.stress *= 0.7
            return
        weights = np.maximum(self.costs.weights, self.costs.weights.mean())
        self.stress[strained] = np.minimum(1.5 * self.stress + 0.5 * weights, 1e12)[strained]

    def _stressed_costs(self) -> Costs:
        if not self.stress.any():
            return self.costs
        tasks = np.zeros(len(self.problem.tasks))
        if self.problem.latency_bounds or not self.is_sum:
            np.maximum.at(tasks, self.problem.heads, self.stress)
        return self.costs.stressed(tasks, self.stress)

    def _deadlines(self) -> Floats:
        if self.is_sum or self.best is None:
            return self.problem.deadlines
        return np.minimum(self.problem.deadlines, 0.98 * self.problem.cost(self.best))

    def _solve_neighbourhoods(self, rounds: int, budget: Budget) -> None:
        """Lets HiGHS place a few tasks anew, while the others stay."""
        if self.best is None:
            return
        worthwhile = self._worth_trying()
        for _ in range(rounds):
            if budget.left < 0.05:
                return
            allowed = self._neighbourhood(self.best) & worthwhile
            allowed[np.arange(len(allowed)), self.best] = True
            outcome = milp.solve_program(self.costs, allowed, budget.part(0.8), self.best, branches=50)
            if outcome.placement is not None:
                self._offer(outcome.placement)

    def _neighbourhood(self, placement: Indices, tasks: int = 30, nodes: int = 6) -> Mask:
        """The tasks around a random one may go to the nodes of that group, or to their own favourites."""
        free, distance = self.costs.free, self.problem.network.distance
        strained = np.intersect1d(
            self.problem.heads[strained_edges(self.problem, placement, self._deadlines())], free
        )
        centre = placement[self.chance.choice(strained if len(strained) else free)]
        nearness = (distance[centre, placement[free]] + 1e-9) * self.chance.uniform(1, 2, len(free))
        group = free[np.argsort(nearness)[:tasks]]
        allowed = np.zeros_like(self.allowed)
        allowed[group[:, None], self.chance.permutation(np.unique(placement[group]))[:nodes]] = True
        allowed[group[:, None], self.favourites[group, :2]] = True
        return allowed
