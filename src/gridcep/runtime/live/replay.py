"""Runs a query once more on a server's recent input, step by step and with each device's time as it was."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks
from gridcep.node.device_feeder import DeviceFeeder
from gridcep.node.ends import fitted
from gridcep.node.fleet_feeder import TIE
from gridcep.node.limits import limits_by_stage
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.live.recent import Entry
from gridcep.runtime.mishaps import Mishaps
from gridcep.runtime.why import Replay
from gridcep.trace.inquiry import Inquiry
from gridcep.trace.recording import DeviceTime, Recorder

# The replay leaves the server's loop a turn after so much work.
_TURN_SECONDS = 0.01
_PAUSE_SECONDS = 0.002


class LiveReplay(Replay):
    def __init__(self, inquiry: Inquiry, running: Plan) -> None:
        self._clock = 0
        self._mishaps = Mishaps(inquiry.plan)
        latency = _latency_bound(running, inquiry.query.name)
        runtime = Runtime(
            inquiry.plan,
            inquiry.deliver,
            lambda: self._clock,
            lambda limits: replace(limits, latency=latency),
        )
        super().__init__(inquiry, runtime)

    def repeat(self, entries: Iterable[Entry]) -> None:
        """Works off each step before the next, since that decides which events are late."""
        sources = {source.name.casefold(): source for source in self._inquiry.sources}
        paused_at = time.monotonic()
        for step in _steps(entry for entry in entries if entry[0] in sources):
            for name, entry in step:
                if isinstance(entry, Clocks):
                    self._clock = entry.serial
                    self._runtime.tell(name, entry)
                elif isinstance(entry, int):
                    self._runtime.advance(name, entry)
                else:
                    self.push(sources[name], fitted(entry, sources[name]))
            self._work()
            if time.monotonic() > paused_at + _TURN_SECONDS:
                time.sleep(_PAUSE_SECONDS)
                paused_at = time.monotonic()

    def answer(self, *, complete: bool) -> dict[str, Any]:
        for stage, recorder in self._inquiry.recorders.items():
            unit = self._runtime.node.units[stage]
            feeder, timekeeping = unit.feeder, unit.limits.timekeeping
            recorder.is_live, recorder.has_failed = True, unit.faults.failure is not None
            if isinstance(feeder, DeviceFeeder) and timekeeping is not None:
                roster = feeder.clocks().start, feeder.clocks().replay
                of_rows = partial(_device_times, feeder, recorder)
                recorder.device_time = DeviceTime(timekeeping.device, of_rows, roster)
        return super().answer(complete=complete)

    def _work(self) -> None:
        self._runtime.run()
        for late in self._runtime.incidents().late:
            stage = self._runtime.node.units[late.stage].stage
            self._inquiry.note_late(stage, late.events, self._mishaps.late_causes(late))


def _steps(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """A step has events, then clocks, then watermarks, and at most one of each mark for a stream."""
    step: list[Entry] = []
    marks: set[tuple[str, int]] = set()
    phase = 0
    for name, entry in entries:
        before, phase = phase, 1 if isinstance(entry, Clocks) else 2 if isinstance(entry, int) else 0
        if phase < before or (name, phase) in marks:
            yield step
            step, marks = [], set()
        step.append((name, entry))
        if phase:
            marks.add((name, phase))
    yield step


def _device_times(feeder: DeviceFeeder, recorder: Recorder, rows: Batch) -> NDArray[np.int64]:
    """A device that has met a deadline is left just short of it, for the sake of ties."""
    times = feeder.device_times(rows)
    return np.where(np.isin(times + TIE, list(recorder.deadlines_met)), times + TIE, times)


def _latency_bound(plan: Plan, query: str) -> int | None:
    """It limits how long the query waits for disorder."""
    limits = limits_by_stage(plan)
    bounds = (limits[stage.id].latency for stage in upstream([plan.query(query).stage]) if stage.needs_order)
    return min((bound for bound in bounds if bound is not None), default=None)
