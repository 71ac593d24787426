"""What a live `deploy` costs its driver and its network: `python -m benchmarks.cluster_live`.

Two producers, each a Ray node, follow a file of JSON readings that is ahead of them throughout. A filter
passes 4%, and a third node counts those by feeder. Both figures are taken from outside: processor time from
the kernel's account of each process, and bytes from its counters of each TCP socket, Ray's own included.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from gridcep.runtime.cluster.isolation import isolate_this_process
from gridcep.runtime.cluster.local import LocalCluster
from gridcep.runtime.cluster.slots import labels_for
from tests.services import GRIDCEP, Serve, read_lines, wait_until

APP = """
CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, feeder TEXT, voltage DOUBLE, amperes DOUBLE) TIME ts;
CREATE STREAM Sag AS SELECT ts, feeder, voltage FROM Reading WHERE voltage < 207;
CREATE STREAM Sags AS SELECT feeder, window_end, count(*) AS sags, min(voltage) AS lowest
FROM TABLE(TUMBLE(TABLE Sag, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY feeder, window_end;
"""
TOPOLOGY = """
nodes: {control: {}, north: {}, south: {}}
links: [{a: north, b: control, latency: 5 ms}, {a: south, b: control, latency: 5 ms}]
producers: {Reading: {nodes: [north, south]}}
consumers: {Sags: control}
"""
PRODUCERS = ("north", "south")
ROWS = 4_000_000
_METERS, _FEEDERS, _PASSING = 1_000, 20, 0.04
_START_MS = 1_767_225_600_000
_SOCKET = re.compile(r"^\d+ +\d+ +\S+:(\d+) +\S+:(\d+) +users:.*?pid=(\d+).*\n(.*)", re.MULTILINE)


def readings(producer: str, rows: int) -> Path:
    """Each meter reports once a second. Two calm minutes at the end close the last window."""

    def write(path: Path) -> None:
        chance = np.random.default_rng(PRODUCERS.index(producer))
        with path.open("w") as stream:
            for numbers in workloads.chunks(rows + 120 * _METERS):
                sags = (chance.random(len(numbers)) < _PASSING) & (numbers < rows)
                voltages = (chance.normal(230, 2, len(numbers)) - 35 * sags).round(1).tolist()
                currents = chance.uniform(0, 60, len(numbers)).round(2).tolist()
                stream.writelines(
                    f'{{"ts":{_START_MS + n},"meter":"{producer}-{n % _METERS}","feeder":"f{n % _FEEDERS}",'
                    f'"voltage":{volts},"amperes":{amperes}}}\n'
                    for n, volts, amperes in zip(numbers.tolist(), voltages, currents, strict=True)
                )

    return workloads.cached(f"cluster-live-{producer}-{rows}.jsonl", write)


def _process(pid: int) -> Any:
    # It comes with Ray, and is found only once that is imported.
    import psutil

    return psutil.Process(pid)


def processes_of(node: Any) -> list[Any]:
    roots = [_process(info.process.pid) for infos in node.all_processes.values() for info in infos]
    return [process for root in roots for process in (root, *root.children(recursive=True))]


def is_actor(process: Any) -> bool:
    """Ray names a worker's process after its class. Its agents and spare processes have such names too."""
    title = " ".join(process.cmdline())
    return title.startswith("ray::") and not re.match(r"ray::(IDLE|\w*Agent)", title)


def cpu_seconds(processes: Sequence[Any]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def bytes_sent(pids: Collection[int]) -> Counter[tuple[str, str]]:
    """By connection, what these processes have sent to any others."""
    listing = subprocess.run(
        ["ss", "-tinpH", "state", "established"], capture_output=True, text=True, check=True
    )
    own = {
        (port, peer): int(sent[1]) if (sent := re.search(r"bytes_sent:(\d+)", details)) else 0
        for port, peer, pid, details in _SOCKET.findall(listing.stdout)
        if int(pid) in pids
    }
    return Counter({(port, peer): count for (port, peer), count in own.items() if (peer, port) not in own})


def _counted(rows: Sequence[dict[str, Any]]) -> Counter[str]:
    return Counter(map(json.dumps, rows))


def measure(cluster: LocalCluster, rows: int) -> dict[str, Any]:
    """The cluster's nodes are the control centre and then the producers."""
    paths = [readings(producer, rows // len(PRODUCERS)) for producer in PRODUCERS]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.sql").write_text(APP)
        (folder / "net.yaml").write_text(TOPOLOGY)
        whole = [flag for path in paths for flag in ("-i", f"Reading={path}")]
        command = [*GRIDCEP, "run", "app.sql", *whole, "-o", "Sags=expected.jsonl"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        expected = read_lines(folder / "expected.jsonl")
        driver = Serve(folder)
        driver.command = [*GRIDCEP, "deploy", "app.sql", "--ray", cluster.address, "--topology", "net.yaml"]
        driver.command += ["--state", "state", "--idle", "inf", "-o", "Sags=sags.jsonl"]
        for producer in PRODUCERS:
            (folder / f"{producer}.jsonl").touch()
            driver.command += ["-i", f"Reading@{producer}=file:{folder}/{producer}.jsonl"]
        try:
            driver.start()
            figures = _follow(cluster, driver, paths, len(expected))
        finally:
            driver.kill()
        same = bool(expected) and _counted(read_lines(folder / "sags.jsonl")) == _counted(expected)
    return {"live_same_results": same, **figures, "live_events_per_s": rows / figures["live_seconds"]}


def _follow(cluster: LocalCluster, driver: Serve, paths: Sequence[Path], results: int) -> dict[str, float]:
    def usage() -> tuple[float, float, Counter[tuple[str, str]]]:
        nodes = [processes_of(node) for node in cluster.nodes]
        actors = [process for own in nodes for process in own if is_actor(process)]
        sent = sum((bytes_sent({process.pid for process in own}) for own in nodes[1:]), Counter())
        return cpu_seconds([_process(driver.process.pid)]), cpu_seconds(actors), sent

    def is_done() -> bool:
        assert driver.process.poll() is None, driver.log
        return (driver.folder / "sags.jsonl").read_bytes().count(b"\n") >= results

    before, started = usage(), time.monotonic()
    for producer, path in zip(PRODUCERS, paths, strict=True):
        with (driver.folder / f"{producer}.jsonl").open("ab") as stream:
            stream.write(path.read_bytes())
    wait_until(is_done, seconds=900, step=0.2)
    seconds, after = time.monotonic() - started, usage()
    return {
        "live_driver_share": (after[0] - before[0]) / (after[1] - before[1]),
        "live_traffic_share": (after[2] - before[2]).total() / sum(path.stat().st_size for path in paths),
        "live_worker_cores": (after[1] - before[1]) / seconds,
        "live_seconds": seconds,
    }


def three_nodes() -> LocalCluster:
    return LocalCluster([labels_for([name]) for name in ("control", *PRODUCERS)])


def show(figures: dict[str, Any]) -> None:
    rate = f"{figures['live_events_per_s']:,.0f} events/s, {figures['live_worker_cores']:.1f} cores busy"
    print(f"Live, same results as run   {figures['live_same_results']} ({rate})")
    print(
        f"Live, the driver's time     {figures['live_driver_share']:.1%} of the workers' (target: at most 5%)"
    )
    print(f"Live, bytes from producers  {figures['live_traffic_share']:.1%} of the raw (target: at most 10%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of events")
    options = parser.parse_args()
    isolate_this_process()
    with three_nodes() as cluster:
        figures = measure(cluster, round(ROWS * options.scale))
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        show(figures)


if __name__ == "__main__":
    main()
