"""SILENCE OF: the sequence "an event, then no other", with a stand-in event for each key of a roster."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import PORT, SEQ, TIME, Batch, concat, times
from gridcep.model.expr import Named, Navigate
from gridcep.model.state import State
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Operator
from gridcep.operators.keyed import key_table, known_slots, slots_of
from gridcep.operators.situation import SituationOperator
from gridcep.plan.basic import Source
from gridcep.plan.silence import ROSTER_PORT, Silence
from gridcep.plan.situation import FITS, Form, Situation, Step

_BOTH_STEPS = 0b11


class SilenceOperator(Operator):
    """A key's first row in the roster stands in for an event, at the start or when it joins later."""

    def __init__(self, stage: Silence) -> None:
        super().__init__()
        self._stage = stage
        self._timers = SituationOperator(_as_sequence(stage))
        self._roster = key_table(stage.input_schema, stage.partition_by)
        self._started = not stage.has_roster
        # The stand-ins from before the start.
        self._waiting: list[Batch] = []
        self._heard = 0

    def push(self, batch: Batch) -> list[Batch]:
        if not self._stage.has_roster:
            self._heard += batch.num_rows
            return self._feed(batch)
        from_roster = np.asarray(batch.column(PORT)) == ROSTER_PORT
        self._heard += int(np.count_nonzero(~from_roster))
        counts = self._enrol(batch, from_roster)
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

    def held(self) -> int:
        return self._timers.held() + sum(batch.num_rows for batch in self._waiting)

    def shed(self, count: int) -> int:
        if not self._waiting:
            return self._timers.shed(count)
        waiting = concat(self._waiting)
        self._waiting = [waiting.slice(count)] if count < waiting.num_rows else []
        return min(count, waiting.num_rows)

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        """Losing any event of an expected key may fake a silence."""
        if not self._stage.has_roster:
            return np.ones(batch.num_rows)
        from_roster = np.asarray(batch.column(PORT)) == ROSTER_PORT
        return np.where(from_roster | (self._find(batch) >= 0), 1.0, 0.0)

    def progress(self) -> list[tuple[str, int]]:
        roster = [("on the roster", len(self._roster))] if self._stage.has_roster else []
        return [*roster, ("heard", self._heard), ("fell silent", self._timers.progress()[-1][1])]

    def snapshot(self) -> State:
        return {
            **super().snapshot(),
            "timers": self._timers.snapshot(),
            "roster": self._roster.snapshot(),
            "started": self._started,
            "waiting": self._waiting,
            "heard": self._heard,
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._timers.restore(state["timers"])
        self._roster.restore(state["roster"])
        self._started, self._waiting, self._heard = state["started"], state["waiting"], state["heard"]

    def _enrol(self, batch: Batch, from_roster: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Adds new keys to the roster. Marks their first rows, and the events of keys that are on it."""
        known = self._find(batch) >= 0
        counts = known & ~from_roster
        (joining,) = np.nonzero(from_roster & ~known)
        if not len(joining):
            return counts
        slots = slots_of(self._roster, batch.take(joining), self._stage.partition_by)
        # One more entry, for the slot -1 of keys that are still unknown.
        joined_at = np.full(self._roster.capacity + 1, batch.num_rows)
        np.minimum.at(joined_at, slots, joining)
        offset = np.arange(batch.num_rows) - joined_at[self._find(batch)]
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
        if not batch.num_rows:
            return []
        return self._timers.push(batch.append_column(FITS, pa.array(np.full(batch.num_rows, _BOTH_STEPS))))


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
