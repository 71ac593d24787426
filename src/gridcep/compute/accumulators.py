"""Running aggregates for many groups at once. A group is a slot, as a KeyTable hands them out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from gridcep.compute import folds, merges, partials, summaries
from gridcep.compute.columns import (
    Vector,
    column,
    concatenated,
    grown,
    list_lengths,
    lists,
    numbers,
    present,
    take,
)
from gridcep.compute.evaluate import prepare
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.model.expr import Aggregate, Expr
from gridcep.model.types import BIGINT, DOUBLE, TEXT


class Accumulators:
    """Results depend on the order of a group's rows, and never on how they were cut into batches."""

    def __init__(self, aggregates: Sequence[Expr]) -> None:
        self._folds = [_fold_for(agg) for agg in aggregates]
        self._arguments = [[prepare(arg) for arg in agg.children] for agg in aggregates]
        self._capacity = 0

    def update(self, slots: Vector, batch: Batch, rows: Vector | None = None) -> None:
        """Adds row i of the batch (row rows[i], if those are given) to the group slots[i]."""
        slots = self._admit(slots)
        for fold, arguments in zip(self._folds, self._arguments, strict=True):
            arrays = [argument(batch) for argument in arguments]
            fold.update(slots, arrays if rows is None else [take(array, rows) for array in arrays])

    def results(self, slots: Vector) -> list[pa.Array]:
        """An array for each aggregate. A slot that has had no rows gives 0 for a count, and else NULL."""
        slots = self._admit(slots)
        return [fold.results(slots) for fold in self._folds]

    def clear(self, slots: Vector) -> None:
        """Takes each slot at most once."""
        slots = self._admit(slots)
        for fold in self._folds:
            fold.clear(slots)

    def held(self) -> int:
        """The values kept one by one, for DISTINCT and for aggregates that collect; not the groups."""
        return sum(fold.held() for fold in self._folds)

    def save(self, slots: Vector) -> list[pa.Array]:
        """For each aggregate, a struct of its state in each of these groups."""
        slots = self._admit(slots)
        saved = (fold.save(slots) for fold in self._folds)
        return [pa.StructArray.from_arrays(list(fields.values()), list(fields)) for fields in saved]

    def load(self, slots: Vector, saved: Sequence[pa.Array]) -> None:
        """Puts what `save` gave into distinct groups that are empty."""
        slots = self._admit(slots)
        for fold, struct in zip(self._folds, saved, strict=True):
            fold.load(slots, struct.flatten())

    def keepers(self) -> Iterator[tuple[int, "Keeper"]]:
        """Those that keep values one by one, each with the place of its aggregate."""
        for place, fold in enumerate(self._folds):
            own = (fold, fold.inner) if isinstance(fold, _Distinct) else (fold,)
            yield from ((place, each) for each in own if isinstance(each, Keeper))

    def _admit(self, slots: Vector) -> Vector:
        slots = np.ascontiguousarray(slots, np.int32)
        if len(slots) and (highest := int(slots.max())) >= self._capacity:
            self._reserve(1 << highest.bit_length())
        return slots

    def _reserve(self, capacity: int) -> None:
        self._capacity = capacity
        for fold in self._folds:
            fold.reserve(capacity)


class _Fold(ABC):
    """One aggregate. Its state is a count for each slot, and the arrays in `self.state` beside it."""

    def __init__(self, agg: Aggregate, **dtypes: type) -> None:
        self.agg = agg
        self._names = ("count", *dtypes)
        self.state: list[Vector] = [np.zeros(0, dtype) for dtype in (np.int64, *dtypes.values())]

    @abstractmethod
    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        """Takes the rows that count."""

    @abstractmethod
    def results(self, slots: Vector) -> pa.Array: ...

    def update(self, slots: Vector, arrays: list[pa.Array]) -> None:
        counted = summaries.counted_rows(self.agg, arrays)
        if counted is not None:
            rows = np.flatnonzero(counted)
            slots, arrays = slots[rows], [take(array, rows) for array in arrays]
        if len(slots):
            self.add(slots, arrays)

    def reserve(self, capacity: int) -> None:
        self.state = [grown(array, capacity) for array in self.state]

    def clear(self, slots: Vector) -> None:
        for array in self.state:
            array[slots] = 0

    def held(self) -> int:
        return 0

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        return {name: pa.array(array[slots]) for name, array in zip(self._names, self.state, strict=True)}

    def load(self, slots: Vector, fields: list[pa.Array]) -> None:
        for array, saved in zip(self.state, fields, strict=False):
            array[slots] = numbers(saved)


class _Count(_Fold):
    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        folds.add_counts(slots, self.state[0])

    def results(self, slots: Vector) -> pa.Array:
        return column(self.state[0][slots], BIGINT)


class _DoubleSum(_Fold):
    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        folds.add_doubles(slots, numbers(arrays[0]), *self.state)

    def results(self, slots: Vector) -> pa.Array:
        return summaries.from_double_sums(self.agg, *(array[slots] for array in self.state))


class _WholeSum(_Fold):
    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        folds.add_wholes(slots, numbers(arrays[0]), *self.state)

    def results(self, slots: Vector) -> pa.Array:
        return summaries.from_whole_sums(self.agg, *(array[slots] for array in self.state))


class _Moments(_Fold):
    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        folds.add_moments(slots, numbers(arrays[0]), *self.state)

    def results(self, slots: Vector) -> pa.Array:
        counts, _, squares = self.state
        return summaries.from_squares(self.agg, counts[slots], squares[slots])


class _Merged(_Fold):
    """Keeps the partial results of compute/partials.py."""

    def __init__(self, agg: Aggregate) -> None:
        super().__init__(agg)
        self.state = [np.zeros((0, merges.WIDTHS[partials.operation(agg)]), np.int64)]

    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        merges.merge_into(
            partials.operation(self.agg), slots, partials.lifted(self.agg, arrays), self.state[0]
        )

    def results(self, slots: Vector) -> pa.Array:
        return partials.finish(self.agg, self.state[0][slots])

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        return {f"word{at}": column(words, BIGINT) for at, words in enumerate(self.state[0][slots].T)}

    def load(self, slots: Vector, fields: list[pa.Array]) -> None:
        self.state[0][slots] = np.column_stack(list(map(numbers, fields)))


class _Cells:
    """One value of any type for each slot, or NULL."""

    def __init__(self, data_type: pa.DataType) -> None:
        self._type = data_type
        self._boxed = data_type == TEXT or pa.types.is_nested(data_type)
        self.values: Vector = np.empty(
            0, object if self._boxed else float if data_type == DOUBLE else np.int64
        )
        self._valid: Vector = np.zeros(0, bool)

    def reserve(self, capacity: int) -> None:
        self.values = grown(self.values, capacity, None if self._boxed else 0)
        self._valid = grown(self._valid, capacity)

    def put(self, slots: Vector, array: pa.Array) -> None:
        if self._boxed:
            self.values[slots] = np.fromiter(array.to_pylist(), object, len(array))
        else:
            self.values[slots], self._valid[slots] = numbers(array), present(array)

    def get(self, slots: Vector) -> pa.Array:
        if self._boxed:
            return pa.array(self.values[slots].tolist(), self._type)
        return column(self.values[slots], self._type, self._valid[slots])

    def clear(self, slots: Vector) -> None:
        self.values[slots], self._valid[slots] = None if self._boxed else 0, False


class _Pick(_Fold):
    """Keeps the value of one row: the first, the last, or the earliest with the least or greatest rank."""

    def __init__(self, agg: Aggregate) -> None:
        super().__init__(agg, rank=np.int64)
        self._greatest = agg.function in summaries.GREATEST
        self._by_text = agg.function not in ("first", "last") and agg.args[-1].type == TEXT
        self._chosen = _Cells(agg.type)
        self._best_text = _Cells(TEXT)
        self._cells = [self._chosen, self._best_text] if self._by_text else [self._chosen]
        self._winners: Vector = np.zeros(0, np.int64)

    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        counts, best = self.state
        if self.agg.function in ("first", "last"):
            folds.pick_end(slots, self.agg.function == "last", counts, self._winners)
        elif self._by_text:
            folds.add_counts(slots, counts)
            folds.pick_text(
                slots, arrays[-1].to_pylist(), self._greatest, self._best_text.values, self._winners
            )
        else:
            folds.pick_least(slots, summaries.ranks(arrays[-1], self._greatest), counts, best, self._winners)
        rows = _winning_rows(slots, self._winners)
        if len(rows):
            self._chosen.put(slots[rows], take(arrays[0], rows))

    def results(self, slots: Vector) -> pa.Array:
        return self._chosen.get(slots)

    def reserve(self, capacity: int) -> None:
        super().reserve(capacity)
        self._winners = grown(self._winners, capacity, -1)
        for cells in self._cells:
            cells.reserve(capacity)

    def clear(self, slots: Vector) -> None:
        super().clear(slots)
        for cells in self._cells:
            cells.clear(slots)

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        own = {name: cells.get(slots) for name, cells in zip(("value", "text"), self._cells, strict=False)}
        return super().save(slots) | own

    def load(self, slots: Vector, fields: list[pa.Array]) -> None:
        super().load(slots, fields)
        for cells, saved in zip(self._cells, fields[len(self.state) :], strict=True):
            cells.put(slots, saved)


class _Lists:
    """A list of numbered items for each slot. Reading or clearing one costs only its own items."""

    def __init__(self) -> None:
        self._lists: Vector = np.zeros((0, 2), np.int64)
        self._previous: Vector = np.zeros(0, np.int32)

    def reserve(self, capacity: int) -> None:
        self._lists = grown(self._lists, capacity)

    def append(self, slots: Vector, items: Vector) -> None:
        self._previous = grown(self._previous, int(items.max(initial=0)) + 1)
        folds.link_items(slots, np.ascontiguousarray(items, np.int32), self._lists, self._previous)

    def lengths(self, slots: Vector) -> Vector:
        return np.asarray(self._lists[slots, 0])

    def count(self, slots: Vector) -> int:
        return int(self.lengths(slots).sum())

    def items(self, slots: Vector) -> Vector:
        items = np.empty(self.count(slots), np.int32)
        folds.list_items(slots, self._lists, self._previous, items)
        return items

    def clear(self, slots: Vector) -> None:
        self._lists[slots] = 0


class _Watcher(Protocol):
    @property
    def is_on(self) -> bool: ...

    def touch(self, slots: Vector) -> None: ...

    def reset(self) -> None: ...


class Keeper(_Fold):
    """An aggregate that keeps values, as numbered items."""

    kind: ClassVar[str]
    # Told of the items that come and go. It then saves them too, and `save` leaves them out.
    watcher: _Watcher | None = None

    @property
    @abstractmethod
    def items(self) -> int: ...

    @abstractmethod
    def item_capacity(self) -> int: ...

    @abstractmethod
    def has(self, items: Vector) -> Vector: ...

    @abstractmethod
    def read(self, items: Vector) -> tuple[Vector, pa.Array]:
        """Their groups and values."""

    @abstractmethod
    def put(self, pieces: Iterable[tuple[Vector, Vector, pa.Array]]) -> None:
        """Takes back all items: their groups, the numbers that they had, and their values."""

    def _listed(self, chains: _Lists, slots: Vector) -> pa.Array:
        if self.watcher is not None:
            return lists(np.zeros(len(slots), np.int64), pa.nulls(0, self.agg.args[0].type))
        return lists(chains.lengths(slots), self.read(chains.items(slots))[1])

    def _touch(self, items: Vector) -> None:
        if self.watcher is not None:
            self.watcher.touch(items)


class _Collect(Keeper):
    """Keeps every value, in one log for all groups. The log is compacted once most of it is cleared."""

    kind = "all"
    _positions: _Lists
    _begins: Vector

    def __init__(self, agg: Aggregate) -> None:
        super().__init__(agg)
        self._type = agg.args[0].type
        self._start_log()

    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        folds.add_counts(slots, self.state[0])
        self._log(slots, arrays[0])

    def results(self, slots: Vector) -> pa.Array:
        counts = self.state[0][slots]
        return summaries.from_values(self.agg, self._values_of(slots), np.cumsum(counts) - counts, counts)

    def reserve(self, capacity: int) -> None:
        super().reserve(capacity)
        self._positions.reserve(capacity)
        self._begins = grown(self._begins, capacity)

    def clear(self, slots: Vector) -> None:
        self._held -= int(self.state[0][slots].sum())
        super().clear(slots)
        if self.watcher is not None and self.watcher.is_on:
            self.watcher.touch(self._positions.items(slots))
        self._positions.clear(slots)
        self._begins[slots] = self._size
        # Compacting also looks at every slot, which the last term pays for.
        if self._size > 2 * self._held + len(self.state[0]) // 8:
            live = np.flatnonzero(self.state[0]).astype(np.int32)
            values = self._values_of(live)
            self._start_log()
            self._log(np.repeat(live, self.state[0][live]), values)

    def held(self) -> int:
        return self._held

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        return {self.kind: self._listed(self._positions, slots)}

    def load(self, slots: Vector, fields: list[pa.Array]) -> None:
        self.add(np.repeat(slots, list_lengths(fields[0])), [fields[0].flatten()])

    @property
    def items(self) -> int:
        return self._held

    def item_capacity(self) -> int:
        return self._size

    def has(self, items: Vector) -> Vector:
        return np.asarray(items >= self._begins[self._owners[items]])

    def read(self, items: Vector) -> tuple[Vector, pa.Array]:
        return self._owners[items], self._values_at(items)

    def put(self, pieces: Iterable[tuple[Vector, Vector, pa.Array]]) -> None:
        if saved := list(zip(*pieces, strict=True)):
            order = np.argsort(np.concatenate(saved[1]), kind="stable")
            self.add(np.concatenate(saved[0])[order], [take(pa.concat_arrays(saved[2]), order)])

    def _start_log(self) -> None:
        if self.watcher is not None:
            self.watcher.reset()
        # For each position its group, and for each group the position before which its values are cleared.
        self._owners, self._begins = np.zeros(0, np.int32), np.zeros(len(self.state[0]), np.int32)
        self._pieces: list[pa.Array] = []
        self._size = self._held = 0
        self._positions = _Lists()
        self._positions.reserve(len(self.state[0]))

    def _log(self, slots: Vector, values: pa.Array) -> None:
        self._positions.append(slots, np.arange(self._size, self._size + len(slots), dtype=np.int32))
        self._owners = grown(self._owners, self._size + len(slots))
        self._owners[self._size : self._size + len(slots)] = slots
        self._size += len(slots)
        self._held += len(slots)
        # A copy: a slice would keep its whole parent alive.
        self._pieces.append(pa.concat_arrays([values]))
        # Joining pieces of like size keeps them few, and copies each value only a few times.
        while len(self._pieces) > 1 and len(self._pieces[-2]) <= 2 * len(self._pieces[-1]):
            self._pieces[-2:] = [pa.concat_arrays(self._pieces[-2:])]

    def _values_of(self, slots: Vector) -> pa.Array:
        return self._values_at(self._positions.items(slots))

    def _values_at(self, positions: Vector) -> pa.Array:
        if len(self._pieces) != 1 and 16 * len(positions) >= self._size:
            self._pieces = [concatenated(self._pieces, self._type)]
        if len(self._pieces) == 1:
            return take(self._pieces[0], positions)
        order = np.argsort(positions)
        starts = np.cumsum([0, *map(len, self._pieces[:-1])])
        wanted = np.split(positions[order], np.searchsorted(positions[order], starts[1:]))
        parts = [take(*each) for each in zip(self._pieces, map(np.subtract, wanted, starts), strict=True)]
        return take(pa.concat_arrays(parts), np.argsort(order))


class _Distinct(Keeper):
    """Passes on the first row of each value in a group. Its own slots are those of (group, value) pairs."""

    kind = "seen"

    def __init__(self, inner: _Fold) -> None:
        super().__init__(inner.agg, owner=np.int32)
        self.inner = inner
        self._pairs = KeyTable([BIGINT, inner.agg.args[0].type])
        self._by_group = _Lists()
        self._winners: Vector = np.zeros(0, np.int64)

    def add(self, slots: Vector, arrays: list[pa.Array]) -> None:
        if len(rows := self._first_rows(slots, arrays[0])):
            self.inner.add(slots[rows], [take(array, rows) for array in arrays])

    def results(self, slots: Vector) -> pa.Array:
        return self.inner.results(slots)

    def reserve(self, capacity: int) -> None:
        self.inner.reserve(capacity)
        self._by_group.reserve(capacity)

    def clear(self, slots: Vector) -> None:
        self.inner.clear(slots)
        counts, owners = self.state
        if 16 * self._by_group.count(slots) < len(owners):
            pairs = self._by_group.items(slots)
        else:
            # For many, one pass in the order of memory beats following the lists.
            chosen = np.zeros(len(self.inner.state[0]), bool)
            chosen[slots] = True
            pairs = np.flatnonzero(chosen[owners] & (counts > 0))
        self._by_group.clear(slots)
        self._pairs.release(pairs)
        self._touch(pairs)
        super().clear(pairs)

    def held(self) -> int:
        return len(self._pairs) + self.inner.held()

    def save(self, slots: Vector) -> dict[str, pa.Array]:
        return self.inner.save(slots) | {self.kind: self._listed(self._by_group, slots)}

    def load(self, slots: Vector, fields: list[pa.Array]) -> None:
        *inner, seen = fields
        self._first_rows(np.repeat(slots, list_lengths(seen)), seen.flatten())
        self.inner.load(slots, inner)

    @property
    def items(self) -> int:
        return len(self._pairs)

    def item_capacity(self) -> int:
        return self._pairs.capacity

    def has(self, items: Vector) -> Vector:
        return np.asarray(self._pairs.in_use(items))

    def read(self, items: Vector) -> tuple[Vector, pa.Array]:
        return self.state[1][items], self._pairs.keys(items)[1]

    def put(self, pieces: Iterable[tuple[Vector, Vector, pa.Array]]) -> None:
        for slots, _, values in pieces:
            self._first_rows(slots, values)

    def _first_rows(self, slots: Vector, values: pa.Array) -> Vector:
        """Notes the values, and gives the rows of those that are new to their groups."""
        pairs = self._pairs.slots([column(slots, BIGINT), values])
        super().reserve(self._pairs.capacity)
        self._winners = grown(self._winners, self._pairs.capacity, -1)
        counts, owners = self.state
        folds.pick_end(pairs, False, counts, self._winners)
        rows = _winning_rows(pairs, self._winners)
        if len(rows):
            owners[pairs[rows]] = slots[rows]
            self._touch(pairs[rows])
            self._by_group.append(slots[rows], pairs[rows])
        return rows


def _winning_rows(slots: Vector, winners: Vector) -> Vector:
    rows = np.empty(len(slots), np.int64)
    return rows[: folds.collect_winners(slots, winners, rows)]


def _fold_for(agg: Expr) -> _Fold:
    assert isinstance(agg, Aggregate)
    fold: _Fold
    if agg.function in ("count", "count_if"):
        fold = _Count(agg)
    elif agg.function in ("sum", "avg") and agg.args[0].type == DOUBLE:
        fold = _DoubleSum(agg, sum=np.float64)
    elif agg.function in ("sum", "avg"):
        fold = _WholeSum(agg, high=np.int64, low=np.int64)
    elif agg.function in summaries.MOMENTS:
        fold = _Moments(agg, mean=np.float64, squares=np.float64)
    elif agg.function in (*summaries.PAIRED, *summaries.STEPPING):
        fold = _Merged(agg)
    else:
        fold = _Collect(agg) if agg.function in summaries.COLLECTING else _Pick(agg)
    return _Distinct(fold) if agg.distinct else fold
