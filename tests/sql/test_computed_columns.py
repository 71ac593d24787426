"""Columns that a declared stream works out from its others, in files, in memory and live."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import gridcep
from gridcep.formats.messages import Messages
from gridcep.runtime.live.intake import Intake
from gridcep.runtime.live.plans import stream_terms
from gridcep.runtime.live.records import Arrival
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing, WatermarkGenerator

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
NESTED = "CREATE STREAM S (ts AS meta.sent, meta ROW(sent TIMESTAMP), wh BIGINT, kwh AS wh / 1000.0);"
PLUG = "CREATE STREAM S (value DOUBLE, ts AS reception_time()) TIME ts; SELECT * FROM S"


def test_the_time_may_be_a_nested_field(tmp_path):
    rows = [{"meta": {"sent": f"2026-01-01T{hour}:00:00Z"}, "wh": 500 * hour} for hour in (13, 12)] + [
        {"wh": 1}
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for data in (rows, tmp_path / "in.jsonl"):
        with pytest.warns(UserWarning, match="1 of 3 rows.*ts: the time is missing"):
            result = gridcep.query(NESTED + "SELECT ts, kwh FROM S WHERE kwh > 1", S=data)
        assert result.to_pylist() == [{"ts": NOON, "kwh": 6}, {"ts": NOON + timedelta(hours=1), "kwh": 6.5}]


def test_a_file_without_a_header_has_only_the_stored_columns(tmp_path):
    (tmp_path / "in.csv").write_text("2026-01-01,13\n2026-01-01,14\n")
    start = "date_add('hour', n - 1, CAST(day AS TIMESTAMP))"
    sql = f"CREATE STREAM S (ts AS {start}, day DATE, n BIGINT); SELECT ts FROM S"
    assert gridcep.query(sql, S=tmp_path / "in.csv")["ts"][0].as_py() == NOON


@pytest.mark.parametrize("payloads", [[b'{"value":1}'], [b'{"value":1}'] * 200, [b'{"VALUE":"1","ts":"x"}']])
def test_a_live_event_gets_the_clock_of_its_step(payloads):
    plan, clock = Rules("app.sql", PLUG).compile(), int(NOON.timestamp()) * 10**6
    generator = WatermarkGenerator(Timing())
    generator.follow(stream_terms(plan, {"s": plan.source("S")}))
    (batch,) = (
        Intake(plan.source("S"), "UTC", generator)
        .admit(Arrival("S", "in", "in", [Messages(payloads)]), clock)
        .batches
    )
    assert batch.select(["value", "ts", "$time"]).to_pylist() == [
        {"value": 1, "ts": NOON, "$time": clock}
    ] * len(payloads)


def test_an_engine_takes_the_wall_clock():
    engine, results = gridcep.Engine(PLUG), []
    engine.subscribe("result", lambda table: results.extend(table.to_pylist()))
    engine.push("S", [{"value": 1}])
    assert abs(results[0]["ts"] - datetime.now(UTC)) < timedelta(minutes=5)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (PLUG, "needs reception_time.., which stored rows do not have"),
        ("CREATE STREAM S (value DOUBLE, value AS 1); SELECT * FROM S", "value"),
        ("CREATE STREAM S (value DOUBLE, a AS valeu); SELECT * FROM S", 'Did you mean "value"'),
        ("CREATE STREAM S (value DOUBLE, a AS sum(value)); SELECT * FROM S", "sum"),
        ("CREATE STREAM S (value DOUBLE, a AS detection_time()); SELECT * FROM S", "time"),
        ("CREATE STREAM S (value DOUBLE, a AS value) TIME a; SELECT * FROM S", "The time is a TIMESTAMP"),
    ],
)
def test_mistakes_are_named(sql, message):
    with pytest.raises(gridcep.Error, match=message):
        gridcep.query(sql, S=[{"value": 1}])
