"""Tries a draft on a sample, in a process of its own: it can be stopped, and takes nothing down with it.

The request names no file. The samples go to a temporary folder under names chosen here.
"""

import os
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from gridcep.compute.installed import NamedFunction, install, installed
from gridcep.connectors.files.input import FileInput
from gridcep.formats.options import ReadOptions
from gridcep.formats.writers import json_lines
from gridcep.model.errors import DataError, Error
from gridcep.model.events import EVIDENCE, Batch
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.job import Input, Job, Rounds, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.sql.compile import parse

SECONDS = 20
MEMORY_BYTES = 2**30
SHOWN_RESULTS = 100
_LARGEST_ANSWER = 8 * 2**20


class Trial(msgspec.Struct):
    program: str
    timezone: str
    # The queries whose results are wanted.
    queries: list[str]
    # By input, the content of a file. The other inputs are empty.
    samples: dict[str, bytes]
    epoch_unit: str | None = None
    date_order: str | None = None
    functions: tuple[NamedFunction, ...] = msgspec.field(default_factory=installed)


class _Results(msgspec.Struct):
    count: int = 0
    first: list[dict[str, msgspec.Raw]] = []


def run_trial(trial: Trial) -> bytes:
    """JSON: the events `accepted` and `rejected`, the first `rejects`, and each query's `results`."""
    # Arrow's own allocator reserves far more than it uses, which would count against the limit.
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
    with TemporaryDirectory(prefix="gridcep-trial-") as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__, folder],
                input=msgspec.json.encode(trial),
                capture_output=True,
                timeout=SECONDS,
                # What a sort spills must go with the folder, also when the trial is stopped.
                env=environment | {"TMPDIR": folder},
            )
        except subprocess.TimeoutExpired:
            raise DataError(f"The trial was stopped after {SECONDS} s. Try a smaller sample.") from None
    if done.returncode:
        too_large = f"The trial has failed. It may use {MEMORY_BYTES // 2**30} GiB; try a smaller sample."
        raise DataError(done.stdout.decode(errors="replace") or too_large)
    if len(done.stdout) > _LARGEST_ANSWER:
        raise DataError("The results of the trial are too large to show.")
    return done.stdout


def _outcome(trial: Trial) -> dict[str, object]:
    install(trial.functions)
    script = parse(trial.program)
    options = ReadOptions(trial.timezone, trial.date_order, trial.epoch_unit)
    inputs: dict[str, Input] = {need.name: MemoryInput([]) for need in script.inputs()}
    streams = {f"sample-{number}": name for number, name in enumerate(trial.samples, 1)}
    for file, name in streams.items():
        Path(file).write_bytes(trial.samples[name])
        inputs[name] = FileInput(name, [file], options)

    def drive(plan: Plan, arrivals: Rounds) -> dict[str, _Results]:
        results = {name: _Results() for name in trial.queries}

        def keep(query: Query, batch: Batch) -> None:
            _add(results[query.name], batch, plan.timezone)

        run_embedded(replace(plan, queries=tuple(map(plan.query, trial.queries))), arrivals, keep)
        return results

    job = Job(script, inputs, {"timezone": trial.timezone, "evidence": True})
    try:
        results = job.run(drive)
    except Error as error:
        if error.place is None or error.place.file not in streams:
            raise
        raise DataError(f"The sample of {streams[error.place.file]}: {error.message}") from None
    rejects = [
        {"stream": streams.get(reject.place.file), "line": reject.place.line, "cause": reject.cause}
        for reject in job.tally.first_rejects
    ]
    tally = {"accepted": job.tally.accepted, "rejected": job.tally.rejected}
    return {**tally, "rejects": rejects, "results": results}


def _add(results: _Results, batch: Batch, timezone: str) -> None:
    results.count += batch.num_rows
    shown = batch.slice(0, SHOWN_RESULTS - len(results.first))
    if shown.num_rows:
        rows = zip(json_lines(shown, timezone), shown.column(EVIDENCE).to_pylist(), strict=True)
        results.first += [{"result": msgspec.Raw(row), "evidence": msgspec.Raw(why)} for row, why in rows]


def _main(folder: str) -> None:
    os.chdir(folder)
    # The first also ends a trial whose server was killed.
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    trial = msgspec.json.decode(sys.stdin.buffer.read(), type=Trial)
    try:
        sys.stdout.buffer.write(msgspec.json.encode(_outcome(trial)))
    except Error as error:
        sys.stdout.buffer.write(error.message.encode())
        sys.exit(error.exit_status)


if __name__ == "__main__":
    _main(sys.argv[1])
