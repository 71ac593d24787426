"""Restores units, and gives a table's rows to those that a new plan adds or that start afresh.

The units between the table and such a reader start again, and are fed all rows again. They make the same rows
in the same order, so each channel to an older reader only has to leave out as many as it had sent before.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gridcep.model.state import State
from gridcep.node.messages import from_state
from gridcep.node.unit import Unit

# In the saved queue of an output channel, beside its messages.
_SKIP = "skip"


def starting_afresh(
    senders: Mapping[str, Sequence[str]], on_tables: Collection[str], saved: Collection[str]
) -> set[str]:
    """The units that are not `saved`, and those `on_tables` that lead to them. Senders stand first."""
    afresh: set[str] = set()
    for name in reversed(list(senders)):
        if name in afresh or name not in saved:
            afresh.update([name], (sender for sender in senders[name] if sender in on_tables))
    return afresh


def saved_unit(unit: Unit) -> State:
    state = unit.snapshot()
    for name, out_channel in unit.out_channels.items():
        if out_channel.skip:
            state["outlets"].setdefault(name, []).append([_SKIP, out_channel.skip])
    return state


def restore_unit(unit: Unit, state: State, afresh: Collection[str], *, is_kept: bool = False) -> None:
    """Then feed each table whose source unit is among `afresh` all its rows."""
    queues, is_refilled = state["outlets"], unit.name in afresh
    for name, out_channel in unit.out_channels.items():
        queue = queues.get(name, ())
        if not is_refilled:
            out_channel.skip = _skip(queue)
        elif name.rpartition("/")[0] not in afresh:
            unsent = sum(entry[1].num_rows for entry in queue if entry[0] == "events")
            out_channel.skip = _skip(queue) + state["counts"]["emitted"] - unsent
    if not is_refilled:
        messages = {name: [entry for entry in queue if entry[0] != _SKIP] for name, queue in queues.items()}
        (unit.restore_out_channels if is_kept else unit.restore)(state | {"outlets": messages})
        # A barrier found these on their way.
        for loss in state.get("losses", ()):
            unit.in_channels[0].send(from_state(loss))


def _skip(queue: Sequence[Sequence[Any]]) -> int:
    return sum(entry[1] for entry in queue if entry[0] == _SKIP)
