"""The speculators example on many trades, and a million pending absence timers. Rows of benchmarks.engine."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import workloads
from benchmarks.measure import BenchmarkError, Row, Scale, arrow_read, gridcep_run

SPECULATORS = Path(__file__).resolve().parent.parent / "examples" / "speculators" / "app.sql"
_CUSTOMERS, _SECURITIES, _DAYS = 20_000, 50, 40
_DAY_MS = 86_400_000
_LARGE = 1_000_000

TIMERS = """
CREATE STREAM Power (ts TIMESTAMP, meter TEXT, state TEXT) TIME ts;
CREATE STREAM Outage AS
SELECT meter, lost.ts
FROM SEQUENCE (Power lost WHERE state = 'off', NOT Power back WHERE state = 'on')
PARTITION BY meter WITHIN 1 DAY;
"""
AFTER_ALL_TIMERS = ("--until", "2027-01-01T00:00:00Z")


def rows(scale: Scale) -> list[Row]:
    return [*_speculators(scale), _timers(scale)]


def trades_file(count: int) -> Path:
    return workloads.cached_csv(f"trades-{count}.csv", _trades(count))


def outages_file(count: int) -> Path:
    tables = (
        pa.table(
            {
                "ts": workloads.times(numbers),
                "meter": pc.binary_join_element_wise("meter-", pa.array(numbers).cast(pa.string()), ""),
                "state": pa.repeat("off", len(numbers)),
            }
        )
        for numbers in workloads.chunks(count)
    )
    return workloads.cached_csv(f"power-{count}.csv", tables)


def _speculators(scale: Scale) -> list[Row]:
    path = trades_file(scale.rows)
    read = arrow_read(path, scale.repeats)
    run = gridcep_run(SPECULATORS, {"Trade": path}, repeats=scale.repeats)
    alerts = _check("speculators", run.stdout, _speculative_customers(scale.rows))
    details = {"seconds": run.seconds, "read_seconds": read.seconds, "results": alerts}
    return [
        Row("speculators, time", run.seconds / read.seconds, 4, "x pyarrow's read", details=details),
        Row("speculators, memory", run.peak_mb, 400, "MB"),
    ]


def _timers(scale: Scale) -> Row:
    """All timers are pending when the file ends, and then all fire."""
    count = scale.rows // 5
    run = gridcep_run(workloads.app_file("timers", TIMERS), {"Power": outages_file(count)}, *AFTER_ALL_TIMERS)
    details = {"seconds": run.seconds, "timers": _check("absence timers", run.stdout, count)}
    return Row("pending absence timers, memory", run.peak_mb, 300, "MB", details=details)


def _trades(count: int) -> Iterator[pa.Table]:
    """Half the trades are large, and they spread evenly over a million pairs of customer and security."""
    chance = np.random.default_rng(2026)
    customers = pa.array([f"c{number:05}" for number in range(_CUSTOMERS)])
    securities = pa.array([f"S{number:02}" for number in range(_SECURITIES)])
    for numbers in workloads.chunks(count):
        size = len(numbers)
        yield pa.table(
            {
                "ts": workloads.times(numbers * (_DAYS * _DAY_MS) // count),
                "customer": customers.take(chance.integers(_CUSTOMERS, size=size)),
                "security": securities.take(chance.integers(_SECURITIES, size=size)),
                "side": pa.array(["buy", "sell"]).take(chance.integers(2, size=size)),
                "value": chance.integers(1, 2 * _LARGE, size=size),
            }
        )


def _speculative_customers(count: int) -> int:
    """How many results the example must give, worked out without the engine."""
    open_buys: Counter[tuple[str, str]] = Counter()
    recent: dict[str, list[int]] = {}
    today = alerts = 0
    for table in _trades(count):
        large = table.filter(pc.field("value") > _LARGE)
        columns = [large["ts"].cast(pa.int64()), large["customer"], large["security"], large["side"]]
        for time, customer, security, side in zip(*(column.to_pylist() for column in columns), strict=True):
            if time // _DAY_MS != today:
                today, open_buys = time // _DAY_MS, Counter()
            if side == "buy":
                open_buys[customer, security] += 1
            elif open_buys[customer, security]:
                open_buys[customer, security] -= 1
                times = [*(t for t in recent.get(customer, []) if time - t < 30 * _DAY_MS), time]
                alerts += len(times) == 3
                recent[customer] = [] if len(times) == 3 else times
    return alerts


def _check(name: str, csv: str, expected: int) -> int:
    found = csv.count("\n") - 1
    if found != expected:
        raise BenchmarkError(f"{name} gave {found:,} results instead of {expected:,}")
    return found
