"""The quality controller beside a live server. Sources are heard on one channel and commanded on another."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import msgspec

from gridcep.connectors.sensors import read_message
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import QUALITY_EVENTS, Batch, is_hidden, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver, built_in_events
from gridcep.node.incidents import Incidents
from gridcep.node.unit import Unit
from gridcep.plan.graph import Plan, Query
from gridcep.quality.adverts import Advert, Command, Leave, Message
from gridcep.quality.agents import is_agent, with_agents
from gridcep.quality.controller import Controller
from gridcep.quality.gate import sensor_column
from gridcep.quality.knowledge import ControlEvent, Kind
from gridcep.quality.models import Setup
from gridcep.quality.status import describe
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.contract import Engine, MakeEngine, Paced, Publish
from gridcep.runtime.sensors import advertise, quality_events

SENSORS = "$sensors"
COMMANDS = "$commands"

_log = logging.getLogger(__name__)
_LOG_LEVELS = {Kind.THRESHOLD_CHANGED: logging.DEBUG, Kind.JOINED: logging.DEBUG, Kind.UNMET: logging.WARNING}


class Supervision:
    """The server's supervisor. Give the server `engine_maker(...)` too, which puts the agents in its plan."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # Called on the server's thread with the commands of each step.
        self.listeners: list[Callable[[Sequence[Command]], None]] = []
        # The sources of the topology file that the controller has taken, and whether that may be out of date.
        self._listed: dict[str, Advert] = {}
        self._must_list = True

    def check(self, plan: Plan) -> None:
        """Raises ProgramError if a source of the topology file does not fit."""
        controller = Controller(self.planned(plan), self.setup.tuning)
        advertise(controller, self.setup, self.setup.adverts, 0)
        for advert in self.setup.adverts:
            if cause := _unnamed(controller, advert):
                raise ProgramError(cause, self.setup.places.get(advert.source))

    def planned(self, plan: Plan) -> Plan:
        return with_agents(plan, [advert.stream for advert in self.setup.adverts])

    def engine_maker(self, make_engine: MakeEngine) -> MakeEngine:
        def make(plan: Plan, deliver: Deliver) -> Engine:
            self.controller = Controller(self.planned(plan), self.setup.tuning)
            self._engine = _WithAgents(self, make_engine, deliver)
            return self._engine

        return make

    def attach(self, plan: Plan, engine: Engine, publish: Publish) -> None:
        self._publish = publish
        self._must_list = True

    def receive(self, channel: str, message: dict[str, Any], clock: int) -> None:
        if channel.casefold() != SENSORS:
            raise DataError(f"Sources are heard on {SENSORS}, not on {channel}.")
        self._list(clock)
        self._hear(read_message(message), clock)

    def gate(self, source: str, batch: Batch, clock: int) -> Batch:
        self._list(clock)
        return self.controller.gate(self.controller.plan.source(source).name, batch, clock)

    def tick(self, clock: int) -> None:
        self._list(clock)
        actions = self.controller.tick(clock)
        if actions.commands:
            self._publish(COMMANDS, [command.to_json() for command in actions.commands])
            for listener in self.listeners:
                listener(actions.commands)
        if actions.events:
            self._engine.report_control(quality_events(actions), clock)
        for event in actions.events:
            _log.log(_LOG_LEVELS.get(event.kind, logging.INFO), "%s", _sentence(event))

    def due(self) -> int | None:
        return 0 if self._must_list else self.controller.due()

    def snapshot(self) -> State:
        return {
            "controller": self.controller.snapshot(),
            "listed": msgspec.to_builtins(self._listed),
            "reported": [self._engine.reported, self._engine.time],
        }

    def restore(self, state: State) -> None:
        self.controller.restore(state["controller"])
        self._listed = msgspec.convert(state["listed"], dict[str, Advert])
        self._engine.reported, self._engine.time = state["reported"]

    def status(self) -> dict[str, Any]:
        return describe(self.controller)

    def _hear(self, message: Message, clock: int) -> None:
        if isinstance(message, Advert) and (cause := _unnamed(self.controller, message)):
            raise DataError(cause)
        self.controller.receive(message, clock)

    def _list(self, clock: int) -> None:
        """What a source has said since counts until its entry in the file changes."""
        if not self._must_list:
            return
        self._must_list = False
        written = {advert.source: advert for advert in self.setup.adverts}
        for name in [name for name in self._listed if name not in written]:
            del self._listed[name]
            if name in self.controller.knowledge.sensors:
                self._hear(Leave(name), clock)
        for name, advert in written.items():
            if self._listed.get(name) != advert:
                try:
                    self._hear(advert, clock)
                    self._listed[name] = advert
                except DataError as error:
                    _log.warning("The source %s does not fit the rules. %s", name, error)


class _WithAgents:
    """A `Paced` engine whose agents report to the controller, and are hidden from the server."""

    def __init__(self, supervision: Supervision, make_engine: MakeEngine, deliver: Deliver) -> None:
        self._supervision, self._controller, self._deliver = supervision, supervision.controller, deliver
        self.inner = make_engine(self._controller.plan, self._receive)
        self.watch = self.inner.watch
        # How many control events have been reported, and the latest time of any stream.
        self.reported, self.time = 0, BEGINNING

    @property
    def backlog(self) -> int:
        return self.inner.backlog

    def push(self, source: str, batch: Batch) -> None:
        if batch.num_rows:
            self.time = max(self.time, int(times(batch).max()))
            self.inner.push(source, batch)

    def advance(self, source: str, watermark: int) -> None:
        if watermark < FOREVER:
            self.time = max(self.time, watermark)
        self.inner.advance(source, watermark)

    def report_control(self, rows: Sequence[Mapping[str, Any]], clock: int) -> None:
        for source in self._controller.plan.sources:
            if source.name == QUALITY_EVENTS:
                self.push(source.name, built_in_events(source, rows, max(clock, self.time), self.reported))
                self.reported += len(rows)

    def run(self) -> None:
        self.inner.run()

    def run_for(self, micros: int) -> bool:
        return cast(Paced, self.inner).run_for(micros)

    def waiting(self, source: str) -> int:
        return cast(Paced, self.inner).waiting(source)

    def deadline(self) -> int | None:
        return self.inner.deadline()

    def tell(self, source: str, clocks: Clocks) -> None:
        self.inner.tell(source, clocks)

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self.inner.report(stream, rows)

    def wakeup(self) -> int | None:
        return self.inner.wakeup()

    def incidents(self) -> Incidents:
        return self.inner.incidents()

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        self.inner.guard(before_step)

    def revive(self) -> None:
        self.inner.revive()

    def snapshot(self) -> State:
        return self.inner.snapshot()

    def restore(self, state: State) -> Changes:
        return _without_agents(self.inner.restore(state))

    def replan(self, plan: Plan) -> Changes:
        plan = self._supervision.planned(plan)
        changes = self.inner.replan(plan)
        self._controller.replan(plan)
        return _without_agents(changes)

    def status(self) -> dict[str, Any]:
        status = self.inner.status()
        return status | {"streams": {k: v for k, v in status["streams"].items() if not is_hidden(k)}}

    def _receive(self, query: Query, batch: Batch) -> None:
        if is_agent(query):
            self._controller.observe(query, batch)
        else:
            self._deliver(query, self._controller.mark(query, batch))


def _without_agents(changes: Changes) -> Changes:
    return replace(
        changes, **{k: tuple(n for n in names if not is_hidden(n)) for k, names in vars(changes).items()}
    )


def _unnamed(controller: Controller, advert: Advert) -> str | None:
    """Why the gate could not tell this source's events from those of others."""
    for name, stream in controller.knowledge.streams.items():
        if name.casefold() == advert.stream.casefold() and sensor_column(stream.source) is None:
            return f'The events of {name} must name their source. Declare a column "sensor TEXT" in it.'
    return None


def _sentence(event: ControlEvent) -> str:
    subject = event.query if event.kind in (Kind.UNMET, Kind.MET) else event.source or "Quality"
    return f"{subject}: {event.kind.replace('_', ' ')}: {event.detail}."
