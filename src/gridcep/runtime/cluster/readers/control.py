"""The driver's side of the readers: starts each where its sources are, and replaces one that is lost.

To the server it is one more source, whose messages are the readers' summaries.
"""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from gridcep.connectors.live.contract import Delivery, Messages, Outage, PolledSource, Position
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.model.errors import DataError, Error
from gridcep.model.state import State
from gridcep.runtime.cluster.live.hosts import Actor, Reach, Subscription
from gridcep.runtime.cluster.live.soundings import means_this_machine
from gridcep.runtime.cluster.readers.journal import Journal, News, Orders
from gridcep.runtime.cluster.readers.remote import Brief, NodeReader
from gridcep.runtime.cluster.readers.steps import Entry, Summary
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing

_log = logging.getLogger(__name__)

_EXCHANGE_SECONDS = 0.2
# A reader that has not been heard for so long is not connected; and then taken for hung.
_SILENT_SECONDS, _HUNG_SECONDS = 3.0, 60.0
_ANSWER_SECONDS = 10.0
_FIRST_WAIT_SECONDS = 0.5


class Owner(Protocol):
    """What the readers need of the server."""

    def brief(self) -> tuple[Rules, Timing, float]:
        """The last is the bytes of recent input to keep."""

    def orders(self) -> Orders: ...

    def seed(self, wanted: Subscription) -> State:
        """The state of a stream, for a reader that has none in the journal."""

    def note_arrivals(self, summaries: Sequence[Summary]) -> None:
        """As soon as they are fetched, and apart from the server's steps."""

    def is_routed(self) -> bool:
        """Whether the present epoch has been given all that the journal holds."""

    def lose_input(self) -> None:
        """A reader may have journalled steps that it did not send."""


class LentSource(PolledSource):
    """Stands for a subscription that a reader has."""

    def __init__(
        self, wanted: Subscription, home: Callable[[], str | None], wakeup: Wakeup, checked: bool
    ) -> None:
        self.wanted, self.home, self._wakeup = wanted, home, wakeup
        self.connected = self.is_heard = self._is_told = self.is_caught_up = False
        self.position: Position | None = None
        # Until it has once been connected, an error ends the server.
        self.checked = checked

    def open(self, position: Position) -> None:
        self.position = position

    def fileno(self) -> int | None:
        return self._wakeup.fileno()

    def poll(self) -> Delivery:
        """One empty batch says that it has brought something."""
        has_news, self._is_told = self.is_heard and not self._is_told, self.is_heard
        return Delivery([Messages([])] if has_news else (), caught_up={"": self.is_caught_up})


@dataclass
class _Process:
    host: str
    actor: Actor
    # The first ends only with the process.
    calls: list[Future[Any]]
    heard_at: float
    keys: list[str] = field(default_factory=list)


class Readers(PolledSource):
    def __init__(self, reach: Reach, folder: Path, owner: Owner) -> None:
        self.sources: list[LentSource] = []
        # By reader and stream, the status of its fleet.
        self.clocks: dict[str, Mapping[str, dict[str, Any]]] = {}
        self.failure: str | None = None
        # Whether the streams' state is in the journal, and whether readers run.
        self.is_lent = self.is_reading = False
        self.wakeup = Wakeup()
        self._reach, self._folder, self._owner = reach, folder, owner
        self._journal: Actor | None = None
        self._processes: dict[str, _Process] = {}
        self._news: Future[News] | None = None
        self._exchange_at = self._may_lose_at = self._news_at = 0.0
        # By reader, when it was last replaced and how long the next must wait.
        self._backoff: dict[str, tuple[float, float]] = {}
        # How far the summaries have been fetched, and when that was asked for.
        self.offset, self.asked_at = 0, 0.0
        self._fetched: list[bytes] = []
        self._delivered = 0
        # By stream, the entry that was last looked into.
        self._looked_at: dict[str, list[Entry]] = {}

    @property
    def is_open(self) -> bool:
        return self._journal is not None

    def open_journal(self, offset: int, *, afresh: bool) -> None:
        self._journal = self._reach.spawn(Journal, self._reach.own_host(), self._folder, offset, afresh)
        self.is_lent = True
        self.go_to(offset)

    def go_to(self, offset: int) -> None:
        self.offset = self._delivered = offset

    def delete_journal(self) -> None:
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def ask(self, method: str, *arguments: object) -> Any:
        """Waits for the journal's answer."""
        return _outcome(self.tell(method, *arguments))

    def tell(self, method: str, *arguments: object) -> Future[Any]:
        assert self._journal is not None
        return self._journal.call(method, *arguments)

    def open(self, position: Position) -> None:
        """The journal is opened with the state."""

    def entries_with(self, stream: str, seq: int) -> list[Entry]:
        spans = (
            each.span
            for entry in self._looked_at.get(stream, ())
            for each in entry.summaries
            if each.stream == stream
        )
        if not any(span and span[2] <= seq <= span[3] for span in spans):
            self._looked_at[stream] = self.ask("entries_near", stream, seq)
        return self._looked_at[stream]

    def fileno(self) -> int | None:
        return self.wakeup.fileno()

    def poll(self, *, at_once: bool = False) -> Delivery:
        self.wakeup.clear()
        if self.is_open and (at_once or (self._news is None and time.monotonic() >= self._exchange_at)):
            if not at_once:
                self._look_after_processes()
            self._ask_for_news()
        if self._news is not None and (at_once or self._news.done()):
            self._take_news()
        payloads, self._fetched = self._fetched, []
        if self.offset == self._delivered:
            return Delivery()
        self._delivered = self.offset
        return Delivery([Messages(payloads)], {"offset": self.offset}, more=not self._exchange_at)

    def fetch(self) -> None:
        """All the summaries so far. The next poll gives them."""
        self._ask_for_news()
        self._take_news()

    def pause(self, *, for_good: bool = False) -> None:
        """Once it returns, the journal stands still. A reader that does not answer is given up."""
        self.is_reading = self.is_reading and not for_good
        calls = {name: each.actor.call("pause", for_good) for name, each in self._processes.items()}
        wait(calls.values(), _ANSWER_SECONDS)
        for name, call in calls.items():
            if not call.done() or call.exception() is not None:
                self._dismiss(name, "it does not answer")
            elif for_good:
                self._dismiss(name, None)

    def resume(self, rules: Rules) -> None:
        for process in self._processes.values():
            process.calls.append(process.actor.call("resume", rules))

    def call(self, stream: str, method: str, *arguments: object) -> Iterator[Future[Any]]:
        """On the stream's readers that answer."""
        keys = {each.wanted.key for each in self.sources if each.wanted.stream == stream}
        for process in list(self._processes.values()):
            if keys.intersection(process.keys) and time.monotonic() < process.heard_at + _SILENT_SECONDS:
                yield process.actor.call(method, *arguments)

    def close(self) -> None:
        for process in self._processes.values():
            process.actor.kill()
        if self._journal is not None:
            self._journal.kill()
        self._processes, self._journal, self._news = {}, None, None

    def _ask_for_news(self) -> None:
        if self._news is not None:
            self._take_news()
        self._news, self._asking_at = self.tell("exchange", self._owner.orders(), self.offset), time.time()
        self._news.add_done_callback(lambda _: self.wakeup.ring())
        self._exchange_at = time.monotonic() + _EXCHANGE_SECONDS

    def _take_news(self) -> None:
        assert self._news is not None
        news: News = _outcome(self._news)
        self._news, self.failure, now = None, news.failure, time.monotonic()
        self._news_at = now
        for name, (age, status) in news.readers.items():
            if (process := self._processes.get(name)) is not None:
                process.heard_at = now - age
                self._note_status(name, status)
        heard = {(each.reader, each.stream) for each in news.summaries if each.span or each.rejects}
        for source in self.sources:
            process = self._processes.get(source.wanted.node)
            source.connected &= process is not None and now < process.heard_at + _SILENT_SECONDS
            source.is_heard |= (source.wanted.node, source.wanted.stream) in heard
        if news.is_complete:
            self.asked_at = self._asking_at
        else:
            self._exchange_at = 0.0
        self.offset = news.offset
        if news.summaries:
            self._fetched.append(msgspec.msgpack.encode(news.summaries))
            self._owner.note_arrivals(news.summaries)

    def _note_status(self, name: str, status: Mapping[str, Any]) -> None:
        for level, message in status.get("log", ()):
            _log.log(level, "%s", message)
        if status.get("has_unsent") and self._owner.is_routed() and time.monotonic() > self._may_lose_at:
            # Until it has the new route it goes on saying so.
            self._may_lose_at = time.monotonic() + _SILENT_SECONDS
            self._owner.lose_input()
        if "clocks" in status:
            self.clocks[name] = status["clocks"]
        for source in (each for each in self.sources if each.wanted.node == name and "connected" in status):
            source.connected = source.wanted.key in status["connected"]
            source.is_caught_up = source.wanted.key in status["caught_up"]
            source.checked &= not source.connected
            for key, error in status.get("errors", ()):
                if key == source.wanted.key and source.checked:
                    raise error
                if key == source.wanted.key:
                    _log.warning("%s cannot be read: %s. Subscribing again.", source.wanted.address, error)

    def _look_after_processes(self) -> None:
        by_reader: dict[str, list[LentSource]] = {}
        for source in self.sources if self.is_reading else ():
            by_reader.setdefault(source.wanted.node, []).append(source)
        for name, sources in by_reader.items():
            homes = [source.home() for source in sources]
            host = next(filter(None, homes), None)
            if (process := self._processes.get(name)) is not None and (
                cause := _fault(process, host, self._news_at)
            ):
                self._dismiss(name, cause)
            if host is not None and (name in self._processes or self._may_start(name)):
                within_reach = zip(sources, homes, strict=True)
                own = [s for s, home in within_reach if home == host or (home and not _is_local(s))]
                self._assign(self._processes.get(name) or self._start(name, host), own)

    def _may_start(self, name: str) -> bool:
        return self._owner.is_routed() and time.monotonic() >= sum(self._backoff.get(name, (0.0, 0.0)))

    def _start(self, name: str, host: str) -> _Process:
        assert self._journal is not None
        token, (rules, timing, why_bytes) = secrets.token_hex(8), self._owner.brief()
        self.ask("appoint", name, token)
        environment = dict(os.environ) if name == DRIVER else {}
        brief = Brief(name, token, self._journal, str(Path.cwd()), environment, why_bytes)
        actor = self._reach.spawn(NodeReader, host, brief, rules, timing, threads=2)
        self._processes[name] = _Process(host, actor, [actor.call("run")], time.monotonic())
        return self._processes[name]

    def _assign(self, process: _Process, sources: Collection[LentSource]) -> None:
        if (keys := [source.wanted.key for source in sources]) != process.keys:
            seeds = {each.wanted.key: (self._owner.seed(each.wanted), each.position) for each in sources}
            process.calls.append(process.actor.call("assign", [each.wanted for each in sources], seeds))
            process.keys = keys

    def _dismiss(self, name: str, cause: str | None) -> None:
        self.ask("appoint", name, None)
        self._processes.pop(name).actor.kill()
        if cause is not None:
            _log.warning("The reader of %s is replaced: %s.", name.replace(DRIVER, "the inputs"), cause)
            self._owner.lose_input()
            # Each replacement pauses all queries, so one that keeps failing is tried less and less often.
            now, (before, waited) = time.monotonic(), self._backoff.get(name, (float("-inf"), 0.0))
            is_again = now < before + waited + _HUNG_SECONDS
            self._backoff[name] = now, min(max(2 * waited, _FIRST_WAIT_SECONDS), _HUNG_SECONDS) * is_again


def _fault(process: _Process, host: str | None, news_at: float) -> str | None:
    for call in process.calls:
        if call.done() and (error := call.exception()) is not None:
            return "its process or its node is lost" if isinstance(error, Error) else repr(error)
    process.calls = [call for call in process.calls if not call.done()]
    if host != process.host:
        return "its node has gone or come back"
    return "it hangs" if news_at > process.heard_at + _HUNG_SECONDS else None


def _is_local(source: LentSource) -> bool:
    return means_this_machine(source.wanted.address)


def _outcome(call: Future[Any]) -> Any:
    try:
        return call.result()
    except Outage:
        raise DataError(
            "The process that keeps the readers' journal is lost. Deploy again, with the same --state."
        ) from None
