"""`gridcep run`."""

import sys
from time import monotonic
from typing import Annotated

import pyarrow as pa
import typer

from gridcep.cli import job_options as shared
from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.cli.results import Destinations, Results
from gridcep.cli.summary import report_counts, report_funnel, with_progress
from gridcep.model.time import parse_moment
from gridcep.plan.graph import Plan
from gridcep.plan.warnings import doubtful
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Rounds, run_embedded

Threads = Annotated[
    int | None, typer.Option("--threads", min=1, max=1024, help="Default: one for each core.")
]


@with_file_flags
def command(
    app: shared.App,
    inputs: shared.Inputs = None,
    tables: shared.Tables = None,
    select: shared.Select = None,
    outputs: shared.Outputs = None,
    output_format: shared.Format = None,
    until: shared.Until = None,
    rejects: shared.Rejects = None,
    strict: shared.Strict = False,
    threads: Threads = None,
    *,
    flags: FileFlags,
) -> None:
    """Run an application to the end of its files."""
    timezone = flags.timezone
    started = monotonic()
    if threads is not None:
        pa.set_cpu_count(threads)
    job = shared.open_job(app, inputs, tables, flags, timezone)
    shared.spare_inputs(app, job, outputs, rejects)
    job.strict, job.prefilters = strict, True
    end = None if until is None else parse_moment(until, timezone)

    def drive(plan: Plan, arrivals: Rounds) -> Runtime:
        with Results(plan, Destinations(select, outputs, output_format, rejects)) as results:
            job.on_reject = results.reject
            return run_embedded(plan, with_progress(job, arrivals), results.deliver, end)

    runtime = job.run(drive)
    for finding in doubtful(runtime.plan):
        print(f"warning: {finding.message}", file=sys.stderr)
    selected = runtime.plan.selected(select)
    matched = runtime.consumers[selected.name].events
    if not matched:
        report_funnel(selected, runtime.node.units, job.tally.filtered_out)
    report_counts(job, matched, monotonic() - started, shed=runtime.shed, kept_rejects=rejects is not None)
