# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""The two hot loops of placement: distances spread over a network, and simulated annealing."""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstDoubles, ConstLongs, Doubles, Hash, Long, Longs
from cython.cimports.libc.math import INFINITY, exp

# Memory and CPU load.
_RESOURCES = cython.declare(Long, 2)
# The most operators that move together, and the most that are then pushed out to make room.
_GROUP = cython.declare(Long, 16)
_EVICTED = cython.declare(Long, 4)


@cython.final
@cython.cclass
class Spreader:
    near: ConstLongs
    far: ConstLongs
    lengths: ConstDoubles
    is_tree: cython.bint

    def __init__(self, near: Any, far: Any, lengths: Any, is_tree: bool) -> None:
        """The links stand in order from the root outwards."""
        self.near, self.far, self.lengths, self.is_tree = near, far, lengths, is_tree

    def spread(self, values: Any, weight: cython.double) -> Any:
        """For each node n, the least of values[m] + weight * distance(m, n)."""
        result = values.copy()
        least: Doubles = result
        link: Long
        changed: cython.bint = True
        while changed:
            changed = False
            for link in range(self.near.shape[0] - 1, -1, -1):
                changed |= _relax(least, self.far[link], self.near[link], weight * self.lengths[link])
            for link in range(self.near.shape[0]):
                changed |= _relax(least, self.near[link], self.far[link], weight * self.lengths[link])
            changed &= not self.is_tree
        return result


@cython.cfunc
@cython.inline
def _relax(least: Doubles, start: Long, end: Long, length: cython.double) -> cython.bint:
    if least[start] + length < least[end]:
        least[end] = least[start] + length
        return True
    return False


@cython.final
@cython.cclass
class Annealer:
    """Moves groups of operators between nodes.

    A node may be overfull for a while, at a fine that grows as long as it stays so. That lets the
    search pass between tight packings which no single move connects.
    """

    nodes: Long
    own: ConstDoubles
    metric: ConstDoubles
    use: ConstDoubles
    free: ConstLongs
    # The application and the network as adjacency lists, and each operator's most promising nodes.
    edge_starts: ConstLongs
    edge_ends: ConstLongs
    edge_weights: ConstDoubles
    link_starts: ConstLongs
    link_ends: ConstLongs
    favourites: ConstLongs
    width: Long

    where: Longs
    room: Doubles
    fine: Doubles
    # The free operators of each node, as a doubly linked list.
    first: Longs
    after: Longs
    before: Longs
    population: Longs
    # The step under way: who moved, and from where.
    moved: Longs
    origins: Longs
    count: Long

    state: Hash
    cost: cython.double
    least_fine: cython.double
    overfull: Long
    best_cost: cython.double
    best: Longs

    def __init__(self, costs: Any, favourites: Any, start: Any, seed: int) -> None:
        self.nodes = costs.own.shape[1]
        self.own, self.metric, self.free = costs.own.ravel(), costs.metric.ravel(), costs.free
        self.edge_starts, self.edge_ends, self.edge_weights = costs.adjacency
        self.link_starts, self.link_ends = costs.link_adjacency
        self.favourites, self.width = favourites.ravel(), favourites.shape[1]
        scale = np.maximum(costs.use[costs.free].mean(axis=0), 1e-12)
        room = costs.room_left(start) / scale + 1e-11
        self.use, self.room = (costs.use / scale).ravel(), room.ravel()
        self.overfull = int((room < 0).any(axis=1).sum())
        self.where, self.best = start.copy(), start.copy()
        self.cost = 0.0
        self.best_cost = INFINITY if self.overfull else 0.0
        self.least_fine = costs.typical_step
        self.fine = np.full(self.nodes, 4 * self.least_fine)
        self.first, self.population = np.full(self.nodes, -1, np.int64), np.zeros(self.nodes, np.int64)
        self.after, self.before = np.zeros((2, len(start)), np.int64)
        self.moved, self.origins = np.zeros((2, _GROUP + _EVICTED), np.int64)
        self.state = (seed * 0x9E3779B97F4A7C15 + 0x2545F4914F6CDD1D) % 2**64 | 1
        for operator in costs.free:
            self._enter(operator, start[operator])

    def result(self) -> Any:
        """The best placement seen that fits every node, or else the present one."""
        return np.array(self.best if self.best_cost < INFINITY else self.where)

    def run(self, steps: Long, temperature: cython.double, lenient: cython.bint) -> None:
        """Fines fall again only while `lenient`."""
        period: Long = 4 * self.free.shape[0] + self.nodes // 8
        step: Long
        for step in range(steps):
            self._step(temperature)
            if step % period == 0:
                self._adjust_fines(lenient)

    @cython.cfunc
    def _step(self, temperature: cython.double) -> cython.void:
        operator: Long = self.free[self._below(self.free.shape[0])]
        source: Long = self.where[operator]
        target: Long = self._destination(operator)
        if target == source or not self._may_run(operator, target):
            return
        cost: cython.double = self.cost
        self.count = 0
        change: cython.double = self._move(operator, target)
        if self._below(2):
            change += self._bring_neighbours(source, target)
        if self._excess(target) > 0 and self._below(4):
            change += self._evict(target, source)
        if change <= 0 or (
            change < 16 * temperature and self._below(2**30) < 2**30 * exp(-change / temperature)
        ):
            if self.overfull == 0 and self.cost < self.best_cost - 1e-9:
                self.best_cost = self.cost
                self.best[:] = self.where
            return
        while self.count:
            self.count -= 1
            self._relocate(self.moved[self.count], self.origins[self.count])
        self.cost = cost

    @cython.cfunc
    def _destination(self, operator: Long) -> Long:
        """A promising node, or one at or next to the operator or one of its neighbours."""
        kind: Long = self._below(8)
        node: Long = self.where[operator]
        if kind < 3:
            node = self.favourites[operator * self.width + self._below(1 + self._below(self.width))]
        edges: Long = self.edge_starts[operator + 1] - self.edge_starts[operator]
        if 3 <= kind < 6 and edges:
            node = self.where[self.edge_ends[self.edge_starts[operator] + self._below(edges)]]
        links: Long = self.link_starts[node + 1] - self.link_starts[node]
        if kind >= 5 and links:
            node = self.link_ends[self.link_starts[node] + self._below(links)]
        return node

    @cython.cfunc
    def _bring_neighbours(self, source: Long, target: Long) -> cython.double:
        """Moves along some of those that the last operator moved was joined to on `source`."""
        change: cython.double = 0
        member: Long = self.count - 1
        limit: Long = min(_GROUP, self.count + 1 + self._below(1 + self._below(_GROUP)))
        edge: Long
        while member < self.count < limit:
            for edge in range(self.edge_starts[self.moved[member]], self.edge_starts[self.moved[member] + 1]):
                other: Long = self.edge_ends[edge]
                joined: cython.bint = self.where[other] == source and self._may_run(other, target)
                if joined and self.count < limit and self._below(4):
                    change += self._move(other, target)
            member += 1
        return change

    @cython.cfunc
    def _evict(self, node: Long, vacated: Long) -> cython.double:
        """Makes room on `node`, mostly by sending operators to the one just left."""
        change: cython.double = 0
        _attempt: Long
        _skip: Long
        for _attempt in range(_EVICTED):
            if self.population[node] == 0 or self._excess(node) == 0:
                break
            operator: Long = self.first[node]
            for _skip in range(self._below(self.population[node])):
                operator = self.after[operator]
            target: Long = vacated if self._below(3) else self._destination(operator)
            if target != node and self._may_run(operator, target):
                change += self._move(operator, target)
        return change

    @cython.cfunc
    def _move(self, operator: Long, target: Long) -> cython.double:
        """Gives the change in cost and fines."""
        source: Long = self.where[operator]
        row: Long = operator * self.nodes
        change: cython.double = self.own[row + target] - self.own[row + source]
        edge: Long
        for edge in range(self.edge_starts[operator], self.edge_starts[operator + 1]):
            other: Long = self.where[self.edge_ends[edge]] * self.nodes
            change += self.edge_weights[edge] * (self.metric[other + target] - self.metric[other + source])
        self.cost += change
        self.moved[self.count], self.origins[self.count] = operator, source
        self.count += 1
        change += self._relocate(operator, target)
        return change

    @cython.cfunc
    def _relocate(self, operator: Long, target: Long) -> cython.double:
        source: Long = self.where[operator]
        self._leave(operator, source)
        self._enter(operator, target)
        return self._charge(operator, source, -1) + self._charge(operator, target, 1)

    @cython.cfunc
    @cython.inline
    def _charge(self, operator: Long, node: Long, sign: cython.double) -> cython.double:
        before: cython.double = self._excess(node)
        resource: Long
        for resource in range(_RESOURCES):
            self.room[node * _RESOURCES + resource] -= sign * self.use[operator * _RESOURCES + resource]
        after: cython.double = self._excess(node)
        self.overfull += (after > 0) - (before > 0)
        change: cython.double = self.fine[node] * (after - before)
        return change

    @cython.cfunc
    @cython.inline
    def _excess(self, node: Long) -> cython.double:
        """In average operators, with a step at zero so that a slight excess is not almost free."""
        excess: cython.double = max(0.0, -self.room[node * _RESOURCES])
        excess += max(0.0, -self.room[node * _RESOURCES + 1])
        return excess + 0.2 if excess > 0 else 0.0

    @cython.cfunc
    def _adjust_fines(self, lenient: cython.bint) -> cython.void:
        node: Long
        for node in range(self.nodes):
            if self._excess(node) > 0:
                self.fine[node] = min(self.fine[node] * (1.05 if lenient else 1.5), 1e12 * self.least_fine)
            elif lenient:
                self.fine[node] = max(self.fine[node] * 0.99, self.least_fine)

    @cython.cfunc
    @cython.inline
    def _enter(self, operator: Long, node: Long) -> cython.void:
        self.after[operator], self.before[operator] = self.first[node], -1
        if self.first[node] >= 0:
            self.before[self.first[node]] = operator
        self.first[node] = operator
        self.where[operator] = node
        self.population[node] += 1

    @cython.cfunc
    @cython.inline
    def _leave(self, operator: Long, node: Long) -> cython.void:
        if self.before[operator] >= 0:
            self.after[self.before[operator]] = self.after[operator]
        else:
            self.first[node] = self.after[operator]
        if self.after[operator] >= 0:
            self.before[self.after[operator]] = self.before[operator]
        self.population[node] -= 1

    @cython.cfunc
    @cython.inline
    def _may_run(self, operator: Long, node: Long) -> cython.bint:
        return bool(self.own[operator * self.nodes + node] < INFINITY)

    @cython.cfunc
    @cython.inline
    def _below(self, limit: Long) -> Long:
        """A random number from Marsaglia's xorshift."""
        self.state ^= self.state << 13
        self.state ^= self.state >> 7
        self.state ^= self.state << 17
        high: Long = self.state >> 32
        return (high * limit) >> 32
