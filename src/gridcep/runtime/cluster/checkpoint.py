"""A deployment's checkpoint, and how the driver puts one together while the workers go on.

Workers with much state first copy the rows that have changed, between slices of work. Then the driver sends
each worker a barrier, at which it takes a snapshot. The barrier waits behind no event, since a snapshot holds
the units' queues. Every packet bears the number of its sender's last barrier, so:

- One from after the barrier waits until its receiver has taken its own snapshot.
- One from before the barrier that arrives after that snapshot is in neither, and is copied to the driver.

The checkpoint is complete once all snapshots are in, and every packet that they count as sent has arrived.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.model.state import State, batch_from_bytes, decode, encode
from gridcep.node.messages import Loss, Message, from_state, to_state
from gridcep.plan.graph import Query
from gridcep.runtime.channels import Data, unpack
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.names import in_channel_of
from gridcep.runtime.cluster.outbox import InFlight, Snapshot
from gridcep.runtime.cluster.snapshots import Copied, Rows
from gridcep.state.capture import attach


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout | None = None
    # By the units' lasting names and entry keys, and by keys of a share's own that start with "$".
    units: dict[str, bytes] = field(default_factory=dict)
    # These go by channel.
    consumers: dict[str, State] = field(default_factory=dict)
    in_flight: dict[str, list[Message]] = field(default_factory=dict)
    # The parts of large tables, by the names under which the units refer to them.
    rows: dict[str, Batch | bytes] = field(default_factory=dict)

    def whole(self) -> "Checkpoint":
        """Each unit has its rows, and in its queues the messages that were on their way to it."""
        large = (name for name in self.units if self.rows and name[0] != "$")
        states = {name: attach(decode(self.units[name]), self._part) for name in large}
        others = {}
        for channel, messages in self.in_flight.items():
            unit, in_channel = in_channel_of(channel)
            if unit not in self.units:
                others[channel] = messages
                continue
            state = states[unit] = states.get(unit) or decode(self.units[unit])
            for message in messages:
                queue = (
                    state.setdefault("losses", [])
                    if isinstance(message, Loss)
                    else state["lanes"][in_channel][2]
                )
                queue.append(to_state(message))
                state["counts"]["received"] += message.num_rows if isinstance(message, pa.RecordBatch) else 0
        units = self.units | {name: encode(state) for name, state in states.items()}
        return replace(self, units=units, in_flight=others, rows={})

    def _part(self, name: str) -> Batch:
        part = self.rows[name]
        return batch_from_bytes(part) if isinstance(part, bytes) else part

    def to_state(self) -> State:
        return {
            "layout": msgspec.to_builtins(self.layout),
            "units": self.units,
            "consumers": self.consumers,
            "in_flight": {channel: list(map(to_state, sent)) for channel, sent in self.in_flight.items()},
            "rows": self.rows,
        }

    @staticmethod
    def from_state(state: State) -> "Checkpoint":
        layout = msgspec.convert(state["layout"], Layout | None)
        in_flight = {name: list(map(from_state, sent)) for name, sent in state.get("in_flight", {}).items()}
        return Checkpoint(layout, state["units"], state["consumers"], in_flight, state.get("rows", {}))


class Cut:
    """A checkpoint in the making."""

    def __init__(self, layout: Layout, workers: Collection[str], rows: Mapping[str, Batch | bytes]) -> None:
        """`rows` are those of the checkpoint before."""
        self.checkpoint = Checkpoint(layout)
        self._rows = dict(rows)
        # The workers that are copying ahead of the barrier.
        self.copying: set[str] = set()
        # The workers whose snapshots have yet to come.
        self.awaited = set(workers)
        # The packets of results that the others have sent since.
        self.beyond: list[bytes] = []
        # Only in a run over files: their answers since, and once it is complete, the results that it covers.
        self.later_answers: list[object] = []
        self.results: list[tuple[Query, Batch]] = []
        self._missing_packets = 0

    @property
    def is_complete(self) -> bool:
        return not self.awaited and not self._missing_packets

    def add(self, worker: str, part: Rows | Copied | Snapshot | InFlight) -> None:
        match part:
            case Rows(name, arrow_ipc, is_compressed):
                self._rows[name] = arrow_ipc if is_compressed else batch_from_bytes(arrow_ipc)
            case Copied():
                self.copying.remove(worker)
            case Snapshot(states, surplus, needed):
                self.awaited.remove(worker)
                self.checkpoint.units.update(states)
                self.checkpoint.rows.update({name: self._rows[name] for name in needed})
                self._missing_packets += surplus
            case InFlight(packet):
                self._missing_packets -= 1
                for channel, messages in messages_in([packet]).items():
                    self.checkpoint.in_flight.setdefault(channel, []).extend(messages)


def messages_in(packets: Iterable[bytes]) -> dict[str, list[Message]]:
    """By channel. Credit is left out, since each epoch begins with none."""
    found: dict[str, list[Message]] = defaultdict(list)
    for packet in packets:
        for frame in unpack(packet):
            if isinstance(frame, Data) and frame.messages:
                found[frame.channel] += frame.contents()
    return found
