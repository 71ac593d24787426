"""What such a format does, and the step from its rows back to messages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from gridcep.formats.decoding import from_batch
from gridcep.formats.frames import Columns
from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded, Messages
from gridcep.formats.values.arrays import from_python
from gridcep.model.errors import Place
from gridcep.model.events import Reject

MAX_FIELDS = 1_000
_SHOWN_BYTES = 1_000


class PayloadFormat(Protocol):
    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        """In order, and in as many parts as have different columns. `clock` stands in for a missing time."""


def each_decoded(payloads: Sequence[bytes], read: Callable[[bytes], Any]) -> Decoded:
    """One row for each payload, or a fault where `read` raises ValueError."""
    rows: list[Any] = []
    decoded = Decoded(rows)
    for index, payload in enumerate(payloads):
        try:
            if len(payload) > LARGEST_MESSAGE:
                raise ValueError(TOO_LARGE)
            rows.append(read(payload))
            decoded.owners.append(index)
        except ValueError as error:
            decoded.faults.append((index, str(error), payload))
    return decoded


def by_column(records: Sequence[dict[str, Any]]) -> dict[str, pa.Array]:
    names = dict.fromkeys(name for shape in dict.fromkeys(map(tuple, records)) for name in shape)
    return {name: from_python([record.get(name) for record in records]) for name in names}


def repacked(messages: Messages, decoded: Decoded, stream: str, label: str) -> Messages:
    """Each row as a message, with the origin, key and columns of the one that it came in."""
    rows, owners = decoded.rows, decoded.owners
    packed = Messages([])
    if owners:
        arrays = rows.arrays if isinstance(rows, Columns) else by_column(rows)
        packed = from_batch(pa.record_batch(arrays or {"": pa.nulls(len(owners))}))
    packed.partition = messages.partition
    is_one_each = owners == list(range(len(messages.payloads)))
    for name in ("origins", "columns", "keys"):
        values = getattr(messages, name)
        setattr(packed, name, values if is_one_each or not values else [values[owner] for owner in owners])
    packed.unreadable = [
        Reject(
            stream,
            Place(messages.origin(label, index)),
            cause,
            text[:_SHOWN_BYTES].decode(errors="backslashreplace"),
        )
        for index, cause, text in decoded.faults
    ]
    return packed
