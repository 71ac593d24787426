"""A text file as blocks of whole lines in valid UTF-8."""

import codecs
import contextlib
import io
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gridcep.formats.chunks import BLOCK_BYTES, SAMPLE_BYTES, Content, Fault
from gridcep.formats.values.arrays import Longs

MAX_LINE_BYTES = 1 << 20

_KEPT_OF_LONG_LINE = 1000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Bytes that cp1252 lacks, or that are far likelier to be damage than to be its rarest letters.
_NOT_CP1252 = rb"[\x81\x8d\x8f\x90\x9d\xfe\xff]|[\x80-\xff]{4}"


@dataclass(frozen=True)
class Block:
    """Each line ends with a newline. Those that could not be read are blank, and are listed in `faults`."""

    data: bytes
    first_line: int
    line_count: int
    faults: list[Fault]
    last: bool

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
        marked = next((name for bom, name in _BOMS if start.startswith(bom)), None)
        self._encoding = marked or encoding or _wide_encoding(start)
        self._returns_only = False
        with self.open() as stream:
            self.start: bytes = stream.read(SAMPLE_BYTES)
        if self.start.count(b"\r") > 2 * self.start.count(b"\n") + self.start.endswith(b"\r\n"):
            self._returns_only = b"\r\r\n" not in self.start

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The content in UTF-8, which may be invalid, without a byte order mark."""
        with self.stored.open() as stream:
            if self._encoding not in (None, "utf-8") or self._returns_only:
                stream = io.BufferedReader(_Transcoder(stream, self._encoding or "utf-8", self._returns_only))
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
                faults: list[Fault] = []
                if _may_hold_long_line(data) or not _is_utf8(data):
                    data = b"\n".join(self._mend_lines(data, line, faults))
                count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                yield Block(data, line, count, faults, not stream.peek(1))
                line += count

    def as_utf8(self, line: bytes) -> bytes | None:
        if _is_utf8(line):
            return line
        if self._is_cp1252 and not re.search(_NOT_CP1252, line):
            return line.decode("cp1252").encode()
        return None

    @cached_property
    def _is_cp1252(self) -> bool:
        """Whether bytes that are not UTF-8 far outnumber, in the whole file, the letters that are."""
        if self._encoding:
            return False
        balance = 0
        with self.open() as stream:
            while data := stream.read(BLOCK_BYTES) + stream.readline(MAX_LINE_BYTES):
                if not data.isascii():
                    text = data.decode(errors="ignore")
                    letters = len(text) - len(text.encode("ascii", errors="ignore"))
                    balance += len(data) - len(text.encode()) - 2 * letters
        return balance > 0

    def _mend_lines(self, data: bytes, first_line: int, faults: list[Fault]) -> Iterator[bytes]:
        for number, line in enumerate(data.split(b"\n"), first_line):
            if len(line) > MAX_LINE_BYTES:
                cause = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
                faults.append(Fault(number, cause, shown(line[:_KEPT_OF_LONG_LINE])))
                yield b""
            elif (mended := self.as_utf8(line)) is None:
                cause = f"the line has bytes that are not {self._encoding or 'UTF-8'}; see --encoding"
                faults.append(Fault(number, cause, shown(line)))
                yield b""
            else:
                yield mended


class _Transcoder(io.RawIOBase):
    """Undecodable bytes become invalid UTF-8, so that their line is rejected like any other."""

    def __init__(self, stream: Any, encoding: str, returns_only: bool) -> None:
        codecs.register_error("gridcep-invalid", lambda error: ("\udcff", getattr(error, "end", 0)))
        errors = "surrogateescape" if encoding == "utf-8" else "gridcep-invalid"
        if encoding in ("utf-16", "utf-32") and not stream.peek(4).startswith(
            tuple(bom for bom, _ in _BOMS[:4])
        ):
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


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16 without a mark shows in every second byte being zero."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) * 3 < len(start) or min(even, odd) * 10 >= max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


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
