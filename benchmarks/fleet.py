"""`gridcep serve` on a fleet of meters with every kind of fault at once, through Mosquitto.

Results are compared with those of `gridcep run` on the same events, and alerts are timed from outside.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import servers
from benchmarks.fleet_traffic import FEEDERS, TOPICS, Event, Traffic, faulty_fleet, one_device, publish
from benchmarks.measure import BenchmarkError, gridcep_run, importing_from, source_tree
from tests.services import Mosquitto, Serve, find_mosquitto, read_lines, wait_until

Figures = dict[str, Any]
Result = dict[str, Any]

# As in the README.
TAMPER = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES Opened.ts AS opened, Bad.ts AS seen
  PATTERN (Opened Other*? Bad) WITHIN INTERVAL '2' MINUTE
  DEFINE Opened AS kind = 'cover_open', Bad AS kind = 'bad_voltage');
"""
_SILENT = """CREATE STREAM Silent AS
SELECT meter, detection_time() AS ts FROM SILENCE OF events PARTITION BY meter FOR {seconds} SECONDS;
"""
_SUMS = """CREATE STREAM Sums AS SELECT {key}, window_end, sum(wh) AS wh
FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '{seconds}' SECOND))
GROUP BY {key}, window_start, window_end;
"""
_FILES = ("--output", "Silent=Silent.jsonl", "--output", "Sums=Sums.jsonl")
# The API is only there for the status, so what it would turn on stays off, as in the README's command.
_STATUS_ONLY = ("--http", "127.0.0.1:0", "--no-evidence", "--why-memory", "0")
# Results that fall due this close to the end are not compared: the server may rightly still wait for them.
_SETTLING_SECONDS = 7
_TARGETS = {"median_ms": "under 20", "bytes_per_device": "at most 100", "growth_percent": "at most 10"}


@dataclass(frozen=True)
class _Served:
    start: int
    sent: list[float]
    # Each with the moment at which it came back from the broker.
    alerts: list[tuple[float, Result]]
    files: dict[str, list[Result]]
    status: Figures
    usage: Figures


def bare(traffic: Traffic) -> Figures:
    """The baseline: a paho client that republishes each bad voltage and does nothing else."""
    with servers.mosquitto() as broker, servers.peer("republish", broker.port, TOPICS) as peer:
        peer.start()
        messages = broker.collect("alerts")
        start, sent = publish(traffic, broker.port)
        count = sum(event.kind == "bad_voltage" for event in traffic.events)
        wait_until(lambda: len(messages) >= count, 600)
    return _latency(traffic, start, sent, _stamped(messages), "ts")


def tamper(traffic: Traffic, tree: Path | None) -> Figures:
    served = _serve(TAMPER, traffic, tree)
    return _fleet_figures(traffic, served, _run(TAMPER, traffic, served.start, "result")["result"])


def tamper_beside_one_device(traffic: Traffic, tree: Path | None) -> Figures:
    """Checks the status's bytes from outside. The difference also holds the rule's own state."""
    figures = tamper(traffic, tree)
    alone = _serve(TAMPER, one_device(traffic), tree).usage["resident_mb"]
    more = (figures["resident_mb"] - alone) * 1e6 / len(traffic.offsets)
    return figures | {"resident_mb_with_one_device": alone, "resident_bytes_per_device": more}


def three_rules(traffic: Traffic, tree: Path | None, period: float) -> Figures:
    """A meter is silent once it has missed a round. Every reading is 1 Wh, so a sum counts its events."""
    silent = _SILENT.format(seconds=max(1, round(1.5 * period)))
    sql = silent + _SUMS.format(key="feeder", seconds=max(1, round(period / 2))) + TAMPER
    served = _serve(sql, traffic, tree, *_FILES)
    expected = _run(sql, traffic, served.start, "result", "Silent", "Sums")
    end = served.start + traffic.seconds - _SETTLING_SECONDS

    def settled(name: str, due: Callable[[Result], float]) -> list[list[Result]]:
        return [[row for row in side[name] if due(row) < end] for side in (served.files, expected)]

    silences = settled("Silent", lambda row: _seconds(row["ts"]) - traffic.offsets[row["meter"]])
    sums = settled("Sums", lambda row: _seconds(row["window_end"]))
    ours, whole = (sum(row["wh"] for row in side) for side in sums)
    # Earlier windows hold only the events of slow clocks and backlogs, which come after the fleet has passed.
    current = ([row for row in side if _seconds(row["window_end"]) > served.start] for side in sums)
    return (
        _fleet_figures(traffic, served, expected["result"])
        | agreement("silences", *silences)
        | agreement("sums", *current)
        | {"events_missing_from_sums": whole - ours}
    )


def new_keys(tree: Path | None, rate: int, seconds: int) -> Figures:
    """Every event of a followed file is from a new meter, and one in ten leaves a match open."""
    sql = _SILENT.format(seconds=30) + _SUMS.format(key="meter", seconds=10) + TAMPER
    arguments = ("--input", "events=events.jsonl", "--output", "result=alerts.jsonl", *_FILES, *_STATUS_ONLY)
    samples, tenth = [], max(1, rate // 10)
    with importing_from(tree), servers.serve(sql, *arguments) as server:
        with (server.folder / "events.jsonl").open("wb", buffering=0) as file:
            server.start()
            began = time.time()
            for step in range(10 * seconds):
                time.sleep(max(0.0, began + step / 10 - time.time()))
                now, numbers = time.time(), range(step * tenth, (step + 1) * tenth)
                events = (
                    Event(0, now, f"m{n:09}", f"f{n % FEEDERS}", "reading" if n % 10 else "cover_open")
                    for n in numbers
                )
                file.write(b"".join(event.payload(0) + b"\n" for event in events))
                samples.append(servers.resident_mb(server, with_files=False))
        ended = time.time()
        status = _status_once_read(server, numbers.stop)
        behind = time.time() - ended
    # Over a tenth of the run each, since memory rises and falls with checkpoints.
    third = len(samples) // 3
    early, late = statistics.median(samples[third - seconds : third]), statistics.median(samples[-seconds:])
    return {
        "keys": numbers.stop,
        "resident_mb_at_a_third": early,
        "resident_mb_at_the_end": late,
        "growth_percent": 100 * (late / early - 1),
        "highest_mb": max(samples),
        "seconds_behind_at_the_end": behind,
    } | _losses(status)


def agreement(name: str, found: list[Result], expected: list[Result]) -> Figures:
    ours, right = (Counter(map(_plain, rows)) for rows in (found, expected))
    return {
        f"{name}_of_run": right.total(),
        f"{name}_found": (ours & right).total(),
        f"{name}_extra": sum(count for row, count in ours.items() if row not in right),
        f"{name}_repeated": sum(count for row, count in (ours - right).items() if row in right),
    }


def _serve(sql: str, traffic: Traffic, tree: Path | None, *outputs: str) -> _Served:
    with servers.mosquitto() as broker, importing_from(tree):
        with servers.serve(sql, *_urls(broker), *outputs, *_STATUS_ONLY) as server:
            server.start()
            messages, cpu_before = broker.collect("alerts"), servers.cpu_seconds(server)
            start, sent = publish(traffic, broker.port)
            usage = {
                "resident_mb": servers.resident_mb(server, with_files=False),
                "percent_of_a_core": 100 * (servers.cpu_seconds(server) - cpu_before) / traffic.seconds,
            }
            status = _status_once_read(server, len(sent))
            # A server that has fallen behind gets the same time to settle as one that has kept up.
            time.sleep(_SETTLING_SECONDS if outputs else 0)
            server.stop()
            files = {path.stem: read_lines(path) for path in server.folder.glob("*.jsonl")}
        # The broker keeps order, so once this is back every alert is.
        broker.publish("alerts", [b"end"])
        wait_until(lambda: messages and messages[-1].payload == b"end")
    return _Served(start, sent, _stamped(messages[:-1]), files, status, usage)


def _urls(broker: Mosquitto) -> list[str]:
    return ["--input", f"events={broker.url(TOPICS)}", "--output", f"result={broker.url('alerts')}"]


def _status_once_read(server: Serve, count: int) -> Figures:
    def status() -> Figures | None:
        if server.process.poll() is not None:
            raise BenchmarkError(f"The server has ended:\n{server.log[-3000:]}")
        with urllib.request.urlopen(f"{server.url.rstrip('/')}/status", timeout=600) as answer:
            now = json.load(answer)
        return now if sum(stream["read"] for stream in now["events"].values()) >= count else None

    return wait_until(status, 600, 0.2)


def _run(sql: str, traffic: Traffic, start: int, *queries: str) -> dict[str, list[Result]]:
    with tempfile.TemporaryDirectory() as folder:
        app, events = Path(folder, "app.sql"), Path(folder, "events.jsonl")
        app.write_text(sql)
        events.write_bytes(b"".join(event.payload(start) + b"\n" for event in traffic.events))
        paths = {name: Path(folder, f"{name}.jsonl") for name in queries}
        outputs = (f"--output={name}={path}" for name, path in paths.items())
        gridcep_run(app, {"events": events}, "--until", "2200-01-01T00:00:00Z", *outputs)
        return {name: read_lines(path) for name, path in paths.items()}


def _fleet_figures(traffic: Traffic, served: _Served, expected: list[Result]) -> Figures:
    return (
        agreement("alerts", [alert for _, alert in served.alerts], expected)
        | _latency(traffic, served.start, served.sent, served.alerts, "seen")
        | _losses(served.status)
        | _clocks(traffic, served.status)
        | served.usage
    )


def _latency(
    traffic: Traffic, start: int, sent: list[float], alerts: list[tuple[float, Result]], column: str
) -> Figures:
    causes = {
        (event.meter, _seconds(json.loads(event.payload(start))["ts"])): moment
        for event, moment in zip(traffic.events, sent, strict=True)
        if event.kind == "bad_voltage"
    }
    delays = [1e3 * (came - causes[alert["meter"], _seconds(alert[column])]) for came, alert in alerts]
    median, p99 = np.percentile(delays, [50, 99]).tolist() if delays else (None, None)
    # If the publisher falls behind its timetable, the network's delay is longer than is claimed.
    slips = np.array(sent) - [event.due for event in traffic.events]
    slip = 1e3 * float(np.percentile(slips, 99) - slips.min())
    return {"median_ms": median, "p99_ms": p99, "publisher_p99_slip_ms": slip}


def _losses(status: Figures) -> Figures:
    (stream,) = status["events"].values()
    by_rule = {f"late_for_{name}": query["late"] for name, query in status.get("queries", {}).items()}
    return {"events": stream["read"], "rejected": stream["rejected"], "late": stream["late"], **by_rule}


def _clocks(traffic: Traffic, status: Figures) -> Figures:
    """Nothing, for a release that keeps no time by device."""
    if "clocks" not in status:
        return {}
    (clocks,), devices = status["clocks"].values(), len(traffic.offsets)
    true, words = Counter(traffic.faults.values()), {"ahead": "fast", "behind": "slow"}
    listed = clocks["faults"]
    in_units = sum(unit.get("timekeeping_bytes", 0) for unit in status["engine"]["units"].values())
    return {
        "fast_clocks": true["fast"],
        "counted_ahead": clocks["ahead"],
        "slow_clocks": true["slow"],
        "counted_behind": clocks["behind"],
        "clocks_named": len(listed),
        "clocks_named_rightly": sum(
            traffic.faults.get(each["device"].rpartition("/")[2]) == words[each["fault"]] for each in listed
        ),
        "devices_known": clocks["devices"],
        "bytes_per_device": (clocks["bytes"] + in_units) / devices,
        "bytes_per_device_in_the_stream": clocks["bytes"] / devices,
        "bytes_per_device_in_the_rules": in_units / devices,
    }


def _stamped(messages: list[Any]) -> list[tuple[float, Result]]:
    # paho stamps a message with the monotonic clock.
    return [(message.timestamp, json.loads(message.payload)) for message in messages]


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _plain(row: Result) -> tuple[object, ...]:
    """Without its id, and with its times as numbers, since they can be spelled in several ways."""
    values = {name: value for name, value in row.items() if name != "_id"}
    for name in values.keys() & {"ts", "opened", "seen", "window_end"}:
        values[name] = _seconds(values[name])
    return tuple(sorted(values.items()))


def _show(results: dict[str, dict[str, Figures]]) -> None:
    for scenario, trees in results.items():
        print(f"\n{scenario:<36}" + "".join(f"{tree:>12}" for tree in trees))
        for key in dict.fromkeys(key for figures in trees.values() for key in figures):
            values = (figures.get(key) for figures in trees.values())
            cells = ("-" if value is None else f"{round(value, 1):,}" for value in values)
            target = f"   target: {_TARGETS[key]}" if key in _TARGETS and scenario != "bare" else ""
            print(f"  {key.replace('_', ' '):<34}" + "".join(f"{cell:>12}" for cell in cells) + target)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=["bare", "tamper", "rules", "keys"])
    parser.add_argument("--devices", type=int, default=100_000)
    parser.add_argument("--rate", type=int, default=5_000, help="messages a second, before the backlogs")
    parser.add_argument("--rounds", type=int, default=4, help="how often each meter sends")
    parser.add_argument("--keys-seconds", type=int, default=900, help="of the run with ever new keys")
    parser.add_argument("--release", type=source_tree, metavar="PATH", help="also measure this src folder")
    arguments = parser.parse_args()
    if arguments.devices < 20 or arguments.rounds < 3 or min(arguments.rate, arguments.keys_seconds) < 1:
        parser.error("the least is 20 devices, 3 rounds, a rate of 1, and 1 second")
    if find_mosquitto() is None and arguments.only != ["keys"]:
        parser.error("mosquitto is not installed")
    return arguments


def main() -> int:
    arguments = _arguments()
    traffic = faulty_fleet(arguments.devices, arguments.rate, arguments.rounds)
    # Or the collector's passes over the timetable would stall the publisher, and count as latency.
    gc.freeze()
    trees = {"gridcep": None} | ({"release": arguments.release} if arguments.release else {})
    scenarios: dict[str, Callable[[Path | None], Figures]] = {
        "bare": lambda _: bare(traffic),
        "tamper": lambda tree: tamper_beside_one_device(traffic, tree),
        "rules": lambda tree: three_rules(traffic, tree, arguments.devices / arguments.rate),
        "keys": lambda tree: new_keys(tree, arguments.rate, arguments.keys_seconds),
    }
    results: dict[str, dict[str, Figures]] = {}
    for name in arguments.only or scenarios:
        for label, tree in ({"paho": None} if name == "bare" else trees).items():
            print(f"{name}, {label} ...", file=sys.stderr)
            results.setdefault(name, {})[label] = scenarios[name](tree)
    if arguments.json:
        sizes = {"cores": os.cpu_count(), "devices": arguments.devices, "rate": arguments.rate}
        print(json.dumps(sizes | {"scenarios": results}))
    else:
        _show(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
