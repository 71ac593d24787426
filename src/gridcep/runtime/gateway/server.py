"""The driver as a gateway: to the devices it is each of the nodes that run on Ray."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gridcep.node.ends import Deliver
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.server import ClusterServer
from gridcep.runtime.cluster.worker import WorkerPool
from gridcep.runtime.device.server import ShareServer
from gridcep.runtime.device.settings import ShareSettings
from gridcep.runtime.device.share import listed
from gridcep.runtime.gateway.engine import GatewayEngine

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport


class GatewayServer(ClusterServer, ShareServer):
    def __init__(
        self,
        settings: ShareSettings,
        transport: "MqttTransport",
        pool: WorkerPool,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        super().__init__(settings, transport, clock)
        self._pool = pool

    def step(self) -> bool:
        self._gateway.gives_credit = not self.exchange.full
        return super().step()

    def _new_engine(self, spools: Path, deliver: Deliver) -> GatewayEngine:
        self._gateway = GatewayEngine(self.share, spools, deliver, self._pool, self._clock)
        return self._gateway

    def _identity(self) -> dict[str, Any]:
        return {"ray_nodes": self.share.here}

    def _cluster_engine(self) -> ClusterEngine:
        return self._gateway.cluster

    def _greeting(self) -> str:
        share = self.share
        devices = f" On the broker, as devices: {listed(share.elsewhere)}." if share.elsewhere else ""
        return f"Units: {len(share.units)}, for {listed(share.here)}.{devices}"

    def _summary(self) -> dict[str, Any]:
        return super()._summary() | self._coverage()
