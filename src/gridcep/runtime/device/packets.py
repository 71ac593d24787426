"""What may come on a node's topic, and the checks that it must pass before the engine sees it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa

from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import CAP, NEVER, PROVEN, Clocks
from gridcep.node.messages import Loss, Message, Watermark
from gridcep.plan.devices import PASSED_ON
from gridcep.runtime.channels import Data, Receipt, Receiver, unpack
from gridcep.runtime.device.agreement import Order, Pause, Standing
from gridcep.runtime.device.peers import Answer, Question, Reports, Seen
from gridcep.runtime.device.region import Flow, Region
from gridcep.runtime.device.versions import Version

_FOREIGN = "The packet is of another application or placement."
LARGEST_PACKET = 4 * 2**20
_WAITS, _NOTE = b"gridcep waits 1\n", b"gridcep note 1\n"


class Wait(msgspec.Struct, array_like=True, frozen=True):
    """Against the channel's direction: a rule waits for its time to reach `deadline`.

    `lead` is the furthest that any channel has come which it meets on its way.
    """

    channel: str
    epoch: int
    deadline: int
    lead: int
    # Or for the clock of the node that reads its stream to reach this.
    wakeup: int = FOREVER


Note: TypeAlias = Standing | Order | Question | Answer | Reports | Seen


def pack_note(first_epoch: int, note: Note | Pause) -> bytes:
    return _NOTE + msgspec.msgpack.encode((first_epoch, note))


def journalled(packet: bytes) -> Sequence[Data | Pause | Reports]:
    if packet.startswith(_NOTE):
        return [msgspec.msgpack.decode(packet[len(_NOTE) :], type=tuple[int, Pause | Reports])[1]]
    return [frame for frame in unpack(packet) if isinstance(frame, Data)]


def pack_waits(waits: Sequence[Wait]) -> bytes:
    return _WAITS + msgspec.msgpack.encode(waits)


class Validator:
    def __init__(self, region: Region, version: Version) -> None:
        self._first_epoch, self._last_epoch, self._epoch = version.epochs
        self._nodes = set(version.nodes)
        self._incoming = {flow.name: flow for flow in region.incoming}
        self._outgoing = {flow.name: flow for flow in region.outgoing}

    def read(self, origin: str, packet: bytes, *, is_paused: bool) -> Sequence[Data | Receipt | Wait | Note]:
        """A DataError says why the whole packet is rejected."""
        if len(packet) > LARGEST_PACKET:
            raise DataError(f"The packet has {len(packet):,} bytes, and the limit is {LARGEST_PACKET:,}.")
        if packet.startswith(_NOTE):
            epoch, note = _decoded(packet[len(_NOTE) :], tuple[int, Note])
            if epoch != self._first_epoch or origin not in self._nodes:
                raise DataError(_FOREIGN)
            return [note]
        frames: Sequence[Data | Receipt | Wait]
        frames = _decoded(packet[len(_WAITS) :], list[Wait]) if packet.startswith(_WAITS) else unpack(packet)
        for frame in frames:
            if frame.epoch != self._epoch:
                # The nodes switch to new rules one after another.
                if is_paused or frame.epoch == self._last_epoch:
                    return []
                raise DataError(_FOREIGN)
            if isinstance(frame, Data):
                self._check_data(origin, frame)
            elif (flow := self._outgoing.get(frame.channel)) is None or flow.destination != origin:
                raise DataError("The packet answers a channel that does not lead to its sender.")
            elif isinstance(frame, Wait):
                _check_range(BEGINNING, frame.deadline, frame.lead, frame.wakeup)
            else:
                _check_range(0, frame.messages, frame.credit)
        return frames

    def _check_data(self, origin: str, frame: Data) -> None:
        flow = self._incoming.get(frame.channel)
        if flow is None or flow.origin != origin:
            raise DataError("The packet names a channel that does not lead here from its sender.")
        _check_range(0, frame.first)
        trial = Receiver(frame.channel, frame.epoch, lambda message: _check_message(flow, message))
        trial.receive(msgspec.structs.replace(frame, first=0))


def _decoded(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"A channel packet is damaged: {error}") from None


def _check_message(flow: Flow, message: Message) -> None:
    if isinstance(message, Watermark):
        _check_range(BEGINNING, message.time)
    elif isinstance(message, Loss):
        _check_range(BEGINNING, message.earliest, message.latest)
    elif isinstance(message, Clocks):
        for news in message.devices:
            moments = news.values[:, [PROVEN, CAP]]
            # A device that has no time yet is before the beginning by its stream's LATENESS.
            _check_range(BEGINNING - NEVER, int(moments.min(initial=0)), int(moments.max(initial=0)))
            columns = len(news.key.split(", "))
            if not news.devices or (news.key != PASSED_ON and len(news.devices) > columns):
                raise DataError("The devices' times on a channel lack their keys, or have too many.")
    elif isinstance(message, pa.RecordBatch):
        schema = message.schema
        for field in flow.stage.schema:
            index = schema.get_field_index(field.name)
            if index < 0 or schema.field(index).type != field.type:
                raise DataError(f"A batch lacks the channel's column {field.name}, of type {field.type}.")
        if not message.num_rows or message.column(TIME).null_count or message.column(SEQ).null_count:
            raise DataError("A batch is empty, or has events without a time.")
        if message.nbytes > LARGEST_PACKET:
            raise DataError(f"A batch unpacks to more than {LARGEST_PACKET:,} bytes.")


def _check_range(least: int, *numbers: int) -> None:
    if not all(least <= number <= FOREVER for number in numbers):
        raise DataError("The packet has a number out of range.")
