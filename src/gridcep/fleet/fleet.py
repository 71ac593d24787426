"""One stream's devices and their common time. It reads no clock, so recovery can repeat it.

- While most devices send in real time the fleet is live. Its time is the median clock's, as far as events
  bear that out, and a quiet device's time runs on with the server's clock.
- Otherwise its time is what most devices have reached, and a quiet device's follows at its last distance.
- As long as all events have come in order, no device is taken to be behind, as in a file.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np

from gridcep.fleet import faults
from gridcep.fleet.devices import LEAP, TOLD_AHEAD, Devices, Heard, Longs
from gridcep.fleet.folds import Folds
from gridcep.fleet.hearing import ERRATIC, LEAPT
from gridcep.fleet.identity import ANONYMOUS, Events, Identities, Identity
from gridcep.fleet.pace import Pace
from gridcep.fleet.votes import Votes
from gridcep.model.events import times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER, HOUR, MILLISECOND, SECOND
from gridcep.model.types import TIMESTAMP
from gridcep.node.clocks import IMPOSSIBLE, IN_STEP, NEVER, UNLIKELY, UNTOLD, Clocks, DeviceTimes
from gridcep.plan.basic import Source
from gridcep.plan.devices import DeviceKey

# In idle limits: how long a pause in a replay says nothing about the events' time.
PATIENCE = 10
# Measured disorder is remembered for one to two of these, and waited for with a margin.
_DISORDER_SPAN = HOUR
_DISORDER_MARGIN = 100 * MILLISECOND
# One device in so many must have been heard before the votes are counted again.
_BALLOT_SHARE = 16
# A fleet's start lasts until each device has been heard this often, and at most IN_STEP.
_ROUNDS_OF_A_START = 8


class Tick(msgspec.Struct, array_like=True, omit_defaults=True):
    """What the server found of a stream's inputs in one step."""

    # Its clock, if all that was sent until then has been read.
    wall: int | None = None
    # An outage that has ended: when, and how long it was.
    outage: tuple[int, int] | None = None
    # The stream is in order and has been quiet for long, so its last event is believed.
    settles: bool = False


@dataclass
class _Course:
    """How the stream has gone so far."""

    level: int = BEGINNING
    in_order: bool = True
    events: int = 0
    serial: int = BEGINNING
    # Its earliest event, the fleet's time then, and the server's clock.
    first_time: int = FOREVER
    first_level: int = BEGINNING
    first_clock: int = FOREVER
    judged_at: int = BEGINNING
    # The worst disorder in this span of the fleet's time, and in the one before.
    span: int = 0
    disorder: int = 0
    earlier_disorder: int = 0


class Fleet:
    """`idle` is None where the server's clock must not move time, and `clock` where there is no server."""

    def __init__(self) -> None:
        self.idle: int | None = None
        self.promise = BEGINNING
        # For each lane, the time of its latest event.
        self.edges: dict[str, int] = {}
        self._course, self._pace, self._votes = _Course(), Pace(), Votes()
        self._identities, self._folds = Identities(), Folds()
        # Since the last ballot: by key, the devices that have joined, with their first times.
        self._newcomers: dict[str, list[Longs]] = {}
        self._news: list[DeviceTimes] = []
        self._faults: list[dict[str, Any]] = []

    def follow(self, source: Source, keys: Sequence[DeviceKey]) -> None:
        self._source = source
        time = source.time_column
        # A time that only gives an order has nothing to do with any clock.
        self._is_clock_time = time is None or source.input_schema.field(time).type == TIMESTAMP
        self._identities.follow(source, keys)

    @property
    def level(self) -> int:
        """The fleet's time, before the LATENESS is taken off."""
        course = self._course
        if self._is_starting():
            # The first to speak may be the one whose clock is fast.
            return min(course.level, course.serial + IN_STEP)
        is_alone = course.events == 1 and course.first_clock == FOREVER and self._source.producer_column
        return BEGINNING if is_alone else course.level

    @property
    def in_order(self) -> bool:
        return self._course.in_order

    @property
    def live(self) -> bool:
        return self._pace.live

    @property
    def wall(self) -> int:
        return self._pace.wall

    @property
    def serial(self) -> int:
        return self._course.serial

    def resume_at(self, edges: dict[str, int]) -> None:
        """For a stream that had one time for all its devices until now."""
        self.edges, self._course.level = edges, max(edges.values(), default=BEGINNING)

    def hear(self, events: Events, clock: int | None, watermark: int) -> None:
        """Takes events in the order of their arrival."""
        course, moments, lateness = self._course, times(events.batch), self._source.lateness
        clock = clock if self._is_clock_time else None
        edge, earliest = self.edges.get(events.lane, BEGINNING), int(moments.min())
        was_in_order = course.in_order
        if course.in_order:
            before = np.maximum(np.maximum.accumulate(moments), edge)
            course.in_order = earliest >= watermark - MILLISECOND and bool(
                (moments >= before - lateness).all()
            )
        self.edges[events.lane] = max(edge, int(moments.max()))
        if course.first_time == FOREVER or course.first_time - IN_STEP <= earliest < course.first_time:
            course.first_time = earliest
            course.first_clock = min(course.first_clock, FOREVER if clock is None else clock)
        heard = self._hear_devices(events, clock)
        was_live, floor = self.live, watermark + lateness
        voters = self._identities.voters()
        assert voters is not None
        own = next(each for identity, each in heard if identity is voters)
        is_varied = len(own.slots) > 1 or (len(moments) == 1 and own.turn_before[0] != course.events - 1)
        if clock is not None:
            self._pace.hear(own, voters.devices.time[own.slots], clock, self.idle or SECOND)
        course.events += len(moments)
        is_due = course.events - self._votes.held_at > len(voters.devices) // _BALLOT_SHARE
        if clock is not None and (is_due := is_due or clock - course.judged_at >= SECOND):
            course.judged_at = clock
            self._pace.judge(voters.devices, lateness)
        if self.live:
            assert clock is not None
            self._follow_clock(moments, clock)
        self._measure_disorder(moments)
        for identity, own in heard:
            self._place(identity, own, clock, floor)
        if not self.live:
            self._follow_events(voters, moments, is_due, is_varied)
        elif is_due:
            self._votes.held_at = self._votes.risen_at = self._votes.confirmed = course.events
            self._newcomers.clear()
        if self.live != was_live or course.in_order != was_in_order:
            self._tell_all(clock)

    def step(self, clock: int | None, tick: Tick) -> Clocks:
        """Ends a step. What it gives goes after the events, and before the watermark."""
        course, pace = self._course, self._pace
        course.serial = max(course.serial + 1, BEGINNING if clock is None else clock)
        if (
            (voters := self._identities.voters())
            and not self.live
            and clock is not None
            and self.has_uncounted(clock)
        ):
            course.judged_at = clock
            self._count_votes(voters)
        if tick.settles:
            self._believe_last_event()
        if tick.outage is not None and pace.resume(*tick.outage):
            self._tell_all(None)
        if tick.wall is not None:
            pace.wall, pace.queued = max(pace.wall, tick.wall), False
        for identity in self._identities.all.values():
            if identity.name not in self._newcomers:
                identity.devices.forget_quiet()
        news, self._news = tuple(self._news), []
        start, is_replay = self._start(), course.in_order and not self.live
        wait = (self.idle or 0) * (1 if self.live else PATIENCE)
        return Clocks(
            course.serial, pace.wall, self.promise, self._disorder(), wait, self.live, start, is_replay, news
        )

    def second_pass(self, events: Events, again: Longs, clock: int | None) -> Any:
        """Which local times of the autumn's repeated hour are of its second pass. None before any event."""
        voters, count = self._identities.voters(), events.batch.num_rows
        if voters is None or not len(voters.devices):
            return None
        devices: Sequence[object] = [None] * count
        before = np.full(count, self.edges.get(events.lane, self._course.level))
        if voters.name != ANONYMOUS:
            columns = voters.columns(events, 0, self.in_order)
            devices, slots = (
                list(zip(*(c.to_pylist() for c in columns), strict=True)),
                voters.devices.keys.find(columns),
            )
            before = np.where(slots < 0, BEGINNING, voters.devices.time[slots])
        return self._folds.second_pass(events.batch, again, devices, before, self._present(clock))

    def has_uncounted(self, clock: int) -> bool:
        course = self._course
        return course.events > self._votes.held_at and clock - course.judged_at >= SECOND and not self.live

    def is_held_back(self, clock: int) -> bool:
        """Whether its time would move in a step without events."""
        return self.level < self._course.level and clock >= self._course.first_clock + IN_STEP

    def patience_for_last_event(self) -> int | None:
        """After how much quiet the last event of a stream in order is believed, if it is not yet."""
        voters, course = self._identities.voters(), self._course
        if voters is None or not course.in_order or (self.live and len(voters.devices) > 2):
            return None
        gap = max(self.edges.values(), default=BEGINNING) - course.level
        if gap <= 0 and (self.live or not self._votes.has_doubts):
            return None
        if self.idle is None:
            return SECOND
        is_plausible = 0 < gap <= LEAP and len(voters.devices) <= _BALLOT_SHARE
        return self.idle if is_plausible else self.idle * PATIENCE // 2

    def take_faults(self) -> list[dict[str, Any]]:
        """Rows of ClockFaults, without their time."""
        rows, self._faults = self._faults, []
        return [{"stream": self._source.name, **row} for row in rows]

    def status(self) -> dict[str, Any]:
        voters = self._identities.voters()
        named = voters if voters is not None and voters.name != ANONYMOUS else None
        return {
            "device": named and (named.key.label if named.key else "topic or key"),
            "devices": len(named.devices) if named else 0,
            "shared_keys": sorted(name for name in self._identities.shared if not name.startswith("$")),
            "live": self.live,
            "in_order": self.in_order,
            "skew_seconds": self._pace.skew / SECOND if self.live else None,
            "disorder_seconds": self._disorder() / SECOND,
            "bytes": sum(identity.devices.nbytes for identity in self._identities.all.values()),
            **faults.status(named.devices if named else None),
        }

    def snapshot(self) -> State:
        newcomers = {
            name: [self._identities.all[name].devices.keys.keys(slots), firsts]
            for name, parts in self._newcomers.items()
            if name in self._identities.all
            for slots, firsts in [np.concatenate(parts, axis=1)]
        }
        parts = {"course": self._course, "pace": self._pace, "votes": self._votes}
        return {
            **{name: asdict(part) for name, part in parts.items()},  # type: ignore[call-overload]
            "promise": self.promise,
            "edges": self.edges,
            "folds": sorted(self._folds.hourly),
            "identities": self._identities.snapshot(),
            "newcomers": newcomers,
        }

    def restore(self, state: State) -> None:
        """After `follow`."""
        self._course, self._pace = _Course(**state["course"]), Pace(**state["pace"])
        self._votes, self.promise, self.edges = Votes(**state["votes"]), state["promise"], state["edges"]
        self._identities.restore(state["identities"])
        self._folds = Folds(state["folds"])
        for name, (keys, firsts) in state["newcomers"].items():
            if (own := self._identities.all.get(name)) and len(own.devices):
                self._newcomers[name] = [np.array([own.devices.keys.find(keys), firsts])]

    def _hear_devices(self, events: Events, clock: int | None) -> list[tuple[Identity, Heard]]:
        course, identities = self._course, self._identities
        found: list[tuple[Identity, Heard]] = []
        while not found:
            identities.provide(events)
            for identity in list(identities.all.values()):
                devices, columns = identity.devices, identity.columns(events, course.events, course.in_order)
                if identity.key is not None and not len(devices):
                    identity.compare_with_sender(columns, events)
                slots = devices.enter(columns)
                if (
                    events.senders
                    and identity.key is not None
                    and not (identity.declared or identity.in_sender)
                ):
                    devices.note_senders(slots, events.senders)
                present = self._present(clock)
                may_leap = len(devices) > 2 and present > BEGINNING and self._is_clock_time
                heard = devices.hear(
                    slots,
                    times(events.batch),
                    clock or 0,
                    course.events,
                    self._source.lateness,
                    present + LEAP if may_leap else FOREVER,
                )
                if not identity.is_no_device(events):
                    found.append((identity, heard))
                    continue
                identities.give_up(identity)
                self._newcomers.pop(identity.name, None)
                if identity.wanted:
                    slots = devices.known()
                    values = np.tile((BEGINNING, 0, UNTOLD, FOREVER, 0), (len(slots), 1))
                    self._news.append(
                        DeviceTimes(identity.name, devices.keys.keys(slots), values, certain=True)
                    )
        return found

    def _present(self, clock: int | None) -> int:
        """The time of a device that is in step."""
        return clock + self._pace.skew if self.live and clock is not None else self._course.level

    def _place(self, identity: Identity, heard: Heard, clock: int | None, floor: int) -> None:
        """Sets the lags of the devices of a batch, and tells the units."""
        devices, course, slots = identity.devices, self._course, heard.slots
        present, is_new = self._present(clock), heard.before == BEGINNING
        devices.flags[slots] &= 255 ^ TOLD_AHEAD
        if self.live:
            devices.lag[slots] = present - devices.time[slots]
        elif present > BEGINNING:
            lags = max(present, BEGINNING if course.in_order else floor) - devices.time[slots]
            is_fast = is_new & (lags < -IN_STEP) & (len(devices) > 2)
            lags = np.where(is_fast, lags, np.maximum(lags, devices.lag[slots]))
            devices.lag[slots] = np.minimum(lags, 0) if course.in_order else lags
        if is_new.any():
            self._newcomers.setdefault(identity.name, []).append(
                np.array([slots[is_new], heard.first[is_new]])
            )
            if identity is self._identities.voters():
                self._votes.joined += int(is_new.sum())
                self._votes.joined_behind += int((heard.first[is_new] < present - IN_STEP).sum())
        if self.live:
            self._name_faults(identity, slots, True)
        elif not course.in_order and present > BEGINNING:
            # A lag that has yet to be measured anew would still show a backlog that has been caught up.
            self._name_faults(
                identity, slots[(devices.time[slots] < present) | (devices.lag[slots] <= 0)], False
            )
        if identity.wanted:
            believed = heard.last > BEGINNING
            if not believed.all() or (devices.flags[slots] & LEAPT).any():
                self._tell(identity, slots[believed], heard.top[believed], heard.last[believed])
                self._retell(identity, slots[devices.flags[slots] & LEAPT != 0])
            else:
                self._tell(identity, slots, heard.top, heard.last)

    def _follow_clock(self, moments: Longs, clock: int) -> None:
        course, present = self._course, clock + self._pace.skew
        in_step = moments[np.abs(moments - present) <= IN_STEP + self._source.lateness]
        if course.in_order:
            course.level = max(
                course.level, int(moments.max(where=moments <= present + IN_STEP, initial=BEGINNING))
            )
        elif 2 * len(in_step) >= len(moments) or clock - self._pace.wall < IN_STEP:
            # Otherwise the server may be behind, and only a fast clock seems to be in step.
            course.level = max(course.level, min(present, int(in_step.max(initial=present - IN_STEP))))
        if self._is_starting():
            course.level = min(course.level, present + IN_STEP)

    def _follow_events(self, voters: Identity, moments: Longs, is_due: bool, is_varied: bool) -> None:
        course, votes = self._course, self._votes
        votes.ahead += int(np.count_nonzero(moments > course.level))
        if is_due:
            self._count_votes(voters)
        if (
            course.in_order
            and is_varied
            and course.level > BEGINNING
            and len(later := moments[moments > course.level])
        ):
            # Among events in order, small steps need no majority: a wrong clock shows as a jump.
            ordered = np.sort(later)
            jumps = np.flatnonzero(np.diff(ordered, prepend=course.level) > IN_STEP)
            if reach := int(jumps[0]) if len(jumps) else len(ordered):
                course.level = int(ordered[reach - 1])

    def _count_votes(self, voters: Identity) -> None:
        course, votes = self._course, self._votes
        if (parts := self._newcomers.get(voters.name)) and not votes.trusts_newcomers:
            self._take_in_newcomers(votes.level_with_newcomers(voters.devices, course.level, *np.concatenate(parts, axis=1)))
        self._newcomers.clear()
        votes.held_at = course.events
        before, level = course.level, votes.count(voters.devices)
        course.level = max(before, level)
        for identity in self._identities.all.values():
            devices = identity.devices
            if level > before:
                self._retell(
                    identity, votes.anchor(devices, before, level, course.events, in_order=course.in_order)
                )
                borne_out = np.flatnonzero((devices.flags & LEAPT != 0) & (devices.time <= level + LEAP))
                devices.flags[borne_out] ^= LEAPT
                self._retell(identity, borne_out)
            if not course.in_order and len(devices):
                self._retell(identity, votes.found_ahead(devices, course.level))
                recent = np.flatnonzero((devices.turn >= votes.risen_at) | (devices.flags & TOLD_AHEAD != 0))
                self._name_faults(identity, recent, devices.flags[recent] & TOLD_AHEAD != 0)
        if level > before:
            votes.note_rise(voters.devices, level - before if before > BEGINNING else 0, course.events)

    def _take_in_newcomers(self, level: int) -> None:
        """The fleet's time moves to theirs. For the devices that it leaves behind, no time passes."""
        course = self._course
        if level <= course.level:
            return
        before, course.level, course.first_level = course.level, level, level
        self._votes.rises += 1
        for identity in self._identities.all.values():
            devices = identity.devices
            is_behind = devices.time < level - IN_STEP
            moved = np.flatnonzero((devices.turn >= 0) & (is_behind | (not course.in_order)))
            lags = level - devices.time[moved]
            if before > BEGINNING:
                earlier = np.maximum(devices.lag[moved], 0) if course.in_order else devices.lag[moved]
                lags = np.minimum(lags, earlier + (level - before))
            devices.lag[moved] = lags
            self._votes.has_doubts |= bool(len(moved))
            self._retell(identity, moved)

    def _believe_last_event(self) -> None:
        self._course.level = max(self._course.level, *self.edges.values())
        self._votes.has_doubts = False
        for identity in self._identities.all.values():
            devices = identity.devices
            doubted = np.flatnonzero((devices.lag > 0) | (devices.flags & LEAPT != 0))
            if not self.live:
                devices.lag[:] = 0
            devices.flags[doubted] &= 255 ^ LEAPT
            self._retell(identity, doubted)

    def _measure_disorder(self, moments: Longs) -> None:
        course = self._course
        if course.in_order or course.level == BEGINNING:
            return
        if (span := course.level // _DISORDER_SPAN) != course.span:
            course.span, course.earlier_disorder, course.disorder = span, course.disorder, 0
        earliest = int(moments.min(where=moments >= course.level - IN_STEP, initial=course.level))
        course.disorder = max(course.disorder, course.level - earliest)

    def _disorder(self) -> int:
        course = self._course
        if self._source.lateness or not self._is_clock_time or self._source.time_column is None:
            return 0
        if self.live and not course.in_order and self._is_starting():
            return IN_STEP
        worst = max(course.disorder, course.earlier_disorder)
        return min(IN_STEP, worst + worst // 4 + _DISORDER_MARGIN) if worst else 0

    def _is_starting(self) -> bool:
        course, voters = self._course, self._identities.voters()
        if voters is None or voters.name == ANONYMOUS or course.first_clock == FOREVER:
            return False
        has_shown_itself = course.events > _ROUNDS_OF_A_START * max(3, len(voters.devices))
        return course.serial < course.first_clock + IN_STEP and not has_shown_itself

    def _start(self) -> int:
        """The first event's time, unless that was of a clock which is off."""
        course = self._course
        if course.first_time == FOREVER or (course.in_order and not self.live):
            return course.first_time
        bulk = course.first_clock + self._pace.skew if self.live else course.first_level
        return course.first_time if bulk == BEGINNING or abs(course.first_time - bulk) <= IN_STEP else bulk

    def _name_faults(self, identity: Identity, slots: Longs, may_be_ahead: Any) -> None:
        source = self._source
        if identity is self._identities.voters() and identity.name != ANONYMOUS and self._is_clock_time:
            self._faults += faults.changes(
                identity.devices, slots, may_be_ahead, source.lateness + source.delivered
            )

    def _tell_all(self, clock: int | None) -> None:
        for identity in self._identities.all.values():
            devices, slots = identity.devices, identity.devices.known()
            if self.live and clock is not None:
                devices.lag[slots] = self._pace.skew - (devices.time[slots] - devices.heard[slots])
                self._name_faults(identity, slots, True)
            self._retell(identity, slots)

    def _retell(self, identity: Identity, slots: Longs) -> None:
        if identity.wanted and len(slots):
            devices = identity.devices
            moments, flags = devices.time[slots], devices.flags[slots]
            is_impossible = (flags & ERRATIC != 0) | (self.live & (moments > devices.heard[slots] + LEAP))
            doubts = np.where(flags & LEAPT, np.where(is_impossible, IMPOSSIBLE, UNLIKELY), 0)
            self._tell(identity, slots, moments, moments, doubts)

    def _tell(self, identity: Identity, slots: Longs, top: Longs, last: Longs, doubts: Any = 0) -> None:
        if not len(slots):
            return
        devices, lateness = identity.devices, self._source.lateness
        values = np.empty((len(slots), 5), np.int64)
        columns = (
            top - lateness,
            self._lags(devices, slots, last),
            self._offsets(devices, slots, last),
            FOREVER,
        )
        for at, column in enumerate((*columns, doubts)):
            values[:, at] = column
        self._news.append(
            DeviceTimes(identity.name, devices.keys.keys(slots), values, certain=identity.certain)
        )

    def _lags(self, devices: Devices, slots: Longs, last: Longs) -> Any:
        if not self.live:
            lags = devices.lag[slots]
            lags = np.where(devices.flags[slots] & TOLD_AHEAD, lags, np.maximum(lags, 0))
            return lags if self._course.in_order else lags + self._votes.stride * (np.abs(lags) > IN_STEP)
        if not self._course.in_order:
            return NEVER
        return NEVER * (
            np.abs(last - devices.heard[slots] - self._pace.skew) > IN_STEP + self._source.lateness
        )

    def _offsets(self, devices: Devices, slots: Longs, last: Longs) -> Any:
        if self.idle is None or self._course.first_clock == FOREVER:
            return -NEVER
        heard, lateness = devices.heard[slots], self._source.lateness
        offsets = last - self._pace.quiet_since(heard) - (lateness + self.idle)
        if self.live:
            return offsets
        is_current = np.abs(last - heard) <= IN_STEP + lateness
        return np.where(
            is_current, offsets, -NEVER if self._course.in_order else offsets - (PATIENCE - 1) * self.idle
        )
