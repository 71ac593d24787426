"""What an operator reports of its attempts while it is observed. Events are named by their SEQ."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gridcep.compute.columns import Vector

# The events of a situation's attempt, each with the number of its step.
Taken: TypeAlias = list[tuple[int, int]]


class Stop(Enum):
    MATCHED = auto()
    # The next row fitted no thread.
    CONDITION = auto()
    TIME_LIMIT = auto()
    NO_MORE_ROWS = auto()
    # It was too much work to go over again.
    CUT = auto()


@dataclass(frozen=True)
class PatternAttempt:
    """A path has the mark of each row, as in tables.py."""

    stop: Stop
    # How many rows it took, and what MATCH_NUMBER() gave.
    length: int
    number: int
    # For each state that could take the next row, the path of the preferred thread in it.
    paths: dict[int, NDArray[np.int64]]
    # The latest path that was a whole match but for `$`.
    all_but_end: NDArray[np.int64] | None


@dataclass(frozen=True)
class SituationAttempt:
    taken: Taken
    # When the context of its first event ends, or FOREVER.
    closes: int


@dataclass(frozen=True)
class Veto:
    """An event of an absent step that ruled others out."""

    event: int
    step: int
    taken: Taken


@dataclass
class Observer:
    """Only the attempts that start at a `watched` event are reported."""

    watched: Container[int] = ()
    patterns: dict[int, PatternAttempt] = field(default_factory=dict)
    # For a match's first row: at how many rows after it AFTER MATCH SKIP let no attempt start.
    skips: dict[int, int] = field(default_factory=dict)
    situations: dict[int, SituationAttempt] = field(default_factory=dict)
    vetoes: dict[int, Veto] = field(default_factory=dict)
    # For batches of an alarm's events: SEQ, the side that it waited for, and a bit for each side that held.
    readings: list[tuple[Vector, Vector, Vector]] = field(default_factory=list)
