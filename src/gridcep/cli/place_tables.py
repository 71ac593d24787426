"""A placement's report as tables for people."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gridcep.model.text import blanked
from gridcep.placement.report import Json
from gridcep.placement.wording import bandwidth, figure, listed, verdict

_MOST_LINKS = 20
_WIDTH_IN_A_FILE = 120


def print_report(report: Json) -> None:
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE, highlight=False)
    for table in (_nodes(report["nodes"]), _links(report["links"]), _consumers(report["consumers"])):
        if table.row_count:
            console.print(table)
            console.print()
    if report["moved"]:
        console.print(_plain(f"Moved: {listed(report['moved'], 10)}."))
    console.print(verdict(report))


def _nodes(nodes: Json) -> Table:
    rows = [
        (
            name,
            _names(node["operators"], name),
            _names(node["producers"] + node["consumers"], name),
            figure(node["memory_used"]) + ("" if node["memory"] is None else f" of {figure(node['memory'])}"),
            _percent(node["cpu_load"]) if node["cpu_load"] else "",
        )
        for name, node in nodes.items()
    ]
    return _table(("Node", "Operators", "Pinned here"), ("Memory", "CPU load"), rows)


def _links(links: list[Json]) -> Table:
    def load(link: Json) -> tuple[float, float, int]:
        share = link["traffic_bps"] / link["bandwidth_bps"] if link["bandwidth_bps"] else 0
        return share, link["traffic_bps"], link["channels"]

    rows = [
        (
            f"{link['a']} - {link['b']}",
            f"{figure(link['latency_ms'])} ms",
            str(link["channels"]),
            bandwidth(link["traffic_bps"]) if link["traffic_bps"] else "",
            f"{_percent(load(link)[0])} of {bandwidth(link['bandwidth_bps'])}" if load(link)[0] else "",
        )
        for link in sorted(links, key=load, reverse=True)[:_MOST_LINKS]
    ]
    table = _table(("Link",), ("Latency", "Channels", "Traffic", "Load"), rows)
    if len(links) > _MOST_LINKS:
        table.caption = f"The busiest of {len(links)}; --json has all."
    return table


def _consumers(consumers: list[Json]) -> Table:
    rows = [
        (
            consumer["name"],
            consumer["node"],
            f"{figure(consumer['latency_ms'])} ms",
            "" if consumer["latency_bound_ms"] is None else f"{figure(consumer['latency_bound_ms'])} ms",
        )
        for consumer in consumers
    ]
    return _table(("Consumer", "Node"), ("Expected latency", "Bound"), rows)


def _table(names: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Leaves out the columns that are empty."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption_justify="left")
    headings = [*names, *figures]
    filled = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    for column in filled:
        is_figure = column >= len(names)
        table.add_column(
            headings[column], justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"
        )
    for row in rows:
        table.add_row(*(_plain(row[column]) for column in filled))
    return table


def _names(names: list[str], node: str) -> str:
    """A copy on its own producer's node needs no suffix."""
    return ", ".join(name.removesuffix(f"@{node}") for name in names)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"


def _plain(text: str) -> Text:
    """Users' names are neither markup nor control codes."""
    return Text(blanked(text))
