"""A pattern that is bound by the matcher, on one thread and on more: `python -m benchmarks.threads`."""

import argparse
import json
import time

import numpy as np
import pyarrow as pa

import gridcep

KEYS = 400
# Twenty attempts are open for each key, and no shortcut knows the tangent.
SQL = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY sensor ORDER BY ts MEASURES A.ts AS began, B.ts AS ended
  PATTERN (A X*? B) WITHIN INTERVAL '8' SECOND DEFINE B AS tan(B.v / A.v) > 1000)"""


def measure(rows, threads, repeats=3):
    """The best time of each, taken in turns."""
    chance = np.random.default_rng(0)
    moments = pa.array(np.arange(rows)).cast(pa.timestamp("ms"))
    events = pa.table({"ts": moments, "sensor": chance.integers(0, KEYS, rows), "v": 1 + chance.random(rows)})
    seconds, results = {1: [], threads: []}, {}
    for count in [*seconds] * repeats:
        pa.set_cpu_count(count)
        began = time.perf_counter()
        results[count] = gridcep.query(SQL, events=events)
        seconds[count].append(time.perf_counter() - began)
    return {
        "matches": results[1].num_rows,
        "same_results": results[1].equals(results[threads]),
        "seconds": {count: min(times) for count, times in seconds.items()},
        "speedup": min(seconds[1]) / min(seconds[threads]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    figures = measure(arguments.rows, arguments.threads)
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    for count, seconds in figures["seconds"].items():
        print(f"{count} thread{'s' * (count > 1)}: {seconds:.2f} s")
    agreement = "the same" if figures["same_results"] else "NOT the same"
    print(f"{figures['speedup']:.2f} times as fast; {figures['matches']:,} matches, {agreement} in both")


if __name__ == "__main__":
    main()
