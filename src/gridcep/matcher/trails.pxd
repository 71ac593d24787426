cimport cython

from gridcep.model.native cimport Int, Ints, Long, Longs


@cython.final
cdef class Trails:
    cdef readonly Int width, count, live, key_count
    cdef public list changed
    cdef Longs times
    cdef Ints keys, members, earlier, later, heads, tails

    cdef Int add(self, Long time, Int key, Int members) except -1
    cdef Int remove(self, Int event, Int trails) except -1
    cdef Int head(self, Int key, Int trail) except -2
    cdef Int oldest(self, Int key, Int trails) except -2
    cdef Int tail(self, Int key, Int trail) except -2
    cdef Int before(self, Int event, Int trail) except -2
    cdef Int after(self, Int event, Int trail) except -2
