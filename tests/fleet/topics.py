"""A stand-in for an MQTT input on which each meter has a topic of its own."""

import json

from gridcep.connectors.live.contract import Delivery, Messages, PolledSource
from tests.runtime.live.rig import route


class Topics(PolledSource):
    def __init__(self):
        self.waiting = []

    def feeding(self, stream):
        """Settings for a `Rig`."""
        return {"inputs": [route(stream, "mqtt://127.0.0.1/meters/+")], "opener": lambda *_: self}

    def open(self, position):
        pass

    def poll(self):
        events, self.waiting = self.waiting, []
        payloads = [json.dumps(event).encode() for event in events]
        messages = Messages(payloads, origins=[f"meters/{event['meter']}" for event in events])
        return Delivery([messages] if events else (), caught_up={"": True})
