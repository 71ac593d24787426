"""`gridcep run`."""

from time import monotonic
from typing import Annotated

import pyarrow as pa
import typer

from gridcep.cli import file_options as files
from gridcep.cli import job_options as shared
from gridcep.cli.results import Destinations, Results
from gridcep.cli.summary import report_counts, report_funnel, with_progress
from gridcep.model.time import parse_moment
from gridcep.plan.graph import Plan
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Rounds, run_embedded

Threads = Annotated[
    int | None, typer.Option("--threads", min=1, max=1024, help="Default: one for each core.")
]


def command(
    app: shared.App,
    inputs: shared.Inputs = None,
    tables: shared.Tables = None,
    select: shared.Select = None,
    outputs: shared.Outputs = None,
    output_format: shared.Format = None,
    timezone: shared.Timezone = "UTC",
    until: shared.Until = None,
    rejects: shared.Rejects = None,
    strict: shared.Strict = False,
    threads: Threads = None,
    date_order: files.DateOrder = None,
    epoch_unit: files.EpochUnit = None,
    columns: files.Columns = None,
    decimal: files.Decimal = None,
    separator: files.Separator = None,
    encoding: files.Encoding = None,
    sort_memory: files.SortMemory = None,
) -> None:
    """Run an application to the end of its files."""
    started = monotonic()
    if threads is not None:
        pa.set_cpu_count(threads)
    flags = files.FileFlags(date_order, epoch_unit, columns, decimal, separator, encoding, sort_memory)
    job = shared.open_job(app, inputs, tables, flags, timezone)
    shared.spare_inputs(app, job, outputs, rejects)
    job.strict, job.prefilters = strict, True
    end = None if until is None else parse_moment(until, timezone)

    def drive(plan: Plan, arrivals: Rounds) -> Runtime:
        with Results(plan, Destinations(select, outputs, output_format, rejects)) as results:
            job.on_reject = results.reject
            return run_embedded(plan, with_progress(job, arrivals), results.deliver, end)

    runtime = job.run(drive)
    selected = runtime.plan.selected(select)
    matched = runtime.consumers[selected.name].events
    if not matched:
        report_funnel(selected, runtime.node.units, job.tally.filtered_out)
    report_counts(job, matched, monotonic() - started, shed=runtime.shed, kept_rejects=rejects is not None)
