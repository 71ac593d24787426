"""Which Ray node each worker belongs on."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gridcep.model.errors import ProgramError, suggestion

LABEL = "gridcep-node"
_SHOWN = 8


@dataclass(frozen=True)
class RayNode:
    id: str
    labels: Mapping[str, str]
    cpus: float = 1

    @property
    def claims(self) -> list[str]:
        """The topology's nodes that it stands for: the values of gridcep-node, gridcep-node-2 and so on."""
        return [value for key, value in sorted(self.labels.items()) if key.startswith(LABEL)]


@dataclass(frozen=True)
class Slot:
    name: str
    ray_node: str
    nodes: tuple[str, ...]


def label_value(node: str) -> str:
    """Ray allows little in a label, so anything else in a node's name is written as "_"."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", node)[:63].strip("._-")


def labels_for(nodes: Sequence[str]) -> dict[str, str]:
    return {LABEL + (f"-{at + 1}" if at else ""): label_value(node) for at, node in enumerate(nodes)}


def labelled_slots(names: Sequence[str], ray_nodes: Sequence[RayNode]) -> list[Slot]:
    """One for each Ray node that stands for any of these nodes. It has the name of the first."""
    slots = []
    for ray_node in ray_nodes:
        claims = set(ray_node.claims)
        if nodes := tuple(name for name in names if label_value(name) in claims):
            slots.append(Slot(nodes[0], ray_node.id, nodes))
    return slots


def spread_slots(names: Sequence[str], ray_nodes: Sequence[RayNode]) -> list[Slot]:
    """Each goes to the node that has the most processors for it."""
    taken = dict.fromkeys((node.id for node in ray_nodes), 0)
    slots = []
    for name in names:
        chosen = max(ray_nodes, key=lambda node: node.cpus / (taken[node.id] + 1)).id
        taken[chosen] += 1
        slots.append(Slot(name, chosen, (name,)))
    return slots


def check_labels(names: Sequence[str], needed: Collection[str], ray_nodes: Sequence[RayNode]) -> None:
    """Each of the `needed` nodes must have a Ray node, no node two, and some node one."""
    claimed = [node for slot in labelled_slots(names, ray_nodes) for node in slot.nodes]
    if len(set(claimed)) < len(claimed):
        twice = next(name for name in claimed if claimed.count(name) > 1)
        raise ProgramError(f"Two Ray nodes have the label {LABEL}={label_value(twice)}. Stop one of them.")
    missing = sorted(set(needed if claimed or needed else names) - set(claimed))
    if not missing:
        return
    values = sorted(value for node in ray_nodes for value in node.claims)
    unknown = set(values) - set(map(label_value, names))
    more = f" and {len(missing) - _SHOWN} more" if len(missing) > _SHOWN else ""
    raise ProgramError(
        f"No Ray node has the label {LABEL} for {', '.join(missing[:_SHOWN])}{more}."
        f"{suggestion(missing[0], unknown).replace('Did you mean', 'Is it misspelt as')} "
        f"The cluster has: {', '.join(values[:_SHOWN]) or 'no such label'}. "
        f"Start a node with: ray start --labels {LABEL}={label_value(missing[0])} ..."
    )
