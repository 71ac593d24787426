"""What one operator saw of the key, and the means that the tracers of all stages share."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.compute.keys import KeyTable
from gridcep.matcher.observer import Observer
from gridcep.model.events import SEQ, Batch, is_hidden, times
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.build import build_operator
from gridcep.operators.contract import Operator
from gridcep.operators.owners import Owners
from gridcep.operators.silence import SilenceOperator
from gridcep.plan.stage import Stage
from gridcep.trace.answer import Event
from gridcep.trace.conditions import Mask, Rows
from gridcep.trace.recording import DeviceTime, Recorder, event_producers, from_table
from gridcep.trace.spelling import Speller
from gridcep.trace.wording import Style, listed

# Of each kind of finding, for each stage. The latest are taken.
MOST_EXAMINED = 100
_MOST_EVENTS = 8
_MOST_COLUMNS = 12
# Hidden columns that hold something of the user's.
_NAMELESS = ("$on", "$value", "$input", "$tie", "$heard")


class Seen:
    """A row's SEQ is its number here, so the results of a `rerun` point back at their events."""

    def __init__(self, recorder: Recorder, style: Style, others: Mapping[str, "Seen"]) -> None:
        self.stage, self.scope, self.style = recorder.stage, recorder.scope, style
        self.recorder = recorder
        self.others = others
        rows = recorder.rows()
        numbers = pa.array(np.arange(rows.num_rows))
        self.rows = rows.set_column(rows.schema.get_field_index(SEQ), SEQ, numbers)
        self.times = times(self.rows)
        self.speller = Speller(self.stage.inputs, style)
        last = int(self.times[-1]) if rows.num_rows else BEGINNING
        # How far time has come, and whether it has stopped there. A device may have a time of its own.
        self.now = last if recorder.lacks_sequel else max(last, recorder.now)
        self._nows = np.broadcast_to(self.now, rows.num_rows)
        if recorder.device_time is not None and rows.num_rows:
            self.now = min(self.now, recorder.now)
            self._nows = np.minimum(
                recorder.device_time.of_rows(rows), last if recorder.lacks_sequel else FOREVER
            )
        self.finished = recorder.finished and not recorder.lacks_sequel

    @cached_property
    def of_key(self) -> Mask:
        return self.scope.of_key(self.rows, *event_producers(self.stage))

    @cached_property
    def asked(self) -> Mask:
        """The events that the question is about."""
        in_range = (self.scope.start <= self.times) & (self.times <= self.scope.end)
        return self.of_key & in_range & ~from_table(self.stage, self.rows)

    @cached_property
    def slots(self) -> Rows:
        """For each row, the number of its partition."""
        return self.slots_by(self.stage.group_keys)

    def slots_by(self, names: Sequence[str]) -> Rows:
        columns = [self.rows.column(name) for name in names]
        table = KeyTable([column.type for column in columns])
        return np.asarray(table.slots(columns, rows=self.rows.num_rows), np.intp)

    def partition(self, row: int) -> Rows:
        return np.flatnonzero(self.slots == self.slots[row])

    def partitions(self, wanted: Mask) -> tuple[list[Rows], int]:
        """Those with a wanted row, as far as the limit allows, and how many more there are."""
        rows = np.flatnonzero(wanted)[::-1]
        _, firsts = np.unique(self.slots[rows], return_index=True)
        chosen = [self.partition(row) for row in rows[np.sort(firsts)[:MOST_EXAMINED]]]
        return chosen, len(firsts) - len(chosen)

    def observe(self, watched: Container[int] = (), *, finish: bool | None = None) -> Observer:
        """What the real operator reports of the attempts that start at these rows."""
        observer = Observer(watched)
        self.rerun(finish=finish, observer=observer)
        return observer

    def rerun(
        self, stage: Stage | None = None, *, finish: bool | None = None, observer: Observer | None = None
    ) -> Batch:
        """The results of the real operator, for this stage or a variant of it, in order of time."""
        stage = stage or self.stage
        operator = build_operator(stage)
        if observer is not None:
            operator.observe(observer)
        if self.recorder.is_live:
            operator.isolate_keys()
        if self.recorder.device_time is not None:
            results = self._run_by_device(operator, self.recorder.device_time)
        else:
            results = operator.push(self.rows) if self.rows.num_rows else []
            results += operator.advance(self.now)
        if self.finished if finish is None else finish:
            results += operator.finish()
        operator.report_open()
        batch = pa.concat_batches([pa.RecordBatch.from_pylist([], schema=stage.schema), *results])
        return batch.take(np.argsort(times(batch), kind="stable"))

    def due(self, time: Rows) -> Mask:
        return (self.scope.decided <= time) & (time <= self.scope.end)

    def now_at(self, row: int) -> int:
        """How far time has come for this row's key."""
        return int(self._nows[row])

    def at(self, row: int) -> str:
        return self.style.moment(int(self.times[row]))

    def event(self, row: int, role: str = "", *, taken: bool = True) -> Event:
        cells = {
            self.speller.name(name): column.slice(row, 1)
            for name, column in self._shown_columns()
            if column[row].is_valid or len(self.stage.inputs) == 1
        }
        return Event(self.at(row), role, taken, self.style.values(cells))

    def events(self, rows: Sequence[int], roles: Sequence[str]) -> list[Event]:
        """Of many, the first and the last few."""
        pairs = list(zip(rows, roles, strict=True))
        if len(pairs) > _MOST_EVENTS:
            pairs = pairs[: _MOST_EVENTS // 2] + pairs[-_MOST_EVENTS // 2 :]
        return [self.event(row, role) for row, role in pairs]

    def values(self, row: int, names: Sequence[str]) -> dict[str, Any]:
        cells = {self.speller.name(name): self.rows.column(name).slice(row, 1) for name in names}
        return self.style.values(cells)

    def whose(self, row: int) -> str:
        """Starts a sentence with the parts of the row's key that the question left open."""
        given = {column for key in self.scope.keys for column in key.columns(*self.stage.inputs)}
        names = [name for name in self.stage.group_keys if _is_shown(name) and name not in given]
        return f"For {listed(self.values(row, names))}: " if names else ""

    def time_reached(self, row: int) -> str:
        """Why a deadline of this row's key has not come."""
        if self.finished:
            return f"the input ends at {self.style.moment(self.now)}, and time stops there without --until"
        whose = "time" if self.recorder.device_time is None else "its own time"
        return f"{whose} has only reached {self.style.moment(max(self.now_at(row), int(self.times[row])))}"

    def _run_by_device(self, operator: Operator, time: DeviceTime) -> list[Batch]:
        table = KeyTable([self.rows.schema.field(name).type for name in time.columns])

        def identify(rows: Batch) -> Any:
            return table.slots([rows.column(name) for name in time.columns])

        operator.keep_time_by_device(Owners(identify))
        operator.now = self.now
        roster = operator if isinstance(operator, SilenceOperator) and time.roster[0] < FOREVER else None
        if roster is not None:
            roster.begin(*time.roster)
        results = operator.push(self.rows)
        devices, rows = np.unique(identify(self.rows), return_index=True)
        results += operator.advance_devices(devices, self._nows[rows])
        if roster is not None and isinstance(real := self.recorder.operator, SilenceOperator):
            # The keys that were never heard follow the fleet, as far as they did in the replay.
            results += roster.advance_unheard(min(self.now, (real.unheard_deadline() or FOREVER) - 1))
        return results

    def _shown_columns(self) -> Iterator[tuple[str, pa.Array]]:
        names = [name for name in self.rows.schema.names if _is_shown(name)]
        return ((name, self.rows.column(name)) for name in names[:_MOST_COLUMNS])


def _is_shown(name: str) -> bool:
    return not is_hidden(name) or name.startswith(_NAMELESS)


def latest(rows: Rows) -> tuple[list[int], int]:
    """As many as may be examined, the last first, and how many are left."""
    return rows[::-1][:MOST_EXAMINED].tolist(), max(0, len(rows) - MOST_EXAMINED)
