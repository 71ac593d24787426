"""The first release's operator state is imported, also of the kinds that no driver's sample has.

That release wrote the sample, by `started().snapshot()`.
"""

import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import gridcep

SAMPLE = Path(__file__).resolve().parent / "saved/operators-1.snapshot"
SQL = """
CREATE STREAM R (ts TIMESTAMP, meter TEXT, phase TEXT, v BIGINT) TIME ts;
CREATE CONTEXT High PARTITION BY meter OPENED BY R WHERE v > 6 FOR 30 SECONDS;
CREATE STREAM Phases AS SELECT meter, state, raised_at, n, middle FROM ALARM (R) PARTITION BY meter
  RAISE WHEN ANY phase HAS v > 6 FOR 9 SECONDS CLEAR WHEN EVERY phase HAS v < 7 FOR 5 SECONDS
  MEASURES count(DISTINCT v) AS n, median(v) AS middle;
CREATE STREAM Sessions AS SELECT meter, window_start, listagg(phase) AS phases, max(phase) AS top,
  stddev_pop(v) AS spread, sum(v) AS total, listagg(DISTINCT phase) AS seen
  FROM TABLE(SESSION(TABLE R PARTITION BY meter, DESCRIPTOR(ts), 12 SECONDS)) GROUP BY meter, window_start;
CREATE STREAM Fives AS SELECT meter, window_start, min_by(phase, v) AS lowest
  FROM TABLE(TUMBLE(TABLE R PARTITION BY meter, DESCRIPTOR(ts), 5 EVENTS)) GROUP BY meter, window_start;
CREATE STREAM Inside AS SELECT meter, ts, context_start FROM R DURING High;
CREATE STREAM Top AS SELECT meter, v FROM R ORDER BY v DESC, ts LIMIT 30;
"""
_chance, _start = random.Random(4), datetime(2026, 1, 1, tzinfo=UTC)
EVENTS = [
    {
        "ts": _start + timedelta(seconds=second),
        "meter": f"m{_chance.randrange(8)}",
        "phase": _chance.choice("ABC"),
        "v": _chance.randrange(10),
    }
    for second in range(240)
]

pytestmark = pytest.mark.filterwarnings("ignore:Top gives no result")


def started():
    engine = gridcep.Engine(SQL)
    engine.push("R", EVENTS[:120])
    return engine


def later_results(engine):
    results = defaultdict(Counter)
    for name in ("Phases", "Sessions", "Fives", "Inside", "Top"):
        engine.subscribe(name, lambda table, name=name: results[name].update(map(str, table.to_pylist())))
    # Versions differ in how soon they give the results of the last moments.
    engine.advance(EVENTS[120]["ts"])
    results.clear()
    engine.push("R", EVENTS[120:])
    engine.advance(_start + timedelta(hours=1))
    engine.finish()
    return results


def test_it_goes_on_as_if_this_version_had_had_all_events():
    restored = gridcep.Engine(SQL, snapshot=SAMPLE.read_bytes())
    assert not restored.status()["reset"]
    expected = later_results(started())
    assert len(expected) == 5 and later_results(restored) == expected
