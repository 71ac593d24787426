"""A SQLite table, polled for rows past the last one seen."""

import logging
import sqlite3
import time
from pathlib import Path

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import MESSAGES_PER_POLL, Delivery, PolledSource, Position
from gridcep.formats.decoding import from_rows
from gridcep.model.errors import ProgramError
from gridcep.model.time import SECOND

_log = logging.getLogger(__name__)


class SqliteSource(PolledSource):
    """New rows must have a higher `cursor` than all before them, or the same one and a higher rowid."""

    def __init__(self, address: Address) -> None:
        address.allow(("table", "cursor", "every"))
        if "table" not in address.options:
            raise ProgramError(f"{address} needs a table: sqlite:PATH?table=NAME.")
        self._address = address
        self._interval = address.positive_number("every", 0.5)
        self._next_poll = self._polled_at = 0.0
        self._caught_up = self._failing = False

    def open(self, position: Position) -> None:
        self._position = position
        table = _quoted(self._address.options["table"])
        try:
            uri = f"{Path(self._address.path).resolve().as_uri()}?mode=ro"
            self._connection = sqlite3.connect(uri, uri=True, timeout=5, check_same_thread=False)
            self._connection.text_factory = lambda text: text.decode(errors="replace")
            # Qualified, or SQLite would take an unknown name in quotes for a string.
            keys = [f"t.{_quoted(self._address.options.get('cursor', 'rowid'))}"]
            if "cursor" in self._address.options and self._has_rowid(table):
                keys.append("t.rowid")
            self._key_count, key = len(keys), ", ".join(keys)
            select, order = f"SELECT {key}, t.* FROM {table} t", f"ORDER BY {key} LIMIT {MESSAGES_PER_POLL}"
            self._first = f"{select} WHERE {keys[0]} IS NOT NULL {order}"
            self._later = f"{select} WHERE ({key}) > ({', '.join('?' * len(keys))}) {order}"
            self._connection.execute(f"{select} LIMIT 0")
            self._connection.execute("PRAGMA busy_timeout = 0")
        except sqlite3.Error as error:
            raise ProgramError(f"{self._address}: {error}.") from None
        if len(position.get("last", keys)) != len(keys):
            raise ProgramError(
                f"{self._address} was read by another cursor so far. Keep that, or use a new state folder."
            )

    def poll(self) -> Delivery:
        now = time.monotonic()
        if now < self._next_poll:
            return Delivery(caught_up={"": self._caught_up}, age=round((now - self._polled_at) * SECOND))
        self._polled_at, self._next_poll = now, now + self._interval
        try:
            last = self._position.get("last")
            cursor = self._connection.execute(self._first if last is None else self._later, last or ())
            rows = cursor.fetchall()
        except sqlite3.Error as error:
            if not self._failing and error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                _log.warning("%s: %s. Trying again until it answers.", self._address, error)
            self._caught_up, self._failing = False, True
            return Delivery(caught_up={"": False})
        self._caught_up, self._failing = len(rows) < MESSAGES_PER_POLL, False
        if not rows:
            return Delivery(caught_up={"": True})
        if not self._caught_up:
            self._next_poll = 0.0
        keys = self._key_count
        names = [column[0] for column in cursor.description[keys:]]
        messages = from_rows(names, [row[keys:] for row in rows])
        messages.origins = [row[0] for row in rows]
        progress: Position = {"last": list(rows[-1][:keys])}
        return Delivery([messages], progress, {"": self._caught_up}, more=not self._caught_up)

    def close(self) -> None:
        self._connection.close()

    def _has_rowid(self, table: str) -> bool:
        try:
            row = self._connection.execute(f"SELECT t.rowid FROM {table} t LIMIT 1").fetchone()
        except sqlite3.OperationalError:
            return False
        return row is None or row[0] is not None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
