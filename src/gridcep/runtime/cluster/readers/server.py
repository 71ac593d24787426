"""The driver of a deployment whose live inputs are read on the nodes.

It lends a stream's positions and fleet to its readers at the start, and takes them back at the end. In
between they are in the readers' journal. So `serve` can open a folder that was stopped.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSource, Outage
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, Error
from gridcep.model.events import is_hidden
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver
from gridcep.node.messages import Watermark
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.live.hosts import Reach, Subscription, input_key
from gridcep.runtime.cluster.live.merged_source import MergedSource
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.cluster.live.subscriptions import Subscriber
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.readers.control import LentSource, Readers
from gridcep.runtime.cluster.readers.engine import ReadersEngine
from gridcep.runtime.cluster.readers.journal import Offsets, Orders
from gridcep.runtime.cluster.readers.pipeline import READERS, ReadersPipeline
from gridcep.runtime.cluster.readers.steps import Merge, Summary
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.contract import MakeEngine, Supervisor
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.intake import Admission
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.live.recent import Entry, Past
from gridcep.runtime.live.records import Arrival, Step, encode_record
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.watermarks import Timing
from gridcep.state.capture import Capture, Captured

# The driver's word takes some tenths of a second to reach a reader. The workers must not run dry meanwhile.
_MOST_QUEUED = 100_000
_RECENT_SECONDS = 10.0


class ReadersMaker(EngineMaker):
    def __init__(self, pool: WorkerPool, placer: Placer, reach: Reach) -> None:
        super().__init__(pool, placer)
        self._reach = reach

    def __call__(self, plan: Plan, deliver: Deliver) -> ReadersEngine:
        self.engine = ReadersEngine(
            plan, deliver, self._pool, self._placer, self._server.readers, self._reach
        )
        self._server.engine = self.engine
        self.engine.is_recovering = self._server.supervisor is None
        return self.engine

    def server(
        self,
        settings: Settings,
        make_engine: MakeEngine,
        supervisor: Supervisor | None = None,
        clock: Callable[[], int] = wall_clock,
    ) -> "ReadersServer":
        self._server = ReadersServer(settings, make_engine, supervisor, self._reach, clock)
        self._server.maker = self
        return self._server


class ReadersServer(ClusterServer):
    pipeline_type = ReadersPipeline
    pipeline: ReadersPipeline
    engine: ReadersEngine

    def __init__(
        self,
        settings: Settings,
        make_engine: MakeEngine,
        supervisor: Supervisor | None,
        reach: Reach,
        clock: Callable[[], int],
    ) -> None:
        super().__init__(replace(settings, opener=self._open), make_engine, supervisor, clock)
        self._reach, self._opener = reach, settings.opener
        self.readers = Readers(reach, settings.state.resolve() / "readers", self)
        self._own_input = Input(READERS, READERS, "the readers", self.readers)
        # For each of the last two checkpoints, what a recovery from it would not need.
        self._covered: deque[tuple[Offsets, int]] = deque(maxlen=2)
        self._saved_to = 0
        self._lent: set[str] = set()

    def recover(self, stack: ExitStack) -> None:
        stack.callback(self.readers.wakeup.close)
        stack.callback(self.readers.close)
        super().recover(stack)
        pipeline, readers = self.pipeline, self.readers
        lent, pipeline.waits = self._lent, self._waits
        if pipeline.elsewhere not in (set(), lent):
            raise DataError(
                f"Events that were read wait in {self.settings.state} for a query that has failed. "
                "Deploy with the earlier inputs and flags, and mend that first."
            )
        if lent and not pipeline.elsewhere:
            start = max((at + 1 for own in self.engine.taken.values() for at in own.values()), default=0)
            readers.open_journal(start, afresh=True)
            pipeline.elsewhere, pipeline.positions[READERS] = lent, {"offset": start}
            self._checkpoint_twice()
            self.engine.lose_input()
        readers.is_reading = bool(lent)
        if self.recent is not None:
            self.recent.gather = self._gather_past

    def step(self) -> bool:
        if self.stopping and self.readers.is_reading:
            self._take_in()
            self.readers.pause(for_good=True)
            self._take_back()
        more = super().step()
        self.engine.time_results()
        for name in self.pipeline.elsewhere:
            counts = self.pipeline.intakes[name].counts
            self.engine.stream(name).events = counts.accepted + counts.late
        # The workers' replies wake the loop.
        return more and not (self.readers.is_reading and self.pipeline.busy)

    @property
    def wants_checkpoint(self) -> bool:
        return super().wants_checkpoint or (self.readers.is_open and self.readers.offset > self._saved_to)

    def capture(self, capture: Capture) -> Captured | None:
        if (captured := super().capture(capture)) is not None and self.readers.is_open:
            self._saved_to = self.pipeline.positions[READERS]["offset"]
            self._capturing = self.engine.taken, self._saved_to
        return captured

    def checkpointed(self) -> None:
        super().checkpointed()
        if self.readers.is_open:
            self._covered.append(self._capturing)
            if len(self._covered) == self._covered.maxlen:
                self.readers.tell("release", *self._covered[0])

    def post(self, stream: str, payloads: list[bytes]) -> Future[Admission]:
        if (name := stream.casefold()) not in self.pipeline.elsewhere:
            return super().post(stream, payloads)
        outcome: Future[Admission] = Future()

        def settle(call: Future[Admission]) -> None:
            error = call.exception()
            outcome.set_result(call.result()) if error is None else outcome.set_exception(error)

        def pass_on() -> None:
            if outcome.set_running_or_notify_cancel():
                calls = self.readers.call(name, "post", self.pipeline.plan.source(name).name, payloads)
                if (call := next(calls, None)) is None:
                    outcome.set_exception(Outage(f"No node reads {stream} at the moment."))
                else:
                    call.add_done_callback(settle)

        # On the loop's thread, and so never in the midst of a change of the rules.
        self.ask(pass_on)
        return outcome

    def problems(self) -> list[str]:
        failure = self.readers.failure
        return [*super().problems(), *([f"Intake has stopped: {failure}."] if failure else [])]

    def status_now(self) -> dict[str, Any]:
        status = super().status_now()
        for name in self.pipeline.elsewhere:
            if fleets := [own[name] for own in self.readers.clocks.values() if name in own]:
                status["clocks"][self.pipeline.plan.source(name).name] = _as_one(fleets)
        return status

    def _gather_past(self, own: Past) -> Callable[[], Past]:
        calls = [call for name in self.pipeline.elsewhere for call in self.readers.call(name, "recent", name)]
        return partial(_with_readers, own, calls)

    # For the readers.

    def brief(self) -> tuple[Rules, Timing, float]:
        why_bytes = 0 if self.recent is None else self.settings.why_bytes
        return self.pipeline.rules, self.pipeline.generator.timing, why_bytes

    def orders(self) -> Orders:
        members: dict[str, list[str]] = {name: [] for name in self.pipeline.elsewhere}
        for each in self.inputs:
            if (own := members.get(each.stream.casefold())) is not None:
                nodes = each.source.awaited if isinstance(each.source, MergedSource) else [DRIVER]
                own += (node for node in nodes if node not in own)
        held = [name for name in members if self.stalled or self._is_full(name)]
        return Orders(members, self._waits(members), held)

    def seed(self, wanted: Subscription) -> State:
        first = next(each.wanted for each in self.readers.sources if each.wanted.stream == wanted.stream)
        return self.pipeline.seed(wanted, is_first=first.node == wanted.node)

    def note_arrivals(self, summaries: Sequence[Summary]) -> None:
        for summary in summaries:
            self.pipeline.generator.advance(summary.stream, self.engine.note_read(summary))

    def is_routed(self) -> bool:
        return self.engine.is_routed

    def lose_input(self) -> None:
        self.engine.lose_input()

    def _is_lent(self, source: Source) -> bool:
        """The driver must see a table's rows, gated events, a first event, and ids from several machines."""
        name, pipeline = source.name.casefold(), self.pipeline
        own = [route.address for route in self.settings.inputs if route.stream.casefold() == name]
        if is_hidden(name) or source.is_table or self.supervisor is not None:
            return False
        opener = self._opener
        if (
            source.id_column is not None
            and isinstance(opener, Subscriber)
            and len(opener.origins(source.name)) > 1
        ):
            return False
        return (source.declared or name in pipeline.rules.samples) and all(a.scheme != "python" for a in own)

    def _open(self, address: Address, source: Source, spelling: ReadOptions, client_id: str) -> LiveSource:
        if not self._is_lent(source):
            return self._opener(address, source, spelling, client_id)
        self._lent.add(source.name.casefold())
        if isinstance(self._opener, Subscriber):
            return replace(self._opener, subscribe=self._lend)(address, source, spelling, client_id)
        wanted = Subscription(address, source, spelling, client_id, input_key(client_id), DRIVER)
        return self._lend(wanted, self._reach.own_host, None, True)

    def _lend(
        self, wanted: Subscription, home: Callable[[], str | None], _: object, checked: bool
    ) -> LentSource:
        self.readers.sources.append(source := LentSource(wanted, home, self.readers.wakeup, checked))
        return source

    def _unheld_inputs(self) -> list[Input]:
        """The readers last, so that their orders say which of them the time waits for."""
        lent = self.pipeline.elsewhere
        own = [
            each for each in self.inputs if each.stream.casefold() in lent or not self.is_held(each.stream)
        ]
        return [*own, self._own_input] if lent else own

    def _is_full(self, stream: str) -> bool:
        return self.is_held(stream) and not (
            self.pipeline.busy and self.pipeline.waiting(stream) < _MOST_QUEUED
        )

    def _waits(self, streams: Any = None) -> dict[str, Waiting]:
        pipeline, engine = self.pipeline, self.engine
        if not pipeline.elsewhere:
            return {}
        deadline, wakeup, waits = engine.deadline(), engine.wakeup(), {}
        for name in pipeline.intakes.keys() - pipeline.elsewhere if streams is None else streams:
            met = (name, *pipeline.generator.peers(name))
            leads = [engine.merges[s].lead if s in engine.merges else engine.watermark(s) for s in met]
            waits[name] = Waiting.of(deadline, max(leads, default=BEGINNING), wakeup)
        return waits

    def _change(self, rules: Rules, plan: Plan, **options: bool) -> Changes:
        """What the readers have dropped under the old rules must all come before the new ones."""
        if not self.readers.is_reading:
            if self.pipeline.elsewhere:
                # The driver was killed.
                self.readers.go_to(self.pipeline.positions[READERS]["offset"])
                self._take_back()
            changes = super()._change(rules, plan, **options)
        else:
            try:
                self.readers.pause()
                self._fetch_summaries()
                changes = super()._change(rules, plan, **options)
                self.checkpoint()
            finally:
                self.readers.resume(self.pipeline.rules)
        return changes

    def _fetch_summaries(self) -> None:
        while (got := self.readers.poll(at_once=True)).is_eventful:
            arrival = Arrival(READERS, READERS, READERS, list(got.messages), got.progress)
            step = Step(self._clock(), [arrival], {}, {})
            self.retry(partial(self.store.append, encode_record(step)))
            self.pipeline.note_positions(step)
            self.pipeline.process(step, [], {})

    def _take_back(self) -> None:
        """Unless the workers cannot take all that the journal holds."""
        pipeline, readers = self.pipeline, self.readers
        self._fetch_summaries()
        if self.stopping and self.engine.coordinator.late:
            return
        with suppress(Error):
            self.engine.run()
        self.checkpoint()
        if readers.ask("has_untaken", self.engine.taken):
            return
        for stream in pipeline.elsewhere & pipeline.intakes.keys():
            pipeline.take_back(stream, readers.ask("histories", stream))
        pipeline.elsewhere, readers.is_lent = set(), False
        self._checkpoint_twice()
        readers.delete_journal()
        self._covered.clear()

    def _checkpoint_twice(self) -> None:
        """The one before the newest is kept to fall back to, and must agree on who has the streams."""
        self.checkpoint()
        self.checkpoint()


def _as_one(fleets: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each reader has a fleet of its own."""
    largest = max(fleets, key=lambda fleet: fleet["devices"])
    totals = {key: sum(fleet[key] for fleet in fleets) for key in ("devices", "bytes", "ahead", "behind")}
    return {**largest, **totals, "faults": [fault for fleet in fleets for fault in fleet["faults"]]}


def _with_readers(own: Past, calls: Sequence[Future[Any]]) -> Past:
    answers = [call.result() for call in wait(calls, _RECENT_SECONDS).done if call.exception() is None]
    merges: dict[str, Merge] = {}
    steps: list[tuple[int, list[Entry]]] = []
    kept = heapq.merge(*(parts for parts, _ in answers), key=lambda each: each[0])
    for clock, part, events, clocks in kept:
        messages = merges.setdefault(part.stream, Merge()).take(part, events, clocks)
        steps.append((clock, [(part.stream, m.time if isinstance(m, Watermark) else m) for m in messages]))
    in_order = heapq.merge(steps, _by_step(own.entries), key=lambda step: step[0])
    is_whole = len(answers) == len(calls) > 0 and all(keeps_all for _, keeps_all in answers)
    entries = tuple(entry for _, step in in_order for entry in step)
    return replace(own, entries=entries, complete=own.complete and (is_whole or not calls))


def _by_step(entries: Sequence[Entry]) -> Iterator[tuple[int, list[Entry]]]:
    step: list[Entry] = []
    clock = BEGINNING
    for name, entry in entries:
        step.append((name, entry))
        if isinstance(entry, Clocks):
            yield (clock := entry.serial), step
            step = []
    yield clock, step
