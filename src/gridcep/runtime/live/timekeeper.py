"""Event time on live streams: what is late, what is ahead of the clock, and how far time has come.

A stream has one lane for each partition of each input, and its watermark is that of its slowest lane. A lane
is quiet while it is connected, has nothing unread and brings no events. Only a quiet lane's time moves
without events, only when the engine has a deadline that this would reach, and at first no further than that.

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

from gridcep.model.state import State
from gridcep.model.time import BEGINNING, MILLISECOND, MINUTE, SECOND

CURRENT_WITHIN = 5 * SECOND
# Events that were sent in order on two connections may arrive this far out of it.
_JITTER = 100 * MILLISECOND
_OUT_OF_STEP_FOR = MINUTE
# In idle limits.
PATIENCE = 10
_PATIENCE_BEFORE_FIRST_EVENT = 30


@dataclass(frozen=True)
class Timing:
    # None: time moves only with events.
    idle: int | None = SECOND
    max_skew: int = 15 * MINUTE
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


class Verdict(NamedTuple):
    ahead: NDArray[np.bool_]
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
    lanes: dict[str, _Lane] = field(default_factory=dict)
    # The lanes that each input has now. An input that does not know its partitions yet has none.
    inputs: dict[str, list[_Lane]] = field(default_factory=dict)

    def lane(self, source: str, partition: str) -> _Lane:
        name = f"{source}/{partition}"
        return self.lanes.get(name) or self.lanes.setdefault(name, _Lane())


class Timekeeper:
    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._streams: dict[str, _Stream] = {}

    def follow(self, streams: Mapping[str, StreamTerms]) -> None:
        """Streams that it knew already keep their time."""
        self._streams = {name: self._streams.get(name) or _Stream() for name in streams}
        for name, terms in streams.items():
            self._streams[name].terms = terms

    def judge(self, stream: str, lane: tuple[str, str], times: NDArray[np.int64], clock: int) -> Verdict:
        """Takes events in the order of their arrival. How they are cut into batches makes no difference."""
        known = self._streams[stream]
        own, lateness = known.lane(*lane), known.terms.lateness
        ahead = (times > clock + self.timing.max_skew) & known.terms.is_clock_time
        latest = np.maximum.accumulate(np.where(ahead, own.latest, np.maximum(times, own.latest)))
        limits = np.maximum(latest - lateness, known.watermark)
        # Settling an event puts time a microsecond past it. One more of the same time is not late for that.
        tied = times > known.watermark - MILLISECOND if known.terms.is_clock_time else False
        late = (times < limits) & ~(tied & (times >= latest - lateness))
        if not ahead.all():
            self._compare_with_peers(stream, own, int(latest[0]), clock)
            own.latest = int(latest[-1])
            own.reach = max(own.reach, own.latest, BEGINNING if late.all() else known.watermark)
            own.current = abs(clock - own.latest) <= CURRENT_WITHIN + lateness
            if clock - int(times[0]) > CURRENT_WITHIN + lateness:
                own.recalled_at = clock
            own.heard_at, own.quiet_since, own.overtaken_at = clock, None, None
            known.is_drifting = False
        return Verdict(ahead, late, limits, np.maximum(times, known.watermark))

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
        for known in self._streams.values():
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
