"""Divides a stream among the replicas of a stage, by a hash of its key that is the same on every machine."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import text_buffers
from gridcep.model.events import Batch
from gridcep.node.messages import Channel, Message

_Hashes: TypeAlias = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SAMPLE_PER_BATCH = 128
_KEPT_KEYS = 64


class Split:
    """A channel to all replicas. Each gets the events of its keys, and every watermark."""

    def __init__(self, keys: Sequence[str], channels: Sequence[Channel]) -> None:
        self.keys = keys
        self._channels = channels
        self.lossy = channels[0].lossy
        # An estimate, from a sample of each batch, of the events of the most frequent keys.
        self.frequent: Counter[str] = Counter()
        self.events = 0

    def room(self) -> int:
        """All events may belong to one replica."""
        return min([channel.room() for channel in self._channels])

    def send(self, message: Message) -> None:
        if not isinstance(message, pa.RecordBatch):
            for channel in self._channels:
                channel.send(message)
            return
        hashes = hash_keys([message.column(key) for key in self.keys])
        self._count(message, hashes)
        owners = ((hashes >> np.uint64(32)) * np.uint64(len(self._channels))) >> np.uint64(32)
        for number, channel in enumerate(self._channels):
            if len(rows := np.flatnonzero(owners == number)):
                channel.send(message if len(rows) == message.num_rows else message.take(rows))

    def _count(self, batch: Batch, hashes: _Hashes) -> None:
        self.events += batch.num_rows
        # Even steps could fall in with keys that take turns.
        size = min(batch.num_rows, _SAMPLE_PER_BATCH)
        sample = (_mix(np.arange(size, dtype=np.uint64) + _GOLDEN) % np.uint64(batch.num_rows)).astype(int)
        _, firsts, counts = np.unique(hashes[sample], return_index=True, return_counts=True)
        for top in np.argsort(counts)[-2:]:
            row = int(sample[firsts[top]])
            key = ", ".join(f"{name} = {batch.column(name)[row]}" for name in self.keys if name[0] != "$")
            self.frequent[key] += int(counts[top]) * batch.num_rows // size
        if len(self.frequent) > 2 * _KEPT_KEYS:
            self.frequent = Counter(dict(self.frequent.most_common(_KEPT_KEYS)))


def hash_keys(columns: Sequence[pa.Array]) -> _Hashes:
    """Saved state depends on these values: they must never change."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = _mix(hashes * _GOLDEN + _as_numbers(column))
    return hashes


def _as_numbers(column: pa.Array) -> _Hashes:
    """Equal for equal values. A type that has no cheap number gives 0, and so does not help to divide."""
    kind = column.type
    if pa.types.is_string(kind):
        encoded = column.fill_null("").dictionary_encode()
        return np.asarray(_hash_texts(encoded.dictionary)[np.asarray(encoded.indices)])
    if pa.types.is_floating(kind):
        # Adding 0 turns -0 into 0.
        values = np.nan_to_num(np.asarray(column.cast(pa.float64()).fill_null(0.0))) + 0.0
        return np.asarray(values).view(np.uint64)
    if pa.types.is_date32(kind):
        column = column.cast(pa.int32())
    elif not pa.types.is_primitive(kind) or pa.types.is_null(kind):
        return np.zeros(len(column), np.uint64)
    return np.asarray(column.cast(pa.int64()).fill_null(0)).view(np.uint64)


def _hash_texts(texts: pa.Array) -> _Hashes:
    """The sum of a hash of each byte with its position."""
    ends, data = text_buffers(texts)
    letters = data[ends[0] : ends[-1]]
    ends = ends - ends[0]
    positions = np.arange(len(letters)) - np.repeat(ends[:-1], np.diff(ends))
    sums = np.zeros(len(letters) + 1, np.uint64)
    np.cumsum(_mix((256 * positions + letters + 1).view(np.uint64)), out=sums[1:])
    return np.asarray(np.diff(sums[ends]))


def _mix(values: _Hashes) -> _Hashes:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(31))) * _GOLDEN
    return values
