"""The engine's speed and memory on one machine, beside Flink and beside pyarrow merely reading the file.

Events per second are the slope between a fifth of the rows and all of them, which leaves start-up out.
"""

import argparse
import compileall
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from rich.console import Console
from rich.table import Table

import gridcep
from benchmarks import workloads
from benchmarks.flink import Flink
from benchmarks.measure import BenchmarkError, Row, Scale, Usage, arrow_read, gridcep_run, run_process
from benchmarks.queries import OVERLAPPING, TAMPER, TAMPER_BY_HAND, TUMBLE, VSHAPE, Workload, disagreement

Section = Callable[[Scale], Iterable[Row]]


@cache
def _run(sql: str, events: Path, repeats: int) -> Usage:
    return gridcep_run(workloads.app_file("engine", sql), {"events": events}, repeats=repeats)


def _slope(sizes: list[int], seconds: list[float]) -> float | None:
    """None when noise has swallowed the difference, as it does on few rows."""
    return (sizes[1] - sizes[0]) / (seconds[1] - seconds[0]) if seconds[1] > seconds[0] else None


def beside_flink(workload: Workload, least: float, flink: Flink | None, scale: Scale) -> Iterable[Row]:
    sizes = [scale.rows // 5, scale.rows]
    files = [workload.events(size) for size in sizes]
    ours = [_run(workload.sql, file, scale.repeats) for file in files]
    rate = _slope(sizes, [run.seconds for run in ours])
    details = {
        "rows": sizes,
        "results": [run.stdout.count("\n") - 1 for run in ours],
        "gridcep_seconds": [run.seconds for run in ours],
        "gridcep_events_per_s": rate,
    }
    row = partial(Row, f"{workload.name}: events/s over Flink's", limit=least, unit="x", at_least=True)
    if flink is None:
        return [row(None, details=details, note=f"gridcep {_rate(rate)}; Flink not installed")]
    seconds = []
    for file, run in zip(files, ours, strict=True):
        taken, answer = flink.run(workload.flink, file)
        if difference := disagreement(run.stdout, answer, workload.flink.output):
            raise BenchmarkError(f"On {workload.name} over {file.name}, {difference}.")
        seconds.append(taken)
    theirs = _slope(sizes, seconds)
    details |= {"flink_seconds": seconds, "flink_events_per_s": theirs}
    note = f"gridcep {_rate(rate)}, Flink {_rate(theirs)}; answers agree"
    return [row(rate / theirs if rate and theirs else None, details=details, note=note)]


def beside_reading(scale: Scale) -> Iterable[Row]:
    events = TAMPER.events(scale.rows)
    ours, reading = _run(TAMPER.sql, events, scale.repeats), arrow_read(events, scale.repeats)
    yield _ratio("tamper, whole process, over pyarrow reading the file", ours.seconds, reading.seconds, 2.5)


def memory(scale: Scale) -> Iterable[Row]:
    # vshape is left out at the larger size: its results, which this process reads, would be half a gigabyte.
    for size, chosen in ((scale.rows, (TAMPER, VSHAPE, TUMBLE)), (10 * scale.rows, (TAMPER, TUMBLE))):
        repeats = scale.repeats if size == scale.rows else 1
        peaks = {load.name: _run(load.sql, load.events(size), repeats).peak_mb for load in chosen}
        note = ", ".join(f"{name} {peak:.0f}" for name, peak in peaks.items())
        yield Row(f"peak memory, {size:,} rows", max(peaks.values()), 300, "MB", details=peaks, note=note)


def live_keys(scale: Scale) -> Iterable[Row]:
    keys = scale.rows // 5
    usage = _run(VSHAPE.sql, workloads.random_walks(scale.rows, keys), 1)
    details = {"seconds": usage.seconds, "results": usage.stdout.count("\n") - 1}
    yield Row(f"peak memory, vshape with {keys:,} live keys", usage.peak_mb, 500, "MB", details=details)


def linearity(scale: Scale) -> Iterable[Row]:
    """Timed inside this process, because start-up would flatter the ratio."""
    most = scale.rows * 2 // 5
    for name, sql, events in (
        ("A+ B+ C, overlapping, no C", OVERLAPPING, workloads.positive_values),
        ("tamper on one hot key", TAMPER.sql, partial(workloads.meter_events, meters=1)),
    ):
        few, many = (_query_seconds(sql, events(size), scale.repeats + 1) for size in (most // 10, most))
        yield _ratio(f"{name}: time for {most:,} rows over a tenth", many, few, 12)


def start_up(scale: Scale) -> Iterable[Row]:
    ours = _run(TAMPER.sql, TAMPER.events(10), 2 * scale.repeats)
    importing = run_process([sys.executable, "-c", "import pyarrow.csv"], 2 * scale.repeats)
    yield _ratio("ten rows, whole process, over importing pyarrow.csv", ours.seconds, importing.seconds, 3)


def sections(flink: Flink | None) -> dict[str, Section]:
    return {
        "tamper": partial(beside_flink, TAMPER, 20, flink),
        "filtered": partial(beside_flink, TAMPER_BY_HAND, 3, flink),
        "vshape": partial(beside_flink, VSHAPE, 20, flink),
        "tumble": partial(beside_flink, TUMBLE, 5, flink),
        "reading": beside_reading,
        "memory": memory,
        "keys": live_keys,
        "linear": linearity,
        "startup": start_up,
        "situations": lambda scale: import_module("benchmarks.situations").rows(scale),
        "rules": lambda scale: import_module("benchmarks.many_rules").rows(scale),
    }


def _query_seconds(sql: str, events: Path, repeats: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        gridcep.query(sql, events=events)
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


def _ratio(name: str, seconds: float, baseline: float, most: float) -> Row:
    details = {"seconds": seconds, "baseline_seconds": baseline}
    return Row(
        name, seconds / baseline, most, "x", details=details, note=f"{seconds:.2f} s, {baseline:.2f} s"
    )


def _rate(events_per_s: float | None) -> str:
    return f"{events_per_s:,.0f}/s" if events_per_s else "too few rows for a slope"


def _show(rows: list[Row], machine: dict[str, object]) -> None:
    caption = ", ".join(f"{name} {value}" for name, value in machine.items() if value)
    table = Table("Measure", "Result", "Target", "Met", "Notes", caption=caption)
    for row in rows:
        result = "-" if row.value is None else f"{row.value:,.1f} {row.unit}"
        target = f"{'>=' if row.at_least else '<='} {row.limit:g} {row.unit}"
        table.add_row(row.name, result, target, {True: "yes", False: "NO", None: "-"}[row.met], row.note)
    Console(markup=False).print(table)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--rows", type=int, default=Scale.rows, help="rows of the main workloads")
    parser.add_argument("--repeats", type=int, default=Scale.repeats, help="runs of each gridcep process")
    parser.add_argument("--only", nargs="+", choices=list(sections(None)), help="run just these parts")
    parser.add_argument("--flink-python", metavar="PATH", help="a Python that has apache-flink installed")
    arguments = parser.parse_args()
    if arguments.rows < 1_000 or arguments.repeats < 1:
        parser.error("--rows must be at least 1000, and --repeats at least 1")
    if arguments.flink_python and not Flink(arguments.flink_python).version():
        parser.error(f"{arguments.flink_python} has no apache-flink, or there is no Java")
    return arguments


def main() -> int:
    """A missed target is reported; only a failed run or a wrong answer is an error."""
    arguments = _arguments()
    # As pip does on installing. Under PYTHONDONTWRITEBYTECODE a checkout is otherwise compiled on every run.
    compileall.compile_dir(Path(gridcep.__file__).parent, quiet=2)
    flink = Flink(arguments.flink_python or sys.executable)
    version, scale = flink.version(), Scale(arguments.rows, arguments.repeats)
    rows: list[Row] = []
    failures = {}
    for name, section in sections(flink if version else None).items():
        if not arguments.only or name in arguments.only:
            print(f"{name} ...", file=sys.stderr)
            try:
                rows += section(scale)
            except (BenchmarkError, gridcep.Error) as error:
                failures[name] = str(error)
                print(f"{name} failed: {error}", file=sys.stderr)
    machine: dict[str, object] = {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "flink": version,
    }
    if arguments.json:
        measures = [asdict(row) | {"met": row.met} for row in rows]
        print(
            json.dumps({"machine": machine, "rows": scale.rows, "measures": measures, "failures": failures})
        )
    else:
        _show(rows, machine)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
