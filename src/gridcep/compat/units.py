"""Turns the operator state of the first release, which was made of slots and list pointers, into tables."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, lists, spread, take
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.types import BIGINT
from gridcep.state.tables import event_column, event_table, key_columns, number_columns, value_columns

_NONE = -1


def upgraded(unit: State) -> State:
    """A unit's snapshot in today's form. One that has it already passes through."""
    return unit if "tables" in unit["operator"] else unit | {"operator": _operator(unit["operator"])}


def _operator(old: State) -> State:
    """No state names its operator, but each kind has an entry of its own. Some have none while empty."""
    new = {"version": 2, "now": old["now"], "tables": {name: [] for name in _OFTEN_EMPTY}, "counts": {}}
    new["has_versions"] = False
    for entry, convert in _KINDS.items():
        if entry in old:
            return new | convert(old)
    return new


def _table(columns: dict[str, pa.Array]) -> list[Batch]:
    rows = pa.record_batch(columns)
    return [rows] if rows.num_rows else []


def _keys_at(saved: State, slots: Vector, prefix: str = "key") -> dict[str, pa.Array]:
    """From a key table, whose slots rise. _NONE gives NULL."""
    places = np.searchsorted(saved["slots"], slots)
    return key_columns([take(values, places, slots != _NONE) for values in saved["keys"]], prefix)


def _rows_at(row_store: Batch, positions: Vector) -> dict[str, pa.Array]:
    return event_column(row_store.take(column(positions, BIGINT, positions != _NONE)))


def _chained(links: Vector, ends: Vector) -> tuple[Vector, Vector]:
    """The items of all linked lists, list after list, and the list of each."""

    def items() -> Iterator[int]:
        following = links[:, 1].tolist()
        for item in ends[:, 0].tolist():
            while item != _NONE:
                yield item
                item = following[item]

    found = np.fromiter(items(), np.int64)
    return found, links[found, 2]


def _listed(owners: Vector, values: pa.Array, slots: Vector) -> pa.Array:
    order = np.argsort(owners, kind="stable")
    starts, ends = (np.searchsorted(owners[order], slots, side) for side in ("left", "right"))
    return lists(ends - starts, take(values, order[spread(starts, ends - starts)]))


def _fold(old: State, slots: Vector) -> list[pa.Array]:
    if "pairs" in old:
        owners, values = old["pairs"]["keys"]
        return [*_fold(old["inner"], slots), _listed(np.asarray(owners), values, slots)]
    if "owners" in old:
        return [_listed(old["owners"], old["values"], slots)]
    places, found = np.searchsorted(old["slots"], slots), np.isin(slots, old["slots"])
    numbers = [take(pa.array(array), places, found).fill_null(0) for array in old["state"]]
    return [*numbers, *(take(cells, places, found) for cells in old.get("cells", ()))]


def _values(accumulators: State, slots: Vector, name: str = "values") -> dict[str, pa.Array]:
    """A fold reads its fields by position, so their names do not matter."""
    folds = (value_columns(_fold(each, slots))["values"] for each in accumulators["folds"])
    return value_columns(list(folds), name)


def _with_records(keys: State, names: Sequence[str], records: Vector) -> dict[str, pa.Array]:
    return key_columns(keys["keys"]) | number_columns(names, records)


def _window(old: State) -> State:
    names, shape = ("count", "first_time", "first_seq", "last_time", "last_seq", "due"), old["shape"]
    groups = _with_records(old["table"], names, old["groups"]) | _values(
        old["accumulators"], old["table"]["slots"]
    )
    keys = _table(_with_records(shape["keys"], ("number", "last_time"), shape["records"])) if shape else []
    return {"tables": {"groups": _table(groups), "keys": keys}, "finished": old["finished"]}


def _alarm(old: State) -> State:
    cells, votes = old["alarms"][0][old["keys"]["slots"]], old["alarms"][1][old["members"]["slots"]]
    names = ("side", "due", "raised_at", "raising_votes", "clearing_votes")
    keys = _with_records(old["keys"], names, cells[:, [0, 2, 4, 5, 6]] + [0, 0, 0, 1, 1])
    keys |= _rows_at(old["rows"], cells[:, 3])
    for side, name in enumerate(("raising_values", "clearing_values")):
        keys |= _values(old["measures"], 2 * cells[:, 1] + side, name)
    members = _with_records(old["members"], ("raising_vote", "clearing_vote"), votes)
    return {"tables": {"keys": _table(keys), "members": _table(members)}}


def _throttle(old: State) -> State:
    facts, _, _, links, ends, *by_age = old["instances"]
    instances, keys = _chained(links, ends)
    arrivals = np.zeros(len(facts), np.int64)
    arrivals[_chained(*by_age)[0]] = np.arange(len(instances))
    records = np.column_stack([facts, arrivals])[instances]
    rows = _keys_at(old["keys"], keys) | number_columns(("start", "number", "seq", "arrival"), records)
    return {"tables": {"instances": _table(rows)}}


def _context(old: State) -> State:
    return (_throttle(old) if "instances" in old else {}) | {
        "latest": old["latest"],
        "results": old["unsent"],
    }


def _context_aggregate(old: State) -> State:
    new = {"latest": old["latest"], "started": old["started"]}
    if "groups" in old:
        slots = old["groups"]["slots"]
        groups = _with_records(old["groups"], ("order", "first_seq", "end"), old["facts"][slots])
        new["tables"] = {"groups": _table(groups | _values(old["accumulators"], slots))}
    return new


def _lookup(old: State) -> State:
    positions, links, ends = old["index"]
    keys, chained = old["keys"]["slots"], _chained(links, ends)
    buckets, arrivals = np.full(len(positions), _NONE), np.zeros(len(positions), np.int64)
    buckets[chained[0]], arrivals[chained[0]] = chained[1], np.arange(len(chained[0]))
    rows = key_columns(old["keys"]["keys"]) | _keys_at(old["buckets"], buckets[keys], "on")
    rows |= _rows_at(old["rows"], positions[keys, 0]) | {"arrival": pa.array(arrivals[keys])}
    return {"tables": {"rows": _table(rows)}}


def _match(old: State) -> State:
    names = ("settled", "covered", "matches", "wide")
    keys = key_columns(old["keys"]) | number_columns(names, np.column_stack([old[name] for name in names]))
    keys |= value_columns([lists(old["settled"] + old["unsettled"], values) for values in old["rows"]])
    return {
        "tables": {"keys": _table(keys), "failed": []},
        "counts": {"fitted": old["fitted"], "reached": old["reached"], "set_aside": 0},
        "promised": old["promised"],
        "results": old["ready"],
    }


def _situation(old: State) -> State:
    events = []
    if "rows" in old:
        facts = np.column_stack([old["trails"], np.arange(len(old["trails"]))])
        events = _table(event_column(old["rows"]) | number_columns(("steps", "arrival"), facts))
    counts = {"fitted": old["counts"], "matched": old["matched"], "set_aside": 0}
    return {"tables": {"events": events, "failed": []}, "counts": counts}


def _silence(old: State) -> State:
    new, roster = _situation(old["timers"]), old["roster"]
    new["tables"]["roster"] = _table(key_columns(roster["keys"]) or {"": pa.nulls(len(roster["slots"]))})
    new["tables"]["waiting"] = event_table(old["waiting"])
    new["counts"] |= {"heard": old["heard"], "never_heard": 0}
    return new | {"started": old["started"]}


def _agent(old: State) -> State:
    slots = old["targets"]["slots"]
    windows = old["windows"][slots]
    lengths = np.full(len(slots), windows.shape[1])
    values = [lists(lengths, pa.array(windows[:, :, index].ravel())) for index in range(len(old["names"]))]
    own = {
        "sensor": take(pa.array(old["sensors"], pa.string()), slots),
        "deadline": pa.array(old["deadlines"][slots]),
        "window": pa.StructArray.from_arrays(values, old["names"]),
    }
    return {"tables": {"targets": _table(key_columns(old["targets"]["keys"]) | own)}}


# The tables of alarms, throttles, contexts, their aggregates, and look-ups.
_OFTEN_EMPTY = ("keys", "members", "instances", "groups", "rows")
_KINDS: dict[str, Callable[[State], dict[str, Any]]] = {
    "shape": _window,
    "alarms": _alarm,
    "timers": _silence,
    "unsent": _context,
    "started": _context_aggregate,
    "instances": _throttle,
    "buckets": _lookup,
    "promised": _match,
    "matched": _situation,
    "targets": _agent,
    "batches": lambda old: {"tables": {"events": event_table(old["batches"])}},
}
