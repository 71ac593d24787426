"""The ends of the channels to the devices, joined to units that run on workers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Channel, End, Message
from gridcep.node.unit import Unit
from gridcep.plan.graph import upstream
from gridcep.runtime.channels import Receipt, Receiver
from gridcep.runtime.cluster.layout import lasting_name
from gridcep.runtime.cluster.live.relay import Exit, RelayEngine
from gridcep.runtime.cluster.names import result_channel
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.device.ends import SIGN_OF_LIFE, Ends
from gridcep.runtime.device.share import Flow, Share
from gridcep.runtime.embedded import Changes
from gridcep.runtime.gateway.placer import SavedPlacer
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.reach import stages_on_tables

# The events that may wait in front of a full unit: for each channel, and within those limits for all.
_LARGEST_WINDOW, _SMALLEST_WINDOW = 8_192, 256
_ALL_WINDOWS = 131_072


class _Gate(Receiver):
    """Its unit is too far away to lend room, so it lends that of the queue before the unit."""

    def __init__(
        self, name: str, epoch: int, hand_on: Callable[[Message], None], room: Callable[[], int]
    ) -> None:
        super().__init__(name, epoch, hand_on)
        self._room = room
        self._told = 0

    def receipt(self, every: int = 1) -> Receipt | None:
        room = self._room()
        is_running_out = 2 * max(0, self._told - self.events) < room
        if (receipt := super().receipt(0 if is_running_out else every)) is None:
            return None
        self._told = max(self._told, self.events + room)
        return msgspec.structs.replace(receipt, credit=self._told)


class GatewayEngine(Ends):
    def __init__(
        self, share: Share, folder: Path, deliver: Deliver, pool: WorkerPool, clock: Callable[[], int]
    ) -> None:
        super().__init__(share, folder, deliver, clock)
        # The workers never wait for a device, so it is their input that stops when the spools are full.
        self.gives_credit = True
        self._names = {unit.name: lasting_name(unit) for unit in share.deployment.units}
        to_units = sum(flow.receiver is not None for flow in share.incoming)
        window = max(_SMALLEST_WINDOW, min(_LARGEST_WINDOW, _ALL_WINDOWS // max(1, to_units)))
        self.cluster = RelayEngine(share.plan, pool, SavedPlacer(share), self._exits(), window)
        self.watch = self.cluster.watch
        for flow in share.incoming:
            self._connect(flow, self._receiver(flow))
        # By way out, the ids of the stages that lead to it.
        self._before = {
            flow.name: {stage.id for stage in upstream([flow.stage])}
            for flow in (*share.outgoing, *share.consumed)
        }

    @property
    def backlog(self) -> int:
        return self.cluster.backlog

    def waiting(self, source: str) -> int:
        return self.cluster.waiting(source)

    def push(self, source: str, batch: Batch) -> None:
        self._read_times.note(source.casefold(), batch)
        self.cluster.push(source, self.share.entrances[source.casefold()].renumbered(batch))

    def advance(self, source: str, watermark: int) -> None:
        self.cluster.advance(source, watermark)

    def tell(self, source: str, clocks: Clocks) -> None:
        self._read_times.note(source.casefold(), clocks)
        self.cluster.tell(source, self.share.entrances[source.casefold()].own_clocks(clocks))

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if stream.casefold() in self.share.entrances:
            self.cluster.report(stream, rows)

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.cluster.guard(before_step)

    def run(self) -> None:
        self._take_frames()
        self.cluster.run()
        self._read_times.rest(self._is_busy)

    def run_for(self, micros: int) -> bool:
        self._take_frames()
        working = self.cluster.run_for(micros)
        self._read_times.rest(self._is_busy)
        return working

    def time_on(self, flow: Flow) -> int:
        return self.cluster.time_on(self._channel(flow))

    def snapshot(self) -> State:
        return {**self._snapshot_parts(), "workers": self.cluster.snapshot()}

    def restore(self, state: State) -> Changes:
        self._restore_parts(state)
        return self.cluster.restore(state["workers"])

    def status(self) -> dict[str, Any]:
        status, read_here = self.cluster.status(), self.share.entrances
        sources = {name: counts for name, counts in status["sources"].items() if name.casefold() in read_here}
        return {**status, "sources": sources, **self._result_status()}

    def _take_frames(self) -> None:
        self.cluster.lead = max((waiting.lead for waiting in self.waits.values()), default=BEGINNING)
        super()._take_frames()

    def _own_waiting(self) -> dict[str, Waiting]:
        reports = self.cluster.coordinator.reports.values()
        known = {name: Waiting.of(*clock) for report in reports for name, clock in report.clocks.items()}
        return {unit.name: known.get(self._names[unit.name], Waiting()) for unit in self.share.units}

    def _own_incidents(self) -> Incidents:
        return self.cluster.incidents()

    def _revive(self, cause: str | None) -> None:
        """A device sends a table's rows only once, so a unit that has lost them stays stopped."""
        share, on_tables = self.share, stages_on_tables(self.share.plan)
        sent = on_tables.intersection(flow.stage.id for flow in share.incoming)
        lasting = {
            stage.id
            for stage in share.plan.stages
            if any(each.id in sent for each in upstream(s for s in stage.inputs if s.id in on_tables))
        }
        failures = self.cluster.revive_where(
            lambda stage, failure: stage not in lasting and cause in (None, failure), keys=cause is None
        )
        for flow in share.outgoing:
            if flow.stage.id in failures:
                self.outbounds[flow.name].send(SIGN_OF_LIFE)
                if left := self._before[flow.name] & lasting & self.cluster.failures.keys():
                    self.outbounds[flow.name].send(End(self.cluster.failures[min(left)]))

    def _hand_on(self, flow: Flow, message: Message) -> None:
        self.cluster.relay(self._channel(flow), message)

    def _is_busy(self, flow: Flow) -> bool:
        return self.cluster.coordinator.waiting(self._before.get(flow.name, ())) > 0

    def _channel(self, flow: Flow) -> str:
        """As the workers call it."""
        if flow.receiver is None:
            return result_channel(flow.query, self._names[flow.sender])
        return f"{self._names[flow.receiver]}/{flow.lane}"

    def _receiver(self, flow: Flow) -> Receiver:
        if flow.receiver is None:
            # Its results reach the outputs by the channel to another consumer of the query.
            consumer = self._consumers.get(flow.name)
            return Receiver(flow.name, self.share.epoch, consumer.send if consumer else lambda _: None)
        channel = self._channel(flow)
        relay, room = partial(self.cluster.relay, channel), partial(self._room, channel)
        return _Gate(flow.name, self.share.epoch, relay, room)

    def _room(self, channel: str) -> int:
        return self.cluster.room(channel) if self.gives_credit else 0

    def _exits(self) -> dict[str, Exit]:
        """A unit sends a query's results once, however many consumers there are."""
        share = self.share
        onward: dict[str, list[Channel]] = defaultdict(list)
        exits = {}
        for flow in (*share.outgoing, *(flow for flow in share.consumed if flow.origin in share.here)):
            channel = self._channel(flow)
            onward[channel].append(self.outbounds.get(flow.name) or self._consumers[flow.name])
            exits[channel] = Exit(flow.stage, partial(_send_to_all, onward[channel]))
        return exits


def _send_to_all(channels: list[Channel], message: Message) -> None:
    for channel in channels:
        channel.send(message)
