"""Which streams the server stops reading for now. Their events wait in the broker, and nothing is lost."""

import logging
from collections.abc import Sequence

from gridcep.model.events import is_hidden
from gridcep.model.time import SECOND
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.pipeline import Pipeline
from gridcep.runtime.live.plans import shared_streams

_log = logging.getLogger(__name__)

# Events of one stream that wait for the processor, and that wait for room in a query's memory.
MOST_QUEUED = 10_000
MOST_BLOCKED = 100_000
# The former for a shared stream, whose urgent events can overtake only once they have been read.
MOST_QUEUED_IF_SHARED = 200_000
# How many more events the engine may come to hold while an input is away.
MOST_HELD_IN_AN_OUTAGE = 1_000_000
_SURVEY_EVERY = SECOND


class Backpressure:
    def __init__(self, pipeline: Pipeline, inputs: Sequence[Input]) -> None:
        self._pipeline = pipeline
        self._inputs = inputs
        self._plan, self._shared = pipeline.plan, shared_streams(pipeline.plan)
        self._surveyed_at = 0
        self._memory_before_outage: int | None = None
        self._awaiting_an_input: set[str] = set()

    def holds(self, stream: str) -> bool:
        if is_hidden(stream):
            return False
        name, pipeline = stream.casefold(), self._pipeline
        if name in self._awaiting_an_input:
            return True
        if pipeline.busy:
            return pipeline.waiting(name) >= (MOST_QUEUED_IF_SHARED if self.is_shared(name) else MOST_QUEUED)
        # Only a stream that is behind can free what is blocked.
        return (
            pipeline.engine.backlog >= MOST_BLOCKED
            and pipeline.waiting(name) >= MOST_QUEUED
            and pipeline.generator.is_ahead_of_peers(name)
        )

    def is_shared(self, stream: str) -> bool:
        if self._plan is not self._pipeline.plan:
            self._plan, self._shared = self._pipeline.plan, shared_streams(self._pipeline.plan)
        return stream.casefold() in self._shared

    def survey(self, clock: int) -> None:
        """Time stands still for an input that is away, so the events of streams that meet it pile up."""
        if 0 <= clock - self._surveyed_at < _SURVEY_EVERY:
            return
        self._surveyed_at = clock
        generator, awaiting = self._pipeline.generator, set[str]()
        # One that is held is not polled, so it could not come back.
        streams = [
            (each.stream.casefold(), each.source) for each in self._inputs if not is_hidden(each.stream)
        ]
        away = {name for name, source in streams if not (source.connected or name in self._awaiting_an_input)}
        if not away:
            self._memory_before_outage = None
        elif self._memory_gained() >= MOST_HELD_IN_AN_OUTAGE:
            awaiting = awaiting.union(*map(generator.peers, away)) - away
        if awaiting and not self._awaiting_an_input:
            held, absent = (self._spelled(names) for names in (awaiting, away))
            _log.error("Too many events wait for %s. Until it is back, %s is not read.", absent, held)
        self._awaiting_an_input = awaiting

    def _memory_gained(self) -> int:
        memory: int = sum(unit["memory"] for unit in self._pipeline.engine.status()["units"].values())
        if self._memory_before_outage is None:
            self._memory_before_outage = memory
        return memory - self._memory_before_outage

    def _spelled(self, streams: set[str]) -> str:
        return ", ".join(self._pipeline.plan.source(name).name for name in sorted(streams))
