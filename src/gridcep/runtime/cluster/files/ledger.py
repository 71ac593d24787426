"""The state folder of a run over files: its checkpoints, and a log of all that was committed up to there."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from gridcep.compat import folders
from gridcep.model.errors import ProgramError
from gridcep.model.state import State, decode, encode
from gridcep.runtime.live.store import has_checkpoint
from gridcep.state.disk import FolderLock, sync_path
from gridcep.state.log import Log
from gridcep.state.store import Checkpoints

_log = logging.getLogger(__name__)


class Ledger:
    """A commit counts once the checkpoint that covers it does."""

    def __init__(self, folder: Path) -> None:
        self._lock, self._folder = FolderLock(folder), folder / "run"
        self._open()
        try:
            if has_checkpoint(folder):
                raise ProgramError(f"{folder} holds the state of a live run. Use another folder for files.")
            if not self.has_checkpoint and (released := folders.run_checkpoint(folder)) is not None:
                self._results.move_end(0)
                for output in folders.run_results(folder, released):
                    self._results.append([encode(output)], durably=True)
                self._checkpoints.commit(encode(released), self._results.end)
            folders.delete_run(folder)
        except BaseException:
            self.close()
            raise

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._checkpoints.numbers())

    def peek(self) -> State | None:
        """The checkpoint, of whichever run."""
        return self._checkpoints.load()

    def load(self, saved: State | None, fingerprint: str) -> State | None:
        """The checkpoint that `peek` gave, if it is of this very run. Otherwise the folder is cleared."""
        if saved is None or saved["fingerprint"] != fingerprint:
            if saved is not None:
                _log.warning("%s is of another program or other files. Starting afresh.", self._folder)
            self.clear()
            return None
        return saved

    def commits(self) -> Iterator[State]:
        return (decode(record) for _, record in self._results.read(0, self._committed))

    def commit(self, fingerprint: str, checkpoint: State, output: State) -> None:
        if self._results.end != self._committed:
            self._results.move_end(self._committed)
        self._results.append([encode(output)], durably=True)
        self._checkpoints.commit(encode({**checkpoint, "fingerprint": fingerprint}), self._results.end)
        self._checkpoints.prune()

    def clear(self) -> None:
        self._results.close()
        # The oldest first and the results last, so that what a crash leaves is whole.
        for number in self._checkpoints.numbers():
            self._checkpoints.path(number).unlink()
            sync_path(self._folder)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._open()

    def close(self) -> None:
        self._results.close()
        self._lock.close()

    @property
    def _committed(self) -> int:
        return self._checkpoints.newest.position or 0

    def _open(self) -> None:
        self._checkpoints, self._results = Checkpoints(self._folder), Log(self._folder, "results-")
