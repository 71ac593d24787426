"""A reader on a node. It is a process apart from the node's worker, and outlasts the epochs."""

import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from threading import RLock
from typing import Any, TypeAlias, cast

import numpy as np

from gridcep.compute.installed import NamedFunction, install, installed
from gridcep.connectors.live.contract import Delivery, LiveSource, Messages, Outage, Position
from gridcep.connectors.live.schemes import open_source
from gridcep.model.errors import Error
from gridcep.model.events import Batch, concat, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.node.clocks import Clocks, DeviceTimes
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.live.hosts import Actor, Subscription
from gridcep.runtime.cluster.readers.journal import Orders, Receipt, Route, Superseded
from gridcep.runtime.cluster.readers.prefilter import Prefilter
from gridcep.runtime.cluster.readers.recovery import restore, snapshot
from gridcep.runtime.cluster.readers.steps import Entry, Part, Summary, pack, shifted
from gridcep.runtime.live.inputs import Input, Waiter
from gridcep.runtime.live.intake import Admission, Counts
from gridcep.runtime.live.reader import POSTED, TICK, Reader, Waiting, arrivals_of
from gridcep.runtime.live.records import Arrival
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing

# Under steady traffic, steps are gathered for this share of the tightest bound before they leave.
_GATHER_SHARE, _SHORTEST_GATHER, _LONGEST_GATHER = 1 / 16, 4 * MILLISECOND, 50 * MILLISECOND
# A source that pauses this long may be waiting to be acknowledged.
_PAUSE = 2 * MILLISECOND
_MOST_GATHERED = 20_000
_HEARTBEAT, _STATUS_EVERY, _SNAPSHOT_EVERY = 200 * MILLISECOND, 2 * SECOND, 5 * SECOND
# Snapshots add at most this share to the bytes that were journalled.
_SNAPSHOT_SHARE = 1 / 4
# The parts that may be on their way to a worker.
_MOST_UNDER_WAY = 4
_RETRY_SECONDS, _PAUSE_SECONDS = 1.0, 3.0

# A part as `why` needs it: with its clock, and with the events that were dropped too.
Kept: TypeAlias = tuple[int, Part, Batch | None, Clocks | None]


@dataclass(frozen=True)
class Brief:
    name: str
    token: str
    journal: Actor
    # The driver's folder, and on the driver's own machine its environment too.
    folder: str
    environment: Mapping[str, str]
    why_bytes: float
    functions: tuple[NamedFunction, ...] = field(default_factory=installed)


@dataclass
class _Gathered:
    """One stream's steps that have not left yet."""

    # When its events could first have been read.
    clock: int
    counts: Counts = field(default_factory=Counts)
    ahead: int = 0
    read: list[Batch] = field(default_factory=list)
    passed: list[Batch] = field(default_factory=list)
    clocks: Clocks | None = None
    all_news: list[DeviceTimes] = field(default_factory=list)
    news: list[DeviceTimes] = field(default_factory=list)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    faults: list[dict[str, Any]] = field(default_factory=list)
    # For a successor. Of each batch that passed: its rows, input, clock, lane and senders.
    heard: list[list[Any]] = field(default_factory=list)
    ids: list[str | None] = field(default_factory=list)
    progress: dict[str, Position] = field(default_factory=dict)


class NodeReader(Reader):
    """`run` has a thread of its own. The driver calls the other public methods on a second one."""

    def __init__(self, brief: Brief, rules: Rules, timing: Timing) -> None:
        super().__init__(timing)
        with suppress(OSError):
            os.chdir(brief.folder)
        os.environ.update(brief.environment)
        install(brief.functions)
        self.clock = wall_clock
        self.open_source: Callable[..., LiveSource] = open_source
        self.waits = self._own_waits
        self._brief, self._plan = brief, rules.compile()
        self._lock, self._waiter = RLock(), Waiter()
        self._records = BufferingHandler(capacity=1_000)
        # By key: those that it is to read, and all that it has read.
        self._wanted: dict[str, Subscription] = {}
        self._known: dict[str, Subscription] = {}
        self._inputs: dict[str, Input] = {}
        self._errors: dict[str, Error] = {}
        self._broken: list[str] = []
        self._retry_at = 0.0
        self._orders: Orders = Orders()
        self._route: Route = {}
        self._is_watched = self._is_paused = self._has_unsent = False
        self._under_way: defaultdict[str, deque[Future[Any]]] = defaultdict(deque)
        # By stream.
        self._restored: dict[str, dict[str, bool]] = {}
        self._prefilters: dict[str, Prefilter] = {}
        self._gathered: dict[str, _Gathered] = {}
        self._unsaved: dict[str, tuple[int, float]] = {}
        self._left_at = self._heard_at = self._status_at = self._events_at = self._since = 0
        self._caught_up: list[str] = []
        self._kept: deque[tuple[Kept, int]] = deque()
        self._kept_bytes, self._keeps_all = 0, True

    def run(self) -> None:
        logging.getLogger("gridcep").addHandler(self._records)
        logging.getLogger("gridcep").setLevel(logging.INFO)
        with suppress(Superseded):
            while True:
                with self._lock:
                    more, inputs = self.step(), self._unheld()
                # Even a short sleep lets the other thread have the lock.
                time.sleep(_PAUSE / SECOND if self._gathered and not more else 0)
                if not (more or self._gathered):
                    with suppress(OSError, ValueError):
                        self._waiter.wait(inputs, TICK / SECOND)
                    if inputs and all(each.source.fileno() is not None for each in inputs):
                        self._since = self.clock()
        self.close()

    def close(self) -> None:
        self._close(list(self._inputs))
        self._waiter.close()

    def step(self, posts: Sequence[Arrival] = ()) -> bool:
        """Says whether more input is waiting."""
        self._subscribe()
        began = self.clock()
        self._since = self._since or began
        polled = [(each, self._poll(each)) for each in self._unheld()]
        clock, inputs = self.clock(), self._all_inputs()
        arrivals = [*posts, *arrivals_of(inputs, polled)]
        for arrival in arrivals:
            arrival.spread |= len(self._orders.members.get(arrival.stream.casefold(), ())) > 1
        if not self._is_paused:
            step, self._admissions, clocks = self.decide(inputs, polled, arrivals, clock, self)
            self.note_positions(step)
            for admission in self._admissions:
                self._gather(admission)
            for name, told in clocks.items():
                self._gather_clocks(name, told, clock)
            for name, watermark in step.watermarks.items():
                self.generator.advance(name, watermark)
                self._gathered.setdefault(name, _Gathered(clock))
        self._events_at = clock if arrivals else self._events_at
        if posts or self._broken or self._is_due(clock):
            self._commit(clock)
        self._close(self._broken)
        self._broken = []
        self._caught_up = [each.key for each, got in polled if not got.more and all(got.caught_up.values())]
        more = any(got.more for _, got in polled)
        self._since = self._since if more or len(polled) < len(self._inputs) else began
        return more

    def deadline(self) -> int | None:
        return _earliest([own.deadline for own in self._orders.waits.values()])

    def wakeup(self) -> int | None:
        return _earliest([own.wakeup for own in self._orders.waits.values()])

    def assign(self, wanted: Sequence[Subscription], seeds: Mapping[str, tuple[State, Position]]) -> None:
        """If the journal has nothing, it starts from `seeds`: by key, the stream's state and a position."""
        with self._lock:
            self._commit(self.clock())
            self._close(list(self._wanted.keys() - {own.key for own in wanted}))
            self._wanted = {own.key: own for own in wanted}
            self._known |= self._wanted
            for own in wanted:
                name, (state, position) = own.stream, seeds[own.key]
                if name not in self.intakes:
                    self._declare([*self.intakes, name])
                    history = self._brief.journal.call("history", self._brief.name, name).result()
                    self._restored[name] = restore(
                        self, name, history or [Entry(own.node, snapshots={name: pack(state)})]
                    )
                    self._keeps_all &= self.generator.watermark(name) == BEGINNING
                    self._declare(list(self.intakes))
                    self.generator.resume()
                self.positions.setdefault(own.key, position)
                self._unsaved[name] = 0, 0.0
            self._commit(self.clock())
        self._waiter.ring()

    def pause(self, for_good: bool) -> None:
        """Once it returns, all that it has read is with the workers."""
        with self._lock:
            give_up_at = time.monotonic() + _PAUSE_SECONDS
            while for_good and self.step() and time.monotonic() < give_up_at:
                pass
            self._is_paused = True
            if for_good:
                self._unsaved = dict.fromkeys(self.intakes, (0, 0.0))
            self._commit(self.clock())
            wait([call for calls in self._under_way.values() for call in calls], _PAUSE_SECONDS)
            if for_good:
                self._close(list(self._wanted))
                self._wanted = {}

    def resume(self, rules: Rules) -> None:
        with self._lock:
            self._plan, self._is_paused = rules.compile(), False
            self._declare(list(self.intakes))
            self._unsaved = dict.fromkeys(self.intakes, (0, 0.0))
            self._commit(self.clock())
        self._waiter.ring()

    def post(self, stream: str, payloads: list[bytes]) -> Admission:
        """Returns once the events are durable."""
        with self._lock:
            if self._is_paused or not self._is_watched:
                raise Outage(f"The reader of {stream} is not ready.")
            if self._is_held(stream.casefold()):
                raise Outage(f"Too many events of {stream} wait to be processed.")
            self.step([Arrival(stream, POSTED, POSTED, [Messages(payloads)])])
            own = self._admissions[0]
            return Admission(Arrival(stream, POSTED, POSTED, []), own.clock, [], own.counts, own.rejects)

    def recent(self, stream: str) -> tuple[list[Kept], bool]:
        """And whether that goes back to the start."""
        with self._lock:
            own = (kept for kept, _ in self._kept if kept[1].stream == stream)
            return [(at, p, shifted(e, p.shift), c) for at, p, e, c in own], self._keeps_all

    def _keys_of(self, stream: str) -> dict[str, bool]:
        """An input that is out of reach now keeps the position that an earlier process had."""
        own = {key: each.is_first for key, each in self._known.items() if each.stream == stream}
        return self._restored[stream] | own

    def _own_waits(self) -> dict[str, Waiting]:
        """The driver knows only the earliest deadline. One that a stream has passed may hide a later one."""
        waits = {name: own for name, own in self._orders.waits.items() if name in self.intakes}
        after = {name: self.generator.watermark(name) + 1 for name in waits}
        return {name: own._replace(deadline=max(own.deadline, after[name])) for name, own in waits.items()}

    def _declare(self, names: Sequence[str]) -> None:
        sources = {name: self._plan.source(name) for name in names}
        self.declare(self._plan, sources)
        latest = {
            name: max(own.edges.values(), default=BEGINNING) for name, own in self.generator.fleets.items()
        }
        self._prefilters = {name: Prefilter(self._plan, own, latest[name]) for name, own in sources.items()}

    def _subscribe(self) -> None:
        if len(self._inputs) == len(self._wanted) or time.monotonic() < self._retry_at:
            return
        for key, own in self._wanted.items():
            if key not in self._inputs:
                try:
                    source = self.open_source(own.address, own.source, own.spelling, own.client_id)
                    source.open(self.positions[key])
                except Error as error:
                    self._fail(key, error)
                else:
                    self._inputs[key] = Input(own.source.name, key, str(own.address), source)

    def _all_inputs(self) -> list[Input]:
        """Time waits for those that are out of reach too."""
        absent = (own for key, own in self._known.items() if key not in self._inputs)
        return [*self._inputs.values(), *(Input(own.source.name, own.key, "", _ABSENT) for own in absent)]

    def _poll(self, each: Input) -> Delivery:
        try:
            got = each.source.poll()
        except Error as error:
            self._fail(each.key, error)
            self._broken.append(each.key)
            return Delivery()
        return self._wanted[each.key].labelled(got)

    def _fail(self, key: str, error: Error) -> None:
        self._errors[key], self._retry_at = error, time.monotonic() + _RETRY_SECONDS

    def _close(self, keys: Sequence[str]) -> None:
        for key in keys:
            if (each := self._inputs.pop(key, None)) is not None:
                each.source.close()

    def _unheld(self) -> list[Input]:
        may_read = self._is_watched and not self._is_paused
        return [
            each for each in self._inputs.values() if may_read and not self._is_held(each.stream.casefold())
        ]

    def _is_held(self, stream: str) -> bool:
        calls = self._under_way[stream]
        while calls and calls[0].done():
            self._has_unsent |= calls.popleft().exception() is not None
        return len(calls) >= _MOST_UNDER_WAY or stream in self._orders.held

    def _gather(self, admission: Admission) -> None:
        arrival = admission.arrival
        name = arrival.stream.casefold()
        own = self._gathered.setdefault(name, _Gathered(self._since))
        own.counts.add(admission.counts)
        own.ahead += admission.ahead
        own.rejects += admission.rejects
        own.progress.setdefault(arrival.input, {}).update(arrival.progress)
        ids = admission.ids
        for events in admission.heard:
            batch, senders = events.batch, events.senders
            own.read.append(batch)
            if (passes := self._prefilters[name].wanted(batch)) is not None:
                batch = batch.filter(passes)
                senders = senders and [senders[row] for row in np.flatnonzero(passes).tolist()]
            if batch.num_rows:
                own.passed.append(batch)
                own.heard.append(
                    [batch.num_rows, arrival.label, admission.clock, events.lane, events.spread, senders]
                )
            if self.intakes[name].source.id_column is not None:
                # A successor finds them in the events. A repeat of any other is dropped anyway.
                ids = []
        own.ids += ids

    def _gather_clocks(self, name: str, clocks: Clocks, clock: int) -> None:
        own = self._gathered.setdefault(name, _Gathered(clock))
        own.clocks = clocks
        own.all_news += clocks.devices
        own.news += (news for news in map(self._prefilters[name].trimmed, clocks.devices) if len(news.values))
        own.faults += self.generator.fleets[name].take_faults()

    def _is_due(self, clock: int) -> bool:
        if not self._gathered:
            return not 0 <= clock - self._heard_at < _HEARTBEAT
        bounds = (query.qos.latency_ms * MILLISECOND for query in self._plan.queries if query.qos.latency_ms)
        gather = min(max(min(bounds, default=FOREVER) * _GATHER_SHARE, _SHORTEST_GATHER), _LONGEST_GATHER)
        is_large = sum(own.counts.accepted for own in self._gathered.values()) >= _MOST_GATHERED
        return is_large or clock - self._events_at >= _PAUSE or not 0 <= clock - self._left_at < gather

    def _commit(self, clock: int) -> None:
        entry = Entry(self._brief.name)
        for name, own in self._gathered.items():
            self._add(entry, name, own)
        for name, (due, bytes_owed) in self._unsaved.items():
            bytes_owed -= sum(len(part.body) for part in entry.parts if part.stream == name)
            bytes_owed -= len(entry.changes.get(name, b""))
            if not due or (clock >= due and bytes_owed < 0):
                entry.snapshots[name] = pack(snapshot(self, name, self._keys_of(name)))
                due, bytes_owed = clock + _SNAPSHOT_EVERY, len(entry.snapshots[name]) / _SNAPSHOT_SHARE
            self._unsaved[name] = due, bytes_owed
        self._left_at = clock if self._gathered else self._left_at
        self._gathered, self._heard_at = {}, clock
        self._send(entry, self._append(entry if entry.parts or entry.snapshots else None, clock))
        for each in self._inputs.values():
            each.source.acknowledge()

    def _add(self, entry: Entry, name: str, own: _Gathered) -> None:
        reader, watermark = entry.reader, self.generator.watermark(name)
        read, passed = (concat(batches) if batches else None for batches in (own.read, own.passed))
        clocks = own.clocks and own.clocks._replace(devices=tuple(own.news)).to_state()
        filtered = sum(map(len, own.read)) - sum(map(len, own.passed))
        members = self._orders.members.get(name, ())
        part = Part(
            reader,
            name,
            pack({"events": passed, "clocks": clocks}),
            watermark,
            members,
            filtered,
            self.clock(),
        )
        span = None
        if read is not None:
            span = int(times(read).min()), int(times(read).max()), int(seqs(read)[0]), int(seqs(read)[-1])
        entry.parts.append(part)
        entry.summaries.append(
            Summary(
                reader,
                name,
                own.clock,
                watermark,
                members,
                own.counts,
                own.ahead,
                span,
                own.rejects,
                own.faults,
            )
        )
        change = {"heard": own.heard, "ids": own.ids, "progress": own.progress}
        entry.changes[name] = pack(change | {"next_seq": self.intakes[name].next_seq})
        if self._brief.why_bytes:
            self._keep(own.clock, part, read, own.clocks and own.clocks._replace(devices=tuple(own.all_news)))

    def _keep(self, clock: int, part: Part, events: Batch | None, clocks: Clocks | None) -> None:
        size = 1_000 + len(part.body) + (events.nbytes if events else 0)
        size += sum(2 * news.values.nbytes for news in clocks.devices) if clocks else 0
        self._kept.append(((clock, part, events, clocks), size))
        self._kept_bytes += size
        while self._kept_bytes > self._brief.why_bytes and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popleft()[1]
            self._keeps_all = False

    def _append(self, entry: Entry | None, clock: int) -> Receipt:
        """While the disk is full it stays here, so nothing more is read or acknowledged."""
        brief = self._brief
        status: dict[str, Any] = {
            "connected": [k for k, each in self._inputs.items() if each.source.connected]
        }
        status |= {"caught_up": self._caught_up, "has_unsent": self._has_unsent}
        if self._errors or self._records.buffer:
            status["errors"], self._errors = list(self._errors.items()), {}
            status["log"] = [(each.levelno, each.getMessage()) for each in self._records.buffer]
            self._records.flush()
        if self._is_paused or not 0 <= clock - self._status_at < _STATUS_EVERY:
            status["clocks"] = {name: fleet.status() for name, fleet in self.generator.fleets.items()}
            self._status_at = clock
        while (
            receipt := brief.journal.call("append", brief.name, brief.token, entry, status).result()
        ) is None:
            time.sleep(_RETRY_SECONDS)
        return cast(Receipt, receipt)

    def _send(self, entry: Entry, receipt: Receipt) -> None:
        members, self._is_watched = self._orders.members, receipt.is_watched
        self._orders = self._orders if receipt.orders is None else receipt.orders
        if receipt.route is not None:
            self._route = receipt.route
            self._under_way.clear()
            self._has_unsent = False
        route = self._route
        for part, (shift, previous) in zip(entry.parts, receipt.stamps, strict=True):
            part.offset, part.shift, part.previous = receipt.offset, shift, previous
            self.intakes[part.stream].next_seq += shift
            if part.stream in route:
                self._under_way[part.stream].append(route[part.stream]([part]))
                if len(self._under_way[part.stream]) >= _MOST_UNDER_WAY:
                    self._under_way[part.stream][0].add_done_callback(lambda _: self._waiter.ring())
        for name in self.intakes:
            if members.get(name) != self._orders.members.get(name):
                # A part without events tells the worker whom the stream's time waits for now.
                self._gathered.setdefault(name, _Gathered(self._heard_at))


def _earliest(moments: Sequence[int]) -> int | None:
    return moment if (moment := min(moments, default=FOREVER)) < FOREVER else None


class _Absent:
    connected = False


_ABSENT: Any = _Absent()
