"""What the journal holds: all that is needed to do the same work again."""

from typing import TypeAlias

import msgspec

from gridcep.connectors.live.contract import Messages, Position
from gridcep.fleet.fleet import Tick
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing


class Arrival(msgspec.Struct):
    """One poll of one input."""

    stream: str
    # The input's key, under which its position is kept, and its name for people.
    input: str
    label: str
    messages: list[Messages]
    progress: Position = {}
    redelivered: int = 0
    # Whether the stream has other inputs or partitions.
    spread: bool = False
    # When it could first have been read, if that is known.
    since: int = 0
    # Shares of its messages, each with a later time before which the rest had not come.
    later: list[tuple[float, int]] = []


class Step(msgspec.Struct, tag="step"):
    clock: int
    arrivals: list[Arrival]
    watermarks: dict[str, int]
    # None in a step that kept one time for all of a stream's devices. It must be repeated in that way, or
    # results that it has written would come later, and so twice.
    ticks: dict[str, Tick] | None = None
    # When its watermarks could first have been known.
    since: int = 0


class Change(msgspec.Struct, tag="change"):
    rules: Rules
    timing: Timing
    # The rows, as Arrow IPC, of the tables that are new or have changed.
    tables: dict[str, bytes] = {}
    # Whether what has failed starts afresh.
    revive: bool = False
    # Of those tables' values, by which a later start knows that they have not changed.
    digests: dict[str, int] = {}
    # In the journal, these stand for `tables`: where the state folder has each one's rows.
    places: dict[str, int] = {}


class _Rules(msgspec.Struct):
    rules: Rules | None = None


def rules_in(entry: bytes) -> Rules | None:
    """Those of a change. It does not decode the rest."""
    return msgspec.msgpack.decode(entry, type=_Rules).rules


Record: TypeAlias = Step | Change

encode_record = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(Record).decode
