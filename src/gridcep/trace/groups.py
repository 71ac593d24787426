"""Windows, contexts and lookups."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import flags
from gridcep.compute.evaluate import evaluate
from gridcep.model.events import Batch, seqs, times
from gridcep.model.expr import Expr
from gridcep.model.types import BIGINT
from gridcep.plan.context import CLOSES, START, Context, ContextAggregate
from gridcep.plan.lookup import Lookup
from gridcep.plan.window import WINDOW_END, WINDOW_START, Window
from gridcep.trace.answer import Finding, Findings, Outcome
from gridcep.trace.conditions import Condition, Rows, verdict
from gridcep.trace.recording import from_table
from gridcep.trace.seen import Seen, latest
from gridcep.trace.spelling import Speller
from gridcep.trace.wording import counted, listed


def trace_aggregate(seen: Seen, stage: Window | ContextAggregate) -> Findings:
    """Each group with its aggregates: as they came out, or as they stand so far."""
    groups = seen.rerun(finish=True)
    closed = set(_identities(groups if seen.finished else seen.rerun()))
    first_events = seqs(groups)
    touches = (times(groups) >= seen.scope.decided) & (seen.times[first_events] <= seen.scope.end)
    shown, omitted = latest(np.flatnonzero(touches & seen.scope.of_key(groups, stage)))
    speller = Speller((stage,), seen.style)
    found = []
    for index in shown:
        group, row = groups.slice(index, 1), int(first_events[index])
        names = [named.name for named in stage.aggregates if named.name not in ("$causes", "$priority")]
        values = listed(seen.style.values({speller.name(name): group.column(name) for name in names}))
        lead = f"{seen.whose(row)}{_extent(seen, stage, group)}"
        if next(_identities(group)) in closed:
            text = f"{lead} gave {values or 'a row'}."
            found.append(Finding(int(times(group)[0]), Outcome.FIRED, "closed", text))
        else:
            so_far = f", with {values} so far" if values else ""
            text = f"{lead} is still open{so_far}; {seen.time_reached(row)}."
            found.append(Finding(int(seen.times[row]), Outcome.OPEN, "window_open", text))
    return Findings(found, omitted)


def _identities(groups: Batch) -> Iterator[tuple[int, int]]:
    return zip(times(groups).tolist(), seqs(groups).tolist(), strict=True)


def _extent(seen: Seen, stage: Window | ContextAggregate, group: Batch) -> str:
    names = (WINDOW_START, WINDOW_END) if isinstance(stage, Window) else (START,)
    bounds = [group.column(name).cast(BIGINT)[0].as_py() for name in names]
    if None in bounds:
        return "The whole input"
    noun = "window" if isinstance(stage, Window) else f"instance of {stage.name}"
    return f"The {noun} from {' to '.join(map(seen.style.moment, bounds))}"


def trace_context(seen: Seen, stage: Context) -> Findings:
    results = seen.rerun()
    closes = flags(results.column(CLOSES))
    ends = dict(zip(seqs(results)[closes].tolist(), times(results)[closes].tolist(), strict=True))
    opened = np.zeros(len(seen.times), bool)
    opened[seqs(results)[~closes]] = True
    rows, omitted = latest(np.flatnonzero(seen.asked & ~flags(seen.rows.column(CLOSES))))
    found = []
    for row in rows:
        time, whose = int(seen.times[row]), seen.whose(row)
        if opened[row]:
            end = f"closed at {seen.style.moment(ends[row])}" if row in ends else "has not closed"
            text = f"{whose}{stage.name} opened at {seen.at(row)}, and {end}."
            found.append(Finding(time, Outcome.FIRED, "opened", text))
        else:
            text = f"{whose}The event at {seen.at(row)} did not open {stage.name} anew, since it was open."
            found.append(Finding(time, Outcome.STOPPED, "already_open", text))
    return Findings(found, omitted)


def trace_lookup(seen: Seen, stage: Lookup) -> Findings:
    """One finding for all the events that have the same values to look up."""
    served = np.zeros(len(seen.times), bool)
    served[seqs(seen.rerun(replace(stage, outer=False)))] = True
    unserved = np.flatnonzero(seen.asked & ~served)
    slots, is_row = seen.slots_by(stage.on), from_table(stage, seen.rows)
    _, lasts = np.unique(slots[unserved][::-1], return_index=True)
    shown, omitted = latest(np.sort(unserved[::-1][lasts]))
    found = []
    for row in shown:
        candidates = np.flatnonzero(is_row & (slots == slots[row]))
        is_context = stage.withdraws and not stage.of_stream
        finding = (_outside if is_context else _without_row)(seen, stage, row, candidates)
        others = int(np.count_nonzero(slots[unserved] == slots[row])) - 1
        text = finding.text + (f" So it was with {counted(others, 'earlier event')}." if others else "")
        if stage.outer:
            finding, text = replace(finding, outcome=Outcome.FIRED), f"{text} The event goes on without one."
        found.append(replace(finding, text=text, events=[seen.event(row, taken=stage.outer)]))
    return Findings(found, omitted)


def _outside(seen: Seen, stage: Lookup, row: int, edges: Rows) -> Finding:
    whose = f" for {listed(seen.values(row, stage.on))}" if stage.on else ""
    before, after = edges[edges < row], edges[edges > row]
    nearby = [f"the last closed at {seen.at(int(edge))}" for edge in before[-1:]]
    nearby += [f"the next opened at {seen.at(int(edge))}" for edge in after[:1]]
    around = ", and ".join(nearby) or "none ever opened"
    text = f"At {seen.at(row)} no instance of {stage.name} was open{whose}: {around}."
    return Finding(int(seen.times[row]), Outcome.STOPPED, "outside_context", text)


def _without_row(seen: Seen, stage: Lookup, row: int, candidates: Rows) -> Finding:
    sought = seen.values(row, stage.on)
    lead = f"At {seen.at(row)}, {stage.name} had no row" + (f" for {listed(sought)}" if sought else "")
    finding = Finding(int(seen.times[row]), Outcome.STOPPED, "no_row", f"{lead}.")
    earlier = candidates[candidates < row]
    if None in sought.values():
        return replace(finding, text=f"{lead}, since NULL equals nothing.")
    if len(candidates) and not len(earlier):
        return replace(finding, text=f"{lead}: the first is valid from {seen.at(int(candidates[0]))}.")
    if stage.where is None or not len(earlier):
        return finding

    def read(atom: Expr) -> pa.Array:
        side = int(earlier[-1]) if atom.columns() & set(stage.found) else row
        return evaluate(atom, seen.rows.slice(side, 1))

    checks = Condition(stage.where, seen.speller).failures(read)
    if not checks:
        return replace(finding, text=f"{lead} any more: a later one with its key had replaced it.")
    text = f"{lead} that met all of ON. With the last of {len(earlier):,}, {verdict(checks[0])}."
    return replace(finding, cause="condition", text=text, checks=checks)
