"""A pattern or a situation in outline: what can be said of an event without running the machine.

A role is a variable or a step, and a mask has a bit for each. The outline errs on the side of hope: all that
can become a match fits it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gridcep.compute.columns import flags, numbers
from gridcep.compute.evaluate import holds
from gridcep.matcher.bytecode import Cell
from gridcep.matcher.cells import Layout
from gridcep.matcher.program import ACCEPT, Program
from gridcep.matcher.tables import Tables
from gridcep.model.events import Batch
from gridcep.model.expr import Column, Expr, columns_of
from gridcep.model.types import BIGINT, DOUBLE, TEXT
from gridcep.plan.match import Match
from gridcep.plan.prefilters import gaps, prefilters
from gridcep.plan.situation import CLOSES, FITS, Form, Situation

# Later variables count as the last of these.
MOST_ROLES = 62
_MOST_FEATURES = 4
_TELLING = (BIGINT, DOUBLE, TEXT)


@dataclass(frozen=True)
class Outline:
    keys: tuple[str, ...]
    # All the columns that are read to rate an event.
    columns: frozenset[str]
    # For each event, the roles whose conditions on that event alone it meets.
    fits: Callable[[Batch], NDArray[np.int64]]
    # Values of an event that the other conditions read, and that may therefore tell what it is worth.
    features: tuple[Expr, ...]
    # For each role: those that can come next, and the fewest events from it to the end of a match.
    follows: tuple[int, ...]
    remaining: tuple[int, ...]
    starts: int
    ends: int
    # The roles that are still waited for after an event that does not fit them.
    patient: int
    # The roles whose events end attempts, so that a loss would fake a match: if waited for, and always.
    vetoes: int
    standing_vetoes: int
    shortest: int
    within: int
    # Whether all that fits the outline is a match.
    is_exact: bool
    # Whether conditions that it cannot judge need a key's events without holes, and how many before a match.
    needs_runs: bool = False
    lookback: int = 0


def outline_pattern(stage: Match, program: Program, tables: Tables, layout: Layout) -> Outline:
    tests = prefilters(stage.definitions)
    # Gaps whose rows no condition needs.
    defined = {named.name for named in stage.definitions}
    fillers = gaps(stage.pattern) - (defined if stage.prefilter is None else set())
    fillers -= {
        program.variable_of(state) for state, follow in enumerate(program.follows) if state not in follow
    }
    roles = [min(label, MOST_ROLES - 1) for label in program.labels]
    count = min(len(program.variables), MOST_ROLES) or 1
    between = _mask(label for label, name in enumerate(program.variables[:count]) if name in fillers)
    follows, remaining, ends, patient = [0] * count, [max(program.remaining, default=1)] * count, 0, between

    def roles_of(states: Iterable[int]) -> int:
        return _mask(roles[state] for state in states if 0 <= state < program.at_end)

    for state, role in enumerate(roles):
        follows[role] |= roles_of(program.follows[state])
        remaining[role] = min(remaining[role], program.remaining[state])
        ends |= (ACCEPT in program.follows[state] or program.at_end in program.follows[state]) << role
        if between >> role & 1:
            patient |= follows[role]
    own = [
        tests.get(name) if role < MOST_ROLES - 1 else None
        for role, name in enumerate(program.variables[:count])
    ]
    read = dict.fromkeys(layout.columns[cell.column] for cell in tables.cells())
    judged = all(isinstance(test, Cell) and not test.offset for test in tables.conditions.values())
    return Outline(
        keys=stage.partition_by,
        columns=frozenset({*stage.partition_by, *columns_of([*own, *read])}),
        fits=partial(_pattern_fits, own, between),
        features=_telling(read),
        follows=tuple(follows),
        remaining=tuple(remaining),
        starts=roles_of((*program.start, *program.start_of_partition)) & ~between,
        ends=ends,
        patient=patient,
        vetoes=between,
        standing_vetoes=0,
        shortest=max(1, program.shortest),
        within=stage.within or 0,
        is_exact=judged and program.at_end == count,
        needs_runs=not judged and (not between or any(cell.offset for cell in tables.cells())),
        lookback=tables.lookback,
    )


def outline_situation(stage: Situation) -> Outline:
    """The role after the steps is that of the news that a context has closed."""
    steps, count = stage.steps, len(stage.steps)
    absent = _mask(role for role, step in enumerate(steps) if step.absent)
    present = (1 << count) - 1 & ~absent
    required = [role for role, step in enumerate(steps) if step.required]
    shortest = stage.count if stage.form is Form.AT_LEAST else sum(step.required for step in steps)
    if stage.form is Form.SEQUENCE:
        follows = [
            _up_to_required(stage, role + 1) | (step.most != 1) << role for role, step in enumerate(steps)
        ]
        remaining = [max(1, sum(step.required for step in steps[role:])) for role in range(count)]
        starts, ends, before = 1 << required[0], present & -1 << required[-1], (1 << required[0]) - 1
    else:
        follows, remaining = [present] * count, [max(1, shortest - 1)] * count
        starts, ends, before = present, present * (shortest == 1), -1
    is_plain = stage.form is Form.SEQUENCE and shortest == len(required) and not (absent or stage.consume)
    return Outline(
        keys=stage.partition_by,
        columns=frozenset({*stage.partition_by, *columns_of(stage.conditions), FITS}),
        fits=partial(_situation_fits, count),
        features=_telling(
            Column(stage.input_schema.field(name).type, name) for name in sorted(columns_of(stage.conditions))
        ),
        follows=(*follows, 0),
        remaining=(*remaining, 1),
        starts=starts,
        ends=ends,
        patient=present | absent,
        vetoes=absent,
        standing_vetoes=absent & before | 1 << count,
        shortest=shortest,
        within=stage.within or 0,
        is_exact=is_plain and not stage.conditions,
    )


def _pattern_fits(tests: list[Expr | None], between: int, batch: Batch) -> NDArray[np.int64]:
    """A gap's role is taken by the events that break it."""
    fits = np.zeros(batch.num_rows, np.int64)
    for role, test in enumerate(tests):
        fits |= 1 << role if test is None else flags(holds(test, batch)).astype(np.int64) << role
    return fits ^ between


def _situation_fits(steps: int, batch: Batch) -> NDArray[np.int64]:
    fits = numbers(batch.column(FITS))
    return np.where(fits == CLOSES, 1 << steps, fits)


def _up_to_required(stage: Situation, first: int) -> int:
    steps = stage.steps
    last = next((role for role in range(first, len(steps)) if steps[role].required), len(steps) - 1)
    return _mask(range(first, last + 1))


def _telling(values: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(value for value in values if value.type in _TELLING)[:_MOST_FEATURES]


def _mask(roles: Iterable[int]) -> int:
    return sum({1 << role for role in roles})
