"""Replicas, failover and the strata paper's table 1, on a private Ray cluster of three nodes.

The model of 64 nodes takes some minutes, 11 GB of temporary files and about 12 GB of memory.
It runs in a network namespace of its own where the system allows that. Linux only.
"""

import argparse
import json
import logging
import math
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import cluster_live, device, workloads
from benchmarks.virtual_pool import CallCosts, VirtualPool, measure_calls
from gridcep.connectors.files.input import FileInput
from gridcep.connectors.topology.network import parse_topology
from gridcep.formats.options import ReadOptions
from gridcep.model.events import Batch, times, visible
from gridcep.placement.deployment import Routing
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.readers import Files
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.run import Arrangements, FileRun
from gridcep.runtime.cluster.isolation import isolate_this_process
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.local import LocalCluster, connection
from gridcep.runtime.cluster.placers import Placer, StrataPlacer, TopologyPlacer, Workers
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.cluster.slots import spread_slots
from gridcep.runtime.cluster.strata import measure_loads
from gridcep.runtime.cluster.worker import WorkerPool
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
_MEASURED, _OWN_FILES, _GLOB = "measured", "simulated, divided input", "simulated, no topology"
_MOST_WORKERS = 8
_MANY_NODES, _ROWS_PER_NODE = 64, 4_000_000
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


def trade_tables(rows: int) -> Iterator[pa.Table]:
    """About one speculation for nine trades, as in the paper."""
    chance = np.random.default_rng(2)
    customers = pa.array([f"c{number:05}" for number in range(max(1, rows // 400))])
    securities, sides = pa.array([f"s{number}" for number in range(10)]), pa.array(["buy", "sell"])
    for numbers in workloads.chunks(rows):
        columns = {"customer": customers, "security": securities, "side": sides}
        drawn = {name: of.take(chance.integers(len(of), size=len(numbers))) for name, of in columns.items()}
        value = chance.integers(1_000, 1_430_000, len(numbers))
        yield pa.table({"ts": workloads.times(numbers), **drawn, "value": value})


def trades(rows: int) -> Path:
    return workloads.cached_csv(f"cluster-trades-{rows}.csv", trade_tables(rows))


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
    answer: Answer
    units: dict[str, Any]
    # In a simulated run, the share of the time for which the driver and each worker were busy.
    loads: dict[str, float]
    checkpoints: int


class _PlacedOnce(TopologyPlacer):
    """The search for a placement comes before the first read, so it is not timed."""

    _layout: Layout | None = None

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        self._layout = self._layout or super().place(plan, workers, previous)
        return self._layout


def hold_to(cores: set[int], worker: object) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def time_run(pool: WorkerPool, sql: str, files: Files, placer: Placer, repeats: int) -> Timing:
    """The quickest of some runs, from the start of the units to the last result, with no checkpoint."""
    return min((_time_once(pool, sql, files, placer) for _ in range(repeats)), key=lambda run: run.seconds)


def _time_once(
    pool: WorkerPool,
    sql: str,
    files: Files,
    placer: Placer,
    ledger: Ledger | None = None,
    interval: float = math.inf,
) -> Timing:
    inputs, coordinator = {files.name: RemoteInput(files, pool, placer)}, Coordinator(pool, timed=False)
    virtual = pool if isinstance(pool, VirtualPool) else None
    clock = time.perf_counter if virtual is None else virtual.now
    started = None

    def drive(plan: Plan, sample: Rounds) -> Timing:
        """A pass that is given up, because a reader's files turn out to need sorting, counts too."""
        nonlocal started
        if started is None:
            if isinstance(placer, StrataPlacer):
                placer.loads = measure_loads(plan, sample)
            else:
                placer.place(plan, pool.workers)
            if virtual is not None:
                virtual.reset()
            started = clock()
        answer, last = Answer(), plan.queries[-1].name
        arranged = Arrangements(partial(answer.deliver, last), print, [last], ledger=ledger, clock=clock)
        run = FileRun(plan, inputs, coordinator, placer, replace(arranged, checkpoint_seconds=interval))
        status = run.run()
        seconds, busy = clock() - started, {} if virtual is None else virtual.busy_seconds
        loads = {name: own / seconds for name, own in busy.items()}
        return Timing(seconds, answer, status["units"], loads, run.checkpoints)

    return Job(parse(sql), inputs).run(drive)


def replicas(pool: WorkerPool, workload: Workload, repeats: int) -> dict[str, Any]:
    """Each replica is held to one core. The reader may use any, so a lone replica has its core to itself."""
    names, cores = list(pool.workers), sorted(os.sched_getaffinity(0))
    held = {names[0]: set(cores), names[1]: {cores[0]}, names[2]: {cores[1 % len(cores)]}}
    pool.ask({name: partial(hold_to, allowed) for name, allowed in held.items()})
    files = Files(workload.stream, [str(workload.path)], ReadOptions())
    one, two = (time_run(pool, workload.sql, files, StrataPlacer(names[:count]), repeats) for count in (2, 3))
    expected = workload.embedded().rows()
    matching = sum(unit["busy_seconds"] for unit in one.units.values() if unit["stage"].startswith("match"))
    return {
        "same_results": bool(expected) and one.answer.rows() == two.answer.rows() == expected,
        "speedup_2_replicas": one.seconds / two.seconds,
        "events_per_s_1_replica": workload.rows / one.seconds,
        "events_per_s_2_replicas": workload.rows / two.seconds,
        "matcher_share_of_1_replica_run": matching / one.seconds,
    }


def batches_of(path: Path) -> Iterator[Batch]:
    """Each value as it is written."""
    names = pyarrow.csv.open_csv(path).schema.names
    as_written = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    yield from pyarrow.csv.open_csv(path, convert_options=as_written)


@contextmanager
def by_customer(batches: Iterable[Batch], producers: Sequence[str]) -> Iterator[list[str]]:
    """These very rows, in one file for each producer with the customers that belong to it."""
    plain = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        paths = [str(Path(folder, f"{node}.csv")) for node in producers]
        streams = {path: stack.enter_context(Path(path).open("wb")) for path in paths}
        routing = Routing("Trade", tuple(producers), tuple(paths), "customer")
        for number, batch in enumerate(batches):
            for stream in () if number else streams.values():
                stream.write(",".join(batch.schema.names).encode() + b"\n")
            for path, own in routing.split(batch):
                pyarrow.csv.write_csv(own, streams[path], plain)
        stack.close()
        yield paths


def star(names: Sequence[str]) -> TopologyPlacer:
    """Every node is a producer. The last is in the middle, and the results are wanted there."""
    topology = {
        "nodes": {name: {} for name in names},
        "links": [{"a": name, "b": names[-1], "latency": 1} for name in names[:-1]],
        "producers": {"Trade": {"nodes": names, "key": "customer"}},
        "consumers": {"SpeculativeCustomer": names[-1]},
    }
    return _PlacedOnce(parse_topology(json.dumps(topology)))


def strata_runs(
    pool: WorkerPool, workload: Workload, nodes: int, costs: CallCosts, repeats: int
) -> Iterator[tuple[str, Timing]]:
    names = [f"worker-{number + 1}" for number in range(nodes)]
    with by_customer(batches_of(workload.path), names) as paths:
        own, placer = Files("Trade", paths, ReadOptions(), names), star(names)
        if nodes <= min(len(os.sched_getaffinity(0)), len(pool.workers)):
            yield _MEASURED, time_run(pool, workload.sql, own, placer, repeats)
            placer = star(names)
        yield _OWN_FILES, time_run(VirtualPool(names, costs), workload.sql, own, placer, repeats)
        if nodes > 1:
            shared = Files("Trade", paths, ReadOptions())
            yield (
                _GLOB,
                time_run(VirtualPool(names, costs), workload.sql, shared, StrataPlacer(names), repeats),
            )


def strata_table(pool: WorkerPool, workload: Workload, costs: CallCosts, repeats: int) -> dict[str, Any]:
    """A node is a worker that is held to one core."""
    names, cores = list(pool.workers), sorted(os.sched_getaffinity(0))
    pool.ask({name: partial(hold_to, {cores[number % len(cores)]}) for number, name in enumerate(names)})
    counts = sorted({*range(1, min(len(cores), len(names)) + 1), *_SIMULATED_NODES})
    runs = {(kind, n): run for n in counts for kind, run in strata_runs(pool, workload, n, costs, repeats)}
    derived = runs[_MEASURED, 1].units["Speculation.situation"]["emitted"]

    def row(kind: str, nodes: int, run: Timing) -> dict[str, Any]:
        single = runs[_MEASURED if kind == _MEASURED else _OWN_FILES, 1].seconds
        first = {u["worker"] for name, u in run.units.items() if name.startswith("Speculation.situation")}
        return {
            "kind": kind,
            "nodes": nodes,
            "first_stratum_nodes": len(first),
            "raw_per_s": workload.rows / run.seconds,
            "derived_per_s": derived / run.seconds,
            "percent": 100 * single / run.seconds,
            "driver_load": run.loads.get(DRIVER),
        }

    expected = workload.embedded().rows()
    return {
        "same_results": all(run.answer.rows() == expected for run in runs.values()),
        "strata_table": [row(*key, runs[key]) for key in sorted(runs)],
        "ray_call_seconds": asdict(costs),
    }


def modelled_run(rows: int, nodes: int, costs: CallCosts, repeats: int, interval: float) -> Timing:
    """Every node reads about this many trades of its own customers. Checkpoints are written to disk."""
    names = [f"worker-{number + 1}" for number in range(nodes)]
    batches = (batch for table in trade_tables(rows * nodes) for batch in table.to_batches())
    with by_customer(batches, names) as paths:
        files, runs = Files("Trade", paths, ReadOptions(), names), []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder, closing(Ledger(Path(folder))) as ledger:
                pool = VirtualPool(names, costs)
                runs.append(_time_once(pool, SPECULATORS, files, star(names), ledger, interval))
    return min(runs, key=lambda run: run.seconds)


def modelled_efficiency(rows: int, costs: CallCosts, repeats: int, nodes: int) -> dict[str, Any]:
    """The one node's run is the best of several, and that of the many is made once.

    A run is over before the default interval, so the first checkpoint is due when one node is half done.
    """
    interval = modelled_run(rows, 1, costs, repeats, math.inf).seconds / 2
    one, many = modelled_run(rows, 1, costs, repeats, interval), modelled_run(rows, nodes, costs, 1, interval)
    return {
        f"modelled_efficiency_{nodes}": one.seconds / many.seconds,
        "modelled": {
            "rows_per_node": rows,
            "events_per_s_1": rows / one.seconds,
            f"events_per_s_{nodes}": rows * nodes / many.seconds,
            "checkpoint_interval_s": interval,
            "checkpoints": many.checkpoints,
            "driver_load": many.loads[DRIVER],
        },
    }


def failover(cluster: LocalCluster, pool: Any, workload: Workload) -> dict[str, Any]:
    """A live run. Recovery lasts from the kill until all input since the checkpoint is done again."""
    opened = FileInput(workload.stream, [workload.path])
    plan = Job(parse(workload.sql), {workload.stream: opened}).plan()
    whole = pa.concat_batches(list(opened.batches(plan.sources[0], print)))
    steps = [whole.slice(start, _STEP_ROWS) for start in range(0, whole.num_rows, _STEP_ROWS)]
    expected, got, last = Answer(), Answer(), plan.queries[-1].name
    reference = Runtime(plan, partial(expected.deliver, last))
    engine = ClusterEngine(plan, partial(got.deliver, last), pool, StrataPlacer(list(pool.workers)))
    victim = [node.node_id for node in cluster.nodes].index(pool.ray_node("worker-2"))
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
    with cluster_live.three_nodes() as cluster, ExitStack() as stack:
        figures = cluster_live.measure(cluster, round(cluster_live.ROWS * scale))
        stack.enter_context(connection(cluster.address))
        from gridcep.runtime.cluster.ray_pool import RayPool

        with closing(RayPool(partial(spread_slots, names))) as pool:
            figures |= replicas(pool, sags, repeats)
            costs = measure_calls(pool, names[1])
            table = strata_table(pool, trading, costs, repeats)
            pool.ask(dict.fromkeys(names, partial(hold_to, os.sched_getaffinity(0))))
            figures |= failover(cluster, pool, live)
    same = figures["same_results"] and figures["live_same_results"] and table["same_results"]
    figures |= table | {"same_results": same}
    figures |= modelled_efficiency(round(_ROWS_PER_NODE * scale), costs, repeats, _MANY_NODES)
    figures["device_peak_mb"] = device.measure()["device_peak_mb"] if find_mosquitto() else None
    return {**figures, "cores": cores, "paper_at_4_nodes": _PAPER}


def show(figures: Mapping[str, Any]) -> None:
    rates = f"{figures['events_per_s_1_replica']:,.0f} and {figures['events_per_s_2_replicas']:,.0f} events/s"
    print(f"Same results as embedded    {figures['same_results']}")
    print(f"Same results after a kill   {figures['same_results_after_kill']}")
    print(f"Recovery                    {figures['recovery_s'] or float('nan'):.1f} s (target: at most 15)")
    print(f"Two replicas against one    {figures['speedup_2_replicas']:.2f}x (target: at least 1.6; {rates})")
    cluster_live.show(figures)
    modelled = figures["modelled"]
    print(
        f"64 nodes, modelled          {figures['modelled_efficiency_64']:.0%} of 64 times one node's "
        f"throughput (target: at least 60%;\n{'':<28}{modelled['rows_per_node']:,} trades for each node, "
        f"{modelled['checkpoints']} checkpoints)"
    )
    peak = figures["device_peak_mb"]
    print(
        f"A small device's process    {f'{peak:.0f} MB (target: at most 150)' if peak else 'needs Mosquitto'}"
    )
    print(f"\nspeculators, with {figures['cores']} cores at hand")
    print(f"{'':<26}{'nodes':>6}{'raw events/s':>15}{'derived/s':>13}{'of one node':>13}{'driver busy':>13}")
    for row in figures["strata_table"]:
        rates = f"{row['raw_per_s']:>15,.0f}{row['derived_per_s']:>13,.0f}"
        driver = "" if row["driver_load"] is None else f"{row['driver_load']:>13.0%}"
        print(f"{row['kind']:<26}{row['nodes']:>6}{rates}{row['percent']:>12.0f}%{driver}")
    print(
        "\nThe paper has 288% in raw events and 328.5% in derived events on four nodes. Here both rise\n"
        "alike, since every run has the same rows. In the measured rows, and with divided input, each\n"
        "node reads its own customers' file, as in the paper, and runs both strata. With no topology the\n"
        "workers share those files and split the events by key. Simulated rows run deploy's code with a\n"
        "clock for each node, which moves by its processor time and by Ray's measured cost of each call\n"
        "and byte. There the driver has a core of its own and the network no limit; in the measured\n"
        "rows the driver shares the nodes' cores. The table divides the same trades among more and more\n"
        "nodes, so it ends by showing what a start costs. The modelled figure above is a throughput: there\n"
        "each of the 64 nodes gets as many trades as the one node has."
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
