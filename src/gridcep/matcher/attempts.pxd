cimport cython

from gridcep.matcher.kernel cimport Rows
from gridcep.matcher.records cimport AttemptRecords, AttemptRef, KeyRef, Rules
from gridcep.matcher.threads cimport Threads
from gridcep.model.native cimport Bytes, Int, Long, Longs, LongTable


@cython.final
cdef class Attempts:
    cdef AttemptRecords records
    cdef object array
    cdef Int used, free

    cdef Int open(self, KeyRef key, Int row) except -1 nogil
    cdef Int grow(self) except -1 with gil
    cdef Int close(self, KeyRef key, Int attempt) except -1 nogil
    cdef Int link(self, KeyRef key, Int previous, Int leader) except -1 nogil
    cdef Int close_oldest(self, KeyRef key, Threads threads) except -1 nogil
    cdef Int merge(self, Int older, Int younger, Long tick) except -1 nogil
    cdef Int leader(self, Int attempt) except -1 nogil


@cython.final
cdef class Found:
    cdef Rules rules
    cdef Rows rows
    cdef Threads threads
    cdef object deliver, cell_array, mark_array, match_array
    cdef LongTable cells, matches
    cdef Longs marks
    cdef Long size, count, cause
    cdef bint ended

    cdef Long add(self, Int slot, Long number, Int first, Int last, Int end_mark) except -1 nogil
    cdef Long find_row(self, Bytes wanted, bint last) except -2 nogil
    cdef Int replay(self, Long start, Long number, Int row, Int last) except -1 nogil
    cdef inline Int copy(self, Int row, Int mark) except -2 nogil
    cdef Int make_room(self) except -1 with gil
    cdef Int grow(self) except -1 with gil
    cpdef Int flush(self) except -1
