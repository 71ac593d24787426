"""Public exports, checked against the standard library's reading of them."""

import csv
import itertools
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import gridcep
from tests.connectors.files.reading import read


@pytest.fixture
def real(shared_data):
    return shared_data / "real"


def cells(path, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def household(path):
    for day, clock, *numbers in cells(path, ";")[1:]:
        moment = datetime.strptime(f"{day} {clock}", "%d/%m/%Y %H:%M:%S").replace(tzinfo=UTC)
        yield moment, *(None if number in ("?", "") else float(number) for number in numbers)


def london(folder):
    for path in sorted(folder.glob("*.csv")):
        for meter, stamp, energy in cells(path)[1:]:
            moment = (
                datetime.strptime(stamp, "%m/%d/%Y %H:%M") if "/" in stamp else datetime.fromisoformat(stamp)
            )
            yield meter, moment.replace(tzinfo=UTC), float(energy)


@pytest.mark.parametrize("name", ["uci_household_2006-12.txt", "uci_household_outage.txt"])
def test_household(real, name):
    result = read(real / name, "ts")
    assert [(row[-1], *row[2:-1]) for row in result.rows] == list(household(real / name))
    assert not result.rejects


def test_voltage_dips(real):
    path = real / "uci_household_2006-12.txt"
    expected = []
    for low, group in itertools.groupby(household(path), lambda row: row[3] < 232):
        rows = list(group)
        if low and len(rows) >= 3:
            expected.append(
                {"began": rows[0][0], "minutes": len(rows), "lowest": min(row[3] for row in rows)}
            )
    for order, time in (("ts", "ts"), ("Date, Time", "ts")):
        found = gridcep.query(
            f"""SELECT * FROM power MATCH_RECOGNIZE (ORDER BY {order}
                MEASURES FIRST(L.{time}) AS began, count(*) AS minutes, min(L.Voltage) AS lowest
                PATTERN (L{{3,}}) DEFINE L AS Voltage < 232)""",
            power=path,
        )
        assert found.to_pylist() == expected
    assert len(expected) > 20


def test_london_meters(real):
    result = read(real / "lcl_2013" / "*.csv", "tstp")
    assert result.rows == sorted(london(real / "lcl_2013"), key=lambda row: row[1])


def test_daily_sums(real):
    expected = Counter()
    for meter, moment, energy in london(real / "lcl_2013"):
        expected[meter, moment.date()] += energy
    found = gridcep.query(
        """SELECT LCLid, window_start, sum("energy(kWh/hh)") AS kwh
           FROM TABLE(TUMBLE(TABLE meters, DESCRIPTOR(tstp), INTERVAL '1' DAY))
           GROUP BY LCLid, window_start, window_end""",
        meters=str(real / "lcl_2013" / "*.csv"),
    )
    sums = {(row["LCLid"], row["window_start"].date()): row["kwh"] for row in found.to_pylist()}
    assert sums == pytest.approx(dict(expected))


def test_german_load_is_an_unbroken_year_of_quarter_hours(real):
    path = real / "smard_load_2024_15min.csv"
    header, *rows = cells(path, ";")
    result = read(path, "Datum von", timezone="Europe/Berlin")
    start = datetime(2023, 12, 31, 23, tzinfo=UTC)
    assert result["Datum von"] == [start + timedelta(minutes=15 * n) for n in range(366 * 96)]
    for position, name in enumerate(header[2:], 2):
        assert result[name] == [float(row[position].replace(".", "").replace(",", ".")) for row in rows]


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def test_lorawan(real):
    path = real / "lorawan_sainteynard.ndjson"
    expected = sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["_timestamp"])
    result = read(path, "_timestamp")
    assert result["$time"] == [record["_timestamp"] * 1000 for record in expected]
    for name in {key for record in expected for key in record} - {"_timestamp", "_date"}:
        assert without_nulls(result[name]) == without_nulls([record.get(name) for record in expected])


def test_battery(real):
    path = real / "qeop_eno_box_battery.csv"
    expected = [
        (
            int(index),
            datetime.fromisoformat(stamp.replace(" UTC", "Z")),
            *(float(n) if n else None for n in rest),
        )
        for index, stamp, *rest in cells(path)[1:]
    ]
    assert read(path, "Date").rows == sorted(expected, key=lambda row: row[1])


def test_bluetooth_track(real):
    path = real / "ble_track_rectangular.mbd"
    expected = sorted(cells(path), key=lambda row: float(row[0]))
    result = read(path, "ts", columns="ts,receiver,beacon,rssi,x,y,z")
    assert [row[1:] for row in result.rows] == [(*row[1:3], *map(float, row[3:])) for row in expected]
    assert result["$time"] == pytest.approx([float(row[0]) * 1e6 for row in expected], abs=1, rel=0)
