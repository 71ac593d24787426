"""A worker's share in a run over files: it reads its portions, and keeps pace with the other readers.

- After each read it sends the events to the gates of their source units. Then every worker that has a gate
  learns its watermark: the position of its next event.
- A gate lets in what lies before the watermarks of all readers. Tables go first, and streams move in step.
- A reader stays within a few reads of the slowest gate that it feeds, whose cut is its credit.

A watermark must not overtake events, so a reader that has sent any to another worker tells each worker
itself. The watermarks of the others are relayed, which among n workers takes log n calls instead of n.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from gridcep.model.events import SEQ, TIME, Batch, concat
from gridcep.model.state import batch_from_bytes, batch_to_bytes
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import admit
from gridcep.placement.deployment import Routing
from gridcep.runtime.cluster.files.gate import Cut, Gate
from gridcep.runtime.cluster.files.readers import END, START, Brief, Position, Progress, Reader
from gridcep.runtime.cluster.share import Assignment, Report, Share

# The key under which a worker's snapshot has its `Reading`.
READING = "$reading "
# A read grows by its usual size for every so many workers to tell, directly or in each step of the relay.
_PEERS_PER_READ, _RELAYS_PER_READ = 8, 2
# How many reads of the usual size a reader may be ahead. Only this lets files that follow in time overlap.
_MOST_AHEAD = 10
# With this many, credit comes along with the peers' watermarks, and needs no call of its own.
_LEAST_READS_AHEAD = 4
# The driver gets a reply at most this often, from all workers together. Each takes it about a millisecond.
_REPLY_SECONDS = 0.006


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
    # Of each unit here that gives some of a query's results.
    watermarks: list[tuple[str, int]]


@dataclass(frozen=True, kw_only=True)
class FileReport(Report):
    reading: Reading


class _Mark(msgspec.Struct, array_like=True):
    watermark: Position = START
    # The time of its next event, or else of its last.
    time: int = BEGINNING
    # The reader goes on once all gates have come this far.
    awaits: Position = START
    is_direct: bool = False


class _Note(msgspec.Struct, array_like=True):
    """From one worker to another. No checkpoint holds it."""

    origin: str
    # Each for the gate at that place in its stream's routing. With None, the positions of a whole read.
    events: list[tuple[str, int | None, bytes]] = []
    marks: list[tuple[str, int, _Mark]] = []
    cuts: dict[str, Position] = {}


class _Stream:
    """What one worker knows of a stream or table."""

    def __init__(self, routing: Routing, feeding: Feeding, hosts: Sequence[str], *, is_table: bool) -> None:
        self.name, self.routing, self.feeding, self.is_table = routing.stream, routing, feeding, is_table
        # The worker of each source unit, and for each other such worker, how far its gates have come.
        self.hosts = hosts
        self.credit = {host: START for place, host in enumerate(hosts) if place not in feeding.cuts}
        self.marks = dict.fromkeys(feeding.readers, _Mark())
        self._places = {unit: place for place, unit in enumerate(routing.units)}
        self.gates: dict[int, Gate] = {}
        # By worker, the cut that it was last told.
        self.told: dict[str, Position] = {}

    @property
    def watermark(self) -> Position:
        return min((mark.watermark for mark in self.marks.values()), default=END)

    @property
    def latest(self) -> int:
        return max([self.feeding.latest, *(mark.time for mark in self.marks.values())])

    @property
    def cut(self) -> Position:
        return min((gate.cut.position for gate in self.gates.values()), default=END)

    def has_credit(self, portion: int) -> bool:
        """A table needs none: it may wait for room until the streams move, which wait until it is read."""
        mark = self.marks[portion]
        return self.is_table or mark.awaits <= min(
            [self.cut, *(self.credit.values() if mark.is_direct else ())]
        )

    def split(self, batches: Sequence[Batch], home: str | None) -> dict[int, list[Batch]]:
        """By the place of the source unit in the routing."""
        routing, parts = self.routing, defaultdict[int, list[Batch]](list)
        if routing.key is None and home in routing.producers:
            return {routing.producers.index(home): list(batches)}
        for unit, part in (pair for batch in batches for pair in routing.split(batch)):
            parts[self._places[unit]].append(part)
        return parts

    def receive(self, place: int | None, batch: Batch) -> None:
        for gate in self.gates.values() if place is None else [self.gates[place]]:
            gate.receive(batch, only_positions=place is None)


@dataclass
class _Relay:
    """This worker passes on the watermarks of these portions, whenever the lowest of them has risen."""

    worker: str
    stream: _Stream
    portions: list[int]
    lowest: Position = START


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
        self._relays: list[_Relay] = []
        super().__init__(worker, assignment)

    def begin(self, feedings: Mapping[str, Feeding], until: int | None) -> None:
        """Time stops at the last event, or at `until` if that is later."""
        self._until = BEGINNING if until is None else until
        routings = self._assignment.deployment.routings
        hosts = {routing.stream: [self._placed[unit].node for unit in routing.units] for routing in routings}
        ring = self._ring = sorted({host for own in hosts.values() for host in own})
        self.result_gap_seconds = max(self.result_gap_seconds, len(ring) * _REPLY_SECONDS)
        for routing in routings:
            name, feeding = routing.stream, feedings[routing.stream]
            is_table = self._assignment.plan.source(name).is_table
            stream = self._streams[name] = _Stream(routing, feeding, hosts[name], is_table=is_table)
            for place, cut in feeding.cuts.items():
                inlet = self._entrances.streams[name][routing.units[place]]
                stream.gates[place] = Gate(inlet, cut, numbers=feeding.numbered)
            for number, (brief, _) in feeding.briefs.items():
                self._readers[name.casefold(), number].begin(brief)
                self._trails[stream, number] = deque([START], _MOST_AHEAD)
            if self._worker in ring:
                self._relays += _relays(stream, ring, ring.index(self._worker))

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
        for relay in self._relays:
            marks = [(relay.stream.name, number, relay.stream.marks[number]) for number in relay.portions]
            if (lowest := min(mark.watermark for *_, mark in marks)) > relay.lowest:
                relay.lowest = lowest
                if relayed := [each for each in marks if not each[2].is_direct]:
                    self._note_to(relay.worker).marks += relayed
        cuts = {stream: stream.cut for stream in self._streams.values() if stream.gates}
        for stream, cut in () if self._continuing else cuts.items():
            for number, worker in stream.feeding.readers.items():
                mark, told = stream.marks[number], stream.told.get(worker, START)
                if mark.is_direct and told < mark.awaits <= cut and worker != self._worker:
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
        outputs = self._assignment.deployment.outputs
        own = ((query, u) for query in self._assignment.wanted for u in outputs[query] if u in self._units)
        reading = Reading({}, {}, {}, [(query, self._units[u].feeder.watermark()) for query, u in own])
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
                if mark.watermark > self._streams[name].marks[number].watermark:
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
        able = [
            (not stream.is_table, trail[-1], stream.name, number)
            for (stream, number), trail in self._trails.items()
            if trail[-1] != END and stream.has_credit(number)
        ]
        if not able:
            return False
        *_, name, number = min(able)
        stream, reader = self._streams[name], self._readers[name.casefold(), number]
        is_direct = stream.marks[number].is_direct or self._worker not in self._ring
        batches, following, rejects = reader.read(size := self._read_size(is_direct=is_direct))
        self.notes += rejects
        if batches:
            source = self._assignment.plan.source(name)
            is_direct |= self._send(stream, [admit(source, batch) for batch in batches], number)
        trail = self._trails[stream, number]
        trail.append(following)
        awaits = trail[-min(len(trail), max(_LEAST_READS_AHEAD, _MOST_AHEAD // size))]
        mark = _Mark(following, reader.progress.time, START if following == END else awaits, is_direct)
        stream.marks[number] = mark
        for worker in self._ring if is_direct else ():
            if worker != self._worker:
                self._note_to(worker).marks.append((name, number, mark))
        return True

    def _read_size(self, *, is_direct: bool) -> int:
        peers = len(self._ring) - 1
        return 1 + (peers // _PEERS_PER_READ if is_direct else peers.bit_length() // _RELAYS_PER_READ)

    def _send(self, stream: _Stream, batches: Sequence[Batch], number: int) -> bool:
        """True if any of it goes to another worker."""
        sent: list[tuple[str, int | None, bytes]] = []
        for place, parts in stream.split(batches, stream.feeding.briefs[number][1]).items():
            if place not in stream.gates:
                sent.append((stream.hosts[place], place, batch_to_bytes(concat(parts))))
                continue
            for part in parts:
                stream.receive(place, part)
        if stream.feeding.numbered and len(stream.hosts) > 1:
            stream.receive(None, positions := concat([batch.select([TIME, SEQ]) for batch in batches]))
            data = batch_to_bytes(positions)
            sent += [(worker, None, data) for worker in stream.credit]
        for worker, gate, data in sent:
            self._note_to(worker).events.append((stream.name, gate, data))
        return bool(sent)

    def _note_to(self, worker: str) -> _Note:
        if worker not in self._outbox:
            self._outbox[worker] = _Note(self._worker)
        return self._outbox[worker]

    def _connect_entries(self) -> None:
        for routing in self._assignment.deployment.routings:
            for unit in routing.units:
                if (inlet := self._node.inlets.get(unit)) is not None:
                    self._entrances.streams.setdefault(routing.stream, {})[unit] = inlet


def _relays(stream: _Stream, ring: Sequence[str], place: int) -> Iterator[_Relay]:
    """The worker that is 1, 2, 4 or more places on hears of as many workers, up to this one."""
    for step in (1 << level for level in range((len(ring) - 1).bit_length())):
        block = {ring[place - back] for back in range(step)}
        if portions := [number for number, worker in stream.feeding.readers.items() if worker in block]:
            yield _Relay(ring[(place + step) % len(ring)], stream, portions)
