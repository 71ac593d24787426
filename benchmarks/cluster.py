"""Replicas, failover and the strata paper's table 1, on a private Ray cluster of three nodes.

It runs in a network namespace of its own where the system allows that. Linux only.
"""

import argparse
import json
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import device, workloads
from gridcep.connectors.files.input import FileInput
from gridcep.connectors.files.options import ReadOptions
from gridcep.model.events import Batch, times, visible
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.engine import ClusterEngine
from gridcep.runtime.cluster.file_run import Arrangements, FileRun
from gridcep.runtime.cluster.isolation import isolate_this_process
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.local import LocalCluster, connection
from gridcep.runtime.cluster.placers import StrataPlacer, Workers
from gridcep.runtime.cluster.readers import Files
from gridcep.runtime.cluster.remote_input import RemoteInput
from gridcep.runtime.cluster.seats import spread_seats
from gridcep.runtime.cluster.strata import measure_loads
from gridcep.runtime.cluster.worker import Fleet
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Job, Rounds, run_embedded
from gridcep.sql.compile import parse
from tests.services import find_mosquitto

SPECULATORS = (Path(__file__).resolve().parents[1] / "examples" / "speculators" / "app.sql").read_text()
# Every reading starts an attempt that lasts a minute, so each is compared with some 60 earlier ones.
SAGS = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS before, B.ts AS after
  AFTER MATCH SKIP TO NEXT ROW
  PATTERN (A X*? B) WITHIN INTERVAL '1' MINUTE
  DEFINE B AS B.voltage < 0.91 * A.voltage)"""

_SIMULATED_NODES = (4, 8, 16, 32, 64)
_MOST_WORKERS = 8
_STEP_ROWS = 5_000
_PAPER = {"raw_percent": 288.0, "derived_percent": 328.5}


def readings(rows: int, meters: int = 1_000) -> Path:
    def tables() -> Iterator[pa.Table]:
        chance, names = np.random.default_rng(1), pa.array([f"m{number:04}" for number in range(meters)])
        for numbers in workloads.chunks(rows):
            meter = names.take(chance.integers(meters, size=len(numbers)))
            voltage = chance.normal(230, 3.5, len(numbers)).round(1)
            yield pa.table({"ts": workloads.times(numbers), "meter": meter, "voltage": voltage})

    return workloads.cached_csv(f"readings-{meters}-{rows}.csv", tables())


def trades(rows: int) -> Path:
    """About one speculation for nine trades, as in the paper."""

    def tables() -> Iterator[pa.Table]:
        chance = np.random.default_rng(2)
        customers = pa.array([f"c{number:05}" for number in range(max(1, rows // 400))])
        securities, sides = pa.array([f"s{number}" for number in range(10)]), pa.array(["buy", "sell"])
        for numbers in workloads.chunks(rows):
            columns = {"customer": customers, "security": securities, "side": sides}
            drawn = {
                name: of.take(chance.integers(len(of), size=len(numbers))) for name, of in columns.items()
            }
            value = chance.integers(1_000, 1_430_000, len(numbers))
            yield pa.table({"ts": workloads.times(numbers), **drawn, "value": value})

    return workloads.cached_csv(f"cluster-trades-{rows}.csv", tables())


class Answer(list[Batch]):
    """The results of one query, compared in any order."""

    def deliver(self, wanted: str, query: Query, batch: Batch) -> None:
        if query.name == wanted:
            self.append(visible(batch))

    def rows(self) -> Counter[tuple[Any, ...]]:
        return Counter(row for batch in self for row in zip(*batch.to_pydict().values(), strict=True))


@dataclass(frozen=True)
class Workload:
    sql: str
    stream: str
    path: Path
    rows: int

    def embedded(self) -> Answer:
        def drive(plan: Plan, rounds: Rounds) -> Answer:
            answer = Answer()
            run_embedded(plan, rounds, partial(answer.deliver, plan.queries[-1].name))
            return answer

        return Job(parse(self.sql), {self.stream: FileInput(self.stream, [self.path])}).run(drive)


@dataclass(frozen=True)
class Timing:
    seconds: float
    # Of each worker's whole process, Ray's threads included.
    cpu_seconds: dict[str, float]
    answer: Answer
    units: dict[str, Any]


class _AsInThePaper(StrataPlacer):
    """The first stratum runs where its input is read."""

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        layout = super().place(plan, workers, previous)
        first = (unit for unit in layout.deployment.units if unit.name.startswith(f"{plan.queries[0].name}."))
        return layout.moved({unit.name: self.nodes[0] for unit in first})


def hold_to(cores: set[int], worker: object) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def time_run(
    fleet: Fleet, workload: Workload, placer: StrataPlacer, cores: Mapping[str, set[int]], repeats: int
) -> Timing:
    """The quickest of some runs, from the first read to the last result. Workers have started before."""
    fleet.ask({name: partial(hold_to, allowed) for name, allowed in cores.items()})
    clocks = dict.fromkeys(placer.nodes, lambda worker: time.process_time())
    files = Files(workload.stream, [str(workload.path)], ReadOptions())
    inputs = {workload.stream: RemoteInput(files, fleet, placer)}

    def drive(plan: Plan, sample: Rounds) -> Timing:
        placer.loads, answer, last = measure_loads(plan, sample), Answer(), plan.queries[-1].name
        arrangements = Arrangements(partial(answer.deliver, last), print, [last])
        before, started = fleet.ask(clocks), time.perf_counter()
        status = FileRun(plan, inputs, Coordinator(fleet, timed=False), placer, arrangements).run()
        seconds, after = time.perf_counter() - started, fleet.ask(clocks)
        return Timing(seconds, {name: after[name] - before[name] for name in after}, answer, status["units"])

    runs = [Job(parse(workload.sql), inputs).run(drive) for _ in range(repeats)]
    least = {name: min(run.cpu_seconds[name] for run in runs) for name in placer.nodes}
    return replace(min(runs, key=lambda run: run.seconds), cpu_seconds=least)


def replicas(fleet: Fleet, workload: Workload, repeats: int) -> dict[str, Any]:
    """Each replica is held to one core. The reader may use any, so a lone replica has its core to itself."""
    names, cores = list(fleet.workers), sorted(os.sched_getaffinity(0))
    held = {names[0]: set(cores), names[1]: {cores[0]}, names[2]: {cores[1 % len(cores)]}}
    one, two = (time_run(fleet, workload, StrataPlacer(names[:count]), held, repeats) for count in (2, 3))
    expected = workload.embedded().rows()
    matching = sum(unit["busy_seconds"] for unit in one.units.values() if unit["stage"].startswith("match"))
    return {
        "same_results": bool(expected) and one.answer.rows() == two.answer.rows() == expected,
        "speedup_2_replicas": one.seconds / two.seconds,
        "events_per_s_1_replica": workload.rows / one.seconds,
        "events_per_s_2_replicas": workload.rows / two.seconds,
        "matcher_share_of_1_replica_run": matching / one.seconds,
    }


def strata_table(fleet: Fleet, workload: Workload, repeats: int) -> tuple[bool, list[dict[str, Any]]]:
    """A node is a worker that is held to one core."""
    names, cores = list(fleet.workers), sorted(os.sched_getaffinity(0))
    held = {name: {cores[number % len(cores)]} for number, name in enumerate(names)}
    counts = range(1, min(len(cores), len(names)) + 1)
    measured = {n: time_run(fleet, workload, StrataPlacer(names[:n]), held, repeats) for n in counts}
    paper = time_run(fleet, workload, _AsInThePaper(names[:2]), held, repeats)
    apart = time_run(fleet, workload, StrataPlacer(names[:3]), held, repeats)
    derived = sum(u["emitted"] for name, u in measured[1].units.items() if name == "Speculation.situation")

    def row(kind: str, nodes: int, seconds: float, single: float) -> dict[str, Any]:
        rates = {"raw_per_s": workload.rows / seconds, "derived_per_s": derived / seconds}
        return {"kind": kind, "nodes": nodes, **rates, "percent": 100 * single / seconds}

    rows = [row("measured", n, run.seconds, measured[1].seconds) for n, run in measured.items()]
    single = measured[1].cpu_seconds[names[0]]
    reading, *strata = apart.cpu_seconds.values()
    for nodes in _SIMULATED_NODES:
        rows.append(
            row("simulated, divided input", nodes, _slowest(*paper.cpu_seconds.values(), nodes), single)
        )
    for nodes in _SIMULATED_NODES:
        rows.append(row("simulated, one reader", nodes, max(reading, _slowest(*strata, nodes - 1)), single))
    expected = workload.embedded().rows()
    return all(run.answer.rows() == expected for run in [*measured.values(), paper, apart]), rows


def _slowest(first: float, second: float, nodes: int) -> float:
    """The seconds of the busiest node, when each stratum's work is spread evenly over its share of nodes."""
    return min(max(first / share, second / (nodes - share)) for share in range(1, nodes))


def failover(cluster: LocalCluster, fleet: Any, workload: Workload) -> dict[str, Any]:
    """A live run. Recovery lasts from the kill until all input since the checkpoint is done again."""
    opened = FileInput(workload.stream, [workload.path])
    plan = Job(parse(workload.sql), {workload.stream: opened}).plan()
    whole = pa.concat_batches(list(opened.batches(plan.sources[0], print)))
    steps = [whole.slice(start, _STEP_ROWS) for start in range(0, whole.num_rows, _STEP_ROWS)]
    expected, got, last = Answer(), Answer(), plan.queries[-1].name
    reference = Runtime(plan, partial(expected.deliver, last))
    engine = ClusterEngine(plan, partial(got.deliver, last), fleet, StrataPlacer(list(fleet.workers)))
    victim = [node.node_id for node in cluster.nodes].index(fleet.ray_node("worker-2"))
    killed_at = recovery = None
    for number, batch in enumerate(steps):
        if number == len(steps) // 3:
            engine.snapshot()
        if number == 2 * len(steps) // 3:
            killed_at = time.perf_counter()
            cluster.kill(victim)
        for each in (engine, reference):
            each.push(workload.stream, batch)
            each.advance(workload.stream, int(times(batch)[-1]))
            each.run()
        if killed_at is not None and engine.recoveries and recovery is None:
            recovery = time.perf_counter() - killed_at
    same = recovery is not None and bool(expected) and got.rows() == expected.rows()
    return {"same_results_after_kill": same, "recovery_s": recovery}


def measure(scale: float, repeats: int) -> dict[str, Any]:
    sag_rows, trade_rows, live_rows = (round(rows * scale) for rows in (600_000, 4_000_000, 300_000))
    sags = Workload(SAGS, "events", readings(sag_rows), sag_rows)
    trading = Workload(SPECULATORS, "Trade", trades(trade_rows), trade_rows)
    live = Workload(SPECULATORS, "Trade", trades(live_rows), live_rows)
    cores = len(os.sched_getaffinity(0))
    names = [f"worker-{number + 1}" for number in range(max(3, min(cores, _MOST_WORKERS)))]
    with LocalCluster([{}] * 3) as cluster, connection(cluster.address):
        from gridcep.runtime.cluster.ray_fleet import RayFleet

        with closing(RayFleet(partial(spread_seats, names))) as fleet:
            figures = replicas(fleet, sags, repeats)
            same, table = strata_table(fleet, trading, repeats)
            fleet.ask(dict.fromkeys(names, partial(hold_to, os.sched_getaffinity(0))))
            figures |= failover(cluster, fleet, live)
    figures["same_results"] = figures["same_results"] and same
    figures["device_peak_mb"] = device.measure()["device_peak_mb"] if find_mosquitto() else None
    return {**figures, "cores": cores, "strata_table": table, "paper_at_4_nodes": _PAPER}


def show(figures: Mapping[str, Any]) -> None:
    rates = f"{figures['events_per_s_1_replica']:,.0f} and {figures['events_per_s_2_replicas']:,.0f} events/s"
    print(f"Same results as embedded    {figures['same_results']}")
    print(f"Same results after a kill   {figures['same_results_after_kill']}")
    print(f"Recovery                    {figures['recovery_s'] or float('nan'):.1f} s (target: at most 15)")
    print(f"Two replicas against one    {figures['speedup_2_replicas']:.2f}x (target: at least 1.6; {rates})")
    peak = figures["device_peak_mb"]
    print(
        f"A small device's process    {f'{peak:.0f} MB (target: at most 150)' if peak else 'needs Mosquitto'}"
    )
    print(f"\nspeculators, with {figures['cores']} cores at hand")
    print(f"{'':<26}{'nodes':>6}{'raw events/s':>15}{'derived/s':>13}{'of one node':>13}")
    for row in figures["strata_table"]:
        rates = f"{row['raw_per_s']:>15,.0f}{row['derived_per_s']:>13,.0f}"
        print(f"{row['kind']:<26}{row['nodes']:>6}{rates}{row['percent']:>12.0f}%")
    print(
        "\nThe paper has 288% in raw events and 328.5% in derived events on four nodes. Here both rise\n"
        "alike, since every run has the same input. Simulated rows spread measured processor time evenly\n"
        "over the nodes and assume no limit in the network. With divided input each node of the first\n"
        "stratum reads its own customers, as in the paper; deploy itself has one reader for a stream."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of events")
    parser.add_argument("--repeats", type=int, default=3, help="the quickest run counts")
    options = parser.parse_args()
    isolate_this_process()
    logging.getLogger("gridcep").addHandler(logging.StreamHandler(sys.stderr))
    figures = measure(options.scale, options.repeats)
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        show(figures)


if __name__ == "__main__":
    main()
