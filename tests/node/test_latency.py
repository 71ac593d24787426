import numpy as np
import pytest

from gridcep.model.time import FOREVER
from gridcep.node.latency import Latencies
from gridcep.node.watch import Arrivals


@pytest.mark.parametrize("share", [0.5, 0.9, 0.99])
def test_a_percentile_is_at_most_one_percent_too_high(share):
    micros = np.random.default_rng(1).lognormal(10, 1.5, 5000).astype(np.int64)
    latencies = Latencies()
    latencies.add_all(micros[:4000])
    for value in micros[4000:]:
        latencies.add(int(value))
    exact = np.quantile(micros, share, method="inverted_cdf") / 1000
    assert exact <= latencies.percentile_ms(share) <= exact * 1.011
    assert latencies.most == micros.max()


def test_arrivals_never_make_an_old_event_look_younger():
    arrivals = Arrivals()
    for time in range(0, 100_000, 2):
        arrivals.reached(time, 10 * time)
    clocks = arrivals.clocks(np.array([1, 5_000, 99_997, 200_000]))
    assert clocks[0] <= 20
    assert clocks[1] <= 50_000
    assert clocks[2:].tolist() == [999_980, FOREVER]
