cimport cython

from gridcep.matcher.records cimport InstructionRef, Instructions, Links, Loads
from gridcep.model.native cimport Int, Long, Longs, LongTable


@cython.final
cdef class Rows:
    cdef readonly object cell_array, link_array
    cdef readonly Long count
    cdef LongTable cells
    cdef Links links
    cdef Int width, used, free

    cdef Int add(self, LongTable staged, Long index, Int previous) except -2
    cdef Int release(self, Int row) except -2
    cdef Int shift(self, Int row, Long offset) except -2
    cdef Int grow(self) except -1


@cython.final
cdef class Evaluator:
    cdef readonly Longs slots
    cdef Instructions code
    cdef Loads loads
    cdef Rows rows
    cdef object call, compare_text

    cpdef Long run(self, Int entry) except? -1
    cdef inline Long read(self, Int operand) except? -1
    cdef bint contains(self, Long first, Int count, Long cell) except -1
    cdef inline Long compute(self, InstructionRef step, Long left, Long right) except? -1
