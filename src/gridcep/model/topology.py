"""A network of devices, and where an application's producers and consumers are pinned in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gridcep.model.document import Entry
from gridcep.model.errors import Place


@dataclass(frozen=True)
class Node:
    name: str
    # In events; None is unbounded.
    memory: float | None = None
    # How many times faster it is than the reference node.
    cpu: float = 1.0
    profile: str = ""
    role: str = ""


@dataclass(frozen=True)
class Link:
    """Carries both directions, which share its bandwidth."""

    a: str
    b: str
    latency_ms: float = 0.0
    bandwidth_bps: float | None = None
    # A message takes up to this much longer than `latency_ms`.
    jitter_ms: float = 0.0


@dataclass(frozen=True)
class Producers:
    """The nodes at which a stream's events arise."""

    stream: str
    nodes: tuple[str, ...]
    # Events per second, of all these nodes together.
    rate: float | None = None
    # The column that says whose an event is.
    key: str | None = None
    # Values of the key, as text, with their nodes.
    assign: Mapping[str, str] = field(default_factory=dict)
    place: Place | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Pin:
    """The nodes that receive a query's results, or the one that holds a table."""

    name: str
    nodes: tuple[str, ...]
    place: Place | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StatedDemand:
    """What the user says that a query, or one operator of it, needs. None leaves a figure as it was."""

    name: str
    time_ms: float | None = None
    memory: int | None = None
    selectivity: float | None = None
    event_bytes: float | None = None
    place: Place | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Topology:
    """Connected, with at most one link between two nodes."""

    nodes: tuple[Node, ...]
    links: tuple[Link, ...] = ()
    producers: tuple[Producers, ...] = ()
    consumers: tuple[Pin, ...] = ()
    tables: tuple[Pin, ...] = ()
    demands: tuple[StatedDemand, ...] = ()
    # "sensors", "faults" and "generate" as written, for those who run them.
    sections: Mapping[str, Entry] = field(default_factory=dict, compare=False)
    place: Place | None = field(default=None, compare=False)

    @cached_property
    def by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}
