"""Joins each event with the rows that hold at its time."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import column, grown, numbers, present, take
from gridcep.compute.evaluate import evaluate, holds
from gridcep.compute.ranges import aggregate_ranges
from gridcep.model.events import PORT, SEQ, TIME, Batch, times
from gridcep.model.expr import Aggregate
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Multiplier
from gridcep.operators.keyed import NONE, Numbers, distinct, key_table, known_slots, slots_of
from gridcep.operators.row_store import RowStore
from gridcep.operators.rule_loops import RowIndex
from gridcep.operators.versions import Versions
from gridcep.plan.lookup import Lookup
from gridcep.state.tables import enter, event_column, events_in, key_columns, keys_in
from gridcep.state.tracking import Slots, Table, Tracker

# Events that each find many rows are answered in pieces of about this many pairs.
_PAIRS_AT_ONCE = 1 << 17
# A push stops once its results outnumber its events by this many.
_RESULTS_AT_ONCE = 1 << 20


class LookupOperator(Multiplier):
    """Sheds nothing: an event that found no row would get a wrong answer, not a missing one."""

    def __init__(self, stage: Lookup) -> None:
        super().__init__()
        self._stage = stage
        schema = stage.input_schema
        self._keys = key_table(schema, stage.key)
        self._buckets = key_table(schema, stage.on)
        self._index = RowIndex()
        # TIME comes along so that rows without other columns can still be counted.
        self._row_store = RowStore(pa.schema([*map(schema.field, stage.found), schema.field(TIME)]))
        self._events = self._answered = 0
        self._any_order = False
        # Takes the place of the index once events may come in any order and a row has a time.
        self._versions: Versions | None = None
        self._tracker = Tracker()
        self.key_names = stage.key

    def take_any_order(self) -> None:
        """For a table, before `restore`. An event may then be of any age, if it comes after its rows."""
        assert not self._stage.withdraws
        self._any_order = True

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        changed = np.flatnonzero(np.asarray(batch.column(PORT)) == 0)
        keys = np.full(batch.num_rows, NONE, np.int32)
        steps = np.empty(batch.num_rows, np.int64)
        if len(changed):
            changes = batch.take(changed)
            self._keep_versions_if_dated(changes)
            keys[changed] = slots_of(self._keys, changes, self._stage.key)
            self._tracker.touch(keys[changed])
            steps[changed] = self._shelve(changes)
            touched = slots_of(self._buckets, changes, self._stage.on)
        buckets = self._find_buckets(batch)
        if self._versions is not None and len(changed):
            self._versions.add(keys[changed], buckets[changed], times(changes), steps[changed[0]])
            buckets[changed] = NONE

        results, start, room = [], 0, batch.num_rows + _RESULTS_AT_ONCE
        while start < batch.num_rows and room > 0:
            if self._versions is None:
                stop, events, rows = self._index.run(steps, keys, buckets, start, _PAIRS_AT_ONCE)
            else:
                stop, events, rows = self._versions.find(times(batch), buckets, start, _PAIRS_AT_ONCE)
            asked = start + np.flatnonzero(keys[start:stop] == NONE)
            if len(asked):
                results.append(self._answer(batch, asked, *self._sift(batch, events, rows)))
                room -= results[-1].num_rows
            start = stop
        if self._versions is not None:
            if self._row_store.is_wasteful(len(self._versions)):
                self._rebuild_versions(*self._listed(self._keys.live()))
        elif len(changed):
            self._free(distinct(keys[changed]), touched)
        return [result for result in results if result.num_rows], start

    def _keep_versions_if_dated(self, rows: Batch) -> None:
        if self._any_order and self._versions is None and (times(rows) != BEGINNING).any():
            self._rebuild_versions(*self._listed(self._keys.live()))
            self._index = RowIndex()

    def _rebuild_versions(
        self, keys: Numbers, buckets: Numbers, positions: Numbers, arrivals: Numbers
    ) -> None:
        """Keeps only these rows, and the buckets that they are in."""
        order = np.argsort(arrivals, kind="stable")
        rows = self._row_store.compact(positions[order])
        self._tracker.reset()
        self._buckets.release(np.setdiff1d(self._buckets.live(), buckets))
        self._versions = Versions()
        self._versions.add(keys[order].astype(np.int32), buckets[order].astype(np.int32), times(rows), 0)

    def _shelve(self, changes: Batch) -> Numbers:
        positions = self._row_store.add(changes) + np.arange(changes.num_rows)
        if self._stage.withdraws:
            positions[np.asarray(changes.column(self._stage.withdraws))] = NONE
        return positions

    def _find_buckets(self, batch: Batch) -> NDArray[np.int32]:
        buckets = known_slots(self._buckets, batch, self._stage.on)
        return self._unless_null(buckets, list(map(batch.column, self._stage.on)))

    def _unless_null(self, buckets: NDArray[np.int32], columns: list[pa.Array]) -> NDArray[np.int32]:
        if not self._stage.withdraws and any(values.null_count for values in columns):
            buckets[~present(*columns)] = NONE
        return buckets

    def _sift(self, batch: Batch, events: Numbers, rows: Numbers) -> tuple[Numbers, Numbers]:
        where = self._stage.where
        if where is None or not len(events):
            return events, rows
        read = where.columns() | {TIME, SEQ}
        narrow = batch.select([name for name in batch.schema.names if name in read])
        fits = np.asarray(holds(where, self._pair(narrow, events, rows)))
        return events[fits], rows[fits]

    def _answer(self, batch: Batch, asked: Numbers, events: Numbers, rows: Numbers) -> Batch:
        stage = self._stage
        counts = np.bincount(events, minlength=asked[-1] + 1)[asked]
        self._events += len(asked)
        self._answered += int(np.count_nonzero(counts))
        if stage.aggregates:
            return self._aggregate(batch, asked, counts, self._pair(batch, events, rows))
        if stage.outer and not counts.all():
            lonely = asked[counts == 0]
            gaps = np.searchsorted(events, lonely)
            events, rows = np.insert(events, gaps, lonely), np.insert(rows, gaps, NONE)
        return self._pair(batch, events, rows).select(stage.schema.names)

    def _pair(self, batch: Batch, events: Numbers, rows: Numbers) -> Batch:
        own = batch.select([name for name in (*self._stage.kept, TIME, SEQ) if name in batch.schema.names])
        if len(events) != batch.num_rows or (np.diff(events) != 1).any():
            own = own.take(events)
        found = self._row_store.take(rows).columns[:-1]
        return pa.record_batch([*own.columns, *found], names=[*own.schema.names, *self._stage.found])

    def _aggregate(self, batch: Batch, asked: Numbers, counts: Numbers, pairs: Batch) -> Batch:
        stage = self._stage
        missing = counts == 0
        if not stage.outer:
            asked, counts, missing = asked[~missing], counts[~missing], missing[~missing]
        ends = np.cumsum(counts)
        # A group without rows is no row of the table, so even its count is NULL.
        present = pa.array(np.arange(len(asked)), mask=missing)
        values = []
        for named in stage.aggregates:
            assert isinstance(named.expr, Aggregate)
            arguments = [evaluate(argument, pairs) for argument in named.expr.args]
            values.append(aggregate_ranges(named.expr, arguments, ends - counts, ends).take(present))
        *kept, moments, seqs = batch.select([*stage.kept, TIME, SEQ]).take(asked).columns
        return pa.record_batch([*kept, *values, moments, seqs], schema=stage.schema)

    def _free(self, keys: NDArray[np.int32], buckets: Numbers) -> None:
        positions = self._index.positions()
        # The index has not seen the keys of changes that a push did not get to.
        self._keys.release(keys[grown(positions, int(keys.max()) + 1, NONE)[keys] == NONE])
        touched = distinct(np.concatenate([buckets, self._index.drain_vacated()]))
        self._buckets.release(touched[self._index.empty(touched)])
        self._row_store.tidy(positions)

    def held(self) -> int:
        return len(self._keys)

    def progress(self) -> list[tuple[str, int]]:
        verb = "inside" if self._stage.withdraws else "found in"
        return [("events", self._events), (f"{verb} {self._stage.name}", self._answered)]

    def snapshot(self) -> State:
        weight = 0 if self._versions is None else len(self._versions)
        rows = Table(
            self._tracker, lambda: self._keys.capacity, self._sizes, self._saved, self.held(), weight
        )
        return super().snapshot() | {"tables": {"rows": rows}, "has_versions": self._versions is not None}

    def restore(self, state: State) -> None:
        super().restore(state)
        loaded, has_versions = [], state["has_versions"]
        for rows in state["tables"]["rows"]:
            events, on = events_in(rows), keys_in(rows, "on")
            has_versions |= self._any_order and bool((times(events) != BEGINNING).any())
            buckets = self._unless_null(self._buckets.slots(on, rows.num_rows), on)
            positions = self._row_store.add(events) + np.arange(rows.num_rows)
            loaded.append(
                (enter(self._keys, rows), buckets, positions, numbers(rows.column("arrival")).copy())
            )
        if not loaded:
            return
        keys, buckets, positions, arrivals = map(np.concatenate, zip(*loaded, strict=True))
        del loaded
        if has_versions:
            self._rebuild_versions(keys, buckets, positions, arrivals)
        else:
            order = np.argsort(arrivals, kind="stable")
            self._index.run(positions[order], keys[order], buckets[order], 0, 1)

    def _sizes(self, keys: Slots) -> Numbers:
        sizes: Numbers = self._keys.in_use(keys) if self._versions is None else self._versions.counts(keys)
        return sizes

    def _listed(self, keys: Slots) -> tuple[Numbers, ...]:
        return tuple((self._index if self._versions is None else self._versions).listed(keys))

    def _saved(self, slots: Slots) -> Batch:
        keys, buckets, positions, arrivals = self._listed(slots)
        found = buckets != NONE
        on = [take(values, np.cumsum(found) - 1, found) for values in self._buckets.keys(buckets[found])]
        columns = key_columns(self._keys.keys(keys)) | key_columns(on, "on")
        columns |= event_column(self._row_store.take(positions))
        return pa.record_batch(columns | {"arrival": column(arrivals, BIGINT)})
