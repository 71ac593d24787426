"""A saved placement on Ray. Units stay on their nodes, and another worker stands in for a lost node."""

from collections import Counter
from dataclasses import replace

from gridcep.placement.deployment import Routing
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.layout import Layout, lasting_name
from gridcep.runtime.cluster.placers import Placer, Workers, owners_of
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.device.entrance import Entrance
from gridcep.runtime.device.share import Share
from gridcep.runtime.wiring import homes_of


class SavedPlacer(Placer):
    def __init__(self, share: Share) -> None:
        self.nodes = share.here
        self._share = share
        routings = tuple(map(_narrowed, share.entrances.values()))
        self._deployment = replace(share.deployment, routings=routings, manifest=None)
        placed = share.deployment.by_name
        self._homes = {lasting_name(placed[name]): own for name, own in homes_of(share.deployment).items()}

    def origins(self, stream: str) -> list[str]:
        """Those on Ray among the nodes that read a stream or table."""
        return [node for node in self._share.producers(stream) if node in self.nodes]

    def entry(self, stream: str, workers: Workers) -> str:
        return self._owners(workers)[self.origins(stream)[0]]

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        owners = self._owners(workers) | dict.fromkeys(self._share.elsewhere, DRIVER)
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


def _narrowed(entrance: Entrance) -> Routing:
    """Events that enter on Ray are divided among the producers on Ray."""
    routing = entrance.routing
    producers = tuple(routing.producers[number] for number in entrance.here)
    assign = {key: producer for key, producer in routing.assign.items() if producer in producers}
    return replace(routing, producers=producers, units=tuple(entrance.units), assign=assign)
