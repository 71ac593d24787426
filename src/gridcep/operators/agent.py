"""The quality management agent: a sliding window for each target, and a watch on its silence."""

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, grown, lists, numbers, present, take
from gridcep.compute.keys import KeyTable
from gridcep.model.events import SEQ, TIME, Batch, times
from gridcep.model.state import State
from gridcep.model.time import FOREVER, MILLISECOND, SECOND
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT
from gridcep.operators.contract import Operator
from gridcep.plan import agent
from gridcep.plan.agent import ARRIVED, PROMISED, SENSOR, SILENT, TARGET, TURN, WINDOW_EVENTS, Agent
from gridcep.state.tables import Columns, by_key, enter
from gridcep.state.tracking import Tracker

# A target is measured at its first event of each hop, so however fast a sensor is, the controller has time.
_HOP = 250 * MILLISECOND
_MISSED_INTERVALS = 3
_SHORTEST_SILENCE = SECOND
_TREND_EVENTS = 6
_FEWEST_EVENTS = 4
_FEWEST_FOR_NOISE = 16
# Between samples that lie further apart, a target's own turns cannot be told from noise.
_LONGEST_GAP_FOR_NOISE = 2 * SECOND
# Gaussian noise with a root mean square of 1 gives second differences of this median length.
_MEDIAN_BEND = np.sqrt(6 * np.log(2))
_MEASURED_AT_ONCE = 4096

# The first values of a row of a window. All are floats, which hold microseconds exactly.
_FIXED = (TIME, SEQ, PROMISED, TURN, ARRIVED)
_TIME, _SEQ, _PROMISED, _TURN, _ARRIVED = range(len(_FIXED))


class AgentOperator(Operator):
    def __init__(self, stage: Agent) -> None:
        super().__init__()
        self._stage = stage
        self._names = (*_FIXED, *stage.numeric)
        self._targets = KeyTable([TEXT])
        # By slot. A window has its newest event last, and NaN where it is not full.
        self._windows = np.full((0, WINDOW_EVENTS, len(self._names)), np.nan)
        self._sensors = np.empty(0, object)
        self._deadlines = np.empty(0, np.int64)
        self._tracker = Tracker()

    def push(self, batch: Batch) -> list[Batch]:
        end = int(times(batch)[-1])
        if PROMISED not in batch.schema.names:
            # These have not come through the gate, as in a sample that is run to place the operators.
            return self._expire(end)
        if not (promised := numbers(batch.column(PROMISED))).all():
            batch = batch.filter(column(promised > 0, BOOLEAN))
        return (self._take(batch) if batch.num_rows else []) + self._expire(end)

    def advance(self, watermark: int) -> list[Batch]:
        self.now = watermark
        return self._expire(watermark)

    def deadline(self) -> int | None:
        earliest = int(self._deadlines.min(initial=FOREVER))
        return None if earliest == FOREVER else earliest

    def held(self) -> int:
        return len(self._targets)

    def snapshot(self) -> State:
        targets = by_key(self._tracker, self._targets, self._saved, WINDOW_EVENTS * self.held())
        return super().snapshot() | {"tables": {"targets": targets}}

    def restore(self, state: State) -> None:
        """The stream may have gained or lost columns."""
        super().restore(state)
        for rows in state["tables"]["targets"]:
            slots, window = (
                enter(self._targets, rows),
                pa.RecordBatch.from_struct_array(rows.column("window")),
            )
            self._make_room()
            self._sensors[slots] = rows.column("sensor").to_numpy(zero_copy_only=False)
            self._deadlines[slots] = numbers(rows.column("deadline"))
            for index, name in enumerate(self._names):
                if name in window.schema.names:
                    self._windows[slots, :, index] = numbers(window.column(name).flatten()).reshape(
                        len(slots), -1
                    )

    def _saved(self, slots: Vector) -> Columns:
        lengths, windows = np.full(len(slots), WINDOW_EVENTS), self._windows[slots]
        values = [lists(lengths, pa.array(windows[:, :, index].ravel())) for index in range(len(self._names))]
        return {
            "sensor": pa.array(self._sensors[slots], TEXT),
            "deadline": pa.array(self._deadlines[slots]),
            "window": pa.StructArray.from_arrays(values, self._names),
        }

    def _take(self, batch: Batch) -> list[Batch]:
        """Lays each target's window and new events end to end, so that any window is a run of rows."""
        slots = self._targets.slots([batch.column(TARGET)])
        self._make_room()
        order = np.argsort(slots, kind="stable")
        touched, firsts, counts = np.unique(slots[order], return_index=True, return_counts=True)
        padding = WINDOW_EVENTS * np.arange(1, len(touched) + 1)
        rows = np.arange(len(order)) + np.repeat(padding, counts)
        back = np.arange(1 - WINDOW_EVENTS, 1)
        line = np.empty((rows[-1] + 1, len(self._names)))
        line[(firsts + padding - 1)[:, None] + back] = self._windows[touched]
        line[rows] = np.column_stack([_floats(batch.column(name)) for name in self._names])[order]
        sensors = batch.column(SENSOR).to_numpy(zero_copy_only=False)[order]

        before, after = line[rows - 1], line[rows]
        ended = _silent_at(before) <= after[:, _TIME]
        results = []
        if ended.any():
            earlier = np.roll(sensors, 1)
            earlier[firsts] = self._sensors[touched]
            results.append(self._silences(slots[order][ended], earlier[ended], before[ended]))
        due = np.flatnonzero(before[:, _TIME] // _HOP != after[:, _TIME] // _HOP)
        for start in range(0, len(due), _MEASURED_AT_ONCE):
            part = due[start : start + _MEASURED_AT_ONCE]
            results.append(self._readings(batch, order[part], line[rows[part, None] + back]))

        lasts = firsts + counts - 1
        self._windows[touched] = line[rows[lasts, None] + back]
        self._sensors[touched] = sensors[lasts]
        self._tracker.touch(touched)
        self._deadlines[touched] = _silent_at(after[lasts])
        return results

    def _make_room(self) -> None:
        size = self._targets.capacity
        self._windows = grown(self._windows, size, np.nan)
        self._sensors = grown(self._sensors, size, None)
        self._deadlines = grown(self._deadlines, size, FOREVER)

    def _expire(self, time: int) -> list[Batch]:
        slots = np.flatnonzero(self._deadlines <= min(time, FOREVER - 1)).astype(np.int32)
        if not len(slots):
            return []
        result = self._silences(slots, self._sensors[slots], self._windows[slots, -1])
        self._windows[slots], self._sensors[slots], self._deadlines[slots] = np.nan, None, FOREVER
        self._targets.release(slots)
        self._tracker.touch(slots)
        return [result]

    def _silences(self, slots: Vector, sensors: Vector, last_events: Vector) -> Batch:
        return self._result(
            {
                SENSOR: pa.array(sensors, TEXT),
                TARGET: self._targets.keys(slots)[0],
                SILENT: column(np.ones(len(slots), bool), BOOLEAN),
                TURN: column(last_events[:, _TURN], BIGINT),
                TIME: column(_silent_at(last_events), BIGINT),
                SEQ: column(last_events[:, _SEQ], BIGINT),
            }
        )

    def _readings(self, batch: Batch, events: Vector, windows: Vector) -> Batch:
        stage = self._stage
        unbroken = _unbroken(windows)
        own = unbroken & (windows[:, :, _TURN] == windows[:, -1:, _TURN])
        measured = _timing(windows, own)
        if stage.position:
            track = windows[:, :, [self._names.index(name) for name in stage.position]]
            measured[agent.NOISE] = _noise(windows[:, :, _TIME], track, own)
        values = windows[:, :, len(_FIXED) :]
        level, slope = _trend(windows[:, :, _TIME], values, unbroken)
        mean = _mean(np.where(own[:, :, None], values, np.nan))
        for prefix, table in ((agent.MEAN, mean), (agent.LEVEL, level), (agent.SLOPE, slope)):
            measured |= {prefix + name: table[:, index] for index, name in enumerate(stage.numeric)}
        copied = (
            *(attribute.name for attribute in stage.attributes),
            SENSOR,
            TARGET,
            TURN,
            PROMISED,
            TIME,
            SEQ,
        )
        return self._result(
            {name: take(batch.column(name), events) for name in copied}
            | {name: column(found, DOUBLE, np.isfinite(found)) for name, found in measured.items()}
            | {SILENT: column(np.zeros(len(events), bool), BOOLEAN)}
        )

    def _result(self, columns: dict[str, pa.Array]) -> Batch:
        schema, count = self._stage.schema, len(columns[TIME])
        arrays = [columns[c.name] if c.name in columns else pa.nulls(count, c.type) for c in schema]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _floats(array: pa.Array) -> Vector:
    values = numbers(array).astype(np.float64)
    return np.where(present(array) & (np.abs(values) < 1e100), values, np.nan)


def _silent_at(events: Vector) -> Vector:
    limit: Vector = np.maximum(_MISSED_INTERVALS * events[..., _PROMISED], _SHORTEST_SILENCE)
    # Half an interval more, so that an event which is merely punctual does not come just too late.
    limit += events[..., _TIME] + events[..., _PROMISED] // 2
    return limit


def _unbroken(windows: Vector) -> Vector:
    """The events since the last silence."""
    linked = np.ones(windows.shape[:2], bool)
    linked[:, :-1] = _silent_at(windows[:, :-1]) > windows[:, 1:, _TIME]
    return np.logical_and.accumulate(linked[:, ::-1], axis=1)[:, ::-1]


def _timing(windows: Vector, own: Vector) -> dict[str, Vector]:
    gaps = np.where(own[:, :-1], np.diff(windows[:, :, _TIME], axis=1), np.nan)
    delays = np.where(own, windows[:, :, _ARRIVED] - windows[:, :, _TIME], np.nan)
    expected = np.maximum(1, np.rint(gaps / windows[:, -1:, _PROMISED]))
    measured = {
        agent.INTERVAL: _median(gaps) / MILLISECOND,
        agent.COMPLETENESS: 1 / _mean(expected),
        agent.LATENCY: np.maximum(0, _median(delays)) / MILLISECOND,
    }
    enough = own[:, -_FEWEST_EVENTS]
    return {name: np.where(enough, values, np.nan) for name, values in measured.items()}


def _noise(moments: Vector, track: Vector, own: Vector) -> Vector:
    """How far each position lies from the line between its neighbours. A median ignores real corners."""
    first, second = moments[:, 1:-1] - moments[:, :-2], moments[:, 2:] - moments[:, 1:-1]
    usable = own[:, :-2] & (np.abs(first - second) < first / 4) & (first <= _LONGEST_GAP_FOR_NOISE)
    bends = np.diff(track, 2, axis=1)
    lengths = np.where(usable, np.hypot(bends[:, :, 0], bends[:, :, 1]), np.nan)
    enough = np.isfinite(lengths).sum(axis=1) >= _FEWEST_FOR_NOISE
    return np.where(enough, _median(lengths) / _MEDIAN_BEND, np.nan)


def _trend(moments: Vector, values: Vector, unbroken: Vector) -> tuple[Vector, Vector]:
    """A least-squares line through the newest events, whichever sensors they came from."""
    newest = np.s_[:, -_TREND_EVENTS:]
    values = np.where(unbroken[newest][:, :, None], values[newest], np.nan)
    seconds = np.where(np.isnan(values), np.nan, ((moments[newest] - moments[:, -1:]) / SECOND)[:, :, None])
    middle, mean = _mean(seconds), _mean(values)
    offsets = seconds - middle[:, None]
    spread = _mean(offsets**2)
    enough = (np.isfinite(values).sum(axis=1) >= _FEWEST_EVENTS) & (spread > 0)
    slope = np.where(enough, _mean(offsets * (values - mean[:, None])) / np.where(enough, spread, 1), 0.0)
    return mean - slope * middle, slope


def _mean(values: Vector) -> Vector:
    """Along the window, without NaN. NumPy's own warns where there is nothing else."""
    counts = (~np.isnan(values)).sum(axis=1)
    mean: Vector = np.nansum(values, axis=1) / np.where(counts, counts, np.nan)
    return mean


def _median(values: Vector) -> Vector:
    counts = (~np.isnan(values)).sum(axis=1)
    middle: Vector = np.sort(values, axis=1)[np.arange(len(values)), np.maximum(0, counts - 1) // 2]
    return middle
