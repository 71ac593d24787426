"""Joins a Ray cluster, or starts a private one, and puts a worker on each of its nodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from gridcep.model.errors import ProgramError
from gridcep.model.topology import Topology
from gridcep.runtime.cluster.local import LocalCluster, connection
from gridcep.runtime.cluster.placers import Placer, StrataPlacer, TopologyPlacer
from gridcep.runtime.cluster.slots import (
    RayNode,
    check_labels,
    labelled_slots,
    labels_for,
    spread_slots,
)

if TYPE_CHECKING:
    from gridcep.runtime.cluster.ray_pool import RayPool

LOCAL = "local"
# Each takes seconds to start and 400 MB, so in a trial several nodes of the topology share one.
_LOCAL_RAY_NODES = 3
_USUAL_MOST_WORKERS = 16


@dataclass(frozen=True)
class Site:
    pool: "RayPool"
    placer: Placer


@contextmanager
def open_site(address: str, topology: Topology | None, workers: int | None, *, whole: bool) -> Iterator[Site]:
    """If `whole`, every node that the topology pins something to must be there. Otherwise any may be lost."""
    if topology is not None and workers is not None:
        raise ProgramError("With --topology there is one worker for each node. Leave out --workers.")
    if topology is not None:
        names = [node.name for node in topology.nodes]
        with open_labelled(address, names, _pinned(topology) if whole else ()) as pool:
            yield Site(pool, TopologyPlacer(topology))
        return
    with _joined(address, ()):
        from gridcep.runtime.cluster.ray_pool import RayPool, alive_nodes

        names = [f"worker-{number + 1}" for number in range(workers or _usual_workers(alive_nodes()))]
        with closing(RayPool(partial(spread_slots, names))) as pool:
            yield Site(pool, StrataPlacer(names))


@contextmanager
def open_labelled(address: str, names: Sequence[str], needed: Collection[str]) -> Iterator["RayPool"]:
    """A worker on each Ray node whose label is among the `names`."""
    with _joined(address, names):
        from gridcep.runtime.cluster.ray_pool import RayPool, alive_nodes

        check_labels(names, needed, alive_nodes())
        with closing(RayPool(partial(labelled_slots, names))) as pool:
            yield pool


@contextmanager
def _joined(address: str, names: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        if address == LOCAL:
            groups = [names[start::_LOCAL_RAY_NODES] for start in range(_LOCAL_RAY_NODES)]
            labels = [labels_for(group) for group in groups if group] or [{}]
            address = stack.enter_context(LocalCluster(labels)).address
        stack.enter_context(connection(address))
        yield


def _usual_workers(nodes: Sequence[RayNode]) -> int:
    """One for each processor, and one that takes the input."""
    return min(_USUAL_MOST_WORKERS, 1 + max(1, int(sum(node.cpus for node in nodes))))


def _pinned(topology: Topology) -> Collection[str]:
    producing = {node for producers in topology.producers for node in producers.nodes}
    return producing | {node for pin in (*topology.tables, *topology.consumers) for node in pin.nodes}
