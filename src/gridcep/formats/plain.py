"""A short cut for messages that need no repair, since `conform` has a high cost for each call."""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import filled, take
from gridcep.formats import json_scanner
from gridcep.formats.messages import LARGEST_MESSAGE
from gridcep.formats.values.arrays import WALL_TIME, try_cast
from gridcep.formats.values.events import Rows, stored_fields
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
_SCANNED_AS = {BIGINT: json_scanner.NUMBER, DOUBLE: json_scanner.NUMBER, BOOLEAN: json_scanner.BOOLEAN}
# Fewer are read sooner as Python objects than Arrow's kernels are set up.
_FEW = 100
# What msgspec does not allow in the name of a field, and what marks a CloudEvent.
_UNFIT_NAME = re.compile(r'["\\\x00-\x1f]|^specversion$')


class PlainRows:
    """Gives what `conform` would, for JSON objects that have every column, spelled and typed as declared."""

    def __init__(self, source: Source, timezone: str) -> None:
        self._source, self._stored = source, stored_fields(source)
        self._is_utc = timezone == "UTC"
        self._shape: Any = None
        if self._stored and all(
            c.type in _PLAIN_KINDS and not _UNFIT_NAME.search(c.name) for c in self._stored
        ):
            fields = [(f"c{at}", _PLAIN_KINDS[c.type]) for at, c in enumerate(self._stored)]
            names = {f"c{at}": c.name for at, c in enumerate(self._stored)}
            self._shape = msgspec.defstruct("Row", fields, rename=names, gc=False)
            exact = msgspec.defstruct("Exact", [], bases=(self._shape,), forbid_unknown_fields=True)
            self._decode = msgspec.json.Decoder(exact).decode
            kinds = [_SCANNED_AS.get(c.type, json_scanner.QUOTED) for c in self._stored]
            self._scanner = json_scanner.JsonScanner(list(names.values()), kinds)

    def read(self, payloads: list[bytes], first_seq: int, received: int | None = None) -> Batch | None:
        """None unless each payload is one plain object with no other field."""
        if self._shape is None or not 0 < max(map(len, payloads), default=0) <= LARGEST_MESSAGE:
            return None
        if len(payloads) >= _FEW and (batch := self._scan(payloads, first_seq, received)) is not None:
            return batch
        try:
            rows = list(map(self._decode, payloads))
        except (msgspec.MsgspecError, ValueError):
            return None
        return self._batch(rows, first_seq, received)

    def conform(
        self, rows: Sequence[dict[str, Any]], first_seq: int, received: int | None = None
    ) -> Batch | None:
        """None unless all the rows are plain."""
        if self._shape is None:
            return None
        try:
            return self._batch(msgspec.convert(rows, list[self._shape]), first_seq, received)  # type: ignore[name-defined]
        except msgspec.ValidationError:
            return None

    def _scan(self, payloads: list[bytes], first_seq: int, received: int | None = None) -> Batch | None:
        data = b"\0".join(payloads) + b"\0"
        if len(data) >= 2**31 or (spans := self._scanner.scan(data, payloads)) is None:
            return None
        buffer, values, columns = pa.py_buffer(data), np.arange(0, 2 * len(payloads), 2), []
        is_ascii = data.isascii()
        for bounds, declared in zip(spans, self._stored, strict=True):
            # Every second piece of the data is a value of this column.
            offsets = pa.py_buffer(np.maximum.accumulate(bounds).astype(np.int32))
            pieces = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, offsets, buffer])
            text = take(pieces, values, bounds[1::2] > 0)
            text = text.view(TEXT) if is_ascii else try_cast(text, TEXT)
            if text is None:
                return None
            column = self._times(text) if declared.type == TIMESTAMP else try_cast(text, declared.type)
            if column is None or (declared.type == DOUBLE and pc.is_inf(column).true_count):
                return None
            columns.append(column)
        return self._events(columns, first_seq, len(payloads), received)

    def _batch(self, rows: Sequence[Any], first_seq: int, received: int | None = None) -> Batch | None:
        columns = []
        for at, declared in enumerate(self._stored):
            values = list(map(attrgetter(f"c{at}"), rows))
            try:
                column = pa.array(values, TEXT if declared.type == TIMESTAMP else declared.type)
            except (OverflowError, pa.ArrowInvalid):
                return None
            if declared.type == TIMESTAMP and (column := self._times(column)) is None:
                return None
            columns.append(column)
        return self._events(columns, first_seq, len(rows), received)

    def _events(
        self, columns: list[pa.Array], first_seq: int, count: int, received: int | None
    ) -> Batch | None:
        seqs, names = np.arange(first_seq, first_seq + count), [c.name for c in self._stored]
        rows = Rows(seqs, dict(zip(names, columns, strict=True)))
        rows.derive(self._source, received)
        rows.require_time(self._source)
        return None if rows.causes else rows.batch(self._source, self._source.name, seqs)

    def _times(self, text: pa.Array) -> pa.Array | None:
        if text.null_count:
            return None
        moments = try_cast(text, TIMESTAMP)
        if moments is None and self._is_utc:
            moments = try_cast(text, WALL_TIME)
        if moments is None:
            return None
        micros = filled(moments)
        return moments.view(TIMESTAMP) if micros.min() >= EARLIEST and micros.max() < LATEST else None
