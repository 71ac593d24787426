"""Lines of delimited text as messages, read by the code that reads a file."""

import contextlib
from functools import lru_cache

import msgspec
import numpy as np

from gridcep.formats.chunks import SAMPLE_BYTES, Bytes
from gridcep.formats.delimited import BlockParser, Delimited
from gridcep.formats.dialect import Dialect
from gridcep.formats.frames import Columns
from gridcep.formats.lines import TextFile, block_of
from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded, Messages
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Profile, date_order_of, decimal_of
from gridcep.formats.values.conversion import unguarded
from gridcep.model.types import TEXT


class CsvLayout(msgspec.Struct, frozen=True):
    """The `schema` of such messages."""

    dialect: Dialect
    decimal: str = "."
    date_order: str | None = None
    encoding: str | None = None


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
    return CsvLayout(reader.dialect, decimal or ".", order, options.encoding), rows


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
    columns = {name: unguarded(values) for name, values in chunk.columns.items()}
    rows = Columns(columns, layout.decimal, layout.date_order)
    return Decoded(rows, owners[chunk.lines].tolist(), sorted(faults))


@lru_cache(maxsize=64)
def _prepared(schema: bytes) -> tuple[CsvLayout, BlockParser]:
    layout = msgspec.msgpack.decode(schema, type=CsvLayout)
    # One line a row, or a stray quote would swallow the next message.
    return layout, BlockParser(layout.dialect, "a message", lines_in_row=1)
