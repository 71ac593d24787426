"""Rewrites one unit's snapshot for a stage that means the same under other names, or in another order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.model.events import PORT, Batch
from gridcep.model.state import State
from gridcep.state.manifest import Entry

# Where an operator's snapshot has results, and not input.
_RESULTS = ("ready", "unsent")
# The columns of a device's record that concern no single input. The others are learnt again.
_OF_NO_INPUT = 7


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

    def lanes(self, widths: Sequence[int] | None) -> list[int]:
        """For each lane its earlier position, given how many each input had; by default one."""
        starts = [0, *accumulate(widths or [1] * len(self.ports))]
        return [lane for port in self.ports for lane in range(starts[port], starts[port + 1])]

    def loses_results(self, state: State) -> bool:
        return not self.results.is_complete and any(state["operator"].get(key) for key in _RESULTS)

    def unit(self, state: State, widths: Sequence[int] | None) -> State:
        """A copy, since several units may take over one state. The outlets are left to the caller."""
        moved: State = self._copy({key: value for key, value in state.items() if key != "outlets"})
        operator = moved["operator"]
        for key in operator.keys() & _RESULTS:
            waiting = state["operator"][key] if self.results.is_complete else []
            operator[key] = list(map(self.results, waiting))
        if self.new.role == "match":
            names = dict(zip(self.old.variables, self.new.variables, strict=True))
            operator["fitted"] = {names[name]: count for name, count in operator["fitted"].items()}
            operator["rows"] = self._slots(operator["rows"])
        if self.old.ports != self.new.ports:
            self._move_ports(moved, widths)
        return moved

    def _move_ports(self, state: State, widths: Sequence[int] | None) -> None:
        def moved(by_port: Sequence[Any]) -> list[Any]:
            return [by_port[port] for port in self.ports] if by_port else []

        waiting = state["reorder"]["ports"]
        state["lanes"] = [state["lanes"][lane] for lane in self.lanes(widths)]
        state["reorder"]["ports"], state["ports"] = moved(waiting), moved(state.get("ports", ()))
        if devices := state.get("devices"):
            ends = np.cumsum([sum(batch.num_rows for batch in batches) for batches in waiting])
            devices["since"] = np.concatenate(moved(np.split(devices["since"], ends[:-1])))
            devices["table"]["records"] = devices["table"]["records"][:, :_OF_NO_INPUT]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, pa.RecordBatch):
            return self._input(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, list | tuple):
            return [self._copy(each) for each in value]
        if not isinstance(value, dict):
            return value
        copied = {key: self._copy(each) for key, each in value.items()}
        if "folds" in copied:
            copied["folds"] = self._slots(copied["folds"])
        return copied

    def _slots(self, saved: list[Any]) -> list[Any]:
        if self.old.slots == self.new.slots:
            return saved
        return [saved[self.old.slots.index(slot)] for slot in self.new.slots]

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
