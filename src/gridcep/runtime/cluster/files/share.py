"""A worker's share in a run over files: it reads its portions, and keeps pace with the other readers.

- After each read it sends the events to the gates of their source units, and to every worker that has a gate
  its watermark: the position of its next event.
- A gate lets in what lies before the watermarks of all readers. Tables go first, and streams move in step.
- A reader stays within a few reads of the slowest gate of its stream, whose cut is its credit.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.model.events import SEQ, TIME, Batch
from gridcep.model.state import batch_from_bytes, batch_to_bytes
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import admit
from gridcep.placement.deployment import Routing
from gridcep.runtime.cluster.files.gate import Cut, Gate
from gridcep.runtime.cluster.files.readers import END, START, Brief, Position, Progress, Reader
from gridcep.runtime.cluster.share import Assignment, Report, Share

# The key under which a worker's snapshot has its `Reading`.
READING = "$reading "
# A read is followed by a call to each peer, so it grows by its usual size for every so many of them.
_PEERS_PER_READ = 8
# How many reads of the usual size a reader may be ahead. Only this lets files that follow in time overlap.
_MOST_AHEAD = 10
# With this many, credit comes along with the peers' watermarks, and needs no call of its own.
_LEAST_READS_AHEAD = 3
_MOST_REMEMBERED_KEYS = 200_000


@dataclass(frozen=True)
class Feeding:
    """How one stream is read in this epoch."""

    # The worker of each portion that is still to be read, by its number.
    readers: Mapping[int, str]
    # For the portions that this worker reads: how, and the producer of their events if those have no key.
    briefs: dict[int, tuple[Brief, str | None]]
    # By place in the routing, for this worker's source units.
    cuts: dict[int, Cut]
    # The time of the last event in the other portions.
    latest: int
    # Whether the gates number the events.
    numbered: bool


class Reading(msgspec.Struct):
    """How far a worker has come, by stream: its portions, its gates, and the events of this epoch."""

    portions: dict[str, dict[int, Progress]]
    cuts: dict[str, dict[int, Cut]]
    entered: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class FileReport(Report):
    reading: Reading


class _Mark(msgspec.Struct, array_like=True):
    watermark: Position = START
    # The time of its next event, or else of its last.
    time: int = BEGINNING
    # The reader goes on once all gates have come this far.
    awaits: Position = START


class _Note(msgspec.Struct, array_like=True):
    """From one worker to another. No checkpoint holds it."""

    origin: str
    # Each for the gate at that place in its stream's routing. With None, the positions of a whole read.
    events: list[tuple[str, int | None, bytes]] = []
    marks: list[tuple[str, int, _Mark]] = []
    cuts: dict[str, Position] = {}


class KeyOwners:
    """`Routing.owners`, which runs Python for each key, with a memory."""

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._known: pa.Array | None = None
        self._owners = np.zeros(0, np.min_scalar_type(len(routing.units)))

    def owners(self, batch: Batch) -> NDArray[Any]:
        keys = batch.column(self._routing.key)
        if self._known is None or len(self._known) > _MOST_REMEMBERED_KEYS:
            self._known, self._owners = keys[:0], self._owners[:0]
        if (found := pc.index_in(keys, self._known)).null_count:
            new = keys.filter(found.is_null()).unique()
            owners = self._routing.owners(pa.record_batch({self._routing.key: new}))
            self._known = pa.concat_arrays([self._known, new])
            self._owners = np.append(self._owners, owners.astype(self._owners.dtype))
            found = pc.index_in(keys, self._known)
        return np.take(self._owners, np.asarray(found))


def by_owner(batch: Batch, owners: NDArray[Any]) -> dict[int, Batch]:
    """Each part keeps its order."""
    if owners.min() == owners.max():
        return {int(owners[0]): batch}
    grouped, counts = batch.take(np.argsort(owners, kind="stable")), np.bincount(owners)
    starts = np.cumsum(counts) - counts
    return {place: grouped.slice(starts[place], n) for place, n in enumerate(counts.tolist()) if n}


class _Stream:
    """What one worker knows of a stream or table."""

    def __init__(self, routing: Routing, feeding: Feeding, hosts: Sequence[str], *, is_table: bool) -> None:
        self.name, self.routing, self.feeding, self.is_table = routing.stream, routing, feeding, is_table
        # The worker of each source unit, and how far the gates of each such worker have come.
        self.hosts, self.credit = hosts, dict.fromkeys(hosts, START)
        self.marks = dict.fromkeys(feeding.readers, _Mark())
        self.gates: dict[int, Gate] = {}
        # By worker, the cut that it was last told.
        self.told: dict[str, Position] = {}
        self._keys = KeyOwners(routing)

    @property
    def watermark(self) -> Position:
        return min((mark.watermark for mark in self.marks.values()), default=END)

    @property
    def latest(self) -> int:
        return max([self.feeding.latest, *(mark.time for mark in self.marks.values())])

    @property
    def cut(self) -> Position:
        return min((gate.cut.position for gate in self.gates.values()), default=END)

    def split(self, batch: Batch, home: str | None) -> dict[int, Batch]:
        """By the place of the source unit in the routing."""
        routing = self.routing
        if len(routing.units) == 1 or (routing.key is None and home in routing.producers):
            return {routing.producers.index(home) if home in routing.producers else 0: batch}
        return by_owner(batch, routing.owners(batch) if routing.key is None else self._keys.owners(batch))

    def receive(self, place: int | None, batch: Batch) -> None:
        for gate in self.gates.values() if place is None else [self.gates[place]]:
            gate.receive(batch, only_positions=place is None)


class FileShare(Share):
    def __init__(
        self, worker: str, assignment: Assignment, readers: Mapping[tuple[str, int], Reader]
    ) -> None:
        self._readers = readers
        self._streams: dict[str, _Stream] = {}
        # For each portion that is read here, its last watermarks.
        self._trails: dict[tuple[_Stream, int], deque[Position]] = {}
        self._inbox: list[_Note] = []
        self._outbox: dict[str, _Note] = {}
        super().__init__(worker, assignment)

    def begin(self, feedings: Mapping[str, Feeding], until: int | None) -> None:
        """Time stops at the last event, or at `until` if that is later."""
        self._until = BEGINNING if until is None else until
        routings = self._assignment.deployment.routings
        hosts = {routing.stream: [self._placed[unit].node for unit in routing.units] for routing in routings}
        self._peers = {host for own in hosts.values() for host in own} - {self._worker}
        self._read_size = 1 + len(self._peers) // _PEERS_PER_READ
        ahead = max(_LEAST_READS_AHEAD, _MOST_AHEAD // self._read_size)
        for routing in routings:
            name, feeding = routing.stream, feedings[routing.stream]
            is_table = self._assignment.plan.source(name).is_table
            stream = self._streams[name] = _Stream(routing, feeding, hosts[name], is_table=is_table)
            for place, cut in feeding.cuts.items():
                inlet = self._entrances.streams[name][routing.units[place]]
                stream.gates[place] = Gate(inlet, cut, numbers=feeding.numbered)
            for number, (brief, _) in feeding.briefs.items():
                self._readers[name.casefold(), number].begin(brief)
                self._trails[stream, number] = deque([START] * ahead, ahead)

    def take_note(self, note: bytes) -> None:
        self._inbox.append(msgspec.msgpack.decode(note, type=_Note))

    def work(self) -> bool:
        """The units work off what they have before more goes in, and a reader has the time that is left."""
        if self._continuing:
            return False
        if not super().work() and self._streams and (self._let_in() or self._read()):
            super().work()
            self._continuing = True
        return self._continuing

    def orders(self) -> Mapping[str, Callable[..., object]]:
        """Credit goes along with every note. It gets one of its own only if this worker is idle."""
        cuts = {stream: stream.cut for stream in self._streams.values() if stream.gates}
        for stream, cut in () if self._continuing else cuts.items():
            for number, worker in stream.feeding.readers.items():
                is_due = stream.told.get(worker, START) < stream.marks[number].awaits <= cut
                if is_due and worker != self._worker:
                    self._note_to(worker)
        notes, self._outbox = self._outbox, {}
        for worker, note in notes.items():
            for stream, cut in cuts.items():
                note.cuts[stream.name] = stream.told[worker] = cut
        return {to: partial(FileShare.take_note, note=msgspec.msgpack.encode(n)) for to, n in notes.items()}

    @property
    def is_finished(self) -> bool:
        return all(unit.finished for unit in self._units.values())

    def report(self) -> FileReport:
        return FileReport(**vars(super().report()), reading=self._reading())

    def snapshot(self) -> dict[str, bytes]:
        return super().snapshot() | {READING + self._worker: msgspec.msgpack.encode(self._reading())}

    def _reading(self) -> Reading:
        reading = Reading({}, {}, {})
        for stream, number in self._trails:
            reader = self._readers[stream.name.casefold(), number]
            reading.portions.setdefault(stream.name, {})[number] = reader.progress
        for name, stream in self._streams.items():
            reading.cuts[name] = {place: gate.cut for place, gate in stream.gates.items()}
            reading.entered[name] = sum(gate.entered for gate in stream.gates.values())
        return reading

    def _take_notes(self) -> None:
        for note in self._inbox:
            for name, place, data in note.events:
                self._streams[name].receive(place, batch_from_bytes(data))
            for name, number, mark in note.marks:
                self._streams[name].marks[number] = mark
            for name, cut in note.cuts.items():
                self._streams[name].credit[note.origin] = cut
        self._inbox.clear()

    def _let_in(self) -> bool:
        """True if the units have been given something."""
        self._take_notes()
        marks = {stream: stream.watermark for stream in self._streams.values()}
        latest = max((stream.latest for stream in marks if not stream.is_table), default=BEGINNING)
        has_tables = all(mark == END for stream, mark in marks.items() if stream.is_table)
        # One stream's events would only wait in a unit for those of a stream that is behind.
        pace = (min(marks.values())[0] + 1, 0) if has_tables else START
        moved = False
        for stream, mark in marks.items():
            # A stream that has ended keeps pace with the others.
            watermark = mark[0] if mark != END or stream.is_table else latest
            for gate in stream.gates.values():
                moved |= gate.let_in(mark if stream.is_table else min(mark, pace), watermark)
                if mark == END and (stream.is_table or min(marks.values()) == END):
                    moved |= gate.end(FOREVER if stream.is_table else max(latest, self._until))
        return moved

    def _read(self) -> bool:
        """The portion that is furthest behind, among those with credit. False if there is none."""
        for stream in self._streams.values():
            if stream.gates:
                stream.credit[self._worker] = stream.cut
        able = [
            (not stream.is_table, trail[-1], stream.name, number)
            for (stream, number), trail in self._trails.items()
            # A table may have to wait for room until the streams move, and they wait until it is read.
            if trail[-1] != END and (stream.is_table or trail[0] <= min(stream.credit.values()))
        ]
        if not able:
            return False
        *_, name, number = min(able)
        stream, reader = self._streams[name], self._readers[name.casefold(), number]
        batch, following, rejects = reader.read(self._read_size)
        self.notes += rejects
        if batch is not None:
            self._send(stream, admit(self._assignment.plan.source(name), batch), number)
        trail = self._trails[stream, number]
        trail.append(following)
        mark = _Mark(following, reader.progress.time, START if following == END else trail[0])
        stream.marks[number] = mark
        for worker in self._peers:
            self._note_to(worker).marks.append((name, number, mark))
        return True

    def _send(self, stream: _Stream, batch: Batch, number: int) -> None:
        for place, part in stream.split(batch, stream.feeding.briefs[number][1]).items():
            if place in stream.gates:
                stream.receive(place, part)
            else:
                self._note_to(stream.hosts[place]).events.append((stream.name, place, batch_to_bytes(part)))
        if stream.feeding.numbered and len(stream.hosts) > 1:
            positions = batch.select([TIME, SEQ])
            stream.receive(None, positions)
            data = batch_to_bytes(positions)
            for worker in set(stream.hosts) - {self._worker}:
                self._note_to(worker).events.append((stream.name, None, data))

    def _note_to(self, worker: str) -> _Note:
        if worker not in self._outbox:
            self._outbox[worker] = _Note(self._worker)
        return self._outbox[worker]

    def _connect_entries(self) -> None:
        for routing in self._assignment.deployment.routings:
            for unit in routing.units:
                if (inlet := self._node.inlets.get(unit)) is not None:
                    self._entrances.streams.setdefault(routing.stream, {})[unit] = inlet
