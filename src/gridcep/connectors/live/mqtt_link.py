"""A connection to an MQTT broker, driven by its caller."""

import select
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from gridcep.connectors.live.address import CREDENTIAL_OPTIONS, TLS_OPTIONS, Address
from gridcep.connectors.live.tls import tls_context
from gridcep.model.errors import ProgramError

LINK_OPTIONS = (*CREDENTIAL_OPTIONS, *TLS_OPTIONS, "version")

_KEEPALIVE_SECONDS = 10
_SESSION_SECONDS = 30 * 24 * 3600
# Messages in flight do not count against a broker's queue limit, past which it drops them. The rest of the
# packet ids are left for that queue.
_RECEIVE_MAXIMUM = 60_000


class _Client(paho.Client):
    """For each message of MQTT 5, paho builds a table of all properties. That is half the cost of reading.

    A message that has none is one of 3.1.1 but for a zero byte, and is read as that. This leans on paho's
    internals, so pyproject.toml allows only the versions that are known to have them.
    """

    def _handle_publish(self) -> MQTTErrorCode:
        packet, has_id = self._in_packet["packet"], self._in_packet["command"] & 0b110
        at = 2 + int.from_bytes(packet[:2]) + (2 if has_id else 0)
        if self._protocol != paho.MQTTv5 or packet[at : at + 1] != b"\0":
            return super()._handle_publish()
        del packet[at]
        self._protocol = paho.MQTTv311
        try:
            return super()._handle_publish()
        finally:
            self._protocol = paho.MQTTv5


class Link:
    """One client, and how its connection stands."""

    def __init__(self, address: Address, client_id: str = "") -> None:
        self._address = address
        self._persistent = bool(client_id)
        self.version_5 = address.choice("version", ("5", "3.1.1")) == "5"
        self.client = _Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if self.version_5 else not self._persistent,
            protocol=paho.MQTTv5 if self.version_5 else paho.MQTTv311,
            manual_ack=True,
            reconnect_on_failure=False,
        )
        self.client.on_connect = self._on_connect
        # The broker's answer to the last `dial`.
        self.answer: ReasonCode | None = None
        self.session_present = False
        self.receive_maximum = 20
        if "user" in address.options:
            self.client.username_pw_set(address.options["user"], address.secret("password"))
        if address.scheme == "mqtts":
            self.client.tls_set_context(tls_context(address))
        elif any(name in address.options for name in TLS_OPTIONS):
            raise ProgramError(f"{address}: certificates need the scheme mqtts://.")

    def dial(self, largest_packet: int | None = None) -> None:
        """Waits for the socket, not for the broker's answer."""
        self.answer = None
        host, port = self._address.host_and_port(8883 if self._address.scheme == "mqtts" else 1883)
        if self.version_5 and self._persistent:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = _SESSION_SECONDS
            properties.ReceiveMaximum = _RECEIVE_MAXIMUM
            self.client.connect(host, port, _KEEPALIVE_SECONDS, clean_start=False, properties=properties)
        elif self.version_5 and largest_packet is not None:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.MaximumPacketSize = largest_packet
            self.client.connect(host, port, _KEEPALIVE_SECONDS, clean_start=True, properties=properties)
        else:
            self.client.connect(host, port, _KEEPALIVE_SECONDS)
        self.tune(socket.TCP_NODELAY)

    def subscribe(self, topic: str) -> None:
        if self.version_5:
            # Retained messages come once, and not again with every reconnection.
            options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
            self.client.subscribe(topic, options=options)
        else:
            self.client.subscribe(topic, qos=1)

    def fileno(self) -> int | None:
        connection = self.client.socket()
        return None if connection is None else connection.fileno()

    def readable(self, seconds: float = 0) -> bool:
        connection = self.client.socket()
        if connection is None:
            return False
        if isinstance(connection, ssl.SSLSocket) and connection.pending():
            return True
        return bool(select.select([connection], [], [], seconds)[0])

    def maintain(self) -> None:
        if self.client.want_write():
            self.client.loop_write()
        self.client.loop_misc()

    def tune(self, option: int, *, on: bool = True) -> None:
        if isinstance(connection := self.client.socket(), socket.socket):
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, option, int(on))

    def quick_ack(self) -> None:
        """Mosquitto holds a small packet back until the one before is acknowledged."""
        if hasattr(socket, "TCP_QUICKACK"):
            self.tune(socket.TCP_QUICKACK)

    def acknowledge(self, packet_ids: Sequence[int]) -> None:
        """In one TCP segment where the system can, which spares both ends a wake-up for each."""
        cork = getattr(socket, "TCP_CORK", None) if len(packet_ids) > 1 else None
        if cork is not None:
            self.tune(cork)
        for packet_id in packet_ids:
            self.client.ack(packet_id, 1)
        if cork is not None:
            self.tune(cork, on=False)

    def hang_up(self) -> None:
        self.client.disconnect()

    def _on_connect(self, _client: Any, _data: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        self.answer = reason
        self.session_present = flags.session_present
        self.receive_maximum = getattr(properties, "ReceiveMaximum", 100 if self.version_5 else 20)
