"""The three workloads, in gridcep's SQL and in Flink's, and whether two answers agree."""

import csv
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import workloads
from benchmarks.flink import Job

# The standard's default skip is spelled out because Flink's default is another.
_TAMPER = """SELECT * FROM {events} MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS opened, B.ts AS seen
  AFTER MATCH SKIP PAST LAST ROW
  PATTERN (A X*? B) WITHIN INTERVAL '2' MINUTE
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage')"""

# Flink's greedy loops never give a row back. No row fits both a loop and the step after it, so none has to.
_VSHAPE = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY sym ORDER BY ts
  MEASURES S.ts AS began, LAST(DOWN.price) AS bottom, E.ts AS ended
  AFTER MATCH SKIP PAST LAST ROW
  PATTERN (S DOWN+ UP+ E)
  DEFINE DOWN AS price < PREV(price), UP AS price > PREV(price), E AS price <= PREV(price))"""

_TUMBLE = """SELECT meter, window_start, avg(voltage) AS volts
FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '15' MINUTE))
GROUP BY meter, window_start, window_end"""

OVERLAPPING = """SELECT * FROM events MATCH_RECOGNIZE (
  ORDER BY ts MEASURES C.ts AS seen
  PATTERN (A+ B+ C)
  DEFINE A AS v > 0, B AS v > 0, C AS v < 0)"""

_METERS = "ts TIMESTAMP(3), meter STRING, kind STRING, voltage DOUBLE"
_SUSPECTS = "meter STRING, opened TIMESTAMP(3), seen TIMESTAMP(3)"


@dataclass(frozen=True)
class Workload:
    name: str
    events: Callable[[int], Path]
    sql: str
    flink: Job


TAMPER = Workload(
    "tamper",
    workloads.meter_events,
    _TAMPER.format(events="events"),
    Job(_METERS, _SUSPECTS, _TAMPER.format(events="events")),
)
# Only Flink is helped: gridcep runs the same query as before.
TAMPER_BY_HAND = Workload(
    "tamper, Flink's readings filtered out by hand",
    TAMPER.events,
    TAMPER.sql,
    Job(_METERS, _SUSPECTS, _TAMPER.format(events="(SELECT * FROM events WHERE kind <> 'reading')")),
)
VSHAPE = Workload(
    "vshape",
    workloads.random_walks,
    _VSHAPE,
    Job(
        "ts TIMESTAMP(3), sym STRING, price DOUBLE",
        "sym STRING, began TIMESTAMP(3), bottom DOUBLE, ended TIMESTAMP(3)",
        _VSHAPE,
    ),
)
TUMBLE = Workload(
    "tumble",
    workloads.meter_events,
    _TUMBLE,
    Job(_METERS, "meter STRING, window_start TIMESTAMP(3), volts DOUBLE", _TUMBLE),
)


def disagreement(ours: str, theirs: str, output: str) -> str | None:
    """How two answers in CSV differ, in any order of rows; None if they agree. Only ours has a header."""
    readers = [_READERS[column.split()[1]] for column in output.split(", ")]
    left, right = (
        sorted(
            tuple(read(cell) for read, cell in zip(readers, row, strict=True)) for row in csv.reader(lines)
        )
        for lines in (ours.splitlines()[1:], theirs.splitlines())
    )
    if not left or len(left) != len(right):
        return f"gridcep has {len(left):,} results and Flink {len(right):,}"
    for our_row, their_row in zip(left, right, strict=True):
        if our_row != their_row and not all(map(_same, our_row, their_row)):
            return f"gridcep has {our_row} where Flink has {their_row}"
    return None


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-12)
    return ours == theirs


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


_READERS: dict[str, Callable[[str], object]] = {"STRING": str, "DOUBLE": float, "TIMESTAMP(3)": _moment}
