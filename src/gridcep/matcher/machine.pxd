cimport cython

from gridcep.matcher.attempts cimport Attempts, Found
from gridcep.matcher.extremes cimport Extremes
from gridcep.matcher.kernel cimport Rows
from gridcep.matcher.records cimport KeyRef, Keys, Rules
from gridcep.matcher.threads cimport Agenda, Seen, Threads
from gridcep.model.native cimport Bytes, ConstInts, Hash, Int, Ints, Long, Longs, LongTable


@cython.final
cdef class Machine:
    cdef Rules rules
    cdef Rows rows
    cdef Threads threads
    cdef Found found
    cdef Attempts attempts
    cdef Seen seen
    # None unless the conditions have probes.
    cdef Extremes extremes
    cdef Keys keys
    cdef Bytes skips
    # A key's times only rise, so a stale entry is too early, and is mended when it comes first.
    cdef Agenda deadlines, floors
    cdef Longs reaches
    cdef Ints idle
    cdef Int idle_count
    # `passed` counts the rows that the heads have passed. With the threads' steps, that is the work done.
    cdef Long tick, passed, work_limit
    cdef list paused
    cdef object skip_error
    cdef readonly object key_array, reach_array
    # While `muted`, attempts that are settled out of turn give no result: a restored key has given it before.
    cdef bint ended, muted
    cdef public bint by_key, calls_python
    # Whether a key that fails is emptied and put on `failures`. Its further rows in that push are `dropped`.
    cdef public bint isolating
    cdef public list failures
    cdef public Long dropped
    # A PatternReporter while the machine is observed.
    cdef public object reporter
    # Once it is a list, it gets the slot of each key that runs.
    cdef public list changed

    cdef bint needs_gil(self) except -1
    cdef Long take_rows(self, ConstInts slots, LongTable staged) except? -1 nogil
    cdef Int meet_deadlines(self, Long now) except -1 nogil
    cdef Int warm_up(self, Int far, Int middle, Int near) except -1 nogil
    cdef inline Long time_of(self, Int row) except? -1 nogil
    cdef Hash awaited(self, Int attempt) except? 0 nogil
    cdef inline bint is_spent(self) except -1 nogil
    cdef inline Int append(self, Int slot, Int row) except -1 nogil
    cdef Int forget(self, KeyRef key) except -1 nogil
    cdef bint has_failed(self, Int slot, Long now) except -1 nogil
    cdef inline Int run(self, Int slot, Long now) except -1 nogil
    cdef Int run_live(self, Int slot, Long now) except -1 with gil
    cdef Int run_key(self, Int slot, Long now) except -1 nogil
    cdef inline Int note_if_idle(self, Int slot) except -1 nogil
    cdef inline bint is_settled(self, KeyRef key, Long now) except -1 nogil
    cdef Long expiry(self, KeyRef key) except? -1 nogil
    cdef Long limit_of(self, Int row, Int threads) except? -1 nogil
    cdef Long due(self, Int slot, Long expiry) except? -1
    cdef Long due_untried(self, Int slot, Long due) except? -1
    cdef Long floor(self, KeyRef key) except? -1 nogil
    cdef inline bint may_leap(self, Int slot, Int row, Int threads) except -1 nogil
    cdef Int catch_up(self, Int slot) except -1 nogil
    cdef Int step(self, Int slot) except -1 nogil
    cdef inline bint record(self, KeyRef key, Int leader, Int row, Int threads) except -1 nogil
    cdef inline Int note_acceptance(self, KeyRef key, Int row, Int threads) except -1 nogil
    cdef Int thin_out(self, Int slot) except -1 nogil
    cdef Int settle_cohort(self, Int slot, Int leader) except -1 nogil
    cdef Long report(self, Int slot, Int first, Int last, Int end_mark) except? -1 nogil
    cdef Int settle(self, Int slot) except -1 nogil
    cdef Int move_head(self, Int slot, Long skipped) except -1 nogil
    cdef inline Int pass_failures(self, Int slot) except -1 nogil
    cdef inline Int pass_row(self, Int slot) except -1 nogil
    cdef Int pause(self, Int slot) except -1 with gil
    cdef Int grow_idle(self) except -1 with gil
    cdef Int refuse_skip(self, bint is_absent) except -1 with gil
    cdef Int report_skip(self, Int row, Long count) except -1 with gil
    cdef Int report_left(self, Int row, Long number) except -1 with gil
