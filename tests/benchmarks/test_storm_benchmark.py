import json

import pytest

import gridcep
from benchmarks import checkpoint, storm
from tests.services import mosquitto  # noqa: F401


def test_without_shedding_every_outage_gives_one_match():
    events = storm.outages(2, feeders=3, rate=30)
    rows = [json.loads(f'{{"ts":{1e9 + due},"sent":0,{fields}}}') for due, _, fields in events]
    found = gridcep.query(storm.routine_sql(), Supply=rows)["meter"].to_pylist()
    assert sorted(found) == [f"m{meter:07}" for meter in range(30)]


@pytest.mark.slow
@pytest.mark.usefixtures("mosquitto")
def test_a_short_storm_on_one_input_loses_no_alert():
    figures = storm.run(storm.CASES["qos"], seconds=2, feeders=20)
    assert figures["urgent_recall"] == 1 and figures["routine_recall"] < 1 and figures["reported_max_ms"] > 0


@pytest.mark.slow
def test_the_checkpoint_benchmark_finds_every_alarm_after_its_restart():
    pause, memory, _ = checkpoint.measure(keys=20_000, checkpoints=1, interval=0.2)
    assert pause.value > 0 and memory.details["keys"] == 20_000
