"""A small device's peak memory under load: with its link up, with it down, and recovering from a kill.

The device matches a pattern over 10,000 meters and also sends on every reading, so all of its input
crosses the channel. It reads a growing file as fast as it can.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import BenchmarkError
from tests.services import GRIDCEP, Mosquitto, Serve, wait_until

LIMIT_MB = 150
_METERS = 10_000
_APP = """
CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Everything AS SELECT ts, meter, voltage FROM Reading;
CREATE STREAM Sag AS SELECT * FROM Reading MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES B.ts AS seen
  PATTERN (A B) WITHIN INTERVAL '1' MINUTE DEFINE A AS voltage > 225, B AS voltage < 207);
"""
_TOPOLOGY = """
nodes: {device: {memory: 1000000}, control: {memory: 1000000}}
links: [{a: device, b: control, latency: 20 ms}]
producers: {Reading: device}
consumers: {Everything: control, Sag: control}
"""


def measure(events: int = 600_000) -> dict[str, Any]:
    """A third of the events meets each condition. Needs Linux and Mosquitto."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        broker = Mosquitto(folder).start()
        device, control = _nodes(folder, broker)
        try:
            return _drive(folder, broker, device, control, events // 3)
        finally:
            device.kill()
            control.kill()
            broker.stop()


def _nodes(folder: Path, broker: Mosquitto) -> tuple[Serve, Serve]:
    (folder / "app.sql").write_text(_APP)
    (folder / "topology.yaml").write_text(_TOPOLOGY)
    (folder / "readings.jsonl").touch()
    place = ["place", "app.sql", "--topology", "topology.yaml", "--save", "placed.json"]
    subprocess.run([*GRIDCEP, *place], cwd=folder, check=True, capture_output=True)
    common = ["app.sql", "--placement", "placed.json", "--broker", broker.url("grid"), "--idle", "inf"]
    outputs = ["--output", "Everything=everything.jsonl", "--output", "Sag=sag.jsonl"]
    return (
        Serve(folder, *common, "--node", "device", "--state", "device", "--input", "Reading=readings.jsonl"),
        Serve(folder, *common, "--node", "control", "--state", "control", *outputs),
    )


def _drive(folder: Path, broker: Mosquitto, device: Serve, control: Serve, third: int) -> dict[str, Any]:
    results = folder / "everything.jsonl"
    control.start()
    device.start()
    peaks = {"idle": _peak_mb(device)}

    parts = [_readings(first, third) for first in (0, third, 2 * third)]
    started = time.perf_counter()
    _append(folder, parts[0])
    wait_until(lambda: _count_lines(results) >= third, 600, 0.1)
    rate = third / (time.perf_counter() - started)
    peaks["link_up"] = _peak_mb(device)

    broker.stop()
    sent = _spool_end(folder)
    _append(folder, parts[1])
    # The columns of a reading take more than 30 bytes.
    wait_until(lambda: _spool_end(folder) > sent + 30 * third, 600, 0.1)
    _append(folder, parts[2])
    time.sleep(0.5)
    peaks["link_down"], spooled = _peak_mb(device), (_spool_end(folder) - sent) / 1e6

    device.kill()
    broker.start()
    device.start()
    wait_until(lambda: _count_lines(results) >= 3 * third, 600, 0.1)
    peaks["recovering"] = _peak_mb(device)
    device.stop()
    control.stop()
    if not _count_lines(results) == len(set(results.read_bytes().splitlines())) == 3 * third:
        raise BenchmarkError("The control node did not get every reading exactly once.")
    return {
        "device_peak_mb": max(peaks.values()),
        "limit_mb": LIMIT_MB,
        "peak_mb_by_phase": peaks,
        "events": 3 * third,
        "events_per_s": rate,
        "spooled_mb": spooled,
    }


def _readings(first: int, count: int) -> bytes:
    line = '{"ts": %d, "meter": "m%d", "voltage": %d}\n'
    numbers = range(first, first + count)
    rows = ((1_700_000_000_000 + n, n % _METERS, 200 if n % 97 == 0 else 230) for n in numbers)
    return "".join(line % row for row in rows).encode()


def _append(folder: Path, data: bytes) -> None:
    with (folder / "readings.jsonl").open("ab") as file:
        file.write(data)


def _count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n")


def _spool_end(folder: Path) -> int:
    """All the bytes that the device has ever spooled. A segment is named by the offset at which it begins."""
    last = (max(spool.iterdir()) for spool in (folder / "device" / "spool").iterdir())
    return sum(int(segment.stem) + segment.stat().st_size for segment in last)


def _peak_mb(server: Serve) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=600_000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    figures = measure(arguments.events)
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    for phase, megabytes in figures["peak_mb_by_phase"].items():
        print(f"Peak memory, {phase.replace('_', ' '):<12}{megabytes:8.0f} MB   (limit {LIMIT_MB})")
    print(f"Output kept on disk      {figures['spooled_mb']:8.0f} MB")
    print(f"Across the broker        {figures['events_per_s']:8,.0f} events/s")


if __name__ == "__main__":
    main()
