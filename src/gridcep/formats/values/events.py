"""From converted columns to a batch of events."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled, present
from gridcep.compute.evaluate import evaluate
from gridcep.compute.time_text import parse_times
from gridcep.formats.values.arrays import Longs, as_text
from gridcep.formats.values.conversion import Converted
from gridcep.model.errors import ProgramError
from gridcep.model.events import PRODUCER, RECEIVED, SEQ, TIME, Batch, is_hidden
from gridcep.model.time import BEGINNING, DAY, FOREVER
from gridcep.model.types import BIGINT, DATE, DOUBLE, TEXT, TIMESTAMP
from gridcep.plan.basic import Source

_LAST = FOREVER - 1


def visible_fields(source: Source) -> list[pa.Field]:
    return [column for column in source.columns if not is_hidden(column.name)]


def stored_fields(source: Source) -> list[pa.Field]:
    """The columns that the data must supply."""
    derived = {column.name for column in source.derived}
    return [column for column in visible_fields(source) if column.name not in derived]


@dataclass
class Rows:
    """Converted rows, the line that each came from, and why some must be rejected."""

    lines: Longs
    columns: dict[str, pa.Array] = field(default_factory=dict)
    # See Converted.again.
    again: dict[str, Longs] = field(default_factory=dict)
    causes: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def add(self, name: str, column: Converted) -> list[int]:
        """Returns the rows which this column is the first to spoil."""
        self.columns[name] = column.values
        if column.again is not None:
            self.again[name] = column.again
        if column.bad is None:
            return []
        return [row for row in np.flatnonzero(column.bad).tolist() if row not in self.causes]

    def derive(self, source: Source, received: int | None) -> None:
        """Adds the computed columns. Only events that came live have a time at which they were `received`."""
        if not source.derived:
            return
        if received is None and (
            named := next((c for c in source.derived if RECEIVED in c.expr.columns()), None)
        ):
            raise ProgramError(
                f"The column {named.name} of {source.name} needs reception_time(), "
                "which stored rows do not have. To run over them, declare it as a TIMESTAMP that they hold.",
                source.place,
            )
        clock = pa.array(np.full(len(self), received or 0), TIMESTAMP)
        batch = pa.record_batch({**self.columns, RECEIVED: clock})
        self.columns.update({column.name: evaluate(column.expr, batch) for column in source.derived})

    def require_time(self, source: Source) -> None:
        moments = self.columns.get(source.time_column or "")
        if (
            moments is not None
            and moments.type == TIMESTAMP
            and moments.null_count
            and not source.only_orders
        ):
            for row in np.flatnonzero(~present(moments)).tolist():
                self.causes.setdefault(row, f"{source.time_column}: the time is missing")

    def accepted(self) -> "Rows":
        return self.take(np.delete(np.arange(len(self)), list(self.causes))) if self.causes else self

    def take(self, kept: Longs) -> "Rows":
        return Rows(
            self.lines[kept],
            {name: column.take(kept) for name, column in self.columns.items()},
            {name: again[kept] for name, again in self.again.items()},
        )

    def batch(self, source: Source, producer: str, seqs: Longs) -> Batch:
        columns = {
            name: values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
            for name, values in self.columns.items()
        }
        columns[TIME] = pa.array(self.event_times(source))
        columns[SEQ] = pa.array(seqs)
        schema = source.input_schema
        if PRODUCER in schema.names:
            named = columns.get(source.producer_column or "")
            columns[PRODUCER] = pa.repeat(producer, len(self)) if named is None else named.cast(TEXT)
        columns[RECEIVED] = columns[TIME].view(TIMESTAMP)
        return pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)

    def event_times(self, source: Source) -> Longs:
        column = self.columns.get(source.time_column or "")
        if column is not None and column.type == TEXT and source.only_orders:
            column = parse_times(column, zone="UTC")
        if column is None or column.type not in (TIMESTAMP, BIGINT, DOUBLE, DATE):
            return np.full(len(self), BEGINNING if source.is_table else 0, np.int64)
        order = filled(column).view(np.int64)
        if column.type == TIMESTAMP and not column.null_count:
            return order
        if column.type == DATE:
            order = order * DAY
        elif column.type == DOUBLE:
            # The bits of a float rise with its size.
            order = np.where(order < 0, -(order & (2**63 - 1)), order) >> 1
        order = np.clip(order, BEGINNING + 1, _LAST - 1)
        return np.where(present(column), order, _LAST) if column.null_count else order


def join_rows(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return Rows(
        np.concatenate([part.lines for part in parts]),
        {name: pa.concat_arrays([part.columns[name] for part in parts]) for name in parts[0].columns},
        {
            name: np.concatenate([part.again.get(name, np.zeros(len(part), np.int64)) for part in parts])
            for name in {name for part in parts for name in part.again}
        },
    )


def group_codes(columns: Sequence[pa.Array], count: int) -> Longs:
    """A number for each row, equal where the rows are."""
    codes = np.zeros(count, np.int64)
    for column in columns:
        coded = column.dictionary_encode(null_encoding="encode")
        pairs = codes * len(coded.dictionary) + np.asarray(coded.indices)
        codes = np.unique(pairs, return_inverse=True)[1]
    return codes


def duplicate_key(batch: Batch, source: Source) -> tuple[int, int, str] | None:
    """The first row that has an earlier row's key and time: both positions, and the key in words."""
    names = [name for name in source.key if name in batch.schema.names]
    if not names or len(names) < len(source.key):
        return None
    codes = group_codes([batch.column(name) for name in (*names, TIME)], batch.num_rows)
    firsts = np.unique(codes, return_index=True)[1][codes]
    repeats = np.flatnonzero(firsts != np.arange(batch.num_rows))
    if not len(repeats):
        return None
    row = int(repeats[0])
    key = " and ".join(f'{name} "{as_text(batch.column(name)[row].as_py())}"' for name in names)
    return int(firsts[row]), row, f"the key {key}"
