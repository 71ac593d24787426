"""A short cut for decoded messages that need no repair, since `conform` has a high cost for each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled
from gridcep.connectors.values.arrays import WALL_TIME, try_cast
from gridcep.connectors.values.events import Rows
from gridcep.connectors.values.times import EARLIEST, LATEST
from gridcep.model.events import Batch
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT, TIMESTAMP
from gridcep.plan.basic import Source

_NOTHING = type(None)
_PLAIN_KINDS: dict[pa.DataType, set[type]] = {
    TEXT: {str, _NOTHING},
    BIGINT: {int, _NOTHING},
    DOUBLE: {float, int, _NOTHING},
    BOOLEAN: {bool, _NOTHING},
    TIMESTAMP: {str},
}


class PlainRows:
    """Gives what `conform` would, for JSON objects that have every column, spelled and typed as declared."""

    def __init__(self, source: Source, timezone: str) -> None:
        self._source = source
        self._is_utc = timezone == "UTC"
        self._columns = [(c.name, c.type, _PLAIN_KINDS.get(c.type, set())) for c in source.columns]

    def conform(self, rows: Sequence[dict[str, Any]], first_seq: int) -> Batch | None:
        """None unless all the rows are plain."""
        columns = {}
        for name, target, kinds in self._columns:
            try:
                values = [row[name] for row in rows]
                if not kinds.issuperset(map(type, values)):
                    return None
                column = self._times(values) if kinds == {str} else pa.array(values, target)
            except (KeyError, OverflowError, pa.ArrowInvalid):
                return None
            if column is None:
                return None
            columns[name] = column
        seqs = np.arange(first_seq, first_seq + len(rows))
        return Rows(seqs, columns).batch(self._source, self._source.name, seqs)

    def _times(self, values: list[str]) -> pa.Array | None:
        text = pa.array(values, TEXT)
        moments = try_cast(text, TIMESTAMP)
        if moments is None and self._is_utc:
            moments = try_cast(text, WALL_TIME)
        if moments is None:
            return None
        micros = filled(moments)
        return moments.view(TIMESTAMP) if micros.min() >= EARLIEST and micros.max() < LATEST else None
