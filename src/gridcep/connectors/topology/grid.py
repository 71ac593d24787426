"""Imports the buses and branches of a power grid: a bus graph, or a file of pandapower's `to_json`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gridcep.connectors.topology.documents import read_document
from gridcep.model.document import Entry
from gridcep.model.errors import Place

# The first role that fits a bus is its role; a bus that none fits is a junction.
_ROLES = (
    ("substation", "ext_grid", "bus"),
    ("substation", "trafo", "lv_bus"),
    ("substation", "trafo3w", "mv_bus"),
    ("substation", "trafo3w", "lv_bus"),
    ("load", "load", "bus"),
    ("load", "asymmetric_load", "bus"),
    ("generator", "gen", "bus"),
    ("generator", "sgen", "bus"),
    ("generator", "asymmetric_sgen", "bus"),
    ("generator", "storage", "bus"),
)
_BRANCHES = (
    ("line", "from_bus", "to_bus"),
    ("dcline", "from_bus", "to_bus"),
    ("impedance", "from_bus", "to_bus"),
    ("trafo", "hv_bus", "lv_bus"),
    ("trafo3w", "hv_bus", "mv_bus"),
    ("trafo3w", "hv_bus", "lv_bus"),
)


@dataclass(frozen=True)
class Grid:
    # Each bus with its role.
    buses: dict[str, str]
    # Two buses and the kilometres between them.
    branches: list[tuple[str, str, float]]


def read_grid(path: Path, named_at: Place | None = None) -> Grid:
    root = read_document(path, named_at)
    keys = root.mapping()
    if "_object" in keys:
        try:
            return _from_pandapower(keys["_object"])
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise root.error(f"This is not a network as pandapower's to_json writes it: {error!r}.") from None
    if "nodes" not in keys:
        raise root.error('A grid is a file of pandapower\'s to_json, or has "nodes" and "links".')
    return _from_bus_graph(root)


def _from_bus_graph(root: Entry) -> Grid:
    sections = root.mapping()
    buses = {}
    for entry in sections["nodes"].items():
        bus = entry.fields(entry.mapping(), required=["name"])
        if bus["name"].text() in buses:
            raise bus["name"].error(f'There is already a bus "{bus["name"].text()}".')
        buses[bus["name"].text()] = bus["role"].text() if "role" in bus else "junction"
    branches = []
    for entry in sections["links"].items() if "links" in sections else ():
        link = entry.fields(entry.mapping(), required=["a", "b"])
        length = link["length_km"].amount() if "length_km" in link else 0.0
        branches.append((link["a"].one_of(buses, "bus"), link["b"].one_of(buses, "bus"), length))
    return Grid(buses, branches)


def _from_pandapower(net: Entry) -> Grid:
    """Switches count as closed: an open one stops the current, not the messages."""
    roles: dict[str, str] = {}
    for role, table, column in _ROLES:
        for row in _in_service(net, table):
            roles.setdefault(_bus(row[column]), role)
    names = [_bus(row["index"]) for row in _in_service(net, "bus")]
    buses = {name: roles.get(name, "junction") for name in names}
    branches = [
        (_bus(row[a]), _bus(row[b]), max(0.0, float(row.get("length_km") or 0)))
        for table, a, b in _BRANCHES
        for row in _in_service(net, table)
    ]
    switches = (row for row in _in_service(net, "switch") if row["et"] == "b")
    branches += [(_bus(row["bus"]), _bus(row["element"]), 0.0) for row in switches]
    return Grid(buses, [branch for branch in branches if branch[0] in buses and branch[1] in buses])


def _in_service(net: Entry, table: str) -> Iterator[dict[str, Any]]:
    """A table is a data frame in pandas' "split" layout, held as text inside the JSON."""
    if table in net.mapping():
        frame = json.loads(net.mapping()[table].mapping()["_object"].text())
        for index, values in zip(frame["index"], frame["data"], strict=True):
            row = dict(zip(frame["columns"], values, strict=True), index=index)
            if row.get("in_service", True):
                yield row


def _bus(index: float) -> str:
    return f"b{int(index)}"
