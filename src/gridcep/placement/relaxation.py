"""A lower bound for networks of any size, by Lagrangian relaxation.

Memory and CPU get a price on each node in place of a limit. An edge that closes a cycle among the operators
gives way to a toll at each of its ends, which together never exceed its cost. What is left is a forest,
whose best placement dynamic programming finds. Whatever the prices and tolls, its cost less the worth of all
capacity is a valid bound. Subgradient steps on the prices, and message passing on the tolls, raise it.
"""

import numpy as np

from gridcep.placement.costs import Costs, spreader
from gridcep.placement.network import Floats, Indices

# Steps without a better bound, after which they are made half as long.
_PATIENCE = 8
_LEAST_PACE = 2e-3
# How far tolls go towards their best values in one step. All move at once, so the whole way would overshoot.
_DAMPING = 0.25


class Relaxation:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._spread = spreader(costs.problem.network, costs.lengths).spread
        self._own, joints = _fold_fixed_tasks(costs)
        self._roots, self._branches, chords = _heaviest_forest(costs, joints)
        self._chord_ends = np.array([costs.problem.tails[chords], costs.problem.heads[chords]])
        self._chord_weights = costs.weights[chords]
        self._tolls = np.zeros((2, len(chords), len(costs.metric)))
        problem = costs.problem
        total = problem.use.sum(axis=0)
        self._scale = np.maximum(total / len(problem.tasks), 1e-12)
        self._room = np.minimum(problem.room, total)
        self._prices = np.zeros_like(self._room)
        self._best = self._prices, self._tolls
        self._direction = np.zeros_like(self._room)
        self._pace, self._damping, self._stalled = 1.0, _DAMPING if chords else 0.0, 0
        self._value, self.placement = self._solve()
        self.bound = self._value

    @property
    def settled(self) -> bool:
        return self._pace < _LEAST_PACE and self._damping < _LEAST_PACE

    def step(self, target: float) -> None:
        """Adjusts the prices until they settle, and then the tolls. `target` is the best cost known."""
        if self._pace >= _LEAST_PACE:
            self._adjust_prices(target)
        elif len(self._chord_weights):
            self._adjust_tolls()
        self._value, self.placement = self._solve()
        self._stalled += 1
        if self._value > self.bound + 1e-9:
            self.bound, self._best, self._stalled = self._value, (self._prices, self._tolls), 0
        elif self._stalled >= _PATIENCE:
            self._slow_down()

    def bounds_by_node(self) -> Floats:
        """For each task and node, a lower bound on every placement that has the task there."""
        return self._regrets(*self._best) + self.bound

    def _slow_down(self) -> None:
        self._stalled = 0
        if self._pace >= _LEAST_PACE:
            self._pace /= 2
        else:
            self._damping /= 2
        if self._pace < _LEAST_PACE:
            self._prices, self._tolls = self._best

    def _adjust_prices(self, target: float) -> None:
        excess = (self._costs.problem.node_loads(self.placement) - self._room) / self._scale
        self._direction = 0.5 * self._direction + excess
        self._direction[(self._prices == 0) & (self._direction < 0)] = 0
        if (norm := np.square(self._direction).sum()) > 1e-12:
            length = self._pace * (target - self._value) / max(norm, 1.0)
            self._prices = np.maximum(0, self._prices + length * self._direction / self._scale)
        else:
            self._pace = 0.0

    def _adjust_tolls(self) -> None:
        """Each end tells the other what it would cost to follow it to each node, as in MPLP."""
        wishes = self._regrets(self._prices, self._tolls)[self._chord_ends] - self._tolls
        heard = np.array([list(map(self._spread, side, self._chord_weights)) for side in wishes[::-1]])
        best = np.where(np.isfinite(wishes), (heard - wishes) / 2, 0)
        self._tolls = self._tolls + self._damping * (best - self._tolls)

    def _regrets(self, prices: Floats, tolls: Floats) -> Floats:
        """For each task and node, what the forest's best placement loses by having the task there."""
        table, messages = self._gather(prices, tolls)
        for task, parent, weight in self._branches:
            table[task] += self._spread(table[parent] - messages[task], weight)
        table -= table.min(axis=1, keepdims=True)
        return table

    def _gather(self, prices: Floats, tolls: Floats) -> tuple[Floats, dict[int, Floats]]:
        """For each task and node the least cost of its subtree, and the same as its parent sees it."""
        table = self._own + self._costs.use @ prices.T
        np.add.at(table, self._chord_ends, tolls)
        messages = {}
        for task, parent, weight in reversed(self._branches):
            messages[task] = self._spread(table[task], weight)
            table[parent] += messages[task]
        return table, messages

    def _solve(self) -> tuple[float, Indices]:
        table, _ = self._gather(self._prices, self._tolls)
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


def _heaviest_forest(
    costs: Costs, joints: list[int]
) -> tuple[list[int], list[tuple[int, int, float]], list[int]]:
    """Kruskal's. Gives the roots; the other tasks with parent and weight, parents first; the edges left."""
    tasks = range(len(costs.own))
    parts = [[task] for task in tasks]
    joined: list[dict[int, float]] = [{} for _ in tasks]
    chords = []
    for number in sorted(joints, key=lambda number: -costs.weights[number]):
        a, b = costs.problem.edges[number].tail, costs.problem.edges[number].head
        small, large = sorted((parts[a], parts[b]), key=len)
        if small is large:
            chords.append(number)
            continue
        joined[a][b] = joined[b][a] = float(costs.weights[number])
        large += small
        for task in small:
            parts[task] = large
    roots = [task for task in tasks if parts[task][0] == task]
    branches = [(task, root, weight) for root in roots for task, weight in joined[root].items()]
    for task, parent, _ in branches:
        branches += [(child, task, weight) for child, weight in joined[task].items() if child != parent]
    return roots, branches, chords
