"""Admits the events of exactly one source for each target at any event time.

A target's time is divided into turns. A new turn begins at the first event of the source that is expected,
but after all that has been admitted. So an instant is never served twice, and the old source's events from
before the change still pass when they come late.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, numbers
from gridcep.model.events import Batch, times
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.model.types import BIGINT, BOOLEAN, TEXT
from gridcep.plan.agent import ARRIVED, PROMISED, SENSOR, TARGET, TURN
from gridcep.plan.basic import Source

_REMEMBERED_TURNS = 8
_NOBODY = -1


@dataclass(frozen=True)
class Turn:
    source: str | None
    configuration: str = ""
    interval: int = 0
    start: int = BEGINNING


@dataclass
class TurnSchedule:
    """Which sensor serves one target, and from when."""

    turns: list[Turn] = field(default_factory=lambda: [Turn(None)])
    expected: Turn | None = None
    # The latest time that has been admitted.
    latest: int = BEGINNING
    # The clock at which that was.
    heard_at: int = BEGINNING

    @property
    def turn(self) -> Turn:
        return self.turns[-1]

    def begin(self, turn: Turn, time: int = BEGINNING) -> None:
        start = max(time, self.latest + 1, self.turn.start)
        self.turns = [
            *self.turns[1 - _REMEMBERED_TURNS :],
            Turn(turn.source, turn.configuration, turn.interval, start),
        ]
        self.expected = None


@dataclass(frozen=True)
class Passage:
    # The events that were admitted, with the stamps that an agent needs.
    batch: Batch
    # The targets for which a new turn has begun.
    handed_over: list[str]
    # The sources that sent events and have no turn now.
    strays: set[str]


def sensor_column(stream: Source) -> str | None:
    """The column in which an event names its source."""
    return stream.producer_column or find_column(stream, "sensor")


def find_column(stream: Source, name: str) -> str | None:
    return next((c.name for c in stream.columns if c.name.casefold() == name.casefold()), None)


def admit(
    batch: Batch, stream: Source, key: str | None, lanes: Mapping[str, TurnSchedule], clock: int
) -> Passage:
    """Events of a target without a lane pass as they are. `stream` has the stamps among its columns."""
    named_by = SENSOR if SENSOR in batch.schema.names else sensor_column(stream)
    stamps = {SENSOR: _text(batch, named_by), TARGET: _text(batch, key)}
    sensors, targets = stamps[SENSOR].dictionary_encode(), stamps[TARGET].dictionary_encode()
    names, present = sensors.dictionary.to_pylist(), targets.dictionary.to_pylist()
    sensor, target, time = (
        numbers(sensors.indices.cast(BIGINT)),
        numbers(targets.indices.cast(BIGINT)),
        times(batch),
    )
    codes = {name: code for code, name in enumerate(names)}
    own = [lanes.get(name) for name in present]

    handed_over = []
    for index, lane in enumerate(own):
        if lane is not None and lane.expected is not None and lane.expected.source in codes:
            arrived = time[(target == index) & (sensor == codes[lane.expected.source])]
            if len(arrived):
                lane.begin(lane.expected, BEGINNING if lane.turn.source is None else int(arrived.min()))
                handed_over.append(present[index])

    owner, start, interval = _turns_at(own, codes, target, time)
    passes = (owner == sensor) | np.array([lane is None for lane in own])[target]
    latest = np.full(len(own), BEGINNING)
    np.maximum.at(latest, target[passes], time[passes])
    for lane, reached in zip(own, latest.tolist(), strict=True):
        if lane is not None and reached > lane.latest:
            lane.latest, lane.heard_at = reached, clock

    # An agent keeps times as floats, in which BEGINNING and the moment after it would be one.
    stamps |= {TURN: column(np.maximum(start, 0), BIGINT), PROMISED: column(interval, BIGINT)}
    stamps[ARRIVED] = column(np.full(batch.num_rows, clock), BIGINT)
    schema = stream.input_schema
    arrays = [stamps[name] if name in stamps else batch.column(name) for name in schema.names]
    stamped = pa.RecordBatch.from_arrays(arrays, schema=schema)
    if passes.all():
        return Passage(stamped, handed_over, set())
    strays = {names[code] for code in np.unique(sensor[~passes]).tolist()}
    return Passage(stamped.filter(column(passes, BOOLEAN)), handed_over, strays)


def _text(batch: Batch, name: str | None) -> pa.Array:
    if name is None:
        return pa.repeat(pa.scalar("", TEXT), batch.num_rows)
    values = batch.column(name).cast(TEXT)
    return values.fill_null("") if values.null_count else values


def _turns_at(
    lanes: list[TurnSchedule | None], codes: Mapping[str, int], target: Vector, time: Vector
) -> Vector:
    """For each event: the code of the source whose turn it falls in, the turn's start and its interval."""
    earliest = int(time.min())
    tables = []
    for lane in lanes:
        rows = []
        for turn in reversed(lane.turns) if lane else ():
            rows.append(
                (codes.get(turn.source, _NOBODY) if turn.source else _NOBODY, turn.start, turn.interval)
            )
            if turn.start <= earliest:
                break
        tables.append(rows)
    depth = max(map(len, tables)) + 1
    table = np.array([rows + [(_NOBODY, -FOREVER, 0)] * (depth - len(rows)) for rows in tables], np.int64)
    newest = np.argmax(table[target, :, 1] <= time[:, None], axis=1)
    found: Vector = table[target, newest].T
    return found
