"""SEQUENCE, ALL OF and AT LEAST: keeps the rows of retained events, and measures the matches."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import column, numbers, take
from gridcep.compute.evaluate import evaluate
from gridcep.compute.ranges import aggregate_ranges
from gridcep.matcher.observer import Observer
from gridcep.matcher.situation_detector import Detector, Matches
from gridcep.matcher.situation_program import MOST_MATCHES, MOST_TRIES, TooManyCombinations
from gridcep.matcher.situation_reporter import SituationReporter
from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME, Batch, times
from gridcep.model.expr import Aggregate, Expr, Navigate
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Multiplier, Outlook
from gridcep.operators.key_faults import Isolating, KeyFaults
from gridcep.operators.owners import Owners
from gridcep.operators.row_store import RowStore
from gridcep.plan.situation import FITS, Form, Situation, first_fit
from gridcep.state.tables import event_column, events_in
from gridcep.state.tracking import PART_SLOTS, Slots, Table, Tracker

if TYPE_CHECKING:
    from gridcep.shedding.worth import Worth

# So many events beyond the live ones may be dead before their memory is taken back.
_SLACK = 1024
# When many deadlines fall due at once, results are measured and handed on in batches of this size.
_BATCH_ROWS = 16_384
# The events that expire in one slice of work.
_SLICE = 8192


class SituationOperator(Isolating, Multiplier):
    """An event's number in the detector is its position in the row store."""

    def __init__(self, stage: Situation) -> None:
        super().__init__()
        self._stage = stage
        self._kept = _kept_columns(stage)
        self._row_store = RowStore(self._kept)
        self._detector = Detector(stage)
        self._faults = KeyFaults(stage.input_schema, stage.partition_by, stage.place)
        self._matched = 0
        self._tracker = Tracker()
        self.key_names = stage.partition_by
        self._behind = False
        # The attempts to shed next, the least promising first.
        self._victims = np.empty(0, np.int64)

    @property
    def behind(self) -> bool:
        return self._behind

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        if self.sliced and (calm := self._detector.machine.calm_until(_SLICE)) <= times(batch)[-1]:
            if calm <= times(batch)[0]:
                return self.advance(int(times(batch)[0])), 0
            batch = batch.slice(0, int(times(batch).searchsorted(calm)))
        self._row_store.add(batch)
        results = self._results(self._detector.feed(batch, self._faults.concern(batch)))
        taken = batch.num_rows - self._detector.untaken
        if self.lossy:
            self._worth.note_events(batch.slice(0, taken))
        return results, taken

    def advance(self, watermark: int) -> list[Batch]:
        """`now` moves only once all that is due by then has been done."""
        due, machine, results = self.deadline(), self._detector.machine, []
        self._behind = False
        if due is not None and due <= watermark:
            machine.allowance = _SLICE if self.sliced else FOREVER
            results = self._results(self._detector.advance(watermark))
            self._behind, machine.allowance = not machine.allowance, FOREVER
        if not self._behind:
            self.now = max(self.now, watermark)
        return results

    def finish(self) -> list[Batch]:
        """A range at the end takes what has come, as a window does. An absence stays undecided."""
        if not (self._stage.ends_in_range or self._stage.flushes):
            return []
        if self.owners is None:
            return self._results(self._detector.advance(FOREVER))
        keys = self._detector.keys.live()
        return self._results(self._detector.advance_keys(keys, np.full(len(keys), FOREVER)))

    def deadline(self) -> int | None:
        return self._detector.machine.deadline()

    def keep_time_by_device(self, owners: Owners) -> None:
        super().keep_time_by_device(owners)
        self._detector.by_key = True
        self._detector.reset()

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        assert self.owners is not None
        keys, places = self.owners.slots(devices)
        return self._results(self._detector.advance_keys(keys, times[places]))

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        assert self.owners is not None
        keys, places = self.owners.slots(devices)
        return Outlook(*self._detector.machine.outlook(keys, places, len(devices)))

    def isolate_keys(self) -> None:
        self._detector.isolating = True
        self._detector.reset()

    def observe(self, observer: Observer) -> None:
        self._detector.reporter = SituationReporter(observer)
        self._detector.reset()

    def report_open(self) -> None:
        self._detector.machine.report_open()

    def held(self) -> int:
        return int(self._detector.machine.trails.live)

    def shed(self, count: int) -> int:
        machine, before = self._detector.machine, self.held()
        lost: list[NDArray[np.int64]] = []
        count, self.shed_keys = min(count, before), None
        while (excess := count - before + self.held()) > 0:
            if not len(self._victims):
                self._victims = self._least_promising(excess)
            if not len(self._victims):
                machine.shed(excess)
                lost = []
                break
            visited = machine.abandon(self._victims, excess)
            lost.append(self._victims[:visited])
            self._victims = self._victims[visited:]
        if lost and self._stage.partition_by:
            self.shed_keys = self._row_store.take(np.concatenate(lost)).select(self._stage.partition_by)
        freed = before - self.held()
        self._tidy()
        return freed

    @property
    def rated_by(self) -> Collection[str]:
        return self._worth.outline.columns

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        return self._worth.of_events(batch, self._detector.awaiting)

    def progress(self) -> list[tuple[str, int]]:
        *fitted, ruled_out = self._detector.counts.tolist()
        steps = self._stage.steps
        if self._stage.form is Form.AT_LEAST:
            return [("fit an operand", fitted[0]), ("matched", self._matched)]
        names = [f"fit {'NOT ' * step.absent}{step.name}" for step in steps]
        barred = [("ruled out by NOT", ruled_out)] if any(step.absent for step in steps) else []
        return [*zip(names, fitted, strict=True), *barred, ("matched", self._matched)]

    def snapshot(self) -> State:
        state = super().snapshot()
        state["counts"] |= {"fitted": self._detector.counts.tolist(), "matched": self._matched}
        state["tables"]["events"] = Table(
            self._tracker,
            lambda: len(self._memberships()),
            lambda events: self._memberships()[events] != 0,
            self._saved,
            self.held(),
        )
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self._detector.counts[:], self._matched = state["counts"]["fitted"], state["counts"]["matched"]
        # Events must be numbered in order of time, so all are read before the first is given a number.
        row_store, facts = RowStore(self._kept), []
        for rows in state["tables"]["events"]:
            row_store.add(events := events_in(rows))
            facts.append(
                np.stack([*(numbers(rows.column(name)) for name in ("steps", "arrival")), times(events)])
            )
        if not facts:
            return
        memberships, *ranks = np.concatenate(facts, axis=1)
        order = np.lexsort(ranks)
        memberships = memberships[order].astype(np.int32)
        del facts, ranks
        events = row_store.take(order)
        del row_store, order
        self._row_store.add(events)
        for first in range(0, events.num_rows, PART_SLOTS):
            self._detector.load(events.slice(first, PART_SLOTS), memberships[first : first + PART_SLOTS])
            self._name_owners()

    def _memberships(self) -> NDArray[np.int32]:
        return np.asarray(self._detector.machine.trails.memberships())

    def _saved(self, events: Slots) -> Batch:
        """`steps` has a bit for each trail that the event is on."""
        trails = self._detector.machine.trails
        if trails.changed is None:
            trails.changed = []
        own = {"steps": column(self._memberships()[events], BIGINT), "arrival": column(events, BIGINT)}
        return pa.record_batch(event_column(self._row_store.take(events)) | own)

    @cached_property
    def _worth(self) -> "Worth":
        from gridcep.shedding.outline import outline_situation
        from gridcep.shedding.worth import Worth

        return Worth(outline_situation(self._stage))

    def _least_promising(self, count: int) -> NDArray[np.int64]:
        """Attempts by what they are worth, and then the oldest first."""
        starts = self._worth.sample(self._detector.starts(), count)
        if not len(starts):
            return starts
        rows = self._row_store.take(starts)
        described = self._worth.describe(rows)
        awaited, _ = self._detector.awaiting(described[: len(self._stage.partition_by)], len(starts))
        done = np.bitwise_count(awaited & ~self._worth.outline.vetoes).astype(np.int64)
        worth = self._worth.of_attempts(described, done, max(self.now, times(rows).max()) - times(rows))
        return np.asarray(starts[np.argsort(worth, kind="stable")[: max(count, len(starts) // 16)]])

    def _learn(self, matches: Matches, row_store: RowStore) -> None:
        rows, firsts = row_store.take(matches.events), np.append(0, matches.ends[:-1])
        steps = first_fit(np.asarray(rows.column(FITS))) if _has_operands(self._stage) else matches.steps
        # A match that waits for its time limit takes room until then.
        durations = np.maximum(
            times(rows)[matches.ends - 1] - times(rows)[firsts],
            matches.waited * np.int64(self._stage.within or 0),
        )
        self._worth.note_matches(steps, self._worth.describe(rows), durations)

    def _results(self, run: Iterator[Matches]) -> list[Batch]:
        row_store = self._row_store
        try:
            results = [batch for matches in run for batch in self._measured(matches, row_store)]
        except TooManyCombinations:
            raise DataError(self._too_many(), self._stage.place) from None
        self._note_failures()
        rest = self._detector.matches()
        # First, so that when many deadlines fall due their results take the place of the state.
        self._tidy()
        return results if rest is None else results + self._measured(rest, row_store)

    def _too_many(self) -> str:
        return (
            f"One event gives more than {MOST_MATCHES:,} matches, or {MOST_TRIES:,} events to try, "
            f"in {self._stage.describe()}. Narrow it with PARTITION BY, conditions, CONSUME "
            "or a shorter WITHIN."
        )

    def _note_failures(self) -> None:
        machine = self._detector.machine
        self._faults.dropped += machine.dropped
        machine.dropped = 0
        if keys := machine.take_failures():
            self._faults.add(self._detector.keys.keys(keys), [self._too_many()] * len(keys))

    def _name_owners(self) -> None:
        """A key has an owner while it has events."""
        if self.owners is None or (changes := self._detector.machine.take_changes()) is None:
            return
        gained, lost = changes
        self.owners.release(lost)
        if len(gained):
            keys = self._detector.keys.keys(gained)
            self.owners.assign(gained, pa.record_batch(keys, names=self._stage.partition_by))

    def _measured(self, matches: Matches, row_store: RowStore) -> list[Batch]:
        self._matched += len(matches.ends)
        if self.lossy and len(matches.ends):
            self._learn(matches, row_store)
        return [_Measurer(self._stage, row_store, piece).results() for piece in matches.pieces(_BATCH_ROWS)]

    def _tidy(self) -> None:
        """Starts afresh once dead events outnumber the live, or the store has rows that were not taken."""
        if changed := self._detector.machine.trails.changed:
            self._tracker.touch(np.array(changed))
            changed.clear()
        if not len(self._row_store) == self._detector.machine.trails.count <= 2 * self.held() + _SLACK:
            self._start_afresh()
        self._name_owners()

    def _start_afresh(self) -> None:
        """Keeps only the live events, which also frees keys."""
        live = np.flatnonzero(self._memberships())
        rows, memberships = self._row_store.take(live), self._memberships()[live]
        self._row_store = RowStore(self._kept)
        self._detector.reset()
        self._tracker.reset()
        self._victims = self._victims[:0]
        if self.owners is not None:
            self.owners.clear()
        if rows.num_rows:
            self._row_store.add(rows)
            self._detector.load(rows, memberships)


class _Measurer:
    """Computes the output columns for many matches at once."""

    def __init__(self, stage: Situation, row_store: RowStore, matches: Matches) -> None:
        self._stage = stage
        self._row_store = row_store
        self._matches = matches
        self._steps = matches.steps
        if _has_operands(stage):
            self._steps = first_fit(np.asarray(row_store.take(matches.events).column(FITS)))
        self._spans: dict[
            tuple[str, ...], tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]
        ] = {}
        self._taken: dict[object, Batch] = {}

    def results(self) -> Batch:
        causes = self._row_store.take(self._matches.causes)
        columns = [
            *map(causes.column, self._stage.partition_by),
            *(self._measure(measure.expr) for measure in self._stage.measures),
            pa.array(times(causes) + self._matches.waited * np.int64(self._stage.within or 0)),
            causes.column(SEQ),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self._stage.schema)

    def _measure(self, measure: Expr) -> pa.Array:
        assert isinstance(measure, Aggregate | Navigate)
        events, starts, ends = self._events_of(measure.variables)
        if isinstance(measure, Aggregate):
            if not measure.args:
                return pa.array(ends - starts)
            rows = self._rows(measure.variables, events)
            return aggregate_ranges(measure, [evaluate(arg, rows) for arg in measure.args], starts, ends)
        places = starts + measure.logical if measure.first else ends - 1 - measure.logical
        found = (starts <= places) & (places < ends)
        rows = self._rows((measure.variables, measure.first, measure.logical), events[places[found]])
        values = evaluate(measure.args[0], rows)
        return values if found.all() else take(values, np.cumsum(found) - 1, found)

    def _events_of(
        self, variables: tuple[str, ...]
    ) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        """The events of these steps, or of all if none is named, and where those of each match lie."""
        if variables not in self._spans:
            events, ends = self._matches.events, self._matches.ends.astype(np.int64)
            if variables:
                wanted = np.array([step.name in variables for step in self._stage.steps])[self._steps]
                events, ends = events[wanted], np.cumsum(wanted)[ends - 1]
            self._spans[variables] = events, np.concatenate([[0], ends[:-1]]), ends
        return self._spans[variables]

    def _rows(self, purpose: object, events: NDArray[np.int32]) -> Batch:
        if purpose not in self._taken:
            self._taken[purpose] = self._row_store.take(events)
        return self._taken[purpose]


def _has_operands(stage: Situation) -> bool:
    """Whether only FITS tells which operand an event is."""
    return stage.form is Form.AT_LEAST and len(stage.steps) > 1


def _kept_columns(stage: Situation) -> pa.Schema:
    wanted = {TIME, SEQ, *stage.recalled, *([FITS] if _has_operands(stage) else [])}
    return pa.schema([field for field in stage.input_schema if field.name in wanted])
