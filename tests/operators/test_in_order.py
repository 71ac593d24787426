import numpy as np
import pyarrow as pa
import pytest

from gridcep.model.events import SEQ, TIME, in_order
from gridcep.model.time import BEGINNING, FOREVER


@pytest.mark.parametrize("moments", [[5], [-3, 0, 7, 10**12], [BEGINNING, 0, FOREVER]])
@pytest.mark.parametrize("count", [0, 1, 500])
def test_events_are_sorted_by_time_and_position_and_ties_stay(moments, count):
    chance = np.random.default_rng(count)
    time, seq = chance.choice(moments, count), chance.integers(9, size=count)
    batch = pa.record_batch({"n": np.arange(count), TIME: time, SEQ: seq})
    assert in_order(batch).to_pylist() == sorted(batch.to_pylist(), key=lambda row: (row[TIME], row[SEQ]))
