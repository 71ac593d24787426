"""A topology as arrays, with the route of least latency between every two nodes."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gridcep.model.errors import ProgramError, RequirementError, suggestion
from gridcep.model.topology import Topology

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

_SHORTER = 1 - 1e-12


class Network:
    """Nodes and links are numbered as the topology lists them."""

    def __init__(self, topology: Topology) -> None:
        self.nodes, self.links = topology.nodes, topology.links
        self.names = [node.name for node in self.nodes]
        self.index = {name: i for i, name in enumerate(self.names)}
        self.cpu = np.array([node.cpu for node in self.nodes], dtype=float)
        self.memory = np.array([np.inf if n.memory is None else n.memory for n in self.nodes], dtype=float)
        self.ends = np.array([(self.index[x.a], self.index[x.b]) for x in self.links], np.int64).reshape(
            -1, 2
        )
        self.latency = np.array([link.latency_ms for link in self.links], dtype=float)
        self.bandwidth = np.array([link.bandwidth_bps or np.inf for link in self.links], dtype=float)
        # For each node, its neighbours and the link to each.
        self.neighbours: list[dict[int, int]] = [{} for _ in self.nodes]
        for link, (a, b) in enumerate(self.ends.tolist()):
            self.neighbours[a][b] = self.neighbours[b][a] = link
        self.is_tree = len(self.links) == len(self.nodes) - 1
        self.order, self.parent = self.spanning_tree(0)
        self._find_routes()

    def __len__(self) -> int:
        return len(self.nodes)

    def without(self, names: Collection[str]) -> Mask:
        """The other nodes."""
        for name in names:
            if name not in self.index:
                raise ProgramError(f'There is no node "{name}".{suggestion(name, self.names)}')
        left = np.array([name not in names for name in self.names])
        if not left.any():
            raise RequirementError("No node is left to run on.")
        return left

    def nearest(self, node: int, among: Mask) -> int:
        return node if among[node] else int(np.where(among, self.distance[node], np.inf).argmin())

    def spanning_tree(self, root: int) -> tuple[list[int], dict[int, int]]:
        """The nodes breadth first, and the parent of each but the root."""
        order, parent = [root], {}
        for node in order:
            for other in self.neighbours[node]:
                if other != root and other not in parent:
                    parent[other] = node
                    order.append(other)
        return order, parent

    def path(self, a: int, b: int) -> list[int]:
        """The nodes on the route, both ends included."""
        nodes = [a]
        while nodes[-1] != b:
            nodes.append(int(self._next[nodes[-1], b]))
        return nodes

    def route(self, a: str, b: str) -> list[int]:
        """The links that a message crosses, in order."""
        nodes = self.path(self.index[a], self.index[b])
        return [self.neighbours[nodes[i]][nodes[i + 1]] for i in range(len(nodes) - 1)]

    def crossings(self, starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
        """Every link on many routes at once: the number of the route, and the link."""
        steps = list(self._walk(starts, ends)) or [(starts[:0], starts[:0])]
        return np.concatenate([routes for routes, _ in steps]), np.concatenate([links for _, links in steps])

    def _walk(self, at: Indices, ends: Indices) -> Iterator[tuple[Indices, Indices]]:
        routes = np.arange(len(at))
        while (going := at != ends).any():
            routes, at, ends = routes[going], at[going], ends[going]
            step = self._next[at, ends]
            yield routes, self._link_between[at, step].astype(np.int64)
            at = step

    @cached_property
    def _link_between(self) -> NDArray[np.int32]:
        table = np.zeros((len(self), len(self)), np.int32)
        a, b = self.ends.T
        table[a, b] = table[b, a] = np.arange(len(self.links))
        return table

    @cached_property
    def hops(self) -> Floats:
        """The number of links on each route, by doubling the steps taken."""
        targets = np.arange(len(self))
        reached = self._next
        hops = 1.0 - np.eye(len(self))
        while (reached != targets).any():
            hops = hops + hops[reached, targets]
            reached = reached[reached, targets]
        return hops

    @cached_property
    def sweep(self) -> tuple[Indices, Indices, Indices]:
        """The links from the root outwards: near ends, far ends and numbers."""
        rank = np.argsort(self.order)
        swap = rank[self.ends[:, 0]] > rank[self.ends[:, 1]]
        near, far = np.where(swap[:, None], self.ends[:, ::-1], self.ends).T
        links = np.argsort(rank[far], kind="stable")
        return near[links], far[links], links

    def _find_routes(self) -> None:
        """Adds one node at a time. Only a node that closes a loop can shorten the routes found so far."""
        size = len(self)
        rank = np.argsort(self.order)
        distance = np.zeros((size, size))
        step = np.diag(np.arange(size, dtype=np.int32))
        for new in range(1, size):
            joined = [
                (rank[n], link) for n, link in self.neighbours[self.order[new]].items() if rank[n] < new
            ]
            vias = np.array([via for via, _ in joined])
            lengths = distance[vias, :new] + self.latency[[link for _, link in joined], None]
            via = vias[lengths.argmin(axis=0)] if len(vias) > 1 else vias[0]
            distance[new, :new] = distance[:new, new] = reach = lengths.min(axis=0)
            old = np.arange(new)
            step[new, :new] = via
            step[:new, new] = np.where(old == via, new, step[old, via])
            if len(vias) > 1:
                through = reach[:, None] + reach
                shorter = through < distance[:new, :new] * _SHORTER
                np.copyto(distance[:new, :new], through, where=shorter)
                np.copyto(step[:new, :new], step[:new, new, None].copy(), where=shorter)
        self.distance: Floats = np.ascontiguousarray(distance[np.ix_(rank, rank)])
        self._next = np.array(self.order, np.int32)[step[np.ix_(rank, rank)]]
