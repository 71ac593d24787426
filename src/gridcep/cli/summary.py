"""What a run says on standard error: progress while it lasts, and the counts at its end."""

import sys
from collections.abc import Iterator, Mapping
from time import monotonic

from gridcep.formats.writers import printable
from gridcep.node.unit import Unit
from gridcep.plan.basic import Source
from gridcep.plan.graph import Query, upstream
from gridcep.runtime.job import Job, Rounds
from gridcep.runtime.timeline import Arrival

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0
_TERMINAL_SECONDS = 0.2


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def with_progress(job: Job, arrivals: Rounds) -> Iterator[list[Arrival]]:
    """A terminal gets one line that changes; a log gets a line now and then."""
    terminal = sys.stderr.isatty()
    started = monotonic()
    due = started + (_QUIET_SECONDS if terminal else _LOG_SECONDS / 2)
    try:
        for arrived in arrivals:
            yield arrived
            if (now := monotonic()) >= due:
                due = now + (_TERMINAL_SECONDS if terminal else _LOG_SECONDS)
                read = job.tally.read
                line = f"{job.fraction_read:4.0%}  {read:,} events, {read / (now - started):,.0f}/s"
                print(
                    f"\r{line}\x1b[K" if terminal else line,
                    end="" if terminal else "\n",
                    file=sys.stderr,
                    flush=True,
                )
    finally:
        if terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def report_counts(
    job: Job, matched: int, seconds: float, *, shed: int = 0, kept_rejects: bool = False
) -> None:
    tally = job.tally
    for remark in job.notes:
        note(remark)
    for reject in tally.first_rejects:
        note(f"{reject.place}: {reject.cause}")
    if more := tally.rejected - len(tally.first_rejects):
        note(f"... and {more:,} more rejected." + ("" if kept_rejects else " --rejects PATH keeps them all."))
    counts = f"{tally.read:,} read, {tally.rejected:,} rejected, " + (f"{shed:,} shed, " if shed else "")
    note(f"{counts}{matched:,} matched in {seconds:.2f} s ({tally.read / max(seconds, 1e-6):,.0f} events/s)")


def report_funnel(
    query: Query, units: Mapping[str, Unit], filtered_out: Mapping[str, int] | None = None
) -> None:
    """Shows at which step the events of a query without results were left behind."""
    note(f"Nothing matched {query.name}. How far the events got:")
    for stage in upstream([query.stage]):
        unit = units[stage.id]
        counts, steps = unit.counts, unit.operator.progress()
        sources = [each.name for each in (stage, *stage.inputs) if isinstance(each, Source)]
        early = sum((filtered_out or {}).get(name, 0) for name in sources)
        if not stage.inputs:
            note(f"  {counts.emitted + early:>12,}  {stage.describe()}")
        elif steps or counts.received + early != counts.emitted:
            note(f"  {counts.emitted:>12,}  out of {stage.describe()}, which got {counts.received + early:,}")
            for label, count in steps:
                note(f"  {count:>12,}    {label}")
