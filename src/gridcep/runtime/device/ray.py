"""The nodes of a placement that run on Ray. The driver speaks for them, and relays their channels."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import Clocks
from gridcep.node.incidents import Incidents
from gridcep.node.messages import Channel, End, Message, Watermark
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import stages_on_tables, upstream
from gridcep.runtime.channels import Receipt, Receiver
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.layout import lasting_name
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.relay import Exit, RelayEngine
from gridcep.runtime.cluster.live.server import ClusterServer
from gridcep.runtime.cluster.names import result_channel
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.device.engine import SIGN_OF_LIFE
from gridcep.runtime.device.placer import SavedPlacer
from gridcep.runtime.device.region import Flow, Region
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.device.settings import RegionSettings
from gridcep.runtime.live.reader import Waiting
from gridcep.runtime.live.server import Server
from gridcep.runtime.mishaps import listed
from gridcep.state.manifest import Manifest

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport
    from gridcep.runtime.live.supervision import Supervision

# The events that may wait in front of a full unit: for each channel, and within those limits for all.
_LARGEST_WINDOW, _SMALLEST_WINDOW = 8_192, 256
_ALL_WINDOWS = 131_072


class RayRegionServer(ClusterServer, RegionServer):
    largest_journal = Server.largest_journal

    def __init__(
        self,
        settings: RegionSettings,
        transport: "MqttTransport",
        pool: WorkerPool,
        supervision: "Supervision | None" = None,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        super().__init__(settings, transport, supervision, clock)
        self._on_ray = RayUnits(pool)

    def _units(self) -> "RayUnits":
        return self._on_ray

    def _identity(self) -> dict[str, Any]:
        return {"ray_nodes": sorted(set(self.settings.nodes))}

    def _cluster_engine(self) -> ClusterEngine:
        return self._on_ray.cluster

    def _greeting(self) -> str:
        region, elsewhere = self.region, self.coverage()["elsewhere"]
        devices = f" On the broker, as devices: {listed(elsewhere)}." if elsewhere else ""
        return f"Units: {len(region.units)}, for {listed(region.here)}.{devices}"

    def _summary(self) -> dict[str, Any]:
        return super()._summary() | self.coverage()


class RayUnits:
    def __init__(self, pool: WorkerPool) -> None:
        # The workers never wait for a device, so it is their input that stops when the spools are full.
        self.gives_credit = True
        self._pool = pool
        self._is_wired = False

    @property
    def backlog(self) -> int:
        return self.cluster.backlog

    @property
    def is_idle(self) -> bool:
        return self.cluster.is_idle

    def wire(self, region: Region, outputs: Mapping[Flow, Channel]) -> None:
        self._region, self._outputs = region, outputs
        self._names = {unit.name: lasting_name(unit) for unit in region.deployment.units}
        # By way out, the ids of the stages that lead to it.
        self._before = {flow: {stage.id for stage in upstream([flow.stage])} for flow in outputs}
        to_units = sum(flow.receiver is not None for flow in region.incoming)
        window = max(_SMALLEST_WINDOW, min(_LARGEST_WINDOW, _ALL_WINDOWS // max(1, to_units)))
        # Results are marked in the driver, so the workers need not finish them within each step.
        plan = replace(
            region.plan, queries=tuple(replace(query, marked=False) for query in region.plan.queries)
        )
        parts = SavedPlacer(region.deployment, region.here), self._exits(), window
        if self._is_wired:
            self.cluster.rewire(plan, *parts)
        else:
            self.cluster: RelayEngine = RelayEngine(plan, self._pool, *parts)
            self._is_wired = True

    def receiver(self, flow: Flow, epoch: int) -> Receiver:
        channel = self._channel(flow)
        return _RelayReceiver(
            flow.name, epoch, partial(self.cluster.relay, channel), partial(self._room, channel)
        )

    def enter(self, source: Source, message: Message) -> None:
        if isinstance(message, pa.RecordBatch):
            self.cluster.push(source.name, message)
        elif isinstance(message, Clocks):
            self.cluster.tell(source.name, self._region.sources[source.name.casefold()].own_clocks(message))
        elif isinstance(message, Watermark):
            self.cluster.advance(source.name, message.time)

    def hand_on(self, flow: Flow, message: Message) -> None:
        self.cluster.relay(self._channel(flow), message)

    def run(self, micros: int | None) -> bool:
        if micros is not None:
            return self.cluster.run_for(micros)
        self.cluster.run()
        return False

    def settle(self) -> None:
        self.cluster.settle()

    def is_busy(self, flow: Flow) -> bool:
        return self.cluster.coordinator.waiting(self._before.get(flow, ())) > 0

    def waiting(self, source: str) -> int:
        return self.cluster.waiting(source)

    def time_on(self, flow: Flow) -> int:
        return self.cluster.time_on(self._channel(flow))

    def waits(self) -> dict[str, Waiting]:
        reports = self.cluster.coordinator.reports.values()
        known = {name: Waiting.of(*clock) for report in reports for name, clock in report.clocks.items()}
        return {unit.name: known.get(self._names[unit.name], Waiting()) for unit in self._region.units}

    def incidents(self) -> Incidents:
        return self.cluster.incidents()

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.cluster.guard(before_step)

    def revive(self, cause: str | None) -> None:
        """A device sends a table's rows only once, so a unit that has lost them stays stopped."""
        region, on_tables = self._region, stages_on_tables(self._region.plan)
        sent = on_tables.intersection(flow.stage.id for flow in region.incoming)
        lasting = {
            stage.id
            for stage in region.plan.stages
            if any(each.id in sent for each in upstream(s for s in stage.inputs if s.id in on_tables))
        }
        failures = self.cluster.revive_where(
            lambda stage, failure: stage not in lasting and cause in (None, failure), keys=cause is None
        )
        for flow, channel in self._outputs.items():
            if flow.stage.id in failures and flow.destination not in region.here:
                channel.send(SIGN_OF_LIFE)
                if left := self._before[flow] & lasting & self.cluster.failures.keys():
                    channel.send(End(self.cluster.failures[min(left)]))

    def snapshot(self) -> State:
        return {"workers": self.cluster.snapshot()}

    def restore(self, state: State) -> None:
        self.cluster.restore(state["workers"])

    def inherit(self, state: State, old: Region, manifest: Manifest) -> None:
        # The new channels have yet to learn the time.
        exits = {
            name: own | {"promised": BEGINNING, "ready": []}
            for name, own in state["workers"]["exits"].items()
        }
        self.cluster.restore(
            state["workers"] | {"manifest": manifest.to_state(), "exits": exits, "marks": {}}
        )

    def status(self) -> dict[str, Any]:
        return self.cluster.status()

    def _channel(self, flow: Flow) -> str:
        """As the workers call it."""
        if flow.receiver is None:
            return result_channel(flow.query, self._names[flow.sender])
        return f"{self._names[flow.receiver]}/{flow.in_channel}"

    def _room(self, channel: str) -> int:
        return self.cluster.room(channel) if self.gives_credit else 0

    def _exits(self) -> dict[str, Exit]:
        """A unit sends a query's results once, however many consumers there are."""
        onward: dict[str, list[Channel]] = defaultdict(list)
        exits = {}
        for flow, output in self._outputs.items():
            onward[channel := self._channel(flow)].append(output)
            exits[channel] = Exit(flow.stage, partial(_send_to_all, onward[channel]))
        return exits


class _RelayReceiver(Receiver):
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


def _send_to_all(channels: list[Channel], message: Message) -> None:
    for channel in channels:
        channel.send(message)
