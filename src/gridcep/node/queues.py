"""The queue of a unit: by priority, then in order of detection, and without starvation."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import DEFAULT_PRIORITY, PRIORITY, Batch, concat, seqs, times
from gridcep.model.state import Frozen
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import ANNOUNCED, Clocks
from gridcep.node.limits import Limits
from gridcep.node.messages import End, Mark, Watermark, from_state, to_state


@dataclass(slots=True)
class Parcel:
    """Events of one priority that arrived together."""

    batch: Batch
    priority: int
    arrival: int
    # The queue's count of overtakings at which this parcel's time to live runs out.
    expires: int
    # The same for its count of the events that overtook.
    yields_until: int
    # The driver's time when it was queued.
    since: int


class EventQueue:
    """Invariants:

    - Within a priority, events leave as they came; a channel brings them in order of detection.
    - Results of one TIME and SEQ keep their order, since nothing could restore it.
    - A mark leaves only after every event that came before it.
    - At most `starvation_bound` notifications overtake an event. After that, no later one goes first.
    - At most twice `lead` events overtake one: `lead` of its own batch, and as many that came later.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._levels: dict[int, deque[Parcel]] = {}
        self._marks: deque[tuple[int, Mark]] = deque()
        self._arrivals = 0
        self._overtakings = 0
        self._overtakers = 0
        # A heap of the parcels up to arrival `_indexed`, each by a time that none of its events precedes.
        self._by_time: list[tuple[int, int, Parcel]] = []
        self._indexed = 0
        # TIME, SEQ and the level of the last event that had a priority of its own.
        self._last = (BEGINNING, BEGINNING, 0)
        self._has_announced = self._was_live = False
        # The first clocks of a fleet that sends in real time, while they wait.
        self._turning: Clocks | None = None
        # The arrival of the last event that has left in its turn, until clocks from after it have too.
        self.undated: int | None = None
        self.rows = 0

    def __bool__(self) -> bool:
        return bool(self.rows or self._marks)

    def put(self, batch: Batch, now: int) -> None:
        expires = self._overtakings + self._limits.starvation_bound
        yields_until = self._overtakers + (self._limits.lead or FOREVER)
        for priority, part in self._by_priority(batch):
            self._arrivals += 1
            self._levels.setdefault(priority, deque()).append(
                Parcel(part, priority, self._arrivals, expires, yields_until, now)
            )
        self.rows += batch.num_rows

    def put_mark(self, mark: Mark) -> None:
        """A mark replaces one that it outdates, if no event or End came since: a restored sender repeats."""
        marks = self._marks
        if isinstance(mark, Clocks) and mark.live and not self._was_live:
            self._turning, self._was_live = mark, True
        for back in range(1, min(len(marks), 2) + 1):
            arrival, earlier = marks[-back]
            if arrival != self._arrivals or isinstance(earlier, End):
                break
            if type(earlier) is type(mark) and not (isinstance(earlier, Clocks) and earlier.devices):
                del marks[-back]
                break
        marks.append((self._arrivals, mark))

    def head(self) -> Parcel | None:
        """The parcel to leave next."""
        if not self.rows:
            return None
        oldest = self._oldest()
        expired = oldest.expires <= self._overtakings or oldest.yields_until <= self._overtakers
        return oldest if expired else self._levels[min(self._levels)][0]

    def take(self, most: int) -> Parcel:
        """One notification: up to `most` events of the head's priority."""
        head = self.head()
        assert head is not None
        level = self._levels[head.priority]
        oldest = self._oldest()
        if overtakes := head is not oldest:
            most = min(most, oldest.yields_until - self._overtakers)
        # What goes along with the head may not itself overtake anything.
        others = (other[0].arrival for other in self._levels.values() if other is not level)
        before = FOREVER if overtakes else min(others, default=FOREVER)
        parts = []
        while level and most > 0 and level[0].arrival < before:
            parcel = level[0]
            # An urgent event must not wait for the clocks behind those that it overtakes.
            self.undated = self.undated if overtakes else parcel.arrival
            if parcel.batch.num_rows <= most:
                parts.append(level.popleft().batch)
            else:
                parts.append(parcel.batch.slice(0, most))
                parcel.batch = parcel.batch.slice(most)
            most -= parts[-1].num_rows
        if not level:
            del self._levels[head.priority]
        batch = concat(parts)
        self.rows -= batch.num_rows
        if not self.rows:
            self._by_time.clear()
        if overtakes:
            self._overtakings += 1
            self._overtakers += batch.num_rows
        return Parcel(batch, head.priority, head.arrival, head.expires, head.yields_until, head.since)

    def take_marks(self) -> Iterator[Mark]:
        """The marks that no waiting event precedes."""
        first = self._oldest().arrival if self.rows else FOREVER
        while self._marks and self._marks[0][0] < first:
            arrival, mark = self._marks.popleft()
            if isinstance(mark, Clocks) and not mark.only_announce:
                self.undated = None if arrival >= (self.undated or 0) else self.undated
                self._turning = None if mark.live else self._turning
            yield mark

    def early_marks(self) -> list[Mark]:
        """What can go ahead of the waiting events: a watermark, because none of them is earlier."""
        promise = next((mark for _, mark in reversed(self._marks) if isinstance(mark, Watermark)), None)
        # A live look-up would take a table that is still being loaded for one whose rows are yet to come.
        if promise is None or (promise.time == FOREVER and self._limits.timekeeping is not None):
            return []
        floor = Watermark(min(promise.time, self._earliest()))
        is_first = not self._has_announced and any(isinstance(mark, Clocks) for _, mark in self._marks)
        if not (is_first or self._turning):
            return [floor]
        # The fleet's time may jump there, away from a wrong clock that was the first to be heard.
        news = tuple(times.unproven() for times in self._turning.devices) if self._turning else ()
        self._has_announced, self._turning = True, None
        return [ANNOUNCED._replace(devices=news), floor]

    def most_urgent(self) -> int:
        return min(self._levels)

    def least_urgent(self) -> int:
        return max(self._levels, default=0)

    def sheddable(self) -> Batch:
        """The least urgent events."""
        return concat([parcel.batch for parcel in self._levels[self.least_urgent()]])

    def shed(self, count: int) -> Batch:
        """Drops up to `count` of those, the newest first."""
        events = self.sheddable()
        lost = np.arange(events.num_rows) >= events.num_rows - count
        self.drop(lost)
        return events.filter(pa.array(lost))

    def drop(self, lost: NDArray[np.bool_]) -> None:
        """Takes a flag for each event that is `sheddable`."""
        priority = self.least_urgent()
        level = list(self._levels[priority])
        ends = np.cumsum([parcel.batch.num_rows for parcel in level])
        for index in np.unique(ends.searchsorted(np.flatnonzero(lost), side="right")):
            parcel = level[index]
            parcel.batch = parcel.batch.filter(
                pa.array(~lost[ends[index] - parcel.batch.num_rows : ends[index]])
            )
        self._levels[priority] = deque(parcel for parcel in level if parcel.batch.num_rows)
        if not self._levels[priority]:
            del self._levels[priority]
        self.rows -= int(lost.sum())

    def snapshot(self) -> list[Any]:
        parcels = [(parcel.arrival, 0, parcel.batch) for level in self._levels.values() for parcel in level]
        marks = [(arrival, 1, mark) for arrival, mark in self._marks]
        return Frozen(to_state(entry[2]) for entry in sorted([*parcels, *marks], key=lambda entry: entry[:2]))

    def restore(self, state: list[Any], now: int) -> None:
        for message in map(from_state, state):
            if isinstance(message, pa.RecordBatch):
                self.put(message, now)
            elif isinstance(message, Mark):
                self.put_mark(message)

    def _oldest(self) -> Parcel:
        return min((level[0] for level in self._levels.values()), key=lambda parcel: parcel.arrival)

    def _earliest(self) -> int:
        """The time of the earliest waiting event. A long queue is asked often, so it is not searched."""
        heap = self._by_time
        for level in self._levels.values():
            for parcel in takewhile(lambda parcel: parcel.arrival > self._indexed, reversed(level)):
                heapq.heappush(heap, (BEGINNING, parcel.arrival, parcel))
        self._indexed = self._arrivals
        while heap:
            noted, arrival, parcel = heap[0]
            peers = self._levels.get(parcel.priority)
            if not (peers and peers[0].arrival <= arrival and parcel.batch.num_rows):
                heapq.heappop(heap)
            elif (earliest := int(times(parcel.batch).min())) > noted:
                heapq.heapreplace(heap, (earliest, arrival, parcel))
            else:
                return earliest
        return FOREVER

    def _by_priority(self, batch: Batch) -> list[tuple[int, Batch]]:
        own, lead = self._limits.priority, self._limits.lead
        if self._limits.keeps_arrival_order or batch.schema.get_field_index(PRIORITY) < 0:
            return [(own, batch)]
        column = batch.column(PRIORITY)
        priorities = np.asarray(column.fill_null(own) if column.null_count else column)
        if own < DEFAULT_PRIORITY:
            priorities = np.minimum(priorities, own)
        return _by_level(batch, self._keeping_ties(batch, priorities), lead)

    def _keeping_ties(self, batch: Batch, priorities: NDArray[np.int64]) -> NDArray[np.int64]:
        """Ties go at the most urgent level among them, but never ahead of those that came before."""
        if not batch.num_rows:
            return priorities
        time, seq = times(batch), seqs(batch)
        continues = self.rows and (time[0], seq[0]) == self._last[:2]
        if (tied := seq[1:] == seq[:-1]).any() or continues:
            starts = np.flatnonzero(np.append(True, ~tied | (time[1:] != time[:-1])))
            levels = np.minimum.reduceat(priorities, starts)
            if continues:
                levels[0] = max(levels[0], self._last[2])
            priorities = np.repeat(levels, np.diff(starts, append=batch.num_rows))
        self._last = time[-1], seq[-1], priorities[-1]
        return priorities


def _by_level(batch: Batch, priorities: NDArray[np.int64], lead: int | None) -> list[tuple[int, Batch]]:
    levels = np.unique(priorities).tolist()
    if len(levels) == 1:
        return [(levels[0], batch)]
    if lead is not None and batch.num_rows > lead:
        pieces = (
            (batch.slice(at, lead), priorities[at : at + lead]) for at in range(0, batch.num_rows, lead)
        )
        return [part for piece, own in pieces for part in _by_level(piece, own, lead)]
    return [(level, batch.filter(pa.array(priorities == level))) for level in levels]
