"""Says which limits conflict when a problem has no solution, and the nearest values that would work."""

from dataclasses import replace

import numpy as np

from gridcep.model.errors import Place, RequirementError
from gridcep.placement.limits import Limit, limits_of
from gridcep.placement.network import Indices
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.problem import Problem, Solution, Status
from gridcep.placement.search import search
from gridcep.placement.wording import listed

# However long the search could have taken, nobody should wait long for an error message.
_SECONDS = 10
_BISECTIONS = 24


class Unplaceable(RequirementError):
    def __init__(self, message: str, place: Place | None = None, status: Status = Status.INFEASIBLE) -> None:
        super().__init__(message, place)
        self.status = status


def refusal(problem: Problem, solution: Solution, method: Method, budget: Budget) -> Unplaceable:
    if solution.status is Status.UNKNOWN:
        if method is Method.GREEDY and budget.left:
            message = (
                'The greedy method found no placement, which does not prove that there is none. Try "auto".'
            )
        else:
            message = (
                "No placement was found in time, nor a proof that there is none. Give a longer time limit."
            )
        return Unplaceable(message, status=Status.UNKNOWN)
    problem = replace(problem, objective=Objective.COST, previous={})
    budget = replace(budget, deadline=min(budget.deadline, budget.clock() + _SECONDS))
    conflict, core = _smallest_conflict(problem, budget.part(0.4))
    lines = []
    for number, limit in enumerate(conflict):
        turn = budget.part(0.7 / (len(conflict) - number))
        if (placement := _nearest(limit, problem, turn)) is not None:
            lines.append(f"It would work with {limit.remedy(placement)}.")
        elif (placement := _nearest(limit, core, turn)) is not None:
            lines.append(f"This needs {limit.remedy(placement)}, and other limits are not met either.")
    heading = f"No placement keeps all of these: {listed([limit.name for limit in conflict], 8)}."
    if len(conflict) == 1:
        alone = _nearest(conflict[0], core, budget)
        heading = (
            f"No placement keeps within {conflict[0].name}." if alone is None else conflict[0].cause(alone)
        )
    return Unplaceable("\n".join([heading, *lines]), next((x.place for x in conflict if x.place), None))


def _smallest_conflict(problem: Problem, budget: Budget) -> tuple[list[Limit], Problem]:
    """Lifts each limit in turn, for good if the rest still conflict. Gives those left, and their problem."""
    conflict = []
    for limit in limits_of(problem):
        lifted = limit.loosened(problem, np.inf)
        if search(lifted, budget.part(0.5), exact=True, any_will_do=True).status is Status.INFEASIBLE:
            problem = lifted
        else:
            conflict.append(limit)
    return conflict, problem


def _nearest(limit: Limit, problem: Problem, budget: Budget) -> Indices | None:
    """By bisection, a placement that keeps all other limits and needs this one loosened least."""

    def attempt(amount: float) -> Indices | None:
        return search(
            limit.loosened(problem, amount), budget.part(0.3), exact=True, any_will_do=True
        ).placement

    too_little = limit.least_shortfall()
    if too_little and (best := attempt(too_little)) is not None:
        return best
    best = attempt(np.inf)
    for _ in range(_BISECTIONS):
        if best is None or not budget.left:
            break
        enough = limit.shortfall(best)
        if enough - too_little <= limit.resolution(enough):
            break
        middle = (too_little + enough) / 2
        if (found := attempt(middle)) is None:
            too_little = middle
        else:
            best = found
    return best
