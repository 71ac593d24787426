"""Keeps an event that crashes the process from doing so at every restart.

A recovery leaves a note until it is through. One that finds the note goes step by step, and notes each place
before it goes there. A place at which two of those end is passed over: its stage is stopped, or, if no stage
was at work, the entry's messages are rejected.
"""

import logging
import os
from pathlib import Path

import msgspec

from gridcep.node.unit import Unit

_log = logging.getLogger(__name__)

_CRASHES = 2
_NOTE_BYTES = 4096
CAUSE = "The server crashed here at each start."


class _Note(msgspec.Struct):
    # The number of a journal entry, then the id of a stage or nothing.
    place: str = ""
    earlier: list[str] = []


class CrashGuard:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "recovering"
        self._entry = 0
        self._note = _Note()
        self.is_wary = self._path.exists()
        if self.is_wary:
            try:
                found = msgspec.json.decode(self._path.read_bytes(), type=_Note)
                self._note.earlier = [*found.earlier[-50:], found.place]
            except msgspec.DecodeError:
                _log.info("%s is damaged, and is written anew.", self._path)

    def __enter__(self) -> "CrashGuard":
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._go_to("")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        os.close(self._file)
        if kind is None:
            self._path.unlink()

    def may_read(self, entry: int) -> bool:
        """Call before each entry of the journal is decoded."""
        self._entry = entry
        return not self.is_wary or self._go_to(f"{entry}")

    def before_step(self, unit: Unit) -> None:
        if unit.faults.failure is None and not self._go_to(f"{self._entry} {unit.stage.id}"):
            unit.stop(CAUSE)

    def _go_to(self, place: str) -> bool:
        self._note.place = place
        # No sync: what a process has written outlasts it.
        os.pwrite(self._file, msgspec.json.encode(self._note).ljust(_NOTE_BYTES), 0)
        return self._note.earlier.count(place) < _CRASHES
