"""Modelled sensors, which execute commands and observe a true state of the world."""

import math
import random
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from gridcep.model.errors import Place, ProgramError
from gridcep.model.time import FOREVER, HOUR, MILLISECOND, SECOND
from gridcep.model.types import DOUBLE, TEXT
from gridcep.plan.agent import SENSOR
from gridcep.plan.basic import Source
from gridcep.quality.adverts import (
    OFF,
    Advert,
    BatteryStatus,
    Command,
    Configuration,
    Confirmation,
    Message,
    Tuning,
)
from gridcep.quality.gate import find_column, sensor_column
from gridcep.quality.knowledge import Knowledge

Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """How a sensor really behaves. Times count from the start of the run."""

    # The columns that carry its error; None for x and y.
    noisy: tuple[str, ...] | None = None
    # The share of its events that are lost.
    loss: float = 0.0
    # From a command to its confirmation.
    delay: int = 100 * MILLISECOND
    # The energy of a full battery, which its work drains.
    battery_joules: float | None = None
    # Or else the battery's percentage at given times.
    battery_curve: tuple[tuple[int, float], ...] = ()
    # Its error grows by this many times the advertised accuracy for each hour that it is on.
    decay: float = 0.0
    # From `degrades` on its error is `factor` times as large, from `fails` on it is dead; until `recovers`.
    degrades: int = FOREVER
    factor: float = 5.0
    fails: int = FOREVER
    recovers: int = FOREVER
    # After this time those three come round again.
    period: int = FOREVER


@dataclass(frozen=True)
class Setup:
    """The `sensors` section of a topology file."""

    tuning: Tuning = field(default_factory=Tuning)
    adverts: tuple[Advert, ...] = ()
    models: Mapping[str, Model] = field(default_factory=dict)
    # Where each source is written.
    places: Mapping[str, Place] = field(default_factory=dict)


class ModelledSensor:
    """Accuracy is the root mean square of its error, which is Gaussian and new with every event."""

    def __init__(self, advert: Advert, model: Model, stream: Source, start: int, seed: int) -> None:
        self.advert, self.model, self.order = advert, model, OFF
        self.energy_joules = 0.0
        self._start = self._now = start
        self._on_for = 0
        self._chance = random.Random(f"{seed} {advert.source}")
        self._pending: list[tuple[int, Command]] = []
        self._next_sample = FOREVER
        self._reported_battery = advert.battery
        self._was_dead = False
        self._position = find_column(stream, "x"), find_column(stream, "y")
        noisy = [find_column(stream, name) for name in model.noisy] if model.noisy else self._position
        self._noisy = [name for name in noisy if name and stream.schema.field(name).type == DOUBLE]
        self._signature = {SENSOR: advert.source}
        if (named_by := sensor_column(stream)) and stream.schema.field(named_by).type == TEXT:
            self._signature[named_by] = advert.source

    @property
    def battery(self) -> float | None:
        if curve := self.model.battery_curve:
            return curve[max(0, bisect_right(curve, (self._now - self._start, math.inf)) - 1)][1]
        if self.model.battery_joules is None:
            return self.advert.battery
        full = 100.0 if self.advert.battery is None else self.advert.battery
        return max(0.0, full - 100 * self.energy_joules / self.model.battery_joules)

    def receive(self, command: Command, now: int) -> None:
        self._pending.append((now + self.model.delay, command))

    def due(self) -> int:
        moments = [self._next_sample, *(due for due, _ in self._pending[:1])]
        model, age = self.model, self._now - self._start
        changes = (model.fails, model.recovers, model.period)
        moments += [self._now - self._phase + moment for moment in changes if self._phase < moment < FOREVER]
        if (index := bisect_right(model.battery_curve, (age, math.inf))) < len(model.battery_curve):
            moments.append(self._start + model.battery_curve[index][0])
        return min(moments)

    def step(self, now: int, truth: Mapping[str, Row]) -> tuple[list[Message], list[Row]]:
        """`truth` has the state of each target. The events have no time yet."""
        self.meter(now)
        is_dead = self.model.fails <= self._phase < self.model.recovers or self.battery == 0
        commands = [command for due, command in self._pending if due <= now]
        self._pending = self._pending[len(commands) :]
        messages: list[Message] = []
        if is_dead:
            self.order, self._next_sample, self._was_dead = OFF, FOREVER, True
            return [], []
        if self._was_dead:
            self._was_dead = False
            messages.append(replace(self.advert, battery=self.battery))
        for command in commands:
            self._execute(command, now)
            messages.append(Confirmation(self.advert.source, command.number))
        if (battery := self.battery) is not None and math.ceil(battery) != math.ceil(
            self._reported_battery or -1
        ):
            self._reported_battery = battery
            messages.append(BatteryStatus(self.advert.source, battery))
        return messages, self._sample(now, truth) if self._next_sample <= now else []

    def meter(self, now: int) -> None:
        if (configuration := self._configuration) is not None:
            self.energy_joules += configuration.power_mw / 1000 * (now - self._now) / SECOND
            self._on_for += now - self._now
        self._now = now

    @property
    def _phase(self) -> int:
        return (self._now - self._start) % self.model.period

    @property
    def _configuration(self) -> Configuration | None:
        return self.advert.configurations.get(self.order.configuration or "")

    def _execute(self, command: Command, now: int) -> None:
        """It samples at whole multiples of its interval."""
        before, self.order = self.order, command.order
        if (configuration := self._configuration) is None:
            self._next_sample = FOREVER
        elif before.configuration != command.order.configuration:
            self._next_sample = -(-now // configuration.interval) * configuration.interval

    def _sample(self, now: int, truth: Mapping[str, Row]) -> list[Row]:
        configuration, model = self._configuration, self.model
        assert configuration is not None
        self._next_sample = (now // configuration.interval + 1) * configuration.interval
        error = configuration.metrics.get("accuracy", 0.0) * (1 + model.decay * self._on_for / HOUR)
        if model.degrades <= self._phase < model.recovers:
            error *= model.factor
        deviation = error / math.sqrt(len(self._noisy) or 1)
        events = []
        for target in self.order.targets:
            row = truth.get(target)
            if row is not None and self._covers(row) and self._chance.random() >= model.loss:
                noisy = (name for name in self._noisy if row.get(name) is not None)
                events.append(
                    row | {n: self._chance.gauss(row[n], deviation) for n in noisy} | self._signature
                )
        return events

    def _covers(self, row: Row) -> bool:
        x, y = (row.get(name or "") for name in self._position)
        return not self.advert.coverage or (x is not None and y is not None and self.advert.covers((x, y)))


class Fleet:
    """All the modelled sensors, and the latest true state of each target."""

    def __init__(self, sensors: Iterable[ModelledSensor], start: int) -> None:
        self.sensors = {sensor.advert.source: sensor for sensor in sensors}
        self._keys = {sensor.advert.stream: sensor.advert.key for sensor in self.sensors.values()}
        self._truth: dict[str, dict[str, Row]] = {stream: {} for stream in self._keys}
        self._due = dict.fromkeys(self.sensors, start)

    def observes(self, stream: str) -> bool:
        return stream in self._keys

    def learn(self, stream: str, rows: Iterable[Row]) -> None:
        key = self._keys[stream]
        self._truth[stream].update(("" if key is None else str(row.get(key)), row) for row in rows)

    def send(self, commands: Sequence[Command], now: int) -> None:
        for command in commands:
            if (sensor := self.sensors.get(command.source)) is not None:
                sensor.receive(command, now)
                self._due[command.source] = min(self._due[command.source], sensor.due())

    def due(self) -> int:
        return min(self._due.values(), default=FOREVER)

    def step(self, now: int) -> tuple[list[Message], dict[str, list[Row]]]:
        """What the sensors say to the controller, and their events by stream."""
        messages: list[Message] = []
        events: dict[str, list[Row]] = {}
        for name in [name for name, due in self._due.items() if due <= now]:
            sensor = self.sensors[name]
            said, seen = sensor.step(now, self._truth[sensor.advert.stream])
            self._due[name] = sensor.due()
            messages += said
            if seen:
                events.setdefault(sensor.advert.stream, []).extend(seen)
        return messages, events


def fleet_of(setup: Setup, knowledge: Knowledge, start: int, seed: int = 0) -> Fleet:
    """For the sources of `setup`, which the controller must have taken."""
    sensors = []
    for name, model in setup.models.items():
        advert = knowledge.sensors[name].advert
        stream = knowledge.streams[advert.stream].source
        for column in model.noisy or ():
            found = find_column(stream, column)
            if found is None or stream.schema.field(found).type != DOUBLE:
                message = f'To carry noise, "{column}" must be a DOUBLE column of {stream.name}.'
                raise ProgramError(message, setup.places.get(name))
        sensors.append(ModelledSensor(advert, model, stream, start, seed))
    return Fleet(sensors, start)
