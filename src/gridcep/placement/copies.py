"""Which stages can run as one copy for each producer of their stream without changing the results."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gridcep.model.topology import Producers
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage


@dataclass(frozen=True)
class _Split:
    # Equal for streams that send equal keys to the same producer.
    rule: object
    producers: tuple[str, ...]
    # The columns that still hold the producer's key.
    keys: frozenset[str]


def splittable(
    plan: Plan, producers: Mapping[str, Producers], *, keyed: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """The producers by stage id: for sources and their filters, and for the key-local ones among `keyed`."""
    splits: dict[str, _Split] = {}
    for stage in plan.stages:
        if isinstance(stage, Source):
            splits[stage.id] = _at_source(stage, producers[stage.id])
        elif stage.inputs and all(source.id in splits for source in stage.inputs):
            inputs = [splits[source.id] for source in stage.inputs]
            split = _through(stage, inputs) if stage.id in keyed or isinstance(stage, Select) else None
            if split and len(split.producers) > 1:
                splits[stage.id] = split
    return {stage: split.producers for stage, split in splits.items()}


def _at_source(source: Source, producers: Producers) -> _Split:
    if producers.key is None:
        return _Split(source.id, producers.nodes, frozenset())
    rule = producers.nodes, dict(producers.assign), source.schema.field(producers.key).type
    return _Split(rule, producers.nodes, frozenset([producers.key]))


def _through(stage: Stage, inputs: list[_Split]) -> _Split | None:
    first = inputs[0]
    if isinstance(stage, Select):
        return _Split(first.rule, first.producers, frozenset(stage.copies_of([set(first.keys)])))
    keys = frozenset(stage.split_keys).intersection(*(split.keys for split in inputs))
    if not keys or any(split.rule != first.rule for split in inputs):
        return None
    return _Split(first.rule, first.producers, keys if stage.passes_keys else frozenset())
