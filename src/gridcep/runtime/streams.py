"""Where a plan's input streams enter a region: how far each has come, and how long its results took."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch, times
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import Clocks
from gridcep.node.ends import built_in_events
from gridcep.node.messages import End, Message, Watermark
from gridcep.node.watch import Detections, Watch, follows_one_event
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.runtime.reach import is_built_in


@dataclass
class Stream:
    source: Source
    watermark: int = BEGINNING
    latest: int = BEGINNING
    events: int = 0
    arrivals: Detections = field(default_factory=Detections)


class Streams:
    """The side of an engine that a server feeds. A subclass takes each message on in `_enter`.

    `push`, `advance`, `tell` and `report` only queue.
    """

    def __init__(self, clock: Callable[[], int] | None) -> None:
        self.watch = Watch()
        # By name in lower case.
        self.streams: dict[str, Stream] = {}
        self._clock = clock
        # Since when there has been work to do.
        self._busy_since: int | None = None

    def push(self, source: str, batch: Batch) -> None:
        """Events in any order, but none before the source's watermark, and with SEQ ever rising."""
        if not batch.num_rows:
            return
        stream = self.stream(source)
        stream.events += batch.num_rows
        stream.latest = max(stream.latest, int(times(batch).max()))
        if self._clock is not None:
            arrived = self.watch.arrived or self._clock()
            stream.arrivals.note_events(batch, stream.source.lateness, arrived, self.watch.later)
            if self.watch.arrived is not None:
                self._busy_since = min(self._busy_since or FOREVER, self.watch.arrived)
        self._enter(stream.source, batch)

    def advance(self, source: str, watermark: int) -> None:
        stream = self.stream(source)
        if watermark > stream.watermark:
            stream.watermark = watermark
            if self._clock is not None:
                stream.arrivals.note_watermark(watermark, self.watch.arrived or self._clock())
            self._enter(stream.source, Watermark(watermark))
            if watermark == FOREVER:
                self._enter(stream.source, End())

    def tell(self, source: str, clocks: Clocks) -> None:
        """After a step's events, and before its watermark."""
        self._enter(self.stream(source).source, clocks)

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Adds events, at the present event time, to a built-in stream if a rule reads it."""
        own = self.streams.get(stream.casefold())
        if rows and own is not None and is_built_in(own.source):
            self.push(stream, built_in_events(own.source, rows, max(self.present, own.watermark), own.events))

    def stream(self, name: str) -> Stream:
        return self.streams.get(name.casefold()) or self.streams[self.plan.source(name).name.casefold()]

    def watermark(self, source: str) -> int:
        return self.stream(source).watermark

    @property
    def time(self) -> int:
        """The latest event time that any stream has reached."""
        return max((max(stream.latest, stream.watermark) for stream in self._timed), default=BEGINNING)

    @property
    def present(self) -> int:
        """The time of the built-in streams. In a live run, no single clock moves it."""
        known = (stream.watermark for stream in self._timed if stream.watermark > BEGINNING)
        return self.time if self._clock is None else max(known, default=self.time)

    def _enter(self, source: Source, message: Message) -> None:
        raise NotImplementedError

    def _adopt(self, plan: Plan, sources: Sequence[Source] | None = None) -> None:
        """The streams start afresh, but keep the times at which their events came."""
        before, self.plan, self.streams = self.streams, plan, {}
        for source in plan.sources if sources is None else sources:
            name = source.name.casefold()
            self.streams[name] = Stream(source)
            self.streams[name].arrivals = before.get(name, self.streams[name]).arrivals
        self._timed = [stream for stream in self.streams.values() if not stream.source.is_table]
        self._built_ins = [stream.source for stream in self._timed if is_built_in(stream.source)]
        self._causes: dict[str, tuple[list[Stream], bool]] = {}

    def _advance_built_ins(self) -> None:
        for source in self._built_ins:
            self.advance(source.name, self.present)

    def _time_results(self, query: Query, batch: Batch) -> None:
        if self._clock is not None:
            now = self._clock()
            self.watch.received(query, self._latencies(query, batch, now), now)

    def _latencies(self, query: Query, batch: Batch, now: int) -> NDArray[np.int64]:
        if query.name not in self._causes:
            read = {stage.id for stage in upstream([query.stage])}
            own = [stream for stream in self._timed if stream.source.id in read]
            self._causes[query.name] = own, follows_one_event(query)
        detected = np.full(batch.num_rows, now)
        streams, is_prompt = self._causes[query.name]
        busy_since = None if is_prompt else self._busy_since or now
        for stream in streams:
            clocks = stream.arrivals.clocks(batch, busy_since, is_only=len(streams) == 1)
            detected = np.minimum(detected, clocks)
        return now - detected

    def _source_status(self) -> dict[str, Any]:
        return {stream.source.name: {"events": stream.events} for stream in self.streams.values()}
