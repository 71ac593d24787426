"""A stable sort by time in bounded memory: sorted runs go to disk and are merged."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from gridcep.model.errors import DataError
from gridcep.model.events import Batch, concat, times

_BATCH_ROWS = 65_536
# Runs merged at once; a merge holds up to two pieces of each.
_FAN_IN = 64


def sort_by_time(batches: Iterable[Batch], memory: int) -> Iterator[Batch]:
    # Half is for the rows, and half for their sorted copy.
    limit = max(memory // 2, 1)
    held: list[Batch] = []
    size = 0
    with contextlib.closing(_Runs(max(limit // _FAN_IN, 4096))) as runs:
        for batch in batches:
            held.append(batch)
            size += batch.nbytes
            if size > limit:
                runs.add(_sorted(held))
                size = 0
        yield from runs.merged(_sorted(held))


def _sorted(batches: list[Batch]) -> Iterator[Batch]:
    """Empties the list."""
    if batches:
        whole = concat(batches)
        batches.clear()
        order = np.argsort(times(whole), kind="stable")
        for start in range(0, len(order), _BATCH_ROWS):
            yield whole.take(order[start : start + _BATCH_ROWS])


class _Runs:
    """Sorted runs in nameless temporary files, oldest first."""

    def __init__(self, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._files: list[IO[bytes]] = []
        # How often each run's rows have been merged.
        self._levels: list[int] = []

    def add(self, batches: Iterable[Batch]) -> None:
        self._files.append(self._write(batches))
        self._levels.append(0)
        while len(self._files) >= _FAN_IN and self._levels[-_FAN_IN] == self._levels[-1]:
            group = self._files[-_FAN_IN:]
            self._files[-_FAN_IN:] = [self._write(_merge(list(map(_read, group))))]
            self._levels[-_FAN_IN:] = [self._levels[-1] + 1]

    def merged(self, newest: Iterator[Batch]) -> Iterator[Batch]:
        if not self._files:
            return newest
        self.add(newest)
        return _merge(list(map(_read, self._files)))

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _write(self, batches: Iterable[Batch]) -> IO[bytes]:
        import tempfile

        try:
            file = tempfile.TemporaryFile(prefix="gridcep-")  # noqa: SIM115 (closed once it has been read)
            writer = None
            for batch in batches:
                writer = writer or pa.ipc.new_stream(file, batch.schema)
                rows = max(1, batch.num_rows * self._piece_bytes // batch.nbytes)
                for start in range(0, batch.num_rows, rows):
                    writer.write_batch(batch.slice(start, rows))
            file.flush()
        except OSError as error:
            where = f"in {tempfile.gettempdir()} (set by TMPDIR)"
            raise DataError(f"Cannot sort the input on disk {where}: {error.strerror or error}.") from None
        return file


def _read(file: IO[bytes]) -> Iterator[Batch]:
    with file:
        if file.tell():
            file.seek(0)
            yield from pa.ipc.open_stream(file)


def _merge(runs: list[Iterator[Batch]]) -> Iterator[Batch]:
    """Of rows with equal times, those of an earlier run come first."""
    heads: dict[int, Batch] = {}
    while True:
        for index, run in enumerate(runs):
            head = heads.get(index)
            # Topping up before a run is spent keeps the rounds large.
            if (head is None or 2 * head.nbytes < head.get_total_buffer_size()) and (more := next(run, None)):
                heads[index] = more if head is None else concat([head, more])
        if not heads:
            return
        bound, limiting = min((int(times(head)[-1]), index) for index, head in heads.items())
        ready = []
        for index, head in sorted(heads.items()):
            count = int(np.searchsorted(times(head), bound, "right" if index <= limiting else "left"))
            if count:
                ready.append(head.slice(0, count))
                heads[index] = head.slice(count)
            if count == head.num_rows:
                del heads[index]
        yield from _sorted(ready)
