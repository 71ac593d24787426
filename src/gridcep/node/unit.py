"""The event processing unit: input queues, an operator, and output queues, within a memory bound."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import RequirementError
from gridcep.model.events import CLOCK, TIME, Batch, concat
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import TIMESTAMP
from gridcep.node.clocks import ANNOUNCED, UNHEARD, Clocks
from gridcep.node.faults import Faults
from gridcep.node.feeding import Output
from gridcep.node.in_channel import InChannel
from gridcep.node.latency import Latencies
from gridcep.node.lateness import LateLog
from gridcep.node.limits import Limits
from gridcep.node.losses import Doubts, Fallout, ShedSpans, loss_of
from gridcep.node.messages import Channel, End, Loss, Mark, Message, Watermark
from gridcep.node.order import feeder_for
from gridcep.node.out_channel import OutChannel
from gridcep.node.overflow import Preview, shed_least_useful
from gridcep.node.ports import Ports
from gridcep.operators.contract import Operator
from gridcep.operators.ordering import tag
from gridcep.plan.basic import Select
from gridcep.plan.stage import Stage


class Host(Protocol):
    """What a unit needs of its node."""

    # The driver's time, or None in a run that has no clock.
    now: int | None

    # The units that have lost events or failed.
    troubled: dict["Unit", None]
    # Called before each step, while a crash is being tracked down.
    before_step: Callable[["Unit"], None] | None

    def wake(self, unit: "Unit") -> None:
        """The unit may have work."""


@dataclass
class Counts:
    """received = processed + shed + still queued."""

    received: int = 0
    processed: int = 0
    emitted: int = 0
    shed: int = 0
    # Partial matches and other state, and results that found no room.
    shed_state: int = 0
    shed_results: int = 0
    peak_memory: int = 0

    @property
    def lost(self) -> int:
        return self.shed + self.shed_state + self.shed_results


@dataclass(kw_only=True)
class Work(Output):
    """What one step of a unit produced, until it is notified."""

    unit: "Unit"
    # Fetched from a queue.
    events: int = 0
    ended: bool = False


class Unit:
    """Between steps, queues, reorder buffer and state together never exceed `limits.memory`.

    A full unit has no room, so its producers wait. A lossy one sheds instead when they will not.
    `ports` gives the input port of each input channel; several input channels may feed one port.
    """

    def __init__(self, name: str, stage: Stage, limits: Limits, ports: Sequence[int], host: Host) -> None:
        self.name = name
        self.stage = stage
        self.limits = limits
        self.in_channels = [InChannel(self, port) for port in ports]
        self.out_channels: dict[str, OutChannel] = {}
        self.counts = Counts()
        self.waits = Latencies()
        self._shed = ShedSpans()
        self.finished = False
        # Set when the whole application stands still: input channels that are ahead may then fill the unit.
        self.stretched = False
        # Events in the input queues, and room promised to other nodes.
        self.queued = 0
        self.lent = 0
        self._host = host
        # A unit can have hundreds of input channels, so a step looks only at those with something queued.
        self._busy: dict[InChannel, None] = {}
        self._ports = Ports(self.in_channels, limits)
        self.feeder = feeder_for(stage, limits, self._ports)
        self.faults = Faults()
        self._contains_faults = limits.timekeeping is not None and not limits.sorted_input
        self._told = UNHEARD
        self._passes_clocks = limits.timekeeping is not None and limits.timekeeping.leads_to_order
        self._dates_results = stage.needs_order and not stage.looks_up_table
        self._heeds_clocks = self._passes_clocks or stage.needs_order
        self._reads_clock = isinstance(stage, Select) and stage.reads_clock
        self._fallout = Fallout(stage)
        self._preview: Preview | None = None
        self._state = 0
        self._unsent = 0
        self._producing = 0
        self._growth = 1.0
        self._largest_step = 0

    def connect(self, receiver: str, channel: Channel) -> None:
        self.out_channels[receiver] = OutChannel(channel, self.limits, self.waits)

    @property
    def operator(self) -> Operator:
        return self.feeder.operator

    @operator.setter
    def operator(self, operator: Operator) -> None:
        self.feeder.operator = operator

    @property
    def state(self) -> int:
        """What the operator and its reorder buffer hold."""
        return self._state

    @property
    def unsent(self) -> int:
        return self._unsent

    @property
    def memory(self) -> int:
        return self.queued + self._state + self._producing + self._unsent

    @property
    def waiting(self) -> int:
        """The events in its queues, unless it sheds what it cannot hold."""
        return 0 if self.limits.lossy and self.limits.memory is not None else self.queued + self._unsent

    @property
    def furthest(self) -> int:
        """The latest time that a stream has shown it. A table that is complete shows none."""
        return max(
            (in_channel.watermark for in_channel in self.in_channels if in_channel.watermark < FOREVER),
            default=BEGINNING,
        )

    @property
    def is_idle(self) -> bool:
        """Whether it has worked off all that it was given, and sent on all that came of that."""
        return not (
            self._busy
            or self.feeder.behind
            or any(out_channel.queue for out_channel in self.out_channels.values())
        )

    def room(self, in_channel: InChannel, share: int = 1) -> int:
        taken = in_channel.queue.rows + in_channel.credit
        limit = self.limits.memory
        if limit is None:
            return max(0, self.limits.queue - taken)
        if self._waits_for_others(in_channel, limit):
            return 0
        # Half stays free for what the queued events will turn into.
        window = max(1, (limit - self._state - self._unsent) // (2 * share * len(self.in_channels)))
        return max(0, min(min(window, self.limits.queue) - taken, self._spare(limit)))

    def receive(self, in_channel: InChannel, message: Message) -> None:
        if isinstance(message, Loss):
            self._report(message)
            return
        if isinstance(message, Clocks) and not self._heeds_clocks:
            return
        self._busy[in_channel] = None
        if isinstance(message, Mark):
            in_channel.queue.put_mark(message)
        else:
            self.counts.received += message.num_rows
            self.queued += message.num_rows
            in_channel.use_credit(message.num_rows)
            in_channel.queue.put(message, self._host.now or 0)
            self._keep_bound()
        self._host.wake(self)

    def urgency(self) -> tuple[int, int] | None:
        """The priority of the next step and since when it has waited, or None if there is nothing to do."""
        if not (self._busy or self.feeder.behind) or (
            self._unsent and self._unsent >= self._output_capacity()
        ):
            return None
        if not self.queued:
            return self.limits.priority, self._host.now or 0
        # A routine head that may be overtaken no more is as urgent as what waits behind it.
        queues = (in_channel.queue for in_channel in self._busy)
        return min((queue.most_urgent(), head.since) for queue in queues if (head := queue.head()))

    def deadline(self) -> int | None:
        """The earliest watermark that may bring a result."""
        return self.feeder.deadline()

    def wakeup(self) -> int | None:
        """The earliest time on the server's clock that may bring one."""
        return self.feeder.wakeup()

    def produce(self, most: int, most_released: int) -> Work:
        """Fetches up to `most` events and runs the operator on about `most_released`. Then `notify`."""
        if self._host.before_step is not None:
            self._host.before_step(self)
        work = Work(unit=self)
        before = self._state
        in_channel = None if self.feeder.behind else self._next_in_channel()
        batch = None
        if in_channel is not None:
            batch = in_channel.queue.take(min(most, self._step_limit())).batch
            work.events = batch.num_rows
            self.queued -= batch.num_rows
            self.counts.processed += batch.num_rows
        if self.faults.failure is not None:
            self.faults.dropped += work.events
            self._read_marks(in_channel)
            self._ports.news.clear()
            return work
        try:
            if in_channel is not None and batch is not None:
                self._feed(in_channel, batch, work)
            failure = self._read_marks(in_channel)
            self._follow_marks(work, most_released)
            if failure is not None:
                self.stop(failure)
        except Exception as error:
            if not self._contains_faults:
                raise
            work.results.clear()
            self.stop(self.faults.describe(error))
        work.results = [batch for batch in work.results if batch.num_rows]
        self._producing = sum(batch.num_rows for batch in work.results)
        self._measure_state()
        if work.events:
            self._largest_step = max(self._largest_step, work.events)
            self._growth = max(
                0.9 * self._growth, (self._state + self._producing - before) / work.events, 1.0
            )
        return work

    def notify(self, work: Work) -> None:
        self.counts.emitted += self._producing
        self._producing = 0
        watermark = Watermark(self.feeder.watermark())
        clocks = self._new_clocks(work) if self._passes_clocks else None
        for loss in self._fallout.of_results(work.results):
            self._warn(loss)
        self._fallout.doubts.forget_before(watermark.time)
        for out_channel in self.out_channels.values():
            for batch in work.results:
                out_channel.put(batch, self._host.now or 0)
            if self.faults.failure is not None:
                continue
            if clocks is not None:
                out_channel.put_mark(clocks)
            out_channel.put_mark(watermark)
            if work.ended:
                out_channel.put_mark(End())
        if self._contains_faults:
            self._note_trouble()
        if self.faults.is_news:
            self._announce_failure()
        self.flush()
        self._keep_bound()

    def stop(self, cause: str) -> None:
        """Gives up the state, which may be damaged. From now on events are only counted."""
        self.faults.fail(cause, self.feeder.rows)
        late, self.feeder = self.feeder.late, feeder_for(self.stage, self.limits, self._ports)
        self.feeder.late = late
        self._measure_state()

    def revive(self) -> None:
        """Goes on without what it has lost. A stage that had a table's rows must be built anew instead."""
        self.operator.readmit_keys()
        if not (self.limits.timekeeping and self.limits.timekeeping.clockless):
            self.faults.failure = None

    def flush(self, *, impatient: bool = False) -> None:
        waiting = [out_channel for out_channel in self.out_channels.values() if out_channel.queue]
        for out_channel in waiting:
            out_channel.flush(self._host.now or 0, impatient=impatient)
        # Output channels share their batches, so the longest queue is what takes memory.
        self._unsent = max((out_channel.queue.rows for out_channel in waiting), default=0)

    def pressure(self) -> tuple[bool, float]:
        """Highest for a unit that is full, and not because its own results wait."""
        return not self._unsent, self.memory / (self.limits.memory or FOREVER)

    def overflow(self) -> RequirementError:
        limits = self.limits
        where = limits.device and f" on {limits.device}"
        advice = "" if limits.lossy else ", shorten its time limit, or allow losses with ON OVERLOAD SHED"
        unordered = self.feeder.rows
        waiting = f", {unordered} that wait to be put in order" if unordered else ""
        return RequirementError(
            f"{limits.query} needs more than its memory limit of {limits.memory} events{where}, and waiting "
            f'cannot help: "{self.stage.describe()}" holds {self._state - unordered} in its state'
            f"{waiting} and {self.memory - self._state} in its queues. Raise the limit{advice}.",
            self.stage.place,
        )

    def status(self) -> dict[str, Any]:
        return {
            "operator": self.stage.describe(),
            "stage": self.stage.id,
            **vars(self.counts),
            "queued": self.queued + self._unsent,
            "memory": self.memory,
            "memory_limit": self.limits.memory,
            "shed_spans": self._shed.spans,
            "notification_ms": self.waits.summary_ms(),
            "late": self.feeder.late.snapshot(),
            **self.faults.status(),
            **self.feeder.status(),
            **self.operator.status(),
        }

    def snapshot(self) -> State:
        return {
            "operator": self.operator.snapshot(),
            **self.feeder.snapshot(),
            "lanes": [
                [in_channel.watermark, in_channel.ended, in_channel.queue.snapshot()]
                for in_channel in self.in_channels
            ],
            "outlets": {
                name: out_channel.queue.snapshot()
                for name, out_channel in self.out_channels.items()
                if out_channel.queue
            },
            "counts": vars(self.counts),
            "finished": self.finished,
            "behind": self.feeder.behind,
            "doubts": self._fallout.doubts.spans,
            "ports": self._ports.snapshot() if self._heeds_clocks else [],
            "late": self.feeder.late.snapshot(),
            "faults": self.faults.snapshot(),
        }

    def restore(self, state: State) -> None:
        """On a new unit, once it is connected."""
        from gridcep.compat.units import upgraded

        now = self._host.now or 0
        state = upgraded(state)
        self.faults = Faults(**state.get("faults", {}))
        for in_channel, (watermark, ended, queued) in zip(self.in_channels, state["lanes"], strict=True):
            in_channel.watermark, in_channel.ended = watermark, ended
            in_channel.queue.restore(queued, now)
        self._busy = dict.fromkeys(in_channel for in_channel in self.in_channels if in_channel.queue)
        self.queued = sum(in_channel.queue.rows for in_channel in self.in_channels)
        self._ports.restore(state.get("ports", []))
        self.feeder.restore(state)
        self.feeder.late = LateLog(**state.get("late", {}))
        self.restore_out_channels(state)
        self.counts = Counts(**state["counts"])
        self.finished = state["finished"]
        self._fallout.doubts = Doubts(state.get("doubts", ()))
        self._note_trouble()
        self._measure_state()

    def restore_out_channels(self, state: State) -> None:
        now = self._host.now or 0
        for name, out_channel in self.out_channels.items():
            out_channel.queue.restore(state["outlets"].get(name, []), now)
            # A receiver that is new has yet to learn the time.
            failure = self.faults.failure
            out_channel.queue.put_mark(End(failure) if failure else Watermark(self.feeder.watermark()))

    def move_to(self, host: Host, stage: Stage) -> None:
        """Goes on in a new plan that has the same stage. It must be connected again."""
        self._host, self.stage, self.out_channels, self._unsent = host, stage, {}, 0
        self._note_trouble()

    def _next_in_channel(self) -> InChannel | None:
        waiting = [in_channel for in_channel in self._busy if in_channel.queue.rows]
        return min(waiting, key=InChannel.rank) if len(waiting) > 1 else next(iter(waiting), None)

    def _prepare(self, port: int, batch: Batch) -> Batch:
        if self._reads_clock:
            now = self._host.now
            clock = batch.column(TIME) if now is None else pa.array(np.full(batch.num_rows, now))
            return batch.append_column(CLOCK, clock.cast(TIMESTAMP))
        return tag(self.stage, port, batch) if self.stage.inputs else batch

    def _feed(self, in_channel: InChannel, batch: Batch, work: Work) -> None:
        if self.feeder.buffers:
            self.feeder.add(in_channel.port, batch, self._ports.home(in_channel))
        elif self._contains_faults and isinstance(self.stage, Select):
            work.results += self.faults.push_around(self.operator, self._prepare(in_channel.port, batch))
        else:
            work.results += self.operator.push(self._prepare(in_channel.port, batch))

    def _read_marks(self, served: InChannel | None) -> str | None:
        """Gives the cause if a sender has failed."""
        marks = [(in_channel, mark) for in_channel in self._busy for mark in in_channel.queue.take_marks()]
        # A bounded unit further on needs to hear of time before a long queue has drained into it.
        if served is not None and self.limits.lead is not None:
            marks += ((served, mark) for mark in served.queue.early_marks())
        ports, failure = self._ports, None
        for in_channel, mark in marks:
            if isinstance(mark, Watermark):
                ports.advance(in_channel, mark.time)
            elif isinstance(mark, Clocks):
                ports.tell(in_channel, mark)
            elif mark.failure is None:
                ports.end(in_channel)
            else:
                failure = mark.failure
        for in_channel in self._busy if self._heeds_clocks else ():
            is_undated = (
                in_channel.queue.undated is not None
                and in_channel.clocks.serial > BEGINNING
                and not in_channel.ended
            )
            (ports.undated.add if is_undated else ports.undated.discard)(in_channel)
        self._busy = {in_channel: None for in_channel in self._busy if in_channel.queue}
        ports.update()
        return failure

    def _follow_marks(self, work: Work, most: int) -> None:
        feeder = self.feeder
        feeder.follow(most, work)
        if feeder.behind or self.finished or not self._ports.all_ended:
            return
        feeder.flush(work)
        if not feeder.behind:
            work.results += self.operator.finish()
            work.ended = self.finished = True

    def _new_clocks(self, work: Work) -> Clocks | None:
        if self._ports.undated and not self._dates_results:
            # Clocks from before the events that it has just passed on would seem to tell of them.
            return ANNOUNCED._replace(devices=tuple(work.devices)) if work.devices else None
        clocks, told = self.feeder.clocks(), self._told
        self._told = clocks
        if work.devices:
            return clocks._replace(devices=tuple(work.devices))
        return clocks if work.has_clocks or clocks != told or (work.results and self._dates_results) else None

    def _note_trouble(self) -> None:
        faults = self.faults
        if (
            self.feeder.late.events
            or faults.failure
            or faults.dropped
            or self.counts.shed
            or self.operator.key_faults()
        ):
            self._host.troubled[self] = None

    def _announce_failure(self) -> None:
        self.faults.is_news = False
        for out_channel in self.out_channels.values():
            out_channel.put_mark(End(self.faults.failure))

    def _measure_state(self) -> None:
        self._state = self.operator.held() + self.feeder.rows

    def _spare(self, limit: int) -> int:
        return limit - self.memory - self.lent

    def _waits_for_others(self, in_channel: InChannel, limit: int) -> bool:
        """A channel that is ahead must leave room for the one that holds time back. Ties go by port."""
        feeder = self.feeder
        if not feeder.buffers or self.stretched or 4 * feeder.rows < limit - self.operator.held():
            return False
        return any(
            (watermark, port) < (in_channel.watermark, in_channel.port)
            and (watermark < in_channel.watermark or port not in self._ports.ended)
            for port, watermark in enumerate(self._ports.watermarks)
        )

    def _output_capacity(self) -> int:
        limit = self.limits.memory
        if limit is None:
            return self.limits.queue
        return (
            limit + 1 if self.stretched or self.limits.lossy else min(self.limits.queue, max(1, limit // 8))
        )

    def _step_limit(self) -> int:
        """One event can grow into many, so a bounded unit starts with small steps and learns how many."""
        limit = self.limits.memory
        if limit is None:
            return FOREVER
        # What is still queued can be chosen among, so a unit that may shed commits to little at a time.
        most = limit // 16 if self.limits.lossy and self.counts.shed else FOREVER
        return max(1, min(most, 2 * self._largest_step, int(self._spare(limit) / self._growth)))

    def _keep_bound(self) -> None:
        limit = self.limits.memory
        if limit is not None and self.limits.lossy:
            # Each input keeps a place, or the event that would complete a match could not get in.
            places = len(self._ports.in_channels)
            self._shed_state(max(self.operator.held() + places, self._state + 1) - limit)
            if self.memory > limit:
                # Under overload the state must leave the queues room enough to choose among events.
                self._shed_state(min(self.memory - limit, self._state - 7 * limit // 8))
            while self.memory > limit and self._shed_queued(self.memory - limit):
                pass
        elif self.limits.lossy:
            # Its senders do not wait for it, so only this keeps the queues within their size.
            while (excess := self.queued - self.limits.queue * len(self.in_channels)) > 0:
                self._shed_queued(excess)
        memory = self.memory
        if limit is not None and memory - self._producing > limit:
            raise self.overflow()
        self.counts.peak_memory = max(self.counts.peak_memory, memory - self._producing)

    def _shed_state(self, excess: int) -> None:
        """From the operator, unless it is events waiting to be put in order that take most of the room."""
        if excess <= 0:
            return
        operator, feeder = self.operator, self.feeder
        if not feeder.buffers or feeder.rows < operator.held():
            freed, loss = feeder.shed_state(excess)
            if freed:
                self.counts.shed_state += freed
                self._report(self._shed.note(loss, freed))
                excess -= freed
        while excess > 0 and (lost := feeder.shed(excess)) is not None:
            self.counts.processed -= lost.num_rows
            self.counts.shed += lost.num_rows
            self._report(self._shed.note(loss_of(lost), lost.num_rows))
            excess -= lost.num_rows
        self._measure_state()

    def _shed_queued(self, excess: int) -> bool:
        """The least urgent first; at equal priority, input goes before results that are already made."""
        in_channel = max(
            self.in_channels, key=lambda in_channel: (in_channel.queue.least_urgent(), in_channel.queue.rows)
        )
        out_channel = max(
            self.out_channels.values(), key=lambda out_channel: out_channel.queue.rows, default=None
        )
        if out_channel is not None and out_channel.queue.least_urgent() > in_channel.queue.least_urgent():
            lost = out_channel.queue.shed(excess)
            self.counts.shed_results += lost.num_rows
            out_channel.channel.send(self._shed.note(loss_of(lost), lost.num_rows))
            self._unsent = max(other.queue.rows for other in self.out_channels.values())
            return True
        if not in_channel.queue.rows:
            return False
        for lost in shed_least_useful(
            [each.queue for each in self.in_channels],
            excess,
            lambda number, batch: self._prepare(self.in_channels[number].port, batch),
            None if self._rated_by() is None else self._rate,
        ):
            self.queued -= lost.num_rows
            self.counts.shed += lost.num_rows
            self._report(self._shed.note(loss_of(lost), lost.num_rows))
        return True

    def _readers(self) -> list[tuple["Unit", int] | None]:
        """For each output channel the unit and its port, if that is on this node."""
        channels = (out_channel.channel for out_channel in self.out_channels.values())
        return [
            (c.unit, c.port) if isinstance(c, InChannel) and isinstance(c.unit, Unit) else None
            for c in channels
        ]

    def _rated_by(self) -> Collection[str] | None:
        """The columns by which it rates events, if it can. A unit without state asks its readers."""
        if not self.stage.stateless:
            return self.operator.rated_by
        asked = [
            names for reader in self._readers() if reader and (names := reader[0]._rated_by()) is not None
        ]
        if not asked:
            return None
        wanted = {name for names in asked for name in names}
        if self._preview is None or self._preview.wanted != wanted:
            self._preview = Preview(self.stage, wanted)
        return self._preview.reads if self._preview.is_cheap else None

    def _rate(self, events: Batch) -> NDArray[np.float64]:
        if self._preview is None:
            return self.feeder.usefulness(events)
        return self._preview.rate(events, [partial(_rate_for, reader) for reader in self._readers()])

    def rate_coming(self, port: int, batch: Batch) -> NDArray[np.float64] | None:
        """What events would be worth that came after those in its queues."""
        if self._rated_by() is None:
            return None
        queued = [
            self._prepare(in_channel.port, in_channel.queue.sheddable())
            for in_channel in self.in_channels
            if in_channel.queue.rows
        ]
        return self._rate(concat([*queued, self._prepare(port, batch)]))[-batch.num_rows :]

    def _report(self, loss: Loss) -> None:
        self._warn(self._fallout.of_loss(loss))

    def _warn(self, loss: Loss) -> None:
        for out_channel in self.out_channels.values():
            out_channel.channel.send(loss)


def _rate_for(reader: tuple[Unit, int] | None, batch: Batch) -> NDArray[np.float64]:
    scores = None if reader is None else reader[0].rate_coming(reader[1], batch)
    return np.full(batch.num_rows, 0.5) if scores is None else scores
