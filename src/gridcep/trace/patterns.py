"""MATCH_RECOGNIZE. The real operator says what matched; the attempts of the other rows are followed here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gridcep.compute.aggregates import aggregate
from gridcep.compute.columns import flags
from gridcep.compute.evaluate import holds
from gridcep.model.events import SEQ, seqs
from gridcep.model.expr import Classifier, Column, Expr, Named, connected
from gridcep.model.time import FOREVER, format_duration
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.basic import Select
from gridcep.plan.match import Match, RowsPerMatch, SkipTo
from gridcep.plan.prefilters import prefilters
from gridcep.trace.answer import Finding, Findings, Outcome, Progress
from gridcep.trace.conditions import Mask, Rows, verdict
from gridcep.trace.filters import Miss, Wanted, beneath, near_miss, refusals, with_miss
from gridcep.trace.seen import Seen, latest
from gridcep.trace.threads import Attempt, Definitions, Ending, Offer
from gridcep.trace.wording import counted

# How many conditions are tried in all, one row at a time.
MOST_TRIES = 10_000


@dataclass(frozen=True)
class _Match:
    start: int
    rows: list[int]
    labels: list[str]


def trace_match(seen: Seen, stage: Match) -> Findings:
    return _Tracer(seen, stage).findings()


class _Tracer:
    def __init__(self, seen: Seen, stage: Match) -> None:
        self._seen, self._stage = seen, stage
        self._definitions = Definitions(stage, seen.speller, MOST_TRIES)
        self._prefilters = prefilters(stage.definitions)
        self._program = self._definitions.program
        self._fewest = self._program.shortest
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
        found += self._attempts(starts)
        if prefilter is not None:
            for refusal in refusals(seen, prefilter, free, "start"):
                text = f"No attempt could start. {refusal.text}"
                found.append(replace(refusal, text=text, reached=Progress(0, self._fewest)))
        return Findings(found, unshown + unfollowed)

    def _real_matches(self) -> list[_Match]:
        gathered = {"$rows": Column(BIGINT, SEQ), "$labels": Classifier(TEXT)}
        measures = tuple(Named(name, aggregate("array_agg", [expr])) for name, expr in gathered.items())
        results = self._seen.rerun(replace(self._stage, measures=measures, carried=(), rows=RowsPerMatch.ONE))
        columns = (seqs(results).tolist(), *(results.column(name).to_pylist() for name in gathered))
        return [
            _Match(rows[0] if rows else last, rows or [], labels or [])
            for last, rows, labels in zip(*columns, strict=True)
        ]

    def _first_prefilter(self) -> Expr | None:
        """What a row must fulfil by itself to start an attempt."""
        program = self._program
        first = dict.fromkeys(map(program.variable_of, program.start_of_partition + program.start))
        tests = [self._prefilters[name] for name in first if name in self._prefilters]
        return connected("or", tests) if tests and len(tests) == len(first) else None

    def _skipped(self, match: _Match) -> list[int]:
        """The rows after a match's first at which no attempt starts."""
        stage = self._stage
        if stage.skip is SkipTo.NEXT_ROW:
            return []
        if stage.skip is SkipTo.PAST_LAST_ROW:
            return match.rows[1:]
        places = [place for place, name in enumerate(match.labels) if name in stage.skip_variables] or [0]
        return match.rows[1 : places[0 if stage.skip is SkipTo.FIRST else -1]]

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

    def _attempts(self, starts: list[int]) -> Iterator[Finding]:
        partitions: dict[int, tuple[Rows, Attempt]] = {}
        for count, row in enumerate(starts):
            slot = int(self._seen.slots[row])
            if slot not in partitions:
                rows = self._seen.partition(row)
                partitions[slot] = rows, Attempt(self._definitions, self._seen.rows.take(rows), 0, 0)
            rows, blank = partitions[slot]
            start = int(rows.searchsorted(row))
            attempt = replace(blank, start=start, number=1 + int(self._starts[rows[:start]].sum()))
            ending = attempt.follow(finished=self._seen.finished)
            finding = self._ended(attempt, ending, rows)
            if ending.cause == "cut":
                rest = counted(len(starts) - count - 1, "earlier attempt")
                yield replace(
                    finding, text=f"{finding.text} That leaves out {rest}; ask for a shorter range."
                )
                return
            yield finding

    def _ended(self, attempt: Attempt, ending: Ending, rows: Rows) -> Finding:
        seen = self._seen
        taken = rows[attempt.start : ending.at].tolist()
        first = int(rows[attempt.start])
        lead = f"{seen.whose(first)}The attempt from {seen.at(first)}"
        begun = Finding(int(seen.times[first]), Outcome.OPEN, "waiting", lead)
        if ending.cause == "matched":
            text = f"{lead} has matched, but waits in case a longer or an earlier match is preferred."
            return replace(begun, cause="undecided", text=text, reached=Progress(self._fewest, self._fewest))
        if ending.all_but_end is not None:
            return self._lacked_end(begun, attempt, ending, ending.all_but_end.labels, rows)
        if not ending.offers:
            text = f"{lead} is not at the start or the end of its partition, which ^ or $ requires."
            return replace(begun, outcome=Outcome.STOPPED, cause="anchor", text=text)
        best = min(ending.offers, key=lambda offer: offer.missing)
        labels = best.thread.labels
        begun = replace(
            begun,
            text=f"{lead} took {_runs(labels)}" if labels else f"{lead} took no row",
            events=seen.events(taken, labels),
            reached=Progress(max(0, self._fewest - best.missing), self._fewest),
        )
        if ending.cause == "cut":
            return replace(begun, cause="cut", text=f"{begun.text}, and was followed no further.")
        if ending.cause == "condition":
            refused = self._refused(begun, attempt, ending, int(rows[ending.at]))
            if not labels and attempt.start and self._program.start != self._program.start_of_partition:
                return replace(refused, text=f"{refused.text} Nor is it the first event, which ^ requires.")
            return refused
        return self._waited(begun, attempt, best, rows)

    def _lacked_end(
        self, begun: Finding, attempt: Attempt, ending: Ending, labels: tuple[str, ...], rows: Rows
    ) -> Finding:
        """The attempt took a whole match, but `$` did not follow it."""
        seen, after = self._seen, attempt.start + len(labels)
        took = f"{begun.text} took {_runs(labels)}"
        events = seen.events(rows[attempt.start : after].tolist(), labels)
        begun = replace(begun, events=events, reached=Progress(self._fewest, self._fewest))
        if after == len(rows):
            return replace(begun, text=f"{took}, and waits for the end of the input, which $ requires.")
        row, within = int(rows[after]), self._stage.within
        text = f"{took}, but $ requires the end of the partition, and an event followed at {seen.at(row)}."
        begun = replace(begun, events=[*events, seen.event(row, "$", taken=False)])
        has_time = within is None or begun.time + within > seen.now_at(row)
        if ending.cause == "end" and ending.offers and has_time and not seen.finished:
            return replace(begun, text=f"{text} A longer match may still come.")
        if ending.cause == "condition" and ending.offers:
            refused = self._refused(replace(begun, text=text[:-1]), attempt, ending, int(rows[ending.at]))
            return replace(refused, cause="anchor", events=begun.events)
        if within is not None and ending.offers and not has_time:
            text += f" WITHIN {format_duration(within)} left no time for a longer match."
        return replace(begun, time=int(seen.times[row]), outcome=Outcome.STOPPED, cause="anchor", text=text)

    def _refused(self, begun: Finding, attempt: Attempt, ending: Ending, row: int) -> Finding:
        seen = self._seen
        offers: dict[str, Offer] = {}
        for offer in sorted(ending.offers, key=lambda offer: offer.missing):
            offers.setdefault(offer.variable, offer)
        failures = {name: attempt.failures(offer) for name, offer in offers.items()}
        reasons = "; and ".join(f"not {name}, as {verdict(checks[0])}" for name, checks in failures.items())
        return replace(
            begun,
            time=int(seen.times[row]),
            outcome=Outcome.STOPPED,
            cause="condition",
            text=f"{begun.text}. The event at {seen.at(row)} was {reasons}.",
            events=[*begun.events, seen.event(row, "|".join(offers), taken=False)],
            checks=[check for checks in failures.values() for check in checks],
        )

    def _waited(self, begun: Finding, attempt: Attempt, best: Offer, rows: Rows) -> Finding:
        seen, within = self._seen, self._stage.within
        deadline = FOREVER if within is None else begun.time + within
        if within is not None and deadline <= seen.now_at(int(rows[0])):
            limit = f"WITHIN {format_duration(within)} ran out at {seen.style.moment(deadline)}"
            text = f"{begun.text}, but {limit} before {best.variable} came."
            begun = replace(begun, time=deadline, outcome=Outcome.STOPPED, cause="time_limit", text=text)
        else:
            state = "was waiting for {} when the input ended" if seen.finished else "still waits for {}"
            begun = replace(begun, text=f"{begun.text}, and {state.format(best.variable)}.")
        return with_miss(begun, self._miss(attempt, best, rows, deadline))

    def _miss(self, attempt: Attempt, best: Offer, rows: Rows, deadline: int) -> Miss | None:
        """A row that went to a gap, or that a filter ahead dropped, while the variable was waited for."""
        seen, labels = self._seen, best.thread.labels
        last = int(rows[attempt.start + len(labels) - 1])
        earlier = replace(best, thread=replace(best.thread, labels=labels[:-1]))
        if self._is_gap(best) and (checks := attempt.failures(earlier)):
            return Miss(seen.event(last, best.variable, taken=False), checks)
        source, prefilter = self._stage.inputs[0], self._prefilters.get(best.variable)
        if not isinstance(source, Select):
            return None
        wanted = Wanted(best.variable, last, int(seen.times[last]) + 1, deadline)
        unfit = None if prefilter is None else near_miss(seen, wanted, source, beneath(prefilter, source))
        return unfit or near_miss(seen, wanted, source)

    def _is_gap(self, offer: Offer) -> bool:
        """Whether the thread's last row went to a loop that could take the next one too."""
        following = map(self._program.variable_of, offer.thread.following)
        last = offer.thread.labels[-1]
        return last != offer.variable and len(offer.thread.labels) > 1 and last in following


def _runs(labels: list[str] | tuple[str, ...]) -> str:
    """Such as A B{3} C."""
    runs = [(name, len(list(run))) for name, run in groupby(labels)]
    words = [name if count == 1 else f"{name}{{{count}}}" for name, count in runs]
    return " ".join(words if len(words) <= 12 else [*words[:6], "...", *words[-5:]])
