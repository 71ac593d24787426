"""A server's state folder: its checkpoints, and the journal of what came after the older of them.

The file `acknowledged` names the newest checkpoint, and the journal's files and end, so that a start notices
what is gone. It is written after what it names is durable, and before anything is deleted. So a crash can
leave it behind the truth but never ahead, and it needs a sync only when it names a new file.
"""

import logging
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from threading import Lock

import msgspec

from gridcep.compat import folders
from gridcep.model.errors import DataError
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.state.disk import FolderLock, overwrite, sync_path
from gridcep.state.log import Log
from gridcep.state.store import Checkpoints

_log = logging.getLogger(__name__)

_ACKNOWLEDGED = "acknowledged"


class _Acknowledged(msgspec.Struct):
    checkpoint: int = 0
    # Where each of the journal's files starts, and then where the last ends.
    journal: list[int] = []


def has_checkpoint(folder: Path) -> bool:
    """Also if it had one that is gone: such a folder is not new."""
    record = folder / _ACKNOWLEDGED
    return any(folder.glob("checkpoint-*")) or (record.exists() and record.stat().st_size > 0)


class Store:
    """Holds the folder's lock until it is closed. `save` may run on another thread than the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = FolderLock(folder)
        self.checkpoints = Checkpoints(folder, folders.checkpoint)
        self._journal = Log(folder, "journal-")
        # The rows of tables that the journal refers to. And how far it had used them, at its positions.
        self._tables, self._tables_used = Log(folder, "tables-"), deque[tuple[int, int]]()
        self._record, self._recording = folder / _ACKNOWLEDGED, Lock()
        # The journal must be whole from here on, and the start of the last file that is durably recorded.
        self._floor, self._recorded_start = 0, -1
        self._synced, self._unsynced, self._has_failed = self._journal.end, list[bytes](), False

    @property
    def position(self) -> int:
        return self._journal.end

    @property
    def is_synced(self) -> bool:
        return not self._unsynced

    def load(self) -> State | None:
        """The newest sound checkpoint; None in a new folder. Refuses a folder that has lost something."""
        recorded = self._read_record()
        has_journal = any(self.folder.glob("journal-*"))
        if (saved := self.checkpoints.load(recorded.checkpoint or int(has_journal))) is not None:
            self._refuse_gaps(recorded)
            if self._journal.end < self._replay_from:
                self._journal.move_end(self._replay_from)
                self._synced = self._replay_from
            self._floor = recorded.journal[0] if recorded.journal else self._journal.starts[-1]
        return saved

    def entries(self) -> Iterator[bytes]:
        """What was journalled after the checkpoint that `load` gave."""
        journal, newest, offset = self._journal, self.checkpoints.newest, self._replay_from
        if newest.position is None:
            yield from folders.journal(self.folder, newest.number)
        # File by file, since the user may have chosen to go on without one.
        for start in journal.starts:
            end = journal.end if start == journal.starts[-1] else start + journal.path(start).stat().st_size
            if start > offset:
                _log.warning("Going on without the input that came before %s.", journal.path(start))
            if end > offset:
                try:
                    yield from (entry for _, entry in journal.read(max(start, offset), end))
                except DataError as error:
                    raise self._damaged(str(error)) from None
                offset = end

    def append(self, entry: bytes) -> None:
        """It outlasts the process at once, and a loss of power after `sync`."""
        self._journal.append([entry])
        self._unsynced.append(entry)

    def sync(self) -> None:
        if self._has_failed:
            # The kernel may have dropped what it could not write, and would not say so again.
            self._journal.move_end(self._synced)
            self._journal.append(self._unsynced)
        self._has_failed = True
        self._journal.sync()
        self._has_failed, self._synced, self._unsynced = False, self._journal.end, []
        # The entries are safe, and nothing need wait for this.
        with suppress(OSError):
            self._write_record(durably=self._journal.starts[-1] != self._recorded_start)

    def write_table(self, rows: bytes) -> int:
        """On any thread, but on one at a time. Gives their place, at which they are durable."""
        place = self._tables.end
        try:
            self._tables.append([rows], durably=True)
        except OSError as error:
            raise DataError(f"Cannot write {error.filename or self.folder}: {error.strerror}.") from None
        return place

    def read_table(self, place: int) -> bytes:
        return next(self._tables.read(place, FOREVER))[1]

    def note_tables_used(self) -> None:
        """No later entry will refer to those that are written by now."""
        self._tables_used.append((self.position, self._tables.end))

    def save(self, state: bytes, position: int, parts: Collection[int] = ()) -> None:
        """A checkpoint that was taken when the journal was synced up to `position`."""
        if not self._record.exists():
            self._record.touch()
            sync_path(self.folder)
        self.checkpoints.commit(state, position, parts)
        fallback = self.checkpoints.fallback.position
        self._floor = max(self._floor, fallback or 0)
        self._write_record(durably=True)
        self.checkpoints.prune()
        if fallback is not None:
            self._journal.release(fallback)
            while self._tables_used and self._tables_used[0][0] <= fallback:
                self._tables.release(self._tables_used.popleft()[1])
            folders.delete_journals(self.folder)

    def close(self) -> None:
        self._journal.close()
        self._tables.close()
        self.checkpoints.close()
        self._lock.close()

    @property
    def _replay_from(self) -> int:
        return self.checkpoints.newest.position or 0

    def _write_record(self, *, durably: bool) -> None:
        with self._recording:
            synced = self._synced
            bounds = [*(start for start in self._journal.starts if start <= synced), synced]
            needed = [start for start, end in pairwise(bounds) if end > self._floor]
            text = msgspec.json.encode(_Acknowledged(self.checkpoints.newest.number, [*needed, bounds[-1]]))
            overwrite(self._record, b"%08x%b\n" % (zlib.crc32(text), text))
        if durably:
            sync_path(self._record)
            self._recorded_start = bounds[-2]

    def _read_record(self) -> _Acknowledged:
        line = self._record.read_bytes().partition(b"\n")[0] if self._record.exists() else b""
        if line[:8] == b"%08x" % zlib.crc32(line[8:]):
            return msgspec.json.decode(line[8:], type=_Acknowledged)
        if line:
            _log.warning("%s is damaged, so this start cannot tell whether input is missing.", self._record)
        return _Acknowledged()

    def _refuse_gaps(self, recorded: _Acknowledged) -> None:
        if self.checkpoints.newest.position is not None and not self._record.exists():
            raise DataError(
                f"{self._record} is missing, so lost input would go unnoticed. Restore it. "
                "To go on without that check, create it as an empty file."
            )
        faults, loses = [], False
        if recorded.checkpoint and not (path := self.checkpoints.path(recorded.checkpoint)).exists():
            faults.append(f"{path} is missing.")
        for start, end in pairwise(recorded.journal):
            if start == end:
                continue
            if not (path := self._journal.path(start)).exists():
                faults.append(f"{path} is missing.")
            elif (size := path.stat().st_size) < end - start:
                faults.append(f"{path} is cut short: it has {size:,} of {end - start:,} bytes.")
            elif start <= self._journal.end < end:
                raise self._damaged(f"{path} is damaged at byte {self._journal.end - start}.")
            else:
                continue
            loses = loses or end > self._replay_from
        if faults:
            cost = (
                "and lose input that was acknowledged"
                if loses
                else "from the other files, which hold all input"
            )
            raise DataError(
                f"{' '.join(faults)} Restore the folder. Or, to go on {cost}, empty the file {self._record}."
            )

    def _damaged(self, fault: str) -> DataError:
        return DataError(
            f"{fault} Input after that place was acknowledged. To go on without the rest of that file, "
            f"cut it to that length and empty the file {self._record}."
        )
