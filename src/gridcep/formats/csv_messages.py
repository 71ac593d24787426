"""Lines of delimited text as messages, read by the code that reads a file."""

import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

import msgspec
import numpy as np

from gridcep.formats.chunks import SAMPLE_BYTES, Bytes
from gridcep.formats.delimited import BlockParser, Delimited
from gridcep.formats.dialect import Dialect, clean_name, split_record
from gridcep.formats.frames import Columns
from gridcep.formats.lines import TextFile, block_of
from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded, Messages
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Profile, date_order_of, decimal_of
from gridcep.formats.values.conversion import find_name, unguarded, unique_names
from gridcep.formats.values.events import stored_fields
from gridcep.model.types import TEXT
from gridcep.plan.basic import Source


class CsvLayout(msgspec.Struct, frozen=True):
    """The `schema` of such messages."""

    dialect: Dialect
    decimal: str = "."
    date_order: str | None = None
    encoding: str | None = None
    # In a file, blank rows, remarks and a repeated header are no events.
    is_file: bool = False


def layout_of(head: bytes, label: str, options: ReadOptions) -> tuple[CsvLayout, int]:
    """What a file's first lines show, and how many rows they hold."""
    reader = Delimited(TextFile(Bytes(label, head), head, options.encoding), options)
    profiles, rows = {name: Profile() for name in reader.names}, 0
    with contextlib.closing(reader.chunks(None, SAMPLE_BYTES)) as chunks:
        for chunk in chunks:
            rows += len(chunk.lines)
            for name, column in chunk.columns.items():
                profiles[name].add(column, chunk.lines)
    seen = list(profiles.values())
    decimal, order = options.decimal or decimal_of(seen), options.date_order or date_order_of(seen)
    return CsvLayout(reader.dialect, decimal or ".", order, options.encoding, is_file=True), rows


class CsvMessages:
    """Messages of one or more lines, with the stream's columns in order or under a header of their own."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._options, self._separator = options, options.separator or ","
        self._declared = [column.name for column in stored_fields(source)]
        self._is_declared = source.declared

    def labelled(self, messages: Messages) -> Iterator[Messages]:
        """The same messages, each run of one header with its layout."""
        from_topic = messages.columns[0] if messages.columns else ()
        usual = self._options.columns or tuple(n for n in self._declared if not find_name(n, from_topic))
        start = 0
        for header, run in groupby(map(self._header, messages.payloads)):
            stop, names = start + len(list(run)), header or usual
            dialect = Dialect(
                self._separator, tuple(unique_names(names or [""])), names, least_fields=len(names)
            )
            layout = CsvLayout(dialect, self._options.decimal or ".", None, self._options.encoding)
            lists = {
                name: getattr(messages, name)[start:stop]
                for name in ("payloads", "origins", "columns", "keys")
            }
            yield msgspec.structs.replace(
                messages, format="csv", schema=msgspec.msgpack.encode(layout), **lists
            )
            start = stop

    def _header(self, payload: bytes) -> tuple[str, ...]:
        if (end := payload.find(b"\n", 0, min(len(payload) - 1, SAMPLE_BYTES))) < 0:
            return ()
        line = payload[:end].decode(self._options.encoding or "utf-8", errors="replace")
        cells = tuple(map(clean_name, split_record(line, self._separator) or ()))
        is_named = not (self._is_declared or self._options.columns) or any(
            find_name(n, cells) for n in self._declared
        )
        return cells if is_named and all(re.match(r"[^\W\d]", cell) for cell in cells) else ()


def decode(messages: Messages) -> Decoded:
    layout, parser = _prepared(messages.schema)
    faults = [
        (at, TOO_LARGE, text) for at, text in enumerate(messages.payloads) if len(text) > LARGEST_MESSAGE
    ]
    payloads = (
        [b"" if len(text) > LARGEST_MESSAGE else text for text in messages.payloads] if faults else None
    )
    payloads = payloads or messages.payloads
    block = block_of(b"\n".join(payloads) + b"\n", 0, layout.encoding)
    owners = np.arange(len(payloads))
    if block.line_count > len(payloads):
        owners = np.repeat(owners, [text.count(b"\n") + 1 for text in payloads])
    chunk = parser.read(block, dict.fromkeys(layout.dialect.names, TEXT))
    faults += [(int(owners[fault.line]), fault.cause, fault.text.encode()) for fault in chunk.faults]
    # A message may hold several rows, or a header, but it is never passed over in silence.
    heard = np.zeros(len(payloads), np.bool_)
    heard[owners[chunk.lines]] = heard[[fault[0] for fault in faults]] = True
    if not layout.is_file:
        faults += [(at, "the message has no row", payloads[at]) for at in np.flatnonzero(~heard).tolist()]
    columns = {name: unguarded(values) for name, values in chunk.columns.items()}
    rows = Columns(columns, layout.decimal, layout.date_order)
    return Decoded(rows, owners[chunk.lines].tolist(), sorted(faults))


@lru_cache(maxsize=64)
def _prepared(schema: bytes) -> tuple[CsvLayout, BlockParser]:
    layout = msgspec.msgpack.decode(schema, type=CsvLayout)
    # One line a row, or a stray quote would swallow the next message.
    return layout, BlockParser(layout.dialect, "a message", lines_in_row=1)
