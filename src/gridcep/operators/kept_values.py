"""Saves the values that DISTINCT and aggregates such as the median keep, with a row for each.

One group may have millions. In the group's own row, they would all be copied again whenever one is added.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from gridcep.compute.accumulators import Accumulators, Keeper
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch
from gridcep.state.tables import kept_table, key_columns, keys_in
from gridcep.state.tracking import Slots, Table, Tracker


class KeptValues:
    def __init__(self, groups: KeyTable, accumulators: Accumulators) -> None:
        self._groups = groups
        self._keepers: dict[str, tuple[Keeper, Tracker]] = {}
        for place, keeper in accumulators.keepers():
            keeper.watcher = tracker = Tracker()
            self._keepers[kept_table(keeper.kind, place)] = keeper, tracker

    def tables(self) -> dict[str, Table]:
        return {
            name: Table(tracker, keeper.item_capacity, keeper.has, partial(self._rows, keeper), keeper.items)
            for name, (keeper, tracker) in self._keepers.items()
        }

    def restore(self, tables: Mapping[str, Iterable[Batch]]) -> None:
        """After the groups."""
        for name, (keeper, _) in self._keepers.items():
            keeper.put(
                (self._groups.find(keys_in(rows), rows.num_rows), np.array(rows["order"]), rows["value"])
                for rows in tables.get(name, ())
            )

    def _rows(self, keeper: Keeper, items: Slots) -> Batch:
        groups, values = keeper.read(items)
        return pa.record_batch(key_columns(self._groups.keys(groups)) | {"value": values, "order": items})
