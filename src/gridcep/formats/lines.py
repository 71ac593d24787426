"""A text file as blocks of whole lines in valid UTF-8."""

import codecs
import contextlib
import io
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gridcep.formats.chunks import SAMPLE_BYTES, Content, Fault
from gridcep.formats.values.arrays import Longs
from gridcep.model.encodings import OR_WINDOWS, encoding_of

MAX_LINE_BYTES = 1 << 20

_KEPT_OF_LONG_LINE = 1000
_GUESSED = (
    "It is not UTF-8, and was read as Windows-1252 (cp1252). "
    "If its letters come out wrong, set --encoding, such as --encoding cp1250 for Central Europe."
)
_INVALID = "gridcep-invalid"
codecs.register_error(_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Block:
    """Each line ends with a newline. Those that could not be read are blank, and are listed in `faults`."""

    data: bytes
    first_line: int
    line_count: int
    faults: list[Fault]
    last: bool
    # Whether some bytes were not UTF-8, and were read as Windows-1252.
    guessed: bool = False

    @cached_property
    def bounds(self) -> Longs:
        """Where each line starts, and the last ends."""
        ends = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord("\n")) + 1
        return np.concatenate(([0], ends))

    def lines(self, start: int, stop: int) -> bytes:
        """Counted from the block's start."""
        return self.data[self.bounds[start] : self.bounds[stop]]


def shown(line: bytes) -> str:
    return line.decode(errors="backslashreplace").rstrip("\r\n")


class TextFile:
    def __init__(self, stored: Content, start: bytes, encoding: str | None) -> None:
        self.stored = stored
        is_marked = start.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE))
        found = encoding_of(start) if start[:4].strip(b"\0") else "utf-8"
        # None is UTF-8, with Windows-1252 for what is not.
        self.encoding = (
            found if is_marked or (found != "utf-8" and encoding in (None, found[:6])) else encoding
        )
        self.notes: list[str] = []
        if not (self.encoding or "utf").startswith("utf"):
            self.notes.append(f"It was read as {self.encoding}.")
        self._returns_only = False
        with self.open() as stream:
            self.start: bytes = stream.read(SAMPLE_BYTES)
        if self.start.count(b"\r") > 2 * self.start.count(b"\n") + self.start.endswith(b"\r\n"):
            self._returns_only = b"\r\r\n" not in self.start

    def note_guess(self) -> None:
        if _GUESSED not in self.notes:
            self.notes.append(_GUESSED)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The content in UTF-8, which may be invalid, without a byte order mark."""
        with self.stored.open() as stream:
            if self.encoding not in (None, "utf-8") or self._returns_only:
                stream = io.BufferedReader(_Transcoder(stream, self.encoding or "utf-8", self._returns_only))
            if stream.peek(3).startswith(codecs.BOM_UTF8):
                stream.read(3)
            yield stream

    def blocks(self, size: int, skip_lines: int = 0) -> Generator[Block, None, None]:
        with self.open() as stream:
            for _ in range(skip_lines):
                _read_line(stream)
            line = skip_lines + 1
            while data := stream.read(size):
                if not data.endswith(b"\n"):
                    data += _read_line(stream)
                block = _checked(data, line, self.encoding, not stream.peek(1))
                if block.guessed:
                    self.note_guess()
                yield block
                line += block.line_count


def block_of(data: bytes, first_line: int, encoding: str | None) -> Block:
    """Whole lines that came as messages."""
    if encoding not in (None, "utf-8"):
        data = data.decode(encoding or "", _INVALID).encode(errors="surrogateescape")
    return _checked(data.removeprefix(codecs.BOM_UTF8), first_line, encoding, last=True)


def as_utf8(line: bytes, encoding: str | None) -> bytes | None:
    try:
        return line if line.isascii() else line.decode(errors="strict" if encoding else OR_WINDOWS).encode()
    except UnicodeDecodeError:
        return None


def _checked(data: bytes, first_line: int, encoding: str | None, last: bool) -> Block:
    faults: list[Fault] = []
    guessed = False
    if _may_hold_long_line(data) or not _is_utf8(data):
        lines = data.split(b"\n")
        for at, line in enumerate(lines):
            if len(line) > MAX_LINE_BYTES:
                cause = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
                faults.append(Fault(first_line + at, cause, shown(line[:_KEPT_OF_LONG_LINE])))
                lines[at] = b""
            elif (mended := as_utf8(line, encoding)) is None:
                cause = f"the line has bytes that are not {encoding or 'UTF-8'}; see --encoding"
                faults.append(Fault(first_line + at, cause, shown(line)))
                lines[at] = b""
            else:
                lines[at], guessed = mended, guessed or mended != line
        data = b"\n".join(lines)
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return Block(data, first_line, count, faults, last, guessed)


class _Transcoder(io.RawIOBase):
    """Undecodable bytes become invalid UTF-8, so that their line is rejected like any other."""

    def __init__(self, stream: Any, encoding: str, returns_only: bool) -> None:
        errors = "surrogateescape" if encoding == "utf-8" else _INVALID
        if encoding in ("utf-16", "utf-32") and encoding_of(stream.peek(4)) != encoding:
            encoding += "-le"
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=returns_only)
        self._stream = stream
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            piece = self._stream.read(SAMPLE_BYTES)
            text = self._decoder.decode(piece, final=not piece)
            if not (piece or text):
                return 0
            self._ready = io.BytesIO(text.encode(errors="surrogateescape"))
        return count


def _read_line(stream: Any) -> bytes:
    """Keeps only enough of an over-long line to show that it is one."""
    line: bytes = stream.readline(MAX_LINE_BYTES + 1)
    rest = line
    while rest and not rest.endswith(b"\n"):
        rest = stream.readline(MAX_LINE_BYTES)
    return line if line.endswith(b"\n") else line + b"\n"


def _may_hold_long_line(data: bytes) -> bool:
    half = MAX_LINE_BYTES // 2
    return any(data.find(b"\n", start, start + half) < 0 for start in range(0, len(data), half))


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
