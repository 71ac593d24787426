"""Carries packets between named nodes through an MQTT broker, on the topics PREFIX/TO/FROM.

Packets go at QoS 0 in a clean session. The channel protocol mends every loss, so the broker stores nothing.
"""

import logging
import select
import ssl
from collections import deque
from collections.abc import Sequence
from threading import Event, Lock, Thread
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

from paho.mqtt import client as paho
from paho.mqtt.reasoncodes import ReasonCode

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Backoff
from gridcep.connectors.live.mqtt_link import LINK_OPTIONS, Link
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.model.errors import DataError, ProgramError

_log = logging.getLogger(__name__)

# What may wait in each direction. Reading pauses there, and a packet to send is left to the replay.
_QUEUE_BYTES = 4 * 2**20
# What a packet costs in a queue beside its bytes.
_PACKET_OVERHEAD = 200
# An MQTT 5 broker is asked to discard larger ones, since the client reads a packet whole.
_LARGEST_MQTT_PACKET = 8 * 2**20
_DEFAULT_PREFIX = "gridcep"

# The node that a packet comes from, the one that it goes to, and its bytes.
Parcel: TypeAlias = tuple[str, str, bytes]


class _Queue(Wakeup):
    """Packets between two threads. Its descriptor is readable while there are some."""

    def __init__(self) -> None:
        super().__init__()
        self._packets: deque[Parcel] = deque()
        self._bytes = 0
        self._lock = Lock()

    @property
    def full(self) -> bool:
        return self._bytes >= _QUEUE_BYTES

    def put(self, origin: str, destination: str, packet: bytes) -> None:
        with self._lock:
            self._packets.append((origin, destination, packet))
            self._bytes += len(origin) + len(packet) + _PACKET_OVERHEAD
            if len(self._packets) == 1:
                self.ring()

    def take(self) -> list[Parcel]:
        with self._lock:
            self.clear()
            packets, self._bytes = list(self._packets), 0
            self._packets.clear()
        return packets


class MqttTransport:
    """A thread of its own keeps the connection, so no call waits for the network."""

    def __init__(self, address: Address, nodes: Sequence[str]) -> None:
        """It takes the packets that are sent to any of these nodes."""
        address.allow(LINK_OPTIONS)
        self._prefix = address.path.strip("/") or _DEFAULT_PREFIX
        if set(self._prefix) & set("+#") or self._prefix.startswith("$") or not self._prefix.isprintable():
            raise ProgramError(f"{address}: the topic prefix cannot hold a wildcard or start with $.")
        self.label = str(address)
        self.connected = False
        # How often it has been subscribed. Packets may have been lost before each time.
        self.connections = 0
        self._address = address
        self._nodes = nodes
        self._link = Link(address)
        self._backoff = Backoff()
        self._refusal: str | None = None
        self._closing = Event()
        self._thread = Thread(target=self._keep_connected, name="mqtt-transport", daemon=True)

    def open(self) -> None:
        self._incoming, self._outgoing = _Queue(), _Queue()
        self._thread.start()

    def fileno(self) -> int:
        return self._incoming.fileno()

    def send(self, origin: str, destination: str, packet: bytes) -> None:
        if self.connected and not self._outgoing.full:
            self._outgoing.put(origin, destination, packet)

    def take(self) -> list[Parcel]:
        """The packets that have come, each with the nodes that its topic names."""
        if self._refusal is not None and not self.connections:
            raise DataError(f"{self._address}: {self._refusal}.")
        return self._incoming.take()

    def topic(self, origin: str, destination: str) -> str:
        return f"{self._prefix}/{quote(destination, safe='')}/{quote(origin, safe='')}"

    def close(self) -> None:
        self._closing.set()
        self._outgoing.ring()
        self._thread.join(1)
        # One that still waits for a dead host to answer ends with the process.
        if not self._thread.is_alive():
            self._incoming.close()
            self._outgoing.close()

    def _keep_connected(self) -> None:
        while not self._closing.is_set():
            cause = "the connection was lost"
            try:
                self._converse()
            except ssl.SSLCertVerificationError as error:
                self._refusal = f"its certificate is not trusted ({error.verify_message})"
            except Exception as error:
                cause = getattr(error, "strerror", None) or str(error)
            self.connected = False
            if not (
                self._closing.is_set() or self._backoff.failures or (self._refusal and not self.connections)
            ):
                _log.warning("%s: %s. Output waits on disk.", self._address, self._refusal or cause)
            self._closing.wait(self._backoff.next_wait())

    def _converse(self) -> None:
        link, client, greeted = self._link, self._link.client, False
        client.on_message, client.on_subscribe = self._on_message, self._on_subscribe
        link.dial(_LARGEST_MQTT_PACKET)
        self._refusal = None
        while link.fileno() is not None and self._refusal is None and not self._closing.is_set():
            self._wait()
            while not self._incoming.full and link.readable():
                client.loop_read()
            if link.answer is not None and not greeted:
                greeted = True
                self._greet(link.answer)
            link.maintain()
            self._publish()
            link.quick_ack()
        link.hang_up()

    def _wait(self) -> None:
        """While the socket cannot take more, packets stay in our queue, which has a limit."""
        connection, blocked = self._link.fileno(), self._link.client.want_write()
        paused = self._incoming.full
        if connection is not None and (paused or not self._link.readable()):
            readers = ([] if paused else [connection]) + ([] if blocked else [self._outgoing.fileno()])
            select.select(readers, [connection] if blocked else [], [], 0.01 if paused else 0.5)

    def _publish(self) -> None:
        if not self._link.client.want_write():
            for origin, destination, packet in self._outgoing.take():
                self._link.client.publish(self.topic(origin, destination), packet)

    def _greet(self, answer: ReasonCode) -> None:
        if not answer.is_failure:
            self._link.client.subscribe([(self.topic("", node) + "+", 0) for node in self._nodes])
        elif str(answer) not in ("Server unavailable", "Server busy"):
            self._refusal = f"the broker refused the connection ({answer})"

    def _on_subscribe(self, _client: Any, _data: Any, _id: int, reasons: list[ReasonCode], _: Any) -> None:
        if failures := [reason for reason in reasons if reason.is_failure]:
            self._refusal = f"the broker refused the subscription ({failures[0]})"
            return
        if self._backoff.failures:
            _log.info("%s is connected.", self._address)
        self._backoff.reset()
        self.connected = True
        self.connections += 1
        self._incoming.ring()

    def _on_message(self, _client: Any, _data: Any, message: paho.MQTTMessage) -> None:
        *_, destination, origin = message.topic.split("/")
        self._incoming.put(unquote(origin), unquote(destination), bytes(message.payload))
