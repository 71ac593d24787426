"""A pattern tree becomes a program: states that each take one row, and their successors by preference."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import permutations

from gridcep.model.errors import Place, ProgramError
from gridcep.plan.pattern import (
    Alternation,
    Anchor,
    Concatenation,
    Exclusion,
    Pattern,
    Permutation,
    Quantified,
    Variable,
)

# In a list of successors: the match may end here. Nothing follows it, since that would never be preferred.
ACCEPT = -1
MAX_UNROLLED = 20_000
MAX_TRANSITIONS = 400_000


@dataclass(frozen=True)
class Program:
    """States are numbered from 0. The one after the last, `at_end`, waits for the end of the partition."""

    variables: tuple[str, ...]
    # For each state: its variable's number, whether its row is left out of the output, and its successors.
    labels: tuple[int, ...]
    excluded: tuple[bool, ...]
    follows: tuple[tuple[int, ...], ...]
    start: tuple[int, ...]
    start_of_partition: tuple[int, ...]

    @property
    def at_end(self) -> int:
        return len(self.labels)

    @property
    def is_anchored_at_end(self) -> bool:
        return any(self.at_end in follow for follow in self.follows)

    @property
    def shortest(self) -> int:
        """The fewest rows in a match."""
        return min(
            self._rows_before.get(ACCEPT, MAX_UNROLLED), self._rows_before.get(self.at_end, MAX_UNROLLED)
        )

    def variable_of(self, state: int) -> str | None:
        """None for the two that take no row."""
        return self.variables[self.labels[state]] if 0 <= state < self.at_end else None

    @cached_property
    def remaining(self) -> tuple[int, ...]:
        """For each state, the fewest rows from its own to the end of a match."""
        earlier: dict[int, list[int]] = defaultdict(list)
        for state, follow in enumerate(self.follows):
            for target in follow:
                earlier[target].append(state)
        distances = _distances((ACCEPT, self.at_end), earlier)
        return tuple(distances.get(state, MAX_UNROLLED) for state in range(self.at_end))

    @cached_property
    def depths(self) -> dict[int, int]:
        """For each label that can be reached, the fewest rows of a match that come before it."""
        depths: dict[int, int] = {}
        for state, distance in self._rows_before.items():
            if 0 <= state < self.at_end:
                depths.setdefault(self.labels[state], distance)
        return depths

    @cached_property
    def _rows_before(self) -> dict[int, int]:
        return _distances(self.start + self.start_of_partition, dict(enumerate(self.follows)))


def _distances(origins: tuple[int, ...], links: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Nearest first."""
    distances = dict.fromkeys(origins, 0)
    queue = deque(distances)
    while queue:
        state = queue.popleft()
        for target in links.get(state, ()):
            if target not in distances:
                distances[target] = distances[state] + 1
                queue.append(target)
    return distances


@dataclass(eq=False)
class _Node:
    """Takes a row if it has a state, tests a position if it has an anchor, and otherwise only branches."""

    targets: list["_Node"] = field(default_factory=list)
    state: int | None = None
    anchor: Anchor | None = None


def compile_pattern(pattern: Pattern, place: Place | None = None) -> Program:
    builder = _Builder(place)
    entry = builder.build(pattern, _Node(state=ACCEPT), excluded=False)
    successors = cache(builder.successors)
    variables = tuple(dict.fromkeys(_variables(pattern)))
    numbers = {name: number for number, name in enumerate(variables)}
    return Program(
        variables=variables,
        labels=tuple(numbers[name] for name, _, _ in builder.states),
        excluded=tuple(excluded for _, excluded, _ in builder.states),
        follows=tuple(successors(following, False) for _, _, following in builder.states),
        start=successors(entry, False),
        start_of_partition=successors(entry, True),
    )


def _variables(pattern: Pattern) -> list[str]:
    match pattern:
        case Variable(name):
            return [name]
        case Exclusion(part) | Quantified(part):
            return _variables(part)
        case Concatenation(parts) | Alternation(parts) | Permutation(parts):
            return [name for part in parts for name in _variables(part)]
    return []


class _Builder:
    """Unrolls a pattern from its end to its start, into a graph whose branches are in order of preference."""

    def __init__(self, place: Place | None) -> None:
        self.states: list[tuple[str, bool, _Node]] = []
        self._place = place
        self._unrolled = self._transitions = 0

    def build(self, pattern: Pattern, following: _Node, excluded: bool) -> _Node:
        self._unrolled += 1
        if self._unrolled > MAX_UNROLLED:
            raise ProgramError(
                f"The pattern has more than {MAX_UNROLLED:,} parts once its counts and PERMUTEs are written "
                "out. Use smaller counts, or A+ with count(A.*) in DEFINE.",
                self._place,
            )
        match pattern:
            case Variable(name):
                self.states.append((name, excluded, following))
                return _Node(state=len(self.states) - 1)
            case Anchor():
                return _Node([following], anchor=pattern)
            case Exclusion(part):
                return self.build(part, following, True)
            case Alternation(parts):
                return _Node([self.build(part, following, excluded) for part in parts])
            case Concatenation(parts):
                for part in reversed(parts):
                    following = self.build(part, following, excluded)
                return following
            case Permutation(parts):
                return self._permutation(parts, following, excluded)
            case Quantified():
                return self._quantified(pattern, following, excluded)

    def successors(self, entry: _Node, at_start: bool) -> tuple[int, ...]:
        """The states that can come next. A cycle that takes no row is not followed a second time."""
        reached = self._reach(entry, (Anchor(True),) * at_start)
        if ACCEPT in reached:
            return tuple(reached[: reached.index(ACCEPT) + 1])
        # No row follows a `$`, so it matters only whether the match can end after it.
        ends = ACCEPT in self._reach(entry, (Anchor(False),))
        return (*reached, len(self.states)) if ends else tuple(reached)

    def _reach(self, entry: _Node, passable: tuple[Anchor, ...]) -> list[int]:
        reached, seen, stack = [], set(), [entry]
        while stack:
            node = stack.pop()
            if node in seen:
                continue
            seen.add(node)
            if node.state is not None:
                reached.append(node.state)
            elif node.anchor is None or node.anchor in passable:
                stack.extend(reversed(node.targets))
        self._transitions += len(seen)
        if self._transitions > MAX_TRANSITIONS:
            raise ProgramError(
                "The pattern has too many optional parts in a row once its counts are written out. "
                "Write A{0,n} in the place of (A?){n}.",
                self._place,
            )
        return reached

    def _quantified(self, pattern: Quantified, following: _Node, excluded: bool) -> _Node:
        def choices(again: _Node) -> list[_Node]:
            return [again, following] if pattern.greedy else [following, again]

        entry, required = following, pattern.least
        if pattern.most is None:
            loop = _Node()
            body = self.build(pattern.part, loop, excluded)
            loop.targets = choices(body)
            entry, required = (body, required - 1) if required else (_Node(choices(body)), 0)
        else:
            for _ in range(pattern.most - pattern.least):
                entry = _Node(choices(self.build(pattern.part, entry, excluded)))
        for _ in range(required):
            entry = self.build(pattern.part, entry, excluded)
        return entry

    def _permutation(self, parts: tuple[Pattern, ...], following: _Node, excluded: bool) -> _Node:
        @cache
        def in_order(order: tuple[int, ...]) -> _Node:
            return self.build(parts[order[0]], in_order(order[1:]), excluded) if order else following

        @cache
        def in_any_order(left: frozenset[int]) -> _Node:
            branches = [self.build(parts[i], in_any_order(left - {i}), excluded) for i in sorted(left)]
            return _Node(branches) if left else following

        if len(parts) > MAX_UNROLLED.bit_length():
            raise ProgramError(f"PERMUTE of {len(parts)} parts has too many orders to try.", self._place)
        # Orders may share their first part only if that has a single way to match.
        if all(isinstance(part, Variable) for part in parts):
            return in_any_order(frozenset(range(len(parts))))
        return _Node([in_order(order) for order in permutations(range(len(parts)))])
