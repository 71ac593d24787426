"""Events travel as Arrow record batches.

Beside its own attributes an event has hidden columns, whose names start with "$". Every batch has
TIME and SEQ. The others exist only where something needs them, and to an operator they are columns
like any other: the planner writes the expressions that carry them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import Place

Batch: TypeAlias = pa.RecordBatch

# Detection time in microseconds; BIGINT, never NULL.
TIME = "$time"
# Orders events of equal time; BIGINT, never NULL. A raw event has its position in its source. A derived
# one has that of an event that caused it, so that it does not depend on batches or replicas.
SEQ = "$seq"
# Which input of an ordered stage an event came by; BIGINT.
PORT = "$port"
# Only where it comes from the events' data; BIGINT. Otherwise the stage's priority holds.
PRIORITY = "$priority"
# Who produced a raw event; TEXT.
PRODUCER = "$producer"
# When a driver took a raw event in; TIMESTAMP.
RECEIVED = "$received"
# The driver's time, which a unit adds to the input of a Select that reads it; TIMESTAMP.
CLOCK = "$clock"
# A JSON array of the events that caused this one; TEXT.
EVIDENCE = "$evidence"

# The streams that gridcep itself produces.
VIOLATIONS = "Violations"
QUALITY_EVENTS = "QualityEvents"
CLOCK_FAULTS = "ClockFaults"

# More events than a source will ever have, and few enough to leave room for unions of unions.
SOURCE_POSITIONS = 2**44
# Until a file's rows are counted, SEQ holds the file's number above these bits and the line below them.
LINE_BITS = 40

MOST_URGENT = 1
DEFAULT_PRIORITY = 5
LEAST_URGENT = 9

SYSTEM_FIELDS = (pa.field(TIME, pa.int64()), pa.field(SEQ, pa.int64()))


@dataclass(frozen=True)
class Reject:
    """An input row or message that was set aside."""

    stream: str
    place: Place
    cause: str
    text: str = ""


def is_hidden(column: str) -> bool:
    return column.startswith("$")


def event_schema(fields: Sequence[pa.Field]) -> pa.Schema:
    """These columns, then the two that every event has."""
    return pa.schema([*fields, *SYSTEM_FIELDS])


def visible(batch: Batch) -> Batch:
    return batch.select([i for i, name in enumerate(batch.schema.names) if not is_hidden(name)])


def times(batch: Batch) -> NDArray[np.int64]:
    """A read-only view, not a copy."""
    return np.asarray(batch.column(TIME))


def seqs(batch: Batch) -> NDArray[np.int64]:
    """A read-only view, not a copy."""
    return np.asarray(batch.column(SEQ))


def with_seqs(batch: Batch, values: NDArray[np.int64]) -> Batch:
    return batch.set_column(batch.schema.get_field_index(SEQ), SEQ, pa.array(values))


def in_order(batch: Batch) -> Batch:
    """By TIME and then SEQ."""
    order, time = _by_time(times(batch))
    seq = seqs(batch)[order]
    if ((time[1:] == time[:-1]) & (seq[1:] < seq[:-1])).any():
        again = np.lexsort((seq, time))
        order, seq = order[again], seq[again]
    known = {TIME: time, SEQ: seq}
    columns = zip(batch.schema.names, batch.columns, strict=True)
    taken = [pa.array(known[name]) if name in known else column.take(order) for name, column in columns]
    return pa.RecordBatch.from_arrays(taken, schema=batch.schema)


def _by_time(time: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stable order, and the times in it. Sorting values is much faster than sorting their places."""
    bits, least = len(time).bit_length(), int(time.min()) if len(time) else 0
    if (int(time.max(initial=least)) - least) >> (63 - bits):
        order = np.argsort(time, kind="stable")
        return order, time[order]
    packed = (time - least) << bits | np.arange(len(time))
    packed.sort()
    return packed & ((1 << bits) - 1), (packed >> bits) + least


def concat(batches: Sequence[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
