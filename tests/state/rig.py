"""One application with state of every kind, and the same events for every way to run it."""

import hashlib
import random
from functools import cache, cached_property
from pathlib import Path

import gridcep
from gridcep.plan import rewrites
from gridcep.plan.stage import Stage
from tests.events import as_multiset, at

HERE = Path(__file__).resolve().parent
SQL = (HERE / "app.sql").read_text()
PLACES = HERE / "Places.csv"
# Nothing then asks for evidence.
PLAIN = SQL.partition("CREATE STREAM Reasons")[0]


def _events():
    chance = random.Random(3)
    for second in range(0, 300, 2):
        place = f"p{chance.randrange(4)}"
        yield "Voltage", {"ts": at(second), "place": place, "voltage": chance.choice([190.5, 205.0, 230.5])}
        if second % 10 == 0:
            yield "Cover", {"ts": at(second + 1), "meter": f"m{second}", "place": f"p{chance.randrange(4)}"}


EVENTS = list(_events())
FIRST, SECOND = EVENTS[:92], EVENTS[92:]


def salt_ids(monkeypatch):
    """All plans from now on have other ids."""
    plain = Stage.id.func
    salted = cached_property(lambda stage: hashlib.sha1(plain(stage).encode()).hexdigest())
    salted.__set_name__(Stage, "id")
    monkeypatch.setattr(Stage, "id", salted)


def drop_pass(monkeypatch, name):
    """All plans from now on go without one of the planner's rewrites."""
    monkeypatch.setattr(rewrites, "PASSES", [each for each in rewrites.PASSES if each.__name__ != name])


def by_stream(events):
    found = {"Cover": [], "Voltage": []}
    for stream, event in events:
        found[stream].append(event | {"ts": event["ts"].isoformat()})
    return found


@cache
def snapshot_of(sql):
    return started(sql).snapshot()


@cache
def steady_results(sql):
    return later_results(started(sql))


def started(sql):
    engine = gridcep.Engine(sql, tables={"Places": PLACES})
    for stream, events in by_stream(FIRST).items():
        engine.push(stream, events)
    return engine


def later_results(engine):
    results = {name: [] for name in engine.status()["streams"]}
    for name, rows in results.items():
        engine.subscribe(name, lambda table, rows=rows: rows.extend(table.to_pylist()))
    for stream, events in by_stream(SECOND).items():
        engine.push(stream, events)
    engine.advance(at(600))
    engine.finish()
    return {name: as_multiset(rows) for name, rows in results.items()}
