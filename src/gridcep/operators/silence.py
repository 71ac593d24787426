"""SILENCE OF: the sequence "an event, then no other", with a stand-in event for each key of a roster."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import PORT, SEQ, TIME, Batch, concat, times
from gridcep.model.expr import Named, Navigate
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Operator, Outlook
from gridcep.operators.keyed import key_table, known_slots, slots_of
from gridcep.operators.owners import Owners
from gridcep.operators.situation import SituationOperator
from gridcep.operators.stand_ins import StandIns
from gridcep.plan.basic import Source
from gridcep.plan.silence import ROSTER_PORT, Silence
from gridcep.plan.situation import FITS, Form, Situation, Step
from gridcep.state.tables import by_key, enter, event_table, events_in
from gridcep.state.tracking import Tracker

_BOTH_STEPS = 0b11


class SilenceOperator(Operator):
    """A key's first row in the roster stands in for an event, at the start or when it joins later.

    With time by device, a key that was never heard has no time of its own. Its stand-in is kept apart from
    the timers, and falls due on the fleet's time: see `begin` and `advance_unheard`.
    """

    def __init__(self, stage: Silence) -> None:
        super().__init__()
        self._stage = stage
        self._timers = SituationOperator(_as_sequence(stage))
        self._roster = key_table(stage.input_schema, stage.partition_by)
        self._tracker = Tracker()
        self.key_names = stage.partition_by
        self._started = not stage.has_roster
        # The stand-ins from before the start.
        self._waiting: list[Batch] = []
        self._heard = 0
        # The rest serves time by device.
        self._unheard = StandIns(stage.input_schema)
        self._unheard.start = stage.since
        self._strict = True
        self._start_is_final = stage.since is not None
        self._never_heard = 0

    def push(self, batch: Batch) -> list[Batch]:
        if not self._stage.has_roster:
            self._heard += batch.num_rows
            return self._feed(batch)
        from_roster = np.asarray(batch.column(PORT)) == ROSTER_PORT
        self._heard += int(np.count_nonzero(~from_roster))
        counts = self._enrol(batch, from_roster)
        if self.owners is not None:
            return self._push_by_device(batch, counts & from_roster, counts & ~from_roster)
        results = []
        if not self._started:
            since = self._stage.since
            under_way = np.logical_or.accumulate(~from_roster) if since is None else times(batch) >= since
            if (early := counts & from_roster & ~under_way).any():
                self._waiting.append(batch.filter(pa.array(early)))
            if under_way.any():
                results = self._start(int(times(batch)[under_way.argmax()]) if since is None else since)
            counts &= under_way
        return results + self._feed(batch if counts.all() else batch.filter(pa.array(counts)))

    def advance(self, watermark: int) -> list[Batch]:
        self.now = watermark
        since = self._stage.since
        results = self._start(since) if not self._started and since is not None and since <= watermark else []
        return results + self._timers.advance(watermark)

    def deadline(self) -> int | None:
        return self._timers.deadline() if self._started else self._stage.since

    def keep_time_by_device(self, owners: Owners) -> None:
        super().keep_time_by_device(owners)
        self._timers.keep_time_by_device(owners)

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        return self._timers.advance_devices(devices, times)

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        return self._timers.outlook(devices)

    def begin(self, start: int, strict: bool) -> None:
        """With time by device, says when the roster's keys start to count, unless SINCE does.

        The start can be moved until `advance_unheard` has given a result. If `strict`, a key's first event
        proves a silence when it lies at or past its stand-in's deadline; otherwise it never does.
        """
        self._strict = strict
        if not self._start_is_final:
            self._unheard.start = start

    def unheard_deadline(self) -> int | None:
        """The earliest time at which `advance_unheard` may give a result."""
        earliest = self._unheard.earliest()
        return None if earliest is None else earliest + self._stage.duration

    def advance_unheard(self, time: int) -> list[Batch]:
        """The silences, up to this time of the fleet, of keys that were never heard."""
        due = self._unheard.take_until(time - self._stage.duration)
        if due is None:
            return []
        self._start_is_final = True
        return self._silences_after(due)

    def held(self) -> int:
        return self._timers.held() + len(self._unheard) + sum(batch.num_rows for batch in self._waiting)

    def shed(self, count: int) -> int:
        if len(self._unheard):
            return self._unheard.shed(count)
        if not self._waiting:
            return self._timers.shed(count)
        waiting = concat(self._waiting)
        self._waiting = [waiting.slice(count)] if count < waiting.num_rows else []
        return min(count, waiting.num_rows)

    @property
    def rated_by(self) -> Collection[str]:
        return set(self._stage.input_schema.names)

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        """Losing any event of an expected key may fake a silence."""
        if not self._stage.has_roster:
            return np.ones(batch.num_rows)
        from_roster = np.asarray(batch.column(PORT)) == ROSTER_PORT
        return np.where(from_roster | (self._find(batch) >= 0), 1.0, 0.0)

    def progress(self) -> list[tuple[str, int]]:
        roster = [("on the roster", len(self._roster))] if self._stage.has_roster else []
        silent = self._timers.progress()[-1][1] + self._never_heard
        return [*roster, ("heard", self._heard), ("fell silent", silent)]

    def snapshot(self) -> State:
        state: State = self._timers.snapshot() | {"now": self.now, "started": self._started}
        state["counts"] |= {"heard": self._heard, "never_heard": self._never_heard}
        state["tables"]["roster"] = by_key(self._tracker, self._roster, lambda slots: {})
        state["tables"]["waiting"] = event_table(self._waiting)
        if self.owners is not None and self._stage.has_roster:
            start = self._unheard.start
            state["tables"]["waiting"] = self._unheard.save()
            state |= {"started": start is not None, "unheard": [start, self._start_is_final, self._strict]}
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self._timers.restore(state)
        self._started = state["started"]
        self._heard, self._never_heard = state["counts"]["heard"], state["counts"]["never_heard"]
        for rows in state["tables"]["roster"]:
            enter(self._roster, rows)
        waiting = map(events_in, state["tables"]["waiting"])
        if self.owners is None:
            self._waiting = list(waiting)
            self._started &= not self._waiting
            return
        if "unheard" in state:
            self._unheard.start, self._start_is_final, self._strict = state["unheard"]
        elif self._started and self._stage.since is None:
            # The start is past, so a key that joins counts from its own row.
            self._unheard.start, self._start_is_final = BEGINNING, True
        for rows in waiting:
            self._unheard.add(self._find(rows), rows)

    def _push_by_device(
        self, batch: Batch, joins: NDArray[np.bool_], heard: NDArray[np.bool_]
    ) -> list[Batch]:
        if joins.any():
            rows = batch.filter(pa.array(joins))
            self._unheard.add(self._find(rows), rows)
        if self._stage.since is not None:
            heard &= times(batch) >= self._stage.since
        events = batch if heard.all() else batch.filter(pa.array(heard))
        return self._hear_first(events) + self._feed(events)

    def _hear_first(self, events: Batch) -> list[Batch]:
        """Ends the stand-ins of these events' keys, and gives the silences that the events prove."""
        if not len(self._unheard):
            return []
        slots = self._find(events)
        (rows,) = np.nonzero(self._unheard.waiting(slots))
        if not len(rows):
            return []
        slots, firsts = np.unique(slots[rows], return_index=True)
        stand_ins = self._unheard.take(slots)
        if not self._strict or self._unheard.start is None:
            return []
        overdue = times(stand_ins) + self._stage.duration <= times(events)[rows[firsts]]
        return self._silences_after(stand_ins.filter(pa.array(overdue))) if overdue.any() else []

    def _silences_after(self, stand_ins: Batch) -> list[Batch]:
        self._never_heard += stand_ins.num_rows
        timers = SituationOperator(_as_sequence(self._stage))
        return timers.push(_as_steps(stand_ins.sort_by(TIME))) + timers.advance(FOREVER)

    def _enrol(self, batch: Batch, from_roster: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Adds new keys to the roster. Marks their first rows, and the events of keys that are on it."""
        known = self._find(batch) >= 0
        counts = known & ~from_roster
        (joining,) = np.nonzero(from_roster & ~known)
        if not len(joining):
            return counts
        slots = slots_of(self._roster, batch.take(joining), self._stage.partition_by)
        self._tracker.touch(slots)
        new, firsts = np.unique(slots, return_index=True)
        found = self._find(batch)
        places = np.minimum(np.searchsorted(new, found), len(new) - 1)
        joined_at = np.where(new[places] == found, joining[firsts][places], batch.num_rows)
        offset = np.arange(batch.num_rows) - joined_at
        counts |= np.where(from_roster, offset == 0, offset > 0)
        return counts

    def _find(self, batch: Batch) -> NDArray[np.int32]:
        return known_slots(self._roster, batch, self._stage.partition_by)

    def _start(self, time: int) -> list[Batch]:
        waiting, self._waiting, self._started = self._waiting, [], True
        if not waiting:
            return []
        batch = concat(waiting)
        moments = pa.array(np.full(batch.num_rows, time))
        return self._feed(batch.set_column(batch.schema.get_field_index(TIME), TIME, moments))

    def _feed(self, batch: Batch) -> list[Batch]:
        return self._timers.push(_as_steps(batch)) if batch.num_rows else []


def _as_steps(batch: Batch) -> Batch:
    return batch.append_column(FITS, pa.array(np.full(batch.num_rows, _BOTH_STEPS)))


def _as_sequence(stage: Silence) -> Situation:
    own = [column for column in stage.input_schema if column.name not in (TIME, SEQ)]
    return Situation(
        inputs=(Source(name=stage.label, columns=(*own, pa.field(FITS, BIGINT))),),
        form=Form.SEQUENCE,
        steps=(Step("heard"), Step("again", absent=True)),
        measures=tuple(Named(m.name, Navigate(m.expr.type, (m.expr,))) for m in stage.measures),
        partition_by=stage.partition_by,
        within=stage.duration,
    )
