"""The keys that an operator has set aside because they failed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import DataError, Place
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.operators.contract import KeyFault, Operator
from gridcep.operators.keyed import key_table, known_slots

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

    def snapshot(self) -> State:
        """To be merged into the operator's. Empty until a key has failed."""
        if not (self.listed or self.dropped):
            return {}
        keys, causes = self._keys.keys(self._keys.live()), [fault.cause for fault in self.listed]
        return {"key_faults": {"keys": keys, "causes": causes, "dropped": self.dropped}}

    def restore(self, state: State) -> None:
        self.clear()
        if saved := state.get("key_faults"):
            self.dropped = saved["dropped"]
            self.add(saved["keys"], saved["causes"])


class Isolating(Operator):
    """An operator that can set keys aside."""

    _faults: KeyFaults

    def key_faults(self) -> list[KeyFault]:
        return list(self._faults.listed)

    def readmit_keys(self) -> None:
        self._faults.clear()

    def status(self) -> dict[str, Any]:
        return self._faults.status()


def _as_text(values: pa.Array) -> list[str | None]:
    return [None if value is None else str(value) for value in values.to_pylist()]
