"""SEQUENCE, ALL OF and AT LEAST. Puts into words what the operator reports of its attempts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
import pyarrow as pa

from gridcep.compute.aggregates import aggregate
from gridcep.compute.evaluate import evaluate
from gridcep.matcher.observer import Observer, Taken, Veto
from gridcep.model.events import SEQ, times
from gridcep.model.expr import Call, Column, Expr, Literal, Named, Navigate
from gridcep.model.time import BEGINNING, FOREVER, format_duration
from gridcep.model.types import BIGINT
from gridcep.plan.basic import Select
from gridcep.plan.situation import CLOSES, FITS, Form, Pick, Situation, first_fit, steps_named
from gridcep.trace.answer import Finding, Findings, Outcome, Progress
from gridcep.trace.conditions import Condition, Mask, Read, Rows
from gridcep.trace.filters import Miss, Wanted, near_miss, with_miss
from gridcep.trace.seen import Seen, latest
from gridcep.trace.wording import listed, span

# How many events after a time limit are searched for the one that came too late.
_LOOK_AHEAD = 1_000
# How many combinations of repeated steps' events a condition is tried on.
_MOST_COMBINATIONS = 50


@dataclass(frozen=True)
class _Attempt:
    # Its events, oldest first, each with its step.
    taken: list[tuple[int, str]]
    # When it ends at the latest, and whether a context ends it then, or its WITHIN.
    deadline: int = FOREVER
    by_context: bool = False

    @property
    def first(self) -> int:
        return self.taken[0][0]

    @property
    def last(self) -> int:
        return self.taken[-1][0]

    def rows_of(self, step: str) -> list[int]:
        return [row for row, name in self.taken if name == step]


def trace_situation(seen: Seen, stage: Situation) -> Findings:
    return _Tracer(seen, stage).findings()


class _Tracer:
    def __init__(self, seen: Seen, stage: Situation) -> None:
        self._seen, self._stage = seen, stage
        self._conditions = [Condition(condition, seen.speller) for condition in stage.conditions]
        bits = np.asarray(seen.rows.column(FITS))
        closes = bits == CLOSES
        self._fits = {step.name: (bits >> i & 1 == 1) & ~closes for i, step in enumerate(stage.steps)}
        # The step that each required event belongs to.
        self._slots = [step.name for step in stage.steps for _ in range(step.required)]
        if stage.form is Form.AT_LEAST:
            self._slots = [" or ".join(self._fits)] * stage.count
            self._fits[self._slots[0]] = (bits != 0) & ~closes
        self._variety = self._distinct_values(bits)
        gathered = [
            replace(aggregate("array_agg", [Column(BIGINT, SEQ)]), variables=(s.name,)) for s in stage.steps
        ]
        measures = tuple(Named(f"${index}", expr) for index, expr in enumerate(gathered))
        self._results = seen.rerun(replace(stage, measures=measures))
        self._taken = [self._results.column(measure.name) for measure in measures]
        self._used = np.zeros(len(bits), bool)
        for rows in self._taken:
            self._used[np.asarray(rows.flatten())] = True
        self._consumed = self._used & stage.consume

    def findings(self) -> Findings:
        seen, stage = self._seen, self._stage
        opening = self._slots if stage.form is Form.ALL_OF else self._slots[:1]
        opens = np.logical_or.reduce([self._fits[name] for name in set(opening)])
        asked, began = self._survey_matches()
        settled = began if stage.form is Form.SEQUENCE else self._used
        matches, unshown = latest(np.flatnonzero(asked))
        starts, unfollowed = latest(np.flatnonzero(seen.asked & opens & ~settled))
        # The end of the input would only give matches, and those are known.
        observer = seen.observe(set(starts), finish=False) if starts else Observer()
        ended = filter(None, (self._ended(row, observer) for row in starts))
        found = [*map(self._matched, matches), *ended, *self._strays(opens)]
        return Findings(found, unshown + unfollowed)

    def _distinct_values(self, bits: Rows) -> Rows | None:
        if self._stage.distinct is None:
            return None
        if self._stage.distinct == FITS:
            return first_fit(bits).astype(np.intp)
        return self._seen.slots_by([self._stage.distinct])

    def _survey_matches(self) -> tuple[Mask, Mask]:
        """Which matches the question is about, and which events began a match."""
        seen, count = self._seen, self._results.num_rows
        of_key, firsts = np.zeros(count, bool), np.full(count, len(seen.times))
        for rows in self._taken:
            events, owners = np.asarray(rows.flatten()), np.asarray(rows.value_parent_indices())
            of_key[owners[seen.of_key[events]]] = True
            np.minimum.at(firsts, owners, events)
        began = np.zeros(len(seen.times), bool)
        began[firsts] = True
        in_range = (times(self._results) >= seen.scope.decided) & (seen.times[firsts] <= seen.scope.end)
        return of_key & in_range, began

    def _matched(self, index: int) -> Finding:
        seen = self._seen
        pairs = zip(self._stage.steps, self._taken, strict=True)
        taken = sorted((row, step.name) for step, rows in pairs for row in rows[index].as_py() or ())
        rows, names = zip(*taken, strict=True)
        text = f"{seen.whose(rows[0])}The attempt from {seen.at(rows[0])} matched."
        time, reached = int(times(self._results)[index]), Progress(len(self._slots), len(self._slots))
        return Finding(time, Outcome.FIRED, "matched", text, seen.events(rows, names), reached=reached)

    def _strays(self, opens: Mask) -> Iterator[Finding]:
        """Events of a later step, in a partition where nothing had begun."""
        seen, stage, first = self._seen, self._stage, self._slots[0]
        recently = "" if stage.within is None else f" in the {format_duration(stage.within)}"
        follows = np.logical_or.reduce([self._fits[name] for name in set(self._slots)]) & ~opens
        for rows in seen.partitions(seen.asked & follows)[0]:
            begun = np.maximum.accumulate(np.where(opens[rows], seen.times[rows], BEGINNING))
            # An attempt that ended in the range has a finding of its own.
            expired = begun < max(BEGINNING + 1, seen.scope.start if stage.within else BEGINNING)
            expired &= begun <= seen.times[rows] - (stage.within or 0)
            if len(strays := rows[expired & follows[rows] & seen.asked[rows]]):
                row, time = int(strays[-1]), int(seen.times[strays[-1]])
                role = next(name for name in self._slots if self._fits[name][row])
                lack = f"no {first} had come{recently} before it"
                text = f"{seen.whose(row)}{role} came at {seen.at(row)}, but {lack}."
                events, reached = [seen.event(row, role, taken=False)], Progress(0, len(self._slots))
                finding = Finding(time, Outcome.STOPPED, "not_begun", text, events, reached=reached)
                since = BEGINNING if stage.within is None else time - stage.within + 1
                yield with_miss(finding, self._filtered(Wanted(first, row, since, time)))

    def _ended(self, row: int, observer: Observer) -> Finding | None:
        """None for an attempt of a key that was set aside."""
        seen, stage = self._seen, self._stage
        if self._consumed[row]:
            attempt = _Attempt([(row, next(name for name in self._slots if self._fits[name][row]))])
            return self._finding(attempt, "consumed", "lost its first event, which another match consumed.")
        if row in observer.vetoes:
            return self._ruled_out(observer.vetoes[row])
        if (report := observer.situations.get(row)) is None:
            return None
        limit = FOREVER if stage.within is None else int(seen.times[row]) + stage.within
        attempt = _Attempt(self._named(report.taken), min(limit, report.closes), report.closes < limit)
        missing = self._missing(attempt)
        return self._incomplete(attempt, missing) if missing else self._complete(attempt)

    def _named(self, taken: Taken) -> list[tuple[int, str]]:
        """To the machine, all operands of AT LEAST are one step."""
        is_one = self._stage.form is Form.AT_LEAST
        return [(row, self._slots[0] if is_one else self._stage.steps[step].name) for row, step in taken]

    def _missing(self, attempt: _Attempt) -> list[str]:
        """The steps that can take the next event."""
        if self._stage.form is not Form.ALL_OF:
            return self._slots[len(attempt.taken) :][:1]
        return [
            name
            for name in dict.fromkeys(self._slots)
            if len(attempt.rows_of(name)) < self._slots.count(name)
        ]

    def _offered(self, attempt: _Attempt, step: str) -> Rows:
        """The step's events that came in time, after all that the attempt has."""
        rows = self._seen.partition(attempt.first)
        rows = rows[(rows > attempt.last) & (self._seen.times[rows] < attempt.deadline)]
        return rows.compress(self._fits[step][rows])

    def _allowed(self, attempt: _Attempt, step: str, rows: Rows) -> Rows:
        """Those of the rows that neither DISTINCT nor a condition speaks against."""
        if self._variety is not None:
            rows = rows[~np.isin(self._variety[rows], self._variety[[row for row, _ in attempt.taken]])]
        for condition, chosen in self._tests(attempt, step):
            if len(rows):
                rows = rows[condition.holds(self._reader(chosen, rows), len(rows))]
        return rows

    def _tests(self, attempt: _Attempt, step: str) -> Iterator[tuple[Condition, dict[str, int]]]:
        """The conditions that an event of this step must meet, each with events for the other steps."""
        for condition in self._conditions:
            if step in (names := steps_named(condition.expr)):
                others = sorted(names - {step})
                for rows in islice(product(*map(attempt.rows_of, others)), _MOST_COMBINATIONS):
                    yield condition, dict(zip(others, rows, strict=True))

    def _reader(self, chosen: dict[str, int], rows: Rows) -> Read:
        def read(atom: Expr) -> pa.Array:
            assert isinstance(atom, Navigate)
            if (row := chosen.get(atom.variables[0])) is None:
                return evaluate(atom.args[0], self._seen.rows.take(rows))
            return pa.repeat(evaluate(atom.args[0], self._seen.rows.slice(row, 1))[0], len(rows))

        return read

    def _ruled_out(self, veto: Veto) -> Finding:
        seen, attempt = self._seen, _Attempt(self._named(veto.taken))
        role = f"NOT {self._stage.steps[veto.step].name}"
        text = f"was ruled out by {role}, which came at {seen.at(veto.event)}."
        finding = self._finding(attempt, "forbidden", text, int(seen.times[max(veto.event, attempt.last)]))
        return replace(finding, events=[*finding.events, seen.event(veto.event, role, taken=False)])

    def _complete(self, attempt: _Attempt) -> Finding:
        seen, stage = self._seen, self._stage
        if stage.waits and attempt.by_context:
            text = f"was complete, but its context ended first, at {seen.style.moment(attempt.deadline)}."
            return self._finding(attempt, "context_ended", text, attempt.deadline)
        if stage.waits and attempt.deadline > seen.now_at(attempt.last):
            due = seen.style.moment(attempt.deadline)
            text = f"is complete, and fires at {due}; but {seen.time_reached(attempt.last)}."
            return replace(self._finding(attempt, "deadline", text), outcome=Outcome.OPEN)
        return self._not_picked(attempt)

    def _not_picked(self, attempt: _Attempt) -> Finding:
        is_latest = self._stage.pick is Pick.LATEST
        cause = ": PICK LATEST prefers later events" if is_latest else " for another choice of events"
        time = int(self._seen.times[attempt.last])
        return self._finding(attempt, "not_picked", f"was passed over{cause}.", time)

    def _incomplete(self, attempt: _Attempt, missing: list[str]) -> Finding:
        seen, stage = self._seen, self._stage
        awaited = " and ".join(f"another {name}" if attempt.rows_of(name) else name for name in missing)
        had = f"had {len(attempt.taken)} of {len(self._slots)} events"
        if attempt.deadline > seen.now_at(attempt.last):
            state = (
                f"was waiting for {awaited} when the input ended" if seen.finished else f"waits for {awaited}"
            )
            finding = replace(self._finding(attempt, "waiting", f"{had}, and {state}."), outcome=Outcome.OPEN)
        else:
            limit = (
                "its context ended"
                if attempt.by_context
                else f"WITHIN {format_duration(stage.within or 0)} ran out"
            )
            text = f"{had}, but {limit} at {seen.style.moment(attempt.deadline)} before {awaited} came."
            cause = "context_ended" if attempt.by_context else "time_limit"
            finding = self._finding(attempt, cause, text, attempt.deadline)
        finding = self._passed_over(finding, attempt, missing[0])
        return finding if finding.cause == "not_picked" else self._too_late(finding, attempt, missing[0])

    def _passed_over(self, finding: Finding, attempt: _Attempt, step: str) -> Finding:
        """Adds why the events that did come in time were not taken."""
        seen, offered = self._seen, self._offered(attempt, step)
        if not len(offered):
            wanted = Wanted(step, attempt.first, int(seen.times[attempt.last]) + 1, attempt.deadline)
            return with_miss(finding, self._filtered(wanted))
        allowed = self._allowed(attempt, step, offered)
        if len(free := allowed[~self._consumed[allowed]]):
            return self._not_picked(_Attempt([*attempt.taken, (int(free[0]), step)]))
        row = int(allowed[0] if len(allowed) else offered[-1])
        event = seen.event(row, step, taken=False)
        if len(allowed):
            text = f"{finding.text} The one at {event.time} was consumed by another match."
            return replace(finding, cause="consumed", text=text, events=[*finding.events, event])
        for condition, chosen in self._tests(attempt, step):
            if checks := condition.failures(self._reader(chosen, np.array([row]))):
                return with_miss(finding, Miss(event, checks))
        column = self._stage.distinct
        repeated = "its operand" if column in (None, FITS) else listed(seen.values(row, [column or FITS]))
        text = f"{finding.text} The one at {event.time} repeated {repeated}, which DISTINCT counts once."
        return replace(finding, text=text, events=[*finding.events, event])

    def _too_late(self, finding: Finding, attempt: _Attempt, step: str) -> Finding:
        seen, rows = self._seen, self._seen.partition(attempt.first)
        rows = rows[seen.times[rows] >= attempt.deadline][:_LOOK_AHEAD]
        if attempt.by_context or not len(rows := self._allowed(attempt, step, rows[self._fits[step][rows]])):
            return finding
        delay = int(seen.times[rows[0]]) - attempt.deadline
        lateness = f"{span(delay)} too late" if delay else "exactly at the limit, which is too late"
        text = f"{finding.text} The next {step} came {lateness}."
        return replace(
            finding, text=text, events=[*finding.events, seen.event(int(rows[0]), step, taken=False)]
        )

    def _filtered(self, wanted: Wanted) -> Miss | None:
        """An event of the step's stream that its own conditions, or an earlier filter, turned away."""
        steps = self._stage.steps
        named = [s for s in steps if s.name == wanted.role or self._stage.form is Form.AT_LEAST]
        for step, source in product(named, self._stage.inputs):
            if isinstance(source, Select):
                feeds, condition = _own_condition(source, 1 << steps.index(step))
                if feeds and (miss := near_miss(self._seen, wanted, source, condition)):
                    return miss
        return None

    def _finding(self, attempt: _Attempt, cause: str, text: str, time: int | None = None) -> Finding:
        seen = self._seen
        return Finding(
            int(seen.times[attempt.first]) if time is None else time,
            Outcome.STOPPED,
            cause,
            f"{seen.whose(attempt.first)}The attempt from {seen.at(attempt.first)} {text}",
            seen.events([row for row, _ in attempt.taken], [name for _, name in attempt.taken]),
            reached=Progress(len(attempt.taken), len(self._slots)),
        )


def _own_condition(source: Select, bit: int) -> tuple[bool, Expr | None]:
    """Whether this input feeds the step of that bit, and its condition if steps share the input."""
    terms = [column.expr for column in source.columns if column.name == FITS]
    while terms:
        term = terms.pop()
        if isinstance(term, Literal) and term.value != CLOSES and term.value & bit:
            return True, None
        if isinstance(term, Call) and term.function == "+":
            terms += term.args
        elif isinstance(term, Call) and term.args[1:2] == (Literal(BIGINT, bit),):
            return True, term.args[0]
    return False, None
