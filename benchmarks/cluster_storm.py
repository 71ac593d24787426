"""Urgent alerts through a Ray worker that routine work overloads: `python -m benchmarks.cluster_storm`.

`gridcep deploy` follows two files. One holds more readings than its matcher can get through meanwhile;
alarms are appended to the other, and timed until their alert is in the output file. Both rules run on
one worker, and their events enter at another. It runs with the rules' QoS, and again without.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from gridcep.runtime.cluster.isolation import isolate_this_process
from tests.services import GRIDCEP, wait_until

BOUND_MS = 200
READINGS, METERS = 600_000, 20
ALERTS_PER_SECOND = 20
START_MS = 1_767_225_600_000

APP = """
CREATE STREAM Alarm (ts TIMESTAMP, meter BIGINT, kind TEXT) TIME ts;
CREATE STREAM Reading (ts TIMESTAMP, meter BIGINT, voltage DOUBLE) TIME ts;

CREATE STREAM Sag AS SELECT * FROM Reading MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES B.ts AS sagged AFTER MATCH SKIP TO NEXT ROW
  PATTERN (A X*? B) WITHIN INTERVAL '1' MINUTE DEFINE B AS B.voltage < 0.85 * A.voltage) {routine};

CREATE STREAM Urgent AS SELECT meter
FROM SEQUENCE (Alarm c WHERE c.kind = 'cover_open', Alarm v WHERE v.kind = 'bad_voltage')
PARTITION BY meter WITHIN 2 MINUTES {urgent};
"""
WITH_QOS = APP.format(routine="QOS priority = 7", urgent=f"QOS priority = 1 AND latency <= {BOUND_MS} ms")
WITHOUT_QOS = APP.format(routine="", urgent="")


def readings():
    voltages = np.random.default_rng(1).normal(230, 3.5, READINGS).round(1).tolist()
    rows = ({"ts": START_MS + n, "meter": n % METERS, "voltage": volts} for n, volts in enumerate(voltages))
    return "".join(json.dumps(row) + "\n" for row in rows)


def alarm(number):
    """The third event moves time past the pair."""
    kinds = enumerate(["cover_open", "bad_voltage", "heartbeat"])
    rows = ({"ts": START_MS + 10 * number + offset, "meter": number, "kind": kind} for offset, kind in kinds)
    return "".join(json.dumps(row) + "\n" for row in rows)


def time_alerts(folder, count):
    """In milliseconds. Alarms are sent on time, whether or not the alerts before them have come."""
    sent, latencies, rest = [], [], b""
    with (folder / "alarms.jsonl").open("a") as alarms, (folder / "alerts.jsonl").open("rb") as alerts:
        began = time.monotonic()
        while len(latencies) < count:
            now = time.monotonic()
            assert now < began + 300, "alerts are missing"
            if len(sent) < count and now >= began + len(sent) / ALERTS_PER_SECOND:
                print(alarm(len(sent)), end="", file=alarms, flush=True)
                sent.append(now)
            *lines, rest = (rest + alerts.read()).split(b"\n")
            latencies += [1_000 * (now - sent[json.loads(line)["meter"]]) for line in lines]
            time.sleep(0.001)
    return latencies


def run(sql, seconds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.sql").write_text(sql)
        for empty in ("alarms.jsonl", "readings.jsonl"):
            (folder / empty).touch()
        inputs = ["-i", "Alarm=file:alarms.jsonl", "-i", "Reading=file:readings.jsonl"]
        flags = ["--ray", "local", "--workers", "2", "--state", "state", "-o", "Urgent=alerts.jsonl", *inputs]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([*GRIDCEP, "deploy", "app.sql", *flags], cwd=folder, stderr=log)
        try:
            wait_until(lambda: "ready" in (folder / "log").read_text() or process.poll(), 200)
            assert process.poll() is None, (folder / "log").read_text()
            (folder / "readings.jsonl").write_text(readings())
            began = time.monotonic()
            latencies = time_alerts(folder, ALERTS_PER_SECOND * seconds)
            status = json.loads((folder / "state" / "deployment.json").read_text())
            took = time.monotonic() - began
        finally:
            process.terminate()
            process.wait()
    matched = status["units"]["Sag.match"]["processed"]
    return {
        "median_ms": float(np.median(latencies)),
        "p99_ms": float(np.percentile(latencies, 99)),
        "readings_per_s": matched / took,
        "overloaded_throughout": matched < READINGS,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    isolate_this_process()
    rows = {"with QoS": run(WITH_QOS, arguments.seconds), "without": run(WITHOUT_QOS, arguments.seconds)}
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    for name, row in rows.items():
        print(f"{name:9}", *(f"{key} {value:,.0f}" for key, value in row.items()), sep="  ")
    ratio = rows["without"]["p99_ms"] / rows["with QoS"]["p99_ms"]
    print(f"The p99 is {ratio:.1f}x lower with QoS. The bound is {BOUND_MS} ms.")


if __name__ == "__main__":
    main()
