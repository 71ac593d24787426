"""Ways to run and to plan the small programs of these tests."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import gridcep
from gridcep.sql.compile import compile_plan, parse

START = datetime(2026, 1, 1, tzinfo=UTC)
METERS = "CREATE STREAM m (ts TIMESTAMP, meter TEXT, kind TEXT, v DOUBLE, n BIGINT);\n"


def at(seconds):
    return START + timedelta(seconds=seconds)


def readings(*rows):
    """From (seconds, meter, v)."""
    times, meters, values = zip(*rows, strict=True)
    return pa.table({"ts": [at(time) for time in times], "meter": meters, "v": values})


def rows(sql, **arguments):
    """Times come back as seconds from START."""
    table = gridcep.query(sql, **arguments)
    return [
        tuple(map(_plain, row)) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)
    ]


def _plain(value):
    return (value - START).total_seconds() if isinstance(value, datetime) else value


def plan(sql, **arguments):
    return compile_plan(parse(sql), **arguments)


def kinds(sql, **arguments):
    return [stage.kind for stage in plan(sql, **arguments).stages]


def refusal(sql, **arguments):
    """The message, and the text under the carets."""
    with pytest.raises(gridcep.Error) as caught:
        plan(sql, **arguments)
    place = caught.value.place
    assert caught.value.exit_status == 2
    return caught.value.message, place.line_text[place.column - 1 : place.column - 1 + place.length]
