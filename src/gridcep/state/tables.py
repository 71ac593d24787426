"""The columns that tables of saved state have in common. Rescaling and edits of rules go by their names.

- `key0`, `key1` and so on are the row's key.
- `event` is a struct of input columns, under their own names.
- A struct whose name ends in `values` has a field for each of the stage's aggregates, in their order.
- A table that is named by `kept_table` belongs to one of those aggregates.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import column, numbers
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.model.types import BIGINT
from gridcep.state.tracking import Slots, Table, Tracker

Columns: TypeAlias = Mapping[str, pa.Array]

EVENT, VALUES, OF_AGGREGATE = "event", "values", " of aggregate "


def by_key(tracker: Tracker, keys: KeyTable, columns: Callable[[Slots], Columns], weight: int = 0) -> Table:
    """A row for each of `keys`: the key, and what `columns` gives for its slot."""

    def rows(slots: Slots) -> Batch:
        # A batch without columns could not count its rows.
        return pa.record_batch(
            {**key_columns(keys.keys(slots)), **columns(slots)} or {"": pa.nulls(len(slots))}
        )

    return Table(tracker, lambda: keys.capacity, keys.in_use, rows, len(keys), weight)


def enter(keys: KeyTable, rows: Batch) -> Slots:
    """The slot of each saved row's key."""
    slots: Slots = keys.slots(keys_in(rows), rows.num_rows)
    return slots


def key_columns(keys: Sequence[pa.Array], prefix: str = "key") -> dict[str, pa.Array]:
    return {f"{prefix}{place}": values for place, values in enumerate(keys)}


def keys_in(rows: Batch, prefix: str = "key") -> list[pa.Array]:
    names = (f"{prefix}{place}" for place in count())
    return [rows.column(name) for name in takewhile(set(rows.schema.names).__contains__, names)]


def number_columns(names: Sequence[str], records: NDArray[Any]) -> dict[str, pa.Array]:
    """`records` has a row of whole numbers for each row of the table."""
    return {name: column(records[:, place], BIGINT) for place, name in enumerate(names)}


def numbers_in(rows: Batch, names: Sequence[str]) -> NDArray[np.int64]:
    return np.column_stack([numbers(rows.column(name)) for name in names])


def value_columns(values: Sequence[pa.Array], name: str = VALUES) -> dict[str, pa.Array]:
    return {name: pa.StructArray.from_arrays(values, list(map(str, range(len(values)))))} if values else {}


def values_in(rows: Batch, name: str = VALUES) -> list[pa.Array]:
    return rows.column(name).flatten() if name in rows.schema.names else []


def kept_table(kind: str, place: int) -> str:
    return f"{kind}{OF_AGGREGATE}{place}"


def event_column(events: Batch) -> dict[str, pa.Array]:
    return {EVENT: pa.StructArray.from_arrays(events.columns, events.schema.names)}


def events_in(rows: Batch) -> Batch:
    return pa.RecordBatch.from_struct_array(rows.column(EVENT))


def event_table(batches: Sequence[Batch]) -> list[Batch]:
    """For events that are simply kept in a list."""
    return [pa.record_batch(event_column(batch)) for batch in batches]
