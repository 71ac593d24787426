"""What checkpoints cost a real `gridcep serve` that holds state for five million keys.

The server is watched from outside. A probe posts ten events of random keys every 5 ms, and times each answer,
which comes at the end of a step. So the slowest answer bounds the loop's longest pause. Linux tells the
processor time that the loop's thread took meanwhile, which other work on the machine does not lengthen.
"""

import argparse
import http.client
import json
import random
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.measure import BenchmarkError, Row, show_rows
from tests.services import Serve

KEYS = 5_000_000
_PER_POST, _PER_PROBE, _PROBE_SECONDS = 10_000, 10, 0.005
_STREAM = "CREATE STREAM Voltage (ts TIMESTAMP, meter TEXT, volts DOUBLE) TIME ts;"
RULES = {
    "alarm": """SELECT meter, state, lowest FROM ALARM (Voltage) PARTITION BY meter
        RAISE WHEN volts < 207 CLEAR WHEN volts > 212 MEASURES min(volts) AS lowest""",
    "window": """SELECT meter, avg(volts) AS mean, min(volts) AS lowest
        FROM TABLE(SESSION(TABLE Voltage PARTITION BY meter, DESCRIPTOR(ts), 1 DAY))
        GROUP BY meter, window_start""",
    "silence": "SELECT meter FROM SILENCE OF Voltage PARTITION BY meter FOR 1 DAY",
    "pattern": """SELECT * FROM Voltage MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
        MEASURES Low.ts AS since PATTERN (Low X*? Back) WITHIN INTERVAL '1' DAY
        DEFINE Low AS volts < 207, Back AS volts > 212)""",
}


class _Watched:
    def __init__(self, server: Serve) -> None:
        self._server, self._proc = server, Path(f"/proc/{server.process.pid}")
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)

    def post(self, meters: Iterable[int], volts: float) -> None:
        now = datetime.now(UTC).isoformat()
        lines = "\n".join(f'{{"ts":"{now}","meter":"m{meter}","volts":{volts}}}' for meter in meters)
        self._ask("POST", "/streams/Voltage/events", lines)

    def held(self) -> int:
        units = json.loads(self._ask("GET", "/status"))["engine"]["units"]
        return int(max(unit.get("raised", unit["memory"]) for unit in units.values()))

    def probe(self, keys: int, checkpoints: int) -> dict[str, float]:
        """Until so many more checkpoints are written."""
        chance, waits, work, until = random.Random(1), [], [], self._newest() + checkpoints
        while len(waits) % 20 or self._newest() < until:
            meters = [chance.randrange(keys) for _ in range(_PER_PROBE)]
            worked = self._loop_ms()
            time.sleep(_PROBE_SECONDS)
            posted = time.perf_counter()
            self.post(meters, chance.uniform(100, 200))
            waits.append(1e3 * (time.perf_counter() - posted))
            work.append(self._loop_ms() - worked)
        return {
            "slowest_answer_ms": max(waits),
            "p99_answer_ms": float(np.percentile(waits, 99)),
            "median_answer_ms": float(np.median(waits)),
            "most_loop_work_ms": max(work),
        }

    def memory_mb(self, field: str) -> float:
        return int((self._proc / "status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def forget_peak(self) -> None:
        (self._proc / "clear_refs").write_text("5")

    def close(self) -> None:
        self._connection.close()

    def _ask(self, method: str, path: str, body: str | None = None) -> bytes:
        self._connection.request(method, path, body, {"Content-Type": "application/x-ndjson"})
        answer = self._connection.getresponse()
        if (text := answer.read()) and answer.status >= 300:
            raise BenchmarkError(f"{path} answered {answer.status}: {text[:200]!r}\n{self._server.log}")
        return text

    def _loop_ms(self) -> float:
        return int((self._proc / "task" / self._proc.name / "schedstat").read_text().split()[0]) / 1e6

    def _newest(self) -> int:
        return max(int(path.name[-10:]) for path in self._server.folder.glob("state/checkpoint-*[0-9]"))


def measure(keys: int, checkpoints: int, interval: float = 5, rule: str = "alarm") -> list[Row]:
    app = f"{_STREAM} CREATE STREAM Low AS {RULES[rule]};"
    with servers.serve(app, "--http", "0", "--checkpoint-interval", str(interval)) as server:
        with closing(_Watched(server.start())) as watched:
            for first in range(0, keys, _PER_POST):
                watched.post(range(first, min(keys, first + _PER_POST)), 200)
            # The first of these checkpoints has the last keys of the load, up to a million.
            watched.forget_peak()
            pauses = watched.probe(keys, checkpoints)
            steady, peak = watched.memory_mb("VmRSS"), watched.memory_mb("VmHWM")
        server.kill()
        on_disk = sum(path.stat().st_size for path in server.folder.glob("state/*"))
        began = time.perf_counter()
        with closing(_Watched(server.start())) as watched:
            restart_seconds = time.perf_counter() - began
            after = watched.probe(keys, 1)
            restart_peak = watched.memory_mb("VmHWM")
            if (held := watched.held()) < keys:
                raise BenchmarkError(f"{held:,} of {keys:,} keys have their state after the restart.")
    pause = max(pauses["slowest_answer_ms"], after["slowest_answer_ms"])
    timings = pauses | {f"after_restart_{key}": value for key, value in after.items()}
    sizes = {"keys": keys, "steady_mb": steady, "peak_mb": peak, "on_disk_mb": on_disk / 1e6}
    restart = {"peak_mb": restart_peak, "seconds": restart_seconds}
    return [
        Row(name, value, limit, unit, False, {key: round(each, 1) for key, each in details.items()})
        for name, value, limit, unit, details in [
            ("Longest pause", pause, 20, "ms", timings),
            ("Memory in a checkpoint", peak / steady, 1.3, "x steady", sizes),
            ("Memory in a restart", restart_peak / steady, 1.3, "x steady", restart),
        ]
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--keys", type=int, default=KEYS)
    parser.add_argument("--checkpoints", type=int, default=4, help="how many to watch")
    parser.add_argument("--rule", choices=RULES, default="alarm")
    arguments = parser.parse_args()
    show_rows(measure(arguments.keys, arguments.checkpoints, rule=arguments.rule), as_json=arguments.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
