"""Rows that an operator keeps across batches."""

import numpy as np
import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.operators.keyed import NONE, Numbers

_SLACK_ROWS = 1024


class RowStore:
    """Rows by position. Adding a few costs little however many there are."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._chunks: list[Batch] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        self._chunks, self._size = [], 0

    def add(self, batch: Batch) -> int:
        """Keeps the row store's columns of these rows, and gives the position of the first."""
        first = self._size
        self._size += batch.num_rows
        self._chunks.append(pa.record_batch(batch.select(self._schema.names).columns, schema=self._schema))
        # Each chunk is less than half the one before, so there are few and a row is seldom copied.
        while len(self._chunks) > 1 and 2 * self._chunks[-1].num_rows >= self._chunks[-2].num_rows:
            self._chunks[-2:] = [pa.concat_batches(self._chunks[-2:])]
        return first

    def take(self, positions: Numbers) -> Batch:
        """NONE gives a row of NULLs."""
        missing = positions == NONE
        if len(self._chunks) == 1:
            return self._chunks[0].take(pa.array(positions, mask=missing if missing.any() else None))
        gathered = [pa.RecordBatch.from_pylist([], schema=self._schema)]
        places = np.zeros(len(positions), np.int64)
        first = count = 0
        for chunk in self._chunks:
            wanted = np.flatnonzero((positions >= first) & (positions < first + chunk.num_rows))
            if len(wanted):
                gathered.append(chunk.take(positions[wanted] - first))
                places[wanted] = np.arange(count, count + len(wanted))
            first += chunk.num_rows
            count += len(wanted)
        return pa.concat_batches(gathered).take(pa.array(places, mask=missing))

    def tidy(self, positions: Numbers) -> None:
        """Compacts once most rows are of no more use."""
        if self.is_wasteful(len(positions)):
            self.compact(positions)

    def is_wasteful(self, needed: int) -> bool:
        return self._size > 2 * needed + _SLACK_ROWS

    def compact(self, positions: Numbers) -> Batch:
        """Keeps and gives only the rows at `positions`, which it renumbers in place."""
        used = positions != NONE
        rows = self.take(positions[used])
        self._chunks, self._size = [rows], rows.num_rows
        positions[used] = np.arange(rows.num_rows)
        return rows
