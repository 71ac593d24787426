cimport cython

from gridcep.matcher.kernel cimport Evaluator
from gridcep.matcher.records cimport ByteTable, Moves, Runs, StepRef, Steps, ThreadRecords
from gridcep.model.native cimport Hash, Int, Ints, Long, Longs, LongTable


@cython.final
cdef class Seen:
    cdef LongTable entries
    cdef Long round, count

    cdef void clear(self) noexcept
    cdef Int swap(self, Hash fingerprint, Int value) except -2
    cdef Int grow(self) except -1


@cython.final
cdef class Threads:
    cdef readonly Long work, limit
    cdef readonly object record_array, register_array
    cdef object thread_array, run_array, move_array, too_many
    cdef dict shared
    cdef Moves moves
    cdef Int move_count, first_start, other_start
    cdef bint accepted
    cdef Evaluator evaluator
    cdef Seen seen
    cdef Steps steps
    cdef Ints targets, updates
    cdef ByteTable keeps
    cdef Longs visits, verdicts, fresh
    cdef LongTable threads, stored
    cdef ThreadRecords records
    cdef Runs runs
    cdef Long visit, row_stamp
    cdef Hash taken
    cdef Int count_before
    cdef Int registers, at_end, side, count, used, free, run_count, position, accepted_path, mark, end_mark

    cdef Int look_at(self, Int row, Long number) except -1
    cdef Int start(self, bint at_start) except -2
    cdef bint may_be_empty(self, bint at_start) except -1
    cdef Int advance(self, Int first) except -2
    cdef Int learn(self, Int first, Int at) except -2
    cdef Int share(self) except -2
    cdef bint begin(self, bint at_start) except -1
    cdef bint step(self) except -1
    cdef Int step_back(self) except -1
    cdef bint is_unchanged(self) except -1
    cdef inline bint fits(self, StepRef step, Int thread) except -1
    cdef Int compute_registers(self, StepRef step, Int thread) except -1
    cdef inline bint branch(self, StepRef step, Int path) except -1
    cdef bint is_new(self, Int thread) except -1
    cdef Int extend_path(self, Int path, Int mark) except -2
    cdef Hash hash_thread(self, Int thread) except? 0
    cdef Hash fingerprint(self, Int first) except? 0
    cdef Int load(self, Int first) except -1
    cdef Int store(self, Int first) except -2
    cdef Int new_record(self) except -1
    cdef Int discard(self, Int first) except -2
    cdef bint equals(self, Int first, Int other) except -1
    cdef bint waits_for_end(self, Int first) except -1
    cdef Hash awaited(self, Int first) except? 0
    cdef Int write_marks(self, Longs marks, Long start, bint at_end) except -1
    cdef Int write_path(self, Int path, Int length, Longs marks, Long start) except -1


@cython.final
cdef class Agenda:
    cdef object array
    cdef LongTable entries
    cdef Long count

    cdef Int add(self, Long time, Int slot) except -1
    cdef Int postpone_first(self, Long time) except -1
    cdef Int remove_first(self) except -1
