"""Users' own sources and sinks, named on the command line as python:MODULE:ATTRIBUTE."""

import importlib
import logging
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import msgspec

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Backoff, Delivery, Messages, PolledSource, Position, Result
from gridcep.model.errors import ProgramError

_log = logging.getLogger(__name__)


@runtime_checkable
class Reader(Protocol):
    def read(self, position: Any) -> tuple[Iterable[dict[str, Any] | str | bytes], Any]:
        """The events after `position`, which is None at first, and the position after them. Must not wait."""


# Takes a list of results, each with an "_id". After an exception it gets them again.
Writer: TypeAlias = Callable[[list[dict[str, Any]]], object]


def load(address: Address) -> object:
    """The attribute or, if that is a class, an instance made with the URL's options as keywords."""
    module, _, attribute = address.path.partition(":")
    if not (module and attribute):
        raise ProgramError(f"{address} should have the form python:MODULE:ATTRIBUTE.")
    sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), attribute)
        return found(**address.options) if isinstance(found, type) else found
    except Exception as error:
        raise ProgramError(f"Cannot load {address}: {type(error).__name__}: {error}") from None


class ReaderSource(PolledSource):
    def __init__(self, reader: object, name: str) -> None:
        if not isinstance(reader, Reader):
            raise ProgramError(f"{name} has no method read(position), so it cannot be a source.")
        self._reader = reader
        self._name = name
        self._backoff = Backoff()
        self._next_try = 0.0

    def open(self, position: Position) -> None:
        self._position = position

    def poll(self) -> Delivery:
        if time.monotonic() < self._next_try:
            return Delivery(caught_up={"": False})
        try:
            before = self._position.get("after", b"null")
            events, position = self._reader.read(msgspec.json.decode(before))
            payloads = [_as_payload(event) for event in events]
            after = msgspec.json.encode(position)
        except Exception as error:
            if not self._backoff.failures:
                _log.warning("%s: %s: %s. Trying again.", self._name, type(error).__name__, error)
            self._next_try = time.monotonic() + self._backoff.next_wait()
            return Delivery(caught_up={"": False})
        self._backoff.reset()
        progress: Position = {} if after == before else {"after": after}
        return Delivery([Messages(payloads)] if payloads else (), progress, {"": True}, more=bool(payloads))

    def close(self) -> None:
        getattr(self._reader, "close", lambda: None)()


def _as_payload(event: object) -> bytes:
    if isinstance(event, bytes):
        return event
    return event.encode() if isinstance(event, str) else msgspec.json.encode(event)


class WriterSink:
    batch_size = 1_000
    columns = ()

    def __init__(self, writer: object, name: str) -> None:
        if not callable(writer):
            raise ProgramError(f"{name} cannot be called, so it cannot be a sink.")
        self._writer: Writer = writer

    def send(self, results: Sequence[Result]) -> None:
        self._writer([{**msgspec.json.decode(result.payload), "_id": result.id} for result in results])

    def close(self) -> None:
        getattr(self._writer, "close", lambda: None)()
