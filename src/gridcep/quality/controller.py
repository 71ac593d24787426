"""The controller: monitor, analyse, plan and execute, over shared knowledge. A driver gives it the time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from gridcep.model.errors import DataError, suggestion
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.plan.agent import Agent
from gridcep.plan.graph import Plan, Query
from gridcep.quality import gate, registry
from gridcep.quality.adverts import Advert, BatteryStatus, Command, Confirmation, Message, Tuning
from gridcep.quality.agents import is_agent, read
from gridcep.quality.analysis import analyse, note_battery
from gridcep.quality.execution import Executor
from gridcep.quality.knowledge import ControlEvent, Feed, Kind, Knowledge, Sensor, Stream, Switch, Timer, Wait
from gridcep.quality.planning import Planner
from gridcep.quality.policies import demands_by_stream
from gridcep.quality.verdicts import Verdicts

_STATE_VERSION = 1


@dataclass
class Totals:
    admitted: int = 0
    # The events of sources whose turn it was not.
    held_back: int = 0
    # Of the sources that have left.
    energy_joules: float = 0.0
    # The queries that have been told that their policy cannot be met.
    told: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Actions:
    commands: list[Command]
    events: list[ControlEvent]


@dataclass
class _Saved:
    version: int
    now: int
    totals: Totals
    statements: dict[str, str]
    sensors: list[Sensor]
    feeds: list[Feed]
    timers: list[tuple[Timer, int]]
    unsettled: list[str]
    events: list[ControlEvent]
    unreported: list[ControlEvent]
    switches: list[Switch]
    switch_count: int
    commands_sent: int


class Controller:
    """`plan` has the agents in it. Their results go to `observe`, and all others through `mark`."""

    def __init__(self, plan: Plan, tuning: Tuning) -> None:
        self.totals = Totals()
        self._tuning = tuning
        # The queries whose verdict may have changed.
        self._doubtful: dict[str, None] = {}
        self._build(plan)

    def receive(self, message: Message, now: int) -> None:
        """Raises DataError, and changes nothing, if the message does not fit."""
        knowledge = self._at(now)
        if isinstance(message, Advert):
            registry.join(knowledge, registry.checked(knowledge, message))
        elif message.source not in knowledge.sensors:
            hint = suggestion(message.source, list(knowledge.sensors)[:1000])
            raise DataError(f'No source "{message.source}" has been advertised.{hint}')
        elif isinstance(message, Confirmation):
            self._executor.confirm(message)
        elif isinstance(message, BatteryStatus):
            note_battery(knowledge, knowledge.sensors[message.source], message.battery)
        else:
            self.totals.energy_joules += registry.leave(knowledge, message.source)

    def gate(self, name: str, batch: Batch, now: int) -> Batch:
        """The events that may enter the engine, with the columns that the agent needs."""
        stream = self._at(now).streams.get(name)
        if stream is None or not batch.num_rows:
            return batch
        passage = gate.admit(batch, stream.source, stream.key, stream.lanes, now)
        self.totals.admitted += passage.batch.num_rows
        self.totals.held_back += batch.num_rows - passage.batch.num_rows
        for target in passage.handed_over:
            feed = stream.feeds[target]
            self._executor.handed_over(feed)
            self.verdicts.review(feed, feed.lane.turn.start)
        for source in sorted(passage.strays):
            self._executor.remind(source)
        return passage.batch

    def observe(self, agent: Query, batch: Batch, now: int = 0) -> None:
        """Without `now`, the time is that of the last call."""
        stream = self._at(now).streams[agent.reads[0]]
        # A reading is as old as the stream's lateness when it comes.
        look_ahead = self._tuning.look_ahead + stream.source.lateness
        for reading in read(stream.agent, batch, stream.demands, look_ahead):
            analyse(self.knowledge, stream, reading)

    def mark(self, query: Query, batch: Batch) -> Batch:
        return self.verdicts.mark(query, batch) if query.marked else batch

    def tick(self, now: int) -> Actions:
        knowledge, executor = self._at(now), self._executor
        ripe = {timer for timer, due in knowledge.timers.items() if due <= knowledge.now}
        for timer in sorted(ripe):
            if knowledge.timers.pop(timer, None) is not None:
                self._expire(timer)
        while knowledge.changed:
            changed, knowledge.changed = knowledge.changed, {}
            moved = self.planner.decide(changed)
            for key in changed | dict.fromkeys(feed.key for feed in moved):
                executor.pursue(knowledge.feed(key))
                self.verdicts.review(knowledge.feed(key))
                self._doubt(knowledge.feed(key))
        executor.command(ripe)
        self._tell_consumers()
        actions = Actions(executor.outbox, knowledge.unreported)
        executor.outbox, knowledge.unreported = [], []
        return actions

    def due(self) -> int | None:
        """When `tick` next has work."""
        knowledge = self.knowledge
        if knowledge.changed or knowledge.unsettled or knowledge.unreported or self._doubtful:
            return knowledge.now
        return min(knowledge.timers.values(), default=None)

    def replan(self, plan: Plan) -> None:
        self._load(plan, self._saved())

    def snapshot(self) -> State:
        state: State = msgspec.to_builtins(self._saved())
        return state

    def restore(self, state: State) -> None:
        if state["version"] > _STATE_VERSION:
            raise DataError("The saved state of the quality controller is from a later gridcep.")
        self._load(self.plan, msgspec.convert(state, _Saved))

    def _at(self, now: int) -> Knowledge:
        self.knowledge.now = max(self.knowledge.now, now)
        return self.knowledge

    def _expire(self, timer: Timer) -> None:
        if timer[0] != Wait.RETURN:
            self._executor.expire(timer)
        elif registry.forget(self.knowledge, feed := self.knowledge.feed(timer[1:3])):
            self.planner.forget(feed.key)
            self.verdicts.forget(feed)
            self._doubt(feed)

    def _doubt(self, feed: Feed) -> None:
        demands = self.knowledge.streams[feed.stream].demands
        self._doubtful |= {demand.query: None for demand in demands if demand.terms}

    def _tell_consumers(self) -> None:
        told = self.totals.told
        for query in self._doubtful:
            if self.verdicts.is_met(query) != (query in told):
                continue
            if (proposal := self.verdicts.proposal(query)) is None:
                told.remove(query)
                self.knowledge.raise_event(Kind.MET, None, "its policy can be met again", query)
            else:
                told.append(query)
                offer = f". Proposal: {proposal.policy or 'no policy'}" if proposal.policy is not None else ""
                self.knowledge.raise_event(Kind.UNMET, None, proposal.cause + offer, query)
        self._doubtful = {}

    def _build(self, plan: Plan) -> None:
        self.plan, self.knowledge = plan, Knowledge(self._tuning)
        queries = [query for query in plan.queries if not is_agent(query)]
        demands = demands_by_stream(plan, queries)
        for query in plan.queries:
            if isinstance(query.stage, Agent):
                source = plan.source(query.reads[0])
                self.knowledge.streams[source.name] = Stream(
                    source, query.stage, demands.get(source.name, [])
                )
        self.planner, self._executor = Planner(self.knowledge), Executor(self.knowledge)
        self.verdicts = Verdicts(self.knowledge, queries)
        self._doubtful = dict.fromkeys(self.verdicts.queries)

    def _saved(self) -> _Saved:
        knowledge = self.knowledge
        return _Saved(
            version=_STATE_VERSION,
            now=knowledge.now,
            totals=self.totals,
            statements={query.name: query.text for query in self.plan.queries},
            sensors=list(knowledge.sensors.values()),
            feeds=[feed for stream in knowledge.streams.values() for feed in stream.feeds.values()],
            timers=list(knowledge.timers.items()),
            unsettled=list(knowledge.unsettled),
            events=list(knowledge.events),
            unreported=knowledge.unreported,
            switches=list(knowledge.switches),
            switch_count=knowledge.switch_count,
            commands_sent=self._executor.commands_sent,
        )

    def _load(self, plan: Plan, saved: _Saved) -> None:
        """What no longer fits the plan is forgotten."""
        self._build(plan)
        knowledge, self.totals = self._at(saved.now), saved.totals
        self.totals.told = [query for query in saved.totals.told if query in self.verdicts.queries]
        self._executor.commands_sent, knowledge.switch_count = saved.commands_sent, saved.switch_count
        knowledge.events += saved.events
        knowledge.switches += saved.switches
        knowledge.unreported = saved.unreported
        unchanged = {query.name for query in plan.queries if saved.statements.get(query.name) == query.text}
        feeds = [feed for feed in saved.feeds if feed.stream in knowledge.streams]
        for feed in feeds:
            registry.add_feed(knowledge.streams[feed.stream], feed, unchanged)
        self._enlist(saved.sensors)
        knowledge.timers = {
            timer: due
            for timer, due in saved.timers
            if (timer[1] in knowledge.streams if timer[1] else timer[3] in knowledge.sensors)
        }
        knowledge.unsettled = dict.fromkeys(saved.unsettled)
        knowledge.changed = dict.fromkeys(feed.key for feed in feeds)

    def _enlist(self, sensors: Sequence[Sensor]) -> None:
        for sensor in sensors:
            try:
                sensor.advert = registry.checked(self.knowledge, sensor.advert)
            except DataError as error:
                self.totals.energy_joules += sensor.energy_at(self.knowledge.now)
                self.knowledge.raise_event(Kind.LEFT, sensor.advert.source, error.message)
            else:
                registry.enlist(self.knowledge, sensor)
