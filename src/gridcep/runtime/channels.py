"""The protocol of a channel between two machines, whatever carries it. No clock and no I/O.

The transport may lose, repeat and reorder frames. Invariants:

- Messages are numbered from 0, and the receiver hands each on once, in order.
- The sender keeps a message until a receipt covers it, so `replay` can mend any loss.
- Receipts count from the channel's beginning, so only the latest one matters.
- Events are sent only within the receiver's credit, unless the receiver would rather shed them.
- Both ends belong to one epoch of a deployment, and ignore the frames of any other.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import msgspec
import pyarrow as pa

from gridcep.model.errors import DataError
from gridcep.model.events import Batch
from gridcep.model.state import State, batch_from_bytes, batch_to_bytes, decode, encode
from gridcep.model.time import FOREVER
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP
from gridcep.node.clocks import Clocks
from gridcep.node.in_channel import InChannel
from gridcep.node.messages import End, Loss, Message, Watermark

FORMAT_VERSION = 2
_HEADER = b"gridcep channel %d\n" % FORMAT_VERSION
# Each format only adds to the one before.
_READABLE = tuple(b"gridcep channel %d\n" % version for version in range(1, FORMAT_VERSION + 1))
_MOST_BYTES_OF_KEYS = 1 << 15
_LARGEST_INFLATED = 16 * 2**20


class _Events(msgspec.Struct, tag=0, array_like=True):
    arrow_ipc: bytes


class _Watermark(msgspec.Struct, tag=1, array_like=True):
    time: int


class _Loss(msgspec.Struct, tag=2, array_like=True):
    earliest: int
    latest: int
    falsifies: bool
    keys: _Events | None = None


class _End(msgspec.Struct, tag=3, array_like=True):
    failure: str | None = None


class _Clocks(msgspec.Struct, tag=4, array_like=True):
    state: bytes
    deflated: bool = False


_Packed: TypeAlias = _Events | _Watermark | _Loss | _End | _Clocks


class Data(msgspec.Struct, tag="data", array_like=True):
    """Messages from the number `first` on. There may be none, in a frame that only asks for credit."""

    channel: str
    epoch: int
    first: int
    messages: list[_Packed]
    wants_credit: bool = False

    def contents(self) -> list[Message]:
        return list(map(_unpacked, self.messages))


class Receipt(msgspec.Struct, tag="receipt", array_like=True):
    """The receiver has this many messages, and room until the sender has sent `credit` events in all."""

    channel: str
    epoch: int
    messages: int
    credit: int


Frame: TypeAlias = Data | Receipt


def pack(frames: Sequence[Frame]) -> bytes:
    """Frames of any channels, as one packet."""
    return _HEADER + msgspec.msgpack.encode(frames)


def unpack(packet: bytes) -> list[Frame]:
    if not packet.startswith(_READABLE):
        raise DataError(f"This is not a gridcep channel packet of format {FORMAT_VERSION}.")
    try:
        return msgspec.msgpack.decode(memoryview(packet)[len(_HEADER) :], type=list[Frame])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"A channel packet is damaged: {error}") from None


class Sender:
    """The channel that a unit's output channel writes to. The driver carries what `frame` gives."""

    def __init__(self, name: str, epoch: int, *, lossy: bool = False, credit: int = 0) -> None:
        """With a `credit` of FOREVER it never keeps its unit waiting."""
        self.name = name
        self.epoch = epoch
        self.lossy = lossy
        # Whether bytes on the link cost more than the time to compress the devices' times.
        self.deflates = False
        # A transport within one process needs no bytes.
        self.packs = True
        self.events = 0
        self._credit = credit
        self._kept: deque[_Packed] = deque()
        # The numbers of the first message that is kept, and of the first that is in no frame yet.
        self._acknowledged = self._framed = 0
        self._starved = self._asked = False

    @property
    def unacknowledged(self) -> int:
        return len(self._kept)

    @property
    def messages(self) -> int:
        return self._acknowledged + len(self._kept)

    def room(self) -> int:
        """Asking when there is none makes the next frame ask for credit."""
        room = max(0, self._credit - self.events)
        self._starved = self._starved or not room
        return room

    def send(self, message: Message) -> None:
        if isinstance(message, pa.RecordBatch):
            self.events += message.num_rows
        self._kept.append(_packed(message, self.deflates) if self.packs else cast(_Packed, message))

    def frame(self, most: int = FOREVER) -> Data | None:
        """Up to `most` of the messages that have not left yet."""
        start = self._framed - self._acknowledged
        asks = self._starved and not self._asked
        if start == len(self._kept) and not asks:
            return None
        messages = [self._kept[index] for index in range(start, min(len(self._kept), start + most))]
        first, self._framed = self._framed, self._framed + len(messages)
        self._asked = self._starved and self._framed == self.messages
        return Data(self.name, self.epoch, first, messages, self._asked)

    def receive(self, receipt: Receipt) -> bool:
        """True if the channel has gained room, so that its unit should be resumed."""
        if receipt.epoch != self.epoch:
            return False
        while self._kept and self._acknowledged < receipt.messages:
            self._kept.popleft()
            self._acknowledged += 1
        self._framed = max(self._framed, self._acknowledged)
        if receipt.credit <= self._credit:
            return False
        self._credit = receipt.credit
        self._starved = self._asked = False
        return True

    def replay(self) -> None:
        """After a loss or a long silence: all that no receipt has covered leaves again."""
        self._framed = self._acknowledged
        self._asked = False

    def forget(self) -> None:
        """Drops what has left, for a transport that loses a frame only together with the epoch."""
        self.receive(Receipt(self.name, self.epoch, self._framed, self._credit))

    def revoke(self) -> None:
        """Gives up unused credit. Only together with the receiver, while nothing is on its way."""
        self._credit = self.events
        self._starved = self._asked = False

    def snapshot(self) -> State:
        kept = msgspec.msgpack.encode(list(self._kept))
        return {"events": self.events, "credit": self._credit, "first": self._acknowledged, "kept": kept}

    def restore(self, state: State) -> None:
        self.events, self._credit = state["events"], state["credit"]
        self._acknowledged = self._framed = state["first"]
        self._kept = deque(msgspec.msgpack.decode(state["kept"], type=list[_Packed]))


class Receiver:
    """Hands messages on to a unit, whose room it lends out, or to a function, which needs none."""

    def __init__(self, name: str, epoch: int, target: InChannel | Callable[[Message], None]) -> None:
        self.name = name
        self.epoch = epoch
        self.messages = 0
        self.events = 0
        # How many frames may wait for a missing one. Any more are left to the replay.
        self.most_early = 4_096
        # Sees each message first, and gives it back.
        self.inspect: Callable[[Message], Message] = lambda message: message
        self._in_channel = target if isinstance(target, InChannel) else None
        self._hand_on = target.send if isinstance(target, InChannel) else target
        self._early: list[Data] = []
        self._receipted = 0
        self._repeated = self._wanted = False
        # The credit that stood after the last grant.
        self._window = 0
        # Credit that lies unused takes the unit's room, so a small unit gives it only when asked.
        unit = None if self._in_channel is None else self._in_channel.unit
        self.lends_ahead = unit is not None and (unit.limits.memory or FOREVER) >= 8 * len(unit.in_channels)

    @property
    def owes_credit(self) -> bool:
        in_channel = self._in_channel
        return in_channel is not None and (
            self._wanted or (self.lends_ahead and 2 * in_channel.credit < self._window)
        )

    def receive(self, frame: Data) -> None:
        if frame.epoch != self.epoch:
            return
        if frame.first > self.messages:
            if len(self._early) < self.most_early:
                self._early.append(frame)
            return
        self._take(frame)
        self._early.sort(key=lambda early: -early.first)
        while self._early and self._early[-1].first <= self.messages:
            self._take(self._early.pop())

    def receipt(self, every: int = 1) -> Receipt | None:
        """Call after the unit has worked. One is due with new credit, a repeat, or `every` new messages."""
        in_channel, granted = self._in_channel, 0
        if in_channel is not None and self.owes_credit:
            granted = in_channel.grant()
            if granted:
                self._wanted, self._window = False, in_channel.credit
        if not (granted or self._repeated or self.messages - self._receipted >= every):
            return None
        self._receipted, self._repeated = self.messages, False
        credit = FOREVER if in_channel is None or in_channel.ended else self.events + in_channel.credit
        return Receipt(self.name, self.epoch, self.messages, credit)

    def revoke(self) -> None:
        """Takes unused credit back, and from now on gives it only when asked."""
        if self._in_channel is not None:
            self._in_channel.use_credit(self._in_channel.credit)
        self._wanted = self.lends_ahead = False

    def snapshot(self) -> State:
        return {
            "messages": self.messages,
            "events": self.events,
            "lent": self._in_channel and self._in_channel.credit,
        }

    def restore(self, state: State) -> None:
        self.messages, self.events = state["messages"], state["events"]
        self._repeated = True
        if self._in_channel is not None:
            self._in_channel.credit = self._window = state["lent"]
            self._in_channel.unit.lent += state["lent"]

    def _take(self, frame: Data) -> None:
        known = self.messages - frame.first
        for message in map(_unpacked, frame.messages[known:]):
            self.messages += 1
            if isinstance(message, pa.RecordBatch):
                self.events += message.num_rows
            self._hand_on(self.inspect(message))
        self._repeated = self._repeated or bool(known and frame.messages)
        if frame.wants_credit:
            # If there is credit that the sender does not know of, its receipt may have been lost.
            unused = self._in_channel is None or self._in_channel.ended or self._in_channel.credit > 0
            self._repeated, self._wanted = self._repeated or unused, not unused


def _packed(message: Message, deflates: bool) -> _Packed:
    match message:
        case Watermark(time):
            return _Watermark(int(time))
        case Loss(earliest, latest, falsifies, keys):
            # Until a rule has picked its keys from them, these are whole events, which must not use the link.
            is_small = keys is not None and falsifies and keys.nbytes <= _MOST_BYTES_OF_KEYS
            return _Loss(
                int(earliest), int(latest), falsifies, _Events(batch_to_bytes(keys)) if is_small else None
            )
        case End(failure):
            return _End(failure)
        case Clocks():
            state = encode({"clocks": message.to_state()})
            return _Clocks(zlib.compress(state), True) if deflates and message.devices else _Clocks(state)
    return _Events(batch_to_bytes(message))


def _unpacked(packed: _Packed) -> Message:
    match packed:
        case _Watermark(time):
            return Watermark(time)
        case _Loss(earliest, latest, falsifies, keys):
            return Loss(earliest, latest, falsifies, None if keys is None else _keys(_unpacked(keys)))
        case _End(failure):
            return End(failure)
        case _Clocks(state, deflated):
            return Clocks.from_outside(_clocks_state(state, deflated).get("clocks"))
    if not isinstance(packed, _Events):
        return packed
    try:
        return batch_from_bytes(packed.arrow_ipc)
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise DataError(f"A batch on a channel is damaged: {error}") from None


def _keys(keys: Batch) -> Batch | None:
    """A loss with keys that cannot be told apart counts for all."""
    is_plain = set(keys.schema.types) <= {TEXT, BIGINT, DOUBLE, BOOLEAN, TIMESTAMP, DATE, INTERVAL}
    return keys if is_plain and len(set(keys.schema.names)) == keys.num_columns else None


def _clocks_state(data: bytes, deflated: bool) -> State:
    try:
        return decode(zlib.decompressobj().decompress(data, _LARGEST_INFLATED) if deflated else data)
    except (DataError, zlib.error, StopIteration, IndexError, RecursionError):
        raise DataError("The clocks on a channel are damaged.") from None
