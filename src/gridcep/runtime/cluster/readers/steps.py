"""What a reader hands on, and how a worker merges what several readers bring of one stream."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from gridcep.model.events import SEQ, Batch, seqs
from gridcep.model.state import State, decode, encode
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import UNHEARD, Clocks, slowest
from gridcep.node.messages import Message, Watermark
from gridcep.runtime.live.intake import Counts


class Part(msgspec.Struct, array_like=True):
    """One stream's share of a reader's step."""

    reader: str
    stream: str
    # Its events and clocks, from `pack`.
    body: bytes
    watermark: int
    # The readers for which the stream's time waits.
    members: Sequence[str]
    # The events that no query wanted.
    filtered: int
    # When it left its reader.
    clock: int
    # The journal sets these: where it is, and what is added to SEQ so that it rises over all readers.
    offset: int = 0
    shift: int = 0
    # The offset of the reader's part before, if that was sent to the same epoch.
    previous: int | None = None


class Summary(msgspec.Struct, array_like=True):
    """What the driver learns of a part."""

    reader: str
    stream: str
    clock: int
    watermark: int
    members: Sequence[str]
    counts: Counts
    # Those of the rejected that were too far ahead.
    ahead: int
    # The earliest and latest time, and the first and last SEQ, if it had events.
    span: tuple[int, int, int, int] | None
    rejects: list[dict[str, Any]]
    faults: list[dict[str, Any]]


class Entry(msgspec.Struct, array_like=True):
    """One record of the journal."""

    reader: str
    parts: list[Part] = []
    summaries: list[Summary] = []
    # By stream, from `pack`: what a reader needs to repeat the step; or else all of its state after it.
    changes: dict[str, bytes] = {}
    snapshots: dict[str, bytes] = {}
    # Or a snapshot and the steps after it, copied from further back so that the log can be cut.
    copied: dict[str, list["Entry"]] = {}


def pack(state: State) -> bytes:
    return zlib.compress(encode(state), 1)


def unpack(data: bytes) -> State:
    return decode(zlib.decompress(data))


class Merge:
    """Events pass at once. Time is that of the slowest reader that it waits for."""

    def __init__(self) -> None:
        # By reader.
        self.offsets: dict[str, int] = {}
        self._watermarks: dict[str, int] = {}
        self._clocks: dict[str, Clocks] = {}
        self._serial = self.watermark = BEGINNING

    def take(self, part: Part, events: Batch | None, clocks: Clocks | None) -> Iterator[Message]:
        self.offsets[part.reader] = part.offset
        if events is not None:
            yield events
        if clocks is not None:
            self._clocks[part.reader] = clocks._replace(devices=())
            self._serial = max(self._serial + 1, clocks.serial)
            common = slowest(self._clocks.get(name, UNHEARD) for name in {part.reader, *part.members})
            yield common._replace(serial=self._serial, devices=clocks.devices)
        if self.advance(part.reader, part.watermark, part.members):
            yield Watermark(self.watermark)

    def advance(self, reader: str, watermark: int, members: Sequence[str]) -> bool:
        self._watermarks[reader], before = watermark, self.watermark
        self.watermark = max(
            before, min(self._watermarks.get(name, BEGINNING) for name in members or [reader])
        )
        return self.watermark > before

    @property
    def lead(self) -> int:
        return max(self._watermarks.values(), default=BEGINNING)

    def snapshot(self) -> State:
        clocks = {name: each.to_state() for name, each in self._clocks.items()}
        times = {"watermarks": self._watermarks, "serial": self._serial, "watermark": self.watermark}
        return {"offsets": self.offsets, "clocks": clocks, **times}

    def restore(self, state: State) -> None:
        self.offsets, self._watermarks = state["offsets"], state["watermarks"]
        self._clocks = {name: Clocks.from_state(each) for name, each in state["clocks"].items()}
        self._serial, self.watermark = state["serial"], state["watermark"]


def contents(part: Part) -> tuple[Batch | None, Clocks | None]:
    body = unpack(part.body)
    return shifted(body["events"], part.shift), body["clocks"] and Clocks.from_state(body["clocks"])


def shifted(events: Batch | None, shift: int) -> Batch | None:
    if events is None or not shift:
        return events
    return events.set_column(events.schema.get_field_index(SEQ), SEQ, pa.array(seqs(events) + shift))


def merge_key(stream: str) -> str:
    """Names a stream's `Merge` in a checkpoint."""
    return f"$read {stream.casefold()}"
