"""What tells a stream's devices apart: its PRODUCER, the keys of its rules, or the topics of its messages.

A rule's key counts as a device until its events show that it has several clocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gridcep.compute.evaluate import evaluate
from gridcep.fleet.devices import Devices
from gridcep.model.events import Batch, visible
from gridcep.model.expr import Column
from gridcep.model.state import State
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.basic import Source
from gridcep.plan.devices import DeviceKey

# The names of two keys that no rule has: the topic or Kafka key, and turns among events that name no device.
SENDER, ANONYMOUS = "$sender", "$anonymous"
# Anonymous events in order vote in pairs, so that the latest counts. Otherwise this many vote.
_ANONYMOUS_VOTERS = 63


@dataclass(frozen=True)
class Events:
    """A batch as it arrived."""

    batch: Batch
    # For each event its MQTT topic or Kafka key, if it has one.
    senders: Sequence[bytes] | None = None
    # The input and partition; and whether the stream has others, over which a device's events may be spread.
    lane: str = ""
    spread: bool = False


@dataclass
class Identity:
    name: str
    devices: Devices
    key: DeviceKey | None = None
    # Whether a rule keeps time by it, whether the stream declares it, and whether the sender spells it out.
    wanted: bool = False
    declared: bool = False
    in_sender: bool = False
    # Whether it is known to be a device: declared, or the part of the sender's name that varies last.
    certain: bool = False

    def columns(self, events: Events, turn: int, in_order: bool) -> list[pa.Array]:
        if self.key is not None:
            return [evaluate(expr, events.batch) for expr in self.key.exprs]
        if self.name == SENDER:
            senders = events.senders or [b""] * events.batch.num_rows
            return [pa.array([sender.decode(errors="backslashreplace") for sender in senders], TEXT)]
        turns = np.arange(turn, turn + events.batch.num_rows)
        return [pa.array(turns % (2 if in_order else _ANONYMOUS_VOTERS))]

    def compare_with_sender(self, columns: Sequence[pa.Array], events: Events) -> None:
        """By the first event. In `feeders/f1/m7`, the meter is the device and the feeder is not."""
        if events.senders and not self.declared:
            levels = events.senders[0].decode(errors="replace").split("/")
            own = {str(column[0]) for column in columns}
            others = {str(column[0]) for column in visible(events.batch).columns} - own
            places = [at for at, level in enumerate(levels) if level in own]
            self.in_sender = bool(places) or "/".join(levels) in own
            self.certain = self.in_sender and others.isdisjoint(levels[max(places, default=len(levels)) :])

    def is_no_device(self, events: Events) -> bool:
        if self.name == ANONYMOUS:
            return False
        # Only a topic or a Kafka key keeps a device's events on one lane, and so in order.
        if events.spread and not events.senders and (not self.declared or not events.lane.endswith("/")):
            return self.wanted
        certain = self.certain or (self.name == SENDER and len(self.devices) > 2)
        return not self.declared and self.devices.has_several_clocks(certain=certain)


class Identities:
    def __init__(self) -> None:
        self.all: dict[str, Identity] = {}
        # The names of the keys that have turned out not to be devices.
        self.shared: set[str] = set()

    def follow(self, source: Source, keys: Sequence[DeviceKey]) -> None:
        wanted = {key.name: key for key in keys}
        listed = dict(wanted)
        if (name := source.producer_column) is not None:
            listed.setdefault(name, DeviceKey((Column(source.input_schema.field(name).type, name),)))
        before, self.all = self.all, {name: own for name, own in self.all.items() if own.key is None}
        for name, key in listed.items():
            types = [expr.type for expr in key.exprs]
            own = before.get(name)
            if own is None or own.key is None or [expr.type for expr in own.key.exprs] != types:
                own = Identity(name, Devices(types))
            own.key, own.wanted = key, name in wanted
            own.declared = source.producer_column is not None
            own.certain |= own.declared
            if name not in self.shared:
                self.all[name] = own

    def voters(self) -> Identity | None:
        """The key that tells the most devices apart."""
        return max(self.all.values(), key=lambda own: len(own.devices), default=None)

    def provide(self, events: Events) -> None:
        """Where no column tells the devices apart, the senders do, or else the events vote for themselves."""
        if any(own.key is not None for own in self.all.values()):
            self.all = {name: own for name, own in self.all.items() if own.key is not None}
        elif events.senders and SENDER not in self.shared:
            self.all = {SENDER: self.all.get(SENDER) or Identity(SENDER, Devices([TEXT]))}
        elif not self.all:
            self.all[ANONYMOUS] = Identity(ANONYMOUS, Devices([BIGINT]))

    def give_up(self, identity: Identity) -> None:
        self.shared.add(identity.name)
        del self.all[identity.name]

    def snapshot(self) -> State:
        own = {
            name: [each.devices.snapshot(), each.in_sender, each.certain] for name, each in self.all.items()
        }
        return {"all": own, "shared": sorted(self.shared)}

    def restore(self, state: State) -> None:
        """After `follow`."""
        self.shared = set(state["shared"])
        self.all = {name: own for name, own in self.all.items() if name not in self.shared}
        for name, (saved, in_sender, certain) in state["all"].items():
            own, devices = self.all.get(name), Devices.restore(saved)
            if name in (SENDER, ANONYMOUS):
                self.all[name] = Identity(name, devices)
            elif own and own.key and [e.type for e in own.key.exprs] == [c.type for c in saved["keys"]]:
                own.devices, own.in_sender, own.certain = devices, in_sender, certain or own.declared
