"""The driver's side of a deployment: starts an epoch, brings it to rest, and saves its state.

Recovery, a move and a change of rules are all the same: a new epoch from a checkpoint.

It sees no call between workers. Each reports how many it has made to each other and taken from it, so all is
at rest when these numbers agree.
"""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from gridcep.model.errors import RequirementError
from gridcep.model.events import Batch, concat, in_order
from gridcep.model.state import State, encode
from gridcep.model.time import FOREVER
from gridcep.node.ends import Consumer
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Message, to_state
from gridcep.placement.deployment import PlacedUnit
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.channels import Data, Receiver, unpack
from gridcep.runtime.cluster.checkpoint import Checkpoint, Cut
from gridcep.runtime.cluster.layout import NOTHING, Layout, lasting_name
from gridcep.runtime.cluster.names import (
    call_channel,
    entry_key,
    feed_channel,
    in_channel_channels,
    result_channel,
    sender_of,
)
from gridcep.runtime.cluster.outbox import Answer, InFlight, Reply, Snapshot
from gridcep.runtime.cluster.share import DRIVER, Assignment, Report, Share
from gridcep.runtime.cluster.snapshots import Copied, Rows
from gridcep.runtime.cluster.tally import Tally, channels_of, is_balanced
from gridcep.runtime.cluster.worker import Call, Executor, Order, WorkerPool
from gridcep.runtime.reach import supervised_stages
from gridcep.runtime.worker import DeadlockResolver, earliest
from gridcep.state.capture import SLICE_ROWS

_T = TypeVar("_T")
# More losses than this in a row suggest that the work itself kills the workers.
MOST_LOSSES = 5
# Fewer events than this say little about a key's share.
_LEAST_EVENTS_FOR_HOT_KEY = 1_000
_LISTEN_SECONDS = 0.25
_HURRY_SECONDS = 1.0


class Coordinator:
    def __init__(self, pool: WorkerPool, *, timed: bool) -> None:
        self.pool = pool
        self.epoch = 0
        self.layout = Layout(NOTHING, {})
        # The results of this epoch that nobody has taken yet.
        self.results: list[tuple[Query, Batch]] = []
        self.reports: dict[str, Report] = {}
        # For each channel that the driver relays to a worker, the unit to which it leads.
        self.relays: dict[str, PlacedUnit] = {}
        # Whether readers feed the workers, which are then at rest only while those are held.
        self.has_readers = self.holds_readers = False
        self._timed = timed
        # Whether an event has been late since this was set back, and whether such events are known already.
        self.found_late = self.is_repeating = False
        self._new_incidents = Incidents()
        self._queries: list[Query] = []
        self._consumers: dict[str, Consumer] = {}
        # The state of the consumers whose queries are suspended, by query and channel.
        self._dormant: dict[tuple[str, str], State] = {}
        self._receivers: dict[str, Receiver] = {}
        self._deadlock = DeadlockResolver()
        self._fed: Counter[str] = Counter()
        self._shed_at: dict[str, int] = {}
        # The channels of the supervised stages, and how often each worker has been fed.
        self._tallied: set[str] = set()
        self._feeds: Counter[str] = Counter()
        # The calls that have been made and taken, as far as the driver knows.
        self._sent: dict[str, int] = {}
        self._heard: dict[str, int] = {}
        self._hurried_until: float | None = None
        self._answers: list[object] = []
        self._barrier = 0
        self._cut: Cut | None = None
        # Those of this epoch's last checkpoint, which the next need not be sent again.
        self._rows: Mapping[str, Batch | bytes] = {}
        # By worker, its last answer to `Share.status`.
        self._statuses: dict[str, dict[str, Any]] = {}

    def start(
        self,
        plan: Plan,
        layout: Layout,
        saved: Checkpoint,
        wanted: Collection[str],
        afresh: Collection[str] = (),
        orders: Mapping[str, Order] | None = None,
    ) -> None:
        """Ends the epoch before. Units that `saved` does not have start afresh.

        `orders` are the first ones of some workers, which then take part even if they have no unit.
        """
        self.epoch += 1
        self._sent, self._heard, self._statuses, self._barrier, self._cut = {}, {}, {}, 0, None
        saved, self._rows = saved.whole(), {}
        self.layout, self.results, self._answers = layout, [], []
        self._deadlock, self._fed, self._shed_at = DeadlockResolver(), Counter(), {}
        plan, wired = layout.running(plan), layout.wired
        self._tallied, self._feeds = channels_of(supervised_stages(plan), wired), Counter()
        wanted = [name for name in wanted if name in wired.outputs]
        self._connect([plan.query(name) for name in wanted], saved)
        self._dormant = {
            (query, channel): state
            for query in layout.suspended
            for channel, state in saved.consumers.items()
            if channel.endswith(result_channel(query, ""))
        }
        common = Assignment(self.epoch, plan, wired, layout.keyed, wanted, self._timed, afresh=afresh)
        common = replace(common, divided_by=layout.divided_by, homes=layout.homes)
        hosted = [unit for unit in wired.units if unit.node != DRIVER]
        self.relays = {
            channel: unit
            for unit in hosted
            for channel, sender in in_channel_channels(unit).items()
            if wired.by_name[sender].node == DRIVER
        }
        # Events wait for a source unit where their stream enters, or on its own worker.
        held = {(name, unit.node) for unit in hosted for name in (unit.name, entry_key(unit.name))}
        held |= {(entry_key(u), layout.entries[r.stream]) for r in wired.routings for u in r.units}
        held |= {(entry_key(channel), unit.node) for channel, unit in self.relays.items()}
        # Pickled once here, and not by the pool for each worker: it grows with their number too.
        starts, pickled = {}, pickle.dumps(common)
        for worker in self.pool.workers:
            own = {
                name: state for name, state in saved.units.items() if (name, worker) in held or name[0] == "$"
            }
            starts[worker] = partial(_start, common=pickled, saved=own)
        self.pool.ask(starts)
        first = {**dict.fromkeys((unit.node for unit in hosted), Share.go_on), **(orders or {})}
        self.reports = {worker: Report() for worker in first}
        for worker, order in first.items():
            self.tell(worker, order)

    def tell(self, worker: str, order: Order) -> None:
        channel = call_channel(DRIVER, worker)
        self._sent[channel] = self._sent.get(channel, 0) + 1
        self.pool.tell(
            worker, Call(self.epoch, DRIVER, order, self._barrier, self._hurried_until is not None)
        )

    def tell_all(self, order: Order) -> None:
        for worker in self.reports:
            self.tell(worker, order)

    def hurry(self) -> None:
        """For a while the workers report whenever they fall idle, so that rest is known at once."""
        was_calm, self._hurried_until = self._hurried_until is None, time.monotonic() + _HURRY_SECONDS
        if was_calm:
            self.tell_all(_nothing)

    def feed(self, messages: Iterable[tuple[str, Message]]) -> None:
        """Each goes into the stream, or the relayed channel, of that name."""
        parcels: dict[str, list[Any]] = {}
        for stream, message in messages:
            worker = self.relays[stream].node if stream in self.relays else self.layout.entries.get(stream)
            if worker is not None:
                self._fed[stream] += message.num_rows if isinstance(message, pa.RecordBatch) else 0
                parcels.setdefault(worker, []).append([stream, to_state(message)])
        if any(saved[0] == "events" for parcel in parcels.values() for _, saved in parcel):
            self.hurry()
        for worker, parcel in parcels.items():
            self._feeds[worker] += 1
            self.tell(worker, partial(Share.feed, encoded=encode({"messages": parcel})))

    def listen(self, seconds: float = _LISTEN_SECONDS) -> list[object]:
        """Takes in the replies that come soon, and gives the answers among them."""
        if self._hurried_until is not None and time.monotonic() > self._hurried_until:
            self._hurried_until = None
            self.tell_all(_nothing)
        for reply in self.pool.replies(0 if self._answers else seconds):
            if reply.epoch == self.epoch:
                self._receive(reply)
        answers, self._answers = self._answers, []
        return answers

    @property
    def busy(self) -> bool:
        """False once every order, and all that it caused between the workers, has been carried out."""
        return bool(self._answers) or self._sent != self._heard

    @property
    def late(self) -> set[str]:
        """The workers of this epoch that are not worth waiting for."""
        return self.reports.keys() & self.pool.late

    @property
    def silent(self) -> set[str]:
        return self.reports.keys() & self.pool.silent

    def settle(self) -> None:
        """Until all is at rest."""
        while self.busy or self.relax():
            self.hurry()
            self.listen()

    @contextmanager
    def readers_held(self) -> Iterator[None]:
        """A new epoch begins so. After an error it stays so."""
        if self.holds_readers or not self.has_readers:
            yield
            return
        self.holds_readers = True
        self.tell_all(partial(Share.hold_readers, held=True))
        try:
            yield
        finally:
            self.holds_readers = False
        self.tell_all(partial(Share.hold_readers, held=False))

    def shed(self) -> None:
        """Lossy units shed instead of holding others up."""
        for worker, report in self.reports.items():
            # Events that stayed after the last time wait for a unit that may not shed.
            mark = report.moved + sum(report.fed.values())
            if report.stuck_at is not None and self._shed_at.get(worker) != mark:
                self._shed_at[worker] = mark
                self.tell(worker, Share.shed)

    def stretch(self) -> RequirementError | None:
        """At rest, with events that wait: frees what room there is. If that has failed, so has a bound."""
        if self._deadlock.has_failed(sum(report.moved for report in self.reports.values())):
            blamed = filter(None, self._consult(Share.overflow).values())
            return max(blamed, key=lambda pair: pair[0])[1]
        self._consult(Share.revoke)
        self.tell_all(Share.stretch)
        return None

    def relax(self) -> bool:
        """Undoes `stretch` once no event waits, and says whether it has."""
        if self.stuck_at is not None or not self._deadlock.is_over():
            return False
        self.tell_all(Share.relax)
        return True

    def break_deadlock(self) -> None:
        if (broken := self.stretch()) is not None:
            raise broken

    @property
    def has_results(self) -> bool:
        return bool(self.results)

    @property
    def has_supervised_work(self) -> bool:
        if not self._tallied:
            return False
        sent = {feed_channel(worker): self._feeds[worker] for worker in self.reports}
        heard = {name: each.messages for name, each in self._receivers.items() if name in self._tallied}
        return not is_balanced([Tally(True, sent, heard), *(each.tally for each in self.reports.values())])

    @property
    def stuck_at(self) -> int | None:
        return earliest(report.stuck_at for report in self.reports.values())

    @property
    def deadline(self) -> int | None:
        return earliest(report.deadline for report in self.reports.values())

    @property
    def wakeup(self) -> int | None:
        return earliest(report.wakeup for report in self.reports.values())

    def take_incidents(self) -> Incidents:
        found = Incidents()
        for report in self.reports.values():
            found.add(report.incidents)
        new, self._new_incidents = self._new_incidents, Incidents()
        found.late, found.errors = new.late, new.errors
        return found

    def backlog(self, stream: str) -> int:
        """Its events that wait to enter, or are on their way to a worker."""
        reports = self.reports.values()
        return self._fed[stream] + sum(r.backlog.get(stream, 0) - r.fed.get(stream, 0) for r in reports)

    def waiting(self, stages: Collection[str]) -> int:
        """The events that are queued in these stages, and will not be shed."""
        return sum(n for r in self.reports.values() for stage, n in r.waiting.items() if stage in stages)

    @property
    def overflow(self) -> RequirementError | None:
        return next((report.overflow for report in self.reports.values() if report.overflow), None)

    @property
    def is_checkpointing(self) -> bool:
        return self._cut is not None

    def begin_checkpoint(self, on_barrier: Callable[[], None] = lambda: None) -> None:
        """It will cover all orders up to `on_barrier`, now or in a later `listen`. One at a time."""
        assert self._cut is None
        cut = self._cut = Cut(self.layout, self.reports, self._rows)
        cut.checkpoint.consumers.update({channel: own for (_, channel), own in self._dormant.items()})
        cut.copying = {worker for worker, report in self.reports.items() if report.memory > SLICE_ROWS}
        self._on_barrier = on_barrier
        for worker in sorted(cut.copying):
            self.tell(worker, Share.copy_ahead)
        if not cut.copying:
            self._send_barrier()

    def take_checkpoint(self) -> Cut | None:
        """The one that was begun, once `listen` has brought all of it."""
        if (cut := self._cut) is None or not cut.is_complete:
            return None
        self._cut, self._rows = None, cut.checkpoint.rows
        if not self._timed:
            cut.results, self._answers = self.take_results(), cut.later_answers
            for packet in cut.beyond:
                self._hear(packet)
        return cut

    def take_results(self) -> list[tuple[Query, Batch]]:
        """One batch for each query, in order of time, whatever the order in which they reached the driver."""
        parts: dict[str, list[Batch]] = {}
        for query, batch in self.results:
            parts.setdefault(query.name, []).append(batch)
        self.results = []
        merged = ((query, concat(parts[query.name])) for query in self._queries if query.name in parts)
        return [(query, in_order(batch)) for query, batch in merged]

    def received(self) -> Counter[str]:
        """The results of each query so far."""
        counts: Counter[str] = Counter()
        for consumer in self._consumers.values():
            counts[consumer.query.name] += consumer.events
        for (query, _), state in self._dormant.items():
            counts[query] += state["events"]
        return counts

    def status(self) -> dict[str, Any]:
        """A unit's `node` is where the placement put it, and its `worker` the one that answered for it.

        A worker that is late is shown as it last was.
        """
        question = partial(Executor.consult, question=Share.status)
        # The last status of a run over files has its totals.
        is_last = not (self._timed or self.busy)
        self._statuses |= self.pool.ask(dict.fromkeys(self.reports, question), patient=is_last)
        answers = self._statuses
        placed = {lasting_name(unit): unit for unit in self.layout.deployment.units}
        found = {
            name: {**status, "node": placed[name].node, "worker": worker}
            for worker, answer in answers.items()
            for name, status in answer["units"].items()
        }
        return {
            "units": {unit.name: found[name] for name, unit in placed.items() if name in found},
            "shed": sum(status["lost"] for status in found.values()),
            "hot_keys": self._hot_keys([split for answer in answers.values() for split in answer["splits"]]),
            "suspended": list(self.layout.suspended),
            "incarnation": self.epoch,
        }

    def _hot_keys(self, splits: list[tuple[str, int, Counter[str]]]) -> list[dict[str, Any]]:
        """Keys that alone are more than one replica's fair share."""
        hot = []
        for stage in self.layout.keyed:
            replicas = [unit.name for unit in self.layout.deployment.units if unit.stage == stage]
            events = sum(count for name, count, _ in splits if name == stage)
            frequent = sum((keys for name, _, keys in splits if name == stage), Counter[str]())
            for key, count in frequent.most_common(1) if events >= _LEAST_EVENTS_FOR_HOT_KEY else ():
                if count * len(replicas) > 1.2 * events:
                    label = replicas[0].rpartition("#")[0]
                    hot.append(
                        {"unit": label, "key": key, "share": count / events, "replicas": len(replicas)}
                    )
        return hot

    def _receive(self, reply: Reply) -> None:
        worker, cut = reply.worker, self._cut
        for news in reply.news:
            if isinstance(news, Exception):
                raise news
            if isinstance(news, Rows | Copied | Snapshot | InFlight):
                assert cut is not None
                cut.add(worker, news)
                if isinstance(news, Snapshot):
                    cut.checkpoint.consumers.update(self._consumers_of(worker))
                elif isinstance(news, Copied) and not cut.copying:
                    self._send_barrier()
                continue
            if cut is not None and worker not in cut.awaited:
                if isinstance(news, bytes):
                    cut.beyond.append(news)
                # Over files, nothing leaves before a checkpoint covers it.
                if not self._timed:
                    cut.later_answers += [news.value] if isinstance(news, Answer) else []
                    continue
            if isinstance(news, bytes):
                self._hear(news)
            else:
                self._answers.append(news.value)
        incidents = reply.report.incidents
        if incidents.late and not self.is_repeating:
            self._new_incidents.late += incidents.late
            self.found_late = True
        self._new_incidents.errors |= incidents.errors
        self.reports[worker] = reply.report
        self._sent |= reply.calls.sent
        self._heard |= reply.calls.heard

    def _send_barrier(self) -> None:
        self._barrier += 1
        self.tell_all(_nothing)
        self._on_barrier()

    def _hear(self, packet: bytes) -> None:
        for frame in unpack(packet):
            assert isinstance(frame, Data)
            self._receivers[frame.channel].receive(frame)

    def _consumers_of(self, worker: str) -> dict[str, State]:
        placed = self.layout.wired.by_name
        consumers = self._consumers.items()
        return {name: each.snapshot() for name, each in consumers if placed[sender_of(name)].node == worker}

    def _consult(self, question: Callable[[Share], _T]) -> Mapping[str, _T]:
        return self.pool.ask(dict.fromkeys(self.reports, partial(Executor.consult, question=question)))

    def _connect(self, queries: list[Query], saved: Checkpoint) -> None:
        self._queries, self._consumers, self._receivers = queries, {}, {}
        for query in queries:
            for unit in self.layout.wired.outputs[query.name]:
                channel = result_channel(query.name, unit)
                consumer = self._consumers[channel] = Consumer(query, self._keep)
                if channel in saved.consumers:
                    consumer.restore(saved.consumers[channel])
                self._listen_to(Receiver(channel, self.epoch, consumer.send))

    def _listen_to(self, receiver: Receiver) -> None:
        receiver.most_early = FOREVER
        self._receivers[receiver.name] = receiver

    def _keep(self, query: Query, batch: Batch) -> None:
        self.results.append((query, batch))


def _start(worker: Executor, common: bytes, saved: Mapping[str, bytes]) -> None:
    worker.start(replace(pickle.loads(common), saved=saved))  # noqa: S301


def _nothing(share: Share) -> None:
    """For a call that only brings a barrier, or says whether the driver is in a hurry."""
