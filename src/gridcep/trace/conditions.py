"""Conditions taken apart, to say which part failed and on what values."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import flags
from gridcep.compute.evaluate import evaluate, holds
from gridcep.model.events import Batch
from gridcep.model.expr import Call, Column, Expr, Literal, conjuncts
from gridcep.trace.answer import Check
from gridcep.trace.spelling import COMPARISONS, Speller, is_atom
from gridcep.trace.wording import listed

Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.intp]
# Gives the values of an atom: a column, a navigation or an aggregate.
Read: TypeAlias = Callable[[Expr], pa.Array]


def atoms(expr: Expr) -> list[Expr]:
    if is_atom(expr):
        return [expr]
    return list(dict.fromkeys(atom for child in expr.children for atom in atoms(child)))


class Condition:
    def __init__(self, expr: Expr, speller: Speller) -> None:
        self.expr = expr
        self.atoms = atoms(expr)
        self._speller = speller
        self._columns = {atom: Column(atom.type, str(index)) for index, atom in enumerate(self.atoms)}
        self._flat = expr.rewrite(self._columns.get)

    def holds(self, read: Read, rows: int = 1) -> Mask:
        return flags(holds(self._flat, self._batch(read, rows)))

    def failures(self, read: Read) -> list[Check]:
        """The parts that are not true, where `read` gives one row."""
        row = self._batch(read, 1)
        results = ((part, self._value(part, row)[0].as_py()) for part in conjuncts(self.expr))
        return [
            Check(self._speller.text(part), result, self._speller.style.values(self._operands(part, row)))
            for part, result in results
            if not result
        ]

    def failures_at(self, batch: Batch, row: int) -> list[Check]:
        """For a condition on single events."""
        return self.failures(lambda atom: evaluate(atom, batch.slice(row, 1)))

    def _operands(self, part: Expr, row: Batch) -> Mapping[str, pa.Array]:
        sides = part.args if isinstance(part, Call) and part.function in COMPARISONS else ()
        operands = [*(side for side in sides if not isinstance(side, Literal)), *atoms(part)]
        return {self._speller.text(operand): self._value(operand, row) for operand in operands}

    def _value(self, part: Expr, row: Batch) -> pa.Array:
        return evaluate(part.rewrite(self._columns.get), row)

    def _batch(self, read: Read, rows: int) -> Batch:
        columns = {column.name: read(atom) for atom, column in self._columns.items()}
        return pa.record_batch(columns or {"none": pa.nulls(rows)})


def verdict(check: Check) -> str:
    values = f" ({listed(check.values)})" if check.values else ""
    return f"{check.condition} was {'NULL' if check.result is None else 'false'}{values}"


def nearest(condition: Expr, batch: Batch, rows: Rows) -> int:
    """Of rows that fail the condition, the one that came closest: the last, unless numbers are compared."""
    if isinstance(condition, Call) and condition.function in COMPARISONS:
        kind = condition.args[0].type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            taken = batch.take(rows)
            left, right = (
                evaluate(side, taken).to_numpy(zero_copy_only=False).astype(float) for side in condition.args
            )
            with np.errstate(all="ignore"):
                return int(rows[np.argmin(np.nan_to_num(np.abs(left - right), nan=np.inf))])
    return int(rows[-1])
