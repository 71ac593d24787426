"""A share of a saved placement: one node's for `gridcep serve --node`, a Ray cluster's for `deploy`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gridcep.connectors.live.address import STANDARD_OUTPUT, parse_address
from gridcep.model.errors import ProgramError, missing_extra
from gridcep.model.events import is_hidden
from gridcep.placement.deployment import Deployment
from gridcep.runtime.device.server import DeviceServer
from gridcep.runtime.device.settings import ShareSettings
from gridcep.runtime.device.share import Share
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings

if TYPE_CHECKING:
    from gridcep.connectors.live.mqtt_transport import MqttTransport


def node_server(
    settings: Settings, node: str | None, placement: Path | None, broker: str | None
) -> DeviceServer:
    share, transport = open_share(settings.rules, [] if node is None else [node], placement, broker)
    return DeviceServer(share_settings(settings, share), transport)


def open_share(
    rules: Rules, nodes: Sequence[str], placement: Path | None, broker: str | None
) -> tuple[Share, "MqttTransport"]:
    if not nodes or placement is None or broker is None:
        raise ProgramError("--node, --placement and --broker go together.")
    if rules.evidence:
        raise ProgramError("--evidence does not go with --node: a placement is made without evidence.")
    if rules.supervised:
        raise ProgramError("--sensors and --commands do not go with --node.")
    address = parse_address(broker)
    if address.scheme not in ("mqtt", "mqtts"):
        raise ProgramError("--broker takes mqtt://HOST:PORT or mqtts://HOST:PORT, with an optional /PREFIX.")
    try:
        from gridcep.connectors.live.mqtt_transport import MqttTransport
    except ModuleNotFoundError:
        raise missing_extra("mqtt", "--broker") from None
    plan = replace(rules, evidence=False).compile()
    share = Share(plan, Deployment.from_json(placement.read_bytes(), str(placement)), *nodes)
    return share, MqttTransport(address, share.here)


def share_settings(settings: Settings, share: Share) -> ShareSettings:
    """Without an output among the settings, the last query that is consumed here goes to standard output."""
    rules, outputs = replace(settings.rules, evidence=False), list(settings.outputs)
    if all(is_hidden(route.stream) for route in outputs):
        consumed = {end.query for end in share.deployment.consumers if end.node in share.here}
        names = [query.name for query in share.plan.queries if query.name in consumed]
        outputs += [Route(name, STANDARD_OUTPUT) for name in names[-1:]]
    own = ShareSettings(**vars(replace(settings, rules=rules, outputs=outputs)), share=share)
    own.check_routes(share.plan, rules)
    return own
