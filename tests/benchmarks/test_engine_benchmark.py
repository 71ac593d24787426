import sys

import pytest

from benchmarks.measure import BenchmarkError, run_process
from benchmarks.queries import TUMBLE, disagreement

OURS = "meter,window_start,volts\na,2026-01-01T00:15:00+00:00,230.1\nb,2026-01-01T00:15:00+00:00,229\n"
THEIRS = 'b,"2026-01-01 00:15:00",229.0\na,"2026-01-01 00:15:00",230.1\n'


def test_answers_agree_in_any_order_and_spelling():
    assert disagreement(OURS, THEIRS, TUMBLE.flink.output) is None


@pytest.mark.parametrize(
    "theirs", [THEIRS.replace("230.1", "230.2"), THEIRS.replace("15", "30"), THEIRS * 2, ""]
)
def test_a_different_answer_is_noticed(theirs):
    assert disagreement(OURS, theirs, TUMBLE.flink.output)


def test_peak_memory_is_the_childs_own():
    small, large = (run_process([sys.executable, "-c", f"b'x' * {size}"]) for size in (1, 60_000_000))
    assert small.peak_mb < 40 < 60 < large.peak_mb


def test_a_failed_process_is_not_a_measurement():
    with pytest.raises(BenchmarkError, match="status 3"):
        run_process([sys.executable, "-c", "raise SystemExit(3)"])
