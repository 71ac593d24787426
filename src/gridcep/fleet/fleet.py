"""One stream's devices and their common time. It reads no clock, so recovery can repeat it.

- While most devices send in real time the fleet is live. Its time is the median clock's, as far as events
  bear that out, and a quiet device's time runs on with the server's clock.
- Otherwise its time is what most devices have reached, and a quiet device's follows at its last distance.
- As long as all events have come in order, no device is taken to be behind, as in a file.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from gridcep.fleet import faults
from gridcep.fleet.course import Course
from gridcep.fleet.devices import AHEAD, BEHIND, LEAP, TOLD_AHEAD, Heard, Longs
from gridcep.fleet.folds import Folds
from gridcep.fleet.hearing import LEAPT
from gridcep.fleet.identity import ANONYMOUS, Events, Identities, Identity
from gridcep.fleet.newcomers import Newcomers
from gridcep.fleet.news import PATIENCE, Teller
from gridcep.fleet.pace import Pace
from gridcep.fleet.votes import Votes
from gridcep.model.events import times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.model.types import TIMESTAMP
from gridcep.node.clocks import IN_STEP, Clocks, DeviceTimes
from gridcep.plan.basic import Source
from gridcep.plan.devices import DeviceKey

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


class Fleet:
    """`idle` is None where the server's clock must not move time, and `clock` where there is no server."""

    def __init__(self) -> None:
        self.idle: int | None = None
        self.promise = BEGINNING
        # For each lane, the time of its latest event.
        self.edges: dict[str, int] = {}
        self._course, self._pace, self._votes = Course(), Pace(), Votes()
        self._identities, self._folds = Identities(), Folds()
        # By key.
        self._newcomers: dict[str, Newcomers] = {}
        self._news: list[DeviceTimes] = []
        self._faults: list[dict[str, Any]] = []
        # The devices whose clocks the end of this step will judge.
        self._unjudged: list[tuple[Identity, Longs]] = []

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
        if self._course.level > BEGINNING:
            self._votes.skip_start()

    def receive(self, events: Events, clock: int | None, watermark: int) -> None:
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
            self._pace.receive(own, voters.devices.time[own.slots], clock, self.idle or SECOND)
        course.events += len(moments)
        # Small steps in order move the fleet's time without a ballot.
        is_smooth = course.in_order and is_varied and course.reach(moments) >= self.edges[events.lane]
        spacing = len(voters.devices) // _BALLOT_SHARE * (_BALLOT_SHARE if is_smooth else 1)
        is_due = course.events - self._votes.held_at > spacing
        if clock is not None and (is_due := is_due or clock - course.judged_at >= SECOND):
            course.judged_at = clock
            self._pace.judge(voters.devices, lateness, self.idle or SECOND)
        if self.live:
            assert clock is not None
            self._follow_clock(moments, clock)
        elif not course.in_order:
            # The watermark may have followed another stream.
            course.level = max(course.level, floor if watermark > BEGINNING else BEGINNING)
        course.measure_disorder(moments)
        for identity, own in heard:
            self._place(identity, own, clock)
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
        self._judge_clocks(clock)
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
            name: own.save() for name, own in self._newcomers.items() if name in self._identities.all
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
        self._course, self._pace = Course(**state["course"]), Pace(**state["pace"])
        self._votes, self.promise, self.edges = Votes(**state["votes"]), state["promise"], state["edges"]
        self._identities.restore(state["identities"])
        self._folds = Folds(state["folds"])
        for name, table in state["newcomers"].items():
            if (own := self._identities.all.get(name)) and len(own.devices):
                self._newcomers[name] = Newcomers(own.devices.keys)
                self._newcomers[name].load(table)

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
                wary = self._is_wary(identity)
                may_leap = (wary or len(devices) > 2) and present > BEGINNING and self._is_clock_time
                heard = devices.receive(
                    slots,
                    times(events.batch),
                    clock or 0,
                    course.events,
                    self._source.lateness,
                    present if may_leap else FOREVER,
                    wary=wary,
                )
                if not identity.is_no_device(events):
                    found.append((identity, heard))
                    continue
                identities.give_up(identity)
                self._newcomers.pop(identity.name, None)
                if identity.wanted:
                    self._teller().withdraw(identity)
        return found

    def _is_wary(self, identity: Identity) -> bool:
        """Whether a key may be that of a feeder, where one fast meter must not speak for the others."""
        has_cause = not self.in_order or identity is not self._identities.voters()
        return self.live and identity.wanted and not identity.certain and has_cause

    def _present(self, clock: int | None) -> int:
        """The time of a device that is in step."""
        return clock + self._pace.skew if self.live and clock is not None else self._course.level

    def _place(self, identity: Identity, heard: Heard, clock: int | None) -> None:
        """Sets the lags of the devices of a batch, and tells the units."""
        devices, course, slots = identity.devices, self._course, heard.slots
        present, is_new = self._present(clock), heard.before == BEGINNING
        devices.flags[slots] &= 255 ^ TOLD_AHEAD
        if self.live:
            devices.lag[slots] = present - devices.time[slots]
        elif present > BEGINNING:
            lags = present - devices.time[slots]
            is_fast = is_new & (lags < -IN_STEP) & (len(devices) > 2)
            lags = np.where(is_fast, lags, np.maximum(lags, devices.lag[slots]))
            devices.lag[slots] = np.minimum(lags, 0) if course.in_order else lags
        if is_new.any():
            newcomers = self._newcomers.setdefault(identity.name, Newcomers(devices.keys))
            newcomers.add(slots[is_new], heard.first[is_new])
            if identity is self._identities.voters():
                self._votes.joined += int(is_new.sum())
                self._votes.joined_behind += int((heard.first[is_new] < present - IN_STEP).sum())
        if self.live:
            self._unjudged.append((identity, slots))
        elif not course.in_order and present > BEGINNING:
            # A lag that has yet to be measured anew would still show a backlog that has been caught up.
            self._name_faults(
                identity, slots[(devices.time[slots] < present) | (devices.lag[slots] <= 0)], False
            )
        if identity.wanted:
            believed = heard.last > BEGINNING
            if not believed.all() or (devices.flags[slots] & LEAPT).any():
                self._teller().tell(identity, slots[believed], heard.top[believed], heard.last[believed])
                self._retell(identity, slots[devices.flags[slots] & LEAPT != 0])
            else:
                self._teller().tell(identity, slots, heard.top, heard.last)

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
        if course.in_order and is_varied:
            course.level = course.reach(moments)

    def _count_votes(self, voters: Identity) -> None:
        course, votes = self._course, self._votes
        if (newcomers := self._newcomers.get(voters.name)) and not votes.trusts_newcomers:
            self._take_in_newcomers(
                votes.level_with_newcomers(voters.devices, course.level, *newcomers.listed())
            )
        self._newcomers.clear()
        votes.held_at = course.events
        before, level = course.level, votes.count(voters.devices, in_order=course.in_order)
        if self._is_starting():
            # What the first speakers claimed can be taken back as far as no rule has been told of it.
            before = min(before, max(level, course.serial + IN_STEP))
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

    def _disorder(self) -> int:
        course = self._course
        if self._source.lateness or not self._is_clock_time or self._source.time_column is None:
            return 0
        if self.live and not course.in_order and self._is_starting():
            return IN_STEP
        return course.allowance()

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

    def _judge_clocks(self, clock: int | None) -> None:
        """While the server itself is behind, events are old through no fault of their devices."""
        wall, unjudged, self._unjudged = self._pace.wall, self._unjudged, []
        for identity, slots in unjudged:
            devices = identity.devices
            if clock is None or wall == BEGINNING or clock - wall <= SECOND:
                # A fleet that is a little behind the server may just be delayed, and some less than others.
                is_delayed = -LEAP - self._source.lateness < self._pace.skew < 0
                is_early = devices.time[slots] > devices.heard[slots] + IN_STEP
                self._name_faults(identity, slots, is_early | (not is_delayed))
            else:
                unnamed = slots[devices.flags[slots] & (AHEAD | BEHIND) == 0]
                self._name_faults(identity, unnamed, devices.time[unnamed] > clock + IN_STEP, clock - wall)

    def _name_faults(self, identity: Identity, slots: Longs, may_be_ahead: Any, backlog: int = 0) -> None:
        source = self._source
        if identity is self._identities.voters() and identity.name != ANONYMOUS and self._is_clock_time:
            self._faults += faults.changes(
                identity.devices, slots, may_be_ahead, source.lateness + source.delivered + backlog
            )

    def _tell_all(self, clock: int | None) -> None:
        for identity in self._identities.all.values():
            devices, slots = identity.devices, identity.devices.known()
            if self.live and clock is not None:
                devices.lag[slots] = self._pace.skew - (devices.time[slots] - devices.heard[slots])
                self._unjudged.append((identity, slots))
            self._retell(identity, slots)

    def _retell(self, identity: Identity, slots: Longs) -> None:
        if identity.wanted and len(slots):
            self._teller().retell(identity, slots, wary=self._is_wary(identity))

    def _teller(self) -> Teller:
        return Teller(self._news, self._course, self._pace, self._votes, self._source.lateness, self.idle)
