"""Rewrites one unit's snapshot for a stage that means the same under other names, or in another order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.compat.units import upgraded
from gridcep.model.events import PORT, Batch
from gridcep.model.state import State
from gridcep.model.tables import Mapped
from gridcep.state.manifest import Entry
from gridcep.state.tables import (
    EVENT,
    OF_AGGREGATE,
    VALUES,
    event_column,
    events_in,
    kept_table,
    value_columns,
)

# The columns of a device's record that concern one input. They are learnt again.
_OF_ONE_INPUT = ("proven", "cap")


@dataclass(frozen=True)
class Renaming:
    """Both give the digests of columns by name."""

    old: Mapping[str, str]
    new: Mapping[str, str]

    @property
    def is_complete(self) -> bool:
        return set(self.new.values()) <= set(self.old.values())

    def __call__(self, batch: Batch, schema: pa.Schema | None = None) -> Batch:
        """Columns that it does not know stay, at the end. Those of `schema` that are missing become NULL."""
        if list(self.old.items()) == list(self.new.items()):
            return batch
        present = batch.schema.names
        holders = {self.old[name]: name for name in present if name in self.old}
        columns = {}
        for name, values in self.new.items():
            if values in holders:
                is_same = name in present and self.old.get(name) == values
                columns[name] = batch.column(name if is_same else holders[values])
            elif schema is not None:
                columns[name] = pa.nulls(batch.num_rows, schema.field(name).type)
        others = {name: batch.column(name) for name in present if name not in self.old}
        return pa.record_batch(columns | others)


@dataclass(frozen=True)
class Migration:
    old: Entry
    new: Entry
    # For the columns that the inputs share, and for those of each new input, with its schema.
    shared: Renaming
    inputs: Sequence[tuple[Renaming, pa.Schema]]

    @property
    def results(self) -> Renaming:
        return Renaming(self.old.columns, self.new.columns)

    @property
    def ports(self) -> list[int]:
        """For each input, its earlier position."""
        if self.old.ports == self.new.ports:
            return list(range(len(self.new.ports)))
        return [self.old.ports.index(port) for port in self.new.ports]

    def in_channels(self, widths: Sequence[int] | None) -> list[int]:
        """For each input channel its earlier position, given how many each input had; by default one."""
        starts = [0, *accumulate(widths or [1] * len(self.ports))]
        return [in_channel for port in self.ports for in_channel in range(starts[port], starts[port + 1])]

    def loses_results(self, state: State) -> bool:
        return not self.results.is_complete and bool(upgraded(state)["operator"].get("results"))

    def unit(self, state: State, widths: Sequence[int] | None) -> State:
        """A copy, since several units may take over one state. The output channels are left to the caller."""
        state = upgraded(state)
        moved: State = self._copy(
            {key: value for key, value in state.items() if key not in ("outlets", "operator")}
        )
        operator = moved["operator"] = dict(state["operator"])
        operator["tables"] = {
            heir: Mapped(self._rows, table)
            for name, table in operator["tables"].items()
            for heir in self._heirs(name)
        }
        if "results" in operator:
            operator["results"] = (
                list(map(self.results, operator["results"])) if self.results.is_complete else []
            )
        if self.new.role == "match":
            names, counts = dict(zip(self.old.variables, self.new.variables, strict=True)), operator["counts"]
            operator["counts"] = counts | {"fitted": {names[name]: n for name, n in counts["fitted"].items()}}
        if self.old.ports != self.new.ports:
            self._move_ports(moved, widths)
        return moved

    def _move_ports(self, state: State, widths: Sequence[int] | None) -> None:
        def moved(by_port: Sequence[Any]) -> list[Any]:
            return [by_port[port] for port in self.ports] if by_port else []

        state["lanes"] = [state["lanes"][in_channel] for in_channel in self.in_channels(widths)]
        state["reorder"]["ports"], state["ports"] = (
            moved(state["reorder"]["ports"]),
            moved(state.get("ports", ())),
        )
        if devices := state.get("devices"):
            devices["since"], devices["table"] = (
                moved(devices["since"]),
                Mapped(_without_inputs, devices["table"]),
            )

    def _copy(self, value: Any) -> Any:
        if isinstance(value, pa.RecordBatch):
            return self._input(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, list | tuple):
            return [self._copy(each) for each in value]
        if isinstance(value, dict):
            # The devices' table holds no input.
            return {key: each if key == "table" else self._copy(each) for key, each in value.items()}
        return value

    def _heirs(self, table: str) -> list[str]:
        """What a table is called now. That of an aggregate follows it."""
        kind, is_kept, earlier = table.partition(OF_AGGREGATE)
        if not is_kept:
            return [table]
        places = enumerate(map(self.old.slots.index, self.new.slots))
        return [kept_table(kind, place) for place, before in places if before == int(earlier)]

    def _rows(self, rows: Batch) -> Batch:
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for name in rows.schema.names:
            if name == EVENT:
                columns |= event_column(self._input(events_in(rows)))
            elif name.endswith(VALUES) and self.old.slots != self.new.slots:
                saved = columns.pop(name).flatten()
                columns |= value_columns([saved[self.old.slots.index(slot)] for slot in self.new.slots], name)
        return pa.record_batch(columns)

    def _input(self, batch: Batch) -> Batch:
        names = batch.schema.names
        if not self.inputs:
            return batch
        if PORT in names and len(self.inputs) > 1:
            ports = np.argsort(self.ports)[np.asarray(batch.column(PORT))]
            return self.shared(batch.set_column(names.index(PORT), PORT, pa.array(ports)))
        known = [name for name in names if name in self.shared.old]
        for renaming, schema in self.inputs:
            if known == list(renaming.old):
                return renaming(batch, schema)
        return self.shared(batch)


def _without_inputs(devices: Batch) -> Batch:
    return devices.select([name for name in devices.schema.names if not name.startswith(_OF_ONE_INPUT)])
