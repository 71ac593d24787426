"""Random rows of every scalar type, and every aggregate over them."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from gridcep.compute.aggregates import aggregate
from gridcep.model.expr import Column
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, TEXT, TIMESTAMP

_NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
VALUES = {
    "n": (BIGINT, [0, 1, -1, 2, 7, -7, 10**12]),
    "x": (DOUBLE, [0.0, 0.1, -0.1, 2.5, -2.5, 230.7, 1e6]),
    "s": (TEXT, ["", "a", "B", "ab", "é", "a longer text", "z€"]),
    "b": (BOOLEAN, [True, False]),
    "t": (TIMESTAMP, [_NOON + timedelta(hours=hours) for hours in (0, 1, -500_000, 30)]),
    "d": (DATE, [(_NOON + timedelta(days=days)).date() for days in (0, 1, -30_000)]),
}
FIELDS = tuple(pa.field(name, kind) for name, (kind, _) in VALUES.items())

AGGREGATES = [
    ("count", "", False),
    *((name, c, False) for name in ("count", "min", "max", "first", "last", "array_agg") for c in VALUES),
    *(
        (name, c, False)
        for name in ("sum", "avg", "stddev", "stddev_pop", "variance", "median")
        for c in "nx"
    ),
    *((name, "b", False) for name in ("bool_and", "bool_or", "count_if")),
    *((name, columns, False) for name in ("min_by", "max_by") for columns in ("sn", "ns", "tx")),
    *(("count", c, True) for c in VALUES),
    ("listagg", "s", False),
    ("listagg", "s", True),
    ("sum", "n", True),
    ("avg", "x", True),
    ("array_agg", "s", True),
]


def random_rows(chance, count):
    return [
        {name: chance.choice([*values, None]) for name, (_, values) in VALUES.items()} for _ in range(count)
    ]


def as_batch(rows, schema=None):
    """A slice, so that its buffers have an offset."""
    return pa.RecordBatch.from_pylist([*rows[:1] * 3, *rows], schema or pa.schema(FIELDS)).slice(3)


def typed(name, columns, distinct):
    return aggregate(name, [Column(VALUES[column][0], column) for column in columns], distinct)


def about(value):
    return pytest.approx(value, rel=1e-9, abs=1e-9) if isinstance(value, float) else value
