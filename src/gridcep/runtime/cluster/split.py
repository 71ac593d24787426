"""Divides a stream among the replicas of a stage, by a hash of its key that is the same on every machine."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gridcep.compute.hashing import GOLDEN, Hashes, hash_keys, mix
from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks, DeviceTimes
from gridcep.node.messages import Channel, Message
from gridcep.plan.devices import Timekeeping
from gridcep.runtime.routing import divided
from gridcep.state.groups import replica_of

_SAMPLE_PER_BATCH = 128
_KEPT_KEYS = 64


class Split:
    """A channel to all replicas. Each gets the events of its keys, and every watermark."""

    def __init__(
        self,
        keys: Sequence[str],
        channels: Sequence[Channel],
        timekeeping: Timekeeping | None = None,
        port: int = 0,
    ) -> None:
        self._timekeeping, self._port = timekeeping or Timekeeping(), port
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
        if isinstance(message, Clocks):
            parts = divided(
                self._wanted(message), len(self._channels), self._owners_of_devices, aligned=False
            )
            for channel, part in zip(self._channels, parts, strict=True):
                channel.send(part)
            return
        if not isinstance(message, pa.RecordBatch):
            for channel in self._channels:
                channel.send(message)
            return
        hashes = hash_keys([message.column(key) for key in self.keys])
        self._count(message, hashes)
        owners = self._owners(hashes)
        for number, channel in enumerate(self._channels):
            if len(rows := np.flatnonzero(owners == number)):
                channel.send(message if len(rows) == message.num_rows else message.take(rows))

    def _owners(self, hashes: Hashes) -> Hashes:
        return replica_of(hashes, len(self._channels))

    def _wanted(self, clocks: Clocks) -> Clocks:
        own = (
            times
            for times in clocks.devices
            if self._timekeeping.branch_of(self._port, times.branch, times.key) is not None
        )
        return clocks._replace(devices=tuple(own))

    def _owners_of_devices(self, times: DeviceTimes) -> Hashes | None:
        timekeeping = self._timekeeping
        number = timekeeping.branch_of(self._port, times.branch, times.key)
        if number is None or set(self.keys) != set(timekeeping.device):
            return None
        places = dict(zip(timekeeping.device, timekeeping.branches[number].places, strict=True))
        return self._owners(hash_keys([times.devices[places[key]] for key in self.keys]))

    def _count(self, batch: Batch, hashes: Hashes) -> None:
        self.events += batch.num_rows
        # Even steps could fall in with keys that take turns.
        size = min(batch.num_rows, _SAMPLE_PER_BATCH)
        sample = (mix(np.arange(size, dtype=np.uint64) + GOLDEN) % np.uint64(batch.num_rows)).astype(int)
        _, firsts, counts = np.unique(hashes[sample], return_index=True, return_counts=True)
        for top in np.argsort(counts)[-2:]:
            row = int(sample[firsts[top]])
            key = ", ".join(f"{name} = {batch.column(name)[row]}" for name in self.keys if name[0] != "$")
            self.frequent[key] += int(counts[top]) * batch.num_rows // size
        if len(self.frequent) > 2 * _KEPT_KEYS:
            self.frequent = Counter(dict(self.frequent.most_common(_KEPT_KEYS)))
