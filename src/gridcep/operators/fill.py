"""Adds a row for each window in which a key had no event."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.arithmetic import rounded_to
from gridcep.compute.calendar import Periods
from gridcep.compute.columns import Vector, column, grown, numbers, present, spread
from gridcep.compute.evaluate import evaluate
from gridcep.model.events import TIME, Batch, concat
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT, DOUBLE, TIMESTAMP
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.keyed import NONE, enter_owned, key_table, owned, release, slots_of
from gridcep.operators.owners import earliest
from gridcep.operators.row_store import RowStore
from gridcep.operators.sorting import time_order
from gridcep.plan.fill import MOST_FILLED, Fill
from gridcep.plan.window import WINDOW_END, WINDOW_START
from gridcep.state.tables import Columns, by_key, event_column, events_in
from gridcep.state.tracking import Slots, Tracker

# For each key: its last row's place in the row store and that row's window, its first window without a row,
# and the time at which that gets one.
_ROW, _LAST, _NEXT, _DUE = range(4)


class FillOperator(Operator):
    """At the end of the input, each key is filled up to the last window that has begun."""

    def __init__(self, stage: Fill) -> None:
        super().__init__()
        self._stage, self.key_names = stage, stage.keys
        self._periods = Periods(stage.shape.slide, stage.timezone, stage.shape.offset)
        self._keys, self._row_store = key_table(stage.schema, stage.keys), RowStore(stage.schema)
        self._records: Vector = np.zeros((0, 4), np.int64)
        self._tracker = Tracker()
        # The start of the latest window with a row. With one time for all: no key is due or unfilled earlier.
        self._begun = BEGINNING
        self._next_due = self._floor = FOREVER

    def push(self, batch: Batch) -> list[Batch]:
        slots = slots_of(self._keys, batch, self._stage.keys)
        records = self._records = grown(self._records, self._keys.capacity, NONE)
        if self.owners is not None:
            self.owners.assign(slots, batch)
        starts, order = numbers(batch.column(WINDOW_START)), np.argsort(slots, kind="stable")
        self._begun = max(self._begun, int(starts.max()))
        slots, windows = slots[order], self._periods.numbers(starts)[order]
        # What each row leaves as its key's record, and so what the key's next row finds.
        left = np.column_stack([self._row_store.add(batch) + order, windows, windows + 1, windows])
        is_first = np.diff(slots, prepend=NONE) != 0
        found = np.where(is_first[:, None], records[slots], np.roll(left, 1, axis=0))
        added = self._added(found, np.where(found[:, _ROW] == NONE, found[:, _NEXT], windows), left)
        is_last = np.roll(is_first, -1)
        records[slots[is_last]] = left[is_last]
        self._set_timers(slots[is_last])
        if self._row_store.is_wasteful(len(self._records)):
            self._row_store.compact(records[:, _ROW])
        return self._in_order([*added, batch])

    def advance(self, watermark: int) -> list[Batch]:
        # A watermark without end comes of inputs that have ended, and `finish` follows.
        self.now = self.now if watermark == FOREVER else max(self.now, watermark)
        if self.now < self._next_due:
            return []
        live = self._keys.live()
        results = self._reach(live, np.full(len(live), self.now))
        self._next_due = self._floor = FOREVER
        self._set_timers(self._keys.live(), is_changed=False)
        return results

    def finish(self) -> list[Batch]:
        if not len(live := self._keys.live()):
            return []
        end = self._periods.numbers(np.array([max(self.now, self._begun)]))[0] + 1
        results = self._in_order(self._added(self._records[live], np.full(len(live), end)))
        self._forget(live)
        self._next_due = self._floor = FOREVER
        return results

    def watermark(self) -> int:
        return min(self.now, self._floor)

    def deadline(self) -> int | None:
        return None if self._next_due == FOREVER else self._next_due

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        slots, places = owned(self.owners, devices)
        return self._reach(slots, times[places])

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        slots, places = owned(self.owners, devices)
        due = earliest(self._records[slots, _DUE], places, len(devices))
        return Outlook(due, due, earliest(self._ends(self._records[slots, _NEXT]) - 1, places, len(devices)))

    def held(self) -> int:
        return len(self._keys)

    def snapshot(self) -> State:
        keys = by_key(self._tracker, self._keys, self._saved)
        return super().snapshot() | {"tables": {"keys": keys}, "begun": self._begun}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._begun = state["begun"]
        for rows in state["tables"]["keys"]:
            slots, last = enter_owned(self.owners, self._keys, rows, self._stage.keys), events_in(rows)
            records = self._records = grown(self._records, self._keys.capacity, NONE)
            records[slots, _ROW] = self._row_store.add(last) + np.arange(len(slots))
            records[slots, _LAST] = self._periods.numbers(numbers(last.column(WINDOW_START)))
            records[slots, _NEXT] = records[slots, _LAST] + 1 + numbers(rows.column("filled"))
            self._set_timers(slots)

    def _saved(self, slots: Slots) -> Columns:
        records = self._records[slots]
        filled = column(records[:, _NEXT] - records[:, _LAST] - 1, BIGINT)
        return event_column(self._row_store.take(records[:, _ROW])) | {"filled": filled}

    def _ends(self, windows: Vector) -> Vector:
        return self._periods.ends(windows, self._stage.shape.size) if len(windows) else windows

    def _set_timers(self, slots: Slots, is_changed: bool = True) -> None:
        """A line needs the key's next row, so time alone fills nothing until the key is given up."""
        records, ends = self._records, self._ends(self._records[slots, _NEXT])
        records[slots, _DUE] = (
            self._ends(records[slots, _LAST] + MOST_FILLED + 1) if self._stage.linear else ends
        )
        if is_changed:
            self._tracker.touch(slots)
        if self.owners is None:
            self._next_due = int(records[slots, _DUE].min(initial=self._next_due))
            self._floor = int((ends - 1).min(initial=self._floor))
            if self._stage.linear:
                self._floor = int(self._ends(records[self._keys.live(), _NEXT]).min(initial=FOREVER + 1)) - 1

    def _reach(self, slots: Slots, now: Vector) -> list[Batch]:
        is_due = self._records[slots, _DUE] <= now
        if not is_due.any():
            return []
        slots, now = slots[is_due], now[is_due]
        records = self._records[slots]
        # The first window that has not ended, by bisection, since windows may follow the calendar.
        low, high = records[:, _NEXT], records[:, _LAST] + MOST_FILLED + 1
        while (low < high).any():
            has_ended = (self._ends(middle := (low + high) // 2) <= now) & (low < high)
            low, high = np.where(has_ended, middle + 1, low), np.where(has_ended, high, middle)
        results = self._in_order(self._added(records, low))
        self._records[slots, _NEXT] = low
        self._set_timers(slots)
        self._forget(slots[low > records[:, _LAST] + MOST_FILLED])
        return results

    def _forget(self, slots: Slots) -> None:
        self._tracker.touch(slots)
        self._records[slots] = NONE
        release(self.owners, self._keys, slots)

    def _added(self, records: Vector, ends: Vector, following: Vector | None = None) -> list[Batch]:
        """The rows of each record's windows from its next one up to its end."""
        counts = np.maximum(np.minimum(ends, records[:, _LAST] + MOST_FILLED + 1) - records[:, _NEXT], 0)
        if not counts.any():
            return []
        stage, windows = self._stage, spread(records[:, _NEXT], counts)
        records = np.repeat(records, counts, axis=0)
        before, closes = self._row_store.take(records[:, _ROW]), self._ends(windows)
        columns = {named.name: evaluate(named.expr, before) for named in stage.values}
        if stage.linear:
            later = (
                np.repeat(following, counts, axis=0) if following is not None else np.full_like(records, NONE)
            )
            span = later[:, _LAST] - records[:, _LAST]
            after = self._row_store.take(np.where(span <= MOST_FILLED + 1, later[:, _ROW], NONE))
            shares = (windows - records[:, _LAST]) / np.maximum(span, 1)
            columns |= {
                name: _between(before.column(name), after.column(name), shares) for name in stage.linear
            }
        columns[WINDOW_START] = column(self._periods.starts(windows), TIMESTAMP)
        columns[WINDOW_END], columns[TIME] = column(closes, TIMESTAMP), column(closes - 1, BIGINT)
        arrays = [columns.get(name, before.column(name)) for name in stage.schema.names]
        return [pa.RecordBatch.from_arrays(arrays, schema=stage.schema)]

    def _in_order(self, batches: list[Batch]) -> list[Batch]:
        if not batches:
            return []
        rows = concat(batches)
        return [rows if (order := time_order(rows, self._stage.keys)) is None else rows.take(order)]


def _between(first: pa.Array, second: pa.Array, shares: Vector) -> pa.Array:
    with np.errstate(all="ignore"):
        values = numbers(first) + (numbers(second).astype(np.float64) - numbers(first)) * shares
        known = present(first, second)
        return (
            column(values, DOUBLE, known) if first.type == DOUBLE else rounded_to(values, first.type, known)
        )
