"""The state folder of a run over files: its last checkpoint, and all that was committed up to there."""

import logging
import struct
from collections.abc import Iterator
from pathlib import Path

from gridcep.model.errors import DataError, ProgramError
from gridcep.model.state import State, seal, unseal
from gridcep.runtime.live.store import Store
from gridcep.state.disk import AppendFile, replace_durably

_log = logging.getLogger(__name__)

_VERSION = 3
_CHECKPOINT, _COMMIT = "run checkpoint", "run commit"
_LENGTH = struct.Struct("<Q")


class Ledger:
    """A commit counts once the checkpoint that covers it has been renamed into place."""

    def __init__(self, folder: Path) -> None:
        self._lock = Store(folder)
        if self._lock.load() is not None:
            self._lock.close()
            raise ProgramError(f"{folder} holds the state of a live run. Use another folder for files.")
        self._path = folder / "run-checkpoint"
        self._commits = AppendFile(folder / "run-results")

    @property
    def has_checkpoint(self) -> bool:
        return self._path.exists()

    def peek(self) -> State | None:
        """The checkpoint, of whichever run."""
        return unseal(self._path.read_bytes(), _CHECKPOINT, _VERSION) if self._path.exists() else None

    def load(self, saved: State | None, fingerprint: str) -> State | None:
        """The checkpoint that `peek` gave, if it is of this very run. Otherwise the folder is cleared."""
        if saved is None or saved["fingerprint"] != fingerprint:
            if saved is not None:
                _log.warning("%s is of another program or other files. Starting afresh.", self._path)
            self.clear()
            return None
        if self._commits.size < saved["committed"]:
            raise DataError(f"{self._commits.path} is cut short. Use a new state folder.")
        self._commits.cut(saved["committed"])
        return saved

    def commits(self) -> Iterator[State]:
        with self._commits.path.open("rb") as stream:
            while header := stream.read(_LENGTH.size):
                length = min(_LENGTH.unpack(header)[0], self._commits.size)
                yield unseal(stream.read(length), _COMMIT, _VERSION)

    def commit(self, fingerprint: str, checkpoint: State, output: State) -> None:
        entry = seal(output, _COMMIT, _VERSION)
        self._commits.append(_LENGTH.pack(len(entry)) + entry, durably=True)
        saved = {**checkpoint, "fingerprint": fingerprint, "committed": self._commits.size}
        replace_durably(self._path, seal(saved, _CHECKPOINT, _VERSION))

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._commits.cut(0)

    def close(self) -> None:
        self._commits.close()
        self._lock.close()
