# How far the search for a situation got. Each outcome is better than the one before.
ctypedef int Outcome

cdef enum:
    # A position could not be filled.
    STUCK
    # All were filled, but the combination was ruled out.
    BARRED
    FOUND
