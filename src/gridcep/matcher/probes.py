"""Conditions whose verdict on many rows follows from the least and the greatest value among them.

If `B.v > A.v + 100` is false for the least `B.v` of some rows and for the greatest, it is false for all of
them. So it is with any comparison of which one side only rises or only falls with one value of the row.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gridcep.matcher.bytecode import Assembler, Cell, Slot
from gridcep.matcher.registers import ROW_SLOT
from gridcep.model.expr import Call, Expr, conjuncts
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, TIMESTAMP

# As in records.pxd.
_PROBE = np.dtype([(name, np.int32) for name in ("entry", "column", "refutes")])
_NUMBERS = (BIGINT, DOUBLE, TIMESTAMP, INTERVAL, DATE, BOOLEAN)
_MONOTONE = frozenset(
    ("+", "-", "*", "neg", "ln", "log2", "log10", "sqrt", "exp", "floor", "ceil", "seconds", "to_unixtime")
)
_BOTH = frozenset((False, True))


class Probes:
    """A probe is an ANDed part of a condition, which reads the row's value from ROW_SLOT.

    Those of a label lie from `begins[label]` up to the next label's. A label is `provable` if its condition
    holds wherever all of them do. A probe's column is a place in `columns`.
    """

    def __init__(self, conditions: Mapping[int, Expr], labels: int, assembler: Assembler) -> None:
        places: dict[Cell, int] = {}
        probes, begins, provable = [], [0], []
        for label in range(labels):
            provable.append(True)
            for part in _parts(conditions[label]) if label in conditions else ():
                cells = _cells(part)
                is_plain = len(cells) == 1 and all(not c.offset and c.type in _NUMBERS for c in cells)
                verdicts = _lasting(part) if is_plain else frozenset()
                provable[-1] &= True in verdicts
                if verdicts:
                    (cell,) = cells
                    entry = assembler.add(part.rewrite(_from_slot))
                    place = places.setdefault(cell, len(places))
                    probes.append((entry, place, False in verdicts))
            begins.append(len(probes))
        self.table = np.array(probes, _PROBE)
        self.begins = np.array(begins, np.int32)
        self.provable = np.array(provable, np.uint8)
        self.columns = np.array([cell.column for cell in places], np.int32)
        self.are_doubles = np.array([cell.type == DOUBLE for cell in places], np.uint8)


def _parts(condition: Expr) -> Iterator[Expr]:
    for part in conjuncts(condition):
        if isinstance(part, Call) and part.function == "=" and part.args[0].type in _NUMBERS:
            yield from (replace(part, function=sign) for sign in ("<=", ">="))
        else:
            yield part


def _from_slot(expr: Expr) -> Expr | None:
    return Slot(expr.type, ROW_SLOT) if isinstance(expr, Cell) else None


def _cells(expr: Expr) -> set[Cell]:
    return {part for part in expr.walk() if isinstance(part, Cell)}


def _lasting(test: Expr) -> frozenset[bool]:
    """The verdicts that, if two values of the row get them, all values in between get too."""
    if isinstance(test, Cell) or not _cells(test):
        return _BOTH
    if not isinstance(test, Call):
        return frozenset()
    if test.function in ("and", "or"):
        return frozenset([test.function == "and"]).intersection(*map(_lasting, test.args))
    if test.function not in ("<", "<=", ">", ">=") or (side := _moving(test)) is None:
        return frozenset()
    if isinstance(side, Call) and side.function == "abs" and _is_monotone(side.args[0]):
        # Between two values, a distance is at most what it is at one of them.
        return frozenset([test.function.startswith("<") == (side is test.args[0])])
    return _BOTH if _is_monotone(side) else frozenset()


def _moving(call: Call) -> Expr | None:
    """The argument that reads the row, if only one does."""
    moving = [arg for arg in call.args if _cells(arg)]
    return moving[0] if len(moving) == 1 else None


def _is_monotone(expr: Expr) -> bool:
    """Also, the values for which it is not NULL must lie together."""
    if not isinstance(expr, Call) or (moving := _moving(expr)) is None:
        return isinstance(expr, Cell)
    is_dividend = expr.function == "/" and moving is expr.args[0]
    widens = expr.function == "cast" and (moving.type, expr.type) == (BIGINT, DOUBLE)
    return (expr.function in _MONOTONE or is_dividend or widens) and _is_monotone(moving)
