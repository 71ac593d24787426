"""A cluster's engine, some of whose streams come straight from readers."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.formats.writers import json_lines
from gridcep.model.errors import Error
from gridcep.model.events import SEQ, TIME, Batch, seqs, times
from gridcep.model.state import State, decode
from gridcep.model.time import BEGINNING, FOREVER, SECOND
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver
from gridcep.node.messages import Watermark
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.hosts import Actor, Reach
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.readers.control import Readers
from gridcep.runtime.cluster.readers.journal import Offsets, Route
from gridcep.runtime.cluster.readers.steps import Merge, Part, Summary, contents, merge_key, unpack
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import OUTSIDE, Call, WorkerPool
from gridcep.runtime.live.intake import Recalled
from gridcep.state.changes import Changes

# In its state while readers have some of the streams: how far their journal is known to reach.
READERS_JOURNAL = "readers"


class ReadersEngine(ClusterEngine):
    def __init__(
        self, plan: Plan, deliver: Deliver, pool: WorkerPool, placer: Placer, readers: Readers, reach: Reach
    ) -> None:
        super().__init__(plan, deliver, pool, placer)
        self.is_routed = False
        # While the driver repeats its own journal, which the readers' steps must keep pace with.
        self.is_recovering = False
        self._unread: deque[list[Part]] = deque()
        # By stream, its readers' times.
        self.merges: dict[str, Merge] = {}
        self._readers, self._reach = readers, reach
        # Results that have come before the summaries which tell when their events were read.
        self._untimed: deque[tuple[Query, Batch, int]] = deque()

    @property
    def taken(self) -> Offsets:
        """By the workers, as of their last checkpoint."""
        saved = self._history.checkpoint.units
        keys = {name: merge_key(name) for name in self.streams}
        return {name: decode(saved[key])["offsets"] for name, key in keys.items() if key in saved}

    def snapshot(self) -> State:
        return super().snapshot() | {READERS_JOURNAL: self._readers.offset if self._readers.is_lent else None}

    def restore(self, state: State) -> Changes:
        if (offset := state.get(READERS_JOURNAL)) is not None:
            self._readers.open_journal(offset, afresh=False)
        return super().restore(state)

    def lose_input(self) -> None:
        self._started = self.is_routed = False

    def note_read(self, summary: Summary) -> int:
        """Gives the stream's watermark."""
        stream, merge = self.stream(summary.stream), self.merges.setdefault(summary.stream, Merge())
        if summary.span is not None:
            earliest, latest, first, last = summary.span
            stream.latest = max(stream.latest, latest)
            span = pa.record_batch({TIME: [earliest, latest], SEQ: [first, last]})
            stream.arrivals.note_events(span, stream.source.lateness, summary.clock)
        if merge.advance(summary.reader, summary.watermark, summary.members):
            stream.watermark = max(stream.watermark, merge.watermark)
            stream.arrivals.note_watermark(merge.watermark, summary.clock)
        return stream.watermark

    def recall(self, stream: str, seq: int) -> Recalled | None:
        """From the readers' journal, which has an event's columns and not its message."""
        for entry in self._readers.entries_with(stream, seq) if self._readers.is_open else ():
            events, _ = contents(next(part for part in entry.parts if part.stream == stream))
            if events is None or not len(rows := np.flatnonzero(seqs(events) == seq)):
                continue
            at = row = int(rows[0])
            for count, label, clock, _, _, senders in unpack(entry.changes[stream])["heard"]:
                if at < count:
                    origin = f"{label} ({senders[at].decode(errors='replace')})" if senders else label
                    (text,) = json_lines(events.slice(row, 1), self.plan.timezone)
                    return Recalled(int(times(events)[row]), clock, origin, text)
                at -= count
        return None

    def time_results(self) -> None:
        while self._untimed and self._untimed[0][2] < self._readers.asked_at * SECOND:
            query, batch, now = self._untimed.popleft()
            if any(each.name == query.name for each in self.plan.queries):
                self.watch.record(query, self._latencies(query, batch, now), now)

    def route(self) -> None:
        """Gives this epoch the steps that its checkpoint lacks. The readers send it the later ones."""
        coordinator = self.coordinator
        self._entries = {stream.casefold(): worker for stream, worker in coordinator.layout.entries.items()}
        route: Route = {
            stream: partial(_send, self._reach.worker(worker), coordinator.epoch)
            for stream, worker in self._entries.items()
        }
        coordinator.has_readers = True
        self._unread = deque(self._readers.ask("reroute", route, self.taken))
        self._repeat(BEGINNING if self.is_recovering else FOREVER)
        self.is_routed = True

    def repeat_until(self, clock: int) -> None:
        if self._unread:
            with suppress(Error):
                self._survive(lambda: self._repeat(clock) if self._started else self._start_and_repeat(clock))

    def _start_and_repeat(self, clock: int) -> None:
        self._start()
        self._repeat(clock)

    def _repeat(self, until: int) -> None:
        """Step by step and in turn with the driver's input, so that what was late is late again."""
        with self.coordinator.readers_held():
            while self._unread and self._unread[0][0].clock <= until:
                parts = self._unread.popleft()
                self._feed_until(self._place_of(parts[0].clock))
                self._pace.settle(shedding=False)
                for part in (part for part in parts if part.stream in self._entries):
                    self.coordinator.tell(self._entries[part.stream], partial(Share.read_again, part=part))
                self._pace.settle(shedding=False)

    def _place_of(self, clock: int) -> int:
        """In the driver's input: the end of the last step that came before that time."""
        inputs, place = self._history.inputs, self._fed
        for at in range(place, len(inputs)):
            message = inputs[at][1]
            if isinstance(message, Clocks) and message.serial > clock:
                break
            if isinstance(message, Clocks) or (isinstance(message, Watermark) and at == place):
                place = at + 1
        return place

    def _feed_until(self, place: int) -> None:
        super()._feed_until(max(place, self._fed))

    def _start(self, layout: Layout | None = None) -> None:
        self.is_routed = False
        super()._start(layout)
        if self._readers.is_open:
            self.route()

    def _catch_up(self, seconds: float | None = None) -> bool:
        if self._started and self._readers.is_reading:
            # Workers that were at rest may have been fed since.
            self.coordinator.listen(0)
            if any(query.qos.shed for query in self.plan.queries):
                # It is the driver that says when to shed.
                self.coordinator.hurry()
        return super()._catch_up(seconds)

    def _deliver_ready(self) -> None:
        ready = (self.plan.query(name) for name, _ in self._history.ready)
        if self._readers.is_reading and any(query.qos.latency_ms for query in ready):
            self._readers.fetch()
        super()._deliver_ready()

    def _time_results(self, query: Query, batch: Batch) -> None:
        """Only a query with a bound is worth a call to the journal for each of its results."""
        if self._readers.is_reading and not query.qos.latency_ms:
            self._untimed.append((query, batch.select([TIME, SEQ]), wall_clock()))
        else:
            super()._time_results(query, batch)


def _send(worker: Actor, epoch: int, parts: Sequence[Part]) -> Future[Any]:
    return worker.call("execute", Call(epoch, OUTSIDE, partial(Share.read, parts=parts)))
