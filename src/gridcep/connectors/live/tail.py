"""A file that grows by one event a line: JSON lines, or CSV under a header."""

import csv
import logging
import os
import zlib
from pathlib import Path

import msgspec

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LARGEST_MESSAGE, Delivery, Messages, PolledSource, Position
from gridcep.model.errors import Place, ProgramError
from gridcep.model.events import Reject

_log = logging.getLogger(__name__)

_CHUNK = 256 * 1024
# A file is known by its first bytes, which outlast a copy or a move to another disk.
_HEAD = 1024


class TailSource(PolledSource):
    """Takes a line once its newline is written. A file that is replaced or cut is read from its start."""

    def __init__(self, address: Address, stream: str) -> None:
        address.allow(())
        self._path = Path(address.path)
        self._stream = stream
        self._is_csv = self._path.suffix.lower() in (".csv", ".tsv")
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
        place: Position = {"offset": 0, "line": 0, "head": 0, "header": None, "skipping": False}
        offset = self._position.get("offset", 0)
        if os.fstat(descriptor).st_size >= offset and _head(descriptor, offset) == self._position.get("head"):
            place.update(self._position)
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
        if place["skipping"]:
            del lines[0]
        messages = self._gather(lines, place)
        place.update(offset=place["offset"] + len(chunk) - len(rest), skipping=overlong)
        place["head"] = _head(descriptor, place["offset"])
        more = replaced or len(chunk) >= _CHUNK
        return Delivery([messages], place, {"": not more}, more=more)

    def _gather(self, lines: list[bytes], place: Position) -> Messages:
        messages = Messages([])
        for number, line in enumerate(lines, place["line"] + 1):
            if not line.strip():
                continue
            if self._is_csv and place["header"] is None:
                place["header"] = line.decode("utf-8-sig", "replace").strip()
                continue
            try:
                messages.payloads.append(_csv_to_json(line, place["header"]) if self._is_csv else line)
                messages.origins.append(number)
            except (ValueError, csv.Error) as error:
                text = line[:1000].decode(errors="replace")
                messages.unreadable.append(
                    Reject(self._stream, Place(str(self._path), number), str(error), text)
                )
        place["line"] += len(lines)
        return messages


def _head(descriptor: int, offset: int) -> int:
    return zlib.crc32(os.pread(descriptor, min(offset, _HEAD), 0))


def _csv_to_json(line: bytes, header: str) -> bytes:
    names, values = csv.reader([header, line.decode()], delimiter=max(",;\t", key=header.count), strict=True)
    if len(names) != len(values):
        raise ValueError(f"the line has {len(values)} fields, and the header {len(names)}")
    return msgspec.json.encode({n.strip(): value or None for n, value in zip(names, values, strict=True)})
