"""MQTT at QoS 1. The client is driven by its caller, so no thread stands between a message and the engine."""

import logging
import re
import ssl
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.reasoncodes import ReasonCode

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import (
    BYTES_PER_POLL,
    Backoff,
    Delivery,
    Messages,
    Outage,
    Position,
    Result,
)
from gridcep.connectors.live.mqtt_link import LINK_OPTIONS, Link
from gridcep.connectors.live.payloads import Envelope, folded_fields
from gridcep.formats.messages import LARGEST_MESSAGE
from gridcep.model.errors import DataError, ProgramError

_log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_PACKET_IDS = 65_535
# Few, since reading them holds the other inputs up.
_PACKETS_PER_POLL = 400
_LOGIN_REFUSED = ("Bad user name or password", "Not authorized")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class MqttSource:
    """A persistent session, whose messages are acknowledged once they are durable.

    After a lost connection the broker first sends again, in order, what it has no acknowledgement for, with
    the DUP flag and the old packet ids. Some of those may be durable already. The position therefore maps
    each packet id to a checksum of the last durable message that had it. Nothing is left out unless flag, id
    and checksum all agree and no new message has come yet, so two honest identical messages both count.
    """

    def __init__(self, address: Address, client_id: str) -> None:
        address.allow(LINK_OPTIONS)
        self._address = address
        self._filter, self._topic_columns = _subscription(address)
        self._link = Link(address, client_id)
        self._link.client.on_message = lambda _client, _data, message: self._inbox.append(message)
        self._link.client.on_subscribe = self._on_subscribe
        self._inbox: list[paho.MQTTMessage] = []
        self._unacknowledged: list[int] = []
        self._position: Position = {}
        self._dialling: Future[None] | None = None
        self._backoff = Backoff()
        self._next_dial = 0.0
        self._greeted = self._subscribed = self._ever_subscribed = self._may_repeat = False
        self._refusal: str | None = None

    @property
    def connected(self) -> bool:
        return self._subscribed

    def open(self, position: Position) -> None:
        self._position = position
        self._dial()

    def fileno(self) -> int | None:
        return None if self._dialling else self._link.fileno()

    def poll(self) -> Delivery:
        if not self._has_socket():
            return Delivery(caught_up={"": False})
        more = self._read()
        progress: Position = {}
        if self._link.answer is not None and not self._greeted:
            self._greet(progress)
        if self._subscribed and not self._position.get("subscribed"):
            progress["subscribed"] = True
        self._link.maintain()
        if self._refusal is not None:
            self._link.hang_up()
        if self._link.fileno() is None:
            self._lose(self._refusal or "the connection was lost")
        inbox, self._inbox = self._inbox, []
        self._unacknowledged += [message.mid for message in inbox if message.qos]
        fresh = self._leave_out_repeats(inbox, progress)
        return Delivery(
            [self._gather(fresh)] if fresh else (),
            progress,
            {"": self._subscribed and not more},
            redelivered=len(inbox) - len(fresh),
            more=more,
        )

    def acknowledge(self) -> None:
        packet_ids, self._unacknowledged = self._unacknowledged, []
        if self._greeted:
            self._link.acknowledge(packet_ids)

    def close(self) -> None:
        if self._dialling is None:
            self._link.hang_up()

    def _dial(self) -> None:
        dialling = self._dialling = Future()

        def dial() -> None:
            try:
                self._link.dial()
                dialling.set_result(None)
            except (OSError, ValueError) as error:
                dialling.set_exception(error)

        Thread(target=dial, name="mqtt-dial", daemon=True).start()

    def _has_socket(self) -> bool:
        if self._dialling is not None:
            if not self._dialling.done():
                return False
            error, self._dialling = self._dialling.exception(), None
            if isinstance(error, ssl.SSLCertVerificationError):
                self._refusal = f"its certificate is not trusted ({error.verify_message})"
            if error is not None:
                self._lose(self._refusal or getattr(error, "strerror", None) or str(error))
            return error is None
        if self._link.fileno() is not None:
            return True
        if self._greeted:
            self._lose("the connection was lost")
        elif time.monotonic() >= self._next_dial:
            self._dial()
        return False

    def _read(self) -> bool:
        """Says whether it left something unread."""
        inbox, read_packet, size = self._inbox, self._link.client.loop_read, 0
        for _ in range(_PACKETS_PER_POLL):
            count = len(inbox)
            read_packet()
            if len(inbox) > count:
                size += len(inbox[-1].payload)
                if size > BYTES_PER_POLL:
                    break
            elif not self._link.readable():
                return False
        return True

    def _greet(self, progress: Position) -> None:
        answer = self._link.answer
        assert answer is not None
        if answer.is_failure:
            if str(answer) in _LOGIN_REFUSED:
                self._refusal = f"the broker refused the login ({answer})"
            elif str(answer) == "Unsupported protocol version":
                self._refusal = "the broker does not speak MQTT 5; add ?version=3.1.1"
            return
        self._greeted = self._may_repeat = True
        if not self._link.session_present:
            if "session" in self._position:
                _log.warning("%s has lost our session, and with it any messages it held.", self._address)
            progress.update(session=self._position.get("session", 0) + 1, subscribed=False)
        if self._link.session_present and self._position.get("subscribed") and not self._link.version_5:
            # MQTT 3.1.1 would answer a repeated subscription with the retained messages again.
            self._on_subscribed()
        else:
            self._link.subscribe(self._filter)

    def _on_subscribe(self, _client: Any, _data: Any, _id: int, reasons: list[ReasonCode], _: Any) -> None:
        if reasons[0].is_failure:
            self._refusal = f"the broker refused the subscription ({reasons[0]})"
        else:
            self._on_subscribed()

    def _on_subscribed(self) -> None:
        if self._backoff.failures:
            _log.info("%s is connected.", self._address)
        self._backoff.reset()
        self._subscribed = self._ever_subscribed = True

    def _lose(self, cause: str) -> None:
        if self._refusal is not None and not self._ever_subscribed:
            raise DataError(f"{self._address}: {cause}.")
        if not self._backoff.failures:
            _log.warning("%s: %s. Trying again until it answers.", self._address, cause)
        self._greeted = self._subscribed = False
        self._refusal = None
        self._next_dial = time.monotonic() + self._backoff.next_wait()

    def _leave_out_repeats(self, inbox: list[paho.MQTTMessage], progress: Position) -> list[paho.MQTTMessage]:
        # Seeded by the session, whose packet ids say nothing about those of another.
        seed = progress.get("session") or self._position.get("session", 0)
        fresh = []
        last_id = 0
        for message in inbox:
            if message.qos:
                checksum = zlib.crc32(message.payload, zlib.crc32(message.topic.encode(), seed))
                if self._may_repeat and message.dup and self._position.get(message.mid) == checksum:
                    continue
                self._may_repeat = False
                progress[last_id := message.mid] = checksum
            fresh.append(message)
        if last_id:
            # The next message must not be mistaken for one that had its id a whole cycle ago.
            progress.setdefault(last_id % _PACKET_IDS + 1, None)
        return fresh

    def _gather(self, inbox: list[paho.MQTTMessage]) -> Messages:
        topics = [message.topic for message in inbox]
        columns = []
        if self._topic_columns:
            levels = (topic.split("/") for topic in topics)
            columns = [{name: parts[level] for level, name in self._topic_columns} for parts in levels]
        payloads = [bytes(message.payload[: LARGEST_MESSAGE + 1]) for message in inbox]
        return Messages(payloads, origins=topics, columns=columns)


def _subscription(address: Address) -> tuple[str, list[tuple[int, str]]]:
    """The topic filter, and which levels of a topic fill which columns."""
    levels = address.path.split("/")
    named = {at: name[1] for at, level in enumerate(levels) if (name := _PLACEHOLDER.fullmatch(level))}
    levels = ["+" if at in named else level for at, level in enumerate(levels)]
    stray = any(level not in ("+", "#") and set(level) & set("+#{}") for level in levels)
    if not address.path or stray or "#" in levels[:-1]:
        raise ProgramError(
            f"{address} needs a topic such as meters/+/voltage, meters/{{meter}}/voltage or meters/#."
        )
    # A shared subscription, $share/GROUP/filter, delivers topics without its first two levels.
    skipped = 2 if levels[0] == "$share" else 0
    return "/".join(levels), [(at - skipped, name) for at, name in named.items()]


class MqttSink:
    """Publishes each result at QoS 1. `{column}` in the topic takes the result's value."""

    batch_size = 500

    def __init__(self, address: Address, stream: str) -> None:
        address.allow((*LINK_OPTIONS, "format"))
        if not address.path or set(address.path) & set("+#"):
            raise ProgramError(f"{address} needs a topic without wildcards to publish to.")
        self._address = address
        self._envelope = Envelope(stream, address.choice("format", Envelope.FORMATS))
        self.columns = _PLACEHOLDER.findall(address.path)
        self._link = Link(address)
        self._unconfirmed = 0
        self._refusal: ReasonCode | None = None

    def send(self, results: Sequence[Result]) -> None:
        # Whatever came while it lay unused may be the broker's goodbye.
        while self._link.readable():
            self._link.client.loop_read()
        if self._link.fileno() is None:
            self._connect()
        self._unconfirmed, self._refusal = 0, None
        for result in results:
            while self._unconfirmed >= self._link.receive_maximum:
                self._await_packet()
            self._unconfirmed += 1
            self._link.client.publish(self._topic(result), self._envelope.wrap(result), qos=1)
        while self._unconfirmed:
            self._await_packet()
        if self._refusal is not None:
            raise Outage(f"the broker refused a result ({self._refusal})")

    def close(self) -> None:
        self._link.hang_up()

    def _connect(self) -> None:
        # A new client, since the old one would send its unconfirmed messages again, out of turn.
        link = self._link = Link(self._address)
        link.client.on_publish = self._on_publish
        link.client.max_inflight_messages = 0
        link.dial()
        while link.answer is None:
            self._await_packet()

    def _await_packet(self) -> None:
        link = self._link
        give_up = time.monotonic() + _ANSWER_SECONDS
        link.quick_ack()
        while link.fileno() is not None and not link.readable(0.05):
            link.maintain()
            if time.monotonic() > give_up:
                link.hang_up()
                raise Outage("the broker does not answer")
        link.client.loop_read()
        if link.answer is not None and link.answer.is_failure:
            link.hang_up()
            raise Outage(f"the broker refused the connection ({link.answer})")
        if link.fileno() is None:
            raise Outage("the connection was lost")

    def _on_publish(self, _client: Any, _data: Any, _id: int, reason: ReasonCode, _: Any) -> None:
        self._unconfirmed -= 1
        if reason.is_failure:
            self._refusal = reason

    def _topic(self, result: Result) -> str:
        if not self.columns:
            return self._address.path
        row = folded_fields(result)
        return _PLACEHOLDER.sub(lambda name: _topic_level(row.get(name[1].casefold())), self._address.path)


def _topic_level(value: object) -> str:
    """Data cannot add a level or a wildcard, nor a character for which a broker would hang up."""
    text = "null" if value is None else str(value)[:200]
    return "".join(c if c.isprintable() and c not in "/+#$" else "_" for c in text)
