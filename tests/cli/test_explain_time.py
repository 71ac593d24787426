"""What `explain` says of time in a live run."""

import json

from tests.cli.test_explain_command import explain

APP = """
CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, feeder TEXT, kwh DOUBLE) TIME ts PRODUCER meter;
CREATE STREAM Big AS SELECT * FROM Reading WHERE kwh > 9;
CREATE STREAM Quiet AS SELECT meter FROM SILENCE OF Reading PARTITION BY meter FOR 1 HOUR;
CREATE STREAM Load AS SELECT feeder, sum(kwh) AS kwh
  FROM TABLE(TUMBLE(TABLE Reading, DESCRIPTOR(ts), 1 HOUR)) GROUP BY feeder, window_end;
CREATE STREAM Since AS SELECT r.meter FROM Reading r ASOF JOIN Big b ON r.meter = b.meter AND r.ts >= b.ts;
"""


def test_each_operator_with_state_says_whose_time_it_keeps(tmp_path):
    operators = json.loads(explain(tmp_path, APP, "--json").stdout)["operators"]
    assert {each["kind"]: (each["time"], each["device"]) for each in operators} == {
        "source": (None, []),
        "select": (None, []),
        "silence": ("device", ["meter"]),
        "window": ("fleet", []),
        "lookup": ("device", ["meter"]),
    }
    times = [line.strip() for line in explain(tmp_path, APP).stdout.splitlines() if "live time" in line]
    assert times == [f"live time: by {whose}" for whose in ("device (meter)", "the fleet", "device (meter)")]


def test_a_file_without_a_name_takes_the_place_of_the_only_stream_even_if_that_is_built_in(tmp_path):
    (tmp_path / "faults.csv").write_text("ts,own\n2026-01-01T00:00:00Z,1\n")
    run = explain(tmp_path, "SELECT own FROM ClockFaults", "--input", "faults.csv")
    assert "own BIGINT" in run.stdout, run.stderr
