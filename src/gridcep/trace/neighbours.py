"""OVER and joins, whose events may wait for others around them."""

from dataclasses import replace

import numpy as np

from gridcep.compute.columns import Vector
from gridcep.model.events import seqs
from gridcep.plan.join import Join
from gridcep.plan.over import Over
from gridcep.plan.stage import Stage
from gridcep.trace.answer import Finding, Findings, Outcome
from gridcep.trace.recording import from_table
from gridcep.trace.seen import Seen
from gridcep.trace.wording import counted, listed


def trace_over(seen: Seen, stage: Over) -> Findings:
    """It drops nothing, so all that it can do is to hold rows back."""
    awaited = "its partition to close" if stage.order else "the rest of its frame"
    waiting = seen.asked & ~_given(seen, replace(stage, top=None))
    return Findings(_about(seen, waiting, Outcome.OPEN, "waiting", f"is waiting for {awaited}"))


def trace_join(seen: Seen, stage: Join) -> Findings:
    events = seen.asked & ~from_table(stage, seen.rows)
    answered, served = (_given(seen, replace(stage, outer=outer)) for outer in (True, False))
    found = _about(
        seen, events & ~answered, Outcome.OPEN, "waiting", f"is waiting for rows of {stage.name} that may fit"
    )
    if len(lonely := np.flatnonzero(events & answered & ~served)):
        sought = seen.values(int(lonely[-1]), stage.on)
        text = (
            f"found no row of {stage.name}{f' for {listed(sought)}' if sought else ''} that met the "
            f"conditions"
        )
        text += ", and goes on without one" * stage.outer
        found += _about(
            seen,
            events & answered & ~served,
            Outcome.FIRED if stage.outer else Outcome.STOPPED,
            "no_row",
            text,
        )
    return Findings(found)


def _given(seen: Seen, stage: Stage) -> Vector:
    """Which rows have come out of it."""
    given = np.zeros(len(seen.times), bool)
    given[seqs(seen.rerun(stage, finish=seen.finished))] = True
    return given


def _about(seen: Seen, among: Vector, outcome: Outcome, cause: str, said: str) -> list[Finding]:
    """One finding, on the last of these rows."""
    if not len(rows := np.flatnonzero(among)):
        return []
    row, others = (
        int(rows[-1]),
        f" So it is with {counted(len(rows) - 1, 'earlier event')}." * (len(rows) > 1),
    )
    text = f"{seen.whose(row)}The event at {seen.at(row)} {said}.{others}"
    return [
        Finding(
            int(seen.times[row]),
            outcome,
            cause,
            text,
            [seen.event(row, taken=outcome is not Outcome.STOPPED)],
        )
    ]
