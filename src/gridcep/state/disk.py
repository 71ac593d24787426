"""Durable writes: files that only grow and that a failed write leaves as they were, and small whole ones."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from gridcep.model.errors import DataError, ProgramError

_BLOCK = 65_536


class AppendFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        sync_path(path.parent)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def moved(self) -> bool:
        """Whether its path now leads elsewhere or nowhere."""
        return not self.path.exists() or self.path.stat().st_ino != os.fstat(self._descriptor).st_ino

    def append(self, data: bytes, *, durably: bool = False) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, memoryview(data)[written:])
            if durably:
                self.sync()
        except OSError as error:
            with suppress(OSError):
                self.cut(self.size - written)
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def read_from(self, offset: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            return stream.read()

    def first_line(self) -> bytes:
        return os.pread(self._descriptor, 16 * _BLOCK, 0).partition(b"\n")[0]

    def whole_lines_from(self, offset: int) -> list[bytes]:
        """Cuts off a last line that a crash left unfinished."""
        *lines, torn = self.read_from(offset).split(b"\n")
        if torn:
            self.cut(self.size - len(torn))
        return lines

    def cut(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        getattr(os, "fdatasync", os.fsync)(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class FolderLock:
    """Held until it is closed or the process ends."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise ProgramError(f"Cannot use {folder} as the state folder: {error.strerror}.") from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise DataError(f"The state folder {folder} is in use: another server holds its lock.") from None

    def close(self) -> None:
        os.close(self._descriptor)


def make_folder(folder: Path) -> None:
    """With its parents, and durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)


def sync_path(path: Path) -> None:
    """Makes a file durable, or a folder's new and renamed entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def overwrite(path: Path, data: bytes) -> None:
    """Writes over the start of a small file. Unlike a rename, that adds nothing to another file's sync."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        if os.pwrite(descriptor, data, 0) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def replace_durably(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    sync_path(path.parent)
