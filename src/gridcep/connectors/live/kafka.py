"""Kafka. The offsets in the server's own state decide where reading resumes; the group's only follow them."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from threading import Event, Thread
from typing import Any

import confluent_kafka as kafka

from gridcep.connectors.live.address import CREDENTIAL_OPTIONS, TLS_OPTIONS, Address, read_secret
from gridcep.connectors.live.contract import MESSAGES_PER_POLL, Delivery, Messages, Outage, Position, Result
from gridcep.connectors.live.payloads import Envelope, folded_fields
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.time import SECOND

_log = logging.getLogger(__name__)

_OPTIONS = (*CREDENTIAL_OPTIONS, *TLS_OPTIONS, "mechanism", "config")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_SURVEY_SECONDS = 0.25
_ANSWER_SECONDS = 3.0
_COMMIT_SECONDS = 1.0


class _LibraryLog(logging.Handler):
    """librdkafka repeats itself at every retry, so only what it alone knows is passed on."""

    def emit(self, record: logging.LogRecord) -> None:
        if "offset reset" in (text := record.getMessage()):
            _log.warning("Kafka no longer has a stored offset, so messages may be lost or repeated: %s", text)


_library_log = logging.getLogger("librdkafka")
_library_log.addHandler(_LibraryLog(logging.WARNING))


def client_settings(address: Address) -> dict[str, Any]:
    if not address.path or "/" in address.path:
        raise ProgramError(f"{address} needs one topic: {address.scheme}://HOST:PORT/TOPIC.")
    tls, sasl = address.scheme == "kafkas", "user" in address.options
    if not tls and any(name in address.options for name in TLS_OPTIONS):
        raise ProgramError(f"{address}: certificates need the scheme kafkas://.")
    settings = {
        "bootstrap.servers": address.hosts,
        "client.id": "gridcep",
        "logger": _library_log,
        "reconnect.backoff.max.ms": 5_000,
        "socket.nagle.disable": True,
        "security.protocol": ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT"),
        "sasl.mechanism": address.choice("mechanism", _MECHANISMS) if sasl else None,
        "sasl.username": address.options.get("user"),
        "sasl.password": address.secret("password"),
        "ssl.ca.location": address.existing_file("ca"),
        "ssl.certificate.location": address.existing_file("cert"),
        "ssl.key.location": address.existing_file("key"),
    }
    if path := address.existing_file("config"):
        lines = (line.partition("=") for line in read_secret(Path(path)).splitlines())
        settings |= {k.strip(): v.strip() for k, equals, v in lines if equals and k.strip()[:1] != "#"}
    return {name: value for name, value in settings.items() if value is not None}


def _client(kind: Any, address: Address, settings: dict[str, Any]) -> Any:
    try:
        return kind(settings)
    except kafka.KafkaException as error:
        raise ProgramError(f"{address}: {error.args[0].str()}") from None


class KafkaSource:
    """Reads every partition of a topic or, with `group`, those that the group assigns.

    A thread keeps asking for the partitions and their ends. A partition counts as caught up only while that
    answer is fresh and its end has been read, and only as of the moment it was asked for. So neither a
    stalled reader nor a stalled broker is taken for a quiet one.
    """

    def __init__(self, address: Address, client_id: str) -> None:
        address.allow((*_OPTIONS, "group", "start"))
        self._address = address
        self._shared = "group" in address.options
        self._start = address.choice("start", ("earliest", "latest"))
        self._settings = {
            "group.id": address.options.get("group", client_id),
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 10,
            "queued.max.messages.kbytes": 16_384,
            "session.timeout.ms": 10_000,
            **client_settings(address),
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "error_cb": self._on_error,
        }
        self._position: Position = {}
        # For each assigned partition, the offset up to which nothing is unread.
        self._reached: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        self._surveyed_at = self._committed_at = -float("inf")
        self._asked_at = time.monotonic()
        self._first_offsets: Position = {}
        self._uncommitted = self._assigned = False
        self._refusal: str | None = None
        self._closing = Event()
        self._surveyor = Thread(target=self._survey, name="kafka-survey", daemon=True)

    @property
    def connected(self) -> bool:
        return self._assigned and time.monotonic() - self._surveyed_at < _ANSWER_SECONDS

    def open(self, position: Position) -> None:
        self._position = position
        self._consumer = _client(kafka.Consumer, self._address, self._settings)
        self._subscribed = False
        self._surveyor.start()

    def fileno(self) -> None:
        return None

    def poll(self) -> Delivery:
        asked_at, ends = self._asked_at, self._ends
        self._follow_partitions(ends)
        records = self._consumer.consume(MESSAGES_PER_POLL, 0)
        if self._refusal is not None and not self._assigned:
            raise DataError(f"{self._address}: {self._refusal}")
        more = len(records) == MESSAGES_PER_POLL
        progress, self._first_offsets = self._first_offsets, {}
        messages = self._gather(records, progress)
        connected = self.connected
        caught_up = {str(at): connected and done >= ends.get(at, 0) for at, done in self._reached.items()}
        self._commit()
        return Delivery(
            messages, progress, caught_up, more=more, age=round((time.monotonic() - asked_at) * SECOND)
        )

    def acknowledge(self) -> None:
        self._uncommitted = True

    def close(self) -> None:
        self._closing.set()
        if self._surveyor.is_alive():
            self._surveyor.join()
            self._committed_at = -float("inf")
            self._commit()
            self._consumer.close()

    def _gather(self, records: list[Any], progress: Position) -> list[Messages]:
        record: Any = kafka.Message
        if any(map(record.error, records)):
            records = [found for found in records if not self._is_notice(found)]
        gathered = []
        for partition, own in _by_partition(records).items():
            # One that was revoked during this poll is its next owner's to read.
            if partition in self._reached:
                offsets, payloads = _offsets(own), list(map(record.value, own))
                if not all(payloads):
                    payloads = [payload or b"" for payload in payloads]
                keys = [key or b"" for key in map(record.key, own)] if record.key(own[0]) else []
                gathered.append(Messages(payloads, str(partition), offsets, keys=keys))
                progress[partition] = offsets[-1] + 1
                self._reached[partition] = max(self._reached[partition], offsets[-1] + 1)
        return gathered

    def _is_notice(self, record: Any) -> bool:
        error = record.error()
        if error is None:
            return False
        if error.code() != kafka.KafkaError._PARTITION_EOF:
            _log.warning("%s: %s", self._address, error.str())
        elif record.partition() in self._reached:
            # Transaction markers and compaction leave offsets that no message has.
            self._reached[record.partition()] = record.offset()
        return True

    def _follow_partitions(self, ends: dict[int, int]) -> None:
        if self._shared:
            if ends and not self._subscribed:
                self._subscribed = True
                self._consumer.subscribe(
                    [self._address.path], on_assign=self._on_assign, on_revoke=self._on_revoke
                )
        elif len(ends) > len(self._reached):
            self._consumer.incremental_assign([self._resume(at) for at in ends if at not in self._reached])
            self._assigned = True

    def _on_assign(self, consumer: Any, partitions: list[Any]) -> None:
        # Another member may have read on since we last had the partition.
        committed = {}
        with suppress(kafka.KafkaException):
            committed = {p.partition: p.offset for p in consumer.committed(partitions, _ANSWER_SECONDS)}
        consumer.assign([self._resume(p.partition, committed.get(p.partition, -1)) for p in partitions])
        self._assigned = True

    def _on_revoke(self, _consumer: Any, _partitions: list[Any]) -> None:
        self._uncommitted, self._committed_at = True, -float("inf")
        self._commit(wait=True)
        self._reached.clear()

    def _resume(self, partition: int, committed: int = -1) -> Any:
        offset = max(self._position.get(partition, -1), committed)
        if offset < 0 and self._start == "latest" and not self._assigned and not self._position:
            offset = self._first_offsets[partition] = self._ends.get(partition, 0)
        self._reached[partition] = max(offset, 0)
        return kafka.TopicPartition(
            self._address.path, partition, offset if offset >= 0 else kafka.OFFSET_BEGINNING
        )

    def _commit(self, wait: bool = False) -> None:
        if not self._uncommitted or time.monotonic() - self._committed_at < _COMMIT_SECONDS:
            return
        self._uncommitted, self._committed_at = False, time.monotonic()
        topic, durable = self._address.path, self._position
        offsets = [kafka.TopicPartition(topic, at, durable[at]) for at in self._reached if at in durable]
        if offsets and self.connected:
            with suppress(kafka.KafkaException):
                self._consumer.commit(offsets=offsets, asynchronous=not wait)

    def _survey(self) -> None:
        failing = False
        while not self._closing.is_set():
            try:
                asked_at = time.monotonic()
                self._ends = self._ask_for_ends()
                self._asked_at, self._surveyed_at = asked_at, time.monotonic()
                if failing:
                    _log.info("%s is connected.", self._address)
                failing = False
            except kafka.KafkaException as error:
                if not failing:
                    _log.warning("%s: %s. Trying again until it answers.", self._address, error.args[0].str())
                failing, self._surveyed_at = True, -float("inf")
            self._closing.wait(_SURVEY_SECONDS)

    def _ask_for_ends(self) -> dict[int, int]:
        name = self._address.path
        topic = self._consumer.list_topics(name, _ANSWER_SECONDS).topics[name]
        if topic.error is not None:
            raise kafka.KafkaException(topic.error)
        latest = [kafka.TopicPartition(name, at, kafka.OFFSET_END) for at in topic.partitions]
        ends = self._consumer.offsets_for_times(latest, _ANSWER_SECONDS)
        for end in ends:
            if end.error is not None:
                raise kafka.KafkaException(end.error)
        return {end.partition: max(end.offset, 0) for end in ends}

    def _on_error(self, error: Any) -> None:
        if error.code() == kafka.KafkaError._AUTHENTICATION:
            self._refusal = "the broker refused the login."


def _by_partition(records: list[Any]) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    for partition, run in groupby(records, kafka.Message.partition):
        found.setdefault(partition or 0, []).extend(run)
    return dict(sorted(found.items()))


def _offsets(records: list[Any]) -> list[int]:
    """Of one partition, where they rise."""
    gapless = range(records[0].offset(), records[-1].offset() + 1)
    return list(gapless) if len(gapless) == len(records) else [record.offset() for record in records]


class KafkaSink:
    """An idempotent producer. Results of one key, or all without `key_column`, keep their order."""

    batch_size = 5_000

    def __init__(self, address: Address, stream: str) -> None:
        address.allow((*_OPTIONS, "format", "key_column"))
        self._topic = address.path
        self._envelope = Envelope(stream, address.choice("format", Envelope.FORMATS))
        self.columns = [address.options["key_column"]] if "key_column" in address.options else []
        settings = {"enable.idempotence": True, "linger.ms": 0, "message.timeout.ms": 10_000}
        self._producer = _client(kafka.Producer, address, settings | client_settings(address))

    def send(self, results: Sequence[Result]) -> None:
        errors = []
        try:
            for result in results:
                self._producer.produce(
                    self._topic,
                    self._envelope.wrap(result),
                    self._key(result),
                    headers={"id": result.id, "content-type": self._envelope.content_type},
                    on_delivery=lambda error, _: errors.append(error),
                )
        except kafka.KafkaException as error:
            errors.append(error.args[0])
        self._producer.flush()
        if failure := next(filter(None, errors), None):
            raise Outage(failure.str())

    def close(self) -> None:
        self._producer.purge()

    def _key(self, result: Result) -> str:
        if not self.columns:
            return self._envelope.stream
        return str(folded_fields(result).get(self.columns[0].casefold()))
