"""What the controller's four phases share."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias

from gridcep.model.time import BEGINNING, SECOND
from gridcep.plan.agent import Agent
from gridcep.plan.basic import Source
from gridcep.quality.adverts import OFF, PRESUMED, Advert, Configuration, Order, Tuning
from gridcep.quality.gate import TurnSchedule
from gridcep.quality.policies import Demand, Limits

REMEMBERED = 200
_MOST_DOUBLINGS = 6
_HOLD_GROWTH = 3
# In first holds.
_LONGEST_HOLD = 81
_CALM_HOLDS = 4


class Kind(StrEnum):
    """Of control events."""

    UNREACHABLE = "unreachable"
    DEGRADED = "degraded"
    OUT_OF_COVERAGE = "out_of_coverage"
    BATTERY_LOW = "battery_low"
    THRESHOLD_CHANGED = "threshold_changed"
    HEALED = "healed"
    UNCONFIRMED = "unconfirmed"
    JOINED = "joined"
    LEFT = "left"
    SWITCHED = "switched"
    UNMET = "unmet"
    MET = "met"


class Wait(StrEnum):
    START = "start"
    CONFIRMATION = "confirmation"
    FIRST_EVENT = "first event"
    RETRY = "retry"
    RETURN = "return"


# What is waited for, then a stream, a target and a source, of which some may be empty.
Timer: TypeAlias = tuple[Wait, str, str, str]
# A stream and a target.
FeedKey: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class ControlEvent:
    time: int
    source: str | None
    kind: Kind
    query: str | None
    detail: str


@dataclass(frozen=True)
class Switch:
    time: int
    stream: str
    target: str
    old: str | None
    new: str | None
    configuration: str | None
    reason: str


@dataclass
class Distrust:
    """Why a source is not taken at its word for one target."""

    kind: Kind
    cause: str
    # By metric, what was promised and what was measured. The other configurations are scaled alike.
    findings: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass
class Hold:
    """How long a looser threshold, or a new coverage, must last to count. Zero until a choice flaps."""

    micros: int = 0
    # The last event time at which what it guards was changing.
    restless_at: int = BEGINNING

    def lengthen(self, first: int, time: int) -> None:
        self.restless_at = time
        self.micros = min(max(first, _HOLD_GROWTH * self.micros), _LONGEST_HOLD * first)

    def notice_change(self, time: int) -> None:
        """One that comes after a long calm is not held."""
        if time - self.restless_at > _CALM_HOLDS * self.micros:
            self.micros = 0
        self.restless_at = time


@dataclass
class Sensor:
    advert: Advert
    # The last command, which is None if it has to be sent again, and the last that was confirmed.
    ordered: Order | None = None
    command: int = 0
    commanded_at: int = BEGINNING
    confirmed: Order = OFF
    # How long that confirmation took.
    answer_time: int | None = None
    # By its advertised power, up to `metered_at`.
    energy_joules: float = 0.0
    metered_at: int = 0
    battery: float | None = None

    @property
    def power_mw(self) -> float:
        running = self.advert.configurations.get(self.confirmed.configuration or "")
        return 0.0 if running is None else running.power_mw

    def energy_at(self, time: int) -> float:
        return self.energy_joules + self.power_mw / 1000 * max(0, time - self.metered_at) / SECOND

    def meter(self, time: int) -> None:
        self.energy_joules, self.metered_at = self.energy_at(time), time


@dataclass
class Feed:
    """One target of one stream. One source serves it, for all the queries that read the stream."""

    stream: str
    target: str
    lane: TurnSchedule = field(default_factory=TurnSchedule)
    # The source and configuration that it has or is about to get, and why.
    choice: tuple[str, str] | None = None
    reason: str = ""
    # By query: the thresholds now, those that sources are chosen by, and since when these could be looser.
    limits: dict[str, Limits] = field(default_factory=dict)
    held_limits: dict[str, Limits] = field(default_factory=dict)
    looser_since: dict[str, int] = field(default_factory=dict)
    announced_limits: dict[str, Limits] = field(default_factory=dict)
    # Whether its position is known, and whether that is out of date.
    located: bool = False
    lost: bool = False
    # Of the sources with limited coverage: since when each covers it, and those that are relied on to.
    covered_since: dict[str, int] = field(default_factory=dict)
    covered_by: list[str] = field(default_factory=list)
    threshold_hold: Hold = field(default_factory=Hold)
    coverage_holds: dict[str, Hold] = field(default_factory=dict)
    earlier_choice: tuple[str, str] | None = None
    chosen_at: int = BEGINNING
    # The source whose coverage it was leaving at that choice.
    left_edge_of: str | None = None
    measured: dict[str, float] = field(default_factory=dict)
    # The metrics on which the source that serves it falls short of its promise, and since when.
    lapses: list[str] = field(default_factory=list)
    degraded_since: int | None = None
    distrust: dict[str, Distrust] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    # By query, the spans of event time in which its input was below quality.
    below: dict[str, list[tuple[int, int]]] = field(default_factory=dict)

    @property
    def key(self) -> FeedKey:
        return self.stream, self.target

    @property
    def owner(self) -> str | None:
        return self.lane.turn.source

    @property
    def label(self) -> str:
        return self.target or self.stream

    def believed(self, source: str, configuration: Configuration) -> dict[str, float]:
        metrics = PRESUMED | configuration.metrics
        if (distrust := self.distrust.get(source)) is not None:
            for metric, (promised, measured) in distrust.findings.items():
                own = metrics.get(metric, promised)
                metrics[metric] = measured if own == promised or not promised else own * measured / promised
        return metrics


@dataclass
class Stream:
    """A stream that has an agent. Its feeds are state; the rest follows from the plan and the sensors."""

    source: Source
    agent: Agent
    demands: list[Demand]
    key: str | None = None
    sensors: dict[str, Sensor] = field(default_factory=dict)
    feeds: dict[str, Feed] = field(default_factory=dict)
    lanes: dict[str, TurnSchedule] = field(default_factory=dict)
    # The sources that name each target, and under None those that take any.
    observers: dict[str | None, dict[str, Sensor]] = field(default_factory=dict)

    def candidates(self, target: str) -> Iterator[Sensor]:
        yield from self.observers.get(target, {}).values()
        yield from self.observers.get(None, {}).values()

    def feeds_of(self, advert: Advert) -> list[Feed]:
        if advert.targets is None:
            return list(self.feeds.values())
        return [self.feeds[target] for target in advert.targets]


@dataclass
class Knowledge:
    tuning: Tuning
    now: int = 0
    streams: dict[str, Stream] = field(default_factory=dict)
    sensors: dict[str, Sensor] = field(default_factory=dict)
    timers: dict[Timer, int] = field(default_factory=dict)
    # The feeds to think about again, and the sources whose orders may be out of date. Dicts keep an order.
    changed: dict[FeedKey, None] = field(default_factory=dict)
    unsettled: dict[str, None] = field(default_factory=dict)
    events: deque[ControlEvent] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    switches: deque[Switch] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    unreported: list[ControlEvent] = field(default_factory=list)
    switch_count: int = 0

    def feed(self, key: FeedKey) -> Feed:
        return self.streams[key[0]].feeds[key[1]]

    def touch(self, feed: Feed) -> None:
        self.changed[feed.key] = None

    def raise_event(self, kind: Kind, source: str | None, detail: str, query: str | None = None) -> None:
        event = ControlEvent(self.now, source, kind, query, detail)
        self.events.append(event)
        self.unreported.append(event)

    def distrust(self, feed: Feed, source: str, distrust: Distrust) -> None:
        """For a time, which doubles with each new failure as long as another source delivers."""
        if source not in feed.distrust:
            feed.failures[source] = feed.failures.get(source, 0) + 1
        feed.distrust[source] = distrust
        is_dark = feed.owner is None or feed.lost
        doublings = 0 if is_dark else min(feed.failures.get(source, 1) - 1, _MOST_DOUBLINGS)
        self.timers[Wait.RETRY, *feed.key, source] = self.now + (self.tuning.retry << doublings)
        self.touch(feed)

    def trust(self, feed: Feed, source: str) -> None:
        if feed.distrust.pop(source, None) is not None:
            self.timers.pop((Wait.RETRY, *feed.key, source), None)
            self.touch(feed)

    def is_low(self, sensor: Sensor) -> bool:
        return sensor.battery is not None and sensor.battery <= self.tuning.low_battery
