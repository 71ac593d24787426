"""`gridcep deploy` over live streams."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gridcep.cli.deploy_options import Cluster
from gridcep.cli.serve_sensors import SensorFlags
from gridcep.cli.serving import Api, serve
from gridcep.connectors.files.options import ReadOptions
from gridcep.connectors.live.address import Address, parse_address
from gridcep.connectors.live.contract import LiveSource
from gridcep.connectors.live.schemes import open_source
from gridcep.model.errors import DataError
from gridcep.model.events import is_hidden
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.control import is_running
from gridcep.runtime.cluster.opening import LOCAL, Site, open_site
from gridcep.runtime.cluster.server import EngineMaker
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.store import has_checkpoint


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
    fresh = not has_checkpoint(settings.state)
    if fresh:
        # A mistake in the program or in a flag should not have to wait for a cluster.
        settings.check_routes(settings.first_rules.compile(), settings.first_rules)
    with open_site(cluster.address, topology, cluster.workers, whole=fresh) as site:
        if topology is not None and cluster.address != LOCAL:
            settings = replace(settings, opener=_Subscriber(site))
        maker = EngineMaker(site.fleet, site.placer)
        server = orders.sensors.server(settings, topology, maker, maker.server)
        serve(server, orders.api, orders.read_rules, topology, maker.deployment)


@dataclass(frozen=True)
class _Subscriber:
    """Opens each source on the node of its stream's first producer."""

    site: Site

    def __call__(self, address: Address, source: Source, spelling: ReadOptions, client_id: str) -> LiveSource:
        from gridcep.runtime.cluster.taps import RemoteSource, Subscription

        if address.scheme == "python" or is_hidden(source.name):
            return open_source(address, source, spelling, client_id)
        fleet, placer = self.site.fleet, self.site.placer
        return RemoteSource(
            Subscription(address, source, spelling, client_id),
            lambda: fleet.ray_node(placer.entry(source.name, fleet.workers)),
        )
