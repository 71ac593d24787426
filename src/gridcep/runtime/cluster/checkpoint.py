"""A deployment's checkpoint, and how the driver puts one together while the workers go on.

The driver sends each worker a barrier, at which it takes a snapshot. The barrier waits behind no event, since
a snapshot holds the units' queues. Every packet bears the number of its sender's last barrier, so:

- One from after the barrier waits until its receiver has taken its own snapshot.
- One from before the barrier that arrives after that snapshot is in neither, and is copied to the driver.

The checkpoint is complete once all snapshots are in, and every packet that they count as sent has arrived.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.model.state import State, decode, encode
from gridcep.node.messages import Loss, Message, from_state, to_state
from gridcep.plan.graph import Query
from gridcep.runtime.channels import Data, unpack
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.names import lane_of
from gridcep.runtime.cluster.outbox import InFlight, Snapshot


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout | None = None
    # By the units' lasting names and entry keys, and by keys of a share's own that start with "$".
    units: dict[str, bytes] = field(default_factory=dict)
    # These go by channel.
    consumers: dict[str, State] = field(default_factory=dict)
    in_flight: dict[str, list[Message]] = field(default_factory=dict)

    def delivered(self) -> "Checkpoint":
        """With the messages that were on their way to a unit in its queues."""
        states: dict[str, State] = {}
        others = {}
        for channel, messages in self.in_flight.items():
            unit, lane = lane_of(channel)
            if unit not in self.units:
                others[channel] = messages
                continue
            state = states[unit] = states.get(unit) or decode(self.units[unit])
            for message in messages:
                queue = (
                    state.setdefault("losses", []) if isinstance(message, Loss) else state["lanes"][lane][2]
                )
                queue.append(to_state(message))
                state["counts"]["received"] += message.num_rows if isinstance(message, pa.RecordBatch) else 0
        units = self.units | {name: encode(state) for name, state in states.items()}
        return replace(self, units=units, in_flight=others)

    def to_state(self) -> State:
        return {
            "layout": msgspec.to_builtins(self.layout),
            "units": self.units,
            "consumers": self.consumers,
            "in_flight": {channel: list(map(to_state, sent)) for channel, sent in self.in_flight.items()},
        }

    @staticmethod
    def from_state(state: State) -> "Checkpoint":
        layout = msgspec.convert(state["layout"], Layout | None)
        in_flight = {name: list(map(from_state, sent)) for name, sent in state.get("in_flight", {}).items()}
        return Checkpoint(layout, state["units"], state["consumers"], in_flight)


class Cut:
    """A checkpoint in the making."""

    def __init__(self, layout: Layout, workers: Collection[str]) -> None:
        self.checkpoint = Checkpoint(layout)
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

    def add(self, worker: str, part: Snapshot | InFlight) -> None:
        if isinstance(part, Snapshot):
            self.awaited.remove(worker)
            self.checkpoint.units.update(part.parts)
            self._missing_packets += part.surplus
            return
        self._missing_packets -= 1
        for channel, messages in messages_in([part.packet]).items():
            self.checkpoint.in_flight.setdefault(channel, []).extend(messages)


def messages_in(packets: Iterable[bytes]) -> dict[str, list[Message]]:
    """By channel. Credit is left out, since each epoch begins with none."""
    found: dict[str, list[Message]] = defaultdict(list)
    for packet in packets:
        for frame in unpack(packet):
            if isinstance(frame, Data) and frame.messages:
                found[frame.channel] += frame.contents()
    return found
