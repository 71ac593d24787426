"""Fleets of 2,000 meters with network delays, wrong clocks and backlogs, served with no options."""

import itertools
import json
import random
import re
import shlex
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import gridcep
from gridcep.runtime.live.rules import Rules
from tests.fleet.fleets import rows
from tests.fleet.topics import Topics
from tests.runtime.live.rig import at
from tests.services import read_lines, wait_until

README = (Path(__file__).resolve().parents[2] / "README.md").read_text()
METERS = range(2000)
TAMPERED = METERS[::10]
FAST = 1000
# A meter's clock error in seconds.
CLOCKS = {
    "true": lambda meter, chance: 0,
    "within 3 s": lambda meter, chance: chance.uniform(-1.5, 1.5),
    "one fast": lambda meter, chance: 600 * (meter == FAST),
    "backlog": lambda meter, chance: -3 * 3600 * (meter % 50 == 0),
}


def serve_as_in_the_readme(folder, serve, mosquitto, *options):
    (folder / "tamper.sql").write_text(re.search(r"```sql\n(.*?)```", README, re.DOTALL)[1])
    command = re.search(r"^gridcep serve (.*)", README, re.MULTILINE)[1]
    assert "mqtt://localhost:1883/" in command
    command = command.replace("mqtt://localhost:1883/", mosquitto.url(""))
    return serve(*shlex.split(command, comments=True), *options).start()


def publish_tamperings(mosquitto, clock_error):
    """In real time: three events of each meter, 3 s apart, each delayed by up to 50 ms."""
    chance, start, schedule = random.Random(1), time.time(), []
    for meter in METERS:
        phase, error = chance.random(), clock_error(meter, chance)
        kinds = ("cover_open", "reading", "bad_voltage") if meter in TAMPERED else ("reading",) * 3
        for turn, kind in enumerate(kinds):
            moment = start + phase + 3 * turn
            stamp = datetime.fromtimestamp(moment + error, UTC).isoformat()
            schedule.append(
                (moment + chance.uniform(0, 0.05), {"ts": stamp, "meter": f"m{meter}", "kind": kind})
            )
    schedule.sort(key=lambda pair: pair[0])
    for arrival, event in schedule:
        time.sleep(max(0, arrival - time.time()))
        last = mosquitto.publisher().publish(f"meters/{event['meter']}", json.dumps(event), qos=1)
    last.wait_for_publish(60)
    return [event for _, event in schedule]


def check_tamperings(folder, server, events):
    wanted = gridcep.query((folder / "tamper.sql").read_text(), events=events).to_pylist()
    assert len(wanted) == len(TAMPERED) == 200
    wait_until(lambda: len(read_lines(folder / "stdout")) >= len(wanted))
    server.stop()
    assert rows(read_lines(folder / "stdout")) == rows(wanted)
    assert "accepted, 0 rejected, 0 late" in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clocks", "named"),
    [("true", []), ("within 3 s", []), ("one fast", [f"m{FAST}"]), ("backlog", [])],
    ids=list(CLOCKS),
)
def test_the_readmes_command_finds_every_tampering(tmp_path, serve, mosquitto, clocks, named):
    server = serve_as_in_the_readme(tmp_path, serve, mosquitto)
    check_tamperings(tmp_path, server, publish_tamperings(mosquitto, CLOCKS[clocks]))
    assert re.findall(r"(m\d+) is .* ahead of the fleet", server.log) == named


@pytest.mark.slow
def test_the_status_names_the_fast_meter(tmp_path, serve, mosquitto):
    httpx = pytest.importorskip("httpx")
    server = serve_as_in_the_readme(tmp_path, serve, mosquitto, "--http", "127.0.0.1:0")
    events = publish_tamperings(mosquitto, CLOCKS["one fast"])

    def status():
        return httpx.get(f"{server.url}/status", timeout=60).json()

    wait_until(lambda: status()["events"]["events"]["accepted"] == len(events), step=0.2)
    found = status()
    clocks = found["clocks"]["events"]
    assert (found["health"], clocks["devices"], clocks["ahead"]) == ("ok", len(METERS), 1)
    assert clocks["faults"][0] == {
        "device": f"m{FAST}",
        "fault": "ahead",
        "seconds": pytest.approx(600, abs=60),
    }
    check_tamperings(tmp_path, server, events)


READINGS = "CREATE STREAM R (ts TIMESTAMP, meter TEXT, feeder TEXT, kwh BIGINT) TIME ts;\n"


def report(rig, start, errors, spread=5):
    """Every meter sends one reading in the `spread` seconds from `start`. They arrive in ten batches."""
    sent = []
    for part in range(10):
        now = start + spread * (part + 1) / 10
        rig.go_to(now)
        batch = [
            {"ts": at(now + errors[m] - m / 10**5), "meter": f"m{m}", "feeder": f"f{m % 7}", "kwh": 1 + m % 3}
            for m in METERS[part::10]
        ]
        rig.send("R", *batch)
        sent += batch
    return sent


@pytest.mark.parametrize("restart", ["none", "crash", "stop"])
@pytest.mark.parametrize("sender", ["m7", "stranger"])
def test_one_event_from_ahead_silences_nobody(make_rig, sender, restart):
    rig = make_rig(
        READINGS + "CREATE STREAM Silent AS SELECT meter FROM SILENCE OF R PARTITION BY meter FOR 5 MINUTES"
    )
    true = Counter()
    report(rig, 0, true)
    rig.go_to(10)
    rig.send("R", {"ts": at(610), "meter": sender})
    rig.go_to(15)
    if restart != "none":
        getattr(rig, restart)()
        rig.start()
    report(rig, 20, true)
    report(rig, 40, true)
    status = rig.status()
    assert (rig.results("Silent"), rig.set_aside) == ([], [])
    assert (status["health"], status["queries"]["Silent"]["late"]) == ("ok", 0)


SUMS = f"""{READINGS}CREATE STREAM Sums AS SELECT feeder, window_start, sum(kwh) AS kwh
    FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
    GROUP BY feeder, window_start, window_end"""


@pytest.mark.parametrize("fast", [0, FAST + 5], ids=["the first is fast", "another is fast"])
def test_sums_per_feeder_are_those_of_run(make_rig, fast):
    chance, rig = random.Random(2), make_rig(SUMS)
    errors = [600 if meter == fast else chance.uniform(-1.5, 1.5) for meter in METERS]
    sent = [event for start in range(45, 135, 10) for event in report(rig, start, errors, spread=10)]
    # The fast meter's readings wait for their turn.
    rig.go_to(800)
    assert Counter(rig.results("Sums")) == rows(gridcep.query(SUMS, R=sent).to_pylist())
    assert (rig.status()["queries"]["Sums"]["late"], rig.set_aside) == (0, [])


@pytest.mark.parametrize("fast", [0, 30], ids=["the first is fast", "another is fast"])
def test_sums_per_feeder_from_one_message_at_a_time(make_rig, fast):
    chance, broker, sent = random.Random(2), Topics(), []
    rig = make_rig(SUMS, **broker.feeding("R"))
    errors = [600 if meter == fast else chance.uniform(-1.5, 1.5) for meter in range(50)]
    for number in range(400):
        now, meter = 58 + number / 5, number % 50
        rig.go_to(now)
        sent.append(
            {"ts": at(now + errors[meter]), "meter": f"m{meter}", "feeder": f"f{meter % 7}", "kwh": 1}
        )
        broker.waiting.append(sent[-1])
        rig.server.step()
    rig.go_to(800)
    assert rig.set_aside == []
    assert Counter(rig.results("Sums")) == rows(gridcep.query(SUMS, R=sent).to_pylist())


@pytest.mark.parametrize("meters", [1, 3])
@pytest.mark.parametrize("sending", ["together", "one at a time", "with restarts"])
def test_the_repeated_hour_of_autumn_is_two_hours(make_rig, sending, meters):
    sql = f"""{READINGS}CREATE STREAM Hours AS SELECT meter, window_start, sum(kwh) AS kwh
        FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), INTERVAL '1' HOUR))
        GROUP BY meter, window_start, window_end"""
    rig = make_rig(sql)
    rig.crash()
    rig.start(rules=Rules("app.sql", sql, timezone="Europe/Berlin"))
    stamps = [
        f"2025-10-26 {hour:02}:{minute:02}:00" for hour in (1, 2, 2, 3, 4) for minute in (0, 15, 30, 45)
    ]
    events = [{"ts": stamp, "meter": f"m{meter}", "kwh": 1} for stamp in stamps for meter in range(meters)]
    for number, batch in enumerate([events] if sending == "together" else [[each] for each in events]):
        rig.go_to(number / 10)
        rig.send("R", *batch)
        if sending == "with restarts" and number % (2 * meters) == 0:
            rig.stop()
            rig.start()
    first = datetime(2025, 10, 25, 23, tzinfo=UTC)
    hours = itertools.product(range(meters), range(4))
    wanted = [(f"m{meter}", first + timedelta(hours=hour), 4) for meter, hour in hours]
    found = [(meter, datetime.fromisoformat(start), kwh) for meter, start, kwh in rig.results("Hours")]
    assert (sorted(found), rig.set_aside) == (wanted, [])
