"""What the console costs a server that is working flat out: `python -m benchmarks.console [--json]`.

One server runs the tamper pattern, with evidence, on a source that never runs dry. Short spells with and
without the console open in Chromium take turns. Throughput is counted by the server's own processor time,
since the browser would otherwise be charged for the core that it takes on this machine. The sampler runs in
both. The share of the threads beside the engine's, which is far less noisy, is given too. Then some
connections ask for the whole history again and again, and read nothing.

What `why` costs is measured twice. Keeping its input: pairs of servers, one with `--why-memory 0`, take turns
while the other is stopped. A running trace: spells with and without one trace after another take turns, and
throughput is counted by the clock, since the trace shares the interpreter with the engine.
"""

import argparse
import json
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import httpx

from benchmarks.measure import BenchmarkError, Row
from gridcep.model.time import MILLISECOND, parse_moment
from tests.console.browsers import chromium, find_chromium
from tests.services import Serve

_APP = """
CREATE STREAM events (ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Suspected AS SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES A.ts AS opened, B.ts AS seen
  PATTERN (A X*? B) WITHIN INTERVAL '2' MINUTE
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage')
QOS latency <= 2000 ms;
CREATE STREAM Dip AS SELECT meter, state FROM ALARM (events) PARTITION BY meter RAISE WHEN voltage < 207;
"""
_BATCH = 5_000
_START_MS = 1_577_836_800_000
_VIEWS = ("overview", "alerts", "requirements", "graph")
_STALLED_CONNECTIONS, _UNREAD_REQUESTS = 20, 200
_ROUNDS_OF_A_PAIR = 4
# More than fit in the input that is kept, so that its memory has stopped growing.
_EVENTS_TO_FILL = 1_000_000


class Flood:
    """The server's source."""

    def __init__(self) -> None:
        chance = random.Random(1)
        kinds = chance.choices(["reading", "cover_open", "bad_voltage"], [96, 2, 2], k=20 * _BATCH)
        events = (
            {"meter": f"m{chance.randrange(10_000)}", "kind": kind, "voltage": 190 if "bad" in kind else 230}
            for kind in kinds
        )
        # Each lacks its opening brace, and its time.
        self._tails = [json.dumps(event)[1:].encode() for event in events]

    def read(self, position: int | None) -> tuple[list[bytes], int]:
        first = position or 0
        tails = self._tails[first % len(self._tails) :][:_BATCH]
        events = [b'{"ts":%d,%b' % each for each in enumerate(tails, _START_MS + first)]
        return events, first + _BATCH


@contextmanager
def _server(*more_flags: str) -> Iterator[tuple[Serve, httpx.Client]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.sql").write_text(_APP)
        flags = ("--input", "events=python:benchmarks.console:Flood", "--output", "Suspected=out.jsonl")
        root = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        server = Serve(folder, "app.sql", "--state", "state", "--http", "0", *flags, *more_flags, env=root)
        try:
            with httpx.Client(base_url=server.start().url, trust_env=False, timeout=60) as client:
                yield server, client
        finally:
            server.kill()


def _accepted(client: httpx.Client) -> int:
    return int(client.get("/status").json()["events"]["events"]["accepted"])


def _cpu_seconds(server: Serve) -> dict[int, float]:
    """By thread."""
    threads = Path(f"/proc/{server.process.pid}/task").iterdir()
    return {int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in threads}


def _resident_mb(server: Serve) -> float:
    pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 1e6


def _spell(
    server: Serve, client: httpx.Client, seconds: float, meanwhile: Callable[[float], None] = time.sleep
) -> dict[str, float]:
    def look() -> tuple[int, dict[int, float]]:
        return _accepted(client), _cpu_seconds(server)

    events_before, cpu_before = look()
    started = time.monotonic()
    meanwhile(seconds)
    events, cpu = look()
    by_clock = (events - events_before) / (time.monotonic() - started)
    used = {thread: after - cpu_before.get(thread, 0) for thread, after in cpu.items()}
    total = sum(used.values())
    if events == events_before:
        raise BenchmarkError(f"The server has stopped taking events:\n{server.log}")
    return {
        "rate": (events - events_before) / total,
        "beside": 1 - used[server.process.pid] / total,
        "by_clock": by_clock,
    }


def _median(spells: list[dict[str, float]], key: str) -> float:
    return statistics.median(spell[key] for spell in spells)


def _losses(without: list[dict[str, float]], within: list[dict[str, float]], key: str) -> list[float]:
    """In percent, for each pair of spells."""
    return [100 * (1 - b[key] / a[key]) for a, b in zip(without, within, strict=True)]


def _extremes(losses: list[float]) -> dict[str, list[float]]:
    return {"least_and_most_loss_percent": [round(min(losses), 1), round(max(losses), 1)]}


def open_console(server: Serve, client: httpx.Client, rounds: int, seconds: float) -> Row:
    closed, opened = [], []
    with chromium() as browser:
        page = browser.new_page()
        for number in range(rounds):
            page.goto("about:blank")
            closed.append(_spell(server, client, seconds))
            page.goto(f"{server.url}/#/{_VIEWS[number % len(_VIEWS)]}")
            page.get_by_text("Suspected").locator("visible=true").first.wait_for()
            opened.append(_spell(server, client, seconds))
    losses = _losses(closed, opened, "rate")
    details = {
        "events_per_cpu_second_closed": round(_median(closed, "rate")),
        "events_per_cpu_second_open": round(_median(opened, "rate")),
        **_extremes(losses),
        "cpu_percent_outside_the_loop_closed": round(100 * _median(closed, "beside"), 2),
        "cpu_percent_outside_the_loop_open": round(100 * _median(opened, "beside"), 2),
    }
    return Row("Open console", statistics.median(losses), 5, "% of throughput", details=details)


def stalled_browsers(server: Serve, client: httpx.Client, seconds: float) -> Row:
    before, resident = _spell(server, client, seconds), _resident_mb(server)
    answer_mb = len(client.get("/console/pulse").content) / 1e6
    with ExitStack() as stack:
        for _ in range(_STALLED_CONNECTIONS):
            stalled = stack.enter_context(socket.socket())
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.connect((client.base_url.host, client.base_url.port))
            stalled.sendall(b"GET /console/pulse HTTP/1.1\r\nHost: localhost\r\n\r\n" * _UNREAD_REQUESTS)
        time.sleep(seconds)
        during, growth = _spell(server, client, seconds), _resident_mb(server) - resident
    asked_mb = _STALLED_CONNECTIONS * _UNREAD_REQUESTS * answer_mb
    details = {
        "connections": _STALLED_CONNECTIONS,
        "unread_answers_mb": round(asked_mb),
        "throughput_kept": round(during["rate"] / before["rate"], 2),
    }
    return Row("Stalled browsers", growth, 50, "MB more memory", details=details)


def running_trace(server: Serve, client: httpx.Client, rounds: int, seconds: float) -> Row:
    durations, replayed = [], []

    def trace(for_seconds: float) -> None:
        give_up_at = time.monotonic() + for_seconds
        while (started := time.monotonic()) < give_up_at:
            answer = client.get("/why", params={"query": "Suspected", "key": "m17"}).raise_for_status().json()
            durations.append(time.monotonic() - started)
            first, last = (parse_moment(answer["reach"][end]) for end in ("from", "to"))
            # The source has one event in each millisecond.
            replayed.append((last - first) // MILLISECOND)

    alone, traced = [], []
    for _ in range(rounds):
        alone.append(_spell(server, client, seconds))
        traced.append(_spell(server, client, seconds, trace))
    losses = _losses(alone, traced, "by_clock")
    details = {
        "events_per_second_alone": round(_median(alone, "by_clock")),
        "events_per_second_traced": round(_median(traced, "by_clock")),
        **_extremes(losses),
        "seconds_per_trace": round(statistics.median(durations), 2),
        "events_per_trace": round(statistics.median(replayed)),
    }
    # Two threads share one interpreter.
    return Row("Running trace", statistics.median(losses), 50, "% of throughput", details=details)


def kept_input(rounds: int, seconds: float) -> Row:
    """Two processes of one program differ by a little, so each pair serves for only a few rounds."""
    off: list[dict[str, float]] = []
    keeping: list[dict[str, float]] = []
    while len(off) < rounds:
        with _server("--why-memory", "0") as without, _server() as within:
            for server, client in (without, within):
                while _accepted(client) < _EVENTS_TO_FILL:
                    _spell(server, client, seconds)
            turns = [(without, within[0], off), (within, without[0], keeping)]
            for _ in range(min(_ROUNDS_OF_A_PAIR, rounds - len(off))):
                for (server, client), other, spells in turns:
                    other.process.send_signal(signal.SIGSTOP)
                    # A checkpoint has fallen due while it was stopped.
                    _spell(server, client, seconds / 4)
                    spells.append(_spell(server, client, seconds) | {"resident": _resident_mb(server)})
                    other.process.send_signal(signal.SIGCONT)
                turns.reverse()
    losses = _losses(off, keeping, "rate")
    details = {
        "events_per_cpu_second_off": round(_median(off, "rate")),
        "events_per_cpu_second_keeping": round(_median(keeping, "rate")),
        **_extremes(losses),
        "resident_mb_off": round(_median(off, "resident")),
        "resident_mb_keeping": round(_median(keeping, "resident")),
    }
    return Row("Input kept for why", statistics.median(losses), 5, "% of throughput", details=details)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=4, help="of each spell")
    arguments = parser.parse_args()
    if find_chromium() is None:
        parser.error("chromium is not installed")
    with _server() as (server, client):
        # Until the state and the recent results are as large as they get.
        _spell(server, client, 2 * arguments.seconds)
        rows = [
            open_console(server, client, arguments.rounds, arguments.seconds),
            stalled_browsers(server, client, arguments.seconds),
            running_trace(server, client, arguments.rounds, arguments.seconds),
        ]
    rows.append(kept_input(arguments.rounds, arguments.seconds))
    if arguments.json:
        print(json.dumps({"cores": os.cpu_count(), "measures": [asdict(r) | {"met": r.met} for r in rows]}))
        return 0
    for row in rows:
        verdict = "met" if row.met else "MISSED"
        print(f"{row.name:<20}{row.value:>6.1f} {row.unit:<17}at most {row.limit:<4}{verdict}")
        print("    " + ", ".join(f"{key} {value}" for key, value in row.details.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
