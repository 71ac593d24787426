"""Runs a query on Flink, at the best set-up known for one small machine, on loopback only."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import run_process
from benchmarks.workloads import cached

_JVM_ARGS = "-Xmx2g -XX:+UseParallelGC"
_SETTINGS = {
    "parallelism.default": "2",
    "state.backend.type": "hashmap",
    "pipeline.object-reuse": "true",
    "table.local-time-zone": "UTC",
    "rest.address": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "jobmanager.rpc.address": "127.0.0.1",
    "jobmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
}
# Run by the Python that has Flink, which need not have gridcep.
_SCRIPT = f"""
import sys
from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment
configuration = Configuration()
for key, value in {_SETTINGS!r}.items():
    configuration.set_string(key, value)
settings = EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(configuration)
tables = TableEnvironment.create(settings.build())
for statement in sys.argv[1:]:
    tables.execute_sql(statement).wait()
"""


@dataclass(frozen=True)
class Job:
    """A query over the table `events`, with the columns of its input and its output in Flink's types."""

    columns: str
    output: str
    query: str


@dataclass(frozen=True)
class Flink:
    python: str

    def version(self) -> str | None:
        """None if that Python has no Flink, or there is no Java."""
        script = "from importlib.metadata import version; print(version('apache-flink'))"
        if not shutil.which(self.python) or not (shutil.which("java") or "JAVA_HOME" in os.environ):
            return None
        done = subprocess.run([self.python, "-c", script], capture_output=True, text=True)
        return None if done.returncode else done.stdout.strip()

    def run(self, job: Job, events: Path) -> tuple[float, str]:
        """The whole process's seconds, and the results as CSV without a header."""
        source = cached(f"headless-{events.name}", lambda path: _without_header(events, path))
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results")
            # With no lag at all, Flink drops events of equal time.
            watermark = "WATERMARK FOR ts AS ts - INTERVAL '0.001' SECOND"
            statements = [
                f"CREATE TABLE events ({job.columns}, {watermark}) {_stored_at(source)}",
                f"CREATE TABLE results ({job.output}) {_stored_at(results)}",
                f"INSERT INTO results {job.query}",
            ]
            environment = {**os.environ, "JVM_ARGS": _JVM_ARGS, "FLINK_LOG_DIR": folder}
            usage = run_process([self.python, "-c", _SCRIPT, *statements], environment=environment)
            return usage.seconds, "".join(part.read_text() for part in sorted(results.glob("part-*")))


def _stored_at(path: Path) -> str:
    quoted = str(path).replace("'", "''")
    return f"WITH ('connector' = 'filesystem', 'path' = '{quoted}', 'format' = 'csv')"


def _without_header(source: Path, target: Path) -> None:
    with source.open("rb") as reading, target.open("wb") as writing:
        reading.readline()
        shutil.copyfileobj(reading, writing)
