"""Checkpoints in a folder: a small manifest each, and one log of the parts that they share.

A part is a batch of rows of large state. It is written once, and later manifests name it for as long as it
holds. A checkpoint counts once its manifest has been renamed into place, which follows the sync of its parts.
The one before it is kept with its parts, so the newer may be torn without loss.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gridcep.model.errors import DataError
from gridcep.model.events import Batch
from gridcep.model.state import (
    State,
    batch_from_bytes,
    batch_to_bytes,
    decode,
    seal,
    unseal,
)
from gridcep.model.time import FOREVER
from gridcep.state import log
from gridcep.state.capture import attach
from gridcep.state.disk import make_folder, replace_durably
from gridcep.state.log import HEADER_BYTES, Log

_log = logging.getLogger(__name__)

VERSION = 2
_KIND = "checkpoint"
# A part's record ends with its name, so that no manifest takes a later record in the same place for it.
_NAME_BYTES = 8


class _LaterFormat(DataError):
    """Not damage, so nothing falls back."""


@dataclass(frozen=True)
class Checkpoint:
    number: int = 0
    # Where the log that goes with it ended. None if it is of a released format, which had its own.
    position: int | None = None
    # The offset of the first part that it needs.
    first_part: int = 0


class Checkpoints:
    """`load` comes first. One thread at a time may use it.

    `released` gives the state in a file of an earlier format, and None for any other.
    """

    def __init__(self, folder: Path, released: Callable[[bytes], State | None] = lambda _: None) -> None:
        self.folder, self._released = folder, released
        self.newest = self.fallback = Checkpoint()
        self._highest = max(self.numbers(), default=0)
        self._parts = Log(folder, "parts-")
        # By name, each part's offset and end.
        self._places: dict[int, tuple[int, int]] = {}

    def load(self, expected: int = 0) -> State | None:
        """The newest that is sound; None if there has never been one. `expected` is known to have existed."""
        self._highest = max(self._highest, expected)
        if not self._highest:
            return None
        faults = []
        for number in sorted({*self.numbers(), self._highest}, reverse=True):
            try:
                saved = self._load(number)
            except _LaterFormat:
                raise
            except DataError as error:
                faults.append(str(error))
            else:
                for fault in faults:
                    _log.warning("%s Falling back to the checkpoint before it.", fault)
                return saved
        raise DataError(
            f"No checkpoint in {self.folder} is sound. {faults[0]} Restore the folder, or use a new one."
        )

    def read(self, name: int) -> Batch:
        return batch_from_bytes(self._record(name))

    def write(self, name: int, rows: Batch) -> None:
        """A part, for the next checkpoint. Names are random, so that none comes twice."""
        self._append(name, batch_to_bytes(rows) + name.to_bytes(_NAME_BYTES, "little"))

    def commit(self, state: bytes, position: int, parts: Collection[int] = ()) -> None:
        """`state` is encoded. After an OSError it may be called again."""
        self._places = {name: self._places[name] for name in parts}
        if parts:
            self._compact()
            self._parts.sync()
        places = [[name, *place] for name, place in self._places.items()]
        manifest = {"version": VERSION, "state": state, "parts": places, "position": position}
        make_folder(self.folder)
        replace_durably(self.path(self._highest + 1), seal(manifest, _KIND, VERSION))
        self._highest += 1
        self.fallback, self.newest = self.newest, Checkpoint(self._highest, position, self._first_part())

    def prune(self) -> None:
        """Deletes what neither the newest checkpoint nor the one before it needs."""
        for number in self.numbers():
            if number not in (self.fallback.number, self.newest.number):
                self.path(number).unlink()
        self._parts.release(min(self.fallback.first_part, self.newest.first_part))

    def numbers(self) -> list[int]:
        found = self.folder.glob(f"{_KIND}-{'[0-9]' * 10}")
        return sorted(int(path.name.removeprefix(f"{_KIND}-")) for path in found)

    def path(self, number: int) -> Path:
        return self.folder / f"{_KIND}-{number:010}"

    def close(self) -> None:
        self._parts.close()

    def _load(self, number: int) -> State:
        if not (path := self.path(number)).exists():
            raise DataError(f"{path} is missing.")
        if (saved := self._released(data := path.read_bytes())) is not None:
            self.newest, self._places = Checkpoint(number), {}
            return saved
        manifest: State = {}
        with suppress(DataError):
            manifest = unseal(data, _KIND, FOREVER)
        # The checksum covers only the version inside.
        if not data.startswith(f"gridcep {_KIND} {manifest.get('version')} ".encode()):
            raise DataError(f"{path} is damaged.")
        if (version := manifest["version"]) > VERSION:
            raise _LaterFormat(
                f"{path} has format version {version}, and this gridcep reads up to {VERSION}."
            )
        self._places = {name: (offset, end) for name, offset, end in manifest["parts"]}
        # Now, since a restore that has begun cannot fall back.
        for name in self._places:
            self._record(name)
        self.newest = Checkpoint(number, manifest["position"], self._first_part())
        return attach(decode(manifest["state"]), self.read)

    def _record(self, name: int) -> bytes:
        offset, end = self._places[name]
        _, record = next(self._parts.read(offset, end))
        if int.from_bytes(record[-_NAME_BYTES:], "little") != name:
            raise DataError(f"The parts in {self.folder} are not those of the checkpoint.")
        return record

    def _append(self, name: int, record: bytes) -> None:
        offset = self._parts.end
        # Little may be left unsynced, or the journal's next sync would wait for it.
        is_full = offset + len(record) - self._parts.starts[-1] >= log.SEGMENT_BYTES
        self._parts.append([record], durably=is_full)
        self._places[name] = (offset, offset + HEADER_BYTES + len(record))

    def _compact(self) -> None:
        """Moves old parts to the end, so that they do not keep the dead ones after them on disk."""
        needed = sum(end - offset for offset, end in self._places.values())
        floor = self._parts.end - 2 * needed - log.SEGMENT_BYTES
        for name in [name for name, (offset, _) in self._places.items() if offset < floor]:
            self._append(name, self._record(name))

    def _first_part(self) -> int:
        return min((offset for offset, _ in self._places.values()), default=self._parts.end)
