"""The state folder: checkpoints, and the journal of what came after each.

Journal N holds every entry between checkpoints N and N + 1. Two checkpoints are kept with their journals,
so the newer may be torn without loss.
"""

import fcntl
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.live.disk import AppendFile, replace_durably

_log = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"GCEP"
# Magic, version, length of the body; then a checksum of those and the body. Journal entries have it too.
_HEADER = struct.Struct("<4sHQ")
_CHECKSUM = struct.Struct("<I")
_BODY_OFFSET = _HEADER.size + _CHECKSUM.size


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoint-*"))


class Store:
    """Holds the folder's lock until it is closed or the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = _lock(folder)
        self._journal: AppendFile | None = None
        self.journal_bytes = 0
        self._newest = max([*self._numbers("checkpoint"), *self._numbers("journal")], default=0)
        self._newest_sound = 0

    def load(self) -> bytes | None:
        """The newest sound checkpoint; None in a new folder."""
        if not self._newest:
            return None
        for number in range(self._newest, min(self._numbers("checkpoint"), default=self._newest) - 1, -1):
            path = self._path("checkpoint", number)
            body = _unframe(path.read_bytes(), 0, path) if path.exists() else None
            if body is not None:
                self._newest_sound = number
                return body
            _log.warning("%s is damaged. Falling back to the checkpoint before it and its journal.", path)
        raise DataError(f"No checkpoint in {self.folder} is sound. Restore the folder, or use a new one.")

    def entries(self) -> Iterator[bytes]:
        """What was journalled after the checkpoint that `load` gave."""
        for number in self._numbers("journal"):
            if number >= self._newest_sound:
                yield from self._read_journal(number)

    def append(self, entry: bytes) -> None:
        """Returns once the entry is durable."""
        if self._journal is None:
            self._journal = AppendFile(self._path("journal", self._newest))
        self._journal.append(_frame(entry), durably=True)
        self.journal_bytes += len(entry)

    def save(self, checkpoint: bytes) -> None:
        replace_durably(self._path("checkpoint", self._newest + 1), _frame(checkpoint))
        self._close_journal()
        fallback = self._newest_sound
        self._newest = self._newest_sound = self._newest + 1
        for number in self._numbers("checkpoint"):
            if number not in (fallback, self._newest):
                self._path("checkpoint", number).unlink()
        for number in self._numbers("journal"):
            if number < fallback:
                self._path("journal", number).unlink()

    def close(self) -> None:
        self._close_journal()
        os.close(self._lock)

    def _read_journal(self, number: int) -> Iterator[bytes]:
        path = self._path("journal", number)
        data = path.read_bytes()
        offset = 0
        while (entry := _unframe(data, offset, path)) is not None:
            yield entry
            offset += _BODY_OFFSET + len(entry)
        if offset == len(data):
            return
        if number < self._newest or _has_entry_after(data, offset):
            raise DataError(
                f"{path} is damaged at byte {offset}, before input that was acknowledged. To go on without "
                "the rest, cut the file to that length and delete the checkpoints and journals after it."
            )
        _log.info("The last entry of %s was left unfinished, and so was never acknowledged.", path)
        os.truncate(path, offset)

    def _close_journal(self) -> None:
        if self._journal is not None:
            self._journal.close()
        self._journal, self.journal_bytes = None, 0

    def _path(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}-{number:010}"

    def _numbers(self, kind: str) -> list[int]:
        suffixes = (path.name.removeprefix(f"{kind}-") for path in self.folder.glob(f"{kind}-*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) == 10)


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ProgramError(f"Cannot use {folder} as the state folder: {error.strerror}.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise DataError(f"The state folder {folder} is in use: another server holds its lock.") from None
    return descriptor


def _frame(body: bytes) -> bytes:
    header = _HEADER.pack(_MAGIC, VERSION, len(body))
    return b"".join([header, _CHECKSUM.pack(zlib.crc32(body, zlib.crc32(header))), body])


def _unframe(data: bytes, offset: int, path: Path | None = None) -> bytes | None:
    start = offset + _BODY_OFFSET
    if len(data) < start:
        return None
    magic, version, length = _HEADER.unpack_from(data, offset)
    if magic != _MAGIC or start + length > len(data):
        return None
    body = data[start : start + length]
    (checksum,) = _CHECKSUM.unpack_from(data, offset + _HEADER.size)
    if checksum != zlib.crc32(body, zlib.crc32(data[offset : offset + _HEADER.size])):
        return None
    if version > VERSION and path is not None:
        raise DataError(f"{path} has format version {version}, and this gridcep reads up to {VERSION}.")
    return body


def _has_entry_after(data: bytes, offset: int) -> bool:
    while (offset := data.find(_MAGIC, offset + 1)) >= 0:
        if _unframe(data, offset) is not None:
            return True
    return False
