"""Computes the output for many settled matches at once."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, only_where, spread, take
from gridcep.compute.evaluate import evaluate
from gridcep.compute.ranges import aggregate_ranges
from gridcep.matcher.attempts import pick_rows
from gridcep.matcher.cells import Layout
from gridcep.matcher.program import Program
from gridcep.model.events import SEQ, TIME, Batch
from gridcep.model.expr import Aggregate, Call, Classifier, Column, Expr, Literal, MatchNumber, Navigate
from gridcep.model.types import BIGINT, BOOLEAN, TEXT
from gridcep.plan.match import Match, RowsPerMatch

# The columns of a match, as in records.pxd. Its rows are START to END, among copied rows LOW to HIGH.
# CAUSE is the place in its push of the row that settled it, or the deadline that did.
SLOT, NUMBER, LOW, START, END, HIGH, CAUSE = range(7)

_LABEL, _NUMBER = "label", "number"


class Matches:
    """Matches with copies of their rows. A row's mark is as in tables.py, or -1 outside its match."""

    def __init__(self, cells: Vector, marks: Vector, matches: Vector, one_row: bool) -> None:
        self.cells, self.marks, self.all_matches = cells, marks, matches
        self._one_row = one_row
        starts, ends = matches[:, START], matches[:, END]
        # For each output row: its match, the row it shows, and the end of the rows that RUNNING sees.
        if one_row:
            self.matches, self.shown, self.running_end = matches, np.maximum(ends - 1, starts), ends
        else:
            lengths = np.maximum(ends - starts, 1)
            rows = spread(starts, lengths)
            kept = (marks[rows] < 0) | (marks[rows] & 1 == 0)
            self.matches = matches[np.repeat(np.arange(len(matches)), lengths)[kept]]
            self.shown = rows[kept]
            self.running_end = np.minimum(self.shown + 1, self.matches[:, END])
        self._selections: dict[int, tuple[Vector, Vector]] = {}

    def ranges(self, chosen_marks: Vector, final: bool) -> tuple[Vector, Vector, Vector]:
        """The rows with these marks, and for each output row the range of them that it sees."""
        if id(chosen_marks) not in self._selections:
            chosen = chosen_marks.take(self.marks)
            ranks = np.zeros(len(chosen) + 1, np.int64)
            ranks[1:] = chosen
            ranks.cumsum(out=ranks)
            self._selections[id(chosen_marks)] = (np.flatnonzero(chosen), ranks)
        rows, ranks = self._selections[id(chosen_marks)]
        return rows, ranks[self.matches[:, START]], ranks[self.matches[:, END] if final else self.running_end]

    def pick(self, chosen_marks: Vector, target: Navigate) -> tuple[Vector, Vector]:
        """For each output row, the row that FIRST or LAST goes to, and whether there is one."""
        logical = min(target.logical, len(self.marks))
        if self._one_row:
            rows = pick_rows(self.marks, self.matches, chosen_marks.view(np.uint8), logical, target.first)
            return rows, rows >= 0
        chosen, starts, ends = self.ranges(chosen_marks, target.final)
        places = starts + logical if target.first else ends - 1 - logical
        return chosen.take(places, mode="clip") if len(chosen) else places, ends - starts > logical

    @cached_property
    def numbers(self) -> Vector:
        """For each copied row, the number of its match."""
        return np.repeat(self.all_matches[:, NUMBER], self.all_matches[:, HIGH] - self.all_matches[:, LOW])


class Measures:
    def __init__(self, stage: Match, program: Program, layout: Layout) -> None:
        self._layout = layout
        self._stage = stage
        self._program = program
        # Navigations and aggregates, each with its arguments rewritten to read the layout's columns.
        self._terms: dict[Navigate | Aggregate, tuple[Expr, ...]] = {}
        self._measures = [named.expr.rewrite(self._as_term) for named in stage.measures]
        self._inputs = [
            sorted({name for arg in args for name in arg.columns()}) for args in self._terms.values()
        ]
        shown = [stage.input_schema.field(name) for name in (*stage.carried, TIME, SEQ)]
        self._shown = [layout.column(Column(field.type, field.name)) for field in shown]
        self.time_column, self.seq_column = self._shown[-2:]
        self._names = pa.array(program.variables, TEXT)
        self._marks = {term.variables: marks_of(program, term.variables) for term in self._terms}

    @property
    def before(self) -> int:
        """How many rows before a match a measure can reach."""
        depths = {self._program.variables[label]: depth for label, depth in self._program.depths.items()}
        return max(
            (
                max(0, -target.physical - min((depths.get(name, 0) for name in target.variables), default=0))
                for target in self._navigations()
            ),
            default=0,
        )

    @property
    def after(self) -> int:
        reading = (target for target in self._navigations() if not isinstance(target.args[0], Classifier))
        return max([0, *(target.physical for target in reading)])

    @property
    def reads_match_number(self) -> bool:
        return any(
            isinstance(part, MatchNumber) for named in self._stage.measures for part in named.expr.walk()
        )

    def compute(self, found: Matches) -> list[pa.Array]:
        """The output's columns after those of the partition."""
        numbers = found.matches[:, NUMBER]
        terms = {_NUMBER: column(numbers, BIGINT)}
        for index, ((term, args), inputs) in enumerate(zip(self._terms.items(), self._inputs, strict=True)):
            if isinstance(term, Navigate):
                terms[str(index)] = self._navigate(found, term, args[0], inputs)
            else:
                terms[str(index)] = self._aggregate(found, term, args, inputs)
        batch = pa.record_batch(terms)
        measures = [evaluate(measure, batch) for measure in self._measures]
        if self._stage.rows is RowsPerMatch.ALL_WITH_UNMATCHED:
            matched = column(numbers != 0, BOOLEAN)
            measures = [only_where(matched, values) for values in measures]
        return [*measures, *(self._read(found, index, found.shown) for index in self._shown)]

    def _navigations(self) -> Iterator[Navigate]:
        return (term for term in self._terms if isinstance(term, Navigate))

    def _as_term(self, part: Expr) -> Expr | None:
        if isinstance(part, MatchNumber):
            return Column(BIGINT, _NUMBER)
        if not isinstance(part, Navigate | Aggregate):
            return None
        self._terms.setdefault(part, tuple(arg.rewrite(self._as_input) for arg in part.args))
        return Column(part.type, str(list(self._terms).index(part)))

    def _as_input(self, part: Expr) -> Expr | None:
        if isinstance(part, Classifier):
            return Column(TEXT, _LABEL)
        if isinstance(part, MatchNumber):
            return Column(BIGINT, _NUMBER)
        return Column(part.type, str(self._layout.column(part))) if _is_stored(part) else None

    def _navigate(self, found: Matches, target: Navigate, argument: Expr, inputs: list[str]) -> pa.Array:
        rows, valid = found.pick(self._marks[target.variables], target)
        if not valid.any():
            return pa.nulls(len(valid), target.type)
        if target.physical:
            rows = rows + max(-len(found.marks), min(target.physical, len(found.marks)))
            valid &= (rows >= found.matches[:, LOW]) & (rows < found.matches[:, HIGH])
            rows = np.where(valid, rows, 0)
        values = evaluate(argument, self._gather(found, inputs, rows))
        return values if valid.all() else only_where(column(valid, BOOLEAN), values)

    def _aggregate(
        self, found: Matches, total: Aggregate, args: tuple[Expr, ...], inputs: list[str]
    ) -> pa.Array:
        chosen, starts, ends = found.ranges(self._marks[total.variables], total.final)
        if not args:
            return column(ends - starts, BIGINT)
        rows = self._gather(found, inputs, chosen)
        return aggregate_ranges(total, [evaluate(arg, rows) for arg in args], starts, ends)

    def _gather(self, found: Matches, inputs: list[str], rows: Vector) -> Batch:
        def gather(name: str) -> pa.Array:
            if name == _LABEL:
                return take(self._names, found.marks[rows] >> 1, found.marks[rows] >= 0)
            if name == _NUMBER:
                return column(found.numbers[rows], BIGINT)
            return self._read(found, int(name), rows)

        return pa.record_batch({name: gather(name) for name in inputs} or {"": pa.nulls(len(rows))})

    def _read(self, found: Matches, index: int, rows: Vector) -> pa.Array:
        return self._layout.pool.decode(found.cells[:, index][rows], self._layout.columns[index].type)


def marks_of(program: Program, variables: tuple[str, ...]) -> Vector:
    """For each mark, whether it is of these variables; no variables means any. The last entry is for -1."""
    chosen = [not variables or name in variables for name in program.variables]
    return np.append(np.repeat(np.array(chosen, np.bool_), 2), False)


def _is_stored(expr: Expr) -> bool:
    """A column, or a part of a nested one, which saves storing the whole."""
    if isinstance(expr, Call) and expr.function in ("field", "element"):
        return _is_stored(expr.args[0]) and isinstance(expr.args[1], Literal)
    return isinstance(expr, Column)
