"""Takes a server's checkpoints a little at a time, between its steps. Another thread writes and syncs.

The commit order:
1. Copy the rows of large state that have changed, a few at each turn, into parts.
2. Between two steps, take the rest of the state, and mark the ends of the journal and the outputs.
3. Sync the outputs and the parts. Write the manifest to a draft, sync it, rename it, and sync the folder.
4. Delete what neither this checkpoint nor the one before it needs.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from gridcep.model.events import Batch
from gridcep.model.state import encode
from gridcep.runtime.live.allocators import return_free_memory
from gridcep.runtime.live.outputs import Outputs
from gridcep.runtime.live.store import Store
from gridcep.state.capture import Capture, Captured

_T = TypeVar("_T")
# It yields what it waits for.
_Work: TypeAlias = Iterator[Future[Any]]

# Checkpoints take at most this share of the loop's time, unless that would put them further apart than this.
_SHARE, _LONGEST_INTERVAL = 0.05, 60.0


class Subject(Protocol):
    def capture(self, capture: Capture) -> Captured | None:
        """One slice, and the state if that was the last."""

    def sync(self) -> None:
        """On the writer's thread: makes durable what that state counts on."""

    def checkpointed(self) -> None: ...

    def retry(self, write: Callable[[], _T]) -> _T: ...

    def wake(self) -> None: ...


class Checkpointer:
    def __init__(self, subject: Subject, store: Store, outputs: Outputs, interval: float) -> None:
        self.count = 0
        self.due = 0.0
        self._subject, self._store, self._outputs, self._interval = subject, store, outputs, interval
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._capture = Capture(self._queue)
        self._unwritten: list[tuple[int, Batch]] = []
        self._work: _Work | None = None
        self._awaited: Future[Any] | None = None
        # Where the journal was at the last checkpoint that was begun, and at the last that was committed.
        self._cut_at = self._saved_at = store.position
        self._began = self._spent = 0.0

    @property
    def is_behind(self) -> bool:
        return self._store.position > self._saved_at

    @property
    def journal_bytes(self) -> int:
        return self._store.position - self._cut_at

    def begin(self) -> None:
        """Unless one is under way."""
        if self._work is None:
            self._work, self._began, self._spent = self._checkpoint(), time.monotonic(), 0.0

    def advance(self) -> None:
        """One short turn, if there is work for one. The subject is woken for the next."""
        if self._work is None or not (self._awaited is None or self._awaited.done()):
            return
        started, self._awaited = time.monotonic(), None
        try:
            self._awaited = next(self._work, None)
        finally:
            self._spent += time.monotonic() - started
            self.due = self._began + max(self._interval, min(self._spent / _SHARE, _LONGEST_INTERVAL))
            if self._awaited is None:
                self._work = None
            else:
                self._awaited.add_done_callback(lambda _: self._subject.wake())

    def complete(self) -> None:
        """Returns once the present state is durable."""
        self._finish()
        self.begin()
        self._finish()

    def close(self) -> None:
        self._writer.shutdown()

    def _finish(self) -> None:
        while self._work is not None:
            if self._awaited is not None:
                wait([self._awaited])
            self.advance()

    def _checkpoint(self) -> _Work:
        subject, store, outputs = self._subject, self._store, self._outputs
        while (captured := subject.capture(self._capture)) is None:
            yield from self._off_loop(self._write_parts)
        marks, position = subject.retry(outputs.marks), store.position
        state, parts, self._cut_at = captured.detached() | marks, captured.parts, position
        del captured
        yield from self._off_loop(
            self._write_parts, subject.sync, lambda: store.save(encode(state), position, parts)
        )
        self.count, self._saved_at = self.count + 1, position
        subject.checkpointed()
        yield from self._off_loop(partial(outputs.checkpointed, marks), return_free_memory)

    def _queue(self, rows: Batch) -> int:
        self._unwritten.append((name := secrets.randbits(63), rows))
        return name

    def _write_parts(self) -> None:
        while self._unwritten:
            self._store.checkpoints.write(*self._unwritten[-1])
            self._unwritten.pop()

    def _off_loop(self, *jobs: Callable[[], None]) -> _Work:
        """One that fails is tried again on the loop's thread, so that intake stops until there is room."""
        for job in jobs:
            yield (future := self._writer.submit(job))
            try:
                future.result()
            except OSError:
                self._subject.retry(job)
