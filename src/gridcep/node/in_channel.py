"""An input queue with its channel: the place where room is granted to a producer."""

from typing import Protocol

import pyarrow as pa

from gridcep.model.events import TIME
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import UNHEARD
from gridcep.node.limits import Limits
from gridcep.node.messages import Message
from gridcep.node.queues import EventQueue


class Owner(Protocol):
    """The unit that an input channel leads into."""

    name: str
    limits: Limits
    in_channels: list["InChannel"]
    # The room that it has promised to other nodes.
    lent: int

    def room(self, in_channel: "InChannel", share: int = 1) -> int: ...

    def receive(self, in_channel: "InChannel", message: Message) -> None: ...


class InChannel:
    """The receiving end of one channel. Within a node it is the channel itself."""

    def __init__(self, unit: Owner, port: int) -> None:
        self.unit = unit
        self.port = port
        self.queue = EventQueue(unit.limits)
        self.watermark = BEGINNING
        self.clocks = UNHEARD
        self.ended = False
        # Room promised to a sender on another node, and not yet used.
        self.credit = 0

    @property
    def lossy(self) -> bool:
        return self.unit.limits.lossy

    def room(self) -> int:
        return FOREVER if self.ended else self.unit.room(self)

    def grant(self) -> int:
        """Reserves room for a sender on another node, and says how much more it may send."""
        # A credit cannot be taken back, so a bounded unit lends only part of its room.
        share = 1 if self.unit.limits.memory is None else 4
        room = self.unit.room(self, share)
        self.credit += room
        self.unit.lent += room
        return room

    def use_credit(self, events: int) -> None:
        used = min(events, self.credit)
        self.credit -= used
        self.unit.lent -= used

    def send(self, message: Message) -> None:
        # A table that is loaded again for a new reader also reaches those that have had all its rows.
        if not (self.ended and isinstance(message, pa.RecordBatch)):
            self.unit.receive(self, message)

    def rank(self) -> tuple[int, int]:
        """Among input channels with events, the lowest is served first."""
        head = self.queue.head()
        assert head is not None
        return head.priority, head.batch.column(TIME)[0].as_py()
