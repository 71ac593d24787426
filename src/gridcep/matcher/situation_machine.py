# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# mypy: warn-return-any=False
"""Runs a situation over ordered events: retains them, starts searches, and lets time pass.

- The whole state is the retained events and their trails. An attempt is an event on the trail of starts.
- The time limit is the same for all, so deadlines fall due in the order of arrival and need no heap. With
  `by_key` that holds within each key alone: keys share no time, and the caller asks for their `outlook`.
- Unless conditions relate events, an older attempt is never behind a younger one. So a round over a key's
  attempts ends at the first that is stuck, and the others cost nothing.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher.kernel import Rows
from cython.cimports.gridcep.matcher.outcomes import BARRED, FOUND, STUCK
from cython.cimports.gridcep.matcher.situation_search import Search
from cython.cimports.gridcep.matcher.trails import Trails
from cython.cimports.gridcep.model.native import (
    Bytes,
    ConstInts,
    ConstLongs,
    Int,
    Ints,
    Long,
    Longs,
    LongTable,
)

from gridcep.matcher.situation_program import SET_ASIDE, TooManyCombinations
from gridcep.matcher.trails import grown
from gridcep.model.time import FOREVER

_FOREVER: Long = cython.declare(Long, FOREVER)
_SET_ASIDE: Long = cython.declare(Long, SET_ASIDE)
# After so many attempts, the search for a key's next result settles for a time that is too early.
_FORESIGHT: Int = cython.declare(Int, 64)
# A key's flags: the caller knows that it has events; it is on `changed`; it is on `failures`.
_OWNED: Int = cython.declare(Int, 1)
_CHANGED: Int = cython.declare(Int, 2)
_FAILED: Int = cython.declare(Int, 4)


@cython.final
@cython.cclass
class Machine:
    trails: Trails = cython.declare(Trails, visibility="readonly")
    search: Search = cython.declare(Search, visibility="readonly")
    # How many events fitted each step, and then how many attempts an absent step ended.
    counts: Longs
    rows: Rows
    step_at: Ints
    begins: Ints
    expiries: Longs
    within: Long
    # An instance that an event closes may still have events of that very time.
    grace: Long
    pause_at: Int
    steps: Int
    starts: Int
    # Masks of steps or trails, as Program explains them.
    opening: Int
    closing: Int
    retained: Int
    present: Int
    lookback: Int
    lingering: Int
    fatal: Int
    prompt: Int
    thinned: Int
    ordered: cython.bint
    latest: cython.bint
    every: cython.bint
    consume: cython.bint
    waits: cython.bint
    expires: cython.bint
    supersedes: cython.bint
    in_step: cython.bint
    # The oldest events that may still be on an ordinary trail, and on a lingering one.
    oldest: Int
    oldest_lingering: Int
    by_key = cython.declare(cython.bint, visibility="public")
    # Whether a key that passes a limit is emptied and put on `failures`. Its further events are `dropped`.
    isolating = cython.declare(cython.bint, visibility="public")
    dropped = cython.declare(Long, visibility="public")
    # How many more events `advance` may expire.
    allowance = cython.declare(Long, visibility="public")
    failures: list[int]
    flags: Bytes
    # The keys that have got their first event or lost their last.
    changed: Ints
    changed_count: Int

    def __init__(self, program: Any, conditions: Any, counts: Longs) -> None:
        self.trails = Trails(program.width)
        self.search = Search(program, self.trails, conditions)
        self.counts, self.pause_at = counts, program.pause_at
        if conditions is not None:
            self.rows = conditions.rows
        self.step_at, self.begins, self.expiries = program.step_at, program.begins, np.empty(0, np.int64)
        self.within, self.steps, self.starts = program.within, len(program.extras), program.starts
        self.opening, self.closing, self.retained = program.opening, program.closing, program.retained
        self.present, self.lookback = program.present, program.lookback
        # Without an order, an absent step's event matters until the deadline of attempts that start after it.
        self.lingering = 0 if program.ordered else program.lookback
        self.fatal, self.prompt, self.thinned = program.fatal, program.prompt, program.thinned
        self.ordered, self.latest, self.every = program.ordered, program.latest, program.every
        self.consume, self.waits, self.expires = program.consume, program.waits, program.expires
        self.supersedes, self.grace = program.supersedes, program.closable
        self.in_step = not (program.related or (program.every and program.distinct))
        self.oldest = self.oldest_lingering = 0
        self.allowance = _FOREVER
        self.failures, self.flags, self.changed = [], np.empty(0, np.uint8), np.empty(0, np.int32)

    def reserve(self, events: int, keys: int) -> None:
        """Makes room for this many more events, and for keys below `keys`."""
        self.trails.reserve(events, keys)
        if keys > self.flags.shape[0] and (self.by_key or self.isolating):
            self.flags, self.changed = grown(self.flags, keys), grown(self.changed, keys)

    def add_rows(self, staged: LongTable) -> None:
        """What the conditions read of the events about to be added."""
        index: Long
        for index in range(staged.shape[1]):
            self.rows.add(staged, index, -1)

    def use_expiries(self, expiries: Longs) -> None:
        """One for each event, those about to be added included."""
        self.expiries = expiries

    def load(self, times: ConstLongs, keys: ConstInts, memberships: ConstInts) -> None:
        """Puts events back on the trails that they were on."""
        index: Long
        for index in range(times.shape[0]):
            self.trails.add(times[index], keys[index], memberships[index])
            self._note(keys[index])

    def feed(self, times: ConstLongs, keys: ConstInts, fits: ConstLongs) -> int:
        """Each row becomes the next event, retained or not. Says how many it took before it had to pause."""
        index: Long
        for index in range(times.shape[0]):
            key: Int = keys[index]
            if not (self._advance_key(key, times[index]) if self.by_key else self.advance(times[index])):
                return index
            if self.isolating or fits[index] == _SET_ASIDE:
                self._arrive_isolated(times[index], key, fits[index])
            else:
                self._arrive(times[index], key, cython.cast(Int, max(fits[index], 0)))
            self._note(key)
        return len(times)

    def advance_keys(self, keys: ConstInts, times: ConstLongs) -> int:
        """Says how many it moved on before it had to pause."""
        index: Long
        for index in range(keys.shape[0]):
            if not self._advance_key(keys[index], times[index]):
                return index
            self._note(keys[index])
        return len(keys)

    def outlook(self, keys: ConstInts, places: ConstInts, count: Long) -> Any:
        """Rows of due, expiry and floor, as operators give them: the least of the keys in each place."""
        answer = np.full((3, count), _FOREVER, np.int64)
        least: LongTable = answer
        index: Long
        for index in range(keys.shape[0]):
            key: Int = keys[index]
            at: Int = places[index]
            if self.waits:
                least[0, at] = min(least[0, at], self._due(key))
            event: Int = self.trails.oldest(key, ~self.lingering)
            if event >= 0:
                least[1, at] = min(least[1, at], self._end(event, self.within))
            event = self.trails.oldest(key, self.lingering) if self.lingering else -1
            if event >= 0:
                least[1, at] = min(least[1, at], self._end(event, 2 * self.within))
        return answer

    def take_changes(self) -> Any:
        """The keys that have got events since the last call and those that have lost all, or None."""
        if not self.changed_count:
            return None
        gained, lost = [], []
        index: Int
        for index in range(self.changed_count):
            key: Int = self.changed[index]
            self.flags[key] &= ~(_CHANGED | _OWNED)
            if self.trails.oldest(key, -1) >= 0:
                self.flags[key] |= _OWNED
                gained.append(key)
            else:
                lost.append(key)
        self.changed_count = 0
        return np.array(gained, np.int32), np.array(lost, np.int32)

    def take_failures(self) -> list[int]:
        """From now on the caller must mark the events of these keys as SET_ASIDE."""
        failures, self.failures = self.failures, []
        key: Int
        for key in failures:
            self.flags[key] &= ~_FAILED
        return failures

    def drop(self, events: ConstLongs) -> None:
        index: Long
        for index in range(events.shape[0]):
            self._report(cython.cast(Int, events[index]))
            self.trails.remove(cython.cast(Int, events[index]), -1)
            self._note(self.trails.keys[events[index]])

    def report_open(self) -> None:
        event: Int
        for event in range(self.trails.count):
            self._report(event)

    @cython.ccall
    def advance(self, now: Long) -> cython.bint:
        """False if it had to pause, for the caller to collect what was found. Heeds its `allowance`."""
        event: Int
        while self.search.found_count < self.pause_at and self.oldest < self.trails.count and self.allowance:
            event = self.oldest
            if self.trails.members[event] & ~self.lingering:
                if self._end(event, self.within) > now:
                    break
                self._expire(event)
                self.allowance -= 1
            self.oldest += 1
        if self.search.found_count >= self.pause_at:
            return False
        while self.lingering and self.oldest_lingering < self.oldest:
            event = self.oldest_lingering
            if self.trails.members[event] and self._end(event, 2 * self.within) > now:
                break
            self.trails.remove(event, self.lingering)
            self.oldest_lingering += 1
        return True

    def deadline(self) -> int | None:
        due: Long = _FOREVER
        if self.trails.live and self.oldest < self.trails.count:
            due = self._end(self.oldest, self.within)
        if self.trails.live and self.lingering and self.oldest_lingering < self.oldest:
            due = min(due, self._end(self.oldest_lingering, 2 * self.within))
        return due if due < _FOREVER else None

    def calm_until(self, events: Int) -> int:
        """A time before which no more than so many events expire."""
        if self.by_key or self.trails.live <= events or self.trails.count - self.oldest <= events:
            return _FOREVER
        return max(self._end(self.oldest, self.within), self._end(self.oldest + events, self.within))

    def abandon(self, starts: ConstLongs, count: Int) -> int:
        """Gives up the attempts of these events until `count` events are freed. Says how many it came to."""
        before: Int = self.trails.live
        index: Long
        for index in range(starts.shape[0]):
            event: Int = cython.cast(Int, starts[index])
            if self.trails.members[event] >> self.starts & 1:
                self.trails.remove(event, ~self.lookback)
                self._prune(self.trails.keys[event])
                self._note(self.trails.keys[event])
            if before - self.trails.live >= count:
                return index + 1
        return len(starts)

    def awaiting(self, keys: ConstInts) -> Any:
        """Rows of the steps that each key's attempts may take an event for, and when its latest began."""
        answer = np.zeros((2, keys.shape[0]), np.int64)
        table: LongTable = answer
        index: Long
        step: Int
        for index in range(keys.shape[0]):
            if keys[index] < 0 or self.trails.head(keys[index], self.starts) < 0:
                continue
            table[1, index] = self.trails.times[self.trails.tail(keys[index], self.starts)]
            for step in range(self.steps):
                table[0, index] |= 1 << step
                is_required: cython.bint = self.begins[step] < self.begins[step + 1]
                if self.ordered and is_required and self.trails.head(keys[index], step) < 0:
                    break
        return answer

    def shed(self, count: Int) -> Int:
        """Gives up the oldest events. Without attempts, those are what rules attempts out."""
        before: Int = self.trails.live
        event: Int = self.oldest_lingering if self.lingering else self.oldest
        while event < self.trails.count and before - self.trails.live < count:
            self.trails.remove(event, -1)
            self._note(self.trails.keys[event])
            event += 1
        freed: Int = before - self.trails.live
        return freed

    @cython.cfunc
    def _advance_key(self, key: Int, now: Long) -> cython.bint:
        """As `advance`, for one key."""
        event: Int
        while True:
            if self.search.found_count >= self.pause_at:
                return False
            event = self.trails.oldest(key, ~self.lingering)
            if event < 0 or self._end(event, self.within) > now:
                break
            self._expire(event)
        while self.lingering:
            event = self.trails.oldest(key, self.lingering)
            if event < 0 or self._end(event, 2 * self.within) > now:
                break
            self.trails.remove(event, self.lingering)
        return True

    @cython.cfunc
    @cython.inline
    def _note(self, key: Int) -> cython.int:
        if self.by_key and not self.flags[key] & _CHANGED:
            occupied: cython.bint = self.trails.oldest(key, -1) >= 0
            if occupied != (self.flags[key] & _OWNED != 0):
                self.flags[key] |= _CHANGED
                self.changed[self.changed_count] = key
                self.changed_count += 1
        return 0

    @cython.cfunc
    @cython.inline
    def _report(self, event: Int) -> cython.int:
        """Tells an observer how far the attempt that starts here has got, if there is one."""
        if self.search.reporter is None or not self.trails.members[event] >> self.starts & 1:
            return 0
        if self.search.reporter.watches(event):
            closes: Long = self.expiries[event] if self.expires else _FOREVER
            self.search.reporter.left(self.search.furthest(event), closes)
        return 0

    @cython.cfunc
    def _due(self, key: Int) -> cython.longlong:
        """The first deadline that may give a match, if no more events come."""
        start: Int = self.trails.head(key, self.starts)
        tried: Int = 0
        while start >= 0 and self._can_fill(start):
            if tried == _FORESIGHT or (
                self._is_in_time(start)
                and (self.latest or not self.ordered or self.search.would_match(start))
            ):
                return self._end(start, self.within)
            start, tried = self.trails.after(start, self.starts), tried + 1
        return _FOREVER

    @cython.cfunc
    def _can_fill(self, start: Int) -> cython.bint:
        """Whether there are enough events from this one on for all positions, conditions aside."""
        event: Int = start
        position: Int
        for position in range(self.ordered, self.step_at.shape[0]):
            step: Int = self.step_at[position]
            if self.ordered or position > self.begins[step]:
                event = self.trails.after(event, step)
            else:
                event = start if self.trails.members[start] >> step & 1 else self.trails.after(start, step)
            if event < 0:
                return False
        return True

    @cython.cfunc
    def _arrive_isolated(self, time: Long, key: Int, fits: Long) -> cython.int:
        if fits == _SET_ASIDE or (fits >= 0 and self.flags[key] & _FAILED):
            self.dropped += 1
            self.trails.add(time, key, 0)
            return 0
        matches: Int = self.search.match_count
        try:
            return self._arrive(time, key, cython.cast(Int, max(fits, 0)))
        except TooManyCombinations:
            return self._fail(key, matches)

    @cython.cfunc
    def _fail(self, key: Int, matches: Int) -> cython.int:
        """Drops the key's events, and the matches of the event or deadline that was too much."""
        self.search.give_up(matches)
        event: Int = self.trails.oldest(key, -1)
        while event >= 0:
            self.trails.remove(event, -1)
            event = self.trails.oldest(key, -1)
        self.flags[key] |= _FAILED
        self.failures.append(key)
        return 0

    @cython.cfunc
    def _end(self, event: Int, span: Long) -> cython.longlong:
        end: Long = self.trails.times[event] + span if span else _FOREVER
        return min(end, self.expiries[event] + self.grace) if self.expires else end

    @cython.cfunc
    def _arrive(self, time: Long, key: Int, fits: Int) -> cython.int:
        members: Int = fits & self.retained
        step: Int
        for step in range(self.steps):
            self.counts[step] += fits >> step & 1
            if (members & self.thinned) >> step & 1 and self._is_surplus(key, step):
                members &= ~(1 << step)
        if fits & self.opening:
            members |= 1 << self.starts
        event: Int = self.trails.add(time, key, members)
        if self.ordered and self.lookback and fits & self.opening:
            self._admit(event)
        if fits & self.closing:
            self._review(event)
        for step in range(self.steps):
            if (fits & self.prompt) >> step & 1:
                self._forbid(step, event)
        if self.supersedes and self.trails.members[event] >> self.starts & 1:
            self._supersede(event)
        return self._prune(key)

    @cython.cfunc
    def _is_surplus(self, key: Int, step: Int) -> cython.bint:
        own: Int = self.trails.tail(key, step)
        awaiting: Int = self.trails.tail(key, self.step_at[self.begins[step] - 1])
        return own > awaiting

    @cython.cfunc
    def _admit(self, start: Int) -> cython.int:
        self.search.prepare(start, False)
        if self.search.barred_from_start(start, self.lookback):
            self._rule_out(start)
        return 0

    @cython.cfunc
    def _rule_out(self, start: Int) -> cython.int:
        self.counts[self.steps] += 1
        self.trails.remove(start, 1 << self.starts)
        return 0

    @cython.cfunc
    def _supersede(self, start: Int) -> cython.int:
        previous: Int = self.trails.before(start, self.starts)
        if previous >= 0 and self.trails.tail(self.trails.keys[start], self.step_at[1]) <= previous:
            self._report(previous)
            self.trails.remove(previous, 1 << self.starts)
        return 0

    @cython.cfunc
    def _review(self, event: Int) -> cython.int:
        """Finds the matches that this event completes."""
        start: Int = self.trails.head(self.trails.keys[event], self.starts)
        if start < 0:
            return 0
        self.search.prepare(event, False)
        if self.latest or (self.every and not (self.ordered or self.consume)):
            self.search.run(-1, event)
            return 0
        following: Int
        outcome: Int
        while start >= 0:
            following = self.trails.after(start, self.starts)
            outcome = self.search.run(start, -1 if self.waits else event)
            if outcome == FOUND and self.consume:
                break
            if outcome == FOUND and not self.every:
                self.trails.remove(start, 1 << self.starts)
            elif outcome == BARRED and self.search.barred_by & self.fatal:
                self._rule_out(start)
            elif outcome == STUCK and self.in_step:
                break
            start = following
        return 0

    @cython.cfunc
    def _forbid(self, step: Int, event: Int) -> cython.int:
        """Frees attempts that an absent step's event dooms. One that is missed here fails when it ends."""
        start: Int = self.trails.head(self.trails.keys[event], self.starts)
        following: Int
        self.search.prepare(event, False)
        while start >= 0:
            following = self.trails.after(start, self.starts)
            if self.search.doomed(start, step, event):
                self._rule_out(start)
            elif self.in_step:
                break
            start = following
        return 0

    @cython.cfunc
    @cython.inline
    def _is_in_time(self, start: Int) -> cython.bint:
        """After its partition has closed an attempt would not see the events that it waits for."""
        return not self.expires or self.trails.times[start] + self.within <= self.expiries[start]

    @cython.cfunc
    def _expire(self, event: Int) -> cython.int:
        if self.waits and self._is_in_time(event) and self.trails.members[event] >> self.starts & 1:
            self._conclude(event)
        self._report(event)
        self.trails.remove(event, ~self.lingering)
        return self._prune(self.trails.keys[event])

    @cython.cfunc
    def _conclude(self, start: Int) -> cython.int:
        matches: Int = self.search.match_count
        self.search.prepare(start, True)
        try:
            outcome: Int = (
                self.search.run(start, -1) if self.ordered and not self.latest else self._decide(start)
            )
        except TooManyCombinations:
            if not self.isolating:
                raise
            return self._fail(self.trails.keys[start], matches)
        return self._rule_out(start) if outcome == BARRED and self.search.barred_by else 0

    @cython.cfunc
    def _decide(self, start: Int) -> cython.int:
        """Tries each event as the last one of the oldest attempt, whose deadline has come."""
        outcome: Int = STUCK
        trail: Int = self.step_at[self.step_at.shape[0] - 1] if self.ordered else self.starts
        last: Int = self.trails.after(start, trail) if self.ordered else self._soonest_end(start)
        while last >= 0:
            outcome = self.search.run(-1 if self.latest else start, last)
            if outcome == FOUND and self.consume:
                break
            if not (self.latest or self.every) and (outcome != STUCK or self.step_at.shape[0] == 1):
                break
            if self.latest and self.in_step and self.ordered and self.search.earliest > start:
                break
            last = self.trails.after(last, trail)
        return outcome

    @cython.cfunc
    def _soonest_end(self, start: Int) -> cython.int:
        """The event by which every operand has had one since the oldest attempt began, or -1."""
        end: Int = start
        step: Int
        head: Int
        for step in range(self.steps):
            if self.present >> step & 1:
                head = self.trails.head(self.trails.keys[start], step)
                if head < 0:
                    return -1
                end = max(end, head)
        return end

    @cython.cfunc
    def _prune(self, key: Int) -> cython.int:
        """Frees the key's events from before its oldest attempt."""
        start: Int = self.trails.head(key, self.starts)
        step: Int
        event: Int
        for step in range(self.steps):
            event = -1 if self.lookback >> step & 1 else self.trails.head(key, step)
            while event >= 0 and (start < 0 or event < start):
                self.trails.remove(event, 1 << step)
                event = self.trails.head(key, step)
        return 0
