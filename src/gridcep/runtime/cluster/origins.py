"""On which nodes an input arises, and the name STREAM@NODE that picks one of them."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.topology import Topology

# The nodes of a stream's producers, or of a table, by its name.
Origins: TypeAlias = Callable[[str], Sequence[str]]
_SHOWN = 8


def origins_in(topology: Topology, name: str) -> Sequence[str]:
    """What the topology does not mention is on the node of its first consumer."""
    pins = {pin.name.casefold(): pin.nodes for pin in topology.tables}
    pins |= {producers.stream.casefold(): producers.nodes for producers in topology.producers}
    home = topology.consumers[0].nodes[0] if topology.consumers else topology.nodes[0].name
    return pins.get(name.casefold(), (home,))


def stream_and_node(name: str, known: Collection[str], origins: Origins | None) -> tuple[str, str | None]:
    """`known` has the program's inputs, whose own names may hold an "@"."""
    folded = {each.casefold() for each in known}
    stream, mark, node = name.partition("@")
    if not mark or name.casefold() in folded:
        return name, None
    if stream.casefold() not in folded:
        raise ProgramError(f'The program has no input "{stream}".{suggestion(stream, known)}')
    if origins is None:
        raise ProgramError(f"--input {name} names a node, so it needs --topology.")
    if node not in (nodes := origins(stream)):
        listed = ", ".join(nodes[:_SHOWN]) + ", ..." * (len(nodes) > _SHOWN)
        hint = suggestion(node, nodes) or f" Its producers are: {listed}."
        raise ProgramError(f'--input {name}: "{node}" is no producer of {stream}.{hint}')
    return stream, node
