"""Files that appear whole or not at all, and the file of rejected rows."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import msgspec

from gridcep.model.errors import DataError, Place, ProgramError
from gridcep.model.events import Reject


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose bytes replace the file only if the block ends without an exception.

    A device or pipe is written directly, a link is followed, and a name that ends in ".gz" is compressed.
    """
    path = Path(path)
    with contextlib.ExitStack() as stack:
        with _explained(path):
            stream = stack.enter_context(path.open("ab") if _is_special(path) else _replacement(path))
        if path.suffix.lower() == ".gz":
            import gzip

            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        yield stream
        with _explained(path):
            stack.close()


def refuse_overwriting(read: Iterable[Path | None], written: Iterable[Path | None]) -> None:
    sources = [source for source in read if source is not None and source.is_file()]
    for path in written:
        if path is not None and path.is_file() and any(map(path.samefile, sources)):
            raise ProgramError(f"This run reads {path}, so it cannot also write it. Choose another path.")


class RejectWriter:
    """One JSON object for each rejected row, or one CSV record if `format` is "csv"."""

    def __init__(self, stream: BinaryIO, format: str | None = "jsonl") -> None:
        self._stream = stream
        self._as_csv = format == "csv"
        if self._as_csv:
            stream.write(b"stream,file,line,cause,text\n")

    def write(self, reject: Reject) -> None:
        fields = {
            "stream": reject.stream,
            "file": reject.place.file.encode(errors="backslashreplace").decode(),
            "line": reject.place.line,
            "cause": reject.cause,
            "text": reject.text.encode(errors="backslashreplace").decode(),
        }
        if self._as_csv:
            self._stream.write(",".join(_csv_field(str(value)) for value in fields.values()).encode() + b"\n")
        else:
            self._stream.write(msgspec.json.encode(fields) + b"\n")


def _csv_field(text: str) -> str:
    if text.isalnum():
        return text
    guard = "'" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def _is_special(path: Path) -> bool:
    # /dev/stdout may lead to a regular file, which the shell has open and which must not be replaced.
    names_descriptor = str(path.absolute()).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return names_descriptor or (path.exists() and not path.is_file())


@contextlib.contextmanager
def _replacement(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"Cannot write the file: {error.strerror or error}.", Place(str(path))) from None
