"""The state folder: checkpoints, and the journal of what came after each.

Journal N holds every entry between checkpoints N and N + 1. Two checkpoints are kept with their journals,
so the newer may be torn without loss.

The file `acknowledged` names the newest checkpoint and the length of each journal, so that a start notices
what is gone. It is written after what it names is durable, and before anything is deleted. So a crash can
leave it behind the truth but never ahead, and it needs a sync only when it names a new file.
"""

import fcntl
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gridcep.model.errors import DataError, ProgramError
from gridcep.state.disk import AppendFile, overwrite, replace_durably, sync_folder

_log = logging.getLogger(__name__)

VERSION = 2
_ACKNOWLEDGED = "acknowledged"
# The first version whose folders have that file.
_ACKNOWLEDGED_SINCE = 2
# Its body: for each journal, its number and length; then the newest checkpoint's number, and 0.
_PAIR = struct.Struct("<QQ")
_MAGIC = b"GCEP"
# Magic, version, length of the body; then a checksum of those and the body. Journal entries have it too.
_HEADER = struct.Struct("<4sHQ")
_CHECKSUM = struct.Struct("<I")
_BODY_OFFSET = _HEADER.size + _CHECKSUM.size


def has_checkpoint(folder: Path) -> bool:
    """Also if it had one that is gone: such a folder is not new."""
    record = folder / _ACKNOWLEDGED
    return any(folder.glob("checkpoint-*")) or (record.exists() and record.stat().st_size > 0)


class Store:
    """Holds the folder's lock until it is closed or the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = _lock(folder)
        self._journal: AppendFile | None = None
        self.journal_bytes = 0
        self._newest = max([*self._numbers("checkpoint"), *self._numbers("journal")], default=0)
        self._newest_sound = 0
        self._record = folder / _ACKNOWLEDGED
        # By journal, how many of its bytes are known to be durable.
        self._lengths: dict[int, int] = {}

    def load(self) -> bytes | None:
        """The newest sound checkpoint; None in a new folder. Refuses a folder that has lost something."""
        recorded = self._read_record()
        self._newest = max(self._newest, recorded)
        if not self._newest:
            return None
        for number in range(self._newest, min(self._numbers("checkpoint"), default=self._newest) - 1, -1):
            path = self._path("checkpoint", number)
            data = path.read_bytes() if path.exists() else b""
            if (body := _unframe(data, 0, path)) is not None:
                self._newest_sound = number
                self._refuse_gaps(recorded, version=_HEADER.unpack_from(data)[1])
                self._lengths = dict.fromkeys(self._numbers("journal"), 0) | self._lengths
                return body
            if path.exists() or number != recorded:
                _log.warning("%s is damaged. Falling back to the checkpoint before it and its journal.", path)
        newest = self._path("checkpoint", self._newest)
        raise DataError(
            f"No checkpoint in {self.folder} is sound: {newest.name} is "
            f"{'damaged' if newest.exists() else 'missing'}. Restore the folder, or use a new one."
        )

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
        first, self.journal_bytes = not self.journal_bytes, self.journal_bytes + len(entry)
        # The entry is safe, and an error would have it written twice.
        with suppress(OSError):
            self._lengths[self._newest] = self._journal.size
            self._write_record(durably=first)

    def save(self, checkpoint: bytes) -> None:
        if not self._record.exists():
            self._record.touch()
            sync_folder(self.folder)
        replace_durably(self._path("checkpoint", self._newest + 1), _frame(checkpoint))
        self._close_journal()
        fallback = self._newest_sound
        self._newest = self._newest_sound = self._newest + 1
        self._lengths = {number: length for number, length in self._lengths.items() if number >= fallback}
        self._write_record(durably=True)
        for number in self._numbers("checkpoint"):
            if number not in (fallback, self._newest):
                self._path("checkpoint", number).unlink()
        for number in self._numbers("journal"):
            if number < fallback:
                self._path("journal", number).unlink()

    def close(self) -> None:
        self._close_journal()
        os.close(self._lock)

    def _write_record(self, *, durably: bool) -> None:
        pairs = [*self._lengths.items(), (self._newest_sound, 0)]
        overwrite(self._record, _frame(b"".join(_PAIR.pack(*pair) for pair in pairs)), durably=durably)

    def _read_record(self) -> int:
        """Gives the number of the newest checkpoint, or 0 if that is not known."""
        data = self._record.read_bytes() if self._record.exists() else b""
        if not (body := _unframe(data, 0, self._record)):
            if data:
                _log.warning(
                    "%s is damaged, so this start cannot tell whether input is missing.", self._record
                )
            return 0
        *journals, (newest, _) = _PAIR.iter_unpack(body)
        self._lengths = dict(journals)
        return int(newest)

    def _refuse_gaps(self, recorded: int, version: int) -> None:
        if version >= _ACKNOWLEDGED_SINCE and not self._record.exists():
            raise DataError(
                f"{self._record} is missing, so lost input would go unnoticed. Restore it. "
                "To go on without that check, create it as an empty file."
            )
        faults, loses = [], False
        if recorded and not (path := self._path("checkpoint", recorded)).exists():
            faults.append(f"{path} is missing.")
        for number, length in sorted(self._lengths.items()):
            path = self._path("journal", number)
            if not path.exists():
                faults.append(f"{path} is missing.")
            elif (size := path.stat().st_size) < length:
                faults.append(f"{path} is cut short: it has {size:,} of {length:,} bytes.")
            else:
                continue
            loses = loses or number >= self._newest_sound
        if faults:
            cost = (
                "and lose input that was acknowledged"
                if loses
                else "from the other files, which hold all input"
            )
            raise DataError(
                f"{' '.join(faults)} Restore the folder. Or, to go on {cost}, empty the file {self._record}."
            )

    def _read_journal(self, number: int) -> Iterator[bytes]:
        path = self._path("journal", number)
        data = path.read_bytes()
        offset = 0
        while (entry := _unframe(data, offset, path)) is not None:
            yield entry
            offset += _BODY_OFFSET + len(entry)
        if offset == len(data):
            return
        if number < self._newest or offset < self._lengths.get(number, 0) or _has_entry_after(data, offset):
            raise DataError(
                f"{path} is damaged at byte {offset}, before input that was acknowledged. To go on without "
                "the rest, cut the file to that length, delete the checkpoints and journals after it, and "
                f"empty the file {self._record}."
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
