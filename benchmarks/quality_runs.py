"""Runs one strategy in one world through the engine, and scores its alerts against the truth.

Each seed is a person with sensors and noise of their own, so all seeds share a run and nothing else.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from benchmarks.quality_worlds import World
from gridcep.connectors.topology.network import parse_topology
from gridcep.model.events import SEQ, TIME, Batch, times
from gridcep.model.time import SECOND, parse_moment
from gridcep.placement.application import place_application
from gridcep.plan.graph import Plan, Query
from gridcep.quality.adverts import Advert, Configuration, Tuning
from gridcep.quality.models import Setup
from gridcep.runtime.job import run_embedded
from gridcep.runtime.sensors import supervised_plan
from gridcep.runtime.timeline import Arrival
from gridcep.simulation.sensing import Sensing
from gridcep.sql.compile import compile_plan, parse

START = parse_moment("2026-01-01T00:00:00")
_STREAMS = """
CREATE STREAM Location (ts TIMESTAMP, person BIGINT, sensor TEXT, x DOUBLE, y DOUBLE) TIME ts;
CREATE STREAM Admitted AS SELECT person, sensor FROM Location;
"""


@dataclass(frozen=True)
class Score:
    """Means over the seeds. An alert is one query's result for one second."""

    # In joules.
    energy: float
    detected: float
    fp: float
    fn: float
    f_score: float
    # The share of the seconds without an event from a source that meets every policy at the true position.
    off_policy: float
    switches: float


class Tally:
    def __init__(self, world: World, seeds: int) -> None:
        self._world, self._seeds = world, seeds
        self._batches: dict[str, list[Batch]] = defaultdict(list)

    def deliver(self, query: Query, batch: Batch) -> None:
        self._batches[query.name].append(batch)

    def score(self, energy: float) -> Score:
        world = self._world
        truth = np.array([spot.distance(world.track) < spot.radius for spot in world.spots])[:, None]
        alerts = np.array([self._counts(f"Q{number}") for number in range(1, len(world.spots) + 1)])
        hits = ((alerts > 0) & truth).sum(axis=(0, 2))
        # A second alert for the same second is a false one.
        fp, fn = alerts.sum(axis=(0, 2)) - hits, truth.sum() - hits
        used = self._sensors_used()
        accuracy = np.array([*(sensor.accuracy for sensor in world.sensors), np.inf])[used]
        return Score(
            energy=energy,
            detected=float((hits + fp).mean()),
            fp=float(fp.mean()),
            fn=float(fn.mean()),
            f_score=float((2 * hits / (2 * hits + fp + fn)).mean()),
            off_policy=float((accuracy >= world.threshold()).mean()),
            switches=float(np.mean([np.count_nonzero(np.diff(row[row >= 0])) for row in used])),
        )

    def _counts(self, query: str) -> np.ndarray:
        counts = np.zeros((self._seeds, len(self._world.track)), int)
        for batch in self._batches[query]:
            np.add.at(counts, _cells(batch), 1)
        return counts

    def _sensors_used(self) -> np.ndarray:
        numbers = {sensor.name: number for number, sensor in enumerate(self._world.sensors)}
        used = np.full((self._seeds, len(self._world.track)), -1)
        for batch in self._batches["Admitted"]:
            used[_cells(batch)] = [numbers[name.split("-")[0]] for name in batch.column("sensor").to_pylist()]
        return used


def quality_driven(world: World, seeds: int) -> Score:
    """As `gridcep simulate` would, with the controller's defaults. It never sees the truth."""
    adverts, models = [], {}
    for seed in range(seeds):
        for sensor in world.sensors:
            normal = Configuration(sensor.power_mw, {"interval": 1000.0, "accuracy": sensor.accuracy})
            name = f"{sensor.name}-{seed}"
            adverts.append(
                Advert(name, "Location", {"normal": normal}, "person", (str(seed),), sensor.coverage)
            )
            models[name] = sensor.model
    setup = Setup(Tuning(), tuple(adverts), models)
    plan, topology, tally = _plan(world), parse_topology("nodes: [server]"), Tally(world, seeds)
    truth = _events(plan, np.tile(world.track, (seeds, 1, 1)), np.full(len(world.track), "truth"))
    plan = supervised_plan(plan, setup)
    sensing = Sensing(plan, setup, tally.deliver)
    sensing.simulator(topology, place_application(plan, topology))
    # Up to the end of the last second, as for the baselines.
    sensing.run([[truth]], until=START + len(world.track) * SECOND - 1)
    return tally.score(sum(sensor.energy_joules for sensor in sensing.fleet.sensors.values()) / seeds)


def baseline(world: World, seeds: int, chosen: np.ndarray) -> Score:
    """`chosen` has the sensor of each second. It switches at once, and for nothing."""
    deviation = np.array([sensor.accuracy for sensor in world.sensors])[chosen] / np.sqrt(2)
    noise = np.array([np.random.default_rng(seed).normal(size=world.track.shape) for seed in range(seeds)])
    plan, tally = _plan(world), Tally(world, seeds)
    names = np.array([sensor.name for sensor in world.sensors])[chosen]
    run_embedded(
        plan, iter([[_events(plan, world.track + noise * deviation[:, None], names)]]), tally.deliver
    )
    return tally.score(energy_of(world, chosen))


def most_accurate(world: World) -> np.ndarray:
    """ODA. Of equally accurate sources it takes the cheaper."""
    return _first(world.available(), [(sensor.accuracy, sensor.power_mw) for sensor in world.sensors])


def least_energy(world: World) -> np.ndarray:
    """ODE."""
    return _first(world.available(), [sensor.power_mw for sensor in world.sensors])


def least_feasible(world: World) -> np.ndarray:
    """With hindsight: at each second the cheapest source that meets every policy at the true position."""
    meets = np.array([sensor.accuracy for sensor in world.sensors]) < world.threshold()[:, None]
    return _first(world.available() & meets, [sensor.power_mw for sensor in world.sensors])


def energy_of(world: World, chosen: np.ndarray) -> float:
    return float(np.array([sensor.power_mw for sensor in world.sensors])[chosen].sum() / 1000)


def _first(allowed: np.ndarray, ranks: list) -> np.ndarray:
    assert allowed.any(axis=1).all()
    order = np.array(sorted(range(len(ranks)), key=ranks.__getitem__))
    return order[allowed[:, order].argmax(axis=1)]


def _plan(world: World) -> Plan:
    queries = (spot.sql(f"Q{number}") for number, spot in enumerate(world.spots, 1))
    return compile_plan(parse(_STREAMS + "\n".join(queries)))


def _events(plan: Plan, positions: np.ndarray, sensors: np.ndarray) -> Arrival:
    """`positions` goes by seed, second and axis."""
    source, (seeds, seconds, _) = plan.source("Location"), positions.shape
    time = np.repeat(START + np.arange(seconds) * SECOND, seeds)
    columns = {"ts": time, "person": np.tile(np.arange(seeds), seconds), "sensor": np.repeat(sensors, seeds)}
    columns |= {"x": positions[:, :, 0].T.ravel(), "y": positions[:, :, 1].T.ravel()}
    columns |= {TIME: time, SEQ: np.arange(len(time))}
    return Arrival(source, pa.RecordBatch.from_pydict(columns, schema=source.input_schema), int(time[-1]))


def _cells(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(batch.column("person")), (times(batch) - START) // SECOND
