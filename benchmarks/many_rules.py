"""A thousand threshold and sequence rules on one stream, against one such rule.

The rules take turns among four kinds: a threshold or a sequence, for one meter or for all. No two are alike.
"One rule" is the mean of a run with the first of each kind.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean

from benchmarks import workloads
from benchmarks.measure import BenchmarkError, Row, Scale
from gridcep.cli.file_options import FileFlags
from gridcep.cli.job_options import open_job
from gridcep.runtime.job import run_embedded

RULES = 1_000
LIMIT = 50
_STREAM = "CREATE STREAM events (ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE) TIME ts;"
_SEQUENCE = """SELECT meter, c.ts AS opened, v.ts AS seen
FROM SEQUENCE (events c WHERE kind = 'cover_open'{only}, events v WHERE voltage < {limit:.2f}{only})
PARTITION BY meter WITHIN 2 MINUTES"""
_KINDS = 4


@dataclass(frozen=True)
class _Run:
    # From the text and the file to the last result.
    seconds: float
    # With the plan made and the events in memory.
    engine_seconds: float
    results: Counter


def rule(number: int) -> str:
    step, only = number // _KINDS, f" AND meter = 'm{number:05}'"
    query = (
        f"SELECT ts, voltage FROM events WHERE voltage < {200 + step % 10}{only}",
        f"SELECT ts, meter, voltage FROM events WHERE voltage > {238 + step / 50:.2f}",
        _SEQUENCE.format(only=only, limit=200 + step % 10),
        _SEQUENCE.format(only="", limit=176 - step / 50),
    )[number % _KINDS]
    return f"CREATE STREAM Rule{number} AS {query};"


def app_file(numbers: range) -> Path:
    return workloads.app_file("many-rules", "\n".join([_STREAM, *map(rule, numbers)]))


def _measure(numbers: range, events: Path, repeats: int) -> _Run:
    app = app_file(numbers)
    results: Counter = Counter()

    def job():
        return open_job(app, [f"events={events}"], None, FileFlags(*[None] * 7), "UTC")

    def run(plan, arrivals) -> float:
        results.clear()
        started = time.perf_counter()
        run_embedded(plan, arrivals, lambda query, batch: results.update({query.name: batch.num_rows}))
        return time.perf_counter() - started

    def whole() -> float:
        started = time.perf_counter()
        job().run(run)
        return time.perf_counter() - started

    seconds = min(whole() for _ in range(repeats))
    plan, arrivals = job().run(lambda plan, arrivals: (plan, list(arrivals)))
    return _Run(seconds, min(run(plan, iter(arrivals)) for _ in range(repeats)), results)


def rows(scale: Scale) -> list[Row]:
    """Timed inside this process, so that starting Python does not flatter the ratio."""
    events = workloads.meter_events(scale.rows)
    singles = [_measure(range(kind, kind + 1), events, scale.repeats) for kind in range(_KINDS)]
    many = _measure(range(RULES), events, scale.repeats)
    for kind, single in enumerate(singles):
        if single.results[f"Rule{kind}"] != many.results[f"Rule{kind}"]:
            raise BenchmarkError(f"Rule{kind} gives other results among {RULES} rules than alone.")
    one, one_engine = mean(run.seconds for run in singles), mean(run.engine_seconds for run in singles)
    details = {
        "one_s": one,
        "many_s": many.seconds,
        "one_engine_s": one_engine,
        "many_engine_s": many.engine_seconds,
        "engine_ratio": many.engine_seconds / one_engine,
        "results": many.results.total(),
    }
    return [Row(f"{RULES:,} rules on one stream", many.seconds / one, LIMIT, "x one rule", details=details)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Scale.rows)
    parser.add_argument("--repeats", type=int, default=Scale.repeats)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    (row,) = rows(Scale(options.rows, options.repeats))
    if options.json:
        print(json.dumps(asdict(row)))
        return
    print(f"{row.name}: {row.value:.1f} {row.unit} (target: at most {row.limit})")
    for name, value in row.details.items():
        print(f"  {name:<15}{value:>14,.3f}")


if __name__ == "__main__":
    main()
