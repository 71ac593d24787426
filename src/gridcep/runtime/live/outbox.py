"""Results wait on disk for their sink, and leave in order from a thread of their own.

Results are numbered as they are written, and a result's id is made from its number. Recovery never writes a
result twice, so the id is the same however often the result is sent.
"""

import logging
import os
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from threading import Condition, Event, Thread
from typing import Any

from gridcep.compat.folders import take_outbox
from gridcep.connectors.live.contract import Backoff, LiveSink, Refused, Result
from gridcep.model.errors import Error
from gridcep.runtime.live.refusals import Refusals
from gridcep.state.disk import make_folder
from gridcep.state.log import Log

_log = logging.getLogger(__name__)

_COUNT_BYTES = 8
_MOST_AWAITED = 10_000


class _Results(Log):
    """A record has the count of the results before it, and then results, one a line."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.count = 0
        for _, record in deque(self.read(self._filled()[-1]), maxlen=1):
            self.count = _count(record) + record.count(b"\n", _COUNT_BYTES)
        for first, lines in take_outbox(folder):
            skipped = max(0, self.count - first)
            self.add(b"\n".join([*lines[skipped:], b""]), first + skipped)
            self.sync()

    def add(self, lines: bytes, first: int) -> bytes:
        self.append([record := first.to_bytes(_COUNT_BYTES, "little") + lines])
        self.count = first + lines.count(b"\n")
        return record

    def segment_of(self, count: int) -> int:
        """Where the segment starts that has the result after so many, or else the last record."""
        starts = self._filled()
        after = bisect_right(starts, count, lo=1, key=lambda start: _count(next(self.read(start))[1]))
        return starts[after - 1]

    def _filled(self) -> list[int]:
        return [start for start in self.starts if start < self.end] or [self.end]


class Outbox:
    def __init__(self, folder: Path, sink: LiveSink, label: str, refusals: Refusals) -> None:
        make_folder(folder)
        self.label = label
        self.failure: str | None = None
        self._sink = sink
        self._refusals = refusals
        self._results = _Results(folder)
        self._cursor = os.open(folder / "sent", os.O_RDWR | os.O_CREAT, 0o666)
        self._sent = min(_count_sent(folder), self._results.count)
        # The unsent results that have been read, each with its number, and where the others begin.
        self._head: deque[tuple[int, bytes]] = deque()
        self._head_bytes, self._read_to = 0, self._results.segment_of(self._sent)
        # The last record appended, after its offset and its end.
        self._latest = (-1, -1, b"")
        self._read_ahead(1)
        # What to call once so many results are sent.
        self._awaited: deque[tuple[int, Callable[[], None]]] = deque()
        self._changed = Condition()
        self._closing = Event()
        self._sender = Thread(target=self._send_all, name=f"send {label}", daemon=True)

    @property
    def waiting_bytes(self) -> int:
        return self._results.end - self._read_to + self._head_bytes

    def start(self) -> None:
        self._sender.start()

    def append(self, lines: bytes) -> None:
        offset, record = self._results.end, self._results.add(lines, self._results.count)
        with self._changed:
            self._latest = (offset, self._results.end, record)
            self._changed.notify_all()

    def when_sent(self, call: Callable[[], None]) -> None:
        """Once the sink has all results so far, on any thread. Of very many, the oldest comes early."""
        with self._changed:
            self._awaited.append((self._results.count, call))
            self._call_awaited()

    def mark(self) -> int:
        return self._results.count

    def sync(self) -> None:
        self._results.sync()

    def lines_since(self, mark: int) -> list[bytes]:
        results = self._results
        if results.count < mark:
            if lost := mark - max(results.count, min(mark, _count_sent(results.folder))):
                _log.error("Up to %d results for %s are gone from %s.", lost, self.label, results.folder)
            # So that no other result gets one of their ids.
            results.add(b"", mark)
        records = (_split(record) for _, record in results.read(results.segment_of(mark)))
        return [line for first, lines in records for line in lines[max(0, mark - first) :]]

    def release(self, mark: int) -> None:
        """Deletes what is sent and lies before `mark`, behind which no recovery will look."""
        self._results.release(min(self._read_to, self._results.segment_of(min(mark, self._sent))))

    def drain(self, give_up_at: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self.failure, give_up_at - time.monotonic())
        if self._waiting:
            _log.warning("%d results for %s wait on disk for the next start.", self._waiting, self.label)

    def status(self) -> dict[str, Any]:
        counts = {"waiting": self._waiting, "waiting_bytes": self.waiting_bytes}
        return {**counts, "refused": self._refusals.count, "failure": self.failure}

    def close(self) -> None:
        self._closing.set()
        with self._changed:
            self._changed.notify_all()
        if self._sender.is_alive():
            self._sender.join(1)
        self._results.close()
        if not self._sender.is_alive():
            os.close(self._cursor)

    @property
    def _waiting(self) -> int:
        return self._results.count - self._sent

    def _send_all(self) -> None:
        backoff = Backoff()
        while self._await_results():
            try:
                self._send()
            except Exception as error:
                self._fail(str(error) if isinstance(error, Error | OSError) else repr(error))
                self._closing.wait(backoff.next_wait())
            else:
                backoff.reset()
        with suppress(Exception):
            self._sink.close()

    def _await_results(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.waiting_bytes or self._closing.is_set())
        return not self._closing.is_set()

    def _send(self) -> None:
        self._read_ahead(self._sink.batch_size)
        if leaving := list(islice(self._head, self._sink.batch_size)):
            results = [Result(f"{self._results.folder.name}-{number}", line) for number, line in leaving]
            try:
                self._sink.send(results)
            except Refused as refusal:
                self._refusals.keep(results, str(refusal))
            # If this is lost, results are only sent again.
            with suppress(OSError):
                os.pwrite(self._cursor, leaving[-1][0].to_bytes(_COUNT_BYTES, "little"), 0)
        if self.failure is not None:
            _log.info("%s takes results again.", self.label)
        with self._changed:
            for number, line in leaving:
                self._head.popleft()
                self._head_bytes -= len(line) + 1
                self._sent = number
            self.failure = None
            self._call_awaited()
            self._changed.notify_all()

    def _call_awaited(self) -> None:
        awaited = self._awaited
        while awaited and (awaited[0][0] <= self._sent or len(awaited) > _MOST_AWAITED):
            awaited.popleft()[1]()

    def _read_ahead(self, count: int) -> None:
        """A sink that keeps up is served from memory, which spares an alert the file's system calls."""
        if len(self._head) >= count:
            return
        offset, until, latest = self._latest
        records = [(until, latest)] if offset == self._read_to else self._results.read(self._read_to)
        for end, record in records:
            first, lines = _split(record)
            if not self._head:
                self._sent = max(self._sent, first)
            skipped = max(0, self._sent - first)
            self._head += enumerate(lines[skipped:], first + skipped + 1)
            self._head_bytes += sum(len(line) + 1 for line in lines[skipped:])
            self._read_to = end
            if len(self._head) >= count:
                return

    def _fail(self, cause: str) -> None:
        if self.failure is None:
            _log.warning("%s: %s. Its results wait on disk.", self.label, cause.rstrip("."))
        with self._changed:
            self.failure = cause
            self._changed.notify_all()


def count_waiting(folder: Path) -> int:
    """Of an outbox that is not open."""
    with closing(_Results(folder)) as results:
        return max(0, results.count - _count_sent(folder))


def _count_sent(folder: Path) -> int:
    return _count((folder / "sent").read_bytes()) if (folder / "sent").exists() else 0


def _count(data: bytes) -> int:
    return int.from_bytes(data[:_COUNT_BYTES], "little")


def _split(record: bytes) -> tuple[int, list[bytes]]:
    return _count(record), record[_COUNT_BYTES:].split(b"\n")[:-1]
