"""Divides a checkpoint's state among the units of another layout."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.state import State, decode, encode
from gridcep.node.limits import limits_by_stage
from gridcep.node.rescale import Division, is_rescalable, rescale
from gridcep.placement.deployment import PlacedUnit, Routing
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.plan.stage import Stage
from gridcep.runtime.cluster.checkpoint import Checkpoint
from gridcep.runtime.cluster.layout import Layout, lasting_name
from gridcep.runtime.cluster.names import entry_key, result_channel
from gridcep.runtime.wiring import routed_columns
from gridcep.state.transfer import label_of


def rescaled(checkpoint: Checkpoint, plan: Plan, layout: Layout, *, live: bool) -> Checkpoint | None:
    """None unless the checkpoint was taken at rest, and no event waited for a stage that changes."""
    before, checkpoint = checkpoint.layout, checkpoint.whole()
    assert before is not None
    anew = layout.divides_anew(before)
    anew &= set(map(label_of, checkpoint.units))
    changed = [stage for stage in plan.stages if stage.id in anew]
    units, consumers = dict(checkpoint.units), dict(checkpoint.consumers)
    if _awaited(checkpoint, changed):
        return None
    limits = limits_by_stage(layout.running(plan), live=live)
    for stage in changed:
        old, new = before.by_stage[stage.id], layout.by_stage[stage.id]
        saved = [decode(units.pop(lasting_name(unit))) for unit in old]
        # One replica's failure would stop those that take over from it.
        if not is_rescalable(saved) or any(state["faults"]["failure"] for state in saved):
            return None
        states = rescale(
            stage, saved, _in_channels(old), _division(stage, plan, layout), limits[stage.id].timekeeping
        )
        units = {name: state for name, state in units.items() if name not in _entries(old)}
        units |= {lasting_name(unit): encode(state) for unit, state in zip(new, states, strict=True)}
        for query in (query.name for query in plan.queries if query.stage.id == stage.id):
            channels = (result_channel(query, lasting_name(unit)) for unit in old)
            earlier = [consumers.pop(channel) for channel in channels if channel in consumers]
            consumers |= _consumers(earlier, [result_channel(query, lasting_name(unit)) for unit in new])
    return Checkpoint(layout, units, consumers)


def _awaited(checkpoint: Checkpoint, stages: Sequence[Stage]) -> bool:
    """Whether anything waits at a sender for a unit of these stages."""
    assert checkpoint.layout is not None
    units, changed = checkpoint.layout.by_stage, {stage.id for stage in stages}
    entries = {key for stage in changed for key in _entries(units[stage]) if key in checkpoint.units}
    senders = {source.id for stage in stages for source in stage.inputs} - changed
    states = (decode(state) for name, state in checkpoint.units.items() if label_of(name) in senders)
    return any(decode(checkpoint.units[key])["queue"] for key in entries) or any(
        label_of(out_channel) in changed for state in states for out_channel in state["outlets"]
    )


def _entries(units: Sequence[PlacedUnit]) -> set[str]:
    return {entry_key(lasting_name(unit)) for unit in units}


def _in_channels(units: Sequence[PlacedUnit]) -> list[int]:
    return [len(port) for port in units[0].inputs] or [1]


def _division(stage: Stage, plan: Plan, layout: Layout) -> Division:
    units, keys = layout.by_stage[stage.id], list(stage.split_keys)
    if stage.id in layout.keyed:
        places = layout.divided_by.get(stage.id, range(len(keys)))
        return Division(len(units), _in_channels(units), [keys[place] for place in places])
    if len(units) == 1 or not keys:
        return Division(len(units), _in_channels(units))
    # A copy beside each producer, or each group of them.
    routed = routed_columns(layout.running(plan), layout.deployment)
    key = min(set(keys).intersection(*(routed[source.id] for source in stage.inputs)))
    routing = layout.deployment.routing(next(s.name for s in upstream([stage]) if isinstance(s, Source)))
    copies = {producer: number for number, unit in enumerate(units) for producer in unit.producers}
    return Division(len(units), _in_channels(units), [key], partial(_owners, routing, copies))


def _owners(routing: Routing, copies: dict[str, int], keys: list[pa.Array]) -> NDArray[np.int64]:
    producers = routing.owners(pa.record_batch({routing.key: keys[0]}))
    return np.array([copies[producer] for producer in routing.producers])[producers]


def _consumers(earlier: list[State], channels: list[str]) -> dict[str, State]:
    doubts = sorted(tuple(span) for state in earlier for span in state["doubts"])
    counts = [sum(state["events"] for state in earlier)] + [0] * (len(channels) - 1)
    return {channel: {"events": n, "doubts": doubts} for channel, n in zip(channels, counts, strict=True)}
