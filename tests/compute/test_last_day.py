"""9999-12-31 stands for "no end" in many a table, and 0001-01-01 for "always"."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gridcep
from gridcep.formats.printing import plain_text

ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Pacific/Kiritimati", "Etc/GMT+12"]
EVENT = [{"ts": datetime(2026, 1, 1, tzinfo=UTC), "meter": "m"}]


def shown(sql, zone, **inputs):
    """The only row, as an output file spells it."""
    table = gridcep.query(sql, timezone=zone, strict=True, **{"e": EVENT} | inputs)
    assert table.num_rows == 1
    in_utc = (
        c.cast(pa.timestamp("us", "UTC")) if pa.types.is_timestamp(c.type) else c for c in table.columns
    )
    return [plain_text(column.combine_chunks(), zone)[0].as_py() for column in in_utc]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize(
    ("expr", "text"),
    [
        ("CAST('9999-12-31' AS DATE)", "9999-12-31"),
        ("CAST('0001-01-01' AS DATE)", "0001-01-01"),
        ("ts BETWEEN DATE '0001-01-01' AND DATE '9999-12-31'", "true"),
        ("ts < '9999-12-31 23:59:59.999999' AND ts < '9999-12-31T23:59:59Z'", "true"),
        ("date(CAST(DATE '9999-12-31' AS TIMESTAMP))", "9999-12-31"),
        ("date(TIMESTAMP '9999-12-31 23:59:59Z')", "9999-12-31"),
        ("date(date_trunc('day', TIMESTAMP '9999-12-31 23:59:59'))", "9999-12-31"),
        ("to_date('31.12.9999', 'dd.MM.yyyy')", "9999-12-31"),
        ("DATE '9999-12-30' + 1 DAY", "9999-12-31"),
        ("date_format(TIMESTAMP '9999-12-31 23:59:59' - 1 SECOND, 'yyyy HH:mm:ss')", "9999 23:59:58"),
        ("left(CAST(TIMESTAMP '9999-12-31 23:59:59Z' AS TEXT), 11)", "9999-12-31T"),
        ("DATE '9999-12-31' + 1 DAY", None),
        ("TIMESTAMP '9999-12-31 23:59:59' + 24 HOURS", None),
    ],
)
def test_expressions(zone, expr, text):
    assert shown(f"SELECT {expr} FROM e", zone) == [text]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("kind", [None, "DATE", "TIMESTAMP"])
@pytest.mark.parametrize(
    "end", ["9999-12-31", "31.12.9999", "9999-12-31 23:59:59", "9999-12-31T23:59:59.999999Z"]
)
def test_a_table_from_a_file(tmp_path, zone, kind, end):
    (tmp_path / "t.csv").write_text(f"meter,starts,ends\nm,0001-01-01,{end}\n")
    if kind is None:
        sql = "SELECT ends FROM t WHERE TIMESTAMP '2026-01-01' BETWEEN starts AND ends"
        sql = f"CREATE STREAM unused AS SELECT * FROM e; {sql}"
    else:
        sql = f"""CREATE TABLE t (meter TEXT, starts {kind}, ends {kind});
            SELECT ends FROM e JOIN t ON t.meter = e.meter AND ts >= starts AND ts < ends"""
    (text,) = shown(sql, zone, t=tmp_path / "t.csv")
    assert text.startswith("9999-12-31")
    if kind != "DATE" and ":" in end:
        written = datetime.fromisoformat(end)
        read = datetime.fromisoformat(text)
        assert (read if written.tzinfo else read.replace(tzinfo=None)) == written


def test_parquet_as_spark_writes_it(tmp_path):
    end = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
    table = pa.table({"ends": [end], "day": [date(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert gridcep.query("SELECT * FROM t", t=tmp_path / "t.parquet").to_pylist() == table.to_pylist()
