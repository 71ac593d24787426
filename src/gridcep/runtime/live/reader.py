"""The first half of a step: from what the sources have brought to events, and to how far time has come.

A server has one. So has each node of a cluster that reads a live input.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from gridcep.connectors.live.contract import Delivery, Position
from gridcep.fleet.fleet import Tick
from gridcep.fleet.news import PATIENCE
from gridcep.model.events import is_hidden
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND, SECOND
from gridcep.node.clocks import IN_STEP, Clocks
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.live.inputs import Input
from gridcep.runtime.live.intake import Admission, Intake
from gridcep.runtime.live.plans import stream_terms
from gridcep.runtime.live.records import Arrival, Step
from gridcep.runtime.live.watermarks import Timing, WatermarkGenerator

POSTED = "http"
TICK = 50 * MILLISECOND
# A longer gap between two steps means that the process was suspended or the clock was set.
_LONGEST_GAP = 5 * SECOND

Polled = Sequence[tuple[Input, Delivery]]


class Waiting(NamedTuple):
    """The earliest time that a rule further on waits for, and the furthest that others have brought it."""

    deadline: int = FOREVER
    lead: int = BEGINNING
    # The earliest time on the server's clock that it waits for.
    wakeup: int = FOREVER

    @staticmethod
    def of(deadline: int | None, lead: int, wakeup: int | None) -> "Waiting":
        return Waiting(FOREVER if deadline is None else deadline, lead, FOREVER if wakeup is None else wakeup)

    def after(self, time: int) -> "Waiting":
        return self if self.deadline > time else self._replace(deadline=FOREVER)

    def joined(self, other: "Waiting") -> "Waiting":
        return Waiting(
            min(self.deadline, other.deadline), max(self.lead, other.lead), min(self.wakeup, other.wakeup)
        )


class Deadlines(Protocol):
    """What the rules wait for. It is asked only at a tick."""

    def deadline(self) -> int | None: ...

    def wakeup(self) -> int | None: ...


class Reader:
    def __init__(self, timing: Timing) -> None:
        self.generator = WatermarkGenerator(timing)
        self.intakes: dict[str, Intake] = {}
        self.positions: dict[str, Position] = {}
        # If other nodes read streams too: by stream, what the rules wait for.
        self.waits: Callable[[], Mapping[str, Waiting]] | None = None
        # The streams that it counts, and that readers on other nodes read.
        self.elsewhere: set[str] = set()
        self._stepped_at: int | None = None
        self._ticked_at = BEGINNING
        # For each stream that has fallen behind those it meets on other nodes, since when.
        self._behind_since: dict[str, int] = {}
        self._drifted: list[str] = []

    def declare(self, plan: Plan, sources: Mapping[str, Source]) -> None:
        """The streams that it reads, by name in lower case. Those that it knew keep their state."""
        self.generator.follow(stream_terms(plan, sources))
        self.intakes = {
            name: self.intakes.get(name) or Intake(source, plan.timezone, self.generator)
            for name, source in sources.items()
        }
        for name, source in sources.items():
            self.intakes[name].declare(source, plan.timezone)

    def decide(
        self, inputs: Sequence[Input], polled: Polled, arrivals: list[Arrival], clock: int, rules: Deadlines
    ) -> tuple[Step, list[Admission], dict[str, Clocks]]:
        """Nothing leaves the process yet."""
        admissions = [self.admit(arrival, clock) for arrival in arrivals]
        self._observe(inputs, polled, clock)
        if is_tick := not 0 <= clock - self._ticked_at < TICK:
            self._ticked_at = clock
        ticks = self._ticks(arrivals, clock, rules if is_tick else None)
        clocks = self.follow_fleets(ticks, arrivals, clock)
        # Only at a tick does quiet move a watermark.
        moved = self.generator.watermarks(clock, rules.deadline() if is_tick else None)
        if self.waits is not None:
            self._follow_other_nodes(moved, self.waits, clock)
        return Step(clock, arrivals, moved, ticks), admissions, clocks

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        if is_hidden(arrival.stream):
            return Admission(arrival, clock)
        return self.intakes[arrival.stream.casefold()].admit(arrival, clock)

    def follow_fleets(
        self, ticks: Mapping[str, Tick], arrivals: Sequence[Arrival], clock: int
    ) -> dict[str, Clocks]:
        heard = {arrival.stream.casefold() for arrival in arrivals} & self.generator.fleets.keys()
        heard -= self.elsewhere
        return self.generator.follow_fleets({name: Tick() for name in sorted(heard)} | dict(ticks), clock)

    def note_positions(self, step: Step) -> None:
        for arrival in step.arrivals:
            self.positions.setdefault(arrival.input, {}).update(arrival.progress)

    def _observe(self, inputs: Sequence[Input], polled: Polled, clock: int) -> None:
        generator = self.generator
        if self._stepped_at is not None and not 0 <= clock - self._stepped_at <= _LONGEST_GAP:
            generator.interrupt()
        self._stepped_at = clock
        deliveries = {each.key: got for each, got in polled}
        unfed = self.intakes.keys() - self.elsewhere
        for each in inputs:
            if not (is_hidden(each.stream) or each.stream.casefold() in self.elsewhere):
                unfed.discard(each.stream.casefold())
                got = deliveries.get(each.key) or Delivery()
                generator.observe(each.stream.casefold(), each.key, got.caught_up, clock, got.age)
                if not each.source.connected:
                    generator.lose_touch(each.stream.casefold())
        for stream in unfed:
            generator.observe(stream, POSTED, {"": True}, clock)

    def _ticks(self, arrivals: list[Arrival], clock: int, rules: Deadlines | None) -> dict[str, Tick]:
        """For the streams that have news, and those that they meet; for all if a rule waits for the clock."""
        generator = self.generator
        ticks = {name: tick for name, tick in generator.ticks(clock).items() if name not in self.elsewhere}
        # An event waits for news from every node that reads its stream, so a quiet one must send some.
        drifted, self._drifted = self._drifted, []
        if rules is not None and generator.needs_step(ticks, clock, rules.wakeup()):
            return ticks
        heard = {arrival.stream.casefold() for arrival in arrivals} & ticks.keys()
        wanted = heard.union(drifted, *map(generator.peers, heard))
        return {name: tick for name, tick in ticks.items() if name in wanted}

    def _follow_other_nodes(
        self, moved: dict[str, int], waits: Callable[[], Mapping[str, Waiting]], clock: int
    ) -> None:
        """A quiet stream also follows those that it meets on other nodes, or it would hold them back."""
        generator, idle = self.generator, self.generator.timing.idle
        quiet = {name: generator.quiet(name, clock) for name in self.intakes}
        behind_since, self._behind_since = self._behind_since, {}
        if idle is None or all(micros < idle for micros in quiet.values()):
            return
        for name, (deadline, lead, _) in waits().items():
            own = moved.get(name, generator.watermark(name)) if quiet.get(name, 0) >= idle else lead
            if not own < deadline <= lead:
                continue
            since = self._behind_since[name] = behind_since.get(name, clock)
            is_prompt = abs(clock - lead) <= IN_STEP + idle and not any(
                self._has_old_events(each, clock) for each in (name, *generator.peers(name))
            )
            if is_prompt or clock - since >= PATIENCE * idle:
                time = min(lead, clock - idle - self.intakes[name].source.lateness)
                if time >= deadline:
                    moved[name] = time
        self._drifted = [name for name in moved if quiet[name] >= idle]

    def _has_old_events(self, stream: str, clock: int) -> bool:
        """Of a backlog, or of slow clocks that are not yet known as such. Their times would jump too."""
        fleet = self.generator.fleets.get(stream)
        if fleet is None or fleet.live or not fleet.edges or not fleet.in_order:
            return False
        age = clock - self.generator.quiet(stream, clock) - max(fleet.edges.values())
        return age > IN_STEP + self.intakes[stream].source.lateness


def arrivals_of(inputs: Sequence[Input], polled: Polled) -> list[Arrival]:
    counts = Counter(each.stream for each in inputs)
    return [
        Arrival(
            each.stream,
            each.key,
            each.label,
            list(got.messages),
            got.progress,
            got.redelivered,
            spread=counts[each.stream] > 1 or len(got.caught_up) > 1,
        )
        for each, got in polled
        if got.is_eventful
    ]
