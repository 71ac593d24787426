"""How much longer `simulate` takes than `run`, for a million events on the IEEE European feeder."""

import json
import sys
from pathlib import Path

from benchmarks.measure import BenchmarkError, gridcep_run, run_process
from benchmarks.workloads import OUTPUT, app_file, meter_events

EVENTS = 1_000_000
GRID = Path(__file__).resolve().parents[2] / "shared" / "data" / "topologies" / "ieee_european_lv.json"

APP = """
CREATE STREAM events (ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Tamper AS SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS opened, B.ts AS seen
  PATTERN (A X*? B) WITHIN INTERVAL '2' MINUTE
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage')
QOS latency <= 2000 ms;
"""


def measure():
    """None where the grid's file is absent. The meters are spread over the feeder's 55 loads."""
    if not GRID.exists():
        return None
    app, events = app_file("feeder", APP), meter_events(EVENTS)
    substation = next(
        node["name"] for node in json.loads(GRID.read_text())["nodes"] if node["role"] == "substation"
    )
    topology, report = OUTPUT / "feeder-topology.json", OUTPUT / "feeder-report.json"
    network = {
        "grid": str(GRID),
        "profiles": {
            "load": {"memory": 2_000, "cpu": 0.5},
            "junction": {"memory": 200, "cpu": 0.5},
            "substation": {"memory": 1_000_000, "cpu": 3},
        },
        "link_defaults": {"latency": "1 ms", "jitter": "0.2 ms", "bandwidth": "10 Mbit/s"},
        "producers": {"events": {"role": "load", "key": "meter", "rate": "1000/s"}},
        "consumers": {"Tamper": substation},
    }
    topology.write_text(json.dumps(network))
    run = gridcep_run(app, {"events": events}, repeats=3)
    flags = ["--topology", topology, "--input", f"events={events}", "--report", report, "--format", "csv"]
    simulated = run_process([sys.executable, "-m", "gridcep", "simulate", app, *flags])
    if sorted(run.stdout.splitlines()) != sorted(simulated.stdout.splitlines()):
        raise BenchmarkError("simulate and run disagree")
    return {
        "run_s": run.seconds,
        "simulate_s": simulated.seconds,
        "ratio": simulated.seconds / run.seconds,
        "peak_mb": simulated.peak_mb,
        "timed_share": json.loads(report.read_text())["timed_events"] / EVENTS,
    }


def describe(figures):
    return (
        f"{EVENTS:,} events on 907 buses: {figures['simulate_s']:.1f} s, "
        f"{figures['ratio']:.0f}x run (target: 60x), "
        f"{figures['peak_mb']:.0f} MB (target: 1,000); {figures['timed_share']:.1%} of the events timed"
    )


if __name__ == "__main__":
    print(describe(measure()))
