"""Wrong clocks and delays at awkward moments: at the start, across a restart, and inside a feeder."""

import random

import pytest

import gridcep
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.live.rig import at

STREAM = "CREATE STREAM R (ts TIMESTAMP, meter TEXT, feeder TEXT) TIME ts %s;"
SILENT = "CREATE STREAM Silent AS SELECT meter FROM SILENCE OF R PARTITION BY meter FOR %d SECONDS;"
FAULTS = "CREATE STREAM Faults AS SELECT device, fault FROM ClockFaults;"


def send(rig, second, errors):
    rig.go_to(second)
    for number, error in enumerate(errors):
        rig.send("R", {"ts": at(second + error), "meter": f"m{number}", "feeder": f"f{number % 2}"})


@pytest.mark.parametrize(
    "errors", [[100, -300, 700, -40, 2000], [3600, 3600, 3600, 0, 0], [600, 0, 0, 0, -600]]
)
def test_a_backlog_after_a_restart_makes_no_device_silent_and_no_clock_wrong(make_rig, errors):
    rig = make_rig(STREAM % "PRODUCER meter" + SILENT % 120 + FAULTS)
    for second in (0, 60):
        send(rig, second, errors)
    rig.go_to(70)
    named = rig.results("Faults")
    rig.stop()
    rig.now += 100_000_000
    rig.start()
    send(rig, 170, [error - 50 for error in errors])
    for second in (180, 240):
        send(rig, second, errors)
    assert (rig.results("Silent"), rig.results("Faults"), rig.set_aside) == ([], named, [])


def test_a_delay_is_not_taken_for_a_fast_clock(make_rig):
    chance, rig = (
        random.Random(1),
        make_rig(STREAM % "PRODUCER meter LATENESS 1 MINUTE" + SILENT % 200 + FAULTS),
    )
    sent = ((60 * turn + chance.uniform(0, 30), 60 * turn, f"m{n}") for n in range(20) for turn in range(3))
    for arrival, second, meter in sorted(sent):
        rig.go_to(arrival)
        rig.send("R", {"ts": at(second), "meter": meter})
    assert (rig.results("Faults"), rig.status()["clocks"]["R"]["ahead"]) == ([], 0)


def test_a_fast_meter_closes_no_window_of_its_feeder(make_rig):
    counts = """CREATE STREAM Counts AS SELECT feeder, window_start, count(*) AS n
        FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), 20 SECONDS)) GROUP BY feeder, window_start;"""
    rig = make_rig(STREAM % "" + counts)
    for second in range(0, 70, 5):
        send(rig, second, [30, *[0] * 19])
    assert rig.set_aside == []
    assert [n for feeder, _, n in rig.results("Counts") if feeder == "f0"] == [36, 38, 40]


def test_without_an_idle_limit_the_fleets_events_make_a_device_silent(make_rig):
    rig = make_rig(STREAM % "" + SILENT % 25, timing=Timing(None))
    for second in range(0, 50, 5):
        send(rig, second, [0, 0, 600, 0][: 4 if second < 20 else 3])
    assert rig.results("Silent") == [("m3",)]


def test_an_engine_reports_that_most_devices_have_stopped():
    engine, silent = gridcep.Engine(STREAM % "" + SILENT % 300), []
    engine.subscribe("Silent", lambda table: silent.extend(table["meter"].to_pylist()))
    for meter in "abcd":
        engine.push("R", {"ts": at(0), "meter": meter})
    for minute in range(15):
        engine.push("R", {"ts": at(60 * minute), "meter": "e"})
    assert sorted(silent) == list("abcd")
