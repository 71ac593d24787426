"""The bare clients that the live benchmarks compare the server with. Each runs as a process of its own.

They print "ready" once subscribed, and a line for each marker event.
"""

import json
import socket
import sys
from collections.abc import Callable
from typing import Any


def _mqtt(port: str, topic: str, on_message: Callable[[Any, Any, Any], None]) -> None:
    from paho.mqtt import client as paho
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    # As many messages in flight as the server allows itself.
    session = Properties(PacketTypes.CONNECT)
    session.SessionExpiryInterval, session.ReceiveMaximum = 3600, 60_000
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, "bare", protocol=paho.MQTTv5)
    client.on_message = on_message
    client.on_subscribe = lambda *_: print("is ready", file=sys.stderr, flush=True)
    client.connect("127.0.0.1", int(port), clean_start=False, properties=session)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe(topic, qos=1)
    client.loop_forever()


def subscribe(port: str) -> None:
    def on_message(_client: Any, _data: Any, message: Any) -> None:
        if b"marker" in message.payload:
            print("{}", flush=True)

    _mqtt(port, "events", on_message)


def republish(port: str, topic: str) -> None:
    def on_message(client: Any, _data: Any, message: Any) -> None:
        if b"bad_voltage" in message.payload:
            client.publish("alerts", message.payload, qos=1)

    _mqtt(port, topic, on_message)


def consume(address: str, topic: str) -> None:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

    settings = {"group.id": "bare", "fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": address, **settings})
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    print("is ready", file=sys.stderr, flush=True)
    while True:
        for record in consumer.consume(1000, 0.005):
            if json.loads(record.value())["kind"] == "marker":
                print("{}", flush=True)


if __name__ == "__main__":
    {peer.__name__: peer for peer in (subscribe, republish, consume)}[sys.argv[1]](*sys.argv[2:])
