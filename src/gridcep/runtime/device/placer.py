"""A saved placement on Ray. Units stay on their nodes, and another worker stands in for a lost node."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gridcep.placement.deployment import Deployment, Routing
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.layout import Layout, lasting_name
from gridcep.runtime.cluster.placers import Placer, Workers, owners_of
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.device.region import nodes_of, producers
from gridcep.runtime.wiring import homes_of


class SavedPlacer(Placer):
    def __init__(self, deployment: Deployment, nodes: Sequence[str]) -> None:
        self.nodes, self._whole = nodes, deployment
        routings = (_narrowed(routing, deployment, nodes) for routing in deployment.routings)
        self._deployment = replace(deployment, routings=tuple(r for r in routings if r.units), manifest=None)
        self._homes = {
            lasting_name(deployment.by_name[name]): own for name, own in homes_of(deployment).items()
        }

    def origins(self, stream: str) -> list[str]:
        """Those on Ray among the nodes that read a stream or table."""
        return [node for node in producers(self._whole, stream) if node in self.nodes]

    def entry(self, stream: str, workers: Workers) -> str:
        return self._owners(workers)[self.origins(stream)[0]]

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        owners = dict.fromkeys(nodes_of(self._whole), DRIVER) | self._owners(workers)
        return Layout(self._deployment, owners, homes=self._homes)

    def _owners(self, workers: Workers) -> dict[str, str]:
        """A lost node goes to the worker whose units are expected to hold the least."""
        owners = owners_of(workers)
        held = {node: sum(unit.memory for unit in self._deployment.units_on(node)) for node in self.nodes}
        burden = Counter({worker: sum(held[node] for node in nodes) for worker, nodes in workers.items()})
        for node in self.nodes:
            if node not in owners:
                owners[node] = min(sorted(workers), key=burden.__getitem__)
                burden[owners[node]] += held[node]
        return owners


def _narrowed(routing: Routing, deployment: Deployment, nodes: Sequence[str]) -> Routing:
    """Events that enter on Ray are divided among the producers on Ray."""
    pairs = zip(routing.producers, routing.units, strict=True)
    units = {producer: unit for producer, unit in pairs if deployment.by_name[unit].node in nodes}
    assign = {key: producer for key, producer in routing.assign.items() if producer in units}
    return replace(routing, producers=tuple(units), units=tuple(units.values()), assign=assign)
