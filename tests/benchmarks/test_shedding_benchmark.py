import pytest

from benchmarks import shedding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "gain"), [(lambda: shedding.storm(8, 5.0), 1.0), (lambda: shedding.swings(12, 200), 1.5)]
)
def test_learning_keeps_more_than_sampling_by_key_and_no_more_than_hindsight(workload, gain, monkeypatch):
    monkeypatch.setattr(shedding, "SHARES", (0.2,))
    figures = shedding.compare(workload())
    assert gain * figures["by_key"]["recall"] < figures["learnt"]["recall"] <= figures["hindsight"]
    assert figures["learnt"]["false_and_certain"] == 0
