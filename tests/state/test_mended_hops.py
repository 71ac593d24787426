"""Days can be short, so a window of hours may overlap the next although it is no longer than the slide."""

from datetime import UTC, datetime, timedelta

import pytest

import gridcep
from tests.state.rig import HERE

EVENTS = "CREATE STREAM E (ts TIMESTAMP, k TEXT) TIME ts;"
# saved/hops.snapshot is of the first release, in Europe/Berlin, after the event (2026-03-01T12:00Z, 'a').
COUNTED = f"""{EVENTS}
CREATE STREAM One AS SELECT * FROM TABLE(HOP(TABLE E, DESCRIPTOR(ts), 1 DAY, 24 HOURS));
CREATE STREAM Two AS SELECT * FROM TABLE(HOP(TABLE E, DESCRIPTOR(ts), 1 DAY, 48 HOURS));
CREATE STREAM Ones AS SELECT k, count(*) AS n FROM One GROUP BY k;
CREATE STREAM Twos AS SELECT k, count(*) AS n FROM Two GROUP BY k;
"""


def windows(lengths, zone, moments, grouping=""):
    hops = f"TABLE(HOP(TABLE E, DESCRIPTOR(ts), {lengths}))"
    events = [{"ts": moment, "k": str(moment)} for moment in moments]
    sql = f"{EVENTS} SELECT k, window_start, window_end FROM {hops} {grouping}"
    return sorted(gridcep.query(sql, timezone=zone, E=events).to_pylist(), key=repr)


def test_an_event_after_a_short_day_lies_in_two_windows():
    found = windows("1 DAY, 24 HOURS", "Europe/Berlin", [datetime(2026, 3, 29, 22, 15, tzinfo=UTC)])
    assert [row["window_start"].day for row in found] == [29, 30]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Antarctica/Troll", "Australia/Lord_Howe"])
@pytest.mark.parametrize(
    "lengths",
    ["1 DAY, 24 HOURS", "1 DAY, 23 HOURS", "1 DAY, 48 HOURS", "2 DAYS, 48 HOURS, 1 HOUR", "1 DAY, 2 DAYS"],
)
def test_the_windows_are_those_of_group_by(zone, lengths):
    changes = [datetime(2026, *day, tzinfo=UTC) for day in ((3, 28), (10, 3), (10, 24))]
    moments = [start + timedelta(minutes=25 * step) for start in changes for step in range(200)]
    grouping = "GROUP BY k, window_start, window_end"
    assert windows(lengths, zone, moments) == windows(lengths, zone, moments, grouping)


@pytest.mark.filterwarnings("error", "ignore:.*gives no result while its input is live")
def test_the_released_state_behind_a_mended_hop_is_found():
    saved, counts = (HERE / "saved" / "hops.snapshot").read_bytes(), []
    engine = gridcep.Engine(COUNTED, timezone="Europe/Berlin", snapshot=saved)
    for query in ("Ones", "Twos"):
        engine.subscribe(query, lambda table: counts.extend(table["n"].to_pylist()))
    engine.push("E", {"ts": "2026-03-29T22:15:00Z", "k": "a"})
    engine.finish()
    assert sorted(counts) == [1 + 2, 2 + 3]
