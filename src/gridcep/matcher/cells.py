"""Values as the compiled loops see them: one 64-bit cell each.

Whole numbers, times and booleans stand for themselves, and a double is its bits. Text is a number in a pool,
so equal texts have equal cells. Arrays and rows go into the pool as JSON. One bit pattern stands for NULL.
"""

import json
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import column, numbers, take
from gridcep.compute.evaluate import evaluate
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.model.expr import Expr
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

Cells: TypeAlias = NDArray[np.int64]

# As in records.pxd: about -9.2233e18 as an integer, and about -4.9e-310 as a double.
NULL_CELL = -(2**63) + 0x5A3C96E1D2B5

_WHOLE = {TIMESTAMP: BIGINT, INTERVAL: BIGINT, DATE: pa.int32()}
_TEXTS_BEFORE_A_SWEEP = 256


def is_pooled(data_type: pa.DataType) -> bool:
    return bool(data_type == TEXT or pa.types.is_nested(data_type))


class Pool:
    """Turns arrays into cells and back."""

    def __init__(self) -> None:
        # Counts sweeps: after one, a cell may stand for another text.
        self.generation = 0
        self._texts = KeyTable([TEXT])
        self._pinned: list[int] = []
        self._spelled: dict[int, str] = {}
        self._sweep_at = _TEXTS_BEFORE_A_SWEEP

    def __len__(self) -> int:
        return len(self._texts)

    def encode(self, values: pa.Array) -> Cells:
        if values.type == NULL:
            return np.full(len(values), NULL_CELL)
        if is_pooled(values.type):
            cells = self._texts.slots([values if values.type == TEXT else _to_json(values)]).astype(np.int64)
        elif values.type == BOOLEAN:
            cells = _bits(values.buffers()[1], values).astype(np.int64)
        else:
            cells = numbers(values).view(np.int64)
        return np.where(_bits(values.buffers()[0], values), cells, NULL_CELL) if values.null_count else cells

    def decode(self, cells: Cells, data_type: pa.DataType) -> pa.Array:
        """The array may share memory with `cells`."""
        known = cells != NULL_CELL
        valid = None if known.all() else known
        if not is_pooled(data_type):
            return column(cells.view(np.float64) if data_type == DOUBLE else cells, data_type, valid)
        (texts,) = self._texts.keys(cells if valid is None else cells[valid])
        if valid is not None:
            texts = take(texts, np.cumsum(valid) - 1, valid)
        return texts if data_type == TEXT else _from_json(texts, data_type)

    def constants(self, values: pa.Array) -> list[int]:
        """Cells that stay good for ever."""
        cells: list[int] = self.encode(values).tolist()
        if is_pooled(values.type):
            self._pinned += cells
        return cells

    def compare(self, left: int, right: int) -> int:
        """Below, at or above 0, as the left text sorts before, with or after the right one."""
        first, second = self._spell(left), self._spell(right)
        return (first > second) - (first < second)

    def tidy(self, in_use: Callable[[], Cells]) -> None:
        """Forgets texts that no cell stands for, once the pool has grown enough to pay for the search."""
        if len(self._texts) < self._sweep_at:
            return
        cells = np.concatenate([in_use().ravel(), np.array(self._pinned, np.int64)])
        unused = np.ones(self._texts.capacity, np.bool_)
        unused[cells[(cells >= 0) & (cells < len(unused))]] = False
        self._texts.release(np.flatnonzero(unused))
        self._spelled.clear()
        self.generation += 1
        self._sweep_at = 2 * len(self._texts) + (len(cells) + len(unused)) // 16 + _TEXTS_BEFORE_A_SWEEP

    def _spell(self, cell: int) -> str:
        if cell not in self._spelled:
            self._spelled[cell] = self.decode(np.array([cell]), TEXT)[0].as_py()
        return self._spelled[cell]


class Layout:
    """The columns of retained rows. Each is an expression over one input row, computed once per batch."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.columns: list[Expr] = []

    def column(self, expr: Expr) -> int:
        if expr not in self.columns:
            self.columns.append(expr)
        return self.columns.index(expr)

    def stage(self, batch: Batch) -> Cells:
        """The batch as `Rows.add` takes it: cells[column, row]."""
        return self._stack([evaluate(expr, batch) for expr in self.columns], batch.num_rows)

    def pooled(self) -> list[int]:
        return [index for index, expr in enumerate(self.columns) if is_pooled(expr.type)]

    def save(self, cells: Cells) -> list[pa.Array]:
        """cells[row, column] as arrays that need no pool, for a snapshot."""
        return [self.pool.decode(cells[:, index], expr.type) for index, expr in enumerate(self.columns)]

    def load(self, arrays: list[pa.Array]) -> Cells:
        """What `save` gave, staged."""
        return self._stack(arrays, len(arrays[0]))

    def _stack(self, arrays: list[pa.Array], count: int) -> Cells:
        staged = np.empty((len(arrays), count), np.int64)
        for index, values in enumerate(arrays):
            staged[index] = self.pool.encode(values)
        return staged


def _bits(buffer: pa.Buffer | None, values: pa.Array) -> NDArray[np.uint8]:
    skip, start = divmod(values.offset, 8)
    packed = np.frombuffer(buffer or b"", np.uint8)[skip:]
    return np.unpackbits(packed, count=start + len(values), bitorder="little")[start:]


def _plain(data_type: pa.DataType) -> pa.DataType:
    """The type with whole numbers in the place of times, which JSON lacks."""
    if pa.types.is_list(data_type):
        return pa.list_(_plain(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(part.name, _plain(part.type)) for part in data_type])
    return _WHOLE.get(data_type, data_type)


def _to_json(values: pa.Array) -> pa.Array:
    return pa.array(map(json.dumps, values.cast(_plain(values.type)).to_pylist()), TEXT)


def _from_json(texts: pa.Array, data_type: pa.DataType) -> pa.Array:
    values = json.loads(f"[{','.join(text or 'null' for text in texts.to_pylist())}]")
    return pa.array(values, _plain(data_type)).cast(data_type)
