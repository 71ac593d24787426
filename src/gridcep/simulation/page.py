"""A simulation's report as one HTML page that needs nothing else."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import accumulate

from gridcep.placement.wording import figure
from gridcep.simulation.charts import Band, Series, chart
from gridcep.simulation.report import Report
from gridcep.simulation.wording import VERDICT_WORDS

_SHOWN_ROWS = 25
_SHOWN_QUEUES = 5


def render_page(title: str, report: Report, network_svg: str) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    sections = {
        "Requirements": _requirements(report),
        "The network and its placement": f'<div class="network">{network_svg}</div>',
        "Latency, from detection to reception": _latencies(report),
        "Queue depth": _queues(report),
        "Nodes": _nodes(report),
        "Operators": _units(report),
    }
    body = "".join(f"<section><h2>{name}</h2>{content}</section>" for name, content in sections.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Simulation of {escape(title)}</title><style>{style}</style>"
        f"<main><h1>Simulation of {escape(title)}</h1>{_headline(report)}{body}</main></html>\n"
    )


def _headline(report: Report) -> str:
    facts = {
        "events": figure(report["events"]),
        "simulated": f"{figure(report['seconds'])} s",
        "shed": figure(report["shed"]),
        "violations": figure(len(report["violations"])),
        "seed": str(report["seed"]),
    }
    if report["timed_events"] < report["events"]:
        facts["of the events timed"] = f"{report['timed_events'] / report['events']:.1%}"
    items = "".join(f"<li><b>{value}</b> {name}</li>" for name, value in facts.items())
    return f'<ul class="facts">{items}</ul>'


def _requirements(report: Report) -> str:
    if not report["requirements"]:
        return "<p>No query has a QOS clause.</p>"
    rows = [
        (
            verdict["query"],
            verdict["dimension"],
            f"{figure(verdict['bound'])} {verdict['unit']}",
            "" if verdict["measured"] is None else f"{figure(verdict['measured'])} {verdict['unit']}",
            VERDICT_WORDS[verdict["met"]],
        )
        for verdict in report["requirements"]
    ]
    classes = [{True: "met", False: "broken", None: ""}[verdict["met"]] for verdict in report["requirements"]]
    return _table(("Query", "Requirement", "At most", "Worst seen", "Verdict"), rows, classes, most=len(rows))


def _latencies(report: Report) -> str:
    bounds = {v["query"]: v["bound"] for v in report["requirements"] if v["dimension"] == "latency"}
    timed = [(name, stream) for name, stream in report["streams"].items() if stream["timed"]]
    figures = []
    for name, stream in sorted(timed, key=lambda pair: pair[0] not in bounds)[:_SHOWN_ROWS]:
        edges = [edge for edge, _ in stream["distribution_ms"]]
        shares = [
            100 * total / stream["timed"] for total in accumulate(n for _, n in stream["distribution_ms"])
        ]
        bound = bounds.get(name, math.inf)
        bands = [Band(bound, max(edges[-1], 1.1 * bound), "past the bound")] if bound < 3 * edges[-1] else []
        drawn = chart([Series(name, [0, *edges], [0, *shares])], ("ms", "% of results within"), bands)
        summary = ", ".join(f"{key} {figure(value)} ms" for key, value in stream["latency_ms"].items())
        caption = f"<b>{escape(name)}</b>: {figure(stream['events'])} results; {summary}"
        figures.append(f"<figure><figcaption>{caption}</figcaption>{drawn}</figure>")
    return f'<div class="figures">{"".join(figures)}</div>' if figures else "<p>No result was timed.</p>"


def _queues(report: Report) -> str:
    points = report["queue_depth"]
    peaks: dict[str, int] = {}
    for point in points:
        peaks |= {node: max(depth, peaks.get(node, 0)) for node, depth in point["nodes"].items()}
    if not peaks:
        return "<p>No event had to wait.</p>"
    deepest = sorted(peaks, key=lambda node: -peaks[node])[:_SHOWN_QUEUES]
    seconds = [point["s"] for point in points]
    series = [Series(node, seconds, [point["nodes"].get(node, 0) for point in points]) for node in deepest]
    bands = [
        Band(fault["from_s"], min(fault["to_s"], report["seconds"]), f"{fault['kind']}: {fault['subject']}")
        for fault in report["faults"]
        if fault["from_s"] < report["seconds"]
    ]
    return chart(series, ("seconds", "events waiting"), bands, width=1040)


def _nodes(report: Report) -> str:
    hosts = [(name, node) for name, node in report["nodes"].items() if node["units"]]
    hosts.sort(key=lambda pair: (-pair[1]["cpu_load"], -pair[1]["peak_memory"]))
    rows = [
        (
            name,
            len(node["units"]),
            f"{node['cpu_load']:.2%}",
            figure(node["peak_memory"]),
            "none" if node["memory"] is None else figure(node["memory"]),
        )
        for name, node in hosts
    ]
    return _table(("Node", "Operators", "CPU load", "Peak memory", "Memory limit"), rows)


def _units(report: Report) -> str:
    units = sorted(report["units"].items(), key=lambda pair: (-pair[1]["peak_memory"], -pair[1]["received"]))
    rows = [
        (
            name,
            unit["node"],
            figure(unit["received"]),
            figure(unit["emitted"]),
            figure(unit["shed"] + unit["shed_state"] + unit["shed_results"]),
            figure(unit["peak_memory"]),
            f"{figure(unit['notification_ms']['p99'])} ms",
        )
        for name, unit in units
    ]
    return _table(("Operator", "Node", "In", "Out", "Shed", "Peak memory", "Notification p99"), rows)


def _table(
    heads: Iterable[str],
    rows: Sequence[Sequence[object]],
    classes: Sequence[str] = (),
    most: int = _SHOWN_ROWS,
) -> str:
    head = "".join(f"<th>{name}</th>" for name in heads)
    body = "".join(
        f'<tr class="{classes[index] if classes else ""}">'
        + "".join(f"<td>{escape(str(cell))}</td>" for cell in row)
        + "</tr>"
        for index, row in enumerate(rows[:most])
    )
    rest = f"<p>And {len(rows) - most:,} more, which the JSON report lists.</p>" if len(rows) > most else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}"
