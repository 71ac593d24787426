"""SEQUENCE, ALL OF and AT LEAST: keeps the rows of retained events, and measures the matches."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import take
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
from gridcep.operators.contract import Multiplier, Outlook
from gridcep.operators.key_faults import Isolating, KeyFaults
from gridcep.operators.owners import Owners
from gridcep.operators.shelf import RowShelf
from gridcep.plan.situation import FITS, Form, Situation, first_fit

# So many events beyond the live ones may be dead before their memory is taken back.
_SLACK = 1024
# When many deadlines fall due at once, results are measured and handed on in batches of this size.
_BATCH_ROWS = 16_384


class SituationOperator(Isolating, Multiplier):
    """An event's number in the detector is its position on the shelf."""

    def __init__(self, stage: Situation) -> None:
        super().__init__()
        self._stage = stage
        self._kept = _kept_columns(stage)
        self._shelf = RowShelf(self._kept)
        self._detector = Detector(stage)
        self._faults = KeyFaults(stage.input_schema, stage.partition_by, stage.place)
        self._matched = 0

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        self._shelf.add(batch)
        results = self._results(self._detector.feed(batch, self._faults.concern(batch)))
        return results, batch.num_rows - self._detector.untaken

    def advance(self, watermark: int) -> list[Batch]:
        self.now = watermark
        due = self.deadline()
        return [] if due is None or due > watermark else self._results(self._detector.advance(watermark))

    def finish(self) -> list[Batch]:
        """A range at the end takes what has come, as a window does. An absence stays undecided."""
        if not self._stage.ends_in_range:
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
        freed = self._detector.machine.shed(min(count, self.held()))
        self._tidy()
        return freed

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        return self._detector.usefulness(batch)

    def progress(self) -> list[tuple[str, int]]:
        *fitted, ruled_out = self._detector.counts.tolist()
        steps = self._stage.steps
        if self._stage.form is Form.AT_LEAST:
            return [("fit an operand", fitted[0]), ("matched", self._matched)]
        names = [f"fit {'NOT ' * step.absent}{step.name}" for step in steps]
        barred = [("ruled out by NOT", ruled_out)] if any(step.absent for step in steps) else []
        return [*zip(names, fitted, strict=True), *barred, ("matched", self._matched)]

    def snapshot(self) -> State:
        state = {**super().snapshot(), "counts": self._detector.counts.tolist(), "matched": self._matched}
        if self.held():
            state["rows"], state["trails"] = self._live_events()
        return state | self._faults.snapshot()

    def restore(self, state: State) -> None:
        super().restore(state)
        self._detector.counts[:] = state["counts"]
        self._matched = state["matched"]
        self._faults.restore(state)
        if "rows" in state:
            rows, memberships = state["rows"], state["trails"]
            if self.owners is None and (np.diff(times(rows)) < 0).any():
                # They were saved while each device kept its own time.
                order = np.argsort(times(rows), kind="stable")
                rows, memberships = rows.take(order), memberships[order]
            self._load(rows, memberships)
            self._name_owners()

    def _results(self, run: Iterator[Matches]) -> list[Batch]:
        shelf = self._shelf
        try:
            results = [batch for matches in run for batch in self._measured(matches, shelf)]
        except TooManyCombinations:
            raise DataError(self._too_many(), self._stage.place) from None
        self._note_failures()
        rest = self._detector.matches()
        # First, so that when many deadlines fall due their results take the place of the state.
        self._tidy()
        return results if rest is None else results + self._measured(rest, shelf)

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

    def _measured(self, matches: Matches, shelf: RowShelf) -> list[Batch]:
        self._matched += len(matches.ends)
        return [_Measurer(self._stage, shelf, piece).results() for piece in matches.pieces(_BATCH_ROWS)]

    def _tidy(self) -> None:
        """Starts afresh once dead events outnumber the live, or the shelf has rows that were not taken."""
        if not len(self._shelf) == self._detector.machine.trails.count <= 2 * self.held() + _SLACK:
            self._start_afresh()
        self._name_owners()

    def _start_afresh(self) -> None:
        """Keeps only the live events, which also frees keys."""
        live = self._live_events() if self.held() else None
        self._shelf = RowShelf(self._kept)
        self._detector.reset()
        if self.owners is not None:
            self.owners.clear()
        if live is not None:
            self._load(*live)

    def _live_events(self) -> tuple[Batch, NDArray[np.int32]]:
        memberships = self._detector.machine.trails.memberships()
        events = np.flatnonzero(memberships)
        return self._shelf.take(events), memberships[events]

    def _load(self, rows: Batch, memberships: NDArray[np.int32]) -> None:
        self._shelf.add(rows)
        self._detector.load(rows, memberships)


class _Measurer:
    """Computes the output columns for many matches at once."""

    def __init__(self, stage: Situation, shelf: RowShelf, matches: Matches) -> None:
        self._stage = stage
        self._shelf = shelf
        self._matches = matches
        self._steps = matches.steps
        if _has_operands(stage):
            self._steps = first_fit(np.asarray(shelf.take(matches.events).column(FITS)))
        self._spans: dict[
            tuple[str, ...], tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]
        ] = {}
        self._taken: dict[object, Batch] = {}

    def results(self) -> Batch:
        causes = self._shelf.take(self._matches.causes)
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
            self._taken[purpose] = self._shelf.take(events)
        return self._taken[purpose]


def _has_operands(stage: Situation) -> bool:
    """Whether only FITS tells which operand an event is."""
    return stage.form is Form.AT_LEAST and len(stage.steps) > 1


def _kept_columns(stage: Situation) -> pa.Schema:
    wanted = {TIME, SEQ, *stage.recalled, *([FITS] if _has_operands(stage) else [])}
    return pa.schema([column for column in stage.input_schema if column.name in wanted])
