cimport cython

from gridcep.matcher.kernel cimport Evaluator
from gridcep.matcher.records cimport ByteTable, Moves, Runs, StepRef, Steps, ThreadRecords
from gridcep.model.native cimport Hash, Int, Ints, Long, Longs, LongTable


@cython.final
cdef class Seen:
    cdef LongTable entries
    cdef Long round, count

    cdef void clear(self) noexcept nogil
    cdef Int swap(self, Hash fingerprint, Int value) except -2 nogil
    cdef Int grow(self) except -1 with gil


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

    cdef Int look_at(self, Int row, Long number) except -1 nogil
    cdef Int start(self, bint at_start) except -2 nogil
    cdef bint may_be_empty(self, bint at_start) except -1 nogil
    cdef Int advance(self, Int first) except -2 nogil
    cdef Int learn(self, Int first, Int at) except -2 nogil
    cdef bint can_share(self) noexcept nogil
    cdef Int share(self) except -2 with gil
    cdef bint begin(self, bint at_start) except -1 nogil
    cdef bint step(self) except -1 nogil
    cdef Int step_back(self) except -1 nogil
    cdef bint is_unchanged(self) except -1 nogil
    cdef inline bint fits(self, StepRef step, Int thread) except -1 nogil
    cdef Int compute_registers(self, StepRef step, Int thread) except -1 nogil
    cdef inline bint branch(self, StepRef step, Int path) except -1 nogil
    cdef bint is_new(self, Int thread) except -1 nogil
    cdef Int extend_path(self, Int path, Int mark) except -2 nogil
    cdef Hash hash_thread(self, Int thread) except? 0 nogil
    cdef Hash fingerprint(self, Int first) except? 0 nogil
    cdef Int load(self, Int first) except -1 nogil
    cdef Int store(self, Int first) except -2 nogil
    cdef Int new_record(self) except -1 nogil
    cdef Int make_room(self) except -1 with gil
    cdef Int overflow(self) except -1 with gil
    cdef Int discard(self, Int first) except -2 nogil
    cdef bint equals(self, Int first, Int other) except -1 nogil
    cdef bint waits_for_end(self, Int first) except -1 nogil
    cdef Hash awaited(self, Int first) except? 0 nogil
    cdef Int write_marks(self, Longs marks, Long start, bint at_end) except -1 nogil
    cdef Int write_path(self, Int path, Int length, Longs marks, Long start) except -1 nogil


@cython.final
cdef class Agenda:
    cdef object array
    cdef LongTable entries
    cdef Long count

    cdef Int add(self, Long time, Int slot) except -1 nogil
    cdef Int grow(self) except -1 with gil
    cdef inline bint precedes(self, Long at, Long time, Long slot) except -1 nogil
    cdef Int postpone_first(self, Long time) except -1 nogil
    cdef Int remove_first(self) except -1 nogil
