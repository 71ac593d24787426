"""Takes a checkpoint in slices between steps, while the state goes on changing.

It copies the rows that have changed since the last checkpoint, and then those that have changed meanwhile,
until few are left. The last slice copies those and takes the rest of the snapshot, so the checkpoint is the
state at that instant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.model.state import Frozen, State, pinned
from gridcep.model.tables import Mapped
from gridcep.model.time import FOREVER
from gridcep.state.tracking import Table, Tracker, Write

# A few milliseconds of work.
SLICE_ROWS = 16_384
_TABLE, _BATCH = "$parts", "$part"
_SCALARS = {int, float, str, bytes, bool, type(None)}


class Captured(NamedTuple):
    # It shares memory with the operators: encode it before their next step.
    state: State
    # The names of all parts that it refers to, those of earlier checkpoints included.
    parts: set[Any]

    def detached(self) -> State:
        """The state in a form that any thread may encode, at any time."""
        state: State = _rebuilt(self.state, pinned)
        return state


class Capture:
    """One for all checkpoints of a process. `write` takes a part, which never changes, and names it."""

    def __init__(self, write: Write, slice_rows: int = SLICE_ROWS) -> None:
        self._write, self._slice_rows = write, slice_rows
        # What has been written: the large tables by their trackers, and the large batches by their ids.
        self._tables: dict[Tracker, Table] = {}
        self._batches: dict[int, tuple[Batch, Any]] = {}
        self._under_way = False
        self._allowance, self._last_backlog = slice_rows, FOREVER

    def step(self, snapshot: Callable[[], State]) -> Captured | None:
        """Does one slice of a checkpoint, and gives it if that was the last."""
        if self._under_way and not self._copy_slice():
            return None
        state = self._survey(snapshot)
        return self._cut(state) if self._is_little(self._backlog()) else None

    def copy(self, snapshot: Callable[[], State]) -> bool:
        """Does one slice ahead of `finish`. Says whether little is left."""
        if not self._under_way:
            self._survey(snapshot)
        return self._copy_slice()

    def finish(self, snapshot: Callable[[], State]) -> Captured:
        """Completes the checkpoint now, however much is left."""
        return self._cut(self._survey(snapshot))

    def _backlog(self) -> int:
        return sum(tracker.backlog(table) for tracker, table in self._tables.items())

    def _is_little(self, backlog: int) -> bool:
        """The last slice also has the rest of the snapshot to take."""
        return 4 * backlog <= self._allowance

    def _copy_slice(self) -> bool:
        """Copies nothing, and says so, if little is left."""
        if self._is_little(backlog := self._backlog()):
            return True
        if backlog >= self._last_backlog - self._allowance // 16:
            # Each step changes as much as a slice copies, so only larger slices can catch up.
            self._allowance += self._allowance // 8 + 1
        self._last_backlog, room = backlog, self._allowance
        # The largest backlog first, so that a small table that keeps changing is not copied again and again.
        for table in sorted(self._tables.values(), key=lambda table: -table.tracker.backlog(table)):
            if 8 * room > self._allowance:
                room -= table.tracker.copy(table, room, self._write)
        return False

    def _survey(self, snapshot: Callable[[], State]) -> State:
        """Finds the tables that are too large to be written whole with the rest."""
        state, found = snapshot(), list[Table]()
        _rebuilt(state, lambda value: found.append(value) if isinstance(value, Table) else None)
        earlier, self._tables, room = self._tables, {}, self._slice_rows // 4
        for table in sorted(found, key=lambda table: table.cost):
            room -= table.cost
            if room >= 0 or table.tracker not in earlier:
                table.tracker.reset()
            if room < 0:
                self._tables[table.tracker] = table
                if not self._under_way:
                    table.tracker.compact(table)
        self._under_way = True
        return state

    def _cut(self, state: State) -> Captured:
        names: set[Any] = set()
        earlier, self._batches = self._batches, {}

        def stored(value: Any) -> Any:
            if isinstance(value, Table) and value.tracker in self._tables:
                value.tracker.copy(value, FOREVER, self._write)
                listing = value.tracker.listing()
                names.update(name for name, _ in listing)
                return {_TABLE: listing}
            if isinstance(value, pa.RecordBatch) and value.num_rows > self._slice_rows // 4:
                known = self._batches.get(id(value)) or earlier.get(id(value)) or (value, self._write(value))
                self._batches[id(value)] = known
                names.add(known[1])
                return {_BATCH: known[1]}
            return None

        captured = Captured(_rebuilt(state, stored), names)
        self._under_way, self._allowance, self._last_backlog = False, self._slice_rows, FOREVER
        return captured


def attach(state: State, read: Callable[[Any], Batch]) -> State:
    """A captured state, fit to be restored. A table's parts are read one at a time, as they are needed."""

    def loaded(value: Any) -> Any:
        if isinstance(value, dict) and len(value) == 1:
            if _TABLE in value:
                return Mapped(partial(_rows_that_hold, read), value[_TABLE])
            if _BATCH in value:
                return read(value[_BATCH])
        return None

    attached: State = _rebuilt(state, loaded)
    return attached


def _rows_that_hold(read: Callable[[Any], Batch], entry: tuple[Any, bytes | None]) -> Batch:
    name, bits = entry
    part = read(name)
    if bits is None:
        return part
    return part.filter(pa.Array.from_buffers(pa.bool_(), part.num_rows, [None, pa.py_buffer(bits)]))


def _rebuilt(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, in which `replacement` may give another value for any."""
    if isinstance(value, int | str | Frozen | None):
        return value
    if (other := replacement(value)) is not None:
        return other
    if not isinstance(value, dict | list | tuple):
        return value
    # Such as the 65,535 packet ids of an MQTT session, which would take long one by one.
    if set(map(type, value.values() if isinstance(value, dict) else value)) <= _SCALARS:
        return dict(value) if isinstance(value, dict) else list(value)
    if isinstance(value, dict):
        return {key: _rebuilt(each, replacement) for key, each in value.items()}
    return [_rebuilt(each, replacement) for each in value]
