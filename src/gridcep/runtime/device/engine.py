"""The engine of a region: its consumers and the ends of its channels, joined to units that run anywhere."""

import shutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from gridcep.model.errors import DataError, Error
from gridcep.model.events import VIOLATIONS, Batch, is_hidden, visible
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import UNHEARD, Clocks
from gridcep.node.ends import Consumer, Deliver, built_in_events
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Channel, End, Loss, Message, from_state, to_state
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.channels import Data, Receiver
from gridcep.runtime.device.agreement import Pause
from gridcep.runtime.device.durable import durable_channels
from gridcep.runtime.device.peers import Reporter, Reports
from gridcep.runtime.device.read_times import ReadTimes
from gridcep.runtime.device.region import Flow, Region, producers
from gridcep.runtime.device.versions import Version
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.reach import is_built_in
from gridcep.runtime.streams import Streams
from gridcep.state.changes import Changes
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer

# It says nothing, but shows another node that a unit which had stopped goes on.
SIGN_OF_LIFE = UNHEARD


class Units(Protocol):
    """A region's units: in this process, or on Ray."""

    # Whether channels to its units may get more credit.
    gives_credit: bool

    @property
    def backlog(self) -> int: ...

    @property
    def is_idle(self) -> bool: ...

    def wire(self, region: Region, outputs: Mapping[Flow, Channel]) -> None:
        """Makes new units. `outputs` has a channel for each flow that does not end in one of them."""

    def receiver(self, flow: Flow, epoch: int) -> Receiver: ...

    def enter(self, source: Source, message: Message) -> None: ...

    def hand_on(self, flow: Flow, message: Message) -> None:
        """As if it had come by this channel."""

    def run(self, micros: int | None) -> bool:
        """Says whether work may be left."""

    def settle(self) -> None:
        """Finishes all work, so that a snapshot holds nothing but the units' state."""

    def is_busy(self, flow: Flow) -> bool:
        """Whether more is to come on this flow of the input so far."""

    def waiting(self, source: str) -> int: ...

    def time_on(self, flow: Flow) -> int:
        """The watermark of an incoming channel."""

    def waits(self) -> Mapping[str, Waiting]:
        """For each unit, what it waits for itself."""

    def incidents(self) -> Incidents: ...

    def guard(self, before_step: Callable[[Unit], None] | None) -> None: ...

    def revive(self, cause: str | None) -> None:
        """The units that have stopped for this cause, or all and their keys too."""

    def snapshot(self) -> State: ...

    def restore(self, state: State) -> None: ...

    def inherit(self, state: State, old: Region, manifest: Manifest) -> None:
        """From the idle units of another generation, whose stages the manifest describes."""

    def status(self) -> dict[str, Any]: ...


class _Consumer(Consumer):
    """The consumers behind a quality controller must learn when the query stops, and when it goes on."""

    onward: Sequence[Channel] = ()
    _is_stopped = False

    def send(self, message: Message) -> None:
        if self.onward and not isinstance(message, Loss):
            was_stopped, self._is_stopped = (
                self._is_stopped,
                isinstance(message, End) and bool(message.failure),
            )
            for channel in self.onward if was_stopped or self._is_stopped else ():
                channel.send(message if self._is_stopped else SIGN_OF_LIFE)
        super().send(message)


class RegionEngine(Streams):
    """While it is paused, its input waits in front of the units."""

    def __init__(
        self,
        region: Region,
        version: Version,
        units: Units,
        folder: Path,
        deliver: Deliver,
        clock: Callable[[], int],
    ) -> None:
        super().__init__(None)
        self.units = units
        # What the next `replan` does. No unit works while it is set.
        self.switch: Callable[[Plan], None] | None = None
        self._folder, self._deliver, self._now = folder, deliver, clock
        self._held: list[tuple[str, Message]] = []
        self.held_events = 0
        self._stopped: dict[str, str] = {}
        self.pause = Pause()
        self.reporter = Reporter()
        self._open(region, version)

    @property
    def backlog(self) -> int:
        return self.units.backlog + self.held_events

    @property
    def present(self) -> int:
        """The furthest that anything here has come, or that a rule waits for."""
        own = (stream.watermark for stream in self._timed if stream.watermark < FOREVER)
        return max([BEGINNING, *own, *(waiting.lead for waiting in self.unit_waiting().values())])

    @property
    def is_drained(self) -> bool:
        return self.units.is_idle and not self._frames and all(c.is_idle for c in self.outgoing.values())

    def waiting(self, source: str) -> int:
        return self.units.waiting(source) + self.held_events

    def receive(self, frame: Data) -> None:
        """Like `push`, it only queues."""
        self._frames.append(frame)

    def push(self, source: str, batch: Batch) -> None:
        if source.casefold() in self.streams:
            super().push(source, batch)
        else:
            self.report(source, visible(batch).to_pylist())

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """The node that reads the stream may be another."""
        if not rows or (source := self._read_built_ins.get(stream.casefold())) is None:
            return
        if (own := self.streams.get(stream.casefold())) is not None:
            self.push(stream, built_in_events(source, rows, self._report_time(), own.events))
        else:
            columns = [column.name for column in source.columns if column.name != source.time_column]
            plain = [{name: row.get(name) for name in columns if not is_hidden(name)} for row in rows]
            self.reporter.add(producers(self.region.deployment, stream)[0], source.name, plain, self._now())

    def accept(self, origin: str, reports: Reports) -> Reports:
        """For the journal, with a time that a recovery can repeat."""
        for _, stream, row in reports.rows:
            try:
                if (source := self._read_built_ins.get(stream.casefold())) is not None:
                    built_in_events(source, [row], 0, 0)
            except (pa.ArrowException, OverflowError) as error:
                raise DataError(f"An event for {stream} is damaged: {error}") from None
        return Reports(reports.rows, origin, self._report_time())

    def take_reports(self, reports: Reports) -> None:
        for stream, row in self.reporter.take(reports):
            if (own := self.streams.get(stream.casefold())) is not None and own.source in self._built_ins:
                time = max(reports.time, own.watermark)
                self.push(stream, built_in_events(own.source, [row], time, own.events))

    def forward(self, query: Query, batch: Batch) -> bool:
        """Sends on results that the controller here has marked. Says whether they are wanted here too."""
        for name in self._forwarding.get(query.name, ()):
            self.outgoing[name].send(batch)
        return query.name in self.region.delivered

    def set_pause(self, pause: Pause) -> None:
        held, self._held, self.held_events, self.pause = self._held, [], 0, pause
        for name, message in held:
            if name in self.streams:
                source = self.streams[name].source
                self._enter(
                    source, _conformed(message, source) if isinstance(message, pa.RecordBatch) else message
                )

    def run(self) -> None:
        self.run_for(None)

    def run_for(self, micros: int | None) -> bool:
        if self.switch is not None:
            return False
        while self._frames:
            frame = self._frames.popleft()
            self.incoming[frame.channel].receive(frame)
        for channel in self.outgoing.values():
            channel.refused = False
        working = self.units.run(micros)
        before = [(stream.events, stream.watermark) for stream in self._timed]
        self.report(VIOLATIONS, [vars(violation) for violation in self.watch.take_new()])
        self._advance_built_ins()
        if before != [(stream.events, stream.watermark) for stream in self._timed]:
            working = self.units.run(micros)
        self._read_times.rest(self.units.is_busy)
        return working

    def deadline(self) -> int | None:
        waits = (*self.units.waits().values(), *self.waits.values())
        return min((each.deadline for each in waits if each.deadline < FOREVER), default=None)

    def wakeup(self) -> int | None:
        waits = (*self.units.waits().values(), *self.waits.values())
        return min((each.wakeup for each in waits if each.wakeup < FOREVER), default=None)

    def unit_waiting(self, after: int = BEGINNING - 1) -> dict[str, Waiting]:
        """For each unit, what it and all that follow it wait for.

        Only deadlines `after` a time count: one that is past may be held up by a later one.
        """
        found = {name: own.after(after) for name, own in self.units.waits().items()}
        for flow in reversed(self.region.onward):
            further = found.get(flow.receiver or "") or self.waits.get(flow.name, Waiting()).after(after)
            found[flow.sender] = found[flow.sender].joined(further)
        return found

    def stream_waiting(self) -> dict[str, Waiting]:
        """By name in lower case, for the streams that are read here."""
        found = dict.fromkeys(self.region.sources, Waiting())
        for name, ingress in self.region.sources.items():
            units = self.unit_waiting(self.streams[name].watermark)
            for unit in ingress.units:
                found[name] = found[name].joined(units[unit])
        return found

    def incidents(self) -> Incidents:
        found = self.units.incidents()
        found.failures |= {flow.stage.id: cause for flow, cause in self.stopped_queries()}
        return found

    def stopped_queries(self) -> list[tuple[Flow, str]]:
        """Those that are consumed here and have stopped on another node."""
        consumed = self.region.consumed if self._stopped else ()
        return [(flow, self._stopped[flow.name]) for flow in consumed if flow.name in self._stopped]

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.units.guard(before_step)

    def revive(self, cause: str | None = None) -> None:
        """A unit whose sender on another node is still stopped stops again."""
        self.units.revive(cause)
        for flow in self.region.incoming:
            if flow.receiver is not None and flow.name in self._stopped:
                self.units.hand_on(flow, End(self._stopped[flow.name]))

    def snapshot(self) -> State:
        parts = {kind: {name: part.snapshot() for name, part in own.items()} for kind, own in self._parts()}
        return self.units.snapshot() | {
            **parts,
            "stopped": dict(self._stopped),
            "inputs": {name: [stream.watermark, stream.events] for name, stream in self.streams.items()},
            "held": [[name, to_state(message)] for name, message in self._held],
            "pause": msgspec.to_builtins(self.pause),
            "seen": dict(self.reporter.seen),
            "version": msgspec.to_builtins(self.version),
        }

    def restore(self, state: State) -> Changes:
        self._stopped = dict(state.get("stopped", {}))
        for kind, own in self._parts():
            for name, part in own.items():
                part.restore(state[kind][name])
        self._restore_streams(state.get("inputs", {}))
        self.reporter.seen = dict(state.get("seen", {}))
        self._held = [(name, from_state(message)) for name, message in state.get("held", ())]
        self.set_pause(msgspec.convert(state.get("pause", {}), Pause))
        self.units.restore(state)
        return _all_kept(self.plan)

    def replan(self, plan: Plan) -> Changes:
        """What has become of the queries is known to whoever has set `switch`."""
        if self.switch is not None:
            self.switch(plan)
        return _all_kept(plan)

    def reopen(self, region: Region, version: Version) -> None:
        """With rules that need the same channels. If the state does not fit them, the old ones stay."""
        before, state = (self.region, self.version), self.snapshot()
        try:
            self._reopen(region, version, state)
        except Error:
            self._reopen(*before, state)
            raise

    def succeed(self, region: Region, version: Version, manifest: Manifest) -> None:
        """With new channels, once the old ones are drained. The manifest describes the old state."""
        self.units.settle()
        old, consumers, state = self.region, self._consumers.values(), self.snapshot()
        transfer = Transfer(manifest, region.plan, region.manifest)
        self.close()
        # A crash may have cut an earlier try short.
        shutil.rmtree(self._spools(version.generation), ignore_errors=True)
        self._open(region, version)
        kept = (name for name, stream in self.streams.items() if stream.source.id in transfer.origins)
        self._restore_streams({name: state["inputs"][name] for name in kept if name in state["inputs"]})
        earlier = [each for each in consumers if each.query.name in transfer.changes().kept]
        for consumer in self._consumers.values():
            own = [each for each in earlier if each.query.name == consumer.query.name]
            doubts = [span for each in own for span in each.snapshot()["doubts"]]
            consumer.restore({"events": sum(each.events for each in own), "doubts": doubts})
            for each in own:
                each.events = 0
        self.units.inherit(state, old, manifest)
        self.set_pause(Pause())

    def status(self) -> dict[str, Any]:
        results = dict.fromkeys(self.region.delivered, 0)
        for consumer in self._consumers.values():
            if consumer.query.name in results:
                results[consumer.query.name] += consumer.events
        return self.units.status() | {
            "sources": self._source_status(),
            "streams": {
                q.name: self.watch.status(q.name, results[q.name])
                for q in self.plan.queries
                if q.name in results
            },
            "violations": [vars(violation) for violation in self.watch.violations],
        }

    def close(self) -> None:
        for channel in self.outgoing.values():
            channel.spool.close()

    def delete_earlier_spools(self) -> None:
        for generation in range(max(0, self.version.generation - 2), self.version.generation):
            shutil.rmtree(self._spools(generation), ignore_errors=True)

    def _report_time(self) -> int:
        return self._now() if (present := self.present) == BEGINNING else present

    def _spools(self, generation: int) -> Path:
        return self._folder / (f"spool-{generation}" if generation else "spool")

    def _open(self, region: Region, version: Version) -> None:
        self.region, self.version, self.epoch = region, version, version.epochs[-1]
        self._read_built_ins = {s.name.casefold(): s for s in region.plan.sources if is_built_in(s)}
        self._adopt(region.plan, [ingress.source for ingress in region.sources.values()])
        # By channel: what the nodes further on wait for, and why the senders that have stopped have.
        self.waits: dict[str, Waiting] = {}
        self._stopped = {}
        self._frames: deque[Data] = deque()
        self._read_times = ReadTimes(region, self._now)
        self.outgoing = durable_channels(
            region, self.epoch, self._spools(version.generation), self._read_times
        )
        self._forwarding: dict[str, list[str]] = {}
        for flow in (flow for flow in region.outgoing if flow.is_marked):
            self._forwarding.setdefault(flow.query, []).append(flow.name)
        self._consumers = {flow.name: self._consumer(flow) for flow in region.consumed}
        outputs: dict[Flow, Channel] = {f: self.outgoing[f.name] for f in region.outgoing if not f.is_marked}
        outputs |= {
            flow: self._consumers[flow.name] for flow in region.consumed if flow.origin in region.here
        }
        self.units.wire(region, outputs)
        self.incoming = {flow.name: self._receiver(flow) for flow in region.incoming}

    def _reopen(self, region: Region, version: Version, state: State) -> None:
        self.close()
        earlier = self.outgoing
        self._open(region, version)
        self.restore(state)
        for name, channel in self.outgoing.items():
            channel.repeats = earlier[name].repeats

    def _consumer(self, flow: Flow) -> Consumer:
        query = self.plan.query(flow.query)
        unmarked = replace(query, marked=False, qos=replace(query.qos, shed=False))
        consumer = _Consumer(unmarked if flow.is_marked else query, partial(self._consume, flow.name))
        consumer.onward = [self.outgoing[name] for name in self._forwarding.get(flow.query, ())]
        return consumer

    def _receiver(self, flow: Flow) -> Receiver:
        if flow.receiver is not None:
            receiver = self.units.receiver(flow, self.epoch)
        else:
            # Without a consumer, the results reach the outputs by the channel to another node of this region.
            consumer = self._consumers.get(flow.name)
            receiver = Receiver(flow.name, self.epoch, consumer.send if consumer else lambda _: None)
        # A broker keeps the order, so what is missing before a frame is lost, and all will come again.
        receiver.most_early = 0
        receiver.inspect = partial(self._arrive, flow)
        return receiver

    def _parts(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("outbounds", self.outgoing), ("receivers", self.incoming), ("consumers", self._consumers)]

    def _restore_streams(self, saved: Mapping[str, Sequence[int]]) -> None:
        for name in saved.keys() & self.streams.keys():
            self.streams[name].watermark, self.streams[name].events = saved[name]

    def _enter(self, source: Source, message: Message) -> None:
        name = source.name.casefold()
        if self.pause.attempt:
            self._held.append((name, message))
            self.held_events += message.num_rows if isinstance(message, pa.RecordBatch) else 0
            return
        if isinstance(message, pa.RecordBatch | Clocks):
            self._read_times.note(name, message)
        ingress = self.region.sources[name]
        self.units.enter(
            source, ingress.renumbered(message) if isinstance(message, pa.RecordBatch) else message
        )

    def _arrive(self, flow: Flow, message: Message) -> Message:
        """A sender that has stopped sends nothing but losses, so anything else means that it goes on."""
        if isinstance(message, Loss):
            return message
        if isinstance(message, End) and message.failure is not None:
            self._stopped[flow.name] = message.failure
        elif (cause := self._stopped.pop(flow.name, None)) is not None and flow.receiver is not None:
            self.revive(cause)
        return self._read_times.note(flow.name, message)

    def _consume(self, flow: str, query: Query, batch: Batch) -> None:
        if query.name in self.region.delivered:
            now = self._now()
            self.watch.received(query, np.full(batch.num_rows, max(0, now - self._read_times.of(flow))), now)
        self._deliver(query, batch)


def _all_kept(plan: Plan) -> Changes:
    return Changes(tuple(query.name for query in plan.queries), (), (), ())


def _conformed(batch: Batch, source: Source) -> Batch:
    """Events that were read under other rules. A column that the stream has gained is NULL."""
    if batch.schema == (schema := source.input_schema):
        return batch
    known = set(batch.schema)
    columns = [batch.column(f.name) if f in known else pa.nulls(batch.num_rows, f.type) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
