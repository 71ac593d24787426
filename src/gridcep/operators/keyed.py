"""What operators with state for each key share: from columns to slots."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import spread
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.operators.owners import Owners
from gridcep.state.tables import enter, keys_in

Numbers: TypeAlias = NDArray[np.integer[Any]]

NONE = -1


def slots_of(table: KeyTable, batch: Batch, names: Sequence[str]) -> NDArray[np.int32]:
    """The slot of each row's key, adding those that are new."""
    return np.asarray(table.slots([batch.column(name) for name in names], batch.num_rows))


def known_slots(table: KeyTable, batch: Batch, names: Sequence[str]) -> NDArray[np.int32]:
    """The slot of each row's key, or NONE."""
    return np.asarray(table.find([batch.column(name) for name in names], batch.num_rows))


def key_table(schema: pa.Schema, names: Sequence[str]) -> KeyTable:
    return KeyTable([schema.field(name).type for name in names])


def enter_owned(
    owners: Owners | None, table: KeyTable, rows: Batch, names: Sequence[str]
) -> NDArray[np.int32]:
    """The slots of saved rows, of which it tells `owners`. `names` are those of the first key columns."""
    slots = enter(table, rows)
    if owners is not None:
        owners.assign(slots, pa.record_batch(keys_in(rows)[: len(names)], names=list(names)))
    return slots


def release(owners: Owners | None, table: KeyTable, slots: Numbers) -> None:
    table.release(slots)
    if owners is not None:
        owners.release(slots)


def owned(owners: Owners | None, devices: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The slots of these devices, and for each the place of its owner in `devices`."""
    assert owners is not None
    slots, places = owners.slots(np.ascontiguousarray(devices, np.int32))
    return slots, places


def places_in_runs(counts: Numbers) -> dict[str, pa.Array]:
    """For saving rows whose order within a key matters, since a table's come back in any order."""
    return {"place": pa.array(spread(np.zeros(len(counts), np.int64), counts))}


def distinct(slots: Numbers) -> NDArray[np.int32]:
    """Each slot once. Counting beats sorting unless the slots are sparse."""
    dense = len(slots) > 64 and slots.max() < 8 * len(slots)
    return (np.flatnonzero(np.bincount(slots)) if dense else np.unique(slots)).astype(np.int32)
