"""Works out the functions of OVER: turns Arrow rows into the words of compute/partitions.py, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gridcep.compute import merges, partials, partitions, summaries
from gridcep.compute.columns import Vector, column, lists, numbers, present, take
from gridcep.compute.evaluate import evaluate
from gridcep.compute.partitions import COUNT, FIRST, NEXT, Partitions
from gridcep.compute.ranges import aggregate_ranges
from gridcep.model.events import Batch, times
from gridcep.model.expr import Literal
from gridcep.model.types import BIGINT, TEXT
from gridcep.operators.keyed import NONE
from gridcep.operators.row_store import RowStore
from gridcep.plan.over import NTH, Framed

_RANKINGS = {
    "row_number": partitions.ROW_NUMBER,
    "rank": partitions.RANK,
    "dense_rank": partitions.DENSE_RANK,
}
# A value takes three words: whether its row counts, whether it is known, and its bits or its place in a box.
_VALUE = 3
_GATHERED_AT_ONCE = 1 << 21
_NO_BREAKS, _NO_CLOSES = np.empty(0, np.uint8), np.empty(0, np.int64)


class Answers(NamedTuple):
    tags: Vector
    values: list[pa.Array]


class _Box:
    """Values that fit no word, such as text."""

    def __init__(self, data_type: pa.DataType, in_row: int, in_record: int | None) -> None:
        self.schema = pa.schema([("value", data_type)])
        self.row_store = RowStore(self.schema)
        self.in_row, self.in_record = in_row, in_record

    def put(self, values: pa.Array) -> pa.Array:
        first = self.row_store.add(pa.record_batch([values], schema=self.schema))
        return column(np.arange(first, first + len(values)), BIGINT, present(values))

    def get(self, words: Vector) -> pa.Array:
        return self.row_store.take(np.where(words[:, 1] != 0, words[:, 2], NONE)).column(0)


class _Function:
    """One function, and where its words lie."""

    def __init__(self, call: Framed, in_row: int, in_record: int, in_result: int) -> None:
        self.call, self.in_row, self.in_record, self.in_result = call, in_row, in_record, in_result
        self.setting, self.values = call.n, call.args[:1]
        # In a row, in a record after STATE_HEAD, and in a result.
        self.widths: tuple[int, int, int]
        if call.function in _RANKINGS:
            self.operation, self.widths = _RANKINGS[call.function], (0, 0, 1)
        elif call.function == NTH:
            self.operation, self.widths = partitions.NTH, (_VALUE, _VALUE + 2, _VALUE)
        elif call.gathers:
            self.values = call.args if call.function.endswith("_by") else self.values
            self.operation, self.widths = partitions.GATHER, (_VALUE * len(self.values), 0, 2)
        elif call.function in ("median", "percentile"):
            self.fraction = (
                call.args[-1].value if call.args[1:] and isinstance(call.args[-1], Literal) else 0.5
            )
            self.operation, self.widths = partitions.PERCENTILE, (5, 1, 3)
            self.setting = _bits_of(self.fraction)
        else:
            self.operation = partials.operation(call)
            self.widths = (width := merges.WIDTHS[self.operation], width, width)
            self.values = self.values if self.operation == merges.LEAST else ()
        held = None if self.operation == partitions.GATHER else in_record + partitions.STATE_HEAD
        self.boxes = {
            at: _Box(arg.type, in_row + _VALUE * at, held)
            for at, arg in enumerate(self.values)
            if arg.type == TEXT or pa.types.is_nested(arg.type)
        }

    def description(self, real: bool) -> list[int]:
        frame, edges = self.call.frame, []
        for edge in (frame.start, frame.end) if frame else (None, None):
            if frame is None or edge is None:
                edges += [partitions.UNBOUNDED, 0]
            elif frame.in_rows:
                edges += [partitions.ROWS, int(edge)]
            else:
                edges += [
                    partitions.RANGE if edge else partitions.PEERS,
                    _bits_of(edge) if real else int(edge),
                ]
        return [
            self.operation,
            self.setting,
            *edges,
            self.in_row,
            self.in_record,
            self.in_result,
            self.widths[0],
        ]

    def lift(self, batch: Batch, rows: Vector) -> None:
        words = rows[:, self.in_row : self.in_row + self.widths[0]]
        arrays = [evaluate(arg, batch) for arg in self.call.args]
        for at, box in self.boxes.items():
            arrays[at] = box.put(arrays[at])
        if self.operation >= 0:
            partials.lift(self.call, arrays, words)
        elif self.operation == partitions.PERCENTILE:
            words[:, 0], words[:, 1], words[:, 2:] = present(arrays[0]), summaries.ranks(arrays[0], False), 0
        else:
            for at, values in enumerate(arrays[: len(self.values)]):
                own, known = words[:, _VALUE * at :], present(values)
                own[:, 0], own[:, 1], own[:, 2] = (
                    known if self.call.ignores_nulls else 1,
                    known,
                    partials.bits(values),
                )

    def value(self, words: Vector, at: int = 0) -> pa.Array:
        if at in self.boxes:
            return self.boxes[at].get(words)
        return partials.from_bits(words[:, 2], self.values[at].type, words[:, 1] != 0)

    def finish(self, words: Vector) -> pa.Array:
        if self.values and self.operation != partitions.PERCENTILE:
            return self.value(words)
        if self.operation >= 0:
            return partials.finish(self.call, words)
        if self.operation != partitions.PERCENTILE:
            return column(words[:, 0], BIGINT)
        low, high = (words[:, 1:] ^ ((words[:, 1:] >> 63) & (2**63 - 1))).view(np.float64).T
        return summaries.between(low, high, words[:, 0], self.fraction)


class Frames:
    """A partition is a slot. With `real`, the order's values are the ranks of a DOUBLE."""

    def __init__(self, calls: Sequence[Framed], real: bool = False) -> None:
        self._functions: list[_Function] = []
        row, record, result = partitions.ROW_HEAD, partitions.RECORD_HEAD, 2
        for call in calls:
            self._functions.append(function := _Function(call, row, record, result))
            row, result = row + function.widths[0], result + function.widths[2]
            record += partitions.STATE_HEAD + function.widths[1] if call.frame else 1
        self._row_width, self._record_width = row, record
        self._boxes = [box for function in self._functions for box in function.boxes.values()]
        descriptions = [function.description(real) for function in self._functions]
        self.partitions = Partitions(
            descriptions, (row, record, result), real, any(c.looks_ahead for c in calls)
        )

    @property
    def records(self) -> Vector:
        return np.asarray(self.partitions.records)

    def add(
        self,
        slots: Vector,
        batch: Batch,
        order: Vector,
        tags: Vector,
        breaks: Vector | None,
        closes: Vector | None,
    ) -> Answers:
        """Each row comes out with its tag, here or later. The slots must have been reserved."""
        rows = self._lifted(batch, order, tags)
        marks = _NO_BREAKS if breaks is None else breaks.view(np.uint8)
        return self._answers(
            self.partitions.add(slots, rows, marks, _NO_CLOSES if closes is None else closes)
        )

    def keep(self, slots: Vector, batch: Batch, some_end: int, slide: int) -> None:
        self.partitions.keep(slots, self._lifted(batch, times(batch), 0), some_end, slide)

    def slide(self, slots: Vector, until: Vector, size: int, slide: int) -> tuple[Vector, Answers]:
        """The slots of the windows that have ended, and their answers, whose tags are their ends."""
        results = self.partitions.slide(slots, until, size, slide)
        return results[:, 1].astype(np.int32), self._answers(results)

    def settle(self, slots: Vector, times: Vector | int, ended: bool = False) -> Answers:
        return self._answers(self.partitions.settle(slots, np.zeros(len(slots), np.int64) + times, ended))

    def waiting(self, slots: Vector, word: int, most: int | None = None, new: Vector | None = None) -> Vector:
        """A word of the rows that have not left, or of the first `most` of each slot. `new` replaces it."""
        starts, ends = self.records[slots, NEXT], self.records[slots, COUNT]
        ends = ends if most is None else np.minimum(ends, starts + most)
        return self._copy(slots, starts, ends, word, 1, None if new is None else new[:, None])[:, 0]

    def is_wasteful(self, keys: int) -> bool:
        return any(box.row_store.is_wasteful(self.partitions.kept + keys) for box in self._boxes)

    def tidy(self, slots: Vector) -> None:
        """Frees the boxed values that none of these slots, which are all that are in use, refers to."""
        saved = self.save(slots)
        self.partitions.clear(slots)
        for box in self._boxes:
            box.row_store = RowStore(box.schema)
        self.load(slots, saved)

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        """A row for each slot: its record, its rows end to end, and the boxed values of both."""
        records = self.records[slots]
        sizes = records[:, COUNT] - records[:, FIRST]
        rows = self._copy(slots, records[:, FIRST], records[:, COUNT], 0, self._row_width)
        saved = {
            "record": lists(np.full(len(slots), self._record_width), pa.array(records.ravel())),
            "rows": lists(sizes * self._row_width, pa.array(rows.ravel())),
        }
        for number, box in enumerate(self._boxes):
            saved[f"rows{number}"] = lists(sizes, box.get(rows[:, box.in_row :]))
            if box.in_record is not None:
                saved[f"record{number}"] = box.get(records[:, box.in_record :])
        return saved

    def load(self, slots: Vector, saved: Batch | dict[str, pa.Array]) -> None:
        records = numbers(saved["record"].flatten()).reshape(len(slots), self._record_width).copy()
        rows = numbers(saved["rows"].flatten()).reshape(-1, self._row_width).copy()
        for number, box in enumerate(self._boxes):
            rows[:, box.in_row + 2] = numbers(box.put(saved[f"rows{number}"].flatten()))
            if box.in_record is not None:
                records[:, box.in_record + 2] = numbers(box.put(saved[f"record{number}"]))
        self.partitions.load(slots, records)
        self._copy(slots, records[:, FIRST], records[:, COUNT], 0, self._row_width, rows)

    def _lifted(self, batch: Batch, order: Vector, tags: Vector | int) -> Vector:
        rows = np.empty((batch.num_rows, self._row_width), np.int64)
        rows[:, partitions.ORDER], rows[:, partitions.TAG] = order, tags
        for function in self._functions:
            function.lift(batch, rows)
        return rows

    def _copy(
        self, slots: Vector, starts: Vector, ends: Vector, at: int, width: int, new: Vector | None = None
    ) -> Vector:
        words = np.empty((int((ends - starts).sum()), width), np.int64) if new is None else new
        spans = np.ascontiguousarray(starts), np.ascontiguousarray(ends)
        self.partitions.copy(slots, *spans, at, words, new is not None)
        return words

    def _answers(self, results: Vector) -> Answers:
        if not len(results):
            return Answers(results[:, 0], [])
        values, gathers = [], False
        for function in self._functions:
            words = results[:, function.in_result : function.in_result + function.widths[2]]
            if function.operation == partitions.GATHER:
                values.append(self._gathered(function, results[:, 1], words))
                gathers = True
            else:
                values.append(function.finish(words))
        if gathers:
            self.partitions.trim(np.unique(results[:, 1]).astype(np.int32))
        return Answers(results[:, 0], values)

    def _gathered(self, function: _Function, slots: Vector, frames: Vector) -> pa.Array:
        """Lays out the rows that each partition's frames span, once, and aggregates ranges of them."""
        order = np.argsort(slots, kind="stable")
        slots, (starts, ends) = slots[order], frames[order].T
        firsts = np.flatnonzero(np.diff(slots, prepend=NONE))
        lows, highs = starts[firsts], np.maximum.reduceat(ends, firsts)
        words = self._copy(slots[firsts].astype(np.int32), lows, highs, function.in_row, function.widths[0])
        arrays = [function.value(words[:, _VALUE * at :], at) for at in range(len(function.values))]
        shifts = np.repeat(np.cumsum(highs - lows) - highs, np.diff(firsts, append=len(slots)))
        starts, ends = starts + shifts, ends + shifts
        # Frames with one start share their work, unless each gives all its values.
        is_new = (np.diff(starts, prepend=NONE) != 0) | (function.call.function in summaries.COLLECTING)
        pieces = np.cumsum((ends - starts) * is_new) // _GATHERED_AT_ONCE
        cuts = [*np.flatnonzero(np.diff(pieces, prepend=NONE)), len(slots)]
        parts = [aggregate_ranges(function.call, arrays, starts[a:b], ends[a:b]) for a, b in pairwise(cuts)]
        return take(pa.concat_arrays(parts), np.argsort(order))


def _bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))
