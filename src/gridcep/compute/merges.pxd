from libc.stdint cimport int64_t

ctypedef int64_t* Words

cdef void merge(int operation, Words earlier, Words later, Words out) noexcept
