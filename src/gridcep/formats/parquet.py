"""Parquet. A row's number stands in for its line."""

import contextlib
from collections.abc import Generator, Iterator
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gridcep.formats.chunks import Chunk, Content, Format, Wanted
from gridcep.formats.values.arrays import normalise, row_text
from gridcep.formats.values.conversion import unique_names
from gridcep.model.errors import DataError, Place

_BYTES_PER_ROW = 32


class Parquet(Format):
    has_types = True

    def __init__(self, stored: Content) -> None:
        super().__init__()
        self._stored = stored
        with self._open() as file:
            self._written = file.schema_arrow.names
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        # The rows before each row group, and then all rows.
        self.starts: list[int] = [0, *accumulate(sizes)]
        # The stretches of row groups that `chunks` reads.
        self.stretches = [range(len(sizes))]
        self.names = unique_names(self._written)

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        chosen = {
            name: written
            for name, written in zip(self.names, self._written, strict=True)
            if wanted is None or name in wanted
        }
        with self._open() as file:
            for groups in self.stretches:
                done, total = self.starts[groups.start], self.starts[-1]
                batches = file.iter_batches(
                    size // _BYTES_PER_ROW, list(groups), list(chosen.values()), use_threads=False
                )
                for batch in batches if total else [pa.RecordBatch.from_pylist([], file.schema_arrow)]:
                    position = batch.schema.names.index
                    columns = {
                        name: normalise(batch.column(position(written))) for name, written in chosen.items()
                    }
                    lines = np.arange(done + 1, done + 1 + batch.num_rows)
                    done += batch.num_rows
                    yield Chunk(columns, lines, [], partial(row_text, columns), done >= total)

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._stored.open() as stream:
            try:
                # In nanoseconds, the times that Spark writes would wrap round after 2262.
                yield pq.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
                )
            except (pa.ArrowException, UnicodeDecodeError) as error:
                raise DataError(f"The Parquet file is damaged: {error}", Place(self._stored.label)) from None
