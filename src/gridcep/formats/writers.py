"""Writes results as a table, CSV, JSON Lines or Parquet. Hidden columns are left out."""

import os
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import joined
from gridcep.formats.parallel import OrderedPool
from gridcep.formats.printing import csv_text, json_objects, plain_text, text_bytes
from gridcep.formats.values.conversion import unique_names
from gridcep.model.events import Batch, concat, is_hidden, visible
from gridcep.model.types import INTERVAL, TEXT, TIMESTAMP, is_number

_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_SLICE_ROWS = 32_768
# The table's columns are as wide as these first rows need.
_MEASURED_ROWS = 1_000
_WIDEST_PADDING = 60
_ROW_GROUP_ROWS = 131_072


class Writer(ABC):
    """Gathers small batches until there are `_enough` rows."""

    # Formatting a batch has a fixed cost, as high as that of some thousand rows.
    _enough = 8_192

    def __init__(self, stream: BinaryIO, schema: pa.Schema, timezone: str) -> None:
        self._stream = stream
        self._schema = pa.schema([column for column in schema if not is_hidden(column.name)])
        self._timezone = timezone
        self._held: list[Batch] = []
        self._held_rows = 0

    def write(self, batch: Batch) -> None:
        batch = visible(batch)
        if batch.schema.names != self._schema.names:
            batch = batch.select(self._schema.names)
        for start in range(0, batch.num_rows, _SLICE_ROWS):
            part = batch.slice(start, _SLICE_ROWS)
            self._held.append(pa.RecordBatch.from_arrays(part.columns, schema=self._schema))
            self._held_rows += part.num_rows
            if self._held_rows >= self._enough:
                self._release()

    def close(self) -> None:
        """Ends the output and flushes the stream, but leaves it open."""
        self._release()
        self._stream.flush()

    def abandon(self) -> None:  # noqa: B027 (most formats hold nothing open)
        """Lets go of the stream before that is closed. After `close` it does nothing."""

    def _release(self) -> None:
        held, self._held, self._held_rows = self._held, [], 0
        if held:
            self._emit(concat(held))

    @abstractmethod
    def _emit(self, batch: Batch) -> None: ...

    def _put(self, lines: pa.Array) -> None:
        self._stream.write(text_bytes(lines).data)


def open_writer(format: str, stream: BinaryIO, schema: pa.Schema, timezone: str = "UTC") -> Writer:
    return _WRITERS[format](stream, schema, timezone)


def format_of(path: str | os.PathLike[str]) -> str | None:
    """The format that the file's name asks for, if any. A last ".gz" is ignored."""
    return _SUFFIXES.get(PurePath(os.fspath(path).lower().removesuffix(".gz")).suffix)


def json_lines(batch: Batch, timezone: str = "UTC") -> list[bytes]:
    """One JSON object for each row, without a line end."""
    return _each(_json_rows(visible(batch), timezone, "")) if batch.num_rows else []


def csv_lines(batch: Batch, timezone: str = "UTC") -> list[bytes]:
    """One record for each row, without a line end."""
    return _each(_csv_rows(visible(batch), timezone)) if batch.num_rows else []


def csv_header(schema: pa.Schema) -> bytes:
    """Without a line end."""
    names = pa.array([name for name in schema.names if not is_hidden(name)], TEXT)
    return b",".join(_each(csv_text(names, "UTC")))


def digest_of(batch: Batch) -> int:
    """A checksum of the visible values alone, however Arrow happens to hold them."""
    batch, digest = visible(batch), 0
    for start in range(0, batch.num_rows, _SLICE_ROWS):
        for column in batch.slice(start, _SLICE_ROWS).columns:
            text = plain_text(column, "UTC")
            lengths = pc.binary_length(text).fill_null(-1).to_numpy().astype("<i4")
            digest = zlib.crc32(text_bytes(text.drop_null()).data, zlib.crc32(lengths.data, digest))
    return digest


def in_zone(rows: pa.Table | Batch, timezone: str) -> pa.Table | Batch:
    """With the times shown in the zone. Casting the whole would spoil a list of NULLs."""
    zoned = pa.timestamp("us", timezone)
    for index, column in enumerate(rows.schema):
        if column.type == TIMESTAMP != zoned:
            rows = rows.set_column(index, column.with_type(zoned), rows.column(index).cast(zoned))
    return rows


def printable(text: str) -> str:
    """The text with escapes for whatever a terminal would execute instead of showing."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp") else c for c in text)


def _each(lines: pa.Array) -> list[bytes]:
    each: list[bytes] = lines.view(pa.binary()).to_pylist()
    return each


def _json_rows(batch: Batch, timezone: str, end: str) -> pa.Array:
    names = batch.schema.names
    names = names if len(set(names)) == len(names) else unique_names(names)
    return json_objects(names, batch.columns, timezone, batch.num_rows, end)


def _csv_rows(batch: Batch, timezone: str) -> pa.Array:
    fields = [csv_text(column, timezone) for column in batch.columns]
    if len(fields) == 1:
        # Readers skip a blank line, and would lose the row.
        return pc.if_else(pc.equal(fields[0], ""), '""', fields[0])
    return joined(*fields, separator=",")


class _LineWriter(Writer):
    """Formats batches on other threads, and writes their lines in order."""

    def __init__(self, stream: BinaryIO, schema: pa.Schema, timezone: str) -> None:
        super().__init__(stream, schema, timezone)
        self._formatting = OrderedPool(self._lines)

    @abstractmethod
    def _lines(self, batch: Batch) -> pa.Array: ...

    def _emit(self, batch: Batch) -> None:
        for lines in self._formatting.add(batch):
            self._put(lines)

    def close(self) -> None:
        self._release()
        for lines in self._formatting.rest():
            self._put(lines)
        self.abandon()
        super().close()

    def abandon(self) -> None:
        self._formatting.close()


class _CsvWriter(_LineWriter):
    def __init__(self, stream: BinaryIO, schema: pa.Schema, timezone: str) -> None:
        super().__init__(stream, schema, timezone)
        self._stream.write(csv_header(self._schema) + b"\n")

    def _lines(self, batch: Batch) -> pa.Array:
        return joined(_csv_rows(batch, self._timezone), "\n")


class _JsonWriter(_LineWriter):
    def _lines(self, batch: Batch) -> pa.Array:
        return _json_rows(batch, self._timezone, "\n")


class _TableWriter(Writer):
    _enough = _MEASURED_ROWS
    _widths: list[int] | None = None

    def close(self) -> None:
        if self._widths is None and not self._held:
            # A table without rows still shows its heading.
            self._emit(pa.RecordBatch.from_pylist([], self._schema))
        super().close()

    def _emit(self, batch: Batch) -> None:
        cells = [self._cells(column) for column in batch.columns]
        if self._widths is None:
            names = [printable(name) for name in self._schema.names]
            longest = [min(pc.max(pc.utf8_length(column)).as_py() or 0, _WIDEST_PADDING) for column in cells]
            self._widths = [max(len(name), width) for name, width in zip(names, longest, strict=True)]
            heads = [pa.array([name, "-" * width]) for name, width in zip(names, self._widths, strict=True)]
            self._put_rows(heads, self._widths)
        if batch.num_rows:
            self._put_rows(cells, self._widths)

    def _cells(self, column: pa.Array) -> pa.Array:
        text = plain_text(column, self._timezone).fill_null("NULL")
        free_text = column.type == TEXT or pa.types.is_nested(column.type)
        if free_text and not pc.all(pc.ascii_is_printable(text), min_count=0).as_py():
            return pa.array(map(printable, text.to_pylist()), TEXT)
        return text

    def _put_rows(self, cells: list[pa.Array], widths: list[int]) -> None:
        padded = [
            (pc.utf8_lpad if is_number(kind) or kind == INTERVAL else pc.utf8_rpad)(column, width)
            for column, width, kind in zip(cells, widths, self._schema.types, strict=True)
        ]
        self._put(joined(pc.utf8_rtrim(joined(*padded, separator="  "), " "), "\n"))


class _ParquetWriter(Writer):
    _enough = _ROW_GROUP_ROWS

    def __init__(self, stream: BinaryIO, schema: pa.Schema, timezone: str) -> None:
        import pyarrow.parquet as pq

        super().__init__(stream, schema, timezone)
        self._names = unique_names(self._schema.names)
        self._file = pq.ParquetWriter(
            stream, self._stored(pa.RecordBatch.from_pylist([], self._schema)).schema
        )

    def _emit(self, batch: Batch) -> None:
        self._file.write_batch(self._stored(batch))

    def _stored(self, batch: Batch) -> Batch:
        return in_zone(batch.rename_columns(self._names), self._timezone)

    def close(self) -> None:
        self._release()
        self._file.close()
        super().close()

    def abandon(self) -> None:
        # Left open, Arrow would write its footer to the closed stream, and print a traceback.
        with suppress(OSError):
            self._file.close()
        self._file.is_open = False


_WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, str], Writer]] = {
    "table": _TableWriter,
    "csv": _CsvWriter,
    "jsonl": _JsonWriter,
    "parquet": _ParquetWriter,
}
