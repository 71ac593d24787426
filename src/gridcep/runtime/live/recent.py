"""A server's latest input, kept for replay. It holds the engine's batches, not copies."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks
from gridcep.plan.graph import Plan

USUAL_BYTES = 32 * 2**20
# About what Python and Arrow spend on an entry, and on each column of a batch, beside the values.
_ENTRY_BYTES = 200
_COLUMN_BYTES = 500

# A stream's name in lower case, with its events, its devices' times or its watermark.
Entry = tuple[str, Batch | Clocks | int]


@dataclass(frozen=True)
class Past:
    entries: tuple[Entry, ...]
    # The rows of the tables, by name in lower case.
    tables: dict[str, list[Batch]]
    # Whether the entries go back to the start of the state folder.
    complete: bool
    # By name in lower case, the clock at which a query was added or lost its state while running.
    changed: dict[str, int]


class Recent:
    """Only for the thread of the server's loop."""

    def __init__(self, most_bytes: float) -> None:
        self.complete = True
        # Asks for what other nodes have kept. What it gives may wait, so it is called on another thread.
        self.gather: Callable[[Past], Callable[[], Past]] = lambda own: lambda: own
        self._most_bytes = most_bytes
        self._entries: deque[tuple[Entry, int]] = deque()
        self._bytes = 0
        self._tables: dict[str, list[Batch]] = {}
        self._table_names: set[str] = set()
        self._changed: dict[str, int] = {}

    def adopt(self, plan: Plan) -> None:
        self._table_names = {source.name.casefold() for source in plan.sources if source.is_table}
        self._tables = {name: rows for name, rows in self._tables.items() if name in self._table_names}
        queries = {query.name.casefold() for query in plan.queries}
        self._changed = {name: clock for name, clock in self._changed.items() if name in queries}

    def note_restart(self, queries: Iterable[str], clock: int) -> None:
        """These go on without state."""
        self._changed |= {name.casefold(): clock for name in queries}

    def load(self, table: str, rows: Batch) -> None:
        self._tables[table.casefold()] = [rows]

    def add(self, stream: str, batch: Batch) -> None:
        if (name := stream.casefold()) in self._table_names:
            self._tables.setdefault(name, []).append(batch)
        else:
            self._keep((name, batch), batch.get_total_buffer_size() + _COLUMN_BYTES * batch.num_columns)

    def tell(self, stream: str, clocks: Clocks) -> None:
        sizes = (
            news.values.nbytes + sum(_COLUMN_BYTES + key.get_total_buffer_size() for key in news.devices)
            for news in clocks.devices
        )
        self._keep((stream.casefold(), clocks), sum(sizes))

    def advance(self, stream: str, watermark: int) -> None:
        self._keep((stream.casefold(), watermark), 0)

    def past(self) -> Past:
        tables = {name: list(rows) for name, rows in self._tables.items()}
        changed = {name: clock for name, clock in self._changed.items() if clock}
        return Past(tuple(entry for entry, _ in self._entries), tables, self.complete, changed)

    def _keep(self, entry: Entry, size: int) -> None:
        self._entries.append((entry, size + _ENTRY_BYTES))
        self._bytes += size + _ENTRY_BYTES
        while self._bytes > self._most_bytes and len(self._entries) > 1:
            self._bytes -= self._entries.popleft()[1]
            self.complete = False
