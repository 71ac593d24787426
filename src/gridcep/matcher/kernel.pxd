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

    cdef Int add(self, LongTable staged, Long index, Int previous) except -2 nogil
    cdef Int release(self, Int row) except -2 nogil
    cdef Int shift(self, Int row, Long offset) noexcept nogil
    cdef Int grow(self) except -1 with gil


@cython.final
cdef class Evaluator:
    cdef readonly Longs slots
    cdef Instructions code
    cdef Loads loads
    cdef Rows rows
    cdef object call, compare_text

    # A cell can have any value, so errors take one that seldom occurs.
    cpdef Long run(self, Int entry) except? 0x5A3C96E1D2B5 nogil
    cdef inline Long read(self, Int operand) noexcept nogil
    cdef bint contains(self, Long first, Int count, Long cell) except -1 nogil
    cdef Long compute(self, InstructionRef step, Long left, Long right) except? 0x5A3C96E1D2B5 nogil
    cdef Long ask_python(self, InstructionRef step, Long left, Long right) except? 0x5A3C96E1D2B5 with gil
