"""`gridcep deploy` over live streams."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gridcep.cli.deploy_options import Cluster
from gridcep.cli.serve_sensors import SensorFlags
from gridcep.cli.serving import Api, serve
from gridcep.connectors.live.address import Address, parse_address
from gridcep.model.errors import DataError
from gridcep.runtime.cluster.control import is_running
from gridcep.runtime.cluster.opening import LOCAL, open_site
from gridcep.runtime.cluster.origins import origins_in
from gridcep.runtime.cluster.server import EngineMaker
from gridcep.runtime.cluster.subscriptions import Subscriber, gather_wishes
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.store import has_checkpoint
from gridcep.sql.compile import parse


@dataclass(frozen=True)
class LiveOrders:
    settings: Settings
    sensors: SensorFlags
    api: Api | None
    read_rules: Callable[[], Rules]


def is_live(inputs: Sequence[str] | None) -> bool:
    """A plain path is read to its end; "file:PATH" is followed as it grows."""
    values = [value.partition("=")[2] or value for value in inputs or ()]
    return any(parse_address(value) != Address("file", value) for value in values)


def deploy_live(cluster: Cluster, orders: LiveOrders) -> None:
    settings, topology = orders.settings, cluster.topology
    if is_running(settings.state):
        raise DataError(f"The state folder {settings.state} is in use: another server holds its lock.")
    origins = None if topology is None else partial(origins_in, topology)
    streams = [need.name for need in parse(settings.rules.text, settings.rules.file).inputs()]
    wishes = gather_wishes(settings.inputs, streams, origins)
    settings = replace(settings, inputs=[wish.route for wish in wishes])
    fresh = not has_checkpoint(settings.state)
    if fresh:
        # A mistake in the program or in a flag should not have to wait for a cluster.
        settings.check_routes(settings.first_rules.compile(), settings.first_rules)
    with open_site(cluster.address, topology, cluster.workers, whole=fresh) as site:
        if origins is not None and cluster.address != LOCAL:
            from gridcep.runtime.cluster.taps import RayReach

            settings = replace(
                settings, opener=Subscriber(RayReach(site.fleet, site.placer), origins, wishes)
            )
        maker = EngineMaker(site.fleet, site.placer)
        server = orders.sensors.server(settings, topology, maker, maker.server)
        serve(server, orders.api, orders.read_rules, topology, maker.deployment)
