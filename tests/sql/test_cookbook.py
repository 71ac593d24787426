"""The cookbook's rules on real readings. DuckDB runs the same text, except where it lacks a function."""

import re
from datetime import timedelta
from pathlib import Path

import duckdb
import pytest

import gridcep
from gridcep.plan.warnings import never_answering
from tests.sql import duck
from tests.sql.programs import plan

DECLARATIONS, *RECIPES = re.findall(
    r"```sql\n(.*?)```", (Path(__file__).resolve().parents[2] / "docs" / "cookbook.md").read_text(), re.DOTALL
)
PROGRAM = DECLARATIONS + "".join(RECIPES)
NAMES = re.findall(r"CREATE VIEW (\w+)", PROGRAM)
# The data sets have no registers, transformers, weather or outages, so those are made of the readings.
MADE = {
    "Reading": "FROM london WHERE NOT (day(ts) = 9 AND hour(ts) = 3) UNION ALL FROM london WHERE day(ts) = 5",
    "Register": """SELECT ts, meter, (990 + sum(kwh) OVER (PARTITION BY meter ORDER BY ts)) % 1000
        AS total FROM london""",
    "Supply": "FROM house",
    "Feed": "SELECT ts, 't1' AS transformer, sum(kwh) * 1.05 AS kwh FROM london GROUP BY ts",
    "Weather": "SELECT DISTINCT ts, hour(ts) * 2.0::DOUBLE AS celsius FROM london WHERE minute(ts) = 0",
    "Outage": """SELECT ts, meter AS asset, ts + INTERVAL 30 MINUTE AS ended FROM london WHERE kwh = 0
        UNION ALL SELECT DISTINCT ts, 'f', ts + INTERVAL 2 HOUR FROM london WHERE hour(ts) = 4""",
    "Assets": """SELECT DISTINCT meter AS asset, 't1' AS parent, 1::BIGINT AS customers, NULL::DOUBLE AS
        rated_kw FROM london
        UNION ALL VALUES ('t1', 'f', 3, 6), ('f', NULL, 3, NULL)""",
}
DAILY = """SELECT meter, date_trunc('day', ts), sum(CASE WHEN ts > (SELECT min(ts) FROM london) THEN kwh
        ELSE 0 END)
    FROM london GROUP BY ALL"""


@pytest.fixture(scope="module")
def world(shared_data):
    real, oracle = shared_data / "real", duckdb.connect(config={"threads": 1})
    oracle.execute("SET TimeZone = 'UTC'")
    london = gridcep.query(
        "SELECT tstp AS ts, LCLid AS meter, \"energy(kWh/hh)\" AS kwh FROM e WHERE tstp < DATE '2013-01-15'",
        e=str(real / "lcl_2013" / "MAC00000[348].csv"),
    )
    house = gridcep.query(
        "SELECT detection_time() AS ts, 'h' AS meter, Voltage AS volts, Global_active_power AS kw FROM e",
        e=real / "uci_household_2006-12.txt",
    )
    oracle.register("london", london)
    oracle.register("house", house)
    inputs = {}
    for name, sql in MADE.items():
        oracle.execute(f"CREATE TABLE {name} AS {sql}")
        inputs[name] = oracle.sql(f"FROM {name} ORDER BY ALL").to_arrow_table()
    oracle.execute("".join(RECIPES[1:]))
    oracle.execute(f"CREATE VIEW DailyEnergy AS {DAILY}")

    engine, found = (
        gridcep.Engine(PROGRAM, tables={"Assets": inputs.pop("Assets")}),
        {name: [] for name in NAMES},
    )
    for name in NAMES:
        engine.subscribe(name, lambda table, name=name: found[name].extend(duck.rows_of(table)))
    for name, table in inputs.items():
        engine.push(name, table)
    engine.advance(max(london["ts"].to_pylist()) + timedelta(days=40))
    return found, oracle


def test_every_rule_streams():
    assert list(never_answering(plan(PROGRAM))) == []


@pytest.mark.parametrize("name", NAMES)
def test_rule(name, world):
    found, oracle = world
    assert found[name]
    duck.assert_same(found[name], duck.rows_of(oracle.sql(f"FROM {name}").to_arrow_table()), name)
