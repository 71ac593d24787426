"""The limits of a problem as things that can be loosened, and spoken of."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass, replace

import numpy as np

from gridcep.model.errors import Place
from gridcep.placement.costs import fitting_nodes
from gridcep.placement.network import Floats, Indices
from gridcep.placement.problem import SLACK, Bound, Capacity, Problem
from gridcep.placement.timing import earliest
from gridcep.placement.wording import at_least, bandwidth, figure, listed


@dataclass(frozen=True)
class Limit(ABC):
    problem: Problem

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def place(self) -> Place | None:
        return None

    @abstractmethod
    def loosened(self, problem: Problem, amount: float) -> Problem:
        """An infinite amount lifts the limit."""

    @abstractmethod
    def shortfall(self, placement: Indices) -> float:
        """The amount by which this placement needs it loosened."""

    @abstractmethod
    def remedy(self, placement: Indices) -> str:
        """The values that would admit this placement."""

    def cause(self, placement: Indices) -> str:
        """Why it cannot be kept, even alone. The placement comes nearest to keeping it."""
        return f"No placement keeps within {self.name}."

    def least_shortfall(self) -> float:
        """No placement needs less."""
        return 0.0

    def resolution(self, amount: float) -> float:
        """The difference between two amounts that is not worth another search."""
        return 1e-4 * amount


def limits_of(problem: Problem) -> list[Limit]:
    limits: list[Limit] = [_Latency(problem, bound) for bound in problem.latency_bounds]
    limits += [_QueryTraffic(problem, bound) for bound in problem.traffic_bounds]
    return [*limits, _Links(problem), _Cpu(problem), _Memory(problem)]


class _Memory(Limit):
    """Loosened by a number of events on every node."""

    name = "the nodes' memory"

    def loosened(self, problem: Problem, amount: float) -> Problem:
        return replace(problem, capacity=replace(problem.capacity, memory=problem.capacity.memory + amount))

    def shortfall(self, placement: Indices) -> float:
        return float((self.problem.node_loads(placement) - self.problem.room)[:, 0].max())

    def resolution(self, amount: float) -> float:
        whole = not (
            np.append(self.problem.use[:, 0], np.nan_to_num(self.problem.capacity.memory, posinf=0)) % 1
        ).any()
        return 1.0 if whole else 1e-4 * amount

    def remedy(self, placement: Indices) -> str:
        changes = _node_changes(self.problem, placement, 0)
        if len(changes) > 4:
            return f"memory for {figure(at_least(self.shortfall(placement)))} more events on every node"
        return f"memory of {listed(changes)}"

    def cause(self, placement: Indices) -> str:
        problem = self.problem
        room = problem.capacity.memory if problem.hosts is None else problem.capacity.memory[problem.hosts]
        largest = max(problem.tasks, key=lambda task: task.memory)
        if largest.memory > room.max():
            needed, most = figure(largest.memory), figure(room.max())
            return f"{largest.name} needs memory for {needed} events, but no node has more than {most}."
        if (total := problem.use[:, 0].sum()) > room.sum():
            needed, present = figure(total), figure(room.sum())
            return f"The operators need memory for {needed} events, but the nodes have {present} in all."
        return "The operators cannot be packed into the nodes' memory."


class _Cpu(Limit):
    """Loosened by a share of every node's speed."""

    name = "the nodes' CPU"

    def loosened(self, problem: Problem, amount: float) -> Problem:
        return replace(problem, capacity=replace(problem.capacity, cpu=problem.capacity.cpu * (1 + amount)))

    def shortfall(self, placement: Indices) -> float:
        return float((self.problem.node_loads(placement)[:, 1] / self.problem.capacity.cpu).max() - 1)

    def remedy(self, placement: Indices) -> str:
        return f"a CPU coefficient of {listed(_node_changes(self.problem, placement, 1))}"


class _Links(Limit):
    """Loosened by a share of every link's bandwidth."""

    name = "the links' bandwidth"

    def loosened(self, problem: Problem, amount: float) -> Problem:
        capacity = replace(problem.capacity, bandwidth=problem.capacity.bandwidth * (1 + amount))
        return replace(problem, capacity=capacity)

    def shortfall(self, placement: Indices) -> float:
        loads = self.problem.link_loads(placement, self.problem.traffic)
        return float((loads / self.problem.capacity.bandwidth).max(initial=0) - 1)

    def remedy(self, placement: Indices) -> str:
        loads, room = (
            self.problem.link_loads(placement, self.problem.traffic),
            self.problem.capacity.bandwidth,
        )
        links = self.problem.network.links
        return listed(
            [
                f"{bandwidth(loads[i], round_up=True)} between {links[i].a} and {links[i].b} "
                f"(now {bandwidth(room[i])})"
                for i in _over(loads, room)
            ]
        )


@dataclass(frozen=True)
class _QueryLimit(Limit):
    bound: Bound

    @property
    def place(self) -> Place | None:
        return self.bound.place

    def _changed(self, bounds: tuple[Bound, ...], amount: float) -> tuple[Bound, ...]:
        changed = (replace(b, limit=b.limit + amount) if b is self.bound else b for b in bounds)
        return tuple(bound for bound in changed if bound.limit < np.inf)


class _Latency(_QueryLimit):
    @property
    def name(self) -> str:
        return f"latency <= {figure(self.bound.limit)} ms for {self.bound.name}"

    def loosened(self, problem: Problem, amount: float) -> Problem:
        return replace(problem, latency_bounds=self._changed(problem.latency_bounds, amount))

    def shortfall(self, placement: Indices) -> float:
        return float(self.problem.latencies(placement)[list(self.bound.members)].max() - self.bound.limit)

    def least_shortfall(self) -> float:
        problem = self.problem
        unbounded = replace(
            problem, capacity=Capacity(*(np.full_like(x, np.inf) for x in astuple(problem.capacity)))
        )
        done = earliest(problem, fitting_nodes(unbounded))
        return max(0.0, float(done[list(self.bound.members)].min(axis=1).max()) - self.bound.limit)

    def remedy(self, placement: Indices) -> str:
        needed = at_least(self.bound.limit + self.shortfall(placement))
        return f"latency <= {figure(needed)} ms for {self.bound.name}"

    def cause(self, placement: Indices) -> str:
        problem, done = self.problem, self.problem.latencies(placement)
        first = last = max(self.bound.members, key=lambda task: done[task])
        while feeders := problem.feeders[first]:
            arrivals = done[feeders] + problem.network.distance[placement[feeders], placement[first]]
            first = feeders[arrivals.argmax()]
        start, end = (problem.network.names[placement[task]] for task in (first, last))
        return (
            f"{self.bound.name} needs latency <= {figure(self.bound.limit)} ms, "
            f"but the fastest path from {start} to {end} takes {figure(done[last])} ms."
        )


class _QueryTraffic(_QueryLimit):
    @property
    def name(self) -> str:
        return f"bandwidth <= {bandwidth(self.bound.limit)} for {self.bound.name}"

    def loosened(self, problem: Problem, amount: float) -> Problem:
        return replace(problem, traffic_bounds=self._changed(problem.traffic_bounds, amount))

    def shortfall(self, placement: Indices) -> float:
        loads = self.problem.link_loads(placement, self.problem.traffic_of(self.bound))
        return float(loads.max(initial=0) - self.bound.limit)

    def remedy(self, placement: Indices) -> str:
        needed = bandwidth(self.bound.limit + self.shortfall(placement), round_up=True)
        return f"bandwidth <= {needed} for {self.bound.name}"


def _node_changes(problem: Problem, placement: Indices, resource: int) -> list[str]:
    """For each node that is short of it. `resource` is a column of the problem's `room`."""
    needs, room = problem.node_loads(placement)[:, resource], problem.room[:, resource]
    names = problem.network.names
    return [f"{figure(at_least(needs[n]))} on {names[n]} (now {figure(room[n])})" for n in _over(needs, room)]


def _over(needs: Floats, room: Floats) -> Indices:
    return np.flatnonzero(needs > room * SLACK)
