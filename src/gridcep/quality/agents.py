"""Adds the quality management agents to a plan, and reads what they report."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import Vector, column, filled, numbers, present
from gridcep.compute.evaluate import evaluate
from gridcep.model.events import TIME, Batch
from gridcep.model.expr import Expr
from gridcep.model.qos import Qos, QualityTerm
from gridcep.model.time import SECOND
from gridcep.model.types import DOUBLE, TIMESTAMP
from gridcep.plan import agent as columns
from gridcep.plan.agent import LEVEL, MEAN, SLOPE, STAMPS, Agent
from gridcep.plan.graph import Plan, Query
from gridcep.quality.adverts import Point
from gridcep.quality.gate import sensor_column
from gridcep.quality.policies import Demand, Limits, raw_streams, stricter

_PREFIX = "$agent:"
_TIMING = {"interval": columns.INTERVAL, "completeness": columns.COMPLETENESS, "latency": columns.LATENCY}


@dataclass(frozen=True, slots=True)
class Reading:
    """What an agent found for one target."""

    time: int
    source: str
    target: str
    turn: int
    silent: bool
    measured: dict[str, float]
    noise: float | None
    # At its next event, which is the first that a decision can affect, and after the look-ahead.
    position: Point | None
    heading_for: Point | None
    # By query: the thresholds at the first of these moments, and the stricter of those at both.
    limits: dict[str, Limits]
    coming_limits: dict[str, Limits]


def with_agents(plan: Plan, advertised: Collection[str] = ()) -> Plan:
    """Streams that are under a policy, are `advertised` or name their sensors get an agent each.

    No other stage's id changes.
    """
    policed = {
        stream.name.casefold() for query in plan.queries if query.quality for stream in raw_streams(query)
    }
    wanted = policed | {name.casefold() for name in advertised}
    sources, agents = [], []
    for source in plan.sources:
        is_raw = not source.is_table and not source.built_in
        if is_raw and (source.name.casefold() in wanted or sensor_column(source)):
            source = replace(source, columns=(*source.columns, *STAMPS))
            qos = Qos(priority=plan.priorities[source.id])
            agents.append(Query(_PREFIX + source.name, Agent(inputs=(source,)), 1, (source.name,), qos))
        sources.append(source)
    return replace(plan, sources=tuple(sources), queries=(*agents, *plan.queries))


def is_agent(query: Query) -> bool:
    return isinstance(query.stage, Agent)


def read(stage: Agent, batch: Batch, demands: Sequence[Demand], look_ahead: int) -> list[Reading]:
    """In order of time."""
    terms = [term for demand in demands for term in demand.terms]
    lead = np.minimum(filled(batch.column(columns.PROMISED)), look_ahead // 2)
    thresholds = _thresholds(terms, _with_future(stage, batch, terms, lead, look_ahead))
    metrics = {name.casefold(): MEAN + name for name in stage.numeric} | _TIMING
    wanted = {"accuracy", *_TIMING, *(term.metric for term in terms)}
    measured = {name: batch.column(metrics[name]).to_pylist() for name in metrics if name in wanted}
    for name in stage.numeric:
        if name.casefold() == "battery":
            measured["battery"] = batch.column(name).to_pylist()
    heads = (TIME, columns.SENSOR, columns.TARGET, columns.TURN, columns.SILENT)
    noise = batch.column(columns.NOISE).to_pylist()
    places = _positions(stage, batch, lead), _positions(stage, batch, look_ahead)
    readings = []
    for row, head in enumerate(zip(*(batch.column(name).to_pylist() for name in heads), strict=True)):
        time, source, target, turn, silent = head
        values = {name: value for name, values in measured.items() if (value := values[row]) is not None}
        now = {d.query: [thresholds[id(term)][0][row] for term in d.terms] for d in demands}
        coming = {d.query: [thresholds[id(term)][1][row] for term in d.terms] for d in demands}
        where = places[0][row], places[1][row]
        readings.append(Reading(time, source, target, turn, silent, values, noise[row], *where, now, coming))
    return sorted(readings, key=lambda reading: (reading.time, not reading.silent, reading.target))


def _thresholds(terms: Sequence[QualityTerm], moments: Batch) -> dict[int, tuple[Limits, Limits]]:
    """By the term's identity: its value for the next event, and what a source is to be chosen by."""
    count = moments.num_rows // 2
    found = {}
    for term in terms:
        values = _values(term.threshold, moments)
        soon = coming = values[:count]
        later = values[count:]
        if later != coming and term.comparison != "=":
            coming = [stricter(term, *pair) for pair in zip(coming, later, strict=True)]
        found[id(term)] = soon, coming
    return found


def _values(threshold: Expr, batch: Batch) -> Limits:
    values = evaluate(threshold, batch)
    known = present(values) & np.isfinite(numbers(values))
    limits: Limits = column(numbers(values), DOUBLE, known).to_pylist()
    return limits


def _with_future(
    stage: Agent, batch: Batch, terms: Sequence[QualityTerm], lead: Vector, look_ahead: int
) -> Batch:
    """The next events as they are expected, and then those after the look-ahead.

    Only a position is trusted to loosen a threshold early, since other values may jump.
    """
    arrays = {}
    for name in {TIME}.union(*(term.threshold.columns() for term in terms)):
        now = later = batch.column(name)
        if now.type == TIMESTAMP:
            later = column(numbers(now) + look_ahead, TIMESTAMP, present(now))
        elif now.type == DOUBLE:
            later = _extrapolated(batch, name, look_ahead)
        moves = now.type == DOUBLE and name in stage.position
        arrays[name] = pa.concat_arrays([_extrapolated(batch, name, lead) if moves else now, later])
    return pa.record_batch(arrays)


def _extrapolated(batch: Batch, name: str, micros: int | Vector) -> pa.Array:
    level, slope = batch.column(LEVEL + name), batch.column(SLOPE + name)
    valid = present(level, slope)
    moved = filled(level) + filled(slope) * (micros / SECOND)
    return column(moved, DOUBLE, valid)


def _positions(stage: Agent, batch: Batch, micros: int | Vector) -> list[Point | None]:
    if not stage.position:
        return [None] * batch.num_rows
    xs, ys = (_extrapolated(batch, name, micros).to_pylist() for name in stage.position)
    return [None if x is None or y is None else (x, y) for x, y in zip(xs, ys, strict=True)]
