"""The network as a tree to draw, with the operators that are on it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

from gridcep.console.readings import Json, stream_by_stage
from gridcep.model.errors import Error
from gridcep.model.topology import Topology
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.placement.network import Network
from gridcep.placement.picture import channels_by_link
from gridcep.plan.graph import Plan

_PLACING_SECONDS = 3.0


@dataclass(frozen=True)
class Site:
    topology: Topology
    # Where the operators are now. Without it they all run in this process, and the picture is a plan.
    deployment: Callable[[], Deployment | None] | None = None


class NetworkMap:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._lock = Lock()
        self._planned: tuple[Plan, Deployment | None, str | None] | None = None

    def describe(self, plan: Plan) -> Json:
        """May take seconds, once for each plan."""
        with self._lock:
            actual = self._site.deployment
            deployment, fault = self._place(plan) if actual is None else (actual(), None)
            nodes, links = _nodes(self._network, plan, deployment), _links(self._network, deployment)
        return {"planned": actual is None, "fault": fault, "nodes": nodes, "links": links}

    @cached_property
    def _network(self) -> Network:
        return Network(self._site.topology)

    def _place(self, plan: Plan) -> tuple[Deployment | None, str | None]:
        if self._planned is None or self._planned[0] is not plan:
            try:
                placed = place_application(plan, self._site.topology, time_limit=_PLACING_SECONDS)
                self._planned = plan, placed, None
            except Error as error:
                self._planned = plan, None, error.message
        return self._planned[1:]


def _nodes(network: Network, plan: Plan, deployment: Deployment | None) -> list[Json]:
    """The tree's root is the first consumer."""
    stages = {stage.id: stage for stage in plan.stages}
    owners = stream_by_stage(plan)
    units: dict[str, list[Json]] = defaultdict(list)
    consumers: dict[str, list[Json]] = defaultdict(list)
    for unit in deployment.units if deployment else ():
        stage = stages.get(unit.stage)
        units[unit.node].append(
            {
                "name": unit.name,
                "stream": owners.get(unit.stage),
                "description": stage and stage.describe(),
                "produces": not unit.inputs,
                "producers": unit.producers,
                "memory": unit.memory,
            }
        )
    for end in deployment.consumers if deployment else ():
        consumers[end.node].append({"query": end.query, "latency_ms": end.latency_ms})
    _, parents = network.spanning_tree(network.index[next(iter(consumers), network.names[0])])
    return [
        {
            "name": node.name,
            "role": node.role or node.profile,
            "memory": node.memory,
            "cpu": node.cpu,
            "parent": parents.get(index),
            "units": units[node.name],
            "consumers": consumers[node.name],
        }
        for index, node in enumerate(network.nodes)
    ]


def _links(network: Network, deployment: Deployment | None) -> list[Json]:
    channels = Counter[int]() if deployment is None else channels_by_link(network, deployment)
    return [
        {
            "a": a,
            "b": b,
            "latency_ms": link.latency_ms,
            "bps": link.bandwidth_bps,
            "channels": channels[index],
        }
        for index, (link, (a, b)) in enumerate(zip(network.links, network.ends.tolist(), strict=True))
    ]
