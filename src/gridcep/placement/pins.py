"""Matches a topology's producers, tables and consumers with an application's streams and queries."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from gridcep.model.errors import Place, ProgramError, suggestion
from gridcep.model.events import QUALITY_EVENTS, VIOLATIONS, is_hidden
from gridcep.model.topology import Pin, Producers, Topology
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream

_Named = TypeVar("_Named")


@dataclass(frozen=True)
class Pins:
    # By the id of the source. A table has one "producer". Keys are spelled as the source's columns are.
    producers: dict[str, Producers]
    # The nodes that receive each query that is consumed.
    consumers: dict[str, tuple[str, ...]]


def match_pins(plan: Plan, topology: Topology, wanted: Collection[str] = ()) -> Pins:
    """A table or a needed result that the topology does not mention is at the first consumer's node."""
    home = (topology.consumers[0].nodes[0] if topology.consumers else topology.nodes[0].name,)
    streams = [source.name for source in plan.sources if not source.is_table]
    tables = [source.name for source in plan.sources if source.is_table]
    given = _matched("stream", streams, ((p.stream, p.place, p) for p in topology.producers))
    held = _matched_pins("table", tables, topology.tables)
    read = {stage.id for stage in upstream(query.stage for query in plan.queries)}
    producers = {}
    for source in plan.sources:
        if source.name in given:
            producers[source.id] = _keyed(source, given[source.name])
        elif (
            source.is_table
            or source.built_in
            or source.name in (VIOLATIONS, QUALITY_EVENTS)
            or source.id not in read
            or len(topology.nodes) == 1
        ):
            producers[source.id] = Producers(source.name, held.get(source.name, home))
        else:
            example = f"{source.name}: {topology.nodes[-1].name}"
            message = (
                f'Nothing produces the stream {source.name}. Add a line like "{example}" under "producers".'
            )
            raise ProgramError(message, topology.place)

    consumers = _matched_pins("query", [query.name for query in plan.queries], topology.consumers)
    inner = {source.id for stage in plan.stages for source in stage.inputs}
    needed = {plan.query(name).name for name in wanted}
    for query in plan.queries:
        if query.name in needed or query.stage.id not in inner or query.qos.latency_ms is not None:
            consumers.setdefault(query.name, home)
    return Pins(producers, consumers)


def _matched_pins(what: str, names: list[str], pins: Iterable[Pin]) -> dict[str, tuple[str, ...]]:
    return _matched(what, names, ((pin.name, pin.place, pin.nodes) for pin in pins))


def _matched(
    what: str, names: list[str], given: Iterable[tuple[str, Place | None, _Named]]
) -> dict[str, _Named]:
    spellings = {name.casefold(): name for name in names}
    matched = {}
    for name, place, value in given:
        if name.casefold() not in spellings:
            hint = suggestion(name, names) or (f" It has: {', '.join(names[:20])}." if names else "")
            raise ProgramError(f'The application has no {what} "{name}".{hint}', place)
        matched[spellings[name.casefold()]] = value
    return matched


def _keyed(source: Source, producers: Producers) -> Producers:
    """Without a key of the user's, redelivered events must still meet in one unit, which drops them."""
    columns = {column.name.casefold(): column for column in source.columns if not is_hidden(column.name)}
    key = producers.key or source.producer_column or source.id_column
    if key is None:
        if producers.assign:
            raise ProgramError('"assign" needs a "key": the column whose values it lists.', producers.place)
        return producers
    if (column := columns.get(key.casefold())) is None:
        hint = suggestion(key, [column.name for column in columns.values()])
        raise ProgramError(f'{source.name} has no column "{key}".{hint}', producers.place)
    if pa.types.is_nested(column.type) or pa.types.is_floating(column.type):
        raise ProgramError(f'The key "{key}" must hold text or whole numbers.', producers.place)
    return replace(producers, key=column.name)
