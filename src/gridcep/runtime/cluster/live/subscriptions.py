"""From the command line's live inputs to their subscriptions on the producers' nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSource
from gridcep.connectors.live.schemes import open_source
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.live.hosts import Reach, Subscribe, Subscription, input_key
from gridcep.runtime.cluster.live.merged_source import MergedSource
from gridcep.runtime.cluster.origins import Origins, stream_and_node
from gridcep.runtime.live.outputs import Route


@dataclass(frozen=True)
class Wish:
    """All that the command line says of one URL for one stream. None stands for the plain name."""

    route: Route
    nodes: list[str | None]


def gather_wishes(routes: Sequence[Route], known: Collection[str], origins: Origins | None) -> list[Wish]:
    wishes: list[Wish] = []
    for route in routes:
        stream, node = stream_and_node(route.stream, known, origins)
        alike = (
            w
            for w in wishes
            if (w.route.stream.casefold(), w.route.address) == (stream.casefold(), route.address)
        )
        if (wish := next(alike, None)) is None:
            wishes.append(wish := Wish(Route(stream, route.address), []))
        if node in wish.nodes:
            raise ProgramError(f"{route.stream} has the input {route.address} twice.")
        if node is not None and route.address.scheme == "python":
            raise ProgramError(f"The driver reads {route.address} itself. Write --input {stream}=...")
        wish.nodes.append(node)
    return wishes


@dataclass(frozen=True)
class Subscriber:
    """A server's opener."""

    reach: Reach
    subscribe: Subscribe
    origins: Origins
    wishes: Sequence[Wish]

    def __call__(self, address: Address, source: Source, spelling: ReadOptions, client_id: str) -> LiveSource:
        if address.scheme == "python" or is_hidden(source.name):
            return open_source(address, source, spelling, client_id)
        key = source.name.casefold(), address
        named = next(w.nodes for w in self.wishes if (w.route.stream.casefold(), w.route.address) == key)
        producers = self.origins(source.name)
        wanted = Subscription(address, source, spelling, client_id, input_key(client_id), producers[0])
        return MergedSource(wanted, self.reach, self.subscribe, producers, named)
