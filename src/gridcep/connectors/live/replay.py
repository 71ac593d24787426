"""A finished file, played at a chosen multiple of its own pace."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gridcep.connectors.files.input import FileInput, Reread
from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import MESSAGES_PER_POLL, Delivery, Messages, PolledSource, Position
from gridcep.formats.decoding import from_batch
from gridcep.formats.options import ReadOptions
from gridcep.model.events import Batch, Reject, times, visible
from gridcep.model.time import SECOND
from gridcep.plan.basic import Source


class ReplaySource(PolledSource):
    """A gap in the file is not silence: time follows the clock only after the last event."""

    def __init__(self, address: Address, source: Source, options: ReadOptions) -> None:
        address.allow(("speed",))
        self._speed = address.positive_number("speed", 1)
        self._file = FileInput(source.name, [address.path], options)
        self._source = source
        self._rejects: list[Reject] = []
        self._rejects_seen = 0
        self._batch: Batch | None = None
        # The clock and the event time at which playing began.
        self._origin: tuple[float, int] | None = None

    def open(self, position: Position) -> None:
        self._position = position
        self._batches = self._unplayed(position.get("rows", 0))
        self._batch = next(self._batches, None)

    def poll(self) -> Delivery:
        due = None if self._batch is None else self._take_due(self._batch)
        rejects, self._rejects = self._rejects, []
        caught_up = {"": self._batch is None}
        if due is None and not rejects:
            return Delivery(caught_up=caught_up)
        progress: Position = {
            "rows": self._position.get("rows", 0) + (0 if due is None else due.num_rows),
            "rejects": max(self._rejects_seen, self._position.get("rejects", 0)),
        }
        messages = Messages([]) if due is None else from_batch(visible(due))
        messages.unreadable = rejects
        return Delivery([messages], progress, caught_up, more=due is not None)

    def close(self) -> None:
        self._file.close()

    def _take_due(self, batch: Batch) -> Batch | None:
        event_times = times(batch)[:MESSAGES_PER_POLL]
        if self._origin is None:
            self._origin = (time.monotonic(), int(event_times[0]))
        elapsed = max(time.monotonic() - self._origin[0], 1e-9) * self._speed * SECOND
        due = int(np.searchsorted(event_times - self._origin[1], elapsed, side="right"))
        if not due:
            return None
        self._batch = batch.slice(due) if due < batch.num_rows else next(self._batches, None)
        return batch.slice(0, due)

    def _unplayed(self, played: int) -> Iterator[Batch]:
        self._rehearse()
        for batch in self._file.batches(self._source, self._on_reject):
            if batch.num_rows > played:
                yield batch.slice(played)
            played = max(0, played - batch.num_rows)

    def _rehearse(self) -> None:
        """Finds out whether the file needs sorting, since what is played cannot be taken back."""
        while True:
            with suppress(Reread):
                deque(self._file.batches(self._source, lambda _: None), maxlen=0)
                return

    def _on_reject(self, reject: Reject) -> None:
        self._rejects_seen += 1
        if self._rejects_seen > self._position.get("rejects", 0):
            self._rejects.append(reject)
