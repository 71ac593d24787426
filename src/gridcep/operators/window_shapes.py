"""Which windows an event belongs to, and when each is complete: one class for each shape of window.

Windows have numbers, which need only differ among the open windows of one key.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gridcep.compute import folds
from gridcep.compute.calendar import Periods, add_period
from gridcep.compute.columns import Vector, grown, spread
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.model.time import DAY, FOREVER
from gridcep.plan.window import Closing, Counted, Cumulating, Hopping, Session, Window
from gridcep.state.tables import by_key, keys_in, number_columns, numbers_in
from gridcep.state.tracking import Tracker

# The columns of a group's record. `folds.track_groups` keeps all but the last.
COUNT, FIRST_TIME, FIRST_SEQ, LAST_TIME, LAST_SEQ, DUE = range(6)
GROUP_RECORD = ("count", "first_time", "first_seq", "last_time", "last_seq", "due")
# Those of a key's: the number of its session or of its rows, and for a session its last time.
KEY_RECORD = ("number", "last_time")


class Memberships(NamedTuple):
    """Pairs of a row and a window, in the order of the rows."""

    # None when every row is in exactly one window.
    rows: Vector | None
    numbers: Vector


class Shape(ABC):
    # The most windows that one event can be in.
    overlap = 1
    # Whether the times given to `assign` are sorted. Otherwise only those of each key may be.
    sorted_times = True

    @abstractmethod
    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships: ...

    @abstractmethod
    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        """The time at which each of these windows is complete, as far as is known now."""

    def first_due(self, times: Vector) -> Vector:
        """The earliest fixed end among the windows that hold each time, or FOREVER."""
        return np.full(len(times), FOREVER)

    def bounds(self, numbers: Vector, groups: Vector) -> tuple[Vector, Vector]:
        return groups[:, FIRST_TIME], groups[:, DUE]

    def closed(self, keys: list[pa.Array], numbers: Vector) -> None:  # noqa: B027
        """Frees what was kept for the keys of these windows."""

    def held(self) -> int:
        """Keys that are remembered although they may have no open window."""
        return 0

    def save(self) -> Iterable[Batch]:
        """What it keeps for each key."""
        return []

    def load(self, rows: Batch) -> None:
        raise NotImplementedError


class _Hopping(Shape):
    """Window n starts with period n of the slide."""

    def __init__(self, shape: Hopping, timezone: str) -> None:
        self._size, self._slide = shape.size, shape.slide
        self._periods = Periods(shape.slide, timezone, shape.offset)
        if shape.size != shape.slide:
            shortest = shape.slide.micros or (shape.slide.days + 28 * shape.slide.months) * (DAY - DAY // 12)
            self.overlap = shape.size.longest // shortest + 2
        self._last: tuple[int, int, int] = (0, 0, 0)

    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        if self._size == self._slide:
            return Memberships(None, self._numbers(times))
        newest = self._numbers(times)
        return _between(self._oldest(times, newest), newest)

    def first_due(self, times: Vector) -> Vector:
        newest = self._periods.numbers(times)
        oldest = newest if self._size == self._slide or not len(times) else self._oldest(times, newest)
        return np.where(oldest <= newest, self._periods.ends(oldest, self._size), FOREVER)

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return self._periods.ends(numbers, self._size)

    def bounds(self, numbers: Vector, groups: Vector) -> tuple[Vector, Vector]:
        return self._periods.starts(numbers), groups[:, DUE]

    def _oldest(self, times: Vector, newest: Vector) -> Vector:
        """The first window that ends after each time."""
        if self._slide.micros:
            # Under a slide of fixed length, days are 24 hours long too.
            return self._periods.numbers(times - (self._size.micros + self._size.days * DAY)) + 1
        low, high = newest.min() - self.overlap, newest.max() + 1
        if high - low <= len(times) * (self.overlap + 2):
            candidates = np.arange(low, high + 1)
        else:
            # One clock may be centuries off.
            candidates = np.unique(np.unique(newest)[:, None] + np.arange(-self.overlap, 2))
        return candidates[np.searchsorted(self._periods.ends(candidates, self._size), times, "right")]

    def _numbers(self, times: Vector) -> Vector:
        number, start, end = self._last
        low, high = (times[0], times[-1]) if self.sorted_times else (times.min(), times.max())
        if start <= low and high < end:
            return np.full(len(times), number)
        numbers = self._periods.numbers(times)
        start, end = self._periods.starts(numbers[-1] + np.arange(2)).tolist()
        self._last = (numbers[-1], start, end)
        return numbers


class _Keyed(Shape):
    """A shape that keeps two numbers for each key."""

    def __init__(self, types: list[pa.DataType]) -> None:
        self._keys = KeyTable(types)
        self._records: Vector = np.zeros((0, 2), np.int64)
        self._tracker = Tracker()

    def save(self) -> Iterable[Batch]:
        return by_key(
            self._tracker, self._keys, lambda slots: number_columns(KEY_RECORD, self._records[slots])
        )

    def load(self, rows: Batch) -> None:
        slots = self._slots(keys_in(rows), rows.num_rows)
        self._records[slots] = numbers_in(rows, KEY_RECORD)

    def _slots(self, keys: list[pa.Array], rows: int) -> Vector:
        slots: Vector = self._keys.slots(keys, rows)
        self._records = grown(self._records, self._keys.capacity)
        self._tracker.touch(slots)
        return slots

    def _forget(self, slots: Vector) -> None:
        self._keys.release(slots)
        self._records[slots] = 0
        self._tracker.touch(slots)


class _Sessions(_Keyed):
    def __init__(self, shape: Session, types: list[pa.DataType]) -> None:
        super().__init__(types)
        self._gap = shape.gap

    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        slots, numbers = self._slots(keys, len(times)), np.empty(len(times), np.int64)
        folds.number_sessions(slots, times, self._gap, self._records, numbers)
        return Memberships(None, numbers)

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return np.asarray(groups[slots, LAST_TIME] + self._gap)

    def closed(self, keys: list[pa.Array], numbers: Vector) -> None:
        slots = self._keys.find(keys, len(numbers))
        self._forget(slots[(slots >= 0) & (self._records[slots, 0] == numbers)])


class _Counted(_Keyed):
    """Window n holds a key's events from number n * slide on."""

    def __init__(self, shape: Counted, types: list[pa.DataType]) -> None:
        super().__init__(types)
        self._size, self._slide = shape.size, shape.slide
        self.overlap = -(-shape.size // shape.slide)

    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        slots, positions = self._slots(keys, len(times)), np.empty(len(times), np.int64)
        folds.number_rows(slots, self._records, positions)
        if self._size <= self._slide:
            # A key at the end of a slide is as good as new. Its windows are full, and close with this batch.
            self._forget(slots[self._records[slots, 0] % self._slide == 0])
        if self._size == self._slide:
            return Memberships(None, positions // self._slide)
        return _between(np.maximum((positions - self._size) // self._slide + 1, 0), positions // self._slide)

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return np.where(groups[slots, COUNT] == self._size, groups[slots, LAST_TIME], FOREVER)

    def bounds(self, numbers: Vector, groups: Vector) -> tuple[Vector, Vector]:
        return groups[:, FIRST_TIME], groups[:, LAST_TIME]

    def held(self) -> int:
        return len(self._keys) if self._size < self._slide else 0


class _Cumulating(Shape):
    """A window's number is its period's times `overlap`, plus its steps less one."""

    def __init__(self, shape: Cumulating, timezone: str) -> None:
        self._step, self._timezone = shape.step, timezone
        self._periods = Periods(shape.size, timezone, shape.offset)
        shortest = shape.step.micros or (shape.step.days + 28 * shape.step.months) * (DAY - DAY // 12)
        self.overlap = shape.size.longest // shortest + 2

    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        periods, which = np.unique(self._periods.numbers(times), return_inverse=True)
        numbers = (periods[:, None] * self.overlap + np.arange(self.overlap)).ravel()
        # The ends never fall, and those past a period's last window equal its end.
        ends = self._ends(numbers)
        last = np.searchsorted(ends, self._periods.starts(periods + 1))
        return _between(numbers[np.searchsorted(ends, times, "right")], numbers[last][which])

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return self._ends(numbers)

    def bounds(self, numbers: Vector, groups: Vector) -> tuple[Vector, Vector]:
        return self._periods.starts(numbers // self.overlap), groups[:, DUE]

    def _ends(self, numbers: Vector) -> Vector:
        periods, steps, step = numbers // self.overlap, numbers % self.overlap + 1, self._step
        ends = self._periods.starts(periods) + steps * step.micros
        if not step.micros:
            ends = add_period(ends, steps * step.months, steps * step.days, self._timezone)
        return np.asarray(np.minimum(ends, self._periods.starts(periods + 1)))


class _Closing(Shape):
    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        return Memberships(None, np.asarray(keys[-1].view(pa.int64())))

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return numbers


class _Whole(Shape):
    def assign(self, keys: list[pa.Array], times: Vector) -> Memberships:
        return Memberships(None, np.zeros(len(times), np.int64))

    def due(self, numbers: Vector, groups: Vector, slots: Vector) -> Vector:
        return np.full(len(slots), FOREVER)


def shape_of(stage: Window) -> Shape:
    types = [stage.input_schema.field(key).type for key in stage.keys]
    if isinstance(stage.shape, Hopping):
        return _Hopping(stage.shape, stage.timezone)
    if isinstance(stage.shape, Cumulating):
        return _Cumulating(stage.shape, stage.timezone)
    if isinstance(stage.shape, Closing):
        return _Closing()
    if isinstance(stage.shape, Session):
        return _Sessions(stage.shape, types)
    return _Counted(stage.shape, types) if isinstance(stage.shape, Counted) else _Whole()


def _between(oldest: Vector, newest: Vector) -> Memberships:
    counts = np.maximum(newest - oldest + 1, 0)
    return Memberships(np.repeat(np.arange(len(counts)), counts), spread(oldest, counts))
