"""Alarms, silences and throttles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gridcep.compute.columns import flags
from gridcep.compute.evaluate import holds
from gridcep.model.events import seqs, times
from gridcep.model.time import FOREVER, format_duration
from gridcep.plan.alarm import Alarm
from gridcep.plan.context import Throttle
from gridcep.plan.silence import Silence
from gridcep.trace.answer import Finding, Findings, Outcome
from gridcep.trace.conditions import Condition, Mask, Rows, verdict
from gridcep.trace.filters import refusals
from gridcep.trace.recording import from_table
from gridcep.trace.seen import MOST_EXAMINED, Seen, latest
from gridcep.trace.wording import counted, span

# As the operator numbers an alarm's sides.
_CLEARING = 1


@dataclass(frozen=True)
class _Hold:
    """A time for which a key's events kept up the condition that would change its alarm."""

    clears: bool
    first: int
    due: int
    # The event that contradicted it before it was due.
    broken_by: int | None = None


def trace_alarm(seen: Seen, stage: Alarm) -> Findings:
    triggers = (stage.raising, stage.clearing)
    met = [flags(holds(trigger.condition, seen.rows)) for trigger in triggers]
    # For each event: whether the alarm was raised when it came, and a bit for each side that it kept up.
    raised, verdicts = np.zeros(len(seen.times), bool), np.zeros(len(seen.times), np.uint8)
    for events, sides, bits in seen.observe().readings:
        raised[events], verdicts[events] = sides == _CLEARING, bits
    raising, changing = verdicts & 1 == 1, verdicts >> raised & 1 == 1
    scope = seen.scope
    partitions, omitted = seen.partitions(seen.asked)
    periods: list[_Hold] = []
    standing: list[Finding] = []
    unmet = np.zeros(len(seen.times), bool)
    for rows in partitions:
        own = list(_holds(seen, stage, rows, raised[rows], changing[rows]))
        asked = [h for h in own if seen.times[h.first] <= scope.end and _ended(seen, h) >= scope.decided]
        periods += asked
        changes = [hold for hold in own if hold.broken_by is None and hold.due <= seen.now_at(hold.first)]
        standing += _already_raised(seen, changes, rows[raising[rows] & seen.asked[rows]])
        if not asked and not raising[rows][seen.asked[rows]].any():
            unmet[rows] = seen.asked[rows]
    periods.sort(key=lambda hold: hold.first)
    found = [_held(seen, stage, hold, met[hold.clears]) for hold in periods[-MOST_EXAMINED:]]
    never = refusals(seen, stage.raising.condition, unmet)
    found += [replace(each, text=f"RAISE WHEN was not met. {each.text}") for each in never]
    return Findings(found + standing[-MOST_EXAMINED:], omitted + max(0, len(periods) - MOST_EXAMINED))


def _holds(seen: Seen, stage: Alarm, rows: Rows, raised: Mask, changing: Mask) -> Iterator[_Hold]:
    """A hold is a run of a key's events that found the alarm in one state, and all spoke for changing it."""
    firsts = np.flatnonzero(np.diff(2 * raised + changing, prepend=-1)).tolist()
    for first, after in zip(firsts, [*firsts[1:], None], strict=True):
        if changing[first]:
            clears = bool(raised[first])
            due = int(seen.times[rows[first]]) + (stage.clearing if clears else stage.raising).hold
            is_broken = after is not None and raised[after] == clears
            yield _Hold(clears, int(rows[first]), due, int(rows[after]) if is_broken else None)


def _ended(seen: Seen, hold: _Hold) -> int:
    return hold.due if hold.broken_by is None else int(seen.times[hold.broken_by])


def _held(seen: Seen, stage: Alarm, hold: _Hold, met: Mask) -> Finding:
    trigger, word = (stage.clearing, "CLEAR") if hold.clears else (stage.raising, "RAISE")
    lead = f"{seen.whose(hold.first)}{word} WHEN was met at {seen.at(hold.first)}"
    events, limit = [seen.event(hold.first, word)], format_duration(trigger.hold)
    if (row := hold.broken_by) is not None:
        checks = [] if met[row] else Condition(trigger.condition, seen.speller).failures_at(seen.rows, row)
        lasted = span(int(seen.times[row] - seen.times[hold.first]))
        cause = f": at {seen.at(row)}, {verdict(checks[0])}" if checks else ""
        text = f"{lead}, but lasted {lasted} of the {limit} that FOR requires{cause}."
        events.append(seen.event(row, word, taken=False))
        return Finding(_ended(seen, hold), Outcome.STOPPED, "hold_time", text, events, checks)
    if hold.due > seen.now_at(hold.first):
        due = seen.style.moment(hold.due)
        text = f"{lead}, and must last until {due}; but {seen.time_reached(hold.first)}."
        return Finding(int(seen.times[hold.first]), Outcome.OPEN, "hold_time", text, events)
    state = "cleared" if hold.clears else "raised"
    text = f"{lead}{f', and lasted {limit}' if trigger.hold else ''}: the alarm was {state}."
    return Finding(hold.due, Outcome.FIRED, state, text, events)


def _already_raised(seen: Seen, changes: list[_Hold], raising: Rows) -> Iterator[Finding]:
    """`changes` raise and clear by turns."""
    for index in range(0, len(changes), 2)[-MOST_EXAMINED:]:
        raised, cleared = changes[index], changes[index + 1 : index + 2]
        during = (raising > raised.first) & (seen.times[raising] >= raised.due)
        if cleared:
            during &= (seen.times[raising] < cleared[0].due) | (raising < cleared[0].first)
        if len(rows := raising[during]):
            row = int(rows[0])
            until = f"until {seen.style.moment(cleared[0].due)}" if cleared else "and has not cleared since"
            text = (
                f"{seen.whose(row)}RAISE WHEN held at {counted(len(rows), 'event')} from {seen.at(row)} on, "
                f"but the alarm was already raised, from {seen.style.moment(raised.due)} {until}."
            )
            events = [seen.event(row, "RAISE", taken=False)]
            yield Finding(int(seen.times[rows[-1]]), Outcome.STOPPED, "already_raised", text, events)


def trace_silence(seen: Seen, stage: Silence) -> Findings:
    has_start = stage.since is not None or seen.recorder.device_time is not None
    if stage.has_roster and not has_start and seen.recorder.first_event < FOREVER:
        # The stream's first event may be another key's.
        stage = replace(stage, since=seen.recorder.first_event)
    results = seen.rerun(stage)
    causes, deadlines = seqs(results), times(results)
    is_listing = from_table(stage, seen.rows)
    shown, omitted = latest(np.flatnonzero(seen.due(deadlines) & seen.of_key[causes]))
    found = []
    for index in shown:
        row = int(causes[index])
        heard = "was never heard" if is_listing[row] else f"was last heard at {seen.at(row)}"
        text = f"{seen.whose(row)}It {heard}, and the silence reached {format_duration(stage.duration)}."
        events = [] if is_listing[row] else [seen.event(row, "heard")]
        found.append(Finding(int(deadlines[index]), Outcome.FIRED, "silent", text, events))
    fired = np.isin(seen.slots, seen.slots[causes[seen.due(deadlines)]])
    partitions, more = seen.partitions(seen.of_key & ~fired & (seen.times <= seen.scope.end))
    for rows in partitions:
        reported = deadlines[seen.slots[causes] == seen.slots[rows[0]]]
        found += _not_silent(seen, stage, rows, reported[reported < seen.scope.decided])
    return Findings(found, omitted + more)


def _not_silent(seen: Seen, stage: Silence, rows: Rows, reported: Rows) -> Iterator[Finding]:
    is_listing = from_table(stage, seen.rows)[rows]
    heard = rows[~is_listing & (seen.times[rows] <= seen.scope.end)]
    asked, whose = heard[seen.asked[heard]], seen.whose(int(rows[0]))
    limit, last = format_duration(stage.duration), int(seen.times[heard[-1]]) if len(heard) else None
    moment = max(seen.scope.decided, int(seen.times[rows[0]]) if last is None else last)
    if stage.has_roster and not is_listing.any():
        text = f"{whose}It is not in the table that EXPECTING names, so it is not watched."
        yield Finding(moment, Outcome.STOPPED, "not_expected", text)
    elif len(reported) and (last is None or last < reported[-1]):
        when = seen.style.moment(int(reported[-1]))
        text = f"{whose}Its silence was reported at {when}; only an event arms it again."
        yield Finding(moment, Outcome.STOPPED, "already_silent", text)
    else:
        if len(asked) > 1:
            gaps = np.diff(seen.times[asked])
            pair = asked[gaps.argmax() :][:2].tolist()
            text = (
                f"{whose}It was heard {len(asked):,} times. The longest gap, from {seen.at(pair[0])}, "
                f"was {span(int(gaps.max()))}, and SILENCE needs {limit}."
            )
            if gaps.max() < stage.duration:
                yield Finding(moment, Outcome.STOPPED, "heard", text, seen.events(pair, ["heard"] * 2))
        yield from _armed(seen, stage, rows[~is_listing], heard, whose)


def _armed(seen: Seen, stage: Silence, all_heard: Rows, heard: Rows, whose: str) -> Iterator[Finding]:
    """What became of the timer that was running at the end of the range."""
    if not len(heard):
        text = (
            f"{whose}It is expected, and {format_duration(stage.duration)} had not passed without an event."
        )
        yield Finding(max(seen.scope.decided, min(seen.scope.end, seen.now)), Outcome.OPEN, "deadline", text)
        return
    row = int(heard[-1])
    time = int(seen.times[row])
    deadline = time + stage.duration
    lead = f"{whose}It was last heard at {seen.at(row)}, so a silence is due at {seen.style.moment(deadline)}"
    if len(all_heard) > len(heard) and seen.times[following := int(all_heard[len(heard)])] < deadline:
        text = f"{lead}; but it was heard again at {seen.at(following)}."
        yield Finding(
            max(time, seen.scope.decided), Outcome.STOPPED, "heard", text, [seen.event(following, "heard")]
        )
    else:
        is_ahead = deadline > seen.now_at(row)
        text = f"{lead}; but {seen.time_reached(row)}." if is_ahead else f"{lead}, after this range."
        yield Finding(time, Outcome.OPEN, "deadline", text, [seen.event(row, "heard")])


def trace_throttle(seen: Seen, stage: Throttle) -> Findings:
    passed = np.zeros(len(seen.times), bool)
    passed[seqs(seen.rerun())] = True
    dropped, omitted = latest(np.flatnonzero(seen.asked & ~passed))
    found = []
    for row in dropped:
        earlier = int(np.flatnonzero((passed & (seen.slots == seen.slots[row]))[:row])[-1])
        gap = span(int(seen.times[row] - seen.times[earlier]))
        text = (
            f"{seen.whose(row)}The result of {seen.at(row)} came {gap} after one that passed, "
            f"and THROTTLE is {format_duration(stage.pause)}."
        )
        events = [seen.event(earlier, "passed"), seen.event(row, "dropped", taken=False)]
        found.append(Finding(int(seen.times[row]), Outcome.STOPPED, "throttled", text, events))
    return Findings(found, omitted)
