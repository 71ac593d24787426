"""`gridcep status`."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from gridcep.cli.deploy_options import RunningState
from gridcep.formats.writers import printable
from gridcep.model.time import SECOND, format_duration
from gridcep.runtime.cluster.control import read_status
from gridcep.runtime.cluster.reports import describe_hot_key
from gridcep.runtime.mishaps import listed
from gridcep.trace.wording import counted

_COLUMNS = ("node", "worker", "received", "emitted", "queued", "memory")
_STALE_SECONDS = 10
_NAMED_DEVICES = 3


def command(
    state: RunningState, as_json: Annotated[bool, typer.Option("--json", help="Print all of it.")] = False
) -> None:
    """Show where a deployment's units run, and how they fare. Exits with 1 if it is not running."""
    status = read_status(state)
    print(json.dumps(status, indent=2) if as_json else "\n".join(map(printable, _lines(status))))
    raise typer.Exit(0 if status["running"] else 1)


def _lines(status: dict[str, Any]) -> Iterator[str]:
    condition = f"Running ({status.get('health', 'ok')})" if status["running"] else "Not running"
    age = max(0.0, time.time() - status["written_at"])
    counts = f"{len(status['workers'])} workers, {status['recoveries']} recoveries"
    yield f"{condition}. As of {age:.0f} s ago: {counts}."
    if status["running"] and age > _STALE_SECONDS:
        yield "It has reported nothing since: it is starting, very busy or waiting for a node. See its log."
    if "covers" in status:
        yield from _coverage(status)
    if status.get("trouble"):
        yield from f"Stalled: {status['trouble']}".split("\n")
    yield from _mishaps(status)
    for title, key in (("Nodes without a worker", "lost_nodes"), ("Suspended", "suspended")):
        if status[key]:
            yield f"{title}: {', '.join(status[key])}."
    yield from map(describe_hot_key, status["hot_keys"])
    for noun, key in (("events", "sources"), ("results", "streams")):
        yield from (f"{name}: {stream['events']:,} {noun}" for name, stream in status[key].items())
    rows = [["unit", *_COLUMNS]]
    rows += [[name, *(str(unit[column]) for column in _COLUMNS)] for name, unit in status["units"].items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _mishaps(status: dict[str, Any]) -> Iterator[str]:
    """A deployment that an earlier release runs tells of none."""
    yield from status.get("problems", ())
    for name, query in status.get("queries", {}).items():
        if query["failure"]:
            yield f"{name} has stopped. {query['failure']}"
        if query["late"]:
            advice = f" {' and '.join(query['advice'])} would have been enough." * bool(query["advice"])
            yield f"Late for {name}: {counted(query['late'], 'event')}.{advice}"
    for name, fleet in status.get("clocks", {}).items():
        if faults := sorted(fleet["faults"], key=lambda fault: -fault["seconds"])[:_NAMED_DEVICES]:
            named = (
                f"{each['device']} is {format_duration(round(each['seconds']) * SECOND)} {each['fault']}"
                for each in faults
            )
            counts = f"{fleet['ahead']:,} ahead, {fleet['behind']:,} behind"
            yield f"Clocks of {name}: {counts}. {', '.join(named)}."


def _coverage(status: dict[str, Any]) -> Iterator[str]:
    """Under a saved placement."""
    devices = f" The devices report on their own: {listed(status['elsewhere'])}." * bool(status["elsewhere"])
    yield f"Covers {listed(status['covers'])}.{devices}"
    channels = status["channels"]
    heard = sum(channel["events"] for channel in channels["incoming"].values())
    made, waiting = (
        sum(each[key] for each in channels["outgoing"].values()) for key in ("events", "waiting")
    )
    yield f"Events from devices: {heard:,}. For devices: {made:,}, of which {waiting:,} wait to be sent."
