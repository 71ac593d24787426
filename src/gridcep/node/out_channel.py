"""An output queue with its channel: the place where a producer waits."""

from gridcep.model.events import Batch
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.latency import Latencies
from gridcep.node.limits import Limits
from gridcep.node.messages import Channel, Loss, Mark, Message, Watermark
from gridcep.node.queues import EventQueue


class OutChannel:
    def __init__(self, channel: Channel, limits: Limits, waits: Latencies) -> None:
        self.channel = channel
        self.queue = EventQueue(limits)
        # Rows of a table that the receiver has had already, while the sender is given the table again.
        self.skip = 0
        # From production to notification.
        self._waits = waits
        self._promised = BEGINNING

    def put(self, batch: Batch, now: int) -> None:
        if self.skip:
            batch, self.skip = batch.slice(min(self.skip, batch.num_rows)), max(0, self.skip - batch.num_rows)
            if not batch.num_rows:
                return
        if not self.queue and batch.num_rows <= self.channel.room():
            self._waits.add(0, batch.num_rows)
            self.channel.send(batch)
        else:
            self.queue.put(batch, now)

    def feed(self, message: Message, now: int) -> None:
        """Any message, from outside the plan."""
        if isinstance(message, Mark):
            self.put_mark(message)
        elif isinstance(message, Loss):
            self.channel.send(message)
        else:
            self.put(message, now)

    def put_mark(self, mark: Mark) -> None:
        if self.queue:
            self.queue.put_mark(mark)
        else:
            self._send_mark(mark)

    def flush(self, now: int, *, impatient: bool = False) -> None:
        """Notifies what the channel has room for; if impatient, a lossy receiver gets the rest too."""
        queue = self.queue
        while (
            queue.rows and (room := FOREVER if impatient and self.channel.lossy else self.channel.room()) > 0
        ):
            parcel = queue.take(room)
            self._waits.add(now - parcel.since, parcel.batch.num_rows)
            self.channel.send(parcel.batch)
        for mark in queue.take_marks():
            self._send_mark(mark)
        # A full receiver can often make room once it learns how far time has come.
        for mark in queue.early_marks() if queue.rows else ():
            self._send_mark(mark)

    def _send_mark(self, mark: Mark) -> None:
        if isinstance(mark, Watermark):
            if mark.time <= self._promised:
                return
            self._promised = mark.time
        self.channel.send(mark)
