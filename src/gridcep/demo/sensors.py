"""Runs a topology's modelled sensors beside a live server, through the same ways in as real ones."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import msgspec

from gridcep.connectors.sensors import message_to_json
from gridcep.model.time import SECOND, to_datetime
from gridcep.plan.agent import SENSOR
from gridcep.quality.adverts import Command
from gridcep.quality.controller import Controller
from gridcep.quality.models import Row, fleet_of
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.supervision import SENSORS, Supervision
from gridcep.runtime.sensors import advertise

# From the clock to the state of each target, by stream.
Truth = Callable[[int], Mapping[str, Sequence[Row]]]

_LONGEST_SLEEP_SECONDS = 0.2


@contextmanager
def running_sensors(server: Server, supervision: Supervision, truth: Truth) -> Iterator[None]:
    """Enter it after the server, and before the server runs."""
    setup, plan = supervision.setup, supervision.controller.plan
    scratch = Controller(plan, setup.tuning)
    advertise(scratch, setup, setup.adverts, 0)
    fleet = fleet_of(setup, scratch.knowledge, wall_clock())
    commands: queue.SimpleQueue[Sequence[Command]] = queue.SimpleQueue()
    stopping = threading.Event()

    def post(stream: str, objects: Sequence[Row]) -> None:
        if objects:
            server.post(stream, [msgspec.json.encode(each) for each in objects])

    def work() -> None:
        post(SENSORS, [message_to_json(advert) for advert in setup.adverts])
        while not stopping.is_set():
            with suppress(queue.Empty):
                wait = min(max(0, fleet.due() - wall_clock()) / SECOND, _LONGEST_SLEEP_SECONDS)
                fleet.send(commands.get(timeout=wait), wall_clock())
            now = wall_clock()
            for stream, rows in truth(now).items():
                fleet.learn(plan.source(stream).name, rows)
            messages, events = fleet.step(now)
            post(SENSORS, [message_to_json(message) for message in messages])
            for stream, rows in events.items():
                stamp = {plan.source(stream).time_column or "ts": to_datetime(now).isoformat()}
                post(stream, [{k: v for k, v in row.items() if k != SENSOR} | stamp for row in rows])

    supervision.listeners.append(commands.put)
    thread = threading.Thread(target=work, name="gridcep-sensors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        supervision.listeners.remove(commands.put)
