"""Results wait on disk for their sink, and leave in order from a thread of their own.

Results are numbered as they are written, and a result's id is made from its number. Recovery never writes a
result twice, so the id is the same however often the result is sent.
"""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from threading import Condition, Event, Thread
from typing import Any

from gridcep.connectors.live.contract import Backoff, LiveSink, Refused, Result
from gridcep.model.errors import DataError, Error
from gridcep.runtime.live.refusals import Refusals
from gridcep.state.disk import AppendFile

_log = logging.getLogger(__name__)

_SEGMENT_BYTES = 4 * 2**20
_COUNT_BYTES = 8


class Outbox:
    """A folder of segments, one result a line, each named by the number of its first."""

    def __init__(self, folder: Path, sink: LiveSink, label: str, refusals: Refusals) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.label = label
        self.failure: str | None = None
        self._folder = folder
        self._sink = sink
        self._refusals = refusals
        self._cursor = os.open(folder / "sent", os.O_RDWR | os.O_CREAT, 0o666)
        sent = _count_sent(folder)
        self._segments = sorted(int(path.stem) for path in folder.glob("*.jsonl")) or [sent]
        self._last = AppendFile(self._path(self._segments[-1]))
        self._written = self._segments[-1] + len(self._last.whole_lines_from(0))
        self._sent = max(self._segments[0], min(sent, self._written))
        # Where the first unsent result lies.
        self._segment = max(first for first in self._segments if first <= self._sent)
        passed = self._lines(self._segment)[: self._sent - self._segment]
        self._offset = sum(map(len, passed)) + len(passed)
        unsent = (self._path(first).stat().st_size for first in self._segments if first >= self._segment)
        self.waiting_bytes = sum(unsent) - self._offset
        # The last lines appended, and how many came before them.
        self._latest = (-1, b"")
        self._changed = Condition()
        self._closing = Event()
        self._sender = Thread(target=self._send_all, name=f"send {label}", daemon=True)

    def start(self) -> None:
        self._sender.start()

    def append(self, lines: bytes) -> None:
        if self._last.size >= _SEGMENT_BYTES:
            self._last.sync()
            full, self._last = self._last, AppendFile(self._path(self._written))
            full.close()
            with self._changed:
                self._segments.append(self._written)
        self._last.append(lines)
        with self._changed:
            self._latest = (self._written, lines)
            self._written += lines.count(b"\n")
            self.waiting_bytes += len(lines)
            self._changed.notify_all()

    def mark(self) -> int:
        self._last.sync()
        return self._written

    def lines_since(self, mark: int) -> list[bytes]:
        ends = [*self._segments[1:], self._written]
        kept = [first for first, end in zip(self._segments, ends, strict=True) if end > mark]
        return [line for first in kept for line in self._lines(first)[max(0, mark - first) :]]

    def release(self, mark: int) -> None:
        """Deletes what is sent and lies before `mark`, behind which no recovery will look."""
        with self._changed:
            while len(self._segments) > 1 and self._segments[1] <= min(mark, self._segment):
                self._path(self._segments.pop(0)).unlink()

    def drain(self, give_up_at: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._sent == self._written or self.failure, give_up_at - time.monotonic()
            )
        if waiting := self._written - self._sent:
            _log.warning("%d results for %s wait on disk for the next start.", waiting, self.label)

    def status(self) -> dict[str, Any]:
        waiting = self._written - self._sent
        counts = {"waiting": waiting, "waiting_bytes": self.waiting_bytes, "refused": self._refusals.count}
        return {**counts, "failure": self.failure}

    def close(self) -> None:
        self._closing.set()
        with self._changed:
            self._changed.notify_all()
        if self._sender.is_alive():
            self._sender.join(1)
        self._last.close()
        if not self._sender.is_alive():
            os.close(self._cursor)

    def _send_all(self) -> None:
        backoff = Backoff()
        while count := self._await_results():
            try:
                self._send(min(count, self._sink.batch_size))
            except Exception as error:
                self._fail(str(error) if isinstance(error, Error | OSError) else repr(error))
                self._closing.wait(backoff.next_wait())
            else:
                backoff.reset()
        with suppress(Exception):
            self._sink.close()

    def _await_results(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._sent < self._written or self._closing.is_set())
            if self._sent in self._segments and self._sent != self._segment:
                self._segment, self._offset = self._sent, 0
            end = next((first for first in self._segments if first > self._sent), self._written)
            return 0 if self._closing.is_set() else end - self._sent

    def _send(self, count: int) -> None:
        lines = self._unsent(count)
        numbered = enumerate(lines, self._sent + 1)
        results = [Result(f"{self._folder.name}-{number}", line) for number, line in numbered]
        try:
            self._sink.send(results)
        except Refused as refusal:
            self._refusals.keep(results, str(refusal))
        count, size = len(lines), sum(map(len, lines)) + len(lines)
        # If this is lost, results are only sent again.
        with suppress(OSError):
            os.pwrite(self._cursor, (self._sent + count).to_bytes(_COUNT_BYTES, "little"), 0)
        if self.failure is not None:
            _log.info("%s takes results again.", self.label)
        with self._changed:
            self._sent += count
            self._offset += size
            self.waiting_bytes -= size
            self.failure = None
            self._changed.notify_all()

    def _unsent(self, count: int) -> list[bytes]:
        """A sink that keeps up is served from memory, which spares an alert the file's system calls."""
        first, lines = self._latest
        if first == self._sent:
            return lines.split(b"\n", count)[:-1]
        with self._path(self._segment).open("rb") as stream:
            stream.seek(self._offset)
            read = [stream.readline() for _ in range(count)]
        if not read[-1].endswith(b"\n"):
            raise DataError(f"{self._path(self._segment)} has been cut short")
        return [line[:-1] for line in read]

    def _fail(self, cause: str) -> None:
        if self.failure is None:
            _log.warning("%s: %s. Its results wait on disk.", self.label, cause.rstrip("."))
        with self._changed:
            self.failure = cause
            self._changed.notify_all()

    def _lines(self, first: int) -> list[bytes]:
        return self._path(first).read_bytes().split(b"\n")[:-1]

    def _path(self, first: int) -> Path:
        return self._folder / f"{first:020}.jsonl"


def count_waiting(folder: Path) -> int:
    """Of an outbox that is not open."""
    last = max(folder.glob("*.jsonl"), default=None)
    return 0 if last is None else int(last.stem) + last.read_bytes().count(b"\n") - _count_sent(folder)


def _count_sent(folder: Path) -> int:
    return int.from_bytes((folder / "sent").read_bytes()[:_COUNT_BYTES], "little")
