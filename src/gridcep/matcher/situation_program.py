"""Turns a Situation into the tables that the compiled search and its machine run on.

Each event that a match requires has a position, so `A{2}, B` has three. Step i keeps the events that fit
it on trail i. A mask has a bit for each step.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from gridcep.matcher.bytecode import Assembler, hoist
from gridcep.matcher.cells import Layout
from gridcep.matcher.kernel import Evaluator, Rows
from gridcep.model.expr import Column, Expr, Navigate
from gridcep.plan.situation import Form, Pick, Situation, Step, steps_named

# For one event or deadline.
MOST_MATCHES = 100_000
MOST_TRIES = 10_000_000

# In the place of FITS: an event of a key that is set aside.
SET_ASIDE = -2

_NO_LIMIT = 2**31 - 1
_MOST_MARKS = 16


class TooManyCombinations(Exception):
    """One event or deadline went past MOST_MATCHES or MOST_TRIES."""


@dataclass(frozen=True)
class Conditions:
    """The conditions that relate steps. Slot i takes the number of step i's event, which is its row."""

    layout: Layout
    rows: Rows
    evaluator: Evaluator
    entries: NDArray[np.int32]


class Program:
    # The machine pauses when its matches hold this many events, so that long ones do not pile up.
    pause_at = 2_000_000

    def __init__(self, stage: Situation) -> None:
        self._stage = stage
        # AT LEAST n is a sequence of one step that n events fill.
        steps = (Step("", stage.count, stage.count),) if stage.form is Form.AT_LEAST else stage.steps
        self._steps = steps
        self.step_at = _ints(index for index, step in enumerate(steps) for _ in range(step.required))
        # Step i has the positions from begins[i] up to begins[i + 1].
        self.begins = _ints([0, *accumulate(step.required for step in steps)])
        self.extras = _ints(_NO_LIMIT if step.most is None else step.most - step.least for step in steps)
        named = [steps_named(condition) for condition in stage.conditions]
        self.condition_steps = _ints(_mask(step.name in names for step in steps) for names in named)

        self.ordered = stage.form is not Form.ALL_OF
        self.related = bool(stage.conditions)
        self.distinct = stage.distinct is not None
        self.closable = bool(stage.instance)
        self.expires = stage.expiry is not None or self.closable
        self.within = stage.within or 0
        self.consume = stage.consume
        self.waits = stage.waits
        # With one position there is nothing to pick from.
        self.latest = stage.pick is Pick.LATEST and len(self.step_at) > 1
        self.every = stage.pick is Pick.EVERY and len(self.step_at) > 1

        self.absent = _mask(step.absent for step in steps)
        self.present = _mask(not step.absent for step in steps)
        self._first = int(self.step_at[0])
        # The trail of the events that start attempts. A first step that takes one event needs no other.
        self.starts = self._first if self.ordered and steps[self._first].most == 1 else len(steps)
        self.width = max(len(steps), self.starts + 1)

    @property
    def opening(self) -> int:
        """The steps whose events start an attempt."""
        return 1 << self._first if self.ordered else self.present

    @property
    def closing(self) -> int:
        """The steps whose events can complete a match as they arrive."""
        final = self._steps[-1]
        if not self.ordered:
            return 0 if self.waits else self.present
        return 0 if final.absent or final.most is None else 1 << len(self._steps) - 1

    @property
    def retained(self) -> int:
        """The steps whose events can be needed after they have arrived."""
        at_once = self.ordered and self._steps[-1].most == 1 and not self.waits
        return (self.absent | self.present) & ~(self.closing if at_once else 0)

    @property
    def lookback(self) -> int:
        """The absent steps whose events rule out attempts that start after them."""
        return self.absent & (1 << self._first) - 1 if self.ordered else self.absent

    @property
    def fatal(self) -> int:
        """The absent steps that end an attempt for good when they rule out one of its combinations."""
        if self.latest or self.every:
            return 0
        return self.prompt if self.consume else self.absent

    @property
    def prompt(self) -> int:
        """The absent steps whose events can end an attempt as they arrive."""
        if self.latest or not self.ordered:
            return 0
        # Only the first event of an attempt is certain to stay, unless NEXT runs without consuming.
        settled = 1 if self.every or self.consume else len(self.step_at)
        return self.absent & _mask(
            0 < self.begins[index] <= settled and not self._names_later_step(index)
            for index in range(len(self._steps))
        )

    @property
    def thinned(self) -> int:
        """The steps that need only the first of their events after each event of the position before."""
        if self.latest or self.every or not self._plain_sequence:
            return 0
        return self.present & ~self.opening & _mask(step.least == step.most == 1 for step in self._steps)

    @property
    def supersedes(self) -> bool:
        """Whether a first event is of no more use once another follows it directly."""
        return self.latest and self._plain_sequence and not self.waits and self.starts == self._first

    @property
    def marked(self) -> int:
        """For how many positions after the first an attempt notes how far it has looked."""
        scans = self.related and self.ordered and not (self.latest or self.every)
        return min(len(self.step_at) - 2 + self.waits, _MOST_MARKS) if scans and len(self.step_at) > 1 else 0

    @property
    def needs_sorting(self) -> bool:
        """Whether the search gives the events of a match out of order."""
        return not self.ordered or bool(self.extras.any())

    def assemble(self) -> Conditions | None:
        """With an empty store of rows."""
        if not self.related:
            return None
        layout = Layout()
        hoisted = [self._hoist(condition, layout) for condition in self._stage.conditions]
        assembler = Assembler(layout, len(self._steps))
        entries = _ints(map(assembler.add, hoisted))
        rows = Rows(len(layout.columns))
        return Conditions(layout, rows, assembler.evaluator(rows), entries)

    @property
    def _plain_sequence(self) -> bool:
        return self.ordered and not (self.related or self.distinct or self.consume)

    def _names_later_step(self, index: int) -> bool:
        return any(steps >> index > 1 and steps >> index & 1 for steps in self.condition_steps)

    def _hoist(self, condition: Expr, layout: Layout) -> Expr:
        slots = {step.name: index for index, step in enumerate(self._steps)}
        located: dict[str, tuple[int, Expr]] = {}

        def as_column(part: Expr) -> Expr | None:
            if not isinstance(part, Navigate):
                return None
            name = str(len(located))
            located[name] = (slots[part.variables[0]], part.args[0])
            return Column(part.type, name)

        return hoist(condition.rewrite(as_column), layout, lambda column: located[column.name])


def _ints(values: Iterable[int]) -> NDArray[np.int32]:
    return np.array(list(values), np.int32)


def _mask(flags: Iterable[object]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)
