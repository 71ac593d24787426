"""A share in a run over files: its readers' events go to the source units that they belong to, on any worker.

They wait on the unit's own worker, and enter a turn at a time, in the order of their SEQ. The driver deals no
new turn while any of them waits for room.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.model.events import SEQ, Batch, Reject, concat, seqs, times
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import admit
from gridcep.node.messages import Mark, Message
from gridcep.node.outlet import Outlet
from gridcep.placement.deployment import Routing
from gridcep.runtime.channels import Receiver, Sender
from gridcep.runtime.cluster.files.readers import Brief, Reader
from gridcep.runtime.cluster.share import Assignment, Share

_MOST_REMEMBERED_KEYS = 200_000


@dataclass(frozen=True)
class Offer:
    """What one read has brought."""

    stream: str
    portion: int
    # Offers may reach the driver in any order.
    number: int
    rows: int
    # Of each event. Empty if the stream has one portion, which needs no merging.
    times: NDArray[np.int64]
    pieces: NDArray[np.unsignedinteger[Any]]
    last: int
    following: tuple[int, int] | None
    # The source units that its events belong to, as indexes into the routing's.
    units: frozenset[int]
    rejects: list[Reject]
    fraction: float
    accepted_from: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Take:
    """The next events of a portion. Each has `first` plus its rank as SEQ."""

    rows: int
    first: int
    ranks: NDArray[np.uint32] | None
    # Each of these gets one batch, even if it is empty.
    units: Sequence[int]


@dataclass(frozen=True)
class Turn:
    """One worker's part in a turn."""

    stream: str
    takes: dict[int, Take]
    # By source unit, the worker of each batch that it gets.
    senders: dict[str, list[str]]
    marks: Sequence[Mark]


@dataclass(frozen=True)
class Feeding:
    """How one stream is read in this epoch."""

    # The worker of each portion.
    readers: Sequence[str]
    # For the portions that this worker reads.
    briefs: Mapping[int, Brief]
    # For each portion, the producer that its events belong to if they have no key; or None.
    homes: Sequence[str | None]


class _Keys:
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


@dataclass
class _Portion:
    reader: Reader
    routing: Routing
    # The source unit of all its events, or else what finds it for each. With neither, they take turns.
    home: int | None
    keys: _Keys | None
    is_alone: bool
    reads: int = 0
    held: deque[tuple[Batch, NDArray[Any] | None]] = field(default_factory=deque)

    def take(self, take: Take) -> dict[int, Batch]:
        parts, left = [], take.rows
        while left:
            batch, owners = self.held.popleft()
            if left < batch.num_rows:
                self.held.appendleft((batch.slice(left), None if owners is None else owners[left:]))
            parts.append((batch.slice(0, left), None if owners is None else owners[:left]))
            left -= parts[-1][0].num_rows
        batch = concat([part for part, _ in parts])
        ranks = np.arange(take.rows) if take.ranks is None else take.ranks.astype(np.int64)
        batch = batch.set_column(batch.schema.get_field_index(SEQ), SEQ, pa.array(take.first + ranks))
        if len(take.units) == 1:
            return {take.units[0]: batch}
        known = [owners for _, owners in parts if owners is not None]
        owners = np.concatenate(known) if known else self.routing.owners(batch)
        grouped = batch.take(np.argsort(owners, kind="stable"))
        counts = np.bincount(owners, minlength=len(self.routing.units))
        starts = np.cumsum(counts) - counts
        return {unit: grouped.slice(starts[unit], counts[unit]) for unit in take.units}


class _Gate:
    """Lets a turn's events into a source unit once they have all come."""

    def __init__(self, inlet: Outlet) -> None:
        self.inlet = inlet
        self._turns: deque[tuple[Sequence[str], Sequence[Mark]]] = deque()
        self._come: dict[str, deque[Batch]] = {}

    def expect(self, senders: Sequence[str], marks: Sequence[Mark]) -> None:
        self._turns.append((senders, marks))
        self._let_in()

    def receive(self, sender: str, batch: Message) -> None:
        self._come.setdefault(sender, deque()).append(batch)
        self._let_in()

    def _let_in(self) -> None:
        while self._turns:
            senders, marks = self._turns[0]
            if any(len(self._come.get(sender, ())) < senders.count(sender) for sender in senders):
                return
            self._turns.popleft()
            if parts := [batch for sender in senders if (batch := self._come[sender].popleft()).num_rows]:
                batch = concat(parts)
                self.inlet.put(batch.take(np.argsort(seqs(batch), kind="stable")) if parts[1:] else batch, 0)
            for mark in marks:
                self.inlet.put_mark(mark)
            if self.inlet.queue:
                self.inlet.flush(0)


class FileShare(Share):
    def __init__(
        self, worker: str, assignment: Assignment, readers: Mapping[tuple[str, int], Reader]
    ) -> None:
        self._readers = readers
        self._portions: dict[tuple[str, int], _Portion] = {}
        self._gates: dict[str, _Gate] = {}
        super().__init__(worker, assignment)

    def begin(self, feedings: Mapping[str, Feeding]) -> None:
        """On all workers, before the first turn."""
        for stream, feeding in feedings.items():
            routing = self._assignment.deployment.routing(stream)
            for number, brief in feeding.briefs.items():
                reader, node = self._readers[stream.casefold(), number], feeding.homes[number]
                reader.begin(brief)
                home = 0 if len(routing.units) == 1 else None
                if home is None and routing.key is None and node in routing.producers:
                    home = routing.producers.index(node)
                keys = _Keys(routing) if home is None and routing.key is not None else None
                self._portions[stream, number] = _Portion(
                    reader, routing, home, keys, len(feeding.readers) == 1
                )
            for unit in self._entrances.streams.get(stream, ()):
                for origin in set(feeding.readers) - {self._worker}:
                    channel, target = _channel(origin, unit), partial(self._gates[unit].receive, origin)
                    self._receivers[channel] = Receiver(channel, self.epoch, target), origin

    def read(self, stream: str, number: int) -> Offer:
        portion = self._portions[stream, number]
        reading, units = portion.reader.read(), list[int]()
        moments = np.zeros(0, np.int64) if reading.batch is None else times(reading.batch)
        if reading.batch is not None:
            owners = None if portion.keys is None else portion.keys.owners(reading.batch)
            portion.held.append((admit(self._assignment.plan.source(stream), reading.batch), owners))
            if owners is not None:
                units = np.flatnonzero(np.bincount(owners)).tolist()
            else:
                units = list(range(len(portion.routing.units))) if portion.home is None else [portion.home]
        portion.reads += 1
        shown = 0 if portion.is_alone else len(moments)
        return Offer(
            stream,
            number,
            portion.reads - 1,
            len(moments),
            moments[:shown],
            reading.pieces[:shown],
            int(moments[-1]) if len(moments) else BEGINNING,
            reading.following,
            frozenset(units),
            reading.rejects,
            portion.reader.fraction_read,
            reading.accepted_from,
        )

    def play(self, turn: Turn) -> str:
        """Answers with the stream's name."""
        for number, take in turn.takes.items():
            portion = self._portions[turn.stream, number]
            for index, batch in portion.take(take).items():
                self._send(portion.routing.units[index], batch)
        for unit in self._entrances.streams.get(turn.stream, ()):
            self._gates[unit].expect(turn.senders.get(unit, ()), turn.marks)
        return turn.stream

    def _send(self, unit: str, batch: Batch) -> None:
        if unit in self._gates:
            self._gates[unit].receive(self._worker, batch)
            return
        if (channel := _channel(self._worker, unit)) not in self._senders:
            sender = Sender(channel, self.epoch, credit=FOREVER)
            self._senders[channel] = sender, self._placed[unit].node, None
        self._senders[channel][0].send(batch)

    def _connect_entries(self) -> None:
        for routing in self._assignment.deployment.routings:
            for unit in routing.units:
                if (inlet := self._node.inlets.get(unit)) is not None:
                    self._entrances.streams.setdefault(routing.stream, {})[unit] = inlet
                    self._gates[unit] = _Gate(inlet)


def _channel(origin: str, unit: str) -> str:
    return f"{origin}>>{unit}"
