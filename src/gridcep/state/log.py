"""Records on disk, in order. The journal, spools, outboxes and the parts of checkpoints are all such logs.

A record is its length, its checksum and its bytes. Its place is its offset from the log's very beginning, and
each segment file is named by the offset at which it starts. A segment is synced before the next is made, so a
crash can tear only the last. The checkpoint that points into a log holds the format's version.

One thread may append while others read, sync and release. Opening a log changes nothing on disk, so another
process may open it to read what is there by then.
"""

import os
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock

from gridcep.model.errors import DataError
from gridcep.state.disk import AppendFile, make_folder

SEGMENT_BYTES = 2 * 2**20
_HEADER = struct.Struct("<II")
HEADER_BYTES = _HEADER.size
_LARGEST_RECORD = 2**32 - 1


class Log:
    """Several may share a folder, if their files have different prefixes."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder, self._prefix = folder, prefix
        found = folder.glob(f"{prefix}{'[0-9]' * 20}.log")
        # Replaced and never changed, since other threads read it.
        self.starts = tuple(sorted(int(path.stem.removeprefix(prefix)) for path in found)) or (0,)
        # What a crash left unfinished lies beyond it, until the next append.
        self.end = max((end for end, _ in self._records(self.starts[-1])), default=self.starts[-1])
        self._file: AppendFile | None = None
        self._appending, self._syncing = Lock(), Lock()

    def append(self, records: Sequence[bytes], *, durably: bool = False) -> None:
        """All of them, or after an OSError none. No record may be empty."""
        if any(len(record) > _LARGEST_RECORD for record in records):
            raise DataError(f"Cannot write more than 4 GiB at once to {self.folder}.")
        framed = ((_HEADER.pack(len(record), zlib.crc32(record)), record) for record in records)
        data = b"".join(piece for pair in framed for piece in pair)
        with self._appending:
            self._opened().append(data, durably=durably)
            self.end += len(data)
        if durably:
            self._roll()

    def sync(self) -> None:
        """Makes all that was appended before the call durable. It holds up no append."""
        with self._appending:
            file = self._opened()
        # Which keeps the file from being closed. One that has been closed is synced.
        with self._syncing:
            if file is self._file:
                file.sync()
        self._roll()

    def read(self, offset: int, end: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The records from `offset` up to `end` or the log's own, each with the offset of its end."""
        while offset != (self.end if end is None else end):
            before = offset
            for offset, record in self._records(before):
                yield offset, record
                if offset == (self.end if end is None else end):
                    return
            if offset == before:
                raise DataError(self._fault(min(offset, self.end)))

    def release(self, offset: int) -> None:
        """Nothing before it will be read again."""
        with self._appending:
            count = max(0, bisect_right(self.starts, offset) - 1)
            gone, self.starts = self.starts[:count], self.starts[count:]
        for start in gone:
            self.path(start).unlink(missing_ok=True)

    def move_end(self, offset: int) -> None:
        """The next record goes there. Those after it are deleted; an offset beyond the end leaves a gap."""
        if offset > self.end:
            self.sync()
        self.close()
        for start in reversed(self.starts):
            if start > offset:
                self.path(start).unlink(missing_ok=True)
        kept = tuple(start for start in self.starts if start <= offset)
        self.starts = kept if kept and offset <= self.end else (*kept, offset)
        self.end = offset
        self.sync()

    def refuse_damage(self) -> None:
        """For a log that is synced after each record, where a crash can have torn only the very last."""
        with suppress(FileNotFoundError), self.path(self.starts[-1]).open("rb") as stream:
            stream.seek(self.end - self.starts[-1])
            rest = stream.read()
            if len(rest) > HEADER_BYTES and any(rest[HEADER_BYTES + _HEADER.unpack_from(rest)[0] :]):
                raise DataError(self._fault(self.end))

    def path(self, start: int) -> Path:
        return self.folder / f"{self._prefix}{start:020}.log"

    def close(self) -> None:
        with self._syncing, self._appending:
            if self._file is not None:
                self._file.close()
            self._file = None

    def _opened(self) -> AppendFile:
        if self._file is None:
            make_folder(self.folder)
            self._file = AppendFile(self.path(self.starts[-1]))
            self._file.cut(self.end - self.starts[-1])
        return self._file

    def _roll(self) -> None:
        """Begins a new segment if the last is full. That follows a sync, so little is left to sync here."""
        if self.end - self.starts[-1] < SEGMENT_BYTES:
            return
        with self._syncing, self._appending:
            if (full := self._file) is None or self.end == self.starts[-1]:
                return
            try:
                full.sync()
                self._file = AppendFile(self.path(self.end))
            except OSError:
                # The records are safe, and the full segment can take more.
                with suppress(OSError):
                    self.path(self.end).unlink()
            else:
                self.starts = (*self.starts, self.end)
                full.close()

    def _segment(self, offset: int) -> int | None:
        starts = self.starts
        return starts[bisect_right(starts, offset) - 1] if offset >= starts[0] else None

    def _records(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Those that are sound, up to the end of one segment."""
        if (start := self._segment(offset)) is None:
            return
        with suppress(FileNotFoundError), self.path(start).open("rb") as stream:
            left = start + os.fstat(stream.fileno()).st_size - offset
            stream.seek(offset - start)
            while left >= HEADER_BYTES and len(header := stream.read(HEADER_BYTES)) == HEADER_BYTES:
                length, checksum = _HEADER.unpack(header)
                left -= HEADER_BYTES + length
                if left < 0 or not length or zlib.crc32(record := stream.read(length)) != checksum:
                    return
                offset += HEADER_BYTES + length
                yield offset, record

    def _fault(self, offset: int) -> str:
        if (start := self._segment(offset)) is None:
            return f"A file before {self.path(self.starts[0])} is missing."
        path = self.path(start)
        if not path.exists():
            return f"{path} is missing."
        if start + path.stat().st_size > offset:
            return f"{path} is damaged at byte {offset - start}."
        return f"{path} is cut short, or the file after it is missing."
