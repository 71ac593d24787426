"""A file that grows by one event a line: JSON lines, or delimited text."""

import logging
import os
import zlib
from codecs import BOM_UTF8
from dataclasses import replace
from pathlib import Path

import msgspec

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Delivery, Messages, PolledSource, Position
from gridcep.formats.chunks import SAMPLE_BYTES
from gridcep.formats.csv_messages import layout_of
from gridcep.formats.dialect import SNIFFED_LINES
from gridcep.formats.json_records import is_json
from gridcep.formats.messages import LARGEST_MESSAGE
from gridcep.formats.options import ReadOptions
from gridcep.formats.values.conversion import find_name
from gridcep.formats.values.events import stored_fields
from gridcep.model.errors import ProgramError
from gridcep.plan.basic import Source

_log = logging.getLogger(__name__)

_CHUNK = 256 * 1024
# A file is known by its first bytes, which outlast a copy or a move to another disk.
_HEAD = 1024
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
# So many lines without a table are taken as they are, and so rejected, instead of waited on.
_TITLE_LINES = 20


class TailSource(PolledSource):
    """Takes a line once its newline is written. A file that is replaced or cut is read from its start."""

    def __init__(
        self, address: Address, source: Source, options: ReadOptions, format: str | None = None
    ) -> None:
        """Without a `format`, the content says whether it is JSON or CSV."""
        address.allow(())
        self._path = Path(address.path)
        self._options, self._format = options, format
        self._names = tuple(column.name for column in stored_fields(source))
        self._is_declared = source.declared
        self._forget_layout()
        self._descriptor: int | None = None
        if self._path.exists() and not self._path.is_file():
            raise ProgramError(f"{self._path} is not a regular file, so serve cannot follow it.")
        if address.path == "-" or self._path.suffix.lower() in (".parquet", ".gz", ".zst", ".bz2", ".arrow"):
            raise ProgramError(
                f"serve follows JSON lines or CSV files. To play a file, use replay:{address}."
            )

    def open(self, position: Position) -> None:
        self._position = position
        if not self._path.exists():
            _log.warning("%s does not exist yet. Waiting for it.", self._path)

    def poll(self) -> Delivery:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDONLY)
            return self._read(self._descriptor)
        except FileNotFoundError:
            return Delivery(caught_up={"": True})
        except OSError as error:
            raise ProgramError(f"Cannot read {self._path}: {error.strerror}.") from None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _read(self, descriptor: int) -> Delivery:
        place: Position = {"offset": 0, "line": 0, "head": 0, "skipping": False}
        offset = self._position.get("offset", 0)
        if os.fstat(descriptor).st_size >= offset and _head(descriptor, offset) == self._position.get("head"):
            place.update(self._position)
        if not place["offset"]:
            self._forget_layout()
        # Asked before reading, so that what was written last to the old file is not missed.
        replaced = self._path.exists() and self._path.stat().st_ino != os.fstat(descriptor).st_ino
        chunk = os.pread(descriptor, _CHUNK, place["offset"])
        if len(chunk) == _CHUNK and b"\n" not in chunk:
            chunk = os.pread(descriptor, LARGEST_MESSAGE + 1, place["offset"])
        *lines, rest = chunk.split(b"\n")
        overlong = len(rest) > LARGEST_MESSAGE
        if replaced and rest and not lines and not overlong:
            # Its newline will never come.
            lines, rest = [rest], b""
        if not lines and not overlong:
            if replaced:
                self.close()
            return Delivery(caught_up={"": not replaced})
        if overlong:
            lines, rest = [rest], b""
        if not self._learn_layout(descriptor, place["line"] + len(lines)) and not (replaced or overlong):
            return Delivery(caught_up={"": True})
        if place["skipping"]:
            del lines[0]
        messages = self._gather(lines, place)
        place.update(offset=place["offset"] + len(chunk) - len(rest), skipping=overlong)
        place["head"] = _head(descriptor, place["offset"])
        more = replaced or len(chunk) >= _CHUNK
        return Delivery([messages], place, {"": not more}, more=more)

    def _forget_layout(self) -> None:
        self._blank, self._skip_lines, self._lines_seen = Messages([]), 0, 0

    def _learn_layout(self, descriptor: int, lines: int) -> bool:
        """Looks at a young file's start again whenever it has doubled. False while it shows no row."""
        if self._lines_seen and (lines < 2 * self._lines_seen or self._lines_seen >= SNIFFED_LINES):
            return True
        head = os.pread(descriptor, SAMPLE_BYTES, 0)
        if b"\n" not in head:
            head = os.pread(descriptor, LARGEST_MESSAGE, 0)
        head = head[: head.rfind(b"\n") + 1]
        is_csv = self._path.suffix.lower() not in _JSON_ENDINGS and not is_json(head.removeprefix(BOM_UTF8))
        if head and (self._format == "csv" if self._format else is_csv):
            layout, rows = layout_of(head, str(self._path), self._options)
            dialect = layout.dialect
            named = any(find_name(name, dialect.names) for name in self._names)
            if not (rows and (named or len(dialect.names) > 1)) and lines < _TITLE_LINES:
                return False
            if not (dialect.header or self._options.columns) and self._is_declared:
                layout, _ = layout_of(head, str(self._path), replace(self._options, columns=self._names))
            if layout.dialect.names:
                self._blank = Messages([], format="csv", schema=msgspec.msgpack.encode(layout))
                self._skip_lines = layout.dialect.skip_lines
        self._lines_seen = lines if head else 0
        return True

    def _gather(self, lines: list[bytes], place: Position) -> Messages:
        first = place["line"] + 1
        place["line"] += len(lines)
        numbers = list(range(first, first + len(lines)))
        if first <= self._skip_lines or not all(map(bytes.strip, lines)):
            numbers = [n for n in numbers if n > self._skip_lines and lines[n - first].strip()]
            lines = [lines[number - first] for number in numbers]
        return msgspec.structs.replace(self._blank, payloads=lines, origins=numbers)


def _head(descriptor: int, offset: int) -> int:
    return zlib.crc32(os.pread(descriptor, min(offset, _HEAD), 0))
