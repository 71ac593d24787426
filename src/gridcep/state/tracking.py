"""Keeps track of which rows of an operator's state have changed since they were written.

State lives in numbered slots. Their rows are written in parts, which never change. When a slot is written
again or freed, its rows in the earlier part are struck out. So each slot holds in one part at most.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch
from gridcep.model.tables import LazyTable

Slots: TypeAlias = NDArray[np.int32]
# Takes a part, and gives the name under which it will be stored.
Write: TypeAlias = Callable[[Batch], Any]

_ROW_BITS = 14
PART_SLOTS = 1 << _ROW_BITS
_SCANNED_AT_ONCE = 1 << 18
_MOST_SMALL_PARTS = 16
# Looking at this many free slots takes as long as copying one row.
_FREE_SLOTS_PER_ROW = 16
# Changed slots lie scattered in memory, and take this much longer to copy than a run of slots.
_SCATTERED = 2


class Table(LazyTable):
    """A view of an operator's state, as it is whenever the view is read.

    - Every slot is below `capacity`, and `sizes` says how many rows each has; booleans will do.
    - `rows` gives those of slots that have some, in the order of the slots.
    - About `used` slots are in use, and they hold about `weight` rows and listed values.
    """

    def __init__(
        self,
        tracker: "Tracker",
        capacity: Callable[[], int],
        sizes: Callable[[Slots], NDArray[Any]],
        rows: Callable[[Slots], Batch],
        used: int,
        weight: int = 0,
    ) -> None:
        self.tracker, self.capacity, self.sizes, self.rows = tracker, capacity, sizes, rows
        self.used, self.weight = used, max(used, weight)

    @property
    def cost(self) -> int:
        """Of reading it all, in rows."""
        return self.weight + self.capacity() // _FREE_SLOTS_PER_ROW

    @property
    def slot_cost(self) -> float:
        return max(1.0, self.weight / max(1, self.used))

    @property
    def part_slots(self) -> int:
        return max(1, int(PART_SLOTS / self.slot_cost))

    def __iter__(self) -> Iterator[Batch]:
        capacity, step = self.capacity(), self.part_slots
        for first in range(0, capacity, step):
            slots = np.arange(first, min(first + step, capacity), dtype=np.int32)
            if len(slots := slots[self.sizes(slots) > 0]):
                yield self.rows(slots)


@dataclass
class _Part:
    name: Any
    # -1 for those that are struck out.
    slots: Slots
    # None if each slot has one row.
    sizes: NDArray[Any] | None
    left: int
    # Once some are struck out, a bit for each row that says whether it holds.
    bits: bytes | None = None


class Tracker:
    """Costs nothing until a checkpoint has copied some of its table."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """All slots have changed, or have other numbers."""
        # Both cover only the slots that a copy has reached. The others count as changed.
        self._changed = np.zeros(0, np.bool_)
        # The number of the slot's part, then its place in that; 0 for none.
        self._places = np.zeros(0, np.int32)
        self._parts: dict[int, _Part] = {}
        self._to_rewrite: list[_Part] = []
        self._cursor = 0

    @property
    def is_on(self) -> bool:
        return len(self._changed) > 0

    def touch(self, slots: NDArray[Any]) -> None:
        """Call for slots that are filled, changed or freed."""
        if covered := len(self._changed):
            self._changed[slots[slots < covered]] = True

    def compact(self, table: Table) -> None:
        """Marks for rewriting the parts that are mostly struck out, and small ones once they are many."""
        parts = self._parts.values()
        small = table.part_slots // 4
        if sum(part.left < small for part in parts) <= _MOST_SMALL_PARTS:
            small = 0
        self._to_rewrite = [part for part in parts if 2 * part.left < len(part.slots) or part.left < small]

    def backlog(self, table: Table) -> int:
        """What is left to copy, in rows."""
        slots = int(np.count_nonzero(self._changed)) + sum(part.left for part in self._to_rewrite)
        return int((_SCATTERED * slots + max(0, table.capacity() - len(self._changed))) * table.slot_cost)

    def copy(self, table: Table, most: int, write: Write) -> int:
        """Writes about `most` rows of slots that have changed. Says how much work that was, in rows."""
        # Even a round that finds few rows takes time, and what little room is left would make a tiny part.
        cost, least = 0, max(1, min(most, PART_SLOTS) // 8)
        while cost + least <= most:
            each = table.slot_cost * (1 if len(self._changed) < table.capacity() else _SCATTERED)
            wanted = max(1, min(table.part_slots, int((most - cost) / each)))
            if not len(slots := self._next_slots(table, wanted)):
                break
            self._strike_out(slots)
            sizes = table.sizes(slots)
            if len(used := slots[sizes > 0]):
                self._add(write(table.rows(used)), used, sizes[sizes > 0])
            self._changed[slots] = False
            cost += max(least, int(len(used) * each) + len(slots) // _FREE_SLOTS_PER_ROW)
        return cost

    def listing(self) -> list[tuple[Any, bytes | None]]:
        """Each part's name, and unless all its rows still hold, a bit for each."""
        return [(part.name, part.bits) for part in self._parts.values()]

    def _next_slots(self, table: Table, most: int) -> Slots:
        """Those that were never copied come first, since others may change again meanwhile."""
        covered = len(self._changed)
        if (end := min(covered + most, table.capacity())) > covered:
            # In place: a copy of millions of entries would itself be a pause.
            self._changed.resize(end, refcheck=False)
            self._places.resize(end, refcheck=False)
            self._changed[covered:] = True
            return np.arange(covered, end, dtype=np.int32)
        marked = 0
        while self._to_rewrite and marked < most:
            part = self._to_rewrite.pop()
            self._changed[part.slots[part.slots >= 0]] = True
            marked += part.left
        found, start, unseen = [np.zeros(0, np.int64)], self._cursor, covered
        while most and unseen:
            window = self._changed[start : start + min(_SCANNED_AT_ONCE, unseen)]
            found.append(start + np.flatnonzero(window)[:most])
            most, unseen = most - len(found[-1]), unseen - len(window)
            start = (start + len(window) if most else int(found[-1][-1]) + 1) % covered
        self._cursor = start
        return np.concatenate(found).astype(np.int32)

    def _strike_out(self, slots: Slots) -> None:
        places = np.sort(self._places[slots])
        places = places[places.searchsorted(1) :]
        self._places[slots] = 0
        numbers, rows = places >> _ROW_BITS, places & (PART_SLOTS - 1)
        starts = np.flatnonzero(np.diff(numbers, prepend=0)).tolist()
        for number, start, end in zip(
            numbers[starts].tolist(), starts, [*starts[1:], len(rows)], strict=False
        ):
            part = self._parts[number]
            part.slots[rows[start:end]] = -1
            part.left -= end - start
            if part.left:
                part.bits = _bits(part)
            else:
                del self._parts[number]

    def _add(self, name: Any, slots: Slots, sizes: NDArray[Any]) -> None:
        number = next(free for free in range(len(self._parts) + 1, 0, -1) if free not in self._parts)
        self._parts[number] = _Part(name, slots, None if sizes.max() == 1 else sizes, len(slots))
        self._places[slots] = (number << _ROW_BITS) + np.arange(len(slots))


def _bits(part: _Part) -> bytes:
    holds = part.slots >= 0
    return np.packbits(
        holds if part.sizes is None else np.repeat(holds, part.sizes), bitorder="little"
    ).tobytes()
