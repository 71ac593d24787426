"""The worked example of docs/time.md gives the results in its tables, at the times given there."""

import re
from pathlib import Path

import pytest

from tests.runtime.live.rig import at, seconds
from tests.services import read_lines

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "time.md").read_text()
RULES, REPAIR = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
PLAIN, BATCHED = (
    re.findall(r"^\| (\d+:\d\d) \| `(.*?)` \|", table, re.MULTILINE)
    for table in PAGE.split("| Comes at |")[1:]
)


def readings():
    """Each with the second of its arrival."""
    for now in range(0, 200, 10):
        meters = {"m1": 20 <= now < 50, "m2": False, "m3": now >= 20, "m4": now >= 50}
        for meter, is_low in meters.items():
            if meter != "m2" or now <= 80:
                stamp = at(now + 600 if meter == "m3" else now)
                arrival = 80 if meter == "m4" and 30 < now < 80 else now
                yield arrival, {"ts": stamp, "meter": meter, "volts": 200 if is_low else 230}


def clock(second):
    return "{}:{:02}".format(*divmod(int(second), 60))


def spelled(row):
    values = [row.pop("_stream"), *row.values()]
    return " ".join(clock(seconds(v)) if str(v).startswith("2026-") else str(v) for v in values)


def play(rig, until):
    """Each result, with the second in which it came."""
    came = []
    for second in range(until + 1):
        rig.go_to(second)
        if events := [event for arrival, event in readings() if arrival == second]:
            rig.send("Reading", *events)
        came += [(clock(second), spelled(row)) for row in read_lines(rig.folder / "out.jsonl")[len(came) :]]
    return came


@pytest.mark.parametrize(
    ("clause", "table", "until", "late"),
    [
        ("", PLAIN, 175, {"Sag": 0, "Silent": 2, "Total": 2}),
        (" DELIVERED WITHIN 1 MINUTE", BATCHED, 195, {"Sag": 0, "Silent": 0, "Total": 0}),
    ],
    ids=["plain", "batched"],
)
def test_results_come_when_the_table_says(make_rig, clause, table, until, late):
    rig = make_rig(RULES.replace("PRODUCER meter", "PRODUCER meter" + clause))
    assert play(rig, until) == table
    assert {name: query["late"] for name, query in rig.status()["queries"].items()} == late


def test_the_late_readings_and_the_fast_clock_are_named_as_shown(make_rig):
    rig = make_rig(RULES + REPAIR)
    [(second, result)] = [each for each in play(rig, 80) if "Repair" in each[1]]
    assert f"`{result}` at {second}" in PAGE
    assert len(rig.set_aside) == 2
    assert f"\n{rig.set_aside[0]['cause']}\n" in PAGE
