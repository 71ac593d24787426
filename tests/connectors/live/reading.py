"""Drives a source as the server would."""

from gridcep.formats.decoding import decode
from tests.services import wait_until


class Reading:
    def __init__(self, source, position=None):
        self.source = source
        self.position = {} if position is None else position
        self.messages = []
        self.redelivered = 0
        source.open(self.position)

    def poll(self, acknowledge=True):
        self.last = self.source.poll()
        self.position.update(self.last.progress)
        self.messages += self.last.messages
        self.redelivered += self.last.redelivered
        if acknowledge:
            self.source.acknowledge()
        return self.last

    def until(self, condition, acknowledge=True):
        wait_until(lambda: self.poll(acknowledge) and condition(), step=0.002)
        return self

    def connect(self):
        return self.until(lambda: self.source.connected)

    def take(self, count, acknowledge=True):
        self.until(lambda: len(self.rows) >= count, acknowledge)
        return self.rows

    @property
    def rows(self):
        return [row for messages in self.messages for row in decode(messages, None).rows]

    @property
    def payloads(self):
        return [payload for messages in self.messages for payload in messages.payloads]
