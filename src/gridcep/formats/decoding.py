"""From messages to rows, in whichever format. A bad message spoils no other."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from gridcep.formats import csv_messages, json_messages
from gridcep.formats.frames import Columns
from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.values.arrays import from_python, row_text
from gridcep.model.events import Batch
from gridcep.model.state import batch_from_bytes, batch_to_bytes


def decode(messages: Messages, time_column: str | None) -> Decoded:
    if messages.format == "json":
        decoded = json_messages.decode(messages.payloads, time_column)
    else:
        decoded = _DECODERS[messages.format](messages)
    if messages.columns and isinstance(decoded.rows, Columns):
        for name in messages.columns[0]:
            decoded.rows.arrays[name] = from_python([messages.columns[at][name] for at in decoded.owners])
    elif messages.columns:
        for row, owner in zip(decoded.rows, decoded.owners, strict=True):
            row.update(messages.columns[owner])
    return decoded


def from_batch(batch: Batch) -> Messages:
    """For a source that has columns already."""
    return Messages([batch_to_bytes(batch)], format="arrow")


def from_rows(names: Sequence[str], rows: Sequence[Sequence[object]]) -> Messages:
    """For a database's answer. Binary values become Base64."""
    columns = [
        [b64encode(value).decode() if type(value) is bytes else value for value in column]
        if bytes in set(map(type, column))
        else column
        for column in zip(*rows, strict=True)
    ]
    return from_batch(pa.record_batch(list(map(from_python, columns)), names))


def texts(messages: Messages) -> list[bytes]:
    """Each message, to be shown without having been decoded."""
    if messages.format != "arrow":
        return messages.payloads
    arrays = _arrays(messages)
    return [row_text(arrays, row).encode() for row in range(len(next(iter(arrays.values()))))]


def _arrays(messages: Messages) -> dict[str, pa.Array]:
    batch = batch_from_bytes(messages.payloads[0])
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _decode_arrow(messages: Messages) -> Decoded:
    rows = Columns(_arrays(messages))
    return Decoded(rows, list(range(len(rows))))


_DECODERS: Mapping[str, Callable[[Messages], Decoded]] = {"arrow": _decode_arrow, "csv": csv_messages.decode}
