"""The server's loop. One thread runs it; other threads hand it requests.

The commit order of a step:
1. Poll the sources, decode, and decide how far time has come.
2. Append the raw messages, the sources' positions and those decisions to the journal.
3. Run the engine.
4. Sync the journal.
5. Append the results to the output files and outboxes.
6. Acknowledge to the sources.

A small step without results leaves 4 and 6 to one that soon follows. So an alert waits for its own sync, and
seldom for another.

Checkpoints are taken between steps, by `checkpointer.py`.

When a write fails, the loop stays at that point and tries again, so nothing more is read or acknowledged.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self, TypeVar

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from gridcep.compat.pins import pipeline_state
from gridcep.connectors.live.contract import Messages, Outage
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import is_hidden
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.node.ends import Deliver
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.backpressure import Backpressure
from gridcep.runtime.live.checkpointer import Checkpointer
from gridcep.runtime.live.contract import Engine, MakeEngine, Supervisor
from gridcep.runtime.live.crashes import CrashGuard
from gridcep.runtime.live.engine import ServeEngine
from gridcep.runtime.live.feed import Feed
from gridcep.runtime.live.inputs import Input, Waiter, make_inputs
from gridcep.runtime.live.intake import Admission
from gridcep.runtime.live.orders import Order, Orders, Table, settle
from gridcep.runtime.live.outputs import Outputs
from gridcep.runtime.live.pipeline import Parts, Pipeline
from gridcep.runtime.live.plans import output_schemas
from gridcep.runtime.live.reader import POSTED, TICK, arrivals_of
from gridcep.runtime.live.recent import Recent
from gridcep.runtime.live.records import Arrival, Change, decode_record, encode_record, rules_in
from gridcep.runtime.live.reports import (
    describe_changes,
    report_assumptions,
    report_recovery,
    warn_of_unbounded_state,
)
from gridcep.runtime.live.rules import NoSuchRule, Rules
from gridcep.runtime.live.sampling import sampled
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.store import Store
from gridcep.runtime.live.timing import Timer
from gridcep.state.capture import Capture, Captured

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_RETRY_SECONDS = 0.5
_STUCK_SECONDS = 10.0
DRAIN_SECONDS = 3.0
# The journal is synced after a step of so many messages, after so long a silence, or at that age. A broker
# may send nothing more until it gets an acknowledgement.
_LARGE_STEP, _SILENCE, _OLDEST_UNSYNCED = 16, 2 * MILLISECOND, 25 * MILLISECOND


def embedded_engine(plan: Plan, deliver: Deliver) -> Engine:
    return ServeEngine(plan, deliver)


class Server:
    """Entering it recovers the state and opens the sources. Only `run` and `step` read them.

    A subclass may extend `recover`, `step`, `is_held`, `status_now` and what checkpoints call.
    """

    pipeline_type = Pipeline
    # A longer one brings a checkpoint early.
    largest_journal = 64 * 2**20
    # Whether only results leave the process, so that a step without any need not be durable at once.
    may_defer_sync = True

    def __init__(
        self,
        settings: Settings,
        make_engine: MakeEngine = embedded_engine,
        supervisor: Supervisor | None = None,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        self.settings = settings
        self.feed = Feed()
        self.recent = Recent(settings.why_bytes) if settings.has_api and settings.why_bytes else None
        # Why intake has stopped, while it has.
        self.stalled: str | None = None
        self.stopping = False
        self._make_engine = make_engine
        self.supervisor = supervisor
        self._clock = clock
        self.inputs: list[Input] = []
        self._questions: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._orders = Orders(self.wake)
        self._posts: deque[tuple[Arrival, Future[Admission]]] = deque()
        self._waiter = Waiter()
        self._started_at = clock()
        self._idle_seconds = 0.0
        # Within `run`, where another step will follow.
        self._is_running = False
        # When the recovery or the step began that is under way.
        self._working_since: float | None = None
        # What waits for the journal's sync: by key the inputs that have been read, and the posts.
        self._unacknowledged: dict[str, Input] = {}
        self._unanswered: list[tuple[Future[Admission], Admission]] = []
        self._sync_by = self._silent_at = FOREVER

    def __enter__(self) -> Self:
        # Arrow's first array may import pandas, which would hold the first events up for half a second.
        pa.array([0])
        with ExitStack() as stack:
            stack.callback(self._waiter.close)
            self.store = stack.enter_context(closing(Store(self.settings.state)))
            self._working_since = time.monotonic()
            self.recover(stack)
            self._working_since = None
            for each in self.inputs:
                each.source.open(self.pipeline.positions.setdefault(each.key, {}))
                stack.callback(each.source.close)
            self._outputs.start()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def connected(self) -> bool:
        return all(each.source.connected for each in self.inputs)

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Until `stop`; then it takes what has arrived, writes a checkpoint and lets the sinks catch up."""
        ready, self._is_running = False, True
        while not self.stopping:
            more = self._watched_step()
            if not ready and self.connected:
                ready = True
                on_ready()
            if not more:
                self._sleep()
        self._is_running = False
        give_up_at = time.monotonic() + DRAIN_SECONDS
        while self._watched_step() and time.monotonic() < give_up_at:
            pass
        self.checkpoint()
        self._outputs.drain(DRAIN_SECONDS)

    def step(self) -> bool:
        """Says whether more input is waiting."""
        _answer(self._questions)
        if self.takes_orders:
            self._orders.take_next(rehearses=self._is_running)
        full = self._outputs.overfull(self.settings.outbox_bytes)
        self._note_stall(full and f"the results that wait for {full} have reached --outbox-limit")
        more = not self.stalled and self._take_in()
        if self._must_commit():
            self._commit()
        self._timer.collect()
        self._note_caught_up()
        if self.pipeline.engine.watch.has_news and not (self.stalled or self.pipeline.busy):
            # Rules may read the violations.
            self.pipeline.work()
            self._commit()
        checkpointer = self.checkpointer
        is_due = time.monotonic() >= checkpointer.due and self.has_unsaved_work
        if is_due or checkpointer.journal_bytes > self.largest_journal:
            checkpointer.begin()
        with self._timer.spending("checkpoint"):
            checkpointer.advance()
        return more

    @property
    def takes_orders(self) -> bool:
        """Whether the rules may be edited now."""
        return True

    def checkpoint(self) -> None:
        """Returns once the present state is durable."""
        self.checkpointer.complete()

    # What checkpoints call.

    @property
    def has_unsaved_work(self) -> bool:
        return self.checkpointer.is_behind

    def capture(self, capture: Capture) -> Captured | None:
        self._commit()
        return capture.step(lambda: {"instance": self._instance, "pipeline": self.pipeline.snapshot()})

    def sync(self) -> None:
        self._outputs.sync()

    def checkpointed(self) -> None:
        """What was captured is durable."""

    # These may be called from any thread, or from a signal handler.

    @property
    def step_seconds(self) -> float:
        """For how long the present step, or the recovery, has lasted."""
        return 0.0 if (since := self._working_since) is None else time.monotonic() - since

    @property
    def health(self) -> str:
        if self.stalled or self.pipeline.trouble or self.step_seconds > _STUCK_SECONDS:
            return "stalled"
        return "degraded" if self.problems() else "ok"

    def problems(self) -> list[str]:
        """Why its health is not ok, short of a stall."""
        away = [
            f"The input {each.label} is not connected." for each in self.inputs if not each.source.connected
        ]
        outputs = self._outputs.status()
        failing = [f"The output {each['address']} is failing." for each in outputs if each["failure"]]
        return [*away, *failing, *self.pipeline.loss_monitor.problems(self._clock())]

    def stop(self) -> None:
        self.stopping = True
        self.wake()

    def wake(self) -> None:
        self._waiter.ring()

    def ask(self, question: Callable[[], _T]) -> Future[_T]:
        """Runs something that changes nothing on the loop's thread, even while intake has stopped."""
        return self._request(self._questions, question)

    def status(self) -> Future[dict[str, Any]]:
        return self.ask(self.status_now)

    def edit(self, edit: Callable[[Rules], Rules], submitted: str = "") -> Future[Changes]:
        """Done once the change is durable. Rules that do not compile or fit disturb nothing."""
        return self._order(edit, submitted, read_tables=False)

    def reload(self, read_rules: Callable[[], Rules]) -> Future[Changes]:
        """Takes the program file and the tables as they are now."""
        return self._order(lambda rules: read_rules().after(rules), "", read_tables=True)

    def post(self, stream: str, payloads: list[bytes]) -> Future[Admission]:
        """Done once the events are durable."""
        arrival = Arrival(stream, POSTED, POSTED, [Messages(payloads)], since=self._clock())
        return self._request(self._posts, arrival)

    def _order(self, edit: Callable[[Rules], Rules], submitted: str, *, read_tables: bool) -> Future[Changes]:
        edit_once = partial(self._orders.once, "edit", edit)

        def rehearse() -> None:
            plan = self._compile(edit_once(self.pipeline.rules), submitted)
            dict(self._new_tables(plan, read_all=read_tables))

        apply = partial(self._edit, edit_once, submitted, read_tables=read_tables)
        return self._request(self._orders, Order(apply, rehearse))

    def _compile(self, rules: Rules, submitted: str) -> Plan:
        return self._orders.once("compile", lambda rules: rules.compile(submitted), rules)

    def _request(self, queue: deque[Any], request: object) -> Future[Any]:
        future: Future[Any] = Future()
        queue.append((request, future))
        self._waiter.ring()
        return future

    # The rest run only on the loop's thread.

    def status_now(self) -> dict[str, Any]:
        """What `status` gives, for use within `ask`."""
        pipeline = self.pipeline
        streams = {}
        for name, intake in pipeline.intakes.items():
            watermark = pipeline.generator.watermark(name)
            seconds = watermark / SECOND if watermark > BEGINNING else None
            streams[intake.source.name] = {**intake.counts.status(), "watermark": seconds}
        self._timer.collect()
        engine, fleets = pipeline.engine.status(), pipeline.generator.fleets
        self._timer.add_status(engine["streams"], pipeline.plan, self.inputs)
        read, lost = pipeline.loss_monitor.losses.last_minute(self._clock())
        return {
            "health": self.health,
            "problems": self.problems(),
            "last_minute": {"read": read, "lost": lost},
            "clocks": {pipeline.intakes[name].source.name: fleet.status() for name, fleet in fleets.items()},
            "queries": pipeline.loss_monitor.mishaps.status(engine["units"].values()),
            "uptime_seconds": (self._clock() - self._started_at) / SECOND,
            "idle_seconds": self._idle_seconds,
            "stalled": self.stalled or pipeline.trouble,
            "checkpoints": self.checkpointer.count,
            "inputs": [each.status() | self._timer.input_status(each) for each in self.inputs],
            "outputs": self._outputs.status(),
            "events": streams,
            "engine": engine,
            "supervisor": None if self.supervisor is None else self.supervisor.status(),
        }

    def recover(self, stack: ExitStack) -> None:
        """Loads the checkpoint and repeats the journal. What it opens is closed with `stack`."""
        settings, saved = self.settings, self.store.load()
        self._instance: str = secrets.token_hex(8) if saved is None else saved["instance"]
        self._outputs = stack.enter_context(closing(Outputs(settings.state, self._instance)))
        feed = self.feed if settings.has_api else None
        parts = Parts(self._make_engine, self._outputs, feed, self.supervisor, self.recent)
        if saved is None:
            self.pipeline = self.pipeline_type(settings.first_rules, settings.timing, parts)
        else:
            rules = msgspec.convert(saved["pipeline"]["rules"], Rules)
            state = pipeline_state(saved["pipeline"], rules.compile_pinned)
            self.pipeline = self.pipeline_type.restore(state, parts)
        changes = list(map(rules_in, self.store.entries()))
        rules, plan = self._rules_after(changes)
        self.inputs = make_inputs(settings.inputs, plan, settings.timing, self._instance, settings.opener)
        self._outputs.open(settings.outputs, output_schemas(plan, rules))
        self._outputs.describe(output_schemas(self.pipeline.plan, self.pipeline.rules))
        # After a kill, what is repeated may not be durable yet.
        self.retry(self.store.sync)
        with (
            self._outputs.recovering(saved or {}),
            CrashGuard(settings.state) as guard,
        ):
            self.pipeline.engine.guard(guard.before_step if guard.is_wary else None)
            for number, entry in enumerate(self.store.entries()):
                if isinstance(record := decode_record(entry), Change):
                    record.tables |= {name: self.store.read_table(at) for name, at in record.places.items()}
                self.pipeline.replay(record, readable=guard.may_read(number))
                self.retry(self._outputs.write)
                self.pipeline.show()
            self.pipeline.go_live()
        self._note_caught_up()
        self._timer = Timer(self.pipeline.engine.watch, self._outputs, self._clock)
        self.pipeline.engine.guard(lambda _: self._timer.look())
        self._backpressure = Backpressure(self.pipeline, self.inputs)
        checkpointer = Checkpointer(self, self.store, self._outputs, settings.checkpoint_seconds)
        self.checkpointer = stack.enter_context(closing(checkpointer))
        if saved is None:
            # The change below writes another, so that there is always one to fall back to.
            self.checkpoint()
        else:
            report_recovery(settings.state, len(changes), rules)
        self._change(rules, plan, read_tables=True)
        warn_of_unbounded_state(plan, [query.name for query in plan.queries])

    def _note_caught_up(self) -> None:
        """A recovery may stall before it has made again all the results that were written."""
        if self._outputs.awaits_repeats and not (self.pipeline.trouble or self.pipeline.engine.backlog):
            self._outputs.forget_repeats()

    def _rules_after(self, changes: list[Rules | None]) -> tuple[Rules, Plan]:
        """What is to run once these are replayed. A mistake in it is found before anything is touched."""
        changed = (rules for rules in reversed(changes) if rules is not None)
        rules = self.settings.rules.after(
            next(changed, self.pipeline.rules).pinning(self.pipeline.rules.pinned)
        )
        plan = self.pipeline.plan if rules == self.pipeline.rules else rules.compile()
        self.settings.check_routes(plan, rules)
        for route in self.settings.inputs:
            if route.stream.casefold() in self.pipeline.tables:
                raise ProgramError(f"In {self.settings.state}, {route.stream} came from a file. Use --table.")
        return rules, plan

    def _edit(self, edit: Callable[[Rules], Rules], submitted: str, *, read_tables: bool) -> Changes:
        rules = edit(self.pipeline.rules)
        plan = self._compile(rules, submitted)
        self.settings.check_inputs(plan)
        self._outputs.check(output_schemas(plan, rules))
        changes = self._change(
            rules, plan, read_tables=read_tables, revive=self.pipeline.loss_monitor.has_failures
        )
        warn_of_unbounded_state(plan, [*changes.added, *changes.reset])
        return changes

    def _change(self, rules: Rules, plan: Plan, *, read_tables: bool, revive: bool = False) -> Changes:
        pipeline = self.pipeline
        tables = dict(self._new_tables(plan, read_all=read_tables))
        change = Change(rules, self.settings.timing, revive=revive)
        for name, (table, place) in tables.items():
            change.tables[name], change.digests[name], change.places[name] = table.rows, table.digest, place
        if (rules, change.timing) == (pipeline.rules, pipeline.generator.timing) and not (
            change.tables or revive
        ):
            changes = Changes(tuple(query.name for query in plan.queries), (), (), ())
        else:
            loaded = pipeline.tables.keys() & change.tables.keys()
            is_edited, changes = rules.text != pipeline.rules.text, pipeline.change(change, plan)
            self.retry(partial(self.store.append, encode_record(replace(change, tables={}))))
            self._commit()
            for name in loaded:
                _log.warning("The table %s has changed.", plan.source(name).name)
            if is_edited or changes.added or changes.removed or changes.reset:
                _log.warning("%s", describe_changes(changes))
        self.store.note_tables_used()
        if self._is_running:
            self.checkpointer.begin()
        else:
            self.checkpoint()
        report_assumptions(plan, rules)
        return changes

    def _sample(self, arrivals: list[Arrival]) -> None:
        """An undeclared stream's first good event changes the rules, in the journal just before its step."""
        pipeline, timing = self.pipeline, self.settings.timing
        awaited = pipeline.rules.awaited(pipeline.plan)
        if awaited is not None and (found := sampled(pipeline.rules, awaited, arrivals, timing)):
            rules, plan = found
            report_assumptions(plan, rules)
            self._outputs.check(output_schemas(plan, rules))
            pipeline.change(change := Change(rules, timing), plan)
            self.retry(partial(self.store.append, encode_record(change)))

    def _new_tables(self, plan: Plan, *, read_all: bool) -> Iterator[tuple[str, tuple[Table, int]]]:
        """Each with its place in the state folder."""
        known = {source.name.casefold(): (source.id, source.columns) for source in self.pipeline.plan.sources}
        for source in plan.sources:
            name = source.name.casefold()
            loaded = (
                self.pipeline.tables.get(name) if known.get(name) == (source.id, source.columns) else None
            )
            if name in self.settings.tables and (read_all or loaded is None):
                table = self._read_table(source)
                if loaded not in (table.digest, table.checksum):
                    yield name, (table, self._orders.once("write", self.store.write_table, table.rows))

    def _read_table(self, source: Source) -> Table:
        read = self.settings.tables[source.name.casefold()]
        return self._orders.once("table", lambda source: Table.of(read(source)), source)

    def _take_in(self) -> bool:
        self._timer.look(is_last=True)
        began = self._clock()
        polled = [(each, each.source.poll()) for each in self._unheld_inputs()]
        clock = self._clock()
        self._backpressure.survey(clock)
        shared = self._backpressure.is_shared
        self.pipeline.is_hurried = any(got.more and shared(each.stream) for each, got in polled)
        posts = list(self._take_posts())
        arrivals = [arrival for arrival, _ in posts] + arrivals_of(self.inputs, polled)
        since = self._timer.note_poll(polled, arrivals, began, clock)
        if arrivals:
            self._sample(arrivals)
        step, admissions, clocks = self.pipeline.decide(
            self.inputs, polled, arrivals, clock, self.pipeline.engine
        )
        due = None if self.supervisor is None else self.supervisor.due()
        if arrivals or step.ticks or step.watermarks or (due is not None and due <= clock):
            step.since = since
            with self._timer.spending("journal"):
                self.retry(partial(self.store.append, encode_record(step)))
            self.pipeline.note_positions(step)
            self.pipeline.process(step, admissions, clocks)
            self._unacknowledged |= {each.key: each for each, _ in polled}
            self._unanswered += zip((future for _, future in posts), admissions, strict=False)
            count = sum(len(each.payloads) for arrival in arrivals for each in arrival.messages)
            self._sync_by = min(self._sync_by, clock if count >= _LARGE_STEP else clock + _OLDEST_UNSYNCED)
            self._silent_at = self._clock() + _SILENCE
        elif self.pipeline.busy:
            self.pipeline.work()
        return self.pipeline.busy or any(got.more for _, got in polled)

    def _watched_step(self) -> bool:
        self._working_since = time.monotonic()
        more = self.step()
        self._working_since = None
        return more

    def _must_commit(self) -> bool:
        if not (self._is_running and self.may_defer_sync and self.connected) or self._unanswered:
            return True
        is_due = not 0 < min(self._sync_by, self._silent_at) - self._clock() <= _OLDEST_UNSYNCED
        return is_due or self._outputs.has_unwritten or bool(self.pipeline.unshown)

    def _commit(self) -> None:
        if not self.store.is_synced:
            with self._timer.spending("journal"):
                self.retry(self.store.sync)
        self.retry(self._outputs.write)
        self.pipeline.show()
        self._timer.note_written()
        for each in self._unacknowledged.values():
            each.source.acknowledge()
        for future, admission in self._unanswered:
            future.set_result(admission)
        self._unacknowledged, self._unanswered, self._sync_by, self._silent_at = {}, [], FOREVER, FOREVER

    def _sleep(self) -> None:
        began, watched = self._clock(), [] if self.stalled else self._unheld_inputs()
        micros = max(0, min(TICK, self._sync_by - began, self._silent_at - began))
        if self._waiter.wait(watched, micros / SECOND):
            slept = max(0, self._clock() - began)
            self._idle_seconds += slept / SECOND
            # If it took longer, the process was suspended.
            self._timer.slept(watched, began + min(slept, micros))

    def _unheld_inputs(self) -> list[Input]:
        return [each for each in self.inputs if not self.is_held(each.stream)]

    def is_held(self, stream: str) -> bool:
        """Whether the stream is left unread in this step."""
        return self._backpressure.holds(stream)

    def _take_posts(self) -> Iterator[tuple[Arrival, Future[Admission]]]:
        for _ in range(len(self._posts)):
            arrival, future = self._posts.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            intake = self.pipeline.intakes.get(arrival.stream.casefold())
            if intake is None and not (self.supervisor is not None and is_hidden(arrival.stream)):
                future.set_exception(NoSuchRule(f'There is no input stream "{arrival.stream[:200]}".'))
            elif self.is_held(arrival.stream):
                future.set_exception(Outage(f"Too many events of {arrival.stream} wait to be processed."))
            else:
                arrival.stream = arrival.stream if intake is None else intake.source.name
                yield arrival, future

    def retry(self, write: Callable[[], _T]) -> _T:
        """Tries a write until it succeeds, and answers questions meanwhile."""
        failed = False
        while True:
            try:
                result = write()
            except OSError as error:
                cause = f"cannot write {error.filename or self.settings.state}: {error.strerror}"
                if self.stopping:
                    raise DataError(f"Stopped, but {cause}. Nothing that was acknowledged is lost.") from None
                failed = True
                self._note_stall(cause)
                self._waiter.wait((), _RETRY_SECONDS)
                _answer(self._questions)
            else:
                if failed:
                    self._note_stall(None)
                return result

    def _note_stall(self, cause: str | None) -> None:
        if cause and not self.stalled:
            _log.error("Intake has stopped: %s.", cause)
        elif self.stalled and not cause:
            _log.info("Intake goes on.")
            self.pipeline.generator.interrupt()
        self.stalled = cause


def _answer(requests: deque[tuple[Callable[[], Any], Future[Any]]]) -> None:
    for _ in range(len(requests)):
        request, future = requests.popleft()
        settle(future, request)
