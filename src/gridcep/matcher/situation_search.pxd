cimport cython

from gridcep.matcher.kernel cimport Evaluator
from gridcep.matcher.outcomes cimport Outcome
from gridcep.matcher.trails cimport Trails
from gridcep.model.native cimport Bytes, Int, Ints, Long


@cython.final
cdef class Search:
    cdef Trails trails
    cdef Evaluator evaluator
    cdef Ints step_at, begins, extras, condition_steps, entries, chosen, values, marks
    cdef Bytes taken
    cdef Int positions, steps, starts, present, judged, stride, enough, marked
    cdef bint ordered, related, distinct, consume, waits, greedy, probing
    cdef Int key, first, last, due, cause, barred_by, earliest
    cdef Long within, tries_left, matches_left
    cdef Ints found_events, match_ends, match_causes
    cdef Bytes found_steps, match_waited
    cdef readonly Int found_count, match_count
    cdef public object reporter

    cdef Int prepare(self, Int cause, bint at_deadline) except -1
    cdef Outcome run(self, Int first, Int last) except -1
    cdef bint would_match(self, Int start) except -1
    cdef Int give_up(self, Int matches) except -1
    cdef bint barred_from_start(self, Int event, Int steps) except -1
    cdef bint doomed(self, Int start, Int step, Int event) except -1
    cdef list furthest(self, Int start)
    cdef list bound(self)
    cdef bint veto(self, Int step, Int event) except -1
    cdef Outcome run_in_order(self) except -1
    cdef Outcome pin(self, Int event, bint is_last) except -1
    cdef Outcome fill(self, Int position) except -1
    cdef Outcome attempt(self, Int position, Int event) except -1
    cdef Int first_candidate(self, Int position, Int trail) except -2
    cdef Int beyond(self, Int event, Int trail) except -2
    cdef bint is_chosen(self, Int event) except -1
    cdef Int bind(self, Int position, Int event) except -1
    cdef Int unbind(self, Int position) except -1
    cdef bint fits(self, Int step, Int event) except -1
    cdef Int spend(self) except -1
    cdef bint holds(self, Int entry, Int others) except -1
    cdef Int next_fit(self, Int position) except -2
    cdef Outcome complete(self) except -1
    cdef bint is_barred(self, Int latest) except -1
    cdef bint occurs(self, Int step, Int latest) except -1
    cdef bint gather(self) except -1
    cdef Int note(self, Int event, Int step) except -1
    cdef Int emit(self, Int begin) except -1
