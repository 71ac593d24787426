"""Picks one option for every need.

Penalties count first: their sums are minimised rank by rank. Among the choices that tie, the cost is

    system weight * (power of each source that is on, once) + the monitoring cost of each option taken

A source runs in one configuration, observes at most its capacity of targets, and draws on its budget.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from gridcep.placement.options import Budget
from gridcep.placement.program import Program

# The best that has been found by then is taken. A limit in seconds would not let recovery repeat a decision.
_MOST_BRANCHES = 2_000
_NO_DEADLINE = Budget(math.inf, lambda: 0.0)


@dataclass(frozen=True, slots=True)
class Option:
    """A source in one configuration for one need; or, without a source, leaving the need unserved."""

    penalty: tuple[int, ...]
    source: str | None = None
    configuration: str = ""
    power: float = 0.0
    monitoring: float = 0.0
    capacity: int | None = None
    budget: str | None = None


# The options of one need. One of them has no source, so there is always a solution.
Need: TypeAlias = Sequence[Option]


@dataclass
class Selector:
    system_weight: float = 1.0
    budgets: Mapping[str, float] = field(default_factory=dict)
    # The work done so far.
    needs_solved: int = 0
    programs_solved: int = 0

    def select(self, needs: Sequence[Need]) -> list[Option]:
        self.needs_solved += len(needs)
        needs = [[option for option in need if option.power <= self._limit(option)] for need in needs]
        chosen: dict[int, Option] = {}
        for group in self._groups(needs):
            chosen.update(zip(group, self._solve([needs[index] for index in group]), strict=True))
        return [chosen[index] for index in range(len(needs))]

    def cost(self, chosen: Sequence[Option]) -> float:
        powers = {option.source: option.power for option in chosen}
        return self.system_weight * sum(powers.values()) + sum(option.monitoring for option in chosen)

    def _limit(self, option: Option) -> float:
        return math.inf if option.budget is None else self.budgets[option.budget]

    def _groups(self, needs: Sequence[Need]) -> list[list[int]]:
        """Needs that share neither a source nor a budget have nothing to do with each other."""
        groups = {index: [index] for index in range(len(needs))}
        first_user: dict[Hashable, int] = {}
        for index, need in enumerate(needs):
            for link in dict.fromkeys(link for option in need if (link := link_of(option))):
                small, large = sorted((groups[index], groups[first_user.setdefault(link, index)]), key=len)
                if small is not large:
                    large += small
                    groups.update(dict.fromkeys(small, large))
        return [sorted(group) for index, group in groups.items() if group[0] == index]

    def _solve(self, needs: list[Need]) -> list[Option]:
        least = [min(option.penalty for option in need) for need in needs]
        best = [[o for o in need if o.penalty == low] for need, low in zip(needs, least, strict=True)]
        alone = [min(need, key=lambda o: self.system_weight * o.power + o.monitoring) for need in best]
        if len(needs) == 1 or (all(len(need) == 1 for need in best) and self._is_feasible(alone)):
            return alone
        # If every need can have its least penalty, nothing is left to settle but the cost.
        return self._program(best, None, {}) or self._rank_by_rank(needs)

    def _is_feasible(self, chosen: Sequence[Option]) -> bool:
        users: dict[str, list[Option]] = defaultdict(list)
        drawn: dict[str, float] = defaultdict(float)
        for option in chosen:
            if option.source is not None:
                users[option.source].append(option)
        for first, *others in users.values():
            if len(others) >= (first.capacity or math.inf):
                return False
            if any(other.configuration != first.configuration for other in others):
                return False
            if first.budget is not None:
                drawn[first.budget] += first.power
        return all(power <= self.budgets[budget] for budget, power in drawn.items())

    def _rank_by_rank(self, needs: list[Need]) -> list[Option]:
        chosen = [next(option for option in need if option.source is None) for need in needs]
        settled: dict[int, int] = {}
        for rank in range(len(chosen[0].penalty)):
            values = [[option.penalty[rank] for option in need] for need in needs]
            if any(min(own) < max(own) for own in values):
                if sum(option.penalty[rank] for option in chosen) > sum(map(min, values)):
                    chosen = self._program(needs, rank, settled) or chosen
                settled[rank] = sum(option.penalty[rank] for option in chosen)
        return self._program(needs, None, settled) or chosen

    def _program(
        self, needs: Sequence[Need], rank: int | None, settled: Mapping[int, int]
    ) -> list[Option] | None:
        """Minimises one rank of the penalty, or else the cost, with the settled ranks held at their sums."""
        self.programs_solved += 1
        options = [option for need in needs for option in need]
        program = Program()
        taken = program.columns(len(options), binary=True)
        ones = np.ones(len(needs))
        program.put(np.repeat(program.rows(ones, ones), list(map(len, needs))), taken, 1.0)
        running, powers = self._add_sources(program, options)
        for earlier, total in settled.items():
            program.put(program.rows(-np.inf, total + 0.5), taken, [o.penalty[earlier] for o in options])
        if rank is None:
            program.charge(taken, [option.monitoring for option in options])
            program.charge(running, self.system_weight * powers)
        else:
            program.charge(taken, [option.penalty[rank] for option in options])
        values, _ = program.minimise(_NO_DEADLINE, None, _MOST_BRANCHES)
        return None if values is None else [options[index] for index in np.flatnonzero(values[taken] > 0.5)]

    def _add_sources(self, program: Program, options: Sequence[Option]) -> tuple[np.ndarray, np.ndarray]:
        """A column for each configuration that may run, and its power. Options are the first columns."""
        users: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, option in enumerate(options):
            if option.source is not None:
                users[option.source, option.configuration].append(index)
        running = program.columns(len(users), binary=True)
        one_each = {source: program.rows(-np.inf, 1.0) for source in dict.fromkeys(s for s, _ in users)}
        budgets = dict.fromkeys(option.budget for option in options)
        drawn = {name: program.rows(-np.inf, self.budgets[name]) for name in budgets if name is not None}
        for column, ((source, _), indices) in zip(running, users.items(), strict=True):
            option = options[indices[0]]
            needs_it = program.rows(-np.inf, np.zeros(len(indices)))
            program.put(needs_it, indices, 1.0)
            program.put(needs_it, column, -1.0)
            program.put(one_each[source], column, 1.0)
            if option.capacity is not None and option.capacity < len(indices):
                program.put(
                    program.rows(-np.inf, 0.0), [*indices, column], [*np.ones(len(indices)), -option.capacity]
                )
            if option.budget is not None:
                program.put(drawn[option.budget], column, option.power)
        return running, np.array([options[indices[0]].power for indices in users.values()])


def link_of(option: Option) -> tuple[str, str] | None:
    """What ties an option to those of other needs."""
    if option.budget is not None:
        return "budget", option.budget
    return None if option.source is None else ("source", option.source)
