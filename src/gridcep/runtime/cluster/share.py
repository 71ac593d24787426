"""One worker's share of one epoch of a deployment: its units, and its ends of the channels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gridcep.model.errors import RequirementError
from gridcep.model.state import decode
from gridcep.model.time import FOREVER, MILLISECOND, SECOND
from gridcep.node.incidents import Incidents
from gridcep.node.latency import Latencies
from gridcep.node.limits import limits_by_stage
from gridcep.node.messages import from_state
from gridcep.node.out_channel import OutChannel
from gridcep.node.unit import Unit
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan
from gridcep.runtime.channels import Data, Frame, Receiver, Sender, pack, unpack
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.entrances import Entrances
from gridcep.runtime.cluster.names import entry_key, feed_channel, result_channel
from gridcep.runtime.cluster.readers.steps import Part
from gridcep.runtime.cluster.snapshots import Snapshots
from gridcep.runtime.cluster.split import Split
from gridcep.runtime.cluster.tally import Tally, channels_of
from gridcep.runtime.reach import supervised_stages
from gridcep.runtime.refill import restore_unit
from gridcep.runtime.wiring import wire
from gridcep.runtime.worker import Worker

# The process that runs `gridcep deploy`. As a unit's node: the unit runs elsewhere, and the driver relays.
DRIVER = "$driver"
# After this much work a worker looks at what has arrived, which may be more urgent.
_SHORTEST_SLICE, _LONGEST_SLICE = 4 * MILLISECOND, 20 * MILLISECOND
_SLICES_PER_BOUND = 16
# A call costs about a millisecond, so over files, where nobody is in a hurry, there are fewer.
_UNTIMED_SLICE = 200 * MILLISECOND
_USUAL_RESULT_GAP = 50 * MILLISECOND
# So that a worker that is busy can be told from one that hangs.
_LONGEST_STEP = 200 * MILLISECOND


@dataclass(frozen=True)
class Assignment:
    epoch: int
    plan: Plan
    # Its nodes are workers.
    deployment: Deployment
    keyed: Collection[str]
    # The queries whose results go to the driver.
    wanted: Collection[str]
    # Whether the units have a clock, as in a live run.
    timed: bool
    # What `Share.snapshot` gave, on whichever worker.
    saved: Mapping[str, bytes] = field(default_factory=dict)
    # The units that start without their state, and the stages of those that are replicas.
    afresh: Collection[str] = ()
    # As in the layout.
    divided_by: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    homes: Mapping[str, tuple[int, ...]] | None = None


@dataclass(frozen=True)
class Report:
    # The events that it has sent to the driver.
    results: int = 0
    # By stream or relayed channel: the events that the driver has fed, and those that wait to enter.
    fed: Mapping[str, int] = field(default_factory=dict)
    backlog: Mapping[str, int] = field(default_factory=dict)
    # By stage id, the events that are queued where nothing will be shed.
    waiting: Mapping[str, int] = field(default_factory=dict)
    # The earliest time of an event that waits for room.
    stuck_at: int | None = None
    # Rises whenever an event gets anywhere.
    moved: int = 0
    deadline: int | None = None
    wakeup: int | None = None
    incidents: Incidents = field(default_factory=Incidents)
    busy_seconds: float = 0.0
    # In a live run, of a unit that holds more than it may. The others go on.
    overflow: RequirementError | None = None
    # Only if the driver relays: for each unit its deadline, the furthest that it has come, and its wakeup.
    clocks: Mapping[str, tuple[int | None, int, int | None]] = field(default_factory=dict)
    # Only if some stages are supervised.
    tally: Tally | None = None
    # The events in its units.
    memory: int = 0


class Share:
    def __init__(self, worker: str, assignment: Assignment) -> None:
        self.epoch = assignment.epoch
        self._worker, self._assignment = worker, assignment
        self._placed = assignment.deployment.by_name
        self._limits = limits_by_stage(assignment.plan, live=assignment.timed)
        clock = wall_clock if assignment.timed else None
        self._wiring = wire(
            assignment.plan,
            assignment.deployment,
            [worker],
            lambda limits: replace(limits, skewed=not assignment.timed),
            live=assignment.timed,
            clock=clock,
            homes=assignment.homes,
        )
        self._units = self._wiring.units
        self._node = self._wiring.nodes.get(worker) or Worker(worker, clock)
        # By channel. A sender has its destination and the unit that writes to it, a receiver its origin.
        self._senders: dict[str, tuple[Sender, str, Unit | OutChannel | None]] = {}
        self._receivers: dict[str, tuple[Receiver, str]] = {}
        self._entrances = Entrances(assignment.plan, assignment.deployment, self._node)
        self._has_relays = any(unit.node == DRIVER for unit in assignment.deployment.units)
        self._splits: list[tuple[str, Split]] = []
        self._feeds = 0
        supervised = supervised_stages(assignment.plan) if assignment.timed else set()
        # The driver waits for these units, so they go first.
        self._supervised = [unit for unit in self._units.values() if unit.stage.id in supervised]
        self._tallied = channels_of(supervised, assignment.deployment)
        self._slice = _slice_of(assignment)
        # The least time between two replies that bring results.
        self.result_gap_seconds = _result_gap(assignment) / SECOND
        # For the driver, which gets them as it does answers, but in no hurry.
        self.notes: list[object] = []
        self.snapshots = Snapshots(self._units, self._slice / SECOND / 4, compresses=not assignment.timed)
        self._to_driver: list[Sender] = []
        self._continuing = False
        self._node.longest_step = _LONGEST_STEP
        self._node.tick()
        self._connect_crossings()
        self._connect_entries()
        self._connect_replicas()
        self._connect_results()
        self._restore(assignment.saved)

    # Orders, after each of which the worker calls `work` and `outgoing`.

    def go_on(self) -> None:
        self._continuing = False

    def receive(self, packet: bytes) -> None:
        now = self._node.tick()
        for frame in unpack(packet):
            if isinstance(frame, Data):
                self._receivers[frame.channel][0].receive(frame)
                continue
            sender, _, writer = self._senders[frame.channel]
            if sender.receive(frame):
                if isinstance(writer, Unit):
                    self._node.resume(writer)
                elif writer is not None:
                    writer.flush(now)

    def feed(self, encoded: bytes) -> None:
        """Messages, each with the name of a stream or of a relayed channel."""
        self._feeds += 1
        for name, saved in decode(encoded)["messages"]:
            self._entrances.feed(name, from_state(saved), self._node.tick())

    def copy_ahead(self) -> None:
        self.snapshots.is_copying = True

    def read(self, parts: Sequence[Part]) -> None:
        """From a reader."""
        self._entrances.read(parts)

    def read_again(self, part: Part) -> None:
        """From the readers' journal, while the readers themselves are held."""
        self._entrances.take(part)

    def hold_readers(self, held: bool) -> None:
        self._entrances.hold(held=held)

    def shed(self) -> None:
        """Lossy units get all that waits for them here, wherever they run."""
        self._node.shed_backlog()

    def stretch(self) -> None:
        self._node.stretch()

    def readmit_keys(self) -> None:
        self._node.readmit_keys()

    def relax(self) -> None:
        self._node.relax()

    def work(self) -> bool:
        """For one slice of time. True if more may be left; it then works again only after `go_on`.

        So all that has arrived during a slice is taken in before the next, which serves the most urgent.
        """
        if self._continuing:
            return False
        try:
            self._continuing = self._node.work(self._slice, self._supervised)
        except RequirementError:
            # In a live run the report names the unit, and the others go on.
            if not self._assignment.timed:
                raise
            self._continuing = True
        return self._continuing

    def outgoing(self) -> dict[str, bytes]:
        """One packet for each destination."""
        frames: dict[str, list[Frame]] = defaultdict(list)
        for sender, destination, _ in self._senders.values():
            if (frame := sender.frame()) is not None:
                frames[destination].append(frame)
                # A frame is lost only with a worker, and then all go back to the checkpoint.
                sender.forget()
        for receiver, origin in self._receivers.values():
            if (receipt := receiver.receipt(every=FOREVER)) is not None:
                frames[origin].append(receipt)
        return {destination: pack(packet) for destination, packet in frames.items()}

    def orders(self) -> Mapping[str, Callable[..., object]]:
        """For other workers. Unlike a packet, one that is on its way is no part of a checkpoint."""
        return {}

    @property
    def is_finished(self) -> bool:
        """Whether its input has ended, and it has given all its results."""
        return False

    def report(self) -> Report:
        node, units = self._node, self._units.values()
        waiting: Counter[str] = Counter()
        for unit in units:
            if held := unit.waiting:
                waiting[unit.stage.id] += held
        return Report(
            sum(sender.events for sender in self._to_driver),
            dict(self._entrances.fed),
            self._entrances.backlog(),
            waiting,
            node.stuck_at,
            node.moved,
            node.deadline() if self._assignment.timed else None,
            node.wakeup(),
            node.incidents(),
            sum(node.busy_seconds.values()),
            next((unit.overflow() for unit in units if unit.memory > (unit.limits.memory or FOREVER)), None),
            {
                unit.name: (unit.deadline(), unit.furthest, unit.wakeup())
                for unit in units
                if self._has_relays
            },
            self._tally() if self._tallied else None,
            sum(unit.memory for unit in units),
        )

    # Questions, which cause no work. All but `status` and `snapshot` need the deployment to be at rest.

    def revoke(self) -> None:
        for sender, destination, _ in self._senders.values():
            if destination != DRIVER:
                sender.revoke()
        for receiver, _ in self._receivers.values():
            receiver.revoke()

    def overflow(self) -> tuple[tuple[bool, float], RequirementError] | None:
        unit = self._node.fullest()
        return None if unit is None else (unit.pressure(), unit.overflow())

    def snapshot(self) -> dict[str, bytes]:
        return self.snapshots.take() | self._entrances.snapshot()

    def status(self) -> dict[str, Any]:
        units = {
            name: {**unit.status(), "lost": unit.counts.lost, "busy_seconds": self._node.busy_seconds[name]}
            for name, unit in self._units.items()
        }
        return {"units": units, "splits": [(s, each.events, each.frequent) for s, each in self._splits]}

    def _tally(self) -> Tally:
        tallied = self._tallied
        waits = any(way.queue for name, way in self._entrances.out_channels().items() if name in tallied)
        idle = not waits and all(unit.is_idle for unit in self._supervised)
        sent = {name: sender.messages for name, (sender, *_) in self._senders.items() if name in tallied}
        heard = {
            name: receiver.messages for name, (receiver, _) in self._receivers.items() if name in tallied
        }
        return Tally(idle, sent, heard | {feed_channel(self._worker): self._feeds})

    def _sender_to(self, channel: str, unit: str) -> Sender:
        return Sender(channel, self.epoch, lossy=self._limits[self._placed[unit].stage].lossy)

    def _receive(self, channel: str, origin: str, unit: str, in_channel: int) -> None:
        receiver = Receiver(channel, self.epoch, self._units[unit].in_channels[in_channel])
        receiver.most_early = FOREVER
        self._receivers[channel] = receiver, origin

    def _connect_crossings(self) -> None:
        for crossing in self._wiring.crossings:
            channel = crossing.out_channel
            if crossing.destination == DRIVER:
                self._send_to_driver(self._units[crossing.sender], channel)
            elif crossing.origin == DRIVER:
                inlet = self._node.inlet(self._units[crossing.receiver], crossing.in_channel)
                self._entrances.relayed[channel] = self._node.inlets[channel] = inlet
            elif crossing.origin == self._worker:
                sender, unit = self._sender_to(channel, crossing.receiver), self._units[crossing.sender]
                unit.connect(channel, sender)
                self._senders[channel] = sender, crossing.destination, unit
            else:
                self._receive(channel, crossing.origin, crossing.receiver, crossing.in_channel)

    def _connect_entries(self) -> None:
        for routing in self._assignment.deployment.routings:
            entry = self._placed[routing.units[0]].node
            for name in routing.units:
                placed, channel = self._placed[name], entry_key(name)
                if entry != self._worker:
                    if placed.node == self._worker:
                        self._receive(channel, entry, name, 0)
                    continue
                out_channel = self._node.inlets.get(name)
                if out_channel is None:
                    sender = self._sender_to(channel, name)
                    out_channel = self._node.inlets[name] = OutChannel(
                        sender, self._limits[placed.stage], Latencies()
                    )
                    self._senders[channel] = sender, placed.node, out_channel
                self._entrances.streams.setdefault(routing.stream, {})[name] = out_channel

    def _connect_replicas(self) -> None:
        """Replaces a unit's output channels to the replicas of a stage by one that divides its events."""
        stages = {stage.id: stage for stage in self._assignment.plan.stages}
        for unit in self._units.values():
            groups: dict[tuple[str, str], list[str]] = defaultdict(list)
            for name in unit.out_channels:
                receiver, _, in_channel = name.rpartition("/")
                if (stage := self._placed[receiver].stage) in self._assignment.keyed:
                    groups[stage, in_channel].append(name)
            for (stage, in_channel), names in groups.items():
                # In the order of the replicas, wherever they run.
                names.sort(key=lambda name: int(self._placed[name.rpartition("/")[0]].producers[0]))
                ports = [
                    port
                    for port, own in enumerate(self._placed[names[0].rpartition("/")[0]].inputs)
                    for _ in own
                ]
                channels = [unit.out_channels.pop(name).channel for name in names]
                keys = list(stages[stage].split_keys)
                keys = [keys[place] for place in self._assignment.divided_by.get(stage, range(len(keys)))]
                split = Split(keys, channels, self._limits[stage].timekeeping, ports[int(in_channel)])
                unit.connect(f"{stage}/{in_channel}", split)
                self._splits.append((stage, split))

    def _connect_results(self) -> None:
        for query in self._assignment.wanted:
            for name in self._assignment.deployment.outputs[query]:
                if (unit := self._units.get(name)) is not None:
                    self._send_to_driver(unit, result_channel(query, name))

    def _send_to_driver(self, unit: Unit, channel: str) -> None:
        sender = Sender(channel, self.epoch, credit=FOREVER)
        unit.connect(channel, sender)
        self._senders[channel] = sender, DRIVER, unit
        self._to_driver.append(sender)

    def _restore(self, saved: Mapping[str, bytes]) -> None:
        for name, unit in self._units.items():
            if name in saved:
                restore_unit(unit, decode(saved[name]), self._assignment.afresh)
        self._entrances.restore(saved)
        self._node.resume_all()


def _result_gap(assignment: Assignment) -> int:
    wishes = {(query.qos.latency_ms, query.qos.priority) for query in assignment.plan.queries}
    is_urgent = len(wishes) > 1 or any(bound is not None for bound, _ in wishes)
    return _slice_of(assignment) if is_urgent or not assignment.timed else _USUAL_RESULT_GAP


def _slice_of(assignment: Assignment) -> int:
    if not assignment.timed:
        return _UNTIMED_SLICE
    bounds = (query.qos.latency_ms for query in assignment.plan.queries)
    tightest = min((bound * MILLISECOND for bound in bounds if bound is not None), default=FOREVER)
    return round(min(max(tightest / _SLICES_PER_BOUND, _SHORTEST_SLICE), _LONGEST_SLICE))
