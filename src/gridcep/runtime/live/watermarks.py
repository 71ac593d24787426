"""A live stream's watermark: how far its inputs have brought the fleet's time, and when quiet moves it on.

A stream has one lane for each partition of each input, and its watermark is that of its slowest lane. No lane
is further than the fleet. A lane is quiet while it is connected, has nothing unread and brings no events.
Only a quiet lane's time moves without events, only when the engine has a deadline that this would reach, and
at first no further than that.

- A lane is current if its last event was stamped about when it arrived. After the idle limit its time runs
  on with the clock, from that event.
- Any other lane may be a replay, where a pause says nothing about event time. After the idle limit time
  steps just past its last event, so that this event is settled. It runs on only after a longer patience.
- A quiet lane also follows the lanes that it meets in a query, or it would hold their events back. It does
  so at once if all seem to be sent in one order of time, and otherwise after the patience.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gridcep.fleet.fleet import Fleet, Tick
from gridcep.fleet.identity import Events
from gridcep.fleet.news import PATIENCE
from gridcep.model.events import times as times_of
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, DAY, FOREVER, MILLISECOND, MINUTE, SECOND
from gridcep.node.clocks import IN_STEP, Clocks
from gridcep.plan.basic import Source
from gridcep.plan.devices import DeviceKey

# Events that were sent in order on two connections may arrive this far out of it.
_JITTER = 100 * MILLISECOND
_REMINDER = 500 * MILLISECOND
_OUT_OF_STEP_FOR = MINUTE
# In idle limits.
_PATIENCE_BEFORE_FIRST_EVENT = 30


@dataclass(frozen=True)
class Timing:
    # None: time moves only with events.
    idle: int | None = SECOND
    max_skew: int = DAY
    # How times are written, where that cannot be told from the value.
    epoch_unit: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class StreamTerms:
    lateness: int = 0
    # The other streams that it meets in a query.
    peers: frozenset[str] = frozenset()
    # False where its time only gives an order, which has nothing to do with the clock.
    is_clock_time: bool = True
    # The peers that every query which waits for its time waits for too.
    companions: frozenset[str] = frozenset()
    # Only for a stream, whose events come from a fleet. A table's rows must come in order.
    source: Source | None = None
    keys: tuple[DeviceKey, ...] = ()


class Verdict(NamedTuple):
    late: NDArray[np.bool_]
    # For each event, the time before which it would be late.
    limits: NDArray[np.int64]
    # The detection times to use.
    times: NDArray[np.int64]


@dataclass
class _Lane:
    latest: int = BEGINNING
    # The latest detection time, which a settled tie puts just after `latest`.
    reach: int = BEGINNING
    heard_at: int = BEGINNING
    current: bool = False
    # The rest is not saved, so downtime never counts as quiet.
    quiet_since: int | None = None
    # The event time at which the quiet began.
    origin: int = BEGINNING
    overtaken_at: int | None = None
    # How long ago the source last made sure that it had nothing unread.
    unsure_for: int = 0
    # When it last brought an event that was not current.
    recalled_at: int = BEGINNING

    @property
    def has_spoken(self) -> bool:
        return self.latest > BEGINNING

    def quiet(self, clock: int) -> int:
        return 0 if self.quiet_since is None else max(0, clock - self.unsure_for - self.quiet_since)


@dataclass
class _Stream:
    terms: StreamTerms = StreamTerms()
    watermark: int = BEGINNING
    # When it was last seen to be sent apart from its peers, as when one old file follows another.
    out_of_step_at: int = BEGINNING
    # Whether quiet moved its time when that was last considered.
    is_drifting: bool = False
    fleet: Fleet | None = None
    # Since when its devices could not be heard, and since when they can again.
    away_since: int | None = None
    back_since: int | None = None
    # The clock when it was last looked at.
    seen_at: int = BEGINNING
    lanes: dict[str, _Lane] = field(default_factory=dict)
    # The lanes that each input has now. An input that does not know its partitions yet has none.
    inputs: dict[str, list[_Lane]] = field(default_factory=dict)

    def lane(self, source: str, partition: str) -> _Lane:
        name = f"{source}/{partition}"
        return self.lanes.get(name) or self.lanes.setdefault(name, _Lane())


class WatermarkGenerator:
    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._streams: dict[str, _Stream] = {}

    @property
    def fleets(self) -> dict[str, Fleet]:
        return {name: known.fleet for name, known in self._streams.items() if known.fleet is not None}

    def follow(self, streams: Mapping[str, StreamTerms]) -> None:
        """Streams that it knew already keep their time."""
        self._streams = {name: self._streams.get(name) or _Stream() for name in streams}
        for name, terms in streams.items():
            known = self._streams[name]
            known.terms, known.fleet = terms, None if terms.source is None else known.fleet or Fleet()
            if terms.source is not None and known.fleet is not None:
                known.fleet.follow(terms.source, terms.keys)
                known.fleet.idle = self.timing.idle

    def is_too_far_ahead(self, stream: str, times: NDArray[np.int64], clock: int) -> NDArray[np.bool_]:
        return (times > clock + self.timing.max_skew) & self._streams[stream].terms.is_clock_time

    def receive(self, stream: str, events: Events, clock: int) -> None:
        """Takes a stream's events in the order of their arrival. Each rule says which are late."""
        known = self._streams[stream]
        assert known.fleet is not None
        own = known.lanes.setdefault(events.lane, _Lane())
        first = int(times_of(events.batch)[0])
        self._compare_with_peers(stream, own, max(first, own.latest), clock)
        known.fleet.receive(events, clock, known.watermark)
        self._note_heard(known, own, first, clock)
        own.reach = max(own.reach, known.watermark)

    def judge(self, stream: str, lane: tuple[str, str], times: NDArray[np.int64], clock: int) -> Verdict:
        """Takes a table's rows in the order of their arrival, however they are cut into batches."""
        known = self._streams[stream]
        own, lateness = known.lane(*lane), known.terms.lateness
        latest = np.maximum.accumulate(np.maximum(times, own.latest))
        limits = np.maximum(latest - lateness, known.watermark)
        # Settling a row puts time a microsecond past it. One more of the same time is not late for that.
        tied = times > known.watermark - MILLISECOND if known.terms.is_clock_time else False
        late = (times < limits) & ~(tied & (times >= latest - lateness))
        self._compare_with_peers(stream, own, int(latest[0]), clock)
        own.latest = int(latest[-1])
        own.reach = max(own.reach, own.latest, BEGINNING if late.all() else known.watermark)
        own.current = abs(clock - own.latest) <= IN_STEP + lateness
        self._note_heard(known, own, int(times[0]), clock)
        return Verdict(late, limits, np.maximum(times, known.watermark))

    def lose_touch(self, stream: str) -> None:
        """An input is not connected, so its devices may be sending in vain."""
        known = self._streams[stream]
        if known.seen_at > BEGINNING and known.away_since is None:
            known.away_since = known.seen_at
        known.back_since = None

    def ticks(self, clock: int) -> dict[str, Tick]:
        """After `observe`. They change nothing until they are given to `follow_fleets`."""
        ticks = {}
        for name, fleet in self.fleets.items():
            known, tick = self._streams[name], Tick()
            lanes = [lane for lanes in known.inputs.values() for lane in lanes]
            known.seen_at, ticks[name], idle = clock, tick, self.timing.idle
            if not (known.inputs and all(known.inputs.values())):
                continue
            if any(lane.quiet_since is None for lane in lanes) or self._awaits_its_history(known, clock):
                continue
            patience = fleet.patience_for_last_event()
            tick.settles = patience is not None and min(lane.quiet(clock) for lane in lanes) >= patience
            if idle is None:
                continue
            if known.away_since is not None:
                # What waited in a broker may still be on its way.
                known.back_since = known.back_since or clock
                if clock - known.back_since < idle:
                    continue
                tick.outage = known.back_since, max(0, known.back_since - known.away_since)
            tick.wall = clock - max(lane.unsure_for for lane in lanes)
        return ticks

    def needs_step(self, ticks: Mapping[str, Tick], clock: int, wakeup: int | None) -> bool:
        """Whether a fleet has something to tell although no event has come."""
        fleets = self.fleets
        for name, tick in ticks.items():
            fleet = fleets[name]
            if tick.settles or tick.outage or fleet.has_uncounted(clock) or fleet.is_held_back(clock):
                return True
            # A wakeup that it has reached is one that another input holds up, and it may hide later ones.
            due = FOREVER if wakeup is None else wakeup if wakeup > fleet.wall else fleet.wall + _REMINDER
            if tick.wall is not None and tick.wall >= due:
                return True
        return False

    def follow_fleets(self, ticks: Mapping[str, Tick], clock: int) -> dict[str, Clocks]:
        """Ends a step for these streams, before their watermarks are worked out."""
        told = {}
        for name, tick in ticks.items():
            known = self._streams[name]
            assert known.fleet is not None
            fleet, told[name] = known.fleet, known.fleet.step(clock, tick)
            if tick.outage is not None:
                known.away_since = known.back_since = None
            for lane_name, edge in fleet.edges.items():
                lane = known.lanes.setdefault(lane_name, _Lane())
                # A lane that has nothing unread may still have only the slow clocks.
                is_present = (
                    fleet.live and not fleet.in_order and (tick.wall is not None or len(fleet.edges) == 1)
                )
                latest = max(lane.latest, fleet.level if is_present else min(edge, fleet.level))
                if latest > lane.latest and lane.heard_at < clock:
                    lane.origin = max(lane.origin, latest - (lane.quiet(clock) if fleet.live else 0))
                lane.latest, lane.reach = latest, max(lane.reach, latest)
                lane.origin = max(lane.origin, latest) if lane.heard_at == clock else lane.origin
                if lane.heard_at == clock:
                    lane.current = fleet.live or abs(clock - latest) <= IN_STEP + known.terms.lateness
        return told

    def observe(
        self, stream: str, source: str, caught_up: Mapping[str, bool], clock: int, age: int = 0
    ) -> None:
        """Takes how an input's partitions stood `age` ago, after their events have been judged."""
        known = self._streams[stream]
        lanes = known.inputs[source] = [known.lane(source, partition) for partition in caught_up]
        for lane, is_quiet in zip(lanes, caught_up.values(), strict=True):
            lane.unsure_for = age
            if not is_quiet:
                lane.quiet_since = None
            elif lane.quiet_since is None:
                lane.quiet_since = clock
                # After an outage, time goes on from where it had come to.
                resumed = known.watermark + known.terms.lateness if lane.heard_at < clock else BEGINNING
                lane.origin = max(lane.latest, resumed)

    def interrupt(self) -> None:
        """Nobody has been listening, or the clock has jumped: quiet is counted anew."""
        for name, known in self._streams.items():
            self.lose_touch(name)
            for lane in known.lanes.values():
                lane.quiet_since = None

    def watermarks(self, clock: int, deadline: int | None) -> dict[str, int]:
        """Those that can move. `deadline` is the earliest event time that the engine waits for."""
        moved = {}
        for name, known in self._streams.items():
            if not known.inputs or not all(known.inputs.values()):
                continue
            lanes = [lane for lanes in known.inputs.values() for lane in lanes]
            marks = [lane.latest - known.terms.lateness for lane in lanes]
            watermark = min(marks)
            if deadline is not None and self.timing.idle is not None and known.terms.is_clock_time:
                leaders = self._leaders([name, *known.terms.peers])
                by_idleness = min(
                    max([mark, *self._idle_times(known, lane, leaders, clock)])
                    for lane, mark in zip(lanes, marks, strict=True)
                )
                watermark = max(watermark, self._drift(known, by_idleness, deadline))
            if watermark > known.watermark:
                moved[name] = watermark
        return moved

    def advance(self, stream: str, watermark: int) -> None:
        self._streams[stream].watermark = watermark

    def watermark(self, stream: str) -> int:
        return self._streams[stream].watermark

    def quiet(self, stream: str, clock: int) -> int:
        """For how long all its lanes have been quiet. A stream whose time only gives an order never is."""
        known = self._streams[stream]
        if not (known.terms.is_clock_time and all(known.inputs.values())):
            return 0
        return min((lane.quiet(clock) for lanes in known.inputs.values() for lane in lanes), default=0)

    def peers(self, stream: str) -> frozenset[str]:
        return self._streams[stream].terms.peers

    def is_ahead_of_peers(self, stream: str) -> bool:
        peers = self._streams[stream].terms.peers
        return not peers or any(self.watermark(peer) < self.watermark(stream) for peer in peers)

    def snapshot(self) -> State:
        return {
            name: {
                "watermark": known.watermark,
                "out_of_step_at": known.out_of_step_at,
                "seen_at": known.seen_at if known.away_since is None else known.away_since,
                "fleet": known.fleet and known.fleet.snapshot(),
                "lanes": {k: [v.latest, v.reach, v.heard_at, v.current] for k, v in known.lanes.items()},
            }
            for name, known in self._streams.items()
        }

    def restore(self, state: State) -> None:
        for name, known in self._streams.items():
            if name in state:
                known.watermark, known.out_of_step_at = (
                    state[name]["watermark"],
                    state[name]["out_of_step_at"],
                )
                known.lanes = {lane: _Lane(*saved) for lane, saved in state[name]["lanes"].items()}
                known.seen_at = state[name].get("seen_at", BEGINNING)
                if known.fleet is not None and (saved := state[name].get("fleet")):
                    known.fleet.restore(saved)

    def resume(self) -> None:
        """After a recovery: nobody has listened since the last step that it repeated."""
        for name, fleet in self.fleets.items():
            known = self._streams[name]
            if not fleet.edges:
                fleet.resume_at({key: lane.latest for key, lane in known.lanes.items() if lane.has_spoken})
            known.seen_at = max(known.seen_at, fleet.serial)
            self.lose_touch(name)

    def _note_heard(self, known: _Stream, lane: _Lane, first: int, clock: int) -> None:
        if clock - first > IN_STEP + known.terms.lateness:
            lane.recalled_at = clock
        lane.heard_at, lane.quiet_since, lane.overtaken_at = clock, None, None
        known.is_drifting = False

    def _awaits_its_history(self, known: _Stream, clock: int) -> bool:
        """One stream's history, up to the present, may be followed by that of a stream not yet heard."""
        if any(lane.has_spoken for lane in known.lanes.values()):
            return False
        peers = (self._streams[name] for name in known.terms.peers)
        lanes = (lane for peer in peers if peer.fleet and peer.fleet.in_order for lane in peer.lanes.values())
        return any(clock - lane.recalled_at < PATIENCE * (self.timing.idle or 0) for lane in lanes)

    def _drift(self, known: _Stream, allowed: int, deadline: int) -> int:
        """How much of what quiet allows is taken. Any more than the engine needs could make an event late."""
        is_past = known.watermark >= deadline
        if is_past and any(self.watermark(name) < deadline for name in known.terms.companions):
            return BEGINNING
        was_drifting, known.is_drifting = known.is_drifting, allowed >= deadline
        if not known.is_drifting:
            return BEGINNING
        return allowed if was_drifting or is_past else deadline

    def _compare_with_peers(self, stream: str, lane: _Lane, time: int, clock: int) -> None:
        known = self._streams[stream]
        # A backlog says nothing about when it was sent.
        if known.inputs and lane.quiet_since is None:
            return
        for peer in (self._streams[name] for name in (stream, *known.terms.peers)):
            earlier = (other for other in peer.lanes.values() if other.heard_at < clock - _JITTER)
            if any(time < other.latest - known.terms.lateness for other in earlier):
                known.out_of_step_at = peer.out_of_step_at = clock

    def _leaders(self, streams: Iterable[str]) -> list[_Lane]:
        """Of each stream that has spoken, the lane that has come furthest."""
        spoken = (
            [lane for lane in self._streams[name].lanes.values() if lane.has_spoken] for name in streams
        )
        return [max(lanes, key=lambda lane: lane.reach) for lanes in spoken if lanes]

    def _idle_times(self, known: _Stream, lane: _Lane, leaders: list[_Lane], clock: int) -> Iterable[int]:
        """The times to which a lane may move without events of its own."""
        idle, lateness = self.timing.idle, known.terms.lateness
        assert idle is not None
        if lane.quiet_since is None or lane.quiet(clock) < idle:
            return
        stream_has_spoken = any(other.has_spoken for other in known.lanes.values())
        in_step = stream_has_spoken and clock - known.out_of_step_at > _OUT_OF_STEP_FOR
        for leader in [lane, *leaders] if lane.has_spoken else leaders:
            quiet = leader.quiet(clock)
            # One stream's history, up to the present, may be followed by that of a stream not yet heard.
            is_trusted = stream_has_spoken or clock - leader.recalled_at >= PATIENCE * idle
            runs = (leader.current and is_trusted) or quiet >= PATIENCE * idle
            if runs:
                yield (leader.origin if quiet else leader.latest) + quiet - idle - lateness
            is_next = in_step and leader.heard_at >= lane.heard_at - idle
            if (runs or is_next or leader is lane) and quiet >= idle:
                yield leader.reach + 1 if quiet >= lateness else leader.reach - lateness
            if leader.heard_at > lane.heard_at:
                lane.overtaken_at = max(lane.overtaken_at or clock, lane.quiet_since)
                patience = PATIENCE if stream_has_spoken else _PATIENCE_BEFORE_FIRST_EVENT
                if clock - lane.overtaken_at >= patience * idle:
                    yield leader.latest - idle - lateness
