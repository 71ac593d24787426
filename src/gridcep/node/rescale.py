"""Divides the saved state of a stage's replicas anew: from any number of them to any other.

One operator cannot hold keys that are at different times. So the replicas must be equally far, which they are
once they have worked off the same input.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compat.units import upgraded
from gridcep.compute.hashing import hash_keys
from gridcep.model.events import Batch, concat, seqs, times
from gridcep.model.state import State
from gridcep.model.tables import Mapped
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import UNHEARD, Clocks, slowest
from gridcep.node.messages import End, Watermark, from_state, to_state
from gridcep.node.ports import ANYWHERE
from gridcep.operators.build import build_operator
from gridcep.plan.devices import Timekeeping
from gridcep.plan.stage import Stage
from gridcep.state.groups import replica_of
from gridcep.state.tables import EVENT, events_in, keys_in

# The entries of an operator's state of which a merge keeps the least.
_PROMISES = ("now", "promised")


@dataclass(frozen=True)
class Division:
    replicas: int
    # For each port, the number of its input channels.
    in_channels: Sequence[int]
    # The input columns by which events are divided, and what stands in for their key groups, if anything.
    keys: Sequence[str] = ()
    owners: Callable[[list[pa.Array]], NDArray[Any]] | None = None


def is_rescalable(saved: Sequence[State]) -> bool:
    """Whether the replicas are equally far, and no result or news of a device is on its way."""
    sent = [message for unit in saved for queue in unit["outlets"].values() for message in queue]
    queued = [message for unit in saved for _, _, queue in unit["lanes"] for message in queue]
    if any(kind == "events" for kind, *_ in sent) or any(map(_tells_of_devices, [*sent, *queued])):
        return False
    # Where nothing is put in order, or each device keeps its own time, the keys share no time.
    if len(saved) == 1 or all(unit["reorder"] is None or "devices" in unit for unit in saved):
        return True
    read = {tuple(watermark for watermark, _, _ in unit["lanes"]) for unit in saved}
    return len(read) == 1 and not any(unit.get("behind") for unit in saved)


def rescale(
    stage: Stage,
    saved: Sequence[State],
    in_channels: Sequence[int],
    new: Division,
    timekeeping: Timekeeping | None,
) -> list[State]:
    """`saved` has all replicas, and `in_channels` says what they had. Tables are divided as they are read."""
    if not is_rescalable(saved):
        raise ValueError(f"the replicas of {stage.describe()} must work off their input first")
    units = list(map(upgraded, saved))
    key_names, device = build_operator(stage).key_names, timekeeping.device if timekeeping else ()
    return [
        _Replica(new, number).unit(units, in_channels, key_names, device) for number in range(new.replicas)
    ]


@dataclass(frozen=True)
class _Replica:
    """Picks out one new replica's share. What belongs to no key and must not be doubled goes to the first."""

    division: Division
    number: int

    def unit(
        self, units: list[State], in_channels: Sequence[int], key_names: Sequence[str], device: Sequence[str]
    ) -> State:
        errors = [unit.get("faults", {}) for unit in units]
        lates = [unit["late"] for unit in units if "late" in unit]
        needed = sorted((value, setting) for late in lates for setting, value in late["needed"].items())
        state = {
            "operator": self._operator([unit["operator"] for unit in units], key_names),
            **self._feeder(units, device),
            **self._inputs(units, in_channels),
            "outlets": {},
            "finished": all(unit["finished"] for unit in units),
            "doubts": sorted(tuple(span) for unit in units for span in unit.get("doubts", ())),
            "late": {
                "events": self._total([late["events"] for late in lates]),
                "needed": {setting: value for value, setting in needed},
            },
            "faults": {
                "dropped": self._total([each.get("dropped", 0) for each in errors]),
                "failure": next(filter(None, (each.get("failure") for each in errors)), None),
                "last_error": next(filter(None, (each.get("last_error") for each in errors)), None),
            },
        }
        return state | {"counts": self._counts(units, state)}

    def _operator(self, saved: list[State], key_names: Sequence[str]) -> State:
        def merged(entry: str) -> Any:
            values = [each[entry] for each in saved if entry in each]
            if entry == "tables":
                names = dict.fromkeys(name for tables in values for name in tables)
                own = partial(self._own_rows, key_names)
                return {name: Mapped(own, *(tables.get(name, ()) for tables in values)) for name in names}
            if entry == "counts":
                return self._total(values)
            if entry == "results":
                return [] if self.number else [batch for batches in values for batch in batches]
            return min(values) if entry in _PROMISES else max(values)

        return {entry: merged(entry) for entry in dict.fromkeys(entry for each in saved for entry in each)}

    def _feeder(self, units: list[State], device: Sequence[str]) -> State:
        if units[0]["reorder"] is None:
            return {"reorder": None}
        state: State = {}
        if settled := [unit["settled"] for unit in units if "settled" in unit]:
            state["settled"] = max(settled)
        by_port = zip(*(unit["reorder"]["ports"] for unit in units), strict=True)
        waiting = [[batch for batches in port for batch in batches] for port in by_port]
        if "behind_table" in units[0]:
            # Each batch of events has marks of its own.
            ports = [[batch.filter(self._owns_events(batch)) for batch in port] for port in waiting]
            state["behind_table"] = self._behind_table([unit["behind_table"] for unit in units])
            return state | {"reorder": {"ports": ports}}
        chosen = list(map(self._own_events, waiting))
        if "devices" in units[0]:
            state["devices"] = self._devices(
                [unit["devices"] for unit in units], device, [at for _, at in chosen]
            )
        return state | {"reorder": {"ports": [events for events, _ in chosen]}}

    def _behind_table(self, saved: list[Any]) -> list[Any]:
        """One replica's marks must not pass another's events, so they all go behind the last."""
        entries = [entry for _, _, own in saved for entry in own]
        marks = [[needs, BEGINNING, UNHEARD.to_state()] for needs, _, _ in entries]
        if marks:
            told = [Clocks.from_state(clocks) for _, _, clocks in entries]
            # News could pass a device's events on another replica.
            news = (
                () if self.division.replicas > 1 else tuple(times for each in told for times in each.devices)
            )
            marks[-1][2] = max(told, key=lambda clocks: clocks.serial)._replace(devices=news).to_state()
        clocks = slowest(Clocks.from_state(clocks) for _, clocks, _ in saved)
        return [min(watermark for watermark, _, _ in saved), clocks.to_state(), marks]

    def _devices(self, saved: list[State], device: Sequence[str], chosen: list[NDArray[np.int64]]) -> State:
        def own_rows(rows: Batch) -> Batch:
            rows = self._own_rows(device, rows)
            # The input channels have changed.
            homes = pa.array(np.full(rows.num_rows, ANYWHERE))
            return rows.set_column(rows.schema.get_field_index("home"), "home", homes)

        since = map(np.concatenate, zip(*(each["since"] for each in saved), strict=True))
        forgotten = [each["forgotten"] for each in saved if each["forgotten"] is not None]
        return {
            "types": saved[0]["types"],
            "table": Mapped(own_rows, *(each["table"] for each in saved)),
            "forgotten": np.maximum.reduce(forgotten) if forgotten else None,
            "since": [port[rows] for port, rows in zip(since, chosen, strict=True)],
            "first": min(each["first"] for each in saved),
            "settled": max(each["settled"] for each in saved),
        }

    def _inputs(self, units: list[State], before: Sequence[int]) -> State:
        """Where a port's input channels change, each new one is as far as the slowest of the old."""
        in_channels, ports = [], []
        for port, (first, end) in enumerate(pairwise([0, *accumulate(before)])):
            width, told = self.division.in_channels[port], []
            for place in range(width):
                is_same = width == end - first
                earlier = [place] if is_same else range(end - first)
                saved = [unit["lanes"][first + at] for unit in units for at in earlier]
                in_channels.append(self._in_channel(saved, has_events=is_same or not place))
                heard = (
                    unit["ports"][port]["clocks"][at] for unit in units if unit.get("ports") for at in earlier
                )
                told.append(slowest(list(map(Clocks.from_state, heard)) or [UNHEARD]).to_state())
            ports.append({"clocks": told, "unaligned": []})
        return {"lanes": in_channels, "ports": ports}

    def _in_channel(self, saved: list[Any], *, has_events: bool) -> list[Any]:
        """The marks go behind all events, and promise what all the old input channels did."""
        queues = [list(map(from_state, queue)) for _, _, queue in saved]
        batches = [each for queue in queues for each in queue if isinstance(each, pa.RecordBatch)]
        messages: list[Any] = self._own_events(batches)[0] if has_events else []
        read, ended = min(watermark for watermark, _, _ in saved), all(ended for _, ended, _ in saved)
        last: list[dict[type, Any]] = [{type(each): each for each in queue} for queue in queues]
        if all(Clocks in marks for marks in last):
            messages.append(slowest(marks[Clocks] for marks in last))
        promised = (
            max(in_channel[0], marks.get(Watermark, Watermark(BEGINNING)).time)
            for in_channel, marks in zip(saved, last, strict=True)
        )
        if (watermark := min(promised)) > read:
            messages.append(Watermark(watermark))
        ends = [
            marks.get(End, End() if in_channel[1] else None)
            for in_channel, marks in zip(saved, last, strict=True)
        ]
        if failures := [end for end in ends if end and end.failure]:
            messages.append(failures[0])
        elif all(ends) and not ended:
            messages.append(End())
        return [read, ended, list(map(to_state, messages))]

    def _counts(self, units: list[State], state: State) -> State:
        """Each replica has received the events that wait in it, and the first also all that are gone."""
        counts: State = self._total([unit["counts"] for unit in units])
        queued, buffered = _waiting(state)
        all_queued, all_buffered = self._total(list(map(_waiting, units)))
        return counts | {
            "received": counts["received"] - all_queued - all_buffered + queued + buffered,
            "processed": counts["processed"] - all_buffered + buffered,
            "peak_memory": max(unit["counts"]["peak_memory"] for unit in units),
        }

    def _total(self, values: list[Any]) -> Any:
        """Of numbers, or of dicts or lists of them that have one shape."""
        if values and isinstance(values[0], dict):
            return {name: self._total([each[name] for each in values]) for name in values[0]}
        if values and isinstance(values[0], list | tuple):
            return [self._total(list(each)) for each in zip(*values, strict=True)]
        return 0 if self.number else sum(values)

    def _own_rows(self, key_names: Sequence[str], rows: Batch) -> Batch:
        columns = _by_name(events_in(rows)) if EVENT in rows.schema.names else {}
        columns |= dict(zip(key_names, keys_in(rows), strict=False))
        return rows if self.division.replicas == 1 else rows.filter(self._owns(columns, rows.num_rows))

    def _own_events(self, batches: list[Batch]) -> tuple[list[Batch], NDArray[np.int64]]:
        """In order of time, and their places among all."""
        if not (batches := [batch for batch in batches if batch.num_rows]):
            return [], np.zeros(0, np.int64)
        events = concat(batches)
        order = np.lexsort((seqs(events), times(events)))
        order = order[self._owns_events(events)[order]]
        return [events.take(order)] if len(order) else [], order

    def _owns_events(self, events: Batch) -> NDArray[np.bool_]:
        return self._owns(_by_name(events), events.num_rows)

    def _owns(self, columns: dict[str, pa.Array], count: int) -> NDArray[np.bool_]:
        """A row that lacks a key column, as a device with several keys does, concerns every replica."""
        division = self.division
        if not division.keys or not columns.keys() >= set(division.keys):
            return np.full(count, bool(division.keys) or not self.number)
        keys = [columns[name] for name in division.keys]
        owners = division.owners(keys) if division.owners else replica_of(hash_keys(keys), division.replicas)
        return np.asarray(owners == self.number)


def _by_name(batch: Batch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _tells_of_devices(message: list[Any]) -> bool:
    return message[0] == "clocks" and bool(Clocks.from_state(message[1]).devices)


def _waiting(unit: State) -> tuple[int, int]:
    """The events in its queues, and those in its buffer."""
    queued = (message[1] for _, _, queue in unit["lanes"] for message in queue if message[0] == "events")
    buffered = (batch for port in (unit["reorder"] or {"ports": ()})["ports"] for batch in port)
    return _rows(queued), _rows(buffered)


def _rows(batches: Iterable[Batch]) -> int:
    return sum(batch.num_rows for batch in batches)
