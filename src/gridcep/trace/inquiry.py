"""One question: the plan to replay, what to record of it, and the answer that follows from the records."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import compress
from typing import Any

import numpy as np

from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.events import Batch, times, visible
from gridcep.model.time import BEGINNING, FOREVER, parse_moment
from gridcep.model.types import DATE, TIMESTAMP
from gridcep.operators.contract import Operator
from gridcep.plan.basic import Sort, Source
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.plan.sharing import SharedFilter
from gridcep.plan.stage import Stage
from gridcep.plan.window import Hopping, Window
from gridcep.trace import filters, groups, neighbours, patterns, situations, timers
from gridcep.trace.answer import MOST_SHOWN, Finding, Findings, Outcome, Question
from gridcep.trace.keys import Lineage
from gridcep.trace.losses import Losses
from gridcep.trace.recording import MOST_AROUND, Recorder, Scope
from gridcep.trace.seen import Seen
from gridcep.trace.wording import Style, counted

_TRACERS: dict[str, Callable[[Seen, Any], Findings]] = {
    "select": filters.trace_select,
    "match": patterns.trace_match,
    "situation": situations.trace_situation,
    "alarm": timers.trace_alarm,
    "silence": timers.trace_silence,
    "throttle": timers.trace_throttle,
    "window": groups.trace_aggregate,
    "sliding": groups.trace_aggregate,
    "over": neighbours.trace_over,
    "join": neighbours.trace_join,
    "context_aggregate": groups.trace_aggregate,
    "context": groups.trace_context,
    "lookup": groups.trace_lookup,
}


class Inquiry:
    def __init__(self, plan: Plan, question: Question, *, timed_on_arrival: bool = False) -> None:
        """`timed_on_arrival` says that events without a time column have the time at which they came."""
        asked = plan.query(question.query)
        self.query = Query(asked.name, _unshared(asked.stage), asked.stratum)
        # Without requirements, so that nothing is shed.
        self.plan = replace(plan, queries=(self.query,))
        self.stages = upstream([self.query.stage])
        self.sources = [stage for stage in self.stages if isinstance(stage, Source)]
        self.style = Style(plan.timezone, _has_clock(self.stages, timed_on_arrival))
        self.lineage = Lineage(self.stages, plan.timezone)
        self.keys = self.lineage.keys(question.keys)
        self.start, self.end = self._limit(question.start, BEGINNING), self._limit(question.end, FOREVER)
        if self.start > self.end:
            raise ProgramError("The range ends before it starts.")
        # The query or input that each stage belongs to.
        self.streams = {
            stage.id: query.name for query in (*plan.queries, asked) for stage in plan.own_stages[query.name]
        } | {source.id: source.name for source in self.sources}
        self.notes: list[str] = []
        self._scopes = self._scoped()
        self.recorders: dict[str, Recorder] = {}
        self._results: list[dict[str, Any]] = []
        self._fired = 0
        self._fired_before, self._fired_after = BEGINNING, FOREVER
        values = {s.name: [key.text for key in self.keys if key.columns(s)] for s in self.sources}
        earliest = min(scope.start for scope in self._scopes.values())
        self.losses = Losses(values, (earliest, self.end), self.style)

    def recorder(self, stage: Stage, operator: Operator) -> Recorder:
        self.recorders[stage.id] = Recorder(stage, operator, self._scopes[stage.id])
        return self.recorders[stage.id]

    def deliver(self, query: Query, batch: Batch) -> None:
        of_key, time = self._scopes[query.stage.id].of_key(batch, query.stage), times(batch)
        self._fired_before = int(time[of_key & (time < self.start)].max(initial=self._fired_before))
        self._fired_after = int(time[of_key & (time > self.end)].min(initial=self._fired_after))
        rows = np.flatnonzero(of_key & (self.start <= time) & (time <= self.end))
        self._fired += len(rows)
        for row in rows[: MOST_SHOWN - len(self._results)].tolist():
            result = visible(batch).slice(row, 1)
            values = self.style.values(dict(zip(result.schema.names, result.columns, strict=True)))
            self._results.append({"time": self.style.moment(int(time[row])), "values": values})

    def note_waiting(self, stage: Stage, batch: Batch, port: int) -> None:
        """Events that an operator has not been given yet."""
        scope, time = self._scopes[stage.id], times(batch)
        asked = scope.of_key(batch, stage.inputs[port]) & (scope.start <= time) & (time <= scope.end)
        if asked.any() and not _is_of_tables(stage.inputs[port]):
            recorder = self.recorders[stage.id]
            whose = "the fleet" if recorder.device_time is None else "their device"
            self.notes.append(
                f"{self.streams[stage.id]} has yet to see {counted(int(asked.sum()), 'event')} from "
                f"{self.style.moment(int(time[asked].min()))} on: they wait until all its inputs have "
                "passed that time by their LATENESS."
                + f" It keeps the time of {whose}."
                * (recorder.is_live and not stage.looks_up_table)
            )

    def note_late(self, stage: Stage, batch: Batch, causes: Iterable[str]) -> None:
        """Events that came too late for an operator of the replay."""
        scope, time = self._scopes[stage.id], times(batch)
        asked = scope.of_key(batch, *stage.inputs) & (scope.start <= time) & (time <= scope.end)
        for row, cause in compress(enumerate(causes), asked):
            self.losses.late(self.streams[stage.id], stage.describe(), batch.slice(row, 1), cause)

    def answer(self) -> dict[str, Any]:
        """Once the replay is over."""
        seen: dict[str, Seen] = {}
        for stage in self.stages:
            seen[stage.id] = Seen(self.recorders[stage.id], self.style, seen)
        traced = [(each, _traced(each)) for each in seen.values() if _is_step(each.stage)]
        bounds = {"from": self.start, "to": self.end}
        return {
            "query": self.query.name,
            "key": {key.name: key.text for key in self.keys},
            "key_columns": self.lineage.key_columns,
            **{name: self.style.moment(t) if BEGINNING < t < FOREVER else None for name, t in bounds.items()},
            "summary": self._summary(traced),
            "fired": self._fired,
            "results": self._results,
            "steps": [self._step(each, findings) for each, findings in traced],
            "losses": [asdict(loss) for loss in self.losses.shown],
            "notes": list(dict.fromkeys([*self._remarks(seen), *self.notes])),
        }

    def _limit(self, text: str | None, default: int) -> int:
        if text is None:
            return default
        if self.style.has_clock:
            return parse_moment(text[:200], self.style.timezone)
        if text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 19:
            return int(text)
        raise ProgramError(
            f"The events of {self.query.name} have only an order. Give the range in its numbers."
        )

    def _scoped(self) -> dict[str, Scope]:
        """Earlier stages are asked about the earlier events that can still bear on a result in the range."""
        ends: dict[str, int] = {}
        for stage in self.stages:
            # A window that begins in the range is followed to its result.
            is_window = isinstance(stage, Window) and isinstance(stage.shape, Hopping)
            latest = max((ends[source.id] for source in stage.inputs), default=self.end)
            ends[stage.id] = min(FOREVER, latest + (_look_back(stage) if is_window else 0))
        scopes, decided = {}, {self.query.stage.id: self.start}
        for stage in reversed(self.stages):
            start = max(BEGINNING, decided[stage.id] - _look_back(stage))
            end = max((ends[source.id] for source in stage.inputs), default=self.end)
            if _is_of_tables(stage):
                start = decided[stage.id] = BEGINNING
            scopes[stage.id] = Scope(self.keys, start, decided[stage.id], end)
            for source in stage.inputs:
                decided[source.id] = min(start, decided.get(source.id, start))
        return scopes

    def _step(self, seen: Seen, findings: Findings) -> dict[str, Any]:
        shown = sorted(sorted(findings.found, key=_telling)[-MOST_SHOWN:], key=lambda finding: finding.time)
        return {
            "stream": self.streams[seen.stage.id],
            "operator": seen.stage.id,
            "kind": seen.stage.kind,
            "description": seen.stage.describe(),
            "entered": int(seen.asked.sum()),
            "passed": seen.recorder.passed,
            "omitted": findings.omitted + len(findings.found) - len(shown),
            "findings": [asdict(finding) | {"time": self.style.moment(finding.time)} for finding in shown],
        }

    def _summary(self, traced: list[tuple[Seen, Findings]]) -> str:
        whose = " for " + ", ".join(f"{key.name} {key.text}" for key in self.keys) if self.keys else ""
        if self._fired:
            return f"{self.query.name} fired {counted(self._fired, 'time')}{whose}."
        reason = "No event that it reads came in this range."
        for seen, findings in traced:
            if misses := [finding for finding in findings.found if finding.outcome is not Outcome.FIRED]:
                stream = self.streams[seen.stage.id]
                reason = ("" if stream == self.query.name else f"In {stream}: ") + max(
                    misses, key=_telling
                ).text
            elif findings.found or (seen.asked.any() and reason.startswith("No event that")):
                reason = "What got furthest gave no result of this key in this range."
        lost = " Events were lost that may have mattered." if self.losses.count else ""
        return f"{self.query.name} did not fire{whose}. {reason}{lost}"

    def _remarks(self, seen: Mapping[str, Seen]) -> Iterator[str]:
        moment = self.style.moment
        if not self._fired and self._fired_before > BEGINNING:
            yield f"It last fired at {moment(self._fired_before)}, before this range."
        if not self._fired and self._fired_after < FOREVER:
            yield f"It next fired at {moment(self._fired_after)}, after this range."
        for source in self.sources:
            if not source.is_table and not seen[source.id].asked.any():
                yield self._absence(source, seen[source.id].recorder)
        for each in seen.values():
            recorder = each.recorder
            if each.stage.needs_order and (recorder.lacks_history or recorder.lacks_sequel):
                yield (
                    f'The findings for "{each.stage.describe()}" rest on {MOST_AROUND:,} events '
                    "on either side of the range, and not on all. The results do rest on all."
                )
        if self.losses.count > len(self.losses.shown):
            yield f"Only the last {len(self.losses.shown)} of {self.losses.count:,} losses are listed."
        if self.losses.others:
            yield f"Events set aside with another key or time in their text: {self.losses.others:,}."

    def _absence(self, source: Source, recorder: Recorder) -> str:
        keys = [key for key in self.keys if key.columns(source)]
        whose = " with " + " and ".join(f"{key.name} {key.text}" for key in keys) if keys else ""
        first, last = map(self.style.moment, recorder.extent)
        if recorder.extent[0] < FOREVER:
            return f"{source.name} has no event{whose} in this range, but has from {first} to {last}."
        unknown = (key for key in keys if key.text not in recorder.known[key.name])
        hints = "".join(suggestion(key.text, sorted(recorder.known[key.name])) for key in unknown)
        return f"{source.name} has no event{whose} at all.{hints}"


def _traced(seen: Seen) -> Findings:
    """A kind of stage without a tracer is a step that only counts what entered and what passed."""
    tracer = _TRACERS.get(seen.stage.kind)
    if tracer is None or not seen.rows.num_rows or seen.recorder.has_failed:
        return Findings()
    findings = tracer(seen, seen.stage)
    current = [f for f in findings.found if f.time >= seen.scope.decided or f.outcome is Outcome.OPEN]
    return Findings(current, findings.omitted)


def _telling(finding: Finding) -> tuple[int, bool, int]:
    """The further it got, the more it tells; then what names a condition, then the latest."""
    return finding.reached.done if finding.reached else 0, bool(finding.checks), finding.time


def _is_step(stage: Stage) -> bool:
    """Whether it can stop an event, or events begin there."""
    return stage.kind not in ("select", "union") or getattr(stage, "where", None) is not None


def _is_of_tables(stage: Stage) -> bool:
    return all(each.is_table for each in upstream([stage]) if isinstance(each, Source))


def _look_back(stage: Stage) -> int:
    return FOREVER - BEGINNING if stage.look_back is None else stage.look_back


def _has_clock(stages: tuple[Stage, ...], timed_on_arrival: bool) -> bool:
    timed = [stage for stage in stages if isinstance(stage, Source | Sort) and stage.time_column]
    if not timed:
        return timed_on_arrival
    return any(stage.schema.field(stage.time_column).type in (TIMESTAMP, DATE) for stage in timed)


def _unshared(root: Stage) -> Stage:
    """Without the filters that rules share, so that it is a rule's own condition that stops an event."""
    done: dict[str, Stage] = {}
    for stage in upstream([root]):
        inputs = tuple(done[source.id] for source in stage.inputs)
        if isinstance(stage, SharedFilter):
            done[stage.id] = inputs[0]
        else:
            done[stage.id] = stage if inputs == stage.inputs else replace(stage, inputs=inputs)
    return done[root.id]
