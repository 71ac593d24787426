# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
"""Follows a pattern's outline through the events that wait, and rates each by the attempt that it serves.

An event is worth the chance that its attempt becomes a match, over the events that the attempt takes to
process from now on. So the events of one attempt are worth the same, and stay or go together. Where the
outline is not exact, it is not known which attempt an event serves. Any that may serve one then keeps the
worth that it was given.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import ConstDoubles, ConstLongs, Doubles, Int, Long, Longs
from cython.cimports.libc.math import pow

# The worth of an event without which a match could be faked, and the most that any other has.
_VITAL = cython.declare(cython.double, 1.0)
_MOST = cython.declare(cython.double, 0.99)
# That of an event which ends an attempt of adjacent rows. Without it the attempt would go on.
_BREAKER = cython.declare(cython.double, 0.1)
_HOPELESS = cython.declare(Long, 1 << 30)


@cython.final
@cython.cclass
class Lookahead:
    follows: Longs
    remaining: Longs
    starts: Long
    ends: Long
    patient: Long
    vetoes: Long
    standing_vetoes: Long
    shortest: Long
    within: Long
    lookback: Long
    is_exact: cython.bint
    # Of the most promising attempt that waits for each role: the chance that its start had, the events that
    # it still took when it came to the queue, and when the latest began.
    chance: Doubles
    cost: Longs
    began: Longs
    # For an attempt that waits for each role: how many events the queue lacks for a match, and when it ends.
    missing: Longs
    ended: Longs
    # The same for one that has just taken an event in each role.
    missing_after: Longs
    ended_after: Longs

    # For each event that is rated. `continued` has the roles in which it carries an attempt on, and the last
    # three are of that attempt.
    times: ConstLongs
    fits: ConstLongs
    scores: Doubles
    awaited: Longs
    continued: Longs
    its_chance: Doubles
    its_cost: Longs
    its_start: Longs
    # By role and event, the chance that has been learnt.
    chances: ConstDoubles

    def __init__(self, outline: Any) -> None:
        self.follows, self.remaining = np.array(outline.follows), np.array(outline.remaining)
        self.starts, self.ends, self.patient = outline.starts, outline.ends, outline.patient
        self.vetoes, self.standing_vetoes = outline.vetoes, outline.standing_vetoes
        self.shortest, self.within, self.lookback = outline.shortest, outline.within, outline.lookback
        self.is_exact = outline.is_exact
        self.chance = np.zeros(len(outline.follows))
        self.missing_after, self.ended_after = np.zeros((2, len(outline.follows)), np.int64)
        self.cost, self.began, self.missing, self.ended = np.zeros((4, len(outline.follows)), np.int64)

    def rate(self, events: tuple[Any, Any, Any], keys: tuple[Any, Any, Any], usual: float) -> Any:
        """Takes the times, fits and chances of events that lie key by key, each key's in order of time.

        For each key, it takes where its events end, the roles that the operator awaits and since when.
        `usual` is the chance of an attempt that the operator holds.
        """
        self.times, self.fits, self.chances = events
        self.scores, self.its_chance = np.zeros((2, self.times.shape[0]))
        self.awaited, self.continued, self.its_cost, self.its_start = np.zeros(
            (4, self.times.shape[0]), np.int64
        )
        key_ends: ConstLongs = keys[0]
        waiting: ConstLongs = keys[1]
        since: ConstLongs = keys[2]
        now: Long = events[0].max()
        held: cython.double = usual
        first: Long = 0
        key: Long
        role: Int
        for key in range(key_ends.shape[0]):
            for role in range(self.follows.shape[0]):
                self.chance[role], self.cost[role], self.began[role] = held, self.remaining[role], since[key]
                self.missing[role], self.ended[role] = self.remaining[role], now
            self.go_forward(first, key_ends[key], waiting[key])
            self.go_back(first, key_ends[key])
            self.close_holes(first, key_ends[key])
            first = key_ends[key]
        return np.asarray(self.scores)

    @cython.cfunc
    def go_forward(self, first: Long, end: Long, waiting: Long) -> cython.int:
        """Finds the attempt that each event carries on."""
        event: Long
        role: Int
        for event in range(first, end):
            self.its_cost[event], self.its_start[event] = 1, self.times[event] - self.within
            for role in range(self.follows.shape[0]):
                if self.is_too_long(self.began[role], self.times[event]):
                    waiting &= ~(cython.cast(Long, 1) << role)
                elif (waiting & self.fits[event]) >> role & 1:
                    self.continued[event] |= cython.cast(Long, 1) << role
                    self.its_start[event] = max(self.its_start[event], self.began[role])
                    if self.chance[role] * self.its_cost[event] >= self.its_chance[event] * self.cost[role]:
                        self.its_chance[event], self.its_cost[event] = self.chance[role], self.cost[role]
            self.awaited[event] = waiting
            waiting &= self.patient
            for role in range(self.follows.shape[0]):
                if (self.continued[event] & ~self.vetoes) >> role & 1:
                    waiting = self.wait(
                        waiting, role, self.its_chance[event], self.its_cost[event], self.its_start[event]
                    )
                if (self.starts & self.fits[event]) >> role & 1:
                    waiting = self.wait(
                        waiting, role, self.learnt(role, event), self.shortest, self.times[event]
                    )
        return 0

    @cython.cfunc
    def wait(
        self, waiting: Long, role: Int, chance: cython.double, cost: Long, began: Long
    ) -> cython.longlong:
        """Lets an attempt wait for what follows this role."""
        following: Int
        for following in range(self.follows.shape[0]):
            if self.follows[role] >> following & 1:
                is_first: cython.bint = not waiting >> following & 1
                if is_first or chance * self.cost[following] > self.chance[following] * cost:
                    self.chance[following], self.cost[following] = chance, cost
                self.began[following] = began if is_first else max(began, self.began[following])
        return waiting | self.follows[role]

    @cython.cfunc
    def go_back(self, first: Long, end: Long) -> cython.int:
        """Finds how far the later events carry each attempt, and so rates its events."""
        missing: Longs = self.missing_after
        ended: Longs = self.ended_after
        event: Long
        role: Int
        following: Int
        for event in range(end - 1, first - 1, -1):
            taken: Long = (self.continued[event] | self.starts & self.fits[event]) & ~self.vetoes
            for role in range(self.follows.shape[0]):
                missing[role], ended[role] = _HOPELESS, 0
                if not taken >> role & 1:
                    continue
                if self.ends >> role & 1:
                    missing[role], ended[role] = 0, self.times[event]
                for following in range(self.follows.shape[0]):
                    if (self.follows[role] & ~self.vetoes) >> following & 1 and self.missing[
                        following
                    ] < missing[role]:
                        missing[role], ended[role] = self.missing[following], self.ended[following]
                self.rate_as(event, role, missing[role], ended[role])
            for role in range(self.follows.shape[0]):
                if missing[role] <= self.missing[role] or not self.patient >> role & 1:
                    self.missing[role], self.ended[role] = missing[role], ended[role]
            if self.continued[event] & self.vetoes or self.fits[event] & self.standing_vetoes:
                self.scores[event] = _VITAL
        return 0

    @cython.cfunc
    def rate_as(self, event: Long, role: Int, missing: Long, ended: Long) -> cython.int:
        if missing == _HOPELESS:
            return 0
        own: cython.double = self.learnt(role, event)
        if self.continued[event] >> role & 1 and not self.is_too_long(self.its_start[event], ended):
            worth: cython.double = self.given(self.its_chance[event], missing) / self.its_cost[event]
            self.scores[event] = max(self.scores[event], min(_MOST, worth if self.is_exact else own))
        if self.starts >> role & 1 and not self.is_too_long(self.times[event], ended):
            worth = self.given(own, missing) / self.shortest
            self.scores[event] = max(self.scores[event], min(_MOST, worth if self.is_exact else own))
        return 0

    @cython.cfunc
    def close_holes(self, first: Long, end: Long) -> cython.int:
        """Keeps the event that ends an attempt of adjacent rows, and those that PREV reads before one."""
        event: Long
        before: Long
        for event in range(first, end):
            if self.awaited[event] & ~self.patient and not self.scores[event]:
                self.scores[event] = _BREAKER if event == first else self.scores[event - 1]
            elif self.fits[event] & self.starts:
                for before in range(max(first, event - min(self.lookback, 16)), event):
                    self.scores[before] = max(self.scores[before], self.scores[event])
        return 0

    @cython.cfunc
    def given(self, chance: cython.double, missing: Long) -> cython.double:
        """The chance of a start, once only so many events are missing. Each is taken to be as likely."""
        return (
            pow(min(chance, _MOST), missing / cython.cast(cython.double, self.shortest - 1))
            if missing
            else 1.0
        )

    @cython.cfunc
    @cython.inline
    def learnt(self, role: Int, event: Long) -> cython.double:
        return self.chances[role * self.times.shape[0] + event]  # type: ignore[no-any-return]

    @cython.cfunc
    @cython.inline
    def is_too_long(self, began: Long, time: Long) -> cython.bint:
        return self.within != 0 and time - began >= self.within
