"""The keys that an operator has set aside because they failed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import DataError, Place
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.types import TEXT
from gridcep.operators.contract import KeyFault, Operator
from gridcep.operators.keyed import key_table, known_slots
from gridcep.state.tables import key_columns, keys_in

MOST_FAILED_KEYS = 10_000
_SHOWN = 100


class KeyFaults:
    """`dropped` counts the events that came for these keys. Their operator adds to it."""

    def __init__(self, schema: pa.Schema, names: Sequence[str], place: Place | None) -> None:
        self._schema, self._names, self._place = schema, names, place
        self.dropped = 0
        self.clear()

    def clear(self) -> None:
        """What was dropped stays counted."""
        self._keys = key_table(self._schema, self._names)
        # A fault's place in the list is its key's slot.
        self.listed: list[KeyFault] = []

    def add(self, columns: list[pa.Array], causes: list[str]) -> None:
        """Takes keys that are not set aside yet, as an array for each column."""
        self._keys.slots(columns, len(causes))
        texts = {name: _as_text(values) for name, values in zip(self._names, columns, strict=True)}
        for row, cause in enumerate(causes):
            self.listed.append(KeyFault({name: values[row] for name, values in texts.items()}, cause))
        if len(self.listed) > MOST_FAILED_KEYS:
            raise DataError(
                f"More than {MOST_FAILED_KEYS:,} keys have failed. The last: {causes[-1]}", self._place
            )

    def concern(self, batch: Batch) -> NDArray[np.bool_] | None:
        """Which rows are of a key that is set aside, if any is."""
        if not self.listed:
            return None
        rows = known_slots(self._keys, batch, self._names) >= 0
        return rows if rows.any() else None

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = {}
        if self.listed:
            status["failed_keys"] = len(self.listed)
            status["latest_failed_keys"] = [{"key": f.key, "cause": f.cause} for f in self.listed[-_SHOWN:]]
        if self.listed or self.dropped:
            status["set_aside"] = self.dropped
        return status

    def save(self) -> list[Batch]:
        if not self.listed:
            return []
        causes = pa.array([fault.cause for fault in self.listed], TEXT)
        return [pa.record_batch({**key_columns(self._keys.keys(self._keys.live())), "cause": causes})]

    def load(self, table: Iterable[Batch]) -> None:
        for rows in table:
            # Replicas that were divided by other columns may each have set the same key aside.
            new = rows.filter(self._keys.find(keys_in(rows), rows.num_rows) < 0)
            self.add(keys_in(new), new.column("cause").to_pylist())


class Isolating(Operator):
    """An operator that can set keys aside."""

    _faults: KeyFaults

    def key_faults(self) -> list[KeyFault]:
        return list(self._faults.listed)

    def readmit_keys(self) -> None:
        self._faults.clear()

    def status(self) -> dict[str, Any]:
        return self._faults.status()

    def snapshot(self) -> State:
        state = super().snapshot()
        state["tables"]["failed"], state["counts"]["set_aside"] = self._faults.save(), self._faults.dropped
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self._faults.dropped = state["counts"]["set_aside"]
        self._faults.load(state["tables"]["failed"])


def _as_text(values: pa.Array) -> list[str | None]:
    return [None if value is None else str(value) for value in values.to_pylist()]
