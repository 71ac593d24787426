"""A stream whose events a program pushes. Only they move its time: no server's clock takes part."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridcep.fleet.fleet import Fleet, Tick
from gridcep.fleet.identity import Events
from gridcep.formats.frames import conform
from gridcep.model.events import CLOCK_FAULTS, SOURCE_POSITIONS, Batch, Reject, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.node.lateness import Late
from gridcep.plan.basic import Source
from gridcep.plan.devices import DeviceKey
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.memory_input import in_order


class PushedStream:
    def __init__(self, source: Source, keys: Sequence[DeviceKey], runtime: Runtime) -> None:
        self.counts: Counter[str] = Counter()
        self.fleet = Fleet()
        self.fleet.follow(source, keys)
        self._source, self._runtime = source, runtime
        # The last push, and which of its events have been counted as late.
        self._last: Batch | None = None
        self._late: set[int] = set()

    def push(self, rows: Any, timezone: str) -> list[Reject]:
        """The events of one push are a set, so their order in it does not matter."""
        source, fleet, rejects = self._source, self.fleet, list[Reject]()
        batch = conform(
            rows,
            source,
            timezone,
            rejects.append,
            self.counts.total(),
            received=wall_clock(),
            second_pass=lambda batch, again: fleet.second_pass(Events(batch), again, None),
        )
        self.counts.update(accepted=batch.num_rows, rejected=len(rejects))
        if batch.num_rows:
            self._last, self._late = in_order(batch), set()
            fleet.receive(Events(self._last), None, self._runtime.watermark(source.name))
            self._runtime.push(source.name, self._last)
            self._tell(max(BEGINNING, fleet.level - source.lateness))
        return rejects

    def promise(self, time: int) -> None:
        self.fleet.promise = max(self.fleet.promise, time)
        self._tell(time)

    def find(self, late: Late) -> dict[int, Batch | None]:
        """By their rows in `late`, those of the last push: as they were pushed, or None if counted before."""
        if self._last is None:
            return {}
        positions, own = seqs(late.events) % SOURCE_POSITIONS, seqs(self._last)
        order = np.argsort(own)
        rows = order[np.minimum(own.searchsorted(positions, sorter=order), len(own) - 1)]
        is_own = (own[rows] == positions) & (times(self._last)[rows] == times(late.events))
        found: dict[int, Batch | None] = {}
        for at, row in zip(np.flatnonzero(is_own).tolist(), rows[is_own].tolist(), strict=True):
            found[at] = None if row in self._late else self._last.slice(row, 1)
            if row not in self._late:
                self._late.add(row)
                self.counts.update(accepted=-1, late=1)
        return found

    def restore(self, counts: dict[str, int], fleet: State | None) -> None:
        self.counts = Counter(counts)
        if fleet is not None:
            self.fleet.restore(fleet)
        elif (watermark := self._runtime.watermark(self._source.name)) > BEGINNING:
            self.fleet.resume_at({"": watermark + self._source.lateness})

    def _tell(self, watermark: int) -> None:
        self._runtime.tell(self._source.name, self.fleet.step(None, Tick()))
        self._runtime.advance(self._source.name, watermark)
        self._runtime.report(CLOCK_FAULTS, self.fleet.take_faults())
