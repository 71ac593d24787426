"""The journal of all readers, in the state folder. An actor keeps it, apart from the driver's process.

Readers call it at every step, so its answers also bring them the driver's orders. Its calls come one at a
time: a step is either among those that `reroute` gives, or is told the new route.
"""

import fcntl
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from gridcep.model.errors import DataError
from gridcep.runtime.cluster.readers.steps import Entry, Part, Summary
from gridcep.runtime.live.reader import Waiting
from gridcep.state import log
from gridcep.state.disk import make_folder

# Readers stop when the driver has been silent this long, since nobody then watches the queues.
_UNWATCHED_SECONDS = 3.0
_MOST_SUMMARIES = 2_000
_LAG = 4

_decode = msgspec.msgpack.Decoder(Entry).decode

# By stream in lower case: by reader, the offset of the last part that the workers have taken.
Offsets: TypeAlias = Mapping[str, Mapping[str, int]]
# By stream in lower case, what takes its parts to the worker at which it enters.
Route: TypeAlias = Mapping[str, Callable[[Sequence[Part]], Future[Any]]]


@dataclass(frozen=True)
class Orders:
    """By stream in lower case."""

    members: Mapping[str, Sequence[str]] = field(default_factory=dict)
    waits: Mapping[str, Waiting] = field(default_factory=dict)
    held: Collection[str] = ()


class Receipt(NamedTuple):
    """Orders and the route are given only when they are new to the reader."""

    offset: int
    # For each part, its `shift` and `previous`.
    stamps: Sequence[tuple[int, int | None]]
    is_watched: bool
    orders: Orders | None
    route: Route | None


class News(NamedTuple):
    summaries: list[Summary]
    offset: int
    is_complete: bool
    # By reader, the seconds since it was heard, and what it has said of itself since the last news.
    readers: dict[str, tuple[float, dict[str, Any]]]
    # Why it cannot be written.
    failure: str | None


class _Indexed(NamedTuple):
    offset: int
    reader: str
    # By stream that has a part, the first and last SEQ.
    seqs: dict[str, tuple[int, int]]


class Superseded(DataError):
    """Another process has taken this reader's place."""


class Journal:
    def __init__(self, folder: Path, offset: int, afresh: bool) -> None:
        """It must reach as far as `offset`, or begins there `afresh`."""
        make_folder(folder)
        # That of a driver which was killed may live on for a moment.
        self._lock = (folder / "lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        for path in folder.glob("*.log") if afresh else ():
            path.unlink()
        self._log = log.Log(folder)
        if afresh:
            self._log.move_end(offset)
            self._log.release(offset)
        self._index: deque[_Indexed] = deque()
        # By reader and stream, the offset of the last snapshot.
        self._snapshots: dict[tuple[str, str], int] = {}
        # By the same: the offset of its last part in this epoch, and its history's size when last copied.
        self._latest: dict[tuple[str, str], int] = {}
        self._copied_bytes: dict[tuple[str, str], int] = {}
        self._next_seqs: dict[str, int] = {}
        self._orders = Orders()
        self._route: Route = {}
        self._watched_at = float("-inf")
        self._failure: str | None = None
        # By reader: its process, when it was heard, its status, and the orders and route that it knows.
        self._tokens: dict[str, str] = {}
        self._heard: dict[str, tuple[float, dict[str, Any]]] = {}
        self._told: dict[str, tuple[Orders, Route]] = {}
        self._reached = offset
        self._is_loaded = False

    def close(self) -> None:
        self._log.close()
        self._lock.close()

    # For the readers.

    def append(self, reader: str, token: str, entry: Entry | None, status: dict[str, Any]) -> Receipt | None:
        """None if it cannot be written now."""
        if self._tokens.get(reader) != token:
            raise Superseded(f"The reader on {reader} was taken for lost.")
        now, offset = time.monotonic(), self._log.end
        earlier = self._heard.get(reader, (now, {}))[1]
        lists = {key: [*earlier.get(key, ()), *status.get(key, ())] for key in ("log", "errors")}
        self._heard[reader] = now, earlier | status | lists
        if entry is not None and not self._write(entry):
            return None
        orders, route = self._told.get(reader, (None, None))
        self._told[reader] = self._orders, self._route
        return Receipt(
            offset,
            [(part.shift, part.previous) for part in entry.parts] if entry else (),
            now < self._watched_at + _UNWATCHED_SECONDS,
            None if orders is self._orders else self._orders,
            None if route is self._route else self._route,
        )

    def history(self, reader: str, stream: str) -> list[Entry]:
        """From its last snapshot of the stream on. Empty if it has not read that."""
        if (start := self._snapshots.get((reader, stream))) is None:
            return []
        first, *later = (entry for entry in self._entries(start) if entry.reader == reader)
        steps = (
            Entry(reader, [part for part in entry.parts if part.stream == stream], [], {stream: change})
            for entry in later
            if (change := entry.changes.get(stream))
        )
        return [
            *(first.copied.get(stream) or [Entry(reader, snapshots={stream: first.snapshots[stream]})]),
            *steps,
        ]

    # For the driver.

    def appoint(self, reader: str, token: str | None) -> None:
        """From now on only the process with this token may append."""
        self._tokens.pop(reader, None)
        self._told.pop(reader, None)
        self._heard.pop(reader, None)
        if token is not None:
            self._tokens[reader] = token

    def exchange(self, orders: Orders, offset: int) -> News:
        """Gives what has been appended from `offset` on."""
        now = self._watched_at = time.monotonic()
        self._orders = self._orders if orders == self._orders else orders
        summaries: list[Summary] = []
        self._require(offset)
        for end, record in self._log.read(offset):
            offset = end
            summaries += _decode(record).summaries
            if len(summaries) >= _MOST_SUMMARIES:
                break
        readers = {name: (now - heard_at, status) for name, (heard_at, status) in self._heard.items()}
        self._heard = {name: (heard_at, {}) for name, (heard_at, _) in self._heard.items()}
        return News(summaries, offset, offset == self._log.end, readers, self._failure)

    def reroute(self, route: Route, taken: Offsets) -> list[list[Part]]:
        """Gives the parts that the workers have not taken, step by step."""
        self._route, self._latest = route, {}
        self._load()
        self._require(max((offset + 1 for own in taken.values() for offset in own.values()), default=0))
        self._require(self._reached)
        steps = (
            [part for part in entry.parts if _is_new(part.stream, part.reader, part.offset, taken)]
            for entry in self._entries(self._first_untaken(taken))
        )
        return [parts for parts in steps if parts]

    def has_untaken(self, taken: Offsets) -> bool:
        return self._first_untaken(taken) < self._log.end

    def entries_near(self, stream: str, seq: int) -> list[Entry]:
        """The one whose events' SEQ span this one, if it is still kept."""
        for each in reversed(self._index):
            first, last = each.seqs.get(stream, (0, -1))
            if first <= seq <= last:
                return [next(self._entries(each.offset))]
        return []

    def histories(self, stream: str) -> dict[str, list[Entry]]:
        return {reader: self.history(reader, own) for reader, own in self._snapshots if own == stream}

    def release(self, taken: Offsets, summarised: int) -> None:
        """No recovery will need the parts that were `taken`, or the summaries before that offset."""
        needed = min(self._first_untaken(taken), summarised)
        for (reader, stream), offset in list(self._snapshots.items()):
            # A quiet stream, or a reader that is gone, must not keep all that the others have written since.
            if needed - offset > _LAG * max(log.SEGMENT_BYTES, self._copied_bytes.get((reader, stream), 0)):
                before = self._log.end
                self._write(Entry(reader, copied={stream: self.history(reader, stream)}))
                self._copied_bytes[reader, stream] = self._log.end - before
        needed = min(needed, *self._snapshots.values(), self._log.end)
        while self._index and self._index[0].offset < needed:
            self._index.popleft()
        self._log.release(needed)

    def _load(self) -> None:
        """Apart from the start, since an actor that fails to start does not say why."""
        if not self._is_loaded:
            self._log.refuse_damage()
            offset = self._log.starts[0]
            for end, record in self._log.read(offset):
                self._note(_decode(record), offset)
                offset = end
            self._is_loaded = True

    def _write(self, entry: Entry) -> bool:
        offset = self._log.end
        for part, summary in zip(entry.parts, entry.summaries, strict=True):
            part.offset, part.previous = offset, self._latest.get((part.reader, part.stream))
            if summary.span is not None:
                earliest, latest, first, last = summary.span
                part.shift = max(0, self._next_seqs.get(part.stream, 0) - first)
                summary.span = earliest, latest, first + part.shift, last + part.shift
        try:
            self._log.append([msgspec.msgpack.encode(entry)], durably=True)
        except OSError as error:
            self._failure = f"cannot write {error.filename or self._log.folder}: {error.strerror}"
            return False
        self._failure = None
        self._latest |= {(part.reader, part.stream): offset for part in entry.parts}
        self._note(entry, offset)
        return True

    def _note(self, entry: Entry, offset: int) -> None:
        self._snapshots |= {(entry.reader, stream): offset for stream in (*entry.snapshots, *entry.copied)}
        seqs = dict.fromkeys((part.stream for part in entry.parts), (0, -1))
        for summary in entry.summaries:
            if summary.span is not None:
                _, _, first, last = summary.span
                seqs[summary.stream] = first, last
                self._next_seqs[summary.stream] = max(last + 1, self._next_seqs.get(summary.stream, 0))
        self._index.append(_Indexed(offset, entry.reader, seqs))

    def _entries(self, offset: int) -> Iterator[Entry]:
        return (_decode(record) for _, record in self._log.read(offset))

    def _first_untaken(self, taken: Offsets) -> int:
        """A stream that enters nowhere, since its queries are suspended, holds nothing back."""
        for each in self._index:
            if any(s in self._route and _is_new(s, each.reader, each.offset, taken) for s in each.seqs):
                return each.offset
        return self._log.end

    def _require(self, offset: int) -> None:
        if offset > self._log.end:
            raise DataError(
                f"{self._log.path(self._log.starts[-1])} is cut short, or a file after it is missing, "
                "so input that was acknowledged is lost. Restore the folder, or use a new --state."
            )


def _is_new(stream: str, reader: str, offset: int, taken: Offsets) -> bool:
    return offset > taken.get(stream, {}).get(reader, -1)
