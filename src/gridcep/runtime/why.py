"""Answers "why did it not fire?" by running a query once more, on a runtime of its own."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gridcep.model.events import Batch, concat, times
from gridcep.model.time import BEGINNING, FOREVER, parse_moment
from gridcep.node.ends import Consumer
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Job, Rounds
from gridcep.runtime.timeline import Arrival
from gridcep.trace.answer import Loss, Question
from gridcep.trace.inquiry import Inquiry

_TAP = "$trace"


class Replay:
    def __init__(self, inquiry: Inquiry, runtime: Runtime | None = None) -> None:
        """`runtime` must be new, and deliver to the inquiry. Without it, the input must come in order."""
        self._inquiry = inquiry
        self._runtime = runtime or Runtime(
            inquiry.plan, inquiry.deliver, adjust=lambda limits: replace(limits, unhurried=True)
        )
        self._read = {source.name for source in inquiry.sources}
        self._first, self._last = FOREVER, BEGINNING
        for stage in inquiry.stages:
            self._tap(self._runtime.node.units[stage.id])

    def take(self, arrivals: Iterable[Arrival]) -> None:
        for arrival in arrivals:
            if arrival.batch is not None:
                self.push(arrival.source, arrival.batch)
            self._runtime.advance(arrival.source.name, arrival.watermark)
        self._runtime.run()

    def push(self, source: Source, batch: Batch) -> None:
        self._runtime.push(source.name, batch)
        if batch.num_rows and source.name in self._read and not source.is_table:
            self._first = min(self._first, int(times(batch).min()))
            self._last = max(self._last, int(times(batch).max()))

    def finish(self, until: int | None) -> None:
        self._runtime.finish(until)

    def answer(self, *, complete: bool) -> dict[str, Any]:
        """`complete` says whether the replay began where the real run did."""
        inquiry = self._inquiry
        for stage in inquiry.stages:
            waiting = self._runtime.node.units[stage.id].snapshot()["reorder"]
            for port, batches in enumerate(waiting["ports"] if waiting else ()):
                if batches:
                    inquiry.note_waiting(stage, concat(batches), port)
        first, last = (
            inquiry.style.moment(time) if self._first <= self._last else None
            for time in (self._first, self._last)
        )
        return inquiry.answer() | {"reach": {"from": first, "to": last, "complete": complete}}

    def _tap(self, unit: Unit) -> None:
        unit.operator = recorder = self._inquiry.recorder(unit.stage, unit.operator)
        results = Query(_TAP, unit.stage, 0)
        unit.connect(_TAP, Consumer(results, lambda _, batch: recorder.note_results(batch)))


def ask_files(job: Job, question: Question, until: str | None = None) -> dict[str, Any]:
    def drive(plan: Plan, arrivals: Rounds) -> dict[str, Any]:
        inquiry = Inquiry(plan, question)
        end = None if until is None else parse_moment(until, plan.timezone)
        job.on_reject = lambda reject: inquiry.losses.set_aside(
            Loss("rejected", reject.stream, None, str(reject.place), reject.cause, reject.text)
        )
        replay = Replay(inquiry)
        for arrived in arrivals:
            replay.take(arrived)
        replay.finish(end)
        return replay.answer(complete=True)

    return job.run(drive)
