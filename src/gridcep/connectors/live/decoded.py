"""A source whose messages are not JSON: any transport, with a format."""

import logging
import time
from collections import ChainMap
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from threading import Event, Thread
from typing import Any

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Backoff, Delivery, LiveSource, Outage, Position
from gridcep.connectors.live.formats import open_payload_format
from gridcep.connectors.live.registry import Registry
from gridcep.formats.csv_messages import CsvMessages
from gridcep.formats.messages import Messages
from gridcep.formats.options import ReadOptions
from gridcep.formats.payloads.contract import repacked
from gridcep.formats.payloads.registered import Registered
from gridcep.plan.basic import Source

_log = logging.getLogger(__name__)


class Decoder:
    """Turns a transport's messages into those that the intake reads."""

    def __init__(self, address: Address, name: str, source: Source, options: ReadOptions) -> None:
        self._stream, self._label = source.name, str(address)
        # What the format has learnt and is not durable yet, in front of what is.
        self.kept: ChainMap[str | int, Any] = ChainMap({}, {})
        self.format = (
            CsvMessages(source, options)
            if name == "csv"
            else open_payload_format(address, name, source, self.kept)
        )

    def decoded(self, messages: Messages) -> Iterator[Messages]:
        if isinstance(self.format, CsvMessages):
            yield from self.format.labelled(messages)
            return
        for part in self.format.decode(messages, time.time_ns() // 1000):
            if part.owners or part.faults:
                yield repacked(messages, part, self._stream, self._label)


class DecodedSource:
    """A delivery that needs a schema from the registry is held back, unacknowledged, until that has come."""

    def __init__(self, transport: LiveSource, address: Address, decoder: Decoder) -> None:
        self._transport, self._decoder = transport, decoder
        self._registry = Registry(address) if "registry" in address.options else None
        self._held: tuple[Delivery, Future[None]] | None = None
        self._closing = Event()
        self._is_registry_away = False

    @property
    def connected(self) -> bool:
        return self._transport.connected and not self._is_registry_away

    def open(self, position: Position) -> None:
        self._decoder.kept.maps[1] = position
        self._transport.open(position)

    def fileno(self) -> int | None:
        return None if self._held else self._transport.fileno()

    def poll(self) -> Delivery:
        if self._held is None:
            delivery = self._transport.poll()
            if (learning := self._learning(delivery)) is None:
                return self._decoded(delivery)
            self._held = delivery, learning
        delivery, learning = self._held
        if not learning.done():
            return Delivery(caught_up=dict.fromkeys(delivery.caught_up, False))
        learning.result()
        self._held = None
        return replace(self._decoded(delivery), caught_up=dict.fromkeys(delivery.caught_up, False), more=True)

    def acknowledge(self) -> None:
        if self._held is None:
            self._transport.acknowledge()

    def close(self) -> None:
        self._closing.set()
        self._transport.close()

    def _decoded(self, delivery: Delivery) -> Delivery:
        if not delivery.messages:
            return delivery
        messages = [part for each in delivery.messages for part in self._decoder.decoded(each)]
        if isinstance(self._decoder.format, Registered):
            self._decoder.format.forget_failures()
        learnt, self._decoder.kept.maps[0] = self._decoder.kept.maps[0], {}
        return replace(delivery, messages=messages, progress={**delivery.progress, **learnt})

    def _learning(self, delivery: Delivery) -> Future[None] | None:
        known, registry = self._decoder.format, self._registry
        if registry is None or not isinstance(known, Registered):
            return None
        if not (missing := {number for each in delivery.messages for number in known.missing(each.payloads)}):
            return None
        learning: Future[None] = Future()

        def learn() -> None:
            try:
                for number in missing:
                    self._until_answered(registry, known, number)
                learning.set_result(None)
            except Exception as error:
                learning.set_exception(error)

        Thread(target=learn, name="gridcep-registry", daemon=True).start()
        return learning

    def _until_answered(self, registry: Registry, known: Registered, number: int) -> None:
        backoff = Backoff()
        while not self._closing.is_set():
            try:
                known.learn(number, registry.schema(number))
                break
            except Outage as outage:
                if not backoff.failures:
                    _log.warning("%s: %s. Trying again until it answers.", registry.label, outage)
                self._is_registry_away = True
                self._closing.wait(backoff.next_wait())
        self._is_registry_away = False
