"""WHERE and HAVING, and the filters that the planner puts ahead of a pattern."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import flags, present
from gridcep.compute.evaluate import evaluate, holds
from gridcep.model.events import SEQ
from gridcep.model.expr import Column, Expr, conjuncts
from gridcep.plan.basic import Select
from gridcep.plan.lookup import Lookup
from gridcep.plan.stage import Stage
from gridcep.trace.answer import Check, Event, Finding, Findings, Outcome
from gridcep.trace.conditions import Condition, Mask, nearest, verdict
from gridcep.trace.seen import Seen
from gridcep.trace.wording import counted


def trace_select(seen: Seen, stage: Select) -> Findings:
    if stage.where is None:
        return Findings()
    source = stage.inputs[0]
    if isinstance(source, Lookup) and stage.label == f"no row of {source.name} fits":
        return Findings(list(_excluded(seen, stage.where, source.name)))
    return Findings(list(refusals(seen, stage.where, seen.asked)))


def _excluded(seen: Seen, condition: Expr, table: str) -> Iterator[Finding]:
    """The condition of an ANTI JOIN is the planner's, and would tell the user nothing."""
    if len(rows := np.flatnonzero(seen.asked & ~flags(holds(condition, seen.rows)))):
        row = int(rows[-1])
        others = f" So it was with {counted(len(rows) - 1, 'earlier event')}." if len(rows) > 1 else ""
        text = f"At {seen.at(row)}, a row of {table} fitted, so ANTI JOIN dropped the event.{others}"
        yield Finding(int(seen.times[row]), Outcome.STOPPED, "has_row", text, [seen.event(row, taken=False)])


def refusals(seen: Seen, condition: Expr, among: Mask, role: str = "") -> Iterator[Finding]:
    """One finding for all the events at which the same part is the first to be false, or NULL."""
    noun = "window" if seen.stage.inputs[0].kind in ("window", "context_aggregate") else "event"
    for part in conjuncts(condition):
        true, null = flags(holds(part, seen.rows)), ~present(evaluate(part, seen.rows))
        for failed in (among & ~true & ~null, among & null):
            if len(rows := np.flatnonzero(failed)):
                row = nearest(part, seen.rows, rows)
                checks = Condition(part, seen.speller).failures_at(seen.rows, row)
                text = f"{seen.whose(row)}At {seen.at(row)}, {verdict(checks[0])}."
                if len(rows) > 1:
                    text += (
                        f" The same stopped {counted(len(rows) - 1, 'other ' + noun)}, and none came closer."
                    )
                shown = sorted({int(rows[0]), row, int(rows[-1])})
                events = [seen.event(each, role, taken=False) for each in shown]
                yield Finding(int(seen.times[rows[-1]]), Outcome.STOPPED, "condition", text, events, checks)
        among = among & true


@dataclass(frozen=True)
class Miss:
    """An event that a step did not take."""

    event: Event
    checks: list[Check]


def with_miss(finding: Finding, miss: Miss | None) -> Finding:
    if miss is None:
        return finding
    text = f"{finding.text} An event came at {miss.event.time}, but {verdict(miss.checks[0])}."
    return replace(finding, text=text, events=[*finding.events, miss.event], checks=miss.checks)


@dataclass(frozen=True)
class Wanted:
    """An event that a step waited for: in the partition of `row`, from `start` until before `end`."""

    role: str
    row: int
    start: int
    end: int


def near_miss(seen: Seen, wanted: Wanted, source: Stage, condition: Expr | None = None) -> Miss | None:
    """The event that came closest, of those that the filters ahead of a stage kept from it.

    `source` is one of the stage's inputs, and `condition` stands in for its filter.
    """
    columns = {name: seen.rows.column(name) for name in seen.stage.group_keys}
    key: dict[Expr, pa.Scalar] = {Column(c.type, name): c[wanted.row] for name, c in columns.items()}
    while isinstance(source, Select):
        ahead = seen.others[source.id]
        key = {beneath(expr, source): value for expr, value in key.items()}
        test, condition = condition or source.where, None
        if test is not None and (miss := _closest(ahead, test, _candidates(ahead, key, wanted), wanted.role)):
            return miss
        source = source.inputs[0]
    return None


def beneath(expr: Expr, select: Select) -> Expr:
    """An expression over a Select's output, as one over its input."""
    values = {column.name: column.expr for column in select.columns}
    return expr.rewrite(lambda part: values.get(part.name, part) if isinstance(part, Column) else None)


def _candidates(ahead: Seen, key: Mapping[Expr, pa.Scalar], wanted: Wanted) -> pa.RecordBatch:
    first, last = ahead.times.searchsorted([wanted.start, wanted.end]).tolist()
    batch = ahead.rows.slice(first, max(0, last - first))
    for expr, value in key.items():
        values = evaluate(expr, batch)
        batch = batch.filter(pc.equal(values, value) if value.is_valid else values.is_null())
    return batch


def _closest(ahead: Seen, condition: Expr, batch: pa.RecordBatch, role: str) -> Miss | None:
    """Among the events that got past the most parts of the condition."""
    best, among = None, np.ones(batch.num_rows, bool)
    for part in conjuncts(condition) if batch.num_rows else ():
        true = flags(holds(part, batch))
        if (among & ~true).any():
            best = part, np.flatnonzero(among & ~true)
        among &= true
    if best is None:
        return None
    row = int(batch.column(SEQ)[nearest(best[0], batch, best[1])].as_py())
    checks = Condition(condition, ahead.speller).failures_at(ahead.rows, row)
    return Miss(ahead.event(row, role, taken=False), checks)
