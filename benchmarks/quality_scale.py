"""The controller alone, with many sources and queries. It runs in a process of its own, for its memory."""

import json
import random
import statistics
import time

from gridcep.model.time import SECOND
from gridcep.quality.adverts import Advert, Configuration, Confirmation, Leave, Tuning
from gridcep.quality.agents import with_agents
from gridcep.quality.controller import Controller
from gridcep.sql.compile import compile_plan, parse

SOURCES, QUERIES, STREAMS, TARGETS = 1000, 200, 40, 10
CHANGES = 40


def program(chance: random.Random) -> str:
    streams = [
        f"CREATE STREAM S{n} (ts TIMESTAMP, unit BIGINT, sensor TEXT) TIME ts;" for n in range(STREAMS)
    ]
    queries = [
        f"CREATE STREAM Q{n} AS SELECT unit FROM S{n % STREAMS} QOS priority = {chance.randint(1, 9)} "
        f"QUALITY accuracy < {chance.uniform(1.5, 6):.2f} AND interval <= {chance.choice([1, 2, 5])} SECONDS;"
        for n in range(QUERIES)
    ]
    return "\n".join(streams + queries)


def adverts(chance: random.Random) -> list[Advert]:
    """A source can serve several targets of its stream, and two streams share each energy budget."""
    made = []
    for number in range(SOURCES):
        stream, power, accuracy = number % STREAMS, chance.uniform(100, 1000), chance.uniform(0.5, 3)
        configurations = {
            "fine": Configuration(power, {"accuracy": accuracy, "interval": 1000.0}),
            "saving": Configuration(power / 2, {"accuracy": 2 * accuracy, "interval": 2000.0}),
        }
        targets = tuple(map(str, chance.sample(range(TARGETS), chance.randint(1, 5))))
        limits = {"capacity": chance.randint(2, 4), "budget": f"site{stream // 2}"}
        made.append(Advert(f"s{number}", f"S{stream}", configurations, "unit", targets, **limits))
    return made


def decide(controller: Controller, now: int) -> float:
    started = time.process_time()
    commands = controller.tick(now).commands
    took = time.process_time() - started
    for command in commands:
        controller.receive(Confirmation(command.source, command.number), now)
    return took


def measure() -> dict[str, float]:
    """Each change takes away a source that is in use, so that there is something to decide."""
    import highspy  # noqa: F401  Loading it is no part of a full solve.

    chance = random.Random(0)
    tuning = Tuning(budgets={f"site{n}": 3000.0 for n in range(STREAMS // 2)})
    controller = Controller(with_agents(compile_plan(parse(program(chance)))), tuning)
    for advert in adverts(chance):
        controller.receive(advert, SECOND)
    full, changes = decide(controller, SECOND), []
    for _ in range(CHANGES):
        in_use = [name for name, sensor in controller.knowledge.sensors.items() if sensor.power_mw]
        controller.receive(Leave(chance.choice(in_use)), SECOND)
        changes.append(decide(controller, SECOND))
    return {
        "sources": SOURCES,
        "queries": QUERIES,
        "full_solve_s": full,
        "one_change_s": statistics.mean(changes),
        "slowest_change_s": max(changes),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
