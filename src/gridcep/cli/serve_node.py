"""A region of a saved placement: one node for `gridcep serve --node`, a Ray cluster's for `deploy`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gridcep.connectors.live.address import STANDARD_OUTPUT, parse_address
from gridcep.model.errors import ProgramError, missing_extra
from gridcep.model.events import is_hidden
from gridcep.model.topology import Topology
from gridcep.placement.deployment import Deployment
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.store import has_checkpoint

if TYPE_CHECKING:
    from gridcep.cli.serve_sensors import SensorFlags
    from gridcep.connectors.live.mqtt_transport import MqttTransport
    from gridcep.runtime.device.settings import RegionSettings
    from gridcep.runtime.live.supervision import Supervision


@dataclass(frozen=True)
class RegionFlags:
    nodes: Sequence[str]
    placement: Path | None
    broker: str | None
    controllers: Sequence[str]

    @property
    def given(self) -> bool:
        return bool(self.nodes or self.controllers) or self.placement is not None or self.broker is not None

    def deployment(self) -> Deployment:
        if not self.nodes or self.placement is None or self.broker is None:
            raise ProgramError("--node, --placement and --broker go together.")
        return Deployment.from_json(self.placement.read_bytes(), str(self.placement))

    def open(
        self, settings: Settings, sensors: "SensorFlags", topology: Topology | None
    ) -> tuple["RegionSettings", "MqttTransport", "Supervision | None"]:
        """Without an output, the last query that is consumed here goes to standard output."""
        from gridcep.runtime.device.settings import RegionSettings
        from gridcep.runtime.device.versions import Versions

        nodes, deployment, supervision = sorted(set(self.nodes)), self.deployment(), None
        if sensors.given != bool(set(nodes) & set(self.controllers)):
            raise ProgramError(
                "Give every node the same --controller NODE, and only that node --sensors and --commands."
            )
        transport, plan = self._transport(nodes), settings.rules.compile()
        if all(is_hidden(route.stream) for route in settings.outputs):
            consumed = {end.query for end in deployment.consumers if end.node in nodes}
            last = [Route(query.name, STANDARD_OUTPUT) for query in plan.queries if query.name in consumed][
                -1:
            ]
            settings = replace(settings, outputs=[*settings.outputs, *last])
        if sensors.given:
            settings, supervision = sensors.supervised(settings, topology)
        assert self.placement is not None
        controllers = sorted(set(self.controllers))
        own = RegionSettings(**vars(settings), placement=self.placement, nodes=nodes, controllers=controllers)
        if not has_checkpoint(own.state):
            # A mistake should neither leave a state folder behind, nor have to wait for a cluster.
            rules = own.first_rules
            plan = rules.compile() if rules.pinned else plan
            own.check_routes(plan, rules)
            own.check_region(Versions(own).first(plan, rules)[1])
        return own, transport, supervision

    def _transport(self, nodes: Sequence[str]) -> "MqttTransport":
        address = parse_address(self.broker or "")
        if address.scheme not in ("mqtt", "mqtts"):
            raise ProgramError(
                "--broker takes mqtt://HOST:PORT or mqtts://HOST:PORT, with an optional /PREFIX."
            )
        try:
            from gridcep.connectors.live.mqtt_transport import MqttTransport
        except ModuleNotFoundError:
            raise missing_extra("mqtt", "--broker") from None
        return MqttTransport(address, nodes)
