"""Meters whose whole files are published one after another, so that time starts again with each."""

import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import gridcep
from tests.services import read_lines, wait_until

RULES = """
CREATE STREAM R (ts TIMESTAMP, meter TEXT, kwh DOUBLE) TIME ts {options};
CREATE STREAM Spikes AS SELECT * FROM R MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES Low.ts AS low, High.ts AS high
  PATTERN (Low Other*? High) WITHIN INTERVAL '2' HOUR DEFINE Low AS kwh < 0.1, High AS kwh > 0.5);
CREATE STREAM Peaks AS SELECT * FROM R MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES A.ts AS began, count(*) AS n
  PATTERN (A Up{{3,}} Down) WITHIN INTERVAL '6' HOUR DEFINE Up AS kwh > PREV(kwh), Down AS kwh < PREV(kwh));
CREATE STREAM Days AS SELECT meter, window_start, count(*) AS n, round(sum(kwh), 6) AS kwh
FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), INTERVAL '1' DAY)) GROUP BY meter, window_start, window_end;
"""
QUERIES = ("Spikes", "Peaks", "Days")
ONE_TOPIC, OWN_TOPICS = "meters/all", "meters/{meter}"


def generated():
    """Half-hourly readings with a few gaps. The last meter stops early."""
    chance, start = random.Random(3), datetime(2013, 1, 1, tzinfo=UTC)
    for meter, days in enumerate((20, 20, 20, 16)):
        for number in range(48 * days):
            if chance.random() > 0.002:
                yield f"m{meter}", start + timedelta(minutes=30 * number), round(chance.expovariate(4), 3)


def comparable(results):
    times = ("low", "high", "began", "window_start")
    return Counter(
        tuple(datetime.fromisoformat(str(value)) if name in times else value for name, value in row.items())
        for row in results
    )


def check_files_in_turn(folder, serve, mosquitto, readings, options, topic):
    sql = RULES.format(options=options)
    events = [{"ts": moment.isoformat(), "meter": meter, "kwh": kwh} for meter, moment, kwh in readings]
    wanted = {name: comparable(gridcep.query(sql, select=name, R=events).to_pylist()) for name in QUERIES}
    last_days = {row[0]: row for row in sorted(wanted["Days"])}
    wanted["Days"] -= Counter(last_days.values())
    assert len(last_days) == 4 and all(wanted.values())

    (folder / "app.sql").write_text(sql)
    outputs = [part for name in QUERIES for part in ("--output", f"{name}={name}.jsonl")]
    server = serve(
        "app.sql", "--input", f"R={mosquitto.url('meters/+')}", *outputs, "--state", "state"
    ).start()
    for meter in last_days:
        mosquitto.publish(topic.format(meter=meter), [event for event in events if event["meter"] == meter])
    # The broker keeps the order, so this message's rejection shows that all before it have been read.
    mosquitto.publish(topic.format(meter=meter), [json.dumps({"ts": "the end"}).encode()])
    wait_until(lambda: "the end" in server.log or "late event" in server.log)
    server.stop()

    assert f" {len(events):,} accepted, 1 rejected, 0 late" in server.log
    for name in QUERIES:
        found = comparable(read_lines(folder / f"{name}.jsonl"))
        assert (name, wanted[name] - found) == (name, {})
        # A last day closes if its meter is quiet for long enough.
        assert (name, found - wanted[name] - Counter(last_days.values())) == (name, {})


@pytest.mark.slow
@pytest.mark.parametrize("topic", [ONE_TOPIC, OWN_TOPICS])
@pytest.mark.parametrize("options", ["", "PRODUCER meter"])
def test_generated_meters(tmp_path, serve, mosquitto, options, topic):
    check_files_in_turn(tmp_path, serve, mosquitto, generated(), options, topic)
