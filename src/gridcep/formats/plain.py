"""A short cut for messages that need no repair, since `conform` has a high cost for each call."""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled
from gridcep.formats.chunks import LARGEST_MESSAGE
from gridcep.formats.values.arrays import WALL_TIME, try_cast
from gridcep.formats.values.events import Rows
from gridcep.formats.values.times import EARLIEST, LATEST
from gridcep.model.events import Batch
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT, TIMESTAMP
from gridcep.plan.basic import Source

_PLAIN_KINDS: dict[pa.DataType, Any] = {
    TEXT: str | None,
    BIGINT: int | None,
    DOUBLE: float | int | None,
    BOOLEAN: bool | None,
    TIMESTAMP: str,
}
# What msgspec does not allow in the name of a field, and what marks a CloudEvent.
_UNFIT_NAME = re.compile(r'["\\\x00-\x1f]|^specversion$')


class PlainRows:
    """Gives what `conform` would, for JSON objects that have every column, spelled and typed as declared."""

    def __init__(self, source: Source, timezone: str) -> None:
        self._source = source
        self._is_utc = timezone == "UTC"
        self._shape: Any = None
        if all(c.type in _PLAIN_KINDS and not _UNFIT_NAME.search(c.name) for c in source.columns):
            fields = [(f"c{at}", _PLAIN_KINDS[c.type]) for at, c in enumerate(source.columns)]
            names = {f"c{at}": c.name for at, c in enumerate(source.columns)}
            self._shape = msgspec.defstruct("Row", fields, rename=names, gc=False)
            exact = msgspec.defstruct("Exact", [], bases=(self._shape,), forbid_unknown_fields=True)
            self._decode = msgspec.json.Decoder(exact).decode

    def read(self, payloads: Sequence[bytes], first_seq: int) -> Batch | None:
        """None unless each payload is one plain object with no other field."""
        if self._shape is None or not 0 < max(map(len, payloads), default=0) <= LARGEST_MESSAGE:
            return None
        try:
            rows = list(map(self._decode, payloads))
        except (msgspec.MsgspecError, ValueError):
            return None
        return self._batch(rows, first_seq)

    def conform(self, rows: Sequence[dict[str, Any]], first_seq: int) -> Batch | None:
        """None unless all the rows are plain."""
        if self._shape is None:
            return None
        try:
            return self._batch(msgspec.convert(rows, list[self._shape]), first_seq)  # type: ignore[name-defined]
        except msgspec.ValidationError:
            return None

    def _batch(self, rows: Sequence[Any], first_seq: int) -> Batch | None:
        columns = {}
        for at, declared in enumerate(self._source.columns):
            values = list(map(attrgetter(f"c{at}"), rows))
            try:
                column = (
                    self._times(values) if declared.type == TIMESTAMP else pa.array(values, declared.type)
                )
            except (OverflowError, pa.ArrowInvalid):
                return None
            if column is None:
                return None
            columns[declared.name] = column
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
