"""Draws a placement on its network, in the manner of a feeder's one-line diagram."""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gridcep.placement.deployment import Deployment
from gridcep.placement.drawing import INK, Dot, Drawing, Line, Point, Text
from gridcep.placement.network import Network
from gridcep.placement.report import Json
from gridcep.placement.wording import bandwidth, figure, verdict

_IDLE, _FAINT, _BUSY, _FULL = "#b8c2cc", "#616e7c", "#4a90d9", "#d1342f"
_ROLES = {"consumers": "#7b3fb5", "operators": "#b45309", "producers": "#13795b"}
# Up to this many nodes, all are named and every link shows its latency.
_SMALL = 60
_LEFT, _TOP, _LINE, _WIDTH = 24, 84, 16, 760
_WRAP, _MOST_LINES = 70, 4


@dataclass(frozen=True)
class Layout:
    points: list[Point]
    # The links that are not between a node and its parent close loops.
    parent: dict[int, int]


def lay_out(network: Network, root: int, text_lines: Mapping[int, int]) -> Layout:
    """Hops from the root run to the right, the largest branch first.

    A node with lines of text has its rows to itself, so only a link that closes a loop can cross text.
    """
    order, parent = network.spanning_tree(root)
    children: dict[int, list[int]] = {node: [] for node in order}
    depth, size = {root: 0}, Counter(order)
    for node in order[1:]:
        children[parent[node]].append(node)
        depth[node] = depth[parent[node]] + 1
    for node in reversed(order[1:]):
        size[parent[node]] += size[node]
    step = min(72.0, _WIDTH / max(1, *depth.values()))
    points: list[Point] = [(0.0, 0.0)] * len(network)
    y, pending = float(_TOP), [root]
    while pending:
        node = pending.pop()
        points[node] = _LEFT + step * depth[node], y
        if node in text_lines:
            y += _LINE * text_lines[node] + (8 if len(network) <= _SMALL else 0)
        elif not children[node]:
            y += _LINE * 0.6
        pending += sorted(children[node], key=lambda child: (size[child], -child))
    return Layout(points, parent)


def draw_report(network: Network, report: Json) -> Drawing:
    return draw_network(network, report["nodes"], report["links"], verdict(report))


def draw_deployment(network: Network, deployment: Deployment, title: str = "Placement") -> Drawing:
    """For when only the deployment is at hand; it does not know the links' traffic."""
    nodes: dict[str, Json] = {}
    for end in deployment.consumers:
        nodes.setdefault(end.node, {}).setdefault("consumers", []).append(end.query)
    for unit in deployment.units:
        entry = nodes.setdefault(unit.node, {})
        entry.setdefault("operators" if unit.inputs else "producers", []).append(unit.name)
        entry["memory_used"] = entry.get("memory_used", 0) + unit.memory
    channels = channels_by_link(network, deployment)
    links = [{"a": network.links[i].a, "b": network.links[i].b, "channels": n} for i, n in channels.items()]
    return draw_network(network, nodes, links, title)


def channels_by_link(network: Network, deployment: Deployment) -> Counter[int]:
    ends = [(sender, end.node) for end in deployment.consumers for sender in end.units]
    ends += [(sender, unit.node) for unit in deployment.units for port in unit.inputs for sender in port]
    return Counter(
        link for sender, node in ends for link in network.route(deployment.by_name[sender].node, node)
    )


def draw_network(network: Network, nodes: Mapping[str, Json], links: list[Json], title: str) -> Drawing:
    """`nodes` and `links` are shaped as in a report; a node's keys and a link's traffic may be absent."""
    small = len(network) <= _SMALL
    used = {network.index[name]: entry for name, entry in nodes.items()}
    named = range(len(network)) if small else used
    notes = {node: _notes(used.get(node, {})) for node in named}
    root = next((node for node, entry in used.items() if entry.get("consumers")), 0)
    layout = lay_out(network, root, {node: max(1, len(lines)) for node, lines in notes.items()})
    drawing = Drawing(title, texts=[Text((_LEFT - 6, 22), title, size=14, bold=True)])
    _draw_legend(drawing)
    _draw_links(drawing, network, layout, links)
    for node, at in enumerate(layout.points):
        entry = used.get(node, {})
        colour = next((colour for role, colour in _ROLES.items() if entry.get(role)), _IDLE)
        drawing.dots.append(Dot(at, 6 if small else 4.5 if entry else 1.6, colour, network.names[node]))
        if node in notes:
            name = Text((at[0] + 10, at[1]), network.names[node], INK if entry else _FAINT, bold=bool(entry))
            fill = Text((name.end + 4, at[1]), _fill(network, node, entry), _FAINT, size=10)
            drawing.texts += [name, fill]
            for row, (line, colour) in enumerate(notes[node]):
                drawing.texts.append(Text((fill.end + 6, at[1] + row * _LINE), line, colour, size=11))
    return drawing


def _notes(entry: Json) -> list[tuple[str, str]]:
    """Lines of text with their colours."""
    notes = []
    for role, colour in _ROLES.items():
        counts = Counter(name.partition("@")[0] for name in entry.get(role, ()))
        names = ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counts.items())
        notes += [
            (line, colour) for line in textwrap.wrap(names, _WRAP, max_lines=_MOST_LINES, placeholder=" …")
        ]
    return notes


def _fill(network: Network, node: int, entry: Json) -> str:
    used, memory = entry.get("memory_used"), network.nodes[node].memory
    return "" if not used or memory is None else f"{figure(used)}/{figure(memory)}"


def _draw_legend(drawing: Drawing) -> None:
    x = float(_LEFT)
    for label, colour in [*_ROLES.items(), ("link in use", _BUSY), ("over 80% full", _FULL)]:
        if label in _ROLES:
            drawing.dots.append(Dot((x, 48), 5, colour))
        else:
            drawing.lines.append(Line(((x - 8, 48), (x + 6, 48)), colour, 3))
        drawing.texts.append(Text((x + 10, 48), label, _FAINT, size=11))
        x = drawing.texts[-1].end + 16
    drawing.texts.append(Text((x - 8, 48), "memory: used/all", _FAINT, size=11))


def _draw_links(drawing: Drawing, network: Network, layout: Layout, links: list[Json]) -> None:
    loads = {frozenset((link["a"], link["b"])): link for link in links}
    lines = []
    for link, (a, b) in zip(network.links, network.ends.tolist(), strict=True):
        near, far = (b, a) if layout.parent.get(a) == b else (a, b)
        (x, _), (far_x, far_y) = start, end = layout.points[near], layout.points[far]
        load = loads.get(frozenset((link.a, link.b)), {})
        traffic = load.get("traffic_bps", 0)
        colour = _FULL if traffic > 0.8 * (link.bandwidth_bps or math.inf) else _BUSY if load else _IDLE
        width = min(4.0, 1.5 + 0.5 * math.log2(load["channels"])) if load else 1.0
        latency = f"{figure(link.latency_ms)} ms"
        hint = f"{link.a} to {link.b}: {latency}" + (f", {bandwidth(traffic)}" if traffic else "")
        if layout.parent.get(far) != near:
            lines.append(Line(_arc(start, end), colour, width, dashed=True, hint=hint))
            continue
        lines.append(Line((start, (x, far_y), end), colour, width, hint=hint))
        if (label := Text((x + 6, far_y - 8), latency, _FAINT, size=9)).end < far_x - 4:
            drawing.texts.append(label)
    drawing.lines += sorted(lines, key=lambda line: (line.colour == _FULL, line.width))


def _arc(start: Point, end: Point) -> tuple[Point, ...]:
    """Bows to the left, away from the text."""
    bow = min(start[0], end[0], 0.2 * abs(end[1] - start[1]) + 10)
    return tuple(
        (start[0] + t * (end[0] - start[0]) - bow * 3.6 * t * (1 - t), start[1] + t * (end[1] - start[1]))
        for t in (step / 16 for step in range(17))
    )
