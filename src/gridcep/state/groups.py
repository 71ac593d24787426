"""Key groups: which replica of a stage a key belongs to.

A key's group is the upper half of its hash. A replica owns a contiguous range of groups. Saved state depends
on both, so they must never change.
"""

import numpy as np

from gridcep.compute.hashing import Hashes

_GROUP_BITS = np.uint64(32)


def replica_of(hashes: Hashes, replicas: int) -> Hashes:
    groups = hashes >> _GROUP_BITS
    return (groups * np.uint64(replicas)) >> _GROUP_BITS
