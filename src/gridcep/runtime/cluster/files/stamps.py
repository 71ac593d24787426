"""Tells whether two nodes see one file or two of the same name. All of this runs on the nodes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG

from gridcep.connectors.files.stored import expand
from gridcep.model.errors import DataError, Place

_PROBE_BYTES = 16 * 1024
_PROBES = 4


@dataclass(frozen=True)
class Stamp:
    # The same on every node: it keeps a leading "~/".
    name: str
    path: str = field(compare=False)
    size: int
    changed: int
    inode: int
    # Of a few stretches of the file. A pipe, which cannot be looked into, has none.
    sample: str
    # Of all of it. Only worked out where some node has what may be a copy.
    digest: str = field(default="", compare=False)

    def resembles(self, other: "Stamp") -> bool:
        return (self.name, self.size, self.sample) == (other.name, other.size, other.sample)

    def has_content_of(self, other: "Stamp") -> bool:
        if not self.resembles(other):
            return False
        return self.digest == other.digest if self.digest and other.digest else self.changed == other.changed


def look(patterns: Sequence[str]) -> list[list[Stamp] | DataError]:
    """For each pattern its files, or why there are none."""
    found: list[list[Stamp] | DataError] = []
    for pattern in patterns:
        try:
            paths = expand([pattern])
        except DataError as absence:
            found.append(absence)
            continue
        home = f"{Path('~').expanduser()}{os.sep}" if pattern.startswith("~/") else None
        found.append([_stamp(path if home is None else f"~/{path.removeprefix(home)}") for path in paths])
    return found


def digest_of(name: str) -> str:
    try:
        with _path(name).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"Cannot read the file: {error.strerror}.", Place(name)) from None


def is_here(stamp: Stamp) -> bool:
    """Whether this node has that very file, which may have grown since, or a copy of it."""
    path = _path(stamp.name)
    try:
        stat = path.stat()
        if not S_ISREG(stat.st_mode) or not stamp.sample:
            return not stamp.sample and stat.st_ino == stamp.inode
        if stat.st_size < stamp.size or _sample(path, stamp.size) != stamp.sample:
            return False
    except OSError:
        return False
    if stat.st_size > stamp.size:
        return stat.st_ino == stamp.inode
    if stat.st_mtime_ns == stamp.changed and (stat.st_ino == stamp.inode or not stamp.digest):
        return True
    return bool(stamp.digest) and digest_of(stamp.name) == stamp.digest


def _path(name: str) -> Path:
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _stamp(name: str) -> Stamp:
    """A file that may not be read is found all the same, so that opening it says what is wrong."""
    path = _path(name)
    stat, sample = path.stat(), ""
    if S_ISREG(stat.st_mode) and os.access(path, os.R_OK):
        sample = _sample(path, stat.st_size)
    return Stamp(name, str(path), stat.st_size, stat.st_mtime_ns, stat.st_ino, sample)


def _sample(path: Path, size: int) -> str:
    hashed, length = hashlib.sha256(), min(size, _PROBE_BYTES)
    with path.open("rb") as stream:
        for start in sorted({(size - length) * probe // (_PROBES - 1) for probe in range(_PROBES)}):
            stream.seek(start)
            hashed.update(stream.read(length))
    return hashed.hexdigest()[:32]
