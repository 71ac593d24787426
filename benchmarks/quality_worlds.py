"""The worlds of the quality benchmark. The paper gives tables I and II; docs/quality.md explains the rest."""

import csv
import itertools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gridcep.model.time import SECOND
from gridcep.quality.adverts import Circle
from gridcep.quality.models import Model

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "real"
WALKING_SPEED = 1.4


@dataclass(frozen=True)
class Sensor:
    name: str
    power_mw: float
    accuracy: float
    coverage: tuple[Circle, ...] = ()
    model: Model = field(default_factory=Model)


@dataclass(frozen=True)
class Spot:
    """A query. `bands` has the accuracy that it needs below each distance; the last holds beyond too."""

    x: float
    y: float
    radius: float
    bands: tuple[tuple[float, float], ...]

    def distance(self, track: np.ndarray) -> np.ndarray:
        return np.hypot(track[:, 0] - self.x, track[:, 1] - self.y)

    def threshold(self, track: np.ndarray) -> np.ndarray:
        edges, limits = zip(*self.bands, strict=True)
        return np.array(limits)[np.searchsorted(edges[:-1], self.distance(track), side="right")]

    def sql(self, name: str) -> str:
        distance = f"distance(x, y, {self.x}, {self.y})"
        cases = " ".join(f"WHEN {distance} < {edge} THEN {limit}" for edge, limit in self.bands[:-1])
        threshold = f"CASE {cases} ELSE {self.bands[-1][1]} END" if cases else self.bands[-1][1]
        query = f"SELECT person, ts FROM Location WHERE {distance} < {self.radius}"
        return f"CREATE STREAM {name} AS {query} QUALITY accuracy < {threshold};"


@dataclass(frozen=True)
class World:
    # The true position at each second.
    track: np.ndarray
    sensors: tuple[Sensor, ...]
    spots: tuple[Spot, ...]

    def available(self) -> np.ndarray:
        """By second and sensor: whether it covers the target and has any battery."""
        columns = []
        for sensor in self.sensors:
            inside = [np.hypot(*(self.track - (c.x, c.y)).T) <= c.radius for c in sensor.coverage]
            covers = np.any(inside, axis=0) if inside else np.ones(len(self.track), bool)
            columns.append(covers & (self.battery(sensor) > 0))
        return np.column_stack(columns)

    def battery(self, sensor: Sensor) -> np.ndarray:
        times, levels = zip(*(sensor.model.battery_curve or [(0, 100.0)]), strict=True)
        return np.array(levels)[np.searchsorted(times, np.arange(len(self.track)) * SECOND, side="right") - 1]

    def threshold(self) -> np.ndarray:
        return np.min([spot.threshold(self.track) for spot in self.spots], axis=0)


TABLE_II = (
    Spot(60, 185, 70, ((100, 2), (200, 5), (1000, 10))),
    Spot(310, 80, 80, ((50, 3), (1000, 7))),
    Spot(190, 240, 50, ((100, 2), (1000, 5))),
    Spot(370, 200, 60, ((50, 4), (1000, 10))),
    Spot(210, 140, 35, ((20, 2), (50, 3), (1000, 5))),
)


def table_i(**coverage: tuple[Circle, ...]) -> tuple[Sensor, ...]:
    """Each accuracy is the middle of the table's range."""
    table = (
        ("ble", 426, 2.0),
        ("rfid", 375, 1.05),
        ("wifi", 817, 3.0),
        ("camera", 374, 0.5),
        ("lte", 1634, 0.5),
    )
    return tuple(Sensor(*row, coverage.get(row[0], ())) for row in table)


def grid(xs: tuple[float, ...], ys: tuple[float, ...], radius: float) -> tuple[Circle, ...]:
    return tuple(Circle(x, y, radius) for x in xs for y in ys)


def paper_world() -> World:
    """A walk along four input channels of a 420 m by 300 m site, whose anchors stand on regular grids."""
    corners = [(20, 45), (400, 45), (400, 115), (20, 115), (20, 185), (400, 185), (400, 255), (20, 255)]
    along = np.cumsum([0, *itertools.starmap(math.dist, itertools.pairwise(corners))])
    walked = np.arange(0, along[-1], WALKING_SPEED)
    track = np.column_stack([np.interp(walked, along, axis) for axis in zip(*corners, strict=True)])
    sensors = table_i(
        ble=grid((105, 315), (75, 225), 85),
        wifi=grid((70, 210, 350), (75, 225), 75),
        rfid=grid((105, 210, 315), (45, 115, 185, 255), 6.5),
        camera=grid((70, 210, 350), (150,), 45),
    )
    return World(track, sensors, TABLE_II)


def static_world() -> World:
    """Each query asks everywhere for the accuracy that table II gives at the edge of its zone."""
    edges = [float(spot.threshold(np.array([[spot.x + spot.radius, spot.y]]))[0]) for spot in TABLE_II]
    spots = (replace(spot, bands=((1000, limit),)) for spot, limit in zip(TABLE_II, edges, strict=True))
    return replace(paper_world(), spots=tuple(spots))


def real_world() -> World | None:
    """A recorded lap of a room, walked five times, while a recorded battery curve drives the camera."""
    track_file, battery_file = REAL_DATA / "ble_track_rectangular.mbd", REAL_DATA / "qeop_eno_box_battery.csv"
    if not (track_file.exists() and battery_file.exists()):
        return None
    recorded = np.loadtxt(track_file, delimiter=",", usecols=(0, 4, 5))
    recorded = recorded[np.argsort(recorded[:, 0], kind="stable")]
    seconds = np.arange(recorded[0, 0], recorded[-1, 0])
    lap = np.column_stack([np.interp(seconds, recorded[:, 0], recorded[:, axis]) for axis in (1, 2)])
    track = np.tile(lap, (5, 1))
    with battery_file.open(newline="") as stream:
        levels = [float(row["Battery State"]) for row in csv.DictReader(stream) if row["Battery State"]]
    # The records, in their order, are spread evenly over the walk.
    curve = tuple(
        (second * SECOND, levels[second * len(levels) // len(track)]) for second in range(len(track))
    )
    sensors = table_i(rfid=(Circle(12, 4, 6.5),), camera=(Circle(6, 13, 5),))
    sensors = tuple(
        replace(s, model=Model(battery_curve=curve)) if s.name == "camera" else s for s in sensors
    )
    return World(track, sensors, (Spot(6, 13, 3, ((5, 1), (8, 2), (1000, 5))),))
