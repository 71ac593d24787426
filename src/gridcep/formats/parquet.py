"""Parquet. A row's number stands in for its line."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gridcep.formats.chunks import CODED_TEXT, Chunk, Content, Format, Wanted
from gridcep.formats.parallel import threads
from gridcep.formats.values.arrays import normalise, row_text
from gridcep.formats.values.conversion import unique_names
from gridcep.model.errors import DataError, Place
from gridcep.model.types import TEXT

_BYTES_PER_ROW = 32


class Parquet(Format):
    has_types = True

    def __init__(self, stored: Content) -> None:
        super().__init__()
        self._stored, self.facts = stored, {"format": "Parquet"}
        with self._open() as file:
            self._written = file.schema_arrow.names
            self._types, self._metadata = file.schema_arrow.types, file.metadata
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        # The rows before each row group, and then all rows.
        self.starts: list[int] = [0, *accumulate(sizes)]
        # The stretches of row groups that `chunks` reads.
        self.stretches = [range(len(sizes))]
        self.names = unique_names(self._written)
        # The positions, among the file's leaves, of the columns that are not nested.
        leaves = {self._metadata.schema.column(at).path: at for at in range(self._metadata.num_columns)}
        self._leaves = {
            name: leaves[name] for name in self.names if self._written.count(name) == 1 and name in leaves
        }

    def bounds(self, group: int, name: str) -> tuple[pa.Array, int] | None:
        """A column's least and greatest value in a row group, and its count of NULLs, if they are known."""
        if name not in self._leaves:
            return None
        known = self._metadata.row_group(group).column(self._leaves[name]).statistics
        if known is None or not (known.has_min_max and known.has_null_count):
            return None
        kind = self._types[self.names.index(name)]
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        try:
            if pa.types.is_timestamp(kind):
                ends = pa.array([known.min_raw, known.max_raw], pa.int64()).view(kind)
            else:
                ends = pa.array([known.min, known.max], kind)
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            return None
        return normalise(ends), known.null_count

    def is_coded(self, name: str) -> bool:
        """Whether it is text with so few distinct values that they are best left in their dictionary."""
        if name not in self._leaves or not self._metadata.num_row_groups:
            return False
        stored = self._metadata.row_group(0).column(self._leaves[name])
        is_small = stored.has_dictionary_page and stored.total_uncompressed_size < 3 * stored.num_values
        return bool(is_small and self._types[self.names.index(name)] in (TEXT, CODED_TEXT, pa.large_string()))

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        chosen = {
            name: written
            for name, written in zip(self.names, self._written, strict=True)
            if wanted is None or name in wanted
        }
        coded = [name for name in chosen if wanted and wanted[name] == CODED_TEXT]
        with self._open(coded) as file:
            for groups in self.stretches:
                done, total = self.starts[groups.start], self.starts[-1]
                batches = file.iter_batches(
                    size // _BYTES_PER_ROW, list(groups), list(chosen.values()), use_threads=threads() > 1
                )
                for batch in batches if total else [pa.RecordBatch.from_pylist([], file.schema_arrow)]:
                    position = batch.schema.names.index
                    columns = {name: batch.column(position(written)) for name, written in chosen.items()}
                    for name, values in columns.items():
                        if not (name in coded and values.type == CODED_TEXT):
                            columns[name] = normalise(values)
                    lines = np.arange(done + 1, done + 1 + batch.num_rows)
                    done += batch.num_rows
                    yield Chunk(columns, lines, [], partial(row_text, columns), done >= total)

    @contextlib.contextmanager
    def _open(self, coded: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
        with self._stored.open() as stream:
            try:
                # In nanoseconds, the times that Spark writes would wrap round after 2262.
                yield pq.ParquetFile(
                    stream,
                    read_dictionary=coded,
                    buffer_size=1 << 20,
                    pre_buffer=False,
                    coerce_int96_timestamp_unit="us",
                )
            except (pa.ArrowException, UnicodeDecodeError) as error:
                raise DataError(f"The Parquet file is damaged: {error}", Place(self._stored.label)) from None
