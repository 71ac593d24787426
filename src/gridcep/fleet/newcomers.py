"""The devices that have joined since a fleet's last ballot."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import grown
from gridcep.compute.keys import KeyTable
from gridcep.fleet.devices import Longs
from gridcep.model.events import Batch
from gridcep.state.tables import key_columns, keys_in
from gridcep.state.tracking import Slots, Table, Tracker


class Newcomers:
    """Where more devices take turns than the fleet remembers, that is nearly every one that is heard."""

    def __init__(self, keys: KeyTable) -> None:
        self._keys, self._tracker = keys, Tracker()
        self._records, self._count = np.zeros((0, 2), np.int64), 0

    def add(self, slots: Longs, firsts: Longs) -> None:
        start, self._count = self._count, self._count + len(slots)
        self._records = grown(self._records, self._count)
        self._records[start : self._count] = np.column_stack([slots, firsts])

    def listed(self) -> Longs:
        """A row of their slots, and one of their first times."""
        return self._records[: self._count].T

    def save(self) -> Table:
        def are_known(places: Slots) -> Longs:
            # A checkpoint may still look after the ballot, when some have been forgotten.
            return np.asarray(self._keys.in_use(self._records[places, 0]))

        def rows(places: Slots) -> Batch:
            slots, firsts = self._records[places].T
            return pa.record_batch(key_columns(self._keys.keys(slots)) | {"first": firsts.copy()})

        return Table(self._tracker, lambda: self._count, are_known, rows, self._count)

    def load(self, table: Iterable[Batch]) -> None:
        for rows in table:
            self.add(self._keys.find(keys_in(rows)), np.asarray(rows.column("first")))
