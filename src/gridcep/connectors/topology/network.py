"""Reads a topology file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gridcep.connectors.topology.documents import parse_document, read_document
from gridcep.connectors.topology.grid import Grid, read_grid
from gridcep.model.document import BITS_PER_SECOND, BYTES, EVENTS, MILLISECONDS, PER_SECOND, Entry
from gridcep.model.errors import Place, ProgramError, suggestion
from gridcep.model.topology import Link, Node, Pin, Producers, StatedDemand, Topology

# Distances and routes are kept for every pair of nodes.
MAX_NODES = 5000

_NETWORK_KEYS = ("grid", "profiles", "nodes", "links", "link_defaults")
_APPLICATION_KEYS = ("producers", "consumers", "tables", "demands")
_RAW_KEYS = ("sensors", "faults", "generate")
_LINK_KEYS = ("latency", "bandwidth", "jitter", "latency_per_km")

Fields = Mapping[str, Entry]


def load_topology(path: str | Path) -> Topology:
    return _topology(read_document(Path(path)))


def parse_topology(text: str, file: str = "topology.yaml") -> Topology:
    return _topology(parse_document(text, file))


def read_network(root: Entry) -> Topology:
    """The nodes and links alone."""
    sections = root.fields(root.mapping())
    grid = Grid({}, [])
    if "grid" in sections:
        path = Path(root.document.file).parent / sections["grid"].text()
        grid = read_grid(path, sections["grid"].place)
    nodes, origins = _nodes(sections, grid)
    if not nodes:
        raise root.error('A network needs "nodes", or a "grid" to import them from.')
    if len(nodes) > MAX_NODES:
        raise root.error(f"The network has {len(nodes):,} nodes; the limit is {MAX_NODES:,}.")
    links = _links(sections, grid, nodes)
    _check_connected(origins, links)
    return Topology(tuple(nodes.values()), links, place=Place(root.document.file))


def named_entries(section: Entry | None, what: str) -> Iterator[tuple[str, Entry, Entry]]:
    """Each name, where it stands, and its settings: from a mapping by name, or a list with "name" keys."""
    if section is None:
        return
    if isinstance(section.value, dict):
        yield from ((name, entry.key or entry, entry) for name, entry in section.value.items())
        return
    seen = set()
    for entry in section.items():
        bare = isinstance(entry.value, str)
        name = entry if bare else entry.fields(entry.mapping(), required=["name"])["name"]
        if name.text() in seen:
            raise name.error(f'There is already {what} named "{name.text()}".')
        seen.add(name.text())
        yield name.text(), name, replace(entry, value=None) if bare else entry


def select_nodes(entry: Entry, network: Topology) -> tuple[str, ...]:
    """A node, a list of them, or a mapping that has "node", "nodes" or "role"."""
    keys = entry.value if isinstance(entry.value, dict) else {"nodes": entry}
    listed = [item for key in ("node", "nodes") if key in keys for item in keys[key].items()]
    names = [item.one_of(network.by_name, "node") for item in listed]
    roles = {role for node in network.nodes for role in (node.role, node.profile) if role}
    for item in keys["role"].items() if "role" in keys else ():
        role = item.one_of(sorted(roles), "node with the role")
        names += [node.name for node in network.nodes if role in (node.role, node.profile)]
    if not names:
        raise ProgramError('Say where this is: a node, a list of nodes, or a "role".', entry.key_place)
    return tuple(dict.fromkeys(names))


def _topology(root: Entry) -> Topology:
    if "_object" in root.mapping() or "source" in root.mapping():
        name = Path(root.document.file).name
        raise root.error(f'This is a power grid. Import it in a topology file with "grid: {name}".')
    sections = root.fields((*_NETWORK_KEYS, *_APPLICATION_KEYS, *_RAW_KEYS))
    network = read_network(root)
    producers, consumers, tables, demands = (_by_name(sections.get(key)) for key in _APPLICATION_KEYS)
    for name, entry in tables:
        if len(select_nodes(entry, network)) > 1:
            raise entry.error(f"The table {name} can be held by one node only.")
    return replace(
        network,
        producers=tuple(_producers(name, entry, network) for name, entry in producers),
        consumers=tuple(_pin(name, entry, network) for name, entry in consumers),
        tables=tuple(_pin(name, entry, network) for name, entry in tables),
        demands=tuple(_demand(name, entry) for name, entry in demands),
        sections={key: sections[key] for key in _RAW_KEYS if key in sections},
    )


def _by_name(section: Entry | None) -> list[tuple[str, Entry]]:
    """Names from the application, which ignore case."""
    named: dict[str, tuple[str, Entry]] = {}
    for name, entry in section.mapping().items() if section else ():
        if name.casefold() in named:
            raise ProgramError(f'"{name}" is given twice.', entry.key_place)
        named[name.casefold()] = name, entry
    return list(named.values())


def _nodes(sections: Fields, grid: Grid) -> tuple[dict[str, Node], dict[str, Entry]]:
    """The nodes, and the entry that brought each in."""
    profiles = {
        name: _equipped(Node("", profile=name), entry.fields(("name", "memory", "cpu")))
        for name, _, entry in named_entries(sections.get("profiles"), "a profile")
    }
    plain = Node("")
    nodes = {bus: replace(profiles.get(role, plain), name=bus, role=role) for bus, role in grid.buses.items()}
    origins = dict.fromkeys(nodes, sections["grid"]) if nodes else {}
    for name, origin, entry in named_entries(sections.get("nodes"), "a node"):
        if isinstance(entry.value, str):
            keys = {"profile": entry}
        else:
            keys = entry.fields(("name", "memory", "cpu", "profile", "role"))
        role = keys["role"].text() if "role" in keys else grid.buses.get(name, "")
        profile = keys["profile"].one_of(profiles, "profile") if "profile" in keys else role
        nodes[name] = _equipped(replace(profiles.get(profile, plain), name=name, role=role), keys)
        origins[name] = origin
    if grid.buses:
        used = {role for node in nodes.values() for role in (node.role, node.profile) if role}
        for name, origin, _ in named_entries(sections.get("profiles"), "a profile"):
            if name not in used and (hint := suggestion(name, used - profiles.keys())):
                raise origin.error(f'No node has the role or profile "{name}".{hint}')
    return nodes, origins


def _equipped(node: Node, keys: Fields) -> Node:
    return replace(
        node,
        memory=keys["memory"].amount(EVENTS) if "memory" in keys else node.memory,
        cpu=keys["cpu"].positive() if "cpu" in keys else node.cpu,
    )


@dataclass(frozen=True)
class _Medium:
    latency_ms: float = 0.0
    latency_per_km: float = 0.0
    bandwidth_bps: float | None = None
    jitter_ms: float = 0.0

    def changed(self, keys: Fields) -> "_Medium":
        def duration(key: str, otherwise: float) -> float:
            return keys[key].amount(MILLISECONDS) if key in keys else otherwise

        return _Medium(
            duration("latency", self.latency_ms),
            duration("latency_per_km", self.latency_per_km),
            keys["bandwidth"].positive(BITS_PER_SECOND) if "bandwidth" in keys else self.bandwidth_bps,
            duration("jitter", self.jitter_ms),
        )

    def link(self, a: str, b: str, length_km: float) -> Link:
        latency = self.latency_ms + self.latency_per_km * length_km
        return Link(a, b, latency, self.bandwidth_bps, self.jitter_ms)


def _links(sections: Fields, grid: Grid, nodes: Mapping[str, Node]) -> tuple[Link, ...]:
    defaults = sections["link_defaults"].fields(_LINK_KEYS) if "link_defaults" in sections else {}
    has_latency = "latency" in defaults or "latency_per_km" in defaults
    if grid.branches and not has_latency:
        raise sections["grid"].error('A grid has no latencies. Add "link_defaults: {latency: 1 ms}".')
    medium = _Medium().changed(defaults)
    links: dict[frozenset[str], Link] = {}
    for a, b, length in grid.branches:
        if a != b:
            links.setdefault(frozenset((a, b)), medium.link(a, b, length))
    written = set()
    for entry in sections["links"].items() if "links" in sections else ():
        required = ("a", "b") if has_latency else ("a", "b", "latency")
        keys = entry.fields(("a", "b", "length_km", *_LINK_KEYS), required)
        a, b = keys["a"].one_of(nodes, "node"), keys["b"].one_of(nodes, "node")
        if a == b:
            raise keys["b"].error(f"This link joins {a} to itself.")
        if (ends := frozenset((a, b))) in written:
            raise entry.error(f"There is already a link between {a} and {b}.")
        written.add(ends)
        links[ends] = medium.changed(keys).link(
            a, b, keys["length_km"].amount() if "length_km" in keys else 0
        )
    return tuple(links.values())


def _check_connected(origins: Mapping[str, Entry], links: tuple[Link, ...]) -> None:
    parts = {name: [name] for name in origins}
    for link in links:
        small, large = sorted((parts[link.a], parts[link.b]), key=len)
        if small is not large:
            large += small
            parts.update(dict.fromkeys(small, large))
    main = max(parts.values(), key=len)
    if apart := [name for name, part in parts.items() if part is not main]:
        others = f" ({len(apart)} nodes are cut off)" if len(apart) > 1 else ""
        raise origins[apart[0]].error(
            f"The network is disconnected: no links lead from {apart[0]} to {main[0]}{others}. Add a link."
        )


def _producers(stream: str, entry: Entry, network: Topology) -> Producers:
    known = ("node", "nodes", "role", "rate", "key", "assign")
    keys = entry.fields(known) if isinstance(entry.value, dict) else {}
    assigned = keys["assign"].mapping() if "assign" in keys else {}
    assign = {value: node.one_of(network.by_name, "node") for value, node in assigned.items()}
    implied = assign and not keys.keys() & {"node", "nodes", "role"}
    nodes = () if implied else select_nodes(entry, network)
    return Producers(
        stream,
        tuple(dict.fromkeys([*nodes, *assign.values()])),
        keys["rate"].positive(PER_SECOND) if "rate" in keys else None,
        keys["key"].text() if "key" in keys else None,
        assign,
        entry.key_place,
    )


def _pin(name: str, entry: Entry, network: Topology) -> Pin:
    if isinstance(entry.value, dict):
        entry.fields(("node", "nodes", "role"))
    return Pin(name, select_nodes(entry, network), entry.key_place)


def _demand(name: str, entry: Entry) -> StatedDemand:
    keys = entry.fields(("time", "memory", "selectivity", "event_size"))
    return StatedDemand(
        name,
        keys["time"].amount(MILLISECONDS) if "time" in keys else None,
        keys["memory"].count(EVENTS) if "memory" in keys else None,
        keys["selectivity"].amount() if "selectivity" in keys else None,
        keys["event_size"].positive(BYTES) if "event_size" in keys else None,
        entry.key_place,
    )
