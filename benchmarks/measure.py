"""Times whole processes, and holds a figure beside its target."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

Command = Sequence[str | Path]

# On Linux a child's peak memory starts from its parent's, so a process that holds next to nothing starts it.
_LAUNCHER = """
import json, os, sys, time
report, *command = sys.argv[1:]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
seconds = time.perf_counter() - started
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(report, "w") as stream:
    json.dump([seconds, usage.ru_utime + usage.ru_stime, peak / 1e6], stream)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class BenchmarkError(Exception):
    """A measured process failed, or gave a wrong answer."""


@dataclass(frozen=True)
class Scale:
    """`rows` is the size of the main workloads; the others keep their proportion to it."""

    rows: int = 5_000_000
    # How often a process is run. The quickest run counts.
    repeats: int = 3


@dataclass(frozen=True)
class Row:
    """A figure and its target. Without a value, `note` says why."""

    name: str
    value: float | None
    limit: float
    unit: str
    at_least: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value >= self.limit if self.at_least else self.value <= self.limit


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


def run_process(command: Command, repeats: int = 1, environment: Mapping[str, str] | None = None) -> Usage:
    """The quickest of some runs, with the highest peak of memory of any."""
    runs = [_run_once(command, environment) for _ in range(repeats)]
    best = min(runs, key=lambda run: run.seconds)
    return Usage(best.seconds, best.cpu_seconds, max(run.peak_mb for run in runs), best.stdout)


def gridcep_run(app: Path, inputs: Mapping[str, Path], *flags: str, repeats: int = 1) -> Usage:
    """`gridcep run`, with the results as CSV in `stdout`."""
    named = [part for name, path in inputs.items() for part in ("--input", f"{name}={path}")]
    program = [sys.executable, "-c", "from gridcep.cli.main import main; main()"]
    return run_process([*program, "run", app, *named, "--format", "csv", *flags], repeats)


def arrow_read(path: Path, repeats: int = 1) -> Usage:
    """A process in which pyarrow only reads the file, on all cores."""
    script = "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])"
    return run_process([sys.executable, "-c", script, path], repeats)


def source_tree(text: str) -> Path:
    """For `--release`. Python would pass over a wrong path, and this tree would be compared with itself."""
    if not Path(text, "gridcep", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(
            f"{text} has no package gridcep; name the src folder of a built checkout"
        )
    return Path(text).resolve()


@contextmanager
def importing_from(tree: Path | None) -> Iterator[None]:
    """Processes that start meanwhile take gridcep from this folder, or without one as usual."""
    with patch.dict(os.environ, {"PYTHONPATH": str(tree)} if tree else {}):
        yield


def _run_once(command: Command, environment: Mapping[str, str] | None) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        report, output = Path(folder, "usage.json"), Path(folder, "stdout")
        with output.open("wb") as stream:
            done = subprocess.run(
                [sys.executable, "-S", "-c", _LAUNCHER, report, *command],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.PIPE,
                env=environment,
                text=True,
            )
        if done.returncode:
            shown = " ".join(map(str, command))
            raise BenchmarkError(f"{shown} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
        seconds, cpu_seconds, peak_mb = json.loads(report.read_text())
        return Usage(seconds, cpu_seconds, peak_mb, output.read_text())


def show_rows(rows: list[Row], *, as_json: bool) -> None:
    if as_json:
        measures = [asdict(row) | {"met": row.met} for row in rows]
        print(json.dumps({"cores": os.cpu_count(), "measures": measures}))
        return
    for row in rows:
        target = f"{'at least' if row.at_least else 'at most'} {row.limit}"
        print(f"{row.name:<27}{row.value:>7.2f} {row.unit:<15}{target:<13}{'met' if row.met else 'MISSED'}")
        print("    " + ", ".join(f"{key} {value:,}" for key, value in row.details.items()))
