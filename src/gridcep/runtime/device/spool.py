"""A log of records on disk, which is read at any offset and given up from its beginning."""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path

from gridcep.model.errors import DataError
from gridcep.runtime.live.disk import AppendFile

_SEGMENT_BYTES = 2**20
# The length of a record and its checksum. The checkpoint that points into the log has the format's version.
_HEADER = struct.Struct("<II")


class Spool:
    """A folder of segments, each named by the offset at which it begins."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._starts = sorted(int(path.stem) for path in folder.glob("*.log")) or [0]
        self._last = AppendFile(self._path(self._starts[-1]))
        # What a crash left unfinished was never synced, and so never sent.
        self.end = max((end for end, _ in self._sound_records(self._starts[-1])), default=self._starts[-1])
        self._last.cut(self.end - self._starts[-1])

    def append(self, records: Sequence[bytes], *, durably: bool = False) -> None:
        """All of them, or after an OSError none."""
        if self.end - self._starts[-1] >= _SEGMENT_BYTES:
            self._last.sync()
            full, self._last = self._last, AppendFile(self._path(self.end))
            full.close()
            self._starts.append(self.end)
        data = b"".join(_HEADER.pack(len(record), zlib.crc32(record)) + record for record in records)
        self._last.append(data, durably=durably)
        self.end += len(data)

    def sync(self) -> None:
        self._last.sync()

    def read(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """The records from `offset` on, each with the offset of its end."""
        while offset != self.end:
            start = offset
            for offset, record in self._sound_records(start):
                yield offset, record
            if offset == start:
                raise DataError(
                    f"The output that waits in {self._folder} is damaged or missing at byte {offset}."
                )

    def release(self, offset: int) -> None:
        """Nothing before it will be read again."""
        while len(self._starts) > 1 and self._starts[1] <= offset:
            self._path(self._starts.pop(0)).unlink()

    def close(self) -> None:
        self._last.close()

    def _sound_records(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Up to the end of one segment."""
        if offset < self._starts[0]:
            return
        start = self._starts[bisect_right(self._starts, offset) - 1]
        left = start + self._path(start).stat().st_size - offset
        with self._path(start).open("rb") as stream:
            stream.seek(offset - start)
            while left >= _HEADER.size:
                length, checksum = _HEADER.unpack(stream.read(_HEADER.size))
                left -= _HEADER.size + length
                if left < 0 or not length or zlib.crc32(record := stream.read(length)) != checksum:
                    return
                offset += _HEADER.size + length
                yield offset, record

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:020}.log"
