"""Keeps, during a replay, the events of the key and the range that each operator is given."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import ProgramError
from gridcep.model.events import PORT, Batch, times
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.contract import KeyFault, Operator, Outlook
from gridcep.plan.basic import Source
from gridcep.plan.lookup import Lookup
from gridcep.plan.silence import Silence
from gridcep.plan.situation import CLOSES, FITS, Situation
from gridcep.plan.stage import Stage
from gridcep.trace.conditions import Mask
from gridcep.trace.keys import Key

# Both hold for each operator.
MOST_IN_RANGE = 500_000
MOST_AROUND = 100_000
_MOST_KNOWN_VALUES = 20_000


@dataclass(frozen=True)
class Scope:
    """What is asked of one stage."""

    keys: tuple[Key, ...]
    # Events from `start` to `end` are looked into, and what was decided before `decided` is left out.
    start: int
    decided: int
    end: int

    def of_key(self, batch: Batch, *producers: Stage) -> Mask:
        """A part of the key that the events do not have rules none out."""
        found = np.ones(batch.num_rows, bool)
        for key in self.keys:
            if columns := key.columns(*producers):
                found &= key.matches(batch, columns)
        return found


@dataclass(frozen=True)
class DeviceTime:
    """How time stands for a stage that keeps it by device."""

    columns: tuple[str, ...]
    # For each of the operator's rows, how far its device has come.
    of_rows: Callable[[Batch], NDArray[np.int64]]
    # When a roster's keys start to count, and whether a first event can prove a silence.
    roster: tuple[int, bool]


def from_table(stage: Stage, batch: Batch) -> Mask:
    """Rows that are no events: those of a table, a roster, or the instances of a context."""
    if stage.event_inputs != stage.inputs:
        return np.asarray(np.asarray(batch.column(PORT)) == 0)
    return np.zeros(batch.num_rows, bool)


def event_producers(stage: Stage) -> tuple[Stage, ...]:
    return stage.event_inputs or (stage,)


class Recorder(Operator):
    """Stands in for an operator, and passes all on to it."""

    def __init__(self, stage: Stage, operator: Operator, scope: Scope) -> None:
        self.operator = operator
        operator.sliced = False
        super().__init__()
        self.stage, self.scope = stage, scope
        # Whether events of the key were let go, before the range and after it.
        self.lacks_history = self.lacks_sequel = False
        self.finished = False
        # Only in a live run. A stage that has failed is not run once more.
        self.is_live = self.has_failed = False
        self.device_time: DeviceTime | None = None
        self.deadlines_met: set[int] = set()
        self.first_event = FOREVER
        # The earliest and latest time of the key's events.
        self.extent = (FOREVER, BEGINNING)
        # Results of the key, which have the times of the range.
        self.passed = 0
        # At a source, until the key turns up: the values that its columns had.
        self.known: dict[str, set[str]] = {key.name: set() for key in scope.keys}
        self._standing: list[Batch] = []
        self._before: deque[Batch] = deque()
        self._rest: list[Batch] = []
        self._rows_before = self._rows_within = self._rows_after = 0

    @property
    def now(self) -> int:
        return self.operator.now

    @now.setter
    def now(self, time: int) -> None:
        self.operator.now = time

    def push(self, batch: Batch) -> list[Batch]:
        self._record(batch)
        return self.operator.push(batch)

    def advance(self, watermark: int) -> list[Batch]:
        return self.operator.advance(watermark)

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        results = self.operator.advance_devices(devices, times)
        if results:
            self.deadlines_met.update(times.tolist())
        return results

    def finish(self) -> list[Batch]:
        self.finished = True
        return self.operator.finish()

    def watermark(self) -> int:
        return self.operator.watermark()

    def deadline(self) -> int | None:
        return self.operator.deadline()

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        return self.operator.outlook(devices)

    def key_faults(self) -> list[KeyFault]:
        return self.operator.key_faults()

    def status(self) -> dict[str, Any]:
        return self.operator.status()

    def rows(self) -> Batch:
        """In order of time."""
        batches = [*self._standing, *self._before, *self._rest]
        if not batches:
            return pa.RecordBatch.from_pylist([], schema=self.stage.input_schema)
        batch = pa.concat_batches(batches)
        return batch.take(np.argsort(times(batch), kind="stable"))

    def note_results(self, batch: Batch) -> None:
        due = (self.scope.decided <= times(batch)) & (times(batch) <= self.scope.end)
        self.passed += int(np.count_nonzero(due & self.scope.of_key(batch, self.stage)))

    def _record(self, batch: Batch) -> None:
        if self.first_event == FOREVER:
            self.first_event = int(times(batch)[~from_table(self.stage, batch)].min(initial=FOREVER))
        needed = self._needed(batch)
        if not needed.any():
            if isinstance(self.stage, Source) and self.extent[0] == FOREVER:
                self._note_values(batch)
            return
        time, standing = times(batch), from_table(self.stage, batch)
        self.extent = (
            min(self.extent[0], int(time[needed].min())),
            max(self.extent[1], int(time[needed].max())),
        )
        early, late = needed & (time < self.scope.start), needed & (time > self.scope.end)
        self._standing += _chosen(batch, early & standing)
        self._keep_before(_chosen(batch, early & ~standing))
        self._rest += _chosen(batch, needed & ~early & ~late)
        self._rows_within += int(np.count_nonzero(needed & ~early & ~late & ~standing))
        self._check_size()
        if late.any() and self._rows_after >= MOST_AROUND:
            self.lacks_sequel = True
        else:
            self._rest += _chosen(batch, late)
            self._rows_after += int(np.count_nonzero(late))

    def _keep_before(self, batches: Sequence[Batch]) -> None:
        self._before += batches
        self._rows_before += sum(batch.num_rows for batch in batches)
        while self._before and self._rows_before - self._before[0].num_rows >= MOST_AROUND:
            self._rows_before -= self._before.popleft().num_rows
            self.lacks_history = True

    def _check_size(self) -> None:
        if self._rows_within > MOST_IN_RANGE:
            narrower = "a shorter range" if self.scope.keys else "a key or a shorter range"
            raise ProgramError(
                f'More than {MOST_IN_RANGE:,} events reach "{self.stage.describe()}" in this range, '
                f"which is the most that can be traced. Ask for {narrower}."
            )

    def _needed(self, batch: Batch) -> Mask:
        """An operator with state needs whole partitions."""
        stage = self.stage
        if not stage.needs_order:
            return self.scope.of_key(batch, *event_producers(stage))
        needed = np.ones(batch.num_rows, bool)
        for key in self.scope.keys:
            columns = key.columns(*event_producers(stage))
            if not isinstance(stage, Lookup):
                columns = [column for column in columns if column in stage.group_keys]
            if columns:
                needed &= key.matches(batch, columns) | self._keyless(batch, columns)
        return needed

    def _keyless(self, batch: Batch, columns: Sequence[str]) -> Mask:
        """Rows that concern the key without having its value."""
        stage = self.stage
        if isinstance(stage, Silence) or set(columns) & set(stage.split_keys):
            return np.zeros(batch.num_rows, bool)
        if isinstance(stage, Situation):
            return np.asarray(np.asarray(batch.column(FITS)) == CLOSES)
        return from_table(stage, batch)

    def _note_values(self, batch: Batch) -> None:
        for key in self.scope.keys:
            known = self.known[key.name]
            for column in key.columns(self.stage) if len(known) < _MOST_KNOWN_VALUES else ():
                values = batch.column(column).unique().drop_null()[:_MOST_KNOWN_VALUES].to_pylist()
                known.update(map(str, values))


def _chosen(batch: Batch, wanted: Mask) -> list[Batch]:
    return [batch.filter(pa.array(wanted))] if wanted.any() else []
