"""A program and its conditions as the flat tables that the compiled machine reads."""

from collections.abc import Iterable

import numpy as np

from gridcep.matcher.bytecode import Assembler, Cell, Slot, hoist
from gridcep.matcher.cells import Layout
from gridcep.matcher.probes import Probes
from gridcep.matcher.program import ACCEPT, Program
from gridcep.matcher.registers import FIRST_REGISTER, NUMBER_SLOT, ROW_SLOT, Registers
from gridcep.model.expr import Expr
from gridcep.plan.match import Match

# As in records.pxd.
_STEP_FIELDS = ("label", "mark", "condition", "shareable", "follow", "follow_end", "update", "update_end")
_STEP = np.dtype([(name, np.int32) for name in _STEP_FIELDS])
_NONE = -1


class Tables:
    """`steps` has a row for each state, one for `at_end`, and one for each of the two ways to start.

    A state's mark is twice its label, plus 1 if it is excluded. Its verdict on a row is shareable among
    threads if its condition reads no register. `updates` holds pairs of a register and the entry of its new
    value. `keeps[state, register]` says whether a later condition may read the register: the others are
    cleared, so that threads which differ only in them merge.
    """

    def __init__(self, stage: Match, program: Program, layout: Layout) -> None:
        self._program = program
        self._layout = layout
        registers = Registers(layout, stage.place)
        definitions = {named.name: named.expr for named in stage.definitions}
        self.conditions = {
            label: self._hoist(registers.translate(definitions[name], name))
            for label, name in enumerate(program.variables)
            if name in definitions
        }
        self._updates = self._find_updates(registers)
        self.registers = len(registers.slots)
        self.assembler = Assembler(layout, FIRST_REGISTER + self.registers)
        self._live_before, self._live_after = self._liveness()
        self._fill()
        # Without registers, attempts merge and need none.
        self.probes = Probes(
            self.conditions if self.has_registers else {}, len(program.variables), self.assembler
        )

    @property
    def has_registers(self) -> bool:
        return any(self._live_before)

    @property
    def reads_match_number(self) -> bool:
        return any(isinstance(part, Slot) and part.index == NUMBER_SLOT for _, part in self._parts())

    @property
    def lookahead(self) -> int:
        return max([0, *(cell.offset for cell in self.cells())])

    @property
    def lookback(self) -> int:
        """How far before the start of a match its conditions can reach."""
        depths = self._program.depths
        cells = ((label, part) for label, part in self._parts() if isinstance(part, Cell))
        return max([0, *(-cell.offset - depths.get(label, 0) for label, cell in cells)])

    def cells(self) -> list[Cell]:
        """What the conditions read of rows."""
        return [part for _, part in self._parts() if isinstance(part, Cell)]

    def _parts(self) -> Iterable[tuple[int, Expr]]:
        updates = ((label, expr) for (label, _), expr in self._updates.items())
        return ((label, part) for label, expr in (*self.conditions.items(), *updates) for part in expr.walk())

    def _hoist(self, expr: Expr) -> Expr:
        return hoist(expr, self._layout, lambda column: (ROW_SLOT, column))

    def _find_updates(self, registers: Registers) -> dict[tuple[int, int], Expr]:
        """By label and register, for the registers that a condition reads, directly or through others."""
        updates: dict[tuple[int, int], Expr] = {}
        wanted, done = 0, 0
        for condition in self.conditions.values():
            wanted |= _reads(condition)
        while wanted & ~done:
            register = (wanted & ~done).bit_length() - 1
            done |= 1 << register
            for label, name in enumerate(self._program.variables):
                expr = registers.updated(registers.slots[register], name)
                if expr != registers.slots[register]:
                    updates[label, register] = self._hoist(expr)
                    wanted |= _reads(expr)
        return updates

    def _liveness(self) -> tuple[list[int], list[int]]:
        """For each state, as bits: the registers that matter before it takes its row, and after."""
        program = self._program
        tested = {label: _reads(condition) for label, condition in self.conditions.items()}
        sources = {key: _reads(expr) for key, expr in self._updates.items()}
        before = [tested.get(label, 0) for label in program.labels]
        after = [0] * program.at_end
        earlier: list[list[int]] = [[] for _ in program.labels]
        for state, follow in enumerate(program.follows):
            for target in follow:
                if target not in (ACCEPT, program.at_end):
                    earlier[target].append(state)
        changed = [state for state, live in enumerate(before) if live]
        while changed:
            target = changed.pop()
            for state in earlier[target]:
                old, fresh = before[state], before[target] & ~after[state]
                after[state] |= fresh
                for register in _members(fresh):
                    before[state] |= sources.get((program.labels[state], register), 1 << register)
                if before[state] != old:
                    changed.append(state)
        return before, after

    def _fill(self) -> None:
        program = self._program
        tests = {label: self.assembler.add(expr) for label, expr in self.conditions.items()}
        shared = {label: not _reads(expr) for label, expr in self.conditions.items()}
        entries = {key: self.assembler.add(expr) for key, expr in self._updates.items()}
        targets: list[int] = []
        updates: list[int] = []

        def span(table: list[int], items: Iterable[int]) -> tuple[int, int]:
            start = len(table)
            table.extend(items)
            return start, len(table)

        steps = []
        self.keeps = np.zeros((program.at_end + 1, self.registers + 1), np.uint8)
        for state, label in enumerate(program.labels):
            written = [
                register for register in _members(self._live_after[state]) if (label, register) in entries
            ]
            pairs = (item for register in written for item in (register, entries[label, register]))
            test = (tests.get(label, _NONE), shared.get(label, True))
            mark = 2 * label + program.excluded[state]
            steps.append((label, mark, *test, *span(targets, program.follows[state]), *span(updates, pairs)))
            if self._live_before[state]:
                self.keeps[state, _members(self._live_before[state])] = 1
        for follow in ((), program.start, program.start_of_partition):
            # An attempt starts at a row, so it does not start at the end.
            states = (state for state in follow if state != program.at_end)
            steps.append((_NONE, _NONE, _NONE, False, *span(targets, states), 0, 0))
        self.steps = np.array(steps, _STEP)
        self.targets = np.array(targets, np.int32)
        self.updates = np.array(updates, np.int32)


def _reads(expr: Expr) -> int:
    slots = {part.index for part in expr.walk() if isinstance(part, Slot)}
    return sum(1 << (slot - FIRST_REGISTER) for slot in slots if slot >= FIRST_REGISTER)


def _members(bits: int) -> list[int]:
    return [index for index in range(bits.bit_length()) if bits >> index & 1]
