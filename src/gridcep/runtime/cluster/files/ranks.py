# cython: language_level=3, boundscheck=True, wraparound=False, show_performance_hints=False
"""The inner loop that numbers the events of several readers."""

import cython
from cython.cimports.gridcep.model.native import ConstLongs, Long, Longs


def add_earlier(times: ConstLongs, seqs: ConstLongs, at: ConstLongs, by: ConstLongs, counts: Longs) -> None:
    """For each event, adds how many of those with the times `at` and the SEQs `by` come before it.

    Both series are in order of time and then SEQ.
    """
    i: Long
    k: Long = 0
    with cython.nogil:
        for i in range(times.shape[0]):
            while k < at.shape[0] and (at[k] < times[i] or (at[k] == times[i] and by[k] < seqs[i])):
                k += 1
            counts[i] += k
