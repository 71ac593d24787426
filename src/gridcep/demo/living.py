"""A real server, with a feeder that plays into it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gridcep.connectors.sensors import read_sensors
from gridcep.demo.feeder import packaged
from gridcep.demo.gateway import DESCRIPTION, SlowGateway, sleep_for
from gridcep.demo.scenes import CYCLE_SECONDS, TICKS_A_SECOND, Event, events_at, windings
from gridcep.demo.sensors import running_sensors
from gridcep.model.time import MILLISECOND, SECOND
from gridcep.model.topology import Topology
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.supervision import Supervision
from gridcep.runtime.live.watermarks import Timing

_TICK = SECOND // TICKS_A_SECOND
# Covers are rarely opened, and a pattern waits this long for a quiet stream.
_IDLE = 100 * MILLISECOND


def living_rules() -> Rules:
    return Rules("demo.sql", packaged("living.sql"), evidence=True, supervised=True)


class LivingFeeder(Server):
    def __init__(
        self,
        state: Path,
        topology: Topology,
        clock: Callable[[], int] = wall_clock,
        sleep: Callable[[int], None] = sleep_for,
    ) -> None:
        setup = read_sensors(topology)
        assert setup is not None
        models = {name: replace(model, period=CYCLE_SECONDS * SECOND) for name, model in setup.models.items()}
        self._supervision = Supervision(replace(setup, models=models))
        settings = Settings(living_rules(), state, timing=Timing(idle=_IDLE), has_api=True)
        make_engine = self._supervision.engine_maker(partial(SlowGateway, now=clock, sleep=sleep))
        super().__init__(settings, make_engine, self._supervision, clock)
        self._began = self._tick_due = clock()
        self._tick = 0

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        self._began = self._tick_due = self._clock()
        with running_sensors(self, self._supervision, self._truth):
            super().run(on_ready)

    def step(self) -> bool:
        clock = self._clock()
        if clock >= self._tick_due and not self.stopping:
            for stream, events in events_at(self._tick, clock).items():
                if events:
                    self.post(stream, [msgspec.json.encode(event) for event in events])
            self._tick += 1
            # After a pause, as when a laptop has slept, the feeder goes on and does not catch up.
            self._tick_due = max(self._tick_due, clock - SECOND) + _TICK
        return super().step()

    def status_now(self) -> dict[str, Any]:
        return super().status_now() | {"modelled": DESCRIPTION}

    def _truth(self, clock: int) -> dict[str, list[Event]]:
        return {"Winding": windings((clock - self._began) / SECOND)}
