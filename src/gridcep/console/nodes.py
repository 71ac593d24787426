"""The figures of all nodes of a placement as one status, for the console of any of them."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from gridcep.console.readings import Json
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.live.server import Server

SURVEY_SECONDS = 1.0
# A node's figures are left out once they are this old.
_OLDEST_SECONDS = 15


async def survey(server: Server) -> None:
    """Gives the other nodes a moment to send their status."""
    if isinstance(server, RegionServer):
        await asyncio.wait([asyncio.wrap_future(server.survey())], timeout=SURVEY_SECONDS)


def merged(own: Json) -> Json:
    """`covers` and `elsewhere` then say which nodes have answered, and which have not."""
    if not own.get("nodes"):
        return own | {"nodes": None}
    fresh = {n: each for n, each in own["nodes"].items() if each and each["age_seconds"] < _OLDEST_SECONDS}
    others = list({tuple(status["covers"]): status for status in fresh.values()}.values())
    statuses, covers = [own, *others], sorted({*own["covers"], *fresh})
    engines = [status["engine"] for status in statuses]
    engine = own["engine"] | {
        "units": {name: unit for each in engines for name, unit in each["units"].items()},
        "sources": _by_name(engines, "sources", "events"),
        # Every consumer of a query gets the same results.
        "streams": {name: query for each in reversed(engines) for name, query in each["streams"].items()},
        "violations": sorted((v for each in engines for v in each["violations"]), key=lambda v: v["time"]),
        "shed": sum(each["shed"] for each in engines),
    }
    clocks = {
        f"{stream} on {', '.join(status['covers'])}": fleet
        for status in statuses
        for stream, fleet in status["clocks"].items()
    }
    last_minute = Counter[str]()
    for status in statuses:
        last_minute.update(status["last_minute"])
    incoming = {n: each for n, each in own["channels"]["incoming"].items() if each["from"] not in covers}
    return own | {
        "covers": covers,
        "elsewhere": [node for node in own["elsewhere"] if node not in covers],
        "channels": own["channels"] | {"incoming": incoming},
        "engine": engine,
        "clocks": clocks,
        "last_minute": dict(last_minute),
        "events": _by_name(statuses, "events", "late", "rejected", "duplicate"),
        "queries": _by_name(statuses, "queries", "late", "dropped", "failed_keys"),
        "supervisor": next(filter(None, (status["supervisor"] for status in statuses)), None),
        "nodes": [_row(node, own if node in own["covers"] else own["nodes"][node]) for node in _all(own)],
    }


def _all(own: Json) -> list[str]:
    return sorted([*own["covers"], *own["nodes"]])


def _by_name(statuses: Iterable[Json], section: str, *counts: str) -> dict[str, Json]:
    """Counts add up. Of anything else, the first that is not empty stands."""
    found: dict[str, Json] = {}
    for status in statuses:
        for name, entry in status[section].items():
            before = found.get(name, {})
            sums = {key: before.get(key, 0) + entry.get(key, 0) for key in counts}
            found[name] = entry | {key: value for key, value in before.items() if value} | sums
    return found


def _row(node: str, status: Json | None) -> Json:
    if status is None or status.get("age_seconds", 0) >= _OLDEST_SECONDS:
        return {"name": node, "health": None, "problems": []}
    problems = [*filter(None, [status["stalled"]]), *status["problems"]]
    return {"name": node, "health": status["health"], "problems": problems}
