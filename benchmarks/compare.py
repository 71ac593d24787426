"""This tree's speed beside another's, on the workloads of `engine` and the intake of `live`.

The two take turns, and swap places each round. A ratio is this tree's speed over the other's: the median
of the rounds' ratios, by the clock and by processor time. On a busy machine the second is the steadier.
"""

import argparse
import compileall
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import gridcep
from benchmarks import live, many_rules, situations, workloads
from benchmarks.measure import BenchmarkError, Row, Scale, gridcep_run, importing_from, source_tree
from benchmarks.queries import OVERLAPPING, TAMPER, TUMBLE, VSHAPE

LEAST_RATIO = 0.95


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float
    # A hash of the results, where there are any to compare.
    answer: int | None = None


def _run(app: str | Path, events: Path, *flags: str, stream: str = "events") -> Sample:
    path = app if isinstance(app, Path) else workloads.app_file("engine", app)
    usage = gridcep_run(path, {stream: events}, *flags)
    return Sample(usage.seconds, usage.cpu_seconds, hash(usage.stdout))


def _many_rules(rows: int) -> Sample:
    # `run` computes only the queries that have an output.
    numbers = range(many_rules.RULES)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--output=Rule{number}={folder}/{number}.csv" for number in numbers]
        return _run(many_rules.app_file(numbers), workloads.meter_events(rows), *outputs)


def _intake(measure: Callable[[int], Row], count: int) -> Sample:
    rates = measure(count).details
    return Sample(count / rates["gridcep_per_second"], count / rates["gridcep_per_cpu_second"])


def measures(rows: int, mqtt_messages: int, kafka_messages: int) -> dict[str, Callable[[], Sample]]:
    return {
        "tamper": lambda: _run(TAMPER.sql, TAMPER.events(rows)),
        "vshape": lambda: _run(VSHAPE.sql, VSHAPE.events(rows)),
        "tumble": lambda: _run(TUMBLE.sql, TUMBLE.events(rows)),
        "keys": lambda: _run(VSHAPE.sql, workloads.random_walks(rows, rows // 5)),
        "overlapping": lambda: _run(OVERLAPPING, workloads.positive_values(rows * 2 // 5)),
        "hot-key": lambda: _run(TAMPER.sql, workloads.meter_events(rows * 2 // 5, meters=1)),
        "startup": lambda: _run(TAMPER.sql, TAMPER.events(10)),
        "speculators": lambda: _run(situations.SPECULATORS, situations.trades_file(rows), stream="Trade"),
        "timers": lambda: _run(
            situations.TIMERS,
            situations.outages_file(rows // 5),
            *situations.AFTER_ALL_TIMERS,
            stream="Power",
        ),
        "rules": partial(_many_rules, rows),
        "mqtt": partial(_intake, live.mqtt_intake, mqtt_messages),
        "kafka": partial(_intake, live.kafka_intake, kafka_messages),
    }


def compare(measure: Callable[[], Sample], release: Path, rounds: int) -> dict[str, Any]:
    ours: list[Sample] = []
    theirs: list[Sample] = []
    turns = [(None, ours), (release, theirs)]
    for _ in range(rounds):
        for tree, samples in turns:
            with importing_from(tree):
                samples.append(measure())
        turns.reverse()
    if len({sample.answer for sample in ours + theirs}) > 1:
        raise BenchmarkError("The two trees give different results.")
    figures = {}
    for kind in ("seconds", "cpu_seconds"):
        own, other = ([getattr(sample, kind) for sample in samples] for samples in (ours, theirs))
        ratios = [before / now for now, before in zip(own, other, strict=True)]
        figures[kind] = {"ours": own, "release": other, "ratios": ratios, "ratio": statistics.median(ratios)}
    return figures


def _show(results: dict[str, dict[str, Any]]) -> None:
    caption = f"Speed over the release's, with the range of the rounds. Target: at least {LEAST_RATIO}"
    table = Table("Measure", "Ours, s", "Release, s", "By the clock", "By processor time", caption=caption)
    for name, figures in results.items():
        medians = (f"{statistics.median(figures['seconds'][who]):.2f}" for who in ("ours", "release"))
        ratios = (
            f"{each['ratio']:.3f} ({min(each['ratios']):.2f}-{max(each['ratios']):.2f})"
            + ("" if each["ratio"] >= LEAST_RATIO else " MISSED")
            for each in figures.values()
        )
        table.add_row(name, *medians, *ratios)
    Console(markup=False).print(table)


def main() -> int:
    """A missed target is reported; only a failed run or a different answer is an error."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--release", type=source_tree, required=True, metavar="PATH", help="its src folder")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=list(measures(0, 0, 0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=Scale.rows)
    parser.add_argument("--mqtt-messages", type=int, default=live.MQTT_MESSAGES)
    parser.add_argument("--kafka-messages", type=int, default=live.KAFKA_MESSAGES)
    arguments = parser.parse_args()
    if arguments.rows < 1_000 or arguments.rounds < 1:
        parser.error("--rows must be at least 1000, and --rounds at least 1")
    # Otherwise a tree whose bytecode is stale would be compiled on every run.
    for package in (Path(gridcep.__file__).parent, arguments.release / "gridcep"):
        compileall.compile_dir(package, quiet=2)
    chosen = measures(arguments.rows, arguments.mqtt_messages, arguments.kafka_messages)
    results, failures = {}, {}
    for name in arguments.only or chosen:
        print(f"{name} ...", file=sys.stderr)
        try:
            results[name] = compare(chosen[name], arguments.release, arguments.rounds)
        except BenchmarkError as error:
            failures[name] = str(error)
            print(f"{name} failed: {error}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"measures": results, "failures": failures}))
    else:
        _show(results)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
