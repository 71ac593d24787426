cimport cython

from gridcep.matcher.kernel cimport Rows
from gridcep.matcher.records cimport LongRef, ProbeRecords
from gridcep.matcher.threads cimport Threads
from gridcep.model.native cimport Bytes, Int, Ints, Long, Longs, LongTable


@cython.final
cdef class Extremes:
    cdef Rows rows
    cdef Threads threads
    cdef ProbeRecords probes
    cdef Ints begins, columns
    cdef Bytes provable, are_doubles
    cdef object row_array, key_array
    cdef LongTable of_rows, of_keys
    cdef Longs span
    cdef Long stamp

    cdef Int add(self, Int slot, Int row) except -1 nogil
    cdef bint are_decisive(self, Int slot, Int row, Int last, Int first) except -1 nogil
    cdef Int verdict(self, Int label) except -2 nogil
    cdef Long run(self, Int entry, Int column, Long rank) except? 0x5A3C96E1D2B5 nogil
    cdef Int survey(self, Int slot, Int last) except -1 nogil
    cdef Int widen(self, LongRef span, Int row) except -1 nogil
    cdef inline Int reserve(self, Int slot, Int row) except -1 nogil
    cdef Int grow(self, Int slot, Int row) except -1 with gil
