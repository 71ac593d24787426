"""What a release stored must still open. `python -m tests.test_saved_formats` writes the samples."""

from pathlib import Path

import gridcep
from gridcep.connectors.topology.network import load_topology
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.placement.fitting import fitted
from tests.events import as_multiset, at, plan_of

SAVED = Path(__file__).parent / "saved"
# It has an operator of every kind.
RULES = Path(__file__).parent / "runtime" / "live" / "saved"
TAMPER = Path(__file__).parents[1] / "examples" / "meter_tamper"


def started_engine():
    engine = gridcep.Engine(RULES / "app.sql", tables={"Meters": RULES / "Meters.csv"})
    play(engine, range(33))
    return engine


def play(engine, seconds):
    for second in seconds:
        event = {"ts": at(second), "id": second, "meter": f"m{second % 3}", "volts": 195 + second * 7 % 40}
        engine.push("Reading", event)
        if second % 7 == 0:
            engine.push("Cover", event)


def later_results(engine):
    results = {name: [] for name in engine.status()["streams"]}
    for name, rows in results.items():
        engine.subscribe(name, lambda table, rows=rows: rows.extend(table.to_pylist()))
    play(engine, range(33, 90))
    engine.advance(at(120))
    return {name: as_multiset(rows) for name, rows in results.items()}


def test_an_engine_goes_on_from_a_snapshot_of_version_1():
    restored = gridcep.Engine(RULES / "app.sql", snapshot=(SAVED / "engine-1.snapshot").read_bytes())
    expected = later_results(started_engine())
    assert all(expected.values())
    # Version 1 had given this match already, since it took one meter's Cover for the time of all.
    expected["Suspected"] = [row for row in expected["Suspected"] if ", 0, 0, 23," not in row]
    assert later_results(restored) == expected


def test_a_placement_of_version_1_still_fits_its_application():
    deployment = Deployment.from_json((SAVED / "placement-1.json").read_text())
    fitted(deployment, plan_of((TAMPER / "app.sql").read_text()))
    assert [end.node for end in deployment.consumers] == ["control"]


if __name__ == "__main__":
    (SAVED / "engine-1.snapshot").write_bytes(started_engine().snapshot())
    placed = place_application(
        plan_of((TAMPER / "app.sql").read_text()), load_topology(TAMPER / "topology.yaml")
    )
    (SAVED / "placement-1.json").write_text(placed.to_json())


CHAINED = """CREATE STREAM R (ts TIMESTAMP, meter TEXT, v BIGINT) TIME ts;
CREATE STREAM Rise AS SELECT * FROM R MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
  MEASURES LAST(U.ts) AS ts PATTERN (A U+) WITHIN INTERVAL '30' SECOND DEFINE U AS v > PREV(v));
CREATE STREAM Rises AS SELECT count(*) AS n
FROM TABLE(TUMBLE(TABLE Rise, DESCRIPTOR(ts), 10 SECONDS)) GROUP BY window_start, window_end;"""


def test_a_match_that_was_open_in_version_1_is_in_time_for_the_window_after_it():
    """The sample has had a@1 = 1, a@2 = 2 and b@15 = 0."""
    engine, counts = gridcep.Engine(CHAINED, snapshot=(SAVED / "chained-1.snapshot").read_bytes()), []
    engine.subscribe("Rises", lambda table: counts.extend(table["n"].to_pylist()))
    engine.push("R", {"ts": at(16), "meter": "a", "v": 0})
    engine.finish()
    assert counts == [1]
