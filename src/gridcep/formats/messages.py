"""Messages as a live source hands them over, and the rows that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gridcep.model.events import Reject

LARGEST_MESSAGE = 2**20
TOO_LARGE = f"the message is larger than {LARGEST_MESSAGE // 2**20} MiB"


class Messages(msgspec.Struct, omit_defaults=True):
    """Messages of one partition, in order. The journal stores them in this form."""

    payloads: list[bytes]
    partition: str = ""
    # For each message, where it came from: a topic, an offset or a line.
    origins: list[Any] = []
    # For each message, columns that did not travel in its payload.
    columns: list[dict[str, str]] = []
    # What the source itself could not turn into a payload.
    unreadable: list[Reject] = []
    # For each message its Kafka key, if any has one.
    keys: list[bytes] = []
    # A name in `decoding.py`. With "arrow" there is one payload, and each of its rows counts as a message.
    format: str = "json"
    # All that the format needs beside the payloads, so that a recovery reads them in the same way.
    schema: bytes = b""

    def origin(self, label: str, index: int) -> str:
        """Where a message came from, for people. `label` names the input."""
        detail = self.origins[index] if self.origins else None
        if isinstance(detail, str):
            return label + ("" if label.endswith(f"/{detail}") else f" ({detail})")
        return (
            label
            + (f"[{self.partition}]" if self.partition else "")
            + ("" if detail is None else f":{detail}")
        )


@dataclass
class Decoded:
    # A list of dicts, or `frames.Columns`.
    rows: Sequence[Any] = ()
    # For each row, the index of its message.
    owners: list[int] = field(default_factory=list)
    # The index of a message, what is wrong, and the message or its part at fault.
    faults: list[tuple[int, str, bytes]] = field(default_factory=list)
    # The ids that CloudEvents carried, by row.
    ids: dict[int, str] = field(default_factory=dict)

    def shifted(self, start: int) -> "Decoded":
        """For messages that came after `start` others."""
        faults = [(start + index, cause, text) for index, cause, text in self.faults]
        return Decoded(self.rows, [start + owner for owner in self.owners], faults, self.ids)
