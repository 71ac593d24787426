"""OVER and ASOF beside DuckDB, and the outlier query of DEBS 2014: python -m benchmarks.analytics"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import BenchmarkError, Row, gridcep_run, run_process, show_rows

_METERS, _PLUGS, _ROWS_AT_ONCE = 10_000, 2_000, 125_000
_BY_METER = "PARTITION BY meter ORDER BY ts"
QUERIES = {
    "lag": f"SELECT count(*) FROM (SELECT v - lag(v) OVER ({_BY_METER}) AS d FROM readings) WHERE d > 0.5",
    "z-score": f"""SELECT count(*) FROM (SELECT (v - avg(v) OVER w) / stddev(v) OVER w AS z FROM readings
        WINDOW w AS ({_BY_METER} ROWS 95 PRECEDING)) WHERE z > 1.5""",
    "ASOF": """SELECT count(*) FROM readings r ASOF JOIN prices p ON r.meter = p.meter AND r.ts >= p.ts
        WHERE r.v > p.v""",
}
OUTLIERS = f"""SELECT ts, count(*) FILTER (WHERE own > overall) FROM (SELECT ts,
    median(v) OVER ({_BY_METER} RANGE 24 HOURS PRECEDING) AS own,
    median(v) OVER (ORDER BY ts RANGE 24 HOURS PRECEDING) AS overall FROM readings) GROUP BY ts"""
_DUCKDB = "import sys, duckdb; print(duckdb.sql(sys.argv[1]).fetchall()[0][0])"


def _write(path: Path, rows: int, meters: int, seconds: int) -> Path:
    """In order of time, with all meters at each."""
    names, chance = pa.array([f"m{n}" for n in range(meters)]), np.random.default_rng(rows)
    schema = pa.schema({"ts": pa.timestamp("us", "UTC"), "meter": pa.string(), "v": pa.float64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, _ROWS_AT_ONCE):
            n = np.arange(start, min(rows, start + _ROWS_AT_ONCE))
            times = (1_767_225_600 + n // meters * seconds) * 10**6
            writer.write_table(
                pa.table([times, names.take(n % meters), chance.random(len(n))], schema=schema)
            )
    return path


def measure(folder: Path, rows: int, repeats: int) -> list[Row]:
    app, found = folder / "app.sql", []
    files = {
        "readings": _write(folder / "readings.parquet", rows, _METERS, 900),
        "prices": _write(folder / "prices.parquet", rows // 20, _METERS, 18_000),
    }
    views = "".join(f"CREATE VIEW {name} AS FROM '{path}';" for name, path in files.items())
    for name, sql in QUERIES.items():
        app.write_text(sql)
        ours = gridcep_run(app, {own: path for own, path in files.items() if own in sql}, repeats=repeats)
        theirs = run_process([sys.executable, "-c", _DUCKDB, views + sql], repeats)
        if ours.stdout.split()[-1] != theirs.stdout.split()[-1]:
            raise BenchmarkError(f"{name}: gridcep gives {ours.stdout}, and DuckDB {theirs.stdout}")
        details = {
            f"{engine} {what}": round(value, 1)
            for engine, usage in (("gridcep", ours), ("DuckDB", theirs))
            for what, value in (
                ("s", usage.seconds),
                ("processor s", usage.cpu_seconds),
                ("MB", usage.peak_mb),
            )
        }
        found += [
            Row(f"{name}, time", ours.seconds / theirs.seconds, 1, "x DuckDB's", details=details),
            Row(f"{name}, memory", ours.peak_mb, 400, "MB"),
        ]
    app.write_text(OUTLIERS)
    counts = rows // 40, rows // 20
    few, many = (
        gridcep_run(app, {"readings": _write(folder / "plugs.parquet", n, _PLUGS, 1)}) for n in counts
    )
    each = (many.peak_mb - few.peak_mb) * 1e6 / (counts[1] - counts[0])
    details = {"rows": counts[1], "MB": round(many.peak_mb), "processor s": round(many.cpu_seconds, 1)}
    return [*found, Row("outliers, memory", each, 400, "bytes a row", details=details)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        show_rows(measure(Path(folder), given.rows, given.repeats), as_json=given.json)


if __name__ == "__main__":
    main()
