"""`gridcep deploy` over live streams."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gridcep.cli.deploy_options import Cluster
from gridcep.cli.serve_node import RegionFlags
from gridcep.cli.serve_sensors import SensorFlags
from gridcep.cli.serving import Api, serve
from gridcep.connectors.live.address import Address, parse_address
from gridcep.model.errors import DataError, ProgramError
from gridcep.runtime.cluster.control import is_running
from gridcep.runtime.cluster.live.subscriptions import Subscriber, Wish, gather_wishes
from gridcep.runtime.cluster.opening import LOCAL, Site, open_labelled, open_site
from gridcep.runtime.cluster.origins import Origins, origins_in
from gridcep.runtime.cluster.readers.server import ReadersMaker
from gridcep.runtime.device.placer import SavedPlacer
from gridcep.runtime.device.ray import RayRegionServer
from gridcep.runtime.device.region import producers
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
    topology = cluster.topology
    origins = None if topology is None else partial(origins_in, topology)
    settings, wishes = _gathered(orders.settings, origins)
    if fresh := _is_fresh(settings.state):
        # A mistake in the program or in a flag should not have to wait for a cluster.
        settings.check_routes(settings.first_rules.compile(), settings.first_rules)
    with open_site(cluster.address, topology, cluster.workers, whole=fresh) as site:
        from gridcep.runtime.cluster.live.remote_source import RayReach

        if origins is not None and cluster.address != LOCAL:
            settings = replace(settings, opener=_subscriber(site, origins, wishes))
        maker = ReadersMaker(site.pool, site.placer, RayReach(site.pool, site.placer))
        server = orders.sensors.server(settings, topology, maker, maker.server)
        serve(server, orders.api, orders.read_rules, topology, maker.deployment)


def deploy_with_devices(cluster: Cluster, orders: LiveOrders, saved: RegionFlags) -> None:
    """Runs some nodes of a saved placement on Ray, and speaks for them on the devices' broker."""
    if cluster.workers is not None:
        raise ProgramError("With --placement there is one worker for each --node. Leave out --workers.")
    deployment, nodes = saved.deployment(), sorted(set(saved.nodes))
    placer = SavedPlacer(deployment, nodes)
    settings, wishes = _gathered(orders.settings, partial(producers, deployment))
    for wish in wishes:
        if devices := [node for node in wish.nodes if node is not None and node not in nodes]:
            raise ProgramError(f"{devices[0]} is no --node here, so it reads {wish.route.stream} itself.")
    own, transport, supervision = saved.open(settings, orders.sensors, cluster.topology)
    with open_labelled(cluster.address, nodes, nodes if _is_fresh(settings.state) else ()) as pool:
        if cluster.address != LOCAL:
            own = replace(own, opener=_subscriber(Site(pool, placer), placer.origins, wishes))
        server = RayRegionServer(own, transport, pool, supervision)
        serve(server, orders.api, orders.read_rules, cluster.topology, lambda: server.region.deployment)


def _is_fresh(state: Path) -> bool:
    if is_running(state):
        raise DataError(f"The state folder {state} is in use: another server holds its lock.")
    return not has_checkpoint(state)


def _gathered(settings: Settings, origins: Origins | None) -> tuple[Settings, list[Wish]]:
    """With plain names for the inputs that name a node."""
    streams = [need.name for need in parse(settings.rules.text, settings.rules.file).inputs()]
    wishes = gather_wishes(settings.inputs, streams, origins)
    return replace(settings, inputs=[wish.route for wish in wishes]), wishes


def _subscriber(site: Site, origins: Origins, wishes: Sequence[Wish]) -> Subscriber:
    from gridcep.runtime.cluster.live.remote_source import RayReach, RemoteSource

    return Subscriber(RayReach(site.pool, site.placer), RemoteSource, origins, wishes)
