"""MATCH_RECOGNIZE: puts into words what the operator reports of its attempts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from gridcep.compute.aggregates import aggregate
from gridcep.compute.columns import flags
from gridcep.compute.evaluate import holds
from gridcep.matcher.cells import Layout
from gridcep.matcher.measures import Matches, Measures
from gridcep.matcher.observer import Observer, PatternAttempt, Stop
from gridcep.matcher.program import compile_pattern
from gridcep.model.events import SEQ, seqs
from gridcep.model.expr import Classifier, Column, Expr, Named, connected
from gridcep.model.time import FOREVER, format_duration
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.basic import Select
from gridcep.plan.match import Match, RowsPerMatch
from gridcep.plan.prefilters import prefilters
from gridcep.trace.answer import Check, Finding, Findings, Outcome, Progress
from gridcep.trace.conditions import Condition, Mask, Rows, verdict
from gridcep.trace.filters import Miss, Wanted, beneath, near_miss, refusals, with_miss
from gridcep.trace.seen import Seen, latest
from gridcep.trace.wording import counted


@dataclass(frozen=True)
class _Match:
    start: int
    rows: list[int]
    labels: list[str]


@dataclass(frozen=True)
class _Attempt:
    report: PatternAttempt
    # The rows of its partition, and its place among them.
    rows: Rows
    start: int

    def row(self, place: int) -> int:
        return int(self.rows[self.start + place])


def trace_match(seen: Seen, stage: Match) -> Findings:
    return _Tracer(seen, stage).findings()


class _Tracer:
    def __init__(self, seen: Seen, stage: Match) -> None:
        self._seen, self._stage = seen, stage
        self._conditions = {named.name: Condition(named.expr, seen.speller) for named in stage.definitions}
        self._prefilters = prefilters(stage.definitions)
        self._program = compile_pattern(stage.pattern)
        self._fewest = self._program.shortest
        self._observer = Observer()
        self._matches = self._real_matches()
        self._starts = np.zeros(len(seen.times), bool)
        self._starts[[match.start for match in self._matches]] = True

    def findings(self) -> Findings:
        seen = self._seen
        skipped = np.zeros(len(seen.times), bool)
        for match in self._matches:
            skipped[self._skipped(match)] = True
        prefilter = self._first_prefilter()
        can_start = (
            np.ones(len(seen.times), bool) if prefilter is None else flags(holds(prefilter, seen.rows))
        )
        free = seen.asked & ~self._starts & ~skipped
        asked = [n for n, m in enumerate(self._matches) if seen.asked[m.rows or [m.start]].any()]
        matches, unshown = latest(np.array(asked, np.intp))
        starts, unfollowed = latest(np.flatnonzero(free & can_start))
        found = [finding for n in matches for finding in self._matched(self._matches[n], can_start)]
        reports = seen.observe(set(starts)).patterns if starts else {}
        found += [self._ended(row, reports[row]) for row in starts if row in reports]
        if prefilter is not None:
            for refusal in refusals(seen, prefilter, free, "start"):
                text = f"No attempt could start. {refusal.text}"
                found.append(replace(refusal, text=text, reached=Progress(0, self._fewest)))
        return Findings(found, unshown + unfollowed)

    def _real_matches(self) -> list[_Match]:
        gathered = {"$rows": Column(BIGINT, SEQ), "$labels": Classifier(TEXT)}
        measures = tuple(Named(name, aggregate("array_agg", [expr])) for name, expr in gathered.items())
        results = self._seen.rerun(self._measuring(measures), observer=self._observer)
        columns = (seqs(results).tolist(), *(results.column(name).to_pylist() for name in gathered))
        return [
            _Match(rows[0] if rows else last, rows or [], labels or [])
            for last, rows, labels in zip(*columns, strict=True)
        ]

    def _measuring(self, measures: tuple[Named, ...]) -> Match:
        return replace(self._stage, measures=measures, carried=(), rows=RowsPerMatch.ONE)

    def _first_prefilter(self) -> Expr | None:
        """What a row must fulfil by itself to start an attempt."""
        program = self._program
        first = dict.fromkeys(map(program.variable_of, program.start_of_partition + program.start))
        tests = [self._prefilters[name] for name in first if name in self._prefilters]
        return connected("or", tests) if tests and len(tests) == len(first) else None

    def _skipped(self, match: _Match) -> list[int]:
        """The rows after a match's first at which no attempt starts."""
        return match.rows[1 : 1 + self._observer.skips.get(match.start, 0)]

    def _matched(self, match: _Match, can_start: Mask) -> Iterator[Finding]:
        seen = self._seen
        last = (match.rows or [match.start])[-1]
        time, whose = int(seen.times[last]), seen.whose(last)
        text = f"{whose}{_runs(match.labels) or 'The empty pattern'} matched, from {seen.at(match.start)}."
        events, reached = seen.events(match.rows, match.labels), Progress(self._fewest, self._fewest)
        yield Finding(time, Outcome.FIRED, "matched", text, events, reached=reached)
        if rows := [row for row in self._skipped(match) if can_start[row] and seen.asked[row]]:
            text = (
                f"{whose}No attempt started at {counted(len(rows), 'event')} from {seen.at(rows[0])} on, "
                f"which the match from {seen.at(match.start)} had taken. See AFTER MATCH SKIP."
            )
            yield Finding(time, Outcome.STOPPED, "skipped", text, [seen.event(rows[0], taken=False)])

    def _ended(self, first: int, report: PatternAttempt) -> Finding:
        seen, program, rows = self._seen, self._program, self._seen.partition(first)
        attempt = _Attempt(report, rows, int(rows.searchsorted(first)))
        lead = f"{seen.whose(first)}The attempt from {seen.at(first)}"
        begun = Finding(int(seen.times[first]), Outcome.OPEN, "waiting", lead)
        if report.stop is Stop.MATCHED:
            text = f"{lead} has matched, but waits in case a longer or an earlier match is preferred."
            return replace(begun, cause="undecided", text=text, reached=Progress(self._fewest, self._fewest))
        if report.all_but_end is not None and report.stop is not Stop.CUT:
            return self._lacked_end(self._took(begun, attempt, report.all_but_end, 0), attempt)
        if not report.paths:
            text = f"{lead} is not at the start or the end of its partition, which ^ or $ requires."
            return replace(begun, outcome=Outcome.STOPPED, cause="anchor", text=text)
        best = min(report.paths, key=program.remaining.__getitem__)
        begun = self._took(begun, attempt, report.paths[best], program.remaining[best])
        if report.stop is Stop.CUT:
            return replace(begun, cause="cut", text=f"{begun.text}, and was followed no further.")
        if report.stop is Stop.CONDITION:
            refused = self._refused(begun, attempt)
            if not report.length and attempt.start and program.start != program.start_of_partition:
                return replace(refused, text=f"{refused.text} Nor is it the first event, which ^ requires.")
            return refused
        return self._waited(begun, attempt, best)

    def _took(self, begun: Finding, attempt: _Attempt, path: NDArray[np.int64], missing: int) -> Finding:
        labels = [self._program.variables[mark >> 1] for mark in path.tolist()]
        return replace(
            begun,
            text=f"{begun.text} took {_runs(labels) or 'no row'}",
            events=self._seen.events(attempt.rows[attempt.start :][: len(path)].tolist(), labels),
            reached=Progress(max(0, self._fewest - missing), self._fewest),
        )

    def _lacked_end(self, begun: Finding, attempt: _Attempt) -> Finding:
        """The attempt took a whole match, but `$` did not follow it."""
        seen, report, took = self._seen, attempt.report, begun.text
        assert report.all_but_end is not None
        if attempt.start + len(report.all_but_end) == len(attempt.rows):
            return replace(begun, text=f"{took}, and waits for the end of the input, which $ requires.")
        row, within = attempt.row(len(report.all_but_end)), self._stage.within
        text = f"{took}, but $ requires the end of the partition, and an event followed at {seen.at(row)}."
        begun = replace(begun, events=[*begun.events, seen.event(row, "$", taken=False)])
        has_time = within is None or begun.time + within > seen.now_at(row)
        if report.stop is Stop.NO_MORE_ROWS and report.paths and has_time and not seen.finished:
            return replace(begun, text=f"{text} A longer match may still come.")
        if report.stop is Stop.CONDITION and report.paths:
            refused = self._refused(replace(begun, text=text[:-1]), attempt)
            return replace(refused, cause="anchor", events=begun.events)
        if within is not None and report.paths and not has_time:
            text += f" WITHIN {format_duration(within)} left no time for a longer match."
        return replace(begun, time=int(seen.times[row]), outcome=Outcome.STOPPED, cause="anchor", text=text)

    def _refused(self, begun: Finding, attempt: _Attempt) -> Finding:
        seen, program, paths = self._seen, self._program, attempt.report.paths
        row = attempt.row(attempt.report.length)
        failures: dict[str, list[Check]] = {}
        for state in sorted(paths, key=program.remaining.__getitem__):
            if (name := self._variable(state)) not in failures:
                failures[name] = self._failures(attempt, paths[state], state)
        reasons = "; and ".join(
            f"not {name}" + "".join(f", as {verdict(check)}" for check in checks[:1])
            for name, checks in failures.items()
        )
        return replace(
            begun,
            time=int(seen.times[row]),
            outcome=Outcome.STOPPED,
            cause="condition",
            text=f"{begun.text}. The event at {seen.at(row)} was {reasons}.",
            events=[*begun.events, seen.event(row, "|".join(failures), taken=False)],
            checks=[check for checks in failures.values() for check in checks],
        )

    def _failures(self, attempt: _Attempt, path: NDArray[np.int64], state: int) -> list[Check]:
        """Why the row after the path does not fit this state. The values are measures of such a match."""
        condition = self._conditions.get(self._variable(state))
        if condition is None:
            return []
        layout, atoms = Layout(), tuple(Named(str(n), atom) for n, atom in enumerate(condition.atoms))
        measures = Measures(self._measuring(atoms), self._program, layout)
        start = min(attempt.start, measures.before)
        end = start + len(path) + 1
        rows = attempt.rows[attempt.start - start :][: end + measures.after]
        marks = np.full(len(rows), -1)
        marks[start:end] = np.append(path, 2 * self._program.labels[state])
        match = np.array([[0, attempt.report.number, 0, start, end, len(rows)]])
        values = measures.compute(Matches(layout.stage(self._seen.rows.take(rows)).T, marks, match, True))
        return condition.failures(lambda atom: values[condition.atoms.index(atom)])

    def _waited(self, begun: Finding, attempt: _Attempt, state: int) -> Finding:
        seen, within, variable = self._seen, self._stage.within, self._variable(state)
        deadline = FOREVER if within is None else begun.time + within
        if within is not None and deadline <= seen.now_at(attempt.row(0)):
            limit = f"WITHIN {format_duration(within)} ran out at {seen.style.moment(deadline)}"
            text = f"{begun.text}, but {limit} before {variable} came."
            begun = replace(begun, time=deadline, outcome=Outcome.STOPPED, cause="time_limit", text=text)
        else:
            waits = "was waiting for {} when the input ended" if seen.finished else "still waits for {}"
            begun = replace(begun, text=f"{begun.text}, and {waits.format(variable)}.")
        return with_miss(begun, self._miss(attempt, state, deadline)) if attempt.report.length else begun

    def _miss(self, attempt: _Attempt, state: int, deadline: int) -> Miss | None:
        """A row that went to a gap, or that a filter ahead dropped, while the variable was waited for."""
        seen, path, variable = self._seen, attempt.report.paths[state], self._variable(state)
        last = attempt.row(len(path) - 1)
        if self._ends_in_gap(path, state) and (checks := self._failures(attempt, path[:-1], state)):
            return Miss(seen.event(last, variable, taken=False), checks)
        source, prefilter = self._stage.inputs[0], self._prefilters.get(variable)
        if not isinstance(source, Select):
            return None
        wanted = Wanted(variable, last, int(seen.times[last]) + 1, deadline)
        unfit = None if prefilter is None else near_miss(seen, wanted, source, beneath(prefilter, source))
        return unfit or near_miss(seen, wanted, source)

    def _ends_in_gap(self, path: NDArray[np.int64], state: int) -> bool:
        """Whether the last row went to a loop before this state, which could take the next one too."""
        program, last = self._program, self._program.variables[path[-1] >> 1]
        loops = (
            program.variable_of(before) == last and last in map(program.variable_of, follow)
            for before, follow in enumerate(program.follows)
            if state in follow
        )
        return last != self._variable(state) and len(path) > 1 and any(loops)

    def _variable(self, state: int) -> str:
        return self._program.variables[self._program.labels[state]]


def _runs(labels: list[str]) -> str:
    """Such as A B{3} C."""
    runs = [(name, len(list(run))) for name, run in groupby(labels)]
    words = [name if count == 1 else f"{name}{{{count}}}" for name, count in runs]
    return " ".join(words if len(words) <= 12 else [*words[:6], "...", *words[-5:]])
