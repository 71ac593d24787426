"""Windows and NULLs as a user meets them."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

import gridcep

PARIS = ZoneInfo("Europe/Paris")


def sums(day, interval):
    """1 kWh every quarter of an hour, from the day before to the day after."""
    start = (day - timedelta(days=1)).astimezone(UTC)
    times = [start + timedelta(minutes=15 * step) for step in range(96 * 3)]
    sql = f"""SELECT window_start, sum(kwh) AS kwh
              FROM TABLE(TUMBLE(TABLE readings, DESCRIPTOR(ts), INTERVAL {interval}))
              GROUP BY window_start, window_end"""
    result = gridcep.query(sql, timezone=PARIS.key, readings=pa.table({"ts": times, "kwh": [1] * len(times)}))
    return [
        row["kwh"] for row in result.to_pylist() if row["window_start"].astimezone(PARIS).date() == day.date()
    ]


@pytest.mark.parametrize(("month", "day", "hours"), [(3, 29, 23), (10, 25, 25), (7, 1, 24)])
def test_days_are_not_24_hours(month, day, hours):
    midnight = datetime(2026, month, day, tzinfo=PARIS)
    assert sums(midnight, "'1' DAY") == [4 * hours]
    assert sums(midnight, "'1' HOUR") == [4] * hours


@pytest.fixture
def voltages(tmp_path):
    path = tmp_path / "voltages.jsonl"
    path.write_text('{"id": 1, "v": 200}\n{"id": 2, "v": null}\n{"id": 3}\n{"id": 4, "v": 230}\n')
    return path


@pytest.mark.parametrize(
    ("condition", "ids"), [("v < 207", [1]), ("NOT (v < 207)", [4]), ("v IS NULL", [2, 3])]
)
def test_null_and_missing_values_match_only_is_null(voltages, condition, ids):
    assert gridcep.query(f"SELECT id FROM events WHERE {condition}", events=voltages)["id"].to_pylist() == ids


def test_an_unknown_name_is_refused_on_loading(voltages):
    with pytest.raises(gridcep.Error, match='no column "volts"'):
        gridcep.query("SELECT id FROM events WHERE volts < 207", events=voltages)


def test_an_aggregate_over_nothing_gives_one_row(voltages):
    result = gridcep.query("SELECT count(*) AS n, max(v) AS top FROM events WHERE v > 999", events=voltages)
    assert result.to_pylist() == [{"n": 0, "top": None}]
