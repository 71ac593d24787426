"""The problem as a mixed-integer program, for HiGHS.

A binary column says that a task is on a node. Each edge carries one unit from its tail's node to its
head's: as a flow over the links, or, where that is smaller or the very route matters, between pairs of
nodes. Both forms are far tighter than a product of binaries.
"""

from dataclasses import dataclass

import numpy as np

from gridcep.placement.costs import Costs, moved
from gridcep.placement.network import Floats, Indices, Mask
from gridcep.placement.options import Budget, Objective
from gridcep.placement.problem import Problem
from gridcep.placement.program import Program


@dataclass(frozen=True, eq=False)
class SolverResult:
    placement: Indices | None
    # On the placements that were allowed, with fines for moves; infinite if there is none.
    bound: float


def size(problem: Problem, allowed: Mask) -> int:
    """About how many columns the program would have."""
    choices = allowed.sum(axis=1)
    pairs = choices[problem.tails] * choices[problem.heads]
    if not _routes_matter(problem):
        pairs = np.minimum(pairs, 2 * len(problem.network.links))
    return int(choices.sum() + pairs.sum())


def solve_program(
    costs: Costs, allowed: Mask, budget: Budget, start: Indices | None = None, branches: int | None = None
) -> SolverResult:
    """The best placement among the `allowed`, as far as the budget and a number of `branches` reach."""
    model = _Model(costs, allowed)
    hint = None if start is None else model.choice[np.arange(len(start)), start]
    values, bound = model.program.minimise(budget, hint, branches)
    if values is None:
        return SolverResult(None, bound)
    return SolverResult(np.where(allowed, values[model.choice], -1).argmax(axis=1), bound)


def _routes_matter(problem: Problem) -> bool:
    """A flow may take any way round a loop, but a message takes only the fastest."""
    return not problem.network.is_tree and (
        problem.objective is Objective.TRAFFIC or bool(problem.link_limits)
    )


class _Model:
    def __init__(self, costs: Costs, allowed: Mask) -> None:
        self.costs, self.problem, self.network = costs, costs.problem, costs.problem.network
        self.program = Program()
        self.tasks, self.nodes = np.nonzero(allowed)
        self.chosen = self.program.columns(len(self.tasks), binary=True)
        self.choice = np.full(allowed.shape, -1)
        self.choice[allowed] = self.chosen
        self.options = [np.flatnonzero(row) for row in allowed]
        # Columns, with their edges and then the two nodes or the link.
        self._pairs: list[Indices] = [np.zeros((4, 0), np.int64)]
        self._flows: list[Indices] = [np.zeros((3, 0), np.int64)]

        self.program.put(self.program.rows(np.ones(len(allowed)), 1)[self.tasks], self.chosen, 1)
        self._limit_nodes()
        for number in range(len(self.problem.edges)):
            self._carry(number)
        self.pairs, self.flows = np.hstack(self._pairs), np.hstack(self._flows)
        self._limit_links()
        if self.problem.objective is Objective.SLOWEST_PATH:
            self._minimise_slowest_path()
        else:
            self._minimise_sum()

    def _limit_nodes(self) -> None:
        for use, room in zip(self.problem.use.T, self.problem.room.T, strict=True):
            self._limit(self.nodes, self.chosen, use[self.tasks], room)

    def _limit(self, holders: Indices, columns: Indices, amounts: Floats, room: Floats) -> None:
        """Adds a row for each node or link that could be overfull, scaled so that tolerances are relative."""
        tight = np.bincount(holders, amounts, len(room)) > room
        scale = np.maximum(room, 1e-9) / 100
        rows = np.zeros(len(room), np.int64)
        rows[tight] = self.program.rows(-np.inf, room[tight] / scale[tight])
        kept = tight[holders] & (amounts > 0)
        self.program.put(rows[holders[kept]], columns[kept], amounts[kept] / scale[holders[kept]])

    def _carry(self, number: int) -> None:
        edge = self.problem.edges[number]
        starts, ends = self.options[edge.tail], self.options[edge.head]
        leaving, arriving = self.choice[edge.tail, starts], self.choice[edge.head, ends]
        if len(starts) == 1 or len(ends) == 1:
            columns = arriving if len(starts) == 1 else leaving
            self._pairs.append(np.array(np.broadcast_arrays(columns, number, starts, ends)))
            return
        links = self._links_between(np.union1d(starts, ends))
        if len(starts) * len(ends) <= 2 * len(links) or _routes_matter(self.problem):
            columns = self.program.columns(len(starts) * len(ends))
            a, b = np.divmod(np.arange(len(columns)), len(ends))
            for side, totals in ((a, leaving), (b, arriving)):
                rows = self.program.rows(np.zeros(len(totals)), 0)
                self.program.put(rows[side], columns, 1)
                self.program.put(rows, totals, -1)
            self._pairs.append(np.array(np.broadcast_arrays(columns, number, starts[a], ends[b])))
            return
        touched = np.unique(self.network.ends[links])
        rows = np.zeros(len(self.network), np.int64)
        rows[touched] = self.program.rows(np.zeros(len(touched)), 0)
        self.program.put(rows[starts], leaving, 1)
        self.program.put(rows[ends], arriving, -1)
        for direction in (1, -1):
            columns = self.program.columns(len(links))
            self.program.put(rows[self.network.ends[links]], columns[:, None], [direction, -direction])
            self._flows.append(np.array(np.broadcast_arrays(columns, number, links)))

    def _links_between(self, nodes: Indices) -> Indices:
        if not self.network.is_tree:
            return np.arange(len(self.network.links))
        return np.unique(self.network.crossings(nodes, np.full_like(nodes, nodes[0]))[1])

    def _limit_links(self) -> None:
        if not self.problem.link_limits:
            return
        pairs, crossed = self.network.crossings(self.pairs[2], self.pairs[3])
        columns, edges, links = np.hstack([[*self.pairs[:2, pairs], crossed], self.flows])
        for traffic, room in self.problem.link_limits:
            self._limit(links, columns, traffic[edges], room)

    def _lengths(self, metric: Floats, lengths: Floats) -> tuple[Indices, Indices, Floats]:
        """Columns and their edges, with what each adds to the length of its edge."""
        columns, edges = np.hstack([self.pairs[:2], self.flows[:2]])
        return columns, edges, np.concatenate([metric[self.pairs[2], self.pairs[3]], lengths[self.flows[2]]])

    def _latencies(self) -> Indices:
        """A column for each task that is at least the latency up to and including it."""
        problem, program = self.problem, self.program
        done = program.columns(len(problem.tasks), upper=problem.deadlines)
        started = program.columns(len(problem.tasks))
        rows = program.rows(np.zeros(len(done)), 0)
        program.put(rows, [done, started], [[1], [-1]])
        program.put(rows[self.tasks], self.chosen, -problem.times[self.tasks] / self.network.cpu[self.nodes])
        rows = program.rows(np.zeros(len(problem.edges)), np.inf)
        program.put(rows, [started[problem.heads], done[problem.tails]], [[1], [-1]])
        columns, edges, lengths = self._lengths(self.network.distance, self.network.latency)
        program.put(rows[edges], columns, -lengths)
        return done

    def _minimise_sum(self) -> None:
        if self.problem.latency_bounds:
            self._latencies()
        columns, edges, lengths = self._lengths(self.costs.metric, self.costs.lengths)
        self.program.charge(columns, self.costs.weights[edges] * lengths)
        self.program.charge(self.chosen, self.costs.own[self.tasks, self.nodes])

    def _minimise_slowest_path(self) -> None:
        done, slowest = self._latencies(), self.program.columns(1)
        rows = self.program.rows(np.zeros(len(done)), np.inf)
        self.program.put(rows, slowest, 1)
        self.program.put(rows, done, -1)
        self.program.charge(slowest, 1)
        self.program.charge(self.chosen, self.costs.move_fine * moved(self.problem)[self.tasks, self.nodes])
