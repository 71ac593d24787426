# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""Looks among one key's retained events for the combinations that a situation picks.

The search fills one position after another from the trails, forwards or, for LATEST, backwards. It binds
nothing between runs, so an event that a match consumes is simply no longer there for the other attempts.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher.outcomes import BARRED, FOUND, STUCK, Outcome
from cython.cimports.gridcep.matcher.trails import Trails
from cython.cimports.gridcep.model.native import Int, Long

from gridcep.matcher.situation_program import MOST_MATCHES, MOST_TRIES, TooManyCombinations
from gridcep.matcher.trails import appended, grown

_MOST_MATCHES: Long = cython.declare(Long, MOST_MATCHES)
_MOST_TRIES: Long = cython.declare(Long, MOST_TRIES)
_PROBE_TRIES: Long = cython.declare(Long, 1024)


class Search:
    def __init__(self, program: Any, trails: Trails, conditions: Any) -> None:
        self.trails = trails
        self.step_at, self.begins, self.extras = program.step_at, program.begins, program.extras
        self.condition_steps = program.condition_steps
        if conditions is not None:
            self.evaluator, self.entries = conditions.evaluator, conditions.entries
        self.positions, self.steps = len(program.step_at), len(program.extras)
        self.starts, self.present, self.within = program.starts, program.present, program.within
        self.ordered, self.related, self.distinct = program.ordered, program.related, program.distinct
        self.consume, self.waits = program.consume, program.waits
        # An absence before a sequence was judged when its first event came.
        self.judged = program.absent & ~(program.lookback if program.ordered else 0)
        self.stride = -1 if program.latest else 1
        self.greedy = program.ordered and not program.every
        # The outcome that ends a run.
        self.enough = FOUND + (not program.consume) if program.every else BARRED
        self.chosen = np.full(self.positions, -1, np.int32)
        # For DISTINCT: each event's value as a number, and whether a chosen event has that value.
        self.values, self.taken = np.empty(0, np.int32), np.empty(0, np.uint8)
        # For each attempt and position, the last event that `next_fit` looked at. They only save time.
        self.marks, self.marked = np.empty(0, np.int32), program.marked
        self.probing = False
        # A SituationReporter while the search is observed.
        self.reporter: Any = None
        self.start_collecting()

    def add_marks(self, events: int) -> None:
        """Blank ones, for the events about to be added."""
        begin, end = self.trails.count * self.marked, (self.trails.count + events) * self.marked
        self.marks = grown(self.marks, end)
        self.marks[begin:end] = -1

    def add_values(self, values: Any, kinds: int) -> None:
        """Those of the events about to be added, each below `kinds`."""
        self.values = appended(self.values, self.trails.count, values)
        if kinds > len(self.taken):
            self.taken = np.zeros(2 * kinds, np.uint8)

    def collect(self) -> tuple[Any, ...]:
        """Hands over what was found, as the fields of `Matches`."""
        found = (
            np.asarray(self.found_events)[: self.found_count],
            np.asarray(self.found_steps)[: self.found_count],
            np.asarray(self.match_ends)[: self.match_count],
            np.asarray(self.match_waited)[: self.match_count],
            np.asarray(self.match_causes)[: self.match_count],
        )
        self.start_collecting()
        return found

    def start_collecting(self) -> None:
        self.found_events = self.match_ends = self.match_causes = np.empty(0, np.int32)
        self.found_steps = self.match_waited = np.empty(0, np.uint8)
        self.found_count = self.match_count = 0

    def prepare(self, cause: Int, at_deadline: cython.bint) -> Int:
        """The runs that follow are due to this event's arrival, or to the deadline of its attempt."""
        self.cause, self.key = cause, self.trails.keys[cause]
        self.due = cause if at_deadline else -1
        self.tries_left, self.matches_left = _MOST_TRIES, _MOST_MATCHES
        return 0

    def run(self, first: Int, last: Int) -> Outcome:
        """Searches for combinations with this first and this last event; -1 leaves one of them open."""
        self.first, self.last = first, last
        self.barred_by, self.earliest = 0, -1
        if first == last and self.positions > 1:
            return STUCK
        return self.run_in_order() if self.ordered else self.pin(last, True)

    def would_match(self, start: Int) -> cython.bint:
        """Whether a forward search in order would succeed at this attempt's deadline. True if in doubt."""
        enough: Int = self.enough
        self.prepare(start, True)
        self.probing, self.enough, self.tries_left = True, min(enough, FOUND), _PROBE_TRIES
        try:
            found: cython.bint = self.run(start, -1) == FOUND
            return found
        except TooManyCombinations:
            self.give_up(self.match_count)
            return True
        finally:
            self.probing, self.enough = False, enough

    def give_up(self, matches: Int) -> Int:
        """Clears up after a run that was cut short, and keeps only so many of the matches found."""
        position: Int
        for position in range(self.positions):
            if self.chosen[position] >= 0:
                self.unbind(position)
        self.match_count = matches
        self.found_count = self.match_ends[matches - 1] if matches else 0
        return 0

    def barred_from_start(self, event: Int, steps: Int) -> cython.bint:
        """Whether an event of one of these absent steps came before this first event."""
        step: Int
        other: Int = -1
        self.chosen[0] = event
        for step in range(self.steps):
            if other < 0 and steps >> step & 1:
                other = self.trails.before(event, step)
                while other >= 0 and not self.fits(step, other):
                    other = self.trails.before(other, step)
                if other >= 0:
                    self.veto(step, other)
        self.chosen[0] = -1
        return other >= 0

    def doomed(self, start: Int, step: Int, event: Int) -> cython.bint:
        """Whether the newest event falls into the gap where this attempt's absent step forbids it."""
        gap: Int = self.begins[step]
        filled: Int = 1
        previous: Int = start
        position: Int
        self.chosen[0] = start
        while filled < gap and previous >= 0:
            previous = self.next_fit(filled)
            self.chosen[filled] = previous
            filled += 1
        verdict: cython.bint = (
            0 <= previous < event
            and self.fits(step, event)
            and (gap == self.positions or self.next_fit(gap) < 0)
            and self.veto(step, event)
        )
        for position in range(filled):
            self.chosen[position] = -1
        return verdict

    def furthest(self, start: Int) -> list:  # type: ignore[type-arg]
        """What this attempt has of the retained events, if each position takes the first that fits."""
        own: Int = 0
        position: Int
        self.prepare(start, False)
        while not (self.ordered or self.trails.members[start] >> self.step_at[own] & 1):
            own += 1
        self.bind(own, start)
        try:
            for position in range(self.positions):
                step: Int = self.step_at[position]
                if position == own:
                    continue
                event: Int = self.trails.after(self.chosen[position - 1] if self.ordered else start, step)
                while event >= 0 and (self.is_chosen(event) or not self.fits(step, event)):
                    event = self.trails.after(event, step)
                if event >= 0:
                    self.bind(position, event)
                elif self.ordered:
                    break
            taken = self.bound()
            # An absence that is judged only at the deadline may be lost already.
            if len(taken) == self.positions:
                self.is_barred(max(taken)[0])
            return taken
        finally:
            self.give_up(self.match_count)

    def bound(self) -> list:  # type: ignore[type-arg]
        """The chosen events, each with its step."""
        return [(self.chosen[at], self.step_at[at]) for at in range(self.positions) if self.chosen[at] >= 0]

    def veto(self, step: Int, event: Int) -> cython.bint:
        """Reports that this event of an absent step rules the chosen ones out. Always true."""
        if self.reporter is not None and not self.probing:
            self.reporter.vetoed(self.bound(), step, event)
        return True

    def run_in_order(self) -> Outcome:
        final: Int = self.positions - 1
        if self.stride < 0:
            return self.attempt(final, self.last)
        outcome: Outcome = STUCK
        self.bind(0, self.first)
        # Most attempts fail on a condition between their two ends, which is cheaper to try than the middle.
        if final < 2 or self.last < 0 or self.fits(self.step_at[final], self.last):
            outcome = self.fill(1)
        self.unbind(0)
        return outcome

    def pin(self, event: Int, is_last: cython.bint) -> Outcome:
        """Without an order: tries the last event, and then the first, as each operand that it fits."""
        best: Outcome = STUCK
        outcome: Outcome
        step: Int
        position: Int
        for step in range(self.steps):
            if best >= self.enough or not (self.trails.members[event] & self.present) >> step & 1:
                continue
            position = self.begins[step + 1] - 1 if is_last else self.begins[step]
            if self.chosen[position] >= 0 or not self.fits(step, event):
                continue
            self.bind(position, event)
            if is_last and 0 <= self.first < event:
                outcome = self.pin(self.first, False)
            else:
                outcome = self.fill(0 if self.stride > 0 else self.positions - 1)
            self.unbind(position)
            best = max(best, outcome)
        return best

    def fill(self, position: Int) -> Outcome:
        """Fills this position and those that the search comes to after it."""
        if not 0 <= position < self.positions:
            return self.complete()
        if self.chosen[position] >= 0:
            return self.fill(position + self.stride)
        step: Int = self.step_at[position]
        if self.ordered and position == self.positions - 1 and self.last >= 0:
            return self.attempt(position, self.last) if self.fits(step, self.last) else STUCK
        event: Int
        if self.greedy and self.stride > 0:
            event = self.next_fit(position)
            return STUCK if event < 0 or event == self.last else self.attempt(position, event)
        trail: Int = self.starts if self.ordered and position == 0 else step
        event = self.first_candidate(position, trail)
        best: Outcome = STUCK
        outcome: Outcome
        while event >= 0 and (self.last < 0 or event < self.last):
            if self.fits(step, event) and (self.ordered or not self.is_chosen(event)):
                outcome = self.attempt(position, event)
                best = max(best, outcome)
                if self.greedy or outcome >= self.enough:
                    break
                # This event left the most room to the other positions, and took nothing that they could use.
                unrivalled = self.ordered or self.trails.members[event] & self.present == 1 << step
                if outcome == STUCK and unrivalled and not (self.related or self.distinct):
                    break
            event = self.beyond(event, trail)
        return best

    def attempt(self, position: Int, event: Int) -> Outcome:
        self.bind(position, event)
        outcome: Outcome = self.fill(position + self.stride)
        self.unbind(position)
        return outcome

    def first_candidate(self, position: Int, trail: Int) -> Int:
        beside: Int = position - self.stride
        edge: Int = self.first if self.stride > 0 else self.last
        if 0 <= beside < self.positions and (self.ordered or self.step_at[beside] == trail):
            edge = self.chosen[beside]
        event: Int = self.trails.head(self.key, trail) if edge < 0 else self.beyond(edge, trail)
        return event

    def beyond(self, event: Int, trail: Int) -> Int:
        """The trail's nearest event in the direction of the search."""
        found: Int = self.trails.after(event, trail) if self.stride > 0 else self.trails.before(event, trail)
        return found

    def is_chosen(self, event: Int) -> cython.bint:
        position: Int = 0
        while position < self.positions and self.chosen[position] != event:
            position += 1
        return position < self.positions

    def bind(self, position: Int, event: Int) -> Int:
        self.chosen[position] = event
        if self.distinct:
            self.taken[self.values[event]] = True
        return 0

    def unbind(self, position: Int) -> Int:
        if self.distinct:
            self.taken[self.values[self.chosen[position]]] = False
        self.chosen[position] = -1
        return 0

    def fits(self, step: Int, event: Int) -> cython.bint:
        """Whether the event, as this step, meets the conditions with the events chosen so far."""
        if not self.greedy:
            self.spend()
        if self.distinct and self.taken[self.values[event]]:
            return False
        index: Int
        steps: Int
        for index in range(self.condition_steps.shape[0]):
            steps = self.condition_steps[index]
            if steps >> step & 1:
                self.evaluator.slots[step] = event
                if not self.holds(self.entries[index], steps & ~(1 << step)):
                    return False
        return True

    def spend(self) -> Int:
        self.tries_left -= 1
        if self.tries_left < 0:
            raise TooManyCombinations
        return 0

    def holds(self, entry: Int, others: Int) -> cython.bint:
        """Whether a condition holds for every chosen event of these steps. It does while one has none."""
        if others == 0:
            cell: Long = self.evaluator.run(entry)
            return cell == 1
        step: Int = 0
        position: Int
        while not others >> step & 1:
            step += 1
        for position in range(self.begins[step], self.begins[step + 1]):
            if self.chosen[position] >= 0:
                self.evaluator.slots[step] = self.chosen[position]
                if not self.holds(entry, others & ~(1 << step)):
                    return False
        return True

    def next_fit(self, position: Int) -> Int:
        """The first event that fits after those chosen before this position, or -1."""
        step: Int = self.step_at[position]
        place: Long = cython.cast(Long, self.chosen[0]) * self.marked + position - 1
        mark: Int = self.marks[place] if position <= self.marked else -1
        seen: Int = mark
        event: Int = mark
        if mark < 0 or not self.trails.members[mark] >> step & 1:
            event = self.trails.after(max(mark, self.chosen[position - 1]), step)
        while event >= 0:
            seen = event
            if self.fits(step, event):
                break
            event = self.trails.after(event, step)
        if seen != mark and position <= self.marked:
            self.marks[place] = seen
            # What the next position passed over may fit now that this one has another event.
            if position < self.marked:
                self.marks[place + 1] = -1
        return event

    def complete(self) -> Outcome:
        """Every position is filled: judges the absences, and adds what ranges take beyond their least."""
        position: Int
        latest: Int = self.chosen[0]
        self.earliest = latest
        for position in range(1, self.positions):
            self.earliest = min(self.earliest, self.chosen[position])
            latest = max(latest, self.chosen[position])
        if self.due >= 0 and self.earliest != self.due:
            return BARRED
        if self.judged and self.is_barred(latest):
            return BARRED
        if self.probing:
            return FOUND
        begin: Int = self.found_count
        for position in range(self.positions):
            self.note(self.chosen[position], self.step_at[position])
        if not self.gather() and self.waits and self.due < 0:
            self.found_count = begin
            return STUCK
        self.emit(begin)
        return FOUND

    def is_barred(self, latest: Int) -> cython.bint:
        step: Int
        for step in range(self.steps):
            if self.judged >> step & 1 and self.occurs(step, latest):
                self.barred_by = 1 << step
                return True
        return False

    def occurs(self, step: Int, latest: Int) -> cython.bint:
        """Whether an event of this absent step rules the chosen ones out."""
        gap: Int = self.begins[step]
        event: Int
        if self.ordered:
            limit: Int = self.chosen[gap] if gap < self.positions else self.trails.count
            event = self.trails.after(self.chosen[gap - 1], step)
            while 0 <= event < limit and not self.fits(step, event):
                event = self.trails.after(event, step)
            return 0 <= event < limit and self.veto(step, event)
        too_early: Long = self.trails.times[latest] - self.within
        event = self.trails.tail(self.key, step)
        while event >= 0 and self.trails.times[event] > too_early:
            if not self.is_chosen(event) and self.fits(step, event):
                return self.veto(step, event)
            event = self.trails.before(event, step)
        return False

    def gather(self) -> cython.bint:
        """Notes each range's further events, up to the next step's first. Says if the last step is full."""
        limit: Int = self.trails.count
        full: cython.bint = True
        step: Int
        room: Int
        event: Int
        opening: Int
        for step in range(self.steps - 1, -1, -1):
            room, opening = self.extras[step], limit
            event = self.trails.after(self.chosen[self.begins[step + 1] - 1], step) if room else -1
            while room and 0 <= event < limit:
                if self.fits(step, event):
                    self.spend()
                    self.note(event, step)
                    room, opening = room - 1, min(opening, event)
                event = self.trails.after(event, step)
            limit = self.chosen[self.begins[step]] if self.begins[step] < self.begins[step + 1] else opening
            full = full and (room == 0 or step < self.steps - 1)
        return full

    def note(self, event: Int, step: Int) -> Int:
        if self.found_count == self.found_events.shape[0]:
            self.found_events = grown(self.found_events, self.found_count + 256)
            self.found_steps = grown(self.found_steps, self.found_count + 256)
        self.found_events[self.found_count] = event
        self.found_steps[self.found_count] = step
        self.found_count += 1
        return 0

    def emit(self, begin: Int) -> Int:
        """Makes a match of the events noted since `begin`."""
        self.matches_left -= 1
        if self.matches_left < 0 and self.enough > FOUND:
            raise TooManyCombinations
        if self.match_count == self.match_ends.shape[0]:
            self.match_ends = grown(self.match_ends, self.match_count + 256)
            self.match_waited = grown(self.match_waited, self.match_count + 256)
            self.match_causes = grown(self.match_causes, self.match_count + 256)
        self.match_ends[self.match_count] = self.found_count
        self.match_waited[self.match_count] = self.due >= 0
        self.match_causes[self.match_count] = self.cause
        self.match_count += 1
        index: Int
        if self.consume:
            # A consumed event has still happened, so it stays on the trails of absent steps.
            for index in range(begin, self.found_count):
                self.trails.remove(self.found_events[index], self.present | 1 << self.starts)
        return 0
