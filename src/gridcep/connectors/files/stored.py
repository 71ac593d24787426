"""The bytes of an input file, which can be read more than once."""

import contextlib
import glob
import io
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from gridcep.model.errors import DataError, Place, suggestion

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\0": "lzma"}
_SPOOL_PIECE = 1 << 20


class StoredFile:
    """Standard input and pipes are first copied to a temporary file."""

    def __init__(self, path: str, member: str | None = None) -> None:
        self.label = "<stdin>" if path == "-" else path
        self.stem = "stdin" if path == "-" else Path(path.removesuffix(".gz")).stem
        self.path, self._member = Path(path), member
        self._spool: IO[bytes] | None = None
        self._reading: io.BufferedReader | None = None
        with self._explained():
            if path == "-":
                self._copy(sys.stdin.buffer)
            elif not self.path.is_file() or path.startswith(("/dev/std", "/dev/fd/")):
                with self.path.open("rb") as pipe:
                    self._copy(pipe)
            self.size = self.path.stat().st_size

    @property
    def position(self) -> int:
        """How far the newest reader has come. Any thread may ask."""
        try:
            return self._reading.raw.tell() if self._reading else 0
        except (ValueError, OSError):
            return self.size

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The content, decompressed if its first bytes call for it."""
        with self._explained(), self.path.open("rb") as raw:
            earlier, self._reading = self._reading, raw
            try:
                start = raw.peek(8)
                name = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
                if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                    from gridcep.formats.archives import unpacked

                    with unpacked(raw, self.label, self._member) as content:
                        yield content
                    return
                if name is None:
                    yield raw
                    return
                module = __import__(name)
                with (
                    self._decompressing(getattr(module, "LZMAError", zlib.error)),
                    module.open(raw) as content,
                ):
                    yield content
            finally:
                self._reading = earlier

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"Cannot read the file: {error.strerror or error}.", Place(self.label)) from None

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    @contextlib.contextmanager
    def _decompressing(self, damage: type[Exception]) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise DataError(
                "The compressed file is cut short: its end is missing.", Place(self.label)
            ) from None
        except damage as error:
            raise DataError(f"The compressed file is damaged: {error}.", Place(self.label)) from None

    def _copy(self, pipe: IO[bytes]) -> None:
        import tempfile

        self._spool = tempfile.NamedTemporaryFile(prefix="gridcep-")  # noqa: SIM115 (lives until close)
        while piece := pipe.read(_SPOOL_PIECE):
            self._spool.write(piece)
        self._spool.flush()
        self.path = Path(self._spool.name)


def expand(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Paths in the order given; those of a glob or a folder in the order of their names."""
    paths: list[str] = []
    for pattern in [os.fspath(each) for each in patterns]:
        path = Path(pattern).expanduser() if pattern.startswith("~/") else Path(pattern)
        if pattern == "-" or (path.exists() and not path.is_dir()):
            paths.append(pattern if pattern == "-" else str(path))
            continue
        search = str(Path(glob.escape(str(path))) / "[!_]*") if path.is_dir() else str(path)
        found = sorted(name for name in glob.glob(search, recursive=True) if Path(name).is_file())  # noqa: PTH207
        found = [name for name in found if not (path.is_dir() and Path(name).name.startswith("."))]
        if not found:
            raise DataError(_why_absent(path), Place(pattern))
        paths += found
    return paths


def _why_absent(path: Path) -> str:
    if path.is_dir():
        return "The folder holds no files."
    if any(mark in str(path) for mark in "*?["):
        return "No file matches this pattern."
    try:
        return "There is no such file." + suggestion(path.name, [each.name for each in path.parent.iterdir()])
    except OSError:
        return "There is no such file."
