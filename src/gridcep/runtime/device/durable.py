"""The sending end of a channel that outlives its process: a unit, then a spool on disk, then a `Sender`.

The spool holds two kinds of record: the unit's messages, and notes of how they were cut to fit the credit.
A note is durable before its frame leaves, so a restart gives every number the same message as before.
The unit's work is repeated after a restart, perhaps in other batches; events that are spooled are left out.
"""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gridcep.model.events import Batch, times
from gridcep.model.state import State, decode, encode
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import ANNOUNCED, Clocks
from gridcep.node.limits import limits_by_stage
from gridcep.node.messages import End, Loss, Message, Watermark, from_state, to_state
from gridcep.runtime.channels import Data, Receipt, Sender
from gridcep.runtime.deduplicator import Deduplicator, identifying
from gridcep.runtime.device.news import NewsFilter, news_filters
from gridcep.runtime.device.read_times import ReadTimes
from gridcep.runtime.device.region import Region
from gridcep.state.log import Log

_log = logging.getLogger(__name__)

LARGEST_EVENT = 3 * 2**20
# An urgent frame can get behind a window of each routine channel, and a silence repeats one piece.
_PIECE_BYTES = 32 * 2**10
_WINDOW_BYTES = 256 * 2**10
# What a message costs beside its columns, roughly.
_BATCH_BYTES, _MARK_BYTES, _DEVICE_BYTES = 512, 32, 64
# While the receiver keeps up, the rest waits in the unit's output channel, where urgent events overtake.
_EVENTS_AHEAD = 8_192
_READ_AHEAD_BYTES = 2**20


@dataclass
class _Waiting:
    start: int
    message: Message
    # Of a batch, the rows that have left.
    taken: int = 0


class DurableChannel:
    """A unit's channel. `send` only collects; `write` and `commit` may be repeated after an OSError."""

    def __init__(self, sender: Sender, spool: Log, known_by: Sequence[str]) -> None:
        """An event that is made again has the same values in the columns `known_by`."""
        self.sender = sender
        self.lossy = sender.lossy
        self.spool = spool
        # Adds to a batch what its receiver should know of it.
        self.stamp: Callable[[Batch], Batch] = lambda batch: batch
        self.news: NewsFilter | None = None
        # Whether the unit may go on without credit, because the receiver takes nothing.
        self.spilling = True
        # Whether the unit has found no room since this was set back.
        self.refused = False
        self.events = 0
        self.too_large = 0
        self.promised = BEGINNING
        # Messages that the sender has been given, and those that a receipt has covered.
        self.numbered = self.acknowledged = 0
        self._ended = self._has_announced = False
        self._unwritten: list[Message] = []
        # What a write that failed has left.
        self._records_due: list[bytes] = []
        self._head: deque[_Waiting] = deque()
        self._read_to = 0
        self._floor = BEGINNING
        self._cuts: list[Any] = []
        self._window: deque[int] = deque()
        self._known_by = known_by
        # During a recovery, the events that the spool has already.
        self.repeats: Deduplicator | None = None
        self._needed_from = deque([0], maxlen=2)

    @property
    def waiting_events(self) -> int:
        return self.events - self.sender.events

    @property
    def waiting_bytes(self) -> int:
        return self.spool.end - self.cursor

    @property
    def is_idle(self) -> bool:
        return not (
            self.waiting_bytes or self._unwritten or self._records_due or self._window or self.refused
        )

    @property
    def has_backlog(self) -> bool:
        return self.waiting_events > _EVENTS_AHEAD

    def room(self) -> int:
        if self.spilling:
            return FOREVER
        room = max(0, min(self.sender.room(), _EVENTS_AHEAD) - self.waiting_events)
        self.refused = self.refused or not room
        return room

    def send(self, message: Message) -> None:
        if isinstance(message, pa.RecordBatch):
            if self.news is not None:
                self.news.note(message)
            self._send_events(message if self.repeats is None else self.repeats.new_among(message))
        elif isinstance(message, Clocks | Loss) or self._follow(message):
            last = self._unwritten[-1] if self._unwritten else None
            if isinstance(message, Watermark) and isinstance(last, Watermark):
                self._unwritten.pop()
            self._unwritten.append(message)

    def receive(self, receipt: Receipt) -> bool:
        """Whether it brought news."""
        news = self.sender.receive(receipt) or receipt.messages > self.acknowledged
        while self.acknowledged < receipt.messages and self._window:
            self._window.popleft()
            self.acknowledged += 1
        return news

    def write(self) -> None:
        """News is trimmed only now, when the step's events on all channels are known."""
        for message in self._unwritten:
            pieces: Iterable[Message] = [message]
            if isinstance(message, Clocks):
                wanted = message if self.news is None else self.news.trimmed(message)
                pieces = wanted.pieces(_PIECE_BYTES // _DEVICE_BYTES)
            self._records_due += (encode({"message": to_state(piece)}) for piece in pieces)
        self._unwritten.clear()
        if self._records_due:
            self.spool.append(self._records_due)
            self._records_due = []

    def commit(self, *, beyond_credit: bool = False) -> None:
        """Numbers what the credit and the window allow, durably. Only then may `frames` be called."""
        self.write()
        free = _WINDOW_BYTES - sum(self._window)
        while free > 0 and self._read_ahead() and (cut := self._next_cut(beyond_credit)) is not None:
            self._cuts.append(cut)
            self._number(cut)
            free -= self._window[-1]
        if self._cuts:
            note = encode({"cuts": self._cuts, "acknowledged": self.acknowledged})
            self.spool.append([note], durably=True)
            self._cuts = []
            self._read_ahead()

    def frames(self) -> Iterator[Data]:
        """Those that have not left yet, of at most two pieces or one large event each."""
        most = max(1, 2 * _PIECE_BYTES // max(self._window, default=1))
        while (frame := self.sender.frame(most)) is not None:
            yield frame

    def snapshot(self) -> State:
        """After `commit`, and once the spool is synced."""
        return {
            "sender": self.sender.snapshot(),
            "window": list(self._window),
            "counts": [self.events, self.too_large, self.numbered, self.acknowledged],
            "time": [self.promised, self._floor, self._ended],
            "spool": [self.cursor, self._head[0].taken if self._head else 0, self.spool.end],
        }

    def checkpointed(self, cursor: int) -> bool:
        """The checkpoint before this one must stay usable too. False if another would free more."""
        self._needed_from.append(cursor)
        self.spool.release(self._needed_from[0])
        return self._needed_from[0] == cursor

    def restore(self, state: State) -> None:
        """Comes back to where the spool ends, which is after the snapshot."""
        self.sender.restore(state["sender"])
        self._window = deque(state["window"])
        self.events, self.too_large, self.numbered, self.acknowledged = state["counts"]
        self.promised, self._floor, self._ended = state["time"]
        self._read_to, taken, end = state["spool"]
        self._needed_from.append(self._read_to)
        if self._read_ahead():
            self._head[0].taken = taken
        for _, record in self._records(end):
            if "cuts" in record:
                self.receive(Receipt(self.sender.name, self.sender.epoch, record["acknowledged"], 0))
                for cut in record["cuts"]:
                    self._read_ahead()
                    self._number(cut)
            elif isinstance(message := from_state(record["message"]), pa.RecordBatch):
                self.events += message.num_rows
            elif isinstance(message, Watermark | End):
                self._follow(message)
        spooled = (from_state(record["message"]) for _, record in self._records(end) if "message" in record)
        batches = (each.select(self._known_by) for each in spooled if isinstance(each, pa.RecordBatch))
        self.repeats = Deduplicator(batches)

    def recovered(self) -> None:
        """The unit has repeated all its work."""
        self.repeats, self.spilling = None, False

    @property
    def cursor(self) -> int:
        return self._head[0].start if self._head else self._read_to

    def _follow(self, mark: Watermark | End) -> bool:
        """Whether it says anything new."""
        before = self.promised, self._ended
        if isinstance(mark, End) and mark.failure is not None:
            return True
        if isinstance(mark, End):
            self._ended = True
        else:
            self.promised = max(self.promised, mark.time)
        return before != (self.promised, self._ended)

    def _send_events(self, batch: Batch) -> None:
        if batch.num_rows > 1 and batch.nbytes > _PIECE_BYTES:
            rows = max(1, min(batch.num_rows // 2, batch.num_rows * _PIECE_BYTES // batch.nbytes))
            for first in range(0, batch.num_rows, rows):
                self._send_events(batch.slice(first, rows))
        elif batch.num_rows and batch.nbytes > LARGEST_EVENT:
            self.too_large += 1
            _log.error(
                "An event of %d bytes is too large for %s, and is lost.", batch.nbytes, self.sender.name
            )
            self._unwritten.append(Loss(int(times(batch)[0]), int(times(batch)[0])))
        elif batch.num_rows:
            self.events += batch.num_rows
            self._unwritten.append(self.stamp(batch))

    def _records(self, offset: int) -> Iterator[tuple[int, State]]:
        return ((end, decode(record)) for end, record in self.spool.read(offset))

    def _read_ahead(self) -> bool:
        """Whether any message waits."""
        if self._read_to - self.cursor < _READ_AHEAD_BYTES // 2:
            for end, record in self._records(self._read_to):
                if "message" in record:
                    self._head.append(_Waiting(self._read_to, from_state(record["message"])))
                self._read_to = end
                if end - self.cursor >= _READ_AHEAD_BYTES:
                    break
        return bool(self._head)

    def _next_cut(self, beyond_credit: bool) -> Any:
        """So many rows of the first batch, 0 for the first mark, or a watermark that overtakes them."""
        head = self._head[0]
        if not isinstance(head.message, pa.RecordBatch):
            return 0
        if rows := min(head.message.num_rows - head.taken, FOREVER if beyond_credit else self.sender.room()):
            return rows
        if (floor := self._waiting_floor()) <= self._floor:
            return None
        if self._has_announced or not any(isinstance(each.message, Clocks) for each in self._head):
            return to_state(Watermark(floor))
        self._has_announced = True
        return to_state(ANNOUNCED)

    def _waiting_floor(self) -> int:
        """A full receiver can often make room once it learns how far time has come."""
        earliest, floor = FOREVER, BEGINNING
        for waiting in self._head:
            if isinstance(waiting.message, pa.RecordBatch):
                earliest = min(earliest, int(times(waiting.message)[waiting.taken :].min()))
            elif (
                isinstance(waiting.message, Watermark) and floor < earliest and waiting.message.time < FOREVER
            ):
                floor = min(earliest, waiting.message.time)
            elif not isinstance(waiting.message, Clocks):
                break
        return floor

    def _number(self, cut: Any) -> None:
        head = self._head[0]
        if not isinstance(cut, int):
            message = from_state(cut)
        elif isinstance(head.message, pa.RecordBatch):
            message = head.message.slice(head.taken, cut)
            head.taken += cut
            if head.taken == head.message.num_rows:
                self._head.popleft()
        else:
            message = self._head.popleft().message
        if isinstance(message, Watermark):
            self._floor = max(self._floor, message.time)
        self.sender.send(message)
        self.numbered += 1
        size = _BATCH_BYTES + message.nbytes if isinstance(message, pa.RecordBatch) else _MARK_BYTES
        for news in message.devices if isinstance(message, Clocks) else ():
            size += _BATCH_BYTES + _DEVICE_BYTES * len(news.values)
        self._window.append(size)


def durable_channels(
    region: Region, epoch: int, folder: Path, read_times: ReadTimes
) -> dict[str, DurableChannel]:
    """By name, the most urgent first."""
    placed, limits, filters = region.deployment.by_name, limits_by_stage(region.plan), news_filters(region)
    channels = {}
    for flow in sorted(region.outgoing, key=lambda flow: limits[flow.stage.id].priority):
        if flow.receiver is None:
            sender = Sender(flow.name, epoch, credit=FOREVER)
        else:
            sender = Sender(flow.name, epoch, lossy=limits[placed[flow.receiver].stage].lossy)
        sender.deflates = True
        spool = Log(folder / hashlib.sha256(flow.name.encode()).hexdigest()[:12])
        channels[flow.name] = channel = DurableChannel(sender, spool, identifying(flow.stage))
        channel.stamp, channel.news = partial(read_times.stamped, flow.name), filters.get(flow.name)
    return channels
