"""A lower bound for networks of any size, by Lagrangian relaxation.

Memory and CPU get a price on each node in place of a limit, and edges that close a cycle among the
operators are dropped. What is left is a forest, whose best placement dynamic programming finds. Whatever
the prices, its cost less the worth of all capacity is a valid bound; subgradient steps raise it.
"""

import numpy as np

from gridcep.placement.costs import Costs, spreader
from gridcep.placement.network import Floats, Indices

# Steps without a better bound, after which they are made half as long.
_PATIENCE = 8


class Relaxation:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._spread = spreader(costs.problem.network, costs.lengths).spread
        self._own, joints = _fold_fixed_tasks(costs)
        self._roots, self._branches = _heaviest_forest(costs, joints)
        problem = costs.problem
        total = problem.use.sum(axis=0)
        self._scale = np.maximum(total / len(problem.tasks), 1e-12)
        self._room = np.minimum(problem.room, total)
        self._prices = np.zeros_like(self._room)
        self._best_prices = self._prices
        self._direction = np.zeros_like(self._room)
        self._pace, self._stalled = 1.0, 0
        self._value, self.placement = self._solve()
        self.bound = self._value

    @property
    def settled(self) -> bool:
        return self._pace < 1e-3

    def step(self, target: float) -> None:
        """Raises the prices of overfull nodes and lowers the others'. `target` is the best cost known."""
        excess = -(self._room - self._costs.problem.node_loads(self.placement)) / self._scale
        self._direction = 0.5 * self._direction + excess
        self._direction[(self._prices == 0) & (self._direction < 0)] = 0
        if (norm := np.square(self._direction).sum()) < 1e-12:
            self._pace = 0.0
            return
        length = self._pace * (target - self._value) / norm
        self._prices = np.maximum(0, self._prices + length * self._direction / self._scale)
        self._value, self.placement = self._solve()
        self._stalled += 1
        if self._value > self.bound + 1e-9:
            self.bound, self._best_prices, self._stalled = self._value, self._prices, 0
        elif self._stalled >= _PATIENCE:
            self._pace, self._stalled = self._pace / 2, 0

    def bounds_by_node(self) -> Floats:
        """For each task and node, a lower bound on every placement that has the task there."""
        table, messages = self._gather(self._best_prices)
        for task, parent, weight in self._branches:
            table[task] += self._spread(table[parent] - messages[task], weight)
        return table - table.min(axis=1, keepdims=True) + self.bound

    def _gather(self, prices: Floats) -> tuple[Floats, dict[int, Floats]]:
        """For each task and node the least cost of its subtree, and the same as its parent sees it."""
        table = self._own + self._costs.use @ prices.T
        messages = {}
        for task, parent, weight in reversed(self._branches):
            messages[task] = self._spread(table[task], weight)
            table[parent] += messages[task]
        return table, messages

    def _solve(self) -> tuple[float, Indices]:
        table, _ = self._gather(self._prices)
        placement = np.zeros(len(table), np.int64)
        placement[self._roots] = table[self._roots].argmin(axis=1)
        for task, parent, weight in self._branches:
            placement[task] = (table[task] + weight * self._costs.metric[placement[parent]]).argmin()
        value = table[self._roots, placement[self._roots]].sum() - (self._prices * self._room).sum()
        return float(value), placement


def _fold_fixed_tasks(costs: Costs) -> tuple[Floats, list[int]]:
    """Counts an edge to a task without a choice as a cost of its other end; gives the edges that remain."""
    own = costs.own.copy()
    only = own.argmin(axis=1)
    free = set(costs.free.tolist())
    joints = []
    for number, edge in enumerate(costs.problem.edges):
        if edge.tail not in free:
            own[edge.head] += costs.weights[number] * costs.metric[only[edge.tail]]
        elif edge.head not in free:
            own[edge.tail] += costs.weights[number] * costs.metric[:, only[edge.head]]
        else:
            joints.append(number)
    return own, joints


def _heaviest_forest(costs: Costs, joints: list[int]) -> tuple[list[int], list[tuple[int, int, float]]]:
    """Kruskal's. Gives the roots, and every other task with its parent and weight, parents first."""
    tasks = range(len(costs.own))
    parts = [[task] for task in tasks]
    joined: list[dict[int, float]] = [{} for _ in tasks]
    for number in sorted(joints, key=lambda number: -costs.weights[number]):
        a, b = costs.problem.edges[number].tail, costs.problem.edges[number].head
        small, large = sorted((parts[a], parts[b]), key=len)
        if small is not large or b in joined[a]:
            joined[a][b] = joined[b][a] = joined[a].get(b, 0.0) + float(costs.weights[number])
        if small is not large:
            large += small
            for task in small:
                parts[task] = large
    roots = [task for task in tasks if parts[task][0] == task]
    branches = [(task, root, weight) for root in roots for task, weight in joined[root].items()]
    for task, parent, _ in branches:
        branches += [(child, task, weight) for child, weight in joined[task].items() if child != parent]
    return roots, branches
