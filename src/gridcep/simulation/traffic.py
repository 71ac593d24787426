"""Seeded grid traffic, as the `generate` section of a topology file describes it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.formats.profile import Fallback
from gridcep.model.document import PER_SECOND, Entry
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.events import PRODUCER, SEQ, TIME, Batch, Reject, is_hidden
from gridcep.model.time import SECOND, parse_moment
from gridcep.model.topology import Topology
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT, TIMESTAMP, is_number, type_name
from gridcep.plan.basic import Source
from gridcep.simulation.faults import duration

Draw: TypeAlias = Callable[[np.random.Generator, int], pa.Array]

MOST_EVENTS = 1_000_000_000
_START = "2026-01-01T00:00:00"
_BATCH_EVENTS = 50_000
_USUAL_KEYS = 100
# The mean and standard deviation of a number whose name starts so, where the file gives none.
_USUAL_NUMBERS = {"volt": (230.0, 4.0), "freq": (50.0, 0.02), "current": (10.0, 3.0), "": (100.0, 30.0)}


@dataclass(frozen=True)
class _Phase:
    """Events at random moments, at a steady rate per second."""

    start: int
    end: int
    rate: float
    columns: Entry | None


class Traffic:
    """A declared stream's generated events, as the input of a job."""

    def __init__(self, stream: str, phases: list[_Phase], seed: int) -> None:
        self.fraction_read = 0.0
        self._stream = stream
        self._phases = phases
        self._seed = seed

    def declare(self, names: list[str]) -> None:
        """The source says all about its columns."""

    def schema(self, time_column: str | None, needs_real_time: bool) -> pa.Schema:
        raise ProgramError(f"To be generated, {self._stream} must be declared with CREATE STREAM.")

    def settle(self, only_names: bool) -> bool:
        return False

    def fallback(self, column: pa.Field) -> Fallback:
        return Fallback()

    def close(self) -> None:
        """Nothing is open."""

    def batches(self, source: Source, on_reject: Callable[[Reject], None]) -> Iterator[Batch]:
        chance = np.random.default_rng([self._seed, zlib.crc32(source.name.casefold().encode())])
        draws = [_draws(source, phase.columns) for phase in self._phases]
        first, last = min(phase.start for phase in self._phases), max(phase.end for phase in self._phases)
        produced = 0
        for begin, end in _stretches(self._phases):
            parts = []
            for phase, draw in zip(self._phases, draws, strict=True):
                low, high = max(begin, phase.start), min(end, phase.end)
                if low < high and (count := int(chance.poisson(phase.rate * (high - low) / SECOND))):
                    parts.append(_events(source, chance.integers(low, high, count), draw, chance))
            self.fraction_read = (end - first) / (last - first)
            if parts:
                batch = pa.concat_batches(parts).sort_by(TIME)
                positions = pa.array(np.arange(produced, produced + batch.num_rows))
                produced += batch.num_rows
                yield batch.set_column(batch.schema.get_field_index(SEQ), SEQ, positions)


def read_traffic(topology: Topology, streams: list[str], seed: int, timezone: str) -> dict[str, Traffic]:
    section = topology.sections.get("generate")
    if section is None:
        return {}
    given = section.fields(["start", "for", "streams"], required=["for", "streams"])
    try:
        start = parse_moment(given["start"].text() if "start" in given else _START, timezone)
    except ProgramError as error:
        raise given["start"].error(error.message) from None
    end = start + duration(given["for"])
    spellings = {stream.casefold(): stream for stream in streams}
    traffic = {}
    for name, entry in given["streams"].mapping().items():
        if name.casefold() not in spellings:
            raise ProgramError(f'There is no stream "{name}".{suggestion(name, streams)}', entry.key_place)
        phases = [_read_phase(phase, start, end) for phase in entry.items()]
        if not 0 < sum(phase.rate * (phase.end - phase.start) / SECOND for phase in phases) <= MOST_EVENTS:
            raise entry.error(f"A stream must have some events, and at most {MOST_EVENTS:,}.")
        traffic[spellings[name.casefold()]] = Traffic(name, phases, seed)
    return traffic


def _stretches(phases: list[_Phase]) -> Iterator[tuple[int, int]]:
    """Spans of time with about a batch of events each, at the rate that holds then."""
    for start, end in pairwise(sorted({edge for phase in phases for edge in (phase.start, phase.end)})):
        if rate := sum(phase.rate for phase in phases if phase.start <= start < phase.end):
            step = max(1, round(_BATCH_EVENTS / rate * SECOND))
            yield from ((begin, min(begin + step, end)) for begin in range(start, end, step))


def _read_phase(entry: Entry, start: int, end: int) -> _Phase:
    given = entry.fields(["rate", "at", "for", "columns"], required=["rate"])
    begin = min(end, start + duration(given["at"])) if "at" in given else start
    until = min(end, begin + duration(given["for"])) if "for" in given else end
    return _Phase(begin, until, given["rate"].positive(PER_SECOND), given.get("columns"))


def _events(
    source: Source, moments: np.ndarray, draws: dict[str, Draw], chance: np.random.Generator
) -> Batch:
    time = pa.array(moments)
    columns = {name: draw(chance, len(moments)) for name, draw in draws.items()}
    columns[PRODUCER] = columns.get(source.producer_column or "", pa.repeat("generator", len(moments)))
    arrays = [columns.get(column.name, time).cast(column.type, safe=False) for column in source.input_schema]
    return pa.RecordBatch.from_arrays(arrays, schema=source.input_schema)


def _draws(source: Source, described: Entry | None) -> dict[str, Draw]:
    """For every column but the times, which are the event's."""
    columns = [column for column in source.columns if not is_hidden(column.name) and column.type != TIMESTAMP]
    given = described.fields([column.name for column in columns]) if described else {}
    return {
        column.name: _described(column, given[column.name]) if column.name in given else _usual(column)
        for column in columns
    }


def _usual(column: pa.Field) -> Draw:
    if column.type in (TEXT, BIGINT):
        return _keys(column, _USUAL_KEYS)
    if column.type == DOUBLE:
        return _normal(
            *next(shape for start, shape in _USUAL_NUMBERS.items() if column.name.lower().startswith(start))
        )
    if column.type == BOOLEAN:
        return lambda chance, count: pa.array(chance.random(count) < 0.5)
    return lambda chance, count: pa.nulls(count, column.type)


def _described(column: pa.Field, entry: Entry) -> Draw:
    if not isinstance(entry.value, dict):
        return _choice(column, entry, {item.text(): 1.0 for item in entry.items()})
    given = entry.fields(["keys", "mean", "sd", "shares"])
    if given.keys() == {"keys"} and column.type in (TEXT, BIGINT):
        return _keys(column, max(1, given["keys"].count()))
    if given.keys() == {"shares"}:
        return _choice(
            column, entry, {value: share.positive() for value, share in given["shares"].mapping().items()}
        )
    if given.keys() == {"mean", "sd"} and is_number(column.type):
        return _normal(given["mean"].number(), given["sd"].amount())
    raise entry.error(
        f"{column.name} is {type_name(column.type)}. Give a list of values, {{shares: {{VALUE: N}}}}, "
        "{keys: N} for text or whole numbers, or {mean: X, sd: X} for numbers."
    )


def _keys(column: pa.Field, keys: int) -> Draw:
    def draw(chance: np.random.Generator, count: int) -> pa.Array:
        numbers = pa.array(chance.integers(1, keys + 1, count))
        if column.type == BIGINT:
            return numbers
        return pc.binary_join_element_wise(column.name, numbers.cast(TEXT), "-")

    return draw


def _normal(mean: float, deviation: float) -> Draw:
    return lambda chance, count: pa.array(chance.normal(mean, deviation, count).round(3))


def _choice(column: pa.Field, entry: Entry, shares: dict[str, float]) -> Draw:
    try:
        values = pa.array(list(shares), TEXT).cast(column.type)
    except pa.ArrowException:
        raise entry.error(f"These are not all values of type {type_name(column.type)}.") from None
    if not shares:
        raise entry.error("Give at least one value.")
    weights = np.array(list(shares.values())) / sum(shares.values())
    return lambda chance, count: values.take(chance.choice(len(values), count, p=weights))
